"""The `Comparison` that `Program.compare` gives."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .model import Log
from .model.partings import ComparedResult, ComparedRun, Parting
from .model.text import for_stdout, printable
from .numerics.outcomes import Outcome
from .render.partings import comparison_text, verdict
from .render.subject import Subject
from .widgets.showing import ShownAsPanel


class Comparison(ShownAsPanel):
    """Where a program and another side part. It is true if they do, and false if they agree.

        comparison = program.compare("float64")
        if comparison:
            print(comparison.first.location)

    It prints as a report, and in a notebook it displays as the panel's Compare tab.
    """

    def __init__(self, outcome: Outcome, program: Callable[[], Subject], log: Log | None) -> None:
        """`log` is that of the program's recording, which keeps the comparison."""
        self._outcome, self._data, self._program = outcome, outcome.data, program
        if log:
            log.section(ComparedRun).append(self._data)

    def _subject(self) -> Subject:
        shown = self._program()
        sections = shown.log.sections | {ComparedRun: [replace(self._data, trace=shown.main)]}
        log = replace(shown.log, sections=sections)
        summary = f"compared with {self._data.against}".replace("`", "")
        return replace(
            shown, log=log, text_twin=str(self), summary=summary, comparison=self._outcome
        )

    @property
    def first(self) -> Parting | None:
        """The first operation at which they differ by more than rounding explains."""
        return self._data.first

    @property
    def results(self) -> list[ComparedResult]:
        """The error of each result, or of each reference array."""
        return list(self._data.results)

    @property
    def errors(self) -> dict[int, float]:
        """By node id, an estimate of the relative error of each value that both sides have."""
        return dict(self._data.errors)

    @property
    def last_matched(self) -> str | None:
        """Against reference arrays, the name of the last that matches before the first mismatch."""
        return self._data.last_matched

    @property
    def notes(self) -> list[str]:
        """What was not compared, and why."""
        return list(self._data.notes)

    def values(self, node: int, steps: dict[int, int] | None = None) -> tuple[Any, Any]:
        """A node's result on this side and on the other, which is None if it has no such value.

        `steps` has the step of each loop around it, by that loop's node id.
        """
        first = self.first
        steps = first.loop_steps if first and steps is None else steps
        ours, theirs = self._outcome.values_of(node, steps or {})
        return ours, theirs

    def to_html(self) -> str:
        """The panel as one self-contained page, open at this comparison."""
        from .widgets.page import page_html

        return page_html(self._subject())

    def __bool__(self) -> bool:
        return self.first is not None

    @for_stdout
    def __str__(self) -> str:
        return comparison_text(self._data)

    def __repr__(self) -> str:
        at = f" They part at {self.first.location}." if self.first and self.first.location else ""
        return printable(f"<Comparison: {verdict(self._data)}{at}>")
