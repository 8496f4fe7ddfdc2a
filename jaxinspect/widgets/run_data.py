"""Timings and profiles as the data that the Run tab draws."""

import re
from collections.abc import Sequence
from dataclasses import asdict

from ..model import Location
from ..model.roofline import Roofline, Throughput, rate_text
from ..model.timings import Profile, Share, Timing
from ..render import units
from .catalog import Json

_MOST_HLO_LINES = 100_000
_LONGEST_HLO_LINE = 300


def comparisons_in(timings: Sequence[Timing]) -> list[list[Timing]]:
    """Each timing that has no baseline, with those after it that are compared with it."""
    comparisons: list[list[Timing]] = []
    for timing in timings:
        if not (timing.baseline and comparisons):
            comparisons.append([])
        comparisons[-1].append(timing)
    return comparisons


def comparison_data(timings: Sequence[Timing]) -> Json:
    return {
        "kind": "timing",
        "name": timings[0].name,
        "device": ", ".join(x.device for x in timings),
        "notes": [*dict.fromkeys(note for x in timings for note in x.notes)],
        "timings": [*map(_timing_data, timings)],
    }


def _timing_data(timing: Timing) -> Json:
    return {
        "device": timing.device,
        "trace": {"median": timing.trace_s},
        "compile": {"median": timing.compile_s},
        "firstRun": {"median": timing.first_run_s},
        "transferIn": asdict(timing.transfer_in) | {"bytes": units.size(timing.bytes_in)},
        "run": asdict(timing.run),
        "transferOut": asdict(timing.transfer_out) | {"bytes": units.size(timing.bytes_out)},
        "total": {"median": timing.total_s},
        "speedUp": timing.speed_up,
        "difference": None if timing.difference is None else f"{timing.difference:.2g}",
    }


def profile_data(profile: Profile) -> Json:
    graph = profile.trace and profile.trace.graph
    hlo = _hlo_lines(profile.hlo)
    named = {*profile.by_node, *(node for _, node in hlo if node is not None)}
    nodes = [graph.nodes[x] for x in sorted(named) if x < len(graph.nodes)] if graph else []
    return {
        "kind": "profile",
        "name": profile.name,
        "device": profile.device,
        "notes": profile.notes,
        "trace": profile.trace and profile.trace.id,
        "run": profile.run_s,
        "compile": profile.compile_s,
        "total": profile.operations_s,
        "unattributed": profile.unattributed_s,
        "flops": profile.flops,
        "bytes": profile.bytes_accessed and units.size(profile.bytes_accessed),
        "peak": profile.peak_bytes and units.size(profile.peak_bytes),
        "phases": profile.by_phase,
        "byNode": profile.by_node,
        "sharedByNode": profile.shared_by_node,
        "nodes": {x.id: {"op": x.op, "phase": x.phase, **_place(x.location)} for x in nodes},
        "lines": [*map(_share_data, profile.by_line)],
        "boxes": [*map(_share_data, profile.by_box)],
        "operations": [*map(asdict, profile.operations)],
        "roofline": profile.roofline and _roofline_data(profile.roofline),
        "hlo": hlo,
        "perfetto": profile.to_trace(),
    }


def _place(location: Location | None) -> Json:
    return {"at": str(location or ""), "text": location.text if location else ""}


def _share_data(share: Share) -> Json:
    times = {"seconds": share.seconds, "backward": share.backward_s, "shared": share.shared_s}
    return {"name": share.name, "node": share.node, **times, **_place(share.location)}


def _roofline_data(roofline: Roofline) -> Json:
    def row(x: Throughput, group: str, name: str, detail: str) -> Json:
        def limit(rate: str, least_s: float) -> Json:
            return {"rate": rate, "share": least_s / x.seconds if x.seconds else 0}

        limits = {
            "compute": limit(rate_text(x.flops_per_s, "FLOP"), x.compute_s),
            "memory": limit(rate_text(x.bytes_per_s, "B"), x.memory_s),
        }
        words = {"group": group, "name": name, "detail": detail, "bound": x.bound}
        return {"id": 0, "node": x.node, "seconds": x.seconds, "limits": limits, **words}

    rows = [row(roofline.whole, "", roofline.whole.name, "the whole run")]
    rows += [row(x, "Boxes", x.name.rpartition(" › ")[2], x.name) for x in roofline.by_box]
    rows += [row(x, "Lines", x.name, _place(x.location)["text"]) for x in roofline.by_line]
    return {"heading": roofline.heading, "rows": rows}


def _hlo_lines(hlo: str) -> list[tuple[str, int | None]]:
    """Each line without its metadata, and the node that it stems from."""
    from ..compiled.hlo import nodes_of_line
    from ..pysource.cells import with_cell_names

    lines = []
    for line in with_cell_names(hlo).split("\n")[:_MOST_HLO_LINES]:
        text = re.split(r", (?:metadata|backend_config)=", line, maxsplit=1)[0]
        lines.append(
            (units.shorten(text, _LONGEST_HLO_LINE), next(iter(nodes_of_line(line)), None))
        )
    return lines
