"""What recording costs."""

import gc
import subprocess
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import optax
from harness import Figure, gpt, overhead, ratio

import jaxinspect as ji


def importing(module: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True)


def _steps() -> Iterator[Figure]:
    params, tokens, state = gpt.init(2), gpt.batch(), gpt.init(2)
    gradient = jax.jit(jax.grad(gpt.loss))
    update = jax.jit(
        lambda p: jax.tree.map(lambda w, g: w - 0.01 * g, p, jax.grad(gpt.loss)(p, tokens)),
        donate_argnums=0,
    )

    def steps() -> None:
        for _ in range(100):
            jax.block_until_ready(gradient(params, tokens))

    def train() -> None:
        nonlocal state
        for _ in range(100):
            state = jax.block_until_ready(update(state))

    yield Figure("2-layer gradient step, recorded ÷ plain", overhead(steps, 41), 1.02)
    yield Figure("The same with an update that donates", overhead(train, 41), 1.02)


def _many_leaves() -> Iterator[Figure]:
    optimizer = optax.adam(1e-4)
    layers = [{"w": jnp.eye(192) / 10, "b": jnp.zeros(192)} for _ in range(48)]
    state, x = (layers, optimizer.init(layers)), jnp.ones((4, 192))

    def loss(layers: Any) -> jax.Array:
        return reduce(lambda h, p: h + jnp.tanh(h @ p["w"] + p["b"]) / 10, layers, x).var()

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any) -> tuple[Any, jax.Array]:
        value, gradient = jax.value_and_grad(loss)(state[0])
        updates, moments = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    def train() -> None:
        nonlocal state
        for _ in range(1000):
            state, _ = step(state)
        jax.block_until_ready(state)

    work = f"1,000 Adam steps on {len(jax.tree.leaves(state))} donated leaves"
    yield Figure(f"{work}, recorded ÷ plain", overhead(train, 5), 1.02)


def _tiny_calls() -> Iterator[Figure]:
    config, x = {"rate": 0.1, "decay": 0.9}, jnp.ones(4)
    tiny = jax.jit(lambda x: x + 1)
    reading = jax.jit(lambda x: x * config["rate"] + config["decay"])

    def calls(function: Callable[[jax.Array], object] = tiny, count: int = 50_000) -> None:
        for _ in range(count):
            function(x)

    def chain() -> None:
        y = x
        for _ in range(50_000):
            y = tiny(y)

    yield Figure("Tiny jitted calls, recorded ÷ plain", overhead(calls, 21), 1.5)
    yield Figure("The same, each on the result of the last", overhead(chain, 21), 1.5)
    closing = overhead(lambda: calls(reading), 21)
    yield Figure("The same, when the function closes over settings", closing, 1.5)
    short = overhead(lambda: calls(count=2000), 101)
    yield Figure("The same, in a recording of only 2,000 calls", short)

    tracemalloc.start()
    with ji.record() as recording:
        calls(count=1_000_000)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert recording.cache_entries[0].hits == 1_000_000
    yield Figure("Python memory held after a million recorded calls", held / 1e6, 20, " MB")


def _donatable_scalars() -> Figure:
    tiny, add = jax.jit(lambda t: t + 1), jax.jit(lambda total, t: total + t, donate_argnums=0)

    def calls() -> None:
        t, total = jnp.float32(0), jnp.float32(0)
        for _ in range(10):
            total = add(total, t)
            for _ in range(1000):
                t = tiny(t)

    return Figure("Tiny calls whose scalar is of a type that is donated", overhead(calls, 7), 1.5)


def figures() -> Iterator[Figure]:
    yield from _steps()
    yield from _many_leaves()
    yield from _tiny_calls()
    yield _donatable_scalars()

    deep, tokens = gpt.init(12), gpt.batch()
    tracing = overhead(lambda: jax.make_jaxpr(jax.grad(gpt.loss))(deep, tokens), 41)
    yield Figure("Tracing the 12-layer gradient, recorded ÷ plain", tracing, 1.1)

    imports = ratio(importing("jaxinspect"), importing("jax"), 3)
    yield Figure("`import jaxinspect` ÷ `import jax`", imports, 1.1)
