"""A large array or an unrolled loop is baked into a program."""

import ast
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..graph.calls import Stack, Stacks
from ..graph.tensors import tensor_of
from ..hooks import origins
from ..hooks.events import handles
from ..hooks.jit_caches import Compilation, compiled
from ..jaxpr import jaxprs
from ..jaxpr.bodies import bodies_of, links_of, walk
from ..model import Finding, Location, Tensor
from ..pysource.frames import Owner, frames_of, owner_of
from ..pysource.objects import ARRAYS
from ..pysource.reach import ReachableValues
from ..pysource.syntax import LoopNode, iterable_of, loops_around, tree_of
from ..recorder.samples import spelled
from ..render.units import size
from .check import Check, Evidence
from .sentences import joined

_MANY_BYTES = 8 * 10**6
MANY_ITERATIONS = 100
MANY_IN_ALL = 300
"""The limit for nested loops, none of which is long by itself."""
_ITERATIONS_PER_INPUT = 8


@dataclass
class _CapturedArray:
    type: Tensor
    readers: tuple[Any, ...]
    """The first equation that reads it, preceded by the equations that enclose that one."""


@dataclass
class UnrolledLoop:
    """One Python loop, as reached through one chain of calls."""

    loop: LoopNode
    location: Location
    counts: Counter[int] = field(default_factory=Counter)
    """A histogram: how many of the operations directly in the loop ran how often."""
    equations: int = 0
    inputs: set[Any] = field(default_factory=set)
    inner: dict[Hashable, "UnrolledLoop"] = field(default_factory=dict)
    iterations: int = 0
    is_exact: bool = True
    """If False, `iterations` includes the iterations of the loops inside it."""

    def passes(self) -> int:
        """Return how often its body ran in total. 0 if it contains only other loops."""
        return max(self.counts, key=lambda count: (self.counts[count], -count), default=0)

    def deepest(self) -> int:
        """Return how often the busiest body ran, among its own and those nested in it."""
        return max([self.passes(), *(x.deepest() for x in self.inner.values())])


class Bloat(Check):
    """Inspects each jaxpr as it is compiled, which costs little beside the compilation."""

    kind = "bloat"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._found: dict[Location | None, Finding] = {}

    def findings(self) -> Iterator[Finding]:
        yield from list(self._found.values())

    @handles(compiled)
    def on_compiled(self, request: Compilation) -> None:
        if not request.is_miss:
            return
        nested = (body for x in walk(request.jaxpr) for _, body in bodies_of(x[-1]))
        bodies = [*{id(x): x for x in map(jaxprs.open_jaxpr, (request.jaxpr, *nested))}.values()]
        loops = [
            x for body in bodies if len(body.eqns) >= MANY_ITERATIONS for x in unrolled_in(body)
        ]
        constants = {id(x): x for body in bodies for x in _constants_of(body)}
        found = [*map(self._of_loop, loops)]
        if sum(x.type.nbytes for x in constants.values()) >= _MANY_BYTES:
            found += self._of_constants([*constants.values()])
        for finding in found:
            entries = (x for x in reversed(self.log.cache_entries) if x.cache == "compile")
            trace = next((x.trace for x in entries), None)
            self._found.setdefault(finding.location, replace(finding, trace=trace))

    def _of_loop(self, found: UnrolledLoop) -> Finding:
        iterations = f"{found.iterations} iterations"
        if not found.is_exact:
            iterations += " with the loops inside it"
        elif found.iterations < MANY_ITERATIONS:
            iterations += f" ({found.deepest()} with the loops inside it)"
        message = (
            f"This Python loop in `{found.location.function}` is unrolled by tracing: its "
            f"{iterations} are written out one by one, as {found.equations:,} equations. The "
            "program's size and its compile time grow with every iteration."
        )
        remedy = (
            "Use `lax.scan` or `lax.fori_loop`, which trace the body once, or `jax.vmap` if the "
            "iterations are independent."
        )
        title = "A long loop is unrolled"
        return Finding(
            self.kind, "warning", found.location, title, message, remedy, cause="unrolled-loop"
        )

    def _of_constants(self, constants: list[_CapturedArray]) -> Iterator[Finding]:
        largest = max(constants, key=lambda x: x.type.nbytes)
        frames = [x for eqn in largest.readers[::-1] for x in frames_of(eqn.source_info.traceback)]
        at = self.sites.locate(frames)
        if at is None or owner_of(at.file) is not Owner.USER:
            return
        name, total = _name_of(largest.type), sum(x.type.nbytes for x in constants)
        array = f"{f'`{name}`, a' if name else 'A'} {spelled(largest.type)} array"
        others = f"With {len(constants) - 1:,} more, the constants come to {size(total)}."
        message = joined(
            f"{array} of {size(largest.type.nbytes)}, is closed over or made with NumPy, not "
            "passed as an argument.",
            "So it is captured as a constant, and baked into the compiled program, which takes "
            "longer to compile and holds a copy.",
            others if size(total) != size(largest.type.nbytes) else "",
        )
        remedy = f"Pass {f'`{name}`' if name else 'it'} to the jitted function as an argument."
        title = "A large array is baked into the program"
        yield Finding(self.kind, "warning", at, title, message, remedy, cause="large-constant")


def _constants_of(body: Any) -> Iterator[_CapturedArray]:
    unread = set(body.constvars)
    for eqn in body.eqns:
        for index, atom in enumerate(eqn.invars):
            is_literal = isinstance(atom, jaxprs.Literal)
            if getattr(atom.aval, "shape", ()) and (is_literal or atom in unread):
                if not is_literal:
                    unread.remove(atom)
                yield _CapturedArray(tensor_of(atom.aval), _readers(eqn, index))


def _readers(eqn: Any, index: int) -> tuple[Any, ...]:
    """Follow an operand into loops and conds, to the first equation that really reads it."""
    for link in links_of(eqn):
        body = jaxprs.open_jaxpr(link.body)
        var = body.invars[link.feeds.index(index)] if index in link.feeds else None
        if var is not None and var.aval == eqn.invars[index].aval:
            for inner in body.eqns:
                for number, atom in enumerate(inner.invars):
                    if atom is var:
                        return eqn, *_readers(inner, number)
    return (eqn,)


def _name_of(tensor: Tensor) -> str | None:
    """Guess the variable that holds a constant of this shape, in the function being compiled."""
    origin = origins.of_running_jit(sys._getframe())
    reads = ReachableValues(origin.call).reads.values() if origin and origin.call else ()
    arrays = [x.place for x in reads if isinstance(x.place.value, ARRAYS)]
    alike = [x for x in arrays if x.value.shape == tensor.shape]
    alike = alike or [x for x in arrays if sorted(x.value.shape) == sorted(tensor.shape)]
    return alike[0].path if alike else None


def unrolled_in(jaxpr: Any) -> Iterator[UnrolledLoop]:
    """Yield the long Python loops among a jaxpr's own equations, found from their tracebacks."""
    jaxpr, stacks = jaxprs.open_jaxpr(jaxpr), Stacks()
    repeats = Counter(eqn.source_info.traceback for eqn in jaxpr.eqns)
    if (
        max(repeats.values(), default=0) < MANY_ITERATIONS // 2
    ):  # Warm bytecode reports new offsets.
        return
    by_stack: dict[Hashable, tuple[Stack, list[Any]]] = {}
    for eqn in jaxpr.eqns:
        stack = stacks.of(eqn.source_info.traceback)
        key = stack.sites, stack.jax_frames, eqn.primitive, str(eqn.source_info.name_stack)[:9]
        by_stack.setdefault(key, (stack, []))[1].append(eqn)
    inputs, outermost = set(jaxpr.invars), dict[Hashable, UnrolledLoop]()
    for stack, eqns in by_stack.values():
        read = {x for eqn in eqns for x in eqn.invars if not isinstance(x, jaxprs.Literal)} & inputs
        level, found = outermost, None
        for name, loop, at in _loops_of(stack):
            found = level.setdefault(name, UnrolledLoop(loop, at))
            found.equations += len(eqns)
            found.inputs |= read
            level = found.inner
        if found:  # A `jnp` function gives all its equations one traceback.
            found.counts[len({id(eqn.source_info.traceback) for eqn in eqns})] += 1
    for found in outermost.values():
        yield from _too_long(found, 1)


def _loops_of(stack: Stack) -> Iterator[tuple[Hashable, LoopNode, Location]]:
    for depth, site in enumerate(stack.sites):
        for loop in loops_around(site) if site.owner is Owner.USER else ():
            head = loop.generators[0].target if hasattr(loop, "generators") else loop
            yield (stack.sites[:depth], loop), loop, replace(site.location, line=head.lineno)


def _too_long(found: UnrolledLoop, entries: int) -> Iterator[UnrolledLoop]:
    """Yield `found`, or loops inside it, if too long. `entries` is how often it was started."""
    deepest = found.deepest()
    found.iterations = found.passes() // entries or _literal_length(found) or 0
    if not found.iterations and found.inner:
        busiest = max(found.inner.values(), key=UnrolledLoop.deepest)
        found.is_exact = bool(inner := _literal_length(busiest))
        found.iterations = (busiest.passes() or deepest) // entries // (inner or 1)
    if len(found.inputs) >= found.iterations > 1:
        # A loop over layers or parameters reads other inputs in each iteration, and is fine.
        inside = (_too_long(x, entries * found.iterations) for x in found.inner.values())
        yield from (x for loops in inside for x in loops)
    elif (
        len(found.inputs) * _ITERATIONS_PER_INPUT >= found.iterations >= MANY_ITERATIONS
        and not found.is_exact
    ):
        return
    elif found.iterations >= MANY_ITERATIONS:
        yield found
    else:
        inside = (_too_long(x, entries * max(found.iterations, 1)) for x in found.inner.values())
        is_nested = deepest // entries >= MANY_IN_ALL and len(found.inputs) < found.iterations
        yield from [x for loops in inside for x in loops] or ([found] if is_nested else [])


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
