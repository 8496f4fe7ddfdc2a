"""Finds the node behind each instruction that XLA made without copying the metadata.

Such an instruction lies between marked ones, so its node lies between theirs in the graph.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping

from ..model import Graph, Node, Value
from ..model.primitives import TRANSPARENT, passed_into
from .hlo import CONTROL, Instruction, Module

Edges = Mapping[int, Iterable[int]]

_MOVES = {"slice", "bitcast", "reshape", "copy", "transpose", "pad"}
_REDUCTIONS = ("reduce_", "argm")
# The prefixes of the primitives that XLA rewrites into each costly instruction.
_SOURCES = {
    "dot": ("dot_general", "ragged_dot", "conv_general", "triangular_solve"),
    "convolution": ("conv_general",),
    "reduce-window": ("cum", "reduce_window", "select_and_"),
    "reduce": (*_REDUCTIONS, "dot_general"),
    "scatter": ("scatter", "select_and_scatter"),
    "gather": ("gather", "dynamic_slice"),
    "sort": ("sort", "top_k", "approx_top_k"),
    "fft": ("fft",),
    "while": ("scatter", "gather", "threefry", "random_", "scan", "while"),
    "custom-call": ("dot_general", "conv_general", "top_k", "sort", "cum"),
}
_FURTHEST = 5
_MOST_VISITED = 200
_MOST_NEIGHBOURS = 8


def restore_nodes(module: Module, graph: Graph) -> None:
    """Fills in the `nodes` of the instructions that have none."""
    _restore_products(module, graph)
    order, operands, users = module.dataflow
    # XLA may give such an instruction the name of the call or the loop that it is in.
    holders = {node.id for node in graph.nodes if node.op in TRANSPARENT}
    vague = {
        x.name: x.nodes.pop()
        for x in order
        if len(x.nodes) == 1 and x.nodes[0] in holders and x.opcode not in CONTROL
    }
    before, after = _nearest_marks(order, operands), _nearest_marks(order[::-1], users)

    search, rewritten = _NodeSearch(graph, order), set()
    stages = {x.name: first for x in order if (first := _earlier_stage(x, operands))}
    for instruction in reversed(order):
        if not (instruction.nodes or instruction.name in stages) and instruction.opcode in _SOURCES:
            instruction.nodes.extend(search.node_of(instruction, before, after))
            rewritten.update([instruction.name] if instruction.nodes else [])
    for instruction in order:
        if instruction.name in stages and not instruction.nodes:
            instruction.nodes.extend(stages[instruction.name].nodes)
            rewritten.update([instruction.name] if instruction.nodes else [])

    # What is left prepares the operands of a rewritten instruction, or puts its result together.
    _spread(order[::-1], users, rewritten)
    _spread(order, operands, rewritten)
    for instruction in order:
        if instruction.name in vague and not instruction.nodes:
            instruction.nodes.append(vague[instruction.name])
    # Or it is a copy or a change of layout, which its reader asked for.
    marked = {x.name for x in order if x.nodes}
    _spread(order[::-1], users, marked)
    _spread(order, operands, marked)
    for holder in module.instructions.values():
        for instruction in module.inside(holder) if holder.opcode != "fusion" else ():
            instruction.nodes.extend(() if instruction.nodes else holder.nodes[:1])


def _restore_products(module: Module, graph: Graph) -> None:
    """Move a product's instruction back from a transpose to its `dot_general`.

    XLA folds a transpose into the product before it, and names the whole after the transpose.
    """

    def product_behind(number: int) -> int:
        is_transpose = number < len(graph.nodes) and graph.nodes[number].op == "transpose"
        source = graph.nodes[number].inputs[0].producer if is_transpose else None
        return source if source is not None and graph.nodes[source].op == "dot_general" else number

    for instruction in module.instructions.values():
        if instruction.opcode in ("dot", "custom-call"):
            instruction.nodes[:] = map(product_behind, instruction.nodes)


def _earlier_stage(
    window: Instruction, operands: Mapping[str, list[Instruction]]
) -> Instruction | None:
    """The earlier stage of the same running sum, if there is one.

    XLA computes a running sum in blocks, then the running sum of the blocks' last elements.
    """
    if window.opcode != "reduce-window" or "stride=" in window.text:
        return None
    source, is_sliced = window, False
    while operands[source.name] and (source is window or source.opcode in _MOVES):
        source = operands[source.name][0]
        is_sliced |= source.opcode == "slice"
    is_stage = source.opcode == "reduce-window" and is_sliced and not window.nodes
    return source if is_stage and source.size > window.size else None


def _nearest_marks(
    order: list[Instruction], neighbours: Mapping[str, list[Instruction]]
) -> dict[str, list[int]]:
    """For each unmarked instruction, the nodes of the first marked ones in one direction."""
    found: dict[str, list[int]] = {}
    for instruction in order:
        if not instruction.nodes:
            near = (x.nodes or found.get(x.name, []) for x in neighbours[instruction.name])
            found[instruction.name] = [*{x: 0 for each in near for x in each}][:_MOST_NEIGHBOURS]
    return found


def _spread(
    order: list[Instruction], neighbours: Mapping[str, list[Instruction]], known: set[str]
) -> None:
    """Each unmarked instruction takes the node of a neighbour in `known`, and joins those."""
    for instruction in order:
        if instruction.nodes or instruction.opcode in ("constant", "parameter"):
            continue
        if source := next((x for x in neighbours[instruction.name] if x.name in known), None):
            instruction.nodes.extend(source.nodes[:1])
            known.add(instruction.name)


class _NodeSearch:
    def __init__(self, graph: Graph, instructions: list[Instruction]) -> None:
        self._graph = graph
        self._marked = {node for x in instructions for node in x.nodes}
        self._marked -= {node.id for node in graph.nodes if node.bodies}
        self._done = {(node, x.opcode) for x in instructions for node in x.nodes}
        """The nodes whose main instruction is known, with its opcode."""
        self._results = [x.producer for x in graph.outputs if x.producer is not None]
        self._producers = _producers_of(graph)
        self._readers: dict[int, list[int]] = defaultdict(list)
        for reader, producers in self._producers.items():
            for producer in producers:
                self._readers[producer].append(reader)

    def node_of(
        self,
        instruction: Instruction,
        before: Mapping[str, list[int]],
        after: Mapping[str, list[int]],
    ) -> list[int]:
        graph, opcode, size = self._graph, instruction.opcode, instruction.size
        upstream = self._distances(after[instruction.name] or self._results, self._producers)
        downstream = self._distances(before[instruction.name], self._readers)
        sources = _SOURCES[opcode]
        if opcode == "reduce-window" and "stride=" in instruction.text:
            sources = (*_REDUCTIONS, "select_and_")  # XLA cuts a long reduction into stages.

        def rank(node: Node) -> tuple[bool, int, bool, int]:
            distance = upstream.get(node.id, _FURTHEST) + downstream.get(node.id, _FURTHEST)
            return (node.id, opcode) in self._done, distance, _size_of(node) != size, -node.id

        near = [graph.nodes[x] for x in upstream | downstream if x < len(graph.nodes)]
        node = min((x for x in near if x.op.startswith(sources)), key=rank, default=None)
        if node is None:
            return []
        is_stage = size < _size_of(node) or (opcode == "reduce-window" and "axes=" in node.params)
        if not is_stage:
            self._done.add((node.id, opcode))
        return [node.id]

    def _distances(self, starts: list[int], edges: Edges) -> dict[int, int]:
        """The distance from `starts` to each node nearby.

        A distance counts only the nodes on the way that have instructions of their own.
        """
        distances: dict[int, int] = {}
        pending = deque((start, 0) for start in starts)
        while pending and len(distances) < _MOST_VISITED:
            node, distance = pending.popleft()
            if node in distances or distance >= _FURTHEST:
                continue
            distances[node] = distance
            if node in self._marked and node not in starts:
                pending.extend((x, distance + 1) for x in edges.get(node, ()))
            else:
                pending.extendleft((x, distance) for x in edges.get(node, ()))
        return distances


def _size_of(node: Node) -> int:
    values = node.inputs if node.op == "select_and_scatter_add" else node.outputs
    shape = values[0].shape if values else ()
    return math.prod(x for x in shape if isinstance(x, int))


def _producers_of(graph: Graph) -> dict[int, list[int]]:
    """The nodes that each node reads from. One with a body reads that body's results."""
    outside: dict[Value, Value] = {}
    producers = {}
    for node in graph.nodes:
        operands = [outside.get(x, x) for x in node.inputs]
        for body in node.bodies:
            outside.update({inner: outside.get(x, x) for x, inner in passed_into(node, body)})
        read = [*operands, *(x for body in node.bodies for x in body.outputs)]
        producers[node.id] = [x.producer for x in read if x.producer is not None]
    return producers
