"""Says what differs among the programs that one function was compiled to."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...model import CacheEntry, Key, Tensor
from ...recorder.misses import NEW_FUNCTION, TRANSFORMED
from ...recorder.samples import spelled
from ..sentences import clipped

T = TypeVar("T")
_SHOWN = 3
_PASSES = 3
"""One gradient compiles at most this many programs for one loop."""
_WORDED = {"structure": "pytree structure", "keyword": "by keyword", "other": "config option"}
REMEDIES = {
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
    "other": "Keep the devices, shardings and JAX options the same from call to call.",
}


@dataclass
class Cause:
    kind: str
    text: str


def causes_of(entries: Sequence[CacheEntry]) -> list[Cause]:
    """The reasons for the misses, the commonest first."""
    keys, reasons = [x.key for x in entries], [x.miss_reason or "" for x in entries[1:]]
    weighed: list[tuple[int, Cause]] = []
    if fresh := reasons.count(NEW_FUNCTION):
        kind = entries[-1].trace.kind if entries[-1].trace else "jit"
        text = (
            f"Each time, {kind} got a new function object with the same code: a closure, lambda "
            "or partial that is created afresh is a different function to JAX's cache."
        )
        weighed.append((fresh + 1, Cause("function", text)))
    if reasons.count(TRANSFORMED) > _PASSES * len({(*x.arguments.values(),) for x in keys}):
        text = "Under a gradient outside jit, JAX compiles a loop anew at every call."
        weighed.append((len(entries), Cause("transformed", text)))
    for path, values in _varying([x.arguments for x in keys]):
        weighed.append((len(values), _of_array(path, values)))
    for path, texts in _varying([x.static for x in keys]):
        cause = _of_static(path, texts)
        if cause.kind == "static" and _differ_in_form(entries[0], entries[-1]):
            cause.kind = "sizing"
        weighed.append((len(texts), cause))
    weighed += _of_others(keys, reasons)
    by_kind: dict[str, Cause] = {}
    for _, cause in sorted(weighed, key=lambda pair: -pair[0]):
        by_kind.setdefault(cause.kind, cause)
    return [*by_kind.values()]


def remainder_of(entries: Sequence[CacheEntry]) -> Cause | None:
    """A loop whose batches have one size, but for a few that are shorter."""
    usual, *others = sorted(entries, key=lambda x: -x.hits)
    if 2 * sum(x.hits + 1 for x in others) > usual.hits + 1:
        return None
    if any(x.location != usual.location or x.key.static != usual.key.static for x in others):
        return None
    for path, types in _varying([x.key.arguments for x in (usual, *others)]):
        full = types[0].shape
        if all(len(x.shape) == len(full) and x.nbytes < types[0].nbytes for x in types[1:]):
            text = (
                f"The shape of `{path}` is {spelled(types[0])} in {usual.hits + 1:,} calls, but "
                f"{_series([*map(spelled, types[1:])])} in the rest, as a short last batch is."
            )
            return Cause("remainder", text)
    return None


def _differ_in_form(one: CacheEntry, other: CacheEntry) -> bool:
    """Whether two programs for the same arrays differ in more than their numbers."""
    graphs = [x.trace.graph for x in (one, other) if x.trace and x.trace.graph]
    forms = [[(x.op, *(y.shape for y in x.outputs)) for x in graph.nodes] for graph in graphs]
    return one.key.arguments == other.key.arguments and len(forms) == 2 and forms[0] != forms[1]


def _varying(parts: Sequence[dict[str, T]]) -> Iterator[tuple[str, list[T]]]:
    for path in parts[-1]:
        values = [*dict.fromkeys(part[path] for part in parts if path in part)]
        if len(values) > 1:
            yield path, values


def _series(texts: Sequence[str]) -> str:
    shown = [*texts[:_SHOWN], "…", texts[-1]] if len(texts) > _SHOWN + 1 else texts
    return ", ".join(clipped(text, 60) for text in shown)


def _of_array(path: str, types: list[Tensor]) -> Cause:
    shapes, dtypes = {x.shape for x in types}, {(x.dtype, x.weak) for x in types}
    if len(shapes) >= len(dtypes) > 0 and len(shapes) > 1:
        return Cause(
            "shape", f"The shape of `{path}` keeps changing: {_series([*map(spelled, types)])}."
        )
    if len(dtypes) > 1:
        texts = [spelled(x) + " (weak type, as from a Python scalar)" * x.weak for x in types]
        return Cause("dtype", f"The dtype of `{path}` changes: {_series(texts)}.")
    places = [str(x.sharding or "uncommitted") for x in types]
    return Cause("other", f"The device or sharding of `{path}` changes: {_series(places)}.")


def _of_static(path: str, texts: list[str]) -> Cause:
    plain = {re.sub(r" at 0x[0-9a-f]+", "", text) for text in texts}
    if len(plain) == 1:
        return _of_identity(path, plain.pop())
    text = f"`{path}` is static, so each new value needs its own program: {_series(texts)}."
    return Cause("static", text)


def _of_identity(path: str, text: str) -> Cause:
    noun = "function" if "<function" in text else "instance"
    sentence = (
        f"The static argument `{path}` is a new {noun} each time, and is hashed and compared by "
        f"identity, so it is never equal to the last object: {clipped(text, 120)}."
    )
    return Cause("identity", sentence)


def _of_others(keys: Sequence[Key], reasons: Sequence[str]) -> Iterator[tuple[int, Cause]]:
    """Causes that the recorder has worded already."""
    for kind, words in _WORDED.items():
        if found := [x for x in reasons if words in x]:
            sizes = [str(len(x.arguments)) for x in keys]
            leaves = f" Its number of leaves: {_series(sizes)}." * (len({*sizes}) > 1)
            text = found[-1][0].upper() + found[-1][1:]
            yield len(found) + 1, Cause(kind, f"{text}.{leaves if kind == 'structure' else ''}")
    unseen = (re.search(r"`(.*?)` (is a new object|changed$)", x) for x in reasons)
    for path, count in Counter(x[1] for x in unseen if x).items():
        text = f"The static (aux) data of the pytree `{path}` is different each time."
        static = keys[-1].static.get(path)
        yield count, _of_identity(path, static) if static else Cause("static", text)
