"""JAX's strict options, which a user may have set for the whole process, refuse nothing of ours."""

from contextlib import ExitStack, contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from diagnosing import recorded
from jax import lax

import jaxinspect as ji


@contextmanager
def strictly():
    with ExitStack() as stack:
        stack.enter_context(jax.transfer_guard("disallow"))
        stack.enter_context(jax.numpy_dtype_promotion("strict"))
        stack.enter_context(jax.numpy_rank_promotion("raise"))
        yield


def test_a_mapped_loop_in_float64():
    def halve(start):
        return lax.while_loop(lambda x: x > 1, lambda x: x / 2, start)

    recording = recorded(lambda: jax.jit(jax.vmap(halve))(jnp.array([1.0, 99.0])))
    with strictly():
        assert not recording.diagnose()


def test_an_array_that_is_loaded_from_its_copy():
    @partial(jax.jit, donate_argnums=0)
    def step(w, scale):
        return w - jax.grad(lambda w: jnp.sqrt((w**2).mean() * scale))(w)

    def main():
        w = jnp.ones(2**15)
        for number in range(60):
            w = step(w, float(number != 14))
            w = jnp.array(jax.device_get(w)) if number % 3 == 2 else w

    recording = recorded(main)
    with strictly():
        assert [x.step for x in recording.diagnose() if x.kind == "nonfinite"] == [14]


def test_an_adjoint_and_a_batch_are_compared():
    x = jnp.asarray(np.linspace(1, 2, 6).reshape(2, 3))
    mapped = ji.inspect(jax.vmap(lambda x: jnp.log(x).sum()), x)
    adjoint = mapped.adjoint()
    with strictly():
        assert not adjoint.compare("float64") and not mapped.compare("unbatched")
