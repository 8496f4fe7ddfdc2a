"""`Program.collectives` lists what the user's own executable does, at the user's lines."""

import re
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from workloads import llama
from workloads.hlo_collectives import collectives_in

import jaxinspect as ji

MESH = Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "model"))


def shaped(shape, *spec, mesh=MESH):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P(*spec)))


def split(x, *spec):
    return jax.lax.with_sharding_constraint(x, NamedSharding(MESH, P(*spec)))


def checked(function, *args):
    """The rows, which must agree with a plain compile, and each reach a line or an argument."""
    rows = ji.inspect(function, *args).collectives()
    jitted = function if hasattr(function, "lower") else jax.jit(function)
    expected = collectives_in(jitted.lower(*args).compile().as_text())
    assert Counter((x.kind, x.nbytes) for x in rows) == expected, str(rows)
    assert all(y.location or y.name for x in rows for y in x.transfers), str(rows)
    assert all(sum(y.nbytes for y in x.transfers) == x.nbytes for x in rows)
    return rows


def test_a_gathered_weight_is_named_with_its_layouts_at_the_line_that_needs_it():
    def layer(params, x):
        scaled = jnp.tanh(x)
        return split(scaled @ params["w"].T, "data")

    rows = checked(layer, {"w": shaped((64, 32), "data")}, shaped((512, 32), "data"))
    [row] = rows
    assert (row.kind, row.axes, row.nbytes, row.count) == ("all-gather", ("data",), 64 * 32 * 4, 1)
    assert (row.name, row.phase, row.is_written) == ("params['w']", "forward", False)
    assert "scaled @" in row.location.text
    assert (row.before[0].layout.axes, row.after[0].layout.axes) == (("data",), ())
    assert (row.before[0].nbytes, row.after[0].nbytes) == (2048, 8192)
    assert rows.mesh == {"data": 4, "model": 2}
    assert [str(x) for x in rows.results] == ["f32[512,64] P('data', None)"]


def test_a_gather_is_at_the_line_that_reads_the_array_and_not_the_one_that_makes_it():
    def running(x):
        made = jnp.exp(x)
        return jnp.cumsum(made, 0)

    def constrained(x):
        made = jnp.exp(x)
        whole = split(made)
        return jnp.sin(whole)

    [row] = checked(running, shaped((4096, 8), "data"))
    assert "cumsum" in row.location.text
    [row] = checked(constrained, shaped((64, 8), "data"))
    assert "with_sharding_constraint" in row.location.text


def test_tensor_parallelism_sums_partial_products_over_its_own_axis():
    def mlp(up, down, x):
        hidden = jax.nn.relu(x @ up)
        return hidden @ down

    weights = shaped((32, 128), None, "model"), shaped((128, 32), "model")
    [row] = checked(mlp, *weights, shaped((64, 32), "data"))
    assert (row.kind, row.axes, row.nbytes) == ("all-reduce", ("model",), 16 * 32 * 4)
    assert row.location.text == "return hidden @ down"
    assert [str(x.layout) for x in row.before] == ["P('data', 'model')", "P('model', None)"]
    assert str(row.after[0]) == "f32[64,32] P('data', None)"


def test_merged_sums_of_gradients_each_keep_their_line():
    def loss(params, x):
        hidden = jnp.tanh(x @ params[0])
        return ((hidden @ params[1]) ** 2).mean()

    rows = checked(jax.grad(loss), [shaped((32, 64)), shaped((64, 8))], shaped((128, 32), "data"))
    found = {(y.nbytes, y.phase, y.location.text[:6]) for x in rows for y in x.transfers}
    assert found == {(32 * 64 * 4, "backward", "hidden"), (64 * 8 * 4, "backward", "return")}


def test_counts_multiply_through_scans_and_are_marked_where_they_are_not_known():
    @partial(jax.shard_map, mesh=MESH, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    def loops(x):
        def turn(x, _):
            return jax.lax.ppermute(x, "data", [(n, (n + 1) % 4) for n in range(4)]), None

        x = jax.lax.scan(lambda x, _: jax.lax.scan(turn, x, length=3), x, length=5)[0]
        return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: jax.lax.psum(x, "model"), x)

    rows = checked(loops, shaped((8, 4), "data"))
    found = [(x.kind, x.axes, x.count, x.is_count_exact, x.is_written) for x in rows]
    assert found == [
        ("collective-permute", ("data",), 15, True, True),
        ("all-reduce", ("model",), 1, False, True),
    ]
    assert rows.total_bytes == 16 * 32
    assert "unknown length" in str(rows)


def test_each_collective_that_the_user_writes_has_its_own_line():
    @partial(jax.shard_map, mesh=MESH, in_specs=P("data", "model"), out_specs=P(), check_vma=False)
    def every(x):
        a = jax.lax.all_gather(x, "data", tiled=True)
        b = jax.lax.psum_scatter(a * a, "model", tiled=True)
        c = jax.lax.all_to_all(b, "data", 0, 1, tiled=True)
        one, other = jnp.sin(c), jnp.cos(x)
        d = jax.lax.psum(one, ("data", "model"))
        e = jax.lax.psum(other, ("data", "model"))
        return d, e

    rows = checked(every, shaped((32, 8), "data", "model"))
    assert all(x.is_written for x in rows)
    assert {y.location.text[0]: (x.kind, x.axes) for x in rows for y in x.transfers} == {
        "a": ("all-gather", ("data",)),
        "b": ("reduce-scatter", ("model",)),
        "c": ("all-to-all", ("data",)),
        "d": ("all-reduce", ("data", "model")),
        "e": ("all-reduce", ("data", "model")),
    }


def test_pmap_has_only_its_own_collectives():
    def mean(x):
        return jax.lax.pmean(x, "batch")

    [row] = ji.inspect(jax.pmap(mean, "batch"), np.ones((8, 5), "float32")).collectives()
    assert (row.kind, row.axes, row.nbytes, row.is_written) == ("all-reduce", ("batch",), 20, True)
    assert "pmean" in row.location.text


def test_explicit_sharding():
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)

    def product(x, w):
        y = jnp.einsum("bi,io->bo", x, w, out_sharding=P("data", None))
        return jax.sharding.reshard(y, P())

    with jax.set_mesh(mesh):
        args = shaped((16, 8), "data", "model", mesh=mesh), shaped((8, 4), "model", mesh=mesh)
        rows = checked(product, *args)
        assert "f32[16@data,4]" in str(ji.inspect(product, *args).graph)
    found = {(x.kind, x.axes, x.location.text[:6]) for x in rows}
    assert found == {("all-reduce", ("model",), "y = jn"), ("all-gather", ("data",), "return")}


def test_axes_and_blocks_follow_a_mesh_whose_devices_are_out_of_order():
    mesh = Mesh(np.array(jax.devices())[[7, 2, 5, 0, 3, 6, 1, 4]].reshape(2, 4), ("a", "b"))
    x = shaped((16, 8), ("b", "a"), mesh=mesh)
    rows = checked(lambda x, y: (x * 2, y.sum(1)), x, shaped((8, 8), "a", "b", mesh=mesh))
    assert [x.axes for x in rows] == [("b",)]
    layout, slices = rows.arguments[0].layout, x.sharding.devices_indices_map(x.shape)
    assert layout.text == "P(('b', 'a'), None)"
    assert [2 * x for x in layout.blocks] == [slices[x][0].start for x in mesh.devices.flat]


def test_a_recorded_call_keeps_the_shardings_of_its_jit():
    @partial(
        jax.jit, in_shardings=NamedSharding(MESH, P("data")), out_shardings=shaped(()).sharding
    )
    def double(x):
        return x * 2

    with ji.record() as recording:
        double(np.ones((8, 4), "float32"))
    [row] = recording.program("double").collectives()
    assert (row.kind, row.nbytes, row.name) == ("all-gather", 128, "result")
    assert row.location.text == "return x * 2"


def test_an_abstract_mesh_is_put_on_the_devices_at_hand_or_says_how_to_get_more():
    def total(x):
        return x.sum(0)

    [row] = ji.inspect(total, shaped((64, 4), "x", mesh=AbstractMesh((4,), ("x",)))).collectives()
    assert (row.kind, row.axes) == ("all-reduce", ("x",))
    program = ji.inspect(total, shaped((64, 4), "x", mesh=AbstractMesh((64,), ("x",))))
    advice = re.escape('jax.config.update("jax_num_cpu_devices", 64)')
    for report in (program.collectives, program.memory):
        with pytest.raises(ValueError, match=rf"collectives.py:\d+.*needs 64 devices.*{advice}"):
            report()


def test_what_lower_and_compile_return():
    lowered = jax.jit(lambda x: x.sum(0)).lower(shaped((64, 4), "data"))
    for given in (lowered, lowered.compile()):
        [row] = ji.inspect(given).collectives()
        assert (row.kind, row.axes, row.nbytes) == ("all-reduce", ("data",), 16)
        assert "x.sum(0)" in row.location.text


@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_transformer_under_fsdp(is_scanned):
    config = llama.Config(2, 64, 4, 96, 256, 128, is_scanned=is_scanned)
    step, args = llama.training(config, jax.devices())
    rows = checked(step, *args)
    gathers = [y for x in rows if x.kind == "all-gather" for y in x.transfers]
    for name in ("query", "key", "value", "out", "gate", "up", "down"):
        lines = {x.location.text for x in gathers if x.name.endswith(f"['{name}']")}
        assert lines and all(f'"{name}"' in x for x in lines), str(rows)
    assert {x.count for x in rows} == ({1, 2} if is_scanned else {1})
