import json
import re
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from workloads import gpt

import jaxinspect as ji
from jaxinspect.compiled import profiles
from jaxinspect.compiled.hlo import Module
from jaxinspect.compiled.shares import _nested
from jaxinspect.compiled.timing_inputs import NotTimeableError
from jaxinspect.model.progress import Cancelled
from jaxinspect.model.timings import Span

A = jax.ShapeDtypeStruct((256, 256), "float32")


@pytest.fixture(scope="module")
def gradient():
    program = ji.inspect(jax.grad(gpt.loss), gpt.init(1), gpt.batch())
    return program, program.profile()


def test_nearly_all_of_a_gradients_time_lands_on_nodes(gradient):
    program, profile = gradient
    assert profile.unattributed_s < 0.1 * profile.operations_s
    attributed = pytest.approx(sum(profile.by_node.values()))
    assert sum(x.seconds for x in profile.by_line) == attributed
    assert sum(profile.by_phase.values()) == attributed
    assert sum(x.seconds for x in profile.operations) == pytest.approx(profile.operations_s)
    products = [node.id for node in program.graph.nodes if node.op == "dot_general"]
    assert set(products) <= set(profile.by_node)
    assert set(profile.by_phase) == {"forward", "backward"}


def test_a_box_takes_in_its_boxes_and_its_backward_pass(gradient):
    boxes = {x.name: x for x in gradient[1].by_box}
    block, mlp = boxes["model › block"], boxes["model › block › mlp"]
    assert 0 < mlp.backward_s < mlp.seconds < block.seconds


def test_it_is_the_executable_that_jit_would_make(gradient):
    def opcodes(text):
        return Counter((x.opcode, x.shape) for x in Module(text).instructions.values())

    real = jax.jit(jax.grad(gpt.loss)).lower(gpt.init(1), gpt.batch()).compile()
    assert opcodes(gradient[1].hlo) == opcodes(real.as_text())
    assert gradient[1].flops == real.cost_analysis()["flops"]


def test_operations_point_into_the_hlo(gradient):
    lines = gradient[1].hlo.split("\n")
    assert all(f"%{x.name} = " in lines[x.line] for x in gradient[1].operations)


def test_the_trace_has_the_events_of_one_run(gradient, tmp_path):
    profile = gradient[1]
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [x for x in events if x["ph"] == "X"]
    assert len(spans) == sum(x.calls for x in profile.operations)
    assert min(x["ts"] for x in spans) == 0
    assert {x["tid"] for x in spans} <= {x["tid"] for x in events if x["name"] == "thread_name"}
    assert any(x["name"].startswith("dot_general at gpt.py:") for x in spans)


def test_spans_that_straddle_each_other_get_lanes_of_their_own():
    spans = [Span("x", "a", start, seconds) for start, seconds in [(0, 9), (1, 3), (2, 4), (5, 1)]]
    assert [span.track for span in _nested(spans)] == ["a", "a", "a, lane 2", "a"]


def slow(x):
    return jnp.sort(x, axis=0)  # planted


def light(x):
    return jnp.tanh(x) + x.mean()


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: slow(x),
        lambda x: jax.jit(lambda x: jax.jit(slow)(x) * 2)(x),
        lambda x: jax.lax.scan(lambda c, _: (slow(light(c)), None), x, length=3)[0],
        lambda x: jax.lax.fori_loop(0, (x[0, 0] > -9) * 2, lambda _, c: slow(c * 2), x),
        lambda x: jax.lax.cond(x[0, 0] > -9, slow, light, x),
        lambda x: jax.grad(lambda x: (jax.checkpoint(slow)(x) ** 2).sum())(x),
        lambda x: ji.accelerate(slow)(x),
    ],
    ids=["plain", "jit", "scan", "while", "cond", "checkpoint", "subcall"],
)
def test_a_planted_slow_line_comes_first(hide):
    x = jax.random.normal(jax.random.key(0), A.shape)
    profile = ji.inspect(lambda x: light(hide(light(x))), x).profile()
    assert profile.by_line[0].location.text.endswith("# planted")
    assert "# planted" in str(profile).splitlines()[1]


def test_two_calls_of_one_jitted_function_have_their_own_nodes():
    inner = jax.jit(slow)
    program = ji.inspect(lambda x, y: (inner(x), inner(y)), A, A)
    sorts = {node.id for node in program.graph.nodes if node.op == "sort"}
    assert set(list(program.profile().by_node)[:2]) == sorts


def test_a_long_sum_is_attributed_in_all_its_stages():
    profile = ji.inspect(lambda x: x.sum(), jnp.ones(2**20)).profile()
    assert profile.unattributed_s < 0.1 * profile.by_node[0]


def test_a_loops_time_is_not_counted_twice():
    def loop(x):
        return jax.lax.scan(lambda c, _: (slow(-c), None), x, length=5)[0]

    profile = ji.inspect(loop, A).profile()
    by_kind = {x.kind: x for x in profile.operations}
    assert by_kind["sort"].calls in (5, 10)  # JAX 0.7 copies, then sorts.
    assert by_kind["while"].seconds < by_kind["sort"].seconds / 2


def test_a_fusion_is_shared_among_its_members():
    def f(x):
        y = jnp.sin(x)
        return y * x

    program = ji.inspect(f, A)
    profile = program.profile(device="cpu:1")
    assert profile.device == "cpu:1" and "~ includes an estimated share" in str(profile)
    assert profile.shared_by_node == profile.by_node
    assert [program.graph.nodes[x].op for x in profile.by_node] == ["sin", "mul"]
    assert profile.peak_bytes == 2 * 256 * 256 * 4


def test_a_function_that_computes_nothing_has_an_empty_profile():
    profile = ji.inspect(lambda: None).profile()
    assert profile.by_node == {} and "unattributed" in str(profile)


def test_a_running_profiler_is_named_and_left_running(tmp_path, x):
    program = ji.inspect(jnp.sin, x)
    with jax.profiler.trace(tmp_path), pytest.raises(NotTimeableError, match="already running"):
        program.profile()
    assert list(tmp_path.rglob("*.xplane.pb"))
    assert program.profile().by_node


def test_cancelling_frees_the_profiler(x):
    def progress(doing, _fraction):
        if doing.startswith("Profiling"):
            raise Cancelled

    program = ji.inspect(jnp.sin, x)
    with pytest.raises(Cancelled):
        profiles.profile(program._run((), {}), progress=progress)
    assert program.profile().by_node


def test_a_loop_too_long_for_the_profiler_is_refused():
    def loop(x):
        return jax.lax.scan(lambda c, _: (c @ c, None), x, length=10**7)[0]

    with pytest.raises(NotTimeableError, match=re.escape("Shorten its loops")):
        ji.inspect(loop, A).profile()


def test_a_recordings_measurements_are_saved_with_it(tmp_path, x):
    with ji.record() as rec:
        jax.jit(light)(x)
    profile, timings = rec.program("light").profile(), rec.program("light").time()
    rec.save(tmp_path / "light.jaxinspect")
    log = ji.load(tmp_path / "light.jaxinspect")._log
    assert str(log.profiles[0]) == str(profile) and log.profiles[0].by_node == profile.by_node
    assert log.profiles[0].trace is log.traces[0] and log.timings[0].run == timings[0].run
