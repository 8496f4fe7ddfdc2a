"""Finds the device that a user means."""

import re
from contextlib import suppress
from typing import Any

import jax

from ..compat.devices import label_of
from ..transform.sites import at_user

_NAME = re.compile(r"([a-z_]+)(?::(\d+))?")


def find_device(wanted: Any, function: str) -> Any:
    """`wanted` is a device, a name such as `gpu` or `cpu:1`, or None for JAX's first."""
    if wanted is None:
        return jax.local_devices()[0]
    if isinstance(wanted, jax.Device):
        return wanted
    if isinstance(wanted, str) and (name := _NAME.fullmatch(wanted.lower())):
        for device in _devices_of(name[1]):
            if name[2] is None or device.id == int(name[2]):
                return device
    present = dict.fromkeys(map(label_of, jax.local_devices() + _devices_of("cpu")))
    remedy = f"Pass one of those present: {', '.join(present)}."
    if isinstance(wanted, str) and wanted.startswith("cpu:"):
        remedy += " For more CPU devices, set jax_num_cpu_devices before JAX starts."
    raise ValueError(f"{at_user()}accelerate({function}) found no device {wanted!r}. {remedy}")


def _devices_of(platform: str) -> list[Any]:
    with suppress(RuntimeError):
        return list(jax.local_devices(backend=platform))
    return []
