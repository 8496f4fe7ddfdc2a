"""Many small arrays reach the host in a few transfers, with the bytes that each would have had."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import enable_x64

from jaxinspect.runtime import stacks

COUNT = 150


@pytest.fixture(autouse=True)
def long_run(monkeypatch):
    monkeypatch.setattr(stacks, "_SENT_BEFORE_COMPILING", 0)


def rows_of(dtype, shape=()):
    return (np.arange(COUNT * np.prod(shape, dtype=int)) % 7).reshape(COUNT, *shape).astype(dtype)


def has_rows(sent, rows):
    return b"".join(np.asarray(x).tobytes() for x in sent).startswith(rows.tobytes())


@pytest.mark.parametrize("shape", [(), (1,), (5,)])
@pytest.mark.parametrize("dtype", ["bool", "uint32", "int64", "bfloat16", "float32", "float64"])
def test_stacks_have_the_bytes_of_their_arrays(dtype, shape):
    rows = rows_of(jnp.dtype(dtype), shape)
    with enable_x64(True):
        alike = jax.device_put([*rows], jax.devices()[1])
    sent = stacks.send_stacked(alike)
    assert len(sent) == 3 and has_rows(sent, rows)


def test_arrays_that_cannot_be_stacked_go_one_by_one():
    first, second = jax.devices()[:2]
    both = jax.NamedSharding(jax.sharding.Mesh([first, second], "x"), jax.P())
    scalars = rows_of("float32")
    for rows, places in [
        (rows_of("complex64"), first),
        (rows_of("float32", (2, 3)), first),
        (scalars, both),
        (scalars, [first, second] * (COUNT // 2)),
        (scalars, [first, both] * (COUNT // 2)),
    ]:
        assert has_rows(stacks.send_stacked(jax.device_put([*rows], places)), rows)


def test_a_deleted_array_leaves_the_others_readable():
    alike = jax.device_put([*rows_of("float32")])
    alike[70].delete()
    sent = stacks.send_stacked(alike)
    assert [x.is_deleted() for x in sent].index(True) == 70 and sent[71] == 1


def test_the_program_that_stacks_is_not_seen_by_jit(caplog):
    alike = jax.device_put([*rows_of("float16", (11,))])
    with caplog.at_level(logging.WARNING), jax.log_compiles(), jax.transfer_guard("disallow"):
        assert len(stacks.send_stacked(alike)) == 3
    assert not caplog.records
