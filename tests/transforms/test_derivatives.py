import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import programs
from helpers import assert_close, line_number
from hypothesis import given, settings
from workloads import models

import jaxinspect as ji


def test_a_square_at_two_gives_four_both_ways_and_two_twice():
    program = ji.inspect(lambda x: x * x, 2.0)
    assert program.adjoint()(2.0) == program.tangent()(2.0) == 4
    for first in (program.adjoint(), program.tangent()):
        assert first.adjoint()(2.0) == first.tangent()(2.0) == 2


def pair(params, x, *, shift):
    y = jnp.sin(params["w"] * x) + shift
    return {"y": y, "total": (y * params["b"]).sum(), "where": jnp.argmax(y)}


PARAMS = {"w": jnp.arange(4.0), "b": jnp.array(3.0)}


def test_pytrees_several_arguments_and_several_outputs(x):
    program = ji.inspect(pair, PARAMS, x, shift=1.0)

    def weighted(params, x, weights):
        result = pair(params, x, shift=2.0)
        return (result["y"] * weights).sum() + result["total"]

    gradient = jax.grad(weighted, (1, 0))
    assert_close(program.adjoint((1, 0))(PARAMS, x, shift=2.0), gradient(PARAMS, x, 1.0))
    cotangent = {"y": x, "total": 1.0, "where": None}
    result, found = program.adjoint([-1, 0], with_result=True)(
        PARAMS, x, shift=2.0, cotangent=cotangent
    )
    assert_close(found, gradient(PARAMS, x, x))
    assert_close(result, pair(PARAMS, x, shift=2.0))

    expected = jax.jvp(lambda p, x: pair(p, x, shift=2.0)["y"], (PARAMS, x), (PARAMS, -x))[1]
    assert_close(program.tangent((0, 1))(PARAMS, x, shift=2.0, tangent=(PARAMS, -x))["y"], expected)


def test_a_static_argument_keeps_its_position(x):
    power = jax.jit(lambda n, x: jnp.sum(x**n), static_argnums=0)
    assert_close(ji.inspect(power, 3, x).adjoint(1)(3, x), 3 * x**2)


def test_a_hessian_vector_product(x):
    def energy(x):
        return jnp.sum(jnp.sin(x) * x[::-1])

    product = ji.inspect(energy, x).adjoint().tangent()
    assert_close(product(x, tangent=x), jax.hessian(energy)(x) @ x)


@settings(max_examples=15)
@given(programs)
def test_generated_programs_agree_with_jax(function):
    x, seed = jnp.linspace(0.5, 2.0, 4), jnp.array([1.0, -2.0, 0.5, 3.0])
    program = ji.inspect(function, x)
    result, pull_back = jax.vjp(function, x)
    assert_close(
        program.adjoint(with_result=True)(x, cotangent=seed), (result, pull_back(seed)[0]), 1e-4
    )
    if "custom_vjp_call" not in [node.op for node in program.graph.nodes]:
        assert_close(program.tangent()(x, tangent=seed), jax.jvp(function, (x,), (seed,))[1], 1e-4)


@pytest.mark.parametrize("model", models.ALL)
def test_real_models_agree_with_jax(model):
    loss, params, x = model()
    program = ji.inspect(loss, params, x)
    gradient = eqx.filter_jit(eqx.filter_grad(loss))(params, x)
    assert_close(eqx.filter_jit(program.adjoint())(params, x), gradient)
    along_itself = sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(gradient))
    assert_close(eqx.filter_jit(program.tangent())(params, x, tangent=gradient), along_itself, 1e-3)


def test_the_stages_of_an_adjoint_are_programs_with_their_phases(x):
    program = ji.inspect(jnp.sin, x)
    stages = program.adjoint().stages
    assert list(stages) == ["primal", "linearized", "transposed"]
    assert stages["primal"] is program
    assert_close(stages["linearized"](x, tangent=x), (jnp.sin(x), jnp.cos(x) * x))
    for name, phase in [("linearized", "tangent"), ("transposed", "backward")]:
        nodes = stages[name].graph.nodes
        assert [(x.op, x.phase) for x in nodes] == [
            ("sin", "forward"),
            ("cos", "forward"),
            ("mul", phase),
        ]


def test_a_tangent_is_followed_through_a_loops_carry(x):
    def grow(x):
        return jax.lax.while_loop(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.sin(c[1]) + x), (0, jnp.zeros(4))
        )[1]

    phases = [(node.op, node.phase) for node in ji.inspect(grow, x).tangent().graph.nodes]
    assert {("sin", "forward"), ("cos", "forward"), ("lt", "forward"), ("mul", "tangent")} <= set(
        phases
    )


@pytest.mark.parametrize("derive", ["adjoint", "tangent"])
@pytest.mark.parametrize(
    ("wrt", "message"),
    [
        (4, "wrt=4 is out of range: <lambda> was given 4 positional arguments. Choose from 0 to 3"),
        (1, r"wrt=1 selects `counts\['n'\]`, which is i32\[\].*astype"),
        ((0, 2), "wrt=2 selects `unused`, but no floating-point output of <lambda> depends on it"),
        (3, "wrt=3 selects `nothing`, which is static or holds no array"),
        ("x", "wrt has 'x'. Pass an argument's position"),
        ((0, -4), "each once"),
    ],
)
def test_a_bad_wrt_is_named_with_the_line_and_the_remedy(wrt, message, derive, x):
    program = ji.inspect(lambda x, counts, unused, nothing: x * counts["n"], x, {"n": 2}, x, None)
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        getattr(program, derive)(wrt)
    assert f"test_derivatives.py:{line_number(-1)}" in str(caught.value)


def test_outputs_that_are_all_integers_have_no_adjoint(x):
    with pytest.raises(ValueError, match="no floating-point output of argmax"):
        ji.inspect(jnp.argmax, x).adjoint()


def test_a_seed_of_the_wrong_shape_or_structure_is_named(x):
    program = ji.inspect(lambda x: {"y": x * 2}, x)
    with pytest.raises(TypeError, match=r"`cotangent\['y'\]` is f32\[3\], but must be f32\[4\]"):
        program.adjoint()(x, cotangent={"y": x[:3]})
    with pytest.raises(TypeError, match=r"`cotangent` must have the structure \{'y': f32\[4\]\}"):
        program.adjoint()(x, cotangent=x)
    with pytest.raises(
        TypeError, match=r"`tangent` is f32\[\], but must be f32\[4\]. Pass one like"
    ):
        program.tangent()(x, tangent=1.0)


def test_a_reverse_pass_through_a_while_loop_names_the_loop():
    def grow(x):
        steps = jax.lax.while_loop(lambda n: n < 3, lambda n: n + 1, 0)
        return jax.lax.while_loop(lambda x: x < 10, lambda x: x * 2, x) * steps

    loop = line_number(-2)
    program = ji.inspect(grow, 1.0)
    with pytest.raises(ValueError, match=rf"while_loop at test_derivatives.py:{loop}.*lax.scan"):
        program.adjoint()
    assert program.tangent()(1.0) == 48


def test_a_tangent_through_a_custom_vjp_names_it(x):
    rule = jax.custom_vjp(jnp.sin)
    rule.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    program = ji.inspect(lambda x: rule(x), x)
    with pytest.raises(TypeError, match=rf"custom_vjp at test_derivatives.py:{line_number(-1)}"):
        program.tangent()
    assert_close(program.adjoint()(x), jnp.cos(x))
    assert "custom_lin" in [node.op for node in program.adjoint().stages["linearized"].graph.nodes]


def test_the_second_derivative_of_a_line_is_zero():
    assert ji.inspect(lambda x: 3 * x, 1.0).adjoint().adjoint()(1.0) == 0


def test_subcalls_and_host_callbacks_have_adjoints_and_source(x):
    host = ji.pure_callback(np.sin, jax.ShapeDtypeStruct((4,), "float32"))
    host.fwd(lambda x: (host(x), jnp.cos(x)))
    host.bwd(lambda slope, cotangent: (slope * cotangent,))
    program = ji.inspect(lambda x: ji.accelerate(jnp.exp, dev="cpu:1")(host(x)), x)
    for derived, expected in [
        (program, jnp.exp(jnp.sin(x))),
        (program.adjoint(), jnp.exp(jnp.sin(x)) * jnp.cos(x)),
    ]:
        exec(derived.source(), module := {})
        assert_close([derived(x), module["main"](x)], [expected] * 2)


def test_a_function_may_be_named_like_a_part_of_a_loop(x):
    @jax.jit
    def condition(x):
        return 2 * x

    assert_close(ji.inspect(lambda x: condition(x).sum(), x).adjoint()(x), jnp.full(4, 2.0))
