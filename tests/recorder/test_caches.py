import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import entries
from jax.sharding import PartitionSpec as P

import jaxinspect as ji


def reasons(recording, cache="trace"):
    return [entry.miss_reason for entry in entries(recording, cache)]


def test_hits_include_those_on_the_fast_path(x):
    step = jax.jit(lambda x: x * 2)
    with ji.record() as recording:
        for _ in range(10):
            step(x)

    traced, compiled = recording.cache_entries
    assert [(e.cache, e.hits, e.miss_reason) for e in (traced, compiled)] == [
        ("trace", 9, None),
        ("compile", 9, None),
    ]
    assert traced.trace is compiled.trace is recording.traces[0]
    assert compiled.seconds > 0
    assert compiled.location.text == "step(x)"
    assert str(compiled.key) == "x: f32[4]"


def test_hits_go_to_the_entry_that_served_them(x):
    step = jax.jit(lambda x, n: x * n, static_argnums=1)
    short = x[:2]
    with ji.record() as recording:
        for args in [(x, -1)] * 3 + [(short, -1), (x, -2)] * 2 + [(np.asarray(x), -1)] * 3:
            step(*args)

    assert [e.hits for e in entries(recording, "trace")] == [5, 1, 1]
    assert [e.hits for e in entries(recording, "compile")] == [5, 1, 1]


def test_a_warm_function_has_only_hits_even_when_it_donates(x):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    state = step(step(x + 0))
    with ji.record() as recording:
        for _ in range(4):
            state = step(state)

    assert [(e.warm, e.hits, e.seconds) for e in recording.cache_entries] == [(True, 4, 0)] * 2


def test_hits_are_counted_after_a_debug_nans_block_and_inside_one(x):
    step = jax.jit(lambda x: x - 1)
    with jax.debug_nans(False):
        step(x)
    with ji.record() as recording:
        step(x)
        with jax.debug_nans(True):
            step(x)
        step(x)

    assert sum(entry.hits for entry in entries(recording, "trace")) == 3


def test_a_function_compiled_ahead_of_time_counts_its_calls(x):
    with ji.record() as recording:
        compiled = jax.jit(lambda x: x * 3).lower(x).compile()
        for _ in range(3):
            compiled(x)

    (entry,) = entries(recording, "compile")
    assert entry.seconds > 0
    assert entry.hits == 2


@dataclasses.dataclass(eq=False)
class Options:
    rate: float = 0.1


ONES = np.ones((32, 8), "float32")


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({"x": ONES}, {"x": ONES[:17]}, "`batch['x']` was f32[32,8], now f32[17,8]"),
        (ONES, ONES.astype("int32"), "`batch` was f32[32,8], now i32[32,8]"),
        (1.0, np.float32(1), "`batch` was a weak-typed f32[] (as from a Python scalar), now f32[]"),
        (
            {"x": ONES},
            {"x": ONES, "m": [1, 2]},
            "the pytree structure changed: `batch['m']` is new",
        ),
        ([ONES, ONES], [ONES], "the pytree structure changed: `batch[1]` is gone"),
        ([ONES], (ONES,), "the pytree structure changed: `batch` was a list, now a tuple"),
        (None, ONES, "the pytree structure changed: `batch` was None, now f32[32,8]"),
    ],
)
def test_a_changed_argument_is_named(first, second, reason):
    step = jax.jit(lambda batch: 0)
    with ji.record() as recording:
        step(first)
        step(second)

    assert reasons(recording) == reasons(recording, "compile") == [None, reason]
    assert entries(recording, "trace")[1].previous is entries(recording, "trace")[0]


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ("sum", "mean", "the static argument `mode` was 'sum', now 'mean'"),
        (
            Options(),
            Options(),
            "the static argument `mode` is a new object that prints alike but is not equal",
        ),
    ],
)
def test_a_changed_static_argument_is_named(first, second, reason, x):
    step = jax.jit(lambda x, mode: x, static_argnames="mode")
    with ji.record() as recording:
        step(x, mode=first)
        step(x, mode=second)

    assert reasons(recording) == [None, reason]


def test_a_changed_static_field_is_named(x):
    @functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["depth"])
    @dataclasses.dataclass
    class Model:
        w: jax.Array
        depth: int

    step = jax.jit(lambda model: model.w)
    with ji.record() as recording:
        step(Model(x, 2))
        step(Model(x, 3))

    assert reasons(recording)[1] == "the static argument `model.depth` was 2, now 3"


def test_a_changed_config_option_is_named(x):
    step = jax.jit(lambda x: x @ x)
    with ji.record() as recording:
        step(x)
        with jax.default_matmul_precision("highest"):
            step(x)

    assert (
        reasons(recording)[1]
        == "the config option `jax_default_matmul_precision` was None, now highest"
    )


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_state_that_the_first_step_puts_on_the_mesh_is_named(mesh, x, is_warm):
    step, split = jax.jit(lambda w, x: w + x), jax.device_put(x, jax.NamedSharding(mesh, P("i")))
    w = step(x, split) if is_warm else x
    with ji.record() as recording:
        step(step(w, split), split)

    last = reasons(recording, "compile")[-1]
    assert last.startswith("`w` changed sharding: was ")
    assert last.endswith("mesh(i=2)")


def test_a_mesh_of_the_same_shape_on_other_devices_is_named(x):
    step = jax.jit(lambda x: x + 1)
    with ji.record() as recording:
        for devices in (jax.devices()[:2], jax.devices()[1::-1]):
            step(jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(devices, "i"), P("i"))))

    assert reasons(recording, "compile")[-1].endswith("now P('i') over mesh(i=2) of devices 1, 0")


def test_a_changed_sharding_is_named(mesh, x):
    step = jax.jit(lambda x: x + 1)
    with ji.record() as recording:
        step(jax.device_put(x, jax.NamedSharding(mesh, P("i"))))
        step(jax.device_put(x, jax.NamedSharding(mesh, P())))

    assert reasons(recording, "compile") == [
        None,
        "`x` changed sharding: was P('i') over mesh(i=2), now P() over mesh(i=2)",
    ]


@pytest.mark.parametrize(
    "run",
    [
        lambda x: jax.jit(lambda x: x + 1)(x),
        lambda x: jax.jit(functools.partial(max_of, axis=0))(x),
        lambda x: jax.jit(jax.grad(max_of))(x),
        lambda x: jax.lax.scan(lambda total, item: (total + item, item), x[0], x),
    ],
)
def test_a_new_function_object_is_named(run, x):
    with ji.record() as recording:
        run(x)
        run(x)

    first, second = reasons(recording, "compile")
    assert first is None
    assert "new function object" in second


def max_of(x, axis=None):
    return jnp.max(x, axis=axis)


def test_different_functions_and_transformations_are_not_each_others_misses(x):
    def loss(x):
        return x.sum()

    with ji.record() as recording:
        jax.jit(loss)(x)
        jax.jit(jax.grad(loss))(x)
        jax.jit(lambda x: x.sum())(x)

    assert reasons(recording) == reasons(recording, "compile") == [None] * 3


def test_a_miss_is_compared_with_the_nearest_key_not_the_last(x):
    step = jax.jit(lambda a, b: 0)
    with ji.record() as recording:
        step(x, x)
        step(x[:1], x[:1])
        step(x, x[:3])

    assert reasons(recording)[2] == "`b` was f32[4], now f32[3]"


def test_a_miss_is_explained_against_a_call_before_the_recording(x):
    step = jax.jit(lambda batch, n: 0, static_argnums=1)
    step({"x": x}, 1)
    short = x[:3]
    with ji.record() as recording:
        step({"x": short}, 2)

    assert reasons(recording) == [
        "`batch['x']` was f32[4], now f32[3]; the static argument `n` was 1, now 2"
    ]


def test_a_jitted_function_under_an_eager_gradient_counts_hits_on_both_passes(x):
    loss = jax.jit(lambda x: jnp.sum(x**3))
    with ji.record() as recording:
        for _ in range(3):
            jax.grad(loss)(x)

    assert [e.hits for e in entries(recording, "trace")] == [2]
    assert [e.hits for e in entries(recording, "compile")] == [2, 2]
    assert "outside jit" in reasons(recording, "compile")[1]


def test_a_warm_function_called_with_more_arguments_has_a_reason(x):
    total = jax.jit(lambda *arrays: sum(arrays))
    total(x)
    with ji.record() as recording:
        total(x, x)
    assert "structure" in entries(recording, "trace")[0].miss_reason


def test_a_collection_that_evicts_from_the_trace_cache_does_not_crash_its_reader():
    """Before Python 3.12 one can start at any allocation, such as those inside `cache_keys`."""
    script = """
import gc, jax
from jaxinspect.hooks.jit_caches import all_keys
kept = lambda x: x
jax.jit(kept).trace(1.0)
for allocations in range(5, 200, 15):
    gc.collect()
    gc.disable()
    for _ in range(60):
        def dropped(x):
            return x
        dropped.cycle = dropped
        jax.jit(dropped).trace(1.0)
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    assert kept in [key[0]() for key in all_keys()]
    assert gc.isenabled()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
