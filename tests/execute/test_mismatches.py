"""The debugger shows the results that the run gave, and says where its own steps part from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical, line_number
from workloads import gpt

import jaxinspect as ji
from jaxinspect.execute.mismatches import worst_element

A = np.float32([101.3, 77.7])
SUBTRACTION = line_number(5)


def gap(a, c):
    unrelated = jnp.cos(c)
    difference = a * a - c
    return 1e6 * difference + unrelated


def around_gap(a, c):
    return jax.jit(gap)(a, c)


@pytest.fixture
def compiled():
    result = jax.jit(gap)(A, A * A)
    if np.allclose(result, gap(A, A * A)):
        pytest.skip("XLA has no fused multiply-add on this processor.")
    return result


def recorded(function):
    with ji.record() as recording:
        function(jnp.asarray(A), jnp.asarray(A * A))
    return recording


DEBUGGERS = {
    "recorded": lambda: recorded(jax.jit(gap)).program("gap").debug(),
    "other arguments": lambda: recorded(jax.jit(gap)).program("gap").debug(A, A * A),
    "nested": lambda: recorded(jax.jit(around_gap)).program("around_gap").debug(),
    "inspected": lambda: ji.inspect(jax.jit(gap), A, A * A).debug(),
    "called from Python": lambda: ji.inspect(around_gap, A, A * A).debug(),
}


@pytest.mark.parametrize("how", DEBUGGERS)
def test_the_result_is_the_compiled_one_and_the_subtraction_is_named(how, compiled):
    run = DEBUGGERS[how]()
    assert_identical(run.value(run.graph.nodes[-1]), compiled)
    [mismatch] = run.mismatches()
    assert (mismatch.node.op, mismatch.node.location.line) == ("sub", SUBTRACTION)
    assert mismatch.compiled == compiled[mismatch.index]
    assert mismatch.stepped == gap(A, A * A)[mismatch.index]
    assert f"the `sub` at test_mismatches.py:{SUBTRACTION}" in str(run.resume())


def test_a_nan_that_only_the_compiled_run_makes_is_shown(compiled):
    run = recorded(jax.jit(lambda a, c: jnp.sqrt(-abs(a * a - c)))).program("<lambda>").debug()
    assert "The compiled run gives nan" in str(run.resume())


def test_a_function_that_is_not_compiled_has_its_own_result():
    run = ji.inspect(gap, A, A * A).debug()
    assert_identical(run.value(run.graph.nodes[-1]), gap(A, A * A))
    assert run.mismatches() == []


def test_ordinary_rounding_is_not_reported():
    assert ji.inspect(jax.jit(gpt.loss), gpt.init(1), gpt.batch()).debug().mismatches() == []


def test_finding_the_result_repeats_no_side_effect():
    calls = []

    def noisy(a, c):
        jax.debug.callback(calls.append, a)
        return gap(a, c)

    ji.inspect(jax.jit(noisy), A, A * A).debug().mismatches()
    jax.effects_barrier()
    assert calls == []


@pytest.mark.parametrize(
    ("compiled_run", "stepped", "index"),
    [
        ([1e6, 1.0], [1e6, 2.0], (1,)),
        ([1.0, 1.0, 1e-9], [1.0, 1.0, 2e-9], None),
        ([0.0, 0.0], [0.0, 1e-9], (1,)),
        ([np.nan, np.inf], [np.nan, np.inf], None),
        ([1.0, np.inf], [1.0, 3.0], (1,)),
        ([3, 4], [3, 5], (1,)),
    ],
)
def test_a_difference_counts_when_it_is_large_for_its_array(compiled_run, stepped, index):
    worst = worst_element(jnp.array(compiled_run), jnp.array(stepped))
    assert (worst and worst[0]) == index
