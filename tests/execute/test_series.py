"""A node's values over its loop, and how many steps a loop ran."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinspect as ji


def debugger_and(op, function, *args):
    run = ji.inspect(function, *args).debug()
    return run, next(x.id for x in run.graph.nodes if x.op == op)


def halve(x):
    return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)


def test_a_while_loop():
    run, node = debugger_and("div", halve, jnp.array([40.0, 8.0]))
    np.testing.assert_array_equal(run.series(node), [40, 8] / 2 ** np.arange(1, 7)[:, None])
    assert run.trip_count(0) == 6


def test_a_loop_that_ran_no_step():
    run, node = debugger_and("div", halve, jnp.zeros(2))
    assert (run.series(node).shape, run.trip_count(0)) == ((0, 2), 0)


def test_an_inner_loop_at_each_step_of_an_outer():
    run, node = debugger_and("div", lambda xs: jax.lax.map(halve, xs), jnp.array([4.0, 16.0]))
    loop = next(x for x in run.graph.nodes if x.op == "while")
    assert [run.trip_count(loop, step) for step in (0, 1)] == [2, 4]
    assert run.series(node, step=1).tolist() == [8, 4, 2, 1]


def test_a_reversed_scan_with_a_branch_runs_no_print(capsys):
    def step(_, x):
        jax.debug.print("step")
        return None, jax.lax.cond(x > 1, jnp.log, lambda x: x, x)

    run, node = debugger_and(
        "log", lambda xs: jax.lax.scan(step, None, xs, reverse=True)[1], jnp.arange(4.0)
    )
    found = run.series(node)
    assert found.mask.tolist() == [False, False, True, True]
    np.testing.assert_allclose(found.compressed(), np.log([3, 2]), 1e-6)
    jax.effects_barrier()
    assert capsys.readouterr().out == ""


def test_what_is_no_loop_or_too_large_is_refused():
    def grow(x):
        return jax.lax.fori_loop(0, 2**20, lambda _, x: jnp.sin(x), jnp.cos(x))

    run, node = debugger_and("sin", grow, jnp.ones(1024))
    with pytest.raises(LookupError, match=r"1,048,576 steps would take 4 GiB.*`value`"):
        run.series(node)
    with pytest.raises(ValueError, match=r"test_series.py:\d+: Node 0, .* is in no loop"):
        run.series(0)
    with pytest.raises(ValueError, match=r"Node 0 is a cos\. Pass the id of a loop: 1\."):
        run.trip_count(0)
