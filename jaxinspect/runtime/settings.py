"""JAX's options, which no other thread or process inherits in full."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import jax

from .._jax import config, mesh_lib, shims
from .devices import on_mesh

# These choose among this machine's hardware. A worker has its own.
_OF_THIS_MACHINE = ("_default_device", "_visible_devices", "_platforms", "_platform_name")


def current() -> dict[str, Any]:
    """Every option as this thread sees it, inside any `with jax.enable_x64()` or the like."""
    return dict(jax.config.values)


def portable(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in settings.items() if not name.endswith(_OF_THIS_MACHINE)}


def apply_to_process(settings: Mapping[str, Any]) -> None:
    for name, value in _differing(settings).items():
        jax.config.update(name, value)


@contextmanager
def applied_to_thread(settings: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in _differing(settings).items():
            # An option that is no context manager is the same on every thread.
            if callable(option := shims.config_option(name)):
                undo.enter_context(option(value))
        yield


@dataclass(frozen=True, slots=True)
class RunContext:
    """What the results of a jaxpr depend on, though its equations do not say it."""

    x64: bool = False
    mesh: Any = None
    """The one that `jax.set_mesh` had set."""
    is_threefry_partitionable: bool = True

    @classmethod
    def current(cls) -> "RunContext":
        mesh: Any = mesh_lib.get_concrete_mesh()
        mesh = None if mesh is None or mesh.empty else mesh
        return cls(config.enable_x64.value, mesh, jax.threefry_partitionable.value)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with (
            config.enable_x64(self.x64),
            jax.threefry_partitionable(self.is_threefry_partitionable),
            on_mesh(self.mesh),
        ):
            yield


class JaxContext:
    """The options and meshes in force. JAX reuses an executable only under the same ones."""

    def __init__(self) -> None:
        self._settings, self.of_runs = current(), RunContext.current()
        self._legacy_mesh = mesh_lib.thread_resources.env.physical_mesh

    @contextmanager
    def restored(self) -> Iterator[None]:
        with applied_to_thread(self._settings), on_mesh(self.of_runs.mesh), ExitStack() as undo:
            if not self._legacy_mesh.empty:
                undo.enter_context(self._legacy_mesh)
            yield


@contextmanager
def restored() -> Iterator[None]:
    """Undo any `jax.config.update` on leaving the block."""
    before = current()
    try:
        yield
    finally:
        apply_to_process(before)


def _differing(settings: Mapping[str, Any]) -> dict[str, Any]:
    here = current()
    return {name: x for name, x in settings.items() if name in here and here[name] != x}
