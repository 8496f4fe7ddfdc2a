"""What a person does with the panel, and with the notebook around it."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect

ROOT = Path(__file__).parent.parent
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def chromium(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)


def chosen_browser(playwright):
    """`scripts/notebooks` names Firefox, and keeps it to loopback."""
    if path := os.environ.get("JAXINSPECT_TEST_FIREFOX"):
        return playwright.firefox.launch(channel="moz-firefox", executable_path=path)
    return chromium(playwright)


def _choose_kernel(home):
    """`scripts/notebooks` names a Python that has Colab's versions."""
    if python := os.environ.get("JAXINSPECT_TEST_KERNEL"):
        folder = home / "JUPYTER_DATA_DIR/kernels/python3"
        folder.mkdir(parents=True)
        command = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": command, "display_name": "Python 3", "language": "python"}
        (folder / "kernel.json").write_text(json.dumps(spec))


@contextmanager
def lab_server(home):
    """JupyterLab and Notebook 7 on loopback, with all of their state in `home`."""
    token = secrets.token_hex(8)
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(home / name) for name in names}
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])  # Ahead of any installed copy.
    environment |= {"JUPYTER_TOKEN": token, "PYTHONPATH": paths, "JUPYTER_PREFER_ENV_PATH": "0"}
    _choose_kernel(home)
    command = [sys.executable, "-m", "jupyterlab", f"--config={ROOT / 'scripts/jupyter_config.py'}"]
    command += [
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        f"--JupyterNotebookApp.app_settings_dir={ROOT / 'scripts/lab-settings'}",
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


class Panel:
    def __init__(self, root):
        self.root = root
        self.canvas = root.locator(".ji-canvas")
        self.details = root.locator(".ji-details")
        self.crumbs = root.locator(".ji-crumbs")
        self.items = root.locator(".ji-canvas .item")
        self.selected = root.locator(".ji-canvas .item.selected .label")
        self.rows = root.locator("tbody tr")
        self.findings = root.locator(".ji-finding")
        self.current_line = root.locator(".ji-details .ji-source .current").first

    def item(self, label):
        exact = self.root.page.locator(".label", has_text=re.compile(f"^{re.escape(label)}$"))
        return self.items.filter(has=exact).first

    def select(self, label):
        self.root.get_by_role("button", name="Fit to view").click()
        self.item(label).locator(".label").click()

    def open(self, *labels):
        for label in labels:
            self.root.get_by_role("button", name="Fit to view").click()
            self.item(label).locator(".opener").click()

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def section(self, title):
        heading = self.root.page.get_by_role("heading", name=title)
        return self.details.locator("section").filter(has=heading)

    def enter(self, label, number):
        self.root.get_by_label(label, exact=True).fill(str(number))
        self.root.page.keyboard.press("Enter")

    def tab(self, name):
        self.root.get_by_role("tab", name=name).click()

    def search(self, text):
        self.root.get_by_role("searchbox").fill(text)
        return self.root.get_by_role("listbox").get_by_role("option")


class Lab:
    route = "doc/tree"

    def __init__(self, page, home, url, token):
        self.page, self.home, self.url, self.token = page, home, url, token
        self.cells = page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-CodeCell")

    def run(self, *sources):
        """Opens a new notebook with these cells, and runs them."""
        self.create(*sources)
        self.command("notebook:run-all-cells")

    def create(self, *sources):
        self.name = f"{uuid.uuid4().hex}.ipynb"
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(
            nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.home / self.name
        )
        self.open()
        self.wait_for_kernel()

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'",
            timeout=120_000,
        )

    def open(self):
        self.page.goto(f"{self.url}/{self.route}/{self.name}?token={self.token}&reset")
        expect(self.cells.first).to_be_attached(timeout=120_000)

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }",
            [name, arguments],
        )

    def activate(self, cell):
        self.page.evaluate("x => jupyterapp.shell.currentWidget.content.activeCellIndex = x", cell)

    def run_cell(self, cell):
        self.activate(cell)
        self.command("notebook:run-cell")

    def start_cell(self, cell):
        """Without waiting for it to end."""
        self.activate(cell)
        self.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")

    def start_all(self):
        self.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")

    def reload(self):
        self.command("docmanager:save")
        self.open()

    def restart_kernel(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def panel(self, cell):
        self.cells.nth(cell).scroll_into_view_if_needed()
        root = self.cells.nth(cell).locator(".ji-panel")
        root.scroll_into_view_if_needed(timeout=60_000)
        return Panel(root)

    def shut_down_kernels(self):
        self.page.evaluate(
            "async () => { await window.jupyterapp?.serviceManager.sessions.shutdownAll(); }"
        )


class Notebook7(Lab):
    route = "notebooks"
