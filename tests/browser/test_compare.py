"""The Compare tab, in a page and in JupyterLab."""

import jax
import jax.numpy as jnp
import numpy as np
from playwright.sync_api import expect

import jaxinspect as ji

LIVE = """\
import jax.numpy as jnp, jaxinspect as ji

def shifted(x):
    large = x + 1e8
    small = large - 1e8
    return 3 * small

ji.inspect(shifted, jnp.array([1.5, 2.5])).compare("float64")"""


def spread(x):
    squares = (x**2).mean(-1)
    variance = squares - x.mean(-1) ** 2
    return {"<b>bold</b>": jnp.tanh(variance / 9), "mean": x.mean()}


X = jnp.asarray(1e4 + np.random.default_rng(0).normal(size=(4, 16)), "float32")


def test_a_page_shows_the_parting_the_chart_and_the_coloured_graph(show):
    comparison = ji.inspect(spread, X).compare("float64")
    panel = show(comparison)
    root = panel.root
    expect(root.locator(".ji-parting pre")).to_have_text("variance = squares - x.mean(-1) ** 2")
    expect(root.locator(".ji-error-chart .mark")).to_have_count(len(comparison.errors))
    expect(root.locator(".ji-compared-results .differs")).to_contain_text("<b>bold</b>")
    chosen = root.locator(".ji-both-values > b")
    expect(chosen).to_contain_text("sub at test_compare.py")
    root.get_by_role("slider", name="Error by operation").press("ArrowRight")
    expect(chosen).to_contain_text("div at test_compare.py")
    root.locator(f'.mark[data-node="{comparison.first.node}"]').click()
    root.get_by_role("button", name="Show on the graph").click()
    expect(root.get_by_label("Colour by")).to_have_value("error")
    expect(root.locator(".flagged .reading")).to_contain_text(f"{comparison.first.error:.3g}")


def test_a_loaded_recording_has_its_comparisons(show, tmp_path):
    with ji.record() as recording:
        jax.jit(spread)(X)
    recording.program("spread").compare("float64")
    recording.program("spread").compare("cpu:1")
    recording.save(tmp_path / "run.jir")
    panel = show(ji.load(tmp_path / "run.jir"))
    panel.tab("Compare")
    panel.root.get_by_label("Comparison").select_option(label="spread differs from float64.")
    expect(panel.root.locator(".ji-parting")).to_contain_text("Cancellation in sub")


def test_the_widget_computes_both_values_and_their_difference(lab):
    lab.run(LIVE)
    root = lab.panel(0).root
    cells = root.locator(".ji-three .ji-heatmap text")
    expect(cells).to_have_text(["0", "0", "1.5", "2.5", "-1.5", "-2.5"])
    root.get_by_role("slider", name="Error by operation").press("End")
    expect(cells).to_have_text(["0", "0", "4.5", "7.5", "-4.5", "-7.5"])
