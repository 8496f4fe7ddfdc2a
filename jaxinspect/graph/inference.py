"""Pairs backward equations with forward ones where no tag does, from their lines and types.

A backward pass visits the forward calls in reverse, with their tracebacks. That finds the call.
Within a call such as `jnp.mean`, equations are aligned in reverse order by what fits best.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import groupby, pairwise

from ..model import Call, Node, Value
from ..model.primitives import REMATS
from ..pysource.stacks import Stack

_LARGEST_ALIGNMENT = 2500
_SMALL = 16
# What the transpose of an operation's tangent is made of, besides the operation itself.
_TRANSPOSES = {
    "add": {"reduce_sum", "reshape", "broadcast_in_dim"},
    "broadcast_in_dim": {"reduce_sum", "squeeze", "broadcast_in_dim"},
    "concatenate": {"split", "slice"},
    "conv_general_dilated": {"rev"},
    "div": {"mul", "neg", "reduce_sum", "reshape", "broadcast_in_dim"},
    "dot_general": {"transpose"},
    "dynamic_slice": {"dynamic_update_slice", "broadcast_in_dim"},
    "dynamic_update_slice": {"dynamic_slice", "broadcast_in_dim"},
    "gather": {"scatter-add", "broadcast_in_dim"},
    "log": {"div"},
    "mul": {"reduce_sum", "reshape", "broadcast_in_dim"},
    "pad": {"slice"},
    "reduce_max": {"div", "mul", "broadcast_in_dim"},
    "reduce_min": {"div", "mul", "broadcast_in_dim"},
    "reduce_sum": {"broadcast_in_dim"},
    "scatter-add": {"gather"},
    "select_n": {"broadcast_in_dim"},
    "slice": {"pad"},
    "split": {"concatenate"},
    "squeeze": {"broadcast_in_dim"},
    "sub": {"neg", "reduce_sum", "reshape", "broadcast_in_dim"},
    "tanh": {"mul", "add_any"},
}
_POINTWISE = {"mul"}
_NOT_SELF_TRANSPOSING = {"add", "reduce_sum", "broadcast_in_dim", "slice"}


def call_of(node: Node, stack: Stack) -> object:
    """What an operation shares with its derivative's equations. Inside JAX, only its line."""
    return stack if stack.jax_frames and not stack.sites else node.call


def infer_pairs(
    backward: list[Node], forward: list[Node], stack_of: Callable[[Node], Stack]
) -> set[int]:
    """Set `primal` where a forward equation can be found. Returns the nodes that had a choice."""

    def line_of(node: Node) -> tuple[Hashable, ...]:
        stack = stack_of(node)
        return stack.sites, stack.jax_frames

    runs = groupby(forward, lambda node: (call_of(node, stack_of(node)), line_of(node)))
    calls = [list(run) for _, run in runs]
    if not calls:
        return set()
    by_line: dict[Hashable, list[int]] = defaultdict(list)
    for index, call in enumerate(calls):
        by_line[line_of(call[0])].append(index)
        # A custom rule's two directions share only their caller. Its last operation stands for it.
        if index + 1 == len(calls) or calls[index + 1][0].call.parent is not call[0].call.parent:
            by_line[stack_of(call[0]).sites[:-1]].append(index)

    guessed: set[int] = set()
    cursor = len(calls)
    previous: tuple[Hashable, Call | None] = None, None
    # A `cond` transposes to one `cond`, so a second in a row belongs to the call before.
    repeats = {y for x, y in pairwise(backward) if x.op == y.op == "cond" and x.call is y.call}

    def run_of(node: Node) -> tuple[Call | None, Hashable, bool, Node | None]:
        return (
            node.call,
            line_of(node),
            node.role == "recomputed",
            node if node in repeats else None,
        )

    for (operation, line, is_recomputed, repeat), run in groupby(backward, run_of):
        nodes, found = list(run), by_line.get(line, [])
        invocation: Call | None = operation
        stack = stack_of(nodes[0])
        if not found and stack.sites and not nodes[0].bodies:
            depth = stack.inside_rule or int(stack.sites not in by_line)
            line = stack.sites[: len(stack.sites) - depth]
            for _ in range(depth):
                invocation = invocation and invocation.parent
            found = by_line.get(line, [])
        if not found and nodes[0].op in REMATS:
            found = _ends_of_checkpoints(nodes[0], by_line, line_of)
        if not found:  # JAX added these on its own.
            candidates = forward if len(forward) < _SMALL else calls[min(cursor, len(calls) - 1)]
        elif is_recomputed:
            candidates = calls[found[-1]]
        else:
            # The same line again is the call before. A line not passed yet starts a new pass.
            is_again = line == previous[0] and (invocation is not previous[1] or bool(repeat))
            cursor = found[bisect_right(found, cursor - is_again) - 1]
            candidates, previous = calls[cursor], (line, invocation)
        results = [x for x in candidates if x.role != "residual" or is_recomputed] or candidates
        _align(nodes, results if is_recomputed else results[::-1])
        if len(results) > 1 or len(found) > 1:
            guessed.update(node.id for node in nodes)
    return guessed


def _ends_of_checkpoints(
    node: Node, by_line: dict[Hashable, list[int]], line_of: Callable[[Node], Hashable]
) -> list[int]:
    """Where each checkpoint's inlined forward pass ends: on the line where its backward begins."""
    inner = [x for x in node.bodies[0].nodes if x.role != "recomputed"]
    while inner and inner[0].op == node.op:
        inner = [x for x in inner[0].bodies[0].nodes if x.role != "recomputed"]
    return next((by_line[line] for line in map(line_of, inner) if line in by_line), [])


def _align(nodes: list[Node], candidates: list[Node]) -> None:
    """The best assignment that keeps both lists in order."""
    if len(candidates) == 1:
        for node in nodes:
            node.primal = candidates[0].id
        return
    if len(nodes) * len(candidates) > _LARGEST_ALIGNMENT:
        fits = [(x.id, _fit_to(x)) for x in candidates[:_SMALL]]
        for node in nodes:
            node.primal = max(fits, key=lambda pair: pair[1](node))[0]
        return
    fits = [(x.id, _fit_to(x)) for x in candidates]
    best: list[tuple[float, tuple[int, ...]]] = [(0, ())] * len(candidates)
    for node in nodes:
        score, primals = best[0]
        for index, (primal, fit) in enumerate(fits):
            if best[index][0] > score:
                score, primals = best[index]
            # A forward equation that no backward one has claimed yet is the likelier source.
            bonus = 0.25 * (primals[-1:] != (primal,))
            best[index] = score + fit(node) + bonus, (*primals, primal)
    for node, primal in zip(nodes, max(best, key=lambda entry: entry[0])[1], strict=True):
        node.primal = primal


def _fit_to(forward: Node) -> Callable[[Node], float]:
    """How well a backward equation fits this forward one."""
    is_inexact = any(value.type.is_inexact for value in forward.outputs)
    made, taken = _types(forward.outputs), _types(forward.inputs)
    values = {*forward.inputs, *forward.outputs}
    literals = {x.literal for x in forward.inputs if x.literal}
    ops = _TRANSPOSES.get(forward.op, _POINTWISE) | ({forward.op} - _NOT_SELF_TRANSPOSING)

    def fit(node: Node) -> float:
        if node.role == "recomputed":
            return 2 * (node.op == forward.op) + (node.params == forward.params)
        if not is_inexact:
            return -10
        return (
            3 * (node.op in ops)
            + (not taken.isdisjoint(_types(node.outputs)))
            + (not made.isdisjoint(_types(node.inputs)))
            + 2 * any(x in values or x.literal in literals for x in node.inputs)
        )

    return fit


def _types(values: tuple[Value, ...]) -> set[Hashable]:
    return {(x.type.shape, x.type.dtype) for x in values}
