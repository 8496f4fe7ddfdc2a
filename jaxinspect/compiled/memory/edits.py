"""The changes that are likely to lower a program's peak. Only compiling them tells if they do."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ...jaxpr import jaxprs
from ...jaxpr.jit_options import sole_jit
from ...model import Call, Location, Node, Value
from ...model.paths import steps_of
from ...model.primitives import PLAIN_CALLS
from ...pysource.frames import Owner, owner_of
from ...render.box import last_inside
from ...transforms.regions import Recomputation, Regions
from ..metadata import location_at
from ..programs import CompiledProgram
from .report import Peak

_LEAST_SHARE = 0.02
"""Of the peak. A change that could free less is not worth a compile."""
_MOST_CHECKPOINTS = 6
_SHORTEST_CHUNKED = 8
_MOST_SITES = 3
_FUNCTIONS = PLAIN_CALLS | {"shard_map"}


@dataclass(frozen=True)
class Edit:
    location: Location | None
    action: str
    node: int | None = None
    plans: Sequence[Recomputation] = ()
    covers: frozenset[int] = frozenset()
    """The nodes of the forward pass that it checkpoints."""
    donated: frozenset[int] = frozenset()
    is_of_loop: bool = False


def edits_for(program: CompiledProgram, peak: Peak) -> list[Edit]:
    return [*_donations(program, peak), *_Checkpoints(program, peak).edits()]


class _Checkpoints:
    def __init__(self, program: CompiledProgram, peak: Peak) -> None:
        self._graph, self._regions = program.graph, Regions(program.graph)
        self._least = _LEAST_SHARE * peak.nbytes
        saved = [0] * len(self._graph.nodes)
        for array in peak.arrays:
            if array.role == "saved" and array.origin.node is not None:
                saved[array.origin.node] += array.nbytes
        self._saved_before = [0, *accumulate(saved)]

    def _saved_in(self, nodes: Sequence[Node]) -> int:
        return sum(self._saved_before[last_inside(x) + 1] - self._saved_before[x.id] for x in nodes)

    def edits(self) -> list[Edit]:
        """Those that cover the most saved bytes. Of two that do the same, the outer is left out."""
        found = sorted([*self._of_functions(), *self._of_loops()], key=lambda x: -x[0])
        distinct: dict[Hashable, Edit] = {}
        for _, edit in found:
            work = frozenset((x.chunk, node.id) for x in edit.plans for node in x.forward)
            if edit.plans:
                distinct[work] = edit
        return [*distinct.values()][:_MOST_CHECKPOINTS]

    def _of_loops(self) -> Iterator[tuple[int, Edit]]:
        by_line = defaultdict(list)
        for node in self._graph.nodes:
            if node.op == "scan" and node.phase != "backward" and _is_users(node.location):
                by_line[node.location].append(node)
        for location, loops in by_line.items():
            if (saved := self._saved_in(loops)) < self._least:
                continue
            caller = loops[0].call.parent
            whose = f" that `{caller.name}` runs" if caller and _in_library(loops[0]) else ""
            action = f"wrap the body of the loop{whose} in jax.checkpoint"
            edit = Edit(location, action, loops[0].id, covers=_ids_in(loops), is_of_loop=True)
            yield (
                saved,
                replace(edit, plans=[y for x in loops for y in self._regions.of_loop_body(x)]),
            )
            lengths = {_length_of(x) for x in loops}
            if len(lengths) == 1 and (size := chunk_size(length := lengths.pop())):
                action = (
                    f"split the loop{whose} into a scan of {length // size:,} scans of {size:,} "
                    "steps, and wrap the inner scan in jax.checkpoint"
                )
                plans = [y for x in loops for y in self._regions.of_loop_chunks(x, size)]
                yield saved, replace(edit, action=action, plans=plans)

    def _of_functions(self) -> Iterator[tuple[int, Edit]]:
        for name, instances in self._instances().items():
            regions = [nodes for _, nodes in instances]
            saved = sum(map(self._saved_in, regions))
            is_in_loop = any(x.op == "scan" for x in self._regions.holders_of(regions[0][0]))
            # The backward pass of one region that saves everything would need all of it again.
            is_everything = len(regions) == 1 and saved > 0.95 * self._saved_before[-1]
            if saved < self._least or (is_everything and not is_in_loop):
                continue
            first, *others = dict.fromkeys(location for location, _ in instances)
            more = f" and {len(others) - _MOST_SITES} more" if len(others) > _MOST_SITES else ""
            where = f", here and at {', '.join(map(str, others[:_MOST_SITES]))}{more}"
            action = f"wrap `{name[0]}` in jax.checkpoint" + (where if others else "")
            plans = [plan for nodes in regions for plan in self._regions.of_nodes(nodes)]
            covers = _ids_in([x for nodes in regions for x in nodes])
            yield saved, Edit(first, action, regions[0][0].id, plans, covers)

    def _instances(self) -> dict[tuple[str, Location | None], list[tuple[Location, list[Node]]]]:
        """Each call that the user makes of a function or a layer, with its line and its nodes."""
        calls: dict[Call | Node, list[Node]] = defaultdict(list)
        for node in (x for x in self._graph.nodes if x.phase != "backward"):
            if node.op in _FUNCTIONS and _holds_users_code(node):
                calls[node].append(node)
            caller = node.call.parent
            while caller and (caller.parent or not _is_own_line(caller)):
                calls[caller].append(node)
                caller = caller.parent
        found = defaultdict(list)
        for call, nodes in calls.items():
            name = call.title if isinstance(call, Node) else call.name
            is_inner = isinstance(call, Call) and call.parent and call.parent.is_library
            is_hidden = is_inner and isinstance(call, Call) and call.is_library
            if call.location and _is_users(call.location) and not is_hidden:
                key = name, call.location if "lambda" in name else None
                found[key].append((call.location, nodes))
        return found


def _is_users(location: Location | None) -> bool:
    return location is not None and owner_of(location.file) is Owner.USER


def _is_own_line(call: Call) -> bool:
    """The outermost call of a jaxpr has no caller there, and so has a line of its own body."""
    function = call.location.function if call.location else ""
    return function.strip("<>") in (call.name.rpartition(".")[2], "__call__")


def _holds_users_code(node: Node) -> bool:
    return any(x.location != node.location for x in node.bodies[0].nodes)


def _in_library(node: Node) -> bool:
    return bool(node.call.parent and node.call.parent.is_library)


def _ids_in(nodes: Sequence[Node]) -> frozenset[int]:
    return frozenset(n for x in nodes for n in range(x.id, last_inside(x) + 1))


def _length_of(loop: Node) -> int:
    """A loop that saves anything has a stacked result."""
    stacked = loop.outputs[len(loop.bodies[0].carries) :]
    return int(stacked[0].shape[0]) if stacked else 0


def chunk_size(length: int) -> int | None:
    """The divisor of a loop's length that is nearest below its square root, if one is near."""
    root = math.isqrt(length)
    sizes = (n for n in range(root, max(root // 8, 1), -1) if length % n == 0)
    return next(sizes, None) if length >= _SHORTEST_CHUNKED else None


def _donations(program: CompiledProgram, peak: Peak) -> Iterator[Edit]:
    """Each argument whose arrays the results could all replace, as a new state does the old."""
    graph, given = program.graph, program.options.donated
    spare = Counter(str(x.type) for x in graph.outputs if not _is_gradient(x, graph.nodes))
    spare.subtract(str(graph.inputs[n].type) for n in given)
    on_device = {x.name: x.nbytes for x in peak.arrays if x.role == "arguments"}
    arguments = defaultdict(list)
    for number, path in enumerate(program.input_names):
        if number not in given and path in on_device:
            arguments[steps_of(path)[0]].append(number)
    chosen: dict[str, list[int]] = {}
    sizes = {x: sum(on_device[program.input_names[n]] for n in arguments[x]) for x in arguments}
    for name in sorted(arguments, key=lambda x: -sizes[x]):
        types = Counter(str(graph.inputs[n].type) for n in arguments[name])
        if sizes[name] >= _LEAST_SHARE * peak.nbytes and all(spare[x] >= types[x] for x in types):
            spare.subtract(types)
            chosen[name] = arguments[name]
    for names in [[*chosen]] * (len(chosen) > 1) + [[name] for name in chosen]:
        which = " and ".join(f"`{name}`" for name in names)
        action = f"donate {which} in jax.jit, if the caller only uses what is returned"
        donated = frozenset(n for name in names for n in chosen[name])
        yield Edit(_definition_of(program), action, donated=donated)


def _is_gradient(value: Value, nodes: Sequence[Node]) -> bool:
    """A gradient has the type of its parameter, but the caller still needs both."""
    node = None if value.producer is None else nodes[value.producer]
    if node and node.op in PLAIN_CALLS and node.phase != "backward":
        return _is_gradient(node.bodies[0].outputs[node.outputs.index(value)], nodes)
    return node is not None and node.phase == "backward"


def _definition_of(program: CompiledProgram) -> Location | None:
    """The first line of the function, where its decorator goes, or else a line of its call."""
    assert program.jaxpr is not None
    sole = sole_jit(program.jaxpr)
    info = jaxprs.open_jaxpr(sole.params["jaxpr"] if sole else program.jaxpr).debug_info
    found = [program.definition]
    if info.func_filename and info.func_lineno:
        found.append(location_at(info.func_filename, info.func_lineno, info.func_name))
    found.append(program.trace.location if program.trace else None)
    found += [x.location for x in program.graph.nodes]
    return next((x for x in found if _is_users(x)), None)
