"""A NaN behind a mutable array that was made outside jit."""

import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diagnosing import assert_silent, found, marked_line, recorded

from jaxinspect._jax.shims import new_ref
from jaxinspect.hooks import events


def length(weights, x):
    return jnp.sqrt(((weights * x) ** 2).sum())  # <- here


def descend(weights, x):
    loss, slope = jax.value_and_grad(length)(weights[...], x)
    weights[...] -= 1e-3 * slope
    return loss


def train(step, weights, bad_step):
    for number in range(300):
        step(np.full(3, number != bad_step, np.float32))
        if number % 70 == 0:
            weights[...] = weights[...] * 1.5


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_late_nan_that_a_gradient_leaves_in_the_weights(is_captured):
    weights, jitted = new_ref(jnp.ones(3)), jax.jit(descend)
    step = jax.jit(lambda x: descend(weights, x)) if is_captured else lambda x: jitted(weights, x)
    recording = recorded(lambda: train(step, weights, 210))
    weights[...] = jnp.arange(3.0)
    [finding] = recording.diagnose()
    assert (finding.location.line, finding.step) == (marked_line(length), 210), str(finding)
    assert finding.phase == "backward" and finding.message.endswith("at step 211.")
    assert weights[...].tolist() == [0, 1, 2]


@pytest.mark.usefixtures("frequent_checkpoints")
def test_any_step_gets_arrays_that_hold_what_they_did(tmp_path):
    weights, jitted, held = new_ref(jnp.ones(3)), jax.jit(descend), []

    def step(x):
        held.append(weights[...].tolist())
        jitted(weights, x)

    recording = recorded(lambda: train(step, weights, 210))
    for number in (0, 71, 150, 210):
        (given, _), _ = recording.program("descend", step=number).arguments
        assert given is not weights and given[...].tolist() == held[number]
    script = runpy.run_path(recording.program("descend", step=210).export(tmp_path))
    results = script["main"](script["load"]())
    assert results["result"] == 0 and np.isnan(results["weights"]).all()


def test_what_a_captured_array_held_is_not_exported(tmp_path):
    weights = new_ref(jnp.ones(3))
    recording = recorded(lambda: jax.jit(lambda x: descend(weights, x))(jnp.ones(3)))
    with pytest.raises(ValueError, match="a mutable array that it captures"):
        recording.program("<lambda>").export(tmp_path)


def test_a_mutable_array_of_its_own_is_exported(tmp_path):
    def step(x):
        total = new_ref(x)
        total[...] += 2 * x
        return jnp.log(total[...] - 4)

    script = recorded(lambda: jax.jit(step)(jnp.arange(3.0))).program("step").export(tmp_path)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert "NaN" in done.stdout and "Traceback" not in done.stderr


def test_watching_changes_no_contents():
    plain, watched = new_ref(jnp.ones(3)), new_ref(jnp.ones(3))
    step = jax.jit(descend)
    train(lambda x: step(plain, x), plain, None)
    assert_silent(lambda: train(lambda x: step(watched, x), watched, None))
    assert watched[...].tolist() == plain[...].tolist()


def test_an_array_that_stays_bad_is_searched_without_another_write():
    total, calls = new_ref(jnp.full(5000, 20.5)), new_ref(jnp.zeros(()))

    @jax.jit
    def step():
        calls[...] += 1
        total[...] += -1 + 0 * jnp.log(total[...])  # <- here
        return total[...]

    found(lambda: [step() for _ in range(200)].clear(), "nonfinite", "log(-0.5)", "step 21 ")
    assert calls[...] == 200


def test_a_nan_that_is_written_outside_jit():
    def main():
        buffer, mean = new_ref(jnp.ones(4)), jax.jit(lambda buffer: buffer[...].mean())
        for number in range(9):
            buffer[number % 4] = jnp.log(np.float32(5.5 - number))  # <- here
            mean(buffer)

    found(main, "nonfinite", "log(-0.5)", "at step 6")


def test_a_nan_that_is_stored_and_masked_is_no_fault():
    def main():
        ratios = new_ref(jnp.ones(3))
        ratios[...] = jnp.arange(3.0) / jnp.arange(3.0)
        return jax.jit(lambda x: jnp.nansum(x[...]))(ratios), jnp.nansum(ratios[...])

    assert_silent(main)


def ahead_of_time(lower, level):
    lower.lower(level).compile()(level)


def unrecorded(lower, level):
    with events.unrecorded():
        lower(level)


@pytest.mark.parametrize("write", [ahead_of_time, unrecorded])
def test_a_write_that_the_log_cannot_repeat_is_not_missed(write):
    @jax.jit
    def lower(level):
        level[...] -= 7

    def main():
        level, read = new_ref(jnp.float32(3)), jax.jit(lambda x: jnp.sqrt(x[...]))  # <- here
        read(level)
        write(lower, level)
        read(level)

    [finding] = [x for x in recorded(main).diagnose() if "sqrt(-4)" in x.message]
    assert (finding.location.line, finding.step) == (marked_line(main), 1)


def test_a_callback_is_not_run_again_to_reach_the_contents():
    calls = []

    def drop():
        calls.append(1)
        return np.float32(1)

    @jax.jit
    def step(level):
        level[...] -= jax.experimental.io_callback(drop, jax.ShapeDtypeStruct((), "float32"))
        return jnp.sqrt(level[...])

    level = new_ref(jnp.float32(2.5))
    seen, note = recorded(lambda: [step(level) for _ in range(4)]).diagnose()[:2]
    assert (seen.kind, seen.step, len(calls)) == ("nonfinite", 2, 4)
    assert "the callback drop" in note.message
