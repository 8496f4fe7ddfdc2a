"""A divergence whose parameters do not simply go from one call's results to the next call."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from diagnosing import assert_silent, marked_line, recorded

from jaxinspect._jax.shims import new_ref


def batch(number):
    x = np.random.default_rng(number).standard_normal((32, 4), np.float32)
    return x, x[:, :1] * 2


def start():
    return {"first": jnp.eye(4), "second": jnp.full((4, 1), 0.1, np.float32)}


def loss(params, x, y):
    return ((x @ params["first"] @ params["second"] - y) ** 2).mean()


def sgd(params, x, y, rate):
    value, slope = jax.value_and_grad(loss)(params, x, y)
    return jax.tree.map(lambda w, g: w - rate * g, params, slope), value  # <- here


def steps(late_rate):
    return ((*batch(n), 0.02 if n < 30 else late_rate) for n in range(60))


def diverging(train, line, late_rate=1.5):
    """`train` takes the steps' inputs. At a low rate it must get no finding."""
    healthy = assert_silent(lambda: train(steps(0.02)))
    assert not healthy.findings and not healthy.unchecked.get("the growth of the loss in")
    first, *_ = findings = recorded(lambda: train(steps(late_rate))).diagnose()
    assert (first.kind, first.location.line) == ("divergence", line), str(findings)
    assert first.step in range(27, 33) and len(first.message) <= 600
    return first


@pytest.mark.parametrize("back", [lambda x: x, jnp.asarray, jax.device_put])
@pytest.mark.parametrize("has_loss", [True, False])
def test_parameters_that_go_to_numpy_and_back(back, has_loss):
    def train(inputs):
        params, step = start(), jax.jit(lambda *args: sgd(*args)[: 1 + has_loss])
        for x in inputs:
            params = jax.tree.map(back, jax.device_get(step(params, *x)[0]))

    assert diverging(train, marked_line(sgd)).severity == "error"


def test_epochs_whose_parameters_go_to_numpy_and_back():
    def main():
        params = start()
        epoch = jax.jit(lambda *args: jax.lax.scan(lambda p, x: sgd(p, *x), *args))
        inputs = [np.float32(x) for x in zip(*steps(1.5), strict=True)]
        for n in range(0, 60, 12):
            params, _ = jax.device_get(epoch(params, [x[n : n + 12] for x in inputs]))

    finding = recorded(main).diagnose()[0]
    assert (finding.kind, finding.location.line) == ("divergence", marked_line(sgd))
    assert finding.step == 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("optimiser", ["sgd", "momentum", "adam"])
def test_an_optimiser_in_numpy(optimiser):
    def train(inputs):
        rng, gradient = np.random.default_rng(0), jax.jit(jax.value_and_grad(loss))
        params = {"first": rng.normal(0, 0.05, (4, 256)), "second": rng.normal(0, 0.05, (256, 1))}
        mean, square = dict.fromkeys(params, 0), dict.fromkeys(params, 0)
        for x, y, rate in inputs:
            for name, g in jax.device_get(gradient(params, x, y)[1]).items():  # <- here
                mean[name] = g if optimiser == "sgd" else 0.6 * mean[name] + 0.4 * g
                square[name] = 0.99 * square[name] + 0.01 * g**2
                scale = 100 * np.sqrt(square[name]) + 1e-8 if optimiser == "adam" else 1
                params[name] -= rate * mean[name] / scale

    assert "between the calls" in diverging(train, marked_line(train), 300.0).message


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_optimiser_in_numpy_whose_gradient_is_taken_outside_jit():
    def train(inputs):
        params = jax.tree.map(np.array, start())
        for x, y, rate in inputs:
            for name, g in jax.value_and_grad(loss)(params, x, y)[1].items():  # <- here
                params[name] -= rate * np.asarray(g)

    diverging(train, marked_line(train))


def points_of_a_grid():
    return (np.full(50, x, np.float32) for x in np.arange(-1, 60, 0.7))


def ever_larger_data():
    rng = np.random.default_rng(0)
    return (np.float32(1.1**n * rng.standard_normal(50)) for n in range(60))


@pytest.mark.parametrize("points", [points_of_a_grid, ever_larger_data])
@pytest.mark.parametrize("way", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_gradient_at_points_that_it_does_not_choose(points, way):
    gradient = way(jax.value_and_grad(lambda x: (x**4).sum()))
    assert not assert_silent(lambda: [gradient(x) for x in points()]).diagnose()


@pytest.mark.parametrize("starts", [(1.01, -2, 30), (1.01, 2, 5, 30, 100)])
@pytest.mark.parametrize("method", ["L-BFGS-B", "SLSQP"])
def test_a_solver_in_scipy_that_starts_from_ever_further_away(method, starts):
    @jax.jit
    @jax.value_and_grad
    def valley(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    def main():
        for x in starts:
            scipy.optimize.minimize(
                lambda x: [*map(np.float64, valley(x))],
                np.full(6, float(x)),
                jac=True,
                method=method,
                options={"maxiter": 8},
            )

    assert "divergence" not in [x.kind for x in recorded(main).diagnose()]


def test_a_sampler_in_numpy_that_starts_near_the_mode():
    def main():
        gradient = jax.jit(jax.value_and_grad(lambda x: ((x - 200) ** 2).sum() / 2))
        rng = np.random.default_rng(0)
        x = rng.normal(200, 0.03, 5000)
        for _ in range(15):
            x = x - 0.1 * np.asarray(gradient(x)[1]) + 0.45 * rng.standard_normal(5000)

    assert not assert_silent(main).diagnose()


@pytest.mark.parametrize("scales", [(1, 300), (1, 300, 1)])
@pytest.mark.parametrize("passed", [lambda x: x, jax.device_get], ids=["device", "host"])
def test_another_training_that_begins_from_a_worse_start(scales, passed):
    def main():
        step = jax.jit(sgd)
        for scale in scales:
            params = start() | {"second": scale * start()["second"]}
            for number in range(12):
                params, _ = passed(step(params, *batch(number), 1e-6))

    assert "divergence" not in [x.kind for x in recorded(main).diagnose()]


def test_an_objective_that_numpy_maximises():
    def main():
        x, gradient = np.ones(8, np.float32), jax.jit(jax.value_and_grad(lambda x: (x**2).sum()))
        for _ in range(40):
            x += 0.1 * np.asarray(gradient(x)[1])

    assert not assert_silent(main).diagnose()


def in_references(refs, x, y, rate):
    value, slope = jax.value_and_grad(loss)({k: w[...] for k, w in refs.items()}, x, y)
    for name, g in slope.items():
        refs[name][...] -= rate * g  # <- here
    return value


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.parametrize("way", ["passed", "captured", "no loss", "evaluated"])
def test_parameters_in_references(way):
    def train(inputs):
        refs = jax.tree.map(new_ref, start())
        evaluate = jax.jit(lambda refs: loss({k: w[...] for k, w in refs.items()}, *batch(99)))

        @jax.jit
        def step(given, *x):
            value = in_references(given or refs, *x)
            return None if way == "no loss" else value

        for x in inputs:
            step(None if way == "captured" else refs, *x)
            if way == "evaluated":
                evaluate(refs)

    finding = diverging(train, marked_line(in_references))
    assert finding.node is None and (way == "captured" or finding.module.startswith("given["))


@pytest.mark.parametrize("is_inner", [False, True])
def test_parameters_beside_a_reference(is_inner):
    @jax.jit
    def step(total, params, *x):
        params, value = sgd(params, *x)
        total = new_ref(jnp.zeros(())) if is_inner else total
        total[...] += value
        return params, value, total[...]

    def train(inputs):
        params, total = start(), None if is_inner else new_ref(jnp.zeros(()))
        for x in inputs:
            params, *_ = step(total, params, *x)

    diverging(train, marked_line(sgd))


def test_a_scan_over_parameters_in_references():
    @jax.jit
    def train(refs, inputs):
        return jax.lax.scan(lambda _, x: (None, in_references(refs, *x)), None, inputs)

    def main():
        train(jax.tree.map(new_ref, start()), [*map(np.float32, zip(*steps(1.5), strict=True))])

    finding = recorded(main).diagnose()[0]
    assert (finding.kind, finding.location.line) == ("divergence", marked_line(in_references))


@pytest.mark.parametrize("save", [jnp.copy, np.array])
@pytest.mark.parametrize("limit", [1e6, np.inf])
def test_a_run_that_is_rolled_back(save, limit):
    back = []

    def train(inputs):
        params, step, scale = start(), jax.jit(sgd, donate_argnums=0), 1.0
        for number, (x, y, rate) in enumerate(inputs):
            if number == 20:
                saved = jax.tree.map(save, params)
            params, value = step(params, x, y, max(rate * scale, 0.02))
            if not value < limit:
                params, scale = jax.tree.map(jnp.array, saved), 0.0
                back.append(number + 1)

    finding = diverging(train, marked_line(sgd), 0.6)
    assert finding.severity == "warning" and f"rolled back at step {back[0]}." in finding.message


def test_bad_batches_that_are_skipped_are_no_divergence():
    def main():
        params, step = start(), jax.jit(sgd)
        for number, (x, y, rate) in enumerate(steps(0.02)):
            new, value = step(params, x, y * {30: 100, 31: 200, 32: 300}.get(number, 1), rate)
            params = new if value < 100 else params

    assert not assert_silent(main).diagnose()


def test_the_trials_of_a_line_search_are_no_divergence():
    def main():
        params, gradient = start(), jax.jit(jax.value_and_grad(loss))
        for _ in range(6):
            value, slope = gradient(params, *batch(0))
            for rate in 1e3 / 10.0 ** np.arange(7):
                trial = optax.apply_updates(params, jax.tree.map(lambda g, r=rate: -r * g, slope))
                if gradient(trial, *batch(0))[0] < value:
                    params = trial
                    break

    assert not assert_silent(main).diagnose()
