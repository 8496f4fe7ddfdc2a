import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.sharding import PartitionSpec as P
from workloads import trainer

import jaxinspect as ji
from jaxinspect._jax.shims import new_ref
from jaxinspect.cli.main import main

LOSS = "result[1]['loss']"


def rms(*arrays):
    return np.sqrt(np.mean(np.concatenate([np.ravel(x) for x in arrays]).astype(float) ** 2))


@pytest.fixture
def recording(frequent_checkpoints):
    with ji.record() as recording:
        trainer.run(trainer.train_step, trainer.start(8), 50, empty_at=30)
    return recording


def test_every_scalar_result_at_every_step(recording):
    state, losses = trainer.start(8), []
    for number in range(50):
        state, metrics = trainer.train_step(state, trainer.batch(8, number, number == 30))
        losses.append(metrics["loss"])
    history = recording.history("train_step")
    assert [*history.results] == ["result[0]['moments'][0].count", LOSS]
    assert type(history.results[LOSS]) is np.ndarray
    np.testing.assert_array_equal(history.results[LOSS], np.float32(losses), strict=True)
    assert (len(history), [x.step for x in history.findings]) == (50, [30])
    assert "from step 30" in str(history)


@pytest.mark.parametrize("step", [0, 12, 24])
def test_layers_against_numpy(step, frequent_checkpoints):
    with ji.record() as recording:
        trainer.run(trainer.train_step, trainer.start(8), 25)
    before, after = (
        (trainer.run(trainer.train_step, trainer.start(8), n)[0] if n else trainer.start(8))[
            "params"
        ]
        for n in (step, step + 1)
    )
    batch = trainer.batch(8, step)
    gradients, rows, h = (
        jax.grad(trainer.loss)(before, batch),
        recording.history("train_step").layers(step),
        batch["x"],
    )
    assert [(x.step, x.path) for x in rows] == [
        (step, f"state['params']['layers'][{n}]") for n in range(4)
    ]
    for row, old, new, gradient in zip(
        rows, *(x["layers"] for x in (before, after, gradients)), strict=True
    ):
        h = h + np.tanh(h @ old)
        expected = rms(h), rms(gradient), rms(new - old)
        np.testing.assert_allclose((row.activation, row.gradient, row.update), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: optax.MultiSteps(inner, 2),
        lambda inner: optax.apply_if_finite(inner, 3),
        lambda inner: optax.GradientTransformation(inner.init, jax.jit(inner.update)),
    ],
    ids=["multi-steps", "apply-if-finite", "jitted"],
)
def test_equal_layers_keep_their_own_gradients_when_one_call_updates_them_all(wrap, x):
    def loss(weights):
        h = x
        for w in weights:
            h = jax.checkpoint(lambda h, w: jnp.tanh(h @ w) * (h @ w.T))(h, w)
        return (h**2).sum()

    @jax.jit
    def step(weights, state):
        updates, state = optimiser.update(jax.grad(loss)(weights), state, weights)
        return optax.apply_updates(weights, updates), state

    optimiser = wrap(optax.sgd(0.01))
    first = list(jax.random.normal(jax.random.key(0), (3, 4, 4)))
    with ji.record() as recording:
        step(*step(first, optimiser.init(first)))
    found = [row.gradient for row in recording.history("step").layers(0)]
    np.testing.assert_allclose(found, [*map(rms, jax.grad(loss)(first))], rtol=1e-4)


@pytest.mark.parametrize("is_captured", [False, True])
def test_the_layers_of_a_state_in_references(is_captured, frequent_checkpoints, x):
    def loss(weights):
        return ((jnp.tanh(x @ weights[0]) @ weights[1]) ** 2).sum()

    @jax.jit
    def step(given):
        held = given or refs
        for ref, slope in zip(held, jax.grad(loss)([w[...] for w in held]), strict=True):
            ref[...] -= 1e-3 * slope

    refs, seen = [new_ref(jnp.eye(4)), new_ref(jnp.ones((4, 2)))], []
    with ji.record() as recording:
        for _ in range(30):
            seen.append([np.array(w[...]) for w in refs])
            step(None if is_captured else refs)
    last = [w[...].tolist() for w in refs]
    for number in (0, 17, 29):
        rows, (first, second) = recording.history("step").layers(number), seen[number]
        outputs = x @ first, np.tanh(x @ first) @ second
        slopes = [*map(rms, jax.grad(loss)(seen[number]))]
        expected = [(rms(y), g, 1e-3 * g) for y, g in zip(outputs, slopes, strict=True)]
        found = [(row.activation, row.gradient, row.update) for row in rows]
        np.testing.assert_allclose(found, expected, rtol=1e-3)
        assert is_captured or [row.path for row in rows] == ["given[0]", "given[1]"]
    assert [w[...].tolist() for w in refs] == last


def test_a_loop_that_updates_leaf_by_leaf_does_not_split_the_layers(x):
    model = linen.Sequential([linen.Dense(5), linen.relu, linen.Dense(1)])

    @jax.jit
    def step(refs):
        slopes = jax.grad(lambda p: model.apply(p, x)[0])(jax.tree.map(lambda w: w[...], refs))
        for ref, slope in zip(jax.tree.leaves(refs), jax.tree.leaves(slopes), strict=True):
            ref[...] -= 0.01 * slope

    refs = jax.tree.map(new_ref, model.init(jax.random.key(0), x))
    with ji.record() as recording:
        step(refs), step(refs)
    paths = [row.path for row in recording.history("step").layers(0)]
    assert paths == ["refs['params']['layers_0']", "refs['params']['layers_2']"]


def test_the_layers_of_a_linen_model_whose_gradient_is_summed_over_microbatches():
    model = linen.Sequential([linen.Dense(5), linen.relu, linen.Dense(1)])
    x = np.random.default_rng(0).standard_normal((4, 8, 3), np.float32)
    first = params = model.init(jax.random.key(0), x[0])

    def loss(params, x):
        return (model.apply(params, x) ** 2).mean()

    @jax.jit
    def step(params, x):
        def add(total, rows):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params, rows)), None

        total, _ = jax.lax.scan(add, optax.tree.zeros_like(params), x)
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, total)

    with ji.record() as recording:
        for _ in range(3):
            params = step(params, x)
    rows = recording.history("step").layers([0])
    whole = jax.grad(lambda params: 4 * loss(params, x))(first)["params"]
    assert [x.path for x in rows] == [f"params['params']['{name}']" for name in whole]
    for row, layer in zip(rows, whole.values(), strict=True):
        expected = rms(*layer.values())
        np.testing.assert_allclose(
            (row.gradient, row.update), (expected, expected / 100), rtol=1e-3
        )
    np.testing.assert_allclose(rows[1].activation, rms(model.apply(first, x[-1])), rtol=1e-4)


def activations_at_first_step(loss, params, x):
    @jax.jit
    def step(params):
        return jax.tree.map(lambda w, g: w - g / 100, params, jax.grad(loss)(params, x))

    with ji.record() as recording:
        step(step(params))
    return {row.path: row.activation for row in recording.history("step").layers(0)}


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: f], ids=["jit", "remat", "no"])
def test_an_activation_is_read_inside_a_jitted_loss_and_a_scan_over_layers(wrap):
    def block(x, layer):
        inner = x @ layer["up"]
        outer = jnp.tanh(inner) @ layer["down"]
        return x + outer, (inner, outer)

    def loss(params, x):
        return (jax.lax.scan(lambda *args: (block(*args)[0], None), x, params)[0] ** 2).mean()

    up, down, x = np.random.default_rng(0).standard_normal((3, 3, 4, 4), np.float32)
    params = {"up": up, "down": down / 10}
    inner, outer = jax.lax.scan(block, x, params)[1]
    expected = {"params['up']": rms(inner), "params['down']": rms(outer)}
    assert activations_at_first_step(wrap(loss), params, x) == pytest.approx(expected, rel=1e-4)


def test_a_model_that_is_passed_as_flat_leaves_has_a_row_for_each():
    model, x = linen.Sequential([linen.Dense(4), linen.tanh, linen.Dense(2)]), jnp.eye(3)
    params = model.init(jax.random.key(0), x)
    leaves, tree = jax.tree.flatten(params)
    found = activations_at_first_step(
        lambda leaves, x: (model.apply(tree.unflatten(leaves), x) ** 2).sum(), leaves, x
    )
    assert sorted(found) == [f"params[{n}]" for n in range(4)]
    assert found["params[2]"] == pytest.approx(rms(model.apply(params, x)), rel=1e-4)


def test_the_layers_of_a_step_inside_shard_map(mesh):
    x = np.arange(24, dtype="float32").reshape(8, 3) / 10

    def loss(w, x):
        return (jnp.tanh(x @ w) ** 2).mean()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
    def step(w, x):
        return w - 0.1 * jax.grad(lambda w: jax.lax.pmean(loss(w, x), "i"))(w)

    first = jax.device_put(np.eye(3, 2, dtype="float32"), jax.NamedSharding(mesh, P()))
    with ji.record() as recording:
        step(step(step(first, x), x), x)
    [layer] = recording.history("step").layers([0])
    gradient = jax.grad(loss)(np.asarray(first), x)
    expected = rms(x[:, :2]), rms(gradient), 0.1 * rms(gradient)
    assert (layer.activation, layer.gradient, layer.update) == pytest.approx(expected, rel=1e-4)


def test_by_default_the_layers_are_spread_and_close_around_the_finding(recording):
    steps = sorted({row.step for row in recording.history("train_step").layers()})
    assert {0, *range(26, 35)} <= {*steps} and len(steps) < 30


def test_a_result_that_some_steps_lack_is_masked():
    step = jax.jit(lambda x, more: {"a": x} | ({"b": x} if more else {}), static_argnums=1)
    with ji.record() as recording:
        for number in range(4):
            step(float(number), number % 2 == 1)
    results = recording.history("<lambda>").results
    assert results["result['a']"].tolist() == [0, 1, 2, 3]
    assert results["result['b']"].tolist() == [None, 1, None, 3]


def test_a_history_is_saved_with_the_layers_that_were_computed(recording, tmp_path, capsys):
    history, path = recording.history("train_step"), tmp_path / "run.jir"
    rows = history.layers([3])
    recording.save(path)
    loaded = ji.load(path).history("train_step")
    assert (str(loaded), str(loaded.layers())) == (str(history), str(rows))
    with pytest.raises(RuntimeError, match=r"only steps 3\. Call layers\(\) before save"):
        loaded.layers([4])

    main(["show", str(path), "--json"])
    [data] = json.loads(capsys.readouterr().out)["histories"]
    assert data["results"][LOSS][29:31] == [float(history.results[LOSS][29]), "nan"]
    assert data["layers"][0]["gradient"] == rows[0].gradient

    recording.save(path, source=False)
    with pytest.raises(ValueError, match="no calls of 'train_step'"):
        ji.load(path).history("train_step")


def test_bad_names_and_steps(recording):
    with pytest.raises(ValueError, match=r"no calls of 'step'\. Choose among 'train_step'"):
        recording.history("step")
    with pytest.raises(IndexError, match="Pass steps from 0 to 49"):
        recording.history("train_step").layers([50])
    with pytest.raises(TypeError, match=r"steps holds 1\.5"):
        recording.history("train_step").layers([1.5])


def squared_error(w, x):
    return ((x @ w - 1) ** 2).mean()


def mean_of_halves(w, x):
    return sum(jax.grad(squared_error)(w, half) for half in jnp.split(x, 2)) / 2


def running_mean(w, x):
    total = jnp.zeros_like(w)
    for part in jnp.split(x, 4):
        total += 0.25 * jax.grad(squared_error)(w, part)
    return total


def scanned_mean(w, x):
    def add(total, part):
        return total + jax.grad(squared_error)(w, part), None

    return jax.lax.scan(add, jnp.zeros_like(w), x.reshape(4, 2, 3))[0] / 4


def mean_of_shards(w, x):
    return jax.lax.pmean(jax.grad(squared_error)(w, x), "i")


@pytest.mark.parametrize("gradient", [mean_of_halves, running_mean, scanned_mean, mean_of_shards])
def test_a_layers_gradient_is_that_of_the_whole_batch(gradient):
    def step(w, x):
        return w - 0.1 * (gradient(w, x) + 0.5 * w)

    if gradient is mean_of_shards:
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
        specs = {"in_specs": (jax.P(), jax.P("i")), "out_specs": jax.P()}
        step = jax.shard_map(step, mesh=mesh, check_vma=False, **specs)
    x = np.random.default_rng(0).standard_normal((8, 3), np.float32)
    weights, step = [jnp.ones(3)], jax.jit(step)
    with ji.record() as recording:
        for _ in range(4):
            weights.append(step(weights[-1], x))
    [layer] = recording.history("step").layers([2])
    expected = np.asarray(jax.grad(squared_error)(weights[2], x))
    assert layer.gradient == pytest.approx(np.sqrt(np.mean(expected**2)), rel=1e-5)


def whole_step():
    step = jax.jit(lambda w, x: w - 0.1 * jax.grad(squared_error)(w, x), donate_argnums=0)
    return step, "<lambda>"


def keyed_step():
    """One key passes through the steps of all models."""
    keys = [jax.random.key(0)]

    @jax.jit
    def descend(w, x, key):
        return w - 0.1 * jax.grad(squared_error)(w, x), jax.random.split(key)[0]

    def step(w, x):
        w, keys[0] = descend(w, x, keys[0])
        return w

    return step, "descend"


def split_step():
    slope = jax.jit(jax.grad(squared_error))
    return lambda w, x: w - 0.1 * slope(w, x), "squared_error"


@pytest.mark.parametrize("make", [whole_step, keyed_step, split_step])
@pytest.mark.parametrize("order", ["abababab", "aaaabbbb"], ids=["turns", "sweep"])
def test_an_update_is_never_the_difference_between_two_models(make, order):
    (step, name), x, changes = make(), np.eye(3, dtype="float32"), []
    models = {"a": jnp.zeros(3), "b": jnp.full(3, 50.0)}
    with ji.record() as recording:
        for model in order:
            before = np.array(models[model])
            models[model] = step(models[model], x)
            changes.append((before, np.array(models[model])))
    found = [row.update for row in recording.history(name).layers(range(len(order)))]
    assert found == pytest.approx([rms(after - before) for before, after in changes], rel=1e-4)


def test_the_last_update_is_found_though_its_operations_were_traced_again():
    (step, name), x, path = split_step(), np.eye(3, dtype="float32"), [jnp.zeros(3)]
    with ji.record() as recording:
        for number in range(4):
            if number == 3:
                jax.clear_caches()
            path.append(step(path[-1], x))
    found = [row.update for row in recording.history(name).layers(range(4))]
    assert found == pytest.approx([rms(x) for x in np.diff(path, axis=0)], rel=1e-4)


def test_a_step_that_returns_a_metric_only_now_and_then_has_its_update():
    def descend(w, x, is_logged):
        value, slope = jax.value_and_grad(squared_error)(w, x)
        return w - 0.1 * slope, value if is_logged else None

    step, x = jax.jit(descend, static_argnums=2), np.eye(3, dtype="float32")
    path = [jnp.zeros(3)]
    with ji.record() as recording:
        for number in range(10):
            path.append(step(path[-1], x, number % 3 == 0)[0])
    found = [row.update for row in recording.history("descend").layers(range(10))]
    assert found == pytest.approx([rms(x) for x in np.diff(path, axis=0)], rel=1e-4)
