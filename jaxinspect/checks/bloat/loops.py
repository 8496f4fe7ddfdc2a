"""Finds the Python loops that tracing has written out, from the tracebacks of equations."""

import ast
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from ...graph.calls import Stack, Stacks
from ...jaxpr import jaxprs
from ...model import Location
from ...pysource.frames import Owner
from ...pysource.syntax import LoopNode, iterable_of, loops_around, tree_of
from .weights import Weights

MANY_ITERATIONS = 100
MANY_IN_ALL = 300
"""The limit for nested loops, none of which is long by itself."""
_ITERATIONS_PER_END = 8
_FEW_ITERATIONS = 10
COSTLY, _COSTLY_IF_SHORT = 1_500, 4_000
"""As `Weights` counts. A short loop is more often unrolled on purpose."""
_LAYOUTS = frozenset({"convert_element_type", "reshape", "transpose", "sharding_constraint"})


@dataclass
class UnrolledLoop:
    """One Python loop, as reached through one chain of calls."""

    loop: LoopNode
    location: Location
    counts: Counter[int] = field(default_factory=Counter)
    """A histogram: how many of the operations directly in the loop ran how often."""
    equations: int = 0
    weight: int = 0
    ends: set[Any] = field(default_factory=set)
    """The program's inputs that it reads, and the results that it gives."""
    reads: list[list[set[Any]]] = field(default_factory=list)
    """For each operation that meets one of `ends`, those of each time that it ran."""
    inner: dict[Hashable, "UnrolledLoop"] = field(default_factory=dict)
    entries: int = 1
    """How often it was started."""
    iterations: int = 0
    is_exact: bool = True
    """If False, `iterations` includes the iterations of the loops inside it."""

    @property
    def is_costly(self) -> bool:
        if self.iterations >= MANY_ITERATIONS or self.deepest() // self.entries >= MANY_IN_ALL:
            return self.weight >= COSTLY
        return self.weight // self.entries >= _COSTLY_IF_SHORT

    def meets_new_ends(self) -> bool:
        """Whether each iteration has its own parameters, as a layer does."""
        firsts = (x[: len(x) // self.entries] for x in self.reads)
        halves = ((x[: len(x) // 2], x[len(x) // 2 :]) for x in firsts if len(x) > 1)
        return any(len({*chain(*late)} - {*chain(*early)}) > 1 for early, late in halves)

    def passes(self) -> int:
        """Return how often its body ran in total. 0 if it contains only other loops."""
        return max(self.counts, key=lambda count: (self.counts[count], -count), default=0)

    def deepest(self) -> int:
        """Return how often the busiest body ran, among its own and those nested in it."""
        return max([self.passes(), *(x.deepest() for x in self.inner.values())])


def unrolled_in(jaxpr: Any, weights: Weights) -> Iterator[UnrolledLoop]:
    """Yield the long or costly Python loops among a jaxpr's own equations."""
    jaxpr, stacks = jaxprs.open_jaxpr(jaxpr), Stacks()
    repeats = Counter(eqn.source_info.traceback for eqn in jaxpr.eqns)
    least = _FEW_ITERATIONS if weights.of_body(jaxpr) >= _COSTLY_IF_SHORT else MANY_ITERATIONS
    if max(repeats.values(), default=0) < least // 2:  # Warm bytecode reports new offsets.
        return
    by_stack: dict[Hashable, tuple[Stack, list[Any]]] = {}
    for eqn in jaxpr.eqns:
        stack = stacks.of(eqn.source_info.traceback)
        key = stack.sites, stack.jax_frames, eqn.primitive, str(eqn.source_info.name_stack)[:9]
        by_stack.setdefault(key, (stack, []))[1].append(eqn)
    ends, outermost = _ends_of(jaxpr), dict[Hashable, UnrolledLoop]()
    for stack, eqns in by_stack.values():
        variables = ([*_variables(eqn.invars), *eqn.outvars] for eqn in eqns)
        reads = [{ends[x] for x in operands if x in ends} for operands in variables]
        read, weight = set().union(*reads), sum(map(weights.of, eqns))
        level, found = outermost, None
        for name, loop, at in _loops_of(stack):
            found = level.setdefault(name, UnrolledLoop(loop, at))
            found.equations += len(eqns)
            found.weight += weight
            found.ends |= read
            found.reads += [reads] if read else []
            level = found.inner
        if found:  # A `jnp` function gives all its equations one traceback.
            found.counts[len({id(eqn.source_info.traceback) for eqn in eqns})] += 1
    for found in outermost.values():
        yield from _too_long(found, 1)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, jaxprs.Literal)]


def _ends_of(jaxpr: Any) -> dict[Any, Any]:
    """Each argument, captured array and result, also by its copies in another dtype or layout."""
    ends = {x: x for x in (*jaxpr.invars, *jaxpr.constvars, *_variables(jaxpr.outvars))}
    layouts = (x for x in jaxpr.eqns if x.primitive.name in _LAYOUTS)
    copies = [(source, x.outvars[0]) for x in layouts for source in _variables(x.invars[:1])]
    for known, other in (*copies, *(pair[::-1] for pair in reversed(copies))):
        if known in ends:
            ends.setdefault(other, ends[known])
    return ends


def _loops_of(stack: Stack) -> Iterator[tuple[Hashable, LoopNode, Location]]:
    for depth, site in enumerate(stack.sites):
        for loop in loops_around(site) if site.owner is Owner.USER else ():
            head = loop.generators[0].target if hasattr(loop, "generators") else loop
            yield (stack.sites[:depth], loop), loop, replace(site.location, line=head.lineno)


def _too_long(found: UnrolledLoop, entries: int) -> Iterator[UnrolledLoop]:
    """Yield `found`, or loops inside it, if too long. `entries` is how often it was started."""
    deepest, found.entries = found.deepest(), entries
    found.iterations = found.passes() // entries or _literal_length(found) or 0
    if not found.iterations and found.inner:
        busiest = max(found.inner.values(), key=UnrolledLoop.deepest)
        found.is_exact = bool(inner := _literal_length(busiest))
        found.iterations = (busiest.passes() or deepest) // entries // (inner or 1)
    is_over_layers = found.meets_new_ends()
    if is_over_layers and len(found.ends) >= found.iterations > 1:
        # A loop over layers or parameters meets other ends in each iteration, and is fine.
        inside = (_too_long(x, entries * found.iterations) for x in found.inner.values())
        yield from (x for loops in inside for x in loops)
    elif (
        len(found.ends) * _ITERATIONS_PER_END >= found.iterations >= MANY_ITERATIONS
        and is_over_layers
        and not found.is_exact
    ):
        return
    elif found.iterations >= MANY_ITERATIONS:
        yield found
    else:
        inside = (_too_long(x, entries * max(found.iterations, 1)) for x in found.inner.values())
        is_nested = deepest // entries >= MANY_IN_ALL and len(found.ends) < found.iterations
        is_heavy = found.iterations >= _FEW_ITERATIONS and found.is_costly and not is_over_layers
        within = [x for loops in inside for x in loops]
        yield from within or ([found] if is_nested or is_heavy else [])


def _literal_length(found: UnrolledLoop) -> int | None:
    """Return a loop's length if its source gives it, as a literal or a constant's name."""
    match iterable_of(found.loop):
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return len(items)
        case ast.Call(func=ast.Name(id="range"), args=[ast.Constant(value=int(iterations))]):
            return iterations
        case ast.Call(func=ast.Name(id="range"), args=[ast.Name(id=name)]):
            values = defaultdict(list)
            for node in ast.walk(tree_of(found.location.file)):
                if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                    values[node.targets[0].id].append(getattr(node.value, "value", None))
            return values[name][0] if [*map(type, values[name])] == [int] else None
    return None
