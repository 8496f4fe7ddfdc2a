import pytest

from jaxinspect.compiled import runner


@pytest.fixture(autouse=True)
def brief_repeats(monkeypatch):
    monkeypatch.setattr(runner, "BUDGET_S", 0.02)
