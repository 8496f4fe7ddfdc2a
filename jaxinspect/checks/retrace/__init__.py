"""A function traces or compiles again and again."""

import ast
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from ...model import CacheEntry, Finding
from ...model.findings import Severity
from ...recorder.misses import TRANSFORMED
from ...render.units import duration
from ..check import Check
from ..python.syntax import Loop, iterable_of, scope_at
from ..sentences import joined
from .causes import REMEDIES, Cause, causes_of, remainder_of

_OFTEN = 5
"""This many programs are a fault, if each is hardly used."""
_ALWAYS = 10
"""This many are one however well they are used, unless they are for different shapes."""
_WORTH_A_NOTE = ("dtype", "transformed", "keyword", "remainder")


class Retraces(Check):
    kind = "retrace"

    def findings(self) -> Iterator[Finding]:
        for entries in self._programs():
            if len(entries) > 1 and (causes := causes_of(entries)):
                is_fault = _is_fault(entries, causes[0])
                if not is_fault and causes[0].kind == "shape" and (short := remainder_of(entries)):
                    causes = [short]
                if is_fault and _is_sweep(entries, causes[0]):
                    yield self._finding(entries, causes, is_fault=False)
                elif is_fault or causes[0].kind in _WORTH_A_NOTE:
                    yield self._finding(entries, causes, is_fault)

    def _programs(self) -> list[list[CacheEntry]]:
        """Each function's compiled programs. The passes of one gradient count as one."""
        entries = [x for x in list(self.log.cache_entries) if x.trace and not x.warm]
        compiled = [x for x in entries if x.cache == "compile"]
        per_trace = Counter(x.trace for x in compiled)
        traced = {x.trace: x.key for x in entries if x.cache == "trace"}
        first: dict[CacheEntry, CacheEntry] = {}
        programs: dict[Hashable, list[CacheEntry]] = defaultdict(list)
        for entry in compiled:
            first[entry] = first.get(entry.previous, entry) if entry.previous else entry
            # A scan's body is traced once, whatever its length, and then compiled for each.
            is_loop = entry.trace not in traced and per_trace[entry.trace] > _OFTEN
            if entry.miss_reason != TRANSFORMED or is_loop:
                # A gradient's inputs have no names, but those of the trace behind it have.
                is_named = (
                    entry.trace not in traced
                    or traced[entry.trace].arguments.keys() == entry.key.arguments.keys()
                )
                named = entry if is_named else replace(entry, key=traced[entry.trace])
                programs[entry.name, first[entry].location].append(named)
        return [*programs.values()]

    def _finding(self, entries: list[CacheEntry], causes: list[Cause], is_fault: bool) -> Finding:
        at = Counter(x.location for x in entries[1:]).most_common(1)[0][0]
        name, calls = entries[0].name, sum(x.hits + 1 for x in entries)
        message = joined(
            f"`{name}` was traced and compiled {len(entries)} times in {calls:,} calls: it "
            "misses the cache, retraces and recompiles.",
            *(cause.text for cause in causes[:2]),
        )
        title = f"`{name}` is compiled again" + " and again" * is_fault
        severity: Severity = "warning" if is_fault else "note"
        finding = Finding(self.kind, severity, at, title, message, REMEDIES[causes[0].kind])
        finding.trace = entries[-1].trace
        finding.details = {
            "time lost": duration(sum(x.seconds for x in entries[1:])),
            "last miss": entries[-1].miss_reason or "",
        }
        return finding


def _is_fault(entries: Sequence[CacheEntry], cause: Cause) -> bool:
    from_one_line = Counter(x.location for x in entries).most_common(1)[0][1]
    count = len(entries) if len(entries) >= _ALWAYS else from_one_line
    reused = sum(x.hits > 1 for x in entries)
    if cause.kind == "shape":
        at = entries[-1].location
        is_bounded = _are_buckets(entries) or bool(at and re.search(r"tree[._]map", at.text))
        return count > _OFTEN and 2 * reused < count and not is_bounded
    if cause.kind == "transformed":  # It is how JAX works, and no slip of the user's.
        return False
    if cause.kind == "identity":
        return count >= _OFTEN - 1
    return count >= _ALWAYS or (count >= _OFTEN and 2 * reused < count)


def _is_sweep(entries: Sequence[CacheEntry], cause: Cause) -> bool:
    """Whether a loop goes through static values that the user has written out one by one."""
    at = entries[-1].location
    if cause.kind not in ("static", "sizing") or at is None:
        return False
    loops = (x for x in ast.walk(scope_at(at.file, at.line)) if isinstance(x, Loop))
    around = (x for x in loops if x.lineno <= at.line <= (x.end_lineno or 0))
    listed = [len(x.elts) for x in map(iterable_of, around) if isinstance(x, ast.List | ast.Tuple)]
    return math.prod(listed) >= len(entries)


def _are_buckets(entries: Sequence[CacheEntry]) -> bool:
    """Whether each size that varies is at least double the last, so that there can be few."""
    sizes: dict[Hashable, set[int]] = defaultdict(set)
    for entry in entries:
        for path, tensor in entry.key.arguments.items():
            for axis, size in enumerate(tensor.shape):
                sizes[path, axis].add(size if isinstance(size, int) else 0)
    ladders = [sorted(found) for found in sizes.values()]
    return all(b >= 2 * a - 1 for x in ladders for a, b in pairwise(x))
