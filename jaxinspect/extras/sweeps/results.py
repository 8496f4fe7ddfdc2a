"""What each task came to."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ...model.findings import Severity
from ...model.text import for_stdout, printable
from ...recording import Recording
from ...render import units
from ...storage import files
from .finished import TaskRecording


@dataclass
class Digest:
    """What is kept of a task beside its value, so that a table need open neither."""

    brief: str = ""
    """The value in a few words."""
    findings: list[tuple[Severity, str]] = field(default_factory=list)
    packed: bytes | None = None
    """The recording, as a file would hold it."""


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
    _digest: Digest = field(default_factory=Digest)

    @cached_property
    def recording(self) -> Recording | None:
        """None if the task never began, or was stopped from outside. It opens on first use."""
        packed = self._digest.packed
        return None if packed is None else TaskRecording(files.from_bytes(packed))

    @for_stdout
    def __str__(self) -> str:
        if self.error is None:
            outcome = str(self.value)
        else:
            outcome = self.traceback.rstrip() or headline(self.error)
        lines = [f"Task {self.key!r}:", *outcome.split("\n")]
        lines += [f"{severity}: {title}" for severity, title in self._digest.findings]
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        outcome = "done" if self.error is None else units.shorten(headline(self.error), 80)
        count = len(self._digest.findings)
        found = f", {units.count(count, 'finding')}" if count else ""
        return printable(f"<Result {self.key!r}: {outcome}{found}>")


def digest_of(result: Result) -> Digest:
    return result._digest


def headline(error: BaseException) -> str:
    try:
        text = str(error).strip().partition("\n")[0]
    except Exception:  # The user's own `__str__`.
        text = ""
    return f"{type(error).__name__}: {text}".removesuffix(": ")
