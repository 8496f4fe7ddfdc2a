"""What the page of a large program costs."""

from collections.abc import Iterator

import jax
from harness import Figure, gpt, ratio

import jaxinspect as ji
from jaxinspect.render.grouping import group
from jaxinspect.render.scene import scene_of


def figures() -> Iterator[Figure]:
    params, tokens = gpt.init(48), gpt.batch()

    def page() -> str:
        return ji.inspect(jax.grad(gpt.loss), params, tokens).to_html()

    def jaxpr() -> str:
        return str(jax.make_jaxpr(jax.grad(gpt.loss))(params, tokens))

    yield Figure("48-layer gradient, page ÷ printed jaxpr", ratio(page, jaxpr, 7), 1.5)
    yield Figure("Size of that page", len(page().encode()) / 1e6, 1.5, " MB")
    first_view = scene_of(group(ji.inspect(jax.grad(gpt.loss), params, tokens).graph))
    yield Figure("Boxes at its first view", len(first_view.items), 40, "")
