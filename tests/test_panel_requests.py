"""What the kernel answers a panel. The browser tests see it drawn."""

import json
import queue
import re
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import data_in
from workloads import gpt

import jaxinspect as ji
from jaxinspect.model.cotangents import Cotangents
from jaxinspect.model.progress import silent
from jaxinspect.render.grouping import group
from jaxinspect.render.picture import find
from jaxinspect.widgets import assets
from jaxinspect.widgets.catalog import pack
from jaxinspect.widgets.panel import Panel
from jaxinspect.widgets.tabs import request_handlers
from jaxinspect.widgets.tabs.python import python_data
from jaxinspect.widgets.worker import Worker


def ask(subject, what, **params):
    answer = request_handlers()[what](subject, {"trace": subject.main.id, **params}, silent)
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


def test_a_programs_diagnosis_says_what_it_did_not_check(x):
    subject = ji.inspect(lambda x: jax.pure_callback(np.log, x, -x), x)._subject()
    assert "results of 1 call" in ask(subject, "diagnose")["unchecked"]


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
    assert "test_panel_requests.py" in message.pop("traceback")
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
    assert shown == [("sqrt  f32[]", "2"), ("saved for ∂ sqrt (div)  f32[]", "0.25")]


def backward_choices(subject, box):
    """What the list of arrays offers for a box's backward twin: each name, with its elements."""
    nodes = subject.main.graph.nodes
    ids = [x.id for x in nodes if x.primal is not None and box.first <= x.primal <= box.last]
    params = {"nodes": ids, "last": box.last}
    names = ask(subject, "value", **params)["choices"]
    return {
        name.rpartition("  ")[0]: ask(subject, "value", choice=index, **params)["cells"]
        for index, name in enumerate(names)
    }


def box_named(subject, label):
    pending = [group(subject.main.graph)]
    while (box := pending.pop(0)).label.lstrip("_") != label:  # JAX 0.12 calls `_softmax`.
        pending += box.children
    return box


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["saved", "recomputed"])
@pytest.mark.parametrize("op", [jnp.sin, jnp.tanh, jax.nn.softmax, jax.nn.silu, jnp.cumprod])
def test_only_an_operations_result_bears_its_name(x, op, wrap):
    def f(w):
        return (op(w) ** 2).sum()

    subject = ji.inspect(jax.jit(jax.grad(wrap(f))), x)._subject()
    box = box_named(subject, op.__name__)
    choices = backward_choices(subject, box)
    assert any(name.startswith("reads") for name in choices)
    for name in {op.__name__, f"reads {op.__name__}"} & set(choices):
        np.testing.assert_allclose(choices[name][0], op(x), rtol=1e-5)
    if op is jnp.sin and wrap is not jax.checkpoint:
        [cosine] = [v for name, v in choices.items() if name.endswith("for ∂ sin (cos)")]
        np.testing.assert_allclose(cosine[0], np.cos(x), rtol=1e-5)


@pytest.mark.parametrize("op", [jax.nn.relu, jax.nn.silu, jax.nn.softplus])
def test_a_box_is_coloured_by_its_result_and_not_by_what_it_saves(x, op):
    subject = ji.inspect(lambda w: op(w / 8).sum(), x).adjoint()._subject()
    box, found = box_named(subject, op.__name__), ask(subject, "magnitudes")
    last = max((n for n in found["nodes"] if box.first <= n <= box.last), key=found["order"].get)
    assert found["nodes"][last] == pytest.approx(op(x / 8).max())


def test_a_derivative_shows_its_own_contribution_and_the_sum_apart():
    def likelihood(var, err):
        return err / var + jnp.log(var)

    subject = ji.inspect(likelihood, 2.0, 12.0).adjoint()._subject()
    choices = backward_choices(subject, box_named(subject, "/"))
    choices = list(choices.items())[:2] + list(
        backward_choices(subject, box_named(subject, "log")).items()
    )
    shown = {name.partition(" →")[0]: value for name, value in choices}
    assert (shown["∂ /"], shown["∂ log"]) == ([[-3]], [[0.5]])
    assert shown["∂ var, sum of all uses"] == [[-2.5]] and choices[0][0] == "∂ /"


def test_a_box_that_holds_every_use_gives_the_whole_sum(x):
    def residual(h):
        return h + jnp.sin(h)

    subject = ji.inspect(lambda h: (residual(h) ** 2).mean() * 2, x).adjoint()._subject()
    whole = 4 * (x + np.sin(x)) / x.size
    first = next(
        iter(backward_choices(subject, find(group(subject.main.graph), "residual")).values())
    )
    np.testing.assert_allclose(first[0], whole * (1 + np.cos(x)), rtol=1e-5)
    first = next(iter(backward_choices(subject, box_named(subject, "sin")).values()))
    np.testing.assert_allclose(first[0], whole * np.cos(x), rtol=1e-5)


@pytest.mark.parametrize(
    ("array", "texts"),
    [
        (np.float32([1.001, 1.002, 1.003]), ["1.001", "1.002", "1.003"]),
        (np.float32([1.00001, 1.00002, 500]), ["1.00001", "1.00002", "500"]),
        (np.float32([100_001, 100_002, 0.123456]), ["100001", "100002", "0.123"]),
        (np.float32([3.0001e-9, 3.0002e-9, np.nan]), ["3.0001e-09", "3.0002e-09", "NaN"]),
        (np.int32([100_001, -100_002, 2**31 - 1]), ["100001", "-100002", "2147483647"]),
        (np.uint32([0, 2**32 - 2, 2**32 - 1]), ["0", "4294967294", "4294967295"]),
    ],
)
def test_values_have_enough_digits_to_tell_them_apart(array, texts):
    answer = ask(ji.inspect(jnp.flip, array[::-1])._subject(), "value", nodes=[0])
    assert answer["cellTexts"] == [texts]
    assert len(set(answer["figureTexts"].values())) == 3
    assert len(set(answer["elements"].split())) == 3


def test_a_large_array_of_integers_is_not_rounded_on_its_device():
    array = jnp.full((300, 300), 2**24 + 1)
    answer = ask(ji.inspect(jnp.flip, array)._subject(), "value", nodes=[0])
    assert {text for row in answer["cellTexts"] for text in row} == {"16777217"}


def test_a_repeated_request_adds_or_removes_one_breakpoint(x):
    subject = ji.inspect(lambda x: jnp.sin(x) * 2, x)._subject()
    for at in ({"node": 0}, {"node": 0}, {"when": "nan"}):
        points = ask(subject, "debug", command="break_at", at=at)["breakpoints"]
    assert [point["text"] for point in points] == ["node 0", "a NaN"]
    for _ in range(3):
        left = ask(subject, "debug", command="clear", serial=points[0]["serial"])["breakpoints"]
        assert left == points[1:]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f, lambda f: jax.jit(jax.vmap(f))])
def test_each_shape_of_a_subcall_is_timed_on_its_own_arguments(wrap):
    double = ji.accelerate(lambda x: x * 2, dev="cpu")

    def both(small, large):
        return [double(x) for x in (small, large)]

    with ji.record() as recording:
        wrap(both)(jnp.ones((2, 4)), jnp.ones((2, 2, 4)))
    subject = recording._subject()
    answers = [
        request_handlers()["time"](subject, {"callback": x.id, "devices": []}, silent)
        for x in recording.callbacks
    ]
    assert [x["timings"][0]["transferIn"]["bytes"] for x in answers] == ["32 B", "64 B"]
    assert len({x["name"] for x in answers}) == 2


@pytest.mark.parametrize("size", [2, 100_000])
def test_the_python_tab_says_truly_whether_the_module_runs_by_itself(size, tmp_path):
    table = jnp.sqrt(jnp.arange(size))
    python = python_data(ji.inspect(lambda x: x * table, 1.0)._subject(), 0)
    (tmp_path / "copied.py").write_text(python["text"], encoding="utf-8")
    ran = subprocess.run([sys.executable, tmp_path / "copied.py"], capture_output=True)
    assert ("runs by itself" in python["needs"]) == (ran.returncode == 0)


def test_a_programs_page_can_leave_out_the_source(x):
    def hidden(x):
        return jnp.sin(x).sum()  # canary

    adjoint = ji.inspect(hidden, x).adjoint()
    whole, bare = adjoint.to_html(), adjoint.to_html(source=False)
    assert "canary" in json.dumps(data_in(whole))
    data = data_in(bare)
    assert "canary" not in bare + json.dumps(data) and "python" not in data
    assert data["isProgram"] and len(data["graphs"]) == 3


@pytest.mark.parametrize("entry", ["widget.js", "page.js", "sweep-widget.js"])
def test_the_joined_modules_declare_each_name_once(entry):
    declared = r"^(?:async )?(?:function|class|const|let) (\w+)"
    counts = Counter(re.findall(declared, assets.script(entry), re.MULTILINE))
    assert "keepFocus" in counts and [name for name, n in counts.items() if n > 1] == []
