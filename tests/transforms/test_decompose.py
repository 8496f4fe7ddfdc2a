"""`decompose()` opens the calls that it is asked to, and keeps values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import compiled, main_of, programs
from helpers import assert_close, line_number, ops
from hypothesis import given, settings
from workloads import gpt, models

import jaxinspect as ji

X = np.linspace(0.5, 2.0, 4, dtype=np.float32)
CALLS = {"jit", "custom_jvp_call", "custom_vjp_call"}


def calls(program):
    return [node.title for node in program.graph.nodes if node.op in CALLS]


@jax.jit
def squash(x):
    return jnp.tanh(x) * 2


@jax.jit
def stretch(x):
    return squash(x) + jnp.flip(x)


def layer_norm(x):
    return (x - x.mean()) / jnp.std(x)


def network(x):
    x = stretch(layer_norm(x))
    return squash(jax.nn.gelu(x))


def shallow_gpt():
    return gpt.loss, gpt.init(1), gpt.batch()


@pytest.fixture
def program():
    return ji.inspect(network, X)


@settings(max_examples=8)
@given(programs)
def test_a_generated_program_keeps_its_value_and_gradient(function):
    after = ji.inspect(function, X).decompose()

    def both(f):
        return compiled(lambda x: (f(x), jax.grad(lambda x: f(x) @ X)(x)))(X)

    assert not calls(after)
    assert_close(both(after), both(function), 1e-4)


@pytest.mark.parametrize("workload", [shallow_gpt, models.linen, models.equinox, models.cholesky])
def test_a_models_gradient_is_the_same_opened(workload):
    loss, params, data = workload()
    before = ji.inspect(loss, params, data)
    after = before.decompose()
    gradients = compiled(lambda: [x.adjoint()(params, data) for x in (before, after)])()
    assert after.opened and not calls(after)
    assert_close(*gradients, 1e-4)


def test_only_opens_a_call_all_the_way_down_and_no_other(program):
    after = program.decompose(only=["stretch"])
    assert calls(after) == [*calls(program)[: calls(program).index("stretch")], "squash"]
    first = after.opened[0]
    assert (first.name, first.kind, first.equations) == ("stretch", "jit", 3)
    assert first.location.text == "x = stretch(layer_norm(x))"
    assert_close(after(X), network(X))


def test_a_call_is_opened_inside_one_that_stays(program):
    after = program.decompose(only=squash)
    assert "stretch" in calls(after) and "squash" not in calls(after)
    assert [call.name for call in after.opened] == ["squash", "squash"]


def test_exclude_beats_only(program):
    assert program.decompose(only=["squash"], exclude=["squash"]).opened == []
    assert calls(program.decompose(exclude="squash")) == ["squash", "squash"]


def test_calls_that_jax_traced_through_can_be_named(program):
    after = program.decompose(only=["gelu", "layer_norm"])
    inline = [call.name for call in after.opened if call.kind == "inline"]
    assert inline == ["layer_norm", "gelu"]
    assert "_std" in calls(program) and "_std" not in calls(after)
    assert "gelu" in [call.name for call in program.decompose().opened]
    assert calls(program.decompose(exclude=["layer_norm"]))[0] == "_std"


def test_start_and_stop_bound_the_top_level():
    program = ji.inspect(lambda x: squash(squash(squash(x))), X)
    assert ops(program.decompose(start=1, stop=2).graph)[3:6] == ["tanh", "mul", "jit"]
    assert [call.node for call in program.decompose(start=-1).opened] == [6]


def test_loops_branches_and_checkpoints_stay_with_their_insides_opened():
    table = jnp.arange(4.0)
    shifted = jax.jit(lambda x: x + table)

    def nested(x):
        x = jax.lax.while_loop(lambda x: squash(x)[0] < 1.9, shifted_up, x)
        x = jax.lax.cond(x[0] > 0, squash, shifted, x)
        return jax.lax.scan(lambda c, _: (jax.checkpoint(shifted)(c), None), x, length=2)[0]

    def shifted_up(x):
        return shifted(x) + 1

    after = ji.inspect(nested, X).decompose()
    assert {"while", "cond", "scan", "remat2"} <= set(ops(after.graph)) and not calls(after)
    for run in after, jax.jit(after), main_of(after):
        assert_close(run(X), nested(X))


def test_equations_keep_their_lines_and_pairs():
    def loss(x):
        return jnp.where(x > 1, squash(x), x).sum()

    line = line_number(-2)
    after = ji.inspect(loss, X).adjoint().decompose()
    nodes = after.graph.nodes
    assert {x.location.line for x in nodes if x.op == "select_n"} == {line}
    assert {x.location.function for x in nodes if x.op == "tanh"} == {"squash"}
    primals = [nodes[x.primal].op for x in nodes if x.phase == "backward" and x.op == "mul"]
    assert set(primals) == {"mul", "tanh"}
    assert_close(after(X), jax.grad(loss)(X))


def test_an_opened_rule_still_gives_every_derivative():
    band = jax.custom_vjp(lambda x: x)
    band.defvjp(lambda x: (x, x), lambda x, g: (jnp.where((x > 5) & (x < 6), 0.0, g),))
    after = ji.inspect(lambda x: squash(band(x) / 8), 5.5).decompose()
    assert not calls(after) and "Derivatives still use it" in after.notes[0]
    for program in (after, after.decompose()):
        assert program.adjoint()(5.5) == jax.grad(program)(5.5) == 0
        assert program.adjoint()(4.0) > 0
    assert "squash" not in calls(after.adjoint())
    assert ji.inspect(jax.nn.relu, 0.0).decompose().tangent()(0.0) == 0


def test_the_source_of_an_opened_rule_runs_but_refuses_a_derivative():
    main = main_of(ji.inspect(jax.nn.relu, 0.0).decompose())
    assert main(2.0) == 2
    with pytest.raises(TypeError, match="needs a custom rule"):
        jax.grad(main)(0.0)


def test_a_jit_that_places_arrays_stays_closed(mesh):
    placed = jax.jit(jnp.sin, out_shardings=jax.NamedSharding(mesh, jax.P("i")))
    after = ji.inspect(lambda x: placed(x), X).decompose()
    assert calls(after) == ["sin"] and "shardings" in after.notes[0]


def test_an_unknown_name_in_exclude_is_noted(program):
    assert program.decompose(exclude=["relu"]).notes == [
        "`exclude` names 'relu', which is never called."
    ]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"only": ["sqash"]}, ValueError, "'sqash'.*network calls nothing.*Did you mean 'squash'"),
        ({"only": ["zzz"]}, ValueError, "'zzz'.*Choose among .*gelu, layer_norm"),
        ({"exclude": [3]}, TypeError, "`exclude` has 3.*Pass names or functions"),
        ({"stop": 999}, ValueError, "`stop` is 999.*from 0 to"),
        ({"start": 1.5}, TypeError, "`start` is 1.5.*whole number"),
        ({"start": 3, "stop": 1}, ValueError, "`start` is 3, after `stop`, 1"),
    ],
)
def test_bad_options_are_named(program, options, error, words):
    with pytest.raises(error, match=rf"test_decompose.py:\d+: .*{words}"):
        program.decompose(**options)
