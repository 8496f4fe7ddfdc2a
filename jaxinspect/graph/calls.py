"""Rebuilds the tree of Python calls from the tracebacks of consecutive equations.

A traceback says where each frame stood, not which invocation it was: every layer of a model has
the same one. A new invocation shows as a step backwards in a function's bytecode that none of its
own loops explains. A backward pass visits the same places in reverse.
"""

from dataclasses import replace
from functools import cache
from typing import Any

from ..jaxpr.jaxprs import Equation, derivatives_around
from ..model import Call
from ..pysource.frames import Owner
from ..pysource.sites import Site, loops_around
from ..pysource.stacks import Passage, Stack, Stacks
from .call_names import call_at, module_of, operation_name
from .filing import Place

__all__ = ["CallTracker", "Stack", "Stacks"]

CallSites = tuple[Site | None, Site | None]
"""Where a call was made, and a place inside the function. An operation has only the first."""
_REDUCERS = ("sum", "reduce", "functools.reduce", "math.prod")
"""Their loops are in C, and so in no traceback."""


class CallTracker:
    """Follows the equations of one jaxpr, in order."""

    def __init__(self, sites: dict[Call, CallSites]) -> None:
        """`sites` gets an entry for each call that has a frame or a line of its own."""
        self._sites = sites
        self._stack: Stack | None = None
        self._reversed = False
        self._outside_pass = 0
        self._calls: list[Call | None] = []
        self._operation: Call | None = None
        self._first_traceback: Any = None
        # Every layer of a model takes the same steps from one stack to the next.
        self._shared_frames, self._call_at = cache(_shared_frames), cache(call_at)
        self._operation_name, self._loops_inside = cache(operation_name), cache(_loops_inside)

    def advance(self, place: Place, eqn: Equation, name: str, is_reversed: bool) -> Call:
        """The call into JAX that made the next equation. `name` is its name as a last resort."""
        previous, stack, traceback = self._stack, place.stack, place.traceback
        if is_reversed and not self._reversed:
            self._outside_pass = _outside_pass(stack, eqn)
        if previous is None or place.is_astray:
            shared = 0
        elif is_reversed != self._reversed:
            shared = min(_common_frames(previous, stack), self._outside_pass)
        elif not stack.sites:
            # JAX added this on its own, so it stays where the last one was.
            return self._begin_operation(stack, traceback, name)
        elif stack.sites == previous.sites:
            is_again = traceback is not self._first_traceback and traceback == self._first_traceback
            is_again = is_again and not self._loops_inside(previous, stack)
            shared = _repeating_frame(stack, len(stack.sites)) if is_again else 0
            if not shared and self._operation:
                self._stack = stack
                return self._operation
        else:
            shared = self._shared_frames(previous, stack, is_reversed)
        if shared < len(self._calls) or shared < len(stack.sites):
            self._enter(stack, shared)
        self._stack, self._reversed = stack, is_reversed
        return self._begin_operation(stack, traceback, name)

    def _enter(self, stack: Stack, shared: int) -> None:
        """End the calls below the first `shared` frames, and begin those of `stack`."""
        calls = self._calls
        ended = calls[shared] if shared < len(calls) else None
        del calls[shared:]
        call = calls[-1] if calls else None
        for depth in range(shared, len(stack.sites)):
            if like := self._call_at(stack, depth):
                if like.parent:  # One `tree.map` holds the calls for all its leaves.
                    walk = ended.parent if ended and self._is_same_line(stack, depth) else None
                    is_open = walk and walk.parent is call and walk.name == like.parent.name
                    call = walk if is_open else replace(like.parent, parent=call)
                call = Call(like.name, like.kind, like.location, call, like.is_library)
                self._sites[call] = _caller_of(stack, depth), stack.sites[depth]
            calls.append(call)

    def _is_same_line(self, stack: Stack, depth: int) -> bool:
        return self._stack is not None and self._stack.sites[:depth] == stack.sites[:depth]

    def _begin_operation(self, stack: Stack, traceback: Any, name: str) -> Call:
        self._first_traceback = traceback
        parent = self._calls[-1] if self._calls else None
        call = Call(self._operation_name(stack, name), "operation", stack.location, parent)
        self._operation = call if stack.sites else None
        if stack.sites:
            self._sites[call] = stack.sites[-1], None
        return call


def _caller_of(stack: Stack, depth: int) -> Site | None:
    """Past the wrappers that a library puts around a method."""
    for site in reversed(stack.sites[:depth]):
        if site.owner is Owner.USER or module_of(site.code):
            return site
    return None


def _outside_pass(stack: Stack, eqn: Equation) -> int:
    """How many frames stay open during a backward pass. It may be within another's forward pass."""
    depths = stack.outside_gradients
    return depths[min(derivatives_around(eqn), len(depths) - 1)] if depths else 0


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
    is_reversed &= depth < len(stack.sites) - stack.inside_rule
    if (now.offset < before.offset) == is_reversed or before.loops & now.loops:
        return common
    return _repeating_frame(stack, depth) or depth


def _repeating_frame(stack: Stack, depth: int) -> int:
    """How many frames survive when the innermost loop above `depth` takes another turn."""
    for index in reversed(range(depth)):
        if stack.sites[index].loops or stack.passages[index] is not Passage.DIRECT:
            return index + 1
    return 0


def _loops_inside(previous: Stack, stack: Stack) -> bool:
    """Whether what the last site called has a loop that leads from one equation to the other."""
    if stack.passages[-1].is_per_leaf or stack.sites[-1].callee in _REDUCERS:
        return True
    for before, now in zip(reversed(previous.way_in), reversed(stack.way_in), strict=False):
        if before[0] is now[0] and loops_around(*before) & loops_around(*now):
            return True
        if before != now:
            break
    return False
