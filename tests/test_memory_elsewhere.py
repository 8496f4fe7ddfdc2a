"""A memory report in files, JSON, diffs and test guards."""

import json

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji
from jaxinspect.cli.main import main


def secret_scores(x):
    table = jnp.tanh(x @ x.T)
    return x + table @ x


def recorded(rows):
    step, x, kept = jax.jit(secret_scores), jnp.ones((rows, 8)), []
    with ji.record() as recording:
        kept += [step(x) for _ in range(20)]
    return recording


@pytest.fixture(scope="module")
def recording():
    recording = recorded(16)
    recording.program("secret_scores").memory().advise()
    return recording


def test_a_report_and_what_stayed_alive_are_saved(recording, tmp_path):
    recording.save(tmp_path / "run.jir")
    loaded = ji.load(tmp_path / "run.jir")
    [before], [after] = recording.memory_reports, loaded.memory_reports
    assert (str(after), after.by_line, after.advice) == (str(before), before.by_line, before.advice)
    assert after.trace is loaded.traces[0]
    assert str(loaded.alive_arrays) == str(recording.alive_arrays)
    with pytest.raises(RuntimeError, match=r"Call advise\(\) before save"):
        after.advise()


def test_a_copy_without_source_has_no_report(recording, tmp_path):
    recording.save(tmp_path / "run.jir", source=False)
    loaded = ji.load(tmp_path / "run.jir")
    assert (loaded.memory_reports, loaded.alive_arrays) == ([], None)


def test_json_has_the_report(recording, tmp_path, capsys):
    recording.save(tmp_path / "run.jir")
    assert main(["show", str(tmp_path / "run.jir"), "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    [memory] = data["memory"]
    assert sum(x["nbytes"] for x in memory["by_line"]) == memory["peak_bytes"]
    assert data["alive_arrays"]["growth"] == 16 * 8 * 4


def test_a_diff_of_recordings_has_both_peaks_or_says_why_not(recording):
    larger = recorded(512)
    assert "only one side" in str(ji.diff(recording, larger))
    peak = larger.program("secret_scores").memory().peak_bytes
    [figure] = [x for x in ji.diff(recording, larger).figures if x.name == "peak bytes"]
    assert (figure.before, figure.after) == (recording.memory_reports[0].peak_bytes, peak)


def test_a_diff_of_programs_sees_a_donation_in_their_peaks():
    x = jax.ShapeDtypeStruct((1024,), "float32")
    before, after = (ji.inspect(jax.jit(jnp.cumsum, donate_argnums=n), x) for n in ((), 0))
    assert not [x for x in ji.diff(before, after).figures if "peak" in x.name]
    before.memory()
    [figure] = [x for x in ji.diff(before, after).figures if x.name == "peak bytes"]
    assert (figure.before, figure.after) == (before.memory().peak_bytes, after.memory().peak_bytes)


@pytest.mark.parametrize("form", ["cold", "warm", "compiled"])
def test_expect_limits_the_peak_and_names_the_line(form):
    x, step = jnp.ones((512, 8)), jax.jit(lambda x: secret_scores(x))
    called = step.lower(x).compile() if form == "compiled" else step
    if form == "warm":
        step(x)
    over = r"(?s)at most 500,000 bytes, but .* needs [\d,]+\..*table = jnp.tanh"
    with pytest.raises(AssertionError, match=over), ji.expect(max_peak_bytes=500_000):
        called(x)
    with ji.expect(max_peak_bytes=4 * 2**20):
        called(x)
