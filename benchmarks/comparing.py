"""How often `compare` names a planted change, and what it costs on the 12-layer gradient."""

import gc
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from harness import Figure, gpt, seconds

import jaxinspect as ji
from jaxinspect.numerics.sweeps import Sweep

GENERATED, PLANTED_IN_GPT = 40, 40
GPT_FUNCTIONS = ["linear", "layer_norm", "attention", "mlp", "block", "model", "loss"]


def trial(ours: Any, theirs: Any, args: tuple[Any, ...], line: int, seed: int) -> bool:
    """In turn forward and differentiated, and with the change on either side."""
    transform = jax.grad if seed % 2 else lambda function: function
    ours, theirs = (ours, theirs) if seed % 4 < 2 else (theirs, ours)
    first = ji.inspect(transform(ours), *args).compare(transform(theirs)).first
    return bool(first and first.location and first.location.line == line)


def planted_figures() -> Iterator[Figure]:
    import planting

    rng = np.random.default_rng(0)
    args = tuple(rng.standard_normal(shape, np.float32) for shape in ((6, 8), (8, 8)))
    right, alarms = [], []
    for seed in range(GENERATED):
        text, equal = planting.generated(seed)
        changed, line = planting.planted(text, ["program"], seed)
        plain, respelt, edited = (planting.loaded(x, "program") for x in (text, equal, changed))
        right.append(trial(edited, plain, args, line, seed))
        alarms.append(bool(ji.inspect(jax.grad(plain), *args).compare(jax.grad(respelt))))
    yield Figure(f"Planted lines missed, in {GENERATED} generated programs", percent(right), 5, "%")
    yield Figure("Differences found where those were only respelt", sum(alarms), 0, "")
    # A model as it starts has biases of 0 and scales of 1, which hide a changed sign.
    params = jax.tree.map(lambda x: x + 0.1 * rng.standard_normal(x.shape, np.float32), gpt.init(2))
    right = []
    for seed in range(PLANTED_IN_GPT):
        changed, line = planting.planted(planting.GPT, GPT_FUNCTIONS, seed)
        plain, edited = (planting.loaded(x, "loss") for x in (planting.GPT, changed))
        right.append(trial(edited, plain, (params, gpt.batch()), line, seed))
    yield Figure(
        f"Planted lines missed, in {PLANTED_IN_GPT} edits of the GPT", percent(right), 5, "%"
    )


def percent(right: list[bool]) -> float:
    return 100 * right.count(False) / len(right)


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that Python and NumPy hold, with JAX's arrays, read after each tenth operation."""
    gc.collect()
    before, applied, peak, count = sum(x.nbytes for x in jax.live_arrays()), Sweep.applied, 0, 0

    def measured(*args: Any) -> None:
        nonlocal peak, count
        applied(*args)
        if (count := count + 1) % 10 == 0:
            held = sum(x.nbytes for x in jax.live_arrays()) - before
            peak = max(peak, held + tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        with mock.patch.object(Sweep, "applied", measured):
            work()
    finally:
        tracemalloc.stop()
    return peak


def cost_figures() -> Iterator[Figure]:
    model = gpt.init(12), gpt.batch()
    for name in ("float64", "eager", "another function"):
        jax.clear_caches()
        gradient = jax.jit(jax.grad(gpt.loss))
        first = seconds(lambda f=gradient: jax.block_until_ready(f(*model)))  # type: ignore[misc]
        against = jax.grad(gpt.loss) if name == "another function" else name
        program = ji.inspect(gradient, *model)
        cost = seconds(lambda p=program, x=against: p.compare(x))  # type: ignore[misc]
        yield Figure(
            f"Comparing the 12-layer gradient with {name} ÷ its first call", cost / first, 5
        )
    sizes = gradient.lower(*model).compile().memory_analysis()
    own = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    program.compare("float64")
    used = peak_bytes(lambda: program.compare("float64"))
    yield Figure("The memory of that comparison with float64 ÷ the program's peak", used / own, 3)


def figures() -> Iterator[Figure]:
    yield from cost_figures()
    yield from planted_figures()
