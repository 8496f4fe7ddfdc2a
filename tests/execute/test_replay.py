"""A replay gives the values that the run had, and nothing else happens."""

import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import programs
from helpers import assert_close
from hypothesis import given, settings
from jax import lax

import jaxinspect as ji
from jaxinspect.execute.frames import Frame, UnavailableError
from jaxinspect.execute.runs import NotReplayableError


def frame_of(function, *args):
    return ji.inspect(function, *args)._run((), {}).frame()


def replayed(function, *args):
    frame = frame_of(function, *args)
    return [frame.value(value) for value in frame.body.outputs]


def runs_of(recording, name):
    return [run for run in recording._live.runs if run.name == name]


def only(frame, op):
    [node] = [node for node in frame.body.nodes if node.op == op]
    return node


def countdown(x):
    return lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0))


def noise(x):
    def step(key, _):
        key, used = jax.random.split(key)
        return key, jax.random.normal(used)

    return lax.scan(step, jax.random.key(0), length=3)[1] * x[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.scan(lambda c, y: (c * y, c), 1.0, x, reverse=True),
        jax.grad(lambda x: lax.scan(lambda c, y: (jnp.sin(c * y), c), 1.0, x)[0]),
        lambda x: lax.scan(lambda c, y: (c + y, c), 0.0, x[:0]),
        lambda x: countdown(x[3] * 9),
        lambda x: jax.vmap(countdown)(x * 9),
        lambda x: lax.switch(x.argmax() - 2, [jnp.sin, jnp.cos], x),
        jax.grad(lambda x: jax.checkpoint(lambda y: jax.nn.relu(y - 1) ** 2)(x).sum()),
        lambda x: jnp.linalg.solve(jnp.diag(x), x),
        noise,
    ],
)
def test_a_replay_gives_the_same_results(function, x):
    assert_close(replayed(function, x), jax.tree.leaves(function(x)))


@settings(max_examples=15)
@given(programs)
def test_a_replay_of_a_generated_gradient_gives_the_same_results(function):
    x = jnp.linspace(0.5, 2.0, 4)
    gradient = jax.grad(lambda x: function(x).sum())
    assert_close(replayed(gradient, x), [gradient(x)], 1e-4)


@pytest.mark.parametrize(
    "op", [lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, lax.lt, lax.eq, lax.ne, lax.ge]
)
def test_small_operations_agree_with_xla_at_the_edges(op):
    edges = np.array([0, -0.0, 1e-40, -1e-30, 1e-10, 3, -7, 3e38, np.inf, -np.inf, np.nan], "f")
    for values in (edges, np.array([-7, -1, 2, 2**31 - 1], "i")):
        a, b = np.meshgrid(values, values)
        np.testing.assert_array_equal(replayed(op, a, b)[0], op(a, b))


def test_any_step_of_a_loop_can_be_entered():
    frame = frame_of(lambda x: lax.scan(lambda c, y: (c + y, None), 0.0, x)[0], jnp.arange(5000.0))
    node = only(frame, "scan")
    inner = frame.enter(node, 100)
    assert frame.steps(node) == 5000
    assert [float(inner.value(x)) for x in inner.body.inputs] == [4950, 100]
    assert frame.loop(node).first_step(lambda carry: carry[0] > 5000, 0, 5000) == 100
    with pytest.raises(IndexError, match="5000 steps"):
        frame.enter(node, 5000)


def test_a_replay_runs_no_callback(x, capsys):
    calls = []

    def host(y):
        calls.append(y)
        return y

    def function(x):
        def step(total, y):
            jax.debug.print("{}", y, ordered=True)
            jax.debug.callback(calls.append, y)
            return total + y, None

        total = lax.scan(step, 0.0, eqx.error_if(x, x[0] < 0, "negative"))[0]
        return total, jax.pure_callback(host, total, total) + 1

    frame = frame_of(function, x)
    total, hosted = frame.body.outputs
    assert frame.value(total) == x.sum()
    with pytest.raises(UnavailableError, match="the callback host"):
        frame.value(hosted)
    jax.effects_barrier()
    assert (calls, capsys.readouterr().out) == ([], "")


def test_a_replay_donates_nothing(x):
    def function(x):
        return lax.fori_loop(0, 2, lambda _, y: inner(y), inner(x))

    inner = jax.jit(lambda y: y + 1, donate_argnums=0)
    assert_close(replayed(function, x), [x + 3])
    assert not x.is_deleted()


def test_a_replay_stays_within_its_memory(x):
    def function(x):
        for _ in range(50):
            x = jnp.sin(x)
        return x

    run = ji.inspect(function, x)._run((), {})
    frame = Frame.of(run.graph.body, run.jaxpr, run.inputs, {}, run.context, budget=4096)
    early = weakref.ref(frame.value(frame.body.nodes[3].outputs[0]))
    assert_close(frame.value(frame.body.outputs[0]), function(x))
    assert early() is None
    assert_close(frame.value(frame.body.nodes[0].outputs[0]), jnp.sin(x))


def test_each_call_is_kept_as_it_was_made(x):
    scale = jax.jit(lambda n, p, *, b: p["w"] * b + n, static_argnums=0)
    params, batch = {"w": x}, np.ones(4, np.float32)
    with ji.record() as recording:
        for _ in range(3):
            params["w"] = scale(2, params, b=batch).block_until_ready()
            batch += 1
    runs = runs_of(recording, "<lambda>")
    assert [run.number for run in runs] == [0, 1, 2]
    for run in runs:
        frame = run.frame()
        assert_close(frame.value(frame.body.outputs[0]), run.outputs[0])
    assert runs[1].inputs[0] is runs[0].outputs[0]


def test_a_gradient_outside_jit_is_kept_with_its_graph(x):
    def loss(w):
        return jnp.sin(w).sum()

    with ji.record() as recording:
        gradients = [jax.grad(loss)(x + step) for step in range(5)]
    runs = runs_of(recording, "loss")
    assert runs[0].graph is recording.traces[0].graph
    assert any(output is gradients[4] for output in runs[4].outputs)
    cosine = next(node for node in runs[4].graph.nodes if node.op == "cos")
    assert_close(runs[4].frame().value(cosine.outputs[0]), jnp.cos(x + 4))


def test_what_is_kept_stays_within_the_budget():
    step, x, alive = jax.jit(lambda x: x + 1), jnp.zeros(2**16), []
    with ji.record(max_bytes=2**23) as recording:
        for _ in range(400):
            alive.append(weakref.ref(x := step(x)))
    gc.collect()
    assert sum(ref().nbytes for ref in alive if ref() is not None) <= 2**23
    numbers = [run.number for run in runs_of(recording, "<lambda>")]
    assert (numbers[0], numbers[-1]) == (0, 399)


def test_a_large_argument_is_there_only_while_the_user_holds_it():
    big = jnp.ones(2**20)
    with ji.record(max_bytes=2**20) as recording:
        jax.jit(lambda table: table.sum())(big)
    assert runs_of(recording, "<lambda>")[0].frame()
    del big
    with pytest.raises(NotReplayableError, match=r"`table` \(4 MiB\) was too large.*by hand"):
        runs_of(recording, "<lambda>")[0].frame()


def test_a_donated_argument_is_not_touched():
    with ji.record() as recording:
        jax.jit(lambda state: state + 1, donate_argnums=0)(jnp.ones(3))
    with pytest.raises(NotReplayableError, match="`state` was donated"):
        runs_of(recording, "<lambda>")[0].frame()


def test_a_recorded_function_is_a_program(x):
    ran = []

    @jax.jit
    def loss(params, x):
        ran.append(1)
        return {"loss": (params["w"] * x).sum()}

    with ji.record() as recording:
        loss({"w": x}, x)
    program = recording.program("loss")
    assert program({"w": x}, 2 * x) == loss({"w": x}, 2 * x)
    assert_close(program.adjoint()({"w": x}, x), {"w": x})
    assert program.graph is recording.traces[0].graph
    assert ran == [1]
    with pytest.raises(ValueError, match=r"no function 'los'\. Choose among 'loss'"):
        recording.program("los")


def test_a_differentiated_function_is_a_program(x):
    def loss(w, power):
        return (w**power).sum()

    with ji.record() as eager:
        jax.grad(loss)(x, 2.0)
    with ji.record() as jitted:
        jax.jit(lambda w: w - jax.grad(loss)(w, 2.0))(x)
    for recording in (eager, jitted):
        assert_close(recording.program("loss").adjoint()(x, 2.0), 2 * x)
    frame = eager.program("loss")._run((), {}).frame()
    assert_close(frame.value(frame.body.outputs[0]), loss(x, 2.0))


def test_a_program_from_a_librarys_jit_takes_the_users_arguments(x):
    @eqx.filter_jit
    def predict(model, x):
        return model(x)

    model = eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0))
    with ji.record() as recording:
        predict(model, x)
    frame = recording.program("predict")._run((model, 2 * x), {}).frame()
    assert_close(frame.value(frame.body.outputs[-1]), model(2 * x))
