"""Running equations again with no effect on the world."""

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

from .._jax import AbstractRef, config, core
from ..hooks import hub
from ..pysource.frames import Owner
from ..pysource.functions import owner_of_function
from .host_callbacks import JAX_KINDS, host_of
from .jaxprs import Equation, Jaxpr, bodies_of, map_bodies, open_jaxpr

_silenced: "weakref.WeakKeyDictionary[Any, Jaxpr | None]" = weakref.WeakKeyDictionary()


@contextmanager
def replaying(x64: bool = False) -> Iterator[None]:
    """Compute outside any trace, unheard, and with none of JAX's own checks to stop at a NaN."""
    with ExitStack() as stack:
        stack.enter_context(hub.muted())
        stack.enter_context(core.eval_context())
        stack.enter_context(jax.transfer_guard("allow"))
        stack.enter_context(np.errstate(all="ignore"))
        for option in (config.debug_nans, config.debug_infs, config.debug_key_reuse):
            if option.value:
                stack.enter_context(option(False))
        if x64:
            stack.enter_context(config.enable_x64(True))
        yield


def obstacle_of(eqn: Equation, in_branch: bool = False) -> str | None:
    """Why an equation's results cannot be computed again as a whole, if they cannot."""
    name = eqn.primitive.name
    if name != "accelerate" and (host := host_of(name, eqn.params)):
        # A library's runtime check sits in a branch that a run which returned did not take.
        is_check = in_branch and owner_of_function(host.function) is Owner.LIBRARY
        return None if is_check or not eqn.outvars else f"the callback {host.name}"
    if any(isinstance(x.aval, AbstractRef) for x in (*eqn.invars, *eqn.outvars)):
        return "a mutable reference"
    if name == "compiled_executable":
        return "an executable whose jaxpr JAX no longer has"
    bodies = bodies_of(eqn)
    if name == "pallas_call":  # A kernel's references are its own.
        return None
    if not bodies and (name == "accelerate" or _has_own_effects(eqn)):
        return f"{name}, which may have side effects"
    inner = (x for _, body in bodies for x in open_jaxpr(body).eqns)
    return next(filter(None, (obstacle_of(x, in_branch or name == "cond") for x in inner)), None)


def _has_own_effects(eqn: Equation) -> bool:
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


def silenced(jaxpr: Jaxpr) -> Jaxpr:
    """The same jaxpr, with zeros in place of each callback, and no donation inside."""
    if jaxpr not in _silenced:
        copy = _rewritten(jaxpr, silenced_equation)
        _silenced[jaxpr] = None if copy is jaxpr else copy  # One that held its key would never go.
    return _silenced[jaxpr] or jaxpr


def silenced_equation(eqn: Equation) -> Sequence[Equation]:
    name = eqn.primitive.name
    if name != "accelerate" and host_of(name, eqn.params):
        return [zeros for var in eqn.outvars for zeros in _zeros_for(var)]
    params = map_bodies(eqn.params, silenced)
    if any(params.get("donated_invars", ())):
        params["donated_invars"] = (False,) * len(eqn.invars)
    if name == "device_put":
        params["copy_semantics"] = tuple(
            type(x).ALWAYS_COPY if "DONATE" in x.name else x for x in params["copy_semantics"]
        )
    return [_with_params(eqn, params)]


class RecordedCallback:
    """Stands in for a callback in a replay. No listener hears it run."""

    def __init__(self, answer: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
        self._answer = answer

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self._answer(args)


def with_recorded_callbacks(
    jaxpr: Jaxpr, stand_in: Callable[[Equation], RecordedCallback]
) -> Jaxpr:
    """The same jaxpr, without the callbacks that return nothing, and with the others replaced."""
    copies: dict[int, Jaxpr] = {}

    def rewrite(body: Jaxpr) -> Jaxpr:
        if id(body) not in copies:
            copies[id(body)] = _rewritten(body, rewrite_equation)
        return copies[id(body)]

    def rewrite_equation(eqn: Equation) -> Sequence[Equation]:
        name = eqn.primitive.name
        if name not in JAX_KINDS:
            return [_with_params(eqn, map_bodies(eqn.params, rewrite))]
        if not eqn.outvars:
            return []
        params = eqn.params | {"callback": stand_in(eqn)}
        if params.get("ordered"):  # The stand-in needs no order, and so no token.
            params["ordered"] = False
        return [eqn.replace(params=params, effects=frozenset())]

    return rewrite(jaxpr)


def _rewritten(jaxpr: Jaxpr, rewrite: Callable[[Equation], Sequence[Equation]]) -> Jaxpr:
    inner = open_jaxpr(jaxpr)
    eqns = [new for eqn in inner.eqns for new in rewrite(eqn)]
    if len(eqns) == len(inner.eqns) and all(map(operator.is_, eqns, inner.eqns)):
        return jaxpr
    copy = inner.replace(eqns=eqns, effects=_without_callbacks(inner.effects))
    return copy if inner is jaxpr else jaxpr.replace(jaxpr=copy)


def _with_params(eqn: Equation, params: dict[str, Any]) -> Equation:
    if all(params[key] is value for key, value in eqn.params.items()):
        return eqn
    return eqn.replace(params=params, effects=_without_callbacks(eqn.effects))


def _without_callbacks(effects: Any) -> Any:
    modules = ("jax._src.debugging", "jax._src.callback")
    return frozenset(effect for effect in effects if type(effect).__module__ not in modules)


def _zeros_for(var: Any) -> list[Equation]:
    shape, dtype = var.aval.shape, var.aval.dtype
    [eqn] = jax.make_jaxpr(lambda: jax.lax.full((1, *shape), 0, dtype))().eqns
    [reshape] = jax.make_jaxpr(lambda x: x.reshape(shape))(np.zeros((1, *shape), dtype)).eqns
    return [eqn, reshape.replace(invars=eqn.outvars, outvars=[var])]


def apply(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    """The results of one equation that has no obstacle."""
    quiet = silenced_equation(eqn)
    if not quiet:
        return []
    [eqn] = quiet
    with eqn.ctx.manager:
        return bind(eqn.primitive, operands, eqn.params)


def bind(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    bound = primitive.get_bind_params(params)
    functions, bound = bound if isinstance(bound, tuple) else ((), bound)
    results = primitive.bind(*functions, *operands, **bound)
    return list(results) if primitive.multiple_results else [results]
