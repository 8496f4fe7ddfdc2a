"""A recording takes none of the program's stack, and does not hold up an interrupt."""

import sys
from contextlib import suppress

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji


def nest(transform, depth):
    return transform(lambda x: nest(transform, depth - 1)(x) + 1) if depth else jnp.sin


def mapped(f):
    return lambda x: jax.vmap(f)(x[None])[0]


@pytest.fixture
def small_stack():
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(400)
    yield
    sys.setrecursionlimit(limit)


def deepest(transform):
    for depth in range(70, 0, -1):
        with suppress(RecursionError):
            jax.make_jaxpr(nest(transform, depth))(1.0)
            return depth


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [jax.jit, mapped])
def test_the_deepest_nesting_that_traces_also_records(transform, small_stack):
    depth = deepest(transform)
    assert 20 < depth < 70
    with ji.record() as recording:
        jax.make_jaxpr(nest(transform, depth))(1.0)
    assert len(recording.traces) > depth
    assert sys.getrecursionlimit() == 400


def test_a_limit_that_the_program_sets_is_the_one_that_stays(small_stack):
    with ji.record():
        sys.setrecursionlimit(450)
        jax.make_jaxpr(lambda x: -x)(1.0)  # A new function, which no cache spares its trace.
        assert sys.getrecursionlimit() > 450
    assert sys.getrecursionlimit() == 450


def test_a_deep_recording_can_be_shown_and_saved(tmp_path, small_stack):
    sys.setrecursionlimit(3000)
    with ji.record() as recording:
        jax.make_jaxpr(nest(jax.jit, 155))(1.0)
    sys.setrecursionlimit(1000)
    recording.save(tmp_path / "deep.jir")
    assert str(ji.load(tmp_path / "deep.jir")) == str(recording)
    assert "<html" in recording.to_html()


@pytest.mark.parametrize(("steps", "has_graph"), [(3, True), (600, False)])
def test_an_interrupted_trace_keeps_its_graph_only_if_that_is_small(steps, has_graph):
    def loss(x):
        for _ in range(steps):
            x = jax.lax.neg(x)
        return x

    def step(x):
        jax.grad(loss)(x)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ji.record() as recording:
        jax.jit(step)(1.0)
    assert [trace.has_graph for trace in recording.traces] == [has_graph] * 2
    assert recording.traces[0].error == "KeyboardInterrupt"
    assert ("interrupted" in recording.traces[0].note) != has_graph
