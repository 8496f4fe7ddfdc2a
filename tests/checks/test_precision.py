"""Each fault beside its healthy look-alike, which is mostly the fault with the remedy followed.

The programs were written for these tests, and are model-labelled.
"""

import functools
import re
import runpy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import alarms, assert_silent, found, marked_line, recorded
from flax import nnx

import jaxinspect as ji


def normal(*shape, seed=0, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def of_precision(main):
    return [x for x in recorded(main).diagnose() if x.kind == "precision"]


def test_a_variance_from_two_means_cancels():
    @jax.jit
    def variance(x):
        squares = (x**2).mean()
        return squares - x.mean() ** 2  # <- here

    x = 1e4 + normal(100)
    finding = found(lambda: variance(x), "precision", "cancel", "float32", "float64")
    assert (finding.cause, finding.trace.graph.nodes[finding.node].op) == ("cancellation", "sub")
    assert f"{np.asarray(x, float).var():.4g}" in finding.message
    assert_silent(lambda: (jax.jit(jnp.var)(x), variance(normal(100))))


def test_a_solvers_last_residual_is_no_fault():
    t = jnp.linspace(0, 1, 30)
    y = 2 * jnp.exp(-3 * t)

    def misfit(p):
        return p[0] * jnp.exp(-p[1] * t) - y

    def gauss_newton(_, state):
        p, residual = state
        slopes = jax.jacfwd(misfit)(p)
        p -= jnp.linalg.solve(slopes.T @ slopes, slopes.T @ residual)
        return p, misfit(p)

    solve = jax.jit(lambda p: jax.lax.fori_loop(0, 12, gauss_newton, (p, misfit(p))))
    assert_silent(lambda: solve(jnp.ones(2)))


def test_a_nan_is_traced_back_to_the_cancellation_before_it():
    def deviation(x):
        variance = (x**2).mean(1) - x.mean(1) ** 2  # <- here
        return jnp.sqrt(variance)

    x = 3e3 + 0.01 * normal(32, 20)
    first, second = alarms(recorded(lambda: jax.jit(deviation)(x)).diagnose())
    assert (first.kind, second.kind, second.severity) == ("nonfinite", "precision", "error")
    assert second.location.line == marked_line(deviation) == first.location.line - 1


def test_a_cancellation_is_blamed_only_for_an_overflow_that_it_causes():
    @jax.jit
    def growth(x, rate):
        variance = (x**2).mean(1) - x.mean(1) ** 2  # <- here
        return jnp.log(1 + jnp.exp(rate + 1e3 * variance))

    x = 3e3 + 0.01 * normal(32, 20)
    [caused] = of_precision(lambda: growth(x, 1.0))
    assert (caused.cause, caused.location.line) == ("cancellation", marked_line(growth))
    # Float64 holds exp(200), and float32 does not.
    [finding] = alarms(recorded(lambda: growth(x, 200.0)).diagnose())
    assert finding.kind == "nonfinite"


def test_a_cancellation_that_only_a_later_line_magnifies_is_found_outside_jit():
    def main():
        x = jnp.asarray(np.logspace(-5, -1, 50), "float32")
        top = 1 - jnp.cos(x)  # <- here
        return top / x**2

    found(main, "precision", "cancel")
    assert_silent(lambda: 2 * jnp.sin(jnp.linspace(1e-5, 0.1, 50) / 2) ** 2)


def test_the_logarithm_of_one_plus_little():
    def interest(rate):
        return 1e9 * jnp.log(1 + rate)  # <- here

    found(lambda: jax.jit(interest)(jnp.float32(2e-8)), "precision", "round")
    assert_silent(lambda: jax.jit(lambda rate: 1e9 * jnp.log1p(rate))(jnp.float32(2e-8)))


def test_a_finite_difference_with_too_small_a_step():
    @jax.jit
    def slope(x, h):
        return (jnp.sin(x + h) - jnp.sin(x)) / h  # <- here

    found(lambda: slope(normal(8), 1e-7), "precision", "cancel")
    assert_silent(lambda: slope(normal(8), 1e-3))


def test_a_norm_that_overflows_float16_gives_zeros():
    @jax.jit
    def rms_norm(x):
        size = jnp.mean(x * x, -1, keepdims=True)  # <- here
        return x * jax.lax.rsqrt(size)

    x = 400 * normal(4, 32, dtype="float16")
    found(lambda: rms_norm(x), "precision", "overflow", "float16", "65504")
    assert_silent(lambda: rms_norm(x.astype("float32")).astype("float16"))


def test_a_gradient_that_underflows_float16():
    def loss(w, x, scale):
        h = x @ w.astype("float16")
        return (h.astype("float32") ** 2).mean() * 1e-7 * scale  # <- here

    w, x = normal(8, 8), normal(32, 8, dtype="float16")
    gradient = jax.jit(lambda scale: jax.grad(loss)(w, x, scale) / scale)
    found(lambda: gradient(1.0), "precision", "underflow", "float16", phase="backward")
    assert_silent(lambda: gradient(2.0**20))


def test_a_product_of_probabilities_underflows():
    def likelihood(p):
        return jnp.prod(p)  # <- here

    p = jnp.full(60, 0.1)
    found(lambda: jax.jit(likelihood)(p), "precision", "underflow")
    assert_silent(lambda: jax.jit(lambda p: (jnp.log(p).sum(), jnp.exp(-2e3 * p)))(p))


def test_positions_in_bfloat16():
    def rotary(frequency, dtype):
        position = jnp.arange(4096).astype(dtype)  # <- here
        return jnp.sin(position.astype("float32") * frequency)

    run = jax.jit(rotary, static_argnums=1)
    found(lambda: run(0.5, "bfloat16"), "precision", "bfloat16", "round")
    assert_silent(lambda: run(0.5, "float32").astype("bfloat16"))


@pytest.mark.parametrize(("dtype", "steps"), [("bfloat16", 600), ("float32", 3_000_000)])
def test_a_sum_in_a_loop_loses_its_terms(dtype, steps):
    def add(_, total):
        return total + 0.1  # <- here

    def total(steps):
        return jax.jit(lambda x: jax.lax.fori_loop(0, steps, add, x))(jnp.zeros((), dtype))

    found(lambda: total(steps), "precision", dtype, "sum")
    assert_silent(lambda: total(steps // 100))


def test_a_kernel_matrix_that_float32_cannot_factor():
    @jax.jit
    def factor(x, jitter):
        kernel = jnp.exp(-((x[:, None] - x) ** 2)) + jitter * jnp.eye(len(x))
        return jnp.linalg.cholesky(kernel)  # <- here

    x = jnp.linspace(0, 1, 30)
    [finding] = of_precision(lambda: factor(x, 1e-9))
    assert finding.location.line == marked_line(factor)
    assert_silent(lambda: factor(x, 1e-3))


def test_pixels_wrap_in_uint8():
    def blend(a, b):
        both = a + b  # <- here
        return both / 2

    a = jnp.arange(100, 250, dtype="uint8")
    found(lambda: jax.jit(blend)(a, a), "precision", "wrap", "uint8")
    assert_silent(lambda: jax.jit(blend)(a.astype("int32"), a))


def test_a_factorial_wraps_and_hashes_may():
    def main():
        return jnp.prod(jnp.arange(1, 18))  # <- here

    found(main, "precision", "wrap", "int32")

    def polynomial(tokens):
        return jax.lax.scan(lambda h, x: (h * 31 + x, None), 7, tokens)[0]

    def spatial(cell):
        mixed = cell * jnp.array([73856093, 19349663])
        return (mixed[:, 0] ^ mixed[:, 1]) % 1000, mixed.sum(1) % 997

    def congruential(state):
        state = state * 1103515245 + 12345
        return state, state / 2.0**31

    def main():
        cells = jnp.arange(200).reshape(100, 2)
        for wrap in (jax.jit, lambda f: f):
            yield wrap(polynomial)(cells[:20, 0]), wrap(spatial)(cells), wrap(congruential)(cells)
        yield jnp.arange(9, dtype="uint32") * jnp.uint32(2654435761) / 2.0**32

    assert_silent(lambda: [*main()])


def test_a_counter_that_wraps_in_the_middle_of_a_run():
    @jax.jit
    def epoch(frames):
        return frames + 700_000_000  # <- here

    def main(step):
        return functools.reduce(lambda x, _: step(x), range(9), jnp.int32(1))

    assert found(lambda: main(epoch), "precision", "wrap", "int32").step == 3
    assert_silent(lambda: main(jax.jit(lambda state: state * 1664525 + 1013904223)))


def test_a_small_scalar_with_no_digit_right_gets_a_note():
    def tail(z):
        return 1 - jax.scipy.stats.norm.cdf(z)  # <- here

    assert found(lambda: jax.jit(tail)(6.0), "precision", "cancel", is_note=True).severity == "note"
    assert not of_precision(lambda: jax.jit(tail)(4.9))


def test_an_angle_in_bfloat16_loses_its_phase():
    def rotate(x, dtype):
        angle = jnp.outer(jnp.arange(2048), 0.3 ** jnp.arange(4)).astype(dtype)  # <- here
        return x * jnp.cos(angle).astype(x.dtype)

    run, x = jax.jit(rotate, static_argnums=1), normal(2048, 4, dtype="bfloat16")
    found(lambda: run(x, "bfloat16"), "precision", "bfloat16", "`cos`")
    assert_silent(lambda: run(x, "float32"))


def test_a_long_product_magnifies_the_rounding_of_its_factors():
    @jax.jit
    def noise_level(beta):
        alpha = 1 - beta  # <- here
        return jnp.sqrt(1 - jnp.cumprod(alpha))

    beta = jnp.linspace(1e-4, 1.5e-3, 200)
    found(lambda: noise_level(beta.astype("bfloat16")), "precision", "bfloat16", "`cumprod`")
    assert_silent(lambda: noise_level(beta))


def test_a_product_whose_terms_underflow():
    def step(belief, _):
        return belief @ jnp.full((3, 3), 1 / 30), None  # <- here

    run = jax.jit(lambda x: jnp.log(jax.lax.scan(step, x, length=50)[0].sum()))
    found(lambda: run(jnp.ones(3) / 3), "precision", "underflow")


def test_an_update_that_is_compensated_is_not_lost():
    @jax.jit
    def step(w, rest):
        update = rest - 1e-4 * (w - 3)
        return w + update, update - ((w + update) - w)

    w = normal(256, dtype="bfloat16")
    assert_silent(lambda: functools.reduce(lambda x, _: step(*x), range(10), (w, 0 * w)))


def test_times_as_arguments():
    elapsed = jax.jit(lambda start, end: end - start)

    def main():
        return elapsed(1.75e9, 1.75e9 + 20.5)  # <- here

    found(main, "precision", "float64", "float32")
    clock = 1.75e9 + np.arange(0.0, 90.0, 0.5)
    rng = np.random.default_rng(0)
    assert_silent(
        lambda: (
            jax.jit(jnp.diff)(clock - clock[0]),
            jax.jit(jnp.mean)(clock),
            jax.jit(lambda a, b: a @ b)(rng.normal(size=(9, 9)), rng.normal(size=9)),
        )
    )


def test_an_int64_argument_wraps():
    seconds = jax.jit(lambda milliseconds: milliseconds / 1000)

    def main():
        return seconds(np.array([1_750_000_000_000, 1_750_000_000_500]))  # <- here

    found(main, "precision", "int64", "wraps")


def mlp_trainer(stored, computed, rate, steps=6):
    """A model with a bias before a batch norm, whose gradient is zero in truth."""
    options = {"param_dtype": stored, "dtype": computed, "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(
        nnx.Linear(4, 16, **options),
        nnx.BatchNorm(16, **options),
        nnx.relu,
        nnx.Linear(16, 1, **options),
    )
    optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        def loss(model):
            return ((model(x) - x[:, :1]).astype("float32") ** 2).mean()

        value, gradient = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradient)  # <- here
        return value

    x = normal(32, 4, dtype=computed)
    return lambda: [step(model, optimizer, x) for _ in range(steps)]


def test_bfloat16_weights_stand_still_in_flax_and_float32_masters_do_not():
    [finding] = of_precision(mlp_trainer(jnp.bfloat16, jnp.bfloat16, 1e-5))
    assert (finding.cause, finding.location.line) == ("update", marked_line(mlp_trainer))
    assert not of_precision(mlp_trainer(jnp.float32, jnp.bfloat16, 1e-5))
    assert not of_precision(mlp_trainer(jnp.float32, jnp.float16, 1e-2))


@pytest.mark.parametrize("length", [4, 60])
def test_weights_stand_still_where_each_call_scans_over_an_epoch(length):
    def train(dtype, rate):
        optimizer, x = optax.adam(rate), normal(length, 8, 4, dtype=dtype)

        def loss(model, x):
            return ((jax.vmap(model)(x) - x[:, :1]).astype("float32") ** 2).mean()

        def step(state, x):
            change, moments = optimizer.update(jax.grad(loss)(state[0], x), state[1])
            return (eqx.apply_updates(state[0], change), moments), None  # <- here

        epoch = jax.jit(lambda state: jax.lax.scan(step, state, x)[0], donate_argnums=0)
        model = eqx.nn.Linear(4, 16, dtype=dtype, key=jax.random.key(0))
        state = model, optimizer.init(model)
        for _ in range(5):
            state = epoch(state)

    [finding] = of_precision(lambda: train("bfloat16", 1e-5))
    assert (finding.cause, finding.location.line) == ("update", marked_line(train))
    # Adam moves an element by at most about its rate in one step.
    assert 5e-6 < float(re.search(r"an update of (\S+),", finding.message)[1]) < 2e-5
    assert not of_precision(lambda: train("float32", 1e-5))
    assert not of_precision(lambda: train("bfloat16", 1e-2))


@pytest.mark.parametrize("start", [0.0, 1e-6])
def test_a_schedule_that_warms_up_and_decays_is_judged_by_its_middle_too(start):
    def train(peak):
        optimizer = optax.adam(optax.warmup_cosine_decay_schedule(start, peak, 5, 40, 1e-6))

        @jax.jit
        def step(w, moments):
            change, moments = optimizer.update(jax.grad(lambda w: (w**2).sum())(w), moments)
            return optax.apply_updates(w, change), moments

        state = (w := 4 + normal(16, dtype="bfloat16")), optimizer.init(w)
        for _ in range(40):
            state = step(*state)
        return np.array_equal(state[0], w)

    assert [train(1e-4), train(0.1)] == [True, False]
    assert [x.cause for x in of_precision(lambda: train(1e-4))] == ["update"]
    assert not of_precision(lambda: train(0.1))


def test_a_cancellation_inside_a_shard_map(mesh):
    @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    def variance(x):
        squares = (x**2).mean(1)
        return squares - x.mean(1) ** 2  # <- here

    x = 1e4 + normal(4, 100)
    finding = found(lambda: jax.jit(variance)(x), "precision", "cancel")
    assert finding.trace.graph.nodes[finding.node].op == "sub"
    assert_silent(lambda: jax.jit(variance)(x - 1e4))
    outside_jit = recorded(lambda: variance(x))
    outside_jit.diagnose()
    assert outside_jit.unchecked["the precision of"] == 1


@pytest.mark.parametrize("length", [5, 2_000_000])
def test_a_clock_that_stands_still_in_a_loop_gets_one_finding(length):
    def tick(_, time):
        return time + 1e-3  # <- here

    advance = jax.jit(lambda time: jax.lax.fori_loop(0, length, tick, time))
    [finding] = of_precision(lambda: advance(advance(advance(jnp.float32(4e4)))))
    assert finding.location.line == marked_line(tick)


def test_updates_round_away_in_a_while_loop_inside_a_scan():
    @jax.jit
    def train(w, steps):
        def descend(_, w):
            return w - 2**-14 * (w - 3)  # <- here

        return jax.lax.fori_loop(0, 4, lambda _, w: jax.lax.fori_loop(0, steps, descend, w), w)

    def main(dtype):
        return train(train(train(jnp.ones(8, dtype), 5), 5), 5)

    [finding] = of_precision(lambda: main("bfloat16"))
    assert (finding.cause, finding.location.line) == ("update", marked_line(train))
    update = float(re.search(r"an update of (\S+),", finding.message)[1])
    assert update == pytest.approx(2**-13, rel=0.01)
    assert_silent(lambda: main("float32"))


def test_a_scan_over_layers_updates_each_row_once():
    @jax.jit
    def step(rows):
        return jax.lax.scan(lambda _, row: (None, row + 2**-10), None, rows)[1]

    [finding] = of_precision(lambda: step(step(step(jnp.ones((8, 3), "bfloat16")))))
    assert f"an update of {2**-10:.4g}," in finding.message


def test_a_clock_stands_still_in_float32():
    @jax.jit
    def advance(time, x):
        time = time + 1e-3  # <- here
        return time, x + 1e-3 * jnp.cos(x)

    def simulate(start):
        state = jnp.float32(start), jnp.ones(3)
        for _ in range(10):
            state = advance(*state)

    found(lambda: simulate(1e5), "precision", "unchanged", "float32")
    assert_silent(lambda: simulate(0))


def test_a_counter_stops_at_256_in_bfloat16():
    @jax.jit
    def count(total):
        return total + 1  # <- here

    def main(steps):
        return functools.reduce(lambda x, _: count(x), range(steps), jnp.zeros((), "bfloat16"))

    found(lambda: main(300), "precision", "256")
    assert_silent(lambda: main(200))


def test_updates_round_away_outside_jit():
    def descend(dtype):
        w = jnp.ones(8, dtype)
        for _ in range(6):
            w = w - 1e-4 * (w - 3)  # <- here
        return w

    found(lambda: descend("bfloat16"), "precision", "bfloat16", "rounds away")
    assert_silent(lambda: descend("float32"))


def test_one_gradient_step_is_enough_for_a_program():
    def step(w):
        return w - 1e-4 * jax.grad(lambda w: ((w - 3) ** 2).sum())(w)

    [finding] = ji.inspect(step, jnp.ones(8, "bfloat16")).diagnose()
    assert (finding.kind, finding.cause) == ("precision", "update")
    assert not ji.inspect(lambda x: x + 1e-4, jnp.ones(8, "bfloat16")).diagnose()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_descent_that_has_converged_is_no_fault(dtype):
    @jax.jit
    def step(w):
        loss, gradient = jax.value_and_grad(lambda w: ((w - jnp.pi) ** 2).sum())(w)
        return w - 0.05 * gradient, loss

    assert_silent(
        lambda: functools.reduce(lambda x, _: step(x[0]), range(300), [jnp.ones(4, dtype)])
    )


def test_a_silent_promotion_gets_a_note_and_a_deliberate_one_does_not():
    def block(w, x, scale):
        h = (x @ w) * scale  # <- here
        return jax.nn.softmax(h) @ w

    def deliberate(w, x):
        h = jax.nn.softmax((x @ w).astype("float32")).astype("bfloat16")
        return ((h @ w) * jnp.ones(8)).sum()

    w, x = normal(8, 8, dtype="bfloat16"), normal(4, 8, dtype="bfloat16")
    note = found(
        lambda: jax.jit(block)(w, x, np.float32(0.3)), "precision", "bfloat16", is_note=True
    )
    assert (note.severity, note.cause) == ("note", "promotion")
    assert not of_precision(lambda: (jax.jit(block)(w, x, 0.3), jax.jit(deliberate)(w, x)))


def lorenz(state):
    def step(v, _):
        x, y, z = v
        return v + 0.01 * jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]), v

    return jax.lax.scan(step, state, length=4000)


def residual(a, b):
    return a @ jnp.linalg.solve(a, b) - b


def saturated(z):
    def loss(z):
        return optax.softmax_cross_entropy_with_integer_labels(z, jnp.arange(4)).mean()

    return jax.value_and_grad(loss)(18 * jnp.eye(4) + z), jax.grad(jnp.tanh)(12 + z[0, 0])


def mixed_attention(key):
    layer = eqx.nn.MultiheadAttention(2, 16, use_key_bias=True, key=key)

    def loss(layer, x):
        half = jax.tree.map(lambda w: w.astype("bfloat16") if eqx.is_array(w) else w, layer)
        return (half(x, x, x).astype("float32") ** 2).mean()

    return jax.tree.leaves(eqx.filter_grad(loss)(layer, normal(8, 16, dtype="bfloat16")))


HEALTHY = {
    "chaos": (lorenz, jnp.ones(3)),
    "a residual": (residual, normal(8, 8), normal(8)),
    "a value that is zero in truth": (lambda x: (x - x.mean()).sum(), normal(99)),
    "a check of two formulas": (lambda x: jnp.abs(x * 0.1 * 10 - x).max(), normal(99)),
    "saturated functions": (saturated, 0.1 * normal(4, 4)),
    "a spectrum": (lambda t: jnp.abs(jnp.fft.fft(jnp.sin(t * jnp.pi / 8))), jnp.arange(64)),
    "ties": (lambda x: (jnp.floor(x * 10), x * 3 > 0.9), jnp.arange(100) * jnp.float32(0.1)),
    "eigenvectors": (lambda a: (jnp.linalg.eigh(a + a.T), jnp.linalg.svd(a)), normal(12, 12)),
    "a sigmoid that overflows": (lambda x: 1 / (1 + jnp.exp(-x)), 100 * normal(50)),
    "distances": (lambda x: (x**2).sum(1) + (x**2).sum(1)[:, None] - 2 * x @ x.T, normal(9, 4)),
    "quantisation": (lambda x: (x - x.astype("bfloat16"), (x * 30).astype("int8")), normal(50)),
    "mixed precision": (mixed_attention, jax.random.key(0)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_gets_nothing(name):
    function, *args = HEALTHY[name]
    assert not of_precision(lambda: jax.jit(function)(*args))


def test_the_calls_that_were_not_compared_are_counted():
    halve = jax.jit(lambda x: x / 2)
    x, large = jnp.ones(4), jnp.ones(2**16)
    recording = recorded(lambda: [halve(x) for _ in range(10)])
    recording.diagnose()
    assert recording.unchecked == {"the precision of": 8}
    recording = recorded(lambda: halve(large), max_bytes=2**20)
    recording.diagnose()
    assert recording.unchecked["the precision of"] == 1


@pytest.fixture
def library_gradient(tmp_path):
    """An installed library that differentiates a function of its own, outside jit."""
    file = tmp_path / "site-packages" / "fitting.py"
    file.parent.mkdir()
    file.write_text(
        "import jax\ndef fit(f, w):\n    return jax.value_and_grad(lambda w: f(w))(w)\n"
    )
    return runpy.run_path(str(file))["fit"]


def test_what_was_saved_for_a_derivative_that_is_never_needed_is_no_result(library_gradient):
    x = jnp.linspace(-1, 1, 25)

    def loss(w):
        kernel = w * jnp.exp(-0.5 * ((x[:, None] - x) / 0.02) ** 2) + 3 * jnp.eye(25)
        is_positive = jnp.linalg.eigh(kernel)[0][0] > 0  # JAX saves 1 / (gaps of eigenvalues).
        return jnp.where(is_positive, kernel.sum(), 0)

    assert_silent(lambda: library_gradient(loss, jnp.array(5.1)))


def test_the_loss_of_a_librarys_eager_gradient_is_a_result(library_gradient):
    x = 1e4 + jnp.linspace(0.0, 1.0, 4)

    def loss(w):
        return (x**2).mean() - x.mean() ** 2 + w  # <- here

    found(lambda: library_gradient(loss, jnp.array(0.5)), "precision", "cancel")


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_a_shard_map_that_draws_random_numbers_is_compared(axes):
    kinds = (getattr(jax.sharding.AxisType, axes),)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("chain",), axis_types=kinds)
    keys = jax.random.split(jax.random.key(0))
    arguments = jax.device_put((keys, jnp.ones(2)), jax.NamedSharding(mesh, jax.P("chain")))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("chain"), out_specs=jax.P("chain"), check_vma=False)
    def step(keys, x):
        return x + jax.random.normal(keys[0], (1,))

    assert "the precision of" not in assert_silent(lambda: step(*arguments)).unchecked


def test_a_fit_that_had_converged_before_the_recording_gets_no_alarm():
    rows = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
    targets = np.tanh(rows.sum(-1))

    @jax.jit
    def descend(w, rate):
        return w - rate * jax.grad(lambda w: jnp.mean((rows @ w - targets) ** 2))(w)

    def train(w, rate, steps):
        for _ in range(steps):
            w = descend(w, rate)
        return w

    fitted = train(jnp.ones(4), 0.01, 5000)
    assert np.array_equal(fitted, descend(fitted, 0.01))
    assert_silent(lambda: train(fitted, 0.01, 10))
    [finding] = recorded(lambda: train(jnp.ones(4), 1e-9, 10)).diagnose()
    assert (finding.title, finding.phase) == ("Updates round away", None)


@pytest.mark.parametrize("seed", range(3))
def test_a_gradient_that_cancels_across_shards_is_noise(seed):
    def centred(bias, x):
        hidden = x + bias
        return hidden - jax.lax.pmean(hidden.mean(0), "d")

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    layer = jax.shard_map(centred, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))

    @jax.jit
    def step(bias, x):
        gradient = jax.grad(lambda bias: jnp.sin(layer(bias, x)).mean())(bias)
        return bias - gradient / (abs(gradient) + 1e-8) / 100

    x = np.random.default_rng(seed).normal(size=(6, 8)).astype("float32")
    assert_silent(lambda: step(jnp.full(8, 0.01), x))
