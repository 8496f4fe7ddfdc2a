"""What the debugger takes to reach a NaN late in a long loop."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from harness import Figure, ratio

import jaxinspect as ji


def _simulation() -> Callable[[jax.Array], jax.Array]:
    """A new function each time, so that nothing of it has been compiled."""

    def advance(state: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.tanh(state @ state.T) * jnp.sqrt(9000 - time)
        return state, state.mean()

    return lambda state: jax.lax.scan(advance, state, jnp.arange(10_000.0))[1].sum()


def figures() -> Iterator[Figure]:
    state = jnp.eye(16)

    def resume() -> None:
        run = ji.inspect(_simulation(), state).debug()
        run.break_at("nan")
        assert run.resume().steps == (9001,)

    def first_call() -> object:
        return jax.jit(_simulation())(state).block_until_ready()

    yield Figure(
        "Resuming to a NaN in a scan of 10,000 steps ÷ its first call",
        ratio(resume, first_call, 5),
        3,
    )
