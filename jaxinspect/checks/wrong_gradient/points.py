"""The operands at which a rule is tried: those of the run, or else random ones."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...execute.frames import UnavailableError, descend
from ...execute.runs import NotReplayableError, Run, Runs
from ...execute.shards import DebuggerFrame
from ...hooks.rules import OperandSource
from ...jaxpr.jaxprs import Var
from ...jaxpr.paths import EqnPath, eqn_paths_to
from ...model.primitives import TRANSPARENT
from ...model.progress import Progress
from ...recorder.entries import RunEntry, is_deleted
from ...runtime.arrays import is_key
from .programs import OperandValues

_SHARES = (0.0, 1.0, 0.5)
"""How far through the runs, loop steps, shards and batch each point lies."""
_EARLY = 3
"""A replay reaches this call quickly, and by then the layers that start at zero have moved."""
_Holder = tuple[Run, dict[Var, EqnPath]]
"""A run, and in it an equation that reads each operand."""


class RealPoints:
    def __init__(self, runs: Runs, progress: Progress) -> None:
        self._runs, self._progress = runs, progress
        self._restored: tuple[RunEntry, Run] | None = None
        """Only the latest, as it may hold a whole state."""

    @cached_property
    def _kept(self) -> list[tuple[RunEntry, Run]]:
        return [(x, self._runs.run_of(x)) for x in self._runs.steps.kept if x.operations]

    def of(self, sources: dict[Var, OperandSource]) -> Iterator[OperandValues]:
        """Yield recorded operand values. A point omits those that are no longer available."""
        staged = {var: source for var, source in sources.items() if source.var is not None}
        holders = self._holders(staged) if staged else []
        is_batched = any(source.lane_axes for source in sources.values())
        for share in _SHARES if holders or is_batched else _SHARES[:1]:
            arrays = {var: x.array for var, x in sources.items() if x.array is not None}
            if holders:
                run, eqn_paths = holders[round(share * (len(holders) - 1))]
                with suppress(NotReplayableError, UnavailableError):
                    arrays |= _replayed(run, eqn_paths, staged, share)
            yield {
                var: _batch_element(array, sources[var].lane_axes, share)
                for var, array in arrays.items()
                if not is_deleted(array)
            }

    def _holders(self, staged: dict[Var, OperandSource]) -> list[_Holder]:
        """Those that still have their inputs, or else an early one, by a replay."""
        known: dict[int, dict[Var, EqnPath]] = {}
        for _, run in self._kept:
            if id(run.jaxpr) not in known:
                known[id(run.jaxpr)] = _readers(run, staged)
        found = [(entry, run) for entry, run in self._kept if known[id(run.jaxpr)]]
        if whole := [(run, known[id(run.jaxpr)]) for _, run in found if not run.obstacle]:
            return whole
        for entry, _ in [x for x in found if x[0].number <= _EARLY][-1:] or found[:1]:
            with suppress(NotReplayableError):
                if not (self._restored and self._restored[0] is entry):
                    self._restored = entry, self._runs.restored(entry, self._progress)
                return [(self._restored[1], _readers(self._restored[1], staged))]
        return []


def trial_points(variables: Sequence[Var], known: OperandValues) -> Iterator[OperandValues]:
    """Yield random values for the unknown operands: positive ones, then of both signs."""
    random = np.random.default_rng(0)

    def fill(aval: Any, low: float, high: float) -> Any:
        if jnp.issubdtype(aval.dtype, jnp.floating):
            return random.uniform(low, high, aval.shape)
        return jnp.zeros(aval.shape, aval.dtype)

    for low, high in ((0.1, 0.9), (-2.0, 2.0)):
        yield {var: known[var] if var in known else fill(var.aval, low, high) for var in variables}


def _readers(run: Run, staged: dict[Var, OperandSource]) -> dict[Var, EqnPath]:
    return {
        var: eqn_path
        for var, source in staged.items()
        for eqn_path in islice(eqn_paths_to(run.jaxpr, _reads(source), through=TRANSPARENT), 1)
    }


def _reads(source: OperandSource) -> Any:
    return lambda eqn: source.position_in(eqn) is not None


def _replayed(
    run: Run, eqn_paths: dict[Var, EqnPath], staged: dict[Var, OperandSource], share: float
) -> OperandValues:
    top, point = run.frame(DebuggerFrame), {}
    for var, eqn_path in eqn_paths.items():
        if found := descend(top, eqn_path, lambda _, steps: round(share * (steps - 1))):
            frame, node = found
            position = staged[var].position_in(frame.equation(node))
            of_all_shards = frame.value(node.inputs[position or 0])
            point[var] = _batch_element(of_all_shards, range(len(frame.shard_axes)), share)
    return point


def _batch_element(array: Any, axes: Sequence[int], share: float) -> Any:
    array = array if is_key(array) else np.asarray(array)
    for axis in reversed(axes):
        array = array[(slice(None),) * axis + (round(share * (array.shape[axis] - 1)),)]
    return array
