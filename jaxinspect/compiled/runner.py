"""Repeats compiled work under a clock."""

import itertools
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
from ..runtime import allocation
from ..runtime.devices import label_of
from .executables import Executable, LoweringError, options_for
from .timing_inputs import NotTimeableError, TimingInputs
from .work import Work

BUDGET_S = 0.4
"""How long a stage is repeated for, once it has had its fewest repeats."""
_FEWEST, _FEWEST_IF_SLOW, _MOST = 7, 3, 5000
_SLOW_S = 5.0


class TimedRunner:
    """Work that is compiled for a device, with the arguments to run it on."""

    def __init__(
        self,
        work: Work,
        inputs: TimingInputs,
        device: Any,
        progress: Progress,
        is_profiled: bool = False,
    ) -> None:
        progress(f"Compiling {work.name}" + (f" for {label_of(device)}" if device else ""), None)
        try:
            self.executable = Executable(work, device, is_profiled)
        except LoweringError as error:
            raise NotTimeableError(
                work.name,
                f"JAX cannot lower it for {label_of(device)} alone. Choose no device, to time it "
                f"where it ran. JAX said: {error}",
            ) from error
        self._inputs = inputs
        self._shardings = list(self.executable.compiled.input_shardings[0])

    def transfer_in(self) -> list[Any]:
        return list(jax.block_until_ready(jax.device_put(self._inputs.arrays, self._shardings)))

    def run(self, arrays: list[Any]) -> list[Any]:
        results: list[Any] = jax.block_until_ready(self.executable.compiled(*arrays))
        return results

    def time_runs(self, arrays: list[Any], progress: Progress) -> tuple[float, Spread]:
        """The first run, and the runs after a warm-up."""
        run = partial(self.run, arrays)
        progress(f"Warming up on {self.executable.label}", None)
        first = clocked(run)
        warm = time.perf_counter() + BUDGET_S / 8 - first
        while time.perf_counter() < warm:
            run()
        return first, repeated(
            partial(clocked, run), f"Running on {self.executable.label}", progress
        )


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
def on_device(work: Work, inputs: TimingInputs, device: Any) -> Iterator[None]:
    """The context in which to compile and run. It explains a lack of memory."""
    try:
        with options_for(work, device):
            yield
    except (RuntimeError, ValueError) as error:
        if not allocation.is_out_of_memory(error):
            raise
        raise _lack_of_memory(work, inputs, device or jax.local_devices()[0], error) from None


def _lack_of_memory(
    work: Work, inputs: TimingInputs, device: Any, error: Exception
) -> NotTimeableError:
    if allocation.is_outside_the_pool(str(error)):
        reason = f"{allocation.OUTSIDE_THE_POOL} {allocation.SHARE_THE_GPU}"
        return NotTimeableError(work.name, f"{label_of(device)} ran out of memory. {reason}")
    stats, in_use = device.memory_stats() or {}, ""
    if "bytes_limit" in stats:
        used, limit = units.size(stats["bytes_in_use"]), units.size(stats["bytes_limit"])
        in_use = f", with {used} of {limit} in use"
    asked = allocation.requested_bytes(str(error))
    request = f" when asked for {units.size(asked)}" if asked else ""
    return NotTimeableError(
        work.name,
        f"{label_of(device)} ran out of memory{request}{in_use}. Timing puts its own copy of the "
        f"arguments there ({units.size(inputs.nbytes)}) and donates none. "
        "Delete arrays that you no longer need, or time a smaller batch or a single box.",
    )
