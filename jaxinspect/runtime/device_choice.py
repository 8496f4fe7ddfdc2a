"""Finds the device that a user means."""

import re
from contextlib import suppress
from typing import Any

import jax

from ..pysource.sites import at_user
from .devices import label_of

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
