"""Rebuilds the tree of Python calls from the tracebacks of consecutive equations.

A traceback says where each frame stood, not which invocation it was: every layer of a model has
the same one. A new invocation shows as a step backwards in a function's bytecode that none of its
own loops explains. A backward pass visits the same places in reverse.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import CodeType
from typing import Any, Literal

from ..hooks.tags import Tag, checkpoint_tracebacks, marks_of
from ..jaxpr.jaxprs import Equation, derivatives_around
from ..model import Call
from ..model.graph import Phase
from ..model.primitives import LOOPS
from ..pysource.frames import Owner, owner_of
from ..pysource.sites import Site, loops_around
from ..pysource.stacks import CalledVia, Stack, Stacks, is_public

_MOST_ADDED = 24
"""JAX adds a few equations to a call. A library that evaluates a jaxpr again can add hundreds."""
CallSites = tuple[Site | None, Site | None]
"""Where a call was made, and a place inside the function. An operation has only the first."""
_REDUCERS = ("sum", "reduce", "functools.reduce", "math.prod")
"""Functions that loop in C, so that their loops are in no traceback."""
_UNNAMED = ("<module>", "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@dataclass(slots=True)
class Attribution:
    """The stack, the phase and the marks that an equation is attributed to."""

    own_stack: Stack
    stack: Stack
    traceback: Any
    """Like `stack`: the equation's own, or that of the equation that it is attributed to."""
    phase: Phase
    scopes: tuple[str, ...]
    tags: tuple[Tag, ...]
    is_differentiated: bool
    is_detached: bool = False
    """Whether it is in a run without tracebacks that is too long to be part of the last call."""


def attribute_equations(
    eqns: Sequence[Equation], stacks: Stacks, holder: Stack | None, inherited: Phase
) -> Iterator[Attribution]:
    """Attribute each equation to a stack and a phase, correcting for what JAX moved or added."""
    later: list[Attribution] = []
    loop: Attribution | None = None
    distinct_tags: dict[tuple[Tag, ...], tuple[Tag, ...]] = {}
    untraced = 0
    for eqn in reversed(eqns):
        traceback = eqn.source_info.traceback
        scopes, tags, is_differentiated, is_backward = marks_of(eqn.source_info.name_stack)
        tags = distinct_tags.setdefault(tags, tags)
        own = stacks.of(traceback)
        stack = _with_checkpoints(own, tags, eqn, stacks)
        stack = _below(stack, holder) if holder else stack
        phase = "backward" if is_backward else inherited
        attribution = Attribution(own, stack, traceback, phase, scopes, tags, is_differentiated)
        if loop and _is_hoisted(attribution, loop):
            attribution = replace(loop, own_stack=own, tags=loop.tags + tags)
        elif stack.is_linear and not is_backward and later and later[-1].phase == "backward":
            # A backward pass first computes its constants, which JAX does not call transposed.
            attribution = replace(later[-1], own_stack=own, tags=())
        else:
            loop = attribution if eqn.primitive.name in LOOPS else None
        untraced = 0 if attribution.stack.sites or attribution.phase == "backward" else untraced + 1
        attribution.is_detached = untraced > _MOST_ADDED
        later.append(attribution)
    while later:
        yield later.pop()


def _is_hoisted(attribution: Attribution, loop: Attribution) -> bool:
    """Whether differentiation moved this equation out of the loop that follows it."""
    if attribution.is_differentiated or not loop.is_differentiated:
        return False
    ours, its = attribution.stack.sites, loop.stack.sites
    return not (ours and its and ours[0].code is its[0].code)


def _with_checkpoints(stack: Stack, marks: tuple[Tag, ...], eqn: Equation, stacks: Stacks) -> Stack:
    """Put back the calls that led to each checkpoint from which this equation was inlined."""
    for traceback in checkpoint_tracebacks(marks, eqn):
        stack = stacks.joined(stacks.of(traceback), stack)
    return stack


def _below(stack: Stack, holder: Stack) -> Stack:
    """Drop the holder's frames, which JAX gives to equations that it adds inside a body."""
    depth = len(holder.sites)
    if not depth or stack.sites[:depth] != holder.sites:
        return stack
    return Stack(stack.sites[depth:], stack.called_via[depth:], (), "", stack.location)


class StackFacts:
    """What is worked out from stacks, once for a graph. Every layer of a model has the same."""

    def __init__(self) -> None:
        self.shared_frames, self.loops_inside = cache(_shared_frames), cache(_loops_inside)
        self.call_at, self.caller_of = cache(call_at), cache(_caller_of)
        self.operation_name = cache(operation_name)


class CallTracker:
    """Follows the equations of one jaxpr, in order."""

    def __init__(self, sites: dict[Call, CallSites], facts: StackFacts) -> None:
        """`sites` gets an entry for each call that has a frame or a line of its own."""
        self._sites, self._facts = sites, facts
        self._stack: Stack | None = None
        self._reversed = False
        self._outside_pass = 0
        self._calls: list[Call | None] = []
        self._operation: Call | None = None
        self._first_traceback: Any = None

    def advance(
        self, attribution: Attribution, eqn: Equation, name: str, is_reversed: bool
    ) -> Call:
        """The call into JAX that made the next equation. `name` is its name as a last resort."""
        previous, stack, traceback = self._stack, attribution.stack, attribution.traceback
        if is_reversed and not self._reversed:
            self._outside_pass = _outside_pass(stack, eqn)
        if previous is None or attribution.is_detached:
            shared = 0
        elif is_reversed != self._reversed:
            shared = min(_common_frames(previous, stack), self._outside_pass)
        elif not stack.sites:
            # JAX added this on its own, so it stays where the last one was.
            return self._begin_operation(stack, traceback, name)
        elif stack.sites == previous.sites:
            is_again = traceback is not self._first_traceback and traceback == self._first_traceback
            is_again = is_again and not self._facts.loops_inside(previous, stack)
            shared = _repeating_frame(stack, len(stack.sites)) if is_again else 0
            if not shared and self._operation:
                self._stack = stack
                return self._operation
        else:
            shared = self._facts.shared_frames(previous, stack, is_reversed)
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
            if like := self._facts.call_at(stack, depth):
                if like.parent:  # One `tree.map` holds the calls for all its leaves.
                    walk = ended.parent if ended and self._is_same_line(stack, depth) else None
                    is_open = walk and walk.parent is call and walk.name == like.parent.name
                    call = walk if is_open else replace(like.parent, parent=call)
                call = Call(like.name, like.kind, like.location, call, like.is_library)
                self._sites[call] = self._facts.caller_of(stack, depth), stack.sites[depth]
            calls.append(call)

    def _is_same_line(self, stack: Stack, depth: int) -> bool:
        return self._stack is not None and self._stack.sites[:depth] == stack.sites[:depth]

    def _begin_operation(self, stack: Stack, traceback: Any, name: str) -> Call:
        self._first_traceback = traceback
        parent = self._calls[-1] if self._calls else None
        call = Call(self._facts.operation_name(stack, name), "operation", stack.location, parent)
        self._operation = call if stack.sites else None
        if stack.sites:
            self._sites[call] = stack.sites[-1], None
        return call


def _caller_of(stack: Stack, depth: int) -> Site | None:
    """The call site of a frame, skipping the wrappers that a library puts around a method."""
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
    """How many frames stay open when the innermost loop above `depth` iterates again."""
    for index in reversed(range(depth)):
        if stack.sites[index].loops or stack.called_via[index] is not CalledVia.DIRECT:
            return index + 1
    return 0


def _loops_inside(previous: Stack, stack: Stack) -> bool:
    """Whether what the last site called has a loop that leads from one equation to the other."""
    if stack.called_via[-1].is_per_leaf or stack.sites[-1].callee in _REDUCERS:
        return True
    for before, now in zip(reversed(previous.jax_frames), reversed(stack.jax_frames), strict=False):
        if before[0] is now[0] and loops_around(*before) & loops_around(*now):
            return True
        if before != now:
            break
    return False


def call_at(stack: Stack, depth: int) -> Call | None:
    """The call for one frame. None if it is not worth a box of its own.

    It has no parent, unless it is a lambda that `tree.map` calls for each leaf.
    """
    site, caller = stack.sites[depth], stack.sites[depth - 1] if depth else None
    via = stack.called_via[depth - 1] if depth else CalledVia.JAX
    kind: Literal["function", "module"] = "function"
    if module := module_of(site.code):
        kind, name = "module", module
    elif site.owner is Owner.USER:
        if site.location.function in _UNNAMED:
            return None
        name = function_name(site.code)
    elif caller and caller.owner is Owner.USER and caller.callee and via is CalledVia.DIRECT:
        name = caller.callee.removeprefix("self").removeprefix(".")
    else:
        name = _library_name(stack.sites[depth:])
        if not name:
            return None
    callers = [x for x in stack.sites[:depth] or [site] if x.owner is Owner.USER]
    location = callers[-1].location if callers else None
    is_mapped = name == "lambda" and via.is_per_leaf
    walk = Call(via.value, "function", location, None, True) if is_mapped else None
    return Call(name, kind, location, walk, site.owner is not Owner.USER)


def _library_name(sites: Sequence[Site]) -> str:
    """The public name of a library function, or empty if it has none.

    A closure is named after the function that made it, and a wrapper after what it wraps.
    """
    *holders, name = sites[0].code.co_qualname.split(".")
    if "<locals>" not in holders:
        is_of_class = holders and is_public(holders[-1].lower())
        return (f"{holders[-1]}.{name}" if is_of_class else name) if is_public(name) else ""
    if not is_public(holders[0]):
        return ""
    wraps = "wrap" in name and len(sites) > 1 and sites[1].owner is Owner.LIBRARY
    return (wraps and _library_name(sites[1:])) or holders[0]


def module_of(code: CodeType) -> str:
    """The class of the model or layer that this is the `__call__` of, if it is one's."""
    holder, _, name = code.co_qualname.rpartition(".")
    holder = holder.rpartition(".")[2]
    if name != "__call__" or holder == "<locals>":
        return ""
    if owner_of(code.co_filename) is Owner.USER:
        return holder
    # A metaclass only constructs, and a class in lower case is a decorator.
    is_layer = code.co_varnames[:1] != ("cls",) and not holder.islower()
    name = holder.removeprefix("_")  # Linen's `Conv` has its `__call__` from `_Conv`.
    return name if is_layer and is_public(name.lower()) else ""


def function_name(code: CodeType) -> str:
    """A function's name, with its class if it is a method."""
    *holders, name = code.co_qualname.split(".")
    is_method = bool(holders) and holders[-1] != "<locals>"
    return f"{holders[-1]}.{name}" if is_method else name.replace("<lambda>", "lambda")


def operation_name(stack: Stack, fallback: str) -> str:
    if not stack.sites:
        return fallback
    is_called_directly = stack.entry_point.removeprefix("tree_").startswith(("map", "reduce"))
    if stack.called_via[-1].is_per_leaf and is_called_directly:
        return stack.called_via[-1].value
    callee = stack.sites[-1].callee
    if "." in callee and not callee.startswith("self."):
        return callee.rpartition(".")[2]
    if (callee and not callee.replace(".", "").isidentifier()) or callee in ("index", "negate"):
        return callee
    # A plain variable says less than the function that it holds.
    return stack.entry_point or fallback
