"""An exported call runs in a process that has only JAX and NumPy, and gives the same results."""

import errno
import pickle
import stat
import subprocess
import sys

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import io_callback

import jaxinspect as ji

ELSEWHERE = """
import pickle, runpy, sys
for name in ("jaxinspect", "flax", "equinox", "optax", "diffrax", "lineax"):
    sys.modules[name] = None
import jax, numpy as np
script = runpy.run_path(sys.argv[1], run_name="__main__")
results = jax.jit(script["main"])(script["load"]())
plain = lambda x: jax.random.key_data(x) if "key" in str(x.dtype) else x
with open(sys.argv[2], "wb") as file:
    pickle.dump({path: np.asarray(plain(x)) for path, x in results.items()}, file)
"""


@pytest.fixture
def repeat(tmp_path):
    """Exports a program, moves the folder, and returns the script's results and what it printed."""

    def repeat(program):
        script = program.export(tmp_path / "made" / "here")
        moved = script.parent.rename(tmp_path / "elsewhere")
        command = [sys.executable, "-c", ELSEWHERE, moved / script.name, tmp_path / "results"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return pickle.loads((tmp_path / "results").read_bytes()), done.stdout

    return repeat


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def test_an_nnx_step_repeats_its_nan(repeat):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradient = nnx.value_and_grad(lambda model: jnp.sqrt(model(x) ** 2).sum())(model)
        optimizer.update(model, gradient)
        return loss

    with ji.record() as recording:
        loss = step(model, optimizer, np.eye(8, 4, dtype=np.float32))
    results, printed = repeat(recording.program("step"))
    kernel = model.layers[0].kernel[...]
    assert np.isnan(kernel).any()
    np.testing.assert_allclose(results["model.layers[0].kernel"], kernel, 1e-6)
    np.testing.assert_allclose(results["result"], loss, 1e-6)
    assert f"model.layers[0].kernel: float32[4, 4], with {np.isnan(kernel).sum()} NaN" in printed


def test_every_kind_of_array_keeps_its_bits(repeat, x64):
    table, inner_table = np.random.default_rng(0).standard_normal((2, 300, 300), np.float32)
    captured_key = jax.random.key(1, impl="rbg")

    def mixed(half, key, number, odd):
        def step(total, row):
            return total + jax.jit(lambda i: jnp.asarray(inner_table)[i, 0])(row), total

        return {
            "half": half * number,
            "noise": jax.random.normal(key, (3,)) + jax.random.normal(captured_key, (3,)),
            "key": jax.random.fold_in(key, 1),
            "wide": jnp.float64(1) / 3 + jnp.asarray(table)[7, 7],
            "loop": jax.lax.scan(step, jnp.float32(0), jnp.arange(5))[1],
            "odd": [x[::-1] for x in odd.values()],
        }

    kinds = {"a/'\n": jnp.float8_e4m3fn, "é": jnp.complex64, "../b": bool}
    odd = {name: jnp.arange(3).astype(kind) for name, kind in kinds.items()}
    args = jnp.array([1.5, 1e30], jnp.bfloat16), jax.random.key(0), 2.0, odd
    expected = jax.jit(mixed)(*args)
    results, _ = repeat(ji.inspect(mixed, *args))
    expected["key"] = jax.random.key_data(expected["key"])
    for path, array in jax.tree.leaves_with_path(expected):
        got = results["result" + jax.tree_util.keystr(path)]
        assert (got.dtype, got.tobytes()) == (array.dtype, np.asarray(array).tobytes()), path


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_call_runs_on_one_device(repeat, axis_type):
    count = jax.device_count()
    mesh = jax.make_mesh((count,), ("i",), (getattr(jax.sharding.AxisType, axis_type),))
    rows, whole = jax.NamedSharding(mesh, jax.P("i")), jax.NamedSharding(mesh, jax.P())

    def per_shard(x):
        return jax.lax.psum(x * jax.lax.axis_index("i"), "i") + jax.lax.pmax(x, "i")

    @jax.jit
    def spread(x):
        total = jax.shard_map(per_shard, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())(x)
        return total, jax.device_put(jnp.tanh(x) @ jnp.ones((3, 2)), whole)

    x = jax.device_put(jnp.arange(6.0 * count).reshape(-1, 3), rows)
    with jax.set_mesh(mesh):
        with ji.record() as recording:
            expected = spread(x)
        results, _ = repeat(recording.program("spread"))
    for got, array in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(got, array, 1e-6)


def test_an_axis_that_is_cut_against_the_order_of_the_mesh_keeps_its_shards(repeat):
    mesh = jax.sharding.AbstractMesh((2, 3), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    spec = jax.P(("b", "a"))

    def numbered(x):
        return x + 10 * jax.lax.axis_index("a") + 100 * jax.lax.axis_index("b")

    spread = jax.shard_map(numbered, mesh=mesh, in_specs=spec, out_specs=spec)
    results, _ = repeat(ji.inspect(spread, jnp.arange(6)))
    assert results["result"].tolist() == [0, 11, 102, 113, 204, 215]


def test_callbacks_give_what_they_gave_and_do_not_run_again(repeat):
    calls = []

    def on_host(x):
        calls.append(x)
        return np.cos(x)

    @jax.jit
    def iterate(x):
        def step(x, _):
            jax.debug.callback(calls.append, x)
            return (jax.pure_callback(on_host, x, x),) * 2

        return jax.lax.scan(step, x, length=4)[1] + io_callback(on_host, x, x)

    with ji.record() as recording:
        expected = iterate(jnp.array([0.5, 2.0]))
    results, _ = repeat(recording.program("iterate"))
    np.testing.assert_array_equal(results["result"], expected)
    assert len(calls) == 9


def test_a_callback_with_effects_that_never_ran_is_refused(tmp_path):
    program = ji.inspect(lambda x: io_callback(pytest.fail, x, x), jnp.ones(2))
    with pytest.raises(ValueError, match=r"callback `\w+` at test_export.py:\d+, whose results"):
        program.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_primitives_of_libraries_are_written_in_jax(repeat):
    def final(rate):
        term, solver = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.Tsit5()
        return diffrax.diffeqsolve(term, solver, 0, 1, 0.25, 1.0, max_steps=8).ys[0]

    results, printed = repeat(ji.inspect(jax.grad(final), 2.0))
    np.testing.assert_allclose(results["result"], jax.grad(final)(2.0), 1e-5)
    assert "runtime check" not in printed


def test_the_gradient_of_a_mixture_of_experts(repeat):
    x, sizes = jnp.arange(12.0).reshape(4, 3), jnp.array([1, 3])
    gradient = jax.grad(lambda w: jnp.sin(jax.lax.ragged_dot(x, w, sizes)).sum())
    results, _ = repeat(ji.inspect(gradient, w := jnp.linspace(0, 1, 30).reshape(2, 3, 5)))
    np.testing.assert_allclose(results["result"], gradient(w), 1e-4, 1e-4)


def test_a_runtime_check_fails_again(repeat):
    program = ji.inspect(lambda x: eqx.error_if(x, x < 0, "negative"), jnp.float32(-1))
    assert "runtime check failed at test_export.py" in repeat(program)[1]


def test_only_the_user_can_read_the_files_and_nothing_is_overwritten(tmp_path):
    script = ji.inspect(jnp.sin, 1.0).export(tmp_path / "out")
    before = {x: x.read_bytes() for x in script.parent.iterdir()}
    assert {stat.S_IMODE(x.stat().st_mode) for x in before} == {0o600}
    assert stat.S_IMODE(script.parent.stat().st_mode) == 0o700
    with pytest.raises(FileExistsError, match="another folder"):
        ji.inspect(jnp.cos, 2.0).export(script.parent)
    assert {x: x.read_bytes() for x in script.parent.iterdir()} == before


def test_a_full_disk_leaves_no_part_behind(tmp_path, monkeypatch):
    def fill(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", fill)
    with pytest.raises(OSError, match="No space"):
        ji.inspect(jnp.sin, 1.0).export(tmp_path)
    assert not [*tmp_path.iterdir()]


def test_a_program_of_shapes_alone_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="`x` is a shape"):
        ji.inspect(lambda x: x + 1, jax.ShapeDtypeStruct((2,), "float32")).export(tmp_path)
