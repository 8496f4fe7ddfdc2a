"""The tables that every file of the newest format has, and the class that each one holds.

A released format never changes, so any change here makes a new one. docs/format.md says how.
"""

from collections import Counter

from ..model import (
    Body,
    CacheEntry,
    Call,
    Callback,
    Finding,
    Graph,
    Key,
    Location,
    Log,
    Node,
    Residual,
    Sample,
    Sharding,
    Tensor,
    Trace,
    Value,
)
from ..model.causes import CallbackFailure, MissCause
from ..model.contents import Contents
from ..model.processes import STATES, Process, SharedCall
from ..model.timings import Operation, Profile, Share, Span, Spread, Timing
from .arrays import Stored
from .columns import (
    DIMENSION,
    FLAG,
    INTEGER,
    NUMBER,
    TEXT,
    Keyed,
    Many,
    Maybe,
    Numeral,
    OneOf,
    Pair,
    Row,
    Type,
    Unbounded,
)
from .excerpts import Excerpt


class Table:
    def __init__(self, holds: type, /, **columns: Type) -> None:
        self.holds = holds
        self.columns = columns


ATTRIBUTES = {"graph": "_graph"}
"""The columns that the model knows by another name."""

_LOCATION, _TRACE = Maybe(Row("locations")), Maybe(Row("traces"))
_TRACES, _ENTRIES = Many(Row("traces"), list), Many(Row("cache_entries"), list)
_VALUES, _TENSORS, _NODES = (
    Many(Row("values")),
    Many(Row("tensors")),
    Many(Row("nodes"), list),
)
_PHASE = OneOf("forward", "backward", "tangent")

# fmt: off
TABLES = {
    "log": Table(
        Log, traces=_TRACES, cache_entries=_ENTRIES, callbacks=Many(Row("callbacks"), list),
        internal_traces=_TRACES, internal_cache_entries=_ENTRIES,
        dropped=Keyed(INTEGER, holder=Counter), seconds=NUMBER,
        findings=Many(Row("findings"), list), is_diagnosed=FLAG,
        timings=Many(Row("timings"), list), profiles=Many(Row("profiles"), list),
        contents=Many(Row("contents"), list), versions=Keyed(TEXT), has_source=FLAG,
        unchecked=Keyed(INTEGER), processes=Many(Row("processes"), list),
    ),
    "processes": Table(
        Process, rank=INTEGER, size=INTEGER, state=OneOf(*STATES), began=NUMBER, saved=NUMBER,
        calls=INTEGER, idle_s=NUMBER, location=_LOCATION, inside=TEXT,
        shared_calls=Many(Row("shared_calls"), list), launched=NUMBER, earlier_recordings=INTEGER,
        error=TEXT, coordinator=TEXT, has_heartbeat=FLAG, nonce=INTEGER,
    ),
    "shared_calls": Table(
        SharedCall, name=TEXT, location=_LOCATION, arguments=_TENSORS, ranks=Many(INTEGER),
        count=INTEGER,
    ),
    "findings": Table(
        Finding, kind=TEXT, severity=OneOf("error", "warning", "note"), location=_LOCATION,
        title=TEXT, message=TEXT, remedy=TEXT, phase=Maybe(_PHASE), trace=_TRACE,
        node=Maybe(INTEGER), path=Many(INTEGER), details=Keyed(TEXT),
        related=Keyed(Row("locations")), count=INTEGER,
        is_lower_bound=FLAG, step=Maybe(INTEGER), loop_steps=Keyed(INTEGER, Numeral()), module=TEXT,
        library_lines=Many(Row("locations")), cause=TEXT, subject=TEXT, ranks=Many(INTEGER),
    ),
    "traces": Table(
        Trace, id=INTEGER, name=TEXT, kind=TEXT, parent=_TRACE, location=_LOCATION,
        arguments=Keyed(Row("tensors")), start=NUMBER, seconds=NUMBER, thread=TEXT, warm=FLAG,
        error=Maybe(TEXT), error_location=_LOCATION, note=TEXT, size=INTEGER,
        graph=Maybe(Row("graphs")),
    ),
    "cache_entries": Table(
        CacheEntry, id=INTEGER, cache=TEXT, name=TEXT, key=Row("keys"), trace=_TRACE,
        location=_LOCATION, miss_reason=Maybe(TEXT), previous=Maybe(Row("cache_entries")),
        hits=INTEGER, start=NUMBER, seconds=NUMBER, warm=FLAG,
        reuse=Maybe(OneOf("anywhere", "trace", "never")), value=TEXT, note=TEXT, misses=INTEGER,
        miss_causes=Many(Row("miss_causes")),
    ),
    "miss_causes": Table(MissCause, kind=TEXT, path=TEXT, before=Maybe(TEXT), after=Maybe(TEXT)),
    "keys": Table(
        Key, arguments=Keyed(Row("tensors")), static=Keyed(TEXT), structure=Keyed(TEXT),
        config=Keyed(TEXT),
    ),
    "callbacks": Table(
        Callback, id=INTEGER, name=TEXT, kind=TEXT, location=_LOCATION, trace=_TRACE,
        arguments=_TENSORS, results=_TENSORS, bindings=INTEGER, calls=INTEGER, seconds=NUMBER,
        argument_paths=Many(TEXT), result_paths=Many(TEXT), rules=Keyed(TEXT),
        samples=Many(Row("samples"), list), errors=INTEGER, device=Maybe(TEXT), inlined=FLAG,
        compile_seconds=NUMBER, bytes_in=INTEGER, bytes_out=INTEGER, passes=Keyed(INTEGER),
    ),
    "samples": Table(
        Sample, call=INTEGER, seconds=NUMBER, arguments=Keyed(TEXT), results=Keyed(TEXT),
        error=Maybe(TEXT), role=TEXT, bytes_in=INTEGER, bytes_out=INTEGER,
        failure=Maybe(Row("failures")),
    ),
    "failures": Table(CallbackFailure, exception=Maybe(TEXT), text=TEXT, location=_LOCATION),
    "timings": Table(
        Timing, name=TEXT, device=TEXT, trace_s=NUMBER, compile_s=NUMBER, first_run_s=NUMBER,
        transfer_in=Row("spreads"), run=Row("spreads"), transfer_out=Row("spreads"),
        bytes_in=INTEGER, bytes_out=INTEGER, baseline=TEXT, speed_up=Maybe(Unbounded()),
        difference=Maybe(Unbounded()), notes=Many(TEXT, list), trace=_TRACE,
    ),
    "spreads": Table(Spread, median=NUMBER, low=NUMBER, high=NUMBER, count=INTEGER),
    "profiles": Table(
        Profile, name=TEXT, device=TEXT, compile_s=NUMBER, run_s=NUMBER,
        by_node=Keyed(NUMBER, Numeral()), unattributed_s=NUMBER,
        shared_by_node=Keyed(NUMBER, Numeral()), by_line=Many(Row("shares"), list),
        by_box=Many(Row("shares"), list), by_phase=Keyed(NUMBER),
        operations=Many(Row("operations"), list), flops=Maybe(NUMBER), bytes_accessed=Maybe(NUMBER),
        peak_bytes=Maybe(INTEGER), hlo=TEXT, spans=Many(Row("spans"), list), notes=Many(TEXT, list),
        trace=_TRACE,
    ),
    "operations": Table(
        Operation, name=TEXT, kind=TEXT, seconds=NUMBER, calls=NUMBER, nodes=Many(INTEGER),
        line=Maybe(INTEGER),
    ),
    "shares": Table(
        Share, name=TEXT, seconds=NUMBER, backward_s=NUMBER, shared_s=NUMBER, node=INTEGER,
        location=_LOCATION,
    ),
    "spans": Table(Span, name=TEXT, track=TEXT, start=NUMBER, seconds=NUMBER, label=TEXT),
    "graphs": Table(
        Graph, name=TEXT, body=Row("bodies"), nodes=_NODES, dropped=INTEGER, partial=FLAG,
        residuals=Many(Row("residuals"), list), inferred=INTEGER, has_digests=FLAG,
    ),
    "bodies": Table(
        Body, name=TEXT, inputs=_VALUES, constants=_VALUES, nodes=_NODES, outputs=_VALUES,
        output_names=Many(TEXT), carries=Many(Pair(Row("values"))),
    ),
    "nodes": Table(
        Node, id=INTEGER, op=TEXT, outputs=_VALUES, inputs=_VALUES, params=TEXT,
        location=_LOCATION, call=Row("calls"), scopes=Many(TEXT), phase=_PHASE,
        primal=Maybe(INTEGER), title=TEXT, bodies=Many(Row("bodies")),
        role=OneOf("", "residual", "recomputed", "accumulation"), accumulates=Maybe(Row("values")),
        safe_params=TEXT, digest=TEXT, module=TEXT, library_lines=Many(Row("locations")),
    ),
    "residuals": Table(Residual, value=Row("values"), node=Maybe(INTEGER), location=_LOCATION),
    "values": Table(
        Value, id=INTEGER, type=Row("tensors"), name=TEXT, literal=Maybe(TEXT),
        producer=Maybe(INTEGER), has_gradient=FLAG, digest=TEXT,
    ),
    "calls": Table(
        Call, name=TEXT, kind=OneOf("function", "module", "operation"), location=_LOCATION,
        parent=Maybe(Row("calls")), is_library=FLAG, path=TEXT,
    ),
    "tensors": Table(
        Tensor, shape=Many(DIMENSION), dtype=TEXT, nbytes=INTEGER, weak=FLAG,
        sharding=Maybe(Row("shardings")),
    ),
    "shardings": Table(Sharding, text=TEXT, parts=Many(INTEGER)),
    "locations": Table(
        Location, file=TEXT, line=INTEGER, function=TEXT, cell=Maybe(INTEGER), lines=Row("sources"),
    ),
    "contents": Table(
        Contents, name=TEXT, number=INTEGER, trace=_TRACE, inputs=Keyed(Row("arrays")),
        outputs=Keyed(Row("arrays")),
    ),
    "sources": Table(Excerpt, length=INTEGER, lines=Keyed(TEXT, Numeral())),
    "arrays": Table(Stored, dtype=TEXT, shape=Many(INTEGER)),
}
# fmt: on
