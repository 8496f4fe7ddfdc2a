from contextlib import suppress
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diagnosing import alarms, recorded
from faults import faulty, healthy
from flax import nnx
from jax import lax

import jaxinspect as ji

error = partial(faulty, "trace-error", raises=Exception)  # The finding is about that exception.


@error("`n`", "range", "concrete")
def test_a_range_over_a_traced_count():
    def power(x, n):
        for _ in range(n):  # <- here
            x = x * x
        return x

    jax.jit(power)(2.0, 3)


@error("`length`", "shape", "static")
def test_a_shape_from_an_argument():
    jax.jit(lambda length: jnp.zeros((length, 2)))(3)  # <- here


@error("`count`", "no argument")
def test_a_shape_computed_with_jnp():
    def flat(x):
        count = jnp.prod(jnp.array(x.shape))
        return x.reshape(count)  # <- here

    jax.jit(flat)(jnp.ones((2, 3)))


@error("scores", "mask", "boolean")
def test_a_boolean_mask():
    jax.jit(lambda scores: scores[scores > 0].sum())(jnp.ones(3))  # <- here


@error("batch['x']", "NumPy", "np.tanh")
def test_numpy_on_a_tracer():
    jax.jit(lambda batch: np.tanh(batch["x"] * 2))({"x": jnp.ones(3)})  # <- here


@error("`index`", "NumPy")
def test_a_numpy_table_with_a_traced_index():
    table = np.arange(4.0)
    jax.vmap(lambda index: table[index])(jnp.arange(3))  # <- here


@error("`loss`", "float", "`w`")
def test_float_under_an_eager_gradient():
    def cost(w):
        loss = (w**2).sum()
        return float(loss)  # <- here

    jax.grad(cost)(jnp.ones(3))


@error("`start`", "slice", "static")
def test_a_slice_with_traced_bounds():
    jax.jit(lambda x, start: x[start : start + 2])(jnp.ones(5), 1)  # <- here


@error("`labels`", "size", "unique")
def test_a_result_of_unknown_size():
    jax.jit(lambda labels: jnp.unique(labels))(jnp.arange(3))  # <- here


@error("`steps`", "arange")
def test_arange_of_a_traced_stop():
    jax.jit(lambda x, steps: x * jnp.arange(steps))(1.0, 3)  # <- here


@error("`axis`")
def test_a_traced_axis():
    jax.jit(lambda x, axis: x.sum(axis))(jnp.ones((2, 2)), 0)  # <- here


@error("`residual`", "while", "`guess`")
def test_a_python_while():
    def solve(guess):
        residual = guess**2 - 2
        while abs(residual) > 1e-3:  # <- here
            residual = residual / 2
        return residual

    jax.jit(solve)(1.0)


@error("`row`", "vmap", "bool")
def test_a_branch_under_vmap():
    def sign(row):
        return 1.0 if row.sum() > 0 else -1.0  # <- here

    jax.vmap(sign)(jnp.ones((3, 2)))


@error("`flag`", "options['train']", "`outer`")
def test_the_origin_crosses_an_inner_jit():
    @jax.jit
    def inner(x, flag):
        return x if flag else -x  # <- here

    def outer(x, options):
        return inner(x, options["train"])

    jax.jit(outer)(1.0, {"train": True})


@error("`limit`", "`run`")
def test_the_origin_crosses_a_closure_of_a_scan():
    def run(xs, limit):
        def body(carry, x):
            return carry + (x if limit > 0 else 0), None  # <- here

        return lax.scan(body, 0.0, xs)

    jax.jit(run)(jnp.ones(3), 1.0)


@error("`i`", "index")
def test_a_list_indexed_by_a_loop_counter():
    rates = [0.1, 0.2]
    lax.fori_loop(0, 2, lambda i, x: x * rates[i], 1.0)  # <- here


@error("params['out']['w']", "[7,2]", "[5,8]")
def test_shapes_under_a_jitted_gradient():
    def loss(params, x):
        hidden = jnp.tanh(x @ params["in"])
        return jnp.dot(hidden, params["out"]["w"]).sum()  # <- here

    params = {"in": jnp.ones((3, 8)), "out": {"w": jnp.ones((7, 2))}}
    jax.jit(jax.grad(loss))(params, jnp.ones((5, 3)))


@error("`targets`", "`predicted`", "[4]", "[5]")
def test_broadcasting_under_an_eager_gradient():
    def loss(w, targets):
        predicted = w * 2
        return ((predicted - targets) ** 2).sum()  # <- here

    jax.grad(loss)(jnp.ones(4), jnp.ones(5))


@error("`images`", "reshape", "12")
def test_a_reshape():
    jax.jit(lambda images: images.reshape(5, -1))(jnp.ones((3, 4))[None].reshape(12))  # <- here


@error("carry", "[3]", "[4]")
def test_a_carry_that_grows():
    lax.scan(lambda seen, x: (jnp.append(seen, x), None), jnp.ones(3), jnp.ones(2))  # <- here


@error("state[1]", "int32", "float32")
def test_a_while_carry_within_jit():
    def run(x):
        def body(state):
            return state[0] + 1, state[1] * 0.5

        return lax.while_loop(lambda state: state[0] < 3, body, (0, x))  # <- here

    jax.jit(run)(jnp.arange(3))


@error("branch", "[3]", "[2]")
def test_branches_of_different_shape():
    lax.cond(True, lambda x: x, lambda x: x[:2], jnp.ones(3))  # <- here


@error("weights", "3", "4", "vmap")
def test_mapped_axes_of_different_size():
    jax.vmap(lambda x, weights: x * weights)(jnp.ones(3), jnp.ones(4))  # <- here


@error("mode", "str")
def test_a_string_argument():
    jax.jit(lambda x, mode: x)(1.0, "train")  # <- here


@error("list", "hash", "sizes")
def test_an_unhashable_static_argument():
    pad = jax.jit(lambda x, sizes: x, static_argnums=1)
    pad(1.0, [1, 2])  # <- here


@error("scalar", "(3,)", "`losses`")
def test_the_gradient_of_a_vector():
    def losses(w):
        return w**2

    jax.grad(losses)(jnp.ones(3))  # <- here


@error("int32", "params['steps']")
def test_the_gradient_of_an_integer_leaf():
    params = {"w": jnp.ones(2), "steps": jnp.array(3)}
    jax.grad(lambda params: params["w"].sum())(params)  # <- here


@error("while_loop", "reverse")
def test_the_gradient_of_a_while_loop():
    def halve(x):
        return lax.while_loop(lambda y: y > 1, lambda y: y / 2, x)

    jax.grad(halve)(9.0)  # <- here


@error("immutable", "`grid`")
def test_item_assignment():
    def clear(grid):
        grid[0] = 0  # <- here

    jax.jit(clear)(jnp.ones(3))


@error("bias", "key")
def test_pytrees_that_differ():
    def update(params, grads):
        return jax.tree.map(jnp.subtract, params, grads)  # <- here

    jax.jit(update)({"w": 1.0, "bias": 1.0}, {"w": 1.0})


@error("`train`", "bool")
def test_a_traced_flag_in_linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dropout(0.5, deterministic=not train)(x)  # <- here

    jax.jit(Net().apply)({}, jnp.ones(3), False)


@error("kernel", "6", "8", "second")
def test_layer_widths_in_nnx():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(6, 1, rngs=rngs)

        def __call__(self, x):
            return self.second(self.first(x))  # <- here

    nnx.jit(lambda model, x: model(x))(Net(nnx.Rngs(0)), jnp.ones((2, 3)))


@error("model.weight", "`batch`", "[5,3]")
def test_a_missing_vmap_in_equinox():
    @eqx.filter_jit
    def predict(model, batch):
        return model(batch)  # <- here

    predict(eqx.nn.Linear(3, 2, key=jax.random.key(0)), jnp.ones((5, 3)))


@error("`x`", "bool")
def test_an_error_that_is_raised_again_as_another():
    try:
        jax.jit(lambda x: x or 1)(1.0)  # <- here
    except TypeError as cause:
        raise RuntimeError("The step failed.") from cause


@healthy
def test_an_error_that_is_handled():
    def clip(x):
        return x if x > 0 else 0.0

    with suppress(jax.errors.TracerBoolConversionError):
        jax.jit(clip)(1.0)
    clip(1.0)


def test_an_ordinary_error_is_none_of_ours():
    def main():
        with suppress(TypeError):
            jax.jit(lambda x: x or 1)(1.0)
        return {}["missing"]

    assert not alarms(recorded(main, KeyError).findings)


def test_the_path_leads_through_the_partial_graph():
    def branch(x, y):
        other = jnp.cos(y)
        return other if jnp.sin(x).sum() > 0 else y

    (finding,) = recorded(lambda: jax.jit(branch)(jnp.ones(2), 1.0), TypeError).findings
    graph = finding.trace.graph
    assert graph.partial
    assert [graph.nodes[x].op for x in finding.path] == ["sin", "reduce_sum", "gt"]
    assert finding.node == finding.path[-1]


def test_an_error_that_a_notebook_caught(monkeypatch):
    with ji.record() as recording:
        with pytest.raises(TypeError) as caught:
            jax.jit(lambda x: x or 1)(1.0)
        monkeypatch.setattr("sys.last_value", caught.value, raising=False)
    assert [x.severity for x in recording.findings] == ["error"]


@error("`loss`", "format")
def test_formatting_a_tracer():
    jax.jit(lambda loss: f"{loss.sum():.3f}")(jnp.ones(2))  # <- here


@error("`length`", "static", "`size`")
def test_a_tracer_as_a_static_argument():
    head = jax.jit(lambda x, size: x[:size], static_argnums=1)
    jax.jit(lambda x, length: head(x, length))(jnp.ones(3), 2)  # <- here


@error("params['steps']", "int")
def test_an_integer_leaf_under_grad_is_named():
    params = {"w": jnp.ones(2), "steps": 3}
    jax.grad(lambda p: p["w"].sum() * p["steps"])(params)  # <- here


def test_an_argument_that_only_passes_through_the_same_loop_is_not_blamed():
    def decay(weights, limit):
        weights, limit = lax.fori_loop(0, 3, lambda _, x: (x[0] / 2, x[1] + 1), (weights, limit))
        return weights if limit > 0 else -weights

    [finding] = recorded(lambda: jax.jit(decay)(jnp.ones(3), 2), Exception).findings
    assert "`limit`" in finding.message
    assert "weights" not in finding.message + finding.remedy


@pytest.mark.parametrize("is_traced", [False, True])
def test_tracing_is_blamed_only_for_an_error_under_a_trace(is_traced):
    def count(x):
        return x * jnp.prod((2, 3))

    run = jax.jit(count) if is_traced else count
    [finding] = alarms(recorded(lambda: run(jnp.ones(2)), TypeError).findings)
    assert (finding.title, finding.cause) == ("JAX raised TypeError", "other")
    assert ("traces" in finding.remedy) is is_traced
