import re

import jax
import jax.numpy as jnp
import optax
import pytest
from playwright.sync_api import expect
from workloads import gpt, models

import jaxinspect as ji


@pytest.fixture(scope="module")
def adjoint():
    return ji.inspect(gpt.loss, jax.eval_shape(lambda: gpt.init(3)), gpt.batch()).adjoint()


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_sides_are_folded_alike_and_light_each_other_and_the_source(show, adjoint):
    panel = show(adjoint)
    forward, backward = centre(panel.item("block ×3")), centre(panel.item("∂ block ×3"))
    assert forward[0] < backward[0]
    assert forward[1] == pytest.approx(backward[1], abs=1)

    panel.open("∂ block ×3")
    panel.select("∂ mlp")
    expect(panel.selected).to_have_text("∂ mlp")
    expect(panel.canvas.locator(".partner .label")).to_have_text("mlp")
    expect(panel.current_line).to_contain_text("mlp(p, layer_norm(")
    saved = re.search(r"(\d+ KiB) computed", panel.details.text_content())[1]
    expect(panel.details.locator(".ji-jaxpr").first).to_contain_text("dot_general")
    expect(panel.canvas.locator(".crossing.selected")).to_have_text(saved)

    panel.select("attention")
    expect(panel.canvas.locator(".partner .label")).to_have_text("∂ attention")


@pytest.mark.parametrize(("width", "height"), [(900, 620), (730, 900)])
def test_both_sides_of_the_first_view_fit_across(show, adjoint, page, width, height):
    panel = show(adjoint)
    page.set_viewport_size({"width": width, "height": height})
    page.wait_for_function("""() => {
        const [frame, drawing] = [".ji-canvas", ".ji-canvas > svg > g"].map(
            (x) => document.querySelector(x).getBoundingClientRect());
        return frame.left <= drawing.left && drawing.right <= frame.right;
    }""")
    expect(panel.details).to_be_in_viewport()


def test_what_no_gradient_flows_through_is_dimmed(show, adjoint):
    panel = show(adjoint)
    panel.open("block ×3", "attention")
    expect(panel.canvas.locator(".dim:not(.twin) .label")).to_have_text(["ones", "tril"])


def test_the_line_that_saves_most_leads_to_its_operation(show, adjoint):
    panel = show(adjoint)
    panel.details.locator(".ji-saved").first.get_by_role("button").click()
    expect(panel.current_line).to_contain_text("jax.nn.gelu")


def test_recomputed_and_accumulating_equations_are_marked(show, x):
    panel = show(ji.inspect(jax.checkpoint(lambda x: (y := jnp.exp(x)) * jnp.sin(y)), x).adjoint())
    expect(panel.item("∂ exp")).to_contain_text("↻1 Σ1")
    panel.select("∂ exp")
    expect(panel.details.locator(".ji-note")).to_contain_text(
        ["↻ recomputed", "Σ over the uses of"]
    )


def test_a_recorded_training_step_opens_into_the_mirror(show):
    loss, params, x = models.linen()
    optimizer = optax.sgd(0.1)

    @jax.jit
    def step(params, x):
        updates, _ = optimizer.update(jax.grad(loss)(params, x), optimizer.init(params))
        return optax.apply_updates(params, updates)

    with ji.record() as recording:
        step.lower(params, x)
    panel = show(recording)
    panel.open("∂ linen_loss")
    expect(panel.item("∂ Block ×3")).to_be_visible()


def test_the_stages_of_an_adjoint_and_of_a_decomposition(show, x):
    panel = show(ji.inspect(lambda x: jnp.sin(x) + 1, x).adjoint())
    panel.root.get_by_role("button", name="Stage: linearized").click()
    expect(panel.canvas.locator(".tangent").first).to_be_visible()
    panel.root.get_by_role("button", name="Stage: primal").click()
    expect(panel.canvas.locator(".tangent, .twin")).to_have_count(0)

    panel = show(ji.inspect(lambda x: jnp.cumsum(x) + 1, x).decompose())
    expect(panel.root.locator(".ji-summary")).to_contain_text("Opened cumsum")
    expect(panel.canvas.locator(".openable")).to_have_count(0)
    panel.root.get_by_role("button", name="Stage: before").click()
    expect(panel.canvas.locator(".openable")).to_have_count(1)


def test_the_python_is_linked_to_the_graph_both_ways(show, x):
    panel = show(ji.inspect(lambda x: jnp.log(jnp.sin(x)), x).adjoint())
    panel.select("∂ log")
    panel.tab("Python")
    python = panel.root.locator(".ji-python")
    expect(python.locator(".current")).to_contain_text(" / ")

    python.locator(".linked", has_text="= jnp.sin(").click()
    panel.tab("Graph")
    expect(panel.selected).to_have_text("sin")

    panel.tab("Python")
    python.locator(".ji-source").press("End")
    expect(panel.details.locator("h3")).to_contain_text("∂ sin")


def test_grad_in_jupyterlab_asks_the_kernel_for_stages_and_python(lab):
    lab.run(
        "%load_ext jaxinspect\nfrom workloads import gpt\nparams = gpt.init(2)",
        "%jaxinspect --grad gpt.loss(params, gpt.batch())",
    )
    panel = lab.panel(1)
    expect(panel.item("∂ block ×2")).to_be_visible()
    panel.tab("Python")
    expect(panel.root.locator(".ji-python")).to_contain_text("# Grad of: ")
    panel.root.get_by_role("button", name="Stage: primal").click()
    expect(panel.root.locator(".ji-python")).to_contain_text("def main(params, tokens)")
