"""Each error gets the remedy of its own cause, whether or not a trace was open."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diagnosing import recorded
from jax import lax, random
from jax.experimental import checkify
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

X = np.ones((6, 4), "float32")


def on(*spec, devices=2):
    return NamedSharding(Mesh(jax.devices()[:devices], ("data",)), P(*spec))


def mapped(function, out_specs):
    return jax.jit(
        jax.shard_map(function, mesh=on().mesh, in_specs=P("data"), out_specs=out_specs)
    )(X)


def scale(backward):
    function = jax.custom_vjp(jnp.multiply)
    function.defvjp(lambda x, y: (x * y, None), backward)
    return function


def assign(array, value):
    array[0] = value


MISTAKES = [
    ("shape", lambda: jnp.asarray(X).reshape(5, -1)),
    ("shape", lambda: jnp.asarray(X)[1, 2, 3]),
    ("other", lambda: jnp.asarray(X)[[1, 2]]),
    ("other", lambda: np.asarray(random.key(0))),
    ("in-place", lambda: assign(jnp.asarray(X), 1)),
    ("numpy-assignment", lambda: jax.jit(lambda x: assign(np.zeros(2), x))(1.0)),
    ("concrete-method", lambda: jax.jit(lambda x: x.block_until_ready())(X)),
    ("not-one-key", lambda: random.normal(random.split(random.key(0)))),
    ("pytree-structure", lambda: jax.tree.map(jnp.add, {"a": X}, {"b": X})),
    ("compiled-types", lambda: jax.jit(jnp.sin).lower(X).compile()(X[:3])),
    ("unmapped-result", lambda: jax.vmap(lambda x: x, out_axes=None)(X)),
    ("non-real-result", lambda: jax.grad(lambda x: jnp.fft.fft(x).sum())(X)),
    ("backward-rule", lambda: jax.grad(scale(lambda _, g: (g,)))(1.0, 2.0)),
    ("forward-through-vjp", lambda: jax.jacfwd(scale(lambda _, g: (g, g)))(1.0, 2.0)),
    ("format", lambda: jax.jit(lambda x: jax.debug.print("{x}", x))(X)),
    ("too-few-devices", lambda: jax.make_mesh((4096,), ("data",))),
    ("indivisible", lambda: jax.device_put(X[:3], on("data"))),
    ("spec-rank", lambda: jax.device_put(X.sum(), on("data"))),
    ("no-mesh", lambda: jax.jit(lambda x: lax.with_sharding_constraint(x, P("data")))(X)),
    ("other-placement", lambda: jax.device_put(X, on()) + jax.device_put(X, on(devices=1))),
    ("not-replicated", lambda: mapped(jnp.sum, P())),
    (
        "varying-carry",
        lambda: mapped(lambda x: lax.scan(lambda c, y: (c + y, y), X[0], x), P("data")),
    ),
]


@pytest.mark.parametrize(("cause", "main"), MISTAKES, ids=[x for x, _ in MISTAKES])
def test_one_finding_names_the_cause(cause, main):
    [finding] = recorded(main, Exception).findings
    assert (finding.severity, finding.cause, finding.location.file) == ("error", cause, __file__)


def test_a_first_call_that_the_check_for_nans_stops():
    @jax.jit
    def step(x):
        return jnp.log(-x)

    with jax.debug_nans(True):
        [finding] = recorded(lambda: step(X), FloatingPointError).diagnose()
    assert (finding.kind, finding.location.text) == ("runtime-check", "return jnp.log(-x)")
    assert recorded(lambda: step(X)).diagnose()[0].kind == "nonfinite"  # As its remedy says.


def test_a_later_call_that_it_stops_has_only_its_nan():
    step = jax.jit(lambda x: jnp.sqrt(x) - 1)

    def main():
        x = jnp.float32(9)
        for _ in range(9):
            x = step(x)

    with jax.debug_nans(True):
        [finding] = recorded(main, FloatingPointError).diagnose()
    assert (finding.kind, finding.step) == ("nonfinite", 3)  # 2, 0.41, -0.36, NaN


def test_a_failed_checkify_check():
    checked = checkify.checkify(lambda x: checkify.check(x > 0, "The rate is negative"))
    [finding] = recorded(lambda: jax.jit(checked)(-1.0)[0].throw(), ValueError).findings
    assert finding.kind == "runtime-check" and "The rate is negative" in finding.message


def test_a_transfer_that_a_guard_refuses():
    def main():
        with jax.transfer_guard("disallow"):
            jax.jit(jnp.sin)(X)

    [finding] = recorded(main, RuntimeError).findings
    assert "Disallowed" in finding.message and "jnp.sin" in finding.location.text


def a_rule_that_closes_over_its_factor():
    jax.grad(lambda x, y: scale(lambda _, g: (g * y, None))(x, y), (0, 1))(1.0, 2.0)


def a_callback_that_closes_over_a_value():
    try:
        jax.jit(lambda x: jax.debug.callback(lambda: x + 1))(1.0)
        jax.effects_barrier()
    finally:
        jax._src.dispatch.runtime_tokens.clear()


def an_array_in_a_static_field():
    @partial(jax.tree_util.register_dataclass, data_fields=["mean"], meta_fields=["std"])
    @dataclass
    class Normal:
        mean: jax.Array
        std: jax.Array

    normal = jax.jit(lambda x: Normal(x, x * 2))(1.0)
    return normal.std + 1


@pytest.mark.parametrize(
    ("main", "words"),
    [
        (a_rule_that_closes_over_its_factor, "among the residuals"),
        (a_callback_that_closes_over_a_value, "as an argument"),
        (an_array_in_a_static_field, "make it a leaf"),
    ],
)
def test_a_tracer_that_escapes_with_no_assignment(main, words):
    assert words in recorded(main, Exception).findings[0].remedy
