"""What an adjoint with its pairing costs."""

from collections.abc import Iterator

import jax
from harness import Figure, gpt, ratio

import jaxinspect as ji


def figures() -> Iterator[Figure]:
    tokens = gpt.batch()
    shapes = {layers: jax.eval_shape(lambda n=layers: gpt.init(n)) for layers in (48, 96)}
    # Each round gets a program that nothing has been asked of yet.
    fresh = {
        layers: [
            ji.inspect(lambda p, t: gpt.loss(p, t), shapes[layers], tokens) for _ in range(count)
        ]
        for layers, count in ((48, 13), (96, 4))
    }

    def paired(layers: int = 48) -> ji.Graph:
        return fresh[layers].pop().adjoint().graph

    def plain() -> object:
        return jax.make_jaxpr(jax.grad(gpt.loss))(shapes[48], tokens)

    yield Figure(
        "48-layer adjoint with its pairs ÷ the gradient's jaxpr", ratio(paired, plain, 7), 1.5
    )
    growth = ratio(lambda: paired(96), paired, 3) / 2
    yield Figure("The same per layer, at 96 layers ÷ at 48", growth, 1.25)
    boxes = fresh[48].pop().adjoint().to_svg().count('class="item ')
    yield Figure("Boxes in the mirrored first view", boxes, 60, "")
