import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HOSTILE_NAMES, named
from jax.sharding import PartitionSpec as P
from playwright.sync_api import expect
from workloads import gpt

import jaxinspect as ji
from jaxinspect.model.text import printable


@pytest.fixture(scope="module")
def model():
    return ji.inspect(gpt.loss, jax.eval_shape(lambda: gpt.init(12)), gpt.batch())


@pytest.fixture(scope="module")
def recording():
    def advance(total, item):
        jax.debug.callback(np.sin, item)
        return jax.lax.cond(item > 1, jnp.sin, jnp.cos, total), None

    @jax.jit
    def step(batch):
        return jax.lax.scan(advance, batch["x"].sum(), batch["x"])[0]

    with ji.record() as recording:
        for size in (5, 5, 5, 3):
            step({"x": jnp.ones(size)})
    return recording


def test_boxes_open_and_close_and_an_instance_can_be_picked(show, model):
    panel = show(model)
    panel.open("block ×12", "attention")
    expect(panel.item("params['blocks'][0]['qkv']")).to_be_visible()

    panel.crumbs.get_by_role("combobox").select_option("block #7")
    expect(panel.item("params['blocks'][7]['qkv']")).to_be_visible()

    for label in ("attention", "block ×12"):
        panel.root.get_by_role("button", name="Close this box").click()
        expect(panel.selected).to_have_text(label)
    expect(panel.root.get_by_role("button", name="Close this box")).to_be_disabled()


def test_a_selected_node_shows_its_source_jaxpr_and_tensors(show, model):
    panel = show(model)
    panel.open("block ×12", "attention")
    panel.select("einsum")

    expect(panel.current_line).to_contain_text("scores = jnp.einsum(")
    expect(panel.current_line.locator(".string")).to_have_text('"bqhd,bkhd->bhqk"')
    expect(panel.details.locator(".ji-jaxpr")).to_contain_text("f32[4,4,32,32] = dot_general[")
    expect(panel.details.locator(".ji-tensor").first).to_contain_text("f32[4,4,32,32] 64 KiB")
    expect(panel.details.get_by_role("img", name="f32[4,4,32,32]")).to_be_visible()

    panel.details.locator(".linked", has_text="softmax").click()
    expect(panel.selected).to_have_text("softmax")


def test_equations_read_as_python_prints_them(show):
    @jax.jit
    def inner(batch):
        jax.debug.print("{}", batch["a\n"])
        return jnp.split(batch["a\n"] * 0.5, 2)

    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.ones((8, 4)), P(None, "i"))
        program = ji.inspect(lambda batch: (inner(batch), -batch["a\n"]), {"a\n": x})
    panel = show(program)
    panel.select("inner")
    lines = [str(node) for node in program.graph.nodes[:-1]]
    assert "f32[4,4@i]" in lines[-1]
    expect(panel.details.locator(".ji-jaxpr > div")).to_have_text(lines)


def test_sharding_is_written_and_drawn(show, mesh):
    x = jax.device_put(jnp.ones((8, 4)), jax.NamedSharding(mesh, P("i")))
    panel = show(ji.inspect(jnp.sin, x))
    panel.select("x")
    expect(panel.details).to_contain_text("P('i') over mesh(i=2)")
    expect(panel.details.locator(".ji-glyph path.cut")).to_have_count(1)


def test_search_finds_boxes_and_inputs_at_any_depth(show, model):
    panel = show(model)
    panel.search("gelu").nth(3).click()
    expect(panel.selected).to_have_text("gelu")
    expect(panel.crumbs.get_by_role("combobox")).to_have_value("block #3")

    panel.search("[9]['up']['w']")
    panel.root.page.keyboard.press("Enter")
    expect(panel.item("params['blocks'][9]['up']['w']")).to_be_visible()

    expect(panel.search("no such thing")).to_have_count(0)
    expect(panel.root.get_by_text("Nothing matches.")).to_be_visible()


def test_the_drawing_pans_and_zooms(show, model):
    panel = show(model)
    box, mouse = panel.item("block ×12"), panel.root.page.mouse
    before = box.bounding_box()
    mouse.move(30, 300)
    mouse.down()
    mouse.move(90, 280)
    mouse.up()
    assert box.bounding_box()["x"] == pytest.approx(before["x"] + 60, abs=1)

    panel.root.get_by_role("button", name="Zoom in").click()
    assert box.bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=1)


def test_the_keyboard_selects_opens_and_closes(show, x):
    panel = show(ji.inspect(lambda x: jnp.exp(jnp.sin(jnp.mean(x))), x))
    for key, label in [("ArrowDown", "x"), ("ArrowDown", "mean")]:
        panel.canvas.press(key)
        expect(panel.selected).to_have_text(label)
    panel.canvas.press("Enter")
    expect(panel.item("reduce_sum")).to_be_visible()
    panel.canvas.press("Backspace")
    expect(panel.selected).to_have_text("mean")

    panel.root.get_by_role("tab", name="Graph").press("ArrowRight")
    expect(panel.root.locator(".ji-main")).to_contain_text("def main(")


def test_loop_bodies_and_branches_open(show, recording):
    panel = show(recording)
    panel.open("advance", "cond", "branch 1")
    expect(panel.item("sin")).to_be_visible()


def test_a_cache_miss_selects_its_trace_and_its_graph(show, recording):
    panel = show(recording)
    panel.tab("Caches")
    panel.rows.filter(has_text="batch['x'] was f32[5], now f32[3]").first.click()
    expect(panel.current_line).to_contain_text("step({")

    panel.tab("Traces")
    expect(panel.root.locator('tr[aria-selected="true"]')).to_contain_text("step")
    expect(panel.root.locator('tr[aria-selected="true"] .ji-bar')).to_have_count(2)
    panel.tab("Graph")
    expect(panel.item("batch['x']")).to_contain_text("f32[3]")


def test_a_callback_selects_its_node_and_a_node_its_callback(show, recording):
    panel = show(recording)
    panel.tab("Callbacks")
    expect(panel.rows.first).to_contain_text("18")
    panel.rows.first.click()
    panel.tab("Graph")
    expect(panel.canvas.locator(".selected.callback")).to_be_visible()

    panel.select("cond")
    panel.tab("Callbacks")
    expect(panel.root.locator('tr[aria-selected="true"]')).to_have_count(0)
    panel.tab("Graph")
    panel.canvas.locator(".callback").click()
    panel.tab("Callbacks")
    expect(panel.rows.first).to_have_attribute("aria-selected", "true")


def test_jaxs_own_traces_are_one_click_away(show):
    with ji.record() as recording:
        jax.jit(lambda x: jnp.cumprod(x))(np.ones((3, 11, 2)))
    panel = show(recording)
    panel.tab("Traces")
    expect(panel.rows).to_have_count(1)
    panel.root.get_by_label(re.compile("from inside JAX")).check()
    expect(panel.rows.filter(has_text="cumprod").first).to_be_visible()


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_stay_text(name, show):
    host = named(name, lambda x: None)
    with ji.record() as recording:
        jax.jit(named(name, lambda batch: jax.debug.callback(host, batch[name])))({name: 1.0})
    panel = show(recording)
    expect(panel.canvas.locator(".callback .label")).to_have_text(
        re.compile(f"{re.escape(printable(name))}|{re.escape(name[-3:])}$")
    )
    for tab in ("Traces", "Caches", "Callbacks"):
        panel.tab(tab)
        panel.rows.first.click()
        assert name in panel.details.locator("h3").text_content()
    expect(panel.root.locator("script, b b, h3 b")).to_have_count(0)
