"""Every tab of a live panel without the mouse. The focus never drops out of it."""

from playwright.sync_api import expect

CELL = """\
import jax, jax.numpy as jnp, jaxinspect as ji

def norm(x):
    jax.debug.callback(len, x)
    return jnp.sqrt(jnp.mean(x**2))

with ji.record() as rec:
    step = jax.jit(jax.grad(norm))
    step(jnp.zeros(2)), step(jnp.ones(3))
rec"""


class Keys:
    def __init__(self, panel):
        self.panel, self.keyboard = panel, panel.root.page.keyboard

    def press(self, *keys):
        for key in keys:
            self.keyboard.press(key)
            expect(self.panel.root.locator(":focus")).to_have_count(1)

    def reach(self, control, key="Tab"):
        expect(control).to_be_visible()
        for _ in range(30):
            if control.evaluate("x => x === document.activeElement"):
                return
            self.press(key)
        raise AssertionError(f"{key} does not lead to {control}")

    def push(self, name, key="Tab"):
        self.reach(self.panel.root.get_by_role("button", name=name).first, key)
        self.press("Enter")

    def next_tab(self):
        self.reach(self.panel.root.get_by_role("tab", selected=True), "Shift+Tab")
        self.press("ArrowRight")


def test_a_recording_is_explored_by_keys_alone(lab):
    lab.run(CELL)
    panel = lab.panel(0)
    keys = Keys(panel)
    panel.root.get_by_role("tab", selected=True).focus()
    keys.push("Diagnose")
    expect(panel.findings.first).to_contain_text("jnp.sqrt(jnp.mean(x**2))")
    expect(panel.findings.first).to_be_focused()
    keys.press("Enter")
    expect(panel.canvas).to_be_focused()
    expect(panel.selected).to_contain_text("sqrt")
    keys.press("ArrowUp", "Enter")
    expect(panel.crumbs).to_contain_text("mean")
    keys.push("Close this box", "Shift+Tab")
    expect(panel.canvas).to_be_focused()

    keys.reach(panel.root.get_by_role("searchbox"), "Shift+Tab")
    keys.press(*"sqrt", "Enter")
    expect(panel.selected).to_have_text("sqrt")
    keys.push("Show values")
    expect(panel.details.locator(".ji-value .ji-path")).to_have_text("0")
    keys.push("Debug", "Shift+Tab")
    keys.push("Break at a NaN")
    keys.press("c")
    expect(panel.details).to_contain_text("stopped at a NaN")

    keys.next_tab()
    keys.press("Tab", "End")
    expect(panel.rows.last).to_have_attribute("aria-selected", "true")
    keys.next_tab()
    keys.press("Tab", "End")
    keys.push("Compare with the earlier entry")
    keys.push("Show both graphs")
    expect(panel.root.get_by_role("dialog")).to_be_visible()
    keys.press("Escape")
    expect(panel.root.get_by_role("dialog")).to_have_count(0)
    keys.next_tab()
    keys.press("Tab", "Enter")
    expect(panel.details).to_contain_text("Sampled calls")

    keys.next_tab()
    keys.reach(panel.rows.first)
    keys.press("Enter")
    expect(panel.details).to_contain_text("of the recording")
    keys.next_tab()
    expect(panel.button("Measure memory")).to_be_visible()

    keys.next_tab()
    keys.reach(panel.root.get_by_label("What to run"))
    keys.push("Profile on")
    keys.reach(panel.rows.first)
    keys.press("Enter")
    keys.push("Show on the graph", "Shift+Tab")
    expect(panel.canvas).to_be_focused()
    expect(lab.cells).to_have_count(1)


def test_the_notebooks_own_shortcuts_work_from_inside_a_panel(lab):
    lab.run(CELL, "'next'")
    panel, keyboard = lab.panel(0), lab.page.keyboard
    panel.tab("Graph")
    panel.select("sqrt")
    for key in "xdda":  # Outside the panel these cut, delete and insert cells.
        keyboard.press(key)
    keyboard.press("Control+s")
    lab.page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")
    assert "ji-still" in (lab.home / lab.name).read_text(encoding="utf-8")
    expect(lab.cells).to_have_count(2)

    prompt = lab.cells.first.locator(".jp-InputPrompt")
    keyboard.press("Shift+Enter")
    expect(prompt).to_have_text("[3]:")
    panel = lab.panel(0)
    panel.tab("Traces")
    panel.rows.first.click()
    keyboard.press("Shift+Enter")
    expect(prompt).to_have_text("[4]:")
