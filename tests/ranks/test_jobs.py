"""Real `jax.distributed`. The cases are in the file that this runs, kept to loopback."""

from pathlib import Path

from isolating import run_isolated


def test_on_real_processes():
    path = Path(__file__).with_name("on_loopback.py")
    assert " passed" in run_isolated("-m", "pytest", "-q", "-p", "no:cacheprovider", path)
