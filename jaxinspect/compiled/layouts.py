"""The layout of each value of a compiled program's graph, and where each value comes and goes."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..model import Graph, Node, Value
from ..model.collectives import Layout, PlacedArray
from ..model.primitives import BRANCHES, CALLS, LOOPS, TRANSPARENT, passed_into
from .hlo import Instruction, Module, arrays_in
from .meshes import Geometry, axes_of, meshes_of, pmap_axes
from .programs import CompiledProgram
from .propagated import tilings_of

_VIEWS = (
    "convert_element_type copy copy_p reshape squeeze expand_dims transpose sharding_constraint "
    "reshard mesh_cast device_put reduce_precision stop_gradient name pvary"
)
VIEWS = frozenset(_VIEWS.split())
"""The primitives whose result is their operand in another type, order or place."""
PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general", "scaled_dot"})
_ELEMENTWISE = (
    "add add_any sub mul div neg max min pow integer_pow square sqrt rsqrt exp exp2 expm1 log "
    "log1p tanh logistic erf erfc sin cos abs sign floor round clamp select_n eq ne lt le gt ge "
    "and or not is_finite convert_element_type"
)
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
CONSTRAINTS = frozenset({"sharding_constraint", "reshard", "device_put"})
_OPERAND = re.compile(r"%([\w.-]+)(?:#(\d+))?")


class ValueFlow:
    """The graph as the compiler sees it: a call passes its values on unchanged."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._same: dict[Value, Value] = {}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for body in node.bodies if node.op in CALLS | LOOPS | BRANCHES else ():
                carried = {x for _, x in body.carries}
                pairs = ((x, y) for x, y in passed_into(node, body) if y not in carried)
                self._same |= {inner: x for x, inner in pairs if x.shape == inner.shape}
                if node.op in CALLS:
                    self._same |= dict(zip(node.outputs, body.outputs, strict=False))
        for node in graph.nodes:
            if node.op not in CALLS | BRANCHES:
                inner = (y for x in node.bodies for y in passed_into(node, x))
                passed = {x for x, y in inner if y in self._same}
                for value in dict.fromkeys(node.inputs).keys() - passed:
                    self._readers[self.source(value)].append(node)
        self.results = {self.source(x): n for n, x in enumerate(graph.outputs)}
        """The position of each value that the program returns."""

    def source(self, value: Value) -> Value:
        while value in self._same:
            value = self._same[value]
        return value

    def producer(self, value: Value) -> Node | None:
        number = self.source(value).producer
        return None if number is None else self.graph.nodes[number]

    def readers(self, value: Value) -> list[Node]:
        return self._readers.get(self.source(value), [])

    def behind_views(self, value: Value) -> Value:
        """The array of which this is only a copy, a cast or a reordering."""
        while (node := self.producer(value)) and node.op in VIEWS and len(node.inputs) == 1:
            value = node.inputs[0]
        return self.source(value)


class Layouts:
    def __init__(self, program: CompiledProgram) -> None:
        self._program, self.flow = program, ValueFlow(program.graph)
        compiled = program.compiled
        inputs = compiled.in_tree.flatten_up_to(compiled.input_shardings)
        outputs = compiled.out_tree.flatten_up_to(compiled.output_shardings)
        own = [getattr(x, "mesh", None) for x in (*inputs, *outputs)]
        meshes = meshes_of(program.jaxpr, program.options) or [x for x in {*own} if x is not None]
        self.devices = _devices_of(program, [x for x in (*inputs, *outputs) if x is not None])
        views = [*map(axes_of, meshes), pmap_axes(program.jaxpr)]
        self.geometry = Geometry([x for x in views if x], len(self.devices))
        self._by_sharding: dict[Any, Layout] = {}
        given = program.options.in_shardings
        self.arguments = self._ends(
            program.input_names,
            program.graph.inputs,
            [x or given.get(n) for n, x in enumerate(inputs)],
        )
        self.results = self._ends(program.output_names, program.graph.outputs, outputs)

    def _ends(self, names: list[str], values: Any, shardings: list[Any]) -> list[PlacedArray]:
        return [
            replace(placed(value, x and self.of_sharding(x, value.shape)), name=name)
            for name, value, x in zip(names, values, shardings, strict=False)
        ]

    def of_sharding(self, sharding: Any, shape: Any) -> Layout | None:
        """None for one that is not on this program's devices."""
        key = sharding, tuple(shape)
        if key not in self._by_sharding:
            slices = sharding.devices_indices_map(tuple(shape))
            if not slices.keys() <= set(self.devices):
                return None
            starts = {x: tuple(y.start or 0 for y in index) for x, index in slices.items()}
            cuts = [sorted(set(x)) for x in zip(*starts.values(), strict=True)]
            parts = tuple(map(len, cuts))
            blocks = (
                np.ravel_multi_index([*map(list.index, cuts, starts[x])], parts)
                if x in starts and parts
                else int(x in starts) - 1
                for x in self.devices
            )
            self._by_sharding[key] = self.geometry.layout(parts, tuple(map(int, blocks)))
        return self._by_sharding[key]

    def of(self, value: Value) -> Layout | None:
        """None inside `shard_map`, and where it is not known."""
        if len(self.devices) == 1:
            return self.geometry.whole(len(value.shape))
        return self._known.get(self.flow.source(value)) if value.type.is_global else None

    def name_of(self, value: Value) -> str:
        """The argument that it is a view of, if any."""
        origin = self.flow.behind_views(value)
        return origin.name if origin.producer is None else ""

    @cached_property
    def _known(self) -> dict[Value, Layout]:
        program, flow = self._program, self.flow
        made: dict[Value, Layout] = {}
        read: dict[Value, Layout] = {}
        has_dump = program.has_nodes and program.unpartitioned_hlo
        module = Module(program.unpartitioned_hlo) if has_dump else None
        for instruction in module.instructions.values() if module else ():
            if not instruction.nodes or instruction.nodes[0] >= len(flow.graph.nodes):
                continue
            node = flow.graph.nodes[instruction.nodes[0]]
            if node.op in TRANSPARENT:
                continue
            assert module
            made |= self._matched(node.outputs, self._arrays(instruction))
            if len(instruction.operands) == len(node.inputs):
                given = _OPERAND.findall(instruction.text.partition(")")[0])
                arrays = [self._arrays(module.instructions[x])[int(n or 0) :][:1] for x, n in given]
                operands = self._matched(node.inputs, [y for x in arrays for y in x])
                read |= {x: layout for x, layout in operands.items() if x not in read}
        ends = zip(flow.graph.inputs, self.arguments, strict=False)
        results = zip(flow.graph.outputs, self.results, strict=False)
        known = {flow.source(x): y.layout for x, y in results if y.layout}
        return known | read | made | {x: y.layout for x, y in ends if y.layout}

    def _arrays(self, instruction: Instruction) -> list[tuple[tuple[int, ...], Any]]:
        tilings = tilings_of(instruction, len(self.devices))
        shapes = (x.dimensions for x in arrays_in(instruction.shape))
        return [*zip(shapes, tilings, strict=True)]

    def _matched(self, values: Any, arrays: list[tuple[Any, Any]]) -> dict[Value, Layout]:
        pairs = zip(values, arrays, strict=True) if len(values) == len(arrays) else ()
        return {
            self.flow.source(value): self.geometry.layout(*tiling)
            for value, (shape, tiling) in pairs
            if tiling and shape == value.shape
        }


def layouts_of(program: CompiledProgram) -> Layouts:
    if Layouts not in program.reports:
        program.reports[Layouts] = Layouts(program)
    layouts: Layouts = program.reports[Layouts]
    return layouts


def _devices_of(program: CompiledProgram, shardings: list[Any]) -> list[Any]:
    """In the order that XLA numbers them, with those of other processes."""
    for sharding in shardings:
        mesh = getattr(sharding, "mesh", None)
        if isinstance(mesh, jax.sharding.Mesh) and mesh.size >= len(program.devices):
            return [*mesh.devices.flat]
    return program.devices


def local_shape(value: Value, layout: Layout) -> tuple[int, ...]:
    """That of one device's block. XLA pads the blocks of a dimension that does not divide."""
    return tuple(-(-int(x) // n) for x, n in zip(value.shape, layout.parts, strict=True))


def placed(value: Value, layout: Layout | None) -> PlacedArray:
    nbytes, size = value.nbytes, math.prod(map(int, value.shape))
    if layout and size:
        nbytes = nbytes // size * math.prod(local_shape(value, layout))
    return PlacedArray("", replace(value.type, sharding=None), layout, nbytes)
