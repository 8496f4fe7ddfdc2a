"""The optional sections of a file. A release that does not know one skips it.

A section's tables are called `SECTION.TABLE`. The first holds what `Log.section` gives for its
class. They may refer to each other, and to the tables in `schema.py`. docs/format.md says more.
"""

from ..model.history import Curves, Layer
from .columns import INTEGER, TEXT, Keyed, Many, Maybe, Row, Unbounded
from .schema import Table

# fmt: off
SECTION_TABLES = {
    "history.curves": Table(
        Curves, trace=Row("traces"), count=INTEGER, results=Keyed(Row("arrays")),
        gaps=Keyed(Row("arrays")), layers=Many(Row("history.layers"), list),
    ),
    "history.layers": Table(
        Layer, step=INTEGER, path=TEXT, activation=Maybe(Unbounded()), gradient=Maybe(Unbounded()),
        update=Maybe(Unbounded()), node=Maybe(INTEGER),
    ),
}
# fmt: on


def section_of(table: str) -> str:
    """The name of the section that a table is in. Empty for a table that every file has."""
    return table.rpartition(".")[0]


def first_tables() -> dict[str, str]:
    """The name of each section's first table."""
    return {section_of(name): name for name in reversed(SECTION_TABLES)}
