"""Decides under which call, and in which pass, each equation of a jaxpr belongs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..compat import tags
from ..compat.jaxprs import Equation
from ..compat.tags import Tag
from ..model.graph import Phase
from .calls import Stack, Stacks


class Place(NamedTuple):
    stack: Stack
    source: Any
    """JAX's source info: the equation's own, or that of the one it is filed with."""
    phase: Phase
    tags: tuple[Tag, ...]


def file_equations(
    eqns: Sequence[Equation], stacks: Stacks, holder: Stack | None, inherited: Phase
) -> list[Place]:
    places: list[Place] = []
    loop: Place | None = None
    for eqn in reversed(eqns):
        source = eqn.source_info
        marks = tags.tags_of(source.name_stack)
        stack = _below(_with_checkpoints(stacks.of(source.traceback), marks, eqn, stacks), holder)
        is_backward = tags.is_backward(source.name_stack)
        place = Place(stack, source, "backward" if is_backward else inherited, marks)
        if loop and _is_hoisted(place, loop):
            place = loop._replace(tags=loop.tags + marks)
        elif (
            stack.is_linear
            and not (is_backward or marks)
            and places
            and places[-1].phase == "backward"
        ):
            # A backward pass first computes its constants, which JAX does not call transposed.
            place = places[-1]._replace(tags=())
        else:
            loop = place if eqn.primitive.name in ("scan", "while") else None
        places.append(place)
    return places[::-1]


def _is_hoisted(place: Place, loop: Place) -> bool:
    """Differentiating a loop moves its constant work ahead of it, with the body's source info."""
    is_differentiated = tags.is_differentiated
    return (
        is_differentiated(loop.source.name_stack)
        and not is_differentiated(place.source.name_stack)
        and (
            not place.stack.sites
            or not loop.stack.sites
            or place.stack.sites[0].code is not loop.stack.sites[0].code
        )
    )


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
