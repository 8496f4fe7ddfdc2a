"""`jaxinspect show --follow`."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from ..model import Finding, Log
from ..model.processes import SILENT_AFTER_S, Process, ranks_text
from ..recording import Recording, histories_in, log_in
from ..render import tables, units
from ..render.processes import missing_ranks, standing
from ..render.rows import curves_text, unchecked_text
from ..storage.ranks import paths_of
from . import outputs
from .terminal import RefusalError, complain, say

_LOOK_EVERY_S = 0.25
_LONGEST_COPY_S = 5.0
"""How long a first file that cannot be read may stay as it is, and still be on its way."""
_BETWEEN_SAVES = ("no-file", "silent")
"""Ranks save at different moments, so findings with these causes come and go in a healthy job."""
_Stamps = list[tuple[int, int, int, int]]


def follow(path: str, wanted: outputs.Outputs) -> Recording:
    """Report each save of a job until it is over, and return its last recording."""
    news, was_there = _News(), bool(paths_of(path))
    for number, (recording, is_settled) in enumerate(_saves(path)):
        wanted.save(recording)
        wanted.write_page(recording)
        say(wanted.json(recording) or news.of(wanted.shown(recording), is_settled), sys.stdout)
        if _is_over(recording, is_settled):
            if was_there and not number:
                complain(f"this job was already over. To wait for the next, remove {path} first.")
            break
        if is_settled:
            is_diagnosing = any(x.state == "diagnosing" for x in recording.processes)
            doubt = "is still being diagnosed" if is_diagnosing else "is large and saves seldom"
            silence = units.duration(SILENT_AFTER_S)
            complain(f"no save for {silence}. The job {doubt}, or it was killed.")
        elif all(x.has_ended for x in recording.processes) and (
            missing := missing_ranks(recording.processes)
        ):
            complain(f"waiting for the file of {ranks_text(missing)}.")
    return recording


def _is_over(recording: Recording, is_settled: bool) -> bool:
    """Once one rank has ended, the others get until the files have settled."""
    processes = recording.processes
    ended = [x.state in ("ended", "killed") for x in processes]
    if is_settled and not any(x.state == "diagnosing" for x in processes):
        return any(ended) or not processes
    return all(ended) and not any(x.cause == "no-file" for x in recording.findings)


def _saves(path: str) -> Iterator[tuple[Recording, bool]]:
    """The recording after each change of its files, and again once they have settled.

    They have when all ranks have ended, or nothing has been saved for long.
    """
    known: _Stamps | None = None
    recording, refusal, since, is_settled = None, None, time.monotonic(), False
    while True:
        stamps = _stamps(path)
        if stamps != known:
            is_old = known is None and _age(stamps) > SILENT_AFTER_S
            known, refusal, since = stamps, None, time.monotonic()
            if not stamps:
                complain(f"waiting for {path}. Ctrl-C stops.")
                continue
            try:
                recording = outputs.loaded(path)
            except RefusalError as error:  # It may be in the middle of a copy.
                refusal = error
                continue
            is_settled = is_old or _is_over(recording, is_settled=False)
            yield recording, is_settled
        elif not recording:
            if refusal and time.monotonic() - since > _LONGEST_COPY_S:
                raise refusal
        elif stamps and not is_settled and time.monotonic() - since > SILENT_AFTER_S:
            if refusal:
                raise refusal
            is_settled = True
            yield recording, is_settled
        time.sleep(_LOOK_EVERY_S)


def _stamps(path: str) -> _Stamps:
    stamps = []
    for rank, file in paths_of(path).items():
        with suppress(OSError):  # It was replaced just now.
            status = file.stat()
            stamps.append((status.st_mtime_ns, rank, status.st_ino, status.st_size))
    return stamps


def _age(stamps: _Stamps) -> float:
    return time.time() - max(stamps)[0] / 1e9 if stamps else 0.0


class _News:
    """Says each finding of a job once."""

    def __init__(self) -> None:
        self._said: dict[str, Finding] = {}
        self._began: dict[int, float] = {}

    def of(self, recording: Recording, is_settled: bool) -> str:
        """How far the job has come, and how its findings have changed."""
        log = log_in(recording)
        began = {x.rank: x.began for x in log.processes}
        if any(self._began.get(rank, x) != x for rank, x in began.items()):  # It was started again.
            self._said = {}
        self._began = began
        parts = [f"jaxinspect: after {units.duration(log.seconds)}: {tables.summary(log)}"]
        histories = histories_in(recording)[:3]
        parts += [curves_text(x.trace.name, x.count, x.results) for x in histories]
        parts += [str(timeline)] if (timeline := recording.timeline) else []
        parts += [_stalls(log.processes), unchecked_text(log.unchecked)]
        found = {f"{x!r} {x.ranks}": x for x in log.findings}
        for key in [key for key, x in self._said.items() if x.kind == "ranks" and key not in found]:
            gone = self._said.pop(key)
            if not any((x.cause, x.location) == (gone.cause, gone.location) for x in log.findings):
                parts.append(f"No longer so: {gone.title}.")
        for key, finding in found.items():
            if key not in self._said and (is_settled or _is_lasting(finding, log)):
                self._said[key] = finding
                parts.append(str(finding))
        return "\n\n".join(filter(None, parts)) + "\n"


def _is_lasting(finding: Finding, log: Log) -> bool:
    """False for a rank that may only be a save behind the others."""
    if finding.cause not in _BETWEEN_SAVES:
        return True
    newest = max(log.processes, key=lambda x: x.saved)
    last_seen = (x.saved for x in log.processes if x.rank in finding.ranks)
    return newest.saved - max(last_seen, default=newest.began) > SILENT_AFTER_S


def _stalls(processes: list[Process]) -> str:
    """Ranks that stand at one place share a line, so that the odd one out shows."""
    groups = defaultdict(list)
    for x in (x for x in processes if x.is_stalled or x.has_raised or x.state == "killed"):
        groups[x.state, x.location, x.inside].append(x)
    lines = []
    for (_, at, _), group in groups.items():
        who = ("each of " if len(group) > 1 else "") + ranks_text(x.rank for x in group)
        process = min(group, key=lambda x: x.idle_s)
        lines.append(f"{who.capitalize() if process.size > 1 else 'The job'} {standing(process)}.")
        lines += [f"    {at.text}"] if at and at.text else []
    return "\n".join(lines)
