"""A finding gives the true cause, and doing what it says mends the program."""

import importlib
import sys

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diagnosing import assert_silent, found, recorded
from faults import FROM_XLA
from flax import nnx
from helpers import entries
from jax import lax

import jaxinspect as ji

X = jnp.ones(3)


@pytest.mark.parametrize(
    "text",
    [
        "batch size must be positive",
        "bad dtype",
        "unexpected tracer",
        "ERROR: the array has been deleted",
        "unhashable type",
    ],
)
def test_the_text_of_the_users_own_exception_is_not_interpreted(text):
    def check(x):
        raise ValueError(text)  # <- here

    finding = found(lambda: jax.jit(check)(X), "trace-error", text, raises=ValueError)
    assert finding.title == "Your code raised ValueError"


def test_a_missing_key_is_not_a_dtype():
    def read(x):
        return {"a": x}["dtype_policy"]  # <- here

    finding = found(lambda: jax.jit(read)(X), "trace-error", "dtype_policy", raises=KeyError)
    assert finding.title == "Your code raised KeyError"


def test_a_librarys_exception_goes_by_that_library():
    def attend(x):
        return nn.SelfAttention(num_heads=2).init(jax.random.key(0), x[None])  # <- here

    finding = found(lambda: jax.jit(attend)(X), "trace-error", "heads", raises=AssertionError)
    assert finding.title == "`flax` raised AssertionError"
    assert finding.library_lines[0].file.endswith("attention.py")


def test_a_sharding_error_is_not_one_of_shapes():
    def product(h, w, **options):
        return jnp.dot(h, w, **options)  # <- here

    with jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))):
        h = jax.device_put(jnp.ones((4, 2)), jax.P(None, "i"))
        w = jax.device_put(jnp.ones((2, 4)), jax.P("i"))
        finding = found(lambda: jax.jit(product)(h, w), "trace-error", raises=Exception)
        assert finding.title == "The shardings do not fit"
        assert "out_sharding=" in finding.remedy
        assert_silent(lambda: jax.jit(lambda h, w: product(h, w, out_sharding=jax.P()))(h, w))


def test_a_shape_error_names_the_layer():
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(*[nnx.Linear(width, 3, rngs=rngs) for width in (3, 4, 3)])

    @nnx.jit
    def predict(model):
        return model(X)  # <- here

    assert found(lambda: predict(net), "trace-error", raises=TypeError).module == "model.layers[1]"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_numpy_array_under_vmap_is_an_argument(dtype):
    def fold(x):
        y = x * 2
        return y if y > 0 else -y  # <- here

    rows, error = np.arange(3, dtype=dtype), jax.errors.TracerBoolConversionError
    found(lambda: jax.vmap(fold)(rows), "trace-error", "argument `x` of `fold`", raises=error)
    assert_silent(lambda: jax.vmap(lambda x: jnp.where(x > 0, x, -x))(rows))


@pytest.mark.parametrize("way", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_gradient_names_the_loop_that_it_cannot_pass(way):
    @way
    def power(x, count):
        return lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, c[1] * x), (0, 1.0))[1]

    def loss(x, count):
        return 2 * power(x, count)

    def main():
        way(jax.grad(loss))(2.0, 3)  # <- here

    finding = found(main, "trace-error", "return lax.while_loop(", raises=ValueError)
    assert finding.related["the loop"].function == "power"
    assert jax.jacfwd(loss)(2.0, 3) == 24


def test_a_failed_check_is_not_a_failed_callback():
    @eqx.filter_jit
    def scale(rate):
        return 2 * eqx.error_if(rate, rate < 0, "raise max_steps, or the rate")  # <- here

    finding = found(lambda: scale(-X), "runtime-check", "or the rate", raises=FROM_XLA)
    assert "callback" not in str(finding)
    assert_silent(lambda: scale(X))


def test_a_nan_ranks_above_the_check_that_it_later_trips():
    def main():
        rate = jax.jit(lambda x: jnp.log(x))(-X)  # <- here
        eqx.error_if(rate, jnp.isnan(rate), "not a number")

    found(main, "nonfinite", "negative", raises=FROM_XLA)


def test_a_solver_at_its_limit_says_so():
    def solve(max_steps):
        term, solver = diffrax.ODETerm(lambda t, y, _: -y), diffrax.Euler()
        return diffrax.diffeqsolve(term, solver, 0, 1, 0.1, X, max_steps=max_steps)  # <- here

    finding = found(lambda: solve(4), "divergence", "max_steps", raises=FROM_XLA)
    assert "Raise `max_steps`" in finding.remedy
    assert_silent(lambda: solve(16))


@pytest.mark.parametrize("is_copied", [False, True])
def test_only_a_write_to_an_argument_gets_advice_about_a_copy(is_copied):
    def change(x):
        x = np.array(x) if is_copied else x
        x[0] = 0
        raise KeyError("later")

    def main():
        jax.block_until_ready(jax.pure_callback(change, X, X))  # <- here

    finding = found(main, "callback", raises=(*FROM_XLA, TypeError, KeyError))
    assert ("np.array" in finding.remedy) != is_copied


def test_of_two_lines_with_one_callback_the_refused_one_is_named():
    @jax.jit
    def loss(x):
        y = jax.pure_callback(np.sin, X, x)  # <- here
        return (y + jax.pure_callback(np.sin, X, X)).sum()

    found(lambda: jax.grad(loss)(X), "callback", "derivative", raises=ValueError)


def test_a_callbacks_arguments_keep_their_names():
    def log(a, b, c):
        jax.debug.callback(lambda *_, **__: None, "text", {"x": c}, step=a, loss=b)
        jax.debug.print("{step}", step=a)
        return jax.pure_callback(lambda rate: rate, b, rate=b)

    with ji.record() as recording:
        jax.jit(log)(1, jnp.float32(2.5), 0.25)
    assert [x.samples[0].arguments for x in recording.callbacks] == [
        {"args[1]['x']": "0.25", "loss": "2.5", "step": "1"},
        {"step": "1"},
        {"rate": "2.5"},
    ]


@pytest.mark.parametrize("static", [(), "n"])
def test_a_miss_for_a_keyword_is_not_blamed_on_a_shape(static):
    scale = jax.jit(lambda x, n: x * n, static_argnames=static)
    with ji.record() as recording:
        scale(X, 2), scale(X[:2], 2), scale(X, n=2), scale(X, 2)
    reasons = [x.miss_reason for x in entries(recording, "trace")]
    assert reasons[2:] == ["`n` was passed by position, now by keyword"]


def test_dropping_a_short_last_batch_leaves_one_program():
    def main(rows):
        total, data = jax.jit(lambda batch: batch.sum()), np.ones(rows, "float32")
        for first in range(0, rows, 4):
            total(data[first : first + 4])  # <- here

    found(lambda: main(22), "retrace", "float32[2]", "last batch", is_note=True)
    assert not recorded(lambda: main(20)).diagnose()


def test_a_sweep_over_listed_static_values_is_a_note_and_is_not_told_to_trace_them():
    zeros = jax.jit(lambda size: jnp.zeros(size), static_argnums=0)

    def main():
        for size in (1, 2, 3, 4, 5, 6):
            zeros(size)  # <- here

    finding = found(main, "retrace", "static", is_note=True)
    assert (finding.severity, "cannot simply be traced" in finding.remedy) == ("note", True)


def test_a_python_float_that_is_made_an_array_is_trained():
    class Lens(eqx.Module):
        focal: float
        dropout: eqx.nn.Dropout

    def slope(focal):
        lens = Lens(focal, eqx.nn.Dropout(0.5))
        return eqx.filter_grad(lambda lens: lens.focal * X.sum())(lens)  # <- here

    finding = found(lambda: slope(2.0), "zero-gradient", "Python float", is_note=True)
    assert finding.details["inputs"] == "lens.focal"
    assert not recorded(lambda: slope(jnp.asarray(2.0))).diagnose()
    assert slope(jnp.asarray(2.0)).focal == 3


def test_a_leak_into_linens_parameters_names_the_holder_and_linens_scan():
    class Plain(nn.Module):
        @nn.compact
        def __call__(self, x):
            def step(x, _):
                return nn.Dense(3)(x), None  # <- here

            return lax.scan(step, x, length=2)[0]

    class Lifted(nn.Module):
        @nn.compact
        def __call__(self, x):
            options = {"variable_broadcast": "params", "split_rngs": {"params": False}}
            loop = nn.scan(lambda dense, x, _: (dense(x), None), length=2, **options)
            return loop(nn.Dense(3), x, None)[0]

    def run(model):
        return model.apply(model.init(jax.random.key(0), X), X)

    error = jax.errors.UnexpectedTracerError
    finding = found(lambda: run(Plain()), "leak", "Plain.scope", "['kernel']", raises=error)
    assert "`nn.scan`" in finding.remedy
    assert_silent(lambda: run(Lifted()))


HANDLERS = """\
import jax
active = []
class Seeded:
    def __init__(self, model):
        self.model, self.key = model, jax.random.key(0)
    def __call__(self):
        active.append(self)
        return self.model()
def sample():
    active[-1].key, key = jax.random.split(active[-1].key)
    return jax.random.normal(key)
"""


def test_a_leak_into_the_state_of_any_library_names_the_holder(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "handlers.py").write_text(HANDLERS)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    handlers = importlib.import_module("handlers")
    del sys.modules["handlers"]

    def inside():
        def step(x, _):
            return x + handlers.sample(), None  # <- here

        return lax.scan(step, 0.0, length=2)[0] + handlers.sample()

    def before():
        noise = jnp.stack([handlers.sample() for _ in range(2)])
        return lax.scan(lambda x, row: (x + row, None), 0.0, noise)[0] + handlers.sample()

    error = jax.errors.UnexpectedTracerError
    finding = found(handlers.Seeded(inside), "leak", "Seeded.key", "`handlers`", raises=error)
    assert "before the function" in finding.remedy
    assert_silent(handlers.Seeded(before))


def test_a_negative_root_in_a_rejected_step_is_called_that():
    def gradient(guard):
        def drain(t, level, rate):
            return -rate * jnp.sqrt(guard(level))  # <- here

        def final(rate):
            control = diffrax.PIDController(1e-2, 1e-3)
            problem = diffrax.ODETerm(drain), diffrax.Heun(), 0, 0.9, 0.9, 1.0, rate
            return diffrax.diffeqsolve(*problem, stepsize_controller=control, max_steps=32).ys[0]

        return jax.jit(jax.grad(final))(2.0)

    finding = found(lambda: gradient(lambda x: x), "nonfinite", "negative input", "library")
    assert not any(words in finding.message for words in ("infinite at 0", "step 0", "`where`"))
    assert "jnp.maximum(x, 1e-12)" in finding.remedy
    assert jnp.isfinite(gradient(lambda x: jnp.maximum(x, 1e-12)))


@pytest.mark.parametrize("function", [jax.nn.gelu, lambda x: jnp.tanh(x * x * x)])
def test_an_overflow_in_a_backward_pass_names_the_dtype(function):
    def slope(dtype):
        def loss(x):
            return function(x.astype(dtype)).astype("float32").sum()

        return jax.jit(jax.grad(loss))(jnp.array([300], "float16"))

    [finding] = recorded(lambda: slope("float16")).diagnose()
    assert "overflowed (float16 ends at 6.55e+04)" in finding.message
    assert_silent(lambda: slope("float32"))


@pytest.mark.parametrize(
    "count",
    [lambda n: n * 512 * 2048, lambda n: (n * 16) ** 2 / 3, lambda n: jnp.full(4, n * 2**18).sum()],
)
def test_a_wrapped_integer_is_the_cause_of_a_negative_input(count):
    @jax.jit
    def rate(step):
        return jnp.log(count(step))  # <- here

    finding = found(lambda: rate(jnp.int32(3000)), "nonfinite", "does not fit in int32")
    assert "astype(jnp.float32)" in finding.remedy
    assert_silent(lambda: rate(jnp.float32(3000)))


def test_an_integer_that_is_simply_negative_has_not_wrapped():
    def main():
        return jax.jit(lambda step: jnp.log(step * 2 - 9))(jnp.int32(3))  # <- here

    assert "overflow" not in found(main, "nonfinite", "negative input").message


def test_a_batch_element_is_not_guessed_where_two_axes_have_its_size():
    def root(x):
        return jnp.sqrt(x)  # <- here

    columns = jnp.ones((3, 3)).at[0, 2].set(-1)
    found(lambda: jax.jit(jax.vmap(root, in_axes=1))(columns), "nonfinite", "batch element 0 or 2")


@pytest.mark.parametrize(("is_taken", "severities"), [(True, ["error"]), (False, ["note"])])
def test_a_value_behind_an_unknown_test_is_stale_only_if_its_line_ran(is_taken, severities):
    settings = {"scale": 2.0}

    @jax.jit
    def scaled(x):
        if any([is_taken]):
            x = x * settings["scale"]
        return x + 1

    def main():
        scaled(X)
        settings["scale"] = 3.0
        scaled(X)

    assert [x.severity for x in recorded(main).findings] == severities


def test_the_length_of_a_long_list_is_watched_without_a_search_at_each_call(monkeypatch):
    from jaxinspect.checks import stale_value

    searches, reach = [], stale_value.ReachableValues
    monkeypatch.setattr(
        stale_value, "ReachableValues", lambda *args: searches.append(1) or reach(*args)
    )
    data = list(range(1000))
    mean = jax.jit(lambda x: x / len(data))

    def main():
        for _ in range(50):
            mean(X)
        assert len(searches) < 5
        data.append(0)
        mean(X)  # <- here

    found(main, "stale-value", "len(data)", replay=False)
