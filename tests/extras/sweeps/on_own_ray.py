"""Sweeps that start a Ray of their own. `test_ray.py` runs this file."""

import ipaddress
import os
import signal
import time
from concurrent.futures import CancelledError
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import ray
from isolating import assert_isolated
from ray._private import ray_constants

import jaxinspect as ji
from jaxinspect.extras.sweeps import connection


def test_it_keeps_to_loopback_and_is_stopped_after_an_interrupt(capsys):
    assert_isolated()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    driver, before = os.getpid(), set(Path.home().iterdir())

    def task(index):
        if index:
            os.kill(driver, signal.SIGINT)
            time.sleep(600)
        print("from the worker")
        started = psutil.Process(driver).children(recursive=True)
        sockets = psutil.net_connections()
        hosts = {x.laddr.ip for x in sockets if x.pid in {y.pid for y in started}}
        home = Path(psutil.Process().parent().environ()["HOME"])
        config = (home / "ray_bootstrap_config.yaml").read_text()
        return Path.home(), home, config, hosts, [x.pid for x in started]

    first, second = ji.sweep(task, 2, "ray", num_cpus=1)
    assert isinstance(second.error, CancelledError)
    tasks_home, rays_home, config, hosts, pids = first.value
    assert tasks_home == Path.home() != rays_home and config == "{}\n"
    assert hosts and all(ipaddress.ip_address(x.removeprefix("::ffff:")).is_loopback for x in hosts)
    assert "from the worker" in capsys.readouterr().out

    assert not ray.is_initialized() and not rays_home.exists()
    assert set(Path.home().iterdir()) - before == {Path.home() / "ray"}  # RAY_TMPDIR
    deadline = time.monotonic() + 30
    while left := [x for x in psutil.process_iter(["status"]) if x.pid in pids]:
        if all(x.info["status"] == psutil.STATUS_ZOMBIE for x in left):
            break
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


def test_the_switches_are_set_whatever_the_user_has(monkeypatch, tmp_path):
    """With no Ray started, so that a fault here could reach nothing."""
    seen = []
    monkeypatch.setattr(connection, "_started", lambda _: nullcontext("127.0.0.1:1"))
    monkeypatch.setattr(ray, "init", lambda *_, **__: seen.append(ray_constants.ENABLE_RAY_CLUSTER))
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    switches = "RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    for name in switches:
        monkeypatch.setenv(name, "1")
    with pytest.raises(KeyError), connection.connection.held(1), connection.connection.held(1):
        raise KeyError
    assert seen == [False] and ray_constants.ENABLE_RAY_CLUSTER
    assert [connection._environment(tmp_path)[name] for name in switches] == ["0", "0"]
