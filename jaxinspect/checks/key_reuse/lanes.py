"""One draw that serves every lane of a `vmap`, where each lane should have had its own."""

from itertools import dropwhile

from ...execute.runs import Run
from ...hooks import calls
from ...model import Body, Graph, Value
from ...pysource.frames import Owner, frames_of, owner_of
from .draws import bodies_within, drawn_by, made_from
from .uses import Use

_ELEMENTWISE = {"add", "sub", "mul", "div", "select_n"}
_RANKING = {"sort", "argmax", "argmin", "top_k", "reduce_max", "reduce_min", "dot_general"}


def is_unmapped(use: Use) -> bool:
    """Whether it draws from a single key, inside a `vmap` that the user called."""
    if use.is_split or use.key_shape or not any(calls.is_batched(x.eqn) for x in use.route):
        return False
    codes = [x for turn in use.route[::-1] for x, _ in frames_of(turn.eqn.source_info.traceback)]
    outer = [*dropwhile(lambda x: x.co_name != "vmap_f", codes)]
    owners = (owner_of(x.co_filename) for x in outer)
    is_librarys = next((x for x in owners if x is not Owner.JAX), None) is Owner.LIBRARY
    return bool(outer) and not is_librarys and not any(x.co_name == "jacfun" for x in outer)


def lanes_sharing(use: Use, run: Run) -> int:
    """How many lanes of data it is the noise or the mask of. 0 where that looks meant.

    Lanes that differ in a setting, or that each end in a score, compare under equal luck.
    """
    drawn = drawn_by(use, run)
    if drawn is None:
        return 0
    marked = made_from(drawn, run.graph.body)
    for node in run.graph.nodes:
        if node.bodies or marked.isdisjoint(node.inputs) or node.op == "broadcast_in_dim":
            continue
        if (shape := node.outputs[0].shape) in (drawn.shape, (1, *drawn.shape)):
            continue
        others = [x for x in node.inputs if x not in marked and x.shape == shape]
        if not (node.op in _ELEMENTWISE and others and shape and shape[1:] == drawn.shape):
            return 0
        lanes = int(shape[0])
        is_meant = _are_ranked(marked, run.graph, lanes) or not _are_data(
            others, run.graph.body, lanes
        )
        return 0 if drawn.shape and is_meant else lanes
    return 0


def _are_ranked(marked: set[Value], graph: Graph, lanes: int) -> bool:
    """Whether each lane ends in a score that is returned, ranked or used as a weight."""
    scores = {x for x in marked if x.shape == (lanes,) and x.type.is_inexact}
    rankers = (x for x in graph.nodes if x.op in _RANKING and x.phase == "forward")
    is_ranked = any(not scores.isdisjoint(x.inputs) for x in rankers)
    results = marked.intersection(graph.outputs)
    return is_ranked or (bool(results) and results <= scores)


def _are_data(values: list[Value], top: Body, lanes: int) -> bool:
    """Whether their lanes began as rows of an array, and none as a number of its own."""
    wanted, ranks = set(values), set[int]()

    def has_lanes(value: Value) -> bool:
        return value.shape[:1] == (lanes,)

    for body, holder in bodies_within(top):
        for node in reversed(body.nodes):
            made = wanted.intersection(node.outputs)
            wanted.update(node.inputs if made else ())
            if node.op != "broadcast_in_dim" and not any(map(has_lanes, node.inputs)):
                ranks.update(len(x.shape) for x in made if has_lanes(x) and x.type.is_inexact)
        if holder and not wanted.isdisjoint(body.inputs):
            wanted.update(holder.inputs)
    given = [x for x in wanted if has_lanes(x) and x in (*top.inputs, *top.constants)]
    ranks.update(len(x.shape) for x in given if x.type.is_inexact or x.shape[1:])
    return min(ranks, default=0) > 1
