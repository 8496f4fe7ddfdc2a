"""How true a timing is, and how much of a profile reaches the user's lines."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from harness import Figure, gpt

import jaxinspect as ji


def by_hand(function: Callable[..., Any], args: Any) -> float:
    for _ in range(10):
        jax.block_until_ready(function(*args))
    samples, end = [], time.perf_counter() + 0.5
    while (start := time.perf_counter()) < end:
        jax.block_until_ready(function(*args))
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def planted_loss(params: Any, tokens: Any) -> Any:
    spread = jnp.sort(jnp.tile(params["embed"], (16, 1)), axis=0)  # planted
    return gpt.loss(params, tokens) + spread[7].sum()


def figures_on(device: Any) -> Iterator[Figure]:
    args, on = jax.device_put((gpt.init(2), gpt.batch()), device), f"on {device.platform}"
    square = jax.device_put((jnp.ones((512, 512)),), device)
    for name, function, given in (
        ("the GPT gradient", jax.jit(jax.grad(gpt.loss)), args),
        ("a matrix product", jax.jit(lambda x: x @ x), square),
    ):
        program = ji.inspect(function, *given)
        ratios = [program.time()[0].run_s / by_hand(function, given) for _ in range(5)]
        error = 100 * abs(statistics.median(ratios) - 1)
        yield Figure(f"run_s of {name} {on}, off a hand-written loop's by", error, 10, "%")
    profile = ji.inspect(jax.grad(gpt.loss), *args).profile()
    lost = 100 * profile.unattributed_s / profile.operations_s if profile.operations else 100
    yield Figure(f"Operation time of the GPT gradient {on} that reaches no node", lost, 10, "%")
    lines = ji.inspect(jax.grad(planted_loss), *args).profile().by_line
    is_planted = [bool(x.location and x.location.text.endswith("# planted")) for x in lines]
    rank = is_planted.index(True) + 1 if any(is_planted) else float("inf")
    yield Figure(f"Rank of a slow line planted in it {on}", rank, 1, "")
    whole, counted = profile.roofline.whole, (profile.flops, profile.bytes_accessed)
    pairs = zip(("FLOPs", "Bytes"), (whole.flops, whole.nbytes), counted, strict=True)
    for noun, ours, theirs in pairs:
        error = 100 * abs(ours / theirs - 1) if theirs else float("inf")
        yield Figure(f"{noun} in its roofline {on}, off XLA's own count by", error, 10, "%")


def figures() -> Iterator[Figure]:
    return figures_on(jax.devices("cpu")[0])
