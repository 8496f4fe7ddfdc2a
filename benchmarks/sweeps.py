"""What a sweep costs beside bare Ray tasks, and how its memory grows."""

import gc
import sys
import time
import tracemalloc
from collections.abc import Iterator
from importlib.util import find_spec

import jax
import jax.numpy as jnp
from harness import Figure, seconds
from isolating import assert_isolated, run_isolated

import jaxinspect as ji


def one_second(index: int) -> float:
    """A compile and a hundred steps, which give the recorder work, and a second of waiting."""
    step, x = jax.jit(jax.grad(lambda x: jnp.tanh(x @ x).sum())), jnp.full((32, 32), index / 1e4)
    for _ in range(100):
        x -= step(x)
    time.sleep(1)
    return float(x.sum())


def over_bare_ray(tasks: int) -> float:
    import ray

    assert_isolated()
    ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    remote, bare, swept = ray.remote(one_second), [], []
    # Neither side's workers have imported JAX yet.
    baseline = seconds(lambda: bare.extend(ray.get([remote.remote(i) for i in range(tasks)])))
    measured = seconds(lambda: swept.extend(ji.sweep(one_second, tasks, engine="ray")))
    ray.shutdown()
    assert [result.value for result in swept] == bare
    return measured / baseline


def held_after(tasks: int) -> tuple[int, int]:
    """The bytes of Python objects, and of arrays, that the results keep alive."""
    total = jax.jit(lambda x: jnp.tanh(x).sum())

    def task(index: int) -> float:
        return float(total(jnp.full(250_000, index / tasks)))

    ji.sweep(task, 2, progress=False)
    gc.collect()
    arrays = sum(x.nbytes for x in jax.live_arrays())
    tracemalloc.start()
    results = ji.sweep(task, tasks, progress=False)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not any(result.error for result in results)
    return held, sum(x.nbytes for x in jax.live_arrays()) - arrays


def figures() -> Iterator[Figure]:
    (few, _), (many, arrays) = held_after(100), held_after(1000)
    yield Figure("Memory held by a sweep, 1,000 tasks ÷ 100 tasks", many / few, 11)
    yield Figure("Arrays held after 1,000 tasks of 1 MB each", arrays / 1e6, 1, " MB")
    if find_spec("ray"):
        ratio = float(run_isolated(__file__, 100).splitlines()[-1])
        yield Figure("100 one-second tasks on Ray, swept ÷ bare", ratio, 1.15)


if __name__ == "__main__":
    print(over_bare_ray(int(sys.argv[1])))
