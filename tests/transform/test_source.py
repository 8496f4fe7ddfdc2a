"""The module that `source()` writes gives what the program gives."""

import dataclasses
import functools
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from generated import compiled, forward_programs, main_of, programs
from helpers import assert_close
from hypothesis import given, settings
from jax import export, lax
from workloads import models

import jaxinspect as ji

X = np.linspace(0.5, 2.0, 4, dtype=np.float32)
SEED = np.array([1.0, -2.0, 0.5, 3.0], np.float32)


def pulled_back(function):
    return compiled(lambda x: jax.vjp(function, x)[1](SEED)[0])(X)


@settings(max_examples=8)
@given(programs)
def test_a_generated_program_keeps_its_value_and_gradient(function):
    main = main_of(ji.inspect(function, X))
    assert_close(main(X), compiled(function)(X))
    assert_close(pulled_back(main), pulled_back(function), 1e-4)


@settings(max_examples=14)
@given(programs)
def test_the_adjoint_of_a_generated_program_agrees_with_jax(function):
    main = main_of(ji.inspect(function, X).adjoint())
    assert_close(main(X, cotangent=SEED), pulled_back(function), 1e-4)


@settings(max_examples=10)
@given(forward_programs)
def test_the_tangent_of_a_generated_program_agrees_with_jax(function):
    main = main_of(ji.inspect(function, X).tangent())
    expected = compiled(lambda: jax.jvp(function, (X,), (SEED,))[1])()
    assert_close(main(X, tangent=SEED), expected, 1e-4)


@pytest.mark.parametrize("workload", [models.small_gpt, models.linen, models.cholesky])
def test_a_model_keeps_its_loss_and_gradient(workload):
    loss, params, data = workload()
    main = main_of(ji.inspect(loss, params, data).adjoint(with_result=True))
    expected = compiled(jax.value_and_grad(loss))(params, data)
    assert_close(compiled(main)(params, data), expected, 1e-4)


def test_an_equinox_gradient_is_a_module_and_needs_nothing_kept():
    loss, model, data = models.equinox()
    adjoint = ji.inspect(loss, model, data).adjoint()
    assert_close(main_of(adjoint)(model, data), eqx.filter_jit(eqx.filter_grad(loss))(model, data))
    assert "kept(" not in adjoint.source()


def test_a_jitted_train_step_returns_the_optimizer_state():
    optimizer, params = optax.adam(0.1), {"w": jnp.ones(4), "b": jnp.zeros(())}

    @jax.jit
    def step(params, state, x):
        gradient = jax.grad(lambda p: jnp.tanh(x @ p["w"] + p["b"]) ** 2)(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state

    arguments = params, optimizer.init(params), X / 4
    assert_close(main_of(ji.inspect(step, *arguments))(*arguments), step(*arguments))


def test_main_takes_keywords_static_arguments_and_plain_numbers():
    @functools.partial(jax.jit, static_argnames="mode")
    def scaled(x, *rest, mode, **odd):
        return {"sum": x / rest[0] + odd["not a name"] + odd["jnp"], mode: (None, [3, x])}

    keywords = {"mode": "m", "not a name": 1.0, "jnp": np.float64(2)}
    main = main_of(ji.inspect(scaled, 2.0, 0.0, **keywords))
    assert_close(main(2.0, 0.0, **keywords), scaled(2.0, 0.0, **keywords))


def test_containers_without_usable_keys_go_in_and_come_out():
    @jax.tree_util.register_pytree_node_class
    @dataclasses.dataclass
    class Pair:
        low: object
        high: object

        def tree_flatten(self):
            return (self.high, self.low), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children[::-1])

    def spread(pair, table):
        return Pair(pair.high - pair.low, {(0, 1): table[1.5]})

    arguments = Pair(X, X**2), {1.5: X}
    assert_close(main_of(ji.inspect(spread, *arguments))(*arguments), spread(*arguments))


def test_seeds_default_to_ones_and_are_checked():
    main = main_of(ji.inspect(lambda x: {"square": x * x, "rank": x.argmax()}, X).adjoint())
    assert_close(main(X), 2 * X)
    assert_close(main(X, cotangent={"square": SEED, "rank": None}), 2 * X * SEED)
    with pytest.raises(TypeError, match=r"shape \(2,\) where \(4,\)"):
        main(X, cotangent={"square": SEED[:2], "rank": None})


def test_a_tangent_takes_a_pytree_seed():
    params = {"w": X, "b": np.float32(2)}
    main = main_of(ji.inspect(lambda p: p["w"] * p["b"], params).tangent())
    assert_close(main(params), X + 2)
    assert_close(main(params, tangent={"w": SEED, "b": 0}), 2 * SEED)


def test_a_second_derivative_runs():
    assert_close(main_of(ji.inspect(lambda x: x**3, 2.0).adjoint().adjoint())(2.0), 12.0)


def test_custom_rules_are_kept_for_a_gradient_of_main():
    @jax.custom_vjp
    def clipped(x, count):
        return x * count, count

    clipped.defvjp(lambda *args: (clipped(*args), None), lambda _, g: (jnp.clip(g[0], -1, 1), None))

    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x), x.argmax()

    rounded.defjvp(lambda x, dx: (rounded(*x), (3 * dx[0], np.zeros((), jax.dtypes.float0))))
    program = ji.inspect(lambda x: clipped(x, 5)[0] + rounded(x)[0], X)
    assert_close(pulled_back(main_of(program)), np.clip(SEED, -1, 1) + 3 * SEED)
    assert "kept(" not in program.source()


def test_a_rule_that_cannot_be_traced_is_said_to_be_gone():
    @jax.custom_jvp
    def frozen(x):
        return 2 * x

    frozen.defjvp(lambda *_: 1 / 0)
    program = ji.inspect(frozen, X)
    assert_close(main_of(program)(X), 2 * X)
    assert "custom_jvp rule in the program, but not here" in program.source()


def test_a_print_in_a_branch_in_a_loop_sees_numbers(capsys):
    def grow(x):
        def step(h, _):
            return lax.cond(h > 1, lambda v: jnp.tanh(v), lambda v: v * 2, h), None

        return lax.scan(step, x, length=3)[0]

    text = ji.inspect(grow, 0.3).source()
    assert text.count("    return v * 2.0\n") == 1
    text = text.replace("    return v * 2.0\n", "    print(f'{v:.1f}')\n    return v * 2.0\n")
    exec(text + "main(0.3)", {})
    assert capsys.readouterr().out == "0.3\n0.6\n"


def test_a_module_runs_in_another_process_without_jaxinspect(tmp_path):
    table, key = np.sin(np.arange(1000, dtype=np.float32)), jax.random.key(3)

    def noisy(x):
        return jnp.sum(jax.nn.relu(x) * table[:4] * jax.random.normal(key, (4,))) + x[0] * table

    text = ji.inspect(noisy, X).source()
    assert "import kept" not in text
    (tmp_path / "noisy.py").write_text(text + f"print(main(jnp.array({X.tolist()})).sum())")
    done = subprocess.run([sys.executable, tmp_path / "noisy.py"], capture_output=True, check=True)
    assert float(done.stdout) == pytest.approx(float(noisy(X).sum()), rel=1e-4)


def test_a_large_constant_is_kept_and_a_lost_one_is_explained():
    table = np.arange(100_000, dtype=np.float32)
    program = ji.inspect(lambda x: x * table, 2.0)
    text = program.source()
    assert len(text) < 1000
    assert_close(main_of(program)(2.0), 2 * table)
    with pytest.raises(LookupError, match=r"kept\('0\w+'\).*Call source\(\) again"):
        exec(text.replace("kept('", "kept('0"), {})


def test_a_symbolic_shape_is_refused():
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("n"), "float32")
    with pytest.raises(ValueError, match=r"test_source.py:\d+: `x` is f32\[n\].*whole numbers"):
        ji.inspect(lambda x: x.mean(), shape).source()
