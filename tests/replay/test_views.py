"""On the CPU, NumPy's view of an array keeps it, or some of its shards, from being donated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinspect as ji

STEPS = 40


def weights(dtype, spec):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    return jax.device_put(
        jnp.ones(8, dtype), None if spec is None else jax.NamedSharding(mesh, spec)
    )


def step(w, x):
    loss = jnp.log(x).sum()
    return w + 1, loss


@pytest.mark.parametrize("spec", [jax.P(), jax.P("data")], ids=["replicated", "split"])
def test_a_view_of_one_shard_hides_no_nan(spec):
    w, views, donating = weights("float32", spec), [], jax.jit(step, donate_argnums=0)
    with ji.record() as recording:
        for number in range(STEPS):
            views.append((w, np.asarray(w.addressable_shards[0].data)))
            w, _ = donating(w, np.float32([1, -1 if number == 30 else 2]))

    [finding] = [x for x in recording.diagnose() if x.kind == "nonfinite" and x.severity != "note"]
    assert (finding.step, finding.location.text) == (30, "loss = jnp.log(x).sum()")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("spec", [None, jax.P(), jax.P("data")], ids=["one", "replicated", "split"])
def test_what_the_recording_has_read_is_donated_all_the_same(dtype, spec):
    w, donating = weights(dtype, spec), jax.jit(step, donate_argnums=0)
    addresses = set()
    with ji.record() as recording:
        log = recording._live.runs.call_buffer.log
        for _ in range(STEPS):
            log.due = 0
            w, _ = jax.block_until_ready(donating(w, np.float32([1, 2])))
            addresses.add(tuple(x.data.unsafe_buffer_pointer() for x in w.addressable_shards))
    assert len(log.intervals) > 2 and len(addresses) == 1
