"""A real Chromium and a real JupyterLab, both kept to loopback."""

import pytest
from browsing import Lab, Notebook7, Panel, chosen_browser, lab_server
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 90_000  # For a busy machine. Only a failure waits this long.
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")  # No longer: Playwright's event loop would block IPython's.
def browser():
    with sync_playwright() as playwright:
        yield chosen_browser(playwright)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1040, "height": 1000})
    page.set_default_timeout(PATIENCE_MS)
    yield page
    page.context.close()


@pytest.fixture
def show(page, tmp_path):
    """Opens an exported page. It must raise no error, open no dialog and make no request."""
    problems = []
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url),
    )

    def open_page(subject):
        path = tmp_path / "page.html"
        path.write_text(subject.to_html(), encoding="utf-8")
        page.set_viewport_size({"width": 900, "height": 620})
        page.goto(path.as_uri())
        return Panel(page.locator(".ji-panel"))

    yield open_page
    assert problems == []


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with lab_server(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture
def lab(request, page, server):
    """The panel's script must raise no error in it."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    lab = {"lab": Lab, "notebook": Notebook7}[getattr(request, "param", "lab")](page, *server)
    yield lab
    lab.shut_down_kernels()
    assert [stack for stack in errors if "blob:" in stack] == []
