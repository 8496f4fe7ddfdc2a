"""A real Chromium and a real JupyterLab, both kept to loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from browsing import Lab, Panel
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS
        )


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1040, "height": 1000})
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


@pytest.fixture(scope="package")
def lab_server(tmp_path_factory):
    home, token = tmp_path_factory.mktemp("lab"), secrets.token_hex(8)
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(home / name) for name in names}
    environment |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-m", "jupyterlab", f"--config={ROOT / 'scripts/jupyter_config.py'}"]
    command += [
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
        f"--ServerApp.root_dir={home}",
    ]
    with open(home / "log", "w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not list(home.glob("JUPYTER_RUNTIME_DIR/jpserver-*-open.html")):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.2)
        info = json.loads(next(home.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")).read_text())
        yield home, f"http://127.0.0.1:{info['port']}", token
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture
def lab(page, lab_server):
    lab = Lab(page, *lab_server)
    yield lab
    lab.shut_down_kernels()
