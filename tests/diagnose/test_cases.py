"""Every program in `cases/` gets the diagnosis that it is labelled with."""

import runpy
from pathlib import Path

import pytest
from diagnosing import MARKER, assert_right, assert_silent, recorded

CASES = sorted((Path(__file__).parent.parent / "cases").glob("*.py"))


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_is_diagnosed_as_labelled(path):
    case = runpy.run_path(str(path))
    expect = case["EXPECT"]
    if expect["kind"] is None:
        assert_silent(case["main"])
        return
    line = next(n for n, text in enumerate(path.read_text().splitlines(), 1) if MARKER in text)
    findings = recorded(case["main"]).diagnose()
    finding = assert_right(findings, expect["kind"], line, expect["mentions"], expect.get("phase"))
    assert finding.location.file == str(path)
