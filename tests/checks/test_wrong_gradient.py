from functools import partial
from itertools import chain, repeat

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diagnosing import assert_silent, found, recorded
from jax import lax

from jaxinspect._jax.shims import new_ref
from jaxinspect.checks import diagnosis
from jaxinspect.checks.wrong_gradient import WrongGradients
from jaxinspect.execute import allowance

KIND = "wrong-gradient"
UNCHECKED = "the derivative rules of"
X = jnp.array([-1.5, -0.4, 0.7, 1.3])


def with_vjp(function, backward):
    """`backward` takes the operands, then the cotangent."""
    ruled = jax.custom_vjp(function)
    ruled.defvjp(lambda *args: (ruled(*args), args), lambda args, g: backward(*args, g))
    return ruled


def with_jvp(function, slope):
    ruled = jax.custom_jvp(function)
    ruled.defjvp(lambda x, t: (ruled(*x), slope(*x) * t[0]))
    return ruled


def summed(f):
    return lambda x: jnp.sum(f(x))


def scanned(f):
    return lambda x: lax.scan(lambda total, row: (total + f(row), None), 0.0, x)[0]


WAYS = {
    "eager": lambda f: jax.grad(summed(f)),
    "jit": lambda f: jax.jit(jax.grad(summed(f))),
    "inner jit": lambda f: jax.grad(jax.jit(summed(f))),
    "inner vmap": lambda f: jax.grad(summed(jax.vmap(f))),
    "outer vmap": lambda f: jax.vmap(jax.grad(f)),
    "scan": lambda f: jax.jit(jax.value_and_grad(scanned(f))),
    "checkpoint": lambda f: jax.jit(jax.value_and_grad(jax.checkpoint(summed(f)))),
    "jacrev": jax.jacrev,
}


def swish(x):
    return x * jax.nn.sigmoid(x)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_a_missing_term_of_the_product_rule(way, mode):
    ruled = with_vjp(swish, lambda x, g: (g * jax.nn.sigmoid(x),))
    ruled = ruled if mode == "vjp" else with_jvp(swish, jax.nn.sigmoid)

    def model(x):
        return ruled(x)  # <- here

    finding = found(lambda: way(model)(X), KIND, "swish", f"custom_{mode}", "-1.5")
    assert "random input" not in finding.message


@pytest.mark.parametrize(
    ("backward", "word"),
    [
        (lambda x, g: (-g * jnp.cos(x),), "opposite sign"),
        (lambda x, g: (2 * g * jnp.cos(x),), "factor of 2"),
        (lambda x, _: (jnp.cos(x),), "ignores the incoming cotangent"),
        (lambda x, g: (g * jnp.cos(jnp.sin(x)),), "differ"),
        (lambda x, g: (np.asarray(g) * np.sin(np.asarray(x)),), "differ"),
    ],
)
def test_the_likely_cause_is_named(backward, word):
    wave = with_vjp(lambda x: jnp.sin(x), backward)

    def loss(x):
        return (wave(x) ** 2).sum()  # <- here

    found(lambda: jax.grad(loss)(X), KIND, word)


@pytest.mark.parametrize(
    "backward",
    [lambda a, b, g: (g * a, g * b), lambda a, b, g: (g * b, None)],
    ids=["swapped", "forgotten"],
)
def test_two_operands(backward):
    def scale(values, gain):
        return values * gain

    def loss(params):
        return with_vjp(scale, backward)(*params).sum()  # <- here

    found(lambda: jax.jit(jax.grad(loss))((X, X + 3)), KIND, "scale", ["values", "gain"])


def test_a_missing_transpose():
    def project(matrix, x):
        return matrix @ x

    def loss(x):
        ruled = with_vjp(project, lambda m, x, g: (jnp.outer(g, x), m @ g))
        return ruled(jnp.arange(16.0).reshape(4, 4), x).sum()  # <- here

    found(lambda: jax.grad(loss)(X), KIND, "project", "`x`")


def test_a_rule_that_is_wrong_for_one_sign_only():
    elu = with_jvp(lambda x: jnp.where(x > 0, x, jnp.expm1(x)), lambda x: jnp.where(x > 0, 1.0, x))

    def loss(x):
        return elu(x).sum()  # <- here

    found(lambda: jax.jit(jax.grad(loss))(X), KIND, "2 of 4")
    assert_silent(lambda: jax.jit(jax.grad(loss))(abs(X)))


def newton(a):
    return lax.while_loop(lambda x: abs(x * x - a) > 1e-6, lambda x: (x + a / x) / 2, 1.0)


def bisect(a):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        return tuple(
            jnp.where(middle**2 > a, jnp.array([ends[0], middle]), jnp.array([middle, ends[1]]))
        )

    return lax.fori_loop(0, 30, halve, (0.0, a + 1))[0]


@pytest.mark.parametrize("solve", [newton, bisect])
def test_an_implicit_rule_is_judged_by_what_the_solver_converges_to(solve):
    def main(factor):
        root = with_vjp(solve, lambda a, g: (factor * g / jnp.sqrt(a),))
        jax.jit(jax.grad(lambda a: root(a)))(2.0)  # <- here

    found(lambda: main(1.0), KIND, solve.__name__)
    assert_silent(lambda: main(0.5))


def test_forward_mode_with_a_static_argument():
    @partial(jax.custom_jvp, nondiff_argnums=(0,))
    def power(n, x):
        return x**n

    power.defjvp(lambda n, x, t: (power(n, *x), n * x[0] ** n * t[0]))

    def cubed(x):
        return power(3, x)  # <- here

    found(lambda: jax.jacfwd(cubed)(X), KIND, "power")


def test_a_python_number_as_the_operand():
    wave = with_jvp(lambda x: 2 * jnp.sin(x), jnp.cos)

    def loss(x):
        return wave(x)  # <- here

    found(lambda: jax.grad(loss)(0.5), KIND, "0.5")


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_a_formula_that_python_computes_by_itself(mode):
    def bump(x):
        cube = x**3
        return cube * jnp.exp(-x)

    def main(slope):
        ruled = (
            with_jvp(bump, slope) if mode == "jvp" else with_vjp(bump, lambda x, g: (g * slope(x),))
        )
        jax.grad(lambda x: ruled(x))(2.0)  # <- here

    found(lambda: main(lambda x: 3 * x**2 * jnp.exp(-x)), KIND, "bump", "x = 2")
    assert_silent(lambda: main(lambda x: (3 * x**2 - x**3) * jnp.exp(-x)))


def test_custom_gradient():
    @jax.custom_gradient
    def square(x):
        return x**2, lambda g: g * x

    def loss(x):
        return square(x).sum()  # <- here

    found(lambda: jax.grad(loss)(X), KIND, "square")


def test_an_equinox_rule():
    @eqx.filter_custom_vjp
    def square(x):
        return x**2

    square.def_fwd(lambda _perturbed, x: (x**2, None))
    square.def_bwd(lambda _saved, g, _perturbed, x: g * x)

    def loss(x):
        return square(x).sum()  # <- here

    found(lambda: eqx.filter_jit(eqx.filter_grad(loss))(X), KIND, "square")


def test_a_donated_operand_is_reached_by_a_replay():
    wave = with_jvp(lambda x: jnp.sin(x), jnp.sin)

    def loss(x):
        return wave(x).sum()  # <- here

    found(lambda: jax.jit(jax.grad(loss), donate_argnums=0)(X + 0), KIND, "At x[0] = -1.5")


HEALTHY = {
    "right": lambda: with_jvp(swish, jax.vmap(jax.grad(swish))),
    "reversal": lambda: with_vjp(lambda x: x, lambda _, g: (-0.3 * g,)),
    "clipped cotangent": lambda: with_vjp(
        lambda x: x**3, lambda x, g: (jnp.clip(3 * g * x**2, -1, 1),)
    ),
    "capped slope": lambda: with_jvp(lambda x: jnp.exp(x), lambda x: jnp.exp(jnp.minimum(x, 1))),
    "clipped operand": lambda: with_jvp(lambda x: jnp.exp(x), lambda x: jnp.exp(x.clip(-1, 1))),
    "8-bit cotangent": lambda: with_vjp(
        lambda x: x**3, lambda x, g: (3 * x**2 * g.astype("float8_e5m2").astype(x.dtype),)
    ),
    "scaled copy": lambda: with_vjp(lambda x: x * 1.0, lambda _, g: (0.1 * g,)),
    "damped": lambda: with_jvp(
        lambda x: jnp.log(x**2 / 99), lambda x: 2 * x / 99 / (x**2 / 99 + 1e-3)
    ),
    "spike": lambda: with_jvp(lambda x: 1.0 * (x > 0), lambda x: 1 / (1 + abs(x)) ** 2),
    "quantiser": lambda: with_vjp(lambda x: jnp.round(x * 4) * abs(x).max(), lambda _, g: (g,)),
    "scaled sign": lambda: with_jvp(lambda x: jnp.sign(x) * abs(x).mean(), lambda x: abs(x) < 1),
    "through a clip": lambda: with_vjp(lambda x: jnp.clip(x, -1, 1), lambda _, g: (g,)),
    "stable": lambda: with_jvp(
        lambda x: jnp.log(1 + jnp.exp(80 * x)), lambda x: 80 * jax.nn.sigmoid(80 * x)
    ),
    "kink": lambda: with_jvp(lambda x: abs(x - 0.7), lambda x: jnp.where(x >= 0.7, 1.0, -1.0)),
    "half precision": lambda: with_jvp(
        lambda x: jnp.sin(x.astype("bfloat16")).astype(x.dtype), jnp.cos
    ),
    "jax's own": lambda: lambda x: jax.nn.relu(x) + jnp.logaddexp(x, 0),
}


@pytest.mark.parametrize("make", HEALTHY.values(), ids=HEALTHY)
@pytest.mark.parametrize("way", ["eager", "jit"])
def test_healthy_rules(make, way):
    assert_silent(lambda: WAYS[way](make())(X))


def test_work_that_python_or_numpy_does_unheard():
    mixed = with_vjp(
        lambda x: jnp.sin(x) * (x + 1), lambda x, g: (g * (jnp.cos(x) * (x + 1) + jnp.sin(x)),)
    )
    hosted = with_vjp(lambda x: x * np.exp(np.asarray(x)), lambda x, g: (g * (1 + x) * jnp.exp(x),))
    pulled = with_vjp(lambda x: jnp.sin(x), lambda x, g: (np.asarray(g) * np.cos(np.asarray(x)),))

    def main():
        jax.grad(mixed)(0.7)
        jax.grad(summed(hosted))(X)
        jax.grad(summed(pulled))(X)
        jax.jvp(with_jvp(lambda x: jnp.exp(x), lambda x: 2.718281828**x), (0.5,), (1.0,))

    assert_silent(main)


def test_an_operand_that_is_not_differentiated_needs_no_rule():
    error = with_vjp(lambda x, y: (x - y) ** 2, lambda x, y, g: (2 * g * (x - y), None))
    assert_silent(lambda: jax.jit(jax.grad(lambda x, y: error(x, y).sum()))(X, X + 1))


def test_a_rule_for_symmetric_matrices():
    def size(a):
        return jnp.log(jnp.diag(lax.linalg.cholesky(a, symmetrize_input=False))).sum()

    ruled = with_vjp(size, lambda a, g: (g * jnp.linalg.inv(a) / 2,))
    assert_silent(lambda: jax.grad(ruled)(jnp.array([[2.0, 0.5], [0.5, 1.0]])))


@pytest.mark.parametrize("way", ["eager", "jit", "scan"])
def test_neither_the_function_nor_its_rule_runs_again(way):
    def run():
        calls = []
        ruled = with_vjp(
            lambda x: calls.append("function") or x**2,
            lambda x, g: calls.append("rule") or (g * x,),
        )
        return calls, WAYS[way](ruled)(X)

    plain, watched = run(), []
    recording = recorded(lambda: watched.extend(run()))
    assert KIND in [x.kind for x in recording.diagnose()]
    assert watched[0] == plain[0]
    np.testing.assert_equal(*(jax.device_get(x[1]) for x in (watched, plain)))


def test_a_callback_is_not_called_again_and_gets_a_note():
    calls = []

    def outside(x):
        return jax.pure_callback(lambda x: calls.append(1) or np.sin(x), x, x)

    recording = assert_silent(
        lambda: jax.jit(jax.value_and_grad(summed(with_jvp(outside, jnp.cos))))(X)
    )
    assert calls == [1]
    assert [x.severity for x in recording.diagnose() if x.kind == KIND] == ["note"]


def test_a_smooth_rule_for_a_function_of_straight_pieces():
    floor = with_jvp(lambda x: jnp.maximum(x, 0), lambda x: jax.nn.sigmoid(2 * x))
    assert_silent(lambda: jax.grad(lambda x: floor(x).sum())(X))


def test_a_rule_is_judged_without_the_rounding_of_an_accelerators_products(monkeypatch):
    product = jax.lax.dot_general_p.bind

    def rounding(*operands, precision, **params):
        if precision is None:
            operands = [jax.lax.reduce_precision(x, 8, 7) for x in operands]
        return product(*operands, precision=precision, **params)

    def kinds(factor, seed):
        x, mixing = jax.random.normal(jax.random.key(seed), (2, 16, 16))
        layer = jax.custom_vjp(lambda x: jax.lax.dot(x, mixing))
        layer.defvjp(
            lambda x: (layer(x), None), lambda _, dy: (factor * jax.lax.dot(dy, mixing.T),)
        )
        recording = recorded(lambda: jax.jit(jax.grad(lambda x: layer(x).sum()))(x))
        with monkeypatch.context() as patch:
            patch.setattr(jax.lax.dot_general_p, "bind", rounding)
            return [x.kind for x in recording.diagnose() if x.kind == "wrong-gradient"]

    assert [kinds(1, seed) for seed in range(4)] == [[]] * 4
    assert [kinds(1.1, seed) for seed in range(4)] == [["wrong-gradient"]] * 4


MATRIX = jnp.array([[3.0, 1.0], [-0.5, 2.0]])


def test_an_implicit_rule_that_solves_with_the_wrong_matrix():
    solve = with_vjp(
        lambda b: jnp.linalg.solve(MATRIX, b), lambda _, g: (jnp.linalg.solve(MATRIX, g),)
    )

    def loss(b):
        return jnp.sin(solve(b)).sum()  # <- here

    found(lambda: jax.jit(jax.grad(loss))(X[:2]), KIND, "`b`")


def test_a_wrong_rule_that_indexes_its_cotangent():
    order = jnp.array([1, 2, 3, 0])
    shuffle = with_vjp(lambda x: x[order] * 2, lambda _, g: (g[order] * 2,))

    def loss(x):
        return jnp.sin(shuffle(x)).sum()  # <- here

    found(lambda: jax.jit(jax.grad(loss))(X), KIND, "`x`")


def test_a_wrong_rule_in_bfloat16():
    cube = with_vjp(lambda x: x**3, lambda x, g: (2 * x**2 * g.astype("bfloat16"),))

    def loss(x):
        return cube(x).sum()  # <- here

    found(lambda: jax.jit(jax.grad(loss))(X), KIND, "constant factor")


def test_a_rule_with_a_matrix_of_its_own_is_a_note():
    feedback = jnp.array([[0.3, -0.2], [0.1, 0.7]])
    layer = with_vjp(lambda x: x @ MATRIX, lambda _, g: (g @ feedback,))
    [finding] = recorded(lambda: jax.jit(jax.grad(summed(layer)))(X[:2])).diagnose()
    assert (finding.kind, finding.severity) == (KIND, "note")


def cross_entropy(sign=-1):
    """Its rule holds only for labels that sum to one."""

    def backward(logits, labels, g):
        return g[:, None] * (jax.nn.softmax(logits) + sign * labels), None

    return with_vjp(lambda logits, labels: -(labels * jax.nn.log_softmax(logits)).sum(-1), backward)


def train_donated(loss):
    @partial(jax.jit, donate_argnums=0)
    def step(logits, labels):
        return logits - jax.grad(lambda x: loss(x, labels).sum())(logits)  # <- here

    logits = jax.random.normal(jax.random.key(0), (8, 200))
    for _ in range(5):
        logits = step(logits, np.eye(8, 200, dtype="float32"))


def test_a_rule_that_relies_on_its_operands_gets_no_alarm_in_a_donated_step():
    recording = assert_silent(lambda: train_donated(cross_entropy()))
    assert not recording.diagnose() and UNCHECKED not in recording.unchecked


def test_a_wrong_term_that_touches_only_the_labels():
    [finding] = recorded(lambda: train_donated(cross_entropy(sign=1))).diagnose()
    assert (finding.kind, finding.severity) == (KIND, "error")


def severities(function, x=X, compose=jax.jit):
    recording = recorded(lambda: compose(jax.grad(summed(function)))(x))
    return [x.severity for x in recording.diagnose()], recording.unchecked.get(UNCHECKED, 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("slope", "expected"), [(jnp.cos, []), (jnp.sin, ["error"])])
def test_a_rule_in_half_precision(dtype, slope, expected):
    assert severities(with_jvp(lambda x: jnp.sin(x), slope), X.astype(dtype)) == (expected, 0)


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, jax.vmap])
def test_a_function_that_is_given_straight_to_a_transformation(transform):
    assert severities(transform(with_jvp(lambda x: jnp.sin(x), jnp.sin))) == (["error"], 0)


def test_a_rule_is_checked_however_often_others_were_called_before():
    right, wrong = with_jvp(lambda x: x * x, lambda x: 2 * x), with_jvp(lambda x: x**3, jnp.sin)

    def function(x):
        return sum(right(jnp.tile(x, n)).mean() for n in range(1, 70)) + wrong(x)

    assert "error" in severities(function)[0]


def test_weights_that_a_cast_quantises_get_no_alarm_and_are_counted():
    def quantised(x, w):
        scale = abs(w).max() / 7
        return x @ (w / scale).astype("int8").astype(x.dtype) * scale

    product = with_vjp(quantised, lambda x, w, g: (w @ g, jnp.outer(x, g)))
    assert severities(lambda x: product(x, jnp.outer(x, x**2 + 0.3))) == ([], 1)


def test_a_rule_that_is_traced_again_in_a_scan_is_tried_at_its_own_operand():
    ruled = with_jvp(lambda x: 0.5 * x * jnp.tanh(0.8 * x), lambda x: 0.3 * jnp.tanh(0.8 * x))
    assert severities(partial(lax.map, ruled)) == (["error"], 0)


def test_few_bits_in_one_operands_rule_do_not_excuse_anothers():
    def backward(x, w, g):
        return g @ w, x.astype("float8_e4m3fn").astype(x.dtype).T @ g

    product, w = with_vjp(lambda x, w: x @ w, backward), jnp.outer(X, X**2) / 9
    assert severities(lambda x: product(99 * jnp.stack([x, -(x**2)]), w + x / 99)) == (["error"], 0)


def sharded(function, devices=1, check_vma=False):
    mesh = jax.make_mesh((devices,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(
        function, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=check_vma
    )


def row_by_row(loss):
    return lambda *arrays: lax.map(lambda rows: loss(*(x[None] for x in rows))[0], arrays)


@pytest.mark.parametrize("inner", [lambda f: f, row_by_row], ids=["whole", "scan"])
@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize(("sign", "expected"), [(-1, []), (1, ["error"])])
def test_a_rule_in_a_shard_map_is_tried_at_a_shards_operands(inner, check_vma, sign, expected):
    recording = recorded(lambda: train_donated(sharded(inner(cross_entropy(sign)), 2, check_vma)))
    assert [x.severity for x in recording.diagnose()] == expected
    assert UNCHECKED not in recording.unchecked


@jax.jit
def jitted_cross_entropy(logits, labels):
    return -((2 * labels) * jax.nn.log_softmax(logits)).sum(-1) / 2


def cross_entropy_in(mode, label_term):
    def slope(logits, labels):
        return jax.nn.softmax(logits) - label_term * labels

    if mode == "vjp":
        return with_vjp(jitted_cross_entropy, lambda *x: (x[2][..., None] * slope(*x[:2]), None))
    ruled = jax.custom_jvp(lambda *x: jitted_cross_entropy(*x))
    push = jax.jit(lambda logits, labels, tangent: (slope(logits, labels) * tangent).sum(-1))
    ruled.defjvp(lambda x, t: (ruled(*x), push(*x, t[0])))
    return ruled


SPLITS = {
    "whole": lambda f: f,
    "fixed labels": lambda f: lambda logits, labels: lax.map(lambda x: f(x, labels[0]), logits),
    "fixed logits": lambda f: lambda logits, labels: lax.map(lambda y: f(logits[0], y), labels),
}


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("mode", ["jvp", "vjp"])
@pytest.mark.parametrize(("label_term", "expected"), [(1, []), (0, ["error"])])
def test_a_jitted_function_that_a_scan_splits(split, mode, label_term, expected):
    recording = recorded(lambda: train_donated(split(cross_entropy_in(mode, label_term))))
    assert [x.severity for x in recording.diagnose() if x.kind == KIND] == expected
    assert UNCHECKED not in recording.unchecked


def test_operands_are_not_mixed_up_when_a_scan_hoists_a_constant_of_their_type():
    def smoothed(labels):
        return 0.9 * labels + jnp.full(labels.shape, 0.1 / 200)

    loss = with_vjp(
        lambda logits, labels: -(smoothed(labels) * jax.nn.log_softmax(logits)).sum(-1),
        lambda logits, labels, g: (g[:, None] * (jax.nn.softmax(logits) - smoothed(labels)), None),
    )
    recording = recorded(lambda: train_donated(row_by_row(loss)))
    assert not recording.diagnose() and UNCHECKED not in recording.unchecked


OUT_OF_REACH = {
    "collective": lambda: sharded(
        with_vjp(lambda x: lax.psum(x * x, "d"), lambda x, g: (2 * x * g,))
    ),
    "index": lambda: sharded(
        with_vjp(lambda x: x * x, lambda x, g: (2 * x * g + lax.axis_index("d"),))
    ),
    "shard_map": lambda: with_vjp(
        lambda x: sharded(jnp.sin)(x) * x, lambda x, g: (g * (jnp.sin(x) + x * jnp.cos(x)),)
    ),
    "complex": lambda: lambda x: abs(with_jvp(lambda z: z * z, lambda z: 2 * z)(x + 1j)),
    "large": lambda: lambda x: with_jvp(lambda y: y * y, lambda y: 2 * y)(jnp.tile(x, 2**21)),
}


@pytest.mark.parametrize("compose", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("make", OUT_OF_REACH.values(), ids=OUT_OF_REACH)
def test_a_rule_that_cannot_be_compared_is_counted(make, compose):
    assert severities(make(), compose=compose) == ([], 1)


def test_a_rule_that_is_wrong_only_at_random_operands_is_a_note():
    wrong = jax.grad(summed(with_jvp(lambda x: jnp.sin(x), jnp.sin)))
    [finding] = recorded(lambda: jax.make_jaxpr(wrong)(X)).diagnose()
    assert finding.severity == "note" and "the random input" in finding.message


def test_a_mutable_array_in_a_rule_outside_jit():
    def through_a_reference(x):
        return new_ref(x)[...] ** 2

    assert severities(with_jvp(through_a_reference, lambda x: 2 * x), compose=lambda f: f) == (
        [],
        1,
    )


def test_time_that_runs_out_within_a_point_gives_no_verdict(monkeypatch):
    monkeypatch.setattr(diagnosis, "CHECKS", (WrongGradients,))
    recording = recorded(lambda: jax.grad(summed(with_jvp(lambda x: jnp.sin(x), jnp.sin)))(X))
    answers = chain([False] * 3, repeat(True))
    monkeypatch.setattr(allowance, "is_spent", answers.__next__)
    assert KIND not in [x.kind for x in recording.diagnose()]
    assert recording.unchecked[UNCHECKED] == 1
