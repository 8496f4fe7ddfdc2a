"""Inside `shard_map` and `pmap`, the debugger has each shard's values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinspect as ji
from jaxinspect.execute.places import NotReachedError
from jaxinspect.widgets.values import _value

X = np.arange(8, dtype="float32").reshape(4, 2)
HALVES = X.reshape(2, 2, 2)


def first(run, *ops):
    return next(x for x in run.graph.nodes if x.op.startswith(ops))


def on_rows(mesh, **options):
    return partial(jax.shard_map, mesh=mesh, **{"in_specs": P("i"), "out_specs": P("i")} | options)


@pytest.mark.parametrize("checks", [True, False])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_shard_has_its_own_value_and_collectives_combine_them(kind, checks):
    mesh = jax.make_mesh((2, 1), ("i", "j"), axis_types=(kind, kind))

    @on_rows(mesh, check_vma=checks)
    def centre(x):
        own = jnp.sin(x) + jax.lax.axis_index("i")
        total = jax.lax.psum(own, "i")
        return jax.lax.ppermute(own, "i", [(0, 1)]) - jnp.cos(total)

    x = jax.device_put(X, NamedSharding(mesh, P("i")))
    run = ji.inspect(jax.jit(centre), x).debug()
    own = np.sin(HALVES) + np.arange(2)[:, None, None]
    np.testing.assert_allclose(run.value(first(run, "sin"))[:, 0], np.sin(HALVES), rtol=1e-6)
    np.testing.assert_allclose(run.value(first(run, "psum"))[:, 0], [own.sum(0)] * 2, rtol=1e-6)
    np.testing.assert_allclose(run.value(first(run, "ppermute"))[:, 0], [0 * own[0], own[0]], 1e-6)
    np.testing.assert_allclose(np.reshape(run.value(first(run, "sub")), (4, 2)), centre(x), 1e-6)


def test_a_stop_lists_the_shards_that_differ(mesh):
    @on_rows(mesh, out_specs=P())
    def total(x):
        own = x.sum()
        return jax.lax.psum(own, "i")

    run = ji.inspect(total, X).debug()
    run.break_at(first(run, "psum"))
    stop = run.resume()
    assert stop.shards == {"i": 2}
    lines = [" ".join(x.split()) for x in str(stop).split("\n")]
    assert [x for x in lines if x.startswith("i=")] == ["i=0 6", "i=1 22"]
    assert lines[-1].endswith("on every shard: 28")
    assert run.resume().shards == {}


def test_stepping_goes_through_the_lines_inside(mesh):
    @on_rows(mesh)
    def inner(x):
        doubled = x * 2
        return doubled + 1

    def outer(x):
        return inner(x)

    run = ji.inspect(outer, X).debug()
    assert run.step_into().location.text == "doubled = x * 2"
    assert run.step().location.text == "return doubled + 1"


def test_a_nan_is_met_on_its_line_and_shard_unless_a_mask_outside_hides_it(mesh):
    @on_rows(mesh)
    def roots(x):
        y = jnp.sqrt(5 - x)
        return y * 2

    run = ji.inspect(lambda x: roots(x).sum(), X).debug()
    run.break_at("nan")
    stop = run.resume()
    assert stop.location.text == "y = jnp.sqrt(5 - x)"
    assert np.isnan(run.value(stop.node)).sum((1, 2)).tolist() == [0, 2]
    masked = ji.inspect(lambda x: jnp.where(x < 5, roots(x), 0), X).debug()
    masked.break_at("nan")
    assert masked.resume().finished


def test_each_step_of_a_loop_with_a_collective(mesh):
    @on_rows(mesh)
    def ring(x):
        def turn(held, scale):
            return jax.lax.ppermute(held, "i", [(0, 1), (1, 0)]) * scale, None

        return jax.lax.scan(turn, x, jnp.arange(1.0, 21.0) / 4)[0]

    run = ji.inspect(ring, X).debug()
    np.testing.assert_allclose(run.value(first(run, "ppermute"), step=2), HALVES[::-1] / 8)
    run.break_at(node=first(run, "mul"), when=lambda x: x.max() > 100)
    expected = np.argmax(7 * np.cumprod(np.arange(1, 21) / 4) > 100)
    assert run.resume().steps == (expected,)


def test_a_breakpoint_inside_is_met_late_in_a_loop_around_it(mesh):
    def repeat(x):
        grow = on_rows(mesh)(lambda x: jnp.minimum(x + 1, 1000))
        return jax.lax.scan(lambda x, _: (grow(x), None), x, length=30)[0]

    run = ji.inspect(repeat, X).debug()
    run.break_at(node=first(run, "add"), when=lambda x: x.max() >= 27)
    assert run.resume().steps == (19,)


def test_a_branch_or_loop_is_entered_only_if_the_shards_agree(mesh):
    @on_rows(mesh, check_vma=False)
    def branches(x):
        x = jax.lax.cond(x.sum() > 0, jnp.sin, jnp.negative, x)
        x = jax.lax.while_loop(lambda x: x[0] < 3, lambda x: (x[0] + 1, x[1] * 2), (0, x))[1]
        return jax.lax.cond(jax.lax.axis_index("i") == 0, jnp.cos, jnp.tanh, x)

    run = ji.inspect(branches, X).debug()
    np.testing.assert_allclose(run.value(first(run, "mul"), step=-1), 8 * np.sin(HALVES), 1e-6)
    with pytest.raises(NotReachedError, match="not all shards"):
        run.value(first(run, "cos"))
    last = [x for x in run.graph.nodes if x.op == "cond"][-1]
    np.testing.assert_allclose(np.reshape(run.value(last), (4, 2)), branches(X), 1e-6)


def test_pmap_with_keys():
    def noisy(key, x):
        return jax.lax.pmean(x * jax.random.uniform(key), "devices")

    keys, mapped = jax.random.split(jax.random.key(0)), jax.pmap(noisy, "devices")
    run = ji.inspect(mapped, keys, HALVES).debug()
    np.testing.assert_allclose(run.value(first(run, "psum")), 2 * mapped(keys, HALVES), 1e-6)


def test_the_panel_shows_one_shard_at_a_time(mesh):
    run = ji.inspect(on_rows(mesh)(lambda x: -x), X).debug()
    data = _value(run, {"nodes": [first(run, "neg").id], "index": [1]}, None)
    assert (data["axisNames"], data["leading"], data["index"]) == (["shard i"], [2], [1])
    assert data["cells"] == (-HALVES[1]).tolist()
