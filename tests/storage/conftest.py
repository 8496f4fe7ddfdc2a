from pathlib import Path

import pytest

from jaxinspect.storage.versions import NEWEST


@pytest.fixture
def sample():
    return Path(__file__).parent / "samples" / f"format-{NEWEST}.jir"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jir"
