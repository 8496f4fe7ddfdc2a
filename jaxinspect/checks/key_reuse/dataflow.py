"""What the program does with the numbers that it draws from a key."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, Literal

import numpy as np

from ..._jax import frames as jax_frames
from ...execute.runs import Run, Runs
from ...hooks.tags import is_batched
from ...jaxpr import jaxprs
from ...jaxpr.bodies import bodies_of
from ...jaxpr.dataflow import mark_dependents
from ...jaxpr.side_effects import writes
from ...model import Body, Graph, Node, Value
from ...pysource.frames import Owner, frames_of, owner_of
from ...recorder.entries import RecordedOperation, RunEntry, is_deleted, strong
from ...runtime.arrays import identity_of, is_ref
from ..locations import eqn_path_within
from .uses import KeyUse, is_key_like

OperationLog = Sequence[tuple[RunEntry, RecordedOperation]]
InteractionKind = Literal["never", "combined", "compared", "subtracted", "selected", "collected"]
_COMPARING = {"eq", "ne", "equal", "not_equal", "array_equal", "isclose", "allclose", "_isclose"}
_SUBTRACTING = {
    "sub", "subtract", "lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal",
}  # fmt: skip
_LARGEST_GAP = {"abs", "absolute", "fabs"}, {"reduce_max", "_reduce_max"}
_SELECTING = {"select_n", "_where"}
_COLLECTING = {"concatenate", "stack", "_stack"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "select_n"}
_RANKING = {"sort", "argmax", "argmin", "top_k", "reduce_max", "reduce_min", "dot_general"}
_MOST_GRADIENTS = 4


@dataclass
class Interaction:
    """How the results of two draws from one key first come together."""

    how: InteractionKind = "never"
    are_scalars: bool = False
    """True if each had been reduced to a scalar by then."""
    is_largest_gap: bool = False
    """True if they were subtracted only to take the largest absolute difference."""
    is_copy: bool = False
    """True if the collected values are equal, or else the last values derived from each."""
    is_read: bool = False
    """True if any operation read the first draw's result."""
    is_experiment: bool = False
    """True if the first has a result of its own, or both evaluate one evolving state."""


def interaction_of(first: KeyUse, second: KeyUse, history: OperationLog) -> Interaction:
    """Follow the results of two draws through the later operations, until they meet."""
    if first.number == second.number:
        how, are_scalars = _how_within(first, second)
        return Interaction(how, are_scalars, is_read=True)
    if not _written_by(first.operation).isdisjoint(_references_of(second.operation)):
        return Interaction("combined", is_read=True)
    ours, theirs = _ids(first.operation.results), set[int]()
    ends = [first.operation, second.operation]
    is_array = bool(first.shape) or first.entry.is_call
    interaction = Interaction(is_experiment=first.entry.is_call and _has_score(first.operation))
    interaction.is_experiment |= first.entry.is_call and _has_evolved(first, second, history)
    for number in range(first.number + 1, len(history)):
        entry, operation = history[number]
        args = [*map(strong, operation.args)]
        mine, others = ([x for x in args if identity_of(x) in side] for side in (ours, theirs))
        if number == second.number and not all(map(is_key_like, mine)):
            interaction.how, interaction.is_read = "combined", True
            break
        if mine and others:
            interaction.how = _how(operation, identity_of(args[0]) in ours | theirs)
            sizes = {getattr(x, "size", 1) for x in (*mine, *others)}
            interaction.are_scalars = is_array and sizes == {1}
            if interaction.how == "combined" and interaction.are_scalars:
                interaction.how = "collected"
            if interaction.how == "subtracted":
                interaction.is_largest_gap = _only_goes_through(_LARGEST_GAP, number, history)
            interaction.is_copy = interaction.how == "collected" and _is_equal(mine[0], others[0])
            break
        if number == second.number or others:
            theirs |= _ids(operation.results)
            ends[1] = operation
        elif mine:
            ours |= _ids(operation.results)
            ends[0] = operation
            interaction.is_read = True
            is_own_run = entry.trace is not None and entry is not first.entry
            interaction.is_experiment |= is_own_run or (is_array and _has_score(operation))
    else:
        pairs = zip(*[map(strong, x.results) for x in ends], strict=False)
        interaction.is_copy = all(_is_equal(x, y) for x, y in pairs)
    return interaction


def _references_of(operation: RecordedOperation) -> set[int]:
    """By `id`, the mutable arrays that a call takes or closes over."""
    jaxpr = operation.params.get("jaxpr")
    given = (*map(strong, operation.args), *jaxprs.consts_of(jaxpr)) if jaxpr else ()
    return {id(x) for x in given if is_ref(x)}


def _written_by(operation: RecordedOperation) -> set[int]:
    """All of those, if it writes to any."""
    references = _references_of(operation)
    return references if references and writes(operation.params["jaxpr"]) else set()


def _name_of(operation: Any) -> str:
    return str(operation.params.get("name", operation.primitive.name))


def _only_goes_through(chain: Sequence[set[str]], number: int, history: OperationLog) -> bool:
    """True if an operation's result has one reader, and that one's too, with these names."""
    for names in chain:
        made = _ids(history[number][1].results)
        later = enumerate(history[number + 1 :], number + 1)
        readers = [n for n, (_, x) in later if not made.isdisjoint(_ids(x.args))]
        if len(readers) != 1 or _name_of(history[number := readers[0]][1]) not in names:
            return False
    return True


def _how(operation: Any, is_first_drawn: bool) -> InteractionKind:
    """Classify an operation that takes both draws. A select's first operand is its predicate."""
    name = _name_of(operation)
    if name in _SELECTING and not is_first_drawn:
        return "selected"
    if name in _COMPARING | _SUBTRACTING:
        return "compared" if name in _COMPARING else "subtracted"
    return "collected" if name in _COLLECTING else "combined"


def _how_within(first: KeyUse, second: KeyUse) -> tuple[InteractionKind, bool]:
    """Classify two draws in one program. They are combined unless compared or selected."""
    pairs = zip(first.eqn_path, second.eqn_path, strict=False)
    depth = next((n for n, (x, y) in enumerate(pairs) if x[1:] != y[1:]), 0)
    if not depth or any(x != y for x, y in zip(first.steps, second.steps, strict=False)):
        return "combined", False
    holder = first.eqn_path[depth - 1]
    body = jaxprs.open_jaxpr(bodies_of(holder.eqn)[holder.body or 0][1])
    ours, theirs = ({*map(id, x.eqn_path[depth].eqn.outvars)} for x in (first, second))
    for eqn in body.eqns:
        sides = [x for x in (ours, theirs) if not x.isdisjoint(map(id, eqn.invars))]
        if len(sides) > 1:
            how = _how(eqn, id(eqn.invars[0]) in ours | theirs)
            are_scalars = bool(first.shape) and not any(x.aval.shape for x in eqn.invars)
            return "combined" if how == "collected" else how, are_scalars
        for side in sides:
            side.update(map(id, eqn.outvars))
    return "combined", False


def _has_evolved(first: KeyUse, second: KeyUse, history: OperationLog) -> bool:
    """True if other calls made the second's arguments from the first's, as in training."""
    given = _ids([x for x in first.operation.args if not is_key_like(strong(x))])
    evolved: set[int] = set()
    for _, operation in history[first.number + 1 : second.number]:
        if not (given | evolved).isdisjoint(_ids(operation.args)):
            evolved |= _ids(operation.results)
    return not evolved.isdisjoint(_ids(second.operation.args))


def _has_score(operation: RecordedOperation) -> bool:
    return any(getattr(x, "shape", None) == () and not is_key_like(x) for x in operation.results)


def _is_equal(ours: Any, theirs: Any) -> bool:
    is_plain = not any(x is None or is_deleted(x) or is_key_like(x) for x in (ours, theirs))
    return is_plain and np.array_equal(ours, theirs)


def _drawn_by(use: KeyUse, run: Run) -> Value | None:
    """Return the graph value of a draw, if its run's graph is complete."""
    eqn_path = eqn_path_within(run, use.entry, use.eqn_path)
    if eqn_path is None or run.graph.dropped:
        return None
    body = run.graph.body
    for path_step in eqn_path[:-1]:
        body = body.nodes[path_step.position].bodies[path_step.body or 0]
    return body.nodes[eqn_path[-1].position].outputs[0]


def _made_from(value: Value, top: Body) -> set[Value]:
    """`mark_dependents` enters only bodies that take a marked value, so start inside each."""
    marked = {value}
    for body, holder in _bodies_within(top):
        mark_dependents(body, marked)
        if holder:
            pairs = zip(body.outputs, holder.outputs, strict=False)
            marked.update(outer for inner, outer in pairs if inner in marked)
    return marked


def _bodies_within(body: Body, holder: Node | None = None) -> Iterator[tuple[Body, Node | None]]:
    """Each with its holder, the inner ones first."""
    for node in body.nodes:
        for inner in node.bodies:
            yield from _bodies_within(inner, node)
    yield body, holder


def are_paired(first: KeyUse, second: KeyUse, run: Run) -> bool:
    """True if equal draws only flip, crop or index two arrays such as an image and its labels.

    The arrays must share a leading axis and differ in type. Arrays of one type are more likely two
    samples, each of which needed its own draw.
    """
    if (first.action, first.shape, first.steps) != (second.action, second.shape, second.steps):
        return False
    ours, theirs = _drawn_by(first, run), _drawn_by(second, run)
    if ours is None or theirs is None:
        return False
    earlier, later = (_made_from(x, run.graph.body) for x in (ours, theirs))
    one, other = (
        _array_steered_by(ours, earlier, run.graph),
        _array_steered_by(theirs, later, run.graph),
    )
    if one is None or other is None or other in earlier:
        return False
    return one.shape[0] == other.shape[0] and (one.shape, one.dtype) != (other.shape, other.dtype)


def _array_steered_by(drawn: Value, marked: set[Value], graph: Graph) -> Value | None:
    """Return the first larger array that the draw meets, if it acts as a predicate or an index."""
    for node in graph.nodes:
        if marked.isdisjoint(node.inputs) or (node.bodies and node.op != "cond"):
            continue
        arrays = [x for x in node.inputs if x not in marked and _size(x) > _size(drawn)]
        if not arrays:
            continue
        is_test = node.op in ("select_n", "cond") and node.inputs[0] in marked
        is_index = node.op in ("gather", "dynamic_slice") and node.inputs[0] not in marked
        return arrays[0] if is_test or is_index else None
    return None


def _size(value: Value) -> int:
    return math.prod(map(int, value.shape))


def is_unmapped(use: KeyUse) -> bool:
    """True if the use draws from one unbatched key inside a `vmap` that the user called."""
    if use.is_split or use.key_shape or not any(is_batched(x.eqn) for x in use.eqn_path):
        return False
    codes = [
        x
        for path_step in use.eqn_path[::-1]
        for x, _ in frames_of(path_step.eqn.source_info.traceback)
    ]
    outer = [*dropwhile(lambda x: x.co_name != jax_frames.VMAP, codes)]
    owners = (owner_of(x.co_filename) for x in outer)
    is_librarys = next((x for x in owners if x is not Owner.JAX), None) is Owner.LIBRARY
    return (
        bool(outer) and not is_librarys and not any(x.co_name == jax_frames.JACOBIAN for x in outer)
    )


def batch_size_sharing(use: KeyUse, run: Run) -> int:
    """Return the size of the batch that one draw is the noise or mask of, or 0 if intended.

    Elements that differ in a setting, or that each end in a score, use common random numbers.
    """
    drawn = _drawn_by(use, run)
    if drawn is None:
        return 0
    marked = _made_from(drawn, run.graph.body)
    for node in run.graph.nodes:
        if node.bodies or marked.isdisjoint(node.inputs) or node.op == "broadcast_in_dim":
            continue
        if (shape := node.outputs[0].shape) in (drawn.shape, (1, *drawn.shape)):
            continue
        others = [x for x in node.inputs if x not in marked and x.shape == shape]
        if not (node.op in _ELEMENTWISE and others and shape and shape[1:] == drawn.shape):
            return 0
        batch_size = int(shape[0])
        is_meant = _are_ranked(marked, run.graph, batch_size) or not _are_data(
            others, run.graph.body, batch_size
        )
        return 0 if drawn.shape and is_meant else batch_size
    return 0


def _are_ranked(marked: set[Value], graph: Graph, batch_size: int) -> bool:
    """True if each batch element ends in a score that is returned, ranked or used as a weight."""
    scores = {x for x in marked if x.shape == (batch_size,) and x.type.is_inexact}
    rankers = (x for x in graph.nodes if x.op in _RANKING and x.phase == "forward")
    is_ranked = any(not scores.isdisjoint(x.inputs) for x in rankers)
    results = marked.intersection(graph.outputs)
    return is_ranked or (bool(results) and results <= scores)


def _are_data(values: list[Value], top: Body, batch_size: int) -> bool:
    """True if the batch elements of `values` began as rows of an array, not as scalars."""
    wanted, ranks = set(values), set[int]()

    def is_batched(value: Value) -> bool:
        return value.shape[:1] == (batch_size,)

    for body, holder in _bodies_within(top):
        for node in reversed(body.nodes):
            made = wanted.intersection(node.outputs)
            wanted.update(node.inputs if made else ())
            if node.op != "broadcast_in_dim" and not any(map(is_batched, node.inputs)):
                ranks.update(len(x.shape) for x in made if is_batched(x) and x.type.is_inexact)
        if holder and not wanted.isdisjoint(body.inputs):
            wanted.update(holder.inputs)
    given = [x for x in wanted if is_batched(x) and x in (*top.inputs, *top.constants)]
    ranks.update(len(x.shape) for x in given if x.type.is_inexact or x.shape[1:])
    return min(ranks, default=0) > 1


def is_one_trained(first: KeyUse, second: KeyUse, history: OperationLog, runs: Runs) -> bool:
    """True if a later gradient covers just one of two draws, as with a target network."""
    sides = [_given_by(use, runs) for use in (first, second)]
    trained: set[int] = set()
    seen: list[RunEntry] = []
    for number in range(first.number + 1, len(history)):
        entry, operation = history[number]
        if number > second.number and entry.trace and entry not in seen[-1:]:
            if differentiated := _differentiated(entry):
                seen.append(entry)
                trained |= {i for i, x in enumerate(sides) if not x.isdisjoint(differentiated)}
            if len(seen) >= _MOST_GRADIENTS:
                break
        read = [x for x in sides if not x.isdisjoint(_ids(operation.args))]
        if len(read) == 1 and entry not in seen[-1:]:
            read[0] |= _ids(operation.results)
    return len(trained) == 1


def _given_by(use: KeyUse, runs: Runs) -> set[int]:
    """Return the ids of the operation's results that depend on the draw."""
    if not use.entry.is_call:
        return _ids(use.operation.results)
    run = runs.run_of(use.entry)
    drawn = _drawn_by(use, run)
    marked = _made_from(drawn, run.graph.body) if drawn else set()
    pairs = zip(run.graph.outputs, use.operation.results, strict=False)
    return _ids(array for value, array in pairs if value in marked)


def _differentiated(entry: RunEntry) -> set[int]:
    """Return the ids of the arrays that a run takes a gradient with respect to."""
    graph = entry.trace.graph if entry.trace else None
    values = [x for x in graph.inputs if x.has_gradient] if graph else []
    if not (graph and values):
        return set()
    if entry.is_call:
        pairs = zip(graph.inputs, entry.operations[0].args, strict=False)
        return _ids(array for value, array in pairs if value.has_gradient)
    return _ids(entry.names.get(x.name) for x in values)


def _ids(arrays: Iterable[Any]) -> set[int]:
    return {identity_of(x) for x in map(strong, arrays) if hasattr(x, "shape")}
