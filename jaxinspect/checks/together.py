"""Finds the line behind a NaN in a call that spans several processes.

All ranks replay up to the call that made it, and gather its arguments. Each then diagnoses that one
call on a device of its own, so the search itself has no collective.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax

from ..capture.footprints import nbytes
from ..execute.runs import Run, Runs
from ..model import Finding
from ..model.progress import Progress
from ..recorder.entries import RunEntry, Series
from ..render import units
from ..replay.plans import LoggedOperation, OutOfReachError
from ..replay.steps import Steps
from ..replay.together import JointReplay, gathered
from ..runtime.devices import no_mesh
from ..runtime.ranks import AloneError, Meeting
from ..transforms.single_device import shard_map_to_vmap
from .expansions import RecordedNodes
from .locations import locate
from .nonfinite.shards import has_nan
from .sentences import joined

MOST_GATHERED = 4 * 2**30
_MOST_HOPS = 8
"""From a call back to the one that made its bad argument."""
BLOCKED = "its device still waits in a call that other ranks share"
UNBLOCK = "Have every rank make that call, and wait for its result before the recording ends."
_ROOT_CAUSES = ("nonfinite", "out-of-bounds")


class JointDiagnosis:
    """Every rank must call `meet` and then `explain`. Both raise `AloneError` on all or on none."""

    def __init__(self, runs: Runs, progress: Progress) -> None:
        self._runs, self._progress, self._meeting = runs, progress, Meeting()
        self._series: list[Series] = []
        """Those of the shared functions, in an order that all ranks have."""

    def meet(self) -> None:
        """Wait for all ranks, and then for their last calls, which is safe only if they match."""
        call_buffer = self._runs.call_buffer
        self._progress("Waiting for the other ranks", None)
        counts = self._meeting.exchange("calls", call_buffer.log.shared_count)
        if len(set(counts)) > 1:
            raise AloneError("the ranks made different numbers of calls on arrays that they share")
        call_buffer.window.wait_for_all()
        shared = [*call_buffer.process.shared]
        functions = (x for y in call_buffer.functions.series.values() for x in y.functions)
        by_kernel = {x.kernel: x.series for x in functions}
        self._series = [*dict.fromkeys(by_kernel[x] for x in shared if x in by_kernel)]

    def explain(
        self, seen: Sequence[Finding], diagnose: Callable[[Run], list[Finding]]
    ) -> list[Finding]:
        """Return the root causes of the first bad result that any rank has `seen`."""
        offers = self._meeting.exchange(
            "findings",
            [
                (x.step, self._series.index(series), x.count, x.is_lower_bound)
                for x in seen
                if x.trace and x.step is not None
                if (series := self._runs.series_of(x.trace)) in self._series
            ],
        )
        if not any(offers):
            return []
        step, number, count, is_lower_bound = min(x for offer in offers for x in offer)
        with self._runs.frozen() as steps:
            try:
                entry, arguments = self._first_bad_call(steps, steps.at(self._series[number], step))
            except OutOfReachError as error:
                raise AloneError(f"that step is out of reach, because {error}") from None
        with no_mesh(), jax.default_device(jax.local_devices()[0]):
            run = self._on_one_device(entry, arguments)
            found = [x for x in diagnose(run) if x.kind in _ROOT_CAUSES]
        found = [_for_recorded_call(x, run, self._runs.run_of(entry)) for x in found]
        return [replace(x, count=count, is_lower_bound=is_lower_bound) for x in found]

    def _first_bad_call(self, steps: Steps, entry: RunEntry) -> tuple[RunEntry, list[object]]:
        """Follow a NaN back through the arguments of calls. Returns the last call's, gathered."""
        replay = JointReplay(steps, self._meeting, self._progress)
        for hops_left in reversed(range(_MOST_HOPS)):
            call = _logged(steps, entry)
            size = sum(map(nbytes, entry.operations[0].params["jaxpr"].in_avals))
            if size > MOST_GATHERED:
                sizes = units.size(size), units.size(MOST_GATHERED)
                raise AloneError(
                    "its arguments take {}, and at most {} are gathered".format(*sizes)
                )
            arguments = replay.values(call, call.arguments)
            bad = self._meeting.exchange(
                "arguments", [n for n, x in enumerate(arguments) if has_nan(x)]
            )
            makers = (_maker(steps, call.arguments[n]) for n in sorted(set().union(*bad)))
            if not (hops_left and (maker := next(filter(None, makers), None))):
                break
            arguments.clear()
            entry = self._beginning(steps, replay, *maker)
        self._meeting.exchange(f"gather step {entry.number}")
        return entry, [*map(gathered, arguments)]

    def _beginning(
        self, steps: Steps, replay: JointReplay, entry: RunEntry, position: int
    ) -> RunEntry:
        """The first of the calls up to `entry` in which a result has a NaN. It is mostly near."""

        def is_bad(step: int) -> bool:
            call = _logged(steps, steps.at(entry.series, step))
            [result] = replay.values(call, [call.results[position]])
            return any(self._meeting.exchange("result", has_nan(result)))

        bad, stride = entry.number, 1
        while bad - stride >= 0 and is_bad(bad - stride):
            bad, stride = bad - stride, stride * 4
        unknown = range(max(bad - stride + 1, 0), bad)
        return steps.at(entry.series, unknown.start + bisect.bisect(unknown, False, key=is_bad))

    def _on_one_device(self, entry: RunEntry, arguments: list[object]) -> Run:
        assert entry.trace
        jaxpr = shard_map_to_vmap(entry.operations[0].params["jaxpr"])
        if jaxpr is None:
            raise AloneError(f"`{entry.trace.name}` cannot be evaluated on one device")
        run = Run(entry.trace.name, jaxpr, arguments, location=entry.location)
        run.context = replace(entry.context, mesh=None)
        run.answers = self._runs.answers_in(entry)
        if own := entry.trace.graph:  # The jaxpr alone has only a library's flat numbering.
            run.graph.body.output_names = own.body.output_names
        return run


def _logged(steps: Steps, entry: RunEntry) -> LoggedOperation:
    if not entry.is_call or entry.index is None:
        raise OutOfReachError("it is no call of a jitted function")
    return steps.log.operation(entry.index)


def _maker(steps: Steps, value: int) -> tuple[RunEntry, int] | None:
    """The shared call of a user's function that returned a value, and the result's position."""
    maker = steps.log.maker_of(value)
    entry = steps.call_at(maker) if maker and maker.kernel.is_shared else None
    return (entry, maker.results.index(value)) if entry and maker else None


def _for_recorded_call(finding: Finding, plain: Run, recorded: Run) -> Finding:
    """Move a finding from the graph for one device to that of the call's own trace."""
    trace, step = recorded.trace, recorded.number
    assert trace
    moved = replace(finding, trace=trace, step=step, node=None, path=(), loop_steps={})
    moved.message = joined(finding.message, f"That is at step {step:,} of `{trace.name}`.")
    if finding.node is not None and trace.graph is recorded.graph:
        node = plain.graph.nodes[finding.node]
        if twin := RecordedNodes(recorded).twin_of(node, plain):
            moved.node = twin.id
            locate(moved, twin)
    return moved


def why_not(finding: Finding, error: AloneError) -> Finding:
    return Finding(
        finding.kind,
        "note",
        finding.location,
        "The ranks could not look for its line together",
        f"That call's arrays lie on several ranks, and a replay needs all of them. But {error}.",
        "Run the same step in one process, or keep the job alive on all ranks until it ends.",
        cause="not-replayable",
    )


def blocked_note() -> Finding:
    message = f"This rank left out the checks that need a replay, because {BLOCKED}."
    return Finding(
        "replay", "note", None, "Nothing was replayed", message, UNBLOCK, cause="device-blocked"
    )
