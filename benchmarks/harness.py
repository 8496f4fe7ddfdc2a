"""Ratios measured within one run, so that they say little about the machine."""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from workloads import gpt

__all__ = ["Figure", "gpt", "ratio", "seconds"]


@dataclass(frozen=True)
class Figure:
    work: str
    value: float
    limit: float
    unit: str = "×"


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ratio(measured: Callable[[], object], baseline: Callable[[], object], rounds: int) -> float:
    """The median over rounds that time both, in alternating order, after one round to warm up."""
    measured(), baseline()
    ratios = []
    for index in range(rounds):
        order = (measured, baseline) if index % 2 else (baseline, measured)
        times = {work: seconds(work) for work in order}
        ratios.append(times[measured] / times[baseline])
    return statistics.median(ratios)
