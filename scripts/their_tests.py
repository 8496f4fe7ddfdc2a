"""Runs other projects' tests with and without a recording. It is also the plugin that records.

`their_tests.py FOLDER [PROJECT ...]` exits with 1 if an outcome differs, or jaxinspect has a fault.
"""

import json
import os
import subprocess
import sys
import tarfile
import warnings
from collections import Counter
from collections.abc import Generator
from importlib.metadata import version
from pathlib import Path

import pytest

import jaxinspect as ji

SUITES = {
    "flax": [
        "tests/nnx/transforms_test.py",
        "tests/nnx/module_test.py",
        "tests/nnx/optimizer_test.py",
        "tests/nnx/rngs_test.py",
        "tests/linen/linen_transforms_test.py",
        "tests/linen/linen_module_test.py",
    ],
    "optax": ["optax/losses", "optax/transforms", "optax/schedules", "optax/tree_utils"],
}
_LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_outcomes: dict[str, str] = {}
_faults: dict[str, str] = {}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    if not os.environ["THEIR_TESTS"].endswith("recorded.json"):
        return (yield)
    recording = ji.record().__enter__()
    try:
        return (yield)
    finally:
        with warnings.catch_warnings(record=True, action="always") as caught:
            recording.__exit__(*sys.exc_info())
        if caught:
            _faults[item.nodeid] = str(caught[0].message)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish() -> None:
    Path(os.environ["THEIR_TESTS"]).write_text(json.dumps([_outcomes, _faults]))


def fetch(project: str, folder: Path) -> Path:
    """The source of the release that is installed."""
    source = folder / f"{project}-{version(project)}"
    if not source.exists():
        download = ["pip", "download", "--quiet", "--no-deps", "--no-binary", project]
        wanted = f"{project}=={version(project)}"
        subprocess.run([sys.executable, "-m", *download, "--dest", folder, wanted], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return source


def run(project: str, source: Path, mode: str) -> list[dict[str, str]]:
    report = source / f"{mode}.json"
    environment = os.environ | {
        "THEIR_TESTS": str(report),
        "PYTHONPATH": str(Path(__file__).parent),
    }
    # Left to itself, pytest would climb up to this project's settings.
    options = ["-q", "-p", "their_tests", "-c", "pyproject.toml", "--confcutdir", "."]
    command = [*_LOOPBACK_ONLY, sys.executable, "-m", "pytest", *options, *SUITES[project]]
    with open(source / f"{mode}.log", "w") as log:
        subprocess.run(command, cwd=source, env=environment, stdout=log, stderr=log, check=False)
    return json.loads(report.read_text())


def main(folder: Path, projects: list[str]) -> int:
    problems = 0
    for project in projects or SUITES:
        source = fetch(project, folder.resolve())
        (plain, _), (recorded, faults) = (run(project, source, x) for x in ("plain", "recorded"))
        changed = [test for test in plain | recorded if plain.get(test) != recorded.get(test)]
        counts = ", ".join(f"{n:,} {what}" for what, n in Counter(plain.values()).items())
        print(f"{source.name}: {counts or 'no test ran'}; {len(changed)} differ when recorded")
        for test in changed:
            print(f"  {test}: {plain.get(test)}, but {recorded.get(test)} when recorded")
        for test, fault in faults.items():
            print(f"  {test}: {fault}")
        problems += len(changed) + len(faults) + (not plain)
    return int(problems > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
