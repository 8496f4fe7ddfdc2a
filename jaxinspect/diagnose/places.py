"""Whose line an equation is, and which node stands for a line."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ..compat.frames import Owner, frames_of, owner_of, starts_staging
from ..model import Location, Trace
from ..transform.sites import Site, Sites


@dataclass(frozen=True)
class Stack:
    """The Python calls that led to an equation. Each part runs from the innermost outward."""

    jax: tuple[CodeType, ...]
    """JAX's functions between the equation and the first line that is not JAX's."""
    library: tuple[Site, ...]
    """A library's lines between those and the user's."""
    user: tuple[Site, ...]

    @classmethod
    def of(cls, tracebacks: Iterable[Any], sites: Sites) -> "Stack":
        """From the traceback of an equation, then that of each equation around it.

        A jaxpr is traced once for all its callers, so a traceback counts only as far as its own.
        """
        jax: list[CodeType] = []
        library: list[Site] = []
        user: list[Site] = []
        for traceback in tracebacks:
            for code, offset in frames_of(traceback):
                owner = owner_of(code.co_filename)
                if owner is Owner.USER:
                    user.append(sites.at(code, offset))
                elif owner is Owner.JAX and starts_staging(code):
                    break
                elif owner is Owner.LIBRARY and not user:
                    library.append(sites.at(code, offset))
                elif not (user or library):
                    jax.append(code)
        return cls(tuple(jax), tuple(library), tuple(user))

    @property
    def location(self) -> Location | None:
        return self.user[0].location if self.user else None


def node_at(trace: Trace | None, location: Location | None, op: str = "") -> int | None:
    """A forward node of this line, with this operation if there is one."""
    nodes = trace.graph.nodes if trace and trace.graph else []
    here = [x for x in nodes if x.location == location and x.phase == "forward"]
    return next((x.id for x in here if x.op == op), here[0].id if here else None)
