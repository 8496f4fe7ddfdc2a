"""One Linen trainer gets the same answers however its step is spread over two devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import alarms, assert_silent, recorded
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import jaxinspect as ji

MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
needs_pmap_as_jit = pytest.mark.skipif(
    jax.__version_info__ < (0, 8), reason="Its calls count as unchecked there"
)
ways = pytest.mark.parametrize("way", [pytest.param("pmap", marks=needs_pmap_as_jit), "shard_map"])


class Net(nn.Module):
    dtype: str

    @nn.compact
    def __call__(self, tokens):
        h = nn.Embed(10, 4, param_dtype=self.dtype)(tokens).mean(1)
        return nn.Dense(1, param_dtype=self.dtype)(h)[:, 0]


def gradient_of(state, tokens):
    def loss(params):
        return ((state.apply_fn({"params": params}, tokens) - 1).astype("float32") ** 2).mean()

    value, gradient = jax.value_and_grad(loss)(state.params)
    return value, jax.lax.pmean(gradient, "d")


def step(state, tokens):
    value, gradient = gradient_of(state, tokens)
    return state.apply_gradients(grads=gradient), jax.lax.pmean(value, "d")


def forgetful_step(state, tokens):
    value, gradient = gradient_of(state, tokens)
    updates, _moments = state.tx.update(gradient, state.opt_state)
    return state.replace(params=optax.apply_updates(state.params, updates)), value


def spread(way, step, optimizer=None, dtype="float32"):
    """The step, its first state, and eight batches."""
    params = Net(dtype).init(jax.random.key(0), np.zeros((1, 3), int))["params"]
    state = TrainState.create(
        apply_fn=Net(dtype).apply, params=params, tx=optimizer or optax.adam(0.01)
    )
    batches = np.random.default_rng(0).integers(0, 10, (8, 4, 3), "int32")
    if way == "pmap":
        copies = jax.tree.map(lambda x: jnp.stack([jnp.asarray(x)] * 2), state)
        return jax.pmap(step, "d"), copies, batches.reshape(8, 2, 2, 3)
    specs = {"in_specs": (P(), P("d")), "out_specs": P(), "check_vma": False}
    return jax.jit(jax.shard_map(step, mesh=MESH, **specs)), state, batches


def train(step, state, batches):
    losses = []
    for tokens in batches:
        state, loss = step(state, tokens)
        losses.append(np.asarray(loss))
    return np.array(losses)


def by_kind(*trainer):
    return {x.kind: x for x in alarms(recorded(lambda: train(*trainer)).diagnose())}


@ways
def test_a_healthy_run(way):
    assert_silent(lambda: train(*spread(way, step)))


@ways
def test_a_bad_token_is_found_in_its_layer_and_its_shard(way):
    mapped, state, batches = spread(way, step)
    batches.reshape(8, 2, 2, 3)[5, 1, 0, 2] = 10
    found = by_kind(mapped, state, batches)
    assert found.keys() == {"out-of-bounds", "nonfinite"}
    for finding in found.values():
        assert (finding.step, finding.module) == (5, "state.params['Embed_0']")
        assert finding.trace.graph.nodes[finding.node].op == "gather"
        assert finding.library_lines
    assert "at position [0, 2] of the indices, on shard d=1" in found["out-of-bounds"].message
    assert "i32[2,3,1]) gave NaN at [0, 2, 0] on shard d=1" in found["nonfinite"].message


@ways
def test_weights_that_stand_still(way):
    found = by_kind(*spread(way, step, optax.adam(1e-5), "bfloat16"))
    assert found["precision"].cause == "update"
    assert "apply_gradients" in found["precision"].location.text


@ways
def test_moments_that_are_dropped(way):
    assert "`state.opt_state[0]`" in by_kind(*spread(way, forgetful_step))["lost-update"].title


@ways
def test_a_state_that_is_dropped(way):
    def main(step, state, batches):
        for tokens in batches:
            _new_state, loss = step(state, tokens)
            assert np.mean(np.asarray(loss)) > 0

    [finding] = alarms(recorded(lambda: main(*spread(way, step))).diagnose())
    assert finding.title == "The update of `state` is thrown away"


@ways
def test_a_divergence_is_noted_at_once_and_confirmed_by_a_replay(way):
    recording = recorded(lambda: train(*spread(way, step, optax.sgd(1.5))))
    assert "divergence" in [x.kind for x in recording.findings]
    first = recording.diagnose()[0]
    assert (first.kind, first.severity) == ("divergence", "error")
    assert "apply_gradients" in first.location.text


@ways
def test_a_second_step_is_replayed_with_the_programs_of_the_first(way):
    history = recorded(lambda: train(*spread(way, step))).history("step")
    history.layers(3)
    events = []
    listener = lambda event, *_, **__: events.append(event)  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        assert history.layers([4, 5])
    finally:
        jax._src.monitoring._event_duration_secs_listeners.remove(listener)
    assert not [x for x in events if "backend_compile" in x]


@ways
def test_a_running_total_of_the_loss_is_no_loss(way):
    def counting(w, total, x):
        value, gradient = jax.value_and_grad(lambda w: ((w - x) ** 2).mean())(w)
        return w - 1e-6 * gradient, total + value

    specs = {"in_specs": P("d"), "out_specs": P("d")}
    on_mesh = jax.jit(jax.shard_map(counting, mesh=MESH, **specs))
    mapped = jax.pmap(counting) if way == "pmap" else on_mesh
    with ji.record() as recording:
        state = jnp.zeros((2, 3)), jnp.zeros(2)
        for _ in range(400):
            state = mapped(*state, np.ones((2, 3), "float32"))
    assert not [x for x in (*recording.findings, *recording.diagnose()) if x.kind == "divergence"]


@needs_pmap_as_jit
def test_a_loss_of_each_device_gives_the_curve_of_their_mean():
    def own_loss(state, tokens):
        value, gradient = gradient_of(state, tokens)
        return state.apply_gradients(grads=gradient), value

    with ji.record() as recording:
        losses = train(*spread("pmap", own_loss))
    assert (losses[:, 0] != losses[:, 1]).all()
    curve = recording.history("own_loss").results
    np.testing.assert_allclose([*curve.values()], [losses.mean(1)], rtol=1e-6)
    assert recording.program("own_loss", step=5).arguments[0][0].step.tolist() == [5, 5]
    assert not [x for x in recording.diagnose() if x.kind == "replay"]


@needs_pmap_as_jit
def test_the_arguments_of_a_pmap_are_the_users():
    def scaled(layer, power, x, *, shift):
        return layer["w"] * x**power + shift

    mapped, ones = jax.pmap(scaled, static_broadcasted_argnums=1), np.ones(2, "float32")
    with ji.record() as recording:
        mapped({"w": ones * 3}, 2, ones * 2, shift=ones * 5)
    assert [*recording.traces[0].arguments] == ["layer['w']", "x", "shift"]
    (layer, power, x), keywords = recording.program("scaled").arguments
    assert (layer["w"][0], power, x[0], keywords["shift"][0]) == (3, 2, 2, 5)


def test_a_constraint_after_the_update_is_not_blamed_for_it():
    def train(dtype, rate):
        @jax.jit
        def step(w):
            value, gradient = jax.value_and_grad(lambda w: ((w - 3) ** 2).sum())(w)
            w = w - rate * gradient
            return jax.lax.with_sharding_constraint(w, jax.NamedSharding(MESH, P("d"))), value

        w = jnp.ones(4, dtype)
        for _ in range(12):
            w, _ = step(w)

    for kind, settings in {"divergence": ("float32", 2.0), "precision": ("bfloat16", 1e-4)}.items():
        [finding] = alarms(recorded(lambda settings=settings: train(*settings)).diagnose())
        assert (finding.kind, finding.location.text.strip()) == (kind, "w = w - rate * gradient")


def of_one_gradient(way, loss, x):
    """The findings where each device takes the gradient for half of the rows."""

    def step(w, x):
        return w - jax.lax.pmean(jax.grad(loss)(w, x), "d")

    specs = {"in_specs": (P(), P("d")), "out_specs": P(), "check_vma": False}
    with ji.record() as recording:
        if way == "pmap":
            jax.pmap(step, "d")(np.ones((2, 3), "float32"), x.reshape(2, -1, 3))
        else:
            jax.jit(jax.shard_map(step, mesh=MESH, **specs))(np.ones(3, "float32"), x)
    return recording.diagnose(), recording.unchecked


@ways
def test_a_nan_of_the_backward_pass_is_explained_as_one(way):
    def roots(w, x):
        return jnp.where(x > 0, jnp.sqrt(x * w), 0).mean()

    x = np.ones((4, 3), "float32")
    x[2, 1] = 0
    [finding], _ = of_one_gradient(way, roots, x)
    assert finding.phase == "backward"
    assert "the derivative of `sqrt` is infinite at 0" in finding.message
    assert "on shard d=1" in finding.message and "the where" in finding.related
    x[2, 1] = -1
    assert of_one_gradient(way, lambda w, x: jnp.log(x * w).mean() ** 2, x)[0][0].phase == "forward"


@ways
def test_a_subscript_that_is_clamped(way):
    x = np.zeros((4, 3), "float32")
    x[3, 0] = 3
    [finding], _ = of_one_gradient(way, lambda w, x: w[x.astype(int)].sum(), x)
    assert finding.title == "Index 3 is out of bounds for size 3"
    assert "at position [1, 0] of the indices, on shard d=1" in finding.message


@ways
def test_indices_that_cannot_be_read_are_counted(way):
    def looked_up(w, x):
        return w[jax.pure_callback(lambda x: x, x, x).astype(int)].sum()

    _, unchecked = of_one_gradient(way, looked_up, np.zeros((4, 3), "float32"))
    assert unchecked["the indices in"] == 1


@ways
def test_a_metric_of_no_data_is_not_excused_by_a_guard_for_the_gradient(way):
    def guarded(state, tokens):
        state, loss = step(state, tokens)
        share = (tokens > 10).sum() / (tokens > 10).sum()
        return state, share, loss

    mapped, state, batches = spread(way, guarded, optax.apply_if_finite(optax.adam(0.01), 5))
    with ji.record() as recording:
        for tokens in batches:
            state, _, _ = mapped(state, tokens)
    [finding] = alarms(recording.diagnose())
    assert (finding.step, finding.location.text.strip()[:5]) == (0, "share")


@needs_pmap_as_jit
def test_a_static_argument_of_a_pmap_is_the_cause_of_its_compiles():
    mapped = jax.pmap(lambda x, power: x**power, static_broadcasted_argnums=1)
    [finding] = recorded(lambda: [mapped(np.ones(2), n) for n in range(2, 14)]).findings
    assert finding.cause in ("static", "sizing")
    assert "`power` is static" in finding.message and "new function" not in finding.message
    [finding] = recorded(lambda: [jax.pmap(lambda x: -x)(np.ones(2)) for _ in range(8)]).findings
    assert finding.cause == "function"


@needs_pmap_as_jit
def test_an_error_under_pmap_is_told_in_the_users_words():
    def choose(layer, batch):
        return layer["w"] if batch["x"] > 0 else 0.0

    arguments = {"w": np.ones(2)}, {"x": np.ones(2)}
    [finding] = recorded(lambda: jax.pmap(choose)(*arguments), TypeError).findings
    assert "the argument `batch['x']` of `choose` under pmap" in finding.message


@pytest.mark.parametrize("kind", ["nonfinite", "out-of-bounds"])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.checkpoint, jax.jit], ids=["bare", "remat", "jit"]
)
def test_the_bad_layer_is_named_among_those_that_share_one_trace(wrap, kind):
    @wrap
    def block(layer, x):
        return jnp.sqrt(x + layer["shift"])[layer["order"]]

    def model(layers, x):
        for layer in layers:
            x = block(layer, x)
        return x

    layers = [{"shift": jnp.ones(2), "order": jnp.arange(2)} for _ in range(3)]
    layers[1] |= (
        {"shift": -9 * jnp.ones(2)} if kind == "nonfinite" else {"order": jnp.array([0, 2])}
    )
    mapped = jax.jit(jax.shard_map(model, mesh=MESH, in_specs=(P(), P("d")), out_specs=P("d")))
    [finding] = recorded(lambda: mapped(layers, jnp.ones(4))).diagnose()
    assert (finding.kind, finding.module) == (kind, "layers[1]")
