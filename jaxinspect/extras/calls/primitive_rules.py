"""How the `accelerate` primitive is batched and differentiated.

Each rule transforms the jaxpr with JAX's public functions, and binds the primitive again. So a
derivative runs on the device of its function, and can itself be batched and differentiated.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from ..._jax import ad, batching, core
from ...jaxpr.jaxprs import Jaxpr, evaluate
from ...runtime.devices import no_mesh, struct_on
from .primitive import Site, Subcall, accelerate_p

T = TypeVar("T")
_MOST_DERIVED = 64


class _Linearised(NamedTuple):
    forward: Subcall
    """From the inputs to the results, and then the residuals that are not inputs."""
    tangent: Subcall
    """From the residuals and the tangents of the inputs to those of the inexact results."""
    residuals: list[int]
    """Where each is among the inputs followed by what `forward` returns."""


def _remembered(subcall: Subcall, key: Hashable, derive: Callable[[], T]) -> T:
    """Outside jit a rule runs on every call, and must not compile on every call."""
    found: T | None = subcall.derived.get(key)
    if found is None:
        if len(subcall.derived) >= _MOST_DERIVED:
            subcall.derived.clear()
        found = subcall.derived[key] = derive()
    return found


def _derive(subcall: Subcall, role: str, work: Callable[..., Any], avals: Sequence[Any]) -> Subcall:
    with no_mesh():
        jaxpr = jax.make_jaxpr(work)(*map(struct_on, avals))
    return Subcall(subcall.name, subcall.device, jaxpr, role)


def _merge(mask: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    sources = iter(others), iter(chosen)
    return [next(sources[is_chosen]) for is_chosen in mask]


def _pick(mask: Sequence[bool], values: Sequence[Any], wanted: bool = True) -> list[Any]:
    return [x for x, is_chosen in zip(values, mask, strict=True) if is_chosen == wanted]


def _inexact(avals: Sequence[Any]) -> list[bool]:
    return [bool(jnp.issubdtype(aval.dtype, jnp.inexact)) for aval in avals]


def hoist_tracers(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr that takes the tracers that this one closes over as its first inputs, and those."""
    consts = list(jaxpr.consts)
    is_traced = [isinstance(x, core.Tracer) for x in consts]
    if not any(is_traced):
        return jaxpr, []
    tracers, concrete = _pick(is_traced, consts), _pick(is_traced, consts, False)

    def run(hoisted: list[Any], *args: Any) -> Any:
        return core.eval_jaxpr(jaxpr.jaxpr, _merge(is_traced, hoisted, concrete), *args)

    types = [struct_on(x.aval) for x in tracers]
    return jax.make_jaxpr(run)(types, *map(struct_on, jaxpr.in_avals)), tracers


def _linearise(subcall: Subcall, varies: Sequence[bool]) -> _Linearised:
    jaxpr, is_inexact = subcall.jaxpr, _inexact(subcall.jaxpr.out_avals)
    found: dict[str, Any] = {}

    def forward(*args: Any) -> list[Any]:
        def vary(*varied: Any) -> Any:
            results = evaluate(jaxpr, _merge(varies, varied, _pick(varies, args, False)))
            return _pick(is_inexact, results), _pick(is_inexact, results, False)

        inexact, linear, exact = jax.linearize(vary, *_pick(varies, args), has_aux=True)
        residuals, found["tree"] = jax.tree.flatten(linear)
        values = [*args, *_merge(is_inexact, inexact, exact)]
        places = {id(x): index for index, x in enumerate(values)}
        for residual in residuals:  # One that is an input or a result need not travel twice.
            if places.setdefault(id(residual), len(values)) == len(values):
                values.append(residual)
        found["places"] = [places[id(x)] for x in residuals]
        return values[len(args) :]

    def tangent(*args: Any) -> Any:
        count = len(found["places"])
        return found["tree"].unflatten(args[:count])(*args[count:])

    first = _derive(subcall, subcall.role or "forward", forward, jaxpr.in_avals)
    known = [*jaxpr.in_avals, *first.jaxpr.out_avals]
    avals = [known[index] for index in found["places"]] + _pick(varies, jaxpr.in_avals)
    return _Linearised(first, _derive(subcall, "tangent", tangent, avals), found["places"])


def _jvp(primals: Any, tangents: Any, *, jaxpr: Jaxpr, subcall: Subcall, site: Site) -> Any:
    varies = tuple(
        is_inexact and type(x) is not ad.Zero
        for x, is_inexact in zip(tangents, _inexact(jaxpr.in_avals), strict=True)
    )
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    is_inexact = _inexact(jaxpr.out_avals)
    if not (any(varies) and any(is_inexact)):
        return subcall.bind(site, primals), zeros
    parts = _remembered(subcall, ("jvp", varies), lambda: _linearise(subcall, varies))
    results = parts.forward.bind(site, primals)
    known = [*primals, *results]
    linear = parts.tangent.bind(site, [known[x] for x in parts.residuals] + _pick(varies, tangents))
    return results[: len(zeros)], _merge(is_inexact, linear, _pick(is_inexact, zeros, False))


def _transpose(cotangents: Any, *args: Any, jaxpr: Jaxpr, subcall: Subcall, site: Site) -> Any:
    is_linear = tuple(map(ad.is_undefined_primal, args))
    is_given = tuple(type(x) is not ad.Zero for x in cotangents)
    known = _pick(is_linear, args, False)
    if not any(is_given):
        return [None] * len(args)
    count = len(known)

    def backward(*values: Any) -> Any:
        def linear(*tangents: Any) -> Any:
            return _pick(is_given, evaluate(jaxpr, _merge(is_linear, tangents, values[:count])))

        types = map(struct_on, _pick(is_linear, jaxpr.in_avals))
        return jax.linear_transpose(linear, *types)(list(values[count:]))

    avals = _pick(is_linear, jaxpr.in_avals, False) + _pick(is_given, jaxpr.out_avals)
    transposed = _remembered(
        subcall,
        ("transpose", is_linear, is_given),
        lambda: _derive(subcall, "backward", backward, avals),
    )
    results = transposed.bind(site, known + _pick(is_given, cotangents))
    return _merge(is_linear, results, [None] * count)


def _batch(axis: Any, args: Any, dims: Any, *, jaxpr: Jaxpr, subcall: Subcall, site: Site) -> Any:
    """The whole batch makes one trip."""
    uses_axis = any(getattr(effect, "name", None) == axis.name for effect in jaxpr.effects)
    if not uses_axis and all(dim is None for dim in dims):
        return subcall.bind(site, args), [None] * len(jaxpr.out_avals)

    def derive() -> Subcall:
        work = jax.vmap(
            lambda *x: evaluate(jaxpr, x), tuple(dims), axis_name=axis.name, axis_size=axis.size
        )
        return _derive(subcall, subcall.role, work, [jax.typeof(x) for x in args])

    key = "batch", tuple(dims), axis.size, uses_axis and axis.name
    return _remembered(subcall, key, derive).bind(site, args), [0] * len(jaxpr.out_avals)


ad.primitive_jvps[accelerate_p] = _jvp
ad.primitive_transposes[accelerate_p] = _transpose
batching.fancy_primitive_batchers[accelerate_p] = _batch
