import gc
import types
import weakref
from dataclasses import dataclass
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import assert_silent, recorded
from faults import faulty, healthy
from flax import nnx
from jax import lax

import jaxinspect as ji

stale = partial(faulty, "stale-value")
X = jnp.ones(3)
settings = types.ModuleType("settings")


@stale("`rate`", "0.1", "0.05")
def test_a_closure_cell_that_changes_after_many_hits():
    rate = 0.1
    step = jax.jit(lambda x: x * rate)
    for turn in range(40):
        step(X)  # <- here
        if turn == 30:
            rate /= 2


@stale("config['optimiser']['rate']")
def test_a_dict_entry_read_by_a_helper():
    config = {"optimiser": {"rate": 0.1}, "name": "a"}

    def update(x, options):
        rate = options.get("rate")
        return x * rate

    step = jax.jit(lambda x: update(x, config["optimiser"]))
    step(X)
    config["optimiser"]["rate"] = 0.2
    step(X)  # <- here


@stale("settings.mode", "'sum'", "'max'")
def test_a_module_setting_that_chooses_a_branch():
    settings.mode = "sum"

    @jax.jit
    def pool(x):
        if settings.mode == "sum":
            return x.sum()
        return x.max()

    pool(X)
    settings.mode = "max"
    pool(X)  # <- here


@stale("`mask`", "NumPy")
def test_a_numpy_array_changed_in_place():
    mask = np.ones(3001, np.float32)[1:]  # JAX 0.12 shares an aligned array, and sees the change.
    apply = jax.jit(lambda x: (x * mask).sum())
    first = apply(1.0) + 0 * apply(1.0)
    mask[7] = 0
    assert apply(1.0) == first  # <- here


@stale("params['w']")
def test_parameters_that_are_closed_over():
    params = {"w": jnp.ones(3)}
    predict = jax.jit(lambda x: x @ params["w"])
    predict(X)
    params = jax.tree.map(lambda w: w / 2, params)
    predict(X)  # <- here


@stale("self.gain")
def test_a_bound_method_through_a_property():
    class Amplifier:
        def __init__(self):
            self.gain = 1.0
            self.run = jax.jit(self._run)

        @property
        def factor(self):
            return 10**self.gain

        def _run(self, x):
            return x * self.factor

    amplifier = Amplifier()
    amplifier.run(X)
    amplifier.gain = 2.0
    amplifier.run(X)  # <- here


@stale("options.depth")
def test_a_static_dataclass_hashed_by_identity():
    @dataclass(eq=False, slots=True)
    class Options:
        depth: int

    @partial(jax.jit, static_argnames="options")
    def run(x, options):
        for _ in range(options.depth):
            x = x * 2
        return x

    options = Options(1)
    run(X, options=options)
    options.depth = 2
    run(X, options=options)  # <- here


@stale("`terms`")
def test_a_list_that_grows():
    terms = [jnp.sin]
    total = jax.jit(lambda x: sum(term(x) for term in terms))
    total(X), total(X)
    terms.append(jnp.cos)
    total(X)  # <- here


@stale("`activation`", "tanh", "relu")
def test_a_function_that_is_replaced():
    activation = jnp.tanh
    layer = jax.jit(lambda x: activation(x))
    layer(X)
    activation = jax.nn.relu
    layer(X)  # <- here


@stale("optimiser")
def test_an_optax_optimiser_that_is_replaced():
    optimiser = optax.sgd(0.1)
    state = optimiser.init(X)
    step = jax.jit(lambda x: optimiser.update(x, state)[0])
    step(X)
    optimiser = optax.sgd(0.01)
    step(X)  # <- here


@stale("model.kernel")
def test_an_nnx_model_that_is_closed_over():
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    predict = jax.jit(lambda x: model(x))
    predict(X)
    model.kernel[...] += 1
    predict(X)  # <- here


@stale("`scale`")
def test_a_value_read_by_an_equinox_module():
    scale = 1.0

    class Net(eqx.Module):
        weight: jax.Array

        def __call__(self, x):
            return self.weight * x * scale

    predict = eqx.filter_jit(lambda model, x: jax.vmap(model)(x))
    predict(Net(X), X)
    scale = 2.0
    predict(Net(X), X)  # <- here


@stale("`scale`")
def test_a_value_read_by_a_linen_module():
    scale = 1.0

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x * scale

    predict = jax.jit(Net().apply)
    predict({}, X)
    scale = 2.0
    predict({}, X)  # <- here


@stale("`decay`")
def test_a_jitted_loss_under_an_eager_gradient():
    decay = 0.1
    loss = jax.jit(lambda w: decay * (w**2).sum())
    jax.grad(loss)(X)
    decay = 0.0
    jax.grad(loss)(X)  # <- here


@stale("`decay`")
def test_a_gradient_that_is_jitted():
    decay = 0.1

    def loss(w):
        return decay * (w**2).sum()

    @jax.jit
    def step(w):
        return w - jax.grad(loss)(w)

    step(X)
    decay = 0.0
    step(X)  # <- here


@stale("`dt`")
def test_the_body_of_a_scan_outside_jit():
    dt = 0.1

    def body(x, _):
        return x + dt, None

    first = lax.scan(body, X, length=2)[0]
    dt = 0.2
    second = lax.scan(body, X, length=2)[0]  # <- here
    assert (first == second).all()


@stale("np.random.normal", "once")
def test_numpy_randomness():
    noisy = jax.jit(lambda x: x + np.random.normal(size=3))
    noisy(X)
    noisy(X)  # <- here


@healthy
def test_counters_and_logs():
    class Model:
        def __init__(self):
            self.gain, self.calls, self.log, self.name = 2.0, 0, [], "a"

        @partial(jax.jit, static_argnums=0)
        def run(self, x):
            self.calls += 1
            label = f"{self.name} {epoch}"
            self.log.append(label)
            if epoch > 5:
                print("late", epoch)
            return x * self.gain

    model = Model()
    for epoch in range(4):
        model.run(X[: 1 + epoch % 2])
        model.name += "a"
        model.calls += 1


@healthy
def test_a_branch_that_is_not_taken_and_a_key_that_is_not_read():
    config = {"noise": 0.1, "scale": 2.0, "epoch": 0}

    @partial(jax.jit, static_argnums=1)
    def apply(x, train):
        if not train:
            return x * config["scale"]
        return x + config["noise"]

    apply(X, False)
    config.update(noise=0.2, epoch=1)
    apply(X, False), apply(X, True), apply(X, False)


@healthy
def test_values_that_a_callback_reads_anew():
    offset = 1.0

    def host(x):
        return np.asarray(x + offset)

    apply = jax.jit(lambda x: jax.pure_callback(host, x, x))
    first = apply(X).block_until_ready()
    offset = 2.0
    assert (apply(X) != first).all()


@healthy
def test_values_that_are_made_again_alike():
    weights, scale, optimiser = jnp.ones(3), 0.5, optax.sgd(0.1)
    apply = jax.jit(lambda x: optimiser.update(x * weights * scale, optimiser.init(x))[0])
    apply(X)
    weights, scale, optimiser = jnp.ones(3), 1 / 2, optax.sgd(0.1)
    apply(X), apply(X)


@healthy
def test_an_argument_that_shadows_a_variable_and_a_memo():
    params, tables = X, {}

    @jax.jit
    def step(params):
        if params.shape not in tables:
            tables[params.shape] = np.ones(params.shape)
        return params * tables[params.shape] * 2

    for _ in range(3):
        params = step(params)
        step(params[:2])


@healthy
def test_seeded_constants_and_a_reference():
    @jax.jit
    def project(x):
        np.random.seed(0)
        return x @ np.random.normal(size=3) + np.random.default_rng(0).normal()

    project(X), project(X)


def test_a_function_traced_in_an_earlier_recording():
    names = {"rate": 0.1}
    step = jax.jit(lambda x: jnp.multiply(x, 1 - names["rate"]))
    recorded(lambda: step(X))
    assert not recorded(lambda: step(X)).findings
    names["rate"] = 0.2
    (finding,) = recorded(lambda: step(X)).findings
    assert "from 0.1 to 0.2" in finding.message


@pytest.mark.parametrize(("old", "new"), [(0.1, 0.3), (2, 3), (X, X * 2)])
def test_a_function_traced_before_any_recording(old, new):
    rate = old
    steps = [jax.jit(lambda x: jnp.sin(x) * rate + 1) for _ in range(2)]
    steps[0](X), steps[1](X)
    assert not recorded(lambda: steps[0](X)).findings
    rate = new
    (finding,) = recorded(lambda: steps[1](X)).findings
    assert "`rate` changed from" in finding.message


def test_watching_keeps_no_object_alive():
    class Model:
        def __init__(self):
            self.gain, self.run = 1.0, jax.jit(lambda x: x * self.gain)

    model = Model()
    with ji.record(max_bytes=0):
        model.run(X), model.run(X)
    reference, model = weakref.ref(model), None
    gc.collect()
    assert reference() is None


@stale("self.count", "once")
def test_a_counter_that_reaches_the_result():
    class Ticket:
        count = 0

        def draw(self):
            self.count += 1
            return self.count

    draw = jax.jit(Ticket().draw)
    draw()
    draw()  # <- here


@stale("`batches`", "once")
def test_an_iterator():
    batches = iter([X, X * 2])
    step = jax.jit(lambda w: w * next(batches))
    step(X)
    step(X)  # <- here


@stale("options.decay")
def test_an_object_that_is_passed_through_grad():
    options, state = types.SimpleNamespace(decay=0.1, epoch=0), {"traces": 0, "rate": 0.1}

    def loss(w, given):
        return given.decay * (w**2).sum()

    @jax.jit
    def step(w):
        state["traces"] += 1
        return w - state["rate"] * jax.grad(loss)(w, options)

    step(X)
    options.epoch += 1
    step(X)
    options.decay = 0.2
    step(X)  # <- here


@stale("`decay`")
def test_an_nnx_step_that_returns_nothing():
    decay, model = 0.1, nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimiser):
        gradient = nnx.grad(lambda m: decay * m(X).sum())(model)
        optimiser.update(model, gradient)

    step(model, optimiser), step(model, optimiser)
    decay = 0.2
    step(model, optimiser)  # <- here


@healthy
def test_a_logging_method_and_an_array_that_only_lends_its_type():
    class Model:
        gain = 2.0

        def log(self, text):
            return text

        def run(self, x):
            self.log(f"epoch {epoch}")
            return x * self.gain + jnp.zeros_like(state) + state.shape[0] + len(state)

    run, state = jax.jit(Model().run), X
    for epoch in range(3):  # noqa: B007
        state = run(state)


@healthy
def test_an_array_that_is_only_asked_for_its_type():
    weights = jnp.ones(3)
    nudge = jax.jit(lambda x: x * jnp.finfo(weights).eps + jnp.shape(weights)[0])
    for _ in range(3):
        weights = weights + nudge(1.0)


@stale("weights")
def test_an_array_that_is_asked_for_its_type_and_read_too():
    weights = jnp.ones(3)
    nudge = jax.jit(lambda x: float(np.asarray(weights)[0]) + x * jnp.finfo(weights).eps)
    for _ in range(3):
        weights = weights + nudge(1.0)  # <- here


@stale("layers[1].gain")
def test_objects_that_a_loop_unpacks():
    layers = [types.SimpleNamespace(gain=1.0, name=name) for name in "ab"]

    @jax.jit
    def run(x):
        for depth, layer in enumerate(layers):
            gain, shift = layer.gain, depth
            x = x * gain + shift
        return x

    run(X)
    layers[0].name = "c"
    run(X)
    layers[1].gain = 2.0
    run(X)  # <- here


@healthy
def test_a_cache_that_is_cleared():
    rate = 1.0
    step = jax.jit(lambda x: x * rate)
    step(X), step(X)
    rate = 2.0
    step.clear_cache()
    assert step(X)[0] == step(X)[0] == 2


@healthy
def test_an_optional_argument_and_a_callback_under_another_name():
    bias = 1.0

    def host(x):
        return np.asarray(x * bias)

    @jax.jit
    def run(x, mask=None):
        if mask is not None:
            x = x + bias * mask
        function = partial(host)
        return jax.pure_callback(function, x, x)

    run(X).block_until_ready()
    bias = 2.0
    run(X)


def test_a_recursion_over_a_cyclic_structure_is_followed_only_so_far(x):
    class Link:
        def __init__(self):
            self.scale, self.neighbours = 2.0, [self, self]

    def visit(link, y, depth):
        for neighbour in link.neighbours[:depth]:
            y = visit(neighbour, y, depth - 1)
        return y * link.scale

    root = Link()
    step = jax.jit(lambda y: visit(root, y, 2))
    assert_silent(lambda: (step(x), step(x)))


@stale("config['rate']", "0.1", "0.01")
def test_a_step_that_was_compiled_ahead_of_time():
    config = {"rate": 0.1}
    step = jax.jit(lambda x, power: x - config["rate"] * x**power, static_argnums=1)
    compiled, x = step.lower(X, 2).compile(), X
    for turn in range(40):
        x = compiled(x)  # <- here
        if turn == 30:
            config["rate"] = 0.01


def test_executables_for_each_of_several_settings_are_frozen_on_purpose():
    def main():
        config, variants = {}, []
        for rate in (0.1, 0.2, 0.3):
            config["rate"] = rate
            variants.append(jax.jit(lambda x: x * config["rate"]).lower(X).compile())
            variants[-1](X)
        return [variant(X) for variant in variants]

    assert_silent(main)


def weights():
    return {"w": jnp.ones(3), "b": jnp.zeros(())}


def grown(params):
    return jax.tree.map(lambda x: x + 1, params)


TEMPLATES = {
    "zeros": lambda tree: jax.tree.map(jnp.zeros_like, tree),
    "structure": lambda tree: jax.tree.unflatten(jax.tree.structure(tree), [X[0], X[1]]),
    "moments": lambda tree: optax.adam(0.1).init(tree),
    "count": lambda tree: sum(x.size for x in jax.tree.leaves(tree)),
    "names": lambda tree: dict.fromkeys(tree, 1.0),
}


@pytest.mark.parametrize("use", TEMPLATES.values(), ids=TEMPLATES)
def test_a_tree_that_lends_only_its_shapes_gets_no_alarm(use):
    def main():
        params = weights()
        step = jax.jit(lambda x: (x, use(params)))
        for _ in range(4):
            step(1.0)
            params = grown(params)

    assert_silent(main)


@stale("config['rate']")
def test_a_setting_beside_a_template_is_still_watched():
    config = {"rate": 0.1, "params": weights()}
    step = jax.jit(
        lambda: jax.tree.map(lambda x: jnp.full_like(x, 1), config["params"])["w"] * config["rate"]
    )
    for turn in range(40):
        step()  # <- here
        config["params"] = grown(config["params"])
        config["rate"] = 0.1 if turn < 30 else 0.2


@stale("params['w']")
def test_a_tree_that_numpy_converts_while_tracing():
    params = weights()
    step = jax.jit(lambda x: x * jax.tree.map(np.float16, params)["w"])
    for _ in range(2):
        step(X)  # <- here
        params = grown(params)


@stale("params[")
def test_a_tree_that_the_body_of_a_scan_closes_over():
    params = weights()

    def body(total, _):
        return total + sum(x.sum() for x in jax.tree.leaves(params)), None

    for _ in range(3):
        lax.scan(body, jnp.zeros(()), length=2)  # <- here
        params = grown(params)


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no mutable arrays")
@stale("params[")
def test_a_tree_that_is_closed_over_beside_a_mutable_array():
    params, total = weights(), jax.new_ref(jnp.zeros(()))

    @jax.jit
    def add():
        total[...] += sum(x.sum() for x in jax.tree.leaves(params))

    for _ in range(3):
        add()  # <- here
        params = grown(params)
