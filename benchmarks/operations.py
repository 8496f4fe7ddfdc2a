"""Whether a profile finds the slow line, for operations that XLA rewrites in many ways."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from harness import Figure
from jax import lax
from timing import by_hand

import jaxinspect as ji

_CLEARLY_SLOWEST = 0.6


class Shares(NamedTuple):
    """Fractions of a function's time. The first two are those of its one slow operation."""

    by_hand: float
    profiled: float
    unattributed: float
    is_first: bool


def convolved(x: Any) -> Any:
    images, kernel = x.reshape(16, 32, 32, 32), x[:32, :288].reshape(32, 32, 3, 3)
    return lax.conv(images, kernel, (1, 1), "SAME")


def pooled(x: Any) -> Any:
    return lax.reduce_window(x, -jnp.inf, lax.max, (5, 5), (1, 1), "SAME")


def rows_of(x: Any) -> Any:
    return (x * 500).astype(int).reshape(-1)[:8192] % 512


# Each is given an f32[512,1024].
OPERATIONS: dict[str, Callable[[Any], Any]] = {
    "cumsum": lambda x: jnp.cumsum(x, axis=0),
    "cumprod": lambda x: jnp.cumprod(x, axis=1),
    "cummax": lambda x: lax.cummax(x, axis=0, reverse=True),
    "cumlogsumexp": lambda x: lax.cumlogsumexp(x, axis=1),
    "sort": lambda x: jnp.sort(x[:128], axis=1),
    "top_k": lambda x: lax.top_k(x, 16)[0],
    "median": lambda x: jnp.median(x[:128], axis=0),
    "matmul": lambda x: x.T @ x,
    "batched einsum": lambda x: jnp.einsum("ibk,jbk->bji", *[x.reshape(512, 8, 128)] * 2),
    "convolution": convolved,
    "max pool": pooled,
    "gather": lambda x: x[rows_of(x)],
    "scatter": lambda x: x.at[rows_of(x)].add(x[0]),
    "fft": lambda x: jnp.abs(jnp.fft.fft2(x)),
    "cholesky": lambda x: jnp.linalg.cholesky(x[:, :512] + 512 * jnp.eye(512)),
    "solve": lambda x: jnp.linalg.solve(x[:, :512] + jnp.eye(512), x),
    "eigh": lambda x: jnp.linalg.eigh(x[:256, :256])[1],
    "softmax": lambda x: jax.nn.softmax(x[:, None, :256] * x[:16, :256], axis=0),
    "variance": lambda x: jnp.var(x[:, None, :256] * x[:64, :256], axis=(0, 2)),
    "argmax": lambda x: x[jnp.argmax(x[:, None] * x[:16], axis=0)[:, 0]],
    "normal": lambda x: x * jax.random.normal(jax.random.key(x[0, 0].astype(int)), x.shape),
    "scan": lambda x: lax.scan(lambda c, r: (jnp.tanh(x @ (c[0] + r)), c), x[:, 0], x[:64])[1],
    "associative scan": lambda x: lax.associative_scan(jnp.logaddexp, x),
    "searchsorted": lambda x: x * jnp.searchsorted(jnp.arange(1024.0) / 1024, x),
}


def around(operation: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        x = x * 0.5 + 0.25
        y = operation(x)
        return y * y

    return function


def with_gradient(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def gradient(x: Any) -> Any:
        result, pull_back = jax.vjp(function, x)
        return result, pull_back(result)

    return gradient


def is_neighbour(share: Any) -> bool:
    """Whether it is a line of `around` other than the operation's own."""
    at = share.location
    return at is None or (at.function.endswith("function") and "operation(x)" not in at.text)


def measure(name: str, is_gradient: bool) -> Shares:
    x = jax.random.uniform(jax.random.key(0), (512, 1024))
    operation, wrap = OPERATIONS[name], with_gradient if is_gradient else lambda f: f
    whole = jax.jit(wrap(around(operation)))
    result = jax.eval_shape(operation, x)
    # Without the operation, each of the two other lines works on an array of the same size.
    others = jax.jit(wrap(around(lambda x: x))), jnp.ones(max(x.size, result.size))
    hand = 1 - by_hand(others[0], others[1:]) / by_hand(whole, (x,))
    profile = ji.inspect(whole, x).profile()
    own = sum(share.seconds for share in profile.by_line if not is_neighbour(share))
    total = profile.operations_s
    return Shares(
        hand, own / total, profile.unattributed_s / total, not is_neighbour(profile.by_line[0])
    )


def figures() -> Iterator[Figure]:
    measured = {
        name + suffix: measure(name, is_gradient)
        for name in OPERATIONS
        for suffix, is_gradient in (("", False), ("'s gradient", True))
    }
    worst = max(measured, key=lambda name: measured[name].unattributed)
    work = f"Most unattributed time among {len(measured)} operations and gradients ({worst})"
    yield Figure(work, 100 * measured[worst].unattributed, 10, "%")
    slow = {name: x for name, x in measured.items() if x.by_hand > _CLEARLY_SLOWEST}
    wrong = [name for name, x in slow.items() if not x.is_first]
    work = f"Of the {len(slow)} that are slowest by hand, those whose line is not first"
    yield Figure(work + (f" ({', '.join(wrong)})" if wrong else ""), len(wrong), 0, "")
    errors = [abs(x.profiled - x.by_hand) for x in measured.values()]
    work = "An operation's share of the profile, off that by hand by (median)"
    yield Figure(work, 100 * statistics.median(errors), 15, " points")
