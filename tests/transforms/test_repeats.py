import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import ad
from workloads import gpt

import jaxinspect as ji
from jaxinspect import _jax
from jaxinspect.hooks import repeats
from jaxinspect.model.primitives import ELEMENTWISE

LAYERS = {
    "pointwise": lambda x: jnp.tanh(x) ** 2 / (1 + jnp.exp(-x)) + jnp.sqrt(abs(x)) ** x,
    "selects": lambda x: lax.select(x > 0, x, jnp.ones_like(x)) + lax.max(x, 0.5) + x.max(0),
    "casts": lambda x: x.astype("bfloat16").astype("float32") * x.astype(int) + jnp.float32(2),
    "one operand twice": lambda x: x * x + x @ x - lax.max(x, x) / x,
    "one primitive": lax.tanh,
    "a loop": lambda x: lax.scan(lambda c, row: (jnp.tanh(c * row) * 2, c), x[0], x)[1],
    "stopped": lambda x: lax.stop_gradient(x) * x + jnp.round(x),
    "indices": lambda x: x[jnp.array([2, 0, 1])].at[jnp.array([1])].add(x[:1]) + lax.sort(x),
    "several results": lambda x: jnp.concatenate(lax.split(x, [1, 2])[::-1]) + lax.top_k(x, 3)[0],
    "linear algebra": lambda x: lax.linalg.cholesky(x @ x.T) + lax.linalg.qr(x)[0],
    "unused": lambda x: (jnp.sin(x), lax.cumsum(x))[1],
    "a rule with a custom rule": lax.cumlogsumexp,
    "convolution": lambda x: lax.conv(x[None, None], x[None, None], (1, 1), "SAME")[0, 0] @ x.T,
    "scopes": lambda x: jax.named_call(jax.vmap(lambda row: row * row.sum()), name="rows")(x),
    "keys": lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
    "bodies": lambda x: jax.nn.relu(jax.checkpoint(jnp.sin)(x)) + jax.jit(jnp.cos)(x),
}


def stacked(layer, times=3):
    def model(x):
        for _ in range(times):
            x = layer(x)
        return x.sum()

    return model


def described(program):
    graph = program.graph
    calls = {}
    nodes = [
        (x.phase, x.primal, x.role, x.scopes, x.call.name, calls.setdefault(x.call, len(calls)))
        for x in graph.nodes
    ]
    residuals = [(x.node, x.value.id) for x in graph.residuals]
    return str(program._staged.jaxpr).splitlines(), str(graph).splitlines(), nodes, residuals


def assert_same_derivatives(monkeypatch, function, *args):
    def derivatives():
        program = ji.inspect(function, *args)
        adjoint = program.adjoint()
        return [*map(described, (adjoint, adjoint.stages["linearized"], adjoint.adjoint()))]

    monkeypatch.setattr(repeats, "_WORTH_TRACING", 1)
    shared = derivatives()
    monkeypatch.setattr(repeats, "_WORTH_TRACING", math.inf)
    assert shared == derivatives()


@pytest.mark.parametrize("layer", LAYERS)
def test_reusing_rules_leaves_no_trace_in_a_derivative(monkeypatch, layer):
    assert_same_derivatives(monkeypatch, stacked(LAYERS[layer]), jnp.ones((3, 3)))


@pytest.mark.parametrize("loss", [gpt.loss, jax.jit(gpt.loss)], ids=["plain", "jitted"])
def test_nor_in_that_of_a_transformer(monkeypatch, loss):
    assert_same_derivatives(monkeypatch, loss, jax.eval_shape(lambda: gpt.init(2)), gpt.batch())


def test_nor_in_a_jit_that_has_no_derivative(monkeypatch, x):
    constant = jax.jit(stacked(jnp.sin))
    assert_same_derivatives(monkeypatch, lambda x, y: x * constant(y), x, x)


def test_nor_in_a_jit_that_is_called_again(monkeypatch, x):
    block = jax.jit(stacked(jnp.sin))
    assert_same_derivatives(monkeypatch, lambda x: block(x) + block(x) + block(2 * x), x)


def test_nor_inside_a_shard_map(monkeypatch, mesh):
    layers = stacked(lambda x: jnp.tanh(x) * x + 1)
    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i")}
    mapped = jax.shard_map(lambda x: layers(x)[None], mesh=mesh, **specs)
    assert_same_derivatives(monkeypatch, mapped, jnp.ones(4))


def test_nor_while_leaks_are_checked(monkeypatch, x):
    with jax.checking_leaks():
        assert_same_derivatives(monkeypatch, jax.jit(stacked(lax.cos)), x)


def test_jax_is_left_as_it_was_even_after_an_error(x):
    rule = _jax.ad.fallback_linearize_rule
    program = ji.inspect(lambda x: lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), x)
    with pytest.raises(ValueError, match="has no adjoint"):
        program.adjoint()
    assert _jax.ad.fallback_linearize_rule is rule


def test_nor_with_explicit_shardings(monkeypatch):
    mesh = jax.make_mesh((1,), ("rows",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.ones((2, 3)), jax.P("rows"))
        assert_same_derivatives(monkeypatch, stacked(lambda x: jnp.sin(x) * x), x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_the_rule_of_a_repeated_equation_runs_only_a_few_times(monkeypatch, x, wrap):
    rule, runs = ad.primitive_jvps[lax.cos_p], []
    monkeypatch.setitem(
        ad.primitive_jvps, lax.cos_p, lambda *a, **k: runs.append(1) or rule(*a, **k)
    )
    ji.inspect(wrap(stacked(lax.cos, 50)), x).adjoint()
    assert len(runs) == repeats._WORTH_TRACING


def test_a_recording_does_not_list_the_traces_of_rules(monkeypatch, x):
    program = ji.inspect(stacked(lax.cos, 12), x)

    def recorded():
        with ji.record() as recording:
            adjoint = program.adjoint()
        return len(recording.traces), len(recording.cache_entries), described(adjoint)

    shared = recorded()
    monkeypatch.setattr(repeats, "_WORTH_TRACING", math.inf)
    assert shared == recorded()


def test_nor_while_jit_is_disabled(monkeypatch, x):
    with jax.disable_jit():
        assert_same_derivatives(monkeypatch, stacked(lax.cos), x)


def test_literals_that_differ_are_kept_apart(monkeypatch, x):
    assert_same_derivatives(monkeypatch, stacked(lambda x: x * 0.0 + x * -0.0 + x * 2.0), x)


def test_each_elementwise_rule_is_the_same_when_traced(monkeypatch, x):
    names = ELEMENTWISE - {"add_any", "and", "or", "xor", "not", "integer_pow", "select_n"}
    functions = [getattr(lax, name) for name in sorted(names)]
    constant = np.ones(x.shape, x.dtype)

    def model(x, fixed):
        results = []
        for function in functions:
            parameters = inspect.signature(function).parameters.values()
            count = sum(p.default is p.empty for p in parameters)
            results.append(function(*[x] * count))
            for other in (fixed, 2.0, constant) if count > 1 else ():
                results.append(function(other, *[x] * (count - 1)))
                results.append(function(*[x] * (count - 1), other))
        return sum(results).sum()

    assert_same_derivatives(monkeypatch, model, x, x)
