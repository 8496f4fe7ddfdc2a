import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinspect as ji
from jaxinspect.execute import summaries
from jaxinspect.execute.summaries import BINS, magnitude, plane_of, summarise


@pytest.fixture(params=["host", "device"], autouse=True)
def _both_ways(request, monkeypatch):
    if request.param == "device":
        monkeypatch.setattr(summaries, "_SMALL", 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_figures_are_those_of_the_finite_elements(dtype):
    finite = np.arange(-11.0, 37.0).repeat(2)
    summary = summarise(
        jnp.asarray([*finite, np.nan, np.inf, -np.inf, np.nan], dtype).reshape(4, 25)
    )

    assert (summary.shape, summary.dtype) == ((4, 25), dtype)
    assert (summary.min, summary.max, summary.mean) == (-11, 36, 12.5)
    assert (summary.nan_count, summary.inf_count, summary.zero_count) == (2, 2, 2)
    assert list(summary.histogram) == np.histogram(finite, BINS)[0].tolist()
    assert "[4,25]  min -11, max 36, mean 12.5, 2 NaN, 2 infinite\n-11 |████" in str(summary)


def test_the_largest_floats_and_integers_are_exact():
    summary = summarise(jnp.array([3e38] * 7 + [-3e38]))
    assert summary.mean == pytest.approx(2.25e38)
    assert (summary.histogram[0], summary.histogram[-1]) == (1, 7)
    assert summarise(jnp.arange(8) + (2**31 - 9)).max == 2**31 - 2


@pytest.mark.parametrize(
    ("array", "text"),
    [
        (lambda: jnp.float32(1.5), "f32[]  1.5"),
        (lambda: jnp.arange(8) < 2, "bool[8]  min 0, max 1, mean 0.25"),
        (lambda: jnp.full(8, 3 + 4j), "c64[8]  min 5, max 5, mean 5"),
        (lambda: jnp.array([1j, np.nan]), "c64[2]  [0+1j, nan+0j]"),
        (lambda: jax.random.key(7), "key<fry>[]  [0, 7]"),
        (lambda: jnp.zeros((3, 0, 2)), "f32[3,0,2]  []"),
        (lambda: jnp.full(8, np.nan), "f32[8]  8 NaN"),
        (lambda: jnp.arange(7, dtype="int4"), "i4[7]  min 0, max 6, mean 3"),
        (lambda: np.zeros(2, jax.dtypes.float0), "[2]  []"),
    ],
)
def test_every_kind_of_array_has_a_summary_and_a_plane(array, text):
    array = array()
    assert str(summarise(array)).split("\n")[0].endswith(text)
    assert plane_of(array, [0] * len(summaries.leading_shape(array)))[0].ndim == 2


def test_a_plane_is_the_chosen_slice_and_its_cells_keep_the_extremes():
    cube = jnp.arange(24.0).reshape(2, 3, 4)
    cells, size = plane_of(cube, [1])
    assert (cells.tolist(), size) == (cube[1].tolist(), (1, 1))

    large = jnp.ones((100, 1000)).at[99, 999].set(-7).at[4, 30].set(np.nan)
    cells, size = plane_of(large, [])
    assert (cells.shape, size) == ((34, 48), (3, 21))
    assert cells[-1, -1] == -7 and np.argwhere(np.isnan(cells)).tolist() == [[1, 1]]


def test_a_magnitude_is_of_the_finite_elements_and_marks_the_rest():
    assert magnitude(jnp.array([-3.0, 2.0])) == (3, "")
    assert magnitude(jnp.array([0.0, -np.inf])) == (0, "inf")
    assert magnitude(jnp.array([np.nan, np.inf])) == (None, "NaN")


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_large_sharded_array_never_comes_to_the_host(kind):
    types = (getattr(jax.sharding.AxisType, kind),)
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("i",), axis_types=types), jax.P("i"))
    array = jax.device_put(np.ones((2, 1024, 1024), "float32"), sharding)
    tracemalloc.start()
    try:
        summary, (cells, _) = summarise(array), plane_of(array, [1])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (summary.mean, sum(summary.histogram), cells.max()) == (1, array.size, 1)
    assert peak < array.nbytes / 2


def test_a_summary_is_not_recorded_and_trips_no_check_of_jaxs():
    array = jnp.full(9, np.nan)
    with ji.record() as recording, jax.debug_nans(True), jax.transfer_guard("disallow"):
        assert summarise(array).nan_count == 9
    assert recording.internal_traces == recording.traces == []
