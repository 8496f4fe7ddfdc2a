"""What finding a NaN costs, against the first call of the function that made it."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from harness import Figure, gpt, seconds

import jaxinspect as ji


def hunt_ratio(make: Callable[[], Any], args: tuple[Any, ...], word: str, rounds: int) -> float:
    """Each round starts from empty caches, so that the replay compiles all that it needs."""
    ratios = []
    for _ in range(rounds):
        jax.clear_caches()
        first = seconds(lambda: jax.block_until_ready(jax.jit(make())(*args)))
        jax.clear_caches()
        with ji.record() as recording:
            jax.block_until_ready(jax.jit(make())(*args))
        ratios.append(seconds(recording.diagnose) / first)
        assert word in recording.findings[0].message, recording.findings
    return statistics.median(ratios)


def gpt_gradient() -> Any:
    def loss(params: Any, tokens: Any) -> Any:
        shift = params["blocks"][0]["norm1"]["shift"]
        block = params["blocks"][0] | {"norm1": {"scale": 1 + jnp.sqrt(shift), "shift": shift}}
        return gpt.loss(params | {"blocks": [block, *params["blocks"][1:]]}, tokens)

    return jax.grad(loss)


def gpt_forward_fault() -> Any:
    return jax.grad(lambda p, tokens: gpt.loss(p | {"position": jnp.log(p["position"])}, tokens))


def long_scan() -> Any:
    def update(level: Any, reading: Any) -> Any:
        weights = jax.nn.softmax(jnp.where(jnp.arange(3) < 2, level, -jnp.inf))
        return 0.5 * level + weights[0] / reading, None

    return lambda readings: jax.lax.scan(update, jnp.ones(3), readings)[0]


def figures() -> Iterator[Figure]:
    model = gpt.init(12), gpt.batch()
    work = "A NaN in the 12-layer gradient, born in the {} pass ÷ its first call"
    yield Figure(work.format("backward"), hunt_ratio(gpt_gradient, model, "sqrt", 3), 3)
    yield Figure(work.format("forward"), hunt_ratio(gpt_forward_fault, model, "log", 3), 3)
    readings = (jnp.ones(10_000).at[6170].set(0),)
    ratio = hunt_ratio(long_scan, readings, "step 6170", 7)
    yield Figure("A NaN at step 6,170 of a scan of 10,000 ÷ its first call", ratio, 3)
