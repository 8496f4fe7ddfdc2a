"""Reads chosen operands of every operation that a recording kept, wherever they are nested.

A loose operation's are at hand. Those inside a jaxpr come from one compiled program, cut down to
what they depend on, which serves every call of that jaxpr.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..compat import jaxprs, pruning, silencing, tags
from ..compat.jaxprs import Equation
from ..compat.restaging import LOOPS
from ..recorder.entries import Operation, is_deleted, strong
from .routes import Route, routes_to
from .tapping import Tap, Tapping

_WHILE_STEPS = (256, 2**14, 2**20)
_MOST_PROGRAMS = 48
_SECONDS = 2.0
"""After running for so long, one program leaves the remaining calls unread."""


class Reading(NamedTuple):
    tap: Tap
    values: Any
    ran: Any
    """Both have a leading axis for each loop on the route, by step."""


class Taps:
    def __init__(self, is_wanted: Callable[[Any], bool], may_compile: bool) -> None:
        """`is_wanted` takes an equation or an operation."""
        self._is_wanted, self.may_compile = is_wanted, may_compile
        self._inner: dict[int, Any] = {}
        self._has_any: dict[int, bool] = {}
        self._programs: dict[Hashable, _Program] = {}
        self.unread: str | None = None
        """Why some operand could not be read, if so."""

    def routes(self, operation: Operation) -> list[Route]:
        """To the wanted equations of the forward pass. Each starts at the operation itself."""
        if not (self._is_wanted(operation) or self._holds_any(operation)):
            return []
        if operation.primitive.name == "jit":
            jaxpr = operation.params["jaxpr"]
            inputs, outputs = jaxpr.in_avals, jaxpr.out_avals
        else:
            inputs, outputs = (
                [*map(jaxprs.aval_of, x)] for x in (operation.args, operation.results)
            )
        eqn = pruning.equation_of(
            operation.primitive, inputs, operation.params, outputs, operation.source
        )
        whole = jaxprs.closed_over("operation", eqn.invars, [eqn], [])
        return [x for x in routes_to(whole, self._is_wanted, self._inner) if _is_readable(x)]

    def _holds_any(self, operation: Operation) -> bool:
        bodies = [body for _, body in jaxprs.bodies_of(operation)] if self.may_compile else []
        for body in bodies:
            if id(body) not in self._has_any:
                self._has_any[id(body)] = any(routes_to(body, self._is_wanted, self._inner))
        return any(self._has_any[id(body)] for body in bodies)

    def read(self, operation: Operation, taps: Sequence[Tap], x64: bool) -> list[Reading]:
        args = [*map(strong, operation.args)]
        if not taps:
            return []
        if len(taps[0].route) == 1:
            [tap] = taps
            operands = [args[x] for x in tap.operands]
            if not all(map(_is_at_hand, operands)):
                return []
            return [Reading(tap, np.asarray(tap.read(np, *operands)), np.True_)]
        eqn = taps[0].route[0].eqn
        places = tuple(tuple(turn[1:] for turn in tap.route) for tap in taps)
        bodies = tuple(id(body) for _, body in jaxprs.bodies_of(eqn))
        key = bodies, places, eqn.params.get("length"), eqn.params.get("reverse"), x64
        if key not in self._programs and len(self._programs) >= _MOST_PROGRAMS:
            self.unread = self.unread or f"they are in programs after the first {_MOST_PROGRAMS}"
            return []
        with silencing.replaying(x64):
            if key not in self._programs:
                self._programs[key] = _Program(eqn, taps)
            found = self._programs[key].run(args)
        self.unread = self.unread or self._programs[key].unread
        return [Reading(taps[number], *arrays) for number, arrays in found.items()]


class _Program:
    def __init__(self, eqn: Equation, taps: Sequence[Tap]) -> None:
        self._eqn, self._taps = eqn, [*enumerate(taps)]
        self._compiled: dict[Hashable, Any] = {}
        self._seconds = 0.0
        self.unread: str | None = None

    def run(self, args: Sequence[Any]) -> dict[int, Any]:
        missing = tuple(not _is_at_hand(x) for x in args)
        found: dict[int, Any] = {}
        if self._seconds >= _SECONDS:
            self.unread = self.unread or "they are in later calls that take too long to repeat"
            return found
        for steps in _WHILE_STEPS:
            is_new = (steps, missing) not in self._compiled
            if is_new:
                self._compiled[steps, missing] = self._build(steps, missing)
            began = time.perf_counter()
            found = self._compiled[steps, missing](args)
            self._seconds += 0 if is_new else time.perf_counter() - began
            if not any(_is_full(self._taps[x][1].route, ran) for x, (_, ran) in found.items()):
                break
        return found

    def _build(self, while_steps: int, missing: Sequence[bool]) -> Callable[..., dict[int, Any]]:
        whole = jaxprs.closed_over("operation", self._eqn.invars, [self._eqn], [])

        def read_all(unknown: Any, *inputs: Any) -> Any:
            return Tapping(unknown, while_steps).body(whole, inputs, self._taps)[1]

        closed = jax.make_jaxpr(read_all)(
            False, *[jaxprs.struct_of(x.aval) for x in whole.jaxpr.invars]
        )

        def cut(numbers: Sequence[int]) -> tuple[Any, list[Any], list[bool]]:
            return pruning.pruned(closed, [n in numbers for n, _ in self._taps for _ in range(2)])

        def obstacle(used: Sequence[bool]) -> str | None:
            if any(x and y for x, y in zip(used[1:], missing, strict=True)):
                return "they depend on an argument that was donated or not kept"
            return "they depend on a callback" if used[0] else None

        numbers = [number for number, _ in self._taps]
        jaxpr, consts, used = cut(numbers)
        if cause := obstacle(used):
            self.unread = cause
            numbers = [number for number in numbers if not obstacle(cut([number])[2])]
            jaxpr, consts, used = cut(numbers)
        compiled = jax.jit(lambda *arrays: jaxprs.evaluate(jaxpr, arrays))

        def run(args: Sequence[Any]) -> dict[int, Any]:
            chosen = [x for x, is_used in zip(args, used[1:], strict=True) if is_used]
            flat = [*map(np.asarray, compiled(*consts, *chosen))] if numbers else []
            return dict(zip(numbers, zip(flat[::2], flat[1::2], strict=True), strict=True))

        return run


def _is_at_hand(array: Any) -> bool:
    return array is not None and not is_deleted(array) and type(array) is not jax.ShapeDtypeStruct


def _is_full(route: Route, ran: Any) -> bool:
    """Whether a while loop may have outrun its rows, and there is room for more."""
    loops = [x.eqn.primitive.name for x in route[:-1] if x.eqn.primitive.name in LOOPS]
    is_at_end = any(ran.take(-1, axis).any() for axis, op in enumerate(loops) if op == "while")
    return is_at_end and ran.size * 64 ** loops.count("while") <= 2**24


def _is_readable(route: Route) -> bool:
    """Under `vmap`, a while loop goes on computing the lanes that have finished."""
    for eqn, *_ in route:
        if tags.marks_of(eqn.source_info.name_stack).is_backward:
            return False
        if eqn.primitive.name == "while" and eqn.params["cond_jaxpr"].out_avals[0].shape:
            return False
    return True
