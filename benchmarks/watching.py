"""What the findings that need no replay add to a recorded call."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from harness import Figure, gpt, ratio, seconds

import jaxinspect as ji


def overhead(work: Callable[[], object], rounds: int = 11) -> float:
    def recorded() -> None:
        with ji.record():
            work()

    return ratio(recorded, work, rounds)


def figures() -> Iterator[Figure]:
    config, x = {"rate": 0.1, "decay": 0.9}, jnp.ones(4)
    reading = jax.jit(lambda x: x * config["rate"] + config["decay"])

    def read() -> None:
        for _ in range(20_000):
            reading(x)

    yield Figure(
        "Tiny jitted calls that close over settings, recorded ÷ plain", overhead(read), 1.5
    )

    tokens, state = gpt.batch(), [gpt.init(2)]
    step = jax.jit(
        lambda p: jax.tree.map(lambda w, g: w - 0.01 * g, p, jax.grad(gpt.loss)(p, tokens)),
        donate_argnums=0,
    )

    def train() -> None:
        for _ in range(100):
            state[0] = jax.block_until_ready(step(state[0]))

    yield Figure("A donating 2-layer step, recorded ÷ plain", overhead(train), 1.05)

    deep = gpt.init(12)
    with ji.record() as recording:
        first_call = seconds(lambda: jax.jit(jax.grad(gpt.loss))(deep, tokens))
    share = seconds(lambda: recording.findings) / first_call
    yield Figure("Reading the findings ÷ the 12-layer gradient's first call", share, 0.05)
