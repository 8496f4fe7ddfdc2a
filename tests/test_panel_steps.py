"""What the kernel answers the step picker and the History tab."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import data_in

import jaxinspect as ji
from jaxinspect.model.progress import silent
from jaxinspect.widgets.catalog import pack
from jaxinspect.widgets.curves import buckets
from jaxinspect.widgets.tabs import Report, history, request_handlers


def ask(subject, what, **params):
    answer = request_handlers()[what](subject, {"trace": subject.main.id, **params}, silent)
    assert pack(answer)
    return answer


def shrink(width):
    entropy = jnp.log(width).sum()
    return width - 1, entropy


@pytest.fixture
def subject():
    step, width = jax.jit(shrink, donate_argnums=0), jnp.full(2, 20.5)
    with ji.record() as recording:
        for _ in range(30):
            width, _ = step(width)
    return recording._subject()


def test_values_colours_the_debugger_and_timings_are_of_the_chosen_step(subject):
    assert history.TAB.data(Report(subject, [], True))["series"][subject.main.id]["first"] == 21
    ask(subject, "debug", call=21, command="break_at", at={"when": "nan"})
    assert ask(subject, "debug", call=21, command="resume")["reason"] == "a NaN"
    ask(subject, "diagnose")
    for call in (3, 17):
        logarithm = pytest.approx(np.log(20.5 - call))
        assert ask(subject, "value", call=call, nodes=[0])["cells"] == [[logarithm] * 2]
        assert ask(subject, "magnitudes", call=call)["nodes"][0] == logarithm
        stop = ask(subject, "debug", call=call, command="follow")
        assert stop["rows"][0]["text"] == f"[{20.5 - call}, {20.5 - call}]"
        assert [x["text"] for x in stop["breakpoints"]] == ["a NaN"]
        assert (stop["nodes"][0], stop["reason"]) == (0, "")
    assert ask(subject, "time", call=4, devices=[])["notes"] == ["On the arguments of step 4."]
    assert "0 to 29" in ask(subject, "value", call=30, nodes=[0])["unavailable"]


def test_a_step_is_replayed_once_for_all_its_requests(subject, monkeypatch):
    calls, run_of = [], subject.kernel.run_of
    monkeypatch.setattr(subject.kernel, "run_of", lambda *x: calls.append(x[1]) or run_of(*x))
    for call in (5, 5, 6, 6):
        ask(subject, "value", call=call, nodes=[0])
    assert calls == [5, 6]


def test_the_debugger_starts_again_where_another_step_takes_another_branch():
    @jax.jit
    def branch(x):
        return jax.lax.cond(x > 0, lambda: jnp.sin(x), lambda: jnp.cos(x))

    with ji.record() as recording:
        branch(1.0), branch(2.0), branch(-1.0)
    subject = recording._subject()
    start = ask(subject, "debug", call=0, command="where")["nodes"]
    inside = ask(subject, "debug", call=0, command="step_into", by="line")["nodes"]
    assert inside != start
    assert ask(subject, "debug", call=1, command="follow")["nodes"] == inside
    assert ask(subject, "debug", call=2, command="follow")["nodes"] == start


def test_a_step_with_other_shapes_leads_to_its_own_trace():
    total = jax.jit(lambda x: x.sum())
    with ji.record() as recording:
        for size in (2, 2, 3, 2):
            total(np.ones(size, np.float32))
    subject, (usual, other) = recording._subject(), recording.traces
    traces = [ask(subject, "traceAt", trace=usual.id, call=n)["trace"] for n in range(4)]
    assert traces == [usual.id, usual.id, other.id, usual.id]
    assert ask(subject, "value", trace=other.id, call=2, nodes=[0])["elements"] == "3"
    assert "other types" in ask(subject, "value", trace=usual.id, call=2, nodes=[0])["unavailable"]


def test_buckets_keep_each_spike_and_nan_of_a_million_steps():
    curve = np.ones(1_000_000, np.float32)
    curve[[123_456, 500_001, 700_007, 900_000]] = 50, np.nan, -np.inf, np.nan
    found = buckets(curve, np.array([900_000]), 2000)
    assert len(pack(found)) < 2000
    assert [index for index, x in enumerate(found["high"]) if x != 1] == [123_456 // 2000]
    assert [*filter(None, found["bad"])] == [[500_001, "NaN"], [700_007, "-Infinity"]]


def test_a_page_has_the_curves_and_the_layers_that_were_measured(tmp_path):
    @jax.jit
    def train(params):
        loss, gradient = jax.value_and_grad(lambda p: (p["dense"]["w"] ** 2).sum())(params)
        return jax.tree.map(lambda w, g: w - 0.25 * g, params, gradient), loss

    params = {"dense": {"w": jnp.ones(4)}}
    with ji.record() as recording:
        for _ in range(3):
            params, _ = train(params)
    [row] = ask(recording._subject(), "layers", calls=[1])["layers"]
    assert (row["step"], row["gradient"], row["update"]) == (1, 1.0, 0.25)
    recording.save(tmp_path / "run.jir")
    for page in (recording.to_html(), ji.load(tmp_path / "run.jir").to_html()):
        [history] = data_in(page)["histories"]
        assert history["curves"][0]["low"] == [4, 1, 0.25] and history["layers"] == [row]
    assert data_in(recording.to_html(source=False))["histories"] == []


def test_the_loss_comes_before_a_counter_and_a_best_that_is_still_infinite():
    step = jax.jit(lambda x: x | {"count": x["count"] + 1, "loss": x["loss"] / 2})
    state = {"best": jnp.bfloat16(jnp.inf), "count": jnp.int32(0), "loss": jnp.float32(1)}
    with ji.record() as recording:
        for _ in range(3):
            state = step(state)

    [history] = data_in(recording.to_html())["histories"]
    paths = [x["path"] for x in history["curves"]]
    assert paths == ["result['loss']", "result['count']", "result['best']"]
