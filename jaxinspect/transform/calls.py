"""Rebuilds the tree of Python calls from the tracebacks of consecutive equations.

A traceback says where each frame stood, not which invocation it was: every layer of a model has
the same one. A new invocation shows as a step backwards in a function's bytecode that none of its
own loops explains. A backward pass visits the same places in reverse.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any, Literal

from ..compat.frames import (
    Owner,
    builds_tangent,
    frames_of,
    owner_of,
    starts_gradient,
    starts_staging,
)
from ..model import Call, Location
from .sites import Site, Sites

_PLUMBING = (
    "wrap",
    "inner",
    "decorat",
    "reraise",
    "cache_miss",
    "bind",
    "process_",
    "current",
    "method",
)
_UNNAMED = ("<module>", "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@dataclass(frozen=True, eq=False, slots=True)
class Stack:
    """The frames of a traceback that are not JAX's, outermost first."""

    sites: tuple[Site, ...]
    via_jax: tuple[bool, ...]
    """Whether each site reached the next through JAX, which may loop, as `tree.map` does."""
    outside_gradient: int | None
    """How many of the sites are outside the function that is differentiated, if one is."""
    entry_point: str
    location: Location | None
    way_in: tuple[tuple[CodeType, int], ...] = ()
    """JAX's frames between the last site and the operation, such as the line within `gelu`."""
    is_linear: bool = False
    """Whether it belongs to the linear program that a backward pass transposes."""


class Stacks:
    """Turns tracebacks into `Stack`s. `outer` is the code that led to a scope, and is left off."""

    def __init__(self, outer: Sequence[CodeType] = ()) -> None:
        self._sites = Sites()
        self._outer = list(outer)
        self._known: dict[Any, Stack] = {}

    def of(self, traceback: Any) -> Stack:
        stack = self._known.get(traceback)
        if stack is None:
            stack = self._known[traceback] = self._read(traceback)
        return stack

    def joined(self, outer: Stack, inner: Stack) -> Stack:
        """`inner` as called from `outer`, unless it already is."""
        if inner.sites[: len(outer.sites)] == outer.sites:
            return inner
        if (outer, inner) not in self._known:
            sites, via_jax = outer.sites + inner.sites, outer.via_jax + inner.via_jax
            entry_point, location = inner.entry_point, inner.location or outer.location
            self._known[outer, inner] = Stack(
                sites, via_jax, outer.outside_gradient, entry_point, location
            )
        return self._known[outer, inner]

    def _read(self, traceback: Any) -> Stack:
        sites: list[Site] = []
        via_jax: list[bool] = []
        passed_jax, inside_gradient, entry_point = False, None, ""
        is_linear, way_in = False, []
        for code, offset in frames_of(traceback):
            if owner_of(code.co_filename) is not Owner.JAX:
                via_jax.append(passed_jax and bool(sites))
                sites.append(self._sites.at(code, offset))
                passed_jax = False
            elif starts_staging(code):
                break
            else:
                passed_jax = True
                way_in += [(code, offset)] * (not sites)
                is_linear |= not sites and builds_tangent(code)
                if starts_gradient(code):
                    inside_gradient = len(sites)
                if not sites and code.co_name in ("bind", "cache_miss"):
                    entry_point, way_in = "", []  # All so far was inside JAX's machinery.
                elif not sites and _is_public(code.co_name) and len(code.co_name) > 2:
                    entry_point = code.co_name.removesuffix("_f")
        location = self._sites.locate((site.code, site.offset) for site in sites)
        sites.reverse()
        via_jax.reverse()
        skip = len(self._outer)
        if [site.code for site in sites[:skip]] != self._outer:
            skip = 0
        outside = None if inside_gradient is None else max(len(sites) - inside_gradient - skip, 0)
        return Stack(
            tuple(sites[skip:]),
            tuple(via_jax[skip:]),
            outside,
            entry_point,
            location,
            tuple(way_in),
            is_linear,
        )


class CallTracker:
    """Follows the equations of one jaxpr, in order."""

    def __init__(self) -> None:
        self._stack: Stack | None = None
        self._reversed = False
        self._calls: list[Call | None] = []
        self._operation: Call | None = None
        self._first_traceback: Any = None
        # Every layer of a model takes the same steps from one stack to the next.
        self._shared_frames, self._call_at = cache(_shared_frames), cache(_call_at)
        self._operation_name = cache(_operation_name)

    def advance(self, stack: Stack, traceback: Any, name: str, is_reversed: bool) -> Call:
        """The call into JAX that made the next equation. `name` is its name as a last resort."""
        previous = self._stack
        if previous is None:
            shared = 0
        elif is_reversed != self._reversed:
            limit = (stack if is_reversed else previous).outside_gradient or 0
            shared = min(_common_frames(previous, stack), limit)
        elif not stack.sites:
            # JAX added this on its own, so it stays where the last one was.
            return self._begin_operation(stack, traceback, name, stack.location)
        elif stack.sites == previous.sites:
            is_again = traceback is not self._first_traceback and traceback == self._first_traceback
            shared = _repeating_frame(stack, len(stack.sites)) if is_again else 0
            if not shared and self._operation:
                return self._operation
        else:
            shared = self._shared_frames(previous, stack, is_reversed)
        self._stack, self._reversed = stack, is_reversed
        del self._calls[shared:]
        for depth in range(shared, len(stack.sites)):
            parent, like = self._calls[-1] if self._calls else None, self._call_at(stack, depth)
            self._calls.append(
                Call(like.name, like.kind, like.location, parent, like.is_library)
                if like
                else parent
            )
        return self._begin_operation(stack, traceback, name, stack.location)

    def _begin_operation(
        self, stack: Stack, traceback: Any, name: str, at: Location | None
    ) -> Call:
        self._first_traceback = traceback
        parent = self._calls[-1] if self._calls else None
        call = Call(self._operation_name(stack, name), "operation", at, parent)
        self._operation = call if stack.sites else None
        return call


def _first_difference(a: Stack, b: Stack) -> int:
    pairs = enumerate(zip(a.sites, b.sites, strict=False))
    return next((depth for depth, (x, y) in pairs if x is not y), min(len(a.sites), len(b.sites)))


def _common_frames(a: Stack, b: Stack) -> int:
    """How many frames could be the same invocation, judging by their code alone."""
    depth = _first_difference(a, b)
    is_same_code = (
        depth < min(len(a.sites), len(b.sites)) and a.sites[depth].code is b.sites[depth].code
    )
    return depth + is_same_code


def _shared_frames(previous: Stack, stack: Stack, is_reversed: bool) -> int:
    depth, common = _first_difference(previous, stack), _common_frames(previous, stack)
    if common == depth:
        return depth
    before, now = previous.sites[depth], stack.sites[depth]
    if (now.offset < before.offset) == is_reversed or before.loops & now.loops:
        return common
    return _repeating_frame(stack, depth) or depth


def _repeating_frame(stack: Stack, depth: int) -> int:
    """How many frames survive when the innermost loop above `depth` takes another turn."""
    for index in reversed(range(depth)):
        if stack.sites[index].loops or stack.via_jax[index]:
            return index + 1
    return 0


def _is_public(name: str) -> bool:
    return not name.startswith(("_", "<")) and not any(word in name for word in _PLUMBING)


def _call_at(stack: Stack, depth: int) -> Call | None:
    """The call for one frame, without its parent. None if it is not worth a box of its own."""
    site, caller = stack.sites[depth], stack.sites[depth - 1] if depth else None
    *holders, name = site.code.co_qualname.split(".")
    is_method = bool(holders) and holders[-1] != "<locals>"
    kind: Literal["function", "module"] = "function"
    if (
        name == "__call__"
        and is_method
        and (site.owner is Owner.USER or _is_public(holders[-1].lower()))
    ):
        kind, name = "module", holders[-1]
    elif site.owner is Owner.USER:
        if name in _UNNAMED:
            return None
        name = f"{holders[-1]}.{name}" if is_method else name.replace("<lambda>", "lambda")
    elif caller and caller.owner is Owner.USER and caller.callee and not stack.via_jax[depth - 1]:
        name = caller.callee.removeprefix("self").removeprefix(".")
    else:
        name = holders[0] if "<locals>" in holders else name
        if not _is_public(name):
            return None
    callers = [x for x in stack.sites[:depth] or [site] if x.owner is Owner.USER]
    return Call(
        name, kind, callers[-1].location if callers else None, None, site.owner is not Owner.USER
    )


def _operation_name(stack: Stack, fallback: str) -> str:
    callee = stack.sites[-1].callee if stack.sites else ""
    if "." in callee and not callee.startswith("self."):
        return callee.rpartition(".")[2]
    if (callee and not callee.replace(".", "").isidentifier()) or callee in ("index", "negate"):
        return callee
    # A plain variable says less than the function that it holds.
    return (stack.entry_point if stack.sites else "") or fallback
