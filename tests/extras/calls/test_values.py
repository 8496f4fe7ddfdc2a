"""`fingerprint`, `snapshot` and `Deferred`."""

import copy
import dataclasses
import threading
import time
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import entries
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxinspect as ji

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass
class Box:
    item: object


@jax.tree_util.register_pytree_node_class
class Tagged:
    def __init__(self, item, tag):
        self.item, self.tag = item, tag

    def tree_flatten(self):
        return (self.item,), self.tag

    @classmethod
    def tree_unflatten(cls, tag, children):
        return cls(*children, tag)


# So few leaves that values often come out equal, or equal to Python and yet different.
scalars = st.sampled_from([None, 0, 1, -1, -2, 0.0, -0.0, 1.0, True, False, 1 + 0j, "", "1", b"1"])
arrays = st.builds(
    lambda fill, shape, dtype: np.full(shape, fill, dtype),
    st.integers(0, 1),
    st.sampled_from([(), (0,), (1,), (2,), (1, 2), (2, 1)]),
    st.sampled_from(["int32", "uint32", "float32", "bool"]),
)
values = st.recursive(
    scalars | arrays,
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2).map(tuple),
        st.dictionaries(scalars, inner, max_size=2),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
    ),
    max_leaves=4,
)


def spelled(value):
    """An independent judge: text that differs exactly when the contents do."""
    if isinstance(value, np.ndarray):
        return f"array {value.dtype} {value.shape} {value.tolist()}"
    if isinstance(value, dict):
        return f"dict {sorted((spelled(key), spelled(x)) for key, x in value.items())}"
    if isinstance(value, tuple | list | Box):
        items = [value.item] if isinstance(value, Box) else value
        return f"{type(value).__name__} {list(map(spelled, items))}"
    return repr(value)


@settings(max_examples=300)
@given(st.lists(values, min_size=2, max_size=12))
def test_fingerprints_are_equal_exactly_when_contents_are(samples):
    marked = [(ji.fingerprint(value), spelled(value)) for value in samples]
    for mark, text in marked:
        assert [mark == other for other, _ in marked] == [text == other for _, other in marked]


@given(values)
def test_a_copy_and_a_snapshot_have_the_same_fingerprint(value):
    assert len({ji.fingerprint(x) for x in (value, copy.deepcopy(value), ji.snapshot(value))}) == 1


def look_alikes():
    masked = np.ma.array([1, 2], mask=[0, 1])
    return [
        *(1, 1.0, True, np.int32(1), np.float64(1), np.array(1), Decimal("1"), Decimal("1.0")),
        *(jnp.array(1.0), jnp.float32(1), jnp.bfloat16(1), float("nan"), int, np.dtype(int)),
        *((1, 2), [1, 2], Pair(1, 2), {1, 2}, frozenset({1, 2}), {1: 2}, ((1, 2),), range(1, 3)),
        *(OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), {"a": 1, "b": 2}, slice(1, 2)),
        *(masked, masked.data, np.ma.array([1, 2], mask=[1, 0])),
        *(Tagged(1, 1), Tagged(1, True), Tagged(1, len), Tagged(1, abs)),
        *(jax.random.key(0), jax.random.key(1), jax.random.PRNGKey(0)),
    ]


def test_look_alikes_differ_and_each_equals_itself():
    first, second = (list(map(ji.fingerprint, look_alikes())) for _ in range(2))
    assert len(set(first)) == len(first)
    assert first == second


def test_it_is_of_the_contents_at_the_time_whatever_their_layout():
    array = np.arange(10_000.0).reshape(100, 100)
    before = ji.fingerprint(array)
    assert before == ji.fingerprint(np.asfortranarray(array)) != ji.fingerprint(array.T)
    array[50, 50] = 0
    assert before != ji.fingerprint(array)
    assert ji.fingerprint({"a": 1, "b": 2}) != ji.fingerprint({"b": 2, "a": 1})


def test_a_tracer_equals_only_itself_and_is_not_kept():
    kept = []

    def f(x, y):
        kept.append(ji.fingerprint([x]))
        assert kept[-1] == ji.fingerprint([x]) != ji.fingerprint([y])

    with jax.checking_leaks():
        for _ in range(2):
            jax.eval_shape(lambda x, y: f(x, y), 1.0, 1.0)
    assert kept[0] != kept[1]


def cycle():
    items = [1]
    items.append(items)
    return items


def deep():
    value = []
    for _ in range(5000):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ({"a": [0, object()]}, r"`value\['a'\]\[1\]`: it is an opaque object.*dataclass"),
        (Box(lambda: 0), r"`value\.item`: it is an opaque function"),
        ((np.array([{}]),), r"`value\[0\]`: it is an object array.*astype"),
        (cycle(), r"`value\[1\]`: it contains itself"),
        (deep(), "nested too deeply"),
    ],
    ids=["object", "function", "object array", "cycle", "deep"],
)
def test_what_cannot_be_a_key(value, complaint):
    with pytest.raises(TypeError, match=rf"test_values\.py:\d+: fingerprint cannot.*{complaint}"):
        ji.fingerprint(value)


def test_a_snapshot_is_cut_off_and_read_only_and_keeps_aliases_and_cycles():
    array = np.zeros(2)
    original = {"a": array, "b": (SimpleNamespace(same=array), Pair([1], np))}
    original["self"] = original
    copied = ji.snapshot(original)
    array[0] = 1
    original["b"][1].a.append(2)

    assert (copied["a"].tolist(), copied["b"][1]) == ([0, 0], Pair([1], np))
    assert copied["b"][0].same is copied["a"] and copied["self"] is copied
    with pytest.raises(ValueError, match="read-only"):
        copied["a"][0] = 1


def test_a_snapshot_leaves_jax_arrays_and_tracers_as_they_are(x):
    def check(x):
        copied = ji.snapshot([x, SimpleNamespace(x=x), Tagged(x, "t"), jnp.sin])
        assert copied[0] is copied[1].x is copied[2].item is x

    check(x)
    jax.jit(check)(x)
    jax.vmap(check)(x)


def test_a_snapshot_of_what_cannot_be_copied():
    with pytest.raises(TypeError, match=r"snapshot cannot copy this dict.*lock.*Leave"):
        ji.snapshot({"lock": threading.Lock()})


@pytest.mark.parametrize("value", [None, 3])
def test_a_deferred_value_is_computed_once_on_first_use(value):
    runs = []
    deferred = ji.Deferred(lambda: runs.append(time.sleep(0.02)) or value)
    assert runs == [] and "pending" in repr(deferred)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: deferred(), range(4))) == [value] * 4
    assert ji.snapshot(deferred)() == value
    assert len(runs) == 1


def test_a_deferred_tracer_is_not_kept(x):
    def total():
        return jnp.sum(x)

    deferred = ji.Deferred(total)
    with jax.checking_leaks(), ji.record() as recording:
        assert jax.jit(lambda: deferred() + deferred())() == 10
        assert deferred() is deferred()

    refused, kept = entries(recording, "deferred")
    assert (refused.name, refused.trace.kind, refused.misses) == ("total", "jit", 2)
    assert (refused.reuse, kept.reuse, kept.trace, kept.hits) == ("never", "anywhere", None, 1)


def test_a_deferred_value_needs_a_function():
    with pytest.raises(TypeError, match=r"Deferred got 3.*lambda"):
        ji.Deferred(3)
