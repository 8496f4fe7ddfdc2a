import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from playwright.sync_api import expect

import jaxinspect as ji

LIVE = """\
import jax, jax.numpy as jnp, jaxinspect as ji
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(jax.devices(), ("i",))

@jax.jit
def total(x):
    return jnp.tanh(x).sum(0)

x = jax.device_put(jnp.ones((8, 64)), jax.NamedSharding(mesh, jax.P("i")))
with ji.record() as rec:
    total(x)
rec"""


def program(axis="i"):
    rows = NamedSharding(Mesh(jax.devices()[:2], (axis,)), P(axis))

    def layer(w, x):
        hidden = jax.lax.with_sharding_constraint(x @ w, rows)
        return jnp.tanh(hidden.sum(0))

    shapes = (jax.ShapeDtypeStruct(x, "float32", sharding=rows) for x in [(16, 32), (512, 16)])
    made = ji.inspect(layer, *shapes)
    made.collectives()
    return made


def test_a_collective_is_drawn_on_the_mesh_before_and_after(show):
    panel = show(program())
    panel.tab("Sharding")
    expect(panel.rows).to_have_count(2)
    expect(panel.rows.first).to_contain_text("all-gather")
    expect(panel.rows.first).to_contain_text("f32[16,32] P('i', None) → P()")
    expect(panel.root.locator(".ji-device code")).to_have_text(
        ["[0:8, :]", "[8:16, :]", "all", "all"]
    )
    panel.rows.first.click()
    panel.root.page.keyboard.press("ArrowDown")
    expect(panel.current_line).to_contain_text("hidden.sum(0)")


def test_each_argument_has_its_layout_and_its_bytes_on_one_device(show):
    panel = show(program())
    panel.tab("Sharding")
    panel.button("Arguments").click()
    expect(panel.rows.first.locator(".number")).to_have_text(["16 KiB", "32 KiB"])
    expect(panel.root.locator(".ji-device code")).to_have_text(["[0:256, :]", "[256:512, :]"])
    panel.button("Results").click()
    expect(panel.rows.first).to_contain_text("replicated")


def test_collectives_are_marked_on_the_edges_of_the_graph(show):
    panel = show(program())
    marks = panel.canvas.locator(".collective.on-edge title")
    expect(marks).to_have_text(["all-gather 2 KiB", "all-reduce 128 B"])


def test_the_name_of_an_axis_stays_text(show):
    panel = show(program("<img src=x onerror=alert(1)>"))
    panel.tab("Sharding")
    expect(panel.root.locator(".ji-mesh-across").first).to_contain_text("<img src=x")
    expect(panel.root.locator("img")).to_have_count(0)


def test_a_program_on_one_device_has_no_such_tab(show):
    panel = show(ji.inspect(jnp.sin, jnp.ones(3)))
    expect(panel.items.first).to_be_visible()
    expect(panel.root.get_by_role("tab", name="Sharding")).to_have_count(0)


def test_the_kernel_compiles_a_recorded_function_on_request(lab):
    lab.run(LIVE)
    panel = lab.panel(0)
    panel.tab("Sharding")
    panel.button("List collectives").click()
    expect(panel.rows.first).to_contain_text("256 B")
    panel.button("Show on the graph").click()
    expect(panel.canvas.locator(".collective text")).to_have_text("⇄ 256 B")


def test_the_pane_says_that_residuals_are_global(show):
    rows = NamedSharding(Mesh(jax.devices()[:2], ("i",)), P("i"))
    x = jax.ShapeDtypeStruct((8, 4), "float32", sharding=rows)
    panel = show(ji.inspect(jax.grad(lambda x: jnp.sin(x).sum()), x))
    expect(panel.section("Saved for the backward pass")).to_contain_text("Sizes are global")
