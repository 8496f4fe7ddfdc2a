import json
import re

import jax
import jax.numpy as jnp
from playwright.sync_api import expect

import jaxinspect as ji
from jaxinspect.model.roofline import rate_text

SETUP = """\
import jax, jax.numpy as jnp, jaxinspect as ji, os, time
jax.config.update("jax_num_cpu_devices", 2)

def wait(x):
    while os.path.exists("hold"):
        time.sleep(0.01)
    return x"""

STEP = """\
def rank(x):
    return jnp.sort(x, axis=0) * 2

@ji.accelerate(dev="cpu:1")
def squash(x):
    return jnp.tanh(x)

@ji.accelerate(dev="cpu:1")
def loose(x):
    return x + 1

@jax.jit
def step(x):
    return squash(rank(jnp.cos(x))).sum()

@jax.jit
def patient(x):
    return jax.pure_callback(wait, x, x)

with ji.record() as rec:
    step(loose(jax.random.normal(jax.random.key(0), (256, 256)))), patient(jnp.ones(2))
rec"""


def rank(x):
    return jnp.sort(x, axis=0) * 2


def score(x):
    return rank(jnp.tanh(x @ x)).sum()


def press(panel, name):
    panel.root.get_by_role("button", name=name).click()


def test_a_function_a_subcall_and_a_box_are_timed_on_two_devices(lab):
    lab.run(SETUP, STEP)
    panel = lab.panel(1)
    result, what = panel.root.locator(".ji-result"), panel.root.get_by_label("What to run")
    panel.tab("Run")
    expect(panel.root.locator(".ji-devices")).to_contain_text("jax[cuda12]")

    what.select_option(label="step, In[2]:21")
    panel.root.get_by_label("cpu:1").check()
    press(panel, "Time each stage")
    expect(result.get_by_role("columnheader")).to_have_text(["cpu:0", "cpu:1"])
    expect(result.get_by_role("row", name="transfer in")).to_contain_text("256 KiB")
    expect(result.get_by_role("row", name="speed-up")).to_contain_text("× with transfers")
    expect(result.get_by_role("row", name="largest difference")).to_contain_text(re.compile(r"\d"))

    panel.root.get_by_label("cpu:0").uncheck()
    shown = result.locator("option:checked")
    for name, line in (("squash", 14), ("loose", 21)):
        what.select_option(label=f"{name}, In[2]:{line}")
        press(panel, "Time each stage")
        expect(shown).to_have_text(f"Timing of {name} on cpu:1")

    # A long measurement shows its progress, and can be given up.
    what.select_option(label="patient, In[2]:21")
    (lab.home / "hold").touch()
    press(panel, "Time each stage")
    expect(panel.root.locator(".ji-run .ji-task")).to_contain_text(re.compile("ing .*on cpu:1"))
    press(panel, "Cancel")
    expect(panel.root.locator(".ji-run .ji-task")).to_be_hidden()
    (lab.home / "hold").unlink()

    what.select_option(label="step, In[2]:21")
    press(panel, "Profile on")
    expect(panel.rows.filter(has_text="jnp.sort(x, axis=0)")).to_be_visible()
    expect(result.locator("option")).to_have_count(4)
    press(panel, "Show on the graph")
    expect(panel.item("rank").locator(".reading")).to_contain_text("s")

    panel.select("rank")
    panel.tab("Run")
    expect(what).to_have_value("box")
    press(panel, "Time each stage")
    expect(shown).to_have_text("Timing of rank on cpu:1")
    expect(result.get_by_role("row", name="transfer out")).to_contain_text("256 KiB")


def test_a_page_shows_what_was_measured_before_it_was_saved(show, page, tmp_path):
    with ji.record() as rec:
        jax.jit(jax.grad(score))(jax.random.normal(jax.random.key(0), (256, 256)) / 16)
    program = rec.program("score")
    program.time(devices=["cpu:0", "cpu:1"])
    profile = program.profile()
    rec.save(tmp_path / "measured")
    panel = show(ji.load(tmp_path / "measured"))
    panel.tab("Run")
    expect(panel.root.get_by_role("button", name="Time each stage")).to_have_count(0)
    expect(panel.root.locator(".ji-totals")).to_contain_text("peak memory")
    expect(panel.root.locator(".ji-phases")).to_contain_text("unattributed")

    slowest = panel.rows.first.text_content()
    panel.root.get_by_role("columnheader", name="Time").get_by_role("button").click()
    expect(panel.rows.last).to_have_text(slowest)
    expect(panel.rows.first).not_to_have_text(slowest)
    panel.rows.filter(has_text="jnp.sort(x, axis=0)").click()
    expect(panel.current_line).to_contain_text("jnp.sort(x, axis=0)")

    press(panel, "Boxes")
    panel.rows.filter(has_text="rank").first.click()
    expect(panel.details.locator("h3")).to_contain_text("rank")
    press(panel, "Limits")
    expect(panel.root.locator(".ji-roofline-heading")).to_have_text(profile.roofline.heading)
    [line] = [x for x in profile.roofline.by_line if "x @ x" in x.location.text]
    row = panel.rows.filter(has_text="x @ x")
    expect(row).to_contain_text(rate_text(line.flops_per_s, "FLOP"))
    expect(row.locator(".ji-fill")).to_have_count(2)
    row.click()
    expect(panel.current_line).to_contain_text("x @ x")
    press(panel, "HLO")
    expect(panel.root.locator(".ji-hlo .current")).to_contain_text(" sort(")
    panel.root.locator(".ji-hlo .current").get_by_role("button", name="← sort").click()
    expect(panel.details.locator("h3")).to_contain_text("sort")

    with page.expect_download() as download:
        press(panel, "Save for Perfetto")
    assert json.loads(download.value.path().read_text()) == json.loads(profile.to_trace())

    panel.root.get_by_label("Result").select_option(index=0)
    expect(panel.root.get_by_role("columnheader")).to_have_text(["cpu:0", "cpu:1"])


def test_a_page_with_no_measurements_says_what_would_appear(show):
    panel = show(ji.inspect(score, jnp.ones((4, 4))))
    panel.tab("Run")
    expect(panel.root.locator(".ji-run")).to_contain_text("open the panel in the notebook")
