"""Decides under which call, and in which pass, each equation of a jaxpr belongs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..hooks.tags import Marks, Tag, marks_of
from ..jaxpr.jaxprs import Equation
from ..model.graph import Phase
from ..model.primitives import LOOPS
from ..pysource.stacks import Stack, Stacks

_MOST_ADDED = 24
"""JAX adds a few equations to a call. A library that evaluates a jaxpr again can add hundreds."""


@dataclass(slots=True)
class Place:
    own_stack: Stack
    stack: Stack
    traceback: Any
    """With `stack`: the equation's own, or that of the one it is filed with."""
    phase: Phase
    marks: Marks
    is_astray: bool = False
    """Whether it is in a run without tracebacks that is too long to be part of the last call."""


def file_equations(
    eqns: Sequence[Equation], stacks: Stacks, holder: Stack | None, inherited: Phase
) -> list[Place]:
    places: list[Place] = []
    loop: Place | None = None
    untraced = 0
    for eqn in reversed(eqns):
        traceback, marks = eqn.source_info.traceback, marks_of(eqn.source_info.name_stack)
        own = stacks.of(traceback)
        stack = _with_checkpoints(own, marks.tags, eqn, stacks)
        stack = _below(stack, holder) if holder else stack
        place = Place(own, stack, traceback, "backward" if marks.is_backward else inherited, marks)
        is_unmarked_setup = stack.is_linear and not marks.is_backward
        if loop and _is_hoisted(place, loop):
            place = _filed_with(loop, own, loop.marks.tags + marks.tags)
        elif is_unmarked_setup and places and places[-1].phase == "backward":
            # A backward pass first computes its constants, which JAX does not call transposed.
            place = _filed_with(places[-1], own, ())
        else:
            loop = place if eqn.primitive.name in LOOPS else None
        untraced = 0 if place.stack.sites or place.phase == "backward" else untraced + 1
        place.is_astray = untraced > _MOST_ADDED
        places.append(place)
    return places[::-1]


def _filed_with(other: Place, own: Stack, tags: tuple[Tag, ...]) -> Place:
    return Place(own, other.stack, other.traceback, other.phase, other.marks._replace(tags=tags))


def _is_hoisted(place: Place, loop: Place) -> bool:
    """Differentiating a loop moves its constant work ahead of it, with the body's source info."""
    if place.marks.is_differentiated or not loop.marks.is_differentiated:
        return False
    ours, its = place.stack.sites, loop.stack.sites
    return not (ours and its and ours[0].code is its[0].code)


def _with_checkpoints(stack: Stack, marks: tuple[Tag, ...], eqn: Equation, stacks: Stacks) -> Stack:
    """Put back the calls that led to each checkpoint from which this equation was inlined."""
    for tag in reversed(marks):
        if tag.traceback is not None and eqn.primitive.name != tag.op:
            stack = stacks.joined(stacks.of(tag.traceback), stack)
    return stack


def _below(stack: Stack, holder: Stack) -> Stack:
    """What JAX adds while it rewrites a jaxpr has the traceback of the equation holding it."""
    depth = len(holder.sites)
    if not depth or stack.sites[:depth] != holder.sites:
        return stack
    return Stack(stack.sites[depth:], stack.passages[depth:], (), "", stack.location)
