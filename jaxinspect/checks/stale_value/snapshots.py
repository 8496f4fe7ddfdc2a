"""Summaries of the Python values that a function reads, to tell later whether they changed."""

import ast
import enum
import random
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np

from ...jaxpr import jaxprs
from ...jaxpr.bodies import constants_in, walk
from ...model.paths import steps_of
from ...pysource.frames import Owner, frames_of, owner_of
from ...pysource.functions import closure_of, layers_of, name_of
from ...pysource.lookups import function_reads
from ...pysource.objects import RepeatableLookup
from ...pysource.reach import ReachableValues, ValueAccess, is_user_function
from ...pysource.sites import Sites
from ...pysource.syntax import chain_of, root_of, span_of
from ...recorder.samples import brief, spelled
from ...render.units import count
from ..sentences import clipped

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, enum.Enum)
_MOST_BYTES = 2**20
_SAMPLED = 2**14
_DEEPEST = 8
ReadKey = tuple[str, str]
Sizes = dict[int, int]
"""Those of arrays, by `id`."""
_CLOCKS = (time.time, time.time_ns, time.perf_counter, time.monotonic)
_GENERATORS = (np.random.RandomState, np.random.Generator, random.Random)
_QUICK_LINKS, _QUICK_BYTES = 32, 4096
_FIRST_HITS = 16
LOOKUP_ERRORS = AttributeError, LookupError, ValueError
_PATIENCE = 200
"""A slow test waits this many times its own duration before it runs again."""
_MOST_EQUATIONS = 5000


@dataclass(frozen=True, slots=True)
class ValueDigest:
    """A small summary of a value, which keeps nothing alive. Equal tokens mean no change."""

    token: Hashable
    text: str = field(compare=False)
    """The value for display. Empty where it is too large to show."""
    array: weakref.ref[Any] | None = field(default=None, compare=False)
    """A JAX array, whose contents cannot be read without waiting for its device."""

    def differs_from(self, other: "ValueDigest") -> bool:
        return self != other or bool(
            self.array and other.array and self.array() is not other.array()
        )


def digest_of(value: Any) -> ValueDigest | None:
    if isinstance(value, _SCALARS):
        text = repr(value) if isinstance(value, str) else str(value)
        return ValueDigest(text, clipped(text, 60))
    if isinstance(value, jax.core.Tracer):
        return None
    if isinstance(value, jax.Array):
        return ValueDigest(spelled(value), "", weakref.ref(value))
    if isinstance(value, np.ndarray):
        is_small = value.size <= 4 and value.dtype.kind in "biufc"
        return ValueDigest((spelled(value), _checksum(value)), brief(value) if is_small else "")
    if type(value) in (list, tuple, dict):
        is_flat = type(value) is not dict and all(isinstance(x, _SCALARS) for x in value[:9])
        text = repr(value) if is_flat and len(value) < 9 else count(len(value), "item")
        return ValueDigest(len(value), clipped(text, 60))
    if type(value) in (set, frozenset):
        return ValueDigest(frozenset(x for x in value if isinstance(x, _SCALARS)), "")
    if callable(value):
        return ValueDigest(_behaviour(value, _DEEPEST), f"`{name_of(value)}`")
    return ValueDigest(type(value).__qualname__, f"a {type(value).__name__}")


def _checksum(array: np.ndarray[Any, Any]) -> int:
    """Return a CRC of the array, or of a sample of it if it is large."""
    if array.nbytes > _MOST_BYTES:
        array = array.flat[:: (array.size // _SAMPLED) | 1]
    return zlib.crc32(array.tobytes())


def _behaviour(value: Any, depth: int) -> Hashable:
    """Return a key that is equal for a function redefined unchanged, as when a cell runs twice."""
    if isinstance(value, _SCALARS):
        return str(value)
    if isinstance(value, tuple):
        return tuple(_behaviour(x, depth) for x in value[:32])
    if not (depth and callable(value)):
        return None
    layers = layers_of(value)
    function = layers[-1]
    given = [x for y in layers if isinstance(y, partial) for x in (*y.args, *y.keywords.values())]
    if not isinstance(function, FunctionType):
        return name_of(value), _behaviour(tuple(given), depth - 1)
    given += function.__defaults__ or ()
    if is_user_function(function):  # What it closes over is followed where it is read.
        return _instructions(function.__code__), _behaviour(tuple(given), depth - 1)
    given += closure_of(function).values()  # Such as the learning rate of an Optax optimiser.
    return function.__qualname__, _behaviour(tuple(given), depth - 1)


def _instructions(code: CodeType) -> Hashable:
    constants = (_instructions(x) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.co_code, code.co_names, tuple(constants)


@dataclass(frozen=True, slots=True, weakref_slot=True)
class ReadSnapshot:
    """The values that a function reads, at one moment."""

    digests: dict[ReadKey, ValueDigest]
    once: dict[ReadKey, str]
    """The reads that Python would evaluate again on each call: a `draw` or a `counter`."""
    templates: frozenset[ReadKey]


def _reads_of(reach: ReachableValues) -> dict[ReadKey, ValueAccess]:
    """Return a function's reads, except of what it writes itself, such as a counter or a memo."""
    own = {x.place.path for x in reach.writes}
    inside = tuple(path + step for path in own for step in ".[")
    return {
        name: access
        for name, access in reach.reads.items()
        if name[1] not in own and not name[1].startswith(inside)
    }


def snapshot_of(reach: ReachableValues, jaxpr: Any, hoisted: Sizes) -> ReadSnapshot:
    """`hoisted` has the constants of the trace that its jaxpr may take as inputs."""
    reads = _reads_of(reach)
    digests = {name: x for name, access in reads.items() if (x := digest_of(access.place.value))}
    templates = frozenset(_templates(reads, jaxpr, hoisted))
    digests |= {name: replace(digests[name], array=None) for name in templates}
    once = {name: "counter" for name, access in reach.reads.items() if _is_counter(access)}
    if not reach.reseeds:
        once |= {name: "draw" for name, access in reads.items() if _is_draw(access)}
    return ReadSnapshot(digests, once, templates)


def sizes_of(constants: Iterable[Any]) -> Sizes:
    return {id(x): getattr(x, "size", 1) for x in constants}


def _templates(reads: dict[ReadKey, ValueAccess], jaxpr: Any, hoisted: Sizes) -> list[ReadKey]:
    """The arrays in a tree that lend the trace only their shapes, as for `zeros_like`.

    One whose values it took is among its constants, if perhaps in another dtype. A tree of only
    scalars may have been read as Python numbers.
    """
    items = {name: x for name, x in reads.items() if x.is_item and _is_array(x.place.value)}
    if not (trees := {x.node for x in items.values() if x.place.value.size > 1}):
        return []
    constants = hoisted | sizes_of(x for x, _ in constants_in(jaxpr).values())
    read = {id(x.place.value) for x in reads.values()}
    converted = {size for key, size in constants.items() if key not in read}
    return [
        name
        for name, x in items.items()
        if x.node in trees and id(x.place.value) not in constants
        if x.place.value.size not in converted
    ]


def _is_counter(access: ValueAccess) -> bool:
    uses, name = function_reads(access.code, access.code.co_filename), chain_of(access.node)
    is_outer = len(name) > 1 or name[0] not in uses.own
    return type(access.place.value) in (int, float) and is_outer and name in uses.steps


def _is_draw(access: ValueAccess) -> bool:
    value, parent = access.place.value, access.use and access.use.parent
    if not isinstance(parent, ast.Call):
        return False
    if parent.func is not access.node:
        return chain_of(parent.func) == ("next",) and hasattr(type(value), "__next__")
    holder = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else None
    return any(value is clock for clock in _CLOCKS) or isinstance(holder, _GENERATORS)


def has_no_tracers(reach: ReachableValues) -> bool:
    """True if none of the values is a tracer, so that they may be held for a while."""
    return not any(isinstance(x.place.value, jax.core.Tracer) for x in reach.reads.values())


def lookups_to_repeat(reach: ReachableValues, snapshot: ReadSnapshot) -> list[RepeatableLookup]:
    """Return lookups that give the very same values while nothing is reassigned or mutated."""
    # A template may be replaced at every step, and so may the containers that hold it.
    paths = (steps_of(path) for _, path in snapshot.templates)
    holders = {"".join(x[:n]) for x in paths for n in range(1, len(x))}
    places = [
        access.place
        for name, access in _reads_of(reach).items()
        if name not in snapshot.templates
        if not (name[1] in holders and isinstance(access.place.value, dict | list | tuple))
    ]
    looks = [*{_identity(link[0]): link for place in places for link in place.links}.values()]
    sized = [(x.value, len(x.value)) for x in places if type(x.value) in (list, dict, set)]
    arrays = [(x.value, _checksum(x.value)) for x in places if isinstance(x.value, np.ndarray)]

    def has_same_contents() -> bool:
        for container, length in sized:
            if len(container) != length:
                return False
        return not arrays or all(_checksum(array) == total for array, total in arrays)

    looks += [(has_same_contents, True)] if sized or arrays else []
    if len(looks) > _QUICK_LINKS or sum(x.nbytes for x, _ in arrays) > _QUICK_BYTES:
        return [(_rate_limited(partial(are_unchanged, looks)), True)]
    return looks


def are_unchanged(looks: Sequence[RepeatableLookup]) -> bool:
    try:
        return all(look() is seen for look, seen in looks)
    except LOOKUP_ERRORS:
        return False


def _identity(look: Any) -> Hashable:
    """Return a key that is equal for two callables that repeat the same lookup."""
    function = getattr(look, "func", look)
    return id(getattr(function, "__self__", function)), *map(id, getattr(look, "args", ()))


def _rate_limited(test: Callable[[], bool]) -> Callable[[], bool]:
    """Wrap a slow test so that it takes a small share of the time, and passes in between."""
    hits, due = 0, 0.0

    def is_intact() -> bool:
        nonlocal hits, due
        hits, start = hits + 1, time.perf_counter()
        if hits > _FIRST_HITS and start < due:
            return True
        outcome = test()
        due = start + _PATIENCE * (time.perf_counter() - start)
        return outcome

    return is_intact


def frozen_in(jaxpr: Any, reach: ReachableValues, sites: Sites) -> dict[ReadKey, ValueDigest]:
    """Read the trace-time values from the jaxpr of a function traced before any recording.

    Only a number or a JAX array that is a direct operand of an operator is read, since it is then
    the only constant of that operator's equations.
    """
    operands = {
        name: (access, parent)
        for name, access in _reads_of(reach).items()
        if access.use and isinstance(parent := access.use.parent, ast.BinOp | ast.Compare)
        if type(access.place.value) in (int, float) or _is_array(access.place.value)
        if not _is_reassigned(access)
    }
    constants = _constants_by_span(jaxpr, sites) if operands else {}
    frozen = {}
    for name, (access, node) in operands.items():
        found, now = constants.get((access.code, span_of(node)), []), access.place.value
        other = [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.Constant)]
        is_alone = sum(parent is node for _, parent in operands.values()) == 1 and not other
        if is_alone and len({id(x) if np.ndim(x) else str(x) for x in found}) == 1:
            old = found[0]
            if _is_array(now) and _is_array(old):
                frozen[name] = digest_of(old)
            elif not (_is_array(now) or _is_array(old) or np.ndim(old)) and _differs(old, now):
                frozen[name] = digest_of(float(f"{float(old):.6g}"))
    return {name: digest for name, digest in frozen.items() if digest}


def _is_reassigned(access: ValueAccess) -> bool:
    uses, root = function_reads(access.code, access.code.co_filename), root_of(access.node)
    return root in uses.aliases or any(getattr(x, "id", None) == root for x in uses.writes)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _differs(old: Any, now: float) -> bool:
    literal = np.asarray(old)
    with np.errstate(all="ignore"):
        same = literal == now or literal == np.asarray(now).astype(literal.dtype)
    return literal.dtype.kind != "c" and not same and now == now


def _constants_by_span(jaxpr: Any, sites: Sites) -> dict[Any, list[Any]]:
    held = dict(zip(jaxprs.open_jaxpr(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))
    found: dict[Any, list[Any]] = defaultdict(list)
    for _, eqns in zip(range(_MOST_EQUATIONS), walk(jaxpr), strict=False):
        eqn = eqns[-1]
        values = [x.val if isinstance(x, jaxprs.Literal) else held.get(x) for x in eqn.invars]
        frames = frames_of(eqn.source_info.traceback) if any(x is not None for x in values) else ()
        frame = next((x for x in frames if owner_of(x[0].co_filename) is not Owner.JAX), None)
        if frame and not any(x.primitive.name == "jit" for x in eqns[:-1]):
            found[frame[0], sites.at(*frame).span] += [x for x in values if x is not None]
    return found
