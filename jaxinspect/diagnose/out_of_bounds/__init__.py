"""An index that JAX silently clamps, fills or drops."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...compat import jaxprs, silencing
from ...execute.frames import Frame, UnavailableError
from ...execute.routes import Route, descend, routes_to
from ...execute.runs import NotReplayableError, Run
from ...execute.tapping import Tap
from ...execute.taps import Reading, Taps
from ...model import Finding, Node
from ...model.progress import Progress, silent
from ...recorder.entries import Entry, Operation, is_deleted
from ..check import Check
from ..places import Stack, flattened_branch, unread_note
from .accesses import Access, Request, is_access
from .intent import is_masked, is_sentinel, may_be_masked
from .wording import Slip, describe, remedy

_EXAMINED = 3
"""After so many of a line's slips were harmless, its others are taken to be so too."""


class OutOfBounds(Check):
    kind = "out-of-bounds"

    def findings(self) -> Iterator[Finding]:
        """Only loose operations, and none where a mask may follow."""
        return self._search(Taps(is_access, may_compile=False), silent, may_replay=False)

    def diagnose(self, progress: Progress) -> Iterator[Finding]:
        taps = Taps(is_access, may_compile=True)
        yield from self._search(taps, progress, may_replay=True)
        yield from unread_note(self.kind, "indices", taps.unread)

    def _search(self, taps: Taps, progress: Progress, may_replay: bool) -> Iterator[Finding]:
        found: dict[Hashable, Finding] = {}
        harmless: Counter[Hashable] = Counter()
        chosen: dict[Hashable, list[Tap]] = {}
        entries = self.runs.journal.entries()
        for number, entry in enumerate(entries):
            progress("Checking indices", number / len(entries))
            for operation in entry.operations:
                key = id(operation.params), id(operation.source)
                if key not in chosen:
                    chosen[key] = self._taps(taps.routes(operation))
                for reading in taps.read(operation, chosen[key], entry.x64):
                    if not (slips := self._slips(reading)):
                        continue
                    route = reading.tap.route
                    at = Stack.along(route, self.sites).location or entry.location
                    place = at, route[-1].eqn.primitive.name
                    if place in found:
                        found[place].count += 1
                    elif at and harmless[place] < _EXAMINED:
                        finding = self._examine(entry, operation, route, slips, may_replay)
                        if finding:
                            found[place] = replace(finding, location=at)
                        harmless[place] += finding is None
        return iter(found.values())

    def _taps(self, routes: list[Route]) -> list[Tap]:
        """A loose operation is quicker to read than to attribute."""
        routes = [x for x in routes if len(x) == 1 or Request.of(x, Stack.along(x, self.sites))]
        return [tap for route in routes if (tap := Access.of(route[-1].eqn).tap(route))]

    def _slips(self, reading: Reading) -> list[Slip]:
        """At the first and the last loop step that has any."""
        route = reading.tap.route
        access = Access.of(route[-1].eqn)
        least, greatest = reading.values[..., 0, :], reading.values[..., 1, :]
        is_over, ran = greatest > access.limits, reading.ran[..., None]
        if not ((is_over | (least < 0)) & ran).any():
            return []
        if not (request := Request.of(route, Stack.along(route, self.sites))):
            return []
        places = np.argwhere((is_over | ((least < 0) & (not request.pads))) & ran).tolist()
        indices = np.where(is_over, greatest, least)
        return [
            Slip(access, request, x[-1], int(indices[x]), x[:-1])
            for x in dict.fromkeys(map(tuple, places[:1] + places[-1:]))
        ]

    def _examine(
        self, entry: Entry, operation: Operation, route: Route, slips: list[Slip], may_replay: bool
    ) -> Finding | None:
        if flattened_branch(entry, operation, route):
            return None
        if not may_replay and may_be_masked(entry, operation):
            return None
        run = self.runs.run_of(entry)
        inner = _within(run, entry, route)
        for slip in slips:
            slip.is_mapped = any("vmap" in str(x.eqn.source_info.name_stack) for x in route)
            node = None
            with suppress(NotReplayableError, UnavailableError), silencing.replaying(entry.x64):
                if reached := inner and descend(_frame_of(run), inner, slip.step_in):
                    frame, node = reached
                    is_bad = _complete(slip, frame, node)
                    if may_replay and _is_harmless(slip, frame, node, is_bad):
                        continue
            call = f"in call {entry.number} of `{run.name}`" if entry.trace and entry.number else ""
            title = f"Index {slip.given} is out of bounds for size {slip.size}"
            finding = Finding(self.kind, "error", None, title, describe(slip, call), remedy(slip))
            if entry.trace:
                self.runs.featured.setdefault(entry.trace, entry)
            return replace(
                finding, phase="forward", trace=entry.trace, node=node.id if node else None
            )
        return None


def _within(run: Run, entry: Entry, route: Route) -> Route | None:
    """The same route, from the top of the run's jaxpr."""
    if entry.is_call:
        return route[1:]
    first, last = route[0].eqn, route[-1].eqn
    for found in routes_to(run.jaxpr, lambda eqn: eqn.params is last.params):
        inward = zip(found[:0:-1], route[:0:-1], strict=False)
        is_its_own = found[0].eqn.source_info.traceback is first.source_info.traceback
        if is_its_own and all(x.position == y.position for x, y in inward):
            return found
    return None


def _frame_of(run: Run) -> Frame:
    """The indices did not need what was donated, so anything may stand in for it."""
    avals = [var.aval for var in jaxprs.open_jaxpr(run.jaxpr).invars]
    inputs = [
        jnp.zeros(aval.shape, aval.dtype) if x is None or is_deleted(x) else x
        for x, aval in zip(run.inputs, avals, strict=True)
    ]
    return replace(run, inputs=inputs).frame()


def _complete(slip: Slip, frame: Frame, node: Node) -> Any:
    """Add what only the indices themselves tell. Returns which of them are out of bounds."""
    access = slip.access
    indices = access.indices(np, *[frame.value(node.inputs[x]) for x in access.operands])
    is_outside = (indices > access.limits) | ((indices < 0) & (not slip.request.pads))
    if is_outside.any():
        *position, slip.component = np.argwhere(is_outside)[0].tolist()
        slip.index = int(indices[(*position, slip.component)])
        slip.position = tuple(x for x, n in zip(position, indices.shape, strict=False) if n > 1)
    is_bad = is_outside.any(-1)
    slip.count, slip.total = int(is_bad.sum()), is_bad.size
    slip.array = node.inputs[0].name if frame.parent is None or "[" in node.inputs[0].name else ""
    return is_bad


def _is_harmless(slip: Slip, frame: Frame, node: Node, is_bad: Any) -> bool:
    is_skipped = not slip.access.is_clamped and is_sentinel(frame, node, slip.access, slip.given)
    return is_skipped or is_masked(frame, node, slip.access, is_bad)
