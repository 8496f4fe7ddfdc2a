"""What recording costs."""

import gc
import subprocess
import sys
import tracemalloc
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from harness import Figure, gpt, ratio

import jaxinspect as ji


def overhead(work: Callable[[], object], rounds: int) -> float:
    def recorded() -> None:
        with ji.record():
            work()

    return ratio(recorded, work, rounds)


def importing(module: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True)


def figures() -> Iterator[Figure]:
    params, tokens, x = gpt.init(2), gpt.batch(), jnp.ones(4)
    step, tiny = jax.jit(jax.grad(gpt.loss)), jax.jit(lambda x: x + 1)

    def steps() -> None:
        for _ in range(100):
            jax.block_until_ready(step(params, tokens))

    def tiny_calls(count: int = 50_000) -> None:
        for _ in range(count):
            tiny(x)

    yield Figure("2-layer gradient step, recorded ÷ plain", overhead(steps, 21), 1.05)
    yield Figure("Tiny jitted calls, recorded ÷ plain", overhead(tiny_calls, 11), 1.5)
    tiny(x[:2])
    yield Figure("The same, when the function has two entries", overhead(tiny_calls, 11), 2)

    deep = gpt.init(12)
    tracing = overhead(lambda: jax.make_jaxpr(jax.grad(gpt.loss))(deep, tokens), 15)
    yield Figure("Tracing the 12-layer gradient, recorded ÷ plain", tracing, 1.2)

    imports = ratio(importing("jaxinspect"), importing("jax"), 3)
    yield Figure("`import jaxinspect` ÷ `import jax`", imports, 1.1)

    tracemalloc.start()
    with ji.record() as recording:
        tiny_calls(1_000_000)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert recording.cache_entries[0].hits == 1_000_000
    yield Figure("Python memory held after a million recorded calls", held / 1e6, 20, " MB")
