"""Each script here is run by Python itself too, where the two should be alike."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import jaxinspect as ji

RUN = [sys.executable, "-m", "jaxinspect", "run"]
PROBE = """\
import sys, __main__, atexit, threading, time
names = "__name__ __file__ __package__ __doc__ __cached__".split()
print([globals().get(x) for x in names], sorted(globals()), vars(__main__) is globals())
print(sys.argv, sys.path, __spec__ and __spec__.name, type(__loader__), "numpy" in sys.modules)
atexit.register(lambda: print("at exit", hasattr(sys.modules["__main__"], "names")))
threading.Thread(target=lambda: (time.sleep(0.05), print("é thread"))).start()
def fail():
    eval(sys.argv[1])
fail()
"""
TRAINING = """\
import os, sys, time
os.environ["JAX_ENABLE_X64"] = "1"
{imports}
jax.config.update("jax_num_cpu_devices", 3)
os.chdir("/")

@jax.jit
def step(x):
    return jax.numpy.log(x - 2)

print(step(jax.numpy.ones(2)).dtype, jax.device_count("cpu"), flush=True)
{ending}
"""


def finished(command, folder):
    return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=200)


@pytest.mark.parametrize(
    ("target", "encode"),
    [
        (["a b/pröbe.py", "0", "--json", "--", "-o", "--h"], lambda x: x.encode("utf-8-sig")),
        (["link.py", "1 / 0"], lambda x: x.replace("\n", "\r\n").encode()),
        (["a b/pröbe.py", "sys.exit(7)"], lambda x: f"# coding: latin-1\n{x}".encode("latin-1")),
        (["a b/pröbe.py", "sys.exit('bye')"], str.encode),
        (["a b/pröbe.py", "exec('raise KeyboardInterrupt')"], str.encode),
        (["a b/pröbe.py"], lambda x: b"def f(:\n"),
        (["-m", "a b.pröbe", "1 / 0", "-m"], str.encode),
        (["-m", "missing"], str.encode),
        (["a b", "0"], str.encode),
    ],
)
def test_a_script_runs_and_ends_as_under_python(tmp_path, target, encode):
    (tmp_path / "a b").mkdir()
    for name in ("pröbe.py", "__main__.py"):
        (tmp_path / "a b" / name).write_bytes(encode(PROBE))
    (tmp_path / "link.py").symlink_to("a b/pröbe.py")
    plain = finished([sys.executable, *target], tmp_path)
    ours = finished([*RUN, "-o", "run.jir", *target], tmp_path)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.startswith(f"{plain.stderr}\njaxinspect saw no JAX activity")
    assert ji.load(tmp_path / "run.jir").traces == []


def test_a_script_configures_jax_and_is_diagnosed(tmp_path):
    # One of our own modules is what first imports JAX here.
    imports = "from jaxinspect import accelerate\nimport jax"
    (tmp_path / "train.py").write_text(TRAINING.format(imports=imports, ending="sys.exit()"))
    options = ["-o", "run.jir", "--html", "run.html", "--json", "--arrays", "--fail-on", "error"]
    done = finished([*RUN, *options, "train.py"], tmp_path)
    assert (done.returncode, done.stdout) == (1, "float64 3\n"), done.stderr
    report = json.loads(done.stderr)
    finding = report["findings"][0]
    assert (finding["kind"], finding["location"]["line"]) == ("nonfinite", 10)
    assert report["diagnosed"]
    loaded = ji.load(tmp_path / "run.jir")
    assert loaded.findings[0].message == finding["message"]
    assert [x.inputs["x"].tolist() for x in loaded.arrays if x.name == "step"] == [[1, 1]]
    assert finding["title"] in (tmp_path / "run.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_a_recording(tmp_path, name):
    ending = (
        "try:\n    print('ready', flush=True)\n    time.sleep(200)\nfinally:\n    print('finally')"
    )
    # A shell's background jobs inherit an ignored SIGINT.
    imports = "import jax, signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)"
    (tmp_path / "train.py").write_text(TRAINING.format(imports=imports, ending=ending))
    file, number = tmp_path / "run.jir", getattr(signal, name)
    with subprocess.Popen(
        [*RUN, "-o", file, "train.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    ) as process:
        try:
            assert process.stdout.readline() == "float64 3\n"
            assert process.stdout.readline() == "ready\n"
            deadline = time.monotonic() + 100
            while name == "SIGKILL" and not (file.exists() and ji.load(file).traces):
                assert time.monotonic() < deadline
                time.sleep(0.2)
            process.send_signal(number)
            printed, report = process.communicate(timeout=100)
        finally:
            process.kill()
    assert (process.returncode, printed) == (-number, "finally\n" * (name == "SIGINT"))
    assert ("jit step" in report) == (name != "SIGKILL")
    assert [trace.name for trace in ji.load(file).traces] == ["step"]


def test_sigterm_does_not_wait_for_native_code(tmp_path):
    # Like a compile, this lets other threads run and heeds no signal. It would take an hour.
    ending = (
        "import hashlib, threading\n"
        "main, line = threading.get_ident(), sys._getframe().f_lineno\n"
        "def kill():\n"
        "    while sys._current_frames()[main].f_lineno != line + 5: time.sleep(0.01)\n"
        "    os.kill(os.getpid(), signal.SIGTERM)\n"
        "threading.Thread(target=kill).start()\n"
        "hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1, 640)"
    )
    script = TRAINING.format(imports="import jax, signal", ending=ending)
    (tmp_path / "train.py").write_text(script)
    done = finished([*RUN, "--html", "run.html", "train.py"], tmp_path)
    assert done.returncode == -signal.SIGTERM and "jit step" in done.stderr
    assert (tmp_path / "run.html").exists()


def test_a_script_that_handles_sigterm_once_lives_on(tmp_path):
    ending = (
        "old = signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, old))\n"
        "signal.raise_signal(signal.SIGTERM)\n"
        "time.sleep(1.5)\n"
        "print('saved a checkpoint', flush=True)\n"
        "signal.raise_signal(signal.SIGTERM)\n"
        "print('too late')"
    )
    script = TRAINING.format(imports="import jax, signal", ending=ending)
    (tmp_path / "train.py").write_text(script)
    done = finished([*RUN, "train.py"], tmp_path)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "float64 3\nsaved a checkpoint\n")
    assert done.stderr.count("jit step") == 1


def test_a_script_finds_the_signals_unclaimed(tmp_path):
    (tmp_path / "job.py").write_text(
        "import signal, sys\n"
        "from signal import SIG_DFL, SIG_IGN, SIGHUP, SIGTERM, getsignal\n"
        "print(getsignal(SIGTERM) is SIG_DFL, signal.signal(SIGTERM, SIG_IGN) is SIG_DFL)\n"
        "signal.raise_signal(SIGTERM)\n"
        "print(signal.signal(SIGTERM, SIG_DFL) is SIG_IGN, getsignal(SIGHUP))\n"
        "if getsignal(SIGTERM) == SIG_DFL:\n"
        "    signal.signal(SIGTERM, lambda *_: (print('checkpoint'), sys.exit(3)))\n"
        "signal.raise_signal(SIGTERM)\n"
    )
    plain, done = (finished([*start, "job.py"], tmp_path) for start in ([sys.executable], RUN))
    assert (done.returncode, done.stdout) == (3, plain.stdout)
    assert done.stdout.startswith("True True\nTrue") and done.stdout.endswith("checkpoint\n")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
def test_child_processes_neither_report_nor_outlive_a_signal(tmp_path):
    (tmp_path / "pools.py").write_text(
        "import multiprocessing, os, sys\n"
        "def double(x): return 2 * x\n"
        "if __name__ == '__main__':\n"
        "    for method in ('fork', 'spawn'):\n"
        "        with multiprocessing.get_context(method).Pool(1) as pool:\n"
        "            print(pool.map(double, [1]), flush=True)\n"
        "    os.wait() if os.fork() else sys.exit()\n"
    )
    done = finished([*RUN, "pools.py"], tmp_path)
    assert (done.returncode, done.stdout) == (0, "[2]\n[2]\n")
    assert done.stderr.count("jaxinspect saw") == 1


LATE_NAN = """\
import jax, jax.numpy as jnp, sys
step = jax.jit(lambda x: (x - 1, jnp.log(x).sum()), donate_argnums=0)
x = jnp.full(3, 30.5)
for _ in range(int(sys.argv[1])):
    x, _ = step(x)
"""


def test_the_first_failing_step_is_exported(tmp_path):
    (tmp_path / "train.py").write_text(LATE_NAN)
    healthy = finished([*RUN, "--export", "bad", "train.py", "20"], tmp_path)
    assert healthy.returncode == 0 and not (tmp_path / "bad").exists()

    done = finished([*RUN, "--export", "bad", "train.py", "60"], tmp_path)
    assert done.returncode == 0 and "Wrote step 31 of `<lambda>` to bad" in done.stderr
    repeated = finished([sys.executable, "bad/repeat.py"], tmp_path).stdout
    assert "result[1]: float32[] = nan" in repeated and "-1.5" in repeated

    again = finished([*RUN, "--export", "bad", "train.py", "60"], tmp_path)
    assert again.returncode == 2 and "cannot export to bad: it is not empty" in again.stderr


def test_a_periodic_save_imports_nothing_of_ipython_behind_the_scripts_back(tmp_path):
    (tmp_path / "job.py").write_text("""\
import builtins, os, threading, time
import IPython, jax

plain, foreign = builtins.__import__, set()

def watched(name, globals=None, *rest, **named):
    if threading.current_thread() is not threading.main_thread():
        foreign.update({name.split(".")[0], (globals or {}).get("__name__", "").split(".")[0]})
    return plain(name, globals, *rest, **named)

builtins.__import__ = watched
jax.jit(lambda x: x + 1)(1.0)
while not os.path.exists("run.jir"):
    time.sleep(0.05)
print(sorted(foreign & {"IPython", "traitlets"}))
""")
    done = subprocess.run(
        [*RUN, "-o", "run.jir", "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
