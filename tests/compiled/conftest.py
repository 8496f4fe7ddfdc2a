import pytest

from jaxinspect.compiled import executables


@pytest.fixture(autouse=True)
def brief_repeats(monkeypatch):
    monkeypatch.setattr(executables, "BUDGET_S", 0.02)
