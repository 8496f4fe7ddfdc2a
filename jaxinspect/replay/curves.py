"""The scalar results of a function's calls, by their paths."""

import numpy as np

from ..model.history import Curves
from ..recorder.entries import RecordedFunction, Series
from .steps import Steps


def curves_of(steps: Steps, series: Series) -> Curves:
    """The scalar results of a function at each step: one curve for each pytree path."""
    main = max(reversed(series.functions), key=lambda x: len(steps.rows(x).steps))
    curves, known = Curves(main.trace, series.count), dict[str, np.ndarray]()
    curves.traces = [*dict.fromkeys(x.trace for x in series.functions)]
    for function in series.functions:
        rows = steps.rows(function)
        is_wanted = rows.is_read & (rows.steps < curves.count)  # The program may be running on.
        for position, path in scalar_paths(function).items():
            values, at = rows.values[position][is_wanted], rows.steps[is_wanted]
            curve = curves.results.get(path, np.zeros(curves.count, values.dtype))
            if curve.dtype != values.dtype:
                curve = curve.astype(
                    complex if "c" in curve.dtype.kind + values.dtype.kind else float
                )
            curve[at] = values
            curves.results[path] = curve
            known.setdefault(path, np.zeros(curves.count, bool))[at] = True
    curves.gaps = {path: np.flatnonzero(~mask) for path, mask in known.items() if not mask.all()}
    return curves


def scalar_paths(function: RecordedFunction) -> dict[int, str]:
    """By position. What a library's wrapper returns for its own ends is left out."""
    positions = function.scalars.positions
    graph = function.trace.graph if function.kernel and positions else None
    names = graph.body.output_names if graph else ()
    if any(names):
        return {n: names[n] for n in positions if names[n]}
    return {n: "result" if function.scalars.count == 1 else f"result[{n}]" for n in positions}
