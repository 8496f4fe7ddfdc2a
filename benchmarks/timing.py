"""How true a timing is, and how much of a profile reaches the user's lines."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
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


def planted(params: Any, copies: int) -> Any:
    return jnp.sort(jnp.tile(params["embed"], (copies, 1)), axis=0)[7].sum()  # planted


def with_slow_line(args: Any) -> Callable[..., Any]:
    """The GPT's gradient, with a line that by a hand-written clock is slower than all the rest."""
    rest_s, copies = by_hand(jax.jit(jax.grad(gpt.loss)), args), 16
    while by_hand(jax.jit(jax.grad(partial(planted, copies=copies))), args[:1]) < rest_s:
        copies *= 4
    return jax.grad(lambda params, tokens: gpt.loss(params, tokens) + planted(params, copies))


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
    lines = ji.inspect(with_slow_line(args), *args).profile().by_line
    is_planted = [bool(x.location and x.location.text.endswith("# planted")) for x in lines]
    rank = is_planted.index(True) + 1 if any(is_planted) else float("inf")
    yield Figure(f"Rank of a slow line planted in it {on}", rank, 1, "")
    # On a GPU, XLA leaves the products of cuBLAS out of its count.
    on_cpu = jax.jit(jax.grad(gpt.loss)).lower(*jax.device_put(args, jax.devices("cpu")[0]))
    whole = profile.roofline.whole
    counted = on_cpu.compile().cost_analysis()["flops"], profile.bytes_accessed
    pairs = zip(("FLOPs", "Bytes"), (whole.flops, whole.nbytes), counted, strict=True)
    for noun, ours, theirs in pairs:
        error = 100 * abs(ours / theirs - 1) if theirs else float("inf")
        yield Figure(f"{noun} in its roofline {on}, off XLA's own count by", error, 10, "%")
    large = jax.device_put(jnp.ones((2**13, 2**14)), device)
    copy = ji.inspect(jnp.negative, large).profile().roofline
    share = 100 * copy.whole.bytes_per_s / copy.bytes_per_s
    yield Figure(f"Traffic of a large elementwise operation {on}, of the limit", share, 110, "%")


def figures() -> Iterator[Figure]:
    return figures_on(jax.devices("cpu")[0])
