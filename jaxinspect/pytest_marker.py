"""Runs a marked test under `expect`. The first such test loads this."""

from collections.abc import Generator

import pytest

from .expectations import expect


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """The marker covers the body of a test, and not its fixtures."""
    __tracebackhide__ = True
    if (marker := item.get_closest_marker("jax_expect")) is None:
        return (yield)
    with expect(*marker.args, **marker.kwargs):
        return (yield)
