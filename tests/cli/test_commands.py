import json
import sys
from pathlib import Path

import pytest

import jaxinspect as ji
from jaxinspect._jax import callback
from jaxinspect.cli.main import main
from jaxinspect.model import Finding, Log

SAMPLE = str(Path(__file__).parent.parent / "storage/samples/format-1.jir")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def run(*words):
        try:
            status = main(words)
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return run


def test_show_prints_converts_and_judges(command):
    assert command("show", SAMPLE) == (0, f"{ji.load(SAMPLE)}\n", "")

    options = "--no-source", "-o", "bare.jir", "--html", "bare.html", "--fail-on", "warning"
    status, printed, _ = command("show", SAMPLE, "--json", *options)
    assert status == 1
    assert json.loads(printed)["traces"][0]["location"] == {
        "file": "model.py",
        "line": 35,
        "function": "main",
        "text": "",
    }
    assert ji.load("bare.jir").traces[0].location.file == "model.py"
    assert "x.sum()" not in Path("bare.html").read_text(encoding="utf-8")


def test_diff_prints_and_can_fail(command):
    ji.Recording(Log()).save("empty.jir")
    status, printed, _ = command("diff", SAMPLE, SAMPLE, "--exit-code")
    assert (status, printed.splitlines()[0]) == (0, "No differences")

    status, printed, _ = command("diff", "empty.jir", SAMPLE, "--html", "diff.html")
    assert status == 0 and "+ step: a function of" in printed
    assert "+ step" in Path("diff.html").read_text(encoding="utf-8")

    status, printed, _ = command("diff", SAMPLE, "empty.jir", "--json", "--exit-code")
    assert status == 1
    assert len(json.loads(printed)["resolved_findings"]) == len(ji.load(SAMPLE).findings)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("show missing.jir", "cannot read missing.jir: No such file"),
        ("show .", "cannot read .: Is a directory"),
        ("show train.py", "train.py is not a jaxinspect recording"),
        ("run", "name a script"),
        ("run missing.py", "cannot read missing.py"),
        ("run -o no/run.jir train.py", "cannot write no/run.jir: No such file"),
        ("run --html . train.py", "cannot write .: Is a directory"),
        ("run -o train.py train.py", "cannot write train.py: this command already uses it"),
        ("run --arrays train.py", "Add -o FILE"),
    ],
)
def test_a_refusal_is_one_line_and_comes_before_the_script(command, words, cause, tmp_path):
    Path("train.py").write_text("print('it ran')")
    status, printed, complaint = command(*words.split())
    assert (status, printed, complaint.count("\n")) == (2, "", 1)
    assert cause in complaint
    assert [x.name for x in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    "words", [["run", "train.py"], ["show", SAMPLE], ["diff", SAMPLE, SAMPLE]], ids=lambda x: x[0]
)
def test_a_host_that_cannot_draw_says_what_to_install_before_the_work(command, words, monkeypatch):
    Path("train.py").write_text("print('it ran')")
    monkeypatch.setitem(sys.modules, "graphlay", None)
    status, printed, complaint = command(words[0], "--html", "page.html", *words[1:])
    assert (status, printed, complaint.count("\n")) == (2, "", 1)
    assert "`pip install graphlay`" in complaint


def test_colour_is_ours_alone_and_can_be_turned_off(command, monkeypatch):
    finding = Finding("leak", "error", None, "\x1b[2J", "\x07\r", "")
    ji.Recording(Log(findings=[finding], dropped={"\x1b]0;": 1})).save("run.jir")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[1;31merror:\x1b[0m \\x1b[2J" in command("show", "run.jir")[1]
    monkeypatch.setenv("NO_COLOR", "1")
    assert command("show", "run.jir")[1].replace("\n", "").isprintable()


def test_help_has_examples_and_the_version_is_told(command):
    assert command("--version")[:2] == (0, f"jaxinspect {ji.__version__}\n")
    for name in ("run", "show", "diff", "doctor"):
        assert f"examples:\n  jaxinspect {name}" in command(name, "--help")[1]
    assert "exit status" in command()[2]


def test_doctor_finds_all_well_and_then_what_is_missing(command, monkeypatch):
    status, printed, _ = command("doctor")
    assert status == 0 and "cpu:1" in printed and "broken" not in printed

    monkeypatch.setenv("PATH", "")
    monkeypatch.delattr(callback, "io_callback_impl")
    status, printed, _ = command("doctor", "--json")
    rows = {row["name"]: row for row in json.loads(printed)["checks"]}
    assert status == 1
    assert rows["callback calls"]["state"] == rows["a callback's calls"]["state"] == "broken"
    assert "apt install graphviz" in rows["Graphviz"]["fix"]
