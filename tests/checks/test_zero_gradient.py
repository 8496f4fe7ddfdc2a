import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import assert_silent, found, recorded
from flax import nnx
from jax import lax

import jaxinspect as ji

KIND = "zero-gradient"
X = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)
PARAMS = {"kernel": jnp.full(3, 0.3), "bias": jnp.array(0.5)}
WAYS = {
    "eager": jax.grad,
    "jit": lambda f: jax.jit(jax.value_and_grad(f)),
    "inner jit": lambda f: jax.grad(jax.jit(f)),
    "checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def staged_gradient(function, *args):
    """The check needs only the trace, and this spares the compile."""
    return lambda: jax.jit(jax.grad(function)).trace(*args)


@every_way
def test_rounding_is_blamed_and_the_leaf_is_named(way):
    def loss(params):
        steps = jnp.round(params["kernel"] * 8)  # <- here
        return ((X @ steps + params["bias"]) ** 2).mean()

    finding = found(lambda: way(loss)(PARAMS), KIND, "round", "params['kernel']", replay=False)
    assert "bias" not in finding.message
    assert finding.trace.graph.nodes[finding.node].location == finding.location


@pytest.mark.parametrize(
    ("block", "word"),
    [
        (jnp.floor, "floor"),
        (jnp.sign, "sign"),
        (jnp.argsort, "sort"),
        (jnp.argmin, "argmin"),
        (jnp.int32, "int32"),
        (jax.jit(jnp.ceil), "ceil"),
        (jnp.signbit, "bitcast"),
        (jnp.trunc, "piecewise"),
    ],
)
def test_each_flat_operation(block, word):
    def loss(w):
        return jnp.sum(1.0 * block(w))  # <- here

    found(staged_gradient(loss, X), KIND, word, "`w`")


def test_argmax_is_blamed_and_not_a_comparison_before_it():
    def loss(w):
        hidden = jnp.where(X @ w > 0, X @ w, 0.0)
        chosen = jnp.argmax(jax.nn.softmax(hidden), -1)  # <- here
        return (jax.nn.one_hot(chosen, 3) * X).sum()

    found(staged_gradient(loss, jnp.eye(3)), KIND, "argmax")


def test_a_threshold_in_a_scan_under_vmap():
    def loss(params):
        def step(level, x):
            fired = level > params["threshold"]  # <- here
            return level * params["decay"] + x - fired, level

        return jax.vmap(lambda row: lax.scan(step, 0.0, row)[1])(X).sum()

    found(staged_gradient(loss, {"threshold": 0.5, "decay": 0.9}), KIND, "threshold", "compar")


def test_the_predicate_of_a_cond():
    def loss(limit):
        return lax.cond(limit < 1, lambda: 1.0, lambda: 2.0)  # <- here

    found(staged_gradient(loss, 0.5), KIND, "limit", "<")


def test_a_comparison_that_python_branches_on():
    def loss(limit):
        if limit < 1:  # <- here
            return 1.0
        return 2.0

    found(lambda: jax.grad(loss)(0.5), KIND, "limit")


def test_a_sample_has_no_derivative_for_its_probability():
    def loss(logit):
        gate = jax.random.bernoulli(jax.random.key(0), jax.nn.sigmoid(logit))  # <- here
        return gate * 2.0

    found(staged_gradient(loss, 0.5), KIND, "bernoulli", "logit")


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_jacobian(jacobian):
    def look_up(table, position):
        return table[position.astype(int)]  # <- here

    found(lambda: jacobian(look_up, 1)(X, jnp.ones(2)), KIND, "position", "astype", "integer")


def test_a_straight_through_estimator_that_is_the_wrong_way_round():
    def loss(w):
        rounded = jnp.round(w)  # <- here
        return (rounded + lax.stop_gradient(w - rounded)).sum()

    found(staged_gradient(loss, X), KIND, "round")


@every_way
def test_a_forgotten_leaf_points_at_the_def(way):
    def loss(params):  # <- here
        return (X @ params["kernel"]).sum()

    found(lambda: way(loss)(PARAMS), KIND, "params['bias']", "unused", replay=False)


def test_the_def_is_found_past_decorators_and_a_lambda():
    @jax.jit
    def loss(params, x):  # <- here
        x + params["bias"]
        return (x @ params["kernel"]).sum()

    found(lambda: jax.grad(lambda params: loss(params, X))(PARAMS), KIND, "bias", "loss")


def test_the_same_array_in_two_arguments():
    def loss(old, new):  # <- here
        return old.sum()

    found(lambda: jax.grad(loss, argnums=1)(*[jnp.ones(2)] * 2), KIND, "`new`")


def test_an_equinox_layer_that_is_skipped():
    class Net(eqx.Module):
        first: eqx.nn.Linear
        second: eqx.nn.Linear

    def loss(model):  # <- here
        return model.first(model.first(X[0])).sum()

    net = Net(*[eqx.nn.Linear(3, 3, key=key) for key in jax.random.split(jax.random.key(0))])
    found(lambda: eqx.filter_jit(eqx.filter_grad(loss))(net), KIND, "model.second.weight")


def test_an_nnx_loss_that_reads_the_outer_model():
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    outer = nnx.clone(model)

    def loss(trained):  # <- here
        return outer(X).sum()

    found(lambda: nnx.grad(loss)(model), KIND, "trained.kernel")


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.remat])
def test_a_line_in_each_block_is_one_finding_though_remat_hands_the_weights_back(wrap):
    def block(layer, x):
        return x + jnp.round(layer(x))  # <- here

    def loss(layers):
        return functools.reduce(lambda x, layer: wrap(block)(layer, x), layers[1:], layers[0](X))

    layers = [nnx.Linear(3, 3, rngs=nnx.Rngs(n)) for n in range(4)]
    with ji.record() as recording:
        nnx.jit(nnx.grad(lambda layers: loss(layers).sum()))(layers)
    [finding] = recording.findings
    assert finding.location.text.endswith("# <- here") and "and 5 more" in finding.title


def test_a_linen_module_that_binarises():
    class Binary(nn.Module):
        @nn.compact
        def __call__(self, x):
            code = jnp.sign(nn.Dense(2, name="encoder")(x))  # <- here
            return nn.Dense(1)(code)

    variables = jax.eval_shape(Binary().init, jax.random.key(0), X)
    found(staged_gradient(lambda v: Binary().apply(v, X).sum(), variables), KIND, "encoder", "sign")


@jax.custom_vjp
def through(x):
    return jnp.round(x)


through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))

HEALTHY = {
    "frozen": lambda p: (X @ lax.stop_gradient(p["kernel"]) + p["bias"]).sum(),
    "frozen features": lambda p: (lax.stop_gradient(jnp.tanh(X @ p["kernel"])) * p["bias"]).sum(),
    "stopped labels": lambda p: lax.stop_gradient(jnp.round(p["kernel"])).sum() * p["bias"],
    "rule": lambda p: through(p["kernel"]).sum() + p["bias"],
    "dead at this point": lambda p: jax.nn.relu(-p["kernel"]).sum() + 0 * p["bias"],
    "another path": lambda p: (jnp.sign(p["kernel"]) * p["kernel"]).sum() + p["bias"],
    "chosen": lambda p: jnp.asarray(p["kernel"])[p["kernel"].argmax()] + jnp.asarray(p["bias"]),
    "one branch": lambda p: lax.cond(p["bias"] > 0, lambda: p["bias"], lambda: p["kernel"][0]),
    "late in a loop": lambda p: lax.fori_loop(
        0, 3, lambda _, c: (c[1], c[2], c[0]), (0.0, p["bias"], p["kernel"][0])
    )[0],
    "a slope": lambda p: jax.grad(lambda x: (jnp.sin(x * p["kernel"]) + p["bias"]).sum())(1.0),
}


@pytest.mark.parametrize("loss", HEALTHY.values(), ids=HEALTHY)
@pytest.mark.parametrize("way", ["eager", "inner jit"])
def test_healthy_losses(loss, way):
    assert_silent(lambda: WAYS[way](loss)(PARAMS))


def test_higher_derivatives_and_empty_blocks_of_a_jacobian():
    def main():
        jax.grad(jax.grad(jnp.abs))(1.0)
        jax.hessian(lambda x: 2 * x)(1.0)
        jax.jacrev(lambda t, y: -y, argnums=(0, 1))(0.0, 1.0)
        jax.grad(lambda _time, y: -y, argnums=(0, 1))(0.0, 1.0)
        jax.grad(lambda p: p["w"] * 2, allow_int=True)({"w": 1.0, "step": 3})

    assert_silent(main)


def test_a_rule_that_gives_none_does_not_make_its_operand_unused():
    @jax.custom_jvp
    def scaled(x, factor):
        return x * factor

    scaled.defjvps(lambda tangent, _result, _x, factor: tangent * factor, None)

    def forgetful(x, factor):  # <- here
        return scaled(x, 2.0)

    with ji.record() as recording:
        assert jax.grad(scaled, 1)(2.0, 3.0) == 0
    assert KIND not in [x.kind for x in recording.findings]
    found(lambda: jax.grad(forgetful, (0, 1))(2.0, 3.0), KIND, "`factor`", "unused", replay=False)


def test_two_losses_that_each_train_a_part():
    def main():
        jax.grad(lambda p: p["kernel"].sum())(PARAMS)
        jax.grad(lambda weights: weights["bias"] ** 2)(PARAMS)

    assert_silent(main)


def test_running_statistics_and_a_librarys_own_leaves():
    norm = nn.BatchNorm(use_running_average=False)
    variables = jax.eval_shape(norm.init, jax.random.key(0), X)
    layer = eqx.nn.BatchNorm(3, "batch", mode="ema")
    state = eqx.nn.State(layer)

    def normalised(model):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(X, state)[0].sum()

    def averaged(p):
        return p["bias"] ** 2, 0.9 * p["kernel"] + 0.1 * X.mean(0)

    def main():
        staged_gradient(lambda v: norm.apply(v, X, mutable=True)[0].sum(), variables)()
        eqx.filter_eval_shape(eqx.filter_grad(normalised), layer)
        jax.grad(averaged, has_aux=True)(PARAMS)
        staged_gradient(lambda x: optax.huber_loss(x).sum(), X)()

    assert_silent(main)


def test_no_tracer_is_held():
    with jax.checking_leaks(), ji.record() as recording:
        jax.jit(jax.grad(lambda w: jnp.floor(w).sum()))(X)
    assert [x.kind for x in recording.findings] == [KIND]


@every_way
def test_a_stop_gradient_that_leaves_no_gradient_at_all(way):
    def loss(params):
        prediction = lax.stop_gradient(X @ params["kernel"] + params["bias"])  # <- here
        return ((prediction - 1) ** 2).mean()

    found(lambda: way(loss)(PARAMS), KIND, "stop_gradient", "kernel", "bias")


def test_a_part_that_a_healthy_gradient_trains():
    def loss(p, is_training):
        return p["kernel"].sum() + (p["bias"] if is_training else 0)

    def actor_loss(weights):
        return weights["bias"] * lax.stop_gradient(weights["kernel"].sum())

    assert_silent(lambda: [jax.grad(loss)(PARAMS, x) for x in (True, False)])
    assert_silent(lambda: [jax.grad(loss)(PARAMS, False), jax.grad(actor_loss)(PARAMS)])


def test_a_part_that_another_gradient_only_reads():
    def loss(p):  # <- here
        return p["kernel"].sum()

    def main():
        jax.grad(lambda x, p: x * p["bias"])(1.0, PARAMS)
        for _ in range(5):
            jax.grad(loss)(PARAMS)

    found(main, KIND, "p['bias']")


def test_a_python_float_that_a_library_does_differentiate_is_not_called_skipped():
    def loss(params):
        return (params["scale"] * params["w"]).sum()

    params = {"scale": 2.0, "w": jnp.ones(3)}
    with ji.record() as recording:
        slopes = nnx.grad(loss)(params)
    assert slopes["scale"] == 3
    assert "python-float" not in [x.cause for x in recording.diagnose()]


def over_shards(function, *args):
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(*args)


THROUGH_SHARDS = {
    "given": (lambda a, b: over_shards(jnp.multiply, a, b), None),
    "closed over": (lambda a, b: over_shards(lambda a: a * b, a), None),
    "handed back": (lambda a, b: sum(over_shards(lambda *x: x, a, b)), None),
    "a target": (lambda a, b: a * over_shards(lambda b: jax.lax.stop_gradient(b) * 2, b), None),
    "unused inside": (lambda a, b: over_shards(lambda a, _: a * 2, a, b), "unused"),
    "unused outside": (lambda a, b: over_shards(jnp.sin, a), "unused"),
    "rounded": (lambda a, b: a * over_shards(jnp.round, b), "blocked"),
}


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(("function", "cause"), THROUGH_SHARDS.values(), ids=THROUGH_SHARDS)
def test_a_gradient_is_followed_through_a_shard_map(function, cause, wrap):
    def loss(params):
        return function(**params).sum()

    recording = recorded(lambda: wrap(jax.grad(loss))({"a": jnp.ones(2), "b": jnp.ones(2)}))
    causes = [
        (x.cause, "['b']" in x.title) for x in recording.findings if x.kind == "zero-gradient"
    ]
    assert causes == ([(cause, True)] if cause else [])
    assert "shard_map" in [x.kind for x in recording.traces]
