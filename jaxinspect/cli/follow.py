"""`jaxinspect show --follow`."""

import hashlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

from ..model import Finding, Log
from ..model.processes import SILENT_AFTER_S, Process, ranks_text
from ..recording import Recording, histories_in, log_in
from ..render import tables, units
from ..render.processes import missing_ranks, standing
from ..render.rows import curves_text, unchecked_text
from ..storage.files import is_special
from ..storage.ranks import paths_of, rerun_mark, unjoined_paths
from . import outputs
from .terminal import RefusalError, complain, say

_LOOK_EVERY_S = 0.25
_LONGEST_COPY_S = 5.0
"""How long a first file that cannot be read may stay as it is, and still be on its way."""
_RERUN_WITHIN_S = 5.0
"""How long files must show no sign of life, or of a rerun, to be reported as they are."""
_Stamps = dict[Path, tuple[int, int, int]]


def follow(path: str, wanted: outputs.Outputs) -> Recording:
    """Report each save of a job until it is over, and return its last recording."""
    news, files = _News(), _Files(path)
    _outwait_earlier_job(path)
    for recording, is_settled in files.saves():
        if not is_settled and any(x.cause == "later-job" for x in recording.findings):
            complain("waiting for the file of rank 0.")
            continue
        wanted.save(recording)
        wanted.write_page(recording)
        shown = wanted.shown(recording)
        say(wanted.json(recording) or news.of(shown, is_settled, files.silent_ranks), sys.stdout)
        if _is_over(recording, is_settled):
            break
        if is_settled:
            complain(f"{_doubt(recording.processes)}. Ctrl-C stops.")
        elif all(x.has_ended for x in recording.processes) and (
            missing := missing_ranks(recording.processes)
        ):
            complain(f"waiting for the file of {ranks_text(missing)}.")
    return recording


def _doubt(processes: list[Process]) -> str:
    silence = units.duration(SILENT_AFTER_S)
    if all(x.has_heartbeat for x in processes):
        return f"no sign of life for {silence}. The job was killed or suspended"
    return f"no save for {silence}. The job saves seldom, or it was killed"


def _is_over(recording: Recording, is_settled: bool) -> bool:
    """Once one process has ended, the job is over when the hearts of the others have stopped."""
    processes, causes = recording.processes, {x.cause for x in recording.findings}
    unfinished = [x for x in processes if x.state not in ("ended", "killed")]
    if not is_settled:
        is_awaited = "later-job" in causes or ("no-file" in causes and "unjoined" not in causes)
        return not (unfinished or is_awaited)
    all_run = processes and all(x.state == "running" for x in processes)
    return all(x.has_heartbeat for x in unfinished) and ("unjoined" in causes or not all_run)


def _outwait_earlier_job(path: str) -> None:
    """Files that are there at the start may be of a job that a rerun is about to replace."""
    if is_special(path):  # A pipe can be read only once.
        return
    try:
        stamps, recording = _stamps(path), outputs.loaded(path)
    except RefusalError:
        return
    is_over = _is_over(recording, is_settled=_age(stamps) > SILENT_AFTER_S)
    would_stir = any(x.has_heartbeat for x in recording.processes)
    deadline = time.monotonic() + (_RERUN_WITHIN_S if is_over or would_stir else 0.0)
    while not _is_rerun_due(path, stamps):
        if _stamps(path) != stamps:
            return
        if time.monotonic() >= deadline:
            if is_over:
                complain(
                    f"this job was already over, {units.duration(_age(stamps))} ago, and no rerun "
                    "has begun. To wait for the next, remove its files first."
                )
            return
        time.sleep(_LOOK_EVERY_S)
    complain(f"{path} is from before the latest run. Waiting for its first save. Ctrl-C stops.")
    while _stamps(path) == stamps:
        time.sleep(_LOOK_EVERY_S)


def _is_rerun_due(path: str, stamps: _Stamps) -> bool:
    with suppress(OSError):
        return all(x[0] <= rerun_mark(path).stat().st_mtime_ns for x in stamps.values())
    return False


class _Files:
    """The files of a job. A heartbeat changes the time of one, and a save its content too."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._stamps: _Stamps = {}
        self._digests: dict[Path, bytes] = {}
        self._stirred: dict[Path, float] = {}
        """When each was last seen to change, by this host's clock."""

    @property
    def silent_ranks(self) -> set[int]:
        long_ago = time.monotonic() - SILENT_AFTER_S
        return {n for n, x in paths_of(self._path).items() if self._stirred.get(x, inf) < long_ago}

    def saves(self) -> Iterator[tuple[Recording, bool]]:
        """The recording after each save, and again once the files have settled.

        They have when all ranks have ended, or none has shown a sign of life for long.
        """
        recording, refusal, is_settled, is_first = None, None, False, True
        while True:
            is_saved = self._look()
            quiet_s = time.monotonic() - max(self._stirred.values(), default=0.0)
            is_old = is_first and _age(self._stamps) > SILENT_AFTER_S
            if not self._stamps:
                if is_first or is_saved:
                    complain(f"waiting for {self._path}. Ctrl-C stops.")
            elif is_saved:
                try:
                    recording, refusal = outputs.loaded(self._path), None
                except RefusalError as error:  # It may be in the middle of a copy.
                    refusal = error
                else:
                    is_settled = is_old or _is_over(recording, is_settled=False)
                    yield recording, is_settled
            elif refusal and quiet_s > (SILENT_AFTER_S if recording else _LONGEST_COPY_S):
                raise refusal
            elif recording and not is_settled and quiet_s > SILENT_AFTER_S:
                is_settled = True
                yield recording, is_settled
            is_first = False
            time.sleep(_LOOK_EVERY_S)

    def _look(self) -> bool:
        """Whether any was saved or removed since the last look."""
        stamps, before = _stamps(self._path), self._digests
        self._digests = {x: before[x] for x in stamps if x in before}
        for file in (x for x in stamps if stamps[x] != self._stamps.get(x)):
            self._stirred[file], self._digests[file] = time.monotonic(), b""
            with suppress(OSError):
                if file.is_file():
                    self._digests[file] = hashlib.sha256(file.read_bytes()).digest()
        self._stamps = stamps
        return self._digests != before


def _stamps(path: str) -> _Stamps:
    stamps = {}
    for file in (*paths_of(path).values(), *unjoined_paths(path)):
        with suppress(OSError):  # It was replaced just now.
            status = file.stat()
            stamps[file] = status.st_mtime_ns, status.st_ino, status.st_size
    return stamps


def _age(stamps: _Stamps) -> float:
    return time.time() - max(stamps.values())[0] / 1e9 if stamps else 0.0


class _News:
    """Says each finding of a job once."""

    def __init__(self) -> None:
        self._said: dict[str, Finding] = {}
        self._began: dict[int, float] = {}
        self._calls: dict[int, tuple[float, int]] = {}

    def of(self, recording: Recording, is_settled: bool, silent: set[int]) -> str:
        """How far the job has come, and how its findings have changed."""
        log = log_in(recording)
        began = {x.rank: x.began for x in log.processes}
        if any(self._began.get(rank, x) != x for rank, x in began.items()):  # It was started again.
            self._said = {}
        self._began = began
        parts = [f"jaxinspect: after {units.duration(log.seconds)}: {tables.summary(log)}"]
        calls = {x.rank: (x.began, x.calls) for x in log.processes}
        if is_settled or calls != self._calls:  # A job that hangs would repeat them for hours.
            histories = histories_in(recording)[:3]
            parts += [curves_text(x.trace.name, x.count, x.results) for x in histories]
            parts += [str(timeline)] if (timeline := recording.timeline) else []
        self._calls = calls
        parts += [_stalls(log.processes), unchecked_text(log.unchecked)]
        found = {repr(x): x for x in log.findings}
        for key in [key for key, x in self._said.items() if x.kind == "ranks" and key not in found]:
            gone = self._said.pop(key)
            if not any((x.cause, x.location) == (gone.cause, gone.location) for x in log.findings):
                parts.append(f"No longer so: {gone.title}.")
        for key, finding in found.items():
            is_said = key in self._said and {*finding.ranks} <= {*self._said[key].ranks}
            if not is_said and (is_settled or _is_lasting(finding, log, silent)):
                self._said[key] = finding
                parts.append(str(finding))
        return "\n\n".join(filter(None, parts)) + "\n"


def _is_lasting(finding: Finding, log: Log, silent: set[int]) -> bool:
    """False for a rank that may only be a save behind the others, as in any healthy job."""
    if finding.cause == "silent":
        return silent.issuperset(finding.ranks)
    if finding.cause in ("no-file", "unjoined") and finding.severity == "note":
        return any(x.saved - x.began > SILENT_AFTER_S for x in log.processes)
    return True


def _stalls(processes: list[Process]) -> str:
    """Ranks that stand at one place share a line, so that the odd one out shows."""
    groups = defaultdict(list)
    for x in (x for x in processes if x.is_stalled or x.has_raised or x.state == "killed"):
        groups[x.state, x.location, x.inside, x.error].append(x)
    lines = []
    for (_, at, *_), group in groups.items():
        who = ("each of " if len(group) > 1 else "") + ranks_text(x.rank for x in group)
        process = min(group, key=lambda x: x.idle_s)
        lines.append(f"{who.capitalize() if process.size > 1 else 'The job'} {standing(process)}.")
        lines += [f"    {at.text}"] if at and at.text else []
    return "\n".join(lines)
