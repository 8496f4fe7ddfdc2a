"""Copies of an array drift apart between devices, as when a gradient is never averaged.

Dataflow says where that can happen, and a replay of the first calls shows whether it does.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...execute import allowance
from ...execute.runs import NotReplayableError
from ...hooks.replaying import replaying
from ...jaxpr.mesh_axes import is_named
from ...model import Finding, Graph
from ...model.findings import Severity
from ...model.progress import Progress
from ...recorder.entries import RecordedFunction, RunEntry, Series, SharedOperation, strong
from ...replay.plans import OutOfReachError
from ...runtime.arrays import is_inexact, numbers_of
from ..check import Check, Outcome, Unchecked
from ..key_reuse.uses import is_key_like
from ..lost_update.reports import argument_names
from ..lost_update.states import Updates
from ..programs import has_backward
from ..sentences import joined, quoted
from .placement import KIND
from .variation import Variation, variations_in

_FIRST_CALLS = 3
"""The very first may only warm up, with one batch for all devices."""
_ROUNDINGS = 8
_MOST_FOLLOWED = 10_000
"""Of a function's calls, in search of one before which the replicas were averaged."""


class Drifts(Check):
    kind = KIND

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        seen, reported = Counter[RecordedFunction | None](), set[Series]()
        variations, missed = dict[RecordedFunction | None, list[Variation]](), 0
        lines = {x.location for x in self.log.traces if x.kind in ("grad", "vjp")}
        for entry in (x for x in self.runs.steps.kept if x.is_call and x.operations):
            seen[entry.function] += 1
            if seen[entry.function] > _FIRST_CALLS or entry.series in reported:
                continue
            if entry.function not in variations:
                found = variations_in(entry.operations[0].params["jaxpr"], self.sites, lines)
                variations[entry.function] = sorted(found, key=lambda x: not x.has_gradient)
            try:
                drifts = (self._drift(x, entry, progress) for x in variations[entry.function])
                if finding := next(filter(None, drifts), None):
                    reported.add(entry.series)
                    yield replace(finding, trace=entry.trace, step=entry.number)
            except (NotReplayableError, OutOfReachError):
                missed += 1
        yield Unchecked("the replicas in", missed)

    def _drift(self, variation: Variation, entry: RunEntry, progress: Progress) -> Finding | None:
        trace, is_shared = entry.trace, isinstance(entry.operations[0], SharedOperation)
        if not (trace and trace.graph) or is_shared or allowance.is_spent():
            raise OutOfReachError("its shards cannot be compared")
        progress(f"Comparing the devices of {trace.name}", None)
        judge = self._of_stacks if variation.is_stacked else self._of_copies
        return judge(variation, entry, trace.graph, progress)

    def _of_copies(
        self, variation: Variation, entry: RunEntry, graph: Graph, progress: Progress
    ) -> Finding | None:
        results = self.runs.steps.with_results(entry, progress).results()
        with replaying(entry.context):
            differing = [n for n, x in enumerate(results) if _has_unequal_copies(x)]
        if not differing:
            return None
        names = quoted([graph.body.output_names[n] for n in differing], 2)
        fact = (
            f"JAX takes {names} to be the same on every device, without a check, but the copies "
            "differ. Whoever reads one gets the first device's."
        )
        if variation.has_gradient:
            return _unaveraged(variation, "warning", fact)
        # Such as a loss that is only logged, or statistics that each device keeps for itself.
        is_aside = has_backward(entry.operations[0].params["jaxpr"])
        remedy = (
            f"Combine it with `lax.psum` or `lax.pmean` over {variation.axis!r}, or name that axis "
            "in `out_specs`."
        )
        severity: Severity = "note" if is_aside else "warning"
        title = "A replicated result differs between devices"
        at = variation.location or entry.location
        return Finding(KIND, severity, at, title, fact, remedy, cause="unequal-copies")

    def _of_stacks(
        self, variation: Variation, entry: RunEntry, graph: Graph, progress: Progress
    ) -> Finding | None:
        versions = Updates(entry.operations[0].params["jaxpr"], self.sites).results
        trained = {n: min(x.of) for n, x in enumerate(versions) if x.has_gradient and x.of}
        if not (trained and self._goes_on_unchanged(entry, trained)):
            return None
        args = self.runs.whole(entry, progress).operations[0].args
        with replaying(entry.context):
            if not _are_replicas_with_own_data([*map(strong, args)], {*trained.values()}):
                return None
        del args
        results = self.runs.steps.with_results(entry, progress).results()
        with replaying(entry.context):
            apart = {old for n, old in trained.items() if not _are_equal(_rows(results[n]))}
        if not apart:
            return None
        fact = (
            f"The devices start step {entry.number} with the same {argument_names(graph, apart)} "
            "and end it with different ones, and nothing averages them before the next step."
        )
        # Separate trials from one start look just the same, but have nothing to combine.
        return _unaveraged(variation, "warning" if variation.communicates else "note", fact)

    def _goes_on_unchanged(self, entry: RunEntry, trained: dict[int, int]) -> bool:
        """Whether each later call gets what the last returned. Local SGD averages it at times."""
        steps = self.runs.steps
        numbers, indices = steps.indices(entry.series)
        later = indices[numbers >= entry.number][:_MOST_FOLLOWED].tolist()
        return len(later) >= _FIRST_CALLS and all(
            {x for n, x in enumerate(before.results) if n in trained} <= {*after.arguments}
            for before, after in pairwise(map(steps.log.as_pure, later))
        )


def _unaveraged(variation: Variation, severity: Severity, fact: str) -> Finding:
    message = joined("Each device applies the gradient of its own part of the batch alone.", fact)
    axis = variation.axis if is_named(variation.axis) else "devices"
    remedy = f"Average the gradient before it is used: `grads = jax.lax.pmean(grads, {axis!r})`."
    if axis != variation.axis:
        remedy += f" Pass `axis_name={axis!r}` to `pmap`."
    if severity == "note":
        remedy += " If the devices train separate models, all is well."
    title = "The gradient is not averaged over the devices"
    return Finding(KIND, severity, variation.location, title, message, remedy, cause="unaveraged")


def _are_replicas_with_own_data(args: Sequence[Any], state: set[int]) -> bool:
    """Zeros are equal on all devices even if split. What is shaped like the data belongs to it."""
    if not all(_are_equal(_rows(args[n])) for n in state):
        return False
    count = len(args[min(state)])
    others = (x for n, x in enumerate(args) if n not in state and np.ndim(x) > 1)
    stacks = (x for x in others if len(x) == count and not is_key_like(x))
    shapes = {x.shape for x in stacks if not _are_equal(_rows(x))}
    shared = (args[n] for n in state if np.shape(args[n]) not in shapes)
    return bool(shapes) and any(len(np.unique(next(_rows(x)))) > 1 for x in shared)


def _rows(array: Any) -> Iterator[np.ndarray]:
    return iter(np.atleast_1d(np.asarray(array)))


def _has_unequal_copies(array: Any) -> bool:
    by_block: dict[str, list[Any]] = {}
    for shard in getattr(numbers_of(array), "addressable_shards", ()):
        by_block.setdefault(str(shard.index), []).append(shard.data)
    return not all(_are_equal(map(np.asarray, copies)) for copies in by_block.values())


def _are_equal(blocks: Iterable[np.ndarray]) -> bool:
    return all(_is_close(x, y) for x, y in pairwise(blocks))


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    """In a sum that is passed round a ring, each device adds in an order of its own."""
    if not (one.size and is_inexact(one.dtype)):
        return np.array_equal(one, other)
    with np.errstate(all="ignore"):
        return not abs(one - other).max() > _ROUNDINGS * jnp.finfo(one.dtype).eps * abs(one).max()
