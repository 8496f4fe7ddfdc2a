"""Whose line an equation is, and which node stands for a line."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any

from ..compat import jaxprs
from ..compat.frames import Owner, frames_of, owner_of, starts_staging
from ..execute.routes import Route
from ..model import Finding, Location, Trace
from ..recorder.entries import Entry, Operation
from ..transform.sites import Site, Sites


@dataclass(frozen=True)
class Stack:
    """The Python calls that led to an equation. Each part runs from the innermost outward."""

    jax: tuple[CodeType, ...]
    """JAX's functions between the equation and the first line that is not JAX's."""
    library: tuple[Site, ...]
    """A library's lines between those and the user's."""
    user: tuple[Site, ...]
    whole: tuple[Site, ...]
    """The user's lines and all libraries', also those that call the user's."""

    @classmethod
    def of(cls, tracebacks: Iterable[Any], sites: Sites) -> "Stack":
        """From the traceback of an equation, then that of each equation around it.

        A jaxpr is traced once for all its callers, so a traceback counts only as far as its own.
        """
        jax: list[CodeType] = []
        library: list[Site] = []
        user: list[Site] = []
        whole: list[Site] = []
        for traceback in tracebacks:
            for code, offset in frames_of(traceback):
                owner = owner_of(code.co_filename)
                if owner is not Owner.JAX:
                    whole.append(sites.at(code, offset))
                if owner is Owner.USER:
                    user.append(sites.at(code, offset))
                elif owner is Owner.JAX and starts_staging(code):
                    break
                elif owner is Owner.LIBRARY and not user:
                    library.append(sites.at(code, offset))
                elif not (user or library):
                    jax.append(code)
        return cls(tuple(jax), tuple(library), tuple(user), tuple(whole))

    @classmethod
    def along(cls, route: Route, sites: Sites) -> "Stack":
        return cls.of([turn.eqn.source_info.traceback for turn in reversed(route)], sites)

    @property
    def location(self) -> Location | None:
        return self.user[0].location if self.user else None


def flattened_branch(entry: Entry, operation: Operation, route: Route) -> int | None:
    """Under `vmap`, a `cond` runs every branch and selects. Which of those this is in, if any."""
    position = next(i for i, x in enumerate(entry.operations) if x is operation)
    levels = [[x.source for x in entry.operations[: position + 1] if x.source]]
    for holder, turn in pairwise(route):
        body = jaxprs.open_jaxpr(jaxprs.bodies_of(holder.eqn)[holder.body or 0][1])
        levels.append([x.source_info for x in body.eqns[: turn.position + 1]])
    for sources in levels:
        for source in takewhile(lambda x: "vmap" in str(x.name_stack), reversed(sources)):
            names = {code.co_name for code, _ in frames_of(source.traceback)}
            if "_bcast_select_n" in names:  # The selection among the results.
                break
            if {"_bcast_select", "_cond_batching_rule"} <= names:  # That of a branch's inputs.
                return id(source)
    return None


def node_at(trace: Trace | None, location: Location | None, op: str = "") -> int | None:
    """A forward node of this line, with this operation if there is one."""
    nodes = trace.graph.nodes if trace and trace.graph else []
    here = [x for x in nodes if x.location == location and x.phase == "forward"]
    return next((x.id for x in here if x.op == op), here[0].id if here else None)


def unread_note(kind: str, what: str, cause: str | None) -> list[Finding]:
    if cause is None:
        return []
    message = f"Some {what} were not checked, because they depend on {cause}."
    remedy = "To check them, call `jaxinspect.inspect(function, *args).diagnose()`."
    remedy = "Return them, and check them yourself." if "callback" in cause else remedy
    return [Finding(kind, "note", None, f"Some {what} were not checked", message, remedy)]
