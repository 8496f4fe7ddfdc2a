"""What the page of a large program costs."""

from collections.abc import Iterator

import jax
from harness import Figure, gpt, ratio

import jaxinspect as ji


def figures() -> Iterator[Figure]:
    params, tokens = gpt.init(48), gpt.batch()

    def page() -> str:
        return ji.inspect(jax.grad(gpt.loss), params, tokens).to_html()

    def jaxpr() -> str:
        return str(jax.make_jaxpr(jax.grad(gpt.loss))(params, tokens))

    yield Figure("48-layer gradient, page ÷ printed jaxpr", ratio(page, jaxpr, 7), 1.5)
    yield Figure("Size of that page", len(page().encode()) / 1e6, 1.5, " MB")
    picture = ji.inspect(jax.grad(gpt.loss), params, tokens).to_svg()
    yield Figure("Boxes at its first view", picture.count('class="item '), 40, "")
