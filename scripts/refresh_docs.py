"""Runs the tutorials to renew their outputs, and takes the screenshots for the manual.

`refresh_docs.py 01` does only the tutorials whose names start so.
"""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from browsing import Lab, chromium, lab_server  # noqa: E402

# Image: the tutorial, the index of its code cell, the boxes to open, and the one to select.
SCREENSHOTS = {
    "panel.png": ("01-first-look.ipynb", 2, [], "loss"),
    "mirror.png": ("02-backward-pass.ipynb", 2, ["layer ×4"], "∂ feed_forward"),
}


def renew(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False, store_widget_state=False).execute()
    notebook.metadata.pop("language_info", None)
    nbformat.write(notebook, path)


def photograph(image: str, tutorial: Path, cell: int, opened: list[str], selected: str) -> None:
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
        panel = lab.panel(cell)
        panel.open(*opened)
        panel.select(selected)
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
