import dataclasses
import gzip
import inspect
import os
import pickle
import stat
import subprocess
import sys
import threading

import generated
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical, data_in, named
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinspect as ji
from jaxinspect.model import Location, Log
from jaxinspect.model.history import Curves
from jaxinspect.recorder.log_writer import Limits
from jaxinspect.storage import limits

from .sample_maker import record_sample


def assert_same(a, b, twins):
    """Equal in every field, and what was one object is one object still."""
    if isinstance(a, Location):
        assert (a, a.cell, a.text) == (b, b.cell, b.text)
    elif dataclasses.is_dataclass(a):
        if id(a) not in twins:
            twins[id(a)] = b
            for field in dataclasses.fields(a):
                assert_same(getattr(a, field.name), getattr(b, field.name), twins)
        assert twins[id(a)] is b and type(a) is type(b)
    elif isinstance(a, dict):
        if all(isinstance(key, type) for key in a):  # Sections have no order.
            a = type(a)({key: a[key] for key in sorted(a, key=str)})
            b = type(b)({key: b[key] for key in sorted(b, key=str)})
        assert (type(a), list(a)) == (type(b), list(b))
        assert_same(list(a.values()), list(b.values()), twins)
    elif isinstance(a, list | tuple):
        assert isinstance(a, list) == isinstance(b, list)
        for pair in zip(a, b, strict=True):
            assert_same(*pair, twins)
    elif isinstance(a, np.ndarray):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    else:
        assert a == b


@pytest.fixture(scope="module")
def recording():
    return record_sample()


def test_a_loaded_recording_is_the_same_and_gives_the_same_page(recording, path):
    recording.save(path)
    loaded = ji.load(path)
    assert_same(recording._portable(), loaded._log, {})
    assert loaded._log.section(Curves)
    assert str(loaded) == str(recording)
    for part in ("traces", "entries", "callbacks", "graphs", "sources", "entryDiffs"):
        assert data_in(loaded.to_html())[part] == data_in(recording.to_html())[part], part
    assert loaded.arrays == []


@settings(max_examples=8)
@given(
    generated.programs,
    st.text(st.characters(exclude_characters="\0", codec="utf-8")),
    st.text(st.characters()),
)
def test_any_program_and_any_text_survive(program, name, message):
    def fail(x):
        raise ValueError(message)

    with pytest.raises(ValueError), ji.record() as recording:
        jax.jit(jax.grad(named(name, lambda x: program(x).sum()))).trace(np.ones(4, "float32"))
        jax.jit(fail).trace(1.0)
    copy = pickle.loads(pickle.dumps(recording))
    assert_same(recording._log, copy._log, {})


def test_loading_needs_no_jax_and_no_source_file(sample):
    script = (
        "import sys, jaxinspect as ji\n"
        "recording = ji.load(sys.argv[1])\n"
        "assert str(recording) and not ji.diff(recording, recording)\n"
        "assert recording.profiles and recording.to_html() and recording.to_svg()\n"
        "assert not {'jax', 'jaxlib'} & set(sys.modules)"
    )
    environment = os.environ | {"JAX_PLATFORMS": "none"}  # Starting a backend would raise.
    subprocess.run([sys.executable, "-c", script, sample], env=environment, check=True, timeout=120)


def test_arrays_are_saved_by_path_when_asked(path):
    batch = {
        "x": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3).T,
        "none": jnp.zeros((0, 2), bool),
    }
    key = jax.random.key(7)
    with ji.record() as recording:
        result = jax.jit(lambda batch, key: {"y": batch["x"] * 2})(batch, key)
    recording.save(path, arrays=True)
    (run,) = pickle.loads(pickle.dumps(ji.load(path))).arrays
    expected = {f"batch[{name!r}]": x for name, x in batch.items()}
    assert_identical(run.inputs, expected | {"key": jax.random.key_data(key)})
    assert_identical(run.outputs, {"result['y']": result["y"]})


def test_only_the_lines_near_a_location_are_saved(path, x):
    with ji.record() as recording:
        jax.jit(jnp.sin)(x)
        jax.jit(lambda x: x + 1)(x)
    recording.save(path)
    text = gzip.decompress(path.read_bytes()).decode()
    assert "jax.jit(lambda x: x + 1)(x)" in text
    assert inspect.getsource(assert_same).splitlines()[0] not in text


def test_a_loaded_recording_says_why_it_cannot_replay(path, x):
    with ji.record() as recording:
        jax.jit(named("f", lambda x: x + 1))(x)
    recording.save(path)
    for replay in (ji.load(path).diagnose, lambda: ji.load(path).program("f")):
        with pytest.raises(RuntimeError, match=r"loaded from a file.*no code"):
            replay()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(recording, path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*run.jir"):
        recording.save(path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_a_link_a_mode_and_a_pipe_are_respected(recording, path):
    link, pipe = path.with_name("link"), path.with_name("pipe")
    path.touch(0o600)
    link.symlink_to(path)
    recording.save(link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600

    os.mkfifo(pipe)
    writer = threading.Thread(target=recording.save, args=[pipe], daemon=True)
    writer.start()
    assert repr(ji.load(pipe)) == repr(ji.load(path)) == repr(recording)


def test_what_is_written_can_be_read_however_well_it_compresses(path):
    finding = ji.Finding("bloat", "note", None, "a" * 2 * limits.FREE_BYTES, "", "")
    ji.Recording(Log(findings=[finding])).save(path)
    assert ji.load(path).findings[0].title == finding.title


def test_a_graph_past_the_limits_is_left_out_with_a_note(recording, path, monkeypatch):
    monkeypatch.setattr(limits, "CALL_DEPTH", 1)
    recording.save(path)
    step = ji.load(path).traces[0]
    assert step.graph is None and "nested more than 1 deep" in step.note


def test_no_file_is_written_that_loading_would_refuse(recording, path, monkeypatch):
    for limit, cause in (("DEPTH", "nested more than 1 deep"), ("CONTAINERS", "too large")):
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=cause):
            patch.setattr(limits, limit, 1)
            recording.save(path)
    assert not path.exists()


def test_the_versions_that_it_was_recorded_with_are_kept(recording, path):
    recording.save(path, source=False)
    versions = ji.load(path).versions
    assert (versions["jax"], versions["jaxinspect"]) == (jax.__version__, ji.__version__)
    assert sys.version.startswith(versions["python"])


def test_saving_keeps_a_graph_that_arrives_meanwhile(recording, path):
    early, late = recording.traces[1].graph, recording.traces[0].graph

    def build():
        trace._graph = late
        return early

    trace = ji.Trace(0, "loss", "grad", None, None, _graph=build)
    ji.Recording(Log([trace])).save(path)
    assert trace.graph is late


def test_the_defaults_of_record_are_the_recorders():
    defaults = [x.default for x in inspect.signature(ji.record).parameters.values()]
    assert defaults == [Limits.traces, Limits.equations, Limits.kept_bytes, Limits.disk_bytes, ()]
