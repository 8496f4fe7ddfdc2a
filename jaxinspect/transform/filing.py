"""Decides under which call, and in which pass, each equation of a jaxpr belongs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..compat.jaxprs import Equation
from ..compat.tags import Marks, Tag, marks_of
from ..model.graph import Phase
from .calls import Stack, Stacks


class Place(NamedTuple):
    stack: Stack
    traceback: Any
    """The equation's own, or that of the one it is filed with."""
    phase: Phase
    marks: Marks


def file_equations(
    eqns: Sequence[Equation], stacks: Stacks, holder: Stack | None, inherited: Phase
) -> list[Place]:
    places: list[Place] = []
    loop: Place | None = None
    for eqn in reversed(eqns):
        traceback, marks = eqn.source_info.traceback, marks_of(eqn.source_info.name_stack)
        stack = _below(_with_checkpoints(stacks.of(traceback), marks.tags, eqn, stacks), holder)
        place = Place(stack, traceback, "backward" if marks.is_backward else inherited, marks)
        is_unmarked_setup = stack.is_linear and not marks.is_backward
        if loop and _is_hoisted(place, loop):
            place = loop._replace(marks=loop.marks._replace(tags=loop.marks.tags + marks.tags))
        elif is_unmarked_setup and places and places[-1].phase == "backward":
            # A backward pass first computes its constants, which JAX does not call transposed.
            place = places[-1]._replace(marks=places[-1].marks._replace(tags=()))
        else:
            loop = place if eqn.primitive.name in ("scan", "while") else None
        places.append(place)
    return places[::-1]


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


def _below(stack: Stack, holder: Stack | None) -> Stack:
    """What JAX adds while it rewrites a jaxpr has the traceback of the equation holding it."""
    depth = len(holder.sites) if holder else 0
    if not (holder and depth and stack.sites[:depth] == holder.sites):
        return stack
    return Stack(stack.sites[depth:], stack.via_jax[depth:], None, "", stack.location)
