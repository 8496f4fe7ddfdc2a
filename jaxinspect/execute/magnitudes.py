"""How large each result of a run is."""

from collections.abc import Iterator

from ..model import Node
from ..model.primitives import LOOPS
from ..model.progress import Progress
from .frames import Frame, UnavailableError
from .outline import Outline
from .places import StepOf
from .summaries import magnitude

Magnitude = tuple[Node, float | None, str]
"""A node, the largest finite absolute value that it gives, and `NaN` or `inf` if it gives one."""


def magnitudes(
    frame: Frame, outline: Outline, step_of: StepOf, progress: Progress
) -> Iterator[Magnitude]:
    """The magnitude of each node with a floating-point result, in order of completion."""
    for node in frame.body.nodes:
        progress("Measuring each result", node.id / len(outline.graph.nodes))
        if steps := frame.steps(node):
            inner = frame.enter(node, step_of(node, steps) if node.op in LOOPS else 0)
            yield from magnitudes(inner, outline, step_of, progress)
        own = [x for x in node.outputs if not outline.is_extra_result(x, node)]
        try:
            results = [magnitude(frame.value(x)) for x in own if x.type.is_inexact]
        except UnavailableError:
            continue
        largest = max((x for x, _ in results if x is not None), default=None)
        mark = min((x for _, x in results if x), default="")
        if largest is not None or mark:
            yield node, largest, mark
