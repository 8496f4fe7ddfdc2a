"""The optional sections of a file. A release that does not know one skips it.

A section's tables are called `SECTION.TABLE`. The first holds what `Log.section` gives for its
class. They may refer to each other, and to the tables in `schema.py`. docs/format.md says more.
"""

from ..model.collectives import Collective, Layout, PlacedArray, ShardingReport, Transfer
from ..model.history import Curves, Layer
from ..model.memory import ROLES, Advice, AliveArrays, AliveGroup, Memory, MemoryRow
from ..model.partings import ComparedResult, ComparedRun, Operand, Parting
from ..model.roofline import Roofline, Throughput
from ..model.timeline import KINDS, Activity, HostTime, StepTimes
from .columns import FLAG, INTEGER, NUMBER, TEXT, Keyed, Many, Maybe, Numeral, OneOf, Row, Unbounded
from .schema import Table

# fmt: off
SECTION_TABLES = {
    "history.curves": Table(
        Curves, trace=Row("traces"), count=INTEGER, results=Keyed(Row("arrays")),
        gaps=Keyed(Row("arrays")), layers=Many(Row("history.layers"), list),
        traces=Many(Row("traces"), list),
    ),
    "history.layers": Table(
        Layer, step=INTEGER, path=TEXT, activation=Maybe(Unbounded()), gradient=Maybe(Unbounded()),
        update=Maybe(Unbounded()), node=Maybe(INTEGER),
    ),
    "memory.reports": Table(
        Memory, name=TEXT, backend=TEXT, devices=INTEGER, peak_bytes=INTEGER,
        by_role=Keyed(INTEGER), by_line=Many(Row("memory.rows"), list), by_module=Keyed(INTEGER),
        by_node=Keyed(INTEGER, Numeral()), schedule=Keyed(Many(INTEGER, list)), peak_point=INTEGER,
        peak_location=Maybe(Row("locations")), limit_bytes=Maybe(INTEGER), flops=NUMBER,
        is_estimate=FLAG, unread=INTEGER, notes=Many(TEXT, list),
        advice=Maybe(Many(Row("memory.advice"), list)), trace=Maybe(Row("traces")),
    ),
    "memory.rows": Table(
        MemoryRow, name=TEXT, nbytes=INTEGER, role=OneOf(*ROLES), location=Maybe(Row("locations")),
        count=INTEGER, type=Maybe(Row("tensors")), module=TEXT, node=Maybe(INTEGER),
    ),
    "memory.advice": Table(
        Advice, location=Maybe(Row("locations")), action=TEXT, peak_bytes=INTEGER, flops=NUMBER,
        node=Maybe(INTEGER),
    ),
    "alive.samples": Table(
        AliveArrays, calls=Many(INTEGER, list), nbytes=Many(INTEGER, list),
        groups=Many(Row("alive.groups"), list),
    ),
    "alive.groups": Table(
        AliveGroup, type=Row("tensors"), counts=Many(INTEGER, list), growth=NUMBER, like=TEXT,
    ),
    "sharding.reports": Table(
        ShardingReport, name=TEXT, backend=TEXT, mesh=Keyed(INTEGER), devices=Many(TEXT),
        arguments=Many(Row("sharding.arrays"), list), results=Many(Row("sharding.arrays"), list),
        collectives=Many(Row("sharding.collectives"), list), notes=Many(TEXT, list),
        trace=Maybe(Row("traces")),
    ),
    "sharding.collectives": Table(
        Collective, kind=TEXT, axes=Many(TEXT), nbytes=INTEGER, count=INTEGER, is_count_exact=FLAG,
        is_written=FLAG, instruction=TEXT, transfers=Many(Row("sharding.transfers")),
    ),
    "sharding.transfers": Table(
        Transfer, name=TEXT, nbytes=INTEGER, node=Maybe(INTEGER), location=Maybe(Row("locations")),
        phase=OneOf("forward", "backward", "tangent"), before=Many(Row("sharding.arrays")),
        after=Many(Row("sharding.arrays")), source=Maybe(INTEGER),
    ),
    "sharding.arrays": Table(
        PlacedArray, name=TEXT, type=Row("tensors"), layout=Maybe(Row("sharding.layouts")),
        nbytes=INTEGER,
    ),
    "sharding.layouts": Table(
        Layout, text=TEXT, axes=Many(TEXT), parts=Many(INTEGER), blocks=Many(INTEGER),
    ),
    "comparisons.runs": Table(
        ComparedRun, name=TEXT, against=TEXT, tolerance=NUMBER,
        results=Many(Row("comparisons.results"), list), first=Maybe(Row("comparisons.partings")),
        errors=Keyed(Unbounded(), Numeral()), last_matched=Maybe(TEXT), notes=Many(TEXT, list),
        trace=Maybe(Row("traces")), step=Maybe(INTEGER),
    ),
    "comparisons.results": Table(
        ComparedResult, name=TEXT, error=Unbounded(), differs=FLAG, node=Maybe(INTEGER),
    ),
    "comparisons.partings": Table(
        Parting, cause=TEXT, message=TEXT, error=Unbounded(), node=Maybe(INTEGER),
        location=Maybe(Row("locations")), path=TEXT, phase=OneOf("forward", "backward", "tangent"),
        loop_steps=Keyed(INTEGER, Numeral()), inherited=Unbounded(),
        operands=Many(Row("comparisons.operands"), list), other_location=Maybe(Row("locations")),
        lines=Many(Row("locations"), list),
    ),
    "comparisons.operands": Table(Operand, name=TEXT, ours=TEXT, theirs=TEXT),
    "timeline.host": Table(
        HostTime, samples=INTEGER, activities=Many(Row("timeline.activities"), list),
        steps=Maybe(Row("timeline.steps")), ends=Many(NUMBER, list),
        doing=Many(Row("timeline.activities"), list), overheads=Many(NUMBER, list),
        device=Many(OneOf("busy", "idle", "unknown"), list),
    ),
    "timeline.activities": Table(
        Activity, kind=OneOf(*KINDS), location=Maybe(Row("locations")), seconds=NUMBER,
        spent_by=OneOf("program", "jaxinspect", "debugger"), loops=Many(Row("locations")),
        is_queued=FLAG,
    ),
    "timeline.steps": Table(
        StepTimes, trace=Row("traces"), count=INTEGER, numbers=Many(INTEGER, list),
        starts=Many(NUMBER, list), seconds=Many(NUMBER, list),
    ),
    "roofline.reports": Table(
        Roofline, profile=Row("profiles"), flops_per_s=Keyed(NUMBER), bytes_per_s=NUMBER,
        whole=Row("roofline.rows"), by_box=Many(Row("roofline.rows"), list),
        by_line=Many(Row("roofline.rows"), list),
    ),
    "roofline.rows": Table(
        Throughput, name=TEXT, location=Maybe(Row("locations")), node=Maybe(INTEGER),
        seconds=NUMBER, flops=NUMBER, nbytes=NUMBER, compute_s=NUMBER, memory_s=NUMBER,
        uncounted_s=NUMBER,
    ),
}
# fmt: on


def section_of(table: str) -> str:
    """The name of the section that a table is in. Empty for a table that every file has."""
    return table.rpartition(".")[0]


def first_tables() -> dict[str, str]:
    """The name of each section's first table."""
    return {section_of(name): name for name in reversed(SECTION_TABLES)}
