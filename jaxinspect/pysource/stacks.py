"""Reads an equation's traceback: whose frames are in it, and how each reached the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from types import CodeType
from typing import Any

from .._jax import frames
from ..model import Location
from .frames import Owner, frames_of, owner_of, starts_staging
from .sites import Site, Sites, is_standard


class CalledVia(Enum):
    """How a site called the next one, or how the last site reached its operation."""

    DIRECT = "direct"
    JAX = "jax"
    """Through JAX, which may call a function more than once."""
    TREE_MAP = "tree.map"
    TREE_REDUCE = "tree.reduce"

    @property
    def is_per_leaf(self) -> bool:
        return self in (CalledVia.TREE_MAP, CalledVia.TREE_REDUCE)


_PER_LEAF = {
    **dict.fromkeys(frames.MAPS_OVER_LEAVES, CalledVia.TREE_MAP),
    **dict.fromkeys(frames.REDUCES_LEAVES, CalledVia.TREE_REDUCE),
}


@dataclass(frozen=True, eq=False, slots=True)
class Stack:
    """The frames of a traceback that are the user's or a library's, outermost first."""

    sites: tuple[Site, ...]
    called_via: tuple[CalledVia, ...]
    outside_gradients: tuple[int, ...]
    """For each function that is differentiated, outermost first, how many sites are outside it."""
    entry_point: str
    """The function of JAX's that the last site called."""
    location: Location | None
    jax_frames: tuple[tuple[CodeType, int], ...] = ()
    """JAX's frames between the last site and the operation, such as the line within `gelu`."""
    is_linear: bool = False
    """Whether it belongs to the linear program that a backward pass transposes."""
    inside_rule: int = 0
    """How many of the last sites are in a custom backward rule, whose own lines run forwards."""


class Stacks:
    """Turns tracebacks into `Stack`s. `outer` is the code that led to a scope, and is left off."""

    def __init__(self, outer: Sequence[CodeType] = ()) -> None:
        self._sites = Sites()
        self._outer = [code for code in outer if not is_standard(code.co_filename)]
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
            self._known[outer, inner] = Stack(
                outer.sites + inner.sites,
                outer.called_via + inner.called_via,
                outer.outside_gradients,
                inner.entry_point,
                inner.location or outer.location,
            )
        return self._known[outer, inner]

    def _read(self, traceback: Any) -> Stack:
        sites: list[Site] = []
        called_via: list[CalledVia] = []
        jax_frames: list[tuple[CodeType, int]] = []
        inside_gradients: dict[int, None] = {}
        via, entry_point, is_linear, inside_rule = CalledVia.DIRECT, "", False, 0
        for code, offset in frames_of(traceback):
            name = code.co_name
            if owner_of(code.co_filename) is not Owner.JAX:
                if not is_standard(code.co_filename):
                    sites.append(self._sites.at(code, offset))
                    called_via.append(via)
                    via = CalledVia.DIRECT
                continue
            if starts_staging(code):
                break
            if name in (frames.LINEARIZE, frames.DIRECT_LINEARIZE):
                inside_gradients[len(sites)] = None
            elif name == frames.BACKWARD_RULE:
                inside_rule = len(sites)
            if name in _PER_LEAF:
                via = _PER_LEAF[name]
            elif sites and via is CalledVia.DIRECT:
                via = CalledVia.JAX
            if sites:
                continue
            jax_frames.append((code, offset))
            is_linear |= name in frames.TANGENT_BUILDERS
            if name in (frames.BIND, frames.CACHE_MISS):  # All so far was inside JAX's machinery.
                entry_point, jax_frames, via = "", [], CalledVia.DIRECT
            elif is_public(name) and len(name) > 2:
                entry_point = name.removesuffix("_f")
        location = self._sites.locate((site.code, site.offset) for site in sites)
        sites.reverse()
        called_via.reverse()
        skip = len(self._outer)
        if [site.code for site in sites[:skip]] != self._outer:
            skip = 0
        outside = [max(len(sites) - inside - skip, 0) for inside in reversed(inside_gradients)]
        return Stack(
            tuple(sites[skip:]),
            tuple(called_via[skip:]),
            tuple(outside),
            entry_point,
            location,
            tuple(jax_frames),
            is_linear,
            inside_rule,
        )


def is_public(name: str) -> bool:
    """Whether a function of JAX's or a library's has a name that means something to a user."""
    return not name.startswith(("_", "<")) and not any(word in name for word in frames.PLUMBING)
