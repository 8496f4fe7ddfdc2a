"""Whether the timeline agrees with timers placed by hand, and what it costs."""

import gc
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Figure, gpt, overhead, seconds

import jaxinspect as ji

Timers = Counter[str]
_RUN_S = 5.0
_MARKER = "# planted"


@jax.jit
def step(weights: Any, batch: Any) -> tuple[Any, Any]:
    def loss(weights: Any) -> Any:
        return jnp.mean((jnp.tanh(batch @ weights) @ weights - batch) ** 2)

    value, slope = jax.value_and_grad(loss)(weights)
    return weights - 0.01 * slope, value


WEIGHTS, BATCH = jnp.eye(256), jnp.ones((256, 256))
SMALL = jnp.eye(128), jnp.ones((128, 128))


@contextmanager
def timed(timers: Timers) -> Iterator[None]:
    began = time.perf_counter()
    yield
    timers["planted"] += time.perf_counter() - began  # type: ignore[assignment]


def sleeping_loader(timers: Timers, _: int) -> None:
    with timed(timers):
        time.sleep(0.008)  # planted
    step(WEIGHTS, BATCH)[1].block_until_ready()


def python_loader(timers: Timers, _: int) -> None:
    """It keeps the GIL, for less than Python's usual switch interval."""
    with timed(timers):
        sum(x * x % 7 for x in range(40_000))  # planted
    step(*SMALL)[1].block_until_ready()


def numpy_loader(timers: Timers, _: int, rows: list[list[float]] = [[1.0] * 256] * 1024) -> None:
    with timed(timers):
        batch = np.asarray(rows, "float32")  # planted
    step(WEIGHTS, batch[:256])[1].block_until_ready()


@cache
def _large_arguments() -> tuple[Any, Any]:
    """So large that on this device the wait for a step is most of a turn."""
    for side in (2**n for n in count(8)):
        arguments = jnp.eye(side), jnp.ones((side, side))
        if min(seconds(partial(_finished_step, *arguments)) for _ in range(3)) > 0.004:
            break
    return arguments


def _finished_step(weights: Any, batch: Any) -> None:
    jax.block_until_ready(step(weights, batch))


def _syncing(read: Callable[[Timers, Any], None]) -> Callable[[Timers, int], None]:
    def turn(timers: Timers, _: int) -> None:
        time.sleep(0.001)
        read(timers, step(*_large_arguments())[1])

    return turn


def _by_float(timers: Timers, loss: Any) -> None:
    with timed(timers):
        float(loss)  # planted


def _by_item(timers: Timers, loss: Any) -> None:
    with timed(timers):
        loss.item()  # planted


def _by_numpy(timers: Timers, loss: Any) -> None:
    with timed(timers):
        np.asarray(loss)  # planted


def eager_stretch(timers: Timers, _: int) -> None:
    x = step(WEIGHTS, BATCH)[1].block_until_ready()
    with timed(timers):
        for _ in range(200):
            x = jnp.tanh(x) * 0.5 + 0.1  # planted


def recompile(timers: Timers, number: int) -> None:
    time.sleep(0.05)
    batch = np.ones((number + 1, 256), "float32")
    with timed(timers):
        step(WEIGHTS, batch)  # planted


PLANTED: dict[str, tuple[Callable[[Timers, int], None], tuple[str, ...]]] = {
    "loader that sleeps": (sleeping_loader, ("python",)),
    "loader in pure Python": (python_loader, ("python",)),
    "loader in NumPy": (numpy_loader, ("python",)),
    "sync by `float`": (_syncing(_by_float), ("waiting",)),
    "sync by `item`": (_syncing(_by_item), ("waiting",)),
    "sync by `np.asarray`": (_syncing(_by_numpy), ("waiting",)),
    "eager stretch": (eager_stretch, ("eager",)),
    "recompile": (recompile, ("tracing", "compiling")),
}


def _planted() -> Iterator[Figure]:
    wrong, unaccounted = [], []
    for name, (turn, kinds) in PLANTED.items():
        with ji.record():
            turn(Timers(), 0)
        timers, number, began = Timers(), 1, time.perf_counter()
        with ji.record() as recording:
            while time.perf_counter() < began + _RUN_S:
                turn(timers, number)
                number += 1
        wall, timeline = time.perf_counter() - began, recording.timeline
        # Timers inside a recording measure its overhead too, and so does `by_kind`.
        error = abs(sum(timeline.by_kind[x] for x in kinds) - timers["planted"]) / wall
        work = f"A planted {name} ({timers['planted'] / wall:.0%} by hand), off by"
        yield Figure(work, 100 * error, 10, "% of the wall time")
        first = timeline.by_line[0]
        wrong += [] if _MARKER in first.location.text and first.kind in kinds else [name]
        placed = sum(x.seconds for x in timeline.by_line) + timeline.overhead_s
        unaccounted.append(1 - placed / wall)
    work = f"Of those {len(PLANTED)}, whose line is not first"
    yield Figure(work + (f" ({', '.join(wrong)})" if wrong else ""), len(wrong), 0, "")
    work = "Wall time on neither a line nor jaxinspect, at most"
    yield Figure(work, 100 * max(unaccounted), 5, "%")


def _million_calls() -> Iterator[Figure]:
    tiny, x = jax.jit(lambda x: x + 1), jnp.ones(4)
    tracemalloc.start()
    with ji.record() as recording:
        for _ in range(1_000_000):
            tiny(x)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    work = "Python memory of a whole recording of a million calls, with its timeline"
    yield Figure(work, held / 1e6, 20, " MB")
    began = time.perf_counter()
    str(recording.timeline)
    yield Figure("Reading that timeline", 1e3 * (time.perf_counter() - began), unit=" ms")


def _real_steps(rounds: int = 11) -> Iterator[Figure]:
    params, tokens, gradient = gpt.init(2), gpt.batch(), jax.jit(jax.grad(gpt.loss))

    def steps() -> None:
        for _ in range(500):
            jax.block_until_ready(gradient(params, tokens))

    yield Figure("500 gradient steps of 2 layers, recorded ÷ plain", overhead(steps, rounds), 1.02)


def _small_work(rounds: int = 7) -> Iterator[Figure]:
    x, two_entries = jnp.ones(4), jax.jit(lambda x: x + 1)
    two_entries(x[:2])

    def eager() -> None:
        y = x
        for _ in range(5000):
            y = jnp.tanh(y) * 0.5 + 0.1

    def calls() -> None:
        for _ in range(20_000):
            two_entries(x)

    yield Figure("A loop of eager operations, recorded ÷ plain", overhead(eager, rounds), 1.5)
    yield Figure("Tiny calls of a function with two entries", overhead(calls, rounds), 1.5)
    leaves, first = [x + n for n in range(1000)], jax.jit(lambda leaves: leaves[0] + 1)

    def wide_calls() -> None:
        for _ in range(1000):
            first(leaves)

    yield Figure("Tiny calls with 1,000 leaves", overhead(wide_calls, rounds), 1.5)


def figures() -> Iterator[Figure]:
    yield from _planted()
    yield from _real_steps()
    yield from _small_work()
    yield from _million_calls()
