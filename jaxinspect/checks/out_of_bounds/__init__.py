"""An index that JAX silently clamps, fills or drops."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...execute.frames import Frame, UnavailableError, descend
from ...execute.masks import may_be_unselected
from ...execute.runs import NotReplayableError
from ...execute.taps import Reading, Tap, Taps
from ...hooks.replaying import replaying
from ...hooks.tags import is_batched
from ...jaxpr.paths import EqnPath
from ...model import Finding, Location, Node
from ...model.progress import Progress, silent
from ...recorder.entries import RecordedOperation, RunEntry, Series
from ..check import Check, Outcome
from ..locations import EqnFrames, eqn_path_within, locate, loop_steps_of
from .accesses import IndexingCall, IndexingOp, OutOfBoundsIndex, describe, is_access, remedy
from .intent import is_masked, is_place_in_a_queue, is_sentinel, may_be_masked
from .shards import Unsharded, as_recorded, frame_of, without_shards

_EXAMINED = 3
"""After this many harmless bad indices on one line, the rest are assumed harmless."""
_CANDIDATES = 8
_MAYBE_A_CAPACITY = "The index is a running count, so this may be a capacity that is meant."
_MAYBE_SOONER = " Not all earlier calls were checked, so it may have begun sooner."


class OutOfBounds(Check):
    kind = "out-of-bounds"

    def findings(self) -> Iterator[Outcome]:
        """Without a replay, only operations outside jit can be read, and masks not ruled out."""
        taps = Taps(is_access, may_compile=False)
        return self.with_coverage("indices", taps, self._search(taps, silent, may_replay=False))

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        taps = Taps(is_access, may_compile=True)
        yield from self.with_coverage(
            "indices", taps, self._search(taps, progress, may_replay=True)
        )
        yield from self.unread_note("indices", taps)

    def _search(self, taps: Taps, progress: Progress, may_replay: bool) -> list[Finding]:
        found: dict[Hashable, Finding] = {}
        harmless: Counter[Hashable] = Counter()
        checked: Counter[Series] = Counter()
        chosen: dict[Hashable, list[Tap]] = {}
        entries = (
            self.runs.with_small_inputs(taps, progress) if may_replay else self.runs.steps.kept
        )
        plain = without_shards(entries, taps.incomplete) if may_replay else entries
        for number, entry in enumerate(plain):
            progress("Checking indices", number / len(entries))
            skipped = entry.number - checked[entry.series] if entry.trace else 0
            checked[entry.series] += 1
            for operation in entry.operations:
                key = id(operation.params), id(operation.source)
                if key not in chosen:
                    chosen[key] = self._taps(taps.eqn_paths(operation))
                for reading in taps.read(operation, chosen[key], entry.context):
                    if not (bad_indices := self._bad_indices(reading)):
                        continue
                    eqn_path = reading.tap.eqn_path
                    at = EqnFrames.along(eqn_path, self.sites).location or entry.location
                    place = at, eqn_path[-1].eqn.primitive.name
                    if place in found:
                        found[place].count += 1
                    elif at and harmless[place] < _EXAMINED:
                        finding = self._examine(
                            entry, operation, eqn_path, bad_indices, at, may_replay
                        )
                        if finding:
                            found[place] = finding
                            finding.message += _MAYBE_SOONER if skipped > 0 else ""
                        harmless[place] += finding is None
        return [*found.values()]

    def _taps(self, eqn_paths: list[EqnPath]) -> list[Tap]:
        """Tap the user's indexing. Outside jit tap all of it, which is cheaper than choosing."""
        eqn_paths = [
            x
            for x in eqn_paths
            if len(x) == 1 or IndexingCall.of(x, EqnFrames.along(x, self.sites))
        ]
        return [
            tap for eqn_path in eqn_paths if (tap := IndexingOp.of(eqn_path[-1].eqn).tap(eqn_path))
        ]

    def _bad_indices(self, reading: Reading) -> list[OutOfBoundsIndex]:
        """Return a bad index from the first and the last loop step that has any."""
        eqn_path = reading.tap.eqn_path
        access = IndexingOp.of(eqn_path[-1].eqn)
        least, greatest = reading.values[..., 0, :], reading.values[..., 1, :]
        is_over, ran = greatest > access.limits, reading.ran[..., None]
        if not ((is_over | (least < 0)) & ran).any():
            return []
        if not (request := IndexingCall.of(eqn_path, EqnFrames.along(eqn_path, self.sites))):
            return []
        places = np.argwhere((is_over | ((least < 0) & (not request.pads))) & ran).tolist()
        indices = np.where(is_over, greatest, least)
        return [
            OutOfBoundsIndex(access, request, x[-1], int(indices[x]), x[:-1])
            for x in dict.fromkeys(map(tuple, places[:1] + places[-1:]))
        ]

    def _examine(
        self,
        entry: RunEntry,
        operation: RecordedOperation,
        eqn_path: EqnPath,
        bad_indices: list[OutOfBoundsIndex],
        at: Location,
        may_replay: bool,
    ) -> Finding | None:
        """Replay up to a bad index, and report it unless it is harmless."""
        if not may_replay and may_be_masked(entry, operation):
            return None
        run = self.runs.run_of(entry)
        if isinstance(entry, Unsharded):
            run = replace(run, trace=None)  # Its graph is not the one that is drawn.
        inner = eqn_path_within(run, entry, eqn_path)
        is_mapped = any(is_batched(x.eqn) for x in eqn_path)
        for bad in bad_indices:
            bad.is_mapped = is_mapped
            node, is_harmless, is_overflow = None, False, False
            with suppress(NotReplayableError, UnavailableError), replaying(entry.context):
                if reached := inner and descend(frame_of(run), inner, bad.step_in):
                    frame, node = reached
                    is_harmless = _judge(bad, frame, node, may_replay)
                    is_overflow = not bad.access.is_clamped and is_place_in_a_queue(
                        frame, node, bad.access
                    )
            if is_harmless:
                continue
            steps = loop_steps_of(frame) if node else {}
            if isinstance(entry, Unsharded):
                entry = entry.original
                node, steps = as_recorded(bad, self.runs.run_of(entry), eqn_path)
            call = f"in call {entry.number} of `{run.name}`" if entry.trace and entry.number else ""
            title = f"Index {bad.given} is out of bounds for size {bad.size}"
            finding = Finding(self.kind, "error", at, title, describe(bad, call), remedy(bad))
            if node:
                finding.node, finding.loop_steps = node.id, steps
                locate(finding, node)
            if is_overflow:
                finding.severity, finding.remedy = "note", f"{finding.remedy} {_MAYBE_A_CAPACITY}"
            finding.cause, finding.subject = "bad-index", f"{bad.given}/{bad.size}"
            finding.step = entry.number if entry.trace else None
            return replace(finding, phase="forward", trace=entry.trace)
        return None


def _judge(bad: OutOfBoundsIndex, frame: Frame, node: Node, may_replay: bool) -> bool:
    """Return True if a bad index is harmless. Also fill in its position and counts."""
    access = bad.access
    indices = access.indices(np, *[frame.value(node.inputs[x]) for x in access.operands])
    is_outside = (indices > access.limits) | ((indices < 0) & (not bad.request.pads))
    is_bad = is_outside.any(-1)
    bad.count, bad.total = int(is_bad.sum()), is_bad.size
    bad.array = node.inputs[0].name if frame.parent is None or "[" in node.inputs[0].name else ""
    bad.point_at(indices, is_outside)
    if not may_replay:
        return False
    if not access.is_clamped and is_sentinel(frame, node, access, bad.given):
        return True
    is_harmless = is_masked(frame, node, access, is_bad)
    if is_harmless is None:
        return bad.is_mapped and may_be_unselected(frame, node)
    if not is_harmless and bad.count > 1:  # Name one that no mask hides.
        for position in np.argwhere(is_bad)[:_CANDIDATES]:
            one = np.zeros_like(is_bad)
            one[tuple(position)] = True
            if not is_masked(frame, node, access, one):
                bad.point_at(indices, is_outside & one[..., None])
                break
    return is_harmless
