"""Runs equations again without their side effects: no callback is repeated, nothing is donated."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.ref import AbstractRef

from .._jax import core, pxla
from .._jax.jaxprs import is_callback_effect
from ..model.primitives import BRANCHES
from ..pysource.frames import Owner
from ..pysource.functions import owner_of_function
from .bodies import bodies_of, walk
from .host_callbacks import JAX_CALLBACKS, CallbackInfo, callback_of
from .interpreter import bind
from .jaxprs import ClosedJaxpr, Equation, Jaxpr, Var, open_jaxpr
from .rewriter import Rewriter

REFERENCE = "a mutable reference"


def obstacle_of(eqn: Equation, in_branch: bool = False) -> str | None:
    """Why an equation's results cannot be computed again as a whole, or None if they can."""
    name = eqn.primitive.name
    if info := _python_callback_of(eqn):
        # A library's runtime check sits in a branch that a run which returned did not take.
        is_check = in_branch and owner_of_function(info.function) is Owner.LIBRARY
        return None if is_check or not eqn.outvars else f"the callback {info.name}"
    if any(isinstance(x.aval, AbstractRef) for x in (*eqn.invars, *eqn.outvars)):
        return REFERENCE
    if name == "compiled_executable":
        return "an executable whose jaxpr JAX no longer has"
    if name == "pallas_call":  # A kernel's references are its own.
        return None
    bodies = bodies_of(eqn)
    if not bodies and (name == "accelerate" or _has_own_effects(eqn)):
        return f"{name}, which may have side effects"
    inner = (x for _, body in bodies for x in open_jaxpr(body).eqns)
    return next(filter(None, (obstacle_of(x, in_branch or name in BRANCHES) for x in inner)), None)


def has_obstacle(jaxpr: Jaxpr) -> bool:
    return any(map(obstacle_of, open_jaxpr(jaxpr).eqns))


def writes(jaxpr: Jaxpr) -> bool:
    """Whether it changes a mutable array, at any depth."""
    return any(path[-1].primitive.name in ("swap", "addupdate") for path in walk(jaxpr))


def without_references(closed: ClosedJaxpr) -> ClosedJaxpr | None:
    """The same function with plain arrays for the references that it makes.

    None if it makes none, or takes one, whose earlier contents are gone.
    """
    jaxpr = open_jaxpr(closed)
    if any(isinstance(x.aval, AbstractRef) for x in (*jaxpr.invars, *jaxpr.constvars)):
        return None
    if not any(obstacle_of(eqn) == REFERENCE for eqn in jaxpr.eqns):
        return None
    try:
        pure: ClosedJaxpr = pxla._discharge_internal_refs(closed)
    except Exception:  # JAX has no one error for a primitive that it cannot discharge.
        return None
    return pure


def on_contents(closed: ClosedJaxpr) -> ClosedJaxpr | None:
    """The same function on plain arrays, as JAX compiles it. None if JAX cannot make that.

    It takes the contents of each reference in its place, then those of the references that it
    captures. After its results it returns their new contents, in that order.
    """
    try:
        pure: ClosedJaxpr = pxla._discharge_refs(closed)[0]
    except Exception:  # As above.
        return None
    return pure


def _python_callback_of(eqn: Equation) -> CallbackInfo | None:
    """`accelerate` is listed among the callbacks, but it holds a jaxpr, which can be replayed."""
    name = eqn.primitive.name
    return None if name == "accelerate" else callback_of(name, eqn.params)


def _has_own_effects(eqn: Equation) -> bool:
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


class CallbackRewriter(Rewriter):
    """A rewriter whose copies have none of the effects of callbacks."""

    def keeps_effect(self, effect: Any) -> bool:
        return not is_callback_effect(effect)


class _StripEffects(CallbackRewriter):
    def equation(self, eqn: Equation) -> Sequence[Equation]:
        if _python_callback_of(eqn):
            return [zeros for var in eqn.outvars for zeros in _zeros_for(var)]
        return [_without_donation(self.descend(eqn))]


_strip_effects = _StripEffects()


def strip_effects(jaxpr: Jaxpr) -> Jaxpr:
    """The same jaxpr, with zeros in place of each callback, and no donation inside."""
    return _strip_effects(jaxpr)


def apply_without_effects(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """The results of one equation for which `obstacle_of` is None."""
    stripped = _strip_effects.equation(eqn)
    if not stripped:
        return []
    [eqn] = stripped
    with eqn.ctx.manager:
        return bind(eqn.primitive, operands, eqn.params)


def _without_donation(eqn: Equation) -> Equation:
    params = eqn.params
    if any(params.get("donated_invars", ())):
        return eqn.replace(params=params | {"donated_invars": (False,) * len(eqn.invars)})
    if eqn.primitive.name == "device_put":
        copies = [
            type(x).ALWAYS_COPY if "DONATE" in x.name else x for x in params["copy_semantics"]
        ]
        return eqn.replace(params=params | {"copy_semantics": tuple(copies)})
    return eqn


def _zeros_for(var: Var) -> list[Equation]:
    shape, dtype = var.aval.shape, var.aval.dtype
    [eqn] = jax.make_jaxpr(lambda: jax.lax.full((1, *shape), 0, dtype))().eqns
    [reshape] = jax.make_jaxpr(lambda x: x.reshape(shape))(np.zeros((1, *shape), dtype)).eqns
    return [eqn, reshape.replace(invars=eqn.outvars, outvars=[var])]


class RecordedCallback:
    """Stands in for a callback in a replay. Its calls are not recorded."""

    def __init__(self, answer: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
        self._answer = answer

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._answer(args)


class _ReplaceCallbacks(CallbackRewriter):
    def __init__(self, stand_in: Callable[[Equation], RecordedCallback]) -> None:
        super().__init__()
        self._stand_in = stand_in

    def equation(self, eqn: Equation) -> Sequence[Equation]:
        if eqn.primitive.name not in JAX_CALLBACKS:
            return [self.descend(eqn)]
        if not eqn.outvars:
            return []
        params = eqn.params | {"callback": self._stand_in(eqn)}
        if params.get("ordered"):  # The stand-in needs no order, and so no token.
            params["ordered"] = False
        return [eqn.replace(params=params, effects=frozenset())]


def with_recorded_callbacks(
    jaxpr: Jaxpr, stand_in: Callable[[Equation], RecordedCallback]
) -> Jaxpr:
    """The same jaxpr, without the callbacks that return nothing, and with the others replaced."""
    return _ReplaceCallbacks(stand_in)(jaxpr)
