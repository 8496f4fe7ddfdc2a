"""What the page of a large program costs."""

import gc
import tracemalloc
from collections.abc import Callable, Iterator

import jax
from harness import Figure, gpt, ratio

import jaxinspect as ji


def page_maker(layers: int) -> Callable[[], str]:
    params, tokens = gpt.init(layers), gpt.batch()
    return lambda: ji.inspect(jax.grad(gpt.loss), params, tokens).to_html()


def peak_bytes(work: Callable[[], object]) -> int:
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def figures() -> Iterator[Figure]:
    params, tokens = gpt.init(48), gpt.batch()
    page = page_maker(48)

    def jaxpr() -> str:
        return str(jax.make_jaxpr(jax.grad(gpt.loss))(params, tokens))

    yield Figure("48-layer gradient, page ÷ printed jaxpr", ratio(page, jaxpr, 11), 1.0)
    yield Figure("Size of that page", len(page().encode()) / 1e6, 1.5, " MB")
    picture = ji.inspect(jax.grad(gpt.loss), params, tokens).to_svg()
    yield Figure("Boxes at its first view", picture.count('class="item '), 40, "")

    large = page_maker(480)
    yield Figure("The page's time, at 480 layers ÷ at 48", ratio(large, page, 3), 12)
    yield Figure("Its peak Python memory, likewise", peak_bytes(large) / peak_bytes(page), 12)
