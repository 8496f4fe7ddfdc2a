"""Several processes that are given one `-o FILE`, and that fail before they have a rank."""

import os
import subprocess
import sys
import time

import pytest

import jaxinspect as ji

RUN = [sys.executable, "-m", "jaxinspect", "run", "-o", "run.jir"]
FAILING = """\
import os, sys, time
open(f"up/{sys.argv[1]}", "w").close()
while len(os.listdir("up")) < int(sys.argv[2]):
    time.sleep(0.01)
if sys.argv[1] == "0":
    sys.exit(2)
raise ValueError(f"a secret of {min(int(sys.argv[1]), 2)}")
"""


@pytest.fixture
def fail(tmp_path):
    (tmp_path / "job.py").write_text(FAILING)
    (tmp_path / "up").mkdir()

    def fail(size, *options):
        commands = ([*RUN, *options, "job.py", str(n), str(size)] for n in range(size))
        started = [subprocess.Popen(x, cwd=tmp_path, stderr=subprocess.DEVNULL) for x in commands]
        assert [x.wait(timeout=200) for x in started] == [2, *[1] * (size - 1)]
        return ji.load(tmp_path / "run.jir")

    return fail


def test_all_that_fail_at_once_are_kept_until_a_run_ends_well(fail, tmp_path):
    found = sorted(
        (x.message.partition(". ")[0], x.title.split(" died")[0]) for x in fail(5).findings
    )
    assert found == [
        ("Each raised ValueError at job.py:7: a secret of 2", "3 processes"),
        ("It raised SystemExit at job.py:6: exit status 2", "A process"),
        ("It raised ValueError at job.py:7: a secret of 1", "A process"),
    ]
    assert len([*tmp_path.glob("*.jir")]) == 5
    assert fail(1).findings == []
    (tmp_path / "job.py").write_text("")
    subprocess.run([*RUN, "job.py"], cwd=tmp_path, check=True, capture_output=True)
    assert sorted(os.listdir(tmp_path)) == ["job.py", "run.jir", "up"]


def test_a_copy_without_source_has_no_message(fail):
    recording = fail(2, "--no-source")
    assert "ValueError" in str(recording) and "secret" not in str(recording)


@pytest.mark.skipif(os.name != "posix", reason="It needs a shell's exec.")
def test_a_lone_process_that_fails_again_writes_only_its_file(fail, tmp_path):
    twice = ["sh", "-c", '"$@" 0 1; "$@" 0 1; exec "$@" 1 1', "sh", *RUN, "job.py"]
    subprocess.run(twice, cwd=tmp_path, capture_output=True)
    assert sorted(os.listdir(tmp_path)) == ["job.py", "run.jir", "up"]
    assert "raised ValueError at job.py:7: a secret of 1" in str(ji.load(tmp_path / "run.jir"))


def test_a_run_that_saves_seldom_touches_its_file_meanwhile(tmp_path):
    (tmp_path / "job.py").write_text(
        "import math, sys, jaxinspect.cli.watch\n"
        "jaxinspect.cli.watch.SaveSchedule.is_due = lambda self, *_: self._last == -math.inf\n"
        "import jax\n"
        "jax.devices(), sys.stdin.read()\n"
    )
    file, seen, deadline = tmp_path / "run.jir", set(), time.monotonic() + 120
    with subprocess.Popen([*RUN, "job.py"], cwd=tmp_path, stdin=subprocess.PIPE):
        while len(seen) < 2:
            assert time.monotonic() < deadline
            seen |= {(file.stat().st_mtime_ns, file.read_bytes())} if file.exists() else set()
            time.sleep(0.1)
    assert len({content for _, content in seen}) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux says when a process was forked.")
def test_a_fork_is_launched_after_what_its_launcher_did_before():
    script = (
        "import os, time, logging\n"
        "from jaxinspect.model.launch import launched\n"
        "launched(); time.sleep(0.1); before = time.time(); time.sleep(0.1)\n"
        "os.wait() if os.fork() else print(before < launched() < time.time() + 0.1)\n"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
