"""A comparison of two runs, as text."""

import math

from ..model.partings import ComparedResult, ComparedRun
from ..model.text import printable
from . import units

_MOST_RESULTS = 6


def error_text(error: float) -> str:
    """A relative error, to two digits."""
    if not math.isfinite(error):
        return "no counterpart" if math.isnan(error) else "not finite on one side"
    return f"{100 * error:.0f}%" if error >= 0.01 else f"{error:.1e}" if error else "0"


def verdict(compared: ComparedRun) -> str:
    verb = "differs from" if compared.first else "agrees with"
    return f"`{units.shorten(compared.name, 40)}` {verb} {units.shorten(compared.against, 40)}."


def extent(compared: ComparedRun) -> str:
    """How many results differ, or how near they all are."""
    results = compared.results
    if differing := sum(x.differs for x in results):
        return f"{differing:,} of {units.count(len(results), 'array')} compared."
    errors = [x.error for x in results if x.error <= compared.tolerance]
    if compared.first or not errors:
        return ""
    return (
        f"The largest relative error is {error_text(max(errors))}, and rounding explains "
        f"{error_text(compared.tolerance)}."
    )


def differing_results(compared: ComparedRun) -> list[ComparedResult]:
    return [x for x in compared.results if x.differs]


def comparison_text(compared: ComparedRun) -> str:
    rows = differing_results(compared)
    lines = [
        printable(" ".join(filter(None, [verdict(compared), "" if rows else extent(compared)])))
    ]
    lines += [str(compared.first)] if compared.first else []
    if rows:
        lines.append(f"Relative errors, in {extent(compared)[:-1]}:")
        width = max(len(x.name) for x in rows[:_MOST_RESULTS])
        shown = [f"    {x.name:<{width}}  {error_text(x.error)}" for x in rows[:_MOST_RESULTS]]
        lines += map(printable, shown)
        lines += [f"    and {len(rows) - _MOST_RESULTS:,} more"] if rows[_MOST_RESULTS:] else []
    said = compared.first.message if compared.first else ""
    return "\n".join([*lines, *(printable(x) for x in compared.notes if x != said)])
