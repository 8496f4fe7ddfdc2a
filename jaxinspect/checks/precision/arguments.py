"""A 64-bit NumPy argument that JAX narrows, so that its values can no longer be told apart."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ...jaxpr import jaxprs
from ...model import Finding
from ...numerics import errors, reports
from ...numerics.float64 import Float64, wide_dtype
from ...render.numbers import distinct_texts
from ...render.partings import error_text
from ..sentences import joined
from .results import MATERIAL
from .trials import STEPPED_OPERATIONS, Trial, finding_at

_SAMPLE = 100_000
_REMEDY = (
    "Subtract a nearby origin in NumPy before the call, as in `t - t[0]`, or turn on "
    'jax.config.update("jax_enable_x64", True).'
)


def _is_narrowed(array: Any, aval: Any) -> bool:
    if not isinstance(array, np.ndarray | np.generic | float):
        return False
    dtype = np.asarray(array).dtype
    return dtype.kind in "fi" and dtype != aval.dtype and dtype == wide_dtype(aval.dtype)


def _blurs(given: np.ndarray, dtype: Any) -> bool:
    """Whether rounding is large beside the steps from each element to the next, in any column."""
    rows = given.reshape(len(given), -1)[: _SAMPLE * len(given) // max(given.size, 1) + 2]
    exact, held = rows.astype(float), rows.astype(dtype).astype(float)
    for a, b in ((exact, held), (exact.T, held.T)):
        if len(a) > 1:
            steps, lost = np.abs(np.diff(a, axis=0)), np.abs(np.diff(a - b, axis=0))
            if (lost.sum(0) > MATERIAL * steps.sum(0)).any():
                return True
    return False


def _blurred(inputs: Sequence[Any], avals: Sequence[Any]) -> list[int]:
    """The positions of those that lose what tells their values apart. Scalars count together."""
    narrowed = [n for n, pair in enumerate(zip(inputs, avals, strict=True)) if _is_narrowed(*pair)]
    arrays = [n for n in narrowed if np.ndim(inputs[n]) and np.size(inputs[n])]
    found = [n for n in arrays if _blurs(inputs[n], avals[n].dtype)]
    floats = (n for n in narrowed if not np.ndim(inputs[n]) and avals[n].dtype.kind == "f")
    scalars = sorted(floats, key=lambda n: inputs[n])
    for pair in pairwise(scalars):
        if _blurs(np.array([inputs[n] for n in pair]), np.float32):
            found += pair
    found += [
        n for n in narrowed if avals[n].dtype.kind == "i" and _wraps(inputs[n], avals[n].dtype)
    ]
    return [*dict.fromkeys(found)]


def _wraps(array: Any, dtype: Any) -> bool:
    return not np.array_equal(np.asarray(array).astype(dtype), array)


def findings(trial: Trial) -> Iterator[Finding]:
    run = trial.run
    avals = run.jaxpr.in_avals
    for position in _blurred(run.inputs, avals)[:4]:
        given, dtype = np.asarray(run.inputs[position]), avals[position].dtype
        side = Float64(run, STEPPED_OPERATIONS, keeps_digits=True)
        side.share_programs(trial.wide)
        side.known = trial.wide.known
        # Only this argument keeps its digits, or with a scalar, all of the scalars.
        side.inputs = [
            x if n == position or not (given.ndim or np.ndim(x)) else trial.own.argument(x, aval)
            for n, (x, aval) in enumerate(zip(run.inputs, avals, strict=True))
        ]
        floats = [x for x in trial.results if x.value.type.is_inexact or dtype.kind == "f"]
        true = side.frame(0).values([x.value for x in floats])
        changes = [errors.norm_error(x.exact, y) for x, y in zip(floats, true, strict=True)]
        if not max(changes, default=0) >= MATERIAL:
            continue
        worst = int(np.argmax(changes))
        value = run.values.get(jaxprs.open_jaxpr(run.jaxpr).invars[position])
        name = f"`{value.name}`" if value and value.name else "An argument"
        index = errors.worst_index(given.astype(dtype), given)
        was, now = distinct_texts([given[index].item(), given.astype(dtype)[index].item()], 12)
        verb = "rounds" if dtype.kind == "f" else "wraps"
        message = joined(
            f"{name} is {given.dtype}, and without x64 JAX {verb} it to {dtype} on the way in: "
            f"{was}{reports.element(index)} becomes {now}.",
            "That loses the digits that tell its values apart, and makes an error of "
            f"{error_text(changes[worst])} in the result.",
        )
        reader = next((x for x in run.graph.body.nodes if value in x.inputs), None)
        title = f"{name} loses its digits on entering JAX"
        finding = finding_at(
            run, None if run.trace else reader, "argument", title, message, _REMEDY
        )
        finding.subject = value.name if value else ""
        yield finding
