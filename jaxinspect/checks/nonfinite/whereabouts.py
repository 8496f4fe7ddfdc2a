"""Says where an element is: in which operation, loop step, shard and batch element."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from ...execute.frames import Frame
from ...hooks import tags
from ...hooks.rule_lines import traceback_in_rule
from ...hooks.tags import is_batched
from ...jaxpr.jaxprs import Equation
from ...model import Call, Location, Node
from ...model.primitives import CUSTOM_CALLS, LOOPS
from ...pysource.frames import Owner, frames_of, owner_of
from ...pysource.sites import Sites
from ...transforms.single_device import SHARD_AXES
from .causes import SINGULAR_DERIVATIVES
from .elements import ElementIndex
from .search import BatchSizes, ElementRef, holders


def _equations_around(ref: ElementRef) -> list[Equation]:
    own = [ref.frame.equation(ref.node)] if ref.node else []
    return own + [outer.equation(node) for outer, node, _ in holders(ref.frame)]


def line_in_rule(ref: ElementRef) -> Location | None:
    """Return the line of the user's custom derivative rule, if it was made in one."""
    traceback = next(filter(None, map(traceback_in_rule, _equations_around(ref))), None)
    return traceback and Sites().locate(frames_of(traceback))


def operation_of(ref: ElementRef) -> str:
    """Return the function that the user called, such as `jnp.linalg.norm`, or else ""."""
    nodes = [ref.node, *(node for _, node, _ in holders(ref.frame))]
    name = ""
    for node in nodes:
        if node is None or node.location != (ref.node or node).location or node.op in LOOPS:
            break
        call: Call | None = node.call
        while call and (call.kind == "operation" or call.is_library):
            name, call = call.name, call.parent
    return name if name[:1].isalpha() else ""


def differentiated_op(ref: ElementRef) -> str | None:
    """Return the forward primitive whose derivative rule emitted this equation."""
    node = ref.node
    assert node
    marks = tags.marks_of(ref.frame.equation(node).source_info.name_stack)
    is_in_rule = line_in_rule(ref) is not None
    if is_in_rule and not (marks.tags and marks.tags[-1].op not in CUSTOM_CALLS):
        return None
    if node.primal is not None and not is_in_rule:
        return ref.run.graph.nodes[node.primal].op
    if marks.tags and marks.tags[-1].op != "jit":
        return marks.tags[-1].op
    return _singular_op_before(ref.frame, node)


def _singular_op_before(frame: Frame, node: Node) -> str | None:
    """A derivative that JAX worked out before the recording has no tags.

    Its equations follow that of their operation, with the same call or the very same traceback.
    """
    traceback, nodes = frame.equation(node).source_info.traceback, frame.body.nodes

    def is_of_same_operation(other: Node) -> bool:
        return other.call is node.call or frame.equation(other).source_info.traceback is traceback

    earlier = [*takewhile(is_of_same_operation, reversed(nodes[: nodes.index(node)]))]
    singular = [x.op for x in reversed(earlier) if x.op in SINGULAR_DERIVATIVES]
    return min(singular, key="div".__eq__, default=None)  # Most operations divide on the way.


def owner_of_code(ref: ElementRef) -> Owner:
    """Return the owner of the innermost frame outside JAX."""
    frames = (x for eqn in _equations_around(ref) for x in frames_of(eqn.source_info.traceback))
    owners = (owner_of(code.co_filename) for code, _ in frames)
    return next((owner for owner in owners if owner is not Owner.JAX), Owner.JAX)


def steps_of(ref: ElementRef) -> list[str]:
    """Describe the step of each enclosing loop, outermost first, counting as the forward pass."""
    steps = []
    loops = [x for x in holders(ref.frame) if x[1].op in LOOPS]
    for number, (outer, node, inner) in enumerate(loops):
        around = [x for _, x, _ in loops[number + 1 :]]
        if _is_users_loop(node) and not _counts_for_library(node, around):
            loop = outer.loop(node)
            row, word = loop.row_of(inner.step), "scan" if loop.is_scan else "while loop"
            is_reversed = row != inner.step and node.phase != "backward"
            note = " (it runs in reverse)" if is_reversed else ""
            at = f" at {node.location}" if node.location else ""
            steps.append(f"step {row} of the {word}{at}{note}")
    return steps[::-1]


def _counts_for_library(loop: Node, around: Sequence[Node]) -> bool:
    """True for a solver's inner or backward while loop, whose step means nothing to the user."""
    if loop.op != "while" or not loop.library_lines:
        return False
    return loop.phase == "backward" or any(x.location == loop.location for x in around)


def _is_users_loop(node: Node) -> bool:
    """False for a loop inside one of JAX's functions, whose equations share the calling line."""
    if node.op == "while" and not node.location:  # Pallas's interpreter goes over a grid so.
        return False
    inner = node.bodies[-1].nodes
    return not node.title or any(x.call.parent or _leaves(x, node.location) for x in inner)


def _leaves(node: Node, line: Location | None) -> bool:
    """True if the node, or one inside it, comes from another line."""
    inside = (x for body in node.bodies for x in body.nodes if x.location)
    return node.location != line or any(_leaves(x, line) for x in inside)


@dataclass(frozen=True)
class InShard:
    """An element as the user's code has it."""

    index: ElementIndex
    shape: tuple[int | str, ...]
    shard: dict[str, int]
    """Inside `shard_map`, its place along each mesh axis on which its array varies."""


def in_shard(start: ElementRef) -> InShard:
    """The expansion of a `shard_map` has all shards in one array, so take their axes out."""
    ref, axes = start, {}
    # One equation of the user's may have become several, of which only the last is marked.
    for later in takewhile(lambda x: x.holder and x.run is start.run, start.onward()):
        marks = (x for x in later.frame.body.nodes if x.op == SHARD_AXES.name)
        if mark := next((x for x in marks if x.inputs[0] is later.value), None):
            ref, axes = later, dict(later.frame.equation(mark).params["axes"])
            break
    own = [n for n in range(len(ref.index)) if n not in axes.values()]
    shard = {name: ref.index[n] for name, n in axes.items()}
    return InShard((*(ref.index[n] for n in own),), (*(ref.value.shape[n] for n in own),), shard)


def batch_element_of(ref: ElementRef, sizes: BatchSizes) -> list[str]:
    """Describe the `vmap` batch element. Any axis of the batch's size may be the mapped one."""
    equations = _equations_around(ref)
    if not any(map(is_batched, equations)):
        return []
    codes = [code for eqn in equations for code, _ in frames_of(eqn.source_info.traceback)]
    mapped = [sizes[code] for code in dict.fromkeys(reversed(codes)) if code in sizes]
    positions, own = [], in_shard(ref)
    # An expansion is under a `vmap` of its own.
    for size in mapped or ([] if ref.holder else [*sizes.values()][-1:]):
        pairs = zip(own.index, own.shape, strict=True)
        if indices := dict.fromkeys(index for index, length in pairs if length == size):
            positions.append(" or ".join(map(str, indices)))
    if len(positions) > 1:
        return [f"vmap batch element [{', '.join(positions)}]"]
    return [f"vmap batch element {x}" for x in positions]


def equations_down_to(ref: ElementRef) -> list[Equation]:
    """From the top of the recorded run. An expansion stands in the place of its `shard_map`."""
    outer = equations_down_to(ref.holder)[:-1] if ref.holder else []
    return outer + _equations_around(ref)[::-1]
