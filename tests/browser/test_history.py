"""The step picker and the History tab, on runs whose state is donated."""

import re
from functools import partial

import jax
import jax.numpy as jnp
from playwright.sync_api import expect

import jaxinspect as ji

SHRINK = """\
import functools, jax, jax.numpy as jnp, jaxinspect as ji

@functools.partial(jax.jit, donate_argnums=0)
def shrink(width):
    entropy = jnp.log(width).sum()
    return width - 1, entropy

width = jnp.full(1, 20.5)
with ji.record() as rec:
    for _ in range(30):
        width, entropy = shrink(width)
rec"""

SCAN = """\
def decay(level, rate):
    level = level - rate
    return level, jnp.log(level)

with ji.record() as scanned:
    jax.lax.scan(decay, jnp.float32(6.5), jnp.ones(10))
scanned"""

TRAIN = """\
import jax.numpy as jnp, jaxinspect as ji, optax
from flax import nnx

model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(2)))
optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)

@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, x):
    loss, gradient = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, gradient)
    return loss

with ji.record() as rec:
    losses = [train_step(model, optimizer, jnp.ones((3, 2))) for _ in range(16)]
print(f"{losses[8]:.4g}")
rec"""


def test_values_colours_and_the_debugger_follow_the_step_together(lab):
    lab.run(SHRINK, SCAN)
    panel = lab.panel(0)
    step, value = (
        panel.root.get_by_label("Step", exact=True),
        panel.details.locator(".ji-value .ji-path"),
    )
    expect(step).to_have_value("21")
    panel.tab("Graph")
    panel.enter("Step", 3)
    panel.select("log")
    panel.button("Show values").click()
    panel.root.get_by_label("Colour by").select_option("magnitude")
    reading = panel.item("log").locator(".reading")
    expect(value).to_have_text("[2.862]")
    expect(reading).to_have_text("2.86")
    panel.button("Debug").click()
    panel.button("Break at a NaN").click()
    expect(panel.details).to_contain_text("[17.5]")
    panel.button("Next step").click()
    expect(panel.details).to_contain_text("[16.5]")
    expect(reading).to_have_text("2.8")

    panel.tab("Findings")
    panel.button("Diagnose").click()
    expect(panel.findings.first).to_contain_text("jnp.log(width)")
    expect(step).to_have_value("21")
    panel.tab("Graph")
    expect(reading).to_have_text("⚠ NaN")
    panel.button("Resume (c)").click()
    expect(panel.details).to_contain_text("stopped at a NaN")
    expect(panel.details).to_contain_text("[-0.5]")
    panel.button("Remove the breakpoint at a NaN").click()
    expect(panel.button("Break at a NaN")).to_be_enabled()
    expect(panel.root.locator(".ji-why")).to_have_count(0)

    panel = lab.panel(1)
    panel.tab("Findings")
    panel.button("Diagnose").click()
    expect(panel.findings.first).to_contain_text("jnp.log(level)")
    panel.button("Show values").click()
    expect(panel.root.get_by_label("scan step")).to_have_value("6")
    expect(panel.details.locator(".ji-value .ji-path")).to_have_text("nan")
    panel.tab("Graph")
    panel.button("Debug").click()
    panel.button("Break at a NaN").click()
    panel.button("Resume (c)").click()
    expect(panel.root.get_by_label("In scan, step")).to_have_value("6")


def test_a_curve_and_a_layers_cell_lead_to_their_step_and_box(lab):
    lab.run(TRAIN)
    panel = lab.panel(0)
    step, keyboard = panel.root.get_by_label("Step", exact=True), lab.page.keyboard
    loss = lab.cells.first.locator(".jp-RenderedText").first.text_content().strip()
    panel.tab("History")
    curve = panel.root.get_by_role("slider").first
    curve.click(position={"x": curve.bounding_box()["width"] * 7.5 / 16, "y": 20})
    expect(step).to_have_value("7")
    keyboard.press("ArrowRight")
    expect(curve).to_have_attribute("aria-valuetext", f"{loss} at step 8")
    panel.button("Show values").click()
    expect(panel.details.locator(".ji-value .ji-path")).to_have_text(loss)

    panel.button("Measure the layers").click()
    rows = panel.root.get_by_role("grid").locator("tbody tr")
    expect(rows.get_by_role("rowheader")).to_have_text(["model.layers[0]", "model.layers[1]"])
    rows.first.get_by_role("gridcell").first.focus()
    for key in ("ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
        keyboard.press(key)
    expect(step).to_have_value("2")
    expect(panel.canvas).to_be_visible()
    expect(panel.details.get_by_role("heading").first).to_contain_text("∂ layers[1]")
    expect(panel.details).to_contain_text("At step 2,")


def test_a_page_marks_findings_on_its_curves_and_says_what_was_not_checked(show):
    @partial(jax.jit, donate_argnums=0)
    def shrink(width):
        return width - 1, jnp.log(width).mean() * 3

    width = jnp.full(4096, 900.5)
    with ji.record() as recording:
        for _ in range(1200):
            width, _ = shrink(width)
    panel = show(recording)
    expect(panel.root.locator(".ji-unchecked")).to_contain_text("Not checked")
    panel.tab("History")
    expect(panel.root.locator(".ji-step-findings")).to_contain_text("Step 901: NaN")
    expect(panel.root.locator(".ji-not-finite")).to_have_attribute("title", "NaN from step 901")
    curve = panel.root.get_by_role("slider")
    curve.press("Home")
    expect(curve).to_have_attribute("aria-valuetext", re.compile(r"20\.4.* in steps 0 to 2"))
    expect(panel.button("Measure the layers")).to_be_hidden()
    assert panel.root.locator(".ji-history").evaluate("x => x.scrollWidth <= x.clientWidth")
