"""The pytest plugin.

Every pytest run in the environment loads it, however old that pytest is. So it imports the rest,
and wraps a hook, only when a test asks.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .expectations import Expectation

_MARKER = (
    "jax_expect(max_traces=None, max_compiles=None, max_callback_calls=None, "
    "max_residual_bytes=None, fail_on=None): run the test under jaxinspect.expect()"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("jaxinspect").addoption(
        "--jaxinspect-html",
        metavar="DIR",
        help="record every test, and save the page of each one that fails in DIR",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if folder := config.getoption("jaxinspect_html"):
        from .pytest_pages import Pages

        config.pluginmanager.register(Pages(config.invocation_params.dir / folder))


@pytest.fixture(scope="session")
def jax_expect() -> Callable[..., Expectation]:
    """`jaxinspect.expect`, for a part of a test: `with jax_expect(max_traces=1): ...`"""
    from .expectations import expect

    return expect


@pytest.hookimpl(trylast=True)  # After the fixtures, which may add markers.
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("jax_expect"):
        item.config.pluginmanager.import_plugin("jaxinspect.pytest_marker")
