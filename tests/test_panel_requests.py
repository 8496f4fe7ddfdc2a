"""What the kernel answers a panel. The browser tests see it drawn."""

import json
import queue
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from workloads import gpt

import jaxinspect as ji
from jaxinspect.model.progress import silent
from jaxinspect.widgets import assets
from jaxinspect.widgets.cotangents import Cotangents
from jaxinspect.widgets.panel import Panel
from jaxinspect.widgets.report_data import pack
from jaxinspect.widgets.services import REQUESTS
from jaxinspect.widgets.worker import Worker


def ask(subject, what, **params):
    answer = REQUESTS[what](subject, {"trace": subject.main.id, **params}, silent)
    assert pack(answer)
    return answer


def mixed(x, key):
    noise = jax.random.normal(jax.random.split(key)[0], x.shape)
    waves = jnp.fft.fft(x + noise).real + x[:0].sum()
    grown, _ = jax.lax.scan(lambda c, _: (jnp.exp(c), None), waves, length=20)
    chosen = jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, grown)
    return jax.pure_callback(np.asarray, chosen, chosen) * 2


def test_every_node_has_a_value_or_a_reason(x):
    program = ji.inspect(mixed, x, jax.random.key(0))
    subject, steps = program._subject(), {str(node.id): 19 for node in program.graph.nodes}
    answers = {n: ask(subject, "value", nodes=[n.id], steps=steps) for n in program.graph.nodes}

    reasons = {node.op: answer["why"] for node, answer in answers.items() if "why" in answer}
    assert set(reasons) == {"cos", "pure_callback", "mul"}
    assert "did not take" in reasons["cos"] and "runs no callback" in reasons["mul"]
    grown = next(answer for node, answer in answers.items() if node.op == "exp")
    assert grown["cells"] == [["Infinity"] * 4] and grown["loops"][0]["step"] == 19

    marks = ask(subject, "magnitudes", steps=steps)["marks"]
    assert {program.graph.nodes[n].op: mark for n, mark in marks.items()} == {
        "exp": "inf", "scan": "inf", "sin": "NaN", "cond": "NaN"
    }  # fmt: skip


def test_a_recordings_values_are_those_of_its_latest_call(x):
    double = jax.jit(lambda x: x * 2)
    with ji.record() as recording:
        double(x), double(-x)
    answer = ask(recording._subject(), "value", nodes=[0])
    assert (answer["call"], answer["cells"]) == (1, [[-1, -2, -3, -4]])


def test_a_donated_argument_is_a_reason(x):
    with ji.record(max_bytes=0) as recording:
        jax.jit(lambda x: x * 2, donate_argnums=0)(x)
    assert "cannot be replayed" in ask(recording._subject(), "value", nodes=[0])["unavailable"]


def gradients_by_equation(f, *args):
    """JAX's own gradient in each equation's first result, by adding a zero to it."""
    closed = jax.make_jaxpr(f)(*args)
    jaxpr = closed.jaxpr

    def nudged(zeros):
        known = dict(zip(jaxpr.invars, jax.tree.leaves(args), strict=True))
        for index, eqn in enumerate(jaxpr.eqns):
            operands = [x.val if hasattr(x, "val") else known[x] for x in eqn.invars]
            result = eqn.primitive.bind(*operands, **eqn.params)
            known[eqn.outvars[0]] = result + zeros[index]
        return known[jaxpr.outvars[0]]

    return jax.grad(nudged)([jnp.zeros(eqn.outvars[0].aval.shape) for eqn in jaxpr.eqns])


def test_the_gradient_of_a_value_is_jaxs_own_or_is_left_out(x):
    def tangled(x):
        a, b = jnp.sin(x), jnp.cos(x)
        c = a + jnp.tanh(a)
        d = (c - b) * jnp.exp(c + 1.0)
        e = jnp.log(d * d + b * b)
        return (jnp.sin(e) + a + e).sum()

    adjoint = ji.inspect(tangled, x).adjoint()
    run, cotangents = adjoint.debug(), Cotangents(adjoint.graph)
    forward = [n for n in adjoint.graph.nodes if n.phase == "forward" and not n.role]
    pairs = zip(forward, gradients_by_equation(tangled, x), strict=False)
    found = [(y, true) for node, true in pairs if (y := cotangents.of(node.outputs[0]))]
    assert len(found) >= 7
    for value, true in found:
        np.testing.assert_allclose(run.value(value.producer), true, rtol=1e-4)


def test_each_parameter_leads_to_its_gradient():
    graph = ji.inspect(gpt.loss, jax.eval_shape(lambda: gpt.init(2)), gpt.batch()).adjoint().graph
    found = [*map(Cotangents(graph).of, graph.inputs)]
    assert [x for x in found if x] == found[: len(graph.outputs)] == [*graph.outputs]


def test_work_reports_its_progress_its_error_and_stops_when_cancelled():
    sent = queue.Queue()
    worker = Worker(sent.put)

    def endless(progress):
        while True:
            progress("Working", None)

    worker.start("a", endless)
    assert sent.get(timeout=30) == {"ticket": "a", "progress": ["Working", None]}
    worker.start("b", lambda progress: 1 / 0)
    worker.cancel("a")
    while (message := sent.get(timeout=30))["ticket"] == "a":
        assert "progress" in message
    assert message == {"ticket": "b", "error": "ZeroDivisionError: division by zero"}


def test_a_reloaded_page_gets_a_panels_bulk_only_when_it_asks(x, monkeypatch):
    panel, sent = Panel(ji.inspect(jnp.sin, x)._subject(), "marker"), []
    monkeypatch.setattr(panel, "_send", lambda message, buffers: sent.append(message["state"]))
    assert len(json.dumps(panel.get_state())) < 4000 < len(panel.bundle)
    panel.set_state({"bulk_request": 0.5})
    assert {"bundle": panel.bundle, "report": panel.report} in sent
    panel.close()


def test_a_derivatives_factor_is_not_named_as_its_operations_result():
    def root_of(x):
        return jnp.sqrt(x)

    adjoint = ji.inspect(root_of, 4.0).adjoint()
    root, factor = (next(x for x in adjoint.graph.nodes if x.op == op) for op in ("sqrt", "div"))
    answers = [ask(adjoint._subject(), "value", nodes=[node.id]) for node in (root, factor)]
    shown = [(answer["choices"][0], answer["elements"]) for answer in answers]
    assert shown == [("sqrt  f32[]", "2"), ("saved for ∂ sqrt  f32[]", "0.25")]


@pytest.mark.parametrize("entry", ["widget.js", "page.js", "sweep-widget.js"])
def test_the_joined_modules_declare_each_name_once(entry):
    declared = r"^(?:async )?(?:function|class|const|let) (\w+)"
    counts = Counter(re.findall(declared, assets.script(entry), re.MULTILINE))
    assert "keepFocus" in counts and [name for name, n in counts.items() if n > 1] == []
