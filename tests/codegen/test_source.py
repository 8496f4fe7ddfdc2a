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
from flax import nnx
from generated import compiled, forward_programs, main_of, programs
from helpers import assert_close
from hypothesis import given, settings
from jax import export, lax
from workloads import models

import jaxinspect as ji
from jaxinspect.codegen.source import python_source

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


@pytest.mark.parametrize("way", [eqx.filter_jit, lambda function: function], ids=["jit", "plain"])
def test_a_model_that_is_returned_has_its_functions_and_settings(way, x):
    def halve(model):
        arrays, rest = eqx.partition(model, eqx.is_array)
        return eqx.combine(jax.tree.map(lambda w: w / 2, arrays), rest), None

    layers = [eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.25, inference=True)]
    model = eqx.nn.Sequential(layers)
    program = ji.inspect(way(halve), model)
    halved, nothing = main_of(program)(model)
    assert nothing is None and eqx.tree_equal(halved, halve(model)[0])
    assert halved(x).shape == (2,) and "kept(" not in program.source()


def test_a_model_that_the_program_makes_has_its_functions():
    def make(key):
        return eqx.nn.MLP(4, 2, 3, 1, activation=jnp.tanh, key=key)

    made = main_of(ji.inspect(make, jax.random.key(0)))(jax.random.key(1))
    assert made.activation is jnp.tanh
    assert eqx.tree_equal(made, make(jax.random.key(1)), rtol=1e-5)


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


def test_a_rule_that_cannot_be_traced_refuses_a_derivative():
    @jax.custom_jvp
    def frozen(x):
        return 2 * x

    frozen.defjvp(lambda *_: 1 / 0)
    main = main_of(ji.inspect(frozen, X))
    assert_close(main(X), 2 * X)
    with pytest.raises(TypeError, match="needs a custom rule that the module lacks"):
        pulled_back(main)


def test_rules_within_rules_give_the_higher_derivatives():
    slope = jax.custom_jvp(lambda x: x)
    slope.defjvp(lambda x, dx: (slope(*x), 2 * slope(*x) * dx[0]))
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda x, dx: (rounded(*x), dx[0] * slope(*x)))
    program = ji.inspect(rounded, 1.3)
    assert_close(jax.grad(jax.grad(jax.grad(main_of(program))))(1.3), 5.2)
    assert_close(jax.grad(main_of(program.adjoint()))(1.3), 2.6)


@pytest.mark.parametrize("calls_itself", [False, True])
def test_a_second_derivative_goes_through_a_forward_rule_as_the_programs_does(calls_itself):
    gate = jax.custom_vjp(lambda x: jnp.sin(x))
    gate.defvjp(lambda x: (gate(x) if calls_itself else jnp.sin(x), None), lambda _, g: (3 * g,))

    def function(x):
        return gate(x) ** 2

    main = main_of(ji.inspect(function, 0.5))
    assert_close(jax.grad(jax.grad(main))(0.5), jax.grad(jax.grad(function))(0.5))


def test_an_endless_chain_of_rules_ends_in_a_refusal():
    def order(n):
        function = jax.custom_jvp(lambda x: x + n)
        function.defjvp(lambda x, dx: (function(*x), dx[0] * order(n + 1)(*x)))
        return function

    third = jax.grad(jax.grad(jax.grad(main_of(ji.inspect(order(0), 1.0)))))
    assert third(1.0) == 4
    with pytest.raises(TypeError, match="needs a custom rule"):
        jax.grad(third)(1.0)


LAYERS = [{"w": X}, {"w": X}]


@pytest.mark.parametrize(
    ("traced", "given", "words"),
    [
        (X, np.ones(8, "float32"), r"x is float32\[8\], but was traced as float32\[4\]"),
        (X, np.ones(4, "int32"), r"x is int32\[4\]"),
        (LAYERS, [{"w": X}, {"w": X[:2]}], r"x\[1\]\['w'\] is float32\[2\]"),
        (LAYERS, [*LAYERS, {"w": X}], "x has 3 arrays, but was traced with 2"),
        ({"a": X}, {"b": X}, r"x\['b'\] is float32\[4\], but was traced as None"),
        (None, X, "x has 1 arrays, but was traced with 0"),
        ([X, jnp.sin], [X, jnp.cos], "The static part of x"),
        ([X, lambda x: x + 1], [X, lambda x: x + 2], "The static part of x"),
    ],
)
def test_main_refuses_what_it_was_not_traced_for_even_if_it_reads_none_of_it(traced, given, words):
    main = main_of(ji.inspect(lambda x: len(jax.tree.leaves(x)), traced))
    assert main(traced) == len(jax.tree.leaves(traced))
    with pytest.raises(TypeError, match=words):
        main(given)


def test_main_refuses_other_static_values():
    class Settings:
        gain = 0

    settings, other = Settings(), Settings()
    settings.gain, other.gain = 2, 3
    scaled = jax.jit(lambda x, train, s: x * train * s.gain, static_argnums=(1, 2))
    main = main_of(ji.inspect(scaled, 1.0, True, settings))
    assert main(1.0, True, settings) == 2
    with pytest.raises(TypeError, match="train is False, but was traced as True"):
        main(1.0, False, settings)
    with pytest.raises(TypeError, match="s is <"):
        main(1.0, True, other)


def test_main_takes_another_nnx_model_but_not_in_another_mode():
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, deterministic=True))

    main, other = main_of(ji.inspect(lambda model, x: model(x), make(0), X)), make(1)
    assert_close(main(other, X), other(X))
    other.train()
    with pytest.raises(TypeError, match="The static part of model"):
        main(other, X)


def swapped(a, b):
    product = a * b
    sine = jnp.sin(a)
    return sine, product


def table(a):
    return {"used": jnp.cos(a), "unused": jnp.exp(a)}


def squashed(a):
    result = jnp.tanh(a)
    jnp.exp(a)
    return result


def regularised(w, x):
    sine, product = swapped(w, x)
    data = jnp.sum(squashed(sine * table(product)["used"]) ** 2)
    return data + 0.1 * jnp.abs(w).sum()


@pytest.mark.parametrize("derive", [lambda x: x, ji.Program.adjoint, ji.Program.tangent])
@pytest.mark.parametrize("wrap", [lambda x: x, jax.jit], ids=["plain", "jitted"])
def test_a_function_with_the_users_name_returns_what_theirs_does(derive, wrap):
    module = {}
    exec(derive(ji.inspect(wrap(regularised), X, SEED)).source(), module)
    functions = [(regularised, X, SEED), (swapped, X, SEED), (squashed, X), (table, X)]
    named = [x for x in functions if x[0].__name__ in module]
    assert len(named) == (0 if derive is ji.Program.tangent else 3)
    for function, *arguments in named:
        expected = jax.tree.leaves(function(*arguments))
        got = jax.tree.leaves(module[function.__name__](*arguments))
        assert_close(got[: len(expected)], expected)


def test_every_loop_can_be_written_as_a_scan():
    program = ji.inspect(lambda x: lax.scan(lambda c, y: (c + y, c), 0.0, x)[1], X)
    module = {}
    exec(text := python_source(program._staged, program.graph, compiles_loops=True).text, module)
    assert "for i in" not in text
    assert_close(module["main"](X), program(X))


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
