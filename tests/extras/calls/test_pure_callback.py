import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, entries, labels, line_number, tree, words_in

import jaxinspect as ji

VECTOR = jax.ShapeDtypeStruct((4,), "float32")


class Moments(NamedTuple):
    mean: float
    count: int


def sine_with_rules(host_fwd=False, host_bwd=False):
    @ji.pure_callback
    def sine(x) -> float:
        return np.sin(x)

    def sine_fwd(x):
        return sine(x), (np if host_fwd else jnp).cos(x)

    def sine_bwd(slope, cotangent):
        return ((np if host_bwd else jnp).multiply(slope, cotangent),)

    sine.fwd(ji.pure_callback(sine_fwd, (float, float)) if host_fwd else sine_fwd)
    sine.bwd(ji.pure_callback(sine_bwd, (float,)) if host_bwd else sine_bwd)
    return sine


def test_catalysts_reference_values(x64):
    sine = ji.pure_callback(np.sin, float)
    assert jax.jit(lambda x: jnp.cos(sine(x**2)))(0.654) == pytest.approx(0.9151995036, abs=1e-10)

    @ji.pure_callback
    def f(x) -> float:
        return np.sin(x[0]) * x[1]

    f.fwd(lambda x: (f(x), (jnp.cos(x[0]), jnp.sin(x[0]), x[1])))
    f.bwd(lambda saved, dy: (jnp.array([saved[0] * dy * saved[2], saved[1] * dy]),))
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(f(jnp.array([jnp.cos(x[0]), x[1]])))))
    assert_close(gradient(jnp.array([0.1, 0.2])), np.array([-0.01071923, 0.82698717]), 1e-8)


@pytest.mark.parametrize(
    ("declared", "returned", "dtypes"),
    [
        (float, 1.5, ["float32"]),
        (int, np.int64(3), ["int32"]),
        ((bool, complex), [True, 1j], ["bool", "complex64"]),
        (np.float16, np.float16(1), ["float16"]),
        (jnp.bfloat16, 1.0, ["bfloat16"]),
        (np.zeros(2), np.ones(2), ["float32"]),
        ({"a": VECTOR, "b": [int]}, {"b": [2], "a": np.ones(4)}, ["float32", "int32"]),
        (tuple[float, int], (1.0, 2), ["float32", "int32"]),
        (Moments, Moments(1.0, 2), ["float32", "int32"]),
        ("tuple[float, VECTOR]", (1.0, np.ones(4)), ["float32", "float32"]),
    ],
)
def test_the_result_type_comes_from_the_annotation(declared, returned, dtypes, x):
    def constant(x: "NotImported") -> declared:  # noqa: F821
        return returned

    found = jax.tree.leaves(jax.jit(ji.pure_callback(constant))(x))
    assert [str(leaf.dtype) for leaf in found] == dtypes
    assert all(map(np.array_equal, found, jax.tree.leaves(returned)))


def test_the_argument_wins_over_the_annotation(x):
    @ji.pure_callback(result_type=VECTOR)
    def double(x) -> int:
        return 2 * x

    assert_close(jax.jit(double)(x), 2 * x)


def test_outside_a_trace_it_is_a_plain_call():
    token = object()
    with ji.record() as recording:
        assert ji.pure_callback(lambda x: x, float)(token) is token
    assert repr(recording) == "<Recording: empty>"


def test_the_function_gets_numpy_arrays_pytrees_keywords_and_strings(x):
    @ji.pure_callback
    def reduce(data, *, how) -> float:
        assert type(data["x"]) is np.ndarray
        return getattr(np, how)(data["x"])

    assert jax.jit(lambda x: reduce({"x": x}, how="max") + reduce({"x": x}, how="min"))(x) == 2.5


def in_scan(f):
    return lambda x: jax.lax.scan(lambda total, item: (total + f(item), None), 0.0, x)[0]


TRANSFORMS = {
    "vmap": jax.vmap,
    "scan": in_scan,
    "grad": lambda f: lambda x: jax.grad(f)(x[0]),
    "jit of grad": lambda f: lambda x: jax.jit(jax.grad(f))(x[0]),
    "grad of jit": lambda f: lambda x: jax.grad(jax.jit(f))(x[0]),
    "vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(f))),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
    "grad of scan": lambda f: jax.grad(in_scan(f)),
}


@pytest.mark.parametrize("on_host", [False, True], ids=["traced rules", "callback rules"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_rules_give_the_gradient(name, on_host, x):
    transform = TRANSFORMS[name]
    with jax.checking_leaks():
        assert_close(transform(sine_with_rules(on_host, on_host))(x), transform(jnp.sin)(x))


def test_rules_with_keywords_defaults_and_arguments_without_a_derivative(x):
    @ji.pure_callback
    def power(x, n, label, shift=0.0, *, scale=1.0) -> float:
        return np.float32(scale * x**n + shift)

    power.fwd(
        lambda x, n, label, scale: (power(x, n, label, scale=scale), scale * n * x ** (n - 1))
    )
    power.bwd(lambda slope, cotangent: (slope * cotangent, 0, None, cotangent))

    def loss(x, scale):
        return power(label="cube", n=3, x=x, scale=scale)

    assert jax.jit(jax.grad(loss))(2.0, 0.5) == 6
    with pytest.raises(TypeError, match="no gradient for the keyword scale"):
        jax.grad(loss, 1)(2.0, 0.5)


def test_one_function_and_signature_share_an_entry_and_structure_counts():
    def weigh(items):
        return np.float32(items[0] + 2 * items[1] if isinstance(items, list) else 10)

    def program(a, b):
        first, second = ji.pure_callback(weigh, float), ji.pure_callback(weigh, float)
        return first([a, b]), second((a, b)), second([b, a]), first([a, a])

    with ji.record() as recording:
        assert jax.jit(program)(1.0, 3.0) == (7, 10, 5, 3)
    as_list, as_tuple = entries(recording, "callback")
    assert (as_list.hits, as_tuple.hits) == (2, 0)
    assert "`items` was a list, now a tuple" in as_tuple.miss_reason


def test_it_shows_as_one_callback_with_its_rules(x):
    sine = sine_with_rules(host_bwd=True)

    def loss(x):
        return sine(x)

    with ji.record() as recording:
        jax.block_until_ready([jax.jit(loss)(x[1]), jax.grad(loss)(x[1])])

    assert tree(recording)[0] == "jit loss"
    assert labels(recording.traces[0].graph) == ["sine"]
    assert "fwd sine_fwd · bwd sine_bwd" in words_in(recording.to_svg(recording.traces[0]))
    assert [(c.name, c.calls) for c in recording.callbacks] == [
        ("sine", 1),
        ("sine", 1),
        ("sine_bwd", 1),
    ]
    first = recording.callbacks[0]
    assert first.rules == {"fwd": "sine_fwd", "bwd": "sine_bwd"}
    assert (first.samples[0].arguments, first.samples[0].results) == (
        {"x": "1"},
        {"result": "0.8415"},
    )


@pytest.mark.parametrize("function", [lambda x: x, np.sin, functools.partial(np.add, 1)])
def test_no_result_type(function):
    with pytest.raises(TypeError, match=r"pure_callback\(\S+\) has no result type.*result_type="):
        ji.pure_callback(function)


@pytest.mark.parametrize("part", [np.ndarray, jax.Array, str, "float32", list[float], 3])
def test_a_result_type_without_a_shape(part):
    with pytest.raises(TypeError, match=r"sin\) cannot use .* `result\['a'\]`.*ShapeDtypeStruct"):
        ji.pure_callback(np.sin, {"a": part})


@pytest.mark.parametrize(
    ("returned", "complaint"),
    [
        ({"a": (np.ones(3), 1)}, "`result['a'][0]`: expected float32[4], got float64[3]"),
        ({"a": (np.ones(4, "int8"), 1)}, "`result['a'][0]`: expected float32[4], got int8[4]"),
        ({"a": (np.ones(4), 1.5)}, "`result['a'][1]`: expected int32[], got the float 1.5"),
        ({"a": (np.ones(4), 1, 2)}, "expected a tuple of length 2, got a tuple of length 3"),
        ({"b": (np.ones(4), 1)}, "with the keys 'a', got a dict with the keys 'b'"),
        (None, "`result`: expected a dict with the keys 'a', got None"),
    ],
)
def test_a_wrong_result_is_named_by_path(returned, complaint, x):
    def measure(x):
        return returned

    with pytest.raises(Exception, match=r"pure_callback\(measure\) returned the wrong") as caught:
        jax.block_until_ready(jax.jit(ji.pure_callback(measure, {"a": (VECTOR, int)}))(x))
    assert complaint in str(caught.value)
    assert f"At test_pure_callback.py:{line_number(-2)}" in str(caught.value)


@pytest.mark.parametrize(("has", "lacks"), [("fwd", "bwd"), ("bwd", "fwd")])
def test_only_one_rule(has, lacks):
    sine = ji.pure_callback(np.sin, float)
    getattr(sine, has)(np.cos)
    with pytest.raises(TypeError, match=rf"\.{has} rule, cos, but no \.{lacks}.*@sin\.{lacks}"):
        jax.grad(sine)(1.0)


@pytest.mark.parametrize("name", ["grad", "jit of grad", "grad of jit", "grad of scan"])
def test_a_gradient_without_rules(name, x):
    sine = ji.pure_callback(np.sin, float)
    with pytest.raises(TypeError, match=r"pure_callback\(sin\) has no gradient.*@sin\.fwd"):
        TRANSFORMS[name](sine)(x)
    TRANSFORMS[name](lambda x: x * sine(jax.lax.stop_gradient(x)))(x)


def test_rules_that_return_the_wrong_thing():
    sine = sine_with_rules()
    sine.bwd(lambda slope, cotangent: (slope, cotangent))
    with pytest.raises(TypeError, match=r"\.bwd rule of sine, returned a tuple of length 2"):
        jax.grad(sine)(1.0)
    sine.bwd(lambda slope, cotangent: jnp.ones(2))
    with pytest.raises(TypeError, match=r"expected float32\[\], got float32\[2\]"):
        jax.grad(sine)(1.0)
    sine.fwd(jnp.sin)
    with pytest.raises(TypeError, match=r"sin, the \.fwd rule of sine.*\(result, residuals\)"):
        jax.grad(sine)(1.0)


def test_the_callbacks_own_exception_arrives_with_its_traceback(x):
    @ji.pure_callback
    def look_up(x) -> float:
        raise KeyError("no such row")

    with pytest.raises(Exception, match="KeyError: 'no such row'") as caught, ji.record() as rec:
        jax.jit(look_up)(x).block_until_ready()

    assert f"line {line_number(-5)}, in look_up" in str(caught.value)
    (sample,) = rec.callbacks[0].samples
    assert sample.arguments == {"x": "[0.5, 1, 1.5, 2]"}
    assert sample.error.startswith("KeyError: 'no such row'\ntest_pure_callback.py:")
