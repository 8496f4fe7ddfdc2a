"""Results in the shape of their tasks: a list or a dict that prints as a table."""

from collections.abc import Hashable
from typing import Any

from ...model.text import for_stdout
from .board import Board
from .results import Result
from .table import table_text
from .watching import Watcher


class _Tabled:
    _board: Board
    _watcher: Watcher

    def _held(self) -> list[Result]:
        raise NotImplementedError

    @for_stdout
    def __str__(self) -> str:
        slots = {id(slot.result): slot for slot in self._board.slots}
        return table_text(self._board, [slots[id(x)] for x in self._held() if id(x) in slots])

    def _ipython_display_(self) -> None:
        self._watcher.show(str(self))


class ResultList(_Tabled, list[Result]):
    def _held(self) -> list[Result]:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class ResultDict(_Tabled, dict[Hashable, Result]):
    def _held(self) -> list[Result]:
        return list(self.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


Results = ResultList | ResultDict


def results_of(board: Board, watcher: Watcher) -> Results:
    finished = [slot.result for slot in board.slots if slot.result]
    results = ResultDict({x.key: x for x in finished}) if board.is_named else ResultList(finished)
    results._board, results._watcher = board, watcher
    return results
