import jax
import jax.numpy as jnp
import pytest
from helpers import HOSTILE_NAMES
from playwright.sync_api import expect

import jaxinspect as ji
from jaxinspect.model import Finding
from jaxinspect.recording import Recording
from jaxinspect.widgets.still import still_html


def distance(a, b):
    return jnp.sqrt(((a - b) ** 2).sum(-1))


def spread(points):
    apart = distance(points[:, None], points[None])
    return jnp.exp(-apart).mean()


@pytest.fixture(scope="module")
def log():
    with ji.record() as recording:
        jax.jit(jax.grad(spread))(jnp.arange(8.0).reshape(4, 2))
        jax.jit(lambda x: jnp.cos(x) + 1)(1.0)
    return recording._log


@pytest.fixture
def found(log):
    """A recording with these findings, whatever the checks would say."""

    def with_findings(*findings):
        log.findings = list(findings)
        return Recording(log)

    return with_findings


@pytest.fixture
def nan(log):
    trace = log.traces[0]
    root = next(x for x in trace.graph.nodes if x.op == "sqrt")
    path = tuple(x.id for x in trace.graph.nodes if x.primal is not None and x.primal <= root.id)
    finding = Finding("nonfinite", "error", root.location, "NaN in `points`", "At 0.", "add 1e-9.")
    finding.phase, finding.trace, finding.node, finding.path = "backward", trace, path[0], path
    finding.details, finding.related = {"operand": "[0, 8]"}, {"first use": trace.location}
    finding.count = 1200
    return finding


@pytest.fixture
def retrace(log):
    trace = log.traces[-1]
    line = trace.graph.nodes[0].location
    return Finding("retrace", "warning", line, "Traced often", "It grows.", "pad it.", trace=trace)


def test_the_panel_opens_on_the_gravest_finding(show, found, nan, retrace):
    panel = show(found(nan, retrace))

    expect(panel.root.locator(".ji-summary")).to_contain_text("1 error, 1 warning")
    expect(panel.root.get_by_role("tab", selected=True)).to_have_text("Findings2")
    for text in ("✕ error", "NaN in points", "×1,200", "return jnp.sqrt(", "Fix: add 1e-9."):
        expect(panel.findings.first).to_contain_text(text)
    expect(panel.current_line).to_contain_text("return jnp.sqrt(")
    expect(panel.details.locator(".ji-facts")).to_have_text("operand[0, 8]")
    expect(panel.section("first use")).to_contain_text("jax.jit(jax.grad(spread))")
    expect(panel.section("Path").get_by_role("button").first).to_have_text("∂ sqrt")
    expect(panel.button("Diagnose")).to_be_hidden()
    expect(panel.root.locator(".ji-diagnose")).to_contain_text("Call diagnose() before exporting")


def test_a_path_is_numbered_on_the_backward_side_at_each_level(show, found, nan):
    panel = show(found(nan))
    panel.button("Show it in the graph").click()

    expect(panel.selected).to_have_text("∂ sqrt")
    for label, sign in {"∂ sqrt": "✕", "∂ sum": "2", "∂ **": "3", "∂ -": "4"}.items():
        expect(panel.item(label).locator(".pin")).to_have_text(sign)
    expect(panel.canvas.locator(".edge.backward.on-path")).to_have_count(4)
    expect(panel.canvas.locator(".on-path:not(.twin, .backward)")).to_have_count(0)

    panel.button("Close this box").click()
    expect(panel.item("∂ distance").locator(".pin")).to_have_text("✕")
    panel.root.get_by_role("button", name="Hide", exact=True).click()
    expect(panel.canvas.locator(".pin, .on-path")).to_have_count(0)


def test_keys_choose_a_finding_its_trace_and_an_operation_on_its_line(show, found, nan, retrace):
    panel = show(found(nan, retrace))
    panel.findings.first.press("ArrowDown")
    expect(panel.current_line).to_contain_text("jnp.cos(x) + 1")
    panel.findings.last.press("Enter")
    expect(panel.selected).to_have_text("+")
    panel.tab("Traces")
    expect(panel.root.get_by_role("row", selected=True)).to_contain_text("lambda")


def test_notes_alone_leave_the_graph_first_and_an_empty_tab_explains_itself(show, found):
    panel = show(found(Finding("bloat", "note", None, "Large", "It is large.", "shrink it.")))
    expect(panel.root.get_by_role("tab", selected=True)).to_have_text("Graph")
    panel.tab("Findings")
    panel.findings.first.click()
    expect(panel.details).to_contain_text("Large")

    panel = show(found())
    panel.tab("Findings")
    expect(panel.root.locator(".ji-main .ji-empty")).to_contain_text("would appear here")


def test_a_findings_words_stay_text_in_the_page_and_the_still_output(show, found, page):
    words = " ".join(HOSTILE_NAMES[:4])
    recording = found(Finding(words, "error", None, words, words, words, details={words: words}))
    panel = show(recording)
    expect(panel.findings.first).to_contain_text(f"Fix: {words}")
    expect(panel.details.locator("dd")).to_have_text(words)

    page.set_content(still_html(recording._subject(), "marker"))
    expect(page.locator("pre")).to_contain_text(f"Fix: {words}")
