"""A function traces or compiles again and again."""

import ast
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, TypeVar

from .._jax import frames
from ..hooks.events import handles
from ..hooks.jit_caches import Compilation, compiled
from ..model import CacheEntry, Finding, Location, Tensor
from ..model.causes import MissKind
from ..model.findings import Severity
from ..pysource.frames import is_jax, outward
from ..pysource.syntax import LoopNode, iterable_of, scope_at
from ..recorder.samples import spelled
from ..render.units import duration
from .check import Check, Evidence
from .sentences import clipped, joined

T = TypeVar("T")
_SHOWN = 3
_WEAK = " (weak type, as from a Python scalar)"
_PASSES = 3
"""One gradient compiles at most this many programs for one loop."""
_RetraceKind = Literal[
    "function", "shape", "dtype", "static", "sizing", "identity", "structure", "keyword",
    "remainder", "transformed", "distinct", "other",
]  # fmt: skip
_OF_MISSES: dict[MissKind, _RetraceKind] = {
    MissKind.STRUCTURE: "structure",
    MissKind.KEYWORD: "keyword",
    MissKind.CONFIG: "other",
}
REMEDIES: dict[_RetraceKind, str] = {
    "function": "Define the function, and apply `jax.jit`, once and outside the loop, and pass "
    "what it closes over as arguments. Around a `scan` or `cond`, jit the function that calls it.",
    "shape": "Pad to one fixed shape, or to a few bucket sizes, and mask the padding.",
    "dtype": "Convert the argument to one dtype before the call, with `jnp.asarray(x, dtype)`.",
    "static": "Let the value be traced: take it out of `static_argnums` or the static fields, and "
    "pass it as an array.",
    "sizing": "Each value gives another program, so it cannot simply be traced. Pad to the largest "
    "size and mask the rest, or use few values. In a sweep, that is to be expected.",
    "identity": "Make the object once and reuse it, or give its class `__eq__` and `__hash__` by "
    "value, as a frozen dataclass has.",
    "structure": "Keep one pytree structure: preallocate an array in place of a growing list, and "
    "keep the same keys.",
    "keyword": "Pass each argument in one way at every call: by position, or by keyword.",
    "remainder": "Drop the short batch, or pad it to the usual size and mask the padding.",
    "transformed": "Apply `jax.jit`, once, to the function that takes the gradient.",
    "distinct": "Nothing, if they are meant to differ: each program has to be compiled once.",
    "other": "Keep the devices, shardings and JAX options the same from call to call.",
}
_REUSE_THE_FUNCTION = (
    "Make the function once, outside the loop, and reuse it. Pass what it closes over, such as a "
    "learning rate, as an argument."
)
_KEEP_THE_DATA = (
    "Make any function or object among its static fields once, and reuse it. Make a number that "
    "changes a leaf."
)
_IF_A_LIBRARY_MAKES_IT = (
    "If it is the library that makes it at each call, make this call inside a function that you "
    "jit once."
)
_MANY_PROGRAMS = 5
"""This many programs are a fault if each is hardly reused."""
_TOO_MANY_PROGRAMS = 10
"""This many are a fault however often they are reused, unless their shapes differ."""
_MANY_CALLS = 5
"""A static value that lasts for this many calls may be one setting of a sweep."""
_WORTH_A_NOTE = ("dtype", "transformed", "keyword", "remainder")


@dataclass
class RetraceCause:
    """One reason why a function was compiled several times. Only `kind` is compared."""

    kind: _RetraceKind
    text: str
    remedy: str = ""
    """Where that of its kind does not fit."""


_DISTINCT = RetraceCause(
    "distinct", "It is a new function each time, but its programs differ in operations or shapes."
)


class Retraces(Check):
    kind = "retrace"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._per_leaf: set[Location | None] = set()
        """The lines that compiled under a `tree.map`, whose leaves bound the shapes."""

    @handles(compiled)
    def on_compiled(self, _: Compilation) -> None:
        if any(
            x.f_code.co_name in frames.MAPS_OVER_LEAVES
            for x in outward(sys._getframe())
            if is_jax(x)
        ):
            self._per_leaf.add(self.sites.here())

    def findings(self) -> Iterator[Finding]:
        for entries in self._programs():
            if len(entries) > 1 and (causes := _causes_of(entries)):
                is_fault = _is_fault(entries, causes[0], entries[-1].location in self._per_leaf)
                if not is_fault and causes[0].kind == "shape" and (short := _remainder_of(entries)):
                    causes = [short]
                if is_fault and causes[0].kind == "function" and _are_all_needed(entries):
                    yield self._finding(entries, [_DISTINCT, *causes[1:]], is_fault=False)
                elif is_fault and _is_sweep(entries, causes[0]):
                    yield self._finding(entries, causes, is_fault=False)
                elif is_fault or causes[0].kind in _WORTH_A_NOTE:
                    yield self._finding(entries, causes, is_fault)

    def _programs(self) -> list[list[CacheEntry]]:
        """Group the compiled programs by function. The passes of one gradient count as one."""
        entries = [x for x in list(self.log.cache_entries) if x.trace and not x.warm]
        compiles = [x for x in entries if x.cache == "compile"]
        per_trace = Counter(x.trace for x in compiles)
        traced = {x.trace: x.key for x in entries if x.cache == "trace"}
        first: dict[CacheEntry, CacheEntry] = {}
        programs: dict[Hashable, list[CacheEntry]] = defaultdict(list)
        for entry in compiles:
            first[entry] = first.get(entry.previous, entry) if entry.previous else entry
            # A scan's body is traced once, whatever its length, and then compiled for each.
            is_loop = entry.trace not in traced and per_trace[entry.trace] > _MANY_PROGRAMS
            if is_loop or not _missed_for(MissKind.TRANSFORMED, [entry]):
                # A gradient's inputs have no names, but those of the trace behind it have.
                is_named = (
                    entry.trace not in traced
                    or traced[entry.trace].arguments.keys() == entry.key.arguments.keys()
                )
                named = entry if is_named else replace(entry, key=traced[entry.trace])
                programs[first[entry]].append(named)
        return [*programs.values()]

    def _finding(
        self, entries: list[CacheEntry], causes: list[RetraceCause], is_fault: bool
    ) -> Finding:
        at = Counter(x.location for x in entries[1:]).most_common(1)[0][0]
        name, calls = entries[0].name, sum(x.hits + 1 for x in entries)
        message = joined(
            f"`{name}` was traced and compiled {len(entries)} times in {calls:,} calls: it "
            "misses the cache, retraces and recompiles.",
            *(cause.text for cause in causes[:2]),
        )
        title = f"`{name}` is compiled {'again and again' if is_fault else 'again'}"
        severity: Severity = "warning" if is_fault else "note"
        remedy = causes[0].remedy or REMEDIES[causes[0].kind]
        if causes[0].kind == "identity" and self.traces.is_adopted(entries[-1].trace):
            remedy = joined(remedy, _IF_A_LIBRARY_MAKES_IT)
        finding = Finding(self.kind, severity, at, title, message, remedy)
        finding.trace, finding.cause, finding.subject = entries[-1].trace, causes[0].kind, name
        finding.details = {
            "time lost": duration(sum(x.seconds for x in entries[1:])),
            "last miss": entries[-1].miss_reason or "",
        }
        return finding


def _causes_of(entries: Sequence[CacheEntry]) -> list[RetraceCause]:
    """Return what differs among one function's programs, the most common cause first."""
    keys = [x.key for x in entries]
    weighted: list[tuple[int, RetraceCause]] = []
    if fresh := len(_missed_for(MissKind.NEW_FUNCTION, entries[1:])):
        kind = entries[-1].trace.kind if entries[-1].trace else "jit"
        text = (
            f"Each time, {kind} got a new function object with the same code: a closure, lambda "
            "or partial that is created again is a different function to JAX's cache."
        )
        weighted.append((fresh + 1, RetraceCause("function", text)))
    transformed = _missed_for(MissKind.TRANSFORMED, entries[1:])
    if len(transformed) > _PASSES * len({(*x.arguments.values(),) for x in keys}):
        text = "Under a gradient outside jit, JAX compiles a loop again at every call."
        weighted.append((len(entries), RetraceCause("transformed", text)))
    for path, values in varying([x.arguments for x in keys]):
        weighted.append((len(values), cause_of_array(path, values)))
    for path, texts in varying([x.static for x in keys]):
        cause = _of_static(path, texts)
        if cause.kind == "static" and _differ_in_form(entries[0], entries[-1]):
            cause.kind = "sizing"
        weighted.append((len(texts), cause))
    weighted += _of_others(entries)
    by_kind: dict[str, RetraceCause] = {}
    for _, cause in sorted(weighted, key=lambda pair: -pair[0]):
        by_kind.setdefault(cause.kind, cause)
    return [*by_kind.values()]


def _remainder_of(entries: Sequence[CacheEntry]) -> RetraceCause | None:
    """Recognise a loop whose batches have one size, except for a few shorter ones."""
    usual, *others = sorted(entries, key=lambda x: -x.hits)
    if 2 * sum(x.hits + 1 for x in others) > usual.hits + 1:
        return None
    if any(x.location != usual.location or x.key.static != usual.key.static for x in others):
        return None
    for path, types in varying([x.key.arguments for x in (usual, *others)]):
        full = types[0].shape
        if all(len(x.shape) == len(full) and x.nbytes < types[0].nbytes for x in types[1:]):
            text = (
                f"The shape of `{path}` is {spelled(types[0])} in {usual.hits + 1:,} calls, but "
                f"{_series([*map(spelled, types[1:])])} in the rest, as a short last batch is."
            )
            return RetraceCause("remainder", text)
    return None


def _differ_in_form(one: CacheEntry, other: CacheEntry) -> bool:
    """True if two programs with equal argument types differ in operations or shapes."""
    graphs = [x.trace.graph for x in (one, other) if x.trace and x.trace.graph]
    forms = [[(x.op, *(y.shape for y in x.outputs)) for x in graph.nodes] for graph in graphs]
    return one.key.arguments == other.key.arguments and len(forms) == 2 and forms[0] != forms[1]


def varying(parts: Sequence[dict[str, T]]) -> Iterator[tuple[str, list[T]]]:
    """Yield each path that has several values among `parts`, with those values."""
    for path in parts[-1]:
        values = [*dict.fromkeys(part[path] for part in parts if path in part)]
        if len(values) > 1:
            yield path, values


def _series(texts: Sequence[str]) -> str:
    shown = [*texts[:_SHOWN], "…", texts[-1]] if len(texts) > _SHOWN + 1 else texts
    return ", ".join(clipped(text, 60) for text in shown)


def cause_of_array(path: str, types: list[Tensor]) -> RetraceCause:
    shapes, dtypes = {x.shape for x in types}, {(x.dtype, x.weak) for x in types}
    if len(shapes) >= len(dtypes) > 0 and len(shapes) > 1:
        return RetraceCause(
            "shape", f"The shape of `{path}` keeps changing: {_series([*map(spelled, types)])}."
        )
    if len(dtypes) > 1:
        texts = [spelled(x) + (_WEAK if x.weak else "") for x in types]
        return RetraceCause("dtype", f"The dtype of `{path}` changes: {_series(texts)}.")
    places = [str(x.sharding or "uncommitted") for x in types]
    return RetraceCause("other", f"The device or sharding of `{path}` changes: {_series(places)}.")


def _of_static(path: str, texts: list[str]) -> RetraceCause:
    plain = {re.sub(r" at 0x[0-9a-f]+", "", text) for text in texts}
    if len(plain) == 1:
        return _of_identity(path, plain.pop())
    text = f"`{path}` is static, so each new value needs its own program: {_series(texts)}."
    return RetraceCause("static", text)


def _of_identity(path: str, text: str) -> RetraceCause:
    noun = "function" if "<function" in text else "instance"
    sentence = (
        f"The static argument `{path}` is a new {noun} each time, and is hashed and compared by "
        f"identity, so it is never equal to the last object: {clipped(text, 120)}."
    )
    return RetraceCause("identity", sentence, _REUSE_THE_FUNCTION if noun == "function" else "")


def _missed_for(kind: MissKind, entries: Sequence[CacheEntry]) -> list[CacheEntry]:
    return [x for x in entries if any(cause.kind == kind for cause in x.miss_causes)]


def _of_others(entries: Sequence[CacheEntry]) -> Iterator[tuple[int, RetraceCause]]:
    """Yield the causes that the keys alone do not show, each with its number of programs."""
    for miss_kind, kind in _OF_MISSES.items():
        if missed := _missed_for(miss_kind, entries[1:]):
            reason = missed[-1].miss_reason or ""
            text = f"{reason[:1].upper()}{reason[1:]}."
            sizes = [str(len(x.key.arguments)) for x in entries]
            if kind == "structure" and len({*sizes}) > 1:
                text += f" Its number of leaves: {_series(sizes)}."
            yield len(missed) + 1, RetraceCause(kind, text)
    causes = (cause for entry in entries[1:] for cause in entry.miss_causes)
    paths = Counter(
        x.path for x in causes if x.kind in (MissKind.STATIC_IDENTITY, MissKind.PYTREE_DATA)
    )
    for path, count in paths.items():
        text = f"The static (aux) data of the pytree `{path}` is different each time."
        static = entries[-1].key.static.get(path)
        yield (
            count,
            _of_identity(path, static) if static else RetraceCause("static", text, _KEEP_THE_DATA),
        )


def _is_fault(entries: Sequence[CacheEntry], cause: RetraceCause, is_per_leaf: bool) -> bool:
    from_one_line = Counter(x.location for x in entries).most_common(1)[0][1]
    count = len(entries) if len(entries) >= _TOO_MANY_PROGRAMS else from_one_line
    reused = sum(x.hits > 1 for x in entries)
    if cause.kind == "shape":
        is_bounded = is_per_leaf or are_buckets(entries)
        return count > _MANY_PROGRAMS and 2 * reused < count and not is_bounded
    if cause.kind == "transformed":  # That is how JAX works, not a mistake.
        return False
    if cause.kind == "identity":
        return count >= _MANY_PROGRAMS - 1
    return count >= _TOO_MANY_PROGRAMS or (count >= _MANY_PROGRAMS and 2 * reused < count)


def _are_all_needed(entries: Sequence[CacheEntry]) -> bool:
    """True for a few different programs, which would compile as often if the function were one.

    Those with the same operations are judged as if only their shapes changed.
    """
    groups: dict[Hashable, list[CacheEntry]] = defaultdict(list)
    forms = set()
    for count, entry in enumerate(entries, 1):
        if (graph := entry.trace.graph if entry.trace else None) is None:
            return False
        operations = (*(x.op for x in graph.nodes),)
        groups[operations].append(entry)
        forms.add((operations, *(x.shape for x in graph.inputs)))
        if count - len(forms) >= _MANY_PROGRAMS - 1 or len(forms) >= 2 * _TOO_MANY_PROGRAMS:
            return False
    is_padding_needed = any(
        len(x) >= _MANY_PROGRAMS and not are_buckets(x) for x in groups.values()
    )
    return len(groups) < _TOO_MANY_PROGRAMS and not is_padding_needed


def _is_sweep(entries: Sequence[CacheEntry], cause: RetraceCause) -> bool:
    """True if each static value serves many calls, or a literal list accounts for them all."""
    if cause.kind not in ("static", "sizing"):
        return False
    # Hundreds of values that each last a few calls are a counter, not a choice of settings.
    needed = max(_MANY_CALLS, len(entries) / _TOO_MANY_PROGRAMS)
    if 2 * sum(x.hits + 1 >= needed for x in entries) > len(entries):
        return True
    if (at := entries[-1].location) is None:
        return False
    loops = (x for x in ast.walk(scope_at(at.file, at.line)) if isinstance(x, LoopNode))
    around = (x for x in loops if x.lineno <= at.line <= (x.end_lineno or 0))
    listed = [len(x.elts) for x in map(iterable_of, around) if isinstance(x, ast.List | ast.Tuple)]
    return math.prod(listed) >= len(entries)


def are_buckets(entries: Sequence[CacheEntry]) -> bool:
    """True if each varying size at least doubles the previous one, so that there are few."""
    sizes: dict[Hashable, set[int]] = defaultdict(set)
    for entry in entries:
        for path, tensor in entry.key.arguments.items():
            for axis, size in enumerate(tensor.shape):
                sizes[path, axis].add(size if isinstance(size, int) else 0)
    ladders = [sorted(found) for found in sizes.values()]
    return all(b >= 2 * a - 1 for x in ladders for a, b in pairwise(x))
