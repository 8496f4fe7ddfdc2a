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
from jaxinspect.widgets.services import REQUESTS
REQUESTS["diagnose"] = lambda *_: threading.Event().wait()"""


def reload(lab, panels):
    """ipywidgets loses a widget whose state comes just as its two seconds' wait for it ends."""
    lost = lab.page.get_by_text("Error displaying widget: model not found")
    for _ in range(3):
        lab.reload()
        expect(lab.page.locator(".ji-panel").or_(lost)).to_have_count(panels)
        if not lost.count():
            return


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

    reload(lab, panels=2)
    expect(lab.panel(2).current_line).to_contain_text("jnp.sqrt(squares)")
    panel = lab.panel(1)
    expect(panel.findings.first).to_contain_text("jnp.sqrt(squares)")
    expect(lab.cells.nth(1).locator(".ji-still")).to_be_hidden()
    panel.button("Show values").click()
    expect(panel.details.locator(".ji-value .ji-path")).to_have_text("inf")
    panel.tab("Run")
    expect(panel.root.locator(".ji-result h3")).to_contain_text("Timing of norm")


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
