"""Flax, Equinox, Optax and Diffrax, unmodified."""

import runpy
from types import SimpleNamespace

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_identical, entries, labels, tree
from workloads import models

import jaxinspect as ji
from jaxinspect.render.tables import main_trace

FITTING = """
import jax

def fit(model, start):
    def error(w):
        return ((model(w) - 1) ** 2 / 2).sum()

    def step(w, _):
        return w - 0.1 * jax.grad(error)(w), None

    return jax.lax.scan(step, start, length=5)[0]

FIRST_BIAS = jax.numpy.zeros(4)

def fit_anew(model, data):
    def step(state, _):
        gradient = jax.grad(lambda w, b: ((data - model(w) - b) ** 2).sum(), (0, 1))(*state)
        new = [x - 0.1 * dx for x, dx in zip(state, gradient)]
        return new, (data - new[0]).sum()

    return jax.lax.scan(step, [data * 2, FIRST_BIAS], length=5)

def pyramid(x):
    return sum(jax.numpy.cbrt(jax.numpy.tile(x, 1301 + n)).sum() for n in range(20))

class Regression:
    def fit(self, x, y):
        slope = jax.grad(lambda w: ((y - w * x) ** 2).sum())
        self.w = jax.lax.fori_loop(0, 5, lambda _, w: w - 0.01 * slope(w), 0.0)

repeat = jax.jit(lambda body, x: body(body(x)), static_argnums=0)

def sample(model, start):
    return repeat(lambda x: model(x) / 2, start)

class Trainer:
    def __init__(self, layer=None, compile=jax.jit):
        layer = layer or (lambda x: jax.numpy.sqrt(x))

        def test_step(w, batch):
            return (layer(batch * w) ** 2).mean()

        def train_step(w, batch):
            loss, gradient = jax.value_and_grad(test_step)(w, batch)
            return w - 0.01 * gradient, loss

        self.w = jax.numpy.ones(1)
        self._train, self._test = compile(train_step, donate_argnums=0), compile(test_step)

    def fit(self, batches):
        for batch in batches:
            self.w, _ = self._train(self.w, batch)
        return self._test(self.w, batches[0].astype(int))
"""


@pytest.fixture
def fitting(tmp_path):
    library = tmp_path / "site-packages" / "fitting.py"
    library.parent.mkdir()
    library.write_text(FITTING)
    return SimpleNamespace(**runpy.run_path(str(library)))


def test_a_linen_training_step():
    loss, params, x = models.linen()
    optimizer = optax.adam(1e-3)

    def step(params, state, x):
        updates, state = optimizer.update(jax.grad(loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    state, jitted = optimizer.init(params), jax.jit(step)
    with ji.record() as recording:
        result = jitted(params, state, x)

    assert_identical(result, jax.jit(lambda *args: step(*args))(params, state, x))
    assert tree(recording) == ["jit step", "  grad linen_loss", "    scan GRUCell"]
    graph = recording.traces[0].graph
    assert labels(graph) == [
        "linen_loss",
        "∂ linen_loss",
        "optimizer.update",
        "optax.apply_updates",
    ]
    assert labels(graph, "Recurrent") == ["Dense_0", "Block ×3", "RNN_0"]
    assert labels(graph, "Block ×3") == ["LayerNorm_0", "up", "gelu", "down", "+"]
    assert "state[0].mu['params']['Dense_0']['kernel']" in [value.name for value in graph.inputs]


def test_an_nnx_training_step():
    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).mean())(model))

    model, x = models.nnx_model(), jnp.ones((4, 3))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    with ji.record() as recording:
        for batch in (x, x, x, x[:2]):
            step(model, optimizer, batch)

    assert tree(recording) == ["jit step", "  grad <lambda>"] * 2
    assert [(e.hits, e.miss_reason) for e in entries(recording, "compile")] == [
        (2, None),
        (0, "`x` was f32[4,3], now f32[2,3]"),
    ]
    assert labels(recording.traces[0].graph, "Sequential") == [f"layers[{n}]" for n in range(3)]


def test_an_equinox_step_is_explained_in_the_users_terms():
    loss, model, x = models.equinox()

    @eqx.filter_jit
    def step(model, x, rate):
        gradient = eqx.filter_grad(loss)(model, x)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -rate * g, gradient))

    with ji.record() as recording:
        for rate in (0.1, 0.1, 0.2):
            step(model, x, rate)

    assert tree(recording)[:3] == ["jit step", "  grad equinox_loss", "    vmap MLP"]
    assert [(e.hits, e.miss_reason) for e in entries(recording, "trace")] == [
        (1, None),
        (0, "the static argument `rate` was 0.1, now 0.2"),
    ]
    assert recording.traces[0].graph.inputs[0].name == "model.layers[0].weight"


def test_a_diffrax_solve_shows_the_users_vector_field_and_none_of_its_own_traces(x):
    with ji.record() as recording:
        result = jax.jit(jax.grad(models.ode_loss))(1.0, x)

    assert_identical(result, jax.jit(jax.grad(models.ode_loss))(1.0, x))
    assert tree(recording) == ["jit ode_loss", "  grad ode_loss", "    jit diffeqsolve"]
    assert not any(entry.miss_reason for entry in recording.cache_entries)
    assert labels(recording.traces[0].graph, "decay") == ["negate", "tanh", "*"]
    assert recording.callbacks
    assert all(callback.location.function == "ode_loss" for callback in recording.callbacks)


def test_a_scan_that_a_library_builds_goes_by_the_layer_that_it_repeats():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(3)(x), None

    class Stacked(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(3, (1,), use_bias=False)(x)
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            return nn.scan(Layer, length=4, **options)(name="layers")(x, None)[0]

    x = jnp.ones((2, 5, 3))
    params = jax.eval_shape(Stacked().init, jax.random.key(0), x)
    with ji.record() as recording:
        jax.jit(lambda params, x: Stacked().apply(params, x)).lower(params, x)

    assert tree(recording) == ["jit <lambda>", "  scan Layer"]
    assert labels(recording.traces[0].graph, "Stacked") == ["Conv_0", "layers"]


def test_a_model_inside_a_librarys_loop_is_what_opens(x, fitting):
    def model(w):
        return jnp.sin(w) * 2

    with ji.record() as recording:
        result = fitting.fit(model, x)

    assert_identical(result, fitting.fit(model, x))
    assert tree(recording) == ["scan model in fitting.fit", "  grad model"]
    graph = main_trace(recording._log).graph
    assert graph is recording.traces[1].graph
    assert [value.name for value in graph.inputs] == ["w"]
    assert labels(graph, "fit") == ["model", "-, …"]
    with jax.checking_leaks(), ji.record() as recording:
        fitting.fit(model, x)
    assert tree(recording) == ["scan model in fitting.fit"]


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_librarys_training_step_is_a_program_though_it_runs_no_code_of_the_users(
    fitting, is_warm
):
    trainer = fitting.Trainer()
    batches = [np.full(3, -1 if step == 40 else 1, np.float32) for step in range(50)]
    if is_warm:
        trainer.fit(batches[:2])
    with ji.record() as recording:
        trainer.fit(batches)

    assert tree(recording) == ["jit train_step in trainer.fit"]
    assert [*recording.traces[0].arguments] == ["w", "batch"]
    [finding] = recording.diagnose()
    assert (finding.kind, finding.step) == ("nonfinite", 40)
    assert finding.location.text == "trainer.fit(batches)"
    assert "sqrt(x)" in finding.library_lines[0].text
    (_, batch), _ = recording.program("train_step in trainer.fit", step=40).arguments
    np.testing.assert_array_equal(batch, batches[40])


def test_a_divergence_in_a_librarys_step_is_at_the_users_call(fitting):
    trainer = fitting.Trainer(jnp.positive)
    with ji.record() as recording:
        trainer.fit([np.full(3, 1 if step < 30 else 20, np.float32) for step in range(90)])

    finding = recording.diagnose()[0]
    assert (finding.kind, finding.location.file) == ("divergence", __file__)
    assert [x.text for x in finding.library_lines] == ["return w - 0.01 * gradient, loss"]


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="pmap is no jit")
def test_a_librarys_pmap_is_a_program_too(fitting):
    trainer = fitting.Trainer(compile=jax.pmap)
    with ji.record() as recording:
        trainer.fit([np.full((1, 3), -1 if step == 4 else 1, np.float32) for step in range(6)])

    [finding] = recording.diagnose()
    assert (finding.trace.name, finding.step) == ("train_step in trainer.fit", 4)
    assert "at [0] on shard 0 " in finding.message


def test_a_librarys_step_has_a_history_though_the_user_transforms_a_function_in_it(fitting):
    def layer(x):
        return jax.vmap(lambda row: 2 * row)(x)

    trainer = fitting.Trainer(layer)
    with ji.record() as recording:
        trainer.fit([np.ones(3, np.float32)] * 4)

    assert tree(recording)[:2] == ["jit layer in trainer.fit", "  vmap <lambda>"]
    losses = recording.history("layer in trainer.fit").results["result[1]"]
    np.testing.assert_allclose(losses, 4 * 0.92 ** (2 * np.arange(4)), rtol=1e-5)


def test_two_programs_of_one_library_call_are_told_apart(fitting):
    def layer(x):
        return jnp.tanh(x)

    trainer = fitting.Trainer(layer)
    with ji.record() as recording:
        trainer.fit([np.ones(3, np.float32)] * 4)

    programs = [x.name for x in recording.traces if x.parent is None]
    assert programs == ["layer in trainer.fit", "layer in test_step in trainer.fit"]
    assert not recording.findings


def test_a_librarys_step_that_compiles_for_each_batch_is_a_retrace(fitting):
    trainer = fitting.Trainer()
    with ji.record() as recording:
        trainer.fit([np.ones(size, np.float32) for size in range(3, 10)])

    [finding] = recording.findings
    assert (finding.kind, finding.cause) == ("retrace", "shape")
    assert "`batch`" in finding.message


def test_a_sweep_over_a_librarys_models_is_no_retrace(fitting):
    with ji.record() as recording:
        for size in range(3, 10):
            fitting.Trainer().fit([np.ones(size, np.float32)])

    assert len(recording.traces) == 7
    assert not recording.findings


@pytest.mark.parametrize(("times", "count"), [(4, 0), (5, 1)])
def test_a_librarys_trainer_that_is_made_anew_for_the_same_types_gets_a_note(fitting, times, count):
    with ji.record() as recording:
        for _ in range(times):
            fitting.Trainer(lambda x: x + 1).fit([np.ones(3, np.float32)] * 2)

    assert [(x.kind, x.severity) for x in recording.findings] == [("retrace", "note")] * count


def test_a_librarys_loop_that_is_compiled_at_each_call_gets_a_note_and_its_remedy_works(x, fitting):
    def model(w):
        return jnp.sin(w) * 2

    def findings_of(fit):
        with ji.record() as recording:
            for _ in range(6):
                fit(x)
        return recording.findings

    [finding] = findings_of(lambda x: fitting.fit(model, x))
    assert finding.message.startswith("`model in fitting.fit` was compiled 6 times")
    assert "fitting.fit(model, x)" in finding.location.text
    assert not findings_of(jax.jit(lambda x: fitting.fit(model, x)))


def test_a_function_that_the_library_makes_anew_gets_a_remedy_that_works(x, fitting):
    def findings_of(sample):
        with ji.record() as recording:
            for _ in range(5):
                sample(x)
        return recording.findings

    def sample(x):
        return fitting.sample(lambda x: jnp.sin(x), x)

    [finding] = findings_of(sample)
    assert finding.cause == "identity"
    assert finding.remedy.endswith("make this call inside a function that you jit once.")
    assert not findings_of(jax.jit(sample))


def test_shapes_that_a_library_varies_within_one_call_get_a_remedy_that_works(x, fitting):
    def findings_of(pyramid):
        with ji.record() as recording:
            pyramid(x)
        return recording.findings

    assert not findings_of(jax.jit(fitting.pyramid))
    [note] = findings_of(fitting.pyramid)
    assert note.severity == "note" and "make the call inside a jitted function" in note.remedy


def test_whole_trainings_that_each_make_their_own_model_lose_no_update(x, fitting):
    with ji.record() as recording:
        for _ in range(4):
            fitting.fit_anew(lambda w: jnp.sin(w), x + 1)

    assert not recording.diagnose()


def test_the_data_that_a_library_fits_is_not_taken_for_a_state(x, fitting):
    @jax.jit
    def slope_of(x, y):
        regression = fitting.Regression()
        regression.fit(x, y)
        return regression.w

    with ji.record() as recording:
        for _ in range(4):
            slope_of(x, x + 1)

    assert not recording.diagnose()


def test_indices_into_a_wrappers_result_are_not_shown_as_the_users(x):
    with ji.record() as recording:
        eqx.filter_jit(lambda x: {"doubled": 2 * x})(x)

    assert recording.traces[0].graph.body.output_names[-1] == "result['doubled']"
