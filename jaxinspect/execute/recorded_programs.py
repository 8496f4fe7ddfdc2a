"""Turns a recorded function back into a `Staged` one, for `Recording.program`."""

import numbers
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ..graph.tensors import tensor_of_value
from ..jaxpr import jaxprs
from ..model import Log, Trace
from ..pysource.functions import Invocation
from ..pysource.sites import at_user
from ..recorder.entries import RunEntry, Series, is_deleted
from ..recorder.templates import Repacking, Template, stand_in
from ..render import units
from ..render.progress import shown_progress
from ..transforms.staging import Signature, Staged, signature_of, stage
from .runs import NotReplayableError, Run, Runs


@dataclass(frozen=True)
class _RecordedSignature(Signature):
    """The signature of a recorded call.

    A library's jit repacks the user's arguments, so only their arrays can be matched.
    """

    repacking: Repacking | None = None

    def users_arguments(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.repacking.arguments if self.repacking else self.rebuild)(arrays)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            return super().flatten(args, kwargs)
        except TypeError:
            arrays = self.repacking.arrays(args, kwargs) if self.repacking else None
            if arrays is None:
                arrays = [x for x in jax.tree.leaves((args, kwargs)) if hasattr(x, "shape")]
            wanted = [(x.shape, x.dtype) for x in self.arguments.values()]
            if [x and (x.shape, x.dtype) for x in map(tensor_of_value, arrays)] != wanted:
                raise
            return arrays


def traces_named(log: Log, wanted: Trace | str) -> list[Trace]:
    named = [x for x in log.traces if x is wanted or x.name == wanted]
    if not named:
        names = ", ".join(dict.fromkeys(repr(trace.name) for trace in log.traces))
        remedy = f"Choose among {names}." if names else "Record a call of jit, grad or the like."
        raise ValueError(f"{at_user()}This recording has no function {wanted!r}. {remedy}")
    return named


def main_runs(runs: Runs, named: Sequence[Trace]) -> tuple[Trace, Series] | None:
    """Among functions with one name, the trace and calls of the one that ran most."""
    found = [(trace, series) for trace in reversed(named) if (series := runs.series_of(trace))]
    return max(found, key=lambda x: x[1].count, default=None)


def stage_recorded(
    log: Log, runs: Runs | None, wanted: Trace | str, step: int | None
) -> tuple[Staged, RunEntry | None, Trace]:
    """The staged function, its call if that can be replayed, and its trace."""
    named = traces_named(log, wanted)
    if runs is None:
        raise NotReplayableError(named[0].name, "this recording was loaded from a file")
    if step is not None:
        return _stage_step(runs, named, step)
    at_fault = [x.trace for x in log.findings if x.trace in named and x.step is not None]
    known = sorted(named, key=lambda x: (x not in at_fault[:1], x.depth, -x.id))
    for trace in (x for x in known if x in runs.templates or runs.series_of(x)):
        try:
            entry = runs.entry_of(trace)
        except NotReplayableError:
            entry = None
        if staged := _staged_for(runs, trace, entry):
            return staged, entry, trace
    raise _no_program(named[-1])


def _stage_step(runs: Runs, named: Sequence[Trace], step: int) -> tuple[Staged, RunEntry, Trace]:
    if isinstance(step, bool) or not isinstance(step, numbers.Integral):
        raise TypeError(f"{at_user()}step is {step!r:.80}. Pass the number of a call, from 0.")
    if (found := main_runs(runs, named)) is None:
        runs.entry_of(named[-1])  # It says why.
        raise _no_program(named[-1])
    trace, series = found
    if not -series.count <= step < series.count:
        raise IndexError(
            f"{at_user()}step is {step:,}, but `{trace.name}` ran "
            f"{units.count(series.count, 'time')}. Pass a step from 0 to {series.count - 1:,}."
        )
    entry = runs.entry_of(trace, int(step) % series.count)
    trace = entry.function.trace if entry.function else trace
    if staged := _staged_for(runs, trace, entry):
        return staged, entry, trace
    raise _no_program(trace)


def _no_program(trace: Trace) -> NotReplayableError:
    if trace.error:
        return NotReplayableError(trace.name, "it raised an error while it was traced")
    whole = f"it is only a part of `{trace.parent.name}`" if trace.parent else None
    return NotReplayableError(trace.name, whole or f"a {trace.kind} keeps no program of its own")


def _staged_for(runs: Runs, trace: Trace, entry: RunEntry | None) -> Staged | None:
    jaxpr = entry.operations[0].params["jaxpr"] if entry and entry.is_call else None
    template = runs.templates.get(trace)
    return (template and _staged(trace, template, jaxpr)) or (jaxpr and _flat(trace, jaxpr))


def _flat(trace: Trace, jaxpr: Any) -> Staged:
    """Stage a loop that ran outside jit, whose arguments and results are flat arrays."""
    shapes = tuple(map(jaxprs.struct_of, jaxpr.in_avals))
    signature, _ = signature_of(Invocation(stand_in(trace.name, None)), shapes, {})
    recorded = _RecordedSignature(signature.call, signature.tree, signature.leaves)
    return Staged(trace.name, jaxpr, recorded, jax.tree.structure((0,) * len(jaxpr.out_avals)))


def _staged(trace: Trace, template: Template, jaxpr: Any) -> Staged | None:
    subject, (args, kwargs) = jaxpr or template.subject(), template.arguments()
    if subject is None:
        return None
    if template.out_tree is None:  # JAX made no jaxpr of the function alone.
        return stage(subject, args, kwargs)
    signature, arrays = signature_of(template.call, args, kwargs)
    if len(arrays) != len(jaxprs.open_jaxpr(subject).invars):  # It closes over tracers.
        return None
    recorded = _RecordedSignature(
        signature.call, signature.tree, signature.leaves, signature.classes, template.repacking
    )
    return Staged(trace.name, subject, recorded, template.out_tree)


class RecordedCall:
    """The arrays of one call. A replay makes them when they are first needed, and again if lost."""

    def __init__(self, runs: Runs, entry: RunEntry, staged: Staged) -> None:
        self._runs, self._entry, self._staged = runs, entry, staged
        self._run: Run | None = None
        self.answers = runs.answers_in(entry)

    def run(self) -> Run:
        if self._run is None or any(map(is_deleted, self._inputs(self._run))):
            with shown_progress() as progress:
                self._run = self._runs.restored(self._entry, progress)
            if self._run.caveat:
                warnings.warn(self._run.caveat, RuntimeWarning, stacklevel=4)
        return self._run

    def inputs(self) -> list[Any]:
        return self._inputs(self.run())

    def _inputs(self, run: Run) -> list[Any]:
        if run.names is None:
            return list(run.inputs)
        pairs = zip(self._staged.input_paths, shapes_of(self._staged), strict=True)
        return [run.arguments.get(path, shape) for path, shape in pairs]


def shapes_of(staged: Staged) -> list[Any]:
    return [jaxprs.struct_of(aval) for aval in staged.jaxpr.in_avals]
