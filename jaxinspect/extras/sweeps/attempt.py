"""Runs one task under its own recorder, and keeps only plain data of it."""

import logging
import time
import traceback
from collections.abc import MutableSequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...hooks import events
from ...model import Finding
from ...model.findings import ranked
from ...pysource.cells import with_cell_names
from ...pysource.frames import Owner, owner_of
from ...pysource.functions import code_of
from ...pysource.sites import Sites
from ...recording import diagnose_silently, log_in, record
from ...storage import files
from .results import Result, Training, headline, summary_of
from .tasks import SharedWork, in_brief, own_copies

_NONFINITE = "nonfinite"
curve: ContextVar[MutableSequence[float] | None] = ContextVar("curve", default=None)
"""Where `train` puts each loss, for the live table."""


def warm_up() -> None:
    """Load the recorder, so that the first task's timeout does not pay for it."""
    with record():
        pass


class Attempt:
    """One execution of a task. The timeout covers `run`, but not the diagnosis in `result`."""

    def __init__(self, work: SharedWork, losses: MutableSequence[float]) -> None:
        self._work, self._losses = work, losses
        self._recording = record()
        self._result = Result()
        self._seconds = 0.0

    def run(self, arguments: dict[str, Any]) -> None:
        token, start = curve.set(self._losses), time.perf_counter()
        try:
            fn, arguments = own_copies(self._work.fn, self._work.shared | arguments)
            start = time.perf_counter()
            with self._recording:
                value = self._work.call(fn, arguments)
                # An error of an asynchronous computation belongs to this task, as does its time.
                jax.block_until_ready([x for _, x in _arrays_in(value)])
                self._result.value = value
        except BaseException as error:
            self._result.traceback = _detach_traceback(error)
            self._result.value, self._result.error = None, error
        finally:
            self._seconds = time.perf_counter() - start
            curve.reset(token)

    def result(self) -> Result:
        result, recording = self._result, self._recording
        entries = [*recording.cache_entries, *recording.internal_cache_entries]
        result.compile_s = sum(x.seconds for x in entries if x.cache == "compile" and not x.reuse)
        result.run_s = max(self._seconds - result.compile_s, 0.0)
        summary, log = summary_of(result), log_in(recording)
        try:
            log.findings = list(events.call_unrecorded(self._findings))
            summary.findings = [(x.severity, x.title) for x in log.findings]
            summary.packed = files.to_bytes(log)
            summary.brief = _brief(result.value)
        except Exception as error:  # A bug in jaxinspect must not cost the task its value.
            logging.getLogger("jaxinspect").exception("Internal error in jaxinspect")
            summary.findings.append(("note", f"Internal error in jaxinspect: {headline(error)}"))
        return result

    def _findings(self) -> list[Finding]:
        """Return the findings. If a result is not finite, replay now, while the arrays exist."""
        findings, floats = self._recording.findings, _floats_in(self._result.value)
        nan = next((path for path, x in floats if np.isnan(x).any()), None)
        # An array may hold infinities on purpose, as a mask does.
        is_suspect = nan or any(np.shape(x) == () and np.isinf(x) for _, x in floats)
        is_wanted = self._work.diagnose or is_suspect or any(x.kind == _NONFINITE for x in findings)
        is_interrupted = not isinstance(self._result.error, Exception | None)
        if is_wanted and not is_interrupted:
            findings = diagnose_silently(self._recording)
        if nan and not any(x.kind == _NONFINITE and x.severity != "note" for x in findings):
            findings = ranked([self._unexplained(nan), *findings])
        return findings

    def _unexplained(self, path: str) -> Finding:
        """Return a finding for a NaN in the task's value that no recorded call made."""
        codes = map(code_of, (self._work.fn, self._work.call))
        return Finding(
            _NONFINITE,
            "error",
            Sites().locate((code, 0) for code in codes if code),
            "NaN in the task's result",
            f"The task returned NaN in {path}. None of the JAX calls that were kept made it.",
            "Check the task's arguments, and what it computes in NumPy or Python.",
            cause="nan",
            subject=path,
        )


def _arrays_in(value: Any) -> list[tuple[Any, Any]]:
    try:
        leaves = jax.tree.leaves_with_path(value)
    except (TypeError, ValueError):  # A dict whose keys cannot be sorted is no pytree.
        return []
    kinds = jax.Array, np.ndarray, np.generic, float, complex
    return [
        (path, x)
        for path, x in leaves
        if isinstance(x, kinds) and not (isinstance(x, jax.Array) and x.is_deleted())
    ]


def _floats_in(value: Any) -> list[tuple[str, Any]]:
    return [
        (f"value{jax.tree_util.keystr(path)}", x)
        for path, x in _arrays_in(value)
        if jnp.issubdtype(getattr(x, "dtype", float), jnp.inexact)
    ]


def _brief(value: Any) -> str:
    value = value.cost if isinstance(value, Training) else value
    if isinstance(value, dict | list | tuple) and value:
        return f"{type(value).__name__} of {len(value):,}"
    is_scalar = _arrays_in(value) and getattr(value, "shape", None) == ()
    if is_scalar and not jnp.issubdtype(value.dtype, jax.dtypes.extended):
        value = value.item()
    return f"{value:.4g}" if isinstance(value, float | complex) else in_brief(value)


def _detach_traceback(error: BaseException) -> str:
    """Format the error's traceback, then drop it, since its frames keep arrays alive."""
    frames = error.__traceback__
    for _ours in range(2):
        frames = frames and frames.tb_next
    report = traceback.TracebackException(type(error), error, frames)
    report.stack[:] = [x for x in report.stack if owner_of(x.filename) is not Owner.JAX]
    text = with_cell_names("".join(report.format()))
    pending, seen = [error], set()
    while pending:
        if id(link := pending.pop()) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            pending += [x for x in (link.__cause__, link.__context__) if x is not None]
            pending += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
    return text
