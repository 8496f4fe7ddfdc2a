"""Whether a second use of a key is an accident. Programs also repeat randomness on purpose."""

import ast
import re
from collections.abc import Callable
from itertools import islice, takewhile

import numpy as np

from ...compat import tags
from ...compat.frames import Owner
from ...execute.frames import LOOPS
from ..places import Stack, flattened_branch
from ..python.syntax import iterable_of, loops_around
from .meetings import Meeting
from .uses import Use, is_key_like, parting

_TIMING = re.compile(r"block_until_ready|perf_counter|timeit|\btime\.\w+\(")
_CHECKING = re.compile(r"\bassert|allclose|array_equal|tree_equal")
_KEEPING = re.compile(r"\.append\(|\bprint\(|\S.* for .* in |\] *= |\+= |tree[._]map")
_NEARBY = 4
"""Lines on either side of a call."""


def is_accident(first: Use, second: Use, meet: Callable[[], Meeting]) -> bool:
    if not (first.lines and second.lines) or _is_not_the_users(first, second):
        return False
    if _is_handed_out_by_library(first, second):
        return False
    branches = [flattened_branch(x.entry, x.operation, x.route) for x in (first, second)]
    if all(branches) and (branches[0] != branches[1] or first.lane != second.lane):
        return False
    if first.stack.user[:1] == second.stack.user[:1]:
        return _is_repeat_an_accident(first, second, meet)
    is_alike = (first.action, first.shape) == (second.action, second.shape)
    if first.seeds.isdisjoint(second.seeds):
        # Seeding twice with 0 is everywhere. It does harm when equal numbers are combined.
        is_direct = not (first.stack.library or second.stack.library or first.is_split)
        return is_alike and is_direct and meet().how == "combined"
    if is_alike and first.number != second.number and meet().how != "combined":
        return meet().how != "compared" and not _is_near(_CHECKING, first, second)
    is_warm_up = first.entry.is_call and first.number != second.number and not meet().is_read
    return not (is_warm_up and _TIMING.search(first.lines[-1].text))


def _is_repeat_an_accident(first: Use, second: Use, meet: Callable[[], Meeting]) -> bool:
    """One line ran twice: in a loop, or in a function that was called twice."""
    is_reseeded, is_loop = first.seeds.isdisjoint(second.seeds), first.lines == second.lines
    if _is_differentiated(first) != _is_differentiated(second) or (is_reseeded and not is_loop):
        return False
    meeting = meet()
    if meeting.how in ("combined", "compared", "subtracted"):
        return meeting.how == "combined"
    if _is_near(_TIMING, first, second) or _is_near(_CHECKING, first, second):
        return False
    is_kept = meeting.how == "collected" or any(_KEEPING.search(x.text) for x in second.lines[:3])
    if is_reseeded:
        return is_kept and meeting.is_copy and not meeting.is_experiment
    if is_loop and ((is_kept and meeting.is_copy) or _is_in_counting_loop(second)):
        return True
    if meeting.is_experiment or _has_other_settings(first, second):
        return False
    return is_kept if is_loop else first.entry.is_call == second.entry.is_call


def _is_not_the_users(first: Use, second: Use) -> bool:
    """Whether both lie within one call of a library, or of `jax.random`."""
    ours, theirs = first.stack, second.stack
    if ours.user != theirs.user or first.lines != second.lines:
        return False
    if ours.library != theirs.library or first.action != second.action:
        return True
    if first.route is second.route and first.number == second.number:
        loops = [i for i, x in enumerate(first.route[:-1]) if x.eqn.primitive.name in LOOPS]
        pairs = zip(loops, first.steps, second.steps, strict=True)
        depth = next((i for i, x, y in pairs if x != y), None)
        if depth is None:  # Lanes of a `vmap`, over which a loop may have spread one key.
            return bool(loops or ours.library)
        return bool(Stack.along(first.route[: depth + 1], first.sites).library)
    is_one_call = first.entry is second.entry and not any(site.loops for site in ours.user)
    return bool(ours.library) and is_one_call


def _is_handed_out_by_library(first: Use, second: Use) -> bool:
    """Whether the ways to the two part in a library, beneath one line of the user's."""
    for own, other in ((first, second), (second, first)):
        if own.stack.library and not own.stack.user and own.lines[0] in other.lines[1:]:
            return True  # The library's use is in a function that it has jitted.
    is_beneath_user = False
    for ours, theirs in zip(first.stack.whole[::-1], second.stack.whole[::-1], strict=False):
        if ours is not theirs:
            return is_beneath_user and Owner.LIBRARY in (ours.owner, theirs.owner)
        is_beneath_user |= ours.owner is Owner.USER
    return False


def _is_in_counting_loop(use: Use) -> bool:
    """Whether the draw itself stands in a loop that only repeats, and sweeps no setting."""
    loops = loops_around(use.stack.user[0]) if use.stack.user and not use.entry.is_call else []
    if not loops:
        return False
    match iterable_of(loops[-1]):
        case None | ast.Call(func=ast.Name(id="range")):
            return True
    return False


def _is_differentiated(use: Use) -> bool:
    return any(tags.marks_of(x.eqn.source_info.name_stack).is_differentiated for x in use.route)


def _has_other_settings(first: Use, second: Use) -> bool:
    """Whether two calls differ in a scalar argument or a static one, as those of a sweep do."""
    if not (first.entry.is_call and second.entry.is_call):
        return False
    if first.entry.trace is not second.entry.trace:
        return first.shape == second.shape
    pairs = zip(first.operation.args, second.operation.args, strict=False)
    scalars = [
        (x, y) for x, y in pairs if np.ndim(x) == 0 and not is_key_like(x) and not callable(x)
    ]
    return any(np.asarray(x) != np.asarray(y) for x, y in scalars)


def _is_near(pattern: re.Pattern[str], first: Use, second: Use) -> bool:
    """Whether the code around the repeated call, within its function, has these words."""
    looping = [site.location for site in second.stack.user if site.loops]
    if first.lines != second.lines:
        at = parting(first, second)[1]
    else:
        at = second.lines[-1] if second.entry.is_call else (looping or second.lines)[0]
    before = at.lines[: at.line]
    opener = re.compile(rf"\s*def {re.escape(at.function)}\(")
    start = max((i for i, x in enumerate(before) if opener.match(x)), default=0)
    depth = _indent(before[start]) if before and opener.match(before[start]) else -1
    after = takewhile(lambda x: not x.strip() or _indent(x) > depth, at.lines[at.line :])
    return bool(pattern.search("".join([*before[start:][-_NEARBY:], *islice(after, _NEARBY)])))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
