"""Lets go of what a cell showed, once the cell has been run again or deleted.

ipywidgets keeps every widget until it is closed, and a panel holds a recording with its arrays.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from IPython import get_ipython

_LATEST_RESULTS = ("_", "__", "___")


@dataclass(frozen=True)
class _Output:
    cell: str
    request: str
    """The id of the message that ran the cell, which tells one run from the next."""
    close: Callable[[], None]


_outputs: list[_Output] = []
_result_numbers: dict[str, int] = {}
"""Where in `Out` the result of each of those requests is."""


def close_with_output(close: Callable[[], None]) -> None:
    """Call `close` when the running cell's output is gone, if the notebook names its cells."""
    shell: Any = get_ipython()
    cell, request, _ = _running(shell)
    if cell:
        _outputs.append(_Output(cell, request, close))
        if _close_replaced not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _close_replaced)


def _running(shell: Any) -> tuple[str, str, list[str]]:
    """The running cell's id, its request's id, and the cells deleted since the last request."""
    message = shell.get_parent()
    notes, header = message.get("metadata") or {}, message.get("header") or {}
    cell = notes.get("cellId") or (notes.get("colab") or {}).get("cell_id", "")
    return cell, header.get("msg_id", ""), notes.get("deletedCells") or []


def _close_replaced(outcome: Any) -> None:
    shell: Any = get_ipython()
    cell, request, deleted = _running(shell)
    if any(x.request == request for x in _outputs) and _is_shown_as_panel(outcome):
        _result_numbers[request] = outcome.execution_count
    replaced = [x for x in _outputs if x.cell in (cell, *deleted) and x.request != request]
    if not replaced:
        return
    while replaced:
        _close(shell, replaced.pop())
    gc.collect()  # A recording is full of cycles, and the collector cannot see a device's memory.


def _is_shown_as_panel(outcome: Any) -> bool:
    kind = type(getattr(outcome, "result", None))
    is_ours = kind.__module__.startswith("jaxinspect.")
    return is_ours and kind.__name__ in ("Recording", "Program", "NotebookDebugger")


def _close(shell: Any, output: _Output) -> None:
    _outputs.remove(output)
    output.close()
    if (number := _result_numbers.pop(output.request, None)) is not None:
        _forget_result(shell, number)


def _forget_result(shell: Any, number: int) -> None:
    """Take it out of IPython's history of results. The user's own variables stay."""
    history = shell.history_manager.output_hist
    if (result := history.pop(number, None)) is None:
        return
    for namespace in (shell.user_ns, shell.user_ns_hidden):
        namespace.pop(f"_{number}", None)
    if any(other is result for other in history.values()):
        return
    # IPython goes on updating these only while its own copies agree with the namespace.
    for namespace in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
        namespace.update({name: "" for name in _LATEST_RESULTS if namespace.get(name) is result})
