"""What `pure_callback` and `accelerate` cost, and recording their calls."""

import gc
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Figure, ratio

import jaxinspect as ji

CALLBACKS = 10_000


def repeated(function: Callable[..., Any], x: Any, count: int) -> Callable[[], None]:
    def work() -> None:
        for _ in range(count):
            jax.block_until_ready(function(x))

    return work


def recorded(work: Callable[[], None]) -> Callable[[], None]:
    def watched() -> None:
        with ji.record():
            work()

    return watched


def scanned(step: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(lambda x: jax.lax.scan(lambda x, _: (step(x), None), x, length=CALLBACKS)[0])


def layer(x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ x) + x


def figures() -> Iterator[Figure]:
    x = jnp.ones(4)
    ours = ji.pure_callback(np.sin, x)

    def theirs(x: jax.Array) -> jax.Array:
        return jax.pure_callback(np.sin, x, x)

    calls = [repeated(jax.jit(f), x, 1000) for f in (ours, theirs)]
    yield Figure("Jitted `ji.pure_callback` ÷ `jax.pure_callback`", ratio(*calls, 21), 1.2)
    loops = [repeated(scanned(f), x, 1) for f in (ours, theirs)]
    yield Figure("The same, 10,000 times in a `scan`", ratio(*loops, 7), 1.2)
    yield Figure("That `scan`, recorded ÷ plain", ratio(recorded(loops[0]), loops[0], 7), 1.2)
    loop = repeated(jax.jit(ours), x, CALLBACKS)
    yield Figure("10,000 jitted calls of it, recorded ÷ plain", ratio(recorded(loop), loop, 7), 1.2)

    with ji.record() as recording:
        loops[0]()
        tracemalloc.start()
        loops[0]()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert recording.callbacks[0].calls == 2 * CALLBACKS
    yield Figure("Python memory held for 10,000 more recorded callbacks", held / 1e3, 500, " kB")

    matrix, home = jnp.full((256, 256), 0.01), ji.accelerate(layer)
    programs = {
        "in a jitted program ÷ inlined": lambda f: jax.jit(lambda x: f(jnp.sin(x)).sum()),
        "in a jitted gradient ÷ inlined": lambda f: jax.jit(jax.grad(lambda x: f(x).sum())),
        "from Python ÷ the plain function": lambda f: f,
    }
    for words, build in programs.items():
        pair = [repeated(build(f), matrix, 30) for f in (home, layer)]
        yield Figure(f"`accelerate` on the caller's device, {words}", ratio(*pair, 101), 1.1)
