import os

from playwright.sync_api import expect

SETUP = """\
%load_ext jaxinspect
import jax, jax.numpy as jnp, equinox as eqx
from workloads import models"""


def test_a_flax_training_cell_shows_its_result_and_a_panel_that_survives_reopening(lab):
    lab.run(
        SETUP + "\nloss, params, x = models.linen()",
        """%%jaxinspect
@jax.jit
def step(params, x):
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x))

for batch in (x, x, x[:1]):
    params = step(params, batch)
"trained" """,
    )
    cell, panel = lab.cells.nth(1), lab.panel(1)
    expect(cell.locator(".jp-OutputArea-executeResult")).to_contain_text("'trained'")
    expect(panel.root.locator(".ji-summary")).to_contain_text("2 compiles")
    expect(cell.locator(".ji-still")).to_be_hidden()

    panel.open("linen_loss", "Block ×3")
    panel.select("up")
    expect(panel.current_line).to_contain_text('nn.Dense(16, name="up")')

    # The second trace's graph comes from the kernel.
    panel.tab("Caches")
    panel.rows.filter(has_text="x was f32[2,5,3], now f32[1,5,3]").first.click()
    expect(panel.current_line).to_contain_text("7▸")
    panel.tab("Graph")
    expect(panel.item("x")).to_contain_text("f32[1,5,3]")

    # Keys in the panel are not notebook commands: these would delete the cell.
    panel.canvas.press("d")
    panel.canvas.press("d")
    expect(lab.cells).to_have_count(2)

    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(panel.root).to_have_css("background-color", "rgb(21, 24, 30)")
    lab.command("apputils:change-theme", theme="JupyterLab Light")

    lab.command("docmanager:save")
    lab.shut_down_kernels()
    lab.open()
    expect(cell.locator(".ji-still")).to_contain_text("2 compiles")
    expect(cell.get_by_text("Error displaying widget")).to_be_hidden()
    picture = cell.get_by_role("img", name="The graph of step")
    expect(picture).to_be_visible()
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100


def test_equinox_and_diffrax_cells_and_a_failing_one(lab):
    lab.run(
        SETUP + "\nloss, model, x = models.equinox()",
        "%jaxinspect eqx.filter_jit(loss)(model, x)",
        "%%jaxinspect\nfloat(jax.jit(models.ode_loss)(1.0, jnp.ones(2)))",
        "%%jaxinspect\n@jax.jit\ndef bad(x):\n    return jnp.sin(x) @ jnp.ones(2)\nbad(x)",
    )
    panel = lab.panel(1)
    expect(panel.root.locator(".ji-summary")).to_contain_text("equinox_loss")
    expect(panel.canvas.locator(".input", has_text="model.layers").first).to_be_visible()

    panel = lab.panel(2)
    panel.search("tanh").first.click()
    expect(panel.current_line).to_contain_text("-rate * jnp.tanh(y)")
    panel.tab("Callbacks")
    expect(panel.rows.first).to_contain_text("pure_callback")

    panel = lab.panel(3)
    traceback = lab.cells.nth(3).locator('[data-mime-type="application/vnd.jupyter.stderr"]')
    expect(traceback).to_contain_text("TypeError")
    expect(traceback).to_contain_text("----> 5 bad(x)")
    if "JAXINSPECT_TEST_KERNEL" not in os.environ:  # Colab's IPython names a cell by its file.
        expect(traceback).to_contain_text("In[4], line 5")
    expect(panel.findings.first).to_contain_text("return jnp.sin(x) @ jnp.ones(2)")
    panel.tab("Graph")
    expect(panel.item("sin")).to_be_visible()
    expect(panel.details).to_contain_text("In[4]:4, in bad")
    assert traceback.bounding_box()["y"] < panel.root.bounding_box()["y"]
