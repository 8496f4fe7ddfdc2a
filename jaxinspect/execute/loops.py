"""Reaches any step of a scan or a while loop through one compiled program."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from ..hooks.replaying import replaying
from ..jaxpr import jaxprs
from ..jaxpr.bodies import LoopLayout
from ..jaxpr.interpreter import where_running, zeros_of
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..jaxpr.side_effects import strip_effects
from ..runtime.settings import RunContext
from .shortcuts import is_on_one_cpu

Carry = Sequence[Any]
_UNBOUNDED = np.iinfo(np.int32).max
_MOST_CHECKPOINTS = 4
_compiled: "WeakKeyDictionary[Any, dict[Any, Callable[..., Any]]]" = WeakKeyDictionary()


class Loop:
    """One execution of a loop. Steps count from 0 in the order that they run."""

    def __init__(self, eqn: Equation, operands: Sequence[Any], context: RunContext) -> None:
        self._eqn, self._context = eqn, context
        self.is_scan = eqn.primitive.name == "scan"
        layout = LoopLayout.of(eqn)
        self.body, self._tested = layout.body, layout.test_consts
        self.carried = layout.carry
        """Where the carry lies among the operands."""
        test_consts, consts, self._first, self._sliced = layout.split(operands)
        self._fixed = [*test_consts, *consts]
        self._checkpoints: dict[int, Carry] = {}

    @property
    def length(self) -> int:
        return int(self._eqn.params["length"] if self.is_scan else self._whole[0])

    @property
    def outputs(self) -> list[Any]:
        return [*self._whole[1], *self._whole[2]]

    def row_of(self, step: int) -> int:
        """The row of a scan's `xs` and `ys` for a step. It is its own inverse."""
        return self.length - 1 - step if self._eqn.params.get("reverse") else step

    def operand_of(self, index: int) -> int:
        """The operand that feeds this input of the body."""
        return index + self._tested

    def inputs_at(self, step: int) -> list[Any]:
        with replaying(self._context):
            rows = [_row(x, self.row_of(step)) for x in self._sliced]
        return [*self._fixed[self._tested :], *self.carry_at(step), *rows]

    def carry_at(self, step: int) -> Carry:
        """The carry that goes into a step. At `length`, the one that comes out of the last."""
        if step and step not in self._checkpoints:
            start = max((x for x in self._checkpoints if x < step), default=0)
            carry = self._advance(self.carry_at(start), start, step)[1]
            if len(self._checkpoints) >= _MOST_CHECKPOINTS:
                del self._checkpoints[max(self._checkpoints, key=lambda x: (x > step, -x))]
            self._checkpoints[step] = carry
        return self._checkpoints[step] if step else self._first

    def starting_with(self, index: int, value: Any) -> "Loop":
        """The same loop, with another first value for one part of its carry."""
        first = [*self._first[:index], value, *self._first[index + 1 :]]
        return Loop(self._eqn, [*self._fixed, *first, *self._sliced], self._context)

    def first_step(self, test: Callable[[Carry], bool], start: int, stop: int) -> int:
        """The step that makes `test` true, if it is false of the carry at `start`, true at `stop`.

        It bisects, so where the test turns true more than once, this is one of those steps.
        """
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if test(self.carry_at(middle)) else (middle, stop)
        return start

    @cached_property
    def _whole(self) -> tuple[Any, Carry, Sequence[Any]]:
        return self._advance(self._first, 0, self.length if self.is_scan else _UNBOUNDED)

    def _advance(self, carry: Carry, start: int, stop: int) -> tuple[Any, Carry, Sequence[Any]]:
        params, programs = self._eqn.params, _compiled.setdefault(self.body, {})
        key = params.get("length"), params.get("reverse"), params.get("cond_jaxpr"), self.carried
        with replaying(self._context):
            if key not in programs:
                programs[key] = jax.jit(_scanner(self._eqn) if self.is_scan else _looper(self._eqn))
            types = [var.aval for var in self._eqn.invars[self.carried.start : self.carried.stop]]
            # One type for the first carry and for later ones, or the loop would compile twice.
            carry = [_strong(x, aval) for x, aval in zip(carry, types, strict=True)]
            bounds = np.int32(start), np.int32(stop)
            return tuple(programs[key](self._fixed, carry, self._sliced, *bounds))


def _row(array: Any, index: int) -> Any:
    return np.asarray(array)[index] if is_on_one_cpu(array) else array[index]


def _strong(value: Any, aval: Any) -> Any:
    is_weak = getattr(value, "weak_type", not hasattr(value, "shape"))
    return np.asarray(value, aval.dtype) if is_weak else value


def _caller(jaxpr: Jaxpr) -> Callable[..., list[Any]]:
    # A copy: the program is cached for as long as the body lives, so it must not hold the body.
    copy = jaxprs.replace_jaxpr(strip_effects(jaxpr))
    return lambda *arrays: [
        jax.lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x
        for x in map(jnp.asarray, jaxprs.evaluate(copy, arrays))
    ]


def _scanner(eqn: Equation) -> Callable[..., Any]:
    body = _caller(eqn.params["jaxpr"])
    length, is_reversed = eqn.params["length"], eqn.params["reverse"]
    stacked = [var.aval for var in eqn.outvars[len(LoopLayout.of(eqn).carry) :]]

    def advance(fixed: Any, carry: Any, sliced: Any, start: Any, stop: Any) -> Any:
        def step(index: Any, state: Any) -> Any:
            row = length - 1 - index if is_reversed else index
            rows = [jax.lax.dynamic_index_in_dim(x, row, keepdims=False) for x in sliced]
            results = body(*fixed, *state[0], *rows)
            pairs = zip(state[1], results[len(carry) :], strict=True)
            written = [jax.lax.dynamic_update_index_in_dim(x, y, row, 0) for x, y in pairs]
            return results[: len(carry)], written

        state = carry, [*map(zeros_of, stacked)]
        return stop, *(jax.lax.fori_loop(start, stop, step, state) if length else state)

    return advance


def _looper(eqn: Equation) -> Callable[..., Any]:
    test, body = _caller(eqn.params["cond_jaxpr"]), _caller(eqn.params["body_jaxpr"])
    tested = eqn.params["cond_nconsts"]

    def advance(fixed: Any, carry: Any, _sliced: Any, start: Any, stop: Any) -> Any:
        def goes_on(state: Any) -> Any:
            return (state[0] < stop) & test(*fixed[:tested], *state[1])[0].any()

        def step(state: Any) -> Any:
            results = body(*fixed[tested:], *state[1])
            [lanes] = test(*fixed[:tested], *state[1])
            return state[0] + 1, where_running(lanes, results, state[1])

        return *jax.lax.while_loop(goes_on, step, (start, carry)), []

    return advance
