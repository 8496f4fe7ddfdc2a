"""Each box's FLOPs and bytes agree with a count by hand. The device's limits are made up here."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxinspect as ji
from jaxinspect.cli.plain import recording_data
from jaxinspect.compiled import ceilings, roofline

N, ROWS = 256, 2**18
PRODUCT = 2 * N**3


@pytest.fixture(autouse=True)
def limits(monkeypatch):
    monkeypatch.setattr(roofline, "product_rate", lambda *_: 1e11)
    monkeypatch.setattr(roofline, "copy_rate", lambda _: 1e10)


def project(x, w):
    return x @ w


def shift(table):
    return table * 2 + 1


def both(x, w, table):
    return project(x, w), shift(table)


def square(sharding=None):
    return jax.ShapeDtypeStruct((N, N), "float32", sharding=sharding)


def roofline_of(function, *args):
    return ji.inspect(function, *args).profile().roofline


def test_a_product_is_bound_by_compute_and_an_elementwise_box_by_memory():
    found = roofline_of(both, square(), square(), jnp.ones(ROWS))
    boxes = {x.name: x for x in found.by_box}
    product, light = boxes["project"], boxes["shift"]
    assert (product.flops, product.nbytes, product.bound) == (PRODUCT, 3 * 4 * N * N, "compute")
    assert (light.flops, light.nbytes) == pytest.approx((2 * ROWS, 2 * 4 * ROWS))
    assert light.bound == "memory"
    assert product.of_limit == pytest.approx(PRODUCT / product.seconds / 1e11)
    assert light.of_limit == pytest.approx(8 * ROWS / light.seconds / 1e10)
    assert found.whole.flops == sum(x.flops for x in found.by_line) == PRODUCT + 2 * ROWS
    assert "100 GFLOP/s in float32, and a large copy 10 GB/s" in str(found)
    assert [x.split()[6] for x in str(found).splitlines() if x.endswith("shift")] == ["memory"]


def test_a_box_takes_in_its_backward_pass():
    gradient = jax.grad(lambda x, w: jnp.tanh(project(x, w)).sum(), (0, 1))
    [box] = [x for x in roofline_of(gradient, square(), square()).by_box if "project" in x.name]
    assert box.flops == pytest.approx(3 * PRODUCT, rel=0.01)


@pytest.mark.parametrize(
    "loop",
    [
        lambda x: jax.lax.scan(lambda y, _: (project(y, x), None), x, length=5)[0],
        lambda x: jax.lax.fori_loop(0, (x[0, 0] > -9) * 5, lambda _, y: project(y, x), x),
    ],
    ids=["known length", "unknown length"],
)
def test_each_step_of_a_loop_counts(loop):
    found = roofline_of(loop, jnp.eye(N))
    assert [x.flops for x in found.by_box if x.name.endswith("project")] == [5 * PRODUCT]


def test_a_branch_that_is_not_taken_does_not_count():
    def either(x):
        return jax.lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x @ x @ x)

    assert roofline_of(either, jnp.eye(N)).whole.flops == pytest.approx(PRODUCT, rel=0.01)


def test_a_loop_reads_and_writes_only_its_rows_of_what_it_scans():
    def rows(table):
        return jax.lax.scan(lambda _, row: (None, row * 2), None, table)[1]

    table = jnp.ones((32, 2**14))
    # It reads the table once, and may zero the result before it writes that.
    assert 2 * table.nbytes <= roofline_of(rows, table).whole.nbytes < 5.1 * table.nbytes


def test_a_lookup_reads_only_the_rows_that_it_takes():
    found = roofline_of(lambda x, at: x[at], jnp.ones((4096, 256)), jnp.arange(64))
    assert found.whole.nbytes == pytest.approx(2 * 64 * 256 * 4, rel=0.05)


def test_a_strided_convolution_and_its_gradients():
    def loss(x, w):
        return (jax.lax.conv(x, w, (2, 2), "SAME") ** 2).sum()

    found = roofline_of(jax.grad(loss, (0, 1)), jnp.ones((4, 16, 32, 32)), jnp.ones((8, 16, 3, 3)))
    assert found.whole.flops == pytest.approx(3 * 2 * (4 * 8 * 16 * 16) * (16 * 3 * 3), rel=0.03)


def test_work_on_several_devices_is_summed_as_its_time_is(mesh):
    rows = NamedSharding(mesh, PartitionSpec("i"))
    x = jax.device_put(jnp.eye(N), rows)
    assert roofline_of(project, x, jnp.eye(N)).whole.flops == PRODUCT


def test_a_foreign_kernel_has_no_bound():
    def factor(x):
        return jnp.fft.fft2(x)

    found = roofline_of(lambda x: factor(x), jnp.ones((N, N), "complex64"))
    [box] = found.by_box
    assert (box.bound, box.of_limit) == (None, None)
    assert "not known" in str(found)


def test_a_full_device_costs_only_the_roofline(monkeypatch, x):
    def full(_device):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.")

    monkeypatch.setattr(roofline, "copy_rate", full)
    profile = ji.inspect(jnp.sin, x).profile()
    assert profile.by_node and profile.roofline is None
    assert "no room" in str(profile)


def test_it_is_saved_and_is_in_the_json_but_not_in_a_copy_without_source(tmp_path):
    with ji.record() as recording:
        jax.jit(both)(jnp.eye(N), jnp.eye(N), jnp.ones(ROWS))
    found = recording.program("both").profile().roofline
    recording.save(tmp_path / "run.jir")
    loaded = ji.load(tmp_path / "run.jir")
    saved = loaded.profiles[0].roofline
    assert (str(saved), saved.by_box) == (str(found), found.by_box)
    [data] = json.loads(json.dumps(recording_data(loaded)))["rooflines"]
    assert {x["name"]: x["bound"] for x in data["by_box"]} == {
        "project": "compute",
        "shift": "memory",
    }
    recording.save(tmp_path / "bare.jir", source=False)
    assert ji.load(tmp_path / "bare.jir").profiles[0].roofline is None


def test_the_limits_count_the_work_that_was_timed(monkeypatch):
    shapes = []

    def one_second(work):
        shapes.append(work().shape)
        return 1.0

    monkeypatch.setattr(ceilings, "_best_seconds", one_second)
    device = jax.devices()[1]
    flops = ceilings.product_rate.__wrapped__(device, "float32")
    nbytes = ceilings.copy_rate.__wrapped__(device)
    [(side, _), (rows, columns)] = shapes
    assert (flops, nbytes) == (2 * side**3, 2 * 4 * rows * columns)
