"""A program is compiled as the user's own jit would compile it, however it was given."""

import gc
import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import trainer

import jaxinspect as ji
from jaxinspect._jax import core
from jaxinspect.compiled.programs import xla_totals


def sizes(compiled):
    stats = compiled.memory_analysis()
    return [getattr(stats, f"{x}_size_in_bytes") for x in ("argument", "output", "alias", "temp")]


def loss(w, x):
    hidden = jnp.tanh(x @ w)
    return (hidden @ w).sum()


@pytest.fixture(scope="module")
def sharded():
    split = NamedSharding(Mesh(jax.devices()[:2], ("i",)), PartitionSpec("i"))

    def train(w, tokens):
        return w - jax.grad(loss)(w, tokens), tokens.sum()

    step = jax.jit(train, in_shardings=(split, None), out_shardings=(split, None), donate_argnums=0)
    args = jax.ShapeDtypeStruct((32, 32), "float32"), jax.device_put(np.ones((8, 32), "f"), split)
    lowered = step.lower(*args)
    return step, args, lowered, lowered.compile()


@pytest.mark.parametrize("given", ["function", "lowered", "compiled"])
def test_shardings_and_donations_are_those_of_the_users_jit(sharded, given):
    step, args, lowered, compiled = sharded
    forms = {"function": (step, *args), "lowered": (lowered,), "compiled": (compiled,)}
    ours = ji.inspect(*forms[given])._compiled
    assert sizes(ours.compiled) == sizes(compiled)
    assert ours.has_nodes
    assert ours.label == "2 × cpu"
    assert ours.input_names[-1] == "tokens"
    assert ours.output_names[-1] == "result[1]"


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_recorded_call_keeps_its_placement_without_a_replay(mesh, is_warm, monkeypatch):
    split = NamedSharding(mesh, PartitionSpec("i"))
    step = jax.jit(lambda w, x: w - jax.grad(loss)(w, x), donate_argnums=0)
    w, x = jax.device_put((jnp.ones((256, 256)), jnp.ones((512, 256))), split)
    w = step(step(w, x), x) if is_warm else w
    with ji.record(max_bytes=2**20) as recording:
        for _ in range(20):
            w = step(w, x)
    monkeypatch.setattr("jaxinspect.replay.steps.Steps.replay", None)
    ours = recording.program("<lambda>", step=10)._compiled
    assert sizes(ours.compiled) == sizes(step.lower(w, x).compile())
    assert recording.program("<lambda>", step=11)._compiled is ours


def test_the_donations_of_a_librarys_jit_count():
    step = eqx.filter_jit(lambda model: jax.tree.map(jnp.sin, model), donate="all")
    ours = ji.inspect(step, eqx.nn.Linear(32, 32, key=jax.random.key(0)))._compiled
    assert ours.compiled.memory_analysis().alias_size_in_bytes == 4 * 33 * 32


def test_a_jit_computes_the_results_that_its_caller_drops():
    step = jax.jit(lambda w, x: (w - jax.grad(loss)(w, x), loss(w, x)), donate_argnums=0)
    args = jnp.ones((32, 32)), jnp.ones((8, 32))
    ours = ji.inspect(lambda w, x: step(w, x)[1], *args)._compiled
    assert sizes(ours.compiled) == sizes(step.lower(*args).compile())


def test_an_nnx_step_keeps_its_backward_pass_jitted_or_not():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    args = model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), jnp.ones((8, 64))

    def step(model, optimizer, x):
        value, gradient = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, gradient)
        return value

    program = ji.inspect(jitted := nnx.jit(step), *args)
    theirs = xla_totals(jitted.lower(*args).compile().compiled)
    assert program.memory().peak_bytes == pytest.approx(theirs, rel=0.01)
    assert "left out" not in str(program.memory())
    assert any("donate `optimizer`" in x.action for x in program.memory().advise())
    for function in (step, lambda *args: 2 * jitted(*args)):
        bare = ji.inspect(function, *args)
        assert bare.memory().peak_bytes == pytest.approx(theirs, rel=0.01)
        assert "left out" not in str(bare.memory())
        assert bare.graph.body.output_names == ("result",) and bare(*args).shape == ()


@pytest.mark.parametrize("is_jitted", [False, True])
def test_what_an_nnx_step_updates_has_its_parameter_path(is_jitted):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def step(model, x):
        model.kernel[...] *= 2
        model.bias[...] += 1
        return {"gradient": nnx.grad(lambda model: model(x).sum())(model)}

    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    program = ji.inspect(nnx.jit(step) if is_jitted else step, model, jnp.ones((8, 64)))
    returned = "result['gradient'].bias", "result['gradient'].kernel"
    assert program.graph.body.output_names == returned
    assert {*program._compiled.output_names} == {"model.bias", "model.kernel", *returned}
    if is_jitted:
        names = program.graph.nodes[0].bodies[0].output_names
        assert names == ("model.bias", "model.kernel", *returned)


def test_a_gradient_that_nothing_takes_is_said_to_be_left_out():
    args = jnp.ones((32, 32)), jnp.ones((8, 32))
    program = ji.inspect(lambda w, x: jax.value_and_grad(loss)(w, x)[0], *args)
    assert "XLA left out the backward pass" in str(program.memory())


def test_a_dict_argument_that_is_changed_is_no_result():
    def total(batch):
        batch["x"] = jnp.sin(batch["x"])
        return batch["x"].sum()

    batch = {"x": jnp.ones((64, 64))}
    theirs = jax.jit(total).lower(batch).compile()
    assert sizes(ji.inspect(total, batch)._compiled.compiled) == sizes(theirs)


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="This JAX has no public references.")
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_reference_keeps_its_sharding(mesh, is_captured):
    split = NamedSharding(mesh, PartitionSpec("i"))
    total, x = jax.new_ref(jnp.zeros((64, 64), device=split)), jnp.ones((32, 64), device=split)

    def add(unused, x, total=total):
        total[...] += x.T @ x
        return x * 2

    step, args = jax.jit(add), (1.0, x) if is_captured else (1.0, x, total)
    program = ji.inspect(step, *args)
    assert sizes(program._compiled.compiled) == sizes(step.lower(*args).compile())
    arguments = {x.name: x.nbytes for x in program.memory().by_line if x.role == "arguments"}
    assert arguments == {"x": 4 * 16 * 64} | ({} if is_captured else {"total": 4 * 32 * 64})
    assert [x.kind for x in program.collectives()] == ["all-reduce"]


def test_a_result_in_another_memory_layout_cannot_reuse_its_argument(mesh):
    split = NamedSharding(mesh, PartitionSpec("i"))
    step = jax.jit(jnp.sin, out_shardings=Format(Layout((1, 0)), split), donate_argnums=0)
    x = jax.ShapeDtypeStruct((64, 32), "float32", sharding=split)
    assert ji.inspect(step, x).memory().peak_bytes == xla_totals(step.lower(x).compile()) > 4096


def test_a_jit_with_compiler_options_is_inspected_and_compiled_with_them():
    options = {"xla_disable_hlo_passes": "fusion"}
    step, args = jax.jit(loss, compiler_options=options), (jnp.ones((32, 32)), jnp.ones((8, 32)))
    program = ji.inspect(step, *args)
    assert program(*args) == pytest.approx(step(*args))
    assert dict(program._compiled.options.compiler_options) == options
    assert program._compiled.has_nodes
    assert sizes(program._compiled.compiled) == sizes(step.lower(*args).compile())


def test_a_derivative_donates_nothing():
    w = jnp.ones((8, 8))
    adjoint = ji.inspect(jax.jit(loss, donate_argnums=0), w, w + 1).adjoint()
    assert adjoint._compiled.compiled.memory_analysis().alias_size_in_bytes == 0


def test_an_unused_argument_is_no_parameter():
    ours = ji.inspect(lambda unused, x: x * 2, jnp.ones(3), jnp.ones(4))._compiled
    assert ours.input_names[ours.input_of(0)] == "x"


def test_a_lowered_program_runs_and_keeps_its_static_arguments():
    scaled = jax.jit(lambda x, n: x * n, static_argnums=1)
    assert ji.inspect(scaled.lower(jnp.ones(2), 3))(jnp.ones(2), 3).tolist() == [3, 3]
    program = ji.inspect(trainer.train_step.lower(trainer.start(4), trainer.batch(4, 0)))
    assert any(node.phase == "backward" for node in program.graph.nodes)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_lines_come_from_xla_once_the_function_is_gone(is_compiled):
    lowered = jax.jit(jax.grad(loss)).lower(jnp.ones((8, 8)), jnp.ones((4, 8)))
    gc.collect()
    program = ji.inspect(lowered.compile() if is_compiled else lowered)
    ours = program._compiled
    origins = [*map(ours.origin_of, ours.hlo.entry.instructions)]
    found = {(x.location.text, x.phase) for x in origins if x.location}
    assert not ours.has_nodes
    assert {("hidden = jnp.tanh(x @ w)", phase) for phase in ("forward", "backward")} <= found
    assert ours.input_names == ["w", "x"]
    assert xla_totals(ours.compiled) == xla_totals(lowered.compile())
    with pytest.raises(
        ValueError, match=r"test_compiled_programs.*no longer has the jaxpr of `loss`"
    ):
        program.adjoint()


def test_an_error_in_lowering_names_the_users_line():
    unlowerable = core.Primitive("unlowerable")
    unlowerable.def_abstract_eval(lambda x: x)
    program = ji.inspect(lambda x: unlowerable.bind(x * 2), jnp.ones(3))
    with pytest.raises(NotImplementedError, match="unlowerable") as raised:
        program.memory()
    assert "unlowerable.bind(x * 2)" in "".join(traceback.format_exception(raised.value))


def test_an_error_in_building_the_graph_during_a_compile_reaches_the_caller(monkeypatch):
    program = ji.inspect(loss, jnp.ones((8, 8)), jnp.ones((4, 8)))
    with monkeypatch.context() as patch:
        patch.setattr("jaxinspect.program.graph_of", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            program.memory()
    assert program.memory().by_role["arguments"] == 4 * (64 + 32)


def test_the_reports_need_no_thread(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr("threading.Thread.start", refuse)
    memory = ji.inspect(loss, jnp.ones((8, 8)), jnp.ones((4, 8))).memory()
    assert memory.by_role["arguments"] == 4 * (64 + 32)
    assert not memory.is_estimate
