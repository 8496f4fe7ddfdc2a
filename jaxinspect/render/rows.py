"""Lists that print as tables: of findings, timings, residuals, curves and layers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ..model import Finding, Location, Residual
from ..model.history import Layer
from ..model.text import for_stdout, printable
from ..model.timings import Timing, precise
from . import units
from .tables import table

T = TypeVar("T")


class Rows(list[T]):
    def __init__(self, rows: Iterable[T], to_text: Callable[[Sequence[T]], str]) -> None:
        super().__init__(rows)
        self._to_text = to_text

    @for_stdout
    def __str__(self) -> str:
        return self._to_text(self)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


def findings_text(
    findings: Sequence[Finding], unchecked: Mapping[str, int] | None = None, is_final: bool = True
) -> str:
    """`is_final` says whether the checks that need a replay have run."""
    none = "No findings." if is_final else "No findings before diagnose()."
    parts = [*map(str, findings)] or [none]
    parts += [unchecked_text(unchecked)] if unchecked else []
    return ("\n\n" if findings else " ").join(parts)


def unchecked_text(unchecked: Mapping[str, int]) -> str:
    parts = [f"{what} {units.count(count, 'call')}" for what, count in unchecked.items()]
    return f"Not checked: {'; '.join(parts)}." if parts else ""


_TIMING_ROWS: dict[str, Callable[[Timing], str]] = {
    "trace": lambda x: precise(x.trace_s),
    "compile": lambda x: precise(x.compile_s),
    "first run": lambda x: precise(x.first_run_s),
    "transfer in": lambda x: str(x.transfer_in),
    "run": lambda x: str(x.run),
    "transfer out": lambda x: str(x.transfer_out),
    "with transfers": lambda x: precise(x.total_s),
    "speed-up": lambda x: "" if x.speed_up is None else f"{x.speed_up:.2f}×",
    "largest difference": lambda x: "" if x.difference is None else f"{x.difference:.2g}",
}


def timings_text(timings: Sequence[Timing]) -> str:
    names = ", ".join(dict.fromkeys(x.name for x in timings))
    rows = [[names, *[x.device for x in timings]]]
    rows += [[f"  {name}", *map(cell, timings)] for name, cell in _TIMING_ROWS.items()]
    rows = [row for row in rows if any(row[1:])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = dict.fromkeys(note for timing in timings for note in timing.notes)
    return "\n".join(map(printable, [*lines, *notes]))


_MOST_LINES = 20


def saved_summary(residuals: Sequence[Residual]) -> str:
    total = sum(residual.nbytes for residual in residuals)
    given = sum(residual.nbytes for residual in residuals if residual.node is None)
    saved = f"saves {units.size(total)} in {units.count(len(residuals), 'array')}"
    return saved + (f", {units.size(given)} of it arguments and constants" if given else "")


def scope_of_sizes(residuals: Sequence[Residual], is_sharded: bool) -> list[str]:
    of_shards = sum(not x.is_global for x in residuals)
    if of_shards == len(residuals) > 0:
        return ["Sizes are of one shard, since the gradient is taken inside a mapped function."]
    if of_shards:
        shards = units.count(of_shards, "array")
        return [f"Sizes are global, except that {shards} in a mapped function count one shard."]
    is_sharded |= any(x.value.type.sharding and x.value.type.sharding.parts for x in residuals)
    return ["Sizes are global: of whole arrays, not of one device's part."] if is_sharded else []


def residuals_text(residuals: Sequence[Residual], is_sharded: bool = False) -> str:
    by_line: dict[Location | None, list[Residual]] = defaultdict(list)
    for residual in residuals:
        if residual.node is not None:
            by_line[residual.location].append(residual)
    sums = sorted(
        ((sum(x.nbytes for x in group), len(group), at) for at, group in by_line.items()),
        key=lambda row: -row[0],
    )
    width = max((len(str(at)) for _, _, at in sums), default=0)
    lines = []
    for nbytes, count, at in sums[:_MOST_LINES]:
        source = f"{at!s:<{width}}  {units.shorten(at.text, 70)}" if at else ""
        lines.append(
            printable(f"{units.size(nbytes):>9}  {units.count(count, 'array'):>11}  {source}")
        )
    more = [f"… and {len(sums) - _MOST_LINES} more lines"] if len(sums) > _MOST_LINES else []
    scope = scope_of_sizes(residuals, is_sharded)
    return "\n".join([f"The forward pass {saved_summary(residuals)}.", *scope, *lines, *more])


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
