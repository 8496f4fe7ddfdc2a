"""Code that is installed: its lines in findings and breakpoints, and `packages=`."""

import importlib
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji

MODEL = """\
import jax.numpy as jnp
def model(x):
    h = jnp.tanh(x)
    return _head(h)
def _head(h):
    return jnp.log(h)
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    (folder / "mylab").mkdir(parents=True)
    (folder / "mylab" / "__init__.py").write_text("")
    (folder / "mylab" / "net.py").write_text(MODEL)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in ("mylab", "mylab.net"):
        sys.modules.pop(name, None)


@pytest.fixture
def loss(site):
    net = importlib.import_module("mylab.net")
    return lambda x: net.model(net.model(x)).sum()


def test_a_finding_names_the_line_in_the_package_too(loss):
    finding = ji.inspect(loss, -jnp.ones(3)).diagnose()[0]
    assert finding.location.file == __file__
    assert [str(x) for x in finding.library_lines] == ["net.py:6"]
    assert "net.py:6, in _head\n    return jnp.log(h)" in str(finding)


def test_a_package_that_pip_put_beside_the_users_code_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "vendored-1.0.dist-info").mkdir()
    (tmp_path / "vendored-1.0.dist-info" / "RECORD").write_text("vendored.py,,\n")
    (tmp_path / "vendored.py").write_text(MODEL)
    (tmp_path / "beside.py").write_text("import vendored\nloss = lambda x: vendored.model(x)\n")
    monkeypatch.syspath_prepend(tmp_path)
    loss = importlib.import_module("beside").loss
    del sys.modules["beside"], sys.modules["vendored"]
    [finding] = ji.inspect(loss, -jnp.ones(3)).diagnose()
    assert [*map(str, (finding.location, *finding.library_lines))] == [
        "beside.py:2",
        "vendored.py:6",
    ]


@pytest.mark.parametrize(("line", "op"), [(3, "tanh"), (4, "log"), (6, "log")])
def test_a_breakpoint_stops_at_each_run_of_a_line_in_a_package(loss, line, op):
    run = ji.inspect(loss, jnp.ones(3)).debug()
    run.break_at(line=f"mylab/net.py:{line}")
    stops = [run.resume() for _ in range(3)]
    assert [x.node and x.node.op for x in stops] == [op, op, None]
    assert stops[0].reason == f"net.py:{line}"


def test_a_condition_holds_at_a_line_in_a_package(loss):
    run = ji.inspect(loss, jnp.ones(3)).debug()
    run.break_at(line="net.py:6", when="nan")
    assert run.resume().node is [x for x in run.graph.nodes if x.op == "log"][1]


@pytest.mark.parametrize("name", ["mylab", "mylab.net"])
def test_a_named_package_is_the_users_own_for_that_recording(loss, name):
    with ji.record(packages=[name]) as own:
        jax.jit(lambda x: loss(x))(-jnp.ones(3))
    with ji.record() as other:
        jax.jit(lambda x: loss(x))(-jnp.ones(3))
    assert str(own.diagnose()[0].location) == "net.py:6"
    assert other.diagnose()[0].location.file == __file__
    run = own.program("<lambda>").debug()
    run.break_at(line="net.py:3")
    assert str(run.resume().location) == "net.py:3"


@pytest.mark.parametrize("packages", [["mylba"], ["mylab.nett"], ["my-lab"], [jnp], ["jax"], 3])
def test_a_wrong_name_is_refused_at_the_users_line(site, packages):
    with pytest.raises(ValueError, match=r"At test_packages.py:\d+: .*(Pass|Leave)"):
        ji.record(packages=packages)
    assert "mylab" not in sys.modules


def test_the_command_line_takes_packages(site, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import jax, mylab.net\njax.jit(mylab.net.model)(-jax.numpy.ones(3))\n")
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "jaxinspect", "run", "--packages", "mylab", "--json", script]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=True
    )
    assert '"function": "_head"' in done.stderr
