"""What a recording keeps stays within its budgets, private, and harmless to the run."""

import errno
import gc
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical
from hypothesis import given
from hypothesis import strategies as st
from workloads import trainer

import jaxinspect as ji
from jaxinspect.capture.spill import SpillFile
from jaxinspect.capture.store import Store
from jaxinspect.execute.runs import NotReplayableError
from jaxinspect.runtime import arrays

MIB = 2**20
pytestmark = pytest.mark.usefixtures("frequent_checkpoints")


def train(steps, empty_at=None, **limits):
    """Its state is 0.8 MB, and each batch 32 kB."""
    state = trainer.start(128)
    with ji.record(**limits) as recording:
        result = trainer.run(trainer.train_step, state, steps, empty_at)
    return recording, result


def store_of(recording):
    return recording._live.runs.call_buffer.log.store


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 40)), max_size=60))
def test_the_store_returns_each_blob_and_reuses_the_room_of_dropped_ones(actions):
    store, held = Store(30_000, 20_000), {}
    for number, (size, dropped) in enumerate(actions):
        held.pop(dropped, None)
        data = np.random.default_rng(number).integers(256, size=size * 5, dtype=np.uint8)
        if blob := store.put(data):
            held[number] = blob, data
        assert store.memory_used <= 30_000 and store.file_bytes <= 20_000
    assert all(np.array_equal(blob.read(), data) for blob, data in held.values())
    held.clear()
    blob = None
    assert store.put(np.zeros(20_000, np.uint8)) and store.put(np.zeros(20_000, np.uint8))


def test_old_checkpoints_are_thinned_and_every_step_stays_in_reach():
    recording, _ = train(300)
    assert len(recording._live.runs.call_buffer.log.intervals) == 16
    (state, _), _ = recording.program("train_step", step=101).arguments
    assert_identical(state, trainer.run(trainer.train_step, trainer.start(128), 101)[0])


def test_past_the_budgets_the_way_to_the_first_nan_stays_and_an_error_names_the_rest():
    recording, _ = train(400, 100, max_bytes=4 * MIB, max_disk_bytes=8 * MIB)
    assert os.fstat(store_of(recording)._file._file.fileno()).st_size <= 8 * MIB
    assert store_of(recording).memory_used <= 2 * MIB
    [finding] = recording.diagnose()
    assert (finding.step, finding.location.function) == (100, "loss")

    with pytest.raises(NotReplayableError, match="step 200 is out of reach") as caught:
        recording.program("train_step", step=200)
    named = re.search(
        r"in reach are (.*?)\. To reach more, raise max_disk_bytes", str(caught.value)
    )
    spans = [[*map(int, x.split(" to "))] for x in named[1].split(", ")]
    assert any(x[0] <= 100 <= x[-1] for x in spans) and spans[-1][-1] == 399
    for span in spans:
        for step in (span[0], span[-1]):
            (_, batch), _ = recording.program("train_step", step=step).arguments
            assert_identical(batch, trainer.batch(128, step, step == 100))
    with pytest.raises(NotReplayableError):
        recording.program("train_step", step=spans[-1][0] - 1)


@pytest.mark.parametrize("fault", ["unwritable", "full", "nearly full"])
def test_a_bad_disk_costs_one_note_and_not_the_run(fault, monkeypatch, tmp_path):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "unwritable":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    elif fault == "full":
        monkeypatch.setattr(SpillFile, "_write_cached", no_space)
        monkeypatch.setattr(os, "pwrite", no_space)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500 * MIB))
    recording, result = train(150, 145, max_bytes=12 * MIB)
    assert_identical(result, trainer.run(trainer.train_step, trainer.start(128), 150, 145))
    error, note = recording.diagnose()
    assert (error.step, error.location.function) == (145, "loss")
    assert (note.kind, note.severity) == ("replay", "note") and "TMPDIR" in note.remedy


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_checkpoints_are_private_and_vanish_with_a_killed_process(tmp_path):
    script = (
        "import jax, numpy as np, jaxinspect as ji\n"
        "with ji.record(max_bytes=2**20):\n"
        "    jax.jit(lambda x: x + 1)(np.ones(2**20, 'float32'))\n"
        "    print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as child:
        child.stdout.readline()
        opened = [f"/proc/{child.pid}/fd/{x}" for x in os.listdir(f"/proc/{child.pid}/fd")]
        found = (os.stat(x) for x in opened if os.readlink(x).startswith(str(tmp_path)))
        [status] = {x.st_ino: x for x in found}.values()
        child.send_signal(signal.SIGKILL)
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)
    assert 4 * MIB - 2**15 <= status.st_size <= 4 * MIB  # Two blocks may still be in memory.
    assert not [*tmp_path.iterdir()]


def test_a_saved_recording_holds_no_checkpoint(tmp_path):
    recording, _ = train(40)
    recording.save(tmp_path / "run.jir")
    assert (tmp_path / "run.jir").stat().st_size < 50_000
    assert ji.load(tmp_path / "run.jir").arrays == []


def test_an_array_that_every_call_takes_is_stored_once():
    on_host, on_device = np.ones(MIB, np.float32), jnp.ones(MIB)
    total = jax.jit(lambda a, b: a[0] + b[0])
    with ji.record(max_bytes=MIB) as recording:
        for _ in range(40):
            total(on_host, on_device)
    assert store_of(recording).disk_used == 8 * MIB


def test_a_large_state_that_is_not_donated_is_not_kept_alive():
    step, state, alive = jax.jit(lambda x: (x + 1, x.sum())), jnp.ones(3 * MIB), []
    with ji.record() as recording:
        for _ in range(12):
            state, _ = jax.block_until_ready(step(state))
            alive.append(weakref.ref(state))
        assert sum(x() is not None for x in alive) == 1
    assert recording.program("<lambda>", step=5).arguments[0][0][0] == 6


def test_the_arguments_of_operations_outside_jit_count_against_the_budget():
    total, alive = jnp.zeros(()), []
    with ji.record(max_bytes=16 * MIB):
        for number in range(40):
            batch = jax.device_put(np.full(MIB // 2, number, np.float32))
            total = jax.block_until_ready(total + batch.mean())
            alive.append(weakref.ref(batch))
        assert 2 * sum(x() is not None for x in alive) <= 8


def test_many_small_leaves_count_against_the_budget():
    step, state, alive = jax.jit(lambda p: [x + 1 for x in p]), [jnp.ones(4)] * 200, []
    with ji.record(max_bytes=8 * MIB):
        for _ in range(100):
            state = jax.block_until_ready(step(state))
            alive += map(weakref.ref, state)
        assert sum(x() is not None for x in alive) < 3000


class Model:
    def __init__(self, size):
        self.scale, self.weights = size, np.ones(size, np.float32)
        self.step, self.ask = jax.jit(self._step), jax.jit(self._ask)

    def _step(self, x):
        return x * self.scale

    def _ask(self, x):
        weights = self.weights
        return jax.pure_callback(lambda _: weights[0], x, x)


@pytest.mark.parametrize("method", ["step", "ask"])
@pytest.mark.parametrize("max_bytes", [0, 16 * MIB])
def test_dropped_models_and_what_their_callbacks_hold_are_let_go(method, max_bytes):
    def use():
        model = Model(MIB)
        for _ in range(3):
            getattr(model, method)(jnp.float32(1)).block_until_ready()
        return weakref.ref(model.weights)

    def left(context):
        with context:
            alive = [use() for _ in range(4)]
            gc.collect(), gc.collect()
            return sum(x() is not None for x in alive)

    assert left(ji.record(max_bytes=max_bytes)) <= left(nullcontext())


def test_off_the_cpu_only_checkpoints_read_large_arrays_and_no_scalar_is_waited_for(monkeypatch):
    reads, sent, waited = [], [], []
    host_blocks, host_view, send = arrays.host_blocks, arrays.host_view, arrays.send_to_host

    def view(array):
        waited.append(isinstance(array, jax.Array) and not array.is_ready())
        return host_view(array)

    def note_sent(found):
        sent.extend(x.aval for x in found if isinstance(x, jax.Array))
        send(found)

    monkeypatch.setattr(arrays, "is_on_cpu", lambda _: False)
    monkeypatch.setattr(arrays, "host_blocks", lambda x: reads.append(x.shape) or host_blocks(x))
    monkeypatch.setattr(arrays, "send_to_host", note_sent)
    monkeypatch.setattr(arrays, "host_view", view)

    def step(state, batch):
        return trainer.train_step(state, jax.device_put(batch))

    state = trainer.start(16)
    with ji.record() as recording:
        trainer.run(step, state, 100, 70)
    # The first copy of the state, and then one at every tenth operation of the log.
    checkpoints = 1 + recording._live.runs.call_buffer.log.count // 10
    assert len(reads) == checkpoints * len(jax.tree.leaves(state))
    # Each loss, and the step counter until it can be counted on the host.
    assert {x.shape for x in sent} == {()} and not any(waited)
    assert sum(x.dtype == "float32" for x in sent) == 100 < len(sent)
    assert recording.diagnose()[0].step == 70


def test_diagnosing_nested_while_loops_reads_late_steps_within_a_bound():
    def repeat(count, body):
        def loop(outer, x):
            turn = lambda state: (state[0] + 1, body(outer + state[0], state[1]))  # noqa: E731
            return jax.lax.while_loop(lambda state: state[0] < count, turn, (0, x))[1]

        return loop

    def gather(index, x):
        return x + x[index]

    settle = jax.jit(lambda x, n, m: repeat(n, repeat(n, repeat(m, gather)))(0, x))
    with ji.record() as recording:
        settle(jnp.zeros(30), 3, 27)
    [finding] = recording.diagnose()
    assert finding.title == "Index 30 is out of bounds for size 30"
    assert [*finding.loop_steps.values()] == [2, 2, 26]
