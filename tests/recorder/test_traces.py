import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import line_number, ops, tree
from jax.sharding import PartitionSpec as P

import jaxinspect as ji

TRANSFORMS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "grad": lambda f, x: jax.grad(f)(x),
    "vjp": lambda f, x: jax.vjp(f, x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,)),
    "linearize": lambda f, x: jax.linearize(f, x),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "eval_shape": lambda f, x: jax.eval_shape(f, x),
    "make_jaxpr": lambda f, x: jax.make_jaxpr(f)(x),
}


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("kind", TRANSFORMS)
def test_each_transformation_has_its_function_call_site_arguments_and_graph(kind, is_jitted, x):
    def energy(batch):
        return jnp.sin(batch["x"]).sum()

    def outer(batch):
        TRANSFORMS[kind](energy, batch)

    with ji.record() as recording:
        (jax.jit(outer) if is_jitted else outer)({"x": x})

    assert tree(recording) == (
        ["jit outer", f"  {kind} energy"] if is_jitted else [f"{kind} energy"]
    )
    trace = recording.traces[-1]
    assert (trace.location.file, trace.location.line) == (
        __file__,
        TRANSFORMS[kind].__code__.co_firstlineno,
    )
    assert {path: x.shape for path, x in trace.arguments.items()} == {"batch['x']": (4,)}
    assert [value.name for value in trace.graph.inputs] == ["batch['x']"]
    assert "sin" in ops(trace.graph)
    assert trace.seconds > 0
    assert trace.error is None


def test_control_flow_nests_under_its_callers(x):
    def keep_going(total):
        return total < 10

    def double(total):
        return total * 2

    def grow(total):
        return jax.lax.while_loop(keep_going, double, total)

    def shrink(total):
        return total / 2

    def advance(total, item):
        return jax.lax.cond(item > 1, grow, shrink, total + item), None

    @jax.jit
    def run(x):
        return jax.lax.scan(advance, x[0], x)[0]

    with ji.record() as recording:
        run(x)

    assert sorted(tree(recording)) == sorted(
        [
            "jit run",
            "  scan advance",
            "    cond grow",
            "      while keep_going",
            "      while double",
            "    cond shrink",
        ]
    )
    assert {"scan", "cond", "while", "mul", "div"} <= set(ops(recording.traces[0].graph))


def test_jax_rewriting_a_jaxpr_is_no_trace_of_the_users(x):
    def cell(state, item):
        return jnp.tanh(state * item), state

    def total(x):
        return jax.lax.scan(jax.checkpoint(cell), x[0], x)[0]

    with ji.record() as recording:
        jax.jit(jax.vmap(jax.grad(total)))(jnp.stack([x, x]))

    assert [trace.kind for trace in recording.traces] == ["jit", "vmap", "grad", "scan", "remat"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f))])
def test_shard_map_is_one_trace(wrap, mesh, x):
    def local(shard):
        return jnp.exp(shard)

    with ji.record() as recording:
        wrap(lambda x: jax.shard_map(local, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(x).sum())(
            x
        )

    (trace,) = [trace for trace in recording.traces if trace.kind == "shard_map"]
    assert trace.name == "local"
    assert "exp" in ops(trace.graph)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_custom_rules_are_traces_inside_the_gradient(wrap, x):
    @jax.custom_vjp
    def clip_gradient(x):
        return x

    def forward(x):
        return x, None

    def backward(_, cotangent):
        return (jnp.tanh(cotangent),)

    clip_gradient.defvjp(forward, backward)

    @jax.custom_jvp
    def soft(x):
        return jnp.exp(x)

    @soft.defjvp
    def soft_rule(primals, tangents):
        return jnp.exp(primals[0]), tangents[0]

    with ji.record() as recording:
        jax.grad(wrap(lambda x: soft(clip_gradient(x)).sum()))(x)

    rules = {trace.name: trace for trace in recording.traces}
    assert [rules[name].kind for name in ("forward", "backward", "soft_rule")] == [
        "custom_vjp",
        "custom_vjp",
        "custom_jvp",
    ]
    assert rules["backward"].parent.kind == "grad"
    assert "tanh" in ops(rules["backward"].graph)


def test_an_eager_gradient_has_a_connected_graph_of_both_passes(x):
    runs = []

    def loss(w, x):
        runs.append(w.shape)
        return jnp.sum(jnp.tanh(w * x))

    with ji.record() as recording:
        jax.grad(loss)(x, x + 1)

    graph = recording.traces[0].graph
    assert len(runs) == 1
    assert {node.phase for node in graph.nodes} == {"forward", "backward"}
    product, tanh = graph.nodes[:2]
    assert [value.name for value in product.inputs] == ["w", "x"]
    assert tanh.inputs == product.outputs


@pytest.mark.parametrize("earlier_calls", [1, 3])
def test_a_function_compiled_before_the_recording_is_shown_without_tracing_it(earlier_calls, x):
    runs = []

    @jax.jit
    def predict(params):
        runs.append(1)
        return jnp.tanh(params["w"])

    for _ in range(earlier_calls):
        predict({"w": x})
    with ji.record() as recording:
        predict({"w": x})

    (trace,) = recording.traces
    assert (trace.name, trace.warm, trace.location.line) == ("predict", True, line_number(-3))
    assert ops(trace.graph) == ["tanh"]
    assert trace.graph.inputs[0].name == "params['w']"
    assert len(runs) == 1


def test_a_trace_that_raises_keeps_its_graph_so_far_and_its_error(x):
    @jax.jit
    def branchy(x):
        y = jnp.cos(x).sum()
        if y > 0:
            return y
        return -y

    with pytest.raises(jax.errors.TracerBoolConversionError), ji.record() as recording:
        branchy(x)

    (trace,) = recording.traces
    assert trace.error.startswith("TracerBoolConversionError")
    assert trace.error_location.text == "if y > 0:"
    assert ops(trace.graph) == ["cos", "reduce_sum", "gt"]
    assert trace.graph.partial
    assert trace.graph.inputs[0].name == "x"


def test_an_error_in_an_eager_gradient_keeps_the_graph_so_far(x):
    with pytest.raises(TypeError), ji.record() as recording:
        jax.grad(lambda x: jnp.exp(x) @ jnp.ones(3))(x)

    assert "exp" in ops(recording.traces[0].graph)
    assert "TypeError" in recording.traces[0].error


def test_a_result_that_jax_rejects_is_the_traces_error(x):
    with pytest.raises(TypeError), ji.record() as recording:
        jax.jit(lambda x: (jnp.sin(x), "text"))(x)

    assert "TypeError" in recording.traces[0].error
    assert ops(recording.traces[0].graph) == ["sin"]


def test_jnp_functions_are_kept_out_of_the_users_traces():
    with ji.record() as recording:
        jnp.cumsum(jnp.ones((7, 13, 3)), axis=1)

    assert recording.traces == recording.cache_entries == []
    assert "cumsum" in [trace.name for trace in recording.internal_traces]


def test_a_jax_function_that_the_user_transforms_is_the_users(x):
    with ji.record() as recording:
        jax.jit(jax.nn.softmax)(x)
        jax.vmap(jnp.sin)(x)

    assert tree(recording) == ["jit softmax", "vmap sin"]


def test_arguments_are_named_through_named_tuples_and_keywords(x):
    from collections import namedtuple

    state = namedtuple("State", "mean count")(x, 3)
    with ji.record() as recording:
        jax.jit(lambda state, *, scale: state.mean * scale)(state, scale=x[:1])

    paths = ["state.mean", "state.count", "scale"]
    assert list(recording.traces[0].arguments) == paths
    assert [value.name for value in recording.traces[0].graph.inputs] == paths


def test_inputs_carry_their_sharding(mesh, x):
    sharded = jax.device_put(x, jax.NamedSharding(mesh, P("i")))
    with ji.record() as recording:
        jax.jit(lambda x: x + 1)(sharded)

    sharding = recording.traces[0].graph.inputs[0].type.sharding
    assert (sharding.text, sharding.parts) == ("P('i') over mesh(i=2)", (2,))


def test_an_eager_gradient_keeps_its_backward_pass_when_jax_compiles_the_seed(x):
    jax.clear_caches()
    with ji.record() as recording:
        jax.grad(lambda x: jnp.sin(x).sum())(x)

    assert recording.traces[0].graph.nodes[-1].phase == "backward"


def test_a_loop_that_jax_writes_around_the_users_function_is_the_users(x):
    def halve(item):
        return item / 2

    with ji.record() as recording:
        jax.lax.map(halve, x)

    assert tree(recording) == ["scan halve"]


def test_a_gradient_that_stops_between_its_passes_is_in_the_enclosing_graph(x):
    with ji.record() as recording, pytest.raises(TypeError, match="scalar-output"):
        jax.jit(jax.grad(lambda x: jnp.sin(x)))(x)
    assert "sin" in ops(recording.traces[0].graph)
    assert [finding.kind for finding in recording.findings] == ["trace-error"]
    assert "sin" in str(recording) and recording.to_html()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_outside_jit_operations_read_a_numpy_argument_by_its_name(dtype):
    with ji.record() as recording:
        jax.vmap(lambda x, y: y - x)(np.arange(3, dtype=dtype), np.ones(3, dtype))
    assert [x.name for x in recording.traces[0].graph.nodes[-1].inputs] == ["y", "x"]
