"""Results that are far from float64's, and the operations that are to blame."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...model import Finding, Node, Value
from ...model.progress import Progress
from ...numerics import conditioning, errors, products, reports
from ...numerics.errors import on_host
from ...numerics.float64 import LEAST_HASH_FACTOR, narrowed
from ...numerics.origins import Cause, Origin, Pair, Reading
from ...numerics.shards import opened
from ...render.partings import error_text
from ..nonfinite.results import is_guarded
from ..sentences import joined
from .trials import Result, Trial, coarsest, finding_at

MATERIAL = 0.01
_MATERIAL_IN_16_BITS = 0.2
_MOST_SEARCHES = 4
_LEAST_WRAP = 16
"""An integer that is off by less has come of a tie, or of one step more in a solver."""
_LEAST_GAP = 1e-3
"""A library's formula that saturates, as `tanh` does, is not at fault for a smaller error."""
_SHARE_OF_TIES, _LEAST_WITH_TIES = 0.1, 8
_ABOUT_ZERO = 1e-4
"""A scalar this small may be a residual or a divergence, which is only read as "about zero"."""
_NO_DIGIT_RIGHT = 0.6
_MODULAR = frozenset({"rem", "xor", "and", "or", "shift_left", "shift_right_logical"})
_AMBIGUOUS = frozenset({"eig", "eigh", "svd", "qr", "geqrf", "schur", "householder_product"})
"""Their results are right with either sign."""
_SOLVERS = frozenset({"cholesky", "lu", "triangular_solve"})

_WIDER = "Or compute this part in a wider dtype: float64 needs jax_enable_x64."
_WORDS = {
    Cause.CANCELLATION: (
        "Cancellation loses the digits of a result",
        "Use a form that does not subtract nearly equal numbers: centre the data first, subtract "
        f"before squaring, or call jnp.var, jnp.expm1 or jnp.log1p. {_WIDER}",
    ),
    Cause.AMPLIFIED: (
        "Rounding ruins a result",
        "Keep the small part apart from the large one, as jnp.log1p(x) does for jnp.log(1 + x). "
        + _WIDER,
    ),
    Cause.ROUNDED: (
        "One rounding loses digits that matter",
        "Keep these values in a wider dtype, and convert only the result.",
    ),
    Cause.ACCUMULATED: (
        "A sum loses its terms to rounding",
        "Accumulate in a wider dtype, or sum in one call of jnp.sum. For a counter or a clock, "
        "count in integers and multiply.",
    ),
    Cause.OVERFLOW: (
        "An overflow ends in a finite, wrong result",
        "Convert to a wider dtype before this operation, or divide by the largest value first.",
    ),
    Cause.UNDERFLOW: (
        "An underflow ruins a result",
        "Work with logarithms, as jax.nn.log_softmax and jax.nn.logsumexp do, or rescale. "
        + _WIDER,
    ),
    Cause.WRAPPED: (
        "An integer overflows and wraps round",
        "Convert to floats or to a wider integer before this operation: int64 needs "
        "jax_enable_x64.",
    ),
    Cause.INEXACT: (
        "A factorisation loses too many digits",
        f"Add a small multiple of the identity to the matrix. {_WIDER}",
    ),
}
_GRADIENT_UNDERFLOW = (
    "A gradient underflows",
    "Multiply the loss by a large constant and divide the gradients by it in float32, or use "
    "bfloat16, which has the range of float32.",
)


def _error(result: Result, eps: float, keeps_tiny: bool, has_ties: bool) -> float:
    """How wrong a result is, leaving aside what is zero in truth or too small to be held.

    With `has_ties`, its worst few elements are left aside too: Adam gives a whole step, of either
    sign, to a gradient that 16 bits cannot tell from zero.
    """
    real, exact = on_host(result.real), on_host(result.exact)
    if not result.value.type.is_inexact:
        is_wrapped = np.abs(real - exact).max(initial=0) >= _LEAST_WRAP
        return max(errors.norm_error(real, exact), 1.0) if is_wrapped else 0.0
    if not np.isfinite(exact).all():
        real, exact = (np.where(np.isfinite(exact), x, 0) for x in (real, exact))
    if not keeps_tiny:
        exact = narrowed(exact, result.real.dtype)
    is_noise = np.isfinite(real) & (np.abs(exact) < np.abs(real) * 1000 * errors.EPS64 / eps)
    real = np.where(is_noise, exact, real)
    if has_ties and real.size >= _LEAST_WITH_TIES and np.isfinite(real).all():
        gaps = np.abs(real - exact)
        real = np.where(gaps > np.quantile(gaps, 1 - _SHARE_OF_TIES), exact, real)
    is_lost = np.abs(real - exact) > np.abs(exact) / 2
    is_mostly_lost = eps <= errors.EPS32 and 2 * is_lost.sum() >= max(is_lost.size, 1)
    return max(errors.norm_error(real, exact), 0.5 if is_mostly_lost else 0.0)


def _change(nudged: Any, exact: Any) -> float:
    """As in `_error`, small elements count if most of them change."""
    a, b = on_host(nudged), on_host(exact)
    shares = np.nan_to_num(np.abs(a - b) / np.maximum(np.abs(a), np.abs(b)))
    return max(errors.norm_error(a, b), float(np.median(shares)) if shares.size else 0.0)


def _stands_still(result: Result, trial: Trial) -> bool:
    """Whether it is an argument, unchanged, that in truth has moved by many roundings."""
    if not any(node.op in ("scan", "while") for node in trial.run.graph.body.nodes):
        return False
    real, spacing = result.real, errors.eps_of(result.real.dtype)
    if not spacing or errors.norm_error(real, result.exact) < max(2 * spacing, MATERIAL):
        return False
    alike = (x for x in trial.run.inputs if getattr(x, "dtype", None) == real.dtype)
    return any(np.array_equal(x, real) for x in alike)


def _suspects(trial: Trial, sizes: Mapping[str, float] | None) -> dict[int, float]:
    """By index in `trial.results`, the errors that are material."""
    graph, found = trial.run.graph, {}
    eps = max(coarsest(graph), errors.EPS32)
    if trial.own.product_spacing > eps and products.any_rounded(trial.run):
        eps = trial.own.product_spacing
    least = MATERIAL if eps == errors.EPS32 else _MATERIAL_IN_16_BITS
    has_product = any(x.op in ("reduce_prod", "cumprod") for x in graph.nodes)
    has_gradient = eps > errors.EPS32 and any(x.phase == "backward" for x in graph.nodes)
    for number, result in enumerate(trial.results):
        is_zero = has_product and not on_host(result.real).any()
        keeps_tiny = is_zero or (has_gradient and eps < 2**-7)
        error = _error(result, eps, keeps_tiny, has_ties=has_gradient)
        if error < least and not _stands_still(result, trial):
            continue
        # A loss that has fallen to nearly nothing need not have all its digits.
        if _gap(result) >= MATERIAL * (sizes or {}).get(result.name, 0):
            found[number] = error
    return found


def _is_about_zero(result: Result, *, is_iterated: bool = False) -> bool:
    """An array counts only if a loop made it, as a solver does its last residual."""
    sizes = (np.abs(on_host(x)) for x in (result.real, result.exact))
    return all((is_iterated or x.size == 1) and x.max(initial=0) < _ABOUT_ZERO for x in sizes)


def _has_died_out(result: Result) -> bool:
    """Whether an iteration has decayed to nothing, where float64's has only nearly.

    A product of probabilities is not such: its true value is too small for the dtype.
    """
    largest = float(np.abs(on_host(result.exact)).max(initial=0))
    return bool(result.real.dtype.itemsize >= 4) and errors.EPS32**4 < largest < _ABOUT_ZERO


def _is_out_of_range(value: Value, exact: Any) -> bool:
    """Whether its true value is too large for its dtype, so that digits are not what is wrong."""
    if not value.type.is_inexact:
        return False
    sizes = np.abs(on_host(exact))
    return bool((np.isfinite(sizes) & (sizes > float(jnp.finfo(value.dtype).max))).any())


def _gap(result: Result) -> float:
    gap = float(np.abs(on_host(result.real) - on_host(result.exact)).max(initial=0))
    return math.inf if math.isnan(gap) else gap


def findings(
    trial: Trial, sizes: Mapping[str, float] | None, progress: Progress
) -> Iterator[Finding]:
    found = _suspects(trial, sizes)
    if not found or any(_is_out_of_range(x.value, x.exact) for x in trial.results):
        return
    eps = coarsest(trial.run.graph)
    if eps == errors.EPS64 and all(trial.results[n].value.type.is_inexact for n in found):
        return
    chosen = {trial.results[n].value: (trial.results[n], error) for n, error in found.items()}
    true = {value: (x.exact, error) for value, (x, error) in chosen.items()}
    wanted = conditioning.unexplained(trial.wide, true, _change)[:_MOST_SEARCHES]
    if not wanted:
        return
    if (plain := opened(trial.run)) is not trial.run:
        yield from findings(Trial(plain, trial.run), sizes, progress)
        return
    pair = Pair(trial.own, trial.wide, wanted, progress)
    for value, at, stepped in zip(wanted, pair.ours.results, pair.ours.arrays, strict=True):
        result, error = chosen[value]
        if at is None or errors.error_of(stepped, result.exact) < min(error, 1.0) / 10:
            continue  # Only the compiled program is wrong, which `compare("eager")` looks into.
        starts = pair.first_not_finite(at) if error == math.inf else ()
        if any(_is_out_of_range(x.value, pair.arrays(*x.key)[1]) for x in starts):
            continue  # With every digit right, it would overflow all the same.
        origin = pair.origin_of(at, least=min(error, 1.0) / 10)
        if _is_fault(origin, result, error, trial):
            yield _finding(origin, result, error, trial)


def _is_fault(origin: Origin, result: Result, error: float, trial: Trial) -> bool:
    node, cause = origin.hop.at.node, origin.cause
    ops = {x.op for x in (node, *origin.through) if x}
    if node is None or "is_finite" in ops or ops & _AMBIGUOUS:
        return False
    if cause is Cause.WRAPPED:
        return not (ops & _MODULAR or _is_hash(origin))
    if not result.value.type.is_inexact:
        return False
    if cause is Cause.CANCELLATION and _is_about_zero(result) and error < _NO_DIGIT_RIGHT:
        return False
    if cause is Cause.OVERFLOW:  # One that reaches the result is the nonfinite check's.
        return error < math.inf and not is_guarded(trial.run.graph, node.outputs)
    if cause is Cause.INEXACT:
        return node.op in _SOLVERS
    if cause in (Cause.CANCELLATION, Cause.AMPLIFIED) or (
        cause is Cause.NOISE and error == math.inf
    ):
        if errors.eps_of(origin.hop.at.value.dtype) > errors.EPS32:
            return node.phase == "forward" and origin.error >= _MATERIAL_IN_16_BITS
        return _is_users_formula(node) or _gap(result) >= _LEAST_GAP
    return cause in _WORDS


def _is_users_formula(node: Node) -> bool:
    """Whether the user's line asks for this very operation, and not for a function that has it."""
    name = node.call.name
    is_direct = not name.isidentifier() or name.startswith(node.op.removeprefix("reduce_"))
    return node.phase == "forward" and not node.library_lines and (is_direct or name == "diff")


def _is_hash(origin: Origin) -> bool:
    """Whether it multiplies by a large odd constant, or adds to such a product."""
    hop = origin.hop
    if hop.at.node and hop.at.node.op == "mul":
        pairs = zip(hop.operands, hop.at.operands, strict=True)
        factors = [
            abs(x.ours) for x, at in pairs if at is None or (at.is_constant and not x.value.shape)
        ]
        return any(x >= LEAST_HASH_FACTOR and x % 2 for x in factors)
    products = (x.node for x in hop.at.sources if x.node and x.node.op == "mul")
    literals = (x.literal or "" for node in products for x in node.inputs)
    return any(x.isdigit() and int(x) >= LEAST_HASH_FACTOR and int(x) % 2 for x in literals)


def _finding(origin: Origin, result: Result, error: float, trial: Trial) -> Finding:
    node, run = origin.hop.at.node, trial.run
    assert node
    cause = Cause.CANCELLATION if origin.cause is Cause.NOISE else origin.cause
    is_gradient = cause is Cause.UNDERFLOW and node.phase == "backward"
    title, remedy = _GRADIENT_UNDERFLOW if is_gradient else _WORDS[cause]
    real, exact = on_host(result.real), on_host(result.exact)
    index = errors.worst_index(real, exact)
    ours, theirs = reports.texts_of(Reading(result.value, real[index].item(), exact[index].item()))
    name = f"`{result.name}`" if run.names is None else result.name
    effect = f"So {name} is {ours}{reports.element(index)} in place of {theirs}"
    effect += f", an error of {error_text(error)}." if error < math.inf else "."
    steps = reports.loop_steps(run.graph, origin.hop.at.place)
    step = f"That is in step {next(iter(steps.values())):,} of a loop." if steps else ""
    recorded = trial.recorded_node(node)
    has_shards = recorded and recorded.outputs[0].shape != node.outputs[0].shape
    shards = "That index has an axis for the shards too." if has_shards else ""
    message = joined(reports.explanation(origin), shards, step, effect)
    finding = finding_at(trial.recorded, recorded, cause.value, title, message, remedy)
    finding.location = node.location or finding.location
    if error == math.inf and not is_gradient:
        finding.severity = "error"
    if cause is Cause.CANCELLATION and _is_about_zero(result, is_iterated=bool(steps)):
        finding.severity = "note"
    if cause is Cause.UNDERFLOW and steps and _has_died_out(result):
        finding.severity = "note"
    if finding.node is not None and recorded is node:
        finding.loop_steps, finding.path = steps, (node.id, *(x.id for x in origin.through))
    other = origin.rounded_at and origin.rounded_at.location
    if other and other != finding.location:
        finding.related["magnified at" if cause is Cause.ROUNDED else "rounded at"] = other
    operands = reports.operands_of(run.graph, origin.hop.operands)
    finding.details = {x.name: f"{x.ours}, where float64 has {x.theirs}" for x in operands}
    return finding
