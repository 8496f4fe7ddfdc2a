import gc
import os
import pickle
import pty
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import line_number

import jaxinspect as ji


def scaled(scale, offset=0.0):
    return jax.jit(lambda x: x * scale + offset)(jnp.ones(()))


def values(results):
    return [x.value for x in results]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_results_come_in_the_shape_of_the_tasks_and_a_task_overrides_what_is_shared():
    listed = ji.sweep(scaled, [{"scale": 2.0}, {"scale": 3.0, "offset": 0.0}], offset=10.0)
    assert isinstance(listed, list) and values(listed) == [12.0, 3.0]
    named = ji.sweep(scaled, {"z": {"scale": 1.0}, ("a", 1): {"scale": 5.0}})
    assert isinstance(named, dict) and list(named) == ["z", ("a", 1)]
    assert values(named.values()) == [1.0, 5.0]
    assert (ji.sweep(scaled, 0), ji.sweep(scaled, {}, wait=False).wait()) == ([], {})


@pytest.mark.parametrize(
    ("fn", "shared", "expected"),
    [
        (lambda rate, seed=9: (rate, seed), {"rate": 5}, [(5, 0), (5, 1)]),
        (lambda index, seed: (index, seed), {"seed": 7}, [(0, 7), (1, 7)]),
        (lambda rate, i: i, {"rate": 5}, [0, 1]),
        (lambda rate=5: rate, {}, [5, 5]),
    ],
)
def test_counted_tasks_get_their_number(fn, shared, expected):
    assert values(ji.sweep(fn, 2, **shared)) == expected


def test_each_task_has_its_own_recording_and_times():
    results = ji.sweep(lambda size: jax.jit(jnp.tanh)(np.ones(size)), [{"size": 31}, {"size": 37}])
    for result, size in zip(results, (31, 37), strict=True):
        (trace,) = result.recording.traces
        assert [x.shape for x in trace.arguments.values()] == [(size,)]
        assert "tanh" in [node.op for node in trace.graph.nodes]
        assert result.compile_s > 0 and result.run_s > 0


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("error", [ValueError("too \x1b[2J small"), SystemExit(3)])
def test_a_task_that_raises_fails_in_its_own_slot(error, timeout):
    def task(index):
        value = scaled(1.0 + index)
        if index == 1:
            raise error
        return value

    results = ji.sweep(task, 3, timeout=timeout)
    assert values(results) == [1.0, None, 3.0]
    assert [x.error for x in results] == [None, error, None]
    assert "raise error" in results[1].traceback and "attempt.py" not in results[1].traceback
    assert len(results[1].recording.traces) == 1
    assert "2 done · 1 failed" in str(results)
    assert "\x1b" not in f"{results}{results!r}{results[1]}"


def test_a_task_that_times_out_is_stopped_and_the_rest_run():
    stopped = threading.Event()

    def task(index):
        try:
            while index == 1:
                time.sleep(0.01)
        except BaseException:
            stopped.set()
            raise
        return index

    results = ji.sweep(task, 3, timeout=1.5)
    assert values(results) == [0, None, 2]
    assert isinstance(results[1].error, TimeoutError) and "1.5 s" in str(results[1].error)
    assert stopped.wait(30)


@pytest.mark.parametrize("timeout", [None, 60])
def test_an_interrupt_keeps_the_results_so_far(timeout, capsys, request):
    # A shell starts a background job with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def task(index):
        if index == 1:
            os.kill(os.getpid(), signal.SIGINT)
            until(lambda: False)
        return index

    results = ji.sweep(task, 3, timeout=timeout)
    assert values(results) == [0, None, None]
    assert isinstance(results[1].error, KeyboardInterrupt | CancelledError)
    assert "interrupted before this task began" in str(results[2].error)
    assert "1 done · 2 cancelled" in capsys.readouterr().err


def test_a_handle_gives_the_results_so_far_and_cancels():
    began = []

    def task(index):
        began.append(index)
        until(lambda: index == 0)
        return "first"

    handle = ji.sweep(task, 3, wait=False)
    until(lambda: began == [0, 1])
    assert values(handle.results()) == ["first"] and not handle.done()
    assert repr(handle) == "<Sweep of task: 3 tasks · 1 done · 1 running · 1 waiting>"
    with pytest.raises(TimeoutError, match="1 done"):
        handle.wait(0.01)
    handle.cancel()
    assert handle.done()
    assert [type(x.error) for x in handle.wait()] == [type(None), CancelledError, CancelledError]
    assert began == [0, 1]


def test_a_task_in_the_background_has_the_callers_options_and_not_its_later_work(x):
    began, go = threading.Event(), threading.Event()

    def task():
        began.set()
        go.wait(60)
        return jax.config.jax_default_matmul_precision

    with jax.default_matmul_precision("highest"):
        handle = ji.sweep(task, 1, wait=False)
    began.wait(60)
    jax.jit(lambda x: x + 1)(x)
    with ji.record() as own:
        jax.jit(lambda x: x + 2)(x)
    go.set()
    (result,) = handle.wait()
    assert result.value == "highest"
    assert (len(result.recording.traces), len(own.traces)) == (0, 1)


def test_a_nan_in_a_result_is_traced_to_its_line():
    @jax.jit
    def model(x):
        shifted = x - 2
        return jnp.log(shifted).sum()

    line = line_number(-2)
    healthy, broken = ji.sweep(lambda x: float(model(x)), [{"x": 3.0}, {"x": 1.0}])
    assert healthy.recording.findings == []
    (finding,) = broken.recording.findings
    assert (finding.kind, finding.location.line) == ("nonfinite", line)
    assert broken.error is None and finding.title in str(broken)


def test_a_nan_that_jax_did_not_make_is_a_finding_too():
    (result,) = ji.sweep(lambda: {"fine": 1.0, "score": [np.array([np.nan])]}, 1)
    (finding,) = result.recording.findings
    assert finding.kind == "nonfinite" and "value['score'][0]" in finding.message


def test_a_replay_must_be_asked_for_before_the_task_ends():
    with pytest.warns(UserWarning, match="diagnose=True"):
        assert ji.sweep(scaled, [{"scale": 1.0}])[0].recording.diagnose() == []
    (result,) = ji.sweep(scaled, [{"scale": 1.0}], diagnose=True)
    assert result.recording._log.is_diagnosed


@pytest.mark.parametrize("fails", [False, True])
def test_a_finished_task_keeps_no_array(fails):
    arrays = []

    def task():
        data = jnp.ones(1000)
        arrays.append(weakref.ref(data))
        total = float(jax.jit(lambda x: x.sum())(data))
        return total / (not fails)

    results = ji.sweep(task, 2)
    gc.collect()
    assert [x() for x in arrays] == [None, None]
    assert [bool(x.error) for x in results] == [fails, fails]


@pytest.mark.parametrize(
    "make", [lambda: {1: 0, "a": 0}, lambda: jax.random.key(0), lambda: np.array(["a"]), object]
)
def test_a_task_may_return_anything(make):
    results = ji.sweep(make, 1)
    assert results[0].error is None and "1 done" in str(results)


def test_a_fault_in_keeping_the_recording_does_not_cost_the_value(monkeypatch):
    monkeypatch.setattr("jaxinspect.storage.files.to_bytes", lambda _: 1 / 0)
    (result,) = ji.sweep(scaled, [{"scale": 2.0}])
    assert (result.value, result.error, result.recording) == (2.0, None, None)
    assert "ZeroDivisionError" in str(result)


def test_the_function_may_itself_be_jitted():
    assert ji.sweep(jax.jit(lambda x: x + 1), [{"x": np.ones(())}])[0].value == 2


def test_results_can_be_pickled():
    results = ji.sweep(scaled, {"a": {"scale": 2.0}})
    assert results["a"].recording.traces
    copy = pickle.loads(pickle.dumps(results))["a"]
    assert copy.value == 2.0 and len(copy.recording.traces) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": 3}, "fn is 3. Pass the function"),
        ({"tasks": -1}, "tasks is -1. Pass a count"),
        ({"tasks": "abc"}, "tasks is 'abc'"),
        ({"tasks": [{}, 0.1]}, r"tasks\[1\] is 0.1. Each task is a dict"),
        ({"tasks": {"rate": [1, 2]}}, r"tasks\['rate'\] is \[1, 2\]"),
        ({"engine": "dask"}, "engine is 'dask'. Choose 'local' or 'ray'"),
        ({"timeout": 0}, "timeout is 0"),
        ({"num_cpus": 0.5}, "num_cpus is 0.5"),
    ],
)
def test_bad_input_is_refused_before_any_task_runs(arguments, message):
    with pytest.raises((TypeError, ValueError), match=rf"At test_local.py:\d+: {message}"):
        ji.sweep(**{"fn": pytest.fail, "tasks": 1} | arguments)


def test_a_missing_ray_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "jaxinspect.extras.sweeps.cluster", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'jaxinspect\[ray\]'"):
        ji.sweep(scaled, 1, engine="ray")


def test_a_terminal_gets_a_bar_and_piped_output_stays_as_it_was():
    pytest.importorskip("rich")
    script = "import jaxinspect as ji; ji.sweep(lambda index: print(index), 3)"
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # How Linux ends it.
            while chunk := terminal.read(4096):
                shown += chunk
        assert process.stdout.read() == b"0\n1\n2\n"
    assert "━" in shown.decode() and "3 tasks · 3 done" in shown.decode()
