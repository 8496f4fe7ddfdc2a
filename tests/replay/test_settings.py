"""A run is examined under the mesh and the options that it had, whatever is set by then."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical
from jax.sharding import AxisType, Mesh

import jaxinspect as ji
from jaxinspect._jax import config

STEPS, BAD_STEP = 600, 590


def mesh_of(axis_type, size):
    return jax.set_mesh(Mesh(jax.devices()[:size], "data", axis_types=(axis_type,)))


SETTINGS = {
    "plain": nullcontext,
    "explicit": lambda: mesh_of(AxisType.Explicit, 2),
    "automatic": lambda: mesh_of(AxisType.Auto, 2),
    "another mesh": lambda: mesh_of(AxisType.Explicit, 1),
    "x64": lambda: config.enable_x64(True),
    "old threefry": lambda: jax.threefry_partitionable(False),
}
SPLITS = {"explicit": jax.sharding.reshard, "automatic": jax.lax.with_sharding_constraint}


def train(split):
    def loss(w, x, noise):
        h, _ = jax.lax.scan(lambda h, _: (jnp.tanh(h @ (w + noise)), None), x, length=3)
        h = jax.lax.cond(w[0, 0] > 9, jnp.exp, jnp.sin, h)
        return jnp.mean(h**2) + jnp.log(x[:, 0].max())

    def step(w, x, key):
        noise = jax.random.normal(key, w.shape, w.dtype)
        value, slope = jax.value_and_grad(loss)(w, split(x, jax.P("data")), noise / 100)
        return w - 0.1 * slope, value

    step, seen = jax.jit(step, donate_argnums=0), []
    w, x = jnp.eye(4, dtype="float32"), np.linspace(-1, 1, 32, dtype="float32").reshape(8, 4)
    for n in range(STEPS):
        seen.append((np.array(w), w.sharding))
        w, _ = step(w, -abs(x) if n == BAD_STEP else x, jax.random.key(n))
    return seen


@pytest.mark.parametrize(
    ("during", "afterwards"),
    [
        ("explicit", "plain"),
        ("explicit", "another mesh"),
        ("automatic", "another mesh"),
        ("plain", "explicit"),
        ("plain", "x64"),
        ("plain", "old threefry"),
        ("old threefry", "plain"),
    ],
)
def test_what_is_set_afterwards_changes_no_answer(during, afterwards):
    with SETTINGS[during]():
        noise = np.array(jax.random.normal(jax.random.key(500), (4, 4), "float32"))
        with ji.record() as recording:
            seen = train(SPLITS.get(during, lambda x, _: x))

    with SETTINGS[afterwards]():
        [finding] = [x for x in recording.diagnose() if x.is_at_least("warning")]
        assert (finding.step, finding.cause) == (BAD_STEP, "nan")
        assert "jnp.log" in finding.location.text

        program, (weights, sharding) = recording.program("step", step=500), seen[500]
        (w, *_), _ = program.arguments
        assert_identical(np.asarray(w), weights)
        assert w.sharding == sharding
        assert not program.compare("eager")

        debugger = program.debug()
        drawing = [x for x in debugger.graph.body.nodes if "random.normal" in x.location.text]
        np.testing.assert_allclose(debugger.value(drawing[-1].id), noise, rtol=1e-5)
        assert debugger.mismatches() == []
