"""Finding the device that a user names, and compiling a jaxpr to run on it."""

import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import jax

from .._jax import config, core, shims, xla_client
from ..jaxpr.jaxprs import ClosedJaxpr, evaluate
from ..pysource.sites import at_user

_cpu_clients: list[Any] = []
_adding_client = threading.Lock()


def label_of(device: Any) -> str:
    """Such as `cpu:1`."""
    return f"{device.platform}:{device.id}"


def default_device() -> Any:
    """Where JAX computes when no argument is committed to a device."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def options_key() -> Hashable:
    """The configuration that JAX's own caches are keyed on."""
    key: Hashable = config.trace_context()
    return key


@contextmanager
def on_mesh(mesh: Any | None) -> Iterator[None]:
    """As `jax.set_mesh`, but it works within a trace too. None unsets the mesh."""
    abstract_state, concrete_state = shims.mesh_states()
    unset = config.config_ext.unset  # An empty mesh would be another key in JAX's caches.
    abstract = abstract_state.swap_local(unset if mesh is None else mesh.abstract_mesh)
    concrete = concrete_state.swap_local(unset if mesh is None else mesh)
    try:
        yield
    finally:
        concrete_state.set_local(concrete)
        abstract_state.set_local(abstract)


def no_mesh() -> AbstractContextManager[None]:
    """For work on one device, whatever its caller has set."""
    return on_mesh(None)


def explicit_mesh_of(arrays: Iterable[Any]) -> Any | None:
    """The devices behind a program whose types name a mesh. Its equations know only the axes."""
    meshes = (
        getattr(getattr(x, "sharding", None), "mesh", None)
        for x in arrays
        if isinstance(x, jax.Array)
    )
    return next((x for x in meshes if isinstance(x, jax.sharding.Mesh) and x.explicit_axes), None)


def reachable_from(caller: Any, device: Any) -> Any:
    """`device`, in a form that a running program on the client `caller` can wait for.

    All CPU devices of a client share one pool of threads. A callback holds one of those while it
    waits, so a few at once would leave none for the work that they wait for. So a CPU program gets
    the same device from a second client, which has its own pool. Its subcalls get a third.
    """
    if device.platform != "cpu" or caller.platform != "cpu":
        return device
    siblings = device.client.local_devices()
    with _adding_client:
        depth = _cpu_clients.index(caller) + 1 if caller in _cpu_clients else 0
        if depth == len(_cpu_clients):
            _cpu_clients.append(xla_client.make_cpu_client(False, num_devices=len(siblings)))
    return _cpu_clients[depth].local_devices()[siblings.index(device)]


def struct_on(aval: Any, sharding: Any = None) -> Any:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended))


def plain_avals(avals: Sequence[Any]) -> list[Any]:
    """The types with each typed key replaced by its integer data."""
    return [core.physical_aval(aval) for aval in avals]


def to_plain(values: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    pairs = zip(values, avals, strict=True)
    return [jax.random.key_data(x) if _is_key(aval) else x for x, aval in pairs]


def from_plain(values: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    return [
        jax.random.wrap_key_data(x, impl=shims.key_impl_of(aval.dtype)) if _is_key(aval) else x
        for x, aval in zip(values, avals, strict=True)
    ]


def needs_no_care(jaxpr: ClosedJaxpr, device: Any) -> bool:
    """Whether a call on `device` has nothing to move, convert or switch off just now."""
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    is_jit_off = jax.config.jax_disable_jit  # type: ignore[attr-defined]
    has_keys = any(map(_is_key, [*jaxpr.in_avals, *jaxpr.out_avals]))
    return device == default_device() and not (has_mesh or has_keys or is_jit_off)


def on_plain_arrays(jaxpr: ClosedJaxpr, name: str) -> Callable[..., list[Any]]:
    def run(*args: Any) -> list[Any]:
        return to_plain(evaluate(jaxpr, from_plain(args, jaxpr.in_avals)), jaxpr.out_avals)

    run.__name__ = name
    return run


def compile_for(device: Any, jaxpr: ClosedJaxpr, name: str) -> Any:
    """An executable on plain arrays. With no device, it commits its results to none."""
    there = device and shims.single_device_sharding(device)
    types = [struct_on(aval, there) for aval in plain_avals(jaxpr.in_avals)]
    with jax.core.eval_context(), no_mesh():
        return jax.jit(on_plain_arrays(jaxpr, name), out_shardings=there).lower(*types).compile()


NO_GPU = (
    'JAX sees no GPU. For an NVIDIA card, run `pip install -U "jax[cuda12]"` and restart Python.'
)
_NAME = re.compile(r"([a-z_]+)(?::(\d+))?")


def local_devices() -> list[Any]:
    """JAX's default devices, then the CPU's, which it leaves out beside an accelerator."""
    return list(dict.fromkeys(jax.local_devices() + _devices_of("cpu")))


def find_device(wanted: Any, asker: str) -> Any:
    """`wanted` is a device, or a name such as `gpu` or `cpu:1`."""
    if isinstance(wanted, jax.Device):
        return wanted
    if isinstance(wanted, str) and (name := _NAME.fullmatch(wanted.lower())):
        for device in _devices_of(name[1]):
            if name[2] is None or device.id == int(name[2]):
                return device
    remedy = f"Pass one of those present: {', '.join(map(label_of, local_devices()))}."
    if isinstance(wanted, str) and wanted.startswith("cpu:"):
        remedy += " For more CPU devices, set jax_num_cpu_devices before JAX starts."
    if isinstance(wanted, str) and wanted.startswith(("gpu", "cuda")) and not _devices_of("gpu"):
        remedy += f" {NO_GPU}"
    raise ValueError(f"{at_user()}{asker} found no device {wanted!r:.80}. {remedy}")


def _devices_of(platform: str) -> list[Any]:
    with suppress(RuntimeError):
        return list(jax.local_devices(backend=platform))
    return []
