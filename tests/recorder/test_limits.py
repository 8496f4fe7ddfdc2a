import jax
import jax.numpy as jnp
import pytest
from helpers import assert_identical

import jaxinspect as ji


def chain(x):
    for _ in range(30):
        x = jnp.sin(x)
    return x


def test_past_the_trace_limit_the_rest_is_counted_and_the_program_runs_on():
    with pytest.warns(RuntimeWarning, match="7 traces"), ji.record(max_traces=3) as recording:
        shapes = [jax.eval_shape(chain, jnp.ones(size)).shape for size in range(10)]

    assert shapes == [(size,) for size in range(10)]
    assert (len(recording.traces), recording.dropped["traces"]) == (3, 7)
    assert "7 traces not recorded" in str(recording)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_past_the_equation_limit_the_graph_says_what_it_lacks(transform, x):
    with (
        pytest.warns(RuntimeWarning, match="20 equations"),
        ji.record(max_equations=10) as recording,
    ):
        result = transform(lambda x: chain(x))(x)

    assert_identical(result, transform(chain)(x))
    graph = recording.traces[0].graph
    assert (len(graph.nodes), graph.dropped) == (10, 20)
    assert "20 more equations went unrecorded" in str(recording)


def test_an_eager_loop_keeps_only_its_first_graphs_and_says_so(x):
    with ji.record() as recording:
        for _ in range(5):
            jax.vmap(chain)(x)

    assert [trace.graph is not None for trace in recording.traces] == [True] * 3 + [False] * 2
    assert "Only the first 3" in recording.traces[-1].note


@pytest.mark.parametrize("limit", [-1, "many", 2.5])
def test_a_bad_limit_is_named(limit):
    with pytest.raises(ValueError, match=f"max_traces is {limit!r}. Pass a whole number"):
        ji.record(max_traces=limit)


def test_a_recording_is_made_once():
    with ji.record() as recording:
        pass
    with pytest.raises(RuntimeError, match=r"jaxinspect.record\(\) for another"), recording:
        pass
