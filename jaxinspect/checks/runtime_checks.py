"""A check that a library runs on the host, such as `eqx.error_if`, has failed.

It raises from a callback, but the callback has done its job. What is wrong is the checked value.
"""

import re
from collections.abc import Sequence

from ..model import Callback, Finding, Location, Node, Trace
from ..pysource.frames import Owner, owner_of
from .places import by_package
from .sentences import clipped, joined

_STEP_LIMIT = re.compile(r"\bmax_steps\b")


def failed_check(
    callback: Callback, error: str, traces: Sequence[Trace], raised_at: Location | None
) -> Finding:
    """`raised_at` is the user's line where the program met the exception, if it did."""
    said = clipped(error.split("\n")[0].partition(": ")[2], 300).rstrip(".")
    nodes = _nodes_of(callback, traces)
    lines = {x.location for x in nodes if _is_users(x.location)}
    at = lines.pop() if len(lines) == 1 else raised_at or callback.location
    at = callback.location if _is_users(callback.location) else at
    # One library has placed another's check, so the text is not the user's own.
    is_librarys = any(len(by_package(x.library_lines, None)) > 1 for x in nodes)
    if is_librarys and _STEP_LIMIT.search(said):
        message = joined(
            f"The solver gave up at its limit on steps, and says: {said}.",
            "Either the limit is too low, or the steps became very small, as they do where the "
            "problem is stiff or its solution blows up.",
        )
        remedy = (
            "Raise `max_steps`. If the steps are tiny, use an implicit solver or looser "
            "tolerances, and look for a NaN. With `throw=False`, the result shows how far it got."
        )
        finding = Finding("divergence", "error", at, "A solver ran out of steps", message, remedy)
    else:
        message = joined(f"A runtime check found its condition met, and raised: {said}.")
        remedy = "Correct the value that it tests. The check itself has worked as it should."
        finding = Finding("runtime-check", "error", at, "A runtime check failed", message, remedy)
    finding.trace, finding.count = callback.trace, callback.errors
    finding.details = {"error": error}
    if len(modules := {x.module for x in nodes}) == 1:
        finding.module = modules.pop()
    return finding


def _nodes_of(callback: Callback, traces: Sequence[Trace]) -> list[Node]:
    graphs = [x.graph for x in ([callback.trace] if callback.trace else traces)]
    found = [x for graph in graphs if graph for x in graph.nodes if x.title == callback.name]
    return [x for x in found if x.location == callback.location] or found


def _is_users(location: Location | None) -> bool:
    return location is not None and owner_of(location.file) is Owner.USER
