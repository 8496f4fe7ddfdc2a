import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from generated import programs
from hypothesis import given, settings
from workloads import gpt, models

import jaxinspect as ji


def recorded(function, *args):
    with ji.record() as recording:
        function(*args)
    return recording.traces[0].graph


def warm(function, *args):
    """The gradient was compiled before the recording, so none of its equations has a tag."""
    step = jax.jit(jax.grad(function))
    step(*args)
    return recorded(step, *args)


EXACT = {
    "adjoint": lambda f, *args: ji.inspect(f, *args).adjoint().graph,
    "jitted adjoint": lambda f, *args: ji.inspect(jax.jit(f), *args).adjoint().graph,
    "inspected": lambda f, *args: ji.inspect(jax.grad(f), *args).graph,
    "recorded": lambda f, *args: recorded(jax.jit(jax.grad(f)), *args),
    "recorded of jit": lambda f, *args: recorded(jax.jit(jax.grad(jax.jit(f))), *args),
    "eager": lambda f, *args: recorded(jax.grad(f), *args),
}
WAYS = EXACT | {"warm": warm}


def backward(graph):
    return [node for node in graph.nodes if node.phase == "backward"]


def pairs(graph, role=""):
    leaves = [node for node in backward(graph) if not node.bodies and node.role == role]
    return [(graph.nodes[node.primal].op, node.op) for node in leaves]


def assert_all_paired(graph):
    assert backward(graph)
    for node in backward(graph):
        assert node.primal is not None, node
        assert graph.nodes[node.primal].phase == "forward"
    assert all(node.primal is None for node in graph.nodes if node.phase != "backward")


def scopes_by_node(body, outer=()):
    for node in body.nodes:
        names = {*outer, *(name for name in node.scopes if name.startswith("layer"))}
        yield node.id, names
        for inner in node.bodies:
            yield from scopes_by_node(inner, names)


@pytest.mark.parametrize("way", WAYS)
def test_operations_on_one_line_are_told_apart(way, x):
    graph = WAYS[way](lambda x: jnp.mean(jnp.log(jnp.sin(x)[1:])), x)
    expected = [
        ("div", "div"),
        ("reduce_sum", "broadcast_in_dim"),
        ("log", "div"),
        ("slice", "pad"),
        ("sin", "mul"),
    ]
    assert [pair for pair in pairs(graph) if "convert_element_type" not in pair] == expected


@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 1), (1, 3), (5, 1)])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("combine", [jnp.add, jnp.subtract, jnp.multiply, jnp.divide])
def test_a_parameter_that_is_broadcast_has_a_gradient_without_tags(combine, width, shape):
    def loss(params, x):
        return jnp.sin(combine(x @ params[0], params[1])).sum()

    graph = warm(loss, (jnp.ones((2, width)), jnp.ones(shape)), jnp.ones((5, 2)))
    assert [x.has_gradient for x in graph.inputs] == [True, True, False]


@jax.custom_jvp
def softer(x):
    return jnp.tanh(x)


softer.defjvp(lambda primals, tangents: (jnp.tanh(primals[0]), tangents[0] * 0.5))


@jax.custom_vjp
def clipped(x):
    return jnp.sin(x)


clipped.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.tanh(g * x),))


def squashed(x, g):
    return jnp.tanh(g * x)


helped = jax.custom_vjp(jnp.sin)
helped.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (squashed(jnp.cos(squashed(x, g)), g),))


def layer(x):
    return jnp.sin(jnp.exp(x))


THROUGH = {
    "plain": layer,
    "jit": jax.jit(layer),
    "remat": jax.checkpoint(layer),
    "nested remat": jax.checkpoint(lambda x: layer(jax.checkpoint(layer)(x))),
    "vmap": jax.vmap(layer),
    "scan": lambda x: jax.lax.scan(lambda c, y: (layer(c * y), c), x, x)[0],
    "cond": lambda x: jax.lax.cond(x[0] > 0, layer, jnp.cos, x),
    "custom_jvp": softer,
    "custom_vjp": clipped,
    "custom_vjp with a helper": helped,
}


@pytest.mark.parametrize(
    ("through", "way"),
    # Inference cannot tell apart nested checkpoints of one function.
    [(x, way) for x in THROUGH for way in (EXACT if x == "nested remat" else WAYS)],
)
def test_each_equation_goes_to_its_own_layer_and_line(through, way, x):
    def stack(x):
        for index in range(3):
            with jax.named_scope(
                f"layer{index}"
            ):  # JAX carries these along, and pairing ignores them.
                x = THROUGH[through](x)
        return x.sum()

    graph = WAYS[way](stack, x)
    assert_all_paired(graph)
    scopes = dict(scopes_by_node(graph.body))
    own = [node for node in backward(graph) if node.role != "accumulation"]
    assert [scopes[node.primal] for node in own] == [scopes[node.id] for node in own]
    assert {name for node in own for name in scopes[node.id]} == {"layer0", "layer1", "layer2"}
    if not through.startswith("custom"):
        assert pairs(graph).count(("exp", "mul")) == pairs(graph).count(("sin", "mul")) > 0


@pytest.mark.parametrize("model", models.ALL)
def test_real_models_are_fully_paired_with_the_values_that_they_read(model):
    loss, params, x = model()
    graph = ji.inspect(loss, params, x).adjoint().graph
    assert_all_paired(graph)

    checked = 0
    for node in backward(graph):
        primal = graph.nodes[node.primal]
        if node.op == "dot_general" and primal.op == "dot_general":
            assert {value.shape for value in node.inputs} & {value.shape for value in primal.inputs}
        for value in node.inputs if node in graph.body.nodes and not node.bodies else ():
            maker = value.producer is not None and graph.nodes[value.producer]
            if maker and maker.phase == "forward" and not primal.bodies:
                checked += 1
                assert value in (*primal.inputs, *primal.outputs) or maker.call is primal.call, node
    assert checked > 3


def test_inference_agrees_with_tags_on_a_transformer():
    _, params, tokens = models.small_gpt()
    jax.clear_caches()
    inferred = warm(gpt.loss, params, tokens)
    jax.clear_caches()
    exact = WAYS["recorded"](gpt.loss, params, tokens)

    assert exact.inferred < inferred.inferred / 4
    both = list(zip(backward(exact), backward(inferred), strict=True))
    assert sum(a.primal == b.primal for a, b in both) >= 0.98 * len(both)


@pytest.mark.parametrize("model", [models.linen, models.equinox])
def test_a_whole_optax_step_has_its_phases_and_pairs(model):
    loss, params, x = model()
    optimizer = optax.adam(1e-3)

    @eqx.filter_jit
    def step(params, state, x):
        updates, state = optimizer.update(eqx.filter_grad(loss)(params, x), state)
        return eqx.apply_updates(params, updates), state

    graph = recorded(step, params, optimizer.init(eqx.filter(params, eqx.is_array)), x)
    assert_all_paired(graph)
    updates = [
        node for node in graph.nodes if node.op == "sqrt" and "optimizer" in node.location.text
    ]
    assert updates
    assert {node.phase for node in updates} == {"forward"}


@pytest.mark.parametrize("way", WAYS)
def test_an_accumulation_is_tied_to_the_value_that_fanned_out(way, x):
    def fan(x):
        a, b = jnp.exp(x), jnp.cos(x)
        return jnp.sum(jnp.sin(a) * a * (a * b) / b)

    graph = WAYS[way](fan, x)
    sums = [node for node in backward(graph) if node.role == "accumulation"]
    makers = [node.accumulates.name or graph.nodes[node.accumulates.producer].op for node in sums]
    assert sorted(makers) == ["cos", "exp", "exp", "x"]
    assert all(
        node.primal == node.accumulates.producer for node in sums if not node.accumulates.name
    )


@pytest.mark.parametrize("way", WAYS)
def test_recomputed_equations_are_marked_and_paired_with_their_originals(way, x):
    graph = WAYS[way](lambda x: jax.checkpoint(lambda x: layer(x))(x).sum(), x)
    assert pairs(graph, "recomputed") == [("exp", "exp"), ("sin", "cos")]


@pytest.mark.parametrize("way", WAYS)
def test_no_gradient_flows_through_data_masks_or_stop_gradient(way, x):
    def loss(w, data, target):
        error = jnp.sin(data) * w - target
        return jnp.sum(jnp.where(data > 1, error, 0) * jax.lax.stop_gradient(jnp.exp(w)))

    graph = WAYS[way](loss, x, x + 1, x + 2)
    flowing = {node.op for node in graph.nodes if any(value.has_gradient for value in node.outputs)}
    assert flowing - {"jit"} == {"mul", "sub", "select_n", "reduce_sum"}
    assert [value.has_gradient for value in graph.inputs[:3]] == [True, False, False]


def test_a_rule_that_computes_nothing_forwards_goes_with_the_operation_before_it(x):
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))
    graph = ji.inspect(lambda x: reverse(jnp.sin(x)).sum(), x).adjoint().graph
    assert ("sin", "neg") in pairs(graph)


def test_a_second_derivative_is_paired_with_the_original_forward_pass(x):
    graph = ji.inspect(lambda x: jnp.sum(jnp.sin(x) * x), x).adjoint().adjoint().graph
    assert_all_paired(graph)


@settings(max_examples=20)
@given(programs)
def test_generated_programs_are_fully_paired(function):
    x = jnp.linspace(0.5, 2.0, 4)
    for way in ("adjoint", "inspected"):
        assert_all_paired(EXACT[way](lambda x: function(x).sum(), x))


def test_equations_that_share_one_derivative_keep_their_own_pairs(x):
    def deep(x):
        for _ in range(20):
            x = jnp.sin(x) * 0.9
        return x.sum()

    adjoint = ji.inspect(deep, x).adjoint()
    nodes = adjoint.graph.nodes
    own = [node.id for node in nodes if node.phase == "forward" and node.role != "residual"]
    assert [node.primal for node in backward(adjoint.graph)] == own[::-1]
    assert {node.op for node in nodes} == {"sin", "cos", "mul", "reduce_sum", "broadcast_in_dim"}
    assert jnp.allclose(adjoint(x), jax.grad(deep)(x))


def test_data_that_is_added_to_an_activation_has_no_gradient():
    def loss(w, shift, x):
        return ((x + jnp.tanh(x @ w) + shift) ** 2).sum()

    for wrt, expected in [(0, [True, False, False]), ((0, 1), [True, True, False])]:
        with ji.record() as recording:
            jax.jit(jax.grad(loss, wrt))(jnp.ones((3, 3)), jnp.ones((2, 3)), jnp.ones((1, 3)))
        assert [x.has_gradient for x in recording.traces[0].graph.inputs] == expected
