"""Turns a program into a test of the findings that need no replay."""

import functools
import warnings

from diagnosing import alarms, assert_right, marked_line, recorded

import jaxinspect as ji

FROM_XLA = (ValueError, RuntimeError)
"""Which of them it raises depends on the path of the call, and on the release of JAX."""


def faulty(kind, *mentions, raises=None):
    """The program has one fault, at the line marked `# <- here`, and gets one alarm.

    It ends in an exception of the type `raises`, or in none.
    """

    def decorate(main):
        @functools.wraps(main)
        def test():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Some donated buffers")
                findings = recorded(main, raises).findings
            finding = assert_right(findings, kind, marked_line(main), mentions)
            assert alarms(findings) == [finding], "\n".join(map(str, findings))
            print(finding)

        return test

    return decorate


def healthy(main):
    @functools.wraps(main)
    def test():
        with ji.record() as recording:
            main()
        assert not alarms(recording.findings), str(recording.findings)

    return test
