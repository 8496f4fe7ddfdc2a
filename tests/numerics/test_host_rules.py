"""NumPy's float64 side gives what XLA gives in float64, and sketches estimate errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxinspect.hooks.replaying import replaying
from jaxinspect.jaxpr import interpreter
from jaxinspect.numerics import errors, host_rules
from jaxinspect.runtime.settings import RunContext

UNARY = "neg abs square sqrt cbrt rsqrt exp exp2 expm1 log log1p sin cos tan asin acos atan sinh"
UNARY += " cosh tanh sign floor ceil is_finite logistic erf erfc"
BINARY = "add sub mul div rem pow atan2 max min lt le gt ge eq ne"


def everything(x, y):
    flags = x > 0
    yield [getattr(lax, name)(x) for name in UNARY.split()]
    yield [getattr(lax, name)(x, y) for name in BINARY.split()]
    yield [f(flags, y > 0) for f in (lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)]
    yield lax.bitwise_not(flags), lax.reduce_and(flags, [0]), lax.reduce_or(flags, [1, 2])
    yield [f(y, [0, 2]) for f in (lax.reduce_sum, lax.reduce_prod, lax.reduce_max, lax.reduce_min)]
    yield lax.argmax(x, 1, "int64"), lax.argmin(y, 2, "int64"), lax.clamp(-0.5, x, y + 3)
    yield lax.cumsum(y, 1, reverse=True), lax.cumprod(y, 2), lax.integer_pow(y, -3)
    yield lax.dot_general(y, y + 1, (((0,), (0,)), ((2,), (2,)))), lax.select(flags, x, y)
    yield lax.pad(y, 7.0, [(1, 0, 2), (0, 2, 0), (1, 1, 1)]), lax.rev(y, (0, 2))
    yield lax.dynamic_slice(y, (5, 1, 3), (1, 2, 2)), lax.dynamic_update_slice(x, y[:1], (9, 0, 0))
    yield lax.reshape(y, (4, 6), (2, 0, 1)), lax.slice(y, (0, 1, 0), (2, 3, 4), (1, 1, 2))
    yield lax.broadcast_in_dim(y, (2, 5, 3, 4), (0, 2, 3)), lax.squeeze(y[:1], [0]), y.T
    yield lax.concatenate([x, y], 1), lax.broadcasted_iota("int64", (2, 3), 1), jnp.stack([x, y], 1)
    yield flags.astype(float), jax.grad(lambda y: (y * y).sum())(y)


def test_each_rule_agrees_with_xla():
    x, y = np.random.default_rng(0).normal(size=(2, 2, 3, 4))
    x[0, 0] = 0, np.inf, -np.inf, np.nan
    used = set()

    def rule(_position, eqn, operands):
        results = interpreter.bind(eqn.primitive, operands, eqn.params)
        if (found := host_rules.compute(eqn, operands, results[0].dtype)) is not None:
            used.add(eqn.primitive.name)
            np.testing.assert_allclose(found, results[0], 1e-12, err_msg=str(eqn), strict=True)
        return results, {}

    with replaying(RunContext(x64=True)):
        interpreter.interpret(jax.make_jaxpr(lambda x, y: [*everything(x, y)])(x, y), [x, y], rule)
    assert used >= set(host_rules.RULES) - {"stack"}  # Earlier releases of JAX have no such one.


@pytest.mark.parametrize("size", [1, 32, 1000, 200_000])
def test_sketches_are_about_as_far_apart_as_their_arrays(size):
    x, noise = np.random.default_rng(size).normal(size=(2, size))
    estimate = errors.sketch_of(x).distance(errors.sketch_of(x + 1e-3 * noise))
    true = errors.norm_error(x, x + 1e-3 * noise)
    assert estimate == pytest.approx(true, rel=1e-9 if size <= errors.BUCKETS else 0.35)


def test_a_mask_does_not_drown_the_scores_beside_it():
    scores = np.arange(1.0, 101)
    a, b = (np.where(scores > 50, -1e9, x) for x in (scores, 1.01 * scores))
    assert errors.norm_error(a, b) == pytest.approx(0.01, rel=0.02)
    assert errors.sketch_of(a).distance(errors.sketch_of(b)) == pytest.approx(0.01, rel=0.35)
