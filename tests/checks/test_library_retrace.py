"""Compiles of JAX's and libraries' own functions, charged to the user's line.

Each test has sizes of its own, since JAX keeps what an earlier one compiled.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diagnosing import found, marked_line, recorded
from flax import linen
from jax.experimental.compilation_cache import compilation_cache
from jax.scipy.sparse.linalg import cg

import jaxinspect as ji


def test_a_solver_outside_jit_compiles_at_each_call_and_inside_it_does_not():
    matrix = 2 * np.eye(7, dtype="float32")

    def main(solve):
        for day in range(5):
            solve(matrix, matrix[day])  # <- here

    finding = found(lambda: main(cg), "retrace", "`while` 5 times", "new function", replay=False)
    assert finding.cause == "function" and "jit" in finding.remedy
    assert not recorded(lambda: main(jax.jit(cg))).findings


def test_a_growing_array_is_reported_once_at_its_first_line():
    def main():
        kept = jnp.zeros(1009)
        for number in range(20):
            kept = jnp.append(kept, number)  # <- here
            jnp.cbrt(kept)

    recording = recorded(main)
    [finding] = recording.findings
    assert (finding.severity, finding.location.line) == ("warning", marked_line(main))
    assert "float32[1009], float32[1010]" in finding.message and "1 later line" in finding.message
    reasons = [x.miss_reason for x in recording.internal_cache_entries if x.name == "append"]
    assert "`arr` was f32[1009], now f32[1010]" in reasons


def test_a_changing_power_gets_a_note():
    x = jnp.ones(1013)
    [note] = recorded(lambda: [x**n for n in range(2, 13)]).findings
    assert (note.severity, note.cause) == ("note", "static")


def test_the_shapes_of_a_model_are_no_fault():
    leaves = [np.ones(1100 + n, "float32") for n in range(21)]
    model = linen.Sequential([linen.Dense(3, use_bias=False), linen.Dense(1129, use_bias=False)])

    def main():
        jax.tree.map(lambda x: jnp.negative(x), leaves)
        model.init(jax.random.key(0), leaves[0])
        for power in range(11):
            jnp.negative(np.ones(3 * 2**power, "int8"))

    assert not recorded(main).findings


def test_the_summary_and_a_failed_guard_name_the_line(tmp_path):
    def main():
        for size in (1201, 1202, 1203):
            jnp.cbrt(np.ones(size))  # <- here
        jax.jit(lambda x: x + 1)(1)

    with pytest.raises(AssertionError) as failure, ji.expect(max_compiles=0) as recording:
        main()
    line = f"test_library_retrace.py:{marked_line(main)}"
    assert "but saw 1:" in str(failure.value)
    assert f"cbrt at {line}: 3 compiles" in str(failure.value)
    recording.save(tmp_path / "run.jir")
    for shown in (recording, ji.load(tmp_path / "run.jir")):
        summary = str(shown).splitlines()[0]
        assert "3 library compiles, " in summary and f"s, at {line}" in summary


@pytest.fixture
def on_disk(tmp_path):
    """Turns the persistent cache on, and gives the name of its least compile time."""
    least = "jax_persistent_cache_min_compile_time_secs"
    before = {x: jax.config.values[x] for x in (least, "jax_compilation_cache_dir")}
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()
    yield least
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def test_the_persistent_cache_shows_its_hits_and_why_it_misses(on_disk):
    def lookup(least_seconds, function=lambda x: x * 3):
        jax.config.update(on_disk, least_seconds)
        recording = recorded(lambda: jax.jit(lambda x: function(x))(np.ones(3, "float32")))
        [entry] = [x for x in recording.cache_entries if x.cache == "persistent"]
        return entry, str(recording).splitlines()[0]

    entry, summary = lookup(1e6)
    assert on_disk in entry.miss_reason and "persistent cache: 0 found, 1 missed" in summary
    assert lookup(0)[0].miss_reason == "it was not on disk"
    entry, summary = lookup(0)
    assert (entry.warm, entry.hits) == (True, 1) and "1 found, 0 missed" in summary
    assert "callback" in lookup(0, lambda x: jax.pure_callback(np.abs, x, x))[0].miss_reason


def test_without_a_persistent_cache_nothing_is_said_of_it():
    assert "persistent" not in str(recorded(lambda: jax.jit(lambda x: x * 5)(1.0)))


def test_one_operation_under_many_transformations_is_no_new_function():
    def loss(w, b):
        return jnp.tanh(w * b + w).sum() ** 2

    ones = jnp.ones(7)
    with ji.record() as recording:
        for argnums in (0, 1, (0, 1)):
            for transformation in (jax.grad, jax.jacfwd, jax.hessian):
                transformation(loss, argnums)(ones, ones)

    assert not [x for x in recording.findings if x.is_at_least("warning")]
