import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, assert_identical, line_number, ops
from workloads import models

import jaxinspect as ji


def scaled(params, x, *, shift=0.0):
    return {"y": jnp.tanh(x @ params["w"]) + shift}


PARAMS = {"w": jnp.arange(8.0).reshape(4, 2) / 10}


def test_a_program_runs_like_its_function(x):
    program = ji.inspect(scaled, PARAMS, x, shift=1.0)
    assert_identical(program(PARAMS, x * 2, shift=3.0), scaled(PARAMS, x * 2, shift=3.0))
    assert_close(
        jax.grad(lambda x: program(PARAMS, x, shift=0.0)["y"].sum())(x),
        jax.grad(lambda x: scaled(PARAMS, x)["y"].sum())(x),
    )


def test_inspecting_takes_shapes_and_runs_nothing(capsys):
    def noisy(x):
        jax.debug.print("ran")
        return x.sum()

    program = ji.inspect(noisy, jax.ShapeDtypeStruct((10**6, 10**6), "bfloat16"))
    assert program.graph.inputs[0].nbytes == 2 * 10**12
    assert str(program.graph.inputs[0].type) == "bf16[1000000,1000000]"
    assert capsys.readouterr().out == ""


def test_nodes_include_nested_equations_with_their_types_and_lines(x):
    def total(x):
        return jax.lax.scan(lambda carry, item: (carry * item, None), x.sum(), x)[0]

    nodes = ji.inspect(total, x).graph.nodes
    assert [(node.id, node.op) for node in nodes] == [(0, "reduce_sum"), (1, "scan"), (2, "mul")]
    assert (nodes[2].outputs[0].shape, nodes[2].outputs[0].dtype) == ((), "float32")
    assert (nodes[2].location.line, nodes[2].location.function) == (line_number(-5), "<lambda>")
    assert {(node.phase, node.primal) for node in nodes} == {("forward", None)}


def test_equations_inside_jnp_point_at_the_users_line(x):
    nodes = ji.inspect(lambda x: jnp.cumsum(jnp.where(x > 1, x, 0)), x).graph.nodes
    assert {node.location.line for node in nodes} == {line_number(-1)}


def test_static_arguments_of_a_jitted_function_stay_static(x):
    reduce = jax.jit(lambda x, how: getattr(jnp, how)(x), static_argnames="how")
    program = ji.inspect(reduce, x, "max")
    assert "reduce_max" in ops(program.graph)
    assert program(x, "max") == 2
    with pytest.raises(TypeError, match="`how` is 'min', but <lambda> was traced with 'max'"):
        program(x, "min")


def test_a_model_with_functions_among_its_leaves_can_be_inspected():
    loss, model, x = models.equinox()
    assert_close(ji.inspect(loss, model, x)(model, x), loss(model, x))


def test_a_non_callable_is_named_with_the_line_and_the_remedy(x):
    with pytest.raises(TypeError, match=r"got 3, of type int.*inspect\(f, x\)") as caught:
        ji.inspect(3, x)
    assert f"test_program.py:{line_number(-1)}" in str(caught.value)


def test_an_argument_that_jax_cannot_trace_is_named_with_the_remedy(x):
    with pytest.raises(
        TypeError, match=r"`params\['mode'\]` is 'fast', of type str.*functools.partial"
    ):
        ji.inspect(scaled, {**PARAMS, "mode": "fast"}, x)
    assert ji.inspect(functools.partial(scaled, {**PARAMS, "mode": "fast"}), x).name == "scaled"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((PARAMS, jnp.ones(3)), r"`x` is f32\[3\], but scaled was traced with f32\[4\]"),
        (({**PARAMS, "b": 1.0}, jnp.ones(4)), r"another structure: `params\['b'\]`"),
        ((PARAMS, jax.ShapeDtypeStruct((4,), "float32")), "`x` is only a shape"),
    ],
)
def test_running_on_other_arguments_says_which(args, message, x):
    with pytest.raises(TypeError, match=message):
        ji.inspect(scaled, PARAMS, x)(*args)


def test_the_functions_own_error_passes_through(x):
    with pytest.raises(jax.errors.TracerBoolConversionError):
        ji.inspect(lambda x: 1 if x[0] else 0, x)


@pytest.mark.parametrize("donate", ["none", "all-except-first"])
def test_the_arguments_under_a_librarys_jit_are_those_that_the_user_passed(donate):
    @eqx.filter_jit(donate=donate)
    def step(x, model, *, scale):
        return scale * model(x)

    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    bias = np.array(model.bias)
    with ji.record() as recording:
        result = step(jnp.ones(2), model, scale=2.0)
    program = recording.program("step")
    (x, given), kwargs = program.arguments
    assert (type(given), kwargs, x.tolist()) == (eqx.nn.Linear, {"scale": 2.0}, [1, 1])
    assert given.bias.tolist() == bias.tolist()
    assert jax.tree.leaves(program(x, given, **kwargs))[-1].tolist() == result.tolist()


@pytest.mark.parametrize("way", [eqx.filter_jit, lambda function: function], ids=["jit", "plain"])
def test_an_equinox_step_keeps_the_functions_and_settings_of_its_model(way):
    def step(model, x, key):
        value, slope = eqx.filter_value_and_grad(lambda model: model(x, key=key).sum())(model)
        return eqx.apply_updates(model, slope), value

    key = jax.random.key(0)
    layers = eqx.nn.Linear(2, 8, key=key), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.25)
    args = eqx.nn.Sequential(layers), jnp.ones(2), key
    program = ji.inspect(way(step), *args)
    names = "result[0].layers[0].weight", "result[0].layers[0].bias", "result[1]"
    assert program.graph.body.output_names == names
    if way is eqx.filter_jit:
        assert program.graph.nodes[0].bodies[0].output_names[-3:] == names
    assert eqx.tree_equal(program(*args), step(*args), rtol=1e-6)
    assert program.adjoint()(*args).layers[2].p is None
    exec(program.source(), module := {})
    np.testing.assert_allclose(module["main"](*args)[1], step(*args)[1], rtol=1e-6)
    for function in (program, module["main"]):
        with pytest.raises(TypeError, match=r"layers\[2\]\.inference`? is True"):
            function(eqx.nn.inference_mode(args[0]), *args[1:])


def test_what_filter_jit_does_not_trace_is_static():
    step = eqx.filter_jit(lambda x, count, mode: x[:count] if mode == "head" else x)
    program = ji.inspect(step, jnp.ones(5), 2, "head")
    assert [x.name for x in program.graph.inputs] == ["x"]
    exec(program.source(), module := {})
    for function in (program, module["main"]):
        assert function(jnp.arange(5.0), 2, "head").tolist() == [0, 1]


def test_the_arguments_of_an_nnx_step_repeat_it():
    @nnx.jit
    def step(model, x):
        model.bias[...] += x
        return model(x)

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with ji.record() as recording:
        results = [step(model, jnp.ones(2)) for _ in range(3)]
    args, _ = recording.program("step", step=1).arguments
    assert step(*args).tolist() == results[1].tolist()
