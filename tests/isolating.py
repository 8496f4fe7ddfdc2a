"""Runs Python where a Ray can reach nothing but loopback, and no real home."""

import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_NAMESPACE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@cache
def _prefix():
    try:
        subprocess.run([*_NAMESPACE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []  # This machine allows none. The settings below still keep Ray on loopback.
    return _NAMESPACE


def run_isolated(*arguments, timeout=540):
    """The output of Python with these arguments, which must succeed."""
    # Not under pytest's own folder: the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="ji", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [*_prefix(), sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=timeout
        )
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done.stdout


def assert_isolated():
    home = Path.home()
    is_isolated = os.environ.get("RAY_TMPDIR") == str(home) and home.name.startswith("ji")
    assert is_isolated, "This starts Ray, so it must be run through run_isolated()."
