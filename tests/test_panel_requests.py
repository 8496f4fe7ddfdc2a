"""What the kernel answers a panel. The browser tests see it drawn."""

import queue
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinspect as ji
from jaxinspect.model.progress import silent
from jaxinspect.widgets import assets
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


@pytest.mark.parametrize("entry", ["widget.js", "page.js"])
def test_the_joined_modules_declare_each_name_once(entry):
    declared = r"^(?:async )?(?:function|class|const|let) (\w+)"
    counts = Counter(re.findall(declared, assets.script(entry), re.MULTILINE))
    assert "mountPanel" in counts and [name for name, n in counts.items() if n > 1] == []
