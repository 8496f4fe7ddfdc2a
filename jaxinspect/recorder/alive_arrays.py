"""Samples the arrays that the program keeps alive: after a few early calls, then ever more rarely.

A sample is taken by a watcher that then removes itself, so that other calls pay nothing.
"""

import gc
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress, pairwise, repeat
from operator import gt
from typing import Any, NamedTuple
from weakref import WeakSet

import jax

from .._jax import array_lib, shims
from ..graph.tensors import tensor_of
from ..hooks import active_traces
from ..hooks.events import handles, recording_ended
from ..hooks.executables import called_compiled
from ..hooks.shortcuts import Watcher
from ..model import Tensor
from ..model.memory import AliveArrays, AliveGroup
from ..pysource.references import reference_counts
from ..runtime.arrays import DEVICE_ARRAYS, has_failed
from ..runtime.devices import default_device
from .caches import Caches
from .call_buffer import CallBuffer
from .entries import RecordedOperation, RunEntry
from .held_calls import CallEntry
from .hits import ResolvedCall, resolved
from .inner_arrays import inner_arrays

_EARLY_CALLS = (4, 8, 16, 32)
_SPACING = 1.25
"""Each later sample waits for this many times the calls of the one before."""
_MOST_WATCHED = 16
_MOST_GROUPS = 40
_CONTAINERS = {list, tuple, dict, CallEntry, RunEntry, RecordedOperation}
_KEYS = DEVICE_ARRAYS - {array_lib.ArrayImpl}
"""An array of typed keys holds an array of integers, and JAX lists that one as alive."""
_FOLLOWED = _CONTAINERS | _KEYS

_LARGE_BYTES = 16 * 2**20
_recordings = WeakSet[CallBuffer]()
"""Earlier recordings keep arrays too."""


class _Sample(NamedTuple):
    calls: int
    counts: Counter[Tensor]


class AliveSampler:
    def __init__(self, caches: Caches, call_buffer: CallBuffer) -> None:
        self._caches, self._call_buffer = caches, call_buffer
        _recordings.add(call_buffer)
        self._samples: list[_Sample] = []
        self._last: _Sample | None = None
        self._watched: list[list[Watcher]] = []
        self._due: int | None = _EARLY_CALLS[0]
        """The number of calls at which to take the next sample. None until a checkpoint."""

    @handles(resolved)
    def on_resolved(self, callee: ResolvedCall) -> None:
        if callee.params and self._caches.trace_of(callee.params["jaxpr"]):
            self._stop_watching()
            self._watched = [*self._watched[1 - _MOST_WATCHED :], callee.hit.watchers]
            self._start_watching()

    @handles(called_compiled)
    def on_called_compiled(self, _compiled: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._watch(args, kwargs, result)

    def on_checkpoint(self) -> None:
        """The recorder is in the middle of its work, and holds arrays that cannot be counted."""
        if self._due is None and self._calls() >= _SPACING * self._samples[-1].calls:
            self._due = 0
            self._start_watching()

    @handles(recording_ended)
    def on_recording_ended(self, _: BaseException | None) -> None:
        self._stop_watching()
        self._watched = []
        if self._samples and self._calls() > self._samples[-1].calls:
            self._last = _Sample(self._calls(), self.held_now())

    def _start_watching(self) -> None:
        for watchers in self._watched if self._due is not None else ():
            watchers.append(self._watch)

    def _stop_watching(self) -> None:
        for watchers in self._watched:
            with suppress(ValueError):
                watchers.remove(self._watch)

    def _watch(self, _args: Any, _kwargs: Any, _result: Any) -> None:
        if self._due is None or (calls := self._calls()) < self._due or active_traces.current():
            return
        self._samples.append(_Sample(calls, self.held_now()))
        self._due = next((x for x in _EARLY_CALLS if x > calls), None)
        if self._due is None:
            self._stop_watching()

    def _calls(self) -> int:
        every = [*self._call_buffer.functions.series.values()]
        return sum(x.count for x in every if x.functions) + self._call_buffer.tiny.pending_calls()

    def held_now(self) -> Counter[Tensor]:
        """How many arrays of each type something other than a recording refers to."""
        ours = _references_from([x for each in [*_recordings] for x in _holdings(each)])
        arrays = jax.live_arrays(default_device().platform)
        is_held = map(gt, reference_counts(arrays), map(ours.get, map(id, arrays), repeat(0)))
        held = [*compress(arrays, is_held)]
        inner = inner_arrays(arrays, ours)
        types = Counter[Any]()
        for aval, count in Counter([x.aval for x in held if id(x) not in inner]).items():
            types[aval.shape, aval.dtype] += count
        tensors = {x: tensor_of(jax.core.ShapedArray(*x)) for x in types}
        if large := {x for x in types if tensors[x].nbytes >= _LARGE_BYTES}:
            types -= Counter(
                key
                for x in held
                if (key := (x.shape, x.dtype)) in large and x.is_ready() and has_failed(x)
            )
        return Counter({tensors[x]: count for x, count in types.items()})

    def report(self) -> list[AliveArrays]:
        """Empty if there are too few samples to show a trend."""
        samples = [*self._samples]
        if len(samples) + bool(self._last) < 2:
            return []
        shown = samples + ([self._last] if self._last else [])
        calls, results = [x.calls for x in shown], self._results_by_type()
        groups = []
        for tensor in {x: None for sample in shown for x in sample.counts}:
            counts = [x.counts[tensor] for x in shown]
            # By the end, the function that held them may have returned.
            is_dropped = self._last and counts[-1] <= counts[-2]
            growth = _growth(calls, counts[:-1] if is_dropped else counts) * tensor.nbytes
            groups.append(AliveGroup(tensor, counts, growth, results.get(str(tensor), "")))
        groups.sort(key=lambda x: (-x.growth, -max(x.counts) * x.type.nbytes))
        totals = [sum(n * x.nbytes for x, n in sample.counts.items()) for sample in shown]
        return [AliveArrays(calls, totals, groups[:_MOST_GROUPS])]

    def _results_by_type(self) -> dict[str, str]:
        found: dict[str, str] = {}
        every = sorted(self._call_buffer.functions.series.values(), key=lambda x: -x.count)
        for trace in (x.functions[-1].trace for x in every[:_MOST_WATCHED] if x.functions):
            body = trace.graph.body if trace.graph else None
            for value, path in zip(body.outputs, body.output_names, strict=False) if body else ():
                found.setdefault(str(value.type), f"{path or 'a result'} of {trace.name}")
        return found


def _holdings(buffer: CallBuffer) -> list[Any]:
    """The containers in which a recording keeps arrays."""
    runs = {id(x): x for x in (*buffer.window.everything(), *buffer.window.open)}
    return [*runs.values(), buffer.tiny.pending, buffer.tiny.sent, buffer.log._waiting]


def _growth(calls: Sequence[int], counts: Sequence[int]) -> float:
    """Arrays for each call, if the count never falls, rises twice, and is still rising."""
    rises = [after - before for before, after in pairwise(counts)]
    if sum(x > 0 for x in rises) < 2 or min(rises) < 0 or not any(rises[-2:]):
        return 0.0
    return (counts[-1] - counts[0]) / (calls[len(counts) - 1] - calls[0])


def _references_from(roots: list[Any]) -> Counter[int]:
    """By `id`, the references to each object from containers that `roots` lead to."""
    references: Counter[int] = Counter()
    keys = _follow(roots, references)
    for key, count in zip(keys, reference_counts(keys), strict=True):
        references[id(shims.data_of(key))] += count <= references[id(key)]
    return references


def _follow(level: list[Any], references: Counter[int]) -> list[Any]:
    """Count the references from these containers and those within. Returns the keys among them."""
    keys = []
    while level:
        found = gc.get_referents(*level)
        followed = compress(found, map(_FOLLOWED.__contains__, map(type, found)))
        fresh = {id(x): x for x in followed if id(x) not in references}.values()
        references.update(map(id, found))
        level = [x for x in fresh if type(x) in _CONTAINERS]
        keys += [x for x in fresh if type(x) in _KEYS]
    return keys
