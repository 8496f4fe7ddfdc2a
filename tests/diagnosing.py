"""Runs a program under a recording, and judges its diagnosis as `cases/README.md` says."""

import inspect
from contextlib import suppress

import jaxinspect as ji

MARKER = "# <- here"


def recorded(main, **limits):
    """Many faulty programs end in JAX's own error."""
    with suppress(Exception), ji.record(**limits) as recording:
        main()
    return recording


def alarms(findings):
    failed = [x.message for x in findings if x.title == "A check failed inside jaxinspect"]
    assert not failed, failed
    return [x for x in findings if x.severity != "note"]


def marked_line(holder):
    lines, first = inspect.getsourcelines(holder)
    return next(number for number, text in enumerate(lines, first or 1) if MARKER in text)


def assert_right(findings, kind, line, mentions=(), phase=None):
    """Each mention is a word, or a group of words of which one will do."""
    found = alarms(findings)
    matches = [x for x in found[:2] if (x.kind, x.location.line) == (kind, line)]
    assert matches, f"No {kind} at line {line} among:\n" + "\n".join(map(str, findings))
    finding = matches[0]
    for group in mentions:
        words = [group] if isinstance(group, str) else group
        assert any(word.lower() in finding.message.lower() for word in words), str(finding)
    assert phase in (None, finding.phase), str(finding)
    assert len(finding.message) <= 600
    assert finding.remedy
    return finding


def found(main, kind, *mentions, phase=None, replay=True):
    """The finding of this kind, at the line that the calling test marks with `# <- here`."""
    line = marked_line(inspect.currentframe().f_back.f_code)
    recording = recorded(main)
    findings = recording.diagnose() if replay else recording.findings
    return assert_right(findings, kind, line, mentions, phase)


def assert_silent(main):
    with ji.record() as recording:
        main()
    for findings in (recording.findings, recording.diagnose()):
        assert not alarms(findings), "\n".join(map(str, findings))
    return recording
