"""Search in a model of many equal layers."""

import jax.numpy as jnp
from flax import nnx
from playwright.sync_api import expect

import jaxinspect as ji


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 4, dropout_rate=0.1, decode=False, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])

    def __call__(self, x):
        x = x + self.attention(x, deterministic=True)
        for layer in self.layers:
            x = layer(x)
        return x


class Net(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([Block(rngs) for _ in range(8)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def test_each_row_names_its_layer_and_a_layer_is_found_by_its_number(show):
    panel = show(ji.inspect(lambda model, x: model(x), Net(nnx.Rngs(0)), jnp.ones((1, 3, 4))))
    rows = panel.search("softmax")
    for index in range(8):
        expect(rows.nth(index)).to_contain_text(f"model.blocks[{index}].attention")
    expect(panel.search("blocks[5] softmax")).to_contain_text(["model.blocks[5].attention"])
    expect(panel.search("blocks[2].layers[1]").locator("b").first).to_have_text("layers[1]")
    expect(panel.search("Block #7").locator("b")).to_have_text(["blocks[7]"])
    panel.search("Block #7").click()
    expect(panel.details).to_contain_text("model.blocks[7]")


def test_instances_without_a_path_are_found_by_their_place_in_the_repeat(show):
    def damp(x):
        return jnp.tanh(x) * 0.5

    def deep(x):
        for _ in range(4):
            x = damp(x)
        return x

    panel = show(ji.inspect(deep, 1.0))
    expect(panel.search("damp #2").locator("b")).to_have_text(["damp #2"])
    expect(panel.search("tanh").nth(3)).to_contain_text("damp #3")
