"""How often `compare` names a planted change, and what it costs on the 12-layer gradient."""

import gc
import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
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


def generated_figures() -> Iterator[Figure]:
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


def gpt_figures() -> Iterator[Figure]:
    import planting

    # A model as it starts has biases of 0 and scales of 1, which hide a changed sign.
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + 0.1 * rng.standard_normal(x.shape, np.float32), gpt.init(2))
    args, plain = (params, gpt.batch()), planting.loaded(planting.GPT, "loss")
    right: list[bool] = []
    for seed in itertools.count():
        changed, line = planting.planted(planting.GPT, GPT_FUNCTIONS, seed)
        edited = planting.loaded(changed, "loss")
        # A factor before a layer norm changes no result, and is no difference.
        if not np.isclose(edited(*args), plain(*args), rtol=1e-6, atol=0):
            right.append(trial(edited, plain, args, line, seed))
        if len(right) == PLANTED_IN_GPT:
            break
    work = f"Planted lines missed, in {PLANTED_IN_GPT} edits of the GPT"
    yield Figure(work, percent(right), 5, "%")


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
        first = seconds(partial(call, gradient, model))
        against = jax.grad(gpt.loss) if name == "another function" else name
        program = ji.inspect(gradient, *model)
        cost = seconds(partial(program.compare, against))
        yield Figure(
            f"Comparing the 12-layer gradient with {name} ÷ its first call", cost / first, 5
        )
    sizes = gradient.lower(*model).compile().memory_analysis()
    own = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    program.compare("float64")
    used = peak_bytes(lambda: program.compare("float64"))
    yield Figure("The memory of that comparison with float64 ÷ the program's peak", used / own, 3)


def diagnosis_figures() -> Iterator[Figure]:
    optimizer = optax.adam(1e-3)
    params, tokens = gpt.init(12), gpt.batch()
    for dtype in ("float32", "bfloat16"):

        def step(params: Any, state: Any, tokens: Any, dtype: str = dtype) -> Any:
            def loss(params: Any) -> Any:
                return gpt.loss(jax.tree.map(partial(jnp.asarray, dtype=dtype), params), tokens)

            updates, state = optimizer.update(jax.grad(loss)(params), state)
            return optax.apply_updates(params, updates), state

        args = params, optimizer.init(params), tokens
        jax.clear_caches()
        with ji.record() as recording:
            first = seconds(partial(call, jax.jit(step), args))
        work = f"Diagnosing a healthy 12-layer Adam step in {dtype} ÷ its first call"
        yield Figure(work, seconds(recording.diagnose) / first, 2)
        assert not [x for x in recording.findings if x.is_at_least("warning")], recording.findings


def call(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    jax.block_until_ready(function(*args))


def figures() -> Iterator[Figure]:
    yield from cost_figures()
    yield from diagnosis_figures()
    yield from generated_figures()
    yield from gpt_figures()
