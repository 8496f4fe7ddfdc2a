"""Follows a value back through the open traces, to the arguments that it comes from."""

from dataclasses import dataclass, field
from typing import Any

from ...hooks.scopes import Scope
from ...jaxpr.jaxprs import Equations, Literal, Var
from ...model import Trace
from ...recorder.traces import Traces
from ...runtime import tracers


@dataclass
class Source:
    """The arguments of one trace that a value depends on."""

    trace: Trace
    paths: list[str]
    is_direct: bool
    """Whether the value is that one argument itself."""


@dataclass
class Lineage:
    sources: list[Source] = field(default_factory=list)
    """The innermost trace first."""
    steps: list[int] = field(default_factory=list)
    """The positions of the equations that lead to the value, in the innermost trace."""


def lineage_of(value: Any, innermost: Scope | None, traces: Traces) -> Lineage:
    lineage, is_direct = Lineage(), True
    wanted = {innermost.variable_of(value)} - {None} if innermost else set()
    scope = innermost
    while scope is not None and wanted:
        traced = traces.traced(scope)
        if traced and traced.trace and traced.is_users and (equations := scope.equations()):
            steps, wanted = _ancestors(equations, wanted)
            is_direct &= all(_only_moves(equations.eqns[index]) for index in steps)
            if scope is innermost:
                lineage.steps = steps
            names = equations.names
            if scope.owns_jaxpr:
                names = dict(zip(equations.invars, traced.input_names or (), strict=False))
            if paths := [path for variable, path in names.items() if variable in wanted]:
                lineage.sources.append(Source(traced.trace, paths, is_direct and len(paths) == 1))
            if scope.owns_jaxpr:
                outer = [x for var, x in scope.closed_over().items() if var in wanted]
                wanted |= {*map(tracers.variable_of, outer), *map(traced.passed.get, paths)}
                wanted.discard(None)
        scope = scope.parent
    return lineage


def _ancestors(equations: Equations, wanted: set[Var]) -> tuple[list[int], set[Var]]:
    """The equations behind some variables, and the variables that those start from."""
    steps, wanted = [], set(wanted)
    for index, eqn in reversed([*enumerate(equations.eqns)]):
        if not wanted.isdisjoint(eqn.outvars):
            steps.append(index)
            wanted.difference_update(eqn.outvars)
            wanted.update(x for x in eqn.invars if not isinstance(x, Literal))
    return steps[::-1], wanted


def _only_moves(eqn: Any) -> bool:
    return eqn.primitive.name in ("copy", "device_put", "pvary")
