from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from faults import FROM_XLA, faulty, healthy
from jax import lax

fault = partial(faulty, "callback")
VECTOR = jax.ShapeDtypeStruct((3,), jnp.float32)


@fault("`solve`", "LinAlgError", "singular", raises=FROM_XLA)
def test_a_function_that_raises():
    def solve(x):
        return np.linalg.solve(np.zeros((3, 3)), x)

    jax.jit(lambda x: jax.pure_callback(solve, VECTOR, x))(jnp.ones(3)).sum().item()  # <- here


@fault("`check`", "too large", "call 3", raises=FROM_XLA)
def test_a_debug_callback_that_raises_late():
    def check(total):
        assert total < 2, "too large"

    def body(total, x):
        jax.debug.callback(check, total)  # <- here
        return total + x, None

    try:
        jax.block_until_ready(lax.scan(body, 0.0, jnp.ones(3)))
    finally:
        jax._src.dispatch.runtime_tokens.clear()


@fault("argsort", "dtype", "int", "float32", raises=FROM_XLA)
def test_the_wrong_dtype_outside_jit():
    jax.pure_callback(np.argsort, VECTOR, jnp.ones(3)).block_until_ready()  # <- here


@fault("`both`", "2", "1", "outputs", raises=FROM_XLA)
def test_too_many_results():
    def both(x):
        return x, x

    jax.jit(lambda x: jax.pure_callback(both, VECTOR, x))(jnp.ones(3)).tolist()  # <- here


@fault("`forgot`", "nothing", "None", raises=FROM_XLA)
def test_no_result():
    def forgot(x):
        np.sin(x)

    jax.jit(lambda x: jax.pure_callback(forgot, VECTOR, x))(jnp.ones(3)).tolist()  # <- here


@fault("`total`", "shape", "float32[2]", raises=FROM_XLA)
def test_a_function_that_does_not_broadcast():
    def total(x):
        return np.sum(x)

    def apply(x):
        return jax.pure_callback(total, x[0], x, vmap_method="expand_dims")  # <- here

    jax.vmap(apply)(jnp.ones((2, 3))).tolist()


@fault("`host`", "vmap_method", raises=NotImplementedError)
def test_vmap_with_no_method():
    def host(x):
        return x

    jax.vmap(lambda x: jax.pure_callback(host, VECTOR, x))(jnp.ones((2, 3)))  # <- here


@fault("`first`", "derivative", raises=FROM_XLA)
def test_a_gradient_through_an_inner_jit():
    def first(x):
        return x

    @jax.jit
    def inner(x):
        y = jax.pure_callback(first, VECTOR, x)  # <- here
        return y + jax.pure_callback(np.cos, VECTOR, jnp.ones(3))

    jax.grad(lambda x: inner(x).sum())(jnp.ones(3))


@fault("`record`", "gradient", raises=FROM_XLA)
def test_a_gradient_through_an_io_callback():
    def record(x):
        pass

    def body(total, x):
        jax.experimental.io_callback(record, None, total)  # <- here
        return total * x, None

    jax.grad(lambda x: lax.scan(body, x, jnp.ones(2))[0])(1.0)


@fault("`record`", "vmap", "ordered", raises=FROM_XLA)
def test_an_ordered_callback_under_vmap():
    def record(x):
        pass

    def step(x):
        jax.experimental.io_callback(record, None, x, ordered=True)  # <- here

    jax.vmap(jax.jit(step))(jnp.ones(2))


@fault("64", raises=FROM_XLA)
def test_a_declared_dtype_that_is_not_enabled():
    wide = jax.ShapeDtypeStruct((3,), np.float64)
    jax.jit(lambda x: jax.pure_callback(np.sin, wide, x))(jnp.ones(3)).tolist()  # <- here


@faulty("trace-error", "`x`", raises=jax.errors.TracerBoolConversionError)
def test_a_function_that_is_merely_named_callback():
    def callback(x):
        return x or 1  # <- here

    jax.jit(callback)(1.0)


@healthy
def test_callbacks_with_rules():
    @jax.custom_jvp
    def sine(x):
        host = lambda x: np.sin(np.asarray(x, np.float64))  # noqa: E731
        return jax.pure_callback(host, x, x, vmap_method="sequential")

    sine.defjvps(lambda tangent, _, x: tangent * jnp.cos(x))
    jax.jit(jax.vmap(jax.grad(sine)))(jnp.ones(2)).tolist()


@healthy
def test_a_failure_that_is_handled():
    def refuse(x):
        raise ValueError("no")

    with suppress(Exception):
        jax.pure_callback(refuse, VECTOR, jnp.ones(3)).tolist()
    with suppress(ValueError):
        jax.grad(lambda x: jax.pure_callback(np.sin, x, x))(1.0)


@fault("`check`", "ZeroDivisionError", raises=ZeroDivisionError)
def test_a_callback_that_raises_under_an_eager_gradient():
    def check(x):
        return 1 / 0

    def loss(x):
        jax.debug.callback(check, x)  # <- here
        return x

    jax.grad(loss)(1.0)


@fault("`np.sort`", "64-bit", raises=FROM_XLA)
def test_a_callback_that_is_refused_before_it_is_bound():
    jax.pure_callback(np.sort, jax.ShapeDtypeStruct((3,), np.float64), jnp.ones(3))  # <- here
