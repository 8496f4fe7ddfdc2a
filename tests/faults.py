"""Turns a program into a test of the findings that need no replay."""

import functools
import warnings

from diagnosing import alarms, assert_right, marked_line, recorded

import jaxinspect as ji


def faulty(kind, *mentions):
    """The program has one fault, at the line marked `# <- here`, and gets one alarm."""

    def decorate(main):
        @functools.wraps(main)
        def test():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Some donated buffers")
                findings = recorded(main).findings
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
