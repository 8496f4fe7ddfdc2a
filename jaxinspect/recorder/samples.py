"""Keeps a few calls of each callback, as text, so that no array outlives its call."""

import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..hooks.callbacks import accepted_dtype
from ..model import Callback, Sample
from ..model.causes import CallbackFailure
from ..pysource.frames import Owner, owner_of
from .log_writer import LogWriter

SAMPLED_CALLS = frozenset({1, 2, 3, *(10**power for power in range(1, 13))})
_NOTHING = "nothing, or None"
_MOST_ERRORS = 3
_MOST_ARRAYS = 12
_MOST_ITEMS = 4
_MOST_SCANNED = 2**20
_MAX_ERROR = 4000


class Samples:
    def __init__(self, writer: LogWriter) -> None:
        self._writer = writer
        self._taken = 0

    def take(
        self,
        callback: Callback,
        seconds: float,
        args: Sequence[Any],
        outcome: Any,
        misfit: CallbackFailure | None = None,
        **facts: Any,
    ) -> None:
        """`outcome` is the results, or the exception. `misfit` says why JAX will refuse them."""
        has_failed = isinstance(outcome, BaseException)
        if has_failed or misfit:
            callback.errors += 1
            if callback.errors > _MOST_ERRORS:
                return
        elif self._taken >= self._writer.limits.samples:
            return
        if has_failed:
            facts |= {"error": _traceback_of(outcome), "failure": self._failure_of(outcome)}
        elif misfit:
            facts |= {"error": str(misfit), "failure": misfit}
        self._taken += 1
        # A derivative takes and returns residuals too, which have no names.
        role = facts.get("role")
        paths = callback.argument_paths if role in (None, "", "forward") else ()
        arguments = _by_path(args, paths, "args")
        result_paths = callback.result_paths if role in (None, "", "forward") else ()
        if role == "forward" and not has_failed:
            result_paths += paths_for(len(outcome) - len(result_paths), (), "residual")
        results = {} if has_failed else _by_path(outcome or (), result_paths, "result")
        callback.samples.append(Sample(callback.calls, seconds, arguments, results, **facts))

    def _failure_of(self, error: BaseException) -> CallbackFailure:
        frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        shown = [x for x in frames if owner_of(x[0].co_filename) is Owner.USER]
        shown = shown or [x for x in frames if owner_of(x[0].co_filename) is not Owner.JAX]
        location = None
        if shown:
            code, line = shown[-1]
            location = replace(self._writer.sites.at(code, 0).location, line=line)
        text = str(error).partition("\n")[0][:_MAX_ERROR]
        return CallbackFailure(type(error).__name__, text, location)


def misfit_of(
    results: Sequence[Any], avals: Sequence[Any], paths: Sequence[str]
) -> CallbackFailure | None:
    """How a callback's results differ from those that were declared, if they do."""
    if len(results) != len(avals):
        got, declared = (", ".join(map(spelled, x)) or _NOTHING for x in (results, avals))
        counts = f"{len(results)} ({got}), not the declared {len(avals)} ({declared})"
        return CallbackFailure(None, f"number of outputs: {counts}")
    for number, (result, aval) in enumerate(zip(results, avals, strict=True)):
        is_reshaped = result.shape != aval.shape
        if is_reshaped or (result.dtype != aval.dtype and accepted_dtype(result) != aval.dtype):
            what = "shape" if is_reshaped else "dtype"
            path = paths_for(len(avals), paths, "result")[number]
            what += f" for {path}" if len(avals) > 1 else ""
            text = f"{what}: {spelled(result)}, not the declared {spelled(aval)}"
            return CallbackFailure(None, text)
    return None


def spelled(array: Any) -> str:
    """Its type as NumPy and JAX's errors spell it, such as `float32[2,3]`."""
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def paths_for(count: int, known: Sequence[str], word: str) -> tuple[str, ...]:
    """A name for each of `count` arrays. `known` are those of the last, if they fit."""
    if not 0 < len(known) <= count:
        return tuple(f"{word}[{index}]" for index in range(count))
    return (*(f"closure[{index}]" for index in range(count - len(known))), *known)


def _by_path(arrays: Sequence[Any], known: Sequence[str], word: str) -> dict[str, str]:
    paths = paths_for(len(arrays), known, word)
    shown = {path: brief(x) for path, x in zip(paths[:_MOST_ARRAYS], arrays, strict=False)}
    return shown | ({"…": f"{len(arrays) - len(shown)} more"} if len(arrays) > len(shown) else {})


def brief(value: Any) -> str:
    """The first numbers of an array. For a longer one, its range and what is not finite too."""
    if jax.dtypes.issubdtype(getattr(value, "dtype", bool), jax.dtypes.extended):
        return f"{value.dtype}{list(value.shape)}"
    array = np.asarray(value)
    text = ", ".join(_number(x) for x in array.flat[:_MOST_ITEMS].tolist())
    if array.size <= _MOST_ITEMS:
        return text if array.ndim == 0 else f"[{text}]"
    facts = [f"{array.size:,} values"]
    if array.size <= _MOST_SCANNED and array.dtype.kind in "iufc":
        finite = array[np.isfinite(array)]
        if finite.size and array.dtype.kind != "c":
            facts.append(f"from {_number(finite.min().item())} to {_number(finite.max().item())}")
        if finite.size < array.size:
            facts.append(f"{array.size - finite.size:,} not finite")
    return f"[{text}, …] {', '.join(facts)}"


def _number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float | complex) else str(value)[:40]


def _traceback_of(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    shown = [x for x in frames if owner_of(x.filename) is Owner.USER]
    shown = shown or [x for x in frames if owner_of(x.filename) is not Owner.JAX]
    lines = [f"{x.filename.rpartition('/')[2]}:{x.lineno}, in {x.name}\n  {x.line}" for x in shown]
    headline = f"{type(error).__name__}: {error}".removesuffix(": ")
    return "\n".join([headline, *lines[-8:]])[:_MAX_ERROR]
