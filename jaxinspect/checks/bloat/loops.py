"""Finds the Python loops that were unrolled into a jaxpr, from its equations' tracebacks."""

import ast
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ...graph.calls import Stack, Stacks
from ...jaxpr import jaxprs
from ...model import Location
from ...pysource.frames import Owner
from ..python.syntax import Loop, iterable_of, loops_around, tree_of

MANY_TURNS = 100
MANY_IN_ALL = 300
"""For loops within loops, none of which is long by itself."""
_TURNS_PER_INPUT = 8


@dataclass
class Unrolled:
    """One loop, as reached through one chain of calls."""

    loop: Loop
    location: Location
    counts: Counter[int] = field(default_factory=Counter)
    """For the operations directly in it, how many ran how often."""
    equations: int = 0
    inputs: set[Any] = field(default_factory=set)
    inner: dict[Hashable, "Unrolled"] = field(default_factory=dict)
    turns: int = 0
    is_exact: bool = True
    """If not, `turns` counts the turns of the loops inside it too."""

    def passes(self) -> int:
        """How often its body ran in all. 0 if it holds nothing but other loops."""
        return max(self.counts, key=lambda count: (self.counts[count], -count), default=0)

    def deepest(self) -> int:
        return max([self.passes(), *(x.deepest() for x in self.inner.values())])


def unrolled_in(jaxpr: Any) -> Iterator[Unrolled]:
    """Among the equations of this jaxpr alone, not those nested in it."""
    jaxpr, stacks = jaxprs.open_jaxpr(jaxpr), Stacks()
    repeats = Counter(eqn.source_info.traceback for eqn in jaxpr.eqns)
    if max(repeats.values(), default=0) < MANY_TURNS // 2:  # Warm bytecode reports new offsets.
        return
    by_stack: dict[Hashable, tuple[Stack, list[Any]]] = {}
    for eqn in jaxpr.eqns:
        stack = stacks.of(eqn.source_info.traceback)
        key = stack.sites, stack.way_in, eqn.primitive, str(eqn.source_info.name_stack)[:9]
        by_stack.setdefault(key, (stack, []))[1].append(eqn)
    inputs, outermost = set(jaxpr.invars), dict[Hashable, Unrolled]()
    for stack, eqns in by_stack.values():
        read = {x for eqn in eqns for x in eqn.invars if not isinstance(x, jaxprs.Literal)} & inputs
        level, found = outermost, None
        for name, loop, at in _loops_of(stack):
            found = level.setdefault(name, Unrolled(loop, at))
            found.equations += len(eqns)
            found.inputs |= read
            level = found.inner
        if found:  # A `jnp` function gives all its equations one traceback.
            found.counts[len({id(eqn.source_info.traceback) for eqn in eqns})] += 1
    for found in outermost.values():
        yield from _too_long(found, 1)


def _loops_of(stack: Stack) -> Iterator[tuple[Hashable, Loop, Location]]:
    for depth, site in enumerate(stack.sites):
        for loop in loops_around(site) if site.owner is Owner.USER else ():
            head = loop.generators[0].target if hasattr(loop, "generators") else loop
            yield (stack.sites[:depth], loop), loop, replace(site.location, line=head.lineno)


def _too_long(found: Unrolled, entries: int) -> Iterator[Unrolled]:
    """`entries` is how often the loop was started."""
    deepest = found.deepest()
    found.turns = found.passes() // entries or _written_turns(found) or 0
    if not found.turns and found.inner:
        busiest = max(found.inner.values(), key=Unrolled.deepest)
        found.is_exact = bool(inner := _written_turns(busiest))
        found.turns = (busiest.passes() or deepest) // entries // (inner or 1)
    if len(found.inputs) >= found.turns > 1:
        # A loop over layers or parameters gives each turn other inputs, and is no fault.
        inside = (_too_long(x, entries * found.turns) for x in found.inner.values())
        yield from (x for loops in inside for x in loops)
    elif len(found.inputs) * _TURNS_PER_INPUT >= found.turns >= MANY_TURNS and not found.is_exact:
        return
    elif found.turns >= MANY_TURNS:
        yield found
    else:
        inside = (_too_long(x, entries * max(found.turns, 1)) for x in found.inner.values())
        is_nested = deepest // entries >= MANY_IN_ALL and len(found.inputs) < found.turns
        yield from [x for loops in inside for x in loops] or [found] * is_nested


def _written_turns(found: Unrolled) -> int | None:
    """The length of a loop whose source gives it, as a number or as a name for one."""
    match iterable_of(found.loop):
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return len(items)
        case ast.Call(func=ast.Name(id="range"), args=[ast.Constant(value=int(turns))]):
            return turns
        case ast.Call(func=ast.Name(id="range"), args=[ast.Name(id=name)]):
            values = defaultdict(list)
            for node in ast.walk(tree_of(found.location.file)):
                if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                    values[node.targets[0].id].append(getattr(node.value, "value", None))
            return values[name][0] if [*map(type, values[name])] == [int] else None
    return None
