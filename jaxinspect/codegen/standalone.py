"""Stages a jaxpr again without all that ties it to this process.

That is its mesh, its captured arrays, its callbacks, and the primitives that libraries define.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..jaxpr import jaxprs
from ..jaxpr.expanding import OneDevice, over_grid
from ..jaxpr.host_callbacks import host_of
from ..jaxpr.jaxprs import Equation, Jaxpr, Literal
from ..jaxpr.restaging import HOLDERS, Bindings
from ..pysource.frames import Owner, frames_of
from ..pysource.functions import owner_of_function
from ..pysource.sites import Sites
from .source.import_paths import home_of


class NotPortableError(ValueError):
    """Says what cannot be written with JAX alone."""


def constants_in(closed: Jaxpr) -> dict[int, tuple[Any, Any]]:
    """Each array that it captures, at any depth, with its type, by `id`."""
    return {id(value): (value, aval) for value, aval in _constants(closed, set())}


def _constants(closed: Jaxpr, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    if id(closed) in seen:
        return
    seen.add(id(closed))
    jaxpr = jaxprs.open_jaxpr(closed)
    avals = (var.aval for var in jaxpr.constvars)
    yield from zip(getattr(closed, "consts", ()), avals, strict=False)
    for eqn in jaxpr.eqns:
        yield from ((x.val, x.aval) for x in eqn.invars if type(x) is Literal and x.aval.shape)
        for _, body in jaxprs.bodies_of(eqn):
            yield from _constants(body, seen)


class _Substituted(Bindings):
    def __init__(self, closed: Jaxpr, inputs: Sequence[Any], constants: Mapping[int, Any]) -> None:
        super().__init__(closed, inputs)
        self._constants = constants

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        pairs = zip(atoms, super().read(atoms), strict=True)
        return [self._constants.get(id(a.val if type(a) is Literal else x), x) for a, x in pairs]


class Standalone(OneDevice):
    """A subclass says what stands for a callback that has results."""

    def __init__(self, constants: Mapping[int, Any]) -> None:
        """`constants` has what stands for each captured array, by its `id`."""
        self._constants = constants
        self._route: list[Equation] = []
        """The equation in hand, behind those that hold it."""

    def place(self) -> str:
        """The user's line of the equation in hand, as the end of a phrase."""
        tracebacks = (eqn.source_info.traceback for eqn in reversed(self._route))
        location = Sites().locate(frame for x in tracebacks for frame in frames_of(x))
        return f" at {location}" if location else ""

    def results_of_callback(self, eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def failed_check(self) -> None:
        """Stages what happens where a library's runtime check would raise."""

    def bindings(self, closed: Jaxpr, inputs: Sequence[Any]) -> Bindings:
        return _Substituted(closed, inputs, self._constants)

    def apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        self._route.append(eqn)
        try:
            return self._replace(eqn, operands)
        finally:
            self._route.pop()

    def _replace(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name, bodies = eqn.primitive.name, jaxprs.bodies_of(eqn)
        if name == "device_put":
            return operands
        if name == "accelerate" and bodies:
            return self.evaluate(bodies[0][1], *operands)
        if host := host_of(name, eqn.params):
            if not eqn.outvars:
                return []
            in_branch = any(x.primitive.name == "cond" for x in self._route)
            if in_branch and owner_of_function(host.function) is Owner.LIBRARY:
                self.failed_check()
                return [jnp.zeros(x.aval.shape, x.aval.dtype) for x in eqn.outvars]
            return self.results_of_callback(eqn, operands)
        if name == "ffi_call":
            raise NotPortableError(f"the foreign function that it calls{self.place()}")
        if name == "pallas_call":
            return self._traced(eqn, over_grid(eqn), operands)
        if name not in HOLDERS and home_of(eqn.primitive) is None:
            return self._traced(eqn, lambda *xs: eqn.primitive.impl(*xs, **eqn.params), operands)
        return super().apply(eqn, operands)

    def _traced(self, eqn: Equation, function: Any, operands: Sequence[Any]) -> Sequence[Any]:
        """An equation by way of an implementation that is written in JAX."""
        refusal = NotPortableError(f"the primitive `{eqn.primitive.name}`{self.place()}")
        try:
            closed = jax.make_jaxpr(function)(*operands)
        except Exception as error:  # One that needs real numbers may raise anything.
            raise refusal from error
        if any(_is_same(path[-1], eqn) for path in jaxprs.walk(closed)):
            raise refusal
        return self.evaluate(closed, *operands)


def _is_same(inner: Equation, outer: Equation) -> bool:
    """The default implementation only binds the primitive again."""
    pairs = zip(inner.params.values(), outer.params.values(), strict=False)
    return inner.primitive is outer.primitive and all(x is y for x, y in pairs)
