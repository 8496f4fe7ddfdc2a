"""The operands at which a rule is tried: the real ones wherever a run still has them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...execute.frames import UnavailableError
from ...execute.routes import Route, descend, routes_to
from ...execute.runs import NotReplayableError, Run
from ...hooks.rules import Source
from ...jaxpr.jaxprs import Var
from ...recorder.entries import is_deleted
from ...runtime.keys import is_key
from .pieces import Point

_SHARES = (0.0, 1.0, 0.5)
"""How far along the runs, a loop's steps and the lanes each point lies."""


def real_points(sources: dict[Var, Source], runs: Sequence[Run]) -> Iterator[Point]:
    """A point lacks the operands that cannot be had."""
    staged = {var: source for var, source in sources.items() if source.var is not None}
    holders = _holders(staged, runs) if staged else []
    has_lanes = any(source.lane_axes for source in sources.values())
    for share in _SHARES if holders or has_lanes else _SHARES[:1]:
        arrays = {var: x.array for var, x in sources.items() if x.array is not None}
        if holders:
            run, routes = holders[round(share * (len(holders) - 1))]
            with suppress(NotReplayableError, UnavailableError):
                arrays |= _replayed(run, routes, staged, share)
        yield {
            var: _lane(array, sources[var].lane_axes, share)
            for var, array in arrays.items()
            if not is_deleted(array)
        }


def trial_points(variables: Sequence[Var], known: Point) -> Iterator[Point]:
    """Made-up values for the operands that are not known: positive ones, then of both signs."""
    random = np.random.default_rng(0)

    def fill(aval: Any, low: float, high: float) -> Any:
        if jnp.issubdtype(aval.dtype, jnp.floating):
            return random.uniform(low, high, aval.shape)
        return jnp.zeros(aval.shape, aval.dtype)

    for low, high in ((0.1, 0.9), (-2.0, 2.0)):
        yield {var: known[var] if var in known else fill(var.aval, low, high) for var in variables}


def _holders(staged: dict[Var, Source], runs: Sequence[Run]) -> list[tuple[Run, dict[Var, Route]]]:
    known: dict[int, dict[Var, Route]] = {}
    for run in runs:
        if id(run.jaxpr) not in known:
            known[id(run.jaxpr)] = {
                var: route
                for var, source in staged.items()
                for route in islice(routes_to(run.jaxpr, _reads(source)), 1)
            }
    return [(x, known[id(x.jaxpr)]) for x in runs if known[id(x.jaxpr)] and not x.obstacle]


def _reads(source: Source) -> Any:
    return lambda eqn: source.position_in(eqn) is not None


def _replayed(run: Run, routes: dict[Var, Route], staged: dict[Var, Source], share: float) -> Point:
    top, point = run.frame(), {}
    for var, route in routes.items():
        if found := descend(top, route, lambda _, steps: round(share * (steps - 1))):
            frame, node = found
            position = staged[var].position_in(frame.equation(node))
            point[var] = frame.value(node.inputs[position or 0])
    return point


def _lane(array: Any, axes: Sequence[int], share: float) -> Any:
    array = array if is_key(array) else np.asarray(array)
    for axis in reversed(axes):
        array = array[(slice(None),) * axis + (round(share * (array.shape[axis] - 1)),)]
    return array
