"""The pytest plugin. Every pytest run loads it, so it imports the rest only when a test asks."""

from collections.abc import Callable, Generator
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
def jax_expect() -> Callable[..., "Expectation"]:
    """`jaxinspect.expect`, for a part of a test: `with jax_expect(max_traces=1): ...`"""
    from .expectations import expect

    return expect


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """The marker covers the body of a test, and not its fixtures."""
    __tracebackhide__ = True
    if (marker := item.get_closest_marker("jax_expect")) is None:
        return (yield)
    from .expectations import expect

    with expect(*marker.args, **marker.kwargs):
        return (yield)
