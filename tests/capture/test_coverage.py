"""Every call's scalars are read, and what was not looked at is said."""

import functools
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinspect as ji
from jaxinspect.checks.bloat import Bloat
from jaxinspect.cli.main import main


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_single_bad_calls_among_thousands_of_quick_ones_are_counted(shape, dtype):
    log, good, bad = jax.jit(lambda x: jnp.log(x)), *(jnp.full(shape, x, dtype) for x in (1, -1))
    with ji.record() as recording:
        for number in range(3000):
            log(bad if number in range(1500, 2500, 50) else good)
    [finding] = recording.diagnose()
    assert (finding.step, finding.count, finding.is_lower_bound) == (1500, 20, False)
    assert recording.unchecked == {"the precision of": 2997}


def test_scalars_that_the_next_call_donates_are_read():
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        return {"count": state["count"] + 1, "last": jnp.sqrt(x)}

    state = {"count": jnp.int32(0), "last": jnp.float32(0)}
    with ji.record() as recording:
        for number in range(500):
            state = step(state, np.float32(-1 if number == 300 else number))
    assert recording.history("step").results["result['count']"].tolist() == [*range(1, 501)]
    assert [(x.step, x.count) for x in recording.diagnose()] == [(300, 1)]


@pytest.mark.usefixtures("frequent_checkpoints")
@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_nan_in_a_donated_state_with_no_scalar_is_traced_to_its_step(is_dropped):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        return state + jnp.log(x)

    state = jnp.zeros(2**15)
    with ji.record() as recording:
        for number in range(300):
            state = step(state, np.float32(-1 if number == 123 else 2))
    if is_dropped:
        state.delete()
    [finding] = recording.diagnose()
    assert (finding.step, finding.is_lower_bound) == (123, True)
    assert "`log`" in finding.message


@pytest.mark.usefixtures("frequent_checkpoints")
def test_a_nan_that_the_state_carries_long_before_the_loss_shows_it():
    @functools.partial(jax.jit, donate_argnums=0)
    def step(table, written, x, read):
        return table.at[written].set(jnp.sqrt(x)), table[read]

    table = jnp.zeros(2**19)
    with ji.record() as recording:
        for number in range(400):
            table, _ = step(table, number, -1.0 if number == 50 else 1.0, 50 * (number == 350))
    assert (recording.findings[0].step, recording.diagnose()[0].step) == (350, 50)


def test_what_went_unchecked_is_counted_beside_no_findings(tmp_path):
    step = jax.jit(lambda table, row: table.at[row].add(1), donate_argnums=0)
    table = jnp.zeros(1000)
    with ji.record() as recording:
        for number in range(1000):
            table = step(table, number)
    expected = "No findings before diagnose(). Not checked: the array results of 999 calls."
    assert str(recording.findings) == expected
    assert re.match("No findings. Not checked: .*the indices in", str(recording.diagnose()))
    assert 0 < recording.unchecked["the indices in"] < 1000
    recording.save(tmp_path / "run.jir")
    assert str(ji.load(tmp_path / "run.jir").findings) == str(recording.findings)


KEY, OUTSIDE = jax.random.key(0), np.array([999])
FAULTS = {
    "key-reuse": lambda w, key, _: w + jax.random.normal(key, w.shape) + jax.random.uniform(key),
    "out-of-bounds": lambda w, _, rows: w + w[rows],
}
UNCHECKED = {"key-reuse": "the random keys in", "out-of-bounds": "the indices in"}


@pytest.mark.parametrize("kind", FAULTS)
def test_code_that_only_a_later_executable_has_is_checked(kind):
    @functools.partial(jax.jit, static_argnames="is_faulty")
    def step(w, key, rows, is_faulty):
        return jnp.tanh(FAULTS[kind](w, key, rows) if is_faulty else w)

    w = jnp.ones((256, 256))
    with ji.record() as recording:
        for number in range(600):
            w = step(w, KEY, OUTSIDE, 300 <= number < 310)
    [finding] = recording.diagnose()
    assert finding.kind == kind and finding.is_lower_bound
    assert recording.unchecked[UNCHECKED[kind]] == 9


@pytest.mark.parametrize(("kind", "count"), [("key-reuse", 2), ("out-of-bounds", 1)])
@pytest.mark.parametrize("when", [0, 300])
def test_operations_outside_jit_are_either_checked_or_counted(kind, count, when):
    w, rows = jnp.ones((256, 256)), jnp.asarray(OUTSIDE)
    with ji.record() as recording:
        for number in range(600):
            w = jnp.tanh(FAULTS[kind](w, KEY, rows) if number == when else w)
    kinds = [x.kind for x in recording.diagnose() if x.severity != "note"]
    assert (kinds, recording.unchecked.get(UNCHECKED[kind])) == (
        ([], count) if when else ([kind], None)
    )


@pytest.mark.parametrize(
    "name",
    ["lost_update_at_set_discarded", "precision_integer_power_wraps", "key_reuse_two_layers"],
)
def test_a_case_in_the_midst_of_a_long_run_is_found_as_it_is_alone(name):
    def train():
        w = jnp.ones((128, 128))
        for _ in range(300):
            w = step(w) * 1.0

    def found(*parts):
        with ji.record() as recording:
            for part in parts:
                part()
        return [(x.kind, x.location) for x in recording.diagnose() if x.severity != "note"]

    step = jax.jit(lambda w: jnp.tanh(w))
    case = runpy.run_path(str(Path(__file__).parents[1] / "cases" / f"{name}.py"))["main"]
    assert found(train, case, train) == found(case) != []


def test_a_nan_in_a_gradient_outside_jit_that_is_too_large_to_keep_is_reported():
    def loss(w, shift):
        return jnp.log(jnp.tanh(w) + shift).mean()

    with ji.record(max_bytes=2**22) as recording:
        for shift in (1.0, 1.0, -1.0):
            jax.value_and_grad(loss)(jnp.ones(2**18), shift)
    [finding] = recording.diagnose()
    assert (finding.severity, finding.step) == ("error", 2)
    found = eval(finding.remedy.split("`")[1], {"recording": recording})
    assert found[0].location.function == "loss" and "`log`" in found[0].message


@pytest.mark.parametrize("function", [jnp.sqrt, jax.grad(lambda x: jnp.sqrt(x).sum())])
def test_results_outside_jit_that_are_too_large_to_read_are_counted(function):
    x = jnp.ones(2**19)
    with ji.record() as recording:
        for _ in range(100):
            function(x).block_until_ready()
    assert recording.unchecked["the array results of"]


def test_small_results_outside_jit_are_read_from_an_accelerator_too(monkeypatch):
    monkeypatch.setattr("jaxinspect.recorder.scans.is_on_host", lambda _: False)
    good, bad = jnp.ones(2), -jnp.ones(2)
    with ji.record() as recording:
        for number in range(8000):
            jnp.sqrt(bad if number == 5000 else good)  # <- here
    assert recording.diagnose()[0].location.text.endswith("# <- here")


@pytest.mark.parametrize("shape", [(), (3,), (300,)])
def test_a_program_says_that_the_result_of_a_callback_was_not_checked(shape):
    program = ji.inspect(lambda x: jax.pure_callback(np.log, x, -x), jnp.ones(shape))
    assert re.match(
        r"No findings. Not checked: the (array )?results of 1 call", str(program.diagnose())
    )
    assert str(ji.inspect(jnp.sin, jnp.ones(shape)).diagnose()) == "No findings."


def test_with_no_budget_every_call_is_unchecked():
    with ji.record(max_bytes=0) as recording:
        for _ in range(3):
            jax.jit(lambda x: x / x)(0.0), jax.grad(lambda x: x / x)(0.0)
    assert recording.unchecked == {"the results of": 6}


def test_a_count_over_the_kept_calls_is_marked_as_a_lower_bound():
    read, table = jax.jit(lambda table, row: table[row]), jnp.zeros(3)
    with ji.record() as recording:
        for _ in range(2000):
            read(table, 5)
    [finding] = recording.diagnose()
    assert finding.is_lower_bound and f"(at least ×{finding.count})" in str(finding)


def test_a_check_that_lacks_host_memory_is_counted_as_not_done(monkeypatch):
    monkeypatch.setattr(Bloat, "findings", lambda _: np.empty(2**60, np.uint8))
    with ji.record() as recording:
        jax.jit(jnp.sin)(1.0)
    assert recording.findings == []
    assert recording.unchecked["bloat faults, for lack of memory, in"] == 1


@pytest.fixture
def crashing_check(monkeypatch):
    monkeypatch.setattr(Bloat, "findings", lambda _: 1 / 0)


@pytest.mark.usefixtures("crashing_check")
def test_a_crashed_check_warns_with_its_traceback_and_fails_a_guard():
    with (
        pytest.warns(RuntimeWarning, match=r"(?s)bloat check crashed.*Traceback.*ZeroDivision"),
        pytest.raises(AssertionError, match="Internal error in jaxinspect's bloat check"),
        ji.expect(fail_on="error"),
    ):
        jax.jit(jnp.sin)(1.0)


@pytest.mark.usefixtures("crashing_check")
def test_a_crashed_check_fails_the_command_line(tmp_path):
    with ji.record() as recording:
        jax.jit(jnp.sin)(1.0)
    with pytest.warns(RuntimeWarning):
        recording.save(tmp_path / "run.jir")
    assert main(["show", "--fail-on", "error", str(tmp_path / "run.jir")]) == 1


def test_the_calls_of_pmap_are_checked_or_counted():
    log = jax.pmap(lambda x: jnp.log(x))
    with ji.record() as recording:
        for number in range(5):
            log(np.full(2, 3.5 - number))
    if jax.__version_info__ < (0, 8):  # There it does not go through jit.
        assert recording.unchecked == {"the results of": 5}
    else:
        assert recording.diagnose()[0].step == 4
        assert recording.unchecked == {"the precision of": 3}


def from_the_host(put, **limits):
    memory = np.empty(300 * 300 + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # On the CPU, JAX shares a buffer that is so aligned.
    buffer = memory[start : start + 300 * 300].reshape(300, 300)
    with ji.record(**limits) as recording:
        for number in range(12):
            buffer[:] = -1 if number == 8 else number + 1
            jnp.sqrt(put(buffer)).at[0].set(1).sum().block_until_ready()  # <- here
    return recording.diagnose()


PUTS = [jnp.asarray, jnp.array, jax.device_put, np.asarray, lambda x: jnp.asarray(x.T)]
PUTS += [lambda x: jax.pure_callback(np.copy, jax.ShapeDtypeStruct(x.shape, x.dtype), x)]


@pytest.mark.parametrize("put", PUTS)
def test_one_bad_batch_from_a_large_numpy_buffer_in_a_loop_of_one_line(put):
    [finding] = from_the_host(put)
    assert "sqrt(-1)" in finding.message and finding.location.text.endswith("# <- here")


@pytest.mark.parametrize("put", PUTS)
@pytest.mark.parametrize("max_bytes", [2**21, 2**22, 2**23])
def test_a_numpy_batch_that_there_was_no_room_for_is_counted(put, max_bytes):
    findings = from_the_host(put, max_bytes=max_bytes, max_disk_bytes=0)
    assert "Not checked" in str(findings)
    assert all(x.kind == "nonfinite" for x in findings)
    assert all("sqrt(-1)" in x.message for x in findings if "sqrt(" in x.message)


@pytest.mark.parametrize("bad", [0, 1, 2, 30])
def test_one_bad_result_of_a_single_operation_in_a_loop(bad):
    numbers = [jnp.float32(-1 if n == bad else 1) for n in range(60)]
    jnp.log.clear_cache()  # The first calls are then each dispatched in another way.
    with ji.record() as recording:
        for x in numbers:
            jnp.log(x)  # <- here
    [finding] = recording.diagnose()
    assert "log(-1)" in finding.message and finding.location.text.endswith("# <- here")
