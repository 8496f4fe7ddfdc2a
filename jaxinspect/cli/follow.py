"""`jaxinspect show --follow`."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress

from ..model.processes import SILENT_AFTER_S, Process, ranks_text
from ..recording import Recording, histories_in, log_in
from ..render import tables, units
from ..render.processes import standing
from ..render.rows import curves_text, unchecked_text
from ..storage.ranks import paths_of
from . import outputs
from .terminal import complain, say

_LOOK_EVERY_S = 0.25


def follow(path: str, wanted: outputs.Outputs) -> Recording:
    """Report each save of a job until it is over, and return its last recording."""
    said: set[str] = set()
    for recording in _saves(path):
        wanted.save(recording)
        wanted.write_page(recording)
        say(wanted.json(recording) or _news(wanted.shown(recording), said), sys.stdout)
        if all(x.state in ("ended", "killed") for x in recording.processes):
            break
    return recording


def _saves(path: str) -> Iterator[Recording]:
    known, since = None, time.monotonic()
    while True:
        with suppress(FileNotFoundError):
            stamps = [(x, x.stat().st_mtime_ns, x.stat().st_ino) for x in paths_of(path)]
            if stamps != known:
                known, since = stamps, time.monotonic()
                if stamps:
                    yield outputs.loaded(path)
                else:
                    complain(f"waiting for {path}. Ctrl-C stops.")
        if known and time.monotonic() - since > SILENT_AFTER_S:
            complain(f"no save for {units.duration(SILENT_AFTER_S)}. The job may have been killed.")
            since = float("inf")
        time.sleep(_LOOK_EVERY_S)


def _news(recording: Recording, said: set[str]) -> str:
    """How far the job has come, and the findings that are not in `said` yet."""
    log = log_in(recording)
    parts = [f"jaxinspect: after {units.duration(log.seconds)}: {tables.summary(log)}"]
    parts += [curves_text(x.trace.name, x.count, x.results) for x in histories_in(recording)[:3]]
    parts += [str(timeline)] if (timeline := recording.timeline) else []
    parts += [_stalls(log.processes), unchecked_text(log.unchecked)]
    for finding in log.findings:
        if (key := f"{finding!r} {finding.ranks}") not in said:
            said.add(key)
            parts.append(str(finding))
    return "\n\n".join(filter(None, parts)) + "\n"


def _stalls(processes: list[Process]) -> str:
    lines = []
    for process in (x for x in processes if x.is_stalled or x.state == "killed"):
        who = ranks_text([process.rank]).capitalize() if process.size > 1 else "The job"
        lines.append(f"{who} {standing(process)}.")
        lines += (
            [f"    {process.location.text}"] if process.location and process.location.text else []
        )
    return "\n".join(lines)
