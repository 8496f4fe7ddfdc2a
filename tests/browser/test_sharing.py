from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from helpers import HOSTILE_NAMES, named
from playwright.sync_api import expect

import jaxinspect as ji
from jaxinspect.model.text import printable

SAMPLE = Path(__file__).parent.parent / "storage/samples/format-1.jir"


@pytest.mark.parametrize("source", [True, False])
def test_the_page_of_a_saved_recording_works_offline(show, page, source):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.context.set_offline(True)
    panel = show(SimpleNamespace(to_html=lambda: ji.load(SAMPLE).to_html(source=source)))

    panel.tab("Findings")
    title = "Python branches on a traced value" if source else "JAX could not trace a function"
    expect(panel.root).to_contain_text(title)
    assert ("x if x.sum() > 0" in panel.root.text_content()) == source
    panel.tab("Callbacks")
    expect(panel.rows.first).to_contain_text("absolute")
    panel.tab("Caches")
    expect(panel.rows.filter(has_text="now bf16[4,3]")).to_have_count(2)
    panel.tab("Traces")
    panel.rows.filter(has_text="loss").first.click()

    panel.tab("Graph")
    panel.select("∂ sqrt")
    expect(panel.canvas.locator(".partner .label")).to_have_text("sqrt")
    loop = "lambda" if source else "<1>"  # A name that may be data gets a stand-in.
    panel.open(loop)
    expect(panel.crumbs).to_contain_text(loop)
    panel.search("tanh").first.click()
    expect(panel.selected).to_have_text("tanh")
    expect(panel.details).to_contain_text("model.py:11")
    assert ("jnp.tanh(x @ w)" in panel.details.text_content()) == source
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_a_cache_miss_leads_to_both_graphs(show):
    name = HOSTILE_NAMES[0]
    extra = named(name, lambda x: jnp.cos(x))
    step = jax.jit(lambda x, deep: extra(jnp.sin(x)) if deep else jnp.sin(x), static_argnums=1)
    with ji.record() as recording:
        step(1.0, False), step(1.0, True)
    panel = show(recording)
    panel.tab("Caches")
    panel.rows.filter(has_text="deep").first.click()
    expect(panel.details.locator(".ji-change")).to_contain_text([f"+ {printable(name)}"])

    panel.details.get_by_role("button", name="Show both graphs").click()
    dialog = panel.root.get_by_role("dialog")
    expect(dialog.locator(".item.added .label")).to_have_text(f"+ {printable(name)}")
    panel.root.page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)


def test_the_kernel_compares_entries_when_asked(lab):
    lab.run(
        "import jax, jaxinspect as ji\n"
        "step = jax.jit(lambda x: x + 1)\n"
        "with ji.record() as rec:\n"
        "    step(jax.numpy.ones(2)), step(jax.numpy.ones(3))\n"
        "rec"
    )
    panel = lab.panel(0)
    panel.tab("Caches")
    panel.rows.filter(has_text="now f32[3]").first.click()
    panel.details.get_by_role("button", name="Compare with the earlier entry").click()
    expect(panel.details.locator(".ji-change")).to_have_text("~ x: f32[2] → f32[3]")
    panel.details.get_by_role("button", name="Show both graphs").click()
    expect(panel.root.get_by_role("dialog").locator(".item.changed")).to_have_count(6)
    panel.root.page.keyboard.press("Escape")
    expect(panel.root.get_by_role("dialog")).to_have_count(0)
