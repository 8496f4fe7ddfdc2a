"""What the page of a large program costs."""

import gc
import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from harness import Figure, gpt, ratio, ratio_of_timers

import jaxinspect as ji

_FIRST_USE = """
import time, jax, gpt
arguments = jax.block_until_ready((gpt.init(48), gpt.batch()))
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
_PAGE = "import jaxinspect as ji; ji.inspect(jax.grad(gpt.loss), *arguments).to_html()"
_PRINTOUT = "str(jax.make_jaxpr(jax.grad(gpt.loss))(*arguments))"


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


def first_use_ratio(rounds: int) -> float:
    """Page ÷ printout, each the first in a process of its own. Importing jaxinspect is counted."""
    with tempfile.TemporaryDirectory() as bytecode:
        # An installed package has its bytecode. Here the round that warms up writes it.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}

        def seconds_of(work: str) -> float:
            command = [sys.executable, "-c", _FIRST_USE.format(work)]
            return float(subprocess.check_output(command, cwd=Path(gpt.__file__).parent, env=env))

        return ratio_of_timers(lambda: seconds_of(_PAGE), lambda: seconds_of(_PRINTOUT), rounds)


def figures() -> Iterator[Figure]:
    params, tokens = gpt.init(48), gpt.batch()
    page = page_maker(48)

    def jaxpr() -> str:
        return str(jax.make_jaxpr(jax.grad(gpt.loss))(params, tokens))

    yield Figure("48-layer gradient, page ÷ printed jaxpr", ratio(page, jaxpr, 11), 1.0)
    yield Figure("The same, each the first in a fresh process", first_use_ratio(5), 1.0)
    yield Figure("Size of that page", len(page().encode()) / 1e6, 1.5, " MB")
    picture = ji.inspect(jax.grad(gpt.loss), params, tokens).to_svg()
    yield Figure("Boxes at its first view", picture.count('class="item '), 40, "")

    large = page_maker(480)
    yield Figure("The page's time, at 480 layers ÷ at 48", ratio(large, page, 3), 12)
    yield Figure("Its peak Python memory, likewise", peak_bytes(large) / peak_bytes(page), 12)
