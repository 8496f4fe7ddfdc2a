"""Sweeps that join a Ray which was running before them. `test_ray.py` runs this file."""

import os
import signal
import threading
import time
from concurrent.futures import CancelledError

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
import ray
from helpers import enable_x64
from IPython.core.interactiveshell import InteractiveShell
from isolating import assert_isolated

import jaxinspect as ji
from jaxinspect.extras.sweeps.cluster import gpu_share
from jaxinspect.extras.sweeps.worker import Job

NOTEBOOK = """\
import jax, jax.numpy as jnp, jaxinspect as ji

@jax.jit
def model(x):
    return jnp.log(x).sum()

def task(x):
    return model(x), jnp.ones(1).dtype, jax.config.jax_default_matmul_precision
"""


@pytest.fixture(scope="module", autouse=True)
def cluster():
    assert_isolated()
    ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False)  # The GPU is only a count.
    yield
    assert ray.is_initialized()
    ray.shutdown()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_notebooks_function_runs_with_its_source_and_jax_s_options():
    shell = InteractiveShell.instance()
    shell.run_cell(NOTEBOOK, store_history=True)
    tasks = {"fine": {}, "negative": {"x": -np.ones(2)}}
    with enable_x64(True), jax.default_matmul_precision("highest"):
        x = jnp.array([1 + 1e-12])
        results = ji.sweep(shell.user_ns["task"], tasks, "ray", num_cpus=1, x=x)
    assert list(results) == ["fine", "negative"]
    value, dtype, precision = results["fine"].value
    assert (value.dtype, dtype, precision) == (np.float64, np.float64, "highest")
    assert float(value) == pytest.approx(1e-12, rel=1e-3, abs=0)
    called_at = results["fine"].recording.traces[0].location
    assert str(called_at) == "In[1]:8" and called_at.text.startswith("return model(x)")
    (finding,) = results["negative"].recording.findings
    assert (finding.kind, finding.location.text) == ("nonfinite", "return jnp.log(x).sum()")


def test_each_fault_stays_in_its_slot():
    class Picky(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def task(how):
        if how == "raises":
            raise Picky(1, 2)
        if how == "branches":
            jax.jit(lambda x: x if x else -x)(1.0)
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        return threading.Lock() if how == "returns a lock" else how

    hows = ["first", "raises", "branches", "returns a lock", threading.Lock(), "dies", "last"]
    results = ji.sweep(task, [{"how": how} for how in hows], "ray", num_cpus=1)
    assert [x.value for x in results] == ["first", *[None] * 5, "last"]
    _, raised, branched, returned, given, died, _ = results
    assert isinstance(raised.error, Picky) and str(raised.error) == "1 and 2"
    assert "raise Picky(1, 2)" in raised.traceback
    assert isinstance(branched.error, jax.errors.TracerBoolConversionError)
    assert branched.recording.findings[0].kind == "trace-error"
    assert "could not be sent back" in str(returned.error) and returned.recording is not None
    assert "arguments cannot be sent" in str(given.error)
    assert "lost its worker" in str(died.error) and died.recording is None


def test_results_keep_their_order_and_a_timeout_kills_only_its_own_worker(tmp_path):
    def task(index):
        (tmp_path / str(index)).write_text(str(os.getpid()))
        time.sleep(600 * (index == 0))
        return index

    results = ji.sweep(task, 4, "ray", timeout=4)
    assert [x.value for x in results] == [None, 1, 2, 3]
    assert isinstance(results[0].error, TimeoutError)
    until(lambda: not psutil.pid_exists(int((tmp_path / "0").read_text())))


def test_a_handle_shows_live_losses_and_cancels():
    tasks = [{"steps": 3, "colour": "red"}, {"steps": 10**9}, {}]
    shared = {"cost_fn": lambda x: x**2, "factory": lambda: 1.0}
    with pytest.warns(UserWarning, match=r"At on_users_ray.py:\d+: .* takes 'colour'"):
        handle = ji.sweep(ji.train, tasks, "ray", wait=False, num_cpus=1, **shared)
        assert handle.results() == []
        until(lambda: len(handle._sweep.slots[1].losses) > 10)
    assert [len(x.value.history) for x in handle.results()] == [3]
    assert "1 done · 1 running · 1 waiting" in str(handle)
    handle.cancel()
    assert [type(x.error) for x in handle.wait()] == [type(None), CancelledError, CancelledError]
    until(lambda: ray.available_resources().get("CPU") == 2)


def test_a_task_that_asked_for_a_gpu_does_not_run_on_the_cpu(tmp_path):
    with pytest.raises(RuntimeError, match=r"At on_users_ray.py:\d+: .* sees only the CPU"):
        ji.sweep(lambda: (tmp_path / "ran").touch(), 2, "ray", num_gpus=1)
    assert not (tmp_path / "ran").exists()


def test_a_cluster_that_may_grow_is_waited_for_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(ray._private.worker.global_worker.node, "head", False)
    monkeypatch.setattr("jaxinspect.extras.sweeps.pool._WARN_AFTER_S", 0.2)
    monkeypatch.setattr("jaxinspect.extras.sweeps.pool._GIVE_UP_AFTER_S", 1)
    needs = "Each needs 1 CPU and 2 GPUs on one node"
    with pytest.warns(UserWarning, match=needs), pytest.raises(RuntimeError, match=needs):
        ji.sweep(print, 1, "ray", num_cpus=1, num_gpus=2)


def test_gpus_are_shared_out_whatever_platform_the_caller_chose(monkeypatch):
    def task():
        share = ray.get_runtime_context().get_assigned_resources()["GPU"]
        return share, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], jax.config.jax_platforms

    def on_any_device(environment, *rest):
        return Job(environment | {"JAX_PLATFORMS": "cpu"}, *rest[:-1], needs_gpu=False)

    monkeypatch.setattr("jaxinspect.extras.sweeps.cluster.Job", on_any_device)
    assert ji.sweep(task, 1, "ray", num_cpus=2, num_gpus=1)[0].value == (0.5, "false", None)
    assert ji.sweep(task, 1, "ray", num_gpus=1)[0].value == (1, "false", None)
    with pytest.raises(ValueError, match="num_gpus is 2, but Ray has 1"):
        ji.sweep(task, 1, "ray", num_gpus=2)
    shares = [gpu_share(*x) for x in [(0, 4), (8, 3), (4, 4), (2, 3), (1, 3)]]
    assert shares == [0, 2, 1, 0.5, 0.3333]


def test_work_that_cannot_reach_a_worker_is_refused():
    class Unopenable:
        def __reduce__(self):
            return __import__, ("only_on_the_driver",)

    with pytest.raises(TypeError, match="cannot be sent to Ray's workers"):
        ji.sweep(print, 1, "ray", lock=threading.Lock())
    with pytest.raises(RuntimeError, match=r"could not load the task.*only_on_the_driver"):
        ji.sweep(print, 50, "ray", num_cpus=1, thing=Unopenable())
