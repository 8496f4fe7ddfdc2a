"""A function traces or compiles again and again."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from ..model import CacheEntry, Finding, Key, Tensor
from ..model.findings import Severity
from ..recorder.misses import NEW_FUNCTION, TRANSFORMED
from ..recorder.samples import spelled
from ..render.units import duration
from .check import Check
from .sentences import clipped, joined

T = TypeVar("T")
_OFTEN = 5
"""This many programs are a fault, if each is hardly used."""
_ALWAYS = 10
"""This many are one however well they are used, unless they are for different shapes."""
_SHOWN = 3

_REMEDIES = {
    "function": "Define the function, and apply `jax.jit`, once and outside the loop, and pass "
    "what it closes over as arguments. Around a `scan` or `cond`, jit the function that calls it.",
    "shape": "Pad to one fixed shape, or to a few bucket sizes, and mask the padding.",
    "dtype": "Convert the argument to one dtype before the call, with `jnp.asarray(x, dtype)`.",
    "static": "Let the value be traced: take it out of `static_argnums` or the static fields, and "
    "pass it as an array.",
    "identity": "Make the object once and reuse it, or give its class `__eq__` and `__hash__` by "
    "value, as a frozen dataclass has.",
    "structure": "Keep one pytree structure: preallocate an array in place of a growing list, and "
    "keep the same keys.",
    "other": "Keep the devices, shardings and JAX options the same from call to call.",
}


@dataclass
class _Cause:
    kind: str
    text: str


class Retraces(Check):
    kind = "retrace"

    def findings(self) -> Iterator[Finding]:
        for entries in self._programs():
            if len(entries) > 1 and (causes := _causes(entries)):
                is_fault = _is_fault(entries, causes[0])
                if is_fault or causes[0].kind == "dtype":
                    yield self._finding(entries, causes, is_fault)

    def _programs(self) -> list[list[CacheEntry]]:
        """Each function's compiled programs. The passes of one gradient count as one."""
        first: dict[CacheEntry, CacheEntry] = {}
        programs: dict[Hashable, dict[Hashable, CacheEntry]] = defaultdict(dict)
        for entry in list(self.log.cache_entries):
            if entry.cache == "compile" and entry.trace and not entry.warm:
                first[entry] = first.get(entry.previous, entry) if entry.previous else entry
                if entry.miss_reason != TRANSFORMED:
                    programs[entry.name, first[entry].location][entry] = entry
        return [[*found.values()] for found in programs.values()]

    def _finding(self, entries: list[CacheEntry], causes: list[_Cause], is_fault: bool) -> Finding:
        at = Counter(x.location for x in entries[1:]).most_common(1)[0][0]
        name, calls = entries[0].name, sum(x.hits + 1 for x in entries)
        message = joined(
            f"`{name}` was traced and compiled {len(entries)} times in {calls:,} calls: it "
            "misses the cache, retraces and recompiles.",
            *(cause.text for cause in causes[:2]),
        )
        title = f"`{name}` is compiled again" + " and again" * is_fault
        severity: Severity = "warning" if is_fault else "note"
        finding = Finding(self.kind, severity, at, title, message, _REMEDIES[causes[0].kind])
        finding.trace = entries[-1].trace
        finding.details = {
            "time lost": duration(sum(x.seconds for x in entries[1:])),
            "last miss": entries[-1].miss_reason or "",
        }
        return finding


def _is_fault(entries: Sequence[CacheEntry], cause: _Cause) -> bool:
    from_one_line = Counter(x.location for x in entries).most_common(1)[0][1]
    count = len(entries) if len(entries) >= _ALWAYS else from_one_line
    reused = sum(x.hits > 1 for x in entries)
    if cause.kind == "shape":
        at = entries[-1].location
        is_bounded = _are_buckets(entries) or bool(at and re.search(r"tree[._]map", at.text))
        return count > _OFTEN and 2 * reused < count and not is_bounded
    if cause.kind == "identity":
        return count >= _OFTEN - 1
    return count >= _ALWAYS or (count >= _OFTEN and 2 * reused < count)


def _are_buckets(entries: Sequence[CacheEntry]) -> bool:
    """Whether each size that varies is at least double the last, so that there can be few."""
    sizes: dict[Hashable, set[int]] = defaultdict(set)
    for entry in entries:
        for path, tensor in entry.key.arguments.items():
            for axis, size in enumerate(tensor.shape):
                sizes[path, axis].add(size if isinstance(size, int) else 0)
    ladders = [sorted(found) for found in sizes.values()]
    return all(b >= 2 * a - 1 for x in ladders for a, b in pairwise(x))


def _causes(entries: Sequence[CacheEntry]) -> list[_Cause]:
    """The reasons for the misses, the commonest first."""
    keys, reasons = [x.key for x in entries], [x.miss_reason or "" for x in entries[1:]]
    weighed: list[tuple[int, _Cause]] = []
    if fresh := reasons.count(NEW_FUNCTION):
        kind = entries[-1].trace.kind if entries[-1].trace else "jit"
        text = (
            f"Each time, {kind} got a new function object with the same code: a closure, lambda "
            "or partial that is created afresh is a different function to JAX's cache."
        )
        weighed.append((fresh + 1, _Cause("function", text)))
    for path, values in _varying([x.arguments for x in keys]):
        weighed.append((len(values), _of_array(path, values)))
    for path, texts in _varying([x.static for x in keys]):
        weighed.append((len(texts), _of_static(path, texts)))
    weighed += _of_others(keys, reasons)
    by_kind: dict[str, _Cause] = {}
    for _, cause in sorted(weighed, key=lambda pair: -pair[0]):
        by_kind.setdefault(cause.kind, cause)
    return [*by_kind.values()]


def _varying(parts: Sequence[dict[str, T]]) -> Iterator[tuple[str, list[T]]]:
    for path in parts[-1]:
        values = [*dict.fromkeys(part[path] for part in parts if path in part)]
        if len(values) > 1:
            yield path, values


def _series(texts: Sequence[str]) -> str:
    shown = [*texts[:_SHOWN], "…", texts[-1]] if len(texts) > _SHOWN + 1 else texts
    return ", ".join(clipped(text, 60) for text in shown)


def _of_array(path: str, types: list[Tensor]) -> _Cause:
    shapes, dtypes = {x.shape for x in types}, {(x.dtype, x.weak) for x in types}
    if len(shapes) >= len(dtypes) > 0 and len(shapes) > 1:
        return _Cause(
            "shape", f"The shape of `{path}` keeps changing: {_series([*map(spelled, types)])}."
        )
    if len(dtypes) > 1:
        texts = [spelled(x) + " (weak type, as from a Python scalar)" * x.weak for x in types]
        return _Cause("dtype", f"The dtype of `{path}` changes: {_series(texts)}.")
    places = [str(x.sharding or "uncommitted") for x in types]
    return _Cause("other", f"The device or sharding of `{path}` changes: {_series(places)}.")


def _of_static(path: str, texts: list[str]) -> _Cause:
    plain = {re.sub(r" at 0x[0-9a-f]+", "", text) for text in texts}
    if len(plain) == 1:
        return _of_identity(path, plain.pop())
    text = f"`{path}` is static, so each new value needs its own program: {_series(texts)}."
    return _Cause("static", text)


def _of_identity(path: str, text: str) -> _Cause:
    noun = "function" if "<function" in text else "instance"
    sentence = (
        f"The static argument `{path}` is a new {noun} each time, and is hashed and compared by "
        f"identity, so it is never equal to the last object: {clipped(text, 120)}."
    )
    return _Cause("identity", sentence)


def _of_others(keys: Sequence[Key], reasons: Sequence[str]) -> Iterator[tuple[int, _Cause]]:
    """Causes that the recorder has worded already."""
    for kind, words in (("structure", "pytree structure"), ("other", "config option")):
        if found := [x for x in reasons if words in x]:
            sizes = [str(len(x.arguments)) for x in keys]
            leaves = f" Its number of leaves: {_series(sizes)}." * (len({*sizes}) > 1)
            text = found[-1][0].upper() + found[-1][1:]
            yield len(found) + 1, _Cause(kind, f"{text}.{leaves if kind == 'structure' else ''}")
    unseen = (re.search(r"`(.*?)` (is a new object|changed$)", x) for x in reasons)
    for path, count in Counter(x[1] for x in unseen if x).items():
        yield count, _of_identity(path, keys[-1].static.get(path, "its static data"))
