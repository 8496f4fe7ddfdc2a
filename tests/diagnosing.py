"""Runs a program under a recording, and judges its diagnosis as `cases/README.md` says."""

import inspect
from contextlib import nullcontext

import pytest

import jaxinspect as ji

MARKER = "# <- here"


def recorded(main, raises=None, **limits):
    """`main` must end in an exception of the type `raises`, or without one if that is None."""
    recording = ji.record(**limits)
    with pytest.raises(raises) if raises else nullcontext(), recording:
        main()
    return recording


def alarms(findings):
    return [x for x in findings if x.severity != "note"]


def marked_line(holder):
    lines, first = inspect.getsourcelines(holder)
    return next(number for number, text in enumerate(lines, first or 1) if MARKER in text)


def assert_right(findings, kind, line, mentions=(), phase=None, is_note=False):
    """It must rank first. Each mention is a word, or a group of words of which one will do."""
    found = findings if is_note else alarms(findings)
    shown = "\n".join(map(str, findings))
    assert found, f"No {kind} at line {line} among:\n{shown}"
    finding = found[0]
    assert (finding.kind, finding.location.line) == (kind, line), f"It is not the first:\n{shown}"
    for group in mentions:
        words = [group] if isinstance(group, str) else group
        assert any(word.lower() in finding.message.lower() for word in words), str(finding)
    assert phase in (None, finding.phase), str(finding)
    assert len(finding.message) <= 600
    assert finding.remedy
    assert finding.cause
    return finding


def found(main, kind, *mentions, phase=None, replay=True, raises=None, is_note=False):
    """The finding of this kind, at the line that the calling test marks with `# <- here`."""
    line = marked_line(inspect.currentframe().f_back.f_code)
    recording = recorded(main, raises)
    findings = recording.diagnose() if replay else recording.findings
    return assert_right(findings, kind, line, mentions, phase, is_note)


def assert_silent(main):
    with ji.record() as recording:
        main()
    for findings in (recording.findings, recording.diagnose()):
        assert not alarms(findings), "\n".join(map(str, findings))
    return recording
