"""JAX's options, which no other thread or process inherits in full."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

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
            if callable(option := jax.config._value_holders[name]):
                undo.enter_context(option(value))
        yield


def _differing(settings: Mapping[str, Any]) -> dict[str, Any]:
    here = current()
    return {name: x for name, x in settings.items() if name in here and here[name] != x}
