"""Sends many small arrays from an accelerator to the host as a few stacks.

On an H200 a transfer costs the host 45 µs however small it is, and a place in a stack about 5.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from .._jax import array_lib, xla_client
from . import arrays

_HEIGHT = 64
_SENT_BEFORE_COMPILING = 1024
"""Stacking takes a program for each type, whose compile a short run would not earn back."""
_ELEMENTS = {
    "bool": "i1",
    "int32": "i32",
    "int64": "i64",
    "uint32": "ui32",
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "float64": "f64",
}
_counts = Counter[Any]()


def send_stacked(alike: Sequence[Any]) -> list[Any]:
    """Start the transfer of arrays of one type and placement, without waiting for them.

    Returns the arrays to read. Their bytes begin with those of `alike`, in order.
    """
    sent = [*alike]
    if {*map(type, alike)} == {array_lib.ArrayImpl} and (key := _stacker_key(alike[0])):
        _counts[key] += len(alike)
        if _counts[key] > _SENT_BEFORE_COMPILING:
            with suppress(RuntimeError):  # One was deleted or has failed, or the device is full.
                sent = _stacked(_stacker(*key), sent)
    arrays.send_to_host(sent)
    return sent


def _stacker_key(array: Any) -> tuple[Any, str, int] | None:
    """None for an array whose layout or placement `_stacker` does not expect."""
    device, *others = array.sharding.device_set
    if others or array.ndim > 1 or array.sharding.memory_kind != device.default_memory().kind:
        return None
    element = _ELEMENTS.get(array.dtype.name)
    return (device, element, array.size if array.ndim else 0) if element else None


def _stacked(stacker: Any, alike: list[Any]) -> list[Any]:
    padded = alike + alike[-1:] * (-len(alike) % _HEIGHT)
    runs = (stacker.execute_sharded(padded[n : n + _HEIGHT]) for n in range(0, len(alike), _HEIGHT))
    return [run.disassemble_into_single_device_arrays()[0][0] for run in runs]


@cache
def _stacker(device: Any, element: str, length: int) -> Any:
    """Written as text, it stays out of jit's caches and logs, and no option of JAX's affects it.

    A `length` of 0 is for scalars.
    """
    size = max(length, 1)
    row, stack = (f"tensor<{n}x{element}>" for n in (size, size * _HEIGHT))
    given, numbers = row if length else f"tensor<{element}>", range(_HEIGHT)
    lines = [
        f"func.func @main({', '.join(f'%x{n}: {given}' for n in numbers)}) -> {stack} {{",
        *(f"%row{n} = stablehlo.reshape %x{n} : ({given}) -> {row}" for n in numbers),
        f"%stack = stablehlo.concatenate {', '.join(f'%row{n}' for n in numbers)}, dim = 0",
        f": ({', '.join([row] * _HEIGHT)}) -> {stack}",
        f"return %stack : {stack} }}",
    ]
    options = xla_client.CompileOptions()
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))
    devices = xla_client.DeviceList((device,))
    return device.client.compile_and_load("\n".join(lines), devices, options)
