"""The `accelerate` primitive: a jaxpr that runs on a device of its own.

XLA compiles a program for one set of devices. So whether a subcall is at home is known only when
its caller is lowered. There it is inlined. Anywhere else it becomes a host callback that runs an
executable of its own.

Events: `subcall_inlined(site)` and `subcall_ran(site, run)`.
"""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ..._jax import callback, core, dispatch, mlir
from ..._jax.jaxprs import TOKENLESS
from ...hooks import hub
from ...jaxpr.bodies import update_params_rules
from ...jaxpr.host_callbacks import Declared
from ...jaxpr.jaxprs import Jaxpr, evaluate
from ...runtime.devices import (
    compile_for,
    default_device,
    from_plain,
    label_of,
    no_mesh,
    plain_avals,
    reachable_from,
    to_plain,
)

accelerate_p = core.Primitive("accelerate")
accelerate_p.multiple_results = True


@dataclass(eq=False)
class Site(Declared):
    """Made anew for each binding. Derivatives and batches of the call carry it along."""

    is_inlined: bool = False
    is_unheard: bool = False
    """Whether it is in a copy that is being timed, whose calls are not the program's."""


@dataclass(eq=False)
class Subcall:
    """A jaxpr and its device. It keeps its executables, and the subcalls derived from it."""

    name: str
    device: Any
    jaxpr: Jaxpr
    role: str = ""
    """Empty for the function itself, else `forward`, `tangent` or `backward`."""
    compile_seconds: float = 0.0
    derived: dict[Hashable, Any] = field(default_factory=dict)
    _executables: dict[Any, Any] = field(default_factory=dict)

    def bind(self, site: Site, args: Sequence[Any]) -> list[Any]:
        return list(accelerate_p.bind(*args, jaxpr=self.jaxpr, subcall=self, site=site))

    def executable(self, device: Any) -> Any:
        """`device` stands for its own. None is the default device, without commitment to it."""
        if device not in self._executables:
            start = time.perf_counter()
            self._executables[device] = compile_for(device, self.jaxpr, self.name)
            self.compile_seconds += time.perf_counter() - start
        return self._executables[device]

    def __repr__(self) -> str:
        return f"<{self.role or 'call'} on {label_of(self.device)}>"


@dataclass
class Run:
    """One call. It holds arrays, so it must not outlive the event."""

    subcall: Subcall
    arguments: Sequence[Any]
    has_moved: bool
    results: Sequence[Any] = ()
    seconds: float = 0.0
    error: BaseException | None = None

    @property
    def bytes_in(self) -> int:
        return _bytes_of(self.arguments) if self.has_moved else 0

    @property
    def bytes_out(self) -> int:
        return _bytes_of(self.results) if self.has_moved else 0


def _bytes_of(arrays: Sequence[Any]) -> int:
    return sum([array.nbytes for array in arrays])


def _execute(
    subcall: Subcall, site: Site, args: Sequence[Any], device: Any, has_moved: bool
) -> Sequence[Any]:
    executable = subcall.executable(device)
    if site.is_unheard or not hub.listeners():
        return list(executable(*args))
    run, start = Run(subcall, args, has_moved), time.perf_counter()
    try:
        run.results = jax.block_until_ready(executable(*args))
        return run.results
    except Exception as error:
        run.error = error
        raise
    finally:
        run.seconds = time.perf_counter() - start
        hub.emit("subcall_ran", site, run)
        run.error = None  # Its traceback holds this frame.


def _call_from_python(*args: Any, jaxpr: Jaxpr, subcall: Subcall, site: Site) -> list[Any]:
    """The results go where `jax.jit` would leave them: with the arguments."""
    homes = {x for arg in args if getattr(arg, "committed", False) for x in arg.devices()}
    with core.eval_context(), no_mesh(), jax.disable_jit(False):
        plain = to_plain(args, jaxpr.in_avals)
        if (homes or {default_device()}) == {subcall.device}:
            results = _execute(subcall, site, plain, next(iter(homes), None), has_moved=False)
        else:
            moved = jax.device_put(plain, subcall.device)
            results = _execute(subcall, site, moved, subcall.device, has_moved=True)
            if len(homes) == 1:
                results = jax.device_put(results, *homes)
            else:  # Only by way of the host does an array come to be committed to no device.
                results = jax.device_put([np.asarray(x) for x in results])
        return from_plain(results, jaxpr.out_avals)


def _lower(ctx: Any, *args: Any, jaxpr: Jaxpr, subcall: Subcall, site: Site) -> Any:
    axes = ctx.module_context.axis_context
    callers = getattr(axes, "device_assignment", None) or ()
    if [*map(label_of, callers)] == [label_of(subcall.device)]:
        site.is_inlined = True
        hub.emit("subcall_inlined", site)
        return mlir.lower_fun(lambda *x: evaluate(jaxpr, x), multiple_results=True)(ctx, *args)
    device = reachable_from(ctx.module_context.get_backend(), subcall.device)
    subcall.executable(device)  # Now, under the caller's configuration, and not on XLA's thread.

    def call_from_program(*values: Any) -> tuple[Any, ...]:
        with no_mesh():
            results = _execute(subcall, site, values, device, has_moved=True)
        return tuple(map(np.asarray, results))

    avals_in, avals_out = plain_avals(ctx.avals_in), plain_avals(ctx.avals_out)
    results, _, _ = callback.emit_python_callback(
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
