"""What a panel shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from ..model import Finding, Log, Trace
from ..model.history import Curves, Layer
from ..model.memory import AliveArrays
from ..model.progress import Progress


class PythonSource(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def lines(self) -> dict[int, int]:
        """The line that computes each node."""


class PanelKernel(Protocol):
    """What only the process that made a recording or a program can do for its panel."""

    def diagnose(self, progress: Progress) -> list[Finding]: ...

    def run_of(self, trace: Trace) -> Any:
        """The `Run` whose values a trace shows. It raises `NotReplayableError`."""

    def compiled_of(self, trace: Trace, step: int | None = None) -> Any:
        """The `CompiledProgram` of a trace. It raises `NotReplayableError`."""


@runtime_checkable
class RecordingKernel(PanelKernel, Protocol):
    """That of a recording, which has every step. A program has only one run for each stage."""

    runs: Any

    def run_of(self, trace: Trace, step: int | None = ..., progress: Progress = ...) -> Any: ...

    def alive(self) -> list[AliveArrays]: ...

    def curves(self) -> list[Curves]: ...

    def layers(
        self, trace: Trace, steps: Sequence[int] | None, progress: Progress
    ) -> list[Layer]: ...


@dataclass(frozen=True, eq=False)
class Subject:
    log: Log
    text_twin: str
    summary: str
    main: Trace | None
    """The trace to show first."""
    source_of: Callable[[int], PythonSource] | None = None
    """For a program, whose traces are its stages: the Python of the trace with this id."""
    kernel: PanelKernel | None = None
    debugger: Any = None
    """The `Debugger` that is being shown, which the panel's buttons then move."""
    has_stages: bool = False
    """Whether its traces are the stages of a program, and not what a recording saw."""
    comparison: Any = None
    """The `Outcome` of the comparison that is being shown, which computes both sides' values."""

    @property
    def is_program(self) -> bool:
        return self.has_stages or self.debugger is not None
