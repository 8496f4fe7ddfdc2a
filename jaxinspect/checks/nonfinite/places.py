"""Where in a run an element stands: its operation, loop steps and lanes, in the user's words."""

from collections.abc import Iterator, Mapping, Sequence
from types import CodeType

from ...execute.frames import LOOPS, Frame
from ...hooks import calls, tags
from ...jaxpr.jaxprs import Equation
from ...model import Call, Node
from ...pysource.frames import Owner, frames_of, owner_of
from .hunt import Spot

Lanes = Mapping[CodeType | None, int]
"""The size of the axis over which each function was mapped."""


def holders(frame: Frame) -> Iterator[tuple[Frame, Node, Frame]]:
    """Each enclosing node, innermost first, between its own frame and the one inside it."""
    while frame.parent and frame.node:
        yield frame.parent, frame.node, frame
        frame = frame.parent


def equations_around(spot: Spot) -> list[Equation]:
    own = [spot.frame.equation(spot.node)] if spot.node else []
    return own + [outer.equation(node) for outer, node, _ in holders(spot.frame)]


def operation_of(spot: Spot) -> str:
    """What the user called, such as `jnp.linalg.norm`. Empty where that is the primitive itself."""
    nodes = [spot.node, *(node for _, node, _ in holders(spot.frame))]
    name = ""
    for node in nodes:
        if node is None or node.location != (spot.node or node).location or node.op in LOOPS:
            break
        call: Call | None = node.call
        while call and (call.kind == "operation" or call.is_library):
            name, call = call.name, call.parent
    return name if name[:1].isalpha() else ""


def differentiated_op(spot: Spot) -> str | None:
    """The forward primitive whose derivative rule wrote this equation."""
    node = spot.node
    assert node
    marks = tags.marks_of(spot.frame.equation(node).source_info.name_stack)
    if node.primal is not None:
        return spot.run.graph.nodes[node.primal].op
    return marks.tags[-1].op if marks.tags else None


def owner_of_code(spot: Spot) -> Owner:
    """Whose code, JAX's aside, is nearest to the operation."""
    frames = (x for eqn in equations_around(spot) for x in frames_of(eqn.source_info.traceback))
    owners = (owner_of(code.co_filename) for code, _ in frames)
    return next((owner for owner in owners if owner is not Owner.JAX), Owner.JAX)


def steps_of(spot: Spot) -> list[str]:
    """Outermost first. A backward loop runs in reverse, and is counted as its forward one is."""
    steps = []
    loops = [x for x in holders(spot.frame) if x[1].op in LOOPS]
    for number, (outer, node, inner) in enumerate(loops):
        around = [x for _, x, _ in loops[number + 1 :]]
        if _is_users_loop(node) and not _counts_for_library(node, around):
            loop = outer.loop(node)
            row, word = loop.row_of(inner.step), "scan" if loop.is_scan else "while loop"
            note = " (it runs in reverse)" * (row != inner.step and node.phase != "backward")
            steps.append(f"step {row} of the {word} at {node.location}{note}")
    return steps[::-1]


def _counts_for_library(loop: Node, around: Sequence[Node]) -> bool:
    """Of a solver's loops, only the outermost counts its steps, and only in the forward pass."""
    if loop.op != "while" or not loop.library_lines:
        return False
    return loop.phase == "backward" or any(x.location == loop.location for x in around)


def _is_users_loop(node: Node) -> bool:
    """JAX's own functions have loops inside, whose equations all stand on the calling line."""
    inner = node.bodies[-1].nodes
    return any(x.location != node.location or x.call.parent for x in inner) or not node.title


def lanes_of(spot: Spot, sizes: Lanes) -> list[str]:
    """JAX does not say which axis is the mapped one, so each axis of that size may be."""
    equations = equations_around(spot)
    if not any(map(calls.is_batched, equations)):
        return []
    codes = [code for eqn in equations for code, _ in frames_of(eqn.source_info.traceback)]
    mapped = [sizes[code] for code in dict.fromkeys(reversed(codes)) if code in sizes]
    lanes = []
    for size in mapped or [*sizes.values()][-1:]:
        pairs = zip(spot.index, spot.value.shape, strict=True)
        if indices := dict.fromkeys(index for index, length in pairs if length == size):
            lanes.append(f"vmap lane {' or '.join(map(str, indices))}")
    return lanes
