import operator

import jax
import jax.numpy as jnp
import pytest
from helpers import labels
from hypothesis import given, settings
from hypothesis import strategies as st
from workloads import gpt

import jaxinspect as ji
from jaxinspect.render.backward import backward_of
from jaxinspect.render.grouping import group
from jaxinspect.render.mirror import view_of
from jaxinspect.render.picture import find
from jaxinspect.render.scene import scene_of


def gpt_graph(layers):
    return ji.inspect(gpt.loss, jax.eval_shape(lambda: gpt.init(layers)), gpt.batch()).graph


def test_boxes_are_the_users_functions_and_repeats_fold():
    graph = gpt_graph(12)
    assert labels(graph, "model") == ["index", "+", "block ×12", "layer_norm", "T", "@"]
    assert labels(graph, "block") == ["layer_norm", "attention", "+", "layer_norm", "mlp", "+"]
    assert labels(graph, "mlp") == ["linear", "gelu", "linear"]


def test_a_jnp_call_is_one_box_until_opened(x):
    graph = ji.inspect(lambda x: jnp.mean(x) + 1, x).graph
    assert labels(graph) == ["mean", "+"]
    assert labels(graph, "mean") == ["reduce_sum", "div"]


def test_edges_carry_types_and_inputs_their_paths():
    scene = scene_of(find(group(gpt_graph(3)), "model").children[2].children[1])
    names = [item.label for item in scene.items]
    edges = {(names[edge.tail], names[edge.head]): edge.label for edge in scene.edges}
    assert edges["layer_norm", "attention"] == "f32[4,32,64]"
    assert ("params['blocks'][1]['norm1']", "layer_norm") in edges
    assert ("params['blocks'][1]", "attention") in edges or "params['blocks'][1]" in names


def test_calls_from_one_line_are_told_apart_from_a_loop_inside_one_call(x):
    def once(x):
        return jnp.sin(x)

    def looping(x):
        x = x + 1
        for _ in range(4):
            x = jnp.cos(x) * 2
        return x

    def model(x):
        for _ in range(5):
            x = once(x)
        return sum(jax.tree.map(looping, [x, x, x]), start=x)

    graph = ji.inspect(model, x).graph
    assert labels(graph)[:2] == ["once ×5", "looping ×3"]
    assert labels(graph, "looping ×3") == ["+", "cos, * ×4"]


def test_layers_of_different_shapes_stay_apart(x):
    def layer(x, width):
        return jnp.tanh(x @ jnp.ones((x.size, width)))

    def model(x):
        for width in (8, 8, 8, 2):
            x = layer(x, width)
        return x

    assert labels(ji.inspect(model, x).graph) == ["layer", "layer ×2", "layer"]


def test_named_scopes_make_boxes_and_name_calls(x):
    def project(x):
        return x * 2 + 1

    def model(x):
        with jax.named_scope("encoder"):
            x = jnp.exp(project(x))
        with jax.named_scope("head"):
            return project(x)

    graph = ji.inspect(model, x).graph
    assert labels(graph) == ["encoder", "head"]
    assert labels(graph, "encoder") == ["project", "exp"]


def test_loop_bodies_and_branches_open(x):
    def advance(total, item):
        return jax.lax.cond(item > 1, jnp.sin, jnp.cos, total), None

    graph = ji.inspect(lambda x: jax.lax.scan(advance, x.sum(), x)[0], x).graph
    assert find(group(graph), "advance").caption == "scan, 4 steps"
    assert labels(graph, "cond") == ["branch 0", "branch 1"]
    assert [box.node.op for box in find(group(graph), "branch 1").children] == ["sin"]


def test_a_long_flat_function_is_cut_into_parts(x):
    source = "def flat(x):\n" + "".join(f"    x = x + {n}\n" for n in range(700)) + "    return x"
    exec(source, namespace := {})
    root = group(ji.inspect(namespace["flat"], x).graph)
    assert 1 < len(root.children) <= 120
    assert max(len(part.children) for part in root.children) <= 120


def build(plan):
    """A function from a nested plan: an operation's name, or (turns, steps)."""
    if isinstance(plan, str):
        return getattr(jnp, plan)
    turns, steps = plan[0], [build(step) for step in plan[1]]

    def function(x):
        skip = x
        for _ in range(turns):
            for step in steps:
                x = step(x)
        return x + skip

    return function


PLANS = st.recursive(
    st.sampled_from(["sin", "cumsum", "sort", "flip"]),
    lambda steps: st.tuples(st.integers(1, 4), st.lists(steps, min_size=1, max_size=3)),
    max_leaves=6,
)


@settings(max_examples=40)
@given(PLANS)
def test_every_equation_is_in_exactly_one_leaf_and_every_edge_is_real(plan):
    graph = ji.inspect(build(plan), jnp.ones(3)).graph
    seen, pending = [], [group(graph)]
    while pending:
        box = pending.pop()
        seen += [box.node.id] if box.node else []
        pending += box.children
        scene = scene_of(box)
        drawn = {(scene.items[e.tail].box, scene.items[e.head].box) for e in scene.edges if e.label}
        boxes = [item.box for item in scene.items if item.box]
        real = {
            (a, b)
            for a in boxes
            for b in boxes
            for node in graph.nodes[b.first : b.last + 1]
            for value in node.inputs
            if a is not b and value.producer is not None and a.first <= value.producer <= a.last
        }
        assert drawn == real
    assert sorted(seen) == list(range(len(graph.nodes)))


def test_a_first_layer_folds_with_the_rest_though_it_saves_less(x):
    def layer(w, x):
        return jnp.sin(x) * w

    def loss(w, x):
        for _ in range(3):
            x = layer(w, x)
        return x.sum()

    assert labels(ji.inspect(loss, x, x).adjoint().graph) == ["layer ×3", "sum"]


def test_decomposing_a_call_that_jax_traced_through_opens_its_box(x):
    def layer_norm(x):
        return x - x.mean()

    before = ji.inspect(lambda x: jax.nn.gelu(layer_norm(x)), x)
    after = before.decompose(only="layer_norm")
    assert labels(before.graph) == ["layer_norm", "gelu"]
    assert labels(after.graph) == ["reduce_sum", "div", "sub", "gelu"]
    assert "tanh" in labels(before.decompose().graph)


def test_a_box_with_a_callback_inside_is_marked(x):
    def log(x):
        jax.debug.print("{}", x)
        return x + 1

    def quiet(x):
        return x * 2 + 1

    items = scene_of(group(ji.inspect(lambda x: quiet(log(x)), x).graph)).items
    assert [item.label for item in items if "calls-out" in item.style] == ["log"]


@pytest.mark.parametrize("leaves", [1, 2, 5])
def test_a_tree_map_is_one_box_however_many_leaves_it_has(x, leaves):
    def update(params):
        steps = jax.tree.map(lambda p: 0.1 * p, params)
        return jax.tree.map(jnp.subtract, jax.tree.map(lambda p: p + 1, params), steps)

    graph = ji.inspect(update, [jnp.ones(size + 1) for size in range(leaves)]).graph
    assert [box.size for box in group(graph).children] == [leaves] * 3
    assert labels(graph) in (["tree.map"] * 3, ["tree.map ×3"])


@pytest.mark.parametrize(
    "repeating",
    [
        lambda x: jnp.stack([x, x, x]).sum(0),
        lambda x: sum([x, x, x]),
        lambda x: jax.tree.reduce(operator.add, [x, x, x]),
        lambda x: x * jax.random.normal([*jax.random.split(jax.random.key(0))][1]),
    ],
)
def test_a_loop_inside_jax_does_not_split_the_call_around_it(x, repeating):
    def layer(x):
        return jnp.sin(repeating(jnp.cos(x)))

    def model(x):
        for _ in range(3):
            x = layer(x)
        return x

    assert labels(ji.inspect(model, x).graph) == ["layer ×3"]


def test_an_einsum_is_named_so_on_every_jax(x):
    [box] = group(ji.inspect(lambda x: jnp.einsum("i,j->ij", x, x), x).graph).children
    assert (box.label, box.caption) == ("einsum", "i,j->ij")


def test_a_function_that_takes_a_gradient_is_mirrored_in_its_own(x):
    def field(w, x):
        return jnp.tanh(w * x).sum()

    def residual(w, x):
        return jax.grad(field, 1)(w, x) - jnp.cos(x)

    def loss(w, x):
        return (residual(w, x) ** 2).mean()

    graph = ji.inspect(jax.grad(loss), x, x).graph
    assert labels(graph) == ["residual", "**", "mean"]
    assert labels(graph, "residual") == ["field", "∂ field", "cos", "-"]
    scene = view_of(find(group(graph), "residual"), backward_of(graph))
    assert scene.twins
    assert [item.label for item in scene.items if item.box and "dim" in item.style] == ["cos"]


def test_a_constant_that_is_subtracted_from_has_no_gradient(x):
    target = jnp.arange(4.0)
    graph = ji.inspect(jax.grad(lambda w: ((target - w) ** 2).sum()), x).graph
    assert [value.has_gradient for value in graph.inputs + graph.body.constants] == [True, False]
