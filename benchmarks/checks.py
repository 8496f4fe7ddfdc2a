"""What `diagnose()` costs on healthy programs, against running them."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from harness import Figure, gpt, seconds

import jaxinspect as ji


def diagnosis_ratio(main: Callable[[], object]) -> float:
    jax.clear_caches()
    with ji.record() as recording:
        ran = seconds(lambda: jax.block_until_ready(main()))
    ratio = seconds(recording.diagnose) / ran
    assert not [x for x in recording.findings if x.is_at_least("warning")], recording.findings
    return ratio


def training_loop() -> jax.Array:
    def loss(table: jax.Array, key: jax.Array) -> jax.Array:
        return (table[jax.random.randint(key, (8,), 0, len(table))] ** 2).sum()

    step = jax.jit(lambda table, key: table - 0.1 * jax.grad(loss)(table, key))
    table, key = jnp.ones((100, 16)), jax.random.key(0)
    for _ in range(1000):
        key, subkey = jax.random.split(key)
        table = step(table, subkey)
    return table


def figures() -> Iterator[Figure]:
    model = gpt.init(12), gpt.batch()
    ratio = diagnosis_ratio(lambda: jax.jit(jax.grad(gpt.loss))(*model))
    yield Figure("Diagnosing a healthy 12-layer gradient ÷ its first call", ratio, 1)
    ratio = diagnosis_ratio(training_loop)
    yield Figure("Diagnosing 1,000 healthy steps with keys and indices ÷ running them", ratio, 3)
