import itertools
import os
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
    monkeypatch.setattr("jaxinspect.capture.call_log._INTERVAL_PER_CHECKPOINT", 0)


@pytest.fixture
def mesh():
    return jax.make_mesh(
        (2,), ("i",), devices=jax.devices("cpu"), axis_types=(jax.sharding.AxisType.Auto,)
    )
