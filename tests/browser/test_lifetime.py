"""A panel through a reload of the page, the end of its kernel, and another run of its cell."""

import re

import pytest
from playwright.sync_api import expect

SETUP = """\
%load_ext jaxinspect
import jax, jax.numpy as jnp, jaxinspect as ji

def norm(x):
    squares = (x**2).sum()
    return jnp.sqrt(squares)"""

STEP = """\
%%jaxinspect
step = jax.jit(jax.grad(norm))
step(jnp.zeros(2)), step(jnp.ones(3));"""

NEVER_ANSWER = """
import threading
from jaxinspect.widgets.tabs import request_handlers
request_handlers()["diagnose"] = lambda *_: threading.Event().wait()"""


@pytest.mark.parametrize("lab", ["lab", "notebook"], indirect=True)
def test_a_reloaded_page_keeps_the_diagnosis_the_timings_and_the_debuggers_place(lab):
    lab.run(SETUP, STEP, "ji.inspect(norm, jnp.ones(2)).debug()")
    panel = lab.panel(1)
    panel.button("Diagnose").click()
    expect(panel.findings.first).to_contain_text("jnp.sqrt(squares)")
    panel.tab("Run")
    panel.root.get_by_role("button", name="Time each stage").click()
    expect(panel.root.locator(".ji-result h3")).to_contain_text("Timing of norm")
    lab.panel(2).button("Step (n)").click()
    expect(lab.panel(2).current_line).to_contain_text("jnp.sqrt(squares)")

    lab.reload()
    expect(lab.panel(2).current_line).to_contain_text("jnp.sqrt(squares)")
    panel = lab.panel(1)
    expect(panel.findings.first).to_contain_text("jnp.sqrt(squares)")
    expect(lab.cells.nth(1).locator(".ji-still")).to_be_hidden()
    panel.button("Show values").click()
    expect(panel.details.locator(".ji-value .ji-path")).to_have_text("inf")
    panel.tab("Run")
    expect(panel.root.locator(".ji-result h3")).to_contain_text("Timing of norm")


# ipywidgets' poll for a model sleeps until the models are restored and its two seconds are over.
OVERSLEEP = """{
  const [sleep, toURL, sleepers] = [setTimeout, URL.createObjectURL, []];
  window.setTimeout = (wake, ms, ...rest) =>
    ms === 100 && new Error().stack.includes("get_model") && !window.isAwake
      ? (window.sleeping = sleepers.push(wake))
      : sleep(wake, ms, ...rest);
  const wakeAll = () => (window.isAwake = true) && sleepers.splice(0).map((wake) => wake());
  URL.createObjectURL = (blob) => (sleepers.length && sleep(wakeAll, 2100), toURL(blob));
}"""
BUSY = """\
import os, time
print("busy")
while not os.path.exists("{}"):
    time.sleep(0.02)"""


def test_widgets_that_are_restored_too_late_for_ipywidgets_are_drawn(lab):
    lab.page.set_viewport_size({"width": 1040, "height": 3000})
    shown = [STEP, "ji.inspect(norm, 1.0)", "ji.sweep(lambda task: float(task), 2);"]
    lab.create(SETUP, *shown, BUSY.format("restore"))
    lab.start_all()
    expect(lab.cells.last.locator(".jp-OutputArea")).to_contain_text("busy")
    errors = []
    lab.page.on("console", lambda message: errors.append(message.text))
    lab.page.add_init_script(OVERSLEEP)
    lab.reload()
    lab.page.wait_for_function("window.sleeping >= 3")
    expect(lab.cells.nth(1).locator(".ji-still")).to_contain_text("as soon as that kernel is free")

    (lab.home / "restore").touch()
    for cell in (1, 2, 3):
        expect(lab.cells.nth(cell).locator(".ji-panel")).to_have_count(1)
        expect(lab.cells.nth(cell).locator(".ji-still")).to_be_hidden()
    assert sum("widget model not found" in text for text in errors) == 3
    lab.panel(1).button("Diagnose").click()
    expect(lab.panel(1).findings.first).to_contain_text("jnp.sqrt(squares)")


ENDLESS_TIMING = """
import pathlib, time
from jaxinspect.widgets.tabs import request_handlers

def endless(subject, params, progress):
    try:
        while True:
            progress("Timing", None)
            time.sleep(0.02)
    finally:
        pathlib.Path("stopped").touch()

request_handlers()["time"] = endless"""


def test_cancel_stops_the_work_while_a_cell_runs(lab):
    lab.create(
        SETUP + ENDLESS_TIMING, "ji.inspect(norm, 1.0)", BUSY.format("stopped") + "\n'end' + 'ed'"
    )
    lab.run_cell(0), lab.run_cell(1)
    panel = lab.panel(1)
    panel.tab("Run")
    panel.root.get_by_role("button", name="Time each stage").click()
    expect(panel.root.locator(".ji-run .ji-task")).to_contain_text("Timing…")
    lab.start_cell(2)
    output = lab.cells.nth(2).locator(".jp-OutputArea")
    expect(output).to_contain_text("busy")
    panel.button("Cancel").click()
    expect(output).to_contain_text("ended")


def test_a_panel_hears_its_kernel_however_slowly_the_page_loads_it(lab):
    # anywidget's two seconds, which a busy browser can take, are over at once.
    lab.page.add_init_script("{ const t = AbortSignal.timeout; AbortSignal.timeout = () => t(0); }")
    lab.run(SETUP, STEP)
    panel = lab.panel(1)
    panel.button("Diagnose").click()
    expect(panel.findings.first).to_contain_text("jnp.sqrt(squares)")


@pytest.mark.parametrize(
    ("lab", "ending"),
    [("lab", "restart"), ("lab", "shutdown"), ("notebook", "crash")],
    indirect=["lab"],
)
def test_when_the_kernel_ends_each_request_says_what_to_do(lab, ending):
    lab.create(SETUP + NEVER_ANSWER, STEP, "import os; os._exit(1)")
    lab.run_cell(0), lab.run_cell(1)
    panel = lab.panel(1)
    panel.button("Diagnose").click()
    expect(panel.button("Cancel")).to_be_visible()
    if ending == "crash":
        lab.run_cell(2)
        lab.page.locator(".jp-Dialog").get_by_role("button", name="Ok").click()
    else:
        lab.restart_kernel() if ending == "restart" else lab.shut_down_kernels()

    def says_so(part):
        expect(panel.root.locator(part)).to_contain_text("Run the cell again.")

    expect(panel.root.get_by_role("alert")).to_contain_text("The kernel has stopped or restarted")
    says_so(".ji-diagnose")
    panel.tab("Graph")
    panel.select("sqrt")
    panel.button("Show values").click()
    says_so(".ji-value")
    panel.button("Debug").click()
    says_so(".ji-debug")
    panel.root.get_by_label("Colour by").select_option("magnitude")
    says_so(".ji-canvas")
    panel.tab("Run")
    says_so(".ji-devices")
    panel.tab("Caches")
    panel.rows.filter(has_text="now f32[3]").first.click()
    panel.button("Compare with the earlier entry").click()
    says_so(".ji-details")
    panel.tab("Traces")
    panel.rows.last.click()
    panel.tab("Graph")
    says_so(".ji-graph .ji-empty")


WATCH = """
import gc, weakref, comm
gc.disable()  # Whatever goes, goes without luck.
arrays = []

def fresh():
    arrays.append(weakref.ref(x := jnp.arange(3.0) + len(arrays)))
    return x"""

SHOWN = [
    "%%jaxinspect -o kept\njax.jit(norm)(fresh());",
    "with ji.record() as rec:\n    jax.jit(norm)(fresh())\nrec",
    "ji.inspect(norm, fresh())",
    "ji.inspect(norm, fresh()).debug()",
    "ji.sweep(lambda task: float(task), 2);",
]
REPORT = "print([x() is not None for x in arrays], len(comm.get_comm_manager().comms), 'comms')"


def test_running_a_cell_again_or_deleting_it_frees_what_it_showed(lab):
    lab.run(SETUP + WATCH, *SHOWN, REPORT)
    report = lab.cells.last.locator(".jp-OutputArea")
    expect(report).to_contain_text(str([True] * 4))
    comms = report.text_content().partition("]")[2]
    for cell in (1, 2, 3):  # A replay, on its thread, holds the arrays too.
        panel = lab.panel(cell)
        panel.select("sqrt")
        panel.button("Show values").click()
        expect(panel.details.locator(".ji-value .ji-path")).to_have_text(re.compile(r"\d"))

    for cell in range(1, 7):
        lab.run_cell(cell)
    expect(report).to_have_text(f"{[False] * 4 + [True] * 4}{comms}")
    lab.panel(3).select("sqrt")

    lab.run_cell(3)
    lab.command("notebook:delete-cell")
    lab.run_cell(5), lab.run_cell(5)
    expect(report).to_contain_text(str([False] * 4 + [True, True, False, True, False]))
