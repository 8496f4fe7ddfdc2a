import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, line_number

import jaxinspect as ji

optax = pytest.importorskip("optax")


def init(start=0.0):
    return {"w": jnp.full(2, start), "b": 0.0, "name": "line", "count": jnp.arange(2)}


def cost(params, target=1.0):
    return jnp.sum((params["w"] - target) ** 2) + (params["b"] + target) ** 2


def test_it_takes_the_steps_that_a_plain_optax_loop_takes():
    result = ji.train(cost, init, steps=20, start=0.5, target=2.0, learning_rate=0.1, b1=0.8)
    optimizer, params = optax.adam(0.1, b1=0.8), {"w": jnp.full(2, 0.5), "b": jnp.zeros(())}
    state, history = optimizer.init(params), []
    for _ in range(20):
        loss, grads = jax.value_and_grad(cost)(params, 2.0)
        updates, state = optimizer.update(grads, state)
        params = optax.apply_updates(params, updates)
        history.append(loss)
    assert_close(result.history, np.array(history), 1e-4)
    assert_close({name: result.optimized[name] for name in params}, params, 1e-4)
    assert result.cost == pytest.approx(float(cost(params, 2.0)), rel=1e-3)
    assert result.optimized["name"] == "line" and result.optimized["count"].tolist() == [0, 1]


@pytest.mark.parametrize("optimizer", ["sgd", optax.sgd, optax.sgd(0.1), optax.lbfgs])
def test_an_optimiser_is_a_name_a_function_or_built(optimizer):
    assert ji.train(cost, init, optimizer=optimizer, steps=300).cost < 1e-4


def test_metrics_keep_their_shape_and_get_their_keywords():
    def gap(params, target):
        return float(target - params["b"])

    def measured(metrics):
        return ji.train(cost, init, skip_opt=True, metrics=metrics, target=3.0).metrics

    assert (measured(None), measured(gap)) == (None, 3.0)
    assert (measured([gap, len]), measured({"gap": gap})) == ([3.0, 4], {"gap": 3.0})


def test_it_can_skip_optimising_carry_a_tag_and_return_its_arguments():
    result = ji.train(cost, init, skip_opt=True, tag="base", return_kwargs=True, start=1.0)
    assert (result.cost, len(result.history), result.kwargs["start"]) == (1.0, 0, 1.0)
    assert repr(result) == "<Training, base: cost 1 after 0 steps>"
    assert ji.train(cost, init, steps=0).kwargs is None


def test_a_keyword_that_nobody_takes_gets_a_warning():
    with pytest.warns(UserWarning, match="'learning_rte'.*Did you mean 'learning_rate'") as caught:
        ji.train(cost, init, skip_opt=True, learning_rte=0.1)
    assert caught[0].filename == __file__


def test_open_keywords_get_only_what_nobody_names():
    result = ji.train(lambda p, target: target, lambda **rest: rest, steps=0, target=2, depth=3)
    assert (result.cost, result.optimized) == (2, {"depth": 3})


def test_a_counted_sweep_seeds_each_task_and_a_named_one_tags_it():
    shared = {"cost_fn": jnp.sum, "factory": lambda key: jax.random.normal(key, (2,)), "steps": 0}
    costs = [x.value.cost for x in ji.sweep(ji.train, 3, **shared)]
    assert len(set(costs)) == 3 and costs[2] == ji.train(seed=2, **shared).cost
    assert ji.sweep(ji.train, {"wide": {}}, **shared)["wide"].value.tag == "wide"


def test_a_cost_that_takes_a_key_gets_a_new_one_each_step():
    result = ji.train(lambda p, key: 0 * p + jax.random.uniform(key), lambda: 1.0, steps=5)
    assert len(set(result.history)) == 5


@pytest.mark.parametrize("timeout", [None, 600])
def test_a_healthy_training_compiles_once_and_has_no_finding(timeout):
    def fit(params, data):
        return jnp.mean((data @ params["w"] + params["b"] - 1) ** 2)

    shared = {"cost_fn": fit, "factory": init, "data": np.ones((400_000, 2), np.float32)}
    results = ji.sweep(ji.train, 1, timeout=timeout, diagnose=True, steps=12, **shared)
    recording = results[0].recording
    (entry,) = [x for x in recording.cache_entries if x.cache == "compile"]
    assert (entry.name, entry.hits, entry.location.line) == ("fit", 11, line_number(-3))
    assert recording.findings == []
    assert "█" in str(results)


def test_training_stops_at_a_late_nan_and_the_recording_finds_it():
    def root(params):
        return jnp.sqrt(params["x"])

    line = line_number(-2)
    shared = {"cost_fn": root, "factory": lambda: {"x": 1.0}, "optimizer": "sgd", "steps": 5000}
    (result,) = ji.sweep(ji.train, 1, **shared)
    history = result.value.history
    assert 100 < len(history) < 200 and np.isfinite(history[:-1]).all()
    assert np.isnan(result.value.cost)
    finding = result.recording.findings[0]
    assert (finding.kind, finding.location.line) == ("nonfinite", line)


def test_a_training_that_met_a_nan_does_not_end_with_a_good_cost():
    # The gradient is finite where the logarithm is NaN, so the steps could go on.
    result = ji.train(jnp.log, lambda: 0.5, optimizer=optax.sgd(1.0))
    assert np.isnan(result.cost) and float(result.optimized) == -1.5


def test_complex_parameters_descend():
    result = ji.train(lambda z: jnp.abs(z - (1 + 2j)) ** 2, lambda: 0j, optimizer=optax.sgd(0.1))
    assert complex(result.optimized) == pytest.approx(1 + 2j, abs=1e-4)


def test_an_equinox_module_keeps_its_settings():
    eqx = pytest.importorskip("equinox")

    def build(key):
        return eqx.nn.Sequential([eqx.nn.MLP(2, 1, 4, 1, key=key), eqx.nn.Dropout(0.1)])

    result = ji.train(lambda m, key: ((m(jnp.ones(2), key=key) - 1) ** 2).sum(), build)
    assert result.optimized.layers[1].p == 0.1
    assert float(result.optimized.layers[0](jnp.ones(2))[0]) == pytest.approx(0.9, abs=0.25)


def test_a_flax_nnx_module_updates_its_statistics():
    nnx = pytest.importorskip("flax.nnx")
    x = jnp.arange(8.0).reshape(4, 2)

    def build(seed):
        return nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(seed))

    result = ji.train(lambda m: jnp.mean((m(x) - 1) ** 2), build, steps=200, learning_rate=0.05)
    assert result.cost < 1e-3 < result.history[0]
    assert_close(result.optimized.mean[...], x.mean(0), 1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"factory": {"w": 1.0}}, "factory is {'w': 1.0}. Pass a function"),
        ({"metrics": ["accuracy"]}, "A metric is 'accuracy'"),
        ({"steps": 1e3}, "steps is 1000.0"),
        ({"optimizer": "adamm"}, "optimizer is 'adamm'"),
        ({"factory": lambda: 3}, "The factory returned 3, which has nothing to train"),
        ({"cost_fn": lambda params: params["w"]}, r"The cost is float32\[2\]. Return one real"),
    ],
)
def test_bad_input_names_the_value_and_the_line(arguments, message):
    with pytest.raises((TypeError, ValueError), match=rf"At test_train.py:\d+: {message}"):
        ji.train(**{"cost_fn": cost, "factory": init} | arguments)


def test_a_missing_optax_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(ImportError, match=r"pip install 'jaxinspect\[train\]'"):
        ji.train(cost, init)


def test_results_can_be_stacked_and_still_be_printed():
    results = [ji.train(jnp.sum, lambda: jnp.ones(2), steps=1) for _ in range(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
    assert stacked.optimized.shape == (2, 2) and repr(stacked) == "<Training, mapped>"


@pytest.mark.parametrize("optimizer", ["adam", "adamw", optax.rmsprop])
def test_a_keyword_of_the_cost_or_the_factory_is_not_for_optax(optimizer):
    def cost(params, eps):
        return jnp.sqrt((params["w"] - 3) ** 2 + eps)

    options = {"optimizer": optimizer, "steps": 5}
    got = ji.train(cost, lambda b1: {"w": b1}, eps=100.0, b1=0.1, **options)
    expected = ji.train(lambda params: cost(params, 100.0), lambda: {"w": 0.1}, **options)
    assert got.optimized == expected.optimized


def test_a_learning_rate_that_the_cost_takes_is_said_not_to_reach_optax():
    def run(**options):
        def cost(params, learning_rate):
            return params["w"]

        return ji.train(cost, lambda: {"w": 0.0}, steps=1, learning_rate=0.5, **options).cost

    with pytest.warns(UserWarning, match="optimiser does not get it"):
        assert run() == pytest.approx(-0.01, rel=1e-3)
    both = run(optimizer=lambda learning_rate: optax.adam(learning_rate))
    assert both == pytest.approx(-0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda m: m, lambda m: m),
        (lambda m: {"net": m, "gain": 1.0}, lambda m: m["net"]),
        (lambda m: (jnp.ones(2), [m]), lambda m: m[1][0]),
    ],
)
def test_an_nnx_module_anywhere_gets_one_update_of_its_statistics_a_step(wrap, unwrap):
    x = jnp.full((4, 2), 10.0)
    model = wrap(nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)))
    result = ji.train(
        lambda m: (unwrap(m)(x) - 1).var() + unwrap(m).bias[0],
        lambda: model,
        steps=2,
        metrics=lambda m: unwrap(m)(-x).sum(),
    )
    assert unwrap(result.optimized).mean[...].tolist() == [7.5, 7.5]
    assert unwrap(result.optimized).bias[0] < 0
    assert unwrap(model).mean[...].tolist() == [0, 0]


def test_a_module_that_is_in_two_places_stays_one():
    shared = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    result = ji.train(lambda m: m["a"].bias[0], lambda: {"a": shared, "b": shared}, steps=2)
    assert result.optimized["a"] is result.optimized["b"]


def test_random_streams_that_the_cost_is_given_move_on():
    def cost(params, rngs):
        return 0 * params["w"] + jax.random.normal(rngs.noise())

    result = ji.train(cost, lambda: {"w": 0.0}, steps=3, rngs=nnx.Rngs(noise=0))
    assert len(set(result.history)) == 3
