"""Which array each collective moves, and which operation needs it moved.

XLA names a collective after the operation that reads the array, or from JAX 0.12 after the one that
makes it, or not at all. So its neighbours in the HLO, and the layouts in the graph, decide.
"""

import math
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..model import Node, Tensor, Value
from ..model.collectives import Layout, PlacedArray, Transfer
from ..model.primitives import MAPS, TRANSPARENT, passed_into
from ..render.box import last_inside
from .collective_ops import CollectiveOp, kind_of
from .hlo import ArrayShape, Instruction, arrays_in, nodes_of_line
from .layouts import CONSTRAINTS, ELEMENTWISE, PRODUCTS, VIEWS, Layouts, local_shape, placed
from .programs import CompiledProgram

WRITTEN = re.compile(
    r"(unreduced_)?(psum|pmax|pmin|ppermute|pbroadcast|psend|precv|pgather|all_gather|"
    r"(ragged_)?all_to_all|reduce_scatter)\w*"
)
"""The primitives by which a program asks for a collective."""
_SUMS = ("all-reduce", "reduce-scatter")
_MOVES = {"slice", "bitcast", "reshape", "copy", "transpose", "pad", "convert", "tuple"}
_MOVES |= {"concatenate", "get-tuple-element", "dynamic-slice", "select"}
_DTYPES = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}
_MOST_VISITED = 64
_MOST_OPERANDS = 3


@dataclass(frozen=True)
class Movement:
    transfer: Transfer
    node: Node | None
    value: Value | None
    """The array that moves, where that is known."""
    is_result: bool = False
    """Whether it moves only to be returned."""


class Movements:
    def __init__(self, program: CompiledProgram, layouts: Layouts) -> None:
        self._program, self._layouts, self._flow = program, layouts, layouts.flow
        self._nodes = program.graph.nodes if program.has_nodes else []
        _, self._operands, self._users = program.hlo.dataflow
        self._parameters = {
            x.name: program.input_of(int(x.text.partition(")")[0]))
            for x in program.hlo.entry.instructions
            if x.opcode == "parameter"
        }

    def of(self, op: CollectiveOp, axes: tuple[str, ...]) -> list[Movement]:
        """One for each array. The pieces of an `all-to-all` are one array."""
        operands, results = self._operands.get(op.instruction.name, []), op.results
        if op.kind == "all-reduce" and len(operands) == 1 and _is_packing(operands[0]):
            operands = [*map(self._before_flattening, self._operands[operands[0].name])]
            results = [ArrayShape(results[0].dtype, x.dimensions) for x in operands]
        if op.kind != "all-to-all" and len(operands) == len(results) > 1:
            pairs = enumerate(zip(operands, results, strict=True))
            return [self._one(op, axes, [x], [y], position) for position, (x, y) in pairs]
        return [self._one(op, axes, operands, results, None)]

    def _before_flattening(self, part: Instruction) -> Instruction:
        sources = self._operands.get(part.name, []) if part.opcode == "bitcast" else []
        return next((x for x in sources if isinstance(x.shape, ArrayShape)), part)

    def _one(
        self,
        op: CollectiveOp,
        axes: tuple[str, ...],
        operands: list[Instruction],
        results: list[ArrayShape],
        position: int | None,
    ) -> Movement:
        """`position` is that among the arrays of a merged collective."""
        instruction, value, is_merged = op.instruction, None, position is not None
        node: Node | None
        own = self._marked(instruction)
        maker, argument = self._upstream(operands[:1])
        given = [y for x in operands for y in [*arrays_in(x.shape)][:1]]
        if op.kind == "all-gather" and own and not is_merged:
            own = self._gather_before(own) or own
        if own and WRITTEN.fullmatch(own.op):
            node = (is_merged and self._written_after(maker, argument, own)) or own
        elif op.kind in _SUMS:
            node = (maker if is_merged else own) or maker or own
            if is_merged and node and not all(x.type.is_global for x in node.outputs):
                node = self._written_after(maker, argument, None) or node
            node = node and self._summing(node)
        else:
            reader = self._downstream(instruction, position)
            size = sum(x.size for x in given)
            if is_merged:  # Its name is that of one array, unless all are rows in one scan.
                own = own if own is maker and own and own.op in TRANSPARENT else None
            if is_merged and own and (row := self._row_of(own, operands[0])):
                own, maker, argument = None, None, row  # XLA may have merged its readers too.
            value, node = self._moved(size, axes, own, maker, argument, reader)
            if value and node and op.kind == "all-to-all":
                value = self._before_exchange(value, node)
            if value and node and op.kind == "all-gather":
                node = self._constraint_on(node, value, axes) or node
        origin = self._program.origin_of(operands[0] if is_merged else instruction)
        node = node or (None if origin.node is None else self._nodes[origin.node])
        is_result = bool(value and node and self._flow.producer(value) is node)
        is_result = is_result and value in self._flow.results
        name = self._name(value or argument, is_result)
        location, phase = (node.location, node.phase) if node else (origin.location, origin.phase)
        if not (location or name):
            location = self._program.origin_of(instruction).location
            name = "" if location else self._nearest_argument(operands)
        before, after = self._sides(op.kind, axes, node, value, is_result, results) or (
            tuple(map(_on_each_device, _joined(given))),
            tuple(map(_on_each_device, _joined(results))),
        )
        nbytes, number = sum(x.nbytes for x in results), node.id if node else None
        source = value.producer if value else None
        transfer = Transfer(name, nbytes, number, location, phase, before, after, source)
        return Movement(transfer, node, value, is_result)

    def _name(self, value: Value | None, is_result: bool) -> str:
        if value and is_result:
            return self._program.output_names[self._flow.results[value]]
        return self._layouts.name_of(value) if value else ""

    def _marked(self, instruction: Instruction) -> Node | None:
        """The node that XLA itself names, and not one that was restored."""
        numbers = [x for x in nodes_of_line(instruction.text) if x < len(self._nodes)]
        return self._nodes[numbers[0]] if numbers else None

    def _at_work(self, instruction: Instruction) -> Node | None:
        if kind_of(instruction) or instruction.opcode.endswith("-done"):
            return None
        restored = [] if instruction.opcode in _MOVES else instruction.nodes
        known = (self._nodes[x] for x in restored if x < len(self._nodes))
        return self._marked(instruction) or next(known, None)

    def _upstream(self, starts: list[Instruction]) -> tuple[Node | None, Value | None]:
        """The nearest node that makes an operand, or else the argument that it is."""
        for instruction in _nearest_first(starts, self._operands):
            if (position := self._parameters.get(instruction.name)) is not None:
                return None, self._flow.graph.inputs[position]
            if instruction.opcode != "constant" and (node := self._at_work(instruction)):
                return node, None
        return None, None

    def _downstream(self, start: Instruction, position: int | None) -> Node | None:
        """The nearest node that reads its result, or one array of that."""
        end = next((x for x in self._users[start.name] if x.opcode.endswith("-done")), start)
        users = self._users[end.name]
        own = [x for x in users if x.opcode == "get-tuple-element" and x.element == position]
        paths = [[y] for x in own for y in self._users[x.name]] or [users]
        found = (map(self._at_work, _nearest_first(x, self._users)) for x in paths)
        firsts = (next(filter(None, x), None) for x in found)
        return min(filter(None, firsts), key=lambda x: x.id, default=None)

    def _row_of(self, scan: Node, operand: Instruction) -> Value | None:
        """The input of a scan's body that an operand is, if the scan goes through an argument."""
        for step in _nearest_first([operand], self._operands):
            if step.opcode == "get-tuple-element" and step.operands[0] in self._given_to_loops:
                given = self._given_to_loops[step.operands[0]].operands[step.element]
                _, argument = self._upstream([self._program.hlo.instructions[given]])
                pairs = (x for body in scan.bodies for x in passed_into(scan, body))
                return next((y for x, y in pairs if self._flow.behind_views(x) is argument), None)
        return None

    @cached_property
    def _given_to_loops(self) -> dict[str, Instruction]:
        """By the name of the parameter of each loop's body, the tuple that the loop starts with."""
        module = self._program.hlo
        return {
            member.name: given
            for loop in module.instructions.values()
            if loop.opcode == "while"
            if (given := module.instructions[loop.operands[0]]).opcode == "tuple"
            for member in module.inside(loop)
            if member.opcode == "parameter"
        }

    def _gather_before(self, node: Node) -> Node | None:
        """XLA moves a written gather past elementwise operations, and names it after those."""
        if node.op not in ELEMENTWISE or all(x.type.is_global for x in node.outputs):
            return None
        for _ in range(_MOST_VISITED):
            makers = [x for x in map(self._flow.producer, node.inputs) if x]
            if found := next((x for x in makers if x.op.startswith("all_gather")), None):
                return found
            if not (onward := [x for x in makers if x.op in ELEMENTWISE]):
                break
            node = onward[0]
        return None

    def _nearest_argument(self, starts: list[Instruction]) -> str:
        found = (self._parameters.get(x.name) for x in _nearest_first(starts, self._operands))
        return next((self._program.input_names[x] for x in found if x is not None), "")

    def _written_after(
        self, maker: Node | None, argument: Value | None, like: Node | None
    ) -> Node | None:
        """Among merged collectives that the user wrote, the one that reads this array."""
        pending = deque(maker.outputs if maker else [argument] if argument else [])
        for _ in range(_MOST_VISITED):
            for node in self._flow.readers(pending.popleft()) if pending else ():
                if WRITTEN.fullmatch(node.op) and (like is None or node.op == like.op):
                    return node
                pending.extend(node.outputs if node.op in VIEWS else ())
        return None

    def _summing(self, node: Node) -> Node:
        """XLA names a product after the transpose or the cast that it has folded in."""
        if node.op in VIEWS and node.inputs:
            behind = self._flow.producer(self._flow.behind_views(node.inputs[0]))
            if behind and behind.op.startswith(("dot_", "conv_", "reduce_", "scatter")):
                return behind
        return node

    def _moved(
        self,
        size: int,
        axes: tuple[str, ...],
        own: Node | None,
        maker: Node | None,
        argument: Value | None,
        reader: Node | None,
    ) -> tuple[Value | None, Node | None]:
        """The array that is split along `axes` into blocks of `size`, and who needs it."""
        for is_exact in (True, False):
            for values, node in self._candidates(own, maker, argument, reader):
                found = [
                    self._flow.source(x) for x in values if self._fits(x, size, axes, is_exact)
                ]
                found.sort(key=lambda x: not self._comes_from(x, maker, argument))
                if found:
                    value = found[0]
                    return value, node or self._reader_of(value, reader) or self._flow.producer(
                        value
                    )
        return None, own or reader

    def _candidates(
        self, own: Node | None, maker: Node | None, argument: Value | None, reader: Node | None
    ) -> Iterator[tuple[Sequence[Value], Node | None]]:
        """The likeliest first, each with the node that reads it, if that follows."""
        if own and reader and own.id < reader.id <= last_inside(own):  # A row in a scan.
            yield reader.inputs, reader
        if own:
            may_be_maker = own is maker or own.op in VIEWS | TRANSPARENT
            if may_be_maker and (reader is not own or own.op in ELEMENTWISE | VIEWS):
                yield own.outputs, None
            yield own.inputs, own
            yield own.outputs, None
        yield [argument] if argument else maker.outputs if maker else (), None
        if reader:
            yield reader.inputs, reader
        elif not own:
            yield self._flow.graph.outputs, None

    def _fits(self, value: Value, size: int, axes: tuple[str, ...], is_exact: bool) -> bool:
        """A second gather, along another axis, takes a larger block than the array had."""
        layout = self._layouts.of(value)
        if layout is None or set(axes).isdisjoint(layout.axes):
            return False
        block, whole = math.prod(local_shape(value, layout)), math.prod(map(int, value.shape))
        return block == size if is_exact else block < size < whole and whole % size == 0

    def _before_exchange(self, value: Value, reader: Node) -> Value:
        """XLA moves a constraint back through elementwise operations, and exchanges their input."""
        layout_of, current = self._layouts.of, value
        wanted = layout_of(reader.outputs[0]) if reader.op in CONSTRAINTS else None
        while wanted and layout_of(current) == wanted:
            maker = self._flow.producer(current)
            inputs = maker.inputs if maker and maker.op in ELEMENTWISE else ()
            alike = [x for x in inputs if x.shape == value.shape and layout_of(x)]
            if not alike:
                return value
            current = self._flow.source(min(alike, key=lambda x: layout_of(x) == wanted))
        return current

    def _constraint_on(self, node: Node, value: Value, axes: tuple[str, ...]) -> Node | None:
        """XLA applies a constraint to the operation before it, whose operand is then gathered."""
        if node.op in TRANSPARENT | CONSTRAINTS or len(node.outputs) != 1:
            return None
        [result], before = node.outputs, self._layouts.of(value)
        after = self._layouts.of(result)
        keeps_rows = before and before.parts[0] > 1 and result.shape[:1] == value.shape[:1]
        is_first = self._flow.source(node.inputs[0]) is value
        is_pointwise = result.shape == value.shape and node.op in ELEMENTWISE
        if not (after and set(axes).isdisjoint(after.axes)):
            return None
        if not (
            is_pointwise or node.op in VIEWS or (node.op in PRODUCTS and keeps_rows and is_first)
        ):
            return None
        for _ in range(_MOST_VISITED):
            readers = [x for x in self._flow.readers(result) if x.phase == node.phase]
            if found := next((x for x in readers if x.op in CONSTRAINTS | MAPS), None):
                return found
            if not (onward := [x for x in readers if x.op in ELEMENTWISE | VIEWS]):
                break
            result = onward[0].outputs[0]
            if not ((layout := self._layouts.of(result)) and set(axes).isdisjoint(layout.axes)):
                break
        return None

    def _comes_from(self, value: Value, maker: Node | None, argument: Value | None) -> bool:
        origin = self._flow.behind_views(value)
        if maker is None:
            return origin is argument
        if maker.op in TRANSPARENT:  # A row of what a scan goes through.
            return origin.producer is None and bool(origin.name)
        return any(self._flow.behind_views(x) is origin for x in maker.outputs)

    def _reader_of(self, value: Value, nearest: Node | None) -> Node | None:
        """The graph's reader of a value that leads to `nearest`, its first reader in the HLO."""
        readers = self._flow.readers(value)
        if nearest is None or nearest is self._flow.producer(value):
            return None if value in self._flow.results else next(iter(readers), None)
        earlier = [x for x in readers if x.id <= nearest.id]
        return earlier[-1] if earlier else next(iter(readers), nearest)

    def _sides(
        self,
        kind: str,
        axes: tuple[str, ...],
        node: Node | None,
        value: Value | None,
        is_result: bool,
        results: list[ArrayShape],
    ) -> tuple[tuple[PlacedArray, ...], tuple[PlacedArray, ...]] | None:
        """None unless the layouts on both sides are known."""
        layouts = self._layouts
        if value and (layout := layouts.of(value)) and (kind == "all-gather" or is_result):
            after: Layout | None
            if kind == "all-gather":
                before, after = self._gathered(value, layout, axes, sum(x.size for x in results))
            else:
                before, after = layout, layouts.results[self._flow.results[value]].layout
            return ((placed(value, before),), (placed(value, after),)) if after else None
        if node is None or node.op in TRANSPARENT:
            return None
        read = [value] if value else [x for x in node.inputs if x.shape][:_MOST_OPERANDS]
        sides = [[(x, layouts.of(x)) for x in values] for values in (read, node.outputs[:1])]
        if not all(side and all(layout for _, layout in side) for side in sides):
            return None
        operands, outputs = (tuple(placed(*x) for x in side) for side in sides)
        # A sort, for one, works in another layout and goes back. Neither side shows that.
        return None if kind == "all-to-all" and operands == outputs else (operands, outputs)

    def _gathered(
        self, value: Value, layout: Layout, axes: tuple[str, ...], size: int
    ) -> tuple[Layout, Layout | None]:
        """The layouts around a gather of `size` elements, which may be the last of several."""
        geometry, others = self._layouts.geometry, [x for x in layout.axes if x not in axes]
        for before in (layout, geometry.without(layout, others)):
            after = before and geometry.without(before, axes)
            if before and after:
                blocks = math.prod(before.parts) // math.prod(after.parts)
                if math.prod(local_shape(value, before)) * blocks == size:
                    return before, after
        return layout, None


def _is_packing(instruction: Instruction) -> bool:
    """A GPU sums several arrays as one flat buffer, which no operation of the program makes."""
    is_flat = instruction.opcode == "concatenate" and len(instruction.dimensions) == 1
    return is_flat and not nodes_of_line(instruction.text)


def _nearest_first(
    starts: list[Instruction], neighbours: Mapping[str, list[Instruction]]
) -> Iterator[Instruction]:
    pending, seen = deque(starts), {x.name for x in starts}
    for _ in range(_MOST_VISITED):
        if not pending:
            return
        yield (instruction := pending.popleft())
        near = [x for x in neighbours.get(instruction.name, ()) if x.name not in seen]
        seen.update(x.name for x in near)
        pending.extend(near[:1] if instruction.opcode.startswith("dynamic-") else near)


def _joined(shapes: list[ArrayShape]) -> list[ArrayShape]:
    """The equal pieces of an `all-to-all`, as one array with a leading axis."""
    if len(shapes) > 1 and len(set(shapes)) == 1:
        return [ArrayShape(shapes[0].dtype, (len(shapes), *shapes[0].dimensions))]
    return shapes[:_MOST_OPERANDS]


def _on_each_device(shape: ArrayShape) -> PlacedArray:
    dtype = re.sub(r"^[a-z]+(?=\d)", lambda x: _DTYPES.get(x[0], x[0]), shape.dtype)
    tensor = Tensor(shape.dimensions, "bool" if dtype == "pred" else dtype, shape.nbytes)
    return PlacedArray("", tensor, None, shape.nbytes)
