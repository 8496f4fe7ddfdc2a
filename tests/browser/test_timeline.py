import json

import jax
import jax.numpy as jnp
import pytest
from playwright.sync_api import expect
from timelines import CALL, READ, give_timeline, slow_loop

import jaxinspect as ji

CELL = """\
import time, jax, jax.numpy as jnp, jaxinspect as ji

@jax.jit
def step(x):
    return jnp.sort(x, axis=0) + 1

x = jnp.ones((64, 64))
with ji.record() as rec:
    for number in range(8):
        time.sleep(2 * (number == 5))
        x = step(x)
rec"""


@pytest.fixture
def panel(show, timed_notes):
    with ji.record() as recording:
        jax.jit(jnp.sin)(1.0), jax.jit(lambda x: x + 1)(1.0)
    panel = show(give_timeline(recording, slow_loop(), overhead=0.001))
    panel.tab("Timeline")
    return panel


def test_the_tab_says_when_steps_only_queue_their_work(show, timed_notes):
    with ji.record() as recording:
        jax.jit(lambda x: x + 1)(1.0)
    queue, wait = ("dispatch", CALL, 0.001, "busy"), ("waiting", READ, 0.09, "busy")
    panel = show(give_timeline(recording, ([[queue]] * 9 + [[queue, wait]]) * 10))
    panel.tab("Timeline")
    expect(panel.root.locator(".ji-time")).to_contain_text("a step takes 10.0 ms")


def lane(panel, name):
    return panel.root.locator(f'.ji-lane[data-lane="{name}"]')


def test_the_lanes_and_the_table_give_the_timelines_figures(panel):
    for name, figure in {
        "python": "50%",
        "waiting": "25%",
        "device": "25\N{EN DASH}31% busy",
    }.items():
        expect(lane(panel, name).locator(".ji-lane-figure")).to_have_text(figure)
    expect(panel.rows.first).to_contain_text(
        'train.py:2batch = load("<b>train</b>")python500 ms31%'
    )
    expect(panel.rows.last).to_contain_text("The cost of recording")
    expect(panel.root.get_by_role("group", name="Typical step")).to_contain_text("11.0 ms")

    panel.rows.first.click()
    expect(panel.current_line).to_contain_text("<b>train</b>")
    panel.root.page.keyboard.press("ArrowDown")
    expect(panel.current_line).to_contain_text("float(loss)")
    panel.details.get_by_role("button", name="A loop waits for the device").click()
    expect(panel.root.get_by_role("tab", name="Findings")).to_have_attribute(
        "aria-selected", "true"
    )


def test_a_click_on_a_lane_selects_its_line_and_a_drag_zooms(panel):
    mouse, box = panel.root.page.mouse, lane(panel, "python").locator("svg").bounding_box()

    def at(seconds):
        return box["x"] + box["width"] * seconds / 1.6, box["y"] + 5

    mouse.click(*at(1.0))
    expect(panel.current_line).to_contain_text("save(state)")
    mouse.move(*at(0.07))
    mouse.down()
    mouse.move(*at(0.18))
    mouse.up()
    expect(panel.rows).to_have_count(1)
    expect(lane(panel, "compiling")).to_contain_text("100%")
    panel.button("step 60").click()
    expect(panel.rows.first).to_contain_text("save(state)python300 ms96%")
    panel.button("Show all").click()
    expect(panel.rows).to_have_count(7)


def test_a_page_saves_the_timeline_for_perfetto(panel):
    with panel.root.page.expect_download() as download:
        panel.button("Save for Perfetto").click()
    events = json.loads(download.value.path().read_text())["traceEvents"]
    assert "python train.py:6" in {x["name"] for x in events}


def test_the_slowest_step_leads_to_its_line_and_its_profile(lab):
    lab.run(CELL)
    panel = lab.panel(0)
    panel.tab("Timeline")
    slowest = panel.root.get_by_role("group", name="Slowest step")
    slowest.locator('[data-lane="python"]').click()
    expect(panel.current_line).to_contain_text("time.sleep")
    panel.rows.filter(has_text="x = step(x)").filter(has_text="compiling").click()
    expect(panel.details.get_by_role("button", name="jit step")).to_be_visible()
    slowest.get_by_role("button", name="Profile step 5").click()
    expect(panel.root.get_by_role("heading", name="Profile of step")).to_be_visible()
