import os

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
def mesh():
    return jax.make_mesh(
        (2,), ("i",), devices=jax.devices("cpu"), axis_types=(jax.sharding.AxisType.Auto,)
    )
