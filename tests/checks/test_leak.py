import functools
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from faults import faulty, healthy
from flax import nnx
from jax import lax

import jaxinspect as ji

leak = partial(faulty, "leak")
latest = None


@leak("`latest`", raises=jax.errors.UnexpectedTracerError)
def test_a_global():
    @jax.jit
    def step(x):
        global latest
        latest = x * 2  # <- here
        return x

    step(1.0)
    return latest + 1


@leak("stats['norm']", "grad", raises=jax.errors.TracerArrayConversionError)
def test_a_dict_under_an_eager_gradient():
    stats = {}

    def loss(w):
        norm = jnp.sum(w**2)  # <- here
        stats["norm"] = norm
        return norm * 2

    jax.grad(loss)(jnp.ones(3))
    return np.asarray(stats["norm"])


@leak("history", "scan", raises=jax.errors.UnexpectedTracerError)
def test_a_list_filled_by_a_scan():
    history = []

    def body(total, x):
        total = total + x  # <- here
        history.append(total)
        return total, None

    lax.scan(body, 0.0, jnp.ones(3))
    return jnp.stack(history)


@leak("rows", "vmap", raises=jax.errors.UnexpectedTracerError)
def test_a_list_filled_under_vmap():
    rows = []

    def double(x):
        y = x * 2  # <- here
        rows.append(y)
        return y

    jax.vmap(double)(jnp.ones(3))
    return rows[0] + 1


@leak("self.mean", raises=jax.errors.ConcretizationTypeError)
def test_an_attribute_of_a_static_self():
    class Norm:
        mean = 0.0

        @partial(jax.jit, static_argnums=0)
        def __call__(self, x):
            self.mean = 0.9 * self.mean + x.mean()  # <- here
            return x - self.mean

    norm = Norm()
    norm(jnp.ones(3))
    return float(norm.mean)


@leak("rng.key", raises=jax.errors.UnexpectedTracerError)
def test_a_key_that_an_object_splits():
    class Stream:
        def __init__(self):
            self.key = jax.random.key(0)

        def next(self):
            self.key, fresh = jax.random.split(self.key)  # <- here
            return fresh

    rng = Stream()
    jax.jit(lambda x: x + jax.random.normal(rng.next()))(1.0)
    rng.next()


@leak("`window`", raises=jax.errors.UnexpectedTracerError)
def test_an_lru_cache():
    @functools.lru_cache
    def window(size):
        return jnp.hanning(size)  # <- here

    jax.jit(lambda x: x * window(4))(1.0)
    jax.jit(lambda x: x + window(4))(1.0)


@leak("grid", raises=jax.errors.UnexpectedTracerError)
def test_a_cached_property():
    class Mesh:
        @functools.cached_property
        def grid(self):
            return jnp.linspace(0, 1, 4)  # <- here

    mesh = Mesh()
    jax.jit(lambda x: x * mesh.grid)(1.0)
    return mesh.grid.sum()


@leak("meter.values[0]")
def test_a_leak_that_is_never_used():
    class Meter:
        def __init__(self):
            self.values = []

        def log(self, value):
            self.values.append(value)

    meter = Meter()

    @jax.jit
    def step(x):
        loss = x.sum()  # <- here
        meter.log(loss)
        return x

    step(jnp.ones(2))


@leak("seen", "scan", raises=jax.errors.UnexpectedTracerError)
def test_a_leak_into_the_enclosing_trace():
    @jax.jit
    def run(xs):
        seen = []

        def body(carry, x):
            seen.append(carry * x)  # <- here
            return carry, None

        lax.scan(body, 1.0, xs)
        return seen[0] + 1

    run(jnp.ones(3))


@leak("kept", raises=jax.errors.UnexpectedTracerError)
def test_a_leak_that_is_returned_from_a_branch():
    @jax.jit
    def run(x):
        kept = None

        def branch(y):
            nonlocal kept
            kept = y + 1  # <- here
            return y

        lax.cond(x > 0, branch, lambda y: y, x)
        return kept

    run(1.0)


@leak("maps", raises=jax.errors.UnexpectedTracerError)
def test_a_linen_module_that_keeps_activations():
    maps = {}

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = jnp.tanh(x)  # <- here
            maps["hidden"] = x
            return x

    model = Net()
    jax.jit(lambda x: model.apply({}, x))(jnp.ones(2))
    return maps["hidden"].mean()


@leak("norms", raises=jax.errors.UnexpectedTracerError)
def test_an_equinox_step_that_logs():
    norms = []

    def loss(model, x):
        y = model(x).sum()  # <- here
        norms.append(y)
        return y

    step = eqx.filter_jit(lambda model, x: eqx.filter_grad(loss)(model, x))
    step(eqx.nn.Linear(2, 2, key=jax.random.key(0)), jnp.ones(2))
    return norms[0] * 2


@leak("store", raises=jax.errors.UnexpectedTracerError)
def test_a_holder_that_the_source_does_not_show():
    store = {}

    def step(x):
        y = x + 1  # <- here
        (lambda: store)()["y"] = y
        return x

    jax.jit(step)(1.0)
    return store["y"] * 2


@leak("kept", raises=Exception)
def test_jaxs_own_leak_checker():
    kept = []

    def step(x):
        kept.append(x + 1)  # <- here

    with jax.checking_leaks():
        jax.jit(step)(1.0)


@healthy
def test_a_value_that_is_put_back():
    class Model:
        weights = jnp.ones(2)

    model = Model()

    def loss(weights):
        model.weights = weights
        return model.weights.sum()

    start = model.weights
    model.weights = start - jax.grad(loss)(start)


@healthy
def test_lists_that_stay_within_their_trace():
    shapes = []

    @jax.jit
    def run(x):
        outputs = []

        def keep(y):
            outputs.append(x * 2)
            return y

        shapes.append(x.shape)
        jax.vmap(keep)(x)
        return outputs[0]

    with jax.checking_leaks():
        run(jnp.ones(2))
    run(jnp.ones(3))


@healthy
def test_nnx_state_that_changes_in_a_trace():
    class Counter(nnx.Module):
        def __init__(self):
            self.total = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.total[...] += x
            self.sow(nnx.Intermediate, "seen", x)
            return x

    nnx.jit(lambda model, x: model(x))(Counter(), 1.0)


@leak("self.loss", raises=jax.errors.ConcretizationTypeError)
def test_the_last_of_many_eager_gradients():
    class Trainer:
        def objective(self, w):
            self.loss = (w**2).sum()  # <- here
            return self.loss

    trainer = Trainer()
    for _ in range(6):
        jax.grad(trainer.objective)(jnp.ones(2))
    return float(trainer.loss)


@leak("`later[0].y`")
def test_a_closure_that_outlives_a_fori_loop():
    later = []

    def body(_, x):
        y = x * 2  # <- here
        later.append(lambda: y)
        return x

    lax.fori_loop(0, 2, body, 1.0)


def test_a_wrapper_leaks_though_the_function_that_it_differentiates_does_not(x):
    kept = []

    def loss(w):
        return (w**2).sum()

    @jax.jit
    def step(w):
        gradient = jax.grad(loss)(w)
        kept.append(gradient)
        return gradient

    with ji.record() as recording:
        step(x)
    assert [finding.title for finding in recording.findings] == ["A tracer leaked into `kept`"]


def test_a_write_into_an_argument_that_the_outer_jit_made_is_a_note():
    def loss(rate, settings):
        settings["rate"] = rate * 2
        return settings["rate"] ** 2

    with ji.record() as recording:
        jax.jit(lambda rate, settings: jax.grad(loss)(rate, settings))(1.0, {"rate": 0.0})
    assert [(x.kind, x.severity) for x in recording.findings] == [("leak", "note")]


@leak("`seen")
def test_a_leak_from_a_shard_map_under_a_gradient():
    seen, mesh = [], jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))

    def block(x):
        seen.append(hidden := x * 2)  # <- here
        return hidden

    sharded = jax.shard_map(block, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    jax.jit(jax.grad(lambda x: sharded(x).sum()))(jnp.ones(2))
