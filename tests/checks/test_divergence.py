import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import alarms, assert_silent, found, marked_line, recorded
from flax import nnx

KIND = "divergence"


def batch(number):
    x = np.random.default_rng(number).standard_normal((32, 4), np.float32)
    return x, x[:, :1] * 2


def start():
    return {"first": jnp.eye(4), "second": jnp.full((4, 1), 0.1)}


def loss(params, x, y):
    return ((x @ params["first"] @ params["second"] - y) ** 2).mean()


def rate_at(number):
    return 0.02 if number < 30 else 1.5


def assert_diverges(main, line, steps=range(27, 33)):
    recording = recorded(main)
    assert KIND not in [x.kind for x in recording.findings if x.is_at_least("warning")]
    first, *rest = recording.diagnose()
    assert (first.kind, first.location.line) == (KIND, line), str(recording.findings)
    assert first.step in steps and f"after step {first.step}" in first.message
    assert len(first.message) <= 600
    return first, rest


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_the_layer_whose_rate_is_too_high_is_named_above_the_nan(culprit):
    class Network(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(4, 4 if n < 2 else 1, rngs=rngs) for n in range(3)])

        def __call__(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x, y, boost):
        value, gradients = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
        layer = gradients["layers"][culprit]
        gradients["layers"][culprit] = jax.tree.map(lambda g: g * boost, layer)
        optimizer.update(model, gradients)  # <- here
        return value

    def main():
        model = Network(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.005), wrt=nnx.Param)
        for number in range(70):
            step(model, optimizer, *batch(number), 1.0 if number < 30 else 800.0)

    finding, rest = assert_diverges(main, marked_line(step))
    assert (finding.severity, finding.module) == ("error", f"model.layers[{culprit}]")
    assert [x.kind for x in rest] == ["nonfinite"]


def test_a_loss_that_has_not_overflowed_yet_is_a_warning():
    @eqx.filter_jit
    def step(model, x, y):
        value, slope = eqx.filter_value_and_grad(lambda m: ((jax.vmap(m)(x) - y) ** 2).mean())(
            model
        )
        return eqx.apply_updates(model, jax.tree.map(lambda g: -1.2 * g, slope)), value  # <- here

    def main():
        model = eqx.nn.Linear(4, 1, key=jax.random.key(0))
        for number in range(25):
            model, _ = step(model, *batch(number))

    finding, rest = assert_diverges(main, marked_line(step), range(3))
    assert (finding.severity, rest) == ("warning", [])


@pytest.mark.parametrize("way", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_an_update_apart_from_the_gradient(way):
    def main():
        params, gradient = start(), way(jax.value_and_grad(loss))
        for number in range(60):
            _, slope = gradient(params, *batch(number))
            params = {x: params[x] - rate_at(number) * slope[x] for x in params}  # <- here

    assert_diverges(main, marked_line(main))


def test_a_step_that_does_not_return_its_loss():
    @functools.partial(jax.jit, donate_argnums=0)
    def step(params, x, y, rate):
        slope = jax.grad(loss)(params, x, y)
        return jax.tree.map(lambda w, g: w - rate * g, params, slope)  # <- here

    def main():
        params = start()
        for number in range(60):
            params = step(params, *batch(number), rate_at(number))

    assert_diverges(main, marked_line(step), range(27, 33))


@pytest.mark.parametrize("axis", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_step_is_diagnosed_after_its_mesh_has_been_left(axis):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(params, x, y, rate):
        value, slope = jax.value_and_grad(loss)(params, x, y)
        return jax.tree.map(lambda w, g: w - rate * g, params, slope), value  # <- here

    def main():
        with jax.set_mesh(jax.make_mesh((2,), ("i",), axis_types=(axis,))):
            params = start()
            for number in range(60):
                params, _ = step(
                    params, *jax.device_put(batch(number), jax.P("i")), rate_at(number)
                )

    assert_diverges(main, marked_line(step))


def test_a_whole_training_in_one_scan():
    def main():
        jax.jit(lambda params: jax.lax.scan(sgd, params, stacked(range(60))))(start())

    finding = recorded(main).diagnose()[0]
    assert (finding.kind, finding.location.line) == (KIND, marked_line(sgd))
    [loop_step] = finding.loop_steps.values()
    assert loop_step in range(27, 33)


def sgd(params, inputs):
    value, slope = jax.value_and_grad(loss)(params, *inputs[:2])
    return jax.tree.map(lambda w, g: w - inputs[2] * g, params, slope), value  # <- here


def stacked(numbers, rate_at=rate_at):
    return tuple(
        np.float32(x) for x in zip(*((*batch(n), rate_at(n)) for n in numbers), strict=True)
    )


def in_epochs(summary, rate_at):
    @jax.jit
    def epoch(params, inputs):
        params, values = jax.lax.scan(sgd, params, inputs)
        return params, summary(values)

    def main():
        params = start()
        for first in range(0, 60, 12):
            params, _ = epoch(params, stacked(range(first, first + 12), rate_at))

    return main


@pytest.mark.parametrize("summary", [jnp.mean, jnp.asarray, lambda _: None])
def test_epochs_that_are_each_a_scan(summary):
    finding = recorded(in_epochs(summary, rate_at)).diagnose()[0]
    assert (finding.kind, finding.location.line) == (KIND, marked_line(sgd))
    [row] = finding.loop_steps.values()
    assert (finding.step, finding.severity) == (2, "error") and 24 + row in range(27, 33)
    assert finding.title == f"The loss diverges from step {row} of call 2"
    assert not assert_silent(in_epochs(summary, lambda _: 0.02)).unchecked.get(
        "the growth of the loss in"
    )


def test_a_scan_over_epochs_around_a_scan_over_jitted_steps():
    def main():
        inputs = [x.reshape(5, 12, *x.shape[1:]) for x in stacked(range(60))]
        jax.lax.scan(lambda params, x: jax.lax.scan(jax.jit(sgd), params, x), start(), inputs)

    finding = recorded(main).diagnose()[0]
    assert (finding.kind, finding.location.line) == (KIND, marked_line(sgd))
    epoch, row = finding.loop_steps.values()
    assert 12 * epoch + row in range(27, 33) and f"step {row} of outer step 2" in finding.title


def test_bad_data_in_an_epoch_is_no_divergence():
    def main():
        params, epoch = start(), jax.jit(functools.partial(jax.lax.scan, sgd))
        for first in range(0, 60, 12):
            x, y, rates = stacked(range(first, first + 12), lambda _: 0.02)
            y[5] *= np.nan if first == 36 else 1
            params, _ = epoch(params, (x, y, rates))

    assert [x.kind for x in alarms(recorded(main).diagnose())] == ["nonfinite"]


def until_fitted(params, first, count, rate_at=rate_at):
    """It also stops at a NaN, which is not above the tolerance."""
    data = [*map(jnp.asarray, stacked(range(90), rate_at))]

    def step(state):
        number, params, _ = state
        return number + 1, *sgd(params, [x[number] for x in data])

    start = first, params, jnp.float32(1)
    return jax.lax.while_loop(lambda x: (x[0] < first + count) & (x[2] > 1e-3), step, start)[1:]


def slowly(number):
    return rate_at(number) / 10 if number < 30 else 1.5


@pytest.mark.parametrize("way", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_whole_training_in_one_while_loop(way):
    finding = recorded(lambda: way(lambda x: until_fitted(x, 0, 60, slowly))(start())).diagnose()[0]
    assert (finding.kind, finding.location.line) == (KIND, marked_line(sgd))
    assert [*finding.loop_steps.values()] in ([29], [30]) and finding.severity == "error"
    assert_silent(lambda: way(lambda x: until_fitted(x, 0, 90, lambda _: 0.05))(start()))


def test_epochs_that_are_while_loops_of_different_lengths():
    def main():
        params, epoch = start(), jax.jit(functools.partial(until_fitted, rate_at=slowly))
        for first, count in [(0, 7), (7, 0), (7, 18), (25, 20), (45, 9)]:
            params, _ = epoch(params, first, count)

    finding = recorded(main).diagnose()[0]
    assert (finding.kind, finding.location.line, finding.step) == (KIND, marked_line(sgd), 3)
    assert [*finding.loop_steps.values()] in ([4], [5])


def test_a_while_loop_over_epochs_around_a_scan():
    def train(params, count):
        inputs = [jnp.asarray(x).reshape(5, 12, *x.shape[1:]) for x in stacked(range(60))]
        return jax.lax.fori_loop(
            0, count, lambda n, x: jax.lax.scan(sgd, x, [y[n] for y in inputs])[0], params
        )

    finding = recorded(lambda: jax.jit(train)(start(), 5)).diagnose()[0]
    assert (finding.kind, finding.location.line) == (KIND, marked_line(sgd))
    epoch, row = finding.loop_steps.values()
    assert 12 * epoch + row in range(27, 33)


def test_a_while_loop_that_logs_a_loss_which_has_not_overflowed():
    @jax.jit
    def train(w, count):
        def step(number, state):
            value, slope = jax.value_and_grad(lambda w: (w**2).sum())(state[0])
            return state[0] - 1.1 * slope, state[1].at[number].set(value)  # <- here

        return jax.lax.fori_loop(0, count, step, (w, jnp.zeros(50)))

    finding = recorded(lambda: train(jnp.full(3, 1e-3), 30)).diagnose()[0]
    assert (finding.kind, finding.location.line) == (KIND, marked_line(train))
    assert finding.severity == "warning"


def test_the_second_of_two_scans_in_one_call():
    @jax.jit
    def train(params):
        params, early = jax.lax.scan(sgd, params, stacked(range(20)))
        return early, jax.lax.scan(sgd, params, stacked(range(20, 60)))

    finding = recorded(lambda: train(start())).diagnose()[0]
    [row] = finding.loop_steps.values()
    assert finding.kind == KIND and 20 + row in range(27, 33)


def test_the_training_of_a_sweep_that_diverges():
    @jax.jit
    def train(params, rate):
        x, y, _ = stacked(range(40))
        return jax.lax.scan(sgd, params, (x, y, jnp.full(40, rate)))[1]

    finding = recorded(lambda: [train(start(), x) for x in (0.01, 1.5, 0.02)]).diagnose()[0]
    assert (finding.kind, finding.step, finding.location.line) == (KIND, 1, marked_line(sgd))


def sweep(settings):
    """One jitted step trains a new model for each rate and scale of the targets."""

    @jax.jit
    def step(params, x, y, rate):
        value, slope = jax.value_and_grad(loss)(params, x, y)
        return jax.tree.map(lambda w, g: w - rate * g, params, slope), value

    for rate, scale in settings:
        params = start()
        for number in range(40):
            x, y = batch(number)
            params, _ = step(params, x, scale * y, rate)


def test_a_model_of_a_sweep_diverges_from_its_own_first_step():
    recording = recorded(lambda: sweep([(0.02, 1), (5.0, 1), (0.01, 1)]))
    assert [x.step for x in recording.findings if x.kind == KIND] == [40]
    divergence, overflow = alarms(recording.diagnose())
    assert (divergence.kind, divergence.step) == (KIND, 40)
    assert overflow.severity == "error" and "Later steps give NaN" in overflow.message


def test_models_that_start_from_ever_higher_losses_get_no_note():
    findings = recorded(lambda: sweep([(1e-9, 1), (1e-9, 1e2), (1e-9, 1e4)])).findings
    assert KIND not in [x.kind for x in findings]


def test_a_sweep_of_rates_may_drop_the_trained_parameters():
    @jax.jit
    def train(params, rate):
        x, y, _ = stacked(range(10))
        return jax.lax.scan(sgd, params, (x, y, jnp.full(10, rate)))

    def main():
        first, finals = start(), {}
        for rate in (0.01, 0.02, 0.03):
            params, values = train(first, rate)  # noqa: RUF059
            finals[rate] = values[-1]

    assert_silent(main)


def test_the_outer_step_of_meta_learning():
    def adapted_loss(params, x, y):
        return loss(jax.lax.fori_loop(0, 2, lambda _, p: sgd(p, (x, y, 1e-3))[0], params), x, y)

    @jax.jit
    def step(params, x, y, rate):
        value, slope = jax.value_and_grad(adapted_loss)(params, x, y)
        return jax.tree.map(lambda w, g: w - rate * g, params, slope), value  # <- here

    def main():
        params = start()
        for number in range(60):
            params, _ = step(params, *batch(number), rate_at(number))

    assert_diverges(main, marked_line(step))


def test_a_sampler_that_starts_at_the_mode_may_leave_it():
    def step(point, key):
        value, slope = jax.value_and_grad(lambda x: ((x - 200) ** 2).sum() / 2 + 1e-4)(point)
        return point - 0.1 * slope + 0.45 * jax.random.normal(key, point.shape), value

    keys = jax.random.split(jax.random.key(0), 100)
    assert_silent(lambda: jax.lax.scan(step, jnp.full(30, 200.0), keys))


def test_a_running_total_is_not_taken_for_the_loss():
    @jax.jit
    def step(params, total, inputs):
        params, value = sgd(params, inputs)
        return params, total + value

    def main():
        params = start()
        for number in range(60):
            if number % 20 == 0:
                total = jnp.float32(0)
            params, total = step(params, total, (*batch(number), rate_at(number)))

    assert_diverges(main, marked_line(sgd))


def test_an_ensemble_under_vmap():
    def main():
        step = jax.jit(jax.vmap(sgd, (0, None)))
        params = jax.tree.map(lambda x: jnp.stack([x, x / 2]), start())
        for number in range(60):
            params, _ = step(params, (*batch(number), rate_at(number)))

    assert_diverges(main, marked_line(sgd))


def test_gradients_that_are_summed_over_several_calls():
    def main():
        params, slope_of = start(), jax.jit(jax.value_and_grad(loss))
        for number in range(0, 90, 3):
            slopes = [slope_of(params, *batch(number + n))[1] for n in range(3)]
            rate = rate_at(number) / 3
            params = jax.tree.map(lambda w, *g, r=rate: w - r * sum(g), params, *slopes)  # <- here

    assert_diverges(main, marked_line(main), range(27, 36))


def fit_of(model, x, y):
    return ((model(x) - y) ** 2).mean()


def sgd_for(model, late_rate, after=30):
    rate = optax.piecewise_constant_schedule(0.02, {after: late_rate / 0.02})
    return nnx.Optimizer(model, optax.sgd(rate), wrt=nnx.Param)


def test_an_nnx_evaluation_between_steps_is_not_taken_for_the_update():
    @nnx.jit
    def step(model, optimizer, x, y):
        value, slope = nnx.value_and_grad(fit_of)(model, x, y)
        optimizer.update(model, slope)  # <- here
        return value

    def main():
        model, evaluate = nnx.Linear(4, 1, rngs=nnx.Rngs(0)), nnx.jit(fit_of)
        optimizer = sgd_for(model, 5.0)
        for number in range(45):
            step(model, optimizer, *batch(number))
            evaluate(model, *batch(99))

    assert_diverges(main, marked_line(step))


def test_nnx_gradients_that_another_function_applies():
    @nnx.jit
    def apply(model, optimizer, first, second):
        optimizer.update(model, jax.tree.map(jnp.add, first, second))  # <- here

    def main():
        model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
        optimizer = sgd_for(model, 5.0, 15)
        slope_of = nnx.jit(lambda *args: nnx.value_and_grad(fit_of)(*args))
        for number in range(0, 45, 2):
            apply(model, optimizer, *(slope_of(model, *batch(number + n))[1] for n in range(2)))

    assert_diverges(main, marked_line(apply))


@pytest.mark.parametrize("rate", [0.02, 1e4])
def test_the_network_of_a_gan_that_diverges_and_not_its_rival(rate):
    @jax.jit
    def train_critic(critic, maker, x):
        value, slope = jax.value_and_grad(
            lambda w: ((x @ maker @ w) ** 2 + (x @ w - 1) ** 2).mean()
        )(critic)
        return critic - 0.02 * slope, value

    @jax.jit
    def train_maker(maker, critic, x, rate):
        value, slope = jax.value_and_grad(lambda w: ((x @ w @ critic - 1) ** 2).mean())(maker)
        return maker - rate * slope, value  # <- here

    def main():
        maker, critic = jnp.eye(4), jnp.ones(4)
        for number in range(40):
            x = batch(number)[0]
            critic, _ = train_critic(critic, maker, x)
            maker, _ = train_maker(maker, critic, x, 0.02 if number < 30 else rate)

    if rate < 1:
        assert_silent(main)
    else:
        finding, rest = assert_diverges(main, marked_line(train_maker))
        assert finding.module == "maker" and KIND not in [x.kind for x in rest]


@pytest.mark.parametrize("late_rate", [0.02, 5.0])
def test_batches_of_many_sizes_make_one_curve(late_rate):
    def main():
        params, step = start(), jax.jit(sgd)
        for number in range(42):
            x, y = (z[: 18 + number % 14] for z in batch(number))
            params, _ = step(params, (x, y, 0.02 if number < 30 else late_rate))

    if late_rate < 1:
        assert KIND not in [x.kind for x in recorded(main).diagnose()]
    else:
        assert_diverges(main, marked_line(sgd))


def test_an_optimiser_that_updates_at_every_fourth_step():
    optimizer = optax.MultiSteps(optax.sgd(lambda count: jnp.where(count < 7, 0.02, 30.0)), 4)

    @jax.jit
    def step(params, state, x, y):
        value, slope = jax.value_and_grad(loss)(params, x, y)
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(params, updates), state, value  # <- here

    def main():
        params, state = start(), optimizer.init(start())
        for number in range(60):
            params, state, _ = step(params, state, *batch(number))

    assert_diverges(main, marked_line(step))


def test_the_digits_of_a_step_that_has_blown_up_are_not_blamed():
    def main():
        return jax.jit(lambda x: (x**3, x / jnp.linalg.norm(x)))(jnp.full(3, 1e20))

    assert {x.kind for x in recorded(main).diagnose()} == {"nonfinite"}


def descend(objective, inputs_at, sign=-1, rate=0.02, steps=60):
    @jax.jit
    def step(params, *inputs):
        (value, extra), slope = jax.value_and_grad(objective, has_aux=True)(params, *inputs)
        return jax.tree.map(lambda w, g: w + sign * rate * g, params, slope), value, extra

    def main():
        params = start()
        for number in range(steps):
            params, *_ = step(params, *inputs_at(number))

    assert not [x for x in assert_silent(main).diagnose() if x.kind == KIND]


def test_a_quantity_that_simply_grows_is_no_fault():
    def main():
        grow, size = jax.jit(lambda x: x * 1.5), jnp.float32(1)
        for _ in range(100):
            size = grow(size)

    assert not assert_silent(main).diagnose()


def test_an_objective_that_is_maximised_may_grow():
    descend(
        lambda params: (((params["first"] @ params["second"]) ** 2).sum() ** 0.5, 0),
        lambda _: (),
        sign=1,
        rate=0.1,
    )


def test_a_weight_that_a_schedule_raises_is_not_the_updates_fault():
    def objective(params, x, y, weight):
        return loss(params, x, y) + weight * (x**2).mean(), 0

    descend(objective, lambda number: (*batch(number), 1.3**number))


def test_a_term_of_the_loss_may_grow_while_the_whole_falls():
    def objective(params, x, y):
        penalty = ((params["first"] - jnp.eye(4)) ** 2).sum() + 1e-9
        return loss(params, x, y) + 0.01 * penalty, penalty

    descend(objective, batch)


def skipping(optimizer, is_bad, is_split=False):
    def objective(params, x, y):
        return loss(params, x, jnp.log(y))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params, state, slope):
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(params, updates), state

    def step(params, state, x, y):
        value, slope = gradient(params, x, y)
        return *update(params, state, slope), value

    gradient = jax.jit(jax.value_and_grad(objective))
    step = step if is_split else jax.jit(step, donate_argnums=(0, 1))

    def main():
        params = start()
        state = optimizer.init(params)
        for number in range(400):
            y = np.full((32, 1), -1 if is_bad(number) else 1, np.float32)
            params, state, _ = step(params, state, batch(number)[0], y)

    return main


@pytest.mark.parametrize("is_split", [False, True])
def test_steps_that_apply_if_finite_skips_get_no_alarm(is_split):
    assert_silent(
        skipping(optax.apply_if_finite(optax.adam(0.01), 5), lambda n: n % 20 == 19, is_split)
    )


@pytest.mark.usefixtures("frequent_checkpoints")
def test_the_step_at_which_apply_if_finite_gives_up_is_an_error():
    optimizer = optax.apply_if_finite(optax.adam(0.01), 2)
    findings = recorded(skipping(optimizer, lambda n: n % 10 == 9 or 150 <= n < 155)).diagnose()
    assert (findings[0].kind, findings[0].severity) == ("nonfinite", "error")
    assert findings[0].step in range(149, 153)


def test_skipping_every_step_for_good_is_an_error():
    optimizer = optax.apply_if_finite(optax.adam(0.01), 10**6)
    finding = recorded(skipping(optimizer, lambda n: n >= 100)).diagnose()[0]
    assert (finding.severity, finding.step, finding.count) == ("error", 100, 300)


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="Its calls count as unchecked there")
def test_a_step_under_pmap():
    def step(w, x):
        gradient = jax.grad(lambda w: ((w * x - 1) ** 2).mean())(w)
        return w - jax.lax.pmean(gradient, "devices")  # <- here

    def main():
        w, mapped = np.zeros(2, "float32"), jax.pmap(step, "devices")
        for _ in range(40):
            w = mapped(w, np.full((2, 4), 9, "float32"))

    found(main, "divergence", "began to grow")


@pytest.mark.parametrize("scale", [11, 20], ids=["finite", "overflowing"])
def test_data_on_a_larger_scale_may_make_the_step_too_long(scale):
    @jax.jit
    def step(w, x):
        value, gradient = jax.value_and_grad(lambda w: ((x * w) ** 2).mean())(w)
        return w - 0.01 * gradient, value  # <- here

    def train(scales):
        w = jnp.ones(1)
        for each in [1] * 30 + scales:
            w, _ = step(w, np.full(3, each, np.float32))

    assert_diverges(lambda: train([scale] * 60), marked_line(step.__wrapped__.__code__))


def test_data_that_jumps_and_goes_on_growing_is_no_divergence():
    @jax.jit
    def step(w, y):
        value, gradient = jax.value_and_grad(lambda w: ((w - y) ** 2).mean())(w)
        return w - 0.01 * gradient, value

    def train():
        w = jnp.zeros(1)
        for y in [1.0] * 30 + [20 * 1.2**n for n in range(60)]:
            w, _ = step(w, np.full(3, y, np.float32))

    assert_silent(train)


def in_turns(settings, returns_loss=True):
    """One jitted step trains a model for each schedule and scale of the targets, in turns."""

    @jax.jit
    def step(params, x, y, rate):
        value, slope = jax.value_and_grad(loss)(params, x, y)
        params = jax.tree.map(lambda w, g: w - rate * g, params, slope)  # <- here
        return params, value if returns_loss else None

    models = [start() for _ in settings]
    for number in range(45):
        x, y = batch(number)
        for n, (schedule, scale) in enumerate(settings):
            models[n], _ = step(models[n], x, scale * y, schedule(number))


@pytest.mark.parametrize("returns_loss", [True, False])
@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_one_of_three_models_that_take_turns_diverges(culprit, returns_loss):
    settings = [(rate_at if n == culprit else lambda _: 0.02, 1) for n in range(3)]
    main = functools.partial(in_turns, settings, returns_loss)
    first, _ = assert_diverges(main, marked_line(in_turns), range(3 * 27, 3 * 33))
    assert first.step % 3 == culprit


@pytest.mark.parametrize("returns_loss", [True, False])
def test_models_that_take_turns_with_far_different_losses_get_no_note(returns_loss):
    settings = [(lambda _: 0.02, 1), (lambda _: 1e-12, 1e2), (lambda _: 1e-12, 1e4)]
    recording = recorded(lambda: in_turns(settings, returns_loss))
    assert KIND not in [x.kind for x in (*recording.findings, *recording.diagnose())]


def test_a_step_that_also_evaluates_between_its_updates():
    @functools.partial(jax.jit, static_argnums=4)
    def step(params, x, y, rate, is_training):
        if not is_training:
            return loss(params, x, y)
        value, slope = jax.value_and_grad(loss)(params, x, y)
        return jax.tree.map(lambda w, g: w - rate * g, params, slope), value  # <- here

    def main():
        params = start()
        for number in range(45):
            x, y = batch(number)
            params, _ = step(params, x, y, rate_at(number), True)
            step(params, x[:8], y[:8], None, False)

    assert_diverges(main, marked_line(step), range(2 * 27, 2 * 33))
