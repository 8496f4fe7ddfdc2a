"""The panel in Chromium: how soon it answers, alone and among fifty, and what a notebook keeps."""

import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
from harness import Figure, gpt, seconds

import jaxinspect as ji

LAYERS = 48
PANELS = 50
ROUNDS = 7
_SETUP = """\
%load_ext jaxinspect
import gc, jax, jaxinspect as ji
from workloads import gpt
small = jax.eval_shape(lambda: gpt.init(1))"""
_LARGE = f"ji.inspect(gpt.loss, jax.eval_shape(lambda: gpt.init({LAYERS})), gpt.batch()).adjoint()"
_SMALL = "%%jaxinspect\njax.jit(jax.grad(gpt.loss)).trace(small, gpt.batch());"
# Each recording has one log, which holds all that it saw.
_COUNT = "print(sum(type(x) is ji.model.Log for x in gc.get_objects()), 'logs')"
_LIVE_PANELS = """() => jupyterapp.shell.currentWidget.content.widgets.filter(
    (cell) => cell.node.querySelector(".ji-panel")).length"""
_RELOAD_S = 60

# A task that is queued in an animation frame runs once that frame has been painted.
_CLICK_TO_PAINT = """async (target) => {
    const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    await painted();
    const start = performance.now();
    target.dispatchEvent(new MouseEvent("click", { bubbles: true }));
    await painted();
    return performance.now() - start;
}"""


def _latencies(panel: Any) -> dict[str, float]:
    """In milliseconds: for each kind of click, the median at the box where it is slowest."""
    stack, up = f"∂ block ×{LAYERS}", panel.button("Close this box")
    clicks = [
        ("select", panel.item(stack)),
        ("open", panel.item(stack).locator(".opener")),
        ("open", panel.item("attention").locator(".opener")),
        ("select", panel.item("∂ einsum")),
        ("open", up),
        ("open", up),
    ]
    rounds = [[target.evaluate(_CLICK_TO_PAINT) for _, target in clicks] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return {
        kind: max(ms for (each, _), ms in zip(clicks, medians, strict=True) if each == kind)
        for kind in ("open", "select")
    }


def _click_figures(where: str, latencies: dict[str, float]) -> Iterator[Figure]:
    yield Figure(f"Opening a box at {LAYERS} layers, {where}", latencies["open"], 100, " ms")
    yield Figure(f"Selecting a box at {LAYERS} layers, {where}", latencies["select"], 100, " ms")


def _show(lab: Any, cell: int) -> None:
    lab.run_cell(cell)
    lab.cells.nth(cell).locator(".ji-panel").wait_for(state="attached")


def _kept_by_running_again(lab: Any, cell: int) -> int:
    """How many more recordings the kernel holds after `ROUNDS` more runs of the cell."""

    def count() -> int:
        lab.run_cell(PANELS + 1)
        return int(lab.cells.last.get_by_text(re.compile(r"\d logs")).text_content().split()[0])

    before = count()
    assert before >= PANELS - 1, f"The count missed recordings that are shown: it found {before}."
    for _ in range(ROUNDS):
        _show(lab, cell)
    return count() - before


def _lost_by_reloading(lab: Any) -> int:
    lab.reload()
    deadline = time.monotonic() + _RELOAD_S
    while (lost := PANELS - lab.page.evaluate(_LIVE_PANELS)) and time.monotonic() < deadline:
        lab.page.wait_for_timeout(500)
    return lost


def _in_jupyterlab(lab: Any) -> Iterator[Figure]:
    lab.create(_SETUP, _LARGE, *[_SMALL] * (PANELS - 1), _COUNT)
    lab.run_cell(0)
    _show(lab, 1)
    alone = _latencies(lab.panel(1))
    yield from _click_figures("in JupyterLab", alone)

    times = [seconds(partial(_show, lab, cell)) for cell in range(2, PANELS + 1)]
    slowdown = statistics.median(times[-ROUNDS:]) / statistics.median(times[:ROUNDS])
    yield Figure(f"Running a cell and drawing its panel, the {PANELS}th ÷ the first", slowdown, 2)
    crowded = _latencies(lab.panel(1))
    yield from _click_figures(f"among {PANELS} panels", crowded)
    yield Figure(f"A click among {PANELS} panels ÷ alone", crowded["open"] / alone["open"], 2)
    kept = _kept_by_running_again(lab, PANELS)
    yield Figure(f"Old recordings that are kept, of a cell run {ROUNDS} times", kept, 0, "")
    yield Figure(f"Panels that a reload loses, of {PANELS}", _lost_by_reloading(lab), 0, "")
    lab.shut_down_kernels()


def figures() -> Iterator[Figure]:
    from browsing import Lab, Panel, chromium, lab_server
    from playwright.sync_api import sync_playwright

    adjoint = ji.inspect(gpt.loss, jax.eval_shape(lambda: gpt.init(LAYERS)), gpt.batch()).adjoint()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page = chromium(playwright).new_page(viewport={"width": 1200, "height": 1000})
        path = Path(folder) / "page.html"
        path.write_text(adjoint.to_html(), encoding="utf-8")
        page.goto(path.as_uri())
        yield from _click_figures("as a page", _latencies(Panel(page.locator(".ji-panel"))))
        with lab_server(Path(folder)) as server:
            yield from _in_jupyterlab(Lab(page, *server))
