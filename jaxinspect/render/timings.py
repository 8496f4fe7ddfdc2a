"""Timings as text, with the devices side by side."""

from collections.abc import Callable, Sequence

from ..model.text import printable
from ..model.timings import Timing, precise

_ROWS: dict[str, Callable[[Timing], str]] = {
    "trace": lambda x: precise(x.trace_s),
    "compile": lambda x: precise(x.compile_s),
    "first run": lambda x: precise(x.first_run_s),
    "transfer in": lambda x: str(x.transfer_in),
    "run": lambda x: str(x.run),
    "transfer out": lambda x: str(x.transfer_out),
    "with transfers": lambda x: precise(x.total_s),
    "speed-up": lambda x: "" if x.speed_up is None else f"{x.speed_up:.2f}×",
    "largest difference": lambda x: "" if x.difference is None else f"{x.difference:.2g}",
}


def timings_text(timings: Sequence[Timing]) -> str:
    names = ", ".join(dict.fromkeys(x.name for x in timings))
    rows = [[names, *[x.device for x in timings]]]
    rows += [[f"  {name}", *map(cell, timings)] for name, cell in _ROWS.items()]
    rows = [row for row in rows if any(row[1:])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = dict.fromkeys(note for timing in timings for note in timing.notes)
    return "\n".join(map(printable, [*lines, *notes]))
