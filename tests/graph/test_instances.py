"""Nodes, findings, arguments and results go by the paths of the user's model."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxinspect as ji
from jaxinspect.model.paths import is_within, short_name

X = jnp.ones((3, 2))


class Root(nnx.Module):
    def __init__(self, shift):
        self.shift = nnx.Param(jnp.float32(shift))

    def __call__(self, x):
        return jnp.sqrt(x * x + self.shift)


class Squash(nnx.Module):
    def __call__(self, x):
        return jnp.tanh(x)


class Block(nnx.Module):
    def __init__(self, shift, rngs):
        self.linear, self.root = nnx.Linear(2, 2, rngs=rngs), Root(shift)
        self.before, self.after = Squash(), Squash()

    def __call__(self, x):
        return self.after(self.root(self.linear(self.before(x))))


class Model(nnx.Module):
    def __init__(self, bad=None):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.data([Block(-1e3 if i == bad else 1.0, rngs) for i in range(3)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def train_step(model, optimizer, x):
    loss, gradient = nnx.value_and_grad(lambda model: model(x).sum())(model)
    optimizer.update(model, gradient)
    return {"loss": loss}


def with_optimizer(model):
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def recorded(function, *args, **kwargs):
    with ji.record() as recording:
        function(*args, **kwargs)
    return recording


def modules(graph, op, phase="forward"):
    return [x.module for x in graph.nodes if x.op == op and x.phase == phase]


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_finding_names_the_block_that_made_the_nan(is_warm):
    step = nnx.jit(train_step)
    if is_warm:
        step(*with_optimizer(Model()), X)
    finding = recorded(step, *with_optimizer(Model(bad=1)), X).diagnose()[0]
    assert finding.module == "model.blocks[1].root"
    assert "model.blocks[1].root" in str(finding).splitlines()[0]


def test_layers_without_parameters_and_backward_nodes_are_named():
    graph = recorded(nnx.jit(train_step), *with_optimizer(Model()), X).traces[0].graph
    assert modules(graph, "tanh") == [
        f"model.blocks[{i}].{name}" for i in range(3) for name in ("before", "after")
    ]
    assert modules(graph, "dot_general", "backward")[0] == "model.blocks[2].linear"


@pytest.mark.parametrize("by_keyword", [False, True])
def test_what_nnx_updates_in_place_has_its_parameter_path(by_keyword):
    model, optimizer = with_optimizer(Model())
    args, kwargs = ((), {"optimizer": optimizer}) if by_keyword else ((optimizer,), {})
    graph = recorded(nnx.jit(train_step), model, *args, x=X, **kwargs).traces[0].graph
    inputs = {x.name: str(x.type) for x in graph.inputs}
    outputs = dict(zip(graph.body.output_names, (str(x.type) for x in graph.outputs), strict=True))
    assert inputs["model.blocks[0].linear.kernel"] == "f32[2,2]"
    assert (inputs.pop("x"), outputs.pop("result['loss']")) == ("f32[3,2]", "f32[]")
    assert inputs == outputs


@pytest.mark.parametrize("jit", [nnx.jit, jax.jit])
def test_a_returned_gradient_is_spelled_like_its_model(jit):
    def gradient(model, x):
        return nnx.value_and_grad(lambda model: model(x).sum())(model)

    graph = recorded(jit(gradient), Model(), X).traces[0].graph
    assert "result[1].blocks[2].linear.kernel" in graph.body.output_names


def test_a_split_state_reads_like_its_model():
    graphdef, state = nnx.split(Model())

    def apply(state, x):
        return nnx.merge(graphdef, state)(x), state

    graph = recorded(jax.jit(apply), state, X).traces[0].graph
    assert modules(graph, "sqrt") == [f"state.blocks[{i}].root" for i in range(3)]
    assert "result[1].blocks[0].linear.kernel" in graph.body.output_names


def test_a_model_that_is_closed_over_goes_by_its_variable():
    net = Model()
    expected = [f"net.blocks[{i}].linear" for i in range(3)]
    assert modules(ji.inspect(lambda x: net(x), X).graph, "dot_general") == expected
    assert (
        modules(recorded(jax.jit(lambda x: net(x)), X).traces[0].graph, "dot_general") == expected
    )


class Log(eqx.Module):
    def __call__(self, x, *, key=None):
        return jnp.log(x)


def test_equinox_layers_are_named_through_vmap_casts_and_checkpoints():
    keys = jax.random.split(jax.random.key(0), 2)
    layers = [eqx.nn.Linear(2, 2, key=keys[0]), Log(), eqx.nn.Linear(2, 2, key=keys[1]), Log()]

    @eqx.filter_jit
    def step(model, x):
        def loss(model):
            model = jax.tree.map(lambda w: w.astype(jnp.bfloat16), model)
            return jax.vmap(eqx.filter_checkpoint(model))(x).sum()

        return eqx.filter_value_and_grad(loss)(model)

    graph = recorded(step, eqx.nn.Sequential(layers), X).traces[0].graph
    assert modules(graph, "dot_general") == ["model.layers[0]", "model.layers[2]"]
    assert modules(graph, "log") == ["model.layers[1]", "model.layers[3]"]
    assert graph.body.output_names[:3] == ("", "result[0]", "result[1].layers[0].weight")


def test_a_jitted_model_calls_itself_self():
    mlp = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    graph = recorded(eqx.filter_jit(mlp), X[0]).traces[0].graph
    assert modules(graph, "dot_general") == ["self.layers[0]", "self.layers[1]"]


class Tied(eqx.Module):
    embed: eqx.nn.Linear
    head: eqx.nn.Linear

    def __call__(self, x):
        return self.head(self.embed(x) @ self.embed.weight)


def test_a_weight_that_the_parent_reads_leaves_the_operation_with_the_parent():
    layers = [eqx.nn.Linear(2, 2, key=key) for key in jax.random.split(jax.random.key(0))]
    graph = ji.inspect(lambda model, x: model(x), Tied(*layers), X[0]).graph
    assert modules(graph, "dot_general") == ["model.embed", "model", "model.head"]


class LinenSquash(nn.Module):
    def __call__(self, x):
        return jnp.tanh(x)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.exp(LinenSquash(name="squash")(nn.Dense(2, use_bias=False)(x)))


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = LinenBlock()(x)
        return x


def test_linen_layers_go_by_the_keys_of_their_parameters():
    def loss(params, batch):
        return (LinenModel().apply({"params": params}, batch["x"]) - batch["y"]).sum()

    params = LinenModel().init(jax.random.key(0), X)["params"]
    graph = recorded(jax.jit(jax.grad(loss)), params, {"x": X, "y": X}).traces[0].graph
    blocks = [f"params['LinenBlock_{i}']" for i in range(2)]
    assert modules(graph, "dot_general") == [f"{x}['Dense_0']" for x in blocks]
    assert modules(graph, "tanh") == [f"{x}['squash']" for x in blocks]
    assert modules(graph, "exp") == blocks


def test_the_layers_of_a_frozen_backbone_keep_their_own_names():
    class Probe(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(jnp.sin(jax.lax.stop_gradient(LinenBlock()(x))))

    def loss(params, x):
        return Probe().apply({"params": params}, x).sum()

    params = Probe().init(jax.random.key(0), X)["params"]
    graph = recorded(jax.jit(jax.grad(loss)), params, X).traces[0].graph
    layers = ["params['LinenBlock_0']['Dense_0']", "params['Dense_0']"]
    assert (modules(graph, "dot_general"), modules(graph, "sin")) == (layers, ["params"])


def test_a_layer_whose_call_is_that_of_a_private_base_class_is_named():
    model, image = nn.Sequential([nn.Conv(2, (1,)), nn.Conv(2, (1,))]), X[None]
    params = model.init(jax.random.key(0), image)["params"]
    graph = ji.inspect(lambda params: model.apply({"params": params}, image), params).graph
    assert modules(graph, "conv_general_dilated") == [f"params['layers_{i}']" for i in range(2)]


def dense(layer, x):
    return jnp.tanh(x @ layer["w"] + layer["b"])


def by_function(params, batch):
    x = batch["x"]
    for layer in params["layers"]:
        x = dense(layer, x)
    return jnp.exp(x - batch["y"]).sum()


def by_loop(params, batch):
    x = batch["x"]
    for layer in params["layers"]:
        x = x + jnp.tanh(x @ layer["w"] + layer["b"])
    return jnp.exp(x - batch["y"]).sum()


@pytest.mark.parametrize("loss", [by_function, by_loop])
def test_plain_jax_has_layers_too(loss):
    params = {"layers": [{"w": jnp.eye(2), "b": X[0]} for _ in range(3)]}
    graph = ji.inspect(jax.grad(loss), params, {"x": X, "y": X}).graph
    assert modules(graph, "tanh") == [f"params['layers'][{i}]" for i in range(3)]
    assert modules(graph, "exp") == [""]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("model.blocks[4]", "blocks[4]"),
        ("model.blocks[4].attention", "attention"),
        ("params['a.b']['layers'][1][2]", "layers[1][2]"),
        ("model", "model"),
    ],
)
def test_a_box_takes_the_last_name_of_its_path(path, name):
    assert short_name(path) == name


def test_a_longer_name_is_not_within_a_shorter_one():
    assert is_within("model.norm.scale", "model.norm")
    assert not is_within("model.norm2.scale", "model.norm")
