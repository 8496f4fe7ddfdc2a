"""Compares a function's Python values with those it was traced with, and words the difference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...model import Call, Finding, Location, Trace
from ...pysource.sites import Sites
from ...recorder.samples import brief
from ...runtime.keys import numbers_of
from ..python.reach import Reach, Touch
from ..python.syntax import root_of
from ..sentences import joined, quoted
from .digests import digest_of
from .snapshots import Snapshot

_MOST_BYTES = 2**24
_PASS_IT = (
    "Pass it to the function as an argument (for an object, register its class as a pytree or "
    "hash it by value). After a redefinition, apply `jax.jit` to a new function."
)
_ONCE = {
    "draw": ("gave a value", "Pass the value in, or draw with `jax.random` from a key argument."),
    "counter": ("was updated", "Take the state as an argument, and return its new value."),
}


@dataclass
class Change:
    path: str
    read: Location
    role: str
    old: str = ""
    new: str = ""
    arrays: tuple[Any, Any] | None = None
    """Two JAX arrays, which may yet prove equal."""
    is_sure: bool = True
    """As in `Touch`."""

    def is_real(self) -> bool:
        if self.arrays and not any(x.is_deleted() for x in self.arrays):
            old, new = (np.asarray(numbers_of(x)) for x in self.arrays)
            if old.tobytes() == new.tobytes():
                return False
            if old.size <= 4:
                self.old, self.new = brief(old), brief(new)
        self.arrays = None
        return True


def changes_since(snapshot: Snapshot, reach: Reach, sites: Sites) -> Iterator[Change]:
    for name, touch in reach.reads.items():
        old = snapshot.digests.get(name)
        new = old and digest_of(touch.place.value)
        once = snapshot.once.get(name)
        if not (once or (old and new and old.differs_from(new))):
            continue
        read = replace(sites.at(touch.code, 0).location, line=touch.node.lineno)
        change = Change(touch.place.path, read, once or _role(touch), is_sure=touch.is_sure)
        if old and new and old.text != new.text:
            change.old, change.new = old.text, new.text
        if old and old == new and old.array and (before := old.array()) is not None:
            change.arrays = (before, touch.place.value) if before.nbytes <= _MOST_BYTES else None
        yield change


def _role(touch: Touch) -> str:
    path, code, root = touch.place.path, touch.code, root_of(touch.node)
    if isinstance(touch.place.value, np.ndarray):
        return "NumPy array"
    if callable(touch.place.value):
        return "function"
    if path != root:
        return "entry" if path.endswith("]") else "attribute" if "." in path else "value"
    return "closed-over variable" if root in code.co_freevars else "global variable"


def finding_of(
    name: str, at: Location | None, changes: Sequence[Change], trace: Trace | None
) -> Finding:
    ran = _lines_of(trace) if not all(x.is_sure for x in changes) else set()
    sure = [x for x in changes if x.is_sure or (x.read.file, x.read.line) in ran]
    changes = sure or changes
    first = changes[0]
    others = [path for path in dict.fromkeys(x.path for x in changes) if path != first.path]
    if first.role in _ONCE:
        what = (
            f"`{first.path}` {_ONCE[first.role][0]} only once, when `{name}` was traced, and that "
            f"value was frozen as a constant at {first.read}."
        )
        outcome = "This call hit the cache, and so got the same stale value, not a new one."
    else:
        values = f" from {first.old} to {first.new}" if first.old and first.new else ""
        what = f"The {first.role} `{first.path}` changed{values} after `{name}` was traced."
        outcome = (
            "This call hit the cache, and so still computed with the stale value that was frozen "
            f"as a constant at {first.read}."
        )
    if not sure:
        outcome = (
            f"It is read at {first.read}, in a branch that left no operation of its own. If that "
            "branch was taken, this call hit the cache and computed with the stale value."
        )
    message = joined(what, outcome, f"So too for {quoted(others)}." if others else "")
    title = f"`{name}` {'uses' if sure else 'may use'} a stale `{first.path}`"
    remedy = _ONCE[first.role][1] if first.role in _ONCE else _PASS_IT
    related = {"read": first.read}
    finding = Finding(
        "stale-value", "error", at, title, message, remedy, trace=trace, related=related
    )
    return finding if sure else replace(finding, severity="note")


def _lines_of(trace: Trace | None) -> set[tuple[str, int]]:
    """The lines that made an operation of the trace, or that called a function which did."""
    lines = set()
    for node in trace.graph.nodes if trace and trace.graph else ():
        call: Call | None = node.call
        while call:
            if call.location:
                lines.add((call.location.file, call.location.line))
            call = call.parent
    return lines
