"""One line makes JAX or a library compile a function of its own again and again."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from .._jax import frames
from ..hooks.events import handles
from ..hooks.jit_caches import Compilation, compiled
from ..model import CacheEntry, Finding, Location, Trace
from ..model.causes import MissKind
from ..model.findings import Severity
from ..pysource.frames import Owner, is_jax, outward, owner_of
from ..render import tables, units
from .check import Check, Evidence
from .retrace import RetraceCause, are_buckets, cause_of_array, varying
from .sentences import joined

_MANY_COPIES = 5
"""This many compiles of one and the same program are a fault."""
_MANY_PROGRAMS, _TOO_MANY_PROGRAMS = 10, 20
"""Of different programs: a note, and a warning. A model's layers have a few shapes each."""
_REMEDIES = {
    "function": "Call it inside a function that you jit once, outside the loop, and pass the "
    "arrays as arguments.",
    "shape": "Keep one shape: preallocate and fill with `.at[i].set`, mask with `jnp.where` in "
    "place of selecting, or do this step in NumPy.",
    "static": "Pass the value as an array where the function takes one, use few values, or do this "
    "step in NumPy.",
}
_IF_THEY_ARE_THE_LIBRARYS = (
    "If it is the library that varies this within one call, make the call inside a jitted "
    "function, where its operations compile together."
)
_REUSE_THE_OBJECT = (
    "Make the library's model or sampler once and pass it the new data, or make this call inside a "
    "function that you jit once. If the models are meant to differ, nothing."
)


class _Caller(NamedTuple):
    """How one line of the user's came to a compile."""

    callee: str
    is_through_library: bool
    is_per_leaf: bool


class _Repeat(NamedTuple):
    entries: list[CacheEntry]
    cause: RetraceCause
    severity: Severity


class LibraryRetraces(Check):
    kind = "retrace"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._callers: dict[tuple[Location | None, str], _Caller] = {}

    @handles(compiled)
    def on_compiled(self, request: Compilation) -> None:
        is_through_library = False
        # Without this frame, or the list would keep every frame and its arrays alive in a cycle.
        stack = [*outward(sys._getframe(1))] if request.is_miss else []
        is_per_leaf = any(is_jax(x) and x.f_code.co_name in frames.MAPS_OVER_LEAVES for x in stack)
        for frame in stack:
            owner = owner_of(frame.f_code.co_filename)
            is_through_library |= owner is Owner.LIBRARY
            if owner is Owner.USER:
                site = self.sites.at(frame.f_code, frame.f_lasti)
                caller = _Caller(site.callee, is_through_library, is_per_leaf)
                self._callers[site.location, request.name] = caller
                return

    def findings(self) -> Iterator[Finding]:
        own = Counter(x.location for x in tables.compiles_in(self.log))
        # A changing shape makes each later line compile as often, so only the first is reported.
        alike: dict[object, list[_Repeat]] = defaultdict(list)
        for at, entries in tables.library_compiles_in(self.log).items():
            if own[at] < _MANY_COPIES and (repeat := self._worst(entries)):
                is_shape = repeat.cause.kind == "shape"
                alike[len(repeat.entries) if is_shape else at].append(repeat)
        for repeats in sorted(alike.values(), key=lambda x: -len(x[0].entries)):
            first, *later = sorted(repeats, key=lambda x: x.entries[0].start)
            yield self._finding(first, [x.entries[0].location for x in later])
        yield from self._remade_programs()

    def _remade_programs(self) -> Iterator[Finding]:
        """A library may make a new function around the user's code at each call."""
        copies: dict[tuple[Any, ...], dict[Trace, CacheEntry]] = defaultdict(dict)
        for entry in tables.compiles_in(self.log):
            trace = entry.trace
            if trace and not entry.previous and self.traces.is_adopted(trace):
                form = trace.size, entry.location, entry.name, *entry.key.arguments.values()
                copies[form].setdefault(trace, entry)
        largest_last = (copies[x] for x in sorted(copies, key=itemgetter(0)))
        repeated = ([*x.values()] for x in largest_last if len(x) >= _MANY_COPIES)
        yield from map(self._remade_note, {x[0].location: x for x in repeated}.values())

    def _remade_note(self, entries: list[CacheEntry]) -> Finding:
        """Only a note, since they may be the models of a sweep."""
        last = entries[-1]
        message = (
            f"`{last.name}` was compiled {len(entries):,} times for the same types. The library "
            "creates a new function object each time, which is another function to JAX's cache."
        )
        title = f"`{last.name}` is compiled again"
        finding = Finding(self.kind, "note", last.location, title, message, _REUSE_THE_OBJECT)
        finding.trace, finding.cause, finding.subject = last.trace, "function", last.name
        finding.details = {"time lost": units.duration(sum(x.seconds for x in entries[1:]))}
        return finding

    def _worst(self, entries: Sequence[CacheEntry]) -> _Repeat | None:
        """Among the functions that one line compiled."""
        functions: dict[str, list[CacheEntry]] = defaultdict(list)
        for entry in entries:
            functions[entry.name].append(entry)
        repeats = filter(None, map(self._repeat, functions.values()))
        return max(repeats, key=lambda x: (x.severity == "warning", len(x.entries)), default=None)

    def _repeat(self, entries: list[CacheEntry]) -> _Repeat | None:
        caller = self._callers.get((entries[0].location, entries[0].name))
        if caller is None:
            return None
        kinds = Counter(x.miss_causes[0].kind for x in entries if x.miss_causes)
        if kinds[MissKind.NEW_FUNCTION] + 1 >= _MANY_COPIES:
            text = (
                "The program is the same, but each call creates a new function object inside, "
                "which is another function to JAX's cache. Outside jit, it compiles every time."
            )
            return _Repeat(entries, RetraceCause("function", text), "warning")
        least = _TOO_MANY_PROGRAMS if caller.is_through_library else _MANY_PROGRAMS
        if caller.is_per_leaf or len(entries) < least:
            return None
        if 2 * kinds[MissKind.BUILT_IN] >= len(entries):
            text = "A value built into it keeps changing, such as a size, an axis or a power."
            return _Repeat(entries, RetraceCause("static", text), "note")
        changing = varying([x.key.arguments for x in entries])
        widest = max(changing, key=lambda x: len(x[1]), default=None)
        if not widest or len(widest[1]) < least or are_buckets(entries):
            return None
        cause = cause_of_array(*widest)
        is_fault = len(widest[1]) >= _TOO_MANY_PROGRAMS and not caller.is_through_library
        severity: Severity = "warning" if is_fault else "note"
        return _Repeat(entries, cause, severity) if cause.kind == "shape" else None

    def _finding(self, repeat: _Repeat, later: Sequence[Location | None]) -> Finding:
        entries, cause, severity = repeat
        at, name = entries[0].location, entries[0].name
        caller, remedy = self._callers[at, name], _REMEDIES[cause.kind]
        if caller.is_through_library and cause.kind != "function":
            remedy = joined(remedy, _IF_THEY_ARE_THE_LIBRARYS)
        callee = caller.callee.lstrip(".") or name
        inner = "" if callee.endswith(name) else f" its `{name}`"
        message = joined(
            f"Called from this line, `{callee}` compiled{inner} {len(entries):,} times.",
            cause.text,
            f"So did {units.count(len(later), 'later line')}." if later else "",
        )
        title = f"`{callee}` compiles again and again"
        finding = Finding(self.kind, severity, at, title, message, remedy)
        finding.cause, finding.subject = cause.kind, callee
        finding.related = {f"later line {n}": x for n, x in enumerate(later[:3], 1) if x}
        finding.details = {
            "time lost": units.duration(sum(x.seconds for x in entries[1:])),
            "last miss": entries[-1].miss_reason or "",
        }
        return finding
