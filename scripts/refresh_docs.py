"""Runs the tutorials to renew their outputs, and takes the screenshots for the manual.

`refresh_docs.py 01` does only the tutorials whose names start so.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from browsing import Lab, Panel, chromium, lab_server  # noqa: E402


def open_the_first_look(panel: Panel) -> None:
    panel.select("loss")


def open_the_mirror(panel: Panel) -> None:
    panel.open("layer ×4")
    panel.select("∂ feed_forward")


def colour_by_magnitude(panel: Panel) -> None:
    panel.root.get_by_label("Colour by").select_option("magnitude")
    panel.root.locator(".ji-ramp").wait_for()
    panel.select("∂ layer ×12")
    panel.button("Show values").click()
    panel.details.get_by_role("img", name="Heatmap").scroll_into_view_if_needed()


def show_the_stop(panel: Panel) -> None:
    panel.details.locator(".ji-figures").wait_for()


def show_the_finished_sweep(panel: Panel) -> None:
    panel.root.get_by_text("3 done · 1 failed").wait_for()


def show_both_values(panel: Panel) -> None:
    panel.root.locator(".ji-three").wait_for()


def show_the_slowest_line(panel: Panel) -> None:
    panel.tab("Timeline")
    panel.rows.first.click()


# Image: the tutorial, the index of its code cell, and what to do in the panel.
SCREENSHOTS = {
    "panel.png": ("01-first-look.ipynb", 2, open_the_first_look),
    "mirror.png": ("04-backward-pass.ipynb", 2, open_the_mirror),
    "debugger.png": ("05-stepping.ipynb", 7, show_the_stop),
    "values.png": ("05-stepping.ipynb", 11, colour_by_magnitude),
    "sweep.png": ("09-sweeps.ipynb", 2, show_the_finished_sweep),
    "compare.png": ("14-finite-but-wrong.ipynb", 2, show_both_values),
    "timeline.png": ("15-where-the-time-goes.ipynb", 1, show_the_slowest_line),
}


def renew(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False, store_widget_state=False).execute()
    notebook.metadata.pop("language_info", None)
    for output in (x for cell in notebook.cells for x in cell.get("outputs", ())):
        if "application/vnd.jupyter.widget-view+json" in output.get("data", ()):
            output.data.pop("text/html", None)  # A whole page, where the still picture will do.
    nbformat.write(notebook, path)


def photograph(image: str, tutorial: Path, cell: int, pose: Callable[[Panel], None]) -> None:
    cells = nbformat.read(tutorial, as_version=4).cells
    with (
        tempfile.TemporaryDirectory() as home,
        lab_server(Path(home)) as server,
        sync_playwright() as playwright,
    ):
        page = chromium(playwright).new_page(
            viewport={"width": 1200, "height": 1100}, device_scale_factor=1.5
        )
        lab = Lab(page, *server)
        lab.run(*[x.source for x in cells if x.cell_type == "code"][: cell + 1])
        pose(lab.panel(cell))
        lab.cells.nth(cell).screenshot(path=ROOT / "docs/images" / image)
        lab.shut_down_kernels()


if __name__ == "__main__":
    prefixes = tuple(sys.argv[1:]) or ("",)
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        if path.name.startswith(prefixes):
            renew(path)
    for image, (name, *steps) in SCREENSHOTS.items():
        if name.startswith(prefixes):
            photograph(image, ROOT / "notebooks" / name, *steps)
