"""An infinity or a NaN that a program starts from or masks with is no fault, and hides none."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from diagnosing import alarms, marked_line, recorded

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
donating_or_not = pytest.mark.parametrize("donated", [(), (0,)], ids=["kept", "donated"])


def nonfinite(findings):
    return [x for x in findings if x.kind == "nonfinite"]


def assert_nothing_is_said(main):
    recording = recorded(main)
    assert not nonfinite(recording.findings)
    assert not nonfinite(recording.diagnose())


def start(bests=1):
    return {"w": jnp.ones(30_000), "best": [jnp.float32(jnp.inf) for _ in range(bests)]}


def descend(state, shift):
    def loss(w):
        return jnp.sqrt((w**2).mean() + shift)  # <- here

    value, slope = jax.value_and_grad(loss)(state["w"])
    return state | {"w": state["w"] - 0.1 * slope}, value


@donating_or_not
@pytest.mark.parametrize("made", [start, jax.jit(start)], ids=["eager", "jitted"])
def test_the_best_loss_so_far_may_start_as_infinity(donated, made):
    @partial(jax.jit, donate_argnums=donated)
    def step(state, is_evaluation):
        state, loss = descend(state, 1.0)
        [best] = state["best"]
        return state | {"best": [jnp.where(is_evaluation & (loss < best), loss, best)]}

    def main():
        state = made()
        for n in range(40):
            state = step(state, n == 30)

    assert_nothing_is_said(main)


def test_logits_may_be_returned_under_a_mask():
    policy = jax.jit(lambda x: jnp.where(x > 0, 2 * x, -jnp.inf))
    assert_nothing_is_said(lambda: [policy(jnp.arange(4.0) - n) for n in range(3)])


@donating_or_not
@pytest.mark.parametrize("replay", [False, True])
def test_a_nan_beside_it_has_its_own_count(donated, replay):
    step = jax.jit(descend, donate_argnums=donated)

    def main():
        state = start()
        for n in range(100):
            state, _ = step(state, -9.0 if n == 60 else 1.0)

    recording = recorded(main)
    [finding] = nonfinite(recording.diagnose() if replay else recording.findings)
    assert (finding.severity, finding.step) == ("error", 60)
    assert (finding.count, finding.is_lower_bound) == (40, False)


@donating_or_not
def test_a_nan_in_a_large_result_alone_is_found_beside_many(donated):
    @partial(jax.jit, donate_argnums=donated)
    def step(state, shift, done):
        state, _ = descend(state, shift)
        return state | {"best": [jnp.where(n < done, 0, x) for n, x in enumerate(state["best"])]}

    def main():
        state = start(bests=12)
        for n in range(100):
            state = step(state, -9.0 if n == 60 else 1.0, n // 20)

    [finding] = nonfinite(recorded(main).diagnose())
    assert (finding.step, finding.location.line) == (60, marked_line(descend))


def test_a_skipped_step_beside_it_is_no_alarm():
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 5)

    @jax.jit
    def step(w, moments, best, shift):
        loss, slope = jax.value_and_grad(lambda w: jnp.sqrt((w**2).sum() + shift))(w)
        updates, moments = optimizer.update(slope, moments)
        return w + updates, moments, best, loss

    def main():
        w, best = jnp.ones(3), jnp.float32(jnp.inf)
        moments = optimizer.init(w)
        for n in range(100):
            w, moments, best, _ = step(w, moments, best, -9.0 if n == 10 else 1.0)

    recording = recorded(main)
    assert not alarms(recording.findings) and not alarms(recording.diagnose())


@pytest.mark.parametrize("replay", [False, True])
def test_an_overflow_that_a_where_lets_through_is_still_found(replay):
    grow = jax.jit(lambda x, is_on: jnp.where(is_on, jnp.exp(x), x))

    def main():
        for n in range(20):
            grow(jnp.float32(10 * n), True)

    recording = recorded(main)
    [finding] = nonfinite(recording.diagnose() if replay else recording.findings)
    assert (finding.severity, finding.step, finding.count) == ("warning", 9, 11)


def test_an_infinity_and_the_nans_after_it_are_counted_apart():
    ratio = jax.jit(lambda a, b: a / b)

    def main():
        for a, b in [(1.0, 1.0)] * 2 + [(1.0, 0.0)] * 3 + [(1.0, 1.0)] + [(0.0, 0.0)] * 5:
            ratio(a, b)

    counts = {x.cause: x.count for x in nonfinite(recorded(main).findings)}
    assert counts == {"infinity": 3, "nan": 5}


@donating_or_not
@pytest.mark.parametrize("shape", [(), (200,)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jitted"])
@pytest.mark.parametrize("failing", [None, 60])
def test_a_buffer_may_be_filled_with_nan_until_it_is_written(donated, shape, wrap, failing):
    @partial(jax.jit, donate_argnums=donated)
    def step(state, shift, n):
        state, loss = descend(state, shift)
        log = state["log"].at[n].set(loss) if shape else jnp.where(n > 80, loss, state["log"])
        return state | {"log": log}

    def main():
        state = wrap(lambda: start(0) | {"log": jnp.full(shape, jnp.nan, "float32")})()
        for n in range(100):
            state = step(state, -9.0 if n == failing else 1.0, n)

    recording = recorded(main)
    assert all(x.count <= 100 for x in recording.findings)
    assert failing or not alarms(recording.findings)
    found = [(x.severity, x.step, x.location.line) for x in nonfinite(recording.diagnose())]
    assert found == ([("error", failing, marked_line(descend))] if failing else [])


def test_a_donated_state_that_a_loop_spoils_is_an_error_at_first_sight():
    @partial(jax.jit, donate_argnums=0)
    def train(state):
        return jax.lax.fori_loop(0, 3, lambda _, x: descend(x, -9.0)[0], state)

    kept = []
    [finding] = nonfinite(recorded(lambda: kept.append(train(start(0)))).findings)
    assert finding.severity == "error"


@donating_or_not
@pytest.mark.parametrize("episodes", [lambda n: 0, lambda n: n % 7 == 6], ids=["none", "few"])
def test_a_metric_that_is_nan_for_want_of_data_hides_no_later_nan(donated, episodes):
    @partial(jax.jit, donate_argnums=donated)
    def step(state, shift, episodes):
        state, loss = descend(state, shift)
        return state, {"average": 3 * episodes / episodes, "loss": loss}

    def main():
        state = start(0)
        for n in range(100):
            state, _ = step(state, -9.0 if n == 60 else 1.0, float(episodes(n)))

    recording = recorded(main)
    for findings in (recording.findings, recording.diagnose()):
        [later] = [x for x in nonfinite(findings) if "loss" in x.title]
        assert (later.severity, later.step, later.count) == ("error", 60, 40)
    assert later.location.line == marked_line(descend)


def test_an_array_of_infinities_may_pass_through_a_donated_state():
    step, kept = jax.jit(descend, donate_argnums=0), []

    def main():
        state = start(0) | {"best": [jnp.full(3, -jnp.inf)]}
        for _ in range(10):
            state, _ = step(state, 1.0)
        kept.append(state)

    assert_nothing_is_said(main)


def test_a_skipped_step_is_not_blamed_for_the_nans_that_a_buffer_began_with():
    @jax.jit
    def step(state, shift):
        new, loss = descend(state, shift)
        new["log"] = state["log"].at[0].set(loss)
        return jax.tree.map(partial(jnp.where, jnp.isfinite(loss)), new, state)

    def main():
        state = start(0) | {"log": jnp.full(50, jnp.nan, "float32")}
        for shift in (-9.0, 1.0, 1.0, 1.0):
            state = step(state, shift)

    assert not nonfinite(recorded(main).diagnose())


def test_a_cast_that_overflows_in_a_donated_state_is_not_passed_over():
    narrow = jax.jit(lambda x: x.astype("float16").astype("float32"), donate_argnums=0)
    kept = []
    recording = recorded(lambda: kept.append(narrow(jnp.full(3, 1e6, "float32"))))
    assert nonfinite(recording.findings)
    assert [x.cause for x in alarms(nonfinite(recording.diagnose()))] == ["infinity"]
