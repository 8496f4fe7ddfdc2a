"""Describes JAX's abstract values and shardings as plain data."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax

from ..jaxpr.jaxprs import aval_of
from ..model import Sharding, Tensor
from ..model.tensor import IN_TYPE

_MOST_DEVICES = 8


@lru_cache(maxsize=4096)
def tensor_of(aval: Any) -> Tensor:
    if not (hasattr(aval, "shape") and hasattr(aval, "dtype")):
        return Tensor((), type(aval).__name__.removeprefix("Abstract").lower(), 0)
    shape = tuple(size if isinstance(size, int) else str(size) for size in aval.shape)
    count = math.prod(size if isinstance(size, int) else 0 for size in shape)
    dtype = "float0" if aval.dtype == jax.dtypes.float0 else str(aval.dtype)
    spec = getattr(getattr(aval, "sharding", None), "spec", ())
    sharding = sharding_of(aval.sharding) if any(axis is not None for axis in spec) else None
    weak = bool(getattr(aval, "weak_type", False))
    return Tensor(shape, dtype, count * getattr(aval.dtype, "itemsize", 0), weak, sharding)


@lru_cache(maxsize=4096)
def as_traced(aval: Any) -> Tensor:
    """The type as the trace cache knows it: with its mesh and its memory, but not its devices."""
    tensor = tensor_of(aval)
    mesh = getattr(getattr(aval, "sharding", None), "mesh", None)
    if tensor.sharding or mesh is None:
        return tensor
    words = [] if mesh.empty else [_mesh_text(mesh)]
    words += dict.fromkeys(x.name.lower() for x in mesh.axis_types if x.name != "Auto")
    if getattr(aval, "memory_space", None) is jax.memory.Space.Host:
        words.append("host memory")
    return replace(tensor, sharding=Sharding(IN_TYPE + ", ".join(words))) if words else tensor


def _mesh_text(mesh: Any) -> str:
    return f"mesh({', '.join(f'{name}={size}' for name, size in mesh.shape.items())})"


def tensor_of_value(value: Any) -> Tensor | None:
    """The type of an array, with the devices that hold it. None when JAX cannot trace `value`."""
    if isinstance(value, jax.core.Tracer):
        return tensor_of(value.aval)
    if (aval := aval_of(value)) is None:
        return None
    tensor = tensor_of(aval)
    is_placed = isinstance(value, jax.Array | jax.ShapeDtypeStruct)
    return placed(tensor, value.sharding) if is_placed else tensor


@lru_cache(maxsize=4096)
def placed(tensor: Tensor, sharding: Any) -> Tensor:
    return tensor if sharding is None else replace(tensor, sharding=sharding_of(sharding))


@lru_cache(maxsize=4096)
def as_compiled(tensor: Tensor, sharding: Any) -> Tensor:
    """As `placed`. Meshes that print alike get executables of their own if their devices differ."""
    tensor, mesh = placed(tensor, sharding), getattr(sharding, "mesh", None)
    ids = [x.id for x in mesh.devices.flat] if isinstance(mesh, jax.sharding.Mesh) else []
    if not tensor.sharding or ids == [*range(len(ids))]:
        return tensor
    shown = ", ".join(map(str, ids[:_MOST_DEVICES])) + (", …" if ids[_MOST_DEVICES:] else "")
    text = f"{tensor.sharding} of devices {shown}"
    return replace(tensor, sharding=replace(tensor.sharding, text=text))


def sharding_of(sharding: Any) -> Sharding:
    if isinstance(sharding, jax.sharding.NamedSharding):
        sizes = sharding.mesh.shape
        axes = [
            (x,) if isinstance(x, str) else x if isinstance(x, tuple) else () for x in sharding.spec
        ]
        parts = tuple(math.prod(sizes[name] for name in names) for names in axes)
        text = f"P({', '.join(map(repr, sharding.spec))}) over {_mesh_text(sharding.mesh)}"
        return Sharding(text, parts if math.prod(parts) > 1 else ())
    devices = sorted(sharding.device_set, key=lambda device: device.id)
    return Sharding(", ".join(f"{device.platform}:{device.id}" for device in devices))
