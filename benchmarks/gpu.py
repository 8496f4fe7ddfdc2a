"""On a GPU: the figures of `timing.py`, and what recording costs a donated run. JAX suffices."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Figure, overhead, seconds
from timing import figures_on

import jaxinspect as ji
from jaxinspect.runtime.devices import local_devices

_LAYERS, _WIDTH, _ROWS, _VOCAB = 7, 4096, 8192, 4096
_STEPS, _TINY_CALLS = 300, 50_000
_MIB = 2**20


def _loss(weights: list[jax.Array], tokens: jax.Array) -> jax.Array:
    table, *layers = (x.astype("bfloat16") for x in weights)
    hidden = table[tokens]
    for layer in layers:
        hidden += jnp.tanh(hidden @ layer)
    errors, is_real = ((hidden.astype("float32") - 1) ** 2).mean(1), tokens > 0
    return (errors * is_real).sum() / is_real.sum()  # planted


@partial(jax.jit, donate_argnums=0)
def _step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    value, gradient = jax.value_and_grad(_loss)(state[0], tokens)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, state[1], gradient)
    return (jax.tree.map(lambda w, m: w - 1e-3 * m, state[0], momentum), momentum), value


def _recording() -> Iterator[Figure]:
    keys = jax.random.split(jax.random.key(0), _LAYERS + 1)
    weights = [jax.random.normal(key, (_WIDTH, _WIDTH)) / _WIDTH**0.5 for key in keys]
    state = weights, [*map(jnp.zeros_like, weights)]
    leaf, rng = weights[0].nbytes, np.random.default_rng(0)

    def train(steps: int = _STEPS, empty_at: int | None = None) -> None:
        nonlocal state
        for number in range(steps):
            state, _ = _step(state, rng.integers(0, _VOCAB, _ROWS, "int32") * (number != empty_at))
        jax.block_until_ready(state)

    def peak() -> int:
        return int(jax.devices("gpu")[0].memory_stats()["peak_bytes_in_use"])

    def recorded() -> tuple[float, float]:
        """In all, and after the step that writes the first checkpoint."""
        began = time.perf_counter()
        with ji.record():
            train(1)
            written = time.perf_counter()
            train(_STEPS - 1)
        ended = time.perf_counter()
        return ended - began, (ended - written) * _STEPS / (_STEPS - 1)

    train(30)
    before = peak()
    plain, whole, later = np.array([(seconds(train), *recorded()) for _ in range(3)]).T
    run = f"{_STEPS} steps on a donated state of 1 GiB ({np.median(plain):.1f} s)"
    yield Figure(f"{run}, recorded ÷ plain", np.median(whole / plain))
    yield Figure("The same, once the first checkpoint is written", np.median(later / plain), 1.05)
    yield Figure("Its extra peak memory on the GPU", (peak() - before) / _MIB, leaf / _MIB, " MiB")
    with ji.record() as recording:
        train(empty_at=_STEPS - 10)
    first = recording.diagnose()[0]
    is_found = first.step == _STEPS - 10 and first.location.text.endswith("# planted")
    yield Figure("NaNs missed near its end", 1 - is_found, 0, "")


def _tiny_calls() -> Figure:
    increment = jax.jit(lambda x: x + 1)

    def count() -> None:
        x = jnp.zeros(())
        for _ in range(_TINY_CALLS):
            x = increment(x)
        x.block_until_ready()

    ratio, each_s = overhead(count, 3), seconds(count) / _TINY_CALLS
    return Figure(f"Tiny calls ({1e6 * each_s:.0f} µs), recorded ÷ plain", ratio, 1.5)


def figures() -> Iterator[Figure]:
    gpus = [device for device in local_devices() if device.platform == "gpu"]
    if gpus:
        yield from _recording()  # First, since a peak cannot be reset.
        yield _tiny_calls()
        yield from figures_on(gpus[0])
    else:
        print("The GPU benchmark was skipped: JAX sees no GPU.", file=sys.stderr)
