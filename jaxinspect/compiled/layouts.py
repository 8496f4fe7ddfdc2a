"""The layout of each value of a compiled program's graph, and where each value comes and goes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from .._jax import shims
from ..model import Body, Graph, Node, Value
from ..model.collectives import Layout, PlacedArray
from ..model.primitives import BRANCHES, CALLS, LOOPS, TRANSPARENT, passed_into
from .meshes import Geometry, axes_of, meshes_of, pmap_axes
from .programs import CompiledProgram
from .propagated import Tiled, Unpartitioned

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


class ValueFlow:
    """The graph as the compiler sees it: a call passes its values on unchanged."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._same: dict[Value, Value] = {}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for body in node.bodies if node.op in CALLS | LOOPS | BRANCHES else ():
                pairs = _unchanged_in(node, body)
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


def _unchanged_in(node: Node, body: Body) -> list[tuple[Value, Value]]:
    """The operands that a body takes unchanged. A `while`'s test takes the carry too."""
    carried = len(node.bodies[-1].carries)
    if node.op == "while":
        changing = body.inputs[len(body.inputs) - carried :]
    else:
        changing = tuple(x for _, x in body.carries)
    return [(x, inner) for x, inner in passed_into(node, body) if inner not in changing]


class Layouts:
    def __init__(self, program: CompiledProgram) -> None:
        self._program, self.flow = program, ValueFlow(program.graph)
        compiled = program.compiled
        inputs, outputs = shims.input_shardings_of(compiled), shims.output_shardings_of(compiled)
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
        self._known = self._by_value(program.graph.inputs, self.arguments)
        self._returned = self._by_value(program.graph.outputs, self.results)

    def _by_value(self, values: Any, ends: list[PlacedArray]) -> dict[Value, Layout | None]:
        pairs = zip(values, ends, strict=False)
        return {self.flow.source(x): y.layout for x, y in pairs if y.layout}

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
        if not value.type.is_global:
            return None
        value = self.flow.source(value)
        if value not in self._known:
            layout = self._as_made(value) or self._as_read(value) or self._returned.get(value)
            self._known[value] = layout
        return self._known[value]

    def name_of(self, value: Value) -> str:
        """The argument that it is a view of, if any."""
        origin = self.flow.behind_views(value)
        return origin.name if origin.producer is None else ""

    @cached_property
    def _dump(self) -> Unpartitioned:
        text = self._program.dump.unpartitioned if self._program.has_nodes else ""
        return Unpartitioned(text, len(self.devices))

    def _as_made(self, value: Value) -> Layout | None:
        """The layout that the last instruction of its node gives it."""
        node = self.flow.producer(value)
        if node is None or node.op in TRANSPARENT:
            return None
        results = map(self._dump.results, reversed(self._dump.made_from(node.id)))
        return next(filter(None, (self._among(value, node.outputs, x) for x in results)), None)

    def _as_read(self, value: Value) -> Layout | None:
        """The layout in which the first instruction that reads it finds it."""
        readers = (x for x in self.flow.readers(value) if x.op not in TRANSPARENT)
        pairs = [(x, node) for node in readers for x in self._dump.made_from(node.id)]
        found = (
            self._among(value, node.inputs, self._dump.operands(instruction))
            for instruction, node in sorted(pairs, key=lambda x: x[0].line)
            if len(instruction.operands) == len(node.inputs)
        )
        return next(filter(None, found), None)

    def _among(self, wanted: Value, values: Sequence[Value], arrays: list[Tiled]) -> Layout | None:
        """The layout of one of a node's values, if an instruction has an array for each."""
        pairs = zip(values, arrays, strict=True) if len(values) == len(arrays) else ()
        for value, (shape, tiling) in pairs:
            if tiling and shape == value.shape and self.flow.source(value) is wanted:
                return self.geometry.layout(*tiling)
        return None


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
