"""Makes a donated argument anew, from the kept runs that led to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...execute.frames import UnavailableError
from ...execute.runs import NotReplayableError, Run, Runs
from ...model.progress import Progress
from ...recorder.entries import Entry, is_deleted

_MOST_RUNS = 256
"""To be repeated for one call's arguments."""


class Restorer:
    """What it holds stays within `max_bytes`, which has counted the donated arrays too."""

    def __init__(self, runs: Runs, makers: Mapping[int, Entry], progress: Progress) -> None:
        """`makers` has the entry that made each array, by the array's `id`."""
        self._runs, self._makers, self._progress = runs, makers, progress
        self._restored: dict[int, Any] = {}

    def restored(self, run: Run) -> Run:
        """The run with stand-ins for its deleted inputs, as far as they can be made."""
        wanted = self._wanted_for(run)
        chain = [x for x in self._runs.journal.entries() if x in wanted]
        for number, entry in enumerate(chain):
            self._progress("Making the donated arguments anew", number / len(chain))
            maker = self._filled(self._runs.run_of(entry))
            try:
                frame = maker.frame()
                for array in wanted[entry]:
                    if value := maker.value_of(array):
                        self._restored[id(array)] = frame.value(value)
            except (NotReplayableError, UnavailableError):
                break
        return self._filled(run)

    def _wanted_for(self, run: Run) -> dict[Entry, list[Any]]:
        """The deleted arrays that each earlier run must give again. Empty if one has no maker."""
        wanted: dict[Entry, list[Any]] = {}
        pending = [*run.inputs]
        while pending:
            array = pending.pop()
            if not is_deleted(array) or id(array) in self._restored:
                continue
            entry = self._makers.get(id(array))
            if entry is None or len(wanted) > _MOST_RUNS:
                return {}
            if entry not in wanted:
                pending += self._runs.run_of(entry).inputs
            wanted.setdefault(entry, []).append(array)
        return wanted

    def _filled(self, run: Run) -> Run:
        if not any(id(x) in self._restored for x in run.inputs):
            return run
        return replace(run, inputs=[self._restored.get(id(x), x) for x in run.inputs])
