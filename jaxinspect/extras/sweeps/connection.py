"""Joins the user's Ray, or starts one that keeps to loopback and asks no cloud about itself."""

import json
import logging
import math
import os
import secrets
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants, worker

from ...hooks.patches import patch

_START_S = 180
_LOG_DELAY_S = 0.3


class _Connection:
    """A process has one connection to Ray, so sweeps that overlap share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._undo = ExitStack()
        self._sweeps = 0
        self._is_ours = False

    @contextmanager
    def held(self, num_cpus: int | None) -> Iterator[bool]:
        """Stay connected within the block. Yields True if we started this Ray ourselves."""
        with self._lock:
            if not self._sweeps:
                self._open(num_cpus)
            self._sweeps += 1
        try:
            yield self._is_ours
        finally:
            with self._lock:
                self._sweeps -= 1
                if not self._sweeps:
                    self._undo.close()

    def _open(self, num_cpus: int | None) -> None:
        address = os.environ.get("RAY_ADDRESS") or "local"
        self._is_ours = not ray.is_initialized() and address == "local"
        if ray.is_initialized():
            return
        with ExitStack() as undo:
            if self._is_ours:
                # Ray read this switch when it was imported. On, it seeks the outward address.
                patch(undo, ray_constants, "ENABLE_RAY_CLUSTER", lambda _: False)
                address = undo.enter_context(_started(num_cpus))
            undo.callback(ray.shutdown)  # It only disconnects.
            ray.init(address, logging_level=logging.ERROR)
            undo.callback(time.sleep, _LOG_DELAY_S)  # For the last lines that tasks printed.
            self._undo = undo.pop_all()


connection = _Connection()


def most_gpus(is_ours: bool) -> float:
    """A Ray that this process started cannot grow. Any other may have an autoscaler."""
    node = worker.global_worker.node
    is_fixed = is_ours or (node and node.head)
    return float(ray.cluster_resources().get("GPU", 0)) if is_fixed else math.inf


@contextmanager
def _started(num_cpus: int | None) -> Iterator[str]:
    """Start Ray in a child process, which exits with ours, and yield its address."""
    with tempfile.TemporaryDirectory(prefix="jaxinspect-ray-") as folder:
        home = Path(folder)
        # Without this file, Ray asks cloud metadata servers where it is, statistics or not.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        script = Path(__file__).with_name("head.py")
        options = json.dumps({"num_cpus": num_cpus})
        with (
            open(home / "log", "w") as log,
            subprocess.Popen(
                [sys.executable, "-P", script, options],
                env=_environment(home),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the sweep, which then stops Ray.
            ) as head,
        ):
            try:
                yield _address_of(head, home)
            finally:
                head.terminate()  # A fork of this process may hold the pipe open.


def _token() -> dict[str, str]:
    """What lets this process into its Ray: the user's own token, else a new one.

    A new one stays in our environment, since Ray keeps the first that it reads for good.
    """
    file = Path.home() / ".ray" / "auth_token"
    if not (os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")):
        if file.exists():
            return {"RAY_AUTH_TOKEN_PATH": str(file)}
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    return {}


def _environment(home: Path) -> dict[str, str]:
    token = _token()
    return {
        **os.environ,
        **token,
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(home),
        "USERPROFILE": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It selects loopback, on Linux too.
    }


def _address_of(head: subprocess.Popen[bytes], home: Path) -> str:
    deadline = time.monotonic() + _START_S
    while not (home / "address").exists():
        if head.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(
                "Ray did not start. Start one yourself with ray.init(), or pass engine='local'. "
                f"It said:\n{(home / 'log').read_text(errors='replace')[-2000:]}"
            )
        time.sleep(0.05)
    return (home / "address").read_text()
