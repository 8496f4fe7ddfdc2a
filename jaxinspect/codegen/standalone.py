"""Stages a jaxpr again without all that ties it to this process.

That is its mesh, its captured arrays, its callbacks, and the primitives that libraries define.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from ..jaxpr.bodies import walk
from ..jaxpr.host_callbacks import callback_of
from ..jaxpr.interpreter import REBUILDABLE, zeros_like_results
from ..jaxpr.jaxprs import Equation
from ..model.primitives import BRANCHES, CALLS
from ..pysource.frames import Owner, frames_of
from ..pysource.functions import owner_of_function
from ..pysource.sites import Sites
from ..transforms.single_device import OneDevice, over_grid
from .source.import_paths import home_of


class NotPortableError(ValueError):
    """Part of a program cannot be written with JAX alone. The message names it."""


class Standalone(OneDevice):
    """Evaluates a jaxpr with only JAX's own primitives. A subclass replaces the callbacks."""

    def __init__(self, constants: Mapping[int, Any]) -> None:
        super().__init__(constants)
        self._eqn_stack: list[Equation] = []
        """The current equation, after those that enclose it."""

    def place(self) -> str:
        """The user's line of the current equation, as the end of a phrase."""
        tracebacks = (eqn.source_info.traceback for eqn in reversed(self._eqn_stack))
        location = Sites().locate(frame for x in tracebacks for frame in frames_of(x))
        return f" at {location}" if location else ""

    def results_of_callback(self, eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def failed_check(self) -> None:
        """Stages what happens where a library's runtime check would raise."""

    def apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        self._eqn_stack.append(eqn)
        try:
            return self._replace(eqn, operands)
        finally:
            self._eqn_stack.pop()

    def _replace(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if name == "device_put":
            return operands
        if name in CALLS:  # Before the callbacks, which `accelerate` is listed among.
            return super().apply(eqn, operands)
        if host := callback_of(name, eqn.params):
            if not eqn.outvars:
                return []
            in_branch = any(x.primitive.name in BRANCHES for x in self._eqn_stack)
            if in_branch and owner_of_function(host.function) is Owner.LIBRARY:
                self.failed_check()
                return zeros_like_results(eqn)
            return self.results_of_callback(eqn, operands)
        if name == "ffi_call":
            raise NotPortableError(f"the foreign function that it calls{self.place()}")
        if name == "pallas_call":
            return self._traced(eqn, over_grid(eqn), operands)
        if name not in REBUILDABLE and home_of(eqn.primitive) is None:
            return self._traced(eqn, lambda *xs: eqn.primitive.impl(*xs, **eqn.params), operands)
        return super().apply(eqn, operands)

    def _traced(self, eqn: Equation, function: Any, operands: Sequence[Any]) -> Sequence[Any]:
        """Evaluate an equation through `function`, an implementation that is written in JAX."""
        refusal = NotPortableError(f"the primitive `{eqn.primitive.name}`{self.place()}")
        try:
            closed = jax.make_jaxpr(function)(*operands)
        except Exception as error:  # One that needs real numbers may raise anything.
            raise refusal from error
        if any(_is_same(path[-1], eqn) for path in walk(closed)):
            raise refusal
        return self.evaluate(closed, *operands)


def _is_same(inner: Equation, outer: Equation) -> bool:
    """Whether an implementation only binds its primitive again, as the default one does."""
    pairs = zip(inner.params.values(), outer.params.values(), strict=False)
    return inner.primitive is outer.primitive and all(x is y for x, y in pairs)
