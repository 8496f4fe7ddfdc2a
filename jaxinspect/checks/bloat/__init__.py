"""A program is slow to compile: it holds a large array, an unrolled loop or many layers."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...graph.tensors import tensor_of
from ...hooks import origins
from ...hooks.events import handles
from ...hooks.jit_caches import Compilation, compiled
from ...jaxpr import jaxprs
from ...jaxpr.bodies import bodies_of, links_of, walk
from ...model import CacheEntry, Finding, Location, Tensor
from ...model.findings import Severity
from ...pysource.frames import Owner, frames_of, owner_of
from ...pysource.objects import ARRAYS
from ...pysource.reach import ReachableValues
from ...recorder.samples import spelled
from ...render.units import size
from ..check import Check, Evidence
from ..sentences import joined
from .loops import MANY_ITERATIONS, UnrolledLoop, unrolled_in
from .parts import large_program
from .scans import unrolled_scans
from .weights import Weights

_MANY_BYTES = 8 * 10**6
_LARGE_PROGRAM = 5_000
"""As `Weights` counts."""


@dataclass
class _CapturedArray:
    type: Tensor
    readers: tuple[Any, ...]
    """The first equation that reads it, preceded by the equations that enclose that one."""


class Bloat(Check):
    """Inspects each jaxpr as it is compiled, which costs little beside the compilation."""

    kind = "bloat"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._found: dict[Location | None, Finding] = {}
        self._large: dict[str, CacheEntry] = {}
        """By name, the first large program that no unrolled loop accounts for."""

    def findings(self) -> Iterator[Finding]:
        yield from list(self._found.values())
        for entry in list(self._large.values()):
            if entry.trace and entry.trace.graph:
                yield large_program(entry, entry.trace.graph)

    @handles(compiled)
    def on_compiled(self, request: Compilation) -> None:
        if not request.is_miss:
            return
        nested = (body for x in walk(request.jaxpr) for _, body in bodies_of(x[-1]))
        bodies = [*{id(x): x for x in map(jaxprs.open_jaxpr, (request.jaxpr, *nested))}.values()]
        weights = Weights()
        loops = [x for body in bodies for x in unrolled_in(body, weights)]
        constants = {id(x): x for body in bodies for x in _constants_of(body)}
        found = [*map(self._of_loop, loops), *unrolled_scans(bodies, weights, self.sites)]
        if sum(x.type.nbytes for x in constants.values()) >= _MANY_BYTES:
            found += self._of_constants([*constants.values()])
        is_large = weights.of_body(request.jaxpr) >= _LARGE_PROGRAM
        if not (found or is_large):
            return
        own = (x for x in reversed(self.log.cache_entries) if x.cache == "compile")
        entry = next(own, None)
        for finding in found:
            finding.trace = entry.trace if entry else None
            earlier = self._found.get(finding.location)
            if earlier is None or not earlier.is_at_least(finding.severity):
                self._found[finding.location] = finding
        is_its_own = entry is not None and entry.seconds == request.seconds
        if entry and is_its_own and is_large and not any(x.is_costly for x in loops):
            self._large.setdefault(entry.name, entry)

    def _of_loop(self, found: UnrolledLoop) -> Finding:
        iterations = f"{found.iterations} iterations"
        if not found.is_exact:
            iterations += " with the loops inside it"
        elif found.iterations < min(MANY_ITERATIONS, in_all := found.deepest() // found.entries):
            iterations += f" ({in_all} with the loops inside it)"
        equations = f"{found.equations:,} equations"
        if found.weight >= 2 * found.equations:
            equations += f" that cost about as much as {found.weight:,} plain ones"
        message = (
            f"This Python loop in `{found.location.function}` is unrolled by tracing: its "
            f"{iterations} are written out one by one, as {equations}. The program's size and its "
            "compile time grow with every iteration."
        )
        remedy = (
            "Use `lax.scan` or `lax.fori_loop`, which trace the body once, or `jax.vmap` if the "
            "iterations are independent."
        )
        title = (
            "A long loop is unrolled"
            if found.iterations >= MANY_ITERATIONS
            else "A loop is unrolled"
        )
        severity: Severity = "warning" if found.is_costly else "note"
        return Finding(
            self.kind, severity, found.location, title, message, remedy, cause="unrolled-loop"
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
