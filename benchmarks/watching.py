"""What it costs to read the findings that need no replay."""

from collections.abc import Iterator

import jax
from harness import Figure, gpt, seconds

import jaxinspect as ji


def figures() -> Iterator[Figure]:
    deep, tokens = gpt.init(12), gpt.batch()
    gradient = jax.jit(jax.grad(gpt.loss))
    with ji.record() as recording:
        first_call = seconds(lambda: jax.block_until_ready(gradient(deep, tokens)))
    share = seconds(lambda: recording.findings) / first_call
    yield Figure("Reading the findings ÷ the 12-layer gradient's first call", share, 0.05)
