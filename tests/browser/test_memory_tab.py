import re

import jax
import jax.numpy as jnp
import pytest
from playwright.sync_api import expect

import jaxinspect as ji

CELL = """\
import jax, jax.numpy as jnp, jaxinspect as ji

def burnt(winds):
    def hour(fire, wind):
        return jnp.sin(fire * wind), None
    return jax.lax.scan(hour, jnp.ones((64, 64)), winds)[0].mean()

step, winds, kept = jax.jit(jax.grad(burnt)), jnp.ones(256), []
with ji.record() as rec:
    for _ in range(20):
        kept.append(step(winds))
rec"""


def layer(w, x):
    return jnp.tanh(x @ w) @ w.T


def loss(weights, x):
    for w in weights["<img src=x onerror=alert(1)>"]:
        x = layer(w, x)
    return (x**2).mean()


def test_a_page_draws_the_peak_and_leads_from_a_row_to_the_graph(show):
    weights = {"<img src=x onerror=alert(1)>": [jax.ShapeDtypeStruct((256, 2048), "float32")] * 3}
    program = ji.inspect(loss, weights, jax.ShapeDtypeStruct((4096, 256), "float32")).adjoint()
    memory = program.memory()
    memory.limit_bytes = 2 * memory.peak_bytes
    panel = show(program)
    panel.tab("Memory")
    expect(panel.root.get_by_role("heading", name=memory.heading)).to_be_visible()
    floor = panel.root.locator(".ji-memory-plot").bounding_box()
    peak, limit, saved = (
        panel.root.locator(x).bounding_box()
        for x in (".ji-level.peak", ".ji-level.limit", "path.saved")
    )
    height = lambda box: floor["y"] + floor["height"] - box["y"] - box["height"]  # noqa: E731
    assert height(limit) == pytest.approx(2 * height(peak), abs=3)
    below = [
        sum(x)
        for x in zip(
            *(y for role, y in memory.schedule.items() if role != "temporary"), strict=True
        )
    ]
    top = (height(saved) + saved["height"]) / height(peak)
    assert top == pytest.approx(max(below) / memory.peak_bytes, abs=0.03)

    panel.rows.filter(has_text="saved").first.click()
    expect(panel.current_line).to_contain_text("jnp.tanh(x @ w) @ w.T")
    panel.button("Arguments").click()
    expect(panel.rows.filter(has_text="<img src=x")).to_have_count(3)
    panel.button("Show on the graph").click()
    expect(panel.root.get_by_label("Colour by")).to_have_value("memory")
    expect(panel.canvas.locator(".reading").filter(has_text="MiB").first).to_be_visible()


def test_a_recorded_step_is_measured_and_advised_on(lab):
    lab.run(CELL)
    panel = lab.panel(0)
    panel.tab("Memory")
    alive = panel.root.get_by_role("grid", name="Alive between calls")
    expect(alive.locator("tbody tr").first).to_contain_text(re.compile(r"f32\[256\].*\+1 KiB"))
    panel.button("Measure memory").click()
    table = panel.root.get_by_role("grid", name="Alive at the peak")
    expect(table.locator("tbody tr").first).to_contain_text("f32[256,64,64]")
    panel.root.get_by_label("Unit of the budget").select_option("MiB")
    panel.enter("Budget", 2)
    best = panel.root.get_by_role("grid", name="Advice").locator("tbody tr").first
    expect(best).to_contain_text(re.compile("16 scans of 16 steps.*fits"))
    expect(panel.root.locator(".ji-level.budget")).to_have_text("budget 2 MiB")
    best.click()
    expect(panel.current_line).to_contain_text("jax.lax.scan")
