"""The parts of the panel that need a kernel: Diagnose, values, magnitudes and the debugger."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

SETUP = """\
%load_ext jaxinspect
import jax, jax.numpy as jnp, jaxinspect as ji

def block(w, h):
    return h @ w

def loss(ws, h):
    for w in ws:
        h = block(w, h)
    return h.sum()

def decay(level, rate):
    level = level - rate
    return level, jnp.log(level)

def total(start):
    _, logs = jax.lax.scan(decay, start, jnp.ones(1000))
    return logs.sum()

ws, h = [jnp.eye(4) / 10] * 12, jnp.arange(24.0).reshape(2, 3, 4)"""

# The kernel answers nothing while there is a file of this name.
GATE = """
import os, time
from jaxinspect.widgets.tabs import request_handlers

def gated(handle):
    def answer(*request):
        while os.path.exists("closed"):
            time.sleep(0.01)
        return handle(*request)
    return answer

request_handlers().update({what: gated(handle) for what, handle in request_handlers().items()})"""

# A check that goes on until the second press of Diagnose.
SLOW_CHECK = """\
import time
from jaxinspect.checks import check, diagnosis
from jaxinspect.model import Finding

class Slow(check.Check):
    kind, tries = "slow", 0

    def diagnose(self, progress):
        Slow.tries += 1
        while Slow.tries == 1:
            progress("Thinking", 0.5)
            time.sleep(0.02)
        yield Finding("slow", "warning", None, "Found at last", "It took a while.", "wait.")

diagnosis.CHECKS = (Slow,)"""


def figure(panel, name):
    return panel.details.locator(".ji-figures > div", has_text=re.compile(f"^{name}")).locator("b")


def test_values_and_magnitudes_forward_and_backward_or_why_not(lab):
    lab.run(
        SETUP,
        "%%jaxinspect\ngradient = jax.jit(jax.grad(loss, 1))(ws, h)",
        "ji.inspect(total, jnp.array([700.0, 900.0]))",
        "ji.inspect(total, jax.ShapeDtypeStruct((2,), 'float32'))",
    )
    panel = lab.panel(1)
    panel.select("h")
    panel.button("Show values").click()
    expect(figure(panel, "mean")).to_have_text("11.5")
    expect(panel.details.get_by_role("img", name="Histogram")).to_be_visible()
    panel.enter("axis 0", 1)
    cells = panel.details.get_by_role("img", name="Heatmap").locator("text")
    expect(cells).to_have_text([str(number) for number in range(12, 24)])
    panel.select("∂ block ×12")
    expect(figure(panel, "max")).to_have_text("1e-12")
    panel.canvas.locator(".twin.input:not(.dim)").click()
    expect(panel.details.locator(".ji-value")).to_contain_text("∂ h  f32[2,3,4]")
    expect(figure(panel, "mean")).to_have_text("1e-12")

    panel.root.get_by_label("Colour by").select_option("magnitude")
    repeat = panel.item("∂ block ×12")
    expect(repeat.locator(".reading")).to_have_text("1e-12 … 0.1")
    expect(panel.root.locator(".ji-legend")).to_contain_text("Largest |value|")
    fills = repeat.locator(".cell").evaluate_all("x => x.map((y) => getComputedStyle(y).fill)")
    assert len(set(fills)) == 12

    panel = lab.panel(2)
    panel.root.get_by_label("Colour by").select_option("magnitude")
    expect(panel.item("sum").locator(".reading")).to_have_text("⚠ NaN")
    panel.search("log").first.click()
    panel.button("Show values").click()
    expect(figure(panel, "NaN")).to_have_text("0")
    panel.enter("scan step", 700)
    expect(figure(panel, "NaN")).to_have_text("1")
    expect(panel.item("log").locator(".reading")).to_have_text("⚠ 5.29, has NaN")

    panel = lab.panel(3)
    panel.select("sum")
    panel.button("Show values").click()
    expect(panel.details.locator(".ji-why")).to_contain_text("start is a shape. Pass")


def test_the_debuggers_buttons_and_keys_move_the_one_in_python(lab):
    lab.run(
        SETUP,
        "run = ji.inspect(total, jnp.array([700.0, 900.0])).adjoint().debug()\nrun",
        "%%jaxinspect\nvalue = jax.jit(loss)(ws, h)",
        "print(run.where.phase, run.where.location)",
    )
    panel = lab.panel(1)
    expect(panel.current_line).to_contain_text("jax.lax.scan(decay")
    panel.button("Into (s)").click()
    expect(panel.current_line).to_contain_text("level = level - rate")
    for key in "nnnp":
        panel.canvas.press(key)
    expect(panel.section("gives")).to_contain_text("[698, 898]")
    expect(panel.item("-").locator(".pin")).to_have_text("▶")
    panel.enter("In scan, step", 500)
    expect(panel.section("gives")).to_contain_text("[199, 399]")

    panel.button("Break at a NaN").click()
    panel.button("Resume (c)").click()
    expect(panel.details.locator("header")).to_contain_text("stopped at a NaN")
    expect(panel.root.get_by_label("In scan, step")).to_have_value("700")
    expect(panel.selected).to_have_text("log")
    panel.button("Remove the breakpoint at a NaN").click()
    for key in "rn":
        panel.canvas.press(key)
    expect(panel.selected).to_have_text("∂ sum")
    lab.run_cell(3)
    expect(lab.cells.nth(3).locator(".jp-OutputArea")).to_contain_text("backward In[1]:18")

    panel = lab.panel(2)
    panel.button("Debug").click()
    expect(panel.current_line).to_contain_text("h = block(w, h)")
    panel.root.get_by_label("Step by").select_option("equation")
    panel.button("Step (n)").click()
    expect(panel.current_line).to_contain_text("return h @ w")
    panel.search("sum").first.click()
    panel.button("Break at the selected box (b)").click()
    expect(panel.item("sum").locator(".breakpoint")).to_be_visible()
    panel.canvas.press("c")
    expect(panel.details.locator("header")).to_contain_text("stopped at node 12")
    panel.canvas.press("c")
    expect(panel.section("returns")).to_contain_text("2.76e-10")


def test_an_answer_that_comes_late_undoes_no_typing(lab):
    lab.run(SETUP + GATE, "ji.inspect(total, jnp.array([700.0, 900.0])).debug()")
    panel, keyboard, gate = lab.panel(1), lab.page.keyboard, lab.home / "closed"

    @contextmanager
    def answered_after(keys, gives):
        gate.touch()
        for key in keys:
            panel.canvas.press(key)
        yield
        gate.unlink()
        expect(panel.section("gives")).to_contain_text(gives)

    panel.button("Into (s)").click()
    step = panel.root.get_by_label("In scan, step")
    expect(step).to_have_value("0")
    with answered_after("nn", gives="[698, 898]"):
        step.select_text()
    keyboard.type("500\n")
    expect(panel.section("gives")).to_contain_text("[199, 399]")

    with answered_after("nn", gives="[198, 398]"):
        step.fill("3")
    keyboard.type("0\n")
    expect(panel.section("gives")).to_contain_text("[669, 869]")

    # The same in the details, where a list must also stay the element that it was.
    step, arrays = panel.root.get_by_label("scan step"), panel.root.get_by_label("Array")
    expect(step).to_have_value("30")
    option = arrays.locator("option").first.element_handle()
    gate.touch()
    panel.enter("scan step", 6)
    keyboard.type("0")
    gate.unlink()
    expect(figure(panel, "min")).to_have_text("693")
    keyboard.type("0\n")
    expect(figure(panel, "min")).to_have_text("99")
    assert option.evaluate("x => x.isConnected")


def test_watching_shows_only_a_fault_and_diagnose_can_be_cancelled(lab):
    lab.run(
        SETUP + "\n%jaxinspect on",
        "value = jax.jit(loss)(ws, h)",
        "bump = jax.jit(lambda x: x + 1)\nfor size in range(30): bump(jnp.ones(size))",
        "%jaxinspect off\n" + SLOW_CHECK,
        "%jaxinspect value = jax.jit(loss)(ws, h)",
    )
    panel = lab.panel(2)
    expect(panel.findings.first).to_contain_text("bump(jnp.ones(size))")
    expect(lab.cells.nth(2).locator(".ji-still pre").first).to_contain_text("Fix: ")
    expect(lab.cells.nth(1).locator(".jp-OutputArea-child")).to_have_count(0)

    panel = lab.panel(4)
    panel.tab("Findings")
    panel.button("Diagnose").click()
    expect(panel.root.locator(".ji-diagnose")).to_contain_text("Thinking…")
    expect(panel.root.get_by_role("progressbar")).to_have_attribute("value", "0.5")
    panel.button("Cancel").click()
    panel.button("Diagnose").click()
    expect(panel.findings).to_contain_text(["Found at last"])
    expect(panel.root.locator(".ji-summary")).to_contain_text("1 warning")
    expect(panel.button("Diagnose")).to_be_hidden()


def test_a_gradients_own_part_close_numbers_and_a_double_click(lab):
    lab.run(
        "import jax, jax.numpy as jnp, jaxinspect as ji\n"
        "def likelihood(var):\n    return (12 / var + jnp.log(var)).sum()",
        "ji.inspect(likelihood, jnp.array([2.001, 2.002, 2.003])).adjoint()",
        "%load_ext jaxinspect\n%jaxinspect jax.jit(lambda x: 1 if x else 0)(1.0)",
    )
    panel = lab.panel(1)
    panel.select("∂ log")
    panel.button("Show values").click()
    cells = panel.details.get_by_role("img", name="Heatmap").locator("text")
    expect(cells).to_have_text(["0.4998", "0.4995", "0.499"])
    panel.select("var")
    expect(cells).to_have_text(["2.001", "2.002", "2.003"])
    panel.root.get_by_label("Colour by").select_option("magnitude")
    expect(panel.item("∂ log").locator(".reading")).to_have_text("0.5")
    expect(panel.item("∂ /").locator(".reading")).to_have_text("3")

    panel.button("Debug").click()
    chips = panel.root.get_by_role("button", name="Remove the breakpoint")
    for count, label in enumerate(["log", "sum"], 1):
        panel.select(label)
        panel.button("Break at the selected box (b)").click()
        expect(chips).to_have_count(count)
    second = chips.last.text_content()
    chips.first.hover()
    for clicks in (1, 2):  # Slowly, so that the second lands on the chip that has moved up.
        lab.page.mouse.down(click_count=clicks), lab.page.mouse.up(click_count=clicks)
        expect(chips).to_have_count(1)
    panel.button("Break at a NaN").click()
    expect(chips).to_have_text([second, "● a NaN ✕"])

    panel = lab.panel(2)
    panel.tab("Traces")
    panel.rows.first.click()
    expect(panel.details.locator(".ji-error")).to_contain_text("<lambda> at In[3]:")


def test_a_while_loops_trip_count_and_a_chart_over_its_steps(lab):
    lab.run(
        SETUP,
        "def shrink(x):\n    return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)\n"
        "ji.inspect(shrink, jnp.float32(4096))",
    )
    panel = lab.panel(1)
    panel.search("while").first.click()
    panel.button("Show values").click()
    expect(panel.details).to_contain_text(re.compile(r"The while loop at In\[2\]:2 ran 12 steps"))
    panel.search("div").first.click()
    panel.button("Chart all 12 steps").click()
    chart = panel.details.locator(".ji-series").get_by_role("slider")
    expect(chart).to_have_attribute("aria-valuetext", "2048 at step 0")
    chart.press("End")
    expect(chart).to_have_attribute("aria-valuetext", "1 at step 11")
    expect(chart).to_be_focused()
    expect(panel.details.locator(".ji-value .ji-path").first).to_have_text("1")
