"""Real Ray. The cases are in the files that these run, each in a process kept to loopback."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from isolating import run_isolated

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")


@pytest.mark.parametrize("cases", ["on_users_ray.py", "on_own_ray.py"])
def test_on_real_ray(cases):
    path = Path(__file__).with_name(cases)
    assert " passed" in run_isolated("-m", "pytest", "-q", "-p", "no:cacheprovider", path)
