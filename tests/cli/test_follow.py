"""`jaxinspect show --follow`, on a job that is really running."""

import subprocess
import sys
import threading

SCRIPT = """\
import sys, jax, jax.numpy as jnp
step = jax.jit(lambda x: (x - 1, jnp.log(x)))
x = jnp.array(4.5)
for _ in range(10):
    x, loss = step(x)
sys.stdin.read()  # waits here
step(x)
"""


def test_it_shows_findings_and_history_then_the_stall_and_ends_with_the_job(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    command, piped = [sys.executable, "-m", "jaxinspect"], {"stdout": subprocess.PIPE, "text": True}
    show = [*command, "show", "--follow", "--fail-on", "error", "run.jir"]
    run = [*command, "run", "-o", "run.jir", "job.py"]
    with (
        subprocess.Popen(show, cwd=tmp_path, stderr=subprocess.STDOUT, **piped) as follower,
        subprocess.Popen(run, cwd=tmp_path, stdin=subprocess.PIPE) as job,
    ):
        watchdog = threading.Timer(300, lambda: (follower.kill(), job.kill()))
        watchdog.start()
        early = ""
        for line in follower.stdout:
            early += line
            if "has made no call" in line and "job.py:6" in line:  # A slow compile stalls too.
                break
        job.stdin.close()
        late = follower.stdout.read()
        watchdog.cancel()
    assert early.endswith("and stands at job.py:6.\n")
    assert early.count("error: NaN in") == 1 and "<lambda>: 10 steps" in early
    assert "<lambda>: 11 steps" in late and "`log`" in late
    assert (job.returncode, follower.returncode) == (0, 1)
