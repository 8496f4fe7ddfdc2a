"""The words that findings about a lost state share."""

import re

from ...model import Finding, Graph, Location
from ...model.text import common_start
from ...recorder.entries import RecordedFunction
from ..sentences import quoted

KIND = "lost-update"
FEWEST_CALLS = 3


def lost_state(
    function: RecordedFunction,
    at: Location | None,
    names: str,
    message: str,
    remedy: str,
    cause: str,
) -> Finding:
    title = f"The update of {names} is thrown away"
    return Finding(KIND, "warning", at, title, message, remedy, trace=function.trace, cause=cause)


def argument_names(graph: Graph, positions: set[int]) -> str:
    """The longest path that these inputs share within each argument."""
    by_argument: dict[str, list[list[str]]] = {}
    for position in sorted(positions):
        parts = re.findall(r"^\w+|\.\w+|\[[^]]*\]", graph.inputs[position].name) or ["state"]
        by_argument.setdefault(parts[0], []).append(parts)
    return quoted([common_start(paths) for paths in by_argument.values()])
