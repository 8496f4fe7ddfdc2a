"""`accelerate`: runs one subcall on a device of its own."""

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, overload

import jax

from ...hooks import callbacks, events, fastpath
from ...jaxpr.host_callbacks import ArgumentLayout
from ...jaxpr.jaxprs import aval_of
from ...pysource.functions import name_of
from ...pysource.sites import at_user
from ...runtime.devices import find_device, label_of, needs_no_care, no_mesh, options_key, struct_on
from .operands import ArgsAndKwargs, StaticLeaf, box, frozen_static, layout_of, unbox
from .primitive import Subcall, SubcallSite, hoist_tracers
from .trace_storage import is_tracing

_MOST_SIGNATURES = 256
AnyCallable = Callable[..., Any]


@dataclass(frozen=True)
class _StagedSubcall:
    """The function, traced for one signature."""

    subcall: Subcall
    closed_over: list[Any]
    layout: ArgumentLayout
    results: Any
    """The pytree structure of the results."""
    is_direct: bool = False
    """True if an eager call with uncommitted arguments may run the executable directly."""


class Accelerated:
    """A function that runs on `device`, wherever its caller runs."""

    def __init__(self, function: AnyCallable, dev: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, name_of(function)
        # JAX's first device is looked up on first use, so that decorating starts no backend.
        self._device = None if dev is None else find_device(dev, f"accelerate({self._name})")
        options = fastpath.parts_of(function)[1] if fastpath.is_decorated(function) else None
        self._static = {*options.static_argnums, *options.static_argnames} if options else set()
        self._staged = OrderedDict[Hashable, _StagedSubcall]()
        self._lock = threading.Lock()

        @functools.wraps(function, updated=())
        def unboxing(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = unbox((args, kwargs))
            return function(*args, **kwargs)

        self._unboxing = unboxing

    @property
    def device(self) -> Any:
        """The `jax.Device` that it runs on."""
        if self._device is None:
            self._device = jax.local_devices()[0]
        return self._device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._keep_static(args, kwargs) if self._static else (args, kwargs)
        leaves, structure = jax.tree.flatten(call)
        avals = tuple(map(aval_of, leaves))
        if any(aval is None for aval in avals):
            leaves, structure = jax.tree.flatten(box(call, frozen_static))
            avals = tuple(map(aval_of, leaves))
        staged = self._look_up(structure, avals)
        subcall, operands = staged.subcall, staged.closed_over + leaves
        if staged.is_direct and not (is_tracing() or events.listeners() or _any_committed(leaves)):
            return staged.results.unflatten(subcall.executable(None)(*leaves))
        # Weakly: JAX caches the parameters of equations, and the function may close over tracers.
        site = SubcallSite(weakref.ref(self), self._name, staged.layout)
        if events.listeners():
            params = {"site": site, "subcall": subcall}
            events.guarded(
                callbacks.announce, "accelerate", operands, params, subcall.jaxpr.out_avals
            )
        return staged.results.unflatten(subcall.bind(site, operands))

    def _keep_static(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ArgsAndKwargs:
        """Box the arguments that an already jitted function declares static."""
        return (
            tuple(
                frozen_static(x) if self._static & {index, index - len(args)} else x
                for index, x in enumerate(args)
            ),
            {name: frozen_static(x) if name in self._static else x for name, x in kwargs.items()},
        )

    def _look_up(self, structure: Any, avals: tuple[Any, ...]) -> _StagedSubcall:
        key = structure, avals, options_key()
        if staged := self._staged.get(key):
            return staged
        with no_mesh():
            call = structure.unflatten(map(struct_on, avals))
            staged = self._stage_subcall(call)
        if not staged.closed_over:  # Tracers are of no use to a later call.
            staged = replace(staged, is_direct=needs_no_care(staged.subcall.jaxpr, self.device))
            with self._lock:
                # Tracing may change a static object, as when it counts calls or fills a cache.
                self._staged[key] = self._staged[_current_structure(call), *key[1:]] = staged
                while len(self._staged) > _MOST_SIGNATURES:
                    self._staged.popitem(last=False)
        return staged

    def _stage_subcall(self, call: ArgsAndKwargs) -> _StagedSubcall:
        try:
            jaxpr, types = jax.make_jaxpr(self._unboxing, return_shape=True)(*call[0], **call[1])
        except (TypeError, IndexError) as error:
            if not _is_about_tracing(error):
                raise
            raise TypeError(
                f"{at_user()}accelerate needs a function that jax.jit can trace, and "
                f"{self._name} is not one. {str(error).splitlines()[0].rstrip('.')}. Rewrite it "
                "with jax.numpy and jax.lax, or call it on the host with jaxinspect.pure_callback."
            ) from error
        jaxpr, closed_over = hoist_tracers(jaxpr)
        subcall = Subcall(self._name, self.device, jaxpr)
        layout = layout_of(self._function, call, types)
        return _StagedSubcall(subcall, closed_over, layout, jax.tree.structure(types))

    def __get__(self, instance: Any, _owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the executables."""
        return Accelerated, (self._function, self._device and label_of(self._device))

    def __repr__(self) -> str:
        place = label_of(self._device) if self._device else "the first device"
        return f"<accelerate {self._name} on {place}>"


def _current_structure(call: ArgsAndKwargs) -> Any:
    """Return the pytree structure of a call, with its static values read again."""

    def is_static(x: Any) -> bool:
        return isinstance(x, StaticLeaf)

    now = jax.tree.map(
        lambda x: frozen_static(x.value) if is_static(x) else x, call, is_leaf=is_static
    )
    return jax.tree.structure(now)


def _any_committed(leaves: list[Any]) -> bool:
    return any(getattr(leaf, "committed", False) for leaf in leaves)


def _is_about_tracing(error: Exception) -> bool:
    """True for JAX's errors about tracers and types. Others are passed on unchanged."""
    words = ("valid JAX type", "concrete", "Tracer")
    is_jax_own = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
    return is_jax_own or any(word in str(error) for word in words)


@overload
def accelerate(fn: AnyCallable, dev: Any = None) -> Accelerated: ...
@overload
def accelerate(fn: None = None, dev: Any = None) -> Callable[[AnyCallable], Accelerated]: ...
def accelerate(fn: AnyCallable | None = None, dev: Any = None) -> Any:
    """Run a jit-able function on `dev`, from plain Python or from a program on another device.

        @jaxinspect.accelerate(dev="gpu")
        def propagate(hamiltonian, state):
            return jax.scipy.linalg.expm(-1j * hamiltonian) @ state

    `dev` is a `jax.Device`, or a name such as `"gpu"` or `"cpu:1"`. The default is JAX's first
    device. The results come back to the caller's device. Derivatives and batches of the function
    run on `dev` too.
    """
    if fn is None:
        return functools.partial(accelerate, dev=dev)
    if not callable(fn):
        raise TypeError(
            f"{at_user()}accelerate got {fn!r:.80} as its function. Pass a function first, or name "
            "the device by keyword: @accelerate(dev=...)."
        )
    return Accelerated(fn, dev)
