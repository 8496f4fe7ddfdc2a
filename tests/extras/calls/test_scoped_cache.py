import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import entries
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinspect as ji

# Each runs `f` once, on a tracer of a trace of its own.
TRACERS = {
    "jit": lambda f, x: jax.jit(lambda x: f(x))(x),
    "eval_shape": lambda f, x: (jax.eval_shape(lambda x: f(x), x), x)[1],
    "grad": lambda f, x: jax.grad(f)(x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,))[0],
    "vmap": lambda f, x: jax.vmap(f)(x[None])[0],
    "checkpoint": lambda f, x: jax.checkpoint(lambda x: f(x))(x),
    "scan": lambda f, x: jax.lax.scan(lambda _, x: (None, f(x)), None, x[None])[1][0],
}
ONE = np.float32(1)

lookups = st.tuples(st.integers(0, 2), st.sampled_from(["concrete", "traced value", "traced key"]))
programs = st.recursive(
    st.lists(lookups, max_size=4),
    lambda inner: st.lists(lookups | st.tuples(st.sampled_from(list(TRACERS)), inner), max_size=5),
    max_leaves=8,
)


@settings(max_examples=150)
@given(programs)
def test_the_scope_rule(program):
    """Against a model: one dict for what is concrete, and one for each trace."""
    cache, everywhere = ji.ScopedCache("model"), {}

    def run(steps, x):
        local = {}
        for first, second in steps:
            if first in TRACERS:
                TRACERS[first](lambda y, inner=second: run(inner, y), x)
                continue
            key = (first, x) if second == "traced key" else first
            fresh = [x if second == "traced value" else 0]
            slot = first, second == "traced key"
            expected = everywhere.get(slot) or local.get(slot) or fresh
            if expected is fresh:
                (everywhere if second == "concrete" else local)[slot] = fresh
            assert cache.get(key, lambda fresh=fresh: fresh) is expected
        local.clear()
        return x

    with jax.checking_leaks():
        jax.eval_shape(lambda x: run(program, x), ONE)
    assert len(cache) == len(everywhere)


class Holder:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("name", TRACERS)
def test_a_traced_entry_dies_with_its_trace(name):
    cache, seen = ji.ScopedCache("c"), []

    def f(x):
        seen.append(weakref.ref(cache.get("k", lambda: Holder(x * 2))))
        assert cache.get("k", list) is seen[0]()
        return x

    with jax.checking_leaks():
        TRACERS[name](f, jnp.float32(1))
    gc.collect()
    assert (seen[0](), len(cache)) == (None, 0)


def test_it_dies_with_a_trace_that_raises():
    cache = ji.ScopedCache("c")

    def f(x):
        cache.get("k", lambda: x)
        raise KeyError

    with pytest.raises(KeyError):
        jax.jit(f)(1.0)
    gc.collect()
    assert len(cache) == 0


def in_object_array(x):
    array = np.empty(1, object)
    array[0] = Holder(x)
    return array


@pytest.mark.parametrize(
    "hide",
    [Holder, lambda x: lambda: x, lambda x: SimpleNamespace(a={1: [x]}), in_object_array],
    ids=["attribute", "closure", "nested", "object array"],
)
def test_a_tracer_is_found_outside_pytrees(hide):
    cache = ji.ScopedCache("c")
    jax.jit(lambda x: cache.get("k", lambda: hide(x)) is None)(1.0)
    assert cache.get("k", lambda: "fresh") == "fresh"


def test_a_recycled_id_gives_no_hit():
    cache, addresses = ji.ScopedCache("c"), []

    def f(x):
        for turn in range(10):
            # All at once, or the cache's own entries would take the addresses that come free.
            keys = [x + index for index in range(20)]
            addresses.extend(map(id, keys))
            assert {cache.get(key, lambda turn=turn: turn) for key in keys} == {turn}
            del keys
        return x

    jax.vmap(f)(jnp.ones(2))
    assert len(set(addresses)) < len(addresses), "No address came up twice, so this tested nothing."


def test_the_least_recently_used_go_first_inside_a_trace_too():
    def fill(value):
        cache, computed = ji.ScopedCache("c", max_entries=2), []
        for key in "abacab":
            cache.get(key, lambda key=key: computed.append(key) or value)
        assert (computed, len(cache)) == (list("abcb"), 2)
        cache.clear()
        assert len(cache) == 0

    fill(None)
    jax.jit(fill)(1.0)


def test_a_failure_is_not_kept_and_compute_may_use_the_cache():
    cache = ji.ScopedCache("c")
    with pytest.raises(ZeroDivisionError):
        cache.get(1, lambda: 1 / 0)

    def fibonacci(n):
        return n if n < 2 else cache.get(n, lambda: fibonacci(n - 1) + fibonacci(n - 2))

    assert (cache.get(1, lambda: "ok"), fibonacci(50)) == ("ok", 12586269025)


def test_threads_share_what_is_concrete_and_nothing_else():
    cache, computed, together = ji.ScopedCache("c"), [], threading.Barrier(6, timeout=60)

    def slow():
        computed.append(time.sleep(0.05))
        return 10

    def f(x):
        together.wait()
        mine = cache.get("traced", lambda: x * 2)
        together.wait()
        assert cache.get("traced", list) is mine
        return mine + cache.get("shared", slow)

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda n: jax.jit(lambda x: f(x))(n), range(6)))
    assert (results, len(computed)) == ([10, 12, 14, 16, 18, 20], 1)


def test_each_entry_is_recorded_in_its_trace_with_why_it_was_refused(x):
    cache = ji.ScopedCache("bases")

    def inner(x):
        return cache.get("k", lambda: x * 3)

    def outer(x):
        cache.get(("grid", 3), lambda: np.arange(3))
        return cache.get("k", lambda: x * 2) + jax.vmap(inner)(x) + cache.get("k", list)

    with ji.record() as recording:
        jax.jit(outer)(x)
        jax.jit(outer)(x[:2])

    found = entries(recording, "bases")
    assert [(e.name, e.trace.id, e.hits, e.reuse, e.miss_reason) for e in found] == [
        ("('grid', 3)", 0, 1, "anywhere", None),
        ("'k'", 0, 1, "trace", None),
        ("'k'", 1, 0, "trace", "made in trace 0, which encloses this one"),
        ("'k'", 2, 1, "trace", "made in trace 1, which has ended"),
        ("'k'", 3, 0, "trace", "made in trace 2, which encloses this one"),
    ]
    assert (found[1].value, found[2].previous) == ("traced f32[4]", found[1])
    assert "trace 2 only  made in trace 1, which has ended" in str(recording.cache_entries)


def test_traced_keys_evictions_and_warm_entries_are_explained():
    cache = ji.ScopedCache("c", max_entries=1)
    cache.get("old", int)

    def f(x):
        return [cache.get(key, int) for key in (x, x + x)]

    with jax.checking_leaks(), ji.record() as recording:
        for key in ("old", "new", "old"):
            cache.get(key, int)
        for _ in range(2):
            jax.eval_shape(lambda x: f(x), ONE)

    assert [(e.warm, e.miss_reason) for e in entries(recording, "c")][:6] == [
        (True, None),
        (False, None),
        (False, "its earlier entry was dropped, to make room or by `clear`"),
        (False, None),
        (False, "its key holds another tracer of the same type"),
        (False, "made in trace 0, which has ended"),
    ]


def test_bad_input():
    cache = ji.ScopedCache("bases")
    with pytest.raises(
        TypeError, match=r"ScopedCache\('bases'\)\.get .* `key\[1\]`.*opaque Holder"
    ):
        cache.get((1, Holder(2)), int)
    with pytest.raises(TypeError, match=r"got 2 as `compute`.*lambda"):
        cache.get(1, 2)
    with pytest.raises(ValueError, match="max_entries=0"):
        ji.ScopedCache("c", max_entries=0)
    with pytest.raises(TypeError, match="the name None"):
        ji.ScopedCache(None)
