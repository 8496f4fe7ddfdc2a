import pytest

from jaxinspect.timing import executables


@pytest.fixture(autouse=True)
def brief_repeats(monkeypatch):
    monkeypatch.setattr(executables, "BUDGET_S", 0.02)
