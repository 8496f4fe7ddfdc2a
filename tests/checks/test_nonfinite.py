"""A NaN or an infinity is traced to the line that made it, and a masked one is left alone."""

import functools

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import alarms, assert_silent, found, marked_line, recorded
from flax import nnx
from helpers import enable_x64
from jax import lax
from jax.experimental.ode import odeint

import jaxinspect as ji

both_ways = pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])


@pytest.mark.parametrize(("rate", "severity"), [(0.1, "error"), (0.0, "warning")])
def test_an_infinite_loss_is_an_error_if_training_then_ends_in_nan(rate, severity):
    @jax.jit
    def step(w, scale):
        loss, gradient = jax.value_and_grad(lambda w: (w**2).sum() * jnp.log(scale))(w)
        return (w - rate * gradient if rate else w), loss

    w = jnp.ones(3)
    with ji.record() as recording:
        for number in range(20):
            w, loss = step(w, 0.0 if number == 10 else 2.0)
    assert np.isnan(loss) == bool(rate)
    for findings in (recording.findings, recording.diagnose()):
        assert [(x.severity, x.step) for x in findings] == [(severity, 10)]


@both_ways
def test_the_log_of_a_probability_of_zero(wrap):
    def cross_entropy(logits, labels):
        probabilities = jax.nn.softmax(logits)
        logs = jnp.log(probabilities)  # <- here
        return -(labels * logs).sum()

    def main():
        return wrap(jax.value_and_grad(cross_entropy))(jnp.array([0.0, 200.0]), jnp.arange(2.0))

    found(main, "nonfinite", "log", "zero", phase="forward")


@both_ways
def test_a_softmax_that_overflows(wrap):
    def softmax(x):
        weights = jnp.exp(x)  # <- here
        return weights / weights.sum()

    def main():
        return wrap(softmax)(jnp.array([1.0, 100.0]))

    finding = found(main, "nonfinite", "exp(100)", "overflow", "inf / inf", phase="forward")
    assert finding.related["became NaN"].line == finding.location.line + 1


@both_ways
def test_a_norm_at_zero(wrap):
    def penalty(params):
        size = jnp.linalg.norm(params["bias"])  # <- here
        return size + (params["w"] ** 2).sum()

    def main():
        return wrap(jax.grad(penalty))({"bias": jnp.zeros(3), "w": jnp.ones(2)})

    found(main, "nonfinite", "sqrt", "norm", "0", "params['bias']", phase="backward")


@both_ways
@pytest.mark.parametrize("op", ["sqrt", "log"])
def test_the_unselected_side_of_a_where(wrap, op):
    def guarded(x):
        raw = getattr(jnp, op)(x)  # <- here
        return jnp.where(x > 0, raw, 0.0).sum()

    def main():
        return wrap(jax.grad(guarded))(jnp.array([1.0, -1.0 if op == "sqrt" else 0.0]))

    finding = found(main, "nonfinite", op, "where", phase="backward")
    assert finding.related["the where"].line == finding.location.line + 1


@both_ways
def test_a_forward_nan_is_forward_even_if_only_the_gradient_is_returned(wrap):
    def loss(x):
        root = jnp.sqrt(x - 2)  # <- here
        return (root * x).sum()

    found(lambda: wrap(jax.grad(loss))(jnp.ones(2)), "nonfinite", "negative", phase="forward")


@both_ways
@pytest.mark.parametrize(
    ("function", "point", "word"),
    [(jnp.arccos, 1.0, "acos"), (jnp.cbrt, 0.0, "cbrt"), (jnp.std, 2.0, "sqrt")],
)
def test_a_derivative_at_the_edge_of_its_domain(wrap, function, point, word):
    def loss(x):
        return (function(x) * 2).sum()  # <- here

    found(lambda: wrap(jax.grad(loss))(jnp.full(2, point)), "nonfinite", word, phase="backward")


def test_the_gradient_of_a_jitted_function():
    @jax.jit
    def loss(x):
        return (x**0.5).sum()  # <- here

    found(lambda: jax.grad(loss)(jnp.arange(3.0)), "nonfinite", "pow", phase="backward")


def test_repeated_eigenvalues():
    def loss(matrix):
        _, vectors = jnp.linalg.eigh(matrix)  # <- here
        return (vectors**3).sum()

    found(lambda: jax.jit(jax.grad(loss))(jnp.eye(2)), "nonfinite", "eigh", phase="backward")


def test_a_jacobian_outside_jit():
    def radius(x):
        return jnp.sqrt(x**2)  # <- here

    found(lambda: jax.jacrev(radius)(jnp.arange(2.0)), "nonfinite", "sqrt", phase="backward")


@both_ways
def test_a_row_that_is_wholly_masked(wrap):
    def attend(scores, keep):
        masked = jnp.where(keep, scores, -jnp.inf)
        return jax.nn.softmax(masked)  # <- here

    def main():
        return wrap(attend)(jnp.ones((2, 2)), jnp.array([[True, False], [False, False]]))

    found(main, "nonfinite", "softmax", "-inf", "mask", "[1, 0]", phase="forward")


def test_a_masked_nan_beside_the_one_that_matters():
    @jax.jit
    def both(x):
        harmless = jnp.where(x > 0, jnp.log(x), 0.0)
        harmful = jnp.arcsin(x)  # <- here
        return jnp.concatenate([harmless, jnp.sqrt(x), harmful])[jnp.array([0, 3, 5])].sum()

    found(lambda: both(jnp.array([-1.0, 2.0])), "nonfinite", "asin(2)")


@both_ways
def test_the_batch_element_of_a_vmap(wrap):
    def normalise(row):
        return row / row.sum()  # <- here

    def main():
        return wrap(jax.vmap(normalise, in_axes=1))(jnp.ones((3, 7)).at[:, 5].set(0))

    found(main, "nonfinite", "batch element 5", "zero by zero")


@both_ways
def test_the_step_of_a_scan_inside_a_vmap(wrap):
    def step(total, x):
        return total + jnp.log(x), total  # <- here

    def main():
        series = jnp.ones((4, 50)).at[2, 31].set(-1)
        return wrap(jax.vmap(lambda xs: lax.scan(step, 0.0, xs)))(series)

    found(main, "nonfinite", "step 31", "batch element 2")


def test_the_step_of_a_scan_in_the_backward_pass():
    def step(total, x):
        return total + jnp.sqrt(x * total), None  # <- here

    def main():
        loss = jax.grad(lambda xs: lax.scan(step, 1.0, xs)[0])
        return jax.jit(loss)(jnp.ones(40).at[13].set(0))

    found(main, "nonfinite", "sqrt", "step 13", phase="backward")


@both_ways
def test_a_while_loop_that_diverges(wrap):
    def step(state):
        return state[0] + 1, state[1] * 10  # <- here

    def main():
        return wrap(lambda x: lax.while_loop(lambda s: s[0] < 60, step, (0, x))[1])(1.0)

    found(main, "nonfinite", "overflow", "step 38")


def test_the_branch_that_was_taken():
    def left(x):
        return jnp.log(x)

    def right(x):
        return jnp.sqrt(x)  # <- here

    found(lambda: jax.jit(lambda x: lax.cond(x > 0, left, right, x))(-1.0), "nonfinite", "sqrt")


@both_ways
def test_the_training_step_at_which_it_began(wrap):
    def loss(scale):
        return jnp.sqrt(scale)  # <- here

    def main():
        scale, gradient = jnp.float32(1.0), wrap(jax.grad(loss))
        for _ in range(9):
            scale -= 0.3 * gradient(scale)
        return scale

    [_] = alarms(recorded(main).diagnose())
    found(main, "nonfinite", "step 6", "negative")


@pytest.mark.parametrize("is_sticky", [True, False])
def test_a_step_far_from_both_ends_of_a_long_loop(is_sticky):
    @jax.jit
    def step(total, x):
        return total * is_sticky + 1 / x  # <- here

    def main():
        total = jnp.zeros(())
        for number in range(2000):
            result = step(total, float(number - 800)).block_until_ready()
            total = result if is_sticky else total

    found(main, "nonfinite", "step 800")


def test_a_nan_that_came_in_with_an_argument():
    loss = jax.jit(lambda w, batch: ((batch["x"] @ w) ** 2).mean())
    x = np.ones((4, 2), np.float32)
    x[2, 1] = np.nan

    def main():
        return loss(jnp.ones(2), {"x": x})  # <- here

    found(main, "nonfinite", "came in", "batch['x']", "[2, 1]")


def test_a_nan_that_an_earlier_line_made_for_an_argument():
    def main():
        features = jnp.log(jnp.array([1.0, -3.0]))  # <- here
        return jax.jit(lambda x: x.mean())(features + 1)

    found(main, "nonfinite", "log(-3)")


def test_a_matrix_that_is_not_positive_definite():
    @jax.jit
    def factor(covariance):
        return jnp.linalg.cholesky(covariance).sum()  # <- here

    found(lambda: factor(-jnp.eye(2)), "nonfinite", "cholesky", "positive definite")


def test_a_variance_of_one_element():
    @jax.jit
    def spread(x):
        return jnp.var(x, ddof=1) + 1  # <- here

    found(lambda: spread(jnp.ones(1)), "nonfinite", "var")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype):
    @jax.jit
    def energy(x):
        return (x * x).sum()  # <- here

    found(lambda: energy(jnp.full(3, jnp.finfo(dtype).max / 2, dtype)), "nonfinite", "overflow")


def test_double_precision_that_was_on_only_for_the_call():
    def main():
        with enable_x64(True):
            return jax.jit(lambda x: jnp.exp(x * 1e3))(jnp.array([0.5, 0.8]))  # <- here

    found(main, "nonfinite", "exp(800)")


def test_inside_flax_nnx():
    class Cosine(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(2, 3, rngs=nnx.Rngs(0))

        def __call__(self, x):
            y = self.linear(x)
            return y / jnp.linalg.norm(y, axis=-1, keepdims=True)  # <- here

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: m(x).sum())(model))

    def main():
        model = Cosine()
        optimizer = nnx.Optimizer(model, optax.sgd(0.0), wrt=nnx.Param)
        for x in (jnp.ones((1, 2)), jnp.ones((1, 2)), jnp.zeros((1, 2))):
            step(model, optimizer, x)

    found(main, "nonfinite", "step 2", "zero", phase="forward")


def test_inside_linen_with_optax():
    class Rooted(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.sqrt(nn.relu(nn.Dense(8)(x)) * x[0])  # <- here

    def main():
        model, optimizer, x = Rooted(), optax.adam(1e-2), jnp.ones(2)
        params = model.init(jax.random.key(0), x)

        @jax.jit
        def step(params, state, x):
            gradient = jax.grad(lambda p: model.apply(p, x).sum())(params)
            updates, state = optimizer.update(gradient, state)
            return optax.apply_updates(params, updates), state

        return step(params, optimizer.init(params), x.at[0].set(0))

    found(main, "nonfinite", "sqrt", phase="backward")


def test_inside_an_ode_that_diffrax_solves():
    def field(t, y, _):
        return jnp.log(0.55 - t) * y  # <- here

    @eqx.filter_jit
    def solve(y):
        return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Euler(), 0, 1, 0.1, y).ys

    found(lambda: solve(jnp.ones(2)), "nonfinite", "log", "negative")


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_inside_an_ode_that_stalls_odeint(phase):
    def field(y, _, rate):
        return -rate * jnp.sqrt(y)  # <- here

    def loss(start):
        return odeint(field, start, jnp.arange(2.0), 1.0, mxstep=50).sum()

    start = jnp.full(2, -1.0 if phase == "forward" else 0.0)
    finding = found(lambda: jax.jit(jax.grad(loss))(start), "nonfinite", "`sqrt`", phase=phase)
    assert "custom_vjp" not in finding.message


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_inside_a_shard_map(mesh, phase):
    @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    def loss(x):
        roots = jnp.sqrt(jnp.where(x < 9, x, 1.0))  # <- here
        return lax.pmean(lax.scan(lambda c, y: (c + y, None), x[0], roots)[0], "i")

    x = jnp.array([1.0, 2.0, 3.0, -4.0 if phase == "forward" else 0.0])
    found(lambda: jax.jit(jax.grad(loss))(x), "nonfinite", "sqrt", phase=phase)


@pytest.mark.parametrize(
    "through",
    [
        lambda f, x: f(x),
        lambda f, x: f((jnp.eye(3) @ x.T).T),
        lambda f, x: f(jnp.eye(2) @ x),
        lambda f, x: jax.jit(f)(x),
        lambda f, x: lax.map(f, x[None])[0],
    ],
)
def test_an_index_inside_a_shard_map_is_one_into_the_shard(mesh, through):
    def root(x):
        return jnp.sqrt(x)  # <- here

    mapped = jax.shard_map(
        lambda x: through(root, x), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")
    )
    x = jnp.ones((4, 3)).at[2, 2].set(-1)
    finding = found(lambda: jax.jit(mapped)(x), "nonfinite", "at [0, 2] on shard i=1 (1 of 12 ")
    assert finding.details["result"] == "f32[2,3], first bad at [0, 2] on shard i=1"


def test_a_shard_map_outside_jit_is_sent_to_jit_and_not_to_a_larger_budget(mesh):
    roots = jax.shard_map(lambda x: jnp.sqrt(x), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    [finding] = recorded(lambda: roots(-jnp.ones(2))).diagnose()
    assert (finding.kind, finding.severity) == ("nonfinite", "error")
    assert "jax.jit" in finding.remedy
    assert "max_bytes" not in str(finding)


def test_a_loop_inside_a_shard_map_is_opened_at_the_bad_step(mesh):
    @jax.shard_map(mesh=mesh, in_specs=jax.P(None, "i"), out_specs=jax.P(None, "i"))
    def roots(rows):
        return lax.map(lambda row: jnp.sqrt(row), rows)  # <- here

    finding = found(lambda: jax.jit(roots)(jnp.ones((5, 2)).at[3, 1].set(-1)), "nonfinite")
    nodes = finding.trace.graph.nodes
    assert nodes[finding.node].op == "sqrt"
    assert {nodes[n].op: step for n, step in finding.loop_steps.items()} == {"scan": 3}


def test_a_product_and_a_scalar_inside_a_shard_map_that_has_two_axes():
    def overflow(x):
        return jnp.full((3, 1), 1e30) @ x

    devices = np.array(jax.devices()[:2]).reshape(1, 2)
    mesh, spec = jax.sharding.Mesh(devices, ("i", "j")), jax.P("i", "j")
    x = jnp.array([[1, 1, 1e30, 1]])
    for f, place in [
        (overflow, "at [0, 0] on shard i=0, j=1 ("),
        (lambda x: jnp.log(2 - x.max())[None, None], "gave NaN on shard i=0, j=1 ("),
    ]:
        mapped = jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec)
        [finding] = [x for x in ji.inspect(mapped, x).diagnose() if x.kind == "nonfinite"]
        assert place in finding.message


@pytest.mark.parametrize(("dtype", "size"), [("float16", 1e3), ("float32", 1e30)])
def test_a_gradient_that_overflows_is_sent_to_float32_only_from_a_narrower_dtype(dtype, size):
    def loss(x, scale):
        return (x * scale * scale).sum()  # <- here

    x, scale = jnp.zeros(2, dtype), jnp.array(size, dtype)
    finding = found(lambda: jax.jit(jax.grad(loss))(x, scale), "nonfinite", phase="backward")
    assert ("in float32" in finding.remedy) == (dtype == "float16")


def test_the_path_runs_from_the_origin_to_the_output():
    program = ji.inspect(lambda x: jnp.cos(jnp.log(x)).sum() + jnp.sin(x).sum(), -jnp.ones(2))
    [finding] = program.diagnose()
    assert [program.graph.nodes[x].op for x in finding.path] == ["log", "cos", "reduce_sum", "add"]
    assert finding.details["operand 0"] == "x f32[2], -1"
    assert program.diagnose(jnp.ones(2)) == []


def test_a_nan_in_a_result_is_seen_without_a_replay():
    def main():
        return jax.jit(lambda x: {"loss": jnp.log(x)})(-1.0)  # <- here

    found(main, "nonfinite", "result['loss']", replay=False)


def test_a_donated_state_from_before_the_recording_is_followed():
    def shrink(state):
        return state - 1, jnp.log(state).sum()  # <- here

    made_before = jnp.full(2, 1.5)

    def main():
        step, state = jax.jit(shrink, donate_argnums=0), made_before
        for _ in range(4):
            state, _ = step(state)

    recording = recorded(main)
    [finding] = recording.diagnose()
    assert (finding.location.line, finding.step) == (marked_line(shrink), 2)
    assert (finding.count, finding.is_lower_bound) == (2, False)
    [finding] = recording.program("shrink").diagnose(jnp.full(2, -0.5))
    assert finding.location.line == marked_line(shrink)


def test_a_hunt_repeats_no_side_effect(capsys):
    calls = []

    @jax.jit
    def noisy(x):
        calls.append("traced")
        jax.debug.callback(calls.append, x)
        jax.debug.print("{}", x)
        return jnp.log(x)  # <- here

    found(lambda: noisy(-1.0), "nonfinite", "log")
    jax.effects_barrier()
    assert (len(calls), capsys.readouterr().out) == (2, "-1.0\n")


def test_a_nan_that_a_callback_returned():
    def host(x):
        return np.full_like(x, np.nan)

    @jax.jit
    def outer(x):
        y = jax.pure_callback(host, x, x)  # <- here
        return (y + x).sum()

    found(lambda: outer(jnp.ones(2)), "nonfinite", "callback host")


def test_a_nan_after_a_callback():
    @jax.jit
    def outer(x):
        y = jax.pure_callback(np.negative, x, x)
        return jnp.log(y).sum()  # <- here

    found(lambda: outer(jnp.ones(2)), "nonfinite", "log(-1)")


def viterbi(scores):
    start = jnp.array([0.0, -jnp.inf, -jnp.inf])
    moves = jnp.where(jnp.eye(3, k=1) + jnp.eye(3) > 0, 0.0, -jnp.inf)
    return lax.scan(lambda best, x: ((best[:, None] + moves).max(0) + x, best), start, scores)


HEALTHY = {
    "a mask as a result": lambda x: jnp.where(x > 1, x, -jnp.inf),
    "masked log-probabilities": lambda x: jax.nn.log_softmax(jnp.where(x > 1, x, -jnp.inf)),
    "padding with NaN": lambda x: jnp.pad(x, 2, constant_values=jnp.nan) * 2,
    "a masked logarithm": lambda x: jnp.where(x > 1, jnp.log(x - 1), 0.0),
    "nan_to_num": lambda x: jnp.nan_to_num(jnp.sqrt(x - 1)),
    "a running minimum": lambda x: lax.scan(lambda m, y: (jnp.minimum(m, y), m), jnp.inf, x),
    "a density outside its support": jax.scipy.stats.uniform.logpdf,
    "viterbi": lambda x: viterbi(jnp.outer(x, jnp.ones(3))),
    "a sigmoid that saturates": lambda x: 1 / (1 + jnp.exp(100 * x)),
    "a dead value": jax.grad(lambda x: (jnp.log(-x), x.sum())[1]),
    "a double where": jax.grad(
        lambda x: jnp.where(x > 1, jnp.sqrt(jnp.where(x > 1, x - 1, 1.0)), 0.0).sum()
    ),
    "entropy": jax.grad(lambda x: jax.scipy.special.xlogy(x - 0.5, x).sum()),
    "logsumexp with a mask": jax.grad(lambda x: jax.nn.logsumexp(x, where=x > 1)),
}


@both_ways
@pytest.mark.parametrize("name", HEALTHY)
def test_a_value_that_is_meant_or_masked_is_no_alarm(wrap, name, x):
    assert_silent(lambda: wrap(HEALTHY[name])(x))


@both_ways
def test_missing_data_is_no_alarm(wrap):
    data = np.array([1.0, np.nan, 3.0], np.float32)
    assert_silent(lambda: (wrap(jnp.nanmean)(data), wrap(lambda x: (x - jnp.nanmean(x)) * 2)(data)))


def test_a_result_that_later_code_masks_is_no_alarm():
    def main():
        rates = jax.vmap(lambda hits, tries: hits / tries)(jnp.arange(2.0), jnp.arange(2.0))
        return jnp.nanmean(rates)

    assert_silent(main)


def barrier(x):
    return (x - jnp.log(x)).sum()


@both_ways
@pytest.mark.parametrize("read", [float, lambda x: x], ids=["float", "array"])
def test_a_point_that_a_line_search_rejects_is_no_alarm(wrap, read):
    def main():
        objective, x, size = wrap(barrier), jnp.array([4.0, 3.0]), 16.0
        while True:
            trial = read(objective(x - size))
            if trial < 9:
                return trial
            size /= 2

    assert_silent(main)


def test_a_line_search_inside_a_library_is_known_by_its_points():
    evaluate = jax.jit(barrier)

    def objective(x):
        return float(evaluate(x))

    start, direction = np.array([4.0, 3.0]), np.array([-0.75, -0.6])
    assert_silent(lambda: [objective(start + size * direction) for size in (0, 16, 8, 4)])


def test_a_branch_on_the_counter_in_a_one_line_statement_excuses_no_nan():
    loss = jax.jit(lambda x: jnp.log(x))  # <- here

    def loop():
        for step in range(4): loss(-1.0 if step == 2 else 1.0)  # fmt: skip  # noqa: E701

    def now_and_then():
        for step in range(8):
            if step % 2 == 0: loss(abs(step - 4) - 1.0)  # fmt: skip  # noqa: E701

    found(loop, "nonfinite", "log(-1)", "step 2")
    found(now_and_then, "nonfinite", "log(-1)", "step 2")


def test_a_nan_that_ends_a_loop_is_no_trial():
    @jax.jit
    def loss(x):
        return jnp.log(x)  # <- here

    def main():
        for x in (2.0, 1.0, -1.0, 3.0):
            if jnp.isnan(loss(x)):
                break

    found(main, "nonfinite", "log(-1)", "step 2")


def test_a_nan_that_waits_in_a_replay_buffer_names_the_step_that_reads_it():
    def main():
        buffer, learn = jnp.ones(20), jax.jit(lambda buffer, row: 2 * buffer[row])
        for number in range(20):
            reward = jnp.log(np.float32(-1 if number == 9 else 1))  # <- here
            buffer = buffer.at[number].set(reward)
            learn(buffer, max(number - 4, 0))

    finding = recorded(main).diagnose()[0]
    assert (finding.location.line, finding.trace, finding.step) == (marked_line(main), None, None)
    assert finding.message.endswith("of `<lambda>` at step 13.")


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no mutable arrays")
def test_a_mutable_array_is_neither_read_nor_written_again(x):
    def bump(ref):
        ref[...] += 1
        return jnp.log(ref[...] - 3)  # <- here

    with ji.record() as recording:
        total = jax.new_ref(x)
        jax.jit(bump)(total)
    [finding] = recording.diagnose()
    assert (finding.location.line, "negative" in finding.message) == (marked_line(bump), True)
    assert (total[...] == x + 1).all()


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no mutable arrays")
def test_a_nan_is_followed_through_a_mutable_array_that_the_function_makes():
    def shrink(x):
        total = jax.new_ref(x)

        def step(_, carry):
            total[...] = jnp.log(total[...])  # <- here

        lax.fori_loop(0, 5, step, None)
        return total[...].sum()

    found(lambda: jax.jit(shrink)(jnp.full(3, 5.0)), "nonfinite", "negative input", "step 3")
    finding = found(lambda: shrink(jnp.full(3, 5.0)), "nonfinite", "negative input", "step 3")
    assert "None" not in finding.message


def test_the_step_of_a_scan_over_a_jitted_function_is_named():
    @jax.jit
    def step(x, _):
        return jnp.log(x), None  # <- here

    found(lambda: lax.scan(step, jnp.full(3, 5.0), length=5), "nonfinite", "step 3 of the scan")


def test_a_nan_from_an_exported_function_says_why_it_has_no_line_inside(x):
    exported = jax.export.export(jax.jit(lambda x: jnp.log(-1 - x**2)))(x)

    def main():
        return exported.call(x)  # <- here

    assert "Python function" in found(main, "nonfinite", "only StableHLO").remedy


def test_a_nan_that_one_of_several_loops_carries_on_is_reported_once():
    step = jax.jit(lambda x: (x / 2 + 1, x.sum()))

    def main():
        good, bad = jnp.ones(4), jnp.ones(4)
        for number in range(600):
            bad = jnp.tanh(step(bad)[0])
            good = jnp.tanh(step(good)[0])
            if number == 20:
                bad = jnp.log(-bad)  # <- here

    [finding] = [x for x in recorded(main).diagnose() if x.kind == "nonfinite"]
    assert (finding.severity, finding.location.line) == ("error", marked_line(main))


def test_the_padding_of_a_diffrax_solution_is_no_alarm():
    def main():
        term, saved = diffrax.ODETerm(lambda t, y, _: -y), diffrax.SaveAt(steps=True)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, 1.0, saveat=saved)

    assert_silent(main)


def test_a_donated_state_is_made_anew_from_the_steps_before():
    def shrink(state):
        return jnp.sqrt(state) - 1  # <- here

    def main():
        step, state = jax.jit(shrink, donate_argnums=0), jnp.full(2, 9.0)
        for _ in range(6):
            state = step(state)
        return state

    found(main, "nonfinite", "sqrt", "negative", "step 3", phase="forward")


def test_an_overflow_names_the_dtype_and_its_range():
    def main():
        return jnp.full(2, 300, jnp.float16) * 300  # <- here

    found(main, "nonfinite", "float16", "6.55e+04")


def test_the_log_of_zero_that_a_later_call_takes_as_a_logit():
    logits_of, choose = jax.jit(lambda p: jnp.log(p)), jax.jit(lambda x: jax.nn.softmax(x))
    assert_silent(lambda: choose(logits_of(jnp.array([0.0, 0.3, 0.7]))))


def test_zero_over_zero_on_the_unselected_side():
    def sinc(x):
        return jnp.where(x == 0, 1.0, jnp.sin(x) / x)  # <- here

    found(lambda: jax.grad(sinc)(0.0), "nonfinite", "div", "unselected", phase="backward")


def test_impossible_states_in_log_space():
    @jax.jit
    def forward(transitions):
        start = jnp.log(jnp.array([1.0, 0.0, 0.0]))
        return start, jax.nn.logsumexp(start[:, None] + transitions, axis=0)

    assert_silent(lambda: forward(np.where(np.eye(3), 0, -np.inf)))


def test_the_log_of_a_zero_in_the_data_is_still_reported():
    def spectrum(power):
        return jnp.log(power)  # <- here

    found(lambda: jax.jit(spectrum)(jnp.arange(3.0)), "nonfinite", "log", "zero")


def test_a_point_outside_a_distributions_support():
    @jax.jit
    def likelihood(width):
        return jax.scipy.stats.uniform.logpdf(jnp.array([0.3, 1.2]), 0, width).sum()  # <- here

    found(lambda: likelihood(1.0), "nonfinite", "logpdf", "support")
    search = recorded(lambda: max(float(likelihood(x)) for x in (1.0, 2.0, 3.0)))
    assert [x.severity for x in search.diagnose()] == ["note"]


def test_a_loss_that_is_nan_for_one_step_is_not_excused_by_its_softmax():
    def loss(w, mask):
        losses = jax.nn.logsumexp(jnp.ones((4, 3)) @ w, axis=1)
        return (losses * mask).sum() / mask.sum()  # <- here

    @jax.jit
    def step(w, mask):
        value, slope = jax.value_and_grad(loss)(w, mask)
        return w - 0.1 * slope, value

    def main():
        w, evaluate = jnp.ones((3, 2)), jax.jit(loss)
        for n in range(6):
            w, _ = step(w, np.full(4, n != 3))
            evaluate(w, np.full(4, True))

    assert found(main, "nonfinite", "step 3").severity == "error"


@pytest.mark.parametrize(
    "back", [np.asarray, lambda x: jnp.asarray(np.array(x))], ids=["host", "device"]
)
def test_a_runs_own_nan_that_comes_back_through_numpy_is_not_bad_data(back):
    x = np.random.default_rng(0).normal(size=(32, 8)).astype("float32")

    @jax.jit
    @jax.value_and_grad
    def error(p, x):
        return jnp.mean((jnp.tanh(x @ p["a"]) @ p["b"] + x @ p["b"] - x.sum(1)) ** 2)

    with ji.record() as recording:
        p = {"a": jnp.eye(8), "b": jnp.zeros(8)}
        for _ in range(60):
            slope = error(p, x)[1]
            p = {k: back(np.asarray(p[k]) - 1.5 * np.asarray(slope[k])) for k in p}

    cause, finding = recording.diagnose()
    assert (cause.kind, finding.kind) == ("divergence", "nonfinite")
    assert finding.severity == "error" and "jnp.mean" in finding.location.text
    assert "lower the step size" in finding.remedy


def test_bad_data_of_the_type_of_a_spoiled_state_is_reported_too():
    step = jax.jit(lambda w, scale: (w := w * jnp.sqrt(scale), w.sum()), donate_argnums=0)
    evaluate = jax.jit(lambda batch: batch.mean())

    def main():
        w, batch = jnp.ones((8, 4)), np.ones((8, 4), "float32")
        for number in range(20):
            w, _ = step(w, 9.5 - number)
        batch[3, 1] = np.nan
        evaluate(batch)

    made, given = [x for x in recorded(main).diagnose() if x.kind == "nonfinite"]
    assert made.step == 10 and "batch" in given.message


def test_a_bad_scalar_is_not_taken_for_a_spoiled_loss():
    step = jax.jit(lambda w, scale: (w := w * jnp.sqrt(scale), w.sum()), donate_argnums=0)
    soften = jax.jit(lambda logits, temperature: (logits / temperature).sum())

    def main():
        w = jnp.ones((8, 4))
        for number in range(20):
            w, _ = step(w, 9.5 - number)
        soften(jnp.ones(3), np.float32("nan"))

    made, given = [x for x in recorded(main).diagnose() if x.kind == "nonfinite"]
    assert made.step == 10 and "temperature" in given.message


def test_a_donated_state_that_comes_back_through_numpy_is_not_bad_data():
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, scale):
        w, mean = state
        return w - jax.grad(lambda w: jnp.sqrt((w**2).mean() * scale))(w), (mean + w) / 2  # <- here

    def main():
        state = jnp.ones(2**15), jnp.zeros(2**15)
        for number in range(60):
            w, mean = step(state, float(number != 14))
            state = jnp.array(jax.device_get(w)) if number % 3 == 2 else w, mean

    [finding] = [x for x in recorded(main).diagnose() if x.kind == "nonfinite"]
    assert finding.step == 14 and finding.location.text.endswith("# <- here")


@pytest.mark.parametrize(
    "is_valid",
    [lambda x: x > 0, lambda x: (x > 0).all(), lambda x: ~jnp.isnan(x) & (x < 9), jnp.isfinite],
    ids=["a comparison", "all", "logic", "isfinite"],
)
def test_a_check_that_answers_nan_with_nan_is_not_to_blame(is_valid):
    @jax.jit
    def mode(x):
        counts = jnp.sqrt(x)  # <- here
        return jnp.where(is_valid(counts), 1.0, jnp.nan).sum()

    found(lambda: mode(jnp.array([1.0, -4.0, 4.0])), "nonfinite", "sqrt(-4)")


def test_a_check_that_fails_on_a_number_is_to_blame_whatever_nan_lies_beside_it():
    @jax.jit
    def first(x):
        counts = jnp.sqrt(x)
        return jnp.where(counts > 0, 1.0, jnp.nan)[::2].sum()  # <- here

    found(lambda: first(jnp.array([0.0, -4.0, 1.0])), "nonfinite", "constant")


@pytest.mark.parametrize("donated", [(), (0,)])
def test_a_second_model_that_fails_for_another_cause_gets_its_own_finding(donated):
    def step(w, x):
        loss, slope = jax.value_and_grad(lambda w: jnp.sqrt(w * x).sum())(w)  # <- here
        return w - 1e-3 * slope, loss

    def main(step):
        for bad in (np.nan, -1.0):
            w = jnp.ones(3)
            for n in range(40):
                w, _ = step(w, np.array([1, 1, bad if n == 10 else 1], "float32"))

    recording = recorded(lambda: main(jax.jit(step, donate_argnums=donated)))
    assert [(x.severity, x.step) for x in recording.findings] == [("error", 50), ("warning", 10)]
    made, given = recording.diagnose()
    assert (made.step, made.location.line) == (50, marked_line(step))
    assert given.step == 10 and "came in with the argument `x`" in given.message
