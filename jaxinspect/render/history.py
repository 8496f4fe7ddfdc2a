"""A function's history as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..model.history import Layer
from . import units
from .tables import table


def curves_text(name: str, count: int, results: Mapping[str, Any]) -> str:
    heading = ("result", "first", "last", "least", "greatest", "not finite")
    rows = [(path, *_extremes(curve)) for path, curve in results.items()]
    return f"{name}: {units.count(count, 'step')}\n" + table(
        heading, rows, "No result is a scalar."
    )


def _extremes(curve: Any) -> list[str]:
    import numpy as np

    steps = np.flatnonzero(~np.ma.getmaskarray(curve))
    values = np.ma.getdata(curve)[steps]
    is_finite = np.isfinite(values)
    finite = values[is_finite & (values.dtype.kind != "c")]
    ends = [*values[:1], *values[-1:]] or [None, None]
    bounds = [finite.min(), finite.max()] if finite.size else [None, None]
    bad = steps[~is_finite]
    where = f"{len(bad):,}, from step {bad[0]:,}" if len(bad) else ""
    return [*(_number(None if x is None else x.item()) for x in (*ends, *bounds)), where]


def layers_text(layers: Sequence[Layer]) -> str:
    rows = [
        (f"{x.step:,}", x.path, *map(_number, (x.activation, x.gradient, x.update))) for x in layers
    ]
    heading = ("step", "layer", "activation", "gradient", "update")
    return table(heading, rows, "It has no layers: no gradient is taken of its arguments.")


def _number(number: complex | None) -> str:
    if number is None:
        return "?"
    return f"{number:.4g}" if isinstance(number, float | complex) else str(number)
