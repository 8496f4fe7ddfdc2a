import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HOSTILE_NAMES
from playwright.sync_api import expect

import jaxinspect as ji


@pytest.fixture(scope="module")
def recording():
    cache = ji.ScopedCache("bases")

    @ji.accelerate(dev="cpu:1")
    def energy(x):
        return jnp.sum(x**2)

    @ji.pure_callback
    def squash(e) -> float:
        if e > 100:
            raise OverflowError(HOSTILE_NAMES[0])
        return np.tanh(e)

    @squash.fwd
    def squash_fwd(e):
        return squash(e), e

    @squash.bwd
    def squash_bwd(e, cotangent):
        return (cotangent / jnp.cosh(e) ** 2,)

    def cost(x):
        return squash(energy(cache.get(HOSTILE_NAMES[3], lambda: x * 2)))

    with ji.record() as recording:
        step = jax.jit(cost)
        step(jnp.array([0.25, 0.0])).block_until_ready()
        with contextlib.suppress(Exception):
            step(jnp.array([30.0, 0.0])).block_until_ready()
        jax.jit(jax.grad(cost))(jnp.ones(2)).block_until_ready()
    return recording


def test_a_subcall_names_its_device_and_opens(show, recording):
    panel = show(recording)
    panel.tab("Graph")
    expect(panel.item("energy")).to_contain_text("on cpu:1")
    expect(panel.item("squash")).to_contain_text("fwd squash_fwd · bwd squash_bwd")
    panel.open("energy")
    expect(panel.item("sum")).to_be_visible()


def test_two_callbacks_on_one_line_each_lead_to_their_own_row(show, recording):
    panel = show(recording)
    for name, words in (("energy", "on cpu:1"), ("squash", "on the host")):
        panel.tab("Graph")
        panel.select(name)
        panel.details.get_by_role("button", name=words).click()
        expect(panel.root.locator('tr[aria-selected="true"] b')).to_have_text(name)


def test_the_callbacks_tab_has_samples_exceptions_bytes_and_rules(show, recording):
    panel = show(recording)
    panel.tab("Callbacks")
    panel.rows.nth(0).click()
    expect(panel.details).to_contain_text("16 B in, 8 B out")
    expect(panel.details.locator(".ji-sample").first).to_contain_text("x[0.5, 0]→ result0.25")

    panel.rows.nth(1).click()
    expect(panel.rows.nth(1)).to_contain_text("1 raised")
    expect(panel.details.locator(".ji-error")).to_contain_text(f"OverflowError: {HOSTILE_NAMES[0]}")
    panel.details.get_by_role("button", name="squash_bwd").click()
    expect(panel.crumbs).to_contain_text("squash_bwd")


def test_the_caches_tab_has_each_entry_under_its_trace_with_the_refusal(show, recording, page):
    panel = show(recording)
    panel.tab("Caches")
    first, second = (panel.root.locator("tbody").nth(index) for index in range(2))
    expect(first.locator("th")).to_have_text("Trace 0: jit cost")
    expect(second.locator("th")).to_have_text("Trace 3: jit cost › grad cost")
    expect(first.locator("b")).to_have_text(repr(HOSTILE_NAMES[3]))

    first.locator("b").click()
    page.keyboard.press("ArrowDown")
    expect(panel.details).to_contain_text("made in trace 0, which has ended")
