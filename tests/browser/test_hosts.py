"""The panel outside JupyterLab: in marimo, and where no widget can run."""

import os
import socket
import subprocess
import sys
import time

import nbformat
import pytest
from browsing import ROOT, Panel
from nbclient import NotebookClient
from playwright.sync_api import expect

RECORD = """\
import jax, jax.numpy as jnp, jaxinspect as ji
def loss(w):
    return jnp.linalg.norm(w)
with ji.record() as recording:
    jax.jit(jax.grad(loss))(jnp.zeros(3))
"""
MARIMO = f"""\
import marimo
app = marimo.App()

@app.cell
def _():
    {RECORD.replace(chr(10), chr(10) + "    ")}recording
    return
"""


@pytest.fixture
def marimo(tmp_path):
    (tmp_path / "app.py").write_text(MARIMO)
    (tmp_path / ".marimo.toml").write_text("[runtime]\nauto_instantiate = true\n")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folders = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"), str(tmp_path))
    environment = os.environ | folders | {"MARIMO_SKIP_UPDATE_CHECK": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "marimo", "edit", "app.py", "--headless", "--no-token"]
    command += ["--skip-update-check", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
        server.terminate()


def test_the_live_panel_in_marimo_has_its_styles_and_answers(marimo, page):
    page.route(lambda url: url.startswith("http") and marimo not in url, lambda x: x.abort())
    page.goto(marimo)
    panel = Panel(page.locator(".ji-panel"))
    expect(panel.root).to_have_css("border-top-width", "1px")
    panel.button("Diagnose").click()
    expect(panel.findings.first).to_contain_text("the derivative of sqrt")
    panel.tab("Graph")
    expect(panel.items.first).to_be_visible()


def outputs_of(source):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    NotebookClient(notebook, store_widget_state=False).execute(
        env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    return [x.data["text/html"] for x in notebook.cells[0].outputs if "data" in x]


@pytest.mark.parametrize("lacking", ["", "import sys; sys.modules['anywidget'] = None\n"])
def test_the_page_shows_where_the_front_end_or_the_kernel_has_no_widgets(lacking, page, tmp_path):
    outputs = outputs_of(f"{lacking}{RECORD}recording")
    path = tmp_path / "viewer.html"
    path.write_text(f"<meta charset='utf-8'>{''.join(outputs)}", encoding="utf-8")
    page.goto(path.as_uri())
    panel = Panel(page.frame_locator("iframe").locator(".ji-panel"))
    expect(panel.findings.first).to_contain_text("NaN in the gradient of w")
    panel.tab("Graph")
    expect(panel.items.first).to_be_visible()
    expect(page.locator(".ji-still")).to_be_hidden()
