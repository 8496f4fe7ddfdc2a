"""Checks return findings and write to nothing, and no code reads a finding's wording."""

import runpy
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diagnosing import recorded

import jaxinspect as ji
from jaxinspect.checks import diagnosis
from jaxinspect.checks.check import Check, Unchecked
from jaxinspect.model import Finding, causes
from jaxinspect.model.findings import ranked
from jaxinspect.recording import log_in
from jaxinspect.storage.tables import document_of

CASES = Path(__file__).parent.parent / "cases"
FAULTS = "nonfinite", "divergence", "key_reuse", "out_of_bounds", "wrong_gradient", "stale"


def all_but_findings(recording):
    log = replace(log_in(recording), findings=[], unchecked={}, is_diagnosed=False)
    return document_of(log).tables


def shown_step(recording, name):
    """The call that `program(name)` gives, which is the one that the panel opens too."""
    trace = next(x for x in recording.traces if x.name == name)
    in_panel = recording._subject().kernel.run_of(trace).number
    assert recording.program(name)._call._entry.number == in_panel
    return in_panel


@pytest.mark.parametrize("fault", FAULTS)
def test_a_diagnosis_changes_nothing_in_the_recording_but_its_findings(fault):
    recording = recorded(runpy.run_path(str(min(CASES.glob(f"{fault}*.py"))))["main"])
    before = all_but_findings(recording)
    assert recording.diagnose()
    assert all_but_findings(recording) == before


@pytest.mark.parametrize("is_reported", [True, False])
def test_checks_choose_the_call_that_is_shown_only_through_a_finding(is_reported, monkeypatch):
    @jax.jit
    def root(x):
        return jnp.sqrt(x)

    @jax.jit
    def double(x):
        return 2 * x

    def main():
        for x in (2.0, 1.0, -1.0, 3.0, 4.0):
            root(np.float32(x))
            double(np.float32(x))

    if not is_reported:  # Every check still runs.
        monkeypatch.setattr(diagnosis, "ranked", lambda _: [])
    recording, shown = recorded(main), (2 if is_reported else 4, 4)
    assert (shown_step(recording, "root"), shown_step(recording, "double")) == shown
    assert [x.step for x in recording.diagnose()] == ([2] if is_reported else [])
    assert (shown_step(recording, "root"), shown_step(recording, "double")) == shown


def test_of_the_runs_without_a_graph_only_that_of_a_finding_gets_one():
    def loss(x):
        return jnp.sqrt(x).sum()

    def main():
        for x in (1.0, 2.0, 3.0, 4.0, 0.0, 0.0, 5.0):
            jax.grad(loss)(jnp.full(2, x))

    recording = recorded(main)
    traces = [x for x in recording.traces if x.name == "loss"]
    assert [x.has_graph for x in traces] == [True] * 3 + [False] * 4
    [finding] = recording.diagnose()
    assert finding.trace is traces[4]
    assert finding.trace.graph.nodes[finding.node].location == finding.location
    assert [x.has_graph for x in traces[3:]] == [False, True, False, False]


def test_findings_fold_by_their_cause_and_never_by_their_wording():
    first = Finding("leak", "warning", None, "A", "Why.", "How.", cause="escaped", subject="x")
    others = replace(first, title="B"), replace(first, subject="y"), replace(first, cause="other")
    assert [x.count for x in ranked([first, *others])] == [2, 1, 1]


def test_the_cause_of_a_retrace_does_not_depend_on_how_a_miss_is_worded(monkeypatch):
    monkeypatch.setattr(causes, "_MISSES", dict.fromkeys(causes.MissKind, "other words"))

    def main():
        for _ in range(12):
            jax.jit(lambda x: x + 1)(1.0)

    [finding] = recorded(main).findings
    assert (finding.kind, finding.cause) == ("retrace", "function")


def test_a_static_value_that_reads_like_a_cause_is_not_taken_for_one():
    scale = jax.jit(lambda x, label: 2 * x, static_argnums=1)

    def main():
        for number in range(12):
            scale(1.0, f"pytree structure {number}")

    [finding] = recorded(main).findings
    assert finding.cause == "static"
    assert "number of leaves" not in finding.message


def test_a_new_kind_of_finding_is_one_class_in_a_list(monkeypatch, tmp_path):
    class Traced(Check):
        kind = "traced"

        def findings(self):
            for trace in self.log.traces:
                words = f"Trace {trace.id}", "It was traced.", "Nothing."
                yield Finding(self.kind, "note", trace.location, *words, cause="any-trace")
            yield Unchecked("the colours of", 3)

    monkeypatch.setattr(diagnosis, "CHECKS", (*diagnosis.CHECKS, Traced))
    recording = recorded(lambda: [jax.jit(lambda x: x + 1)(1.0) for _ in range(2)])
    for source in (True, False):
        recording.save(path := tmp_path / f"{source}.jir", source=source)
        loaded = ji.load(path)
        assert [(x.kind, x.cause, x.count) for x in loaded.findings] == [("traced", "any-trace", 2)]
        assert loaded.unchecked == {"the colours of": 3}
