"""A large array or an unrolled loop is baked into a program."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...graph.tensors import tensor_of
from ...hooks import origins
from ...hooks.dispatch import Compilation
from ...jaxpr import jaxprs
from ...model import Finding, Location, Tensor
from ...pysource.frames import Owner, frames_of, owner_of
from ...recorder.samples import spelled
from ...render.units import size
from ..check import Check, Evidence
from ..python.places import ARRAYS
from ..python.reach import Reach
from ..sentences import joined
from .loops import MANY_TURNS, Unrolled, unrolled_in

_MANY_BYTES = 8 * 10**6


@dataclass
class _Constant:
    type: Tensor
    readers: tuple[Any, ...]
    """The first equation to read it, behind those that enclose that one."""


class Bloat(Check):
    """Looks at each program as it is compiled, which takes far longer than the look."""

    kind = "bloat"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._found: dict[Location | None, Finding] = {}

    def findings(self) -> Iterator[Finding]:
        yield from list(self._found.values())

    def on_compiled(self, request: Compilation) -> None:
        if not request.is_miss:
            return
        nested = (body for x in jaxprs.walk(request.jaxpr) for _, body in jaxprs.bodies_of(x[-1]))
        bodies = [*{id(x): x for x in map(jaxprs.open_jaxpr, (request.jaxpr, *nested))}.values()]
        loops = [x for body in bodies if len(body.eqns) >= MANY_TURNS for x in unrolled_in(body)]
        constants = {id(x): x for body in bodies for x in _constants_of(body)}
        found = [*map(self._of_loop, loops)]
        if sum(x.type.nbytes for x in constants.values()) >= _MANY_BYTES:
            found += self._of_constants([*constants.values()])
        for finding in found:
            entries = (x for x in reversed(self.log.cache_entries) if x.cache == "compile")
            trace = next((x.trace for x in entries), None)
            self._found.setdefault(finding.location, replace(finding, trace=trace))

    def _of_loop(self, found: Unrolled) -> Finding:
        turns = f"{found.turns} iterations" + " with the loops inside it" * (not found.is_exact)
        if found.is_exact and found.turns < MANY_TURNS:
            turns += f" ({found.deepest()} with the loops inside it)"
        message = (
            f"This Python loop in `{found.location.function}` is unrolled by tracing: its {turns} "
            f"are written out one by one, as {found.equations:,} equations. The program's size "
            "and its compile time grow with every iteration."
        )
        remedy = (
            "Use `lax.scan` or `lax.fori_loop`, which trace the body once, or `jax.vmap` if the "
            "iterations are independent."
        )
        title = "A long loop is unrolled"
        return Finding(self.kind, "warning", found.location, title, message, remedy)

    def _of_constants(self, constants: list[_Constant]) -> Iterator[Finding]:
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
        yield Finding(self.kind, "warning", at, title, message, remedy)


def _constants_of(body: Any) -> Iterator[_Constant]:
    unread = set(body.constvars)
    for eqn in body.eqns:
        for index, atom in enumerate(eqn.invars):
            is_literal = isinstance(atom, jaxprs.Literal)
            if getattr(atom.aval, "shape", ()) and (is_literal or atom in unread):
                unread -= set() if is_literal else {atom}
                yield _Constant(tensor_of(atom.aval), _readers(eqn, index))


def _readers(eqn: Any, index: int) -> tuple[Any, ...]:
    """A loop or a cond only passes on what its body closes over."""
    for key, body in jaxprs.bodies_of(eqn):
        body = jaxprs.open_jaxpr(body)
        position = index if key == "cond_jaxpr" else index - len(eqn.invars) + len(body.invars)
        if (
            0 <= position < len(body.invars)
            and body.invars[position].aval == eqn.invars[index].aval
        ):
            for inner in body.eqns:
                for number, atom in enumerate(inner.invars):
                    if atom is body.invars[position]:
                        return eqn, *_readers(inner, number)
    return (eqn,)


def _name_of(tensor: Tensor) -> str | None:
    """What the function that is being compiled calls an array of this size."""
    origin = origins.of_running_jit(sys._getframe())
    reads = Reach(origin.call).reads.values() if origin and origin.call else ()
    arrays = [x.place for x in reads if isinstance(x.place.value, ARRAYS)]
    alike = [x for x in arrays if x.value.shape == tensor.shape]
    alike = alike or [x for x in arrays if sorted(x.value.shape) == sorted(tensor.shape)]
    return alike[0].path if alike else None
