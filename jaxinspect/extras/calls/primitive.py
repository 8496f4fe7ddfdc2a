"""The `accelerate` primitive: a jaxpr that runs on a device of its own.

XLA compiles a program for one set of devices. So whether a subcall shares its caller's device is
known only when the caller is lowered. If so it is inlined. Otherwise it becomes a host callback
that runs an executable of its own.

Each batching or derivative rule transforms the jaxpr with JAX's public functions, and binds the
primitive again. So a derivative runs on the device of its function, and can itself be transformed.

Events: `subcall_inlined(site)` and `subcall_ran(site, run)`.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

from ..._jax import callback, core, dispatch
from ..._jax.jaxprs import TOKENLESS
from ...hooks import events
from ...hooks.callbacks import SubcallRun, subcall_inlined, subcall_ran
from ...jaxpr.bodies import update_params_rules
from ...jaxpr.host_callbacks import DeclaredCallback
from ...jaxpr.jaxprs import ClosedJaxpr, evaluate
from ...runtime.devices import (
    compile_for,
    default_device,
    from_plain,
    label_of,
    no_mesh,
    plain_avals,
    reachable_from,
    struct_on,
    to_plain,
)

accelerate_p = core.Primitive("accelerate")
accelerate_p.multiple_results = True
T = TypeVar("T")
_MOST_DERIVED = 64


@dataclass(eq=False)
class SubcallSite(DeclaredCallback):
    """Identifies one binding of the primitive. Its derivatives and batches share it."""

    is_inlined: bool = False
    is_unheard: bool = False
    """True in a copy that is being timed, whose calls must not be recorded."""


@dataclass(eq=False)
class Subcall:
    """A jaxpr and its device. It caches its executables, and the subcalls derived from it."""

    name: str
    device: Any
    jaxpr: ClosedJaxpr
    role: str = ""
    """Empty for the function itself, else `forward`, `tangent` or `backward`."""
    compile_seconds: float = 0.0
    derived: dict[Hashable, Any] = field(default_factory=dict)
    _executables: dict[Any, Any] = field(default_factory=dict)

    def bind(self, site: SubcallSite, args: Sequence[Any]) -> list[Any]:
        return list(accelerate_p.bind(*args, jaxpr=self.jaxpr, subcall=self, site=site))

    def executable(self, device: Any) -> Any:
        """Compile for `device`, once. None means the default device, uncommitted."""
        if device not in self._executables:
            start = time.perf_counter()
            self._executables[device] = compile_for(device, self.jaxpr, self.name)
            self.compile_seconds += time.perf_counter() - start
        return self._executables[device]

    def __repr__(self) -> str:
        return f"<{self.role or 'call'} on {label_of(self.device)}>"


def _execute(
    subcall: Subcall, site: SubcallSite, args: Sequence[Any], device: Any, has_moved: bool
) -> Sequence[Any]:
    executable = subcall.executable(device)
    if site.is_unheard or not events.listeners():
        return list(executable(*args))
    run, start = SubcallRun(subcall, args, has_moved), time.perf_counter()
    try:
        run.results = jax.block_until_ready(executable(*args))
        return run.results
    except Exception as error:
        run.error = error
        raise
    finally:
        run.seconds = time.perf_counter() - start
        subcall_ran.emit(site, run)
        run.error = None  # Its traceback holds this frame.


def _call_from_python(
    *args: Any, jaxpr: ClosedJaxpr, subcall: Subcall, site: SubcallSite
) -> list[Any]:
    """The eager implementation. Results go to the arguments' device, as with `jax.jit`."""
    committed_to = {x for arg in args if getattr(arg, "committed", False) for x in arg.devices()}
    with jax.core.eval_context(), no_mesh(), jax.disable_jit(False):
        plain = to_plain(args, jaxpr.in_avals)
        if (committed_to or {default_device()}) == {subcall.device}:
            results = _execute(
                subcall, site, plain, next(iter(committed_to), None), has_moved=False
            )
        else:
            moved = jax.device_put(plain, subcall.device)
            results = _execute(subcall, site, moved, subcall.device, has_moved=True)
            if len(committed_to) == 1:
                results = jax.device_put(results, *committed_to)
            else:  # Only by way of the host does an array come to be committed to no device.
                results = jax.device_put([np.asarray(x) for x in results])
        return from_plain(results, jaxpr.out_avals)


def _lower(ctx: Any, *args: Any, jaxpr: ClosedJaxpr, subcall: Subcall, site: SubcallSite) -> Any:
    """Inline the jaxpr if the caller runs on the same device, else emit a host callback."""
    axes = ctx.module_context.axis_context
    callers = getattr(axes, "device_assignment", None) or ()
    if [*map(label_of, callers)] == [label_of(subcall.device)]:
        site.is_inlined = True
        subcall_inlined.emit(site)
        return mlir.lower_fun(lambda *x: evaluate(jaxpr, x), multiple_results=True)(ctx, *args)
    device = reachable_from(ctx.module_context.get_backend(), subcall.device)
    subcall.executable(device)  # Now, under the caller's configuration, and not on XLA's thread.

    def call_from_program(*values: Any) -> tuple[Any, ...]:
        with no_mesh():
            results = _execute(subcall, site, values, device, has_moved=True)
        return tuple(map(np.asarray, results))

    avals_in, avals_out = plain_avals(ctx.avals_in), plain_avals(ctx.avals_out)
    results, _, _ = mlir.emit_python_callback(
        ctx.replace(avals_in=avals_in, avals_out=avals_out),
        call_from_program,
        None,
        list(args),
        avals_in,
        avals_out,
        has_side_effect=bool(jaxpr.effects),
        sharding=callback._callback_op_sharding(axes, None, avals_out),
        **TOKENLESS,
    )
    if ctx.tokens_in:
        ctx.set_tokens_out(ctx.tokens_in)
    return results


def _with_new_subcall(params: dict[str, Any]) -> dict[str, Any]:
    """The old subcall holds executables of the jaxpr that was replaced."""
    old = params["subcall"]
    return params | {"subcall": Subcall(old.name, old.device, params["jaxpr"], old.role)}


update_params_rules[accelerate_p.name] = _with_new_subcall
# Newer releases ask for a rule to open a jaxpr's high-level operations. Lowering opens ours.
vars(accelerate_p)["is_high"] = lambda *_, **__: False
accelerate_p.def_impl(_call_from_python)
accelerate_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(accelerate_p, _lower, cacheable=False)
dispatch.prim_requires_devices_during_lowering.add(accelerate_p)


class _Linearised(NamedTuple):
    """A subcall split as `jax.linearize` splits it."""

    forward: Subcall
    """Maps the inputs to the results, followed by the residuals that are not inputs."""
    tangent: Subcall
    """Maps the residuals and the input tangents to the tangents of the inexact results."""
    residuals: list[int]
    """The index of each residual in the inputs followed by the results of `forward`."""


def _cached(subcall: Subcall, key: Hashable, derive: Callable[[], T]) -> T:
    """Memoise a derived subcall. Outside jit a rule runs on every call, and must not recompile."""
    found: T | None = subcall.derived.get(key)
    if found is None:
        if len(subcall.derived) >= _MOST_DERIVED:
            subcall.derived.clear()
        found = subcall.derived[key] = derive()
    return found


def _derive(subcall: Subcall, role: str, work: Callable[..., Any], avals: Sequence[Any]) -> Subcall:
    """Trace `work` into a subcall on the same device."""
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


def hoist_tracers(jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any]]:
    """Turn the tracers that a jaxpr closes over into leading inputs, and return them too."""
    consts = list(jaxpr.consts)
    is_traced = [isinstance(x, jax.core.Tracer) for x in consts]
    if not any(is_traced):
        return jaxpr, []
    tracers, concrete = _pick(is_traced, consts), _pick(is_traced, consts, False)

    def run(hoisted: list[Any], *args: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, _merge(is_traced, hoisted, concrete), *args)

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


def _jvp(
    primals: Any, tangents: Any, *, jaxpr: ClosedJaxpr, subcall: Subcall, site: SubcallSite
) -> Any:
    varies = tuple(
        is_inexact and type(x) is not ad.Zero
        for x, is_inexact in zip(tangents, _inexact(jaxpr.in_avals), strict=True)
    )
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    is_inexact = _inexact(jaxpr.out_avals)
    if not (any(varies) and any(is_inexact)):
        return subcall.bind(site, primals), zeros
    parts = _cached(subcall, ("jvp", varies), lambda: _linearise(subcall, varies))
    results = parts.forward.bind(site, primals)
    known = [*primals, *results]
    linear = parts.tangent.bind(site, [known[x] for x in parts.residuals] + _pick(varies, tangents))
    return results[: len(zeros)], _merge(is_inexact, linear, _pick(is_inexact, zeros, False))


def _transpose(
    cotangents: Any, *args: Any, jaxpr: ClosedJaxpr, subcall: Subcall, site: SubcallSite
) -> Any:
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
    transposed = _cached(
        subcall,
        ("transpose", is_linear, is_given),
        lambda: _derive(subcall, "backward", backward, avals),
    )
    results = transposed.bind(site, known + _pick(is_given, cotangents))
    return _merge(is_linear, results, [None] * count)


def _batch(
    axis: Any, args: Any, dims: Any, *, jaxpr: ClosedJaxpr, subcall: Subcall, site: SubcallSite
) -> Any:
    """Batch the jaxpr itself, so that the whole batch is transferred once."""
    uses_axis = any(getattr(effect, "name", None) == axis.name for effect in jaxpr.effects)
    if not uses_axis and all(dim is None for dim in dims):
        return subcall.bind(site, args), [None] * len(jaxpr.out_avals)

    def derive() -> Subcall:
        work = jax.vmap(
            lambda *x: evaluate(jaxpr, x), tuple(dims), axis_name=axis.name, axis_size=axis.size
        )
        return _derive(subcall, subcall.role, work, [jax.typeof(x) for x in args])

    key = "batch", tuple(dims), axis.size, uses_axis and axis.name
    return _cached(subcall, key, derive).bind(site, args), [0] * len(jaxpr.out_avals)


ad.primitive_jvps[accelerate_p] = _jvp
ad.primitive_transposes[accelerate_p] = _transpose
batching.fancy_primitive_batchers[accelerate_p] = _batch
