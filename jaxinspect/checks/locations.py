"""Maps between equations, graph nodes and the user's lines."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ..execute.frames import Frame
from ..execute.runs import Run
from ..hooks import tags
from ..jaxpr.jaxprs import Equation
from ..jaxpr.paths import EqnPath, eqn_paths_to
from ..model import Finding, Location, Node, Trace
from ..model.primitives import LOOPS
from ..pysource.frames import Owner, frames_of, installed_module, owner_of, starts_staging
from ..pysource.sites import Site, Sites
from ..recorder.entries import RunEntry


@dataclass(frozen=True)
class EqnFrames:
    """The Python frames that led to an equation, by owner. Each part runs from the inside out."""

    jax: tuple[CodeType, ...]
    """JAX's functions between the equation and the first frame that is not JAX's."""
    library: tuple[Site, ...]
    """The library lines between those and the first of the user's."""
    user: tuple[Site, ...]
    whole: tuple[Site, ...]
    """All lines of the user's and of libraries, including libraries that call the user."""

    @classmethod
    def of(cls, tracebacks: Iterable[Any], sites: Sites) -> "EqnFrames":
        """Combine the traceback of an equation with those of the equations that enclose it.

        A jaxpr is traced once for all its callers, so each traceback is read only up to the frame
        that began its own trace.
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
    def along(cls, eqn_path: EqnPath, sites: Sites) -> "EqnFrames":
        return cls.of([y for x in reversed(eqn_path) for y in _tracebacks_of(x.eqn)], sites)

    @property
    def location(self) -> Location | None:
        return self.user[0].location if self.user else None


def _tracebacks_of(eqn: Equation) -> list[Any]:
    """Its own, and then that of each checkpoint from which a gradient has inlined it."""
    marks = tags.marks_of(eqn.source_info.name_stack).tags
    return [eqn.source_info.traceback, *tags.checkpoint_tracebacks(marks, eqn)]


def eqn_path_within(run: Run, entry: RunEntry, eqn_path: EqnPath) -> EqnPath | None:
    """A path that starts at one of an entry's operations, from the top of its run's jaxpr."""
    if entry.is_call:
        return eqn_path[1:]
    first, last = eqn_path[0].eqn, eqn_path[-1].eqn
    for found in eqn_paths_to(run.jaxpr, lambda eqn: eqn.params is last.params):
        inward = zip(found[:0:-1], eqn_path[:0:-1], strict=False)
        is_its_own = found[0].eqn.source_info.traceback is first.source_info.traceback
        if is_its_own and all(x.position == y.position for x, y in inward):
            return found
    return None


def node_at(trace: Trace | None, location: Location | None, op: str = "") -> int | None:
    """Return the id of a forward node on this line, preferring one whose primitive is `op`."""
    nodes = trace.graph.nodes if trace and trace.graph else []
    here = [x for x in nodes if x.location == location and x.phase == "forward"]
    return next((x.id for x in here if x.op == op), here[0].id if here else None)


def locate(finding: Finding, node: Node) -> None:
    """Copy the node's module path and library lines to the finding."""
    finding.module = node.module
    finding.library_lines = by_package(node.library_lines, finding.location)


def move_to_users_line(finding: Finding) -> None:
    """In a program that is all a library's, the user's line is the one that calls it."""
    at, call = finding.location, finding.trace and finding.trace.location
    if at and call and owner_of(at.file) is Owner.LIBRARY and owner_of(call.file) is Owner.USER:
        finding.location = call
        finding.library_lines = by_package((at, *reversed(finding.library_lines)), call)


def by_package(lines: Iterable[Location], shown: Location | None) -> tuple[Location, ...]:
    """Keep the innermost of `lines` in each installed package, the outermost package first."""
    innermost: dict[str, Location] = {}
    for line in lines:
        innermost.setdefault(installed_module(line.file).partition(".")[0], line)
    return tuple(x for name, x in reversed(innermost.items()) if name and x != shown)


def module_at(trace: Trace | None, location: Location | None) -> str:
    """Return the path of the module instance that runs a line, if exactly one does."""
    nodes = trace.graph.nodes if trace and trace.graph else []
    modules = {x.module for x in nodes if x.location == location}
    return modules.pop() if len(modules) == 1 else ""


def loop_steps_of(frame: Frame) -> dict[int, int]:
    """Return the current step of each loop around a frame by node id, the outermost first."""
    steps = {}
    while frame.parent and frame.node:
        if frame.node.op in LOOPS:
            steps[frame.node.id] = frame.step
        frame = frame.parent
    return dict(reversed(steps.items()))
