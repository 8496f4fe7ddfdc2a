"""The rates that a device reaches at best. Each is measured once in a process."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from .._jax.shims import single_device_sharding
from ..model.progress import silent
from .profiler import timing_options
from .runner import clocked, repeated

_SIDES = (1024, 2048, 4096, 8192)
_LONG_ENOUGH_S = 4e-3
"""Beside this, the cost of a launch does not show."""
_QUEUED_S = 16e-3
"""Nor does that of waiting for the device beside this. It can take 0.4 ms."""
_COPIED_BYTES = {"cpu": 2**27, "gpu": 2**28}
"""The source and the target together are larger than a device's caches."""


@cache
def product_rate(device: Any, dtype: str) -> float:
    """FLOPs per second, at JAX's default precision."""
    product = jax.jit(lambda x, y: jnp.matmul(x, y, precision="default"))
    with timing_options(dtype == "float64", None):
        for side in _SIDES:
            x = _filled((side, side), dtype, device)
            seconds = _best_seconds(partial(product, x, x))
            if seconds >= _LONG_ENOUGH_S:
                break
    return 2 * side**3 / seconds


@cache
def copy_rate(device: Any) -> float:
    """Bytes per second, read and written.

    It negates, since a CPU makes a bare copy on one thread. It writes over a donated array, since
    the first touch of fresh pages costs more than the copy.
    """
    copy = jax.jit(lambda _, source: -source, donate_argnums=0, keep_unused=True)
    nbytes = _COPIED_BYTES[device.platform]
    with timing_options(False, None):
        target, source = (_filled((nbytes // 4096, 1024), "float32", device) for _ in range(2))

        def once() -> Any:
            nonlocal target
            target = copy(target, source)
            return target

        return 2 * nbytes / _best_seconds(once)


def _filled(shape: tuple[int, ...], dtype: str, device: Any) -> Any:
    """Varied numbers, since a GPU multiplies zeros faster."""

    def varied() -> Any:
        return (jnp.arange(math.prod(shape)) % 251 / 125 - 1).reshape(shape).astype(dtype)

    return jax.jit(varied, out_shardings=single_device_sharding(device))()


def _best_seconds(work: Callable[[], object]) -> float:
    """The quickest run, since other work on the machine only ever slows one down.

    Short runs are queued behind each other, and waited for once.
    """

    def queued(count: int) -> None:
        for _ in range(count):
            result = work()
        jax.block_until_ready(result)

    queued(count := 1)
    while any(clocked(partial(queued, count)) < _QUEUED_S for _ in range(2)):
        count *= 2
    samples: list[float] = []

    def sample() -> float:
        samples.append(clocked(partial(queued, count)) / count)
        return samples[-1]

    repeated(sample, "", silent)
    return min(samples)
