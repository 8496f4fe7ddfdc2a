"""A large array is gathered, and no work that stays split needs it whole.

FSDP gathers a weight to multiply it with a batch that is split, and tensor parallelism does the
reverse. Each device then has work of its own, so neither is reported.
"""

import math
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ...compiled.collectives import Traffic
from ...compiled.layouts import CONSTRAINTS, ELEMENTWISE, PRODUCTS, VIEWS, placed
from ...compiled.transfers import Movement
from ...model import Finding, Node, Value
from ...model.collectives import Collective
from ...model.findings import Severity
from ...model.primitives import LOOPS, MAPS, TRANSPARENT
from ...render import units
from .placement import LARGE_BYTES, Placement, along, described

_REARRANGING = frozenset({"reshape", "concatenate", "slice", "split", "pad", "rev"})
_LIGHT = VIEWS | ELEMENTWISE | _REARRANGING | {"broadcast_in_dim"}
_LIGHT |= {"reduce_sum", "reduce_max", "reduce_min"}
_MOST_VISITED = 200


@dataclass
class _Uses:
    """What becomes of an array once it is whole."""

    is_needed: bool = False
    """Whether split work reads all of it. Also true where that cannot be told."""
    work: list[Node] = field(default_factory=list)
    """What every device then computes alike."""
    results: list[Value] = field(default_factory=list)


def needless_gathers(
    placement: Placement, traffic: Traffic, explained: Container[Value]
) -> Iterator[Finding]:
    """`explained` are the results whose layout has a finding already."""
    judge = _Judge(placement, explained)
    for collective, movement in traffic.movements:
        node = movement.node
        if collective.is_written or node is None or node.phase != "forward" or not collective.axes:
            continue
        # For a constraint, XLA may gather a small operand and make the large array everywhere.
        made = [placed(x, placement.layouts.of(x)) for x in node.outputs if node.op in CONSTRAINTS]
        if max([movement.transfer.nbytes, *(x.nbytes for x in made if x.layout)]) < LARGE_BYTES:
            continue
        if collective.kind == "all-gather" and movement.value:
            yield from filter(None, [judge.of_gather(collective, movement, node, movement.value)])
        elif collective.kind == "all-reduce" and _is_shuffle(placement, node, collective.axes):
            yield judge.forced(collective, node, node.inputs[0])


def _is_shuffle(placement: Placement, node: Node, axes: tuple[str, ...]) -> bool:
    """XLA reorders split rows by summing whole arrays, in which each device has filled its own."""
    if node.op != "gather" or node.inputs[0].shape != node.outputs[0].shape:
        return False
    return placement.is_split(node.inputs[0], axes) and not placement.is_split(
        node.outputs[0], axes
    )


class _Judge:
    def __init__(self, placement: Placement, explained: Container[Value]) -> None:
        self._placement, self._flow, self._explained = placement, placement.flow, explained

    def of_gather(
        self, collective: Collective, movement: Movement, node: Node, value: Value
    ) -> Finding | None:
        placement, axes = self._placement, collective.axes
        if movement.is_result:
            return self._returned(collective, node, value, [value])
        if node.op in LOOPS:
            is_scanned = node.op == "scan" and self._has_split_rows(node, value)
            return self.forced(collective, node, value) if is_scanned else None
        if node.op in PRODUCTS or node.op in TRANSPARENT - MAPS:  # XLA found this the cheapest way.
            return None
        layout = placement.layouts.of(value)
        whole = self._flow.source(node.inputs[0]) if node.op in CONSTRAINTS else value
        is_batch = bool(layout and layout.parts[0] > 1 and layout.axes[0] in axes)
        uses = self._uses(node, whole, axes, is_batch and whole in self._activations)
        is_activation = not placement.is_argument(value) and node.op == "reshape"
        if uses.is_needed and not is_activation:
            return None
        if uses.results and not uses.work:
            return self._returned(collective, node, value, uses.results)
        if node.op in CONSTRAINTS | MAPS:
            return self._asked(collective, node, value, "warning")
        if node.op in _LIGHT - _REARRANGING:
            return None
        return self.forced(collective, node, value)

    def _has_split_rows(self, loop: Node, value: Value) -> bool:
        layout = self._placement.layouts.of(value)
        pairs = zip(loop.inputs, loop.bodies[0].inputs, strict=False)
        is_sliced = any(self._flow.source(x) is value and x.shape != y.shape for x, y in pairs)
        return is_sliced and bool(layout and layout.parts[0] > 1)

    def _uses(self, first: Node, value: Value, axes: tuple[str, ...], is_batch: bool) -> _Uses:
        """`is_batch` says that it is an activation, and was split along its first dimension."""
        uses, pending, seen = _Uses(), deque([(first, value)]), {first}
        while pending and not uses.is_needed:
            node, whole = pending.popleft()
            is_wasted = is_batch and self._applies_weights(node, whole)
            uses.is_needed = not is_wasted and self._needs(node, whole, value, axes)
            uses.is_needed |= len(seen) > _MOST_VISITED
            if node.op not in VIEWS | _REARRANGING | {"add", "sub"}:
                uses.work.append(node)
            # A reduction leaves too little to matter, and other work is judged where it stands.
            outputs = [x for x in node.outputs if 2 * _size(x) > _size(value)]
            for output in outputs if node.op in _LIGHT else ():
                readers = [x for x in self._flow.readers(output) if x.phase == "forward"]
                uses.results += [output] if output in self._flow.results else []
                uses.is_needed |= output in self._loop_ends
                pending.extend((x, output) for x in readers if x not in seen)
                seen.update(readers)
        return uses

    def _needs(self, node: Node, whole: Value, gathered: Value, axes: tuple[str, ...]) -> bool:
        """Whether `node` is split work that reads all of `whole`, or may be."""
        placement = self._placement
        if node.op in MAPS:
            pairs = zip(node.inputs, node.bodies[0].inputs, strict=False)
            return any(x.shape != y.shape for x, y in pairs)
        if node.op in TRANSPARENT:
            return True
        others = [x for x in node.inputs if self._flow.source(x) is not whole and x.shape]
        split = [x for x in others if placement.is_split(x, axes)]
        if node.op in PRODUCTS:
            return bool(split)
        if node.op == "gather" or node.op.startswith("scatter"):
            is_table = placement.is_argument(gathered) or not gathered.type.is_inexact
            return bool(split) and is_table
        is_spread = node.op in ELEMENTWISE | {"broadcast_in_dim"} and (
            _size(node.outputs[0]) > _size(gathered)
        )
        return is_spread and placement.is_split(node.outputs[0], axes)

    def _applies_weights(self, node: Node, batch: Value) -> bool:
        """Each row of such a product needs only that row of the batch, however the weights lie."""
        if node.op not in PRODUCTS or self._flow.source(node.inputs[0]) is not batch:
            return False
        keeps_rows = node.outputs[0].shape[:1] == batch.shape[:1]
        return keeps_rows and self._placement.is_argument(node.inputs[1])

    @cached_property
    def _activations(self) -> set[Value]:
        products = (x for x in self._placement.graph.nodes if x.op in PRODUCTS)
        return self._placement.dependents(y for x in products for y in x.outputs)

    @cached_property
    def _loop_ends(self) -> set[Value]:
        holders = (x for x in self._placement.graph.nodes if x.op in LOOPS or x.op == "cond")
        return {self._flow.source(y) for x in holders for body in x.bodies for y in body.outputs}

    def _returned(
        self, collective: Collective, node: Node, value: Value, results: list[Value]
    ) -> Finding | None:
        placement, axes = self._placement, collective.axes
        alike = [x for x in placement.graph.inputs if x.shape == results[0].shape]
        # Parameters that came whole go back whole, as when only the optimiser's state is split.
        if results[0] in self._explained or any(not placement.is_split(x, axes) for x in alike):
            return None
        is_chosen = self._flow.results[results[0]] in placement.program.options.out_shardings
        if not (is_chosen or (node.op in CONSTRAINTS and self._flow.producer(value) is not node)):
            return self.forced(collective, node, value)
        if placement.is_argument(value):  # The function is there to gather it.
            return None
        is_trained = any(x.has_gradient for x in (*alike, *self._trained) if x.shape == value.shape)
        return self._asked(collective, node, value, "warning" if is_trained else "note")

    @cached_property
    def _trained(self) -> list[Value]:
        inputs = (x for node in self._placement.graph.nodes for x in node.inputs)
        return [x for x in inputs if x.has_gradient and x.name]

    def _fact(self, collective: Collective, value: Value) -> str:
        layouts = self._placement.layouts
        times = f", {collective.count:,} times in each call" if collective.count > 1 else ""
        return (
            f"So XLA gathers {described(value, layouts.name_of(value))}, which was split as "
            f"{layouts.of(value)}, with an {collective.kind} along {along(collective.axes)}{times}."
            f" Every device along it then holds a replicated copy."
        )

    def _asked(
        self, collective: Collective, node: Node, value: Value, severity: Severity
    ) -> Finding:
        spec = ", ".join(map(repr, collective.axes))
        if node.op in MAPS:
            cause = "The `in_specs` of this `shard_map` ask for the whole array on every device."
            remedy = f"Name {spec} in `in_specs`, so that each device works on its own part."
        elif node.op in CONSTRAINTS and self._flow.producer(value) is not node:
            cause = f"This constraint leaves out {spec}. `None` in a spec means not split."
            remedy = (
                f"Name {spec} in the constraint, or write `P.UNCONSTRAINED` for the dimensions "
                "that XLA may split as it likes."
            )
        else:
            cause = f"The `out_shardings` of `{self._placement.program.name}` leave out {spec}."
            remedy = f"Name {spec} in `out_shardings`. NumPy reads an array that is split, too."
        is_larger = node.op in CONSTRAINTS and _size(node.outputs[0]) > _size(value)
        larger = f"From that, each makes all of {described(node.outputs[0])}." if is_larger else ""
        sentences = cause, self._fact(collective, value), larger
        title = "A large array is gathered onto every device"
        return self._placement.finding("asked-gather", node, title, sentences, remedy, severity)

    def forced(self, collective: Collective, node: Node, value: Value) -> Finding:
        name, remedy = node.call.name or node.op, _ANOTHER_DIMENSION
        cause = f"XLA cannot keep `{name}` split the way that its operand is."
        layout = self._placement.layouts.of(value)
        uneven = (
            [x for x, n in zip(value.shape, layout.parts, strict=True) if int(x) % n]
            if layout
            else []
        )
        if node.op == "scan":
            cause = (
                "This scan goes through the leading dimension of an array that is split along it."
            )
            remedy = "Split that array along a later dimension, and not the one that is scanned."
        elif uneven:
            cause = f"The result's length, {uneven[0]}, does not divide among the devices."
            remedy = "Pad the result to a length that divides by the size of the mesh axis."
        elif node.op == "reshape":
            cause = f"The split cannot be carried through this reshape to {node.outputs[0].type}."
            remedy = (
                "Split the outermost of the dimensions that are merged, or make the outermost new "
                "dimension a multiple of the mesh axis."
            )
        elif node.op.endswith("_callback"):
            cause = "A callback gets its operands whole, on one device."
            remedy = "Call it inside `jax.shard_map`, where it gets each device's part."
        before = self._placement.layouts.of(value)
        parts = (
            f" in place of {units.size(value.nbytes // len({*before.blocks}))}" if before else ""
        )
        fact = self._fact(collective, value).removesuffix(".") + parts + "."
        title = "A large array is gathered onto every device"
        return self._placement.finding("forced-gather", node, title, (cause, fact), remedy)


_ANOTHER_DIMENSION = (
    "Split the array along a dimension that this operation does not work along, and if it is "
    "gathered still, apply the operation inside `jax.shard_map`."
)


def _size(value: Value) -> int:
    return math.prod(map(int, value.shape))
