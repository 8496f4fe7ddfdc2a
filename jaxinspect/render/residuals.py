"""What a forward pass saves, summed by the line that made it."""

from collections import defaultdict
from collections.abc import Sequence

from ..model import Location, Residual
from ..model.text import printable
from . import units

_MOST_LINES = 20


def saved_summary(residuals: Sequence[Residual]) -> str:
    total = sum(residual.nbytes for residual in residuals)
    given = sum(residual.nbytes for residual in residuals if residual.node is None)
    saved = f"saves {units.size(total)} in {units.count(len(residuals), 'array')}"
    return saved + (f", {units.size(given)} of it arguments and constants" if given else "")


def residuals_text(residuals: Sequence[Residual]) -> str:
    by_line: dict[Location | None, list[Residual]] = defaultdict(list)
    for residual in residuals:
        if residual.node is not None:
            by_line[residual.location].append(residual)
    sums = sorted(
        ((sum(x.nbytes for x in group), len(group), at) for at, group in by_line.items()),
        key=lambda row: -row[0],
    )
    width = max((len(str(at)) for _, _, at in sums), default=0)
    lines = []
    for nbytes, count, at in sums[:_MOST_LINES]:
        source = f"{at!s:<{width}}  {units.shorten(at.text, 70)}" if at else ""
        lines.append(
            printable(f"{units.size(nbytes):>9}  {units.count(count, 'array'):>11}  {source}")
        )
    more = [f"… and {len(sums) - _MOST_LINES} more lines"] * (len(sums) > _MOST_LINES)
    return "\n".join([f"The forward pass {saved_summary(residuals)}.", *lines, *more])
