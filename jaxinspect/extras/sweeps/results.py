"""What a task returns: its result, its recording, and the outcome of `train`."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ...model import Finding
from ...model.findings import Severity
from ...model.text import for_stdout, printable
from ...recording import Recording
from ...render import units
from ...storage import files


@dataclass
class ResultSummary:
    """What a table shows of a task, so that it need not open the value or the recording."""

    brief: str = ""
    """The value in a few words."""
    findings: list[tuple[Severity, str]] = field(default_factory=list)
    packed: bytes | None = None
    """The recording, in the format of a `.jir` file."""


@dataclass(eq=False, repr=False)
class Result:
    """One task of a sweep. It has a `value`, unless it has an `error`."""

    key: Hashable = None
    """The task's position, or its key in a dict."""
    value: Any = None
    error: BaseException | None = None
    traceback: str = ""
    """As text. The error's own would keep the task's arrays alive."""
    compile_s: float = 0.0
    run_s: float = 0.0
    """All of the task's time but `compile_s`."""
    _summary: ResultSummary = field(default_factory=ResultSummary)

    @cached_property
    def recording(self) -> Recording | None:
        """None if the task never began, or was stopped from outside. It opens on first use."""
        packed = self._summary.packed
        return None if packed is None else TaskRecording(files.from_bytes(packed))

    @for_stdout
    def __str__(self) -> str:
        if self.error is None:
            outcome = str(self.value)
        else:
            outcome = self.traceback.rstrip() or headline(self.error)
        lines = [f"Task {self.key!r}:", *outcome.split("\n")]
        lines += [f"{severity}: {title}" for severity, title in self._summary.findings]
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        outcome = "done" if self.error is None else units.shorten(headline(self.error), 80)
        count = len(self._summary.findings)
        found = f", {units.count(count, 'finding')}" if count else ""
        return printable(f"<Result {self.key!r}: {outcome}{found}>")


def summary_of(result: Result) -> ResultSummary:
    return result._summary


def headline(error: BaseException) -> str:
    """Return the type of an error, and the first line of its message."""
    try:
        text = str(error).strip().partition("\n")[0]
    except Exception:  # The user's own `__str__`.
        text = ""
    return f"{type(error).__name__}: {text}".removesuffix(": ")


class TaskRecording(Recording):
    """A finished task's recording. Its arrays and programs have been released."""

    def diagnose(self, *, all_ranks: bool = False) -> list[Finding]:
        """Every finding, if the task was replayed as it ended. It cannot be replayed now."""
        if not self._log.is_diagnosed:
            warnings.warn(
                "This task no longer has its arrays, so these are only the findings that need no "
                "replay. Pass diagnose=True to sweep() for all of them.",
                stacklevel=2,
            )
        return self.findings

    def _require_programs(self, remedy: str) -> None:
        raise RuntimeError(
            "A finished task keeps a description of its programs, but no code or arrays. Run "
            "this one task under jaxinspect.record() to replay it, or read a trace's graph."
        )


@jax.tree_util.register_dataclass  # So that a sweep finds its arrays, and any NaN in them.
@dataclass(frozen=True, eq=False, repr=False)
class Training:
    """A trained model with its costs and metrics."""

    cost: float
    """Of `optimized`."""
    optimized: Any
    """What the factory built, with its trained values."""
    history: np.ndarray
    """The cost before each step. It ends early at a step that made a NaN or an infinity."""
    metrics: Any = None
    """Shaped like the metrics that were asked for: one value, a list or a dict."""
    tag: Any = field(default=None, metadata={"static": True})
    kwargs: dict[str, Any] | None = field(default=None, metadata={"static": True})
    """The arguments that it was given, if `return_kwargs` was set."""

    def __str__(self) -> str:
        if not isinstance(self.cost, float):  # A map over the tree has replaced it.
            return "mapped"
        tag = "" if self.tag is None else f"{self.tag}: "
        text = f"{tag}cost {self.cost:.4g} after {units.count(len(self.history), 'step')}"
        return printable(text + (f", from {self.history[0]:.4g}" if len(self.history) else ""))

    def __repr__(self) -> str:
        return f"<Training, {self}>"
