"""The progress bar of a terminal, with a line for each task that is running."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ...model.text import printable
from .state import SweepState
from .table import bars, row_of

_MOST_RUNNING = 8


@contextmanager
def shown_bar(sweep: SweepState) -> Iterator[None]:
    # What tasks print goes above the bar, unless it is not bound for the terminal.
    with Live(
        console=Console(stderr=True),
        get_renderable=lambda: _picture(sweep),
        redirect_stdout=sys.stdout.isatty(),
    ):
        yield


def _picture(sweep: SweepState) -> Group:
    finished = sum(slot.result is not None for slot in sweep.slots)
    top, running = Table.grid(padding=(0, 2)), Table.grid(padding=(0, 2))
    bar = ProgressBar(len(sweep.slots), finished, width=24)
    top.add_row(Text(printable(sweep.name), "bold"), bar, Text(sweep.summary()))
    for slot in [x for x in sweep.slots if x.state == "running"][:_MOST_RUNNING]:
        row = row_of(slot, 24)
        running.add_row("", *map(Text, (row.label, row.run, bars(row.curve), row.value)))
    return Group(top, running)
