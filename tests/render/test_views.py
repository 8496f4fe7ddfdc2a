import jax
import jax.numpy as jnp
import pytest
from workloads import gpt

import jaxinspect as ji
from jaxinspect.render import views
from jaxinspect.render.drawings import Drawings


def stack_of(layer):
    def model(params, tokens):
        x = params["embed"][tokens]
        for p in params["blocks"]:
            x = layer(p, x)
        return x.sum()

    return model


def controlled(p, x):
    x, _ = jax.lax.scan(lambda x, _: (gpt.mlp(p, x), None), x, length=2)
    jax.debug.print("{}", x.sum())
    return jax.lax.cond(x.sum() > 0, jax.nn.relu, lambda x: gpt.layer_norm(p["norm1"], x), x)


def views_of(program):
    return views.Views(program.graph, Drawings())


def assert_copies_are_as_if_drawn(program):
    found = views_of(program)
    opening = {n: x for n, x in enumerate(found.boxes) if x.children and x.kind != "repeat"}
    assert found.by_number == {number: found._view(box) for number, box in opening.items()}


@pytest.mark.parametrize("derive", [lambda f: f, jax.grad], ids=["forward", "gradient"])
@pytest.mark.parametrize(
    "layer", [gpt.block, jax.jit(gpt.mlp), jax.checkpoint(gpt.mlp), controlled]
)
def test_each_layer_has_the_view_that_it_would_have_alone(layer, derive):
    params = jax.eval_shape(lambda: gpt.init(12))
    assert_copies_are_as_if_drawn(ji.inspect(derive(stack_of(layer)), params, gpt.batch()))


def layer(a, b, x):
    return jnp.tanh(x * a + b) * b


def test_layers_that_differ_only_in_wiring_names_or_gradients_keep_their_own_views():
    def model(p, fixed, x):
        for a, b in [
            (p[0]["a"], p[0]["b"]),
            (p[1]["a"], p[1]["b"]),
            (p[2]["a"], p[2]["a"]),
            (p[3]["a"], p[4]["b"]),
            (p[4]["b"], p[4]["a"]),
            (p[10]["a"], p[10]["b"]),
            (fixed[0]["a"], fixed[0]["b"]),
            (jax.lax.stop_gradient(p[5]["a"]), jax.lax.stop_gradient(p[5]["b"])),
            (-p[6]["a"], -p[6]["b"]),
        ]:
            x = layer(a, b, x)
        return x.sum()

    p = [{"a": jnp.ones(3), "b": jnp.ones(3)}] * 11
    program = ji.inspect(model, p, p, jnp.ones(3))
    assert_copies_are_as_if_drawn(program)
    assert_copies_are_as_if_drawn(program.adjoint())


def test_more_layers_need_no_more_scenes(monkeypatch):
    def scenes_for(layers):
        params, scenes = jax.eval_shape(lambda: gpt.init(layers)), []
        program = ji.inspect(jax.grad(gpt.loss), params, gpt.batch())
        with monkeypatch.context() as patch:
            view_of = views.view_of
            patch.setattr(views, "view_of", lambda *args: scenes.append(1) or view_of(*args))
            views_of(program)
        return len(scenes)

    assert scenes_for(9) == scenes_for(5)
