"""Ratios measured within one run, so that they say little about the machine."""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from workloads import gpt

import jaxinspect as ji

__all__ = ["Figure", "gpt", "overhead", "ratio", "ratio_of_timers", "seconds"]


@dataclass(frozen=True)
class Figure:
    work: str
    value: float
    limit: float | None = None
    unit: str = "×"

    @property
    def is_over(self) -> bool:
        return self.limit is not None and self.value > self.limit

    def __str__(self) -> str:
        measured = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        limit = "" if self.limit is None else f"{self.limit:g}{self.unit}"
        return (
            f"| {self.work} | {measured}{self.unit}{' (over)' if self.is_over else ''} | {limit} |"
        )


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ratio(measured: Callable[[], object], baseline: Callable[[], object], rounds: int) -> float:
    return ratio_of_timers(partial(seconds, measured), partial(seconds, baseline), rounds)


def ratio_of_timers(
    measured: Callable[[], float], baseline: Callable[[], float], rounds: int
) -> float:
    """The median over rounds that time both, in alternating order, after one round to warm up."""
    measured(), baseline()
    ratios = []
    for index in range(rounds):
        order = (measured, baseline) if index % 2 else (baseline, measured)
        times = {timer: timer() for timer in order}
        ratios.append(times[measured] / times[baseline])
    return statistics.median(ratios)


def overhead(work: Callable[[], object], rounds: int) -> float:
    """Recorded ÷ plain, counting the start and the end of the recording."""

    def recorded() -> None:
        with ji.record():
            work()

    return ratio(recorded, work, rounds)
