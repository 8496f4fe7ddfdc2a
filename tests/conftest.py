import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
from hypothesis import HealthCheck, settings

if "JAX_NUM_CPU_DEVICES" not in os.environ:
    jax.config.update("jax_num_cpu_devices", 2)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

# The quick tier: the files of each layer that take seconds, and the diagnosis cases.
QUICK = """
    _jax/test_gate checks/test_cases checks/test_diagnosis checks/test_trace_error cli/test_commands
    codegen/test_source_reading compare/test_alignment compare/test_differences compiled/test_hlo
    compiled/test_stopwatch execute/test_debugger extras/calls/test_values hooks/test_patches
    jaxpr/test_bodies jaxpr/test_dataflow jaxpr/test_interpreter jaxpr/test_rewriter
    graph/test_instances recorder/test_caches recorder/test_callbacks recorder/test_traces
    render/test_grouping render/test_pictures replay/test_steps storage/test_formats
    transforms/test_single_device capture/test_coverage test_interface test_layers test_magic
    test_panel_steps test_program
"""


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    quick = {Path(__file__).parent / f"{name}.py" for name in QUICK.split()}
    assert all(path.exists() for path in quick)
    for item in items:
        if item.path in quick:
            item.add_marker("quick")


@pytest.fixture(autouse=True, scope="session")
def _no_notes_from_the_clock():
    """A slow machine must not add a finding to any test. `timed_notes` lets them through."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxinspect.checks.speed.costs.LEAST_SECONDS", float("inf"))
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_diagnosis_runs_out_of_time():
    """Nor must it take one away. The tests of that limit set their own clock."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxinspect.execute.allowance.GRACE_SECONDS", float("inf"))
        yield


@pytest.fixture
def timed_notes(monkeypatch):
    monkeypatch.setattr("jaxinspect.checks.speed.costs.LEAST_SECONDS", 0.1)


@pytest.fixture
def x():
    return jax.numpy.linspace(0.5, 2.0, 4)


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    """A checkpoint at every tenth reading of the log's clock, however fast the machine is."""
    ticks = itertools.count()
    clock = SimpleNamespace(perf_counter=lambda: next(ticks) / 10)
    monkeypatch.setattr("jaxinspect.capture.call_log.time", clock)
    monkeypatch.setattr("jaxinspect.recorder.call_buffer.time", clock)
    monkeypatch.setattr("jaxinspect.capture.schedule._INTERVAL_PER_CHECKPOINT", 0)


@pytest.fixture
def mesh():
    return jax.make_mesh(
        (2,), ("i",), devices=jax.devices("cpu"), axis_types=(jax.sharding.AxisType.Auto,)
    )
