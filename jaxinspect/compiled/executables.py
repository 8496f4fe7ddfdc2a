"""Compiles some work for a device, and repeats it under a clock."""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from ..model.progress import Progress
from ..model.timings import Spread
from ..render import units
from ..runtime.devices import label_of, on_plain_arrays, plain_avals, sharding_on, struct_on
from .profiler import timing_options
from .work import NotTimeableError, Work

BUDGET_S = 0.4
"""How long a stage is repeated for, once it has had its fewest repeats."""
_FEWEST, _FEWEST_IF_SLOW, _MOST = 7, 3, 5000
_SLOW_S = 5.0
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)


class Executable:
    """With no device, it runs where its arguments were, which may be a mesh."""

    def __init__(self, work: Work, device: Any, progress: Progress) -> None:
        self._work = work
        there = device and sharding_on(device)
        avals = plain_avals(work.jaxpr.in_avals)
        types = [struct_on(x, there or y) for x, y in zip(avals, work.shardings, strict=True)]
        function = on_plain_arrays(work.jaxpr, "jaxinspect_timed")
        progress(f"Compiling {work.name}" + (f" for {label_of(device)}" if device else ""), None)
        start = time.perf_counter()
        try:
            lowered = jax.jit(function, out_shardings=there, keep_unused=True).lower(*types)
        except (ValueError, TypeError, NotImplementedError) as error:
            if device is None:
                raise
            raise NotTimeableError(
                work.name,
                f"JAX cannot lower it for {label_of(device)} alone. Choose no device, to time it "
                f"where it ran. JAX said: {str(error).strip().splitlines()[0][:300]}",
            ) from error
        self.trace_s = time.perf_counter() - start
        self.compiled = lowered.compile()
        self.compile_s = time.perf_counter() - start - self.trace_s
        loaded: Any = self.compiled.runtime_executable()
        self.devices = loaded.local_devices()
        self.label = "+".join(map(label_of, self.devices))
        self._shardings = list(self.compiled.input_shardings[0])

    def transfer_in(self) -> list[Any]:
        return list(jax.block_until_ready(jax.device_put(self._work.arguments, self._shardings)))

    def run(self, arrays: list[Any]) -> list[Any]:
        results: list[Any] = jax.block_until_ready(self.compiled(*arrays))
        return results

    def time_runs(self, arrays: list[Any], progress: Progress) -> tuple[float, Spread]:
        """The first run, and the runs after a warm-up."""
        run = partial(self.run, arrays)
        progress(f"Warming up on {self.label}", None)
        first = clocked(run)
        warm = time.perf_counter() + BUDGET_S / 8 - first
        while time.perf_counter() < warm:
            run()
        return first, repeated(partial(clocked, run), f"Running on {self.label}", progress)


def clocked(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def repeated(
    sample: Callable[[], float], doing: str, progress: Progress, is_brief: bool = False
) -> Spread:
    start, samples = time.perf_counter(), []
    budget_s = BUDGET_S / 4 if is_brief else BUDGET_S
    for count in itertools.count(1):
        samples.append(sample())
        spent = time.perf_counter() - start
        fewest = _FEWEST_IF_SLOW if is_brief or spent > _SLOW_S else _FEWEST
        done = max(min(count / fewest, spent / budget_s), count / _MOST)
        if done >= 1:
            break
        progress(doing, done)
    low, median, high = map(float, np.quantile(samples, [0.25, 0.5, 0.75]))
    return Spread(median, low, high, len(samples))


@contextmanager
def on_device(work: Work, device: Any) -> Iterator[None]:
    """The context in which to compile and run. It explains a lack of memory."""
    meshes = (x.mesh for x in work.shardings if isinstance(x, jax.sharding.NamedSharding))
    try:
        with timing_options(work.run.x64, None if device else next(meshes, None)):
            yield
    except (RuntimeError, ValueError) as error:
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise _lack_of_memory(work, device or jax.local_devices()[0], error) from None


def _lack_of_memory(work: Work, device: Any, error: Exception) -> NotTimeableError:
    stats, in_use = device.memory_stats() or {}, ""
    if "bytes_limit" in stats:
        used, limit = units.size(stats["bytes_in_use"]), units.size(stats["bytes_limit"])
        in_use = f", with {used} of {limit} in use"
    asked = re.search(r"(\d+) bytes", str(error))
    request = f" when asked for {units.size(int(asked[1]))}" if asked else ""
    return NotTimeableError(
        work.name,
        f"{label_of(device)} ran out of memory{request}{in_use}. Timing puts its own copy of the "
        f"arguments there ({units.size(sum(x.nbytes for x in work.arguments))}) and donates none. "
        "Delete arrays that you no longer need, or time a smaller batch or a single box.",
    )
