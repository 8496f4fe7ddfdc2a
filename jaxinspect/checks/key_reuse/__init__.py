"""One random key that is consumed twice."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cache, partial

from ...execute.frames import LOOPS
from ...execute.taps import Taps
from ...jaxpr import silencing
from ...model import Finding, Location
from ...model.progress import Progress, silent
from ...recorder.entries import strong
from ...runtime.keys import identity_of
from ..check import Check
from ..places import unread_note
from .followers import is_one_trained
from .intent import is_accident
from .lanes import is_unmapped, lanes_sharing
from .meetings import History, meeting_of
from .pairs import are_paired
from .uses import Key, Use, Uses, is_key_like, is_random
from .wording import finding_of, finding_of_follower, finding_of_lanes

_JUDGED = 3
"""After so many repeats at one pair of lines were on purpose, the others are taken to be so too."""


class KeyReuse(Check):
    kind = "key-reuse"

    def findings(self) -> Iterator[Finding]:
        """Only the uses outside jit."""
        return self._search(Uses(Taps(is_random, may_compile=False), self.sites), silent)

    def diagnose(self, progress: Progress) -> Iterator[Finding]:
        taps = Taps(is_random, may_compile=True)
        uses = Uses(taps, self.sites)
        repeated = [*self._search(uses, progress)]
        yield from repeated
        with silencing.replaying():
            yield from [*self._shared_by_lanes(uses, {x.location for x in repeated})]
        yield from unread_note(self.kind, "random keys", taps.unread)

    def _shared_by_lanes(self, uses: Uses, reported: set[Location | None]) -> Iterator[Finding]:
        for use in uses.firsts.values():
            is_open = is_unmapped(use) and use.lines and use.lines[0] not in reported
            if (
                is_open
                and use.key not in uses.cloned
                and (lanes := lanes_sharing(use, self.runs.run_of(use.entry)))
            ):
                reported.add(use.lines[0])
                yield finding_of_lanes(use, lanes)

    def _search(self, uses: Uses, progress: Progress) -> Iterator[Finding]:
        taps = uses.taps
        entries = (
            self.runs.with_small_inputs(taps, progress)
            if taps.may_compile
            else self.runs.steps.kept
        )
        history = [(x, y) for x in entries for y in x.operations]
        found: dict[Hashable, Finding] = {}
        deliberate: Counter[Hashable] = Counter()
        with silencing.replaying():
            for first, second in _repeats(uses, history, progress):
                place = *first.lines[:1], *second.lines[:1]
                lines = *first.lines, *second.lines
                if place in found:
                    found[place].count += 1
                elif deliberate[lines] >= _JUDGED:
                    continue
                elif self._is_accident(first, second, history):
                    is_copy = first.stack.user[:1] == second.stack.user[:1]
                    is_copy = is_copy and first.lines != second.lines
                    is_follower = is_copy and is_one_trained(first, second, history, self.runs)
                    found[place] = (finding_of_follower if is_follower else finding_of)(
                        first, second
                    )
                else:
                    deliberate[lines] += 1
        self.count_unread("the random keys in", taps, found.values())
        return iter(found.values())

    def _is_accident(self, first: Use, second: Use, history: History) -> bool:
        if not is_accident(first, second, cache(partial(meeting_of, first, second, history))):
            return False
        is_one_run = first.entry is second.entry
        return not (is_one_run and are_paired(first, second, self.runs.run_of(first.entry)))


def _repeats(uses: Uses, history: History, progress: Progress) -> Iterator[tuple[Use, Use]]:
    """Each use with the last one of the same key. Keys from a repeated split repeat too, unsaid."""
    latest: dict[Key, Use] = {}
    echoes: set[int] = set()
    for number, (entry, operation) in enumerate(history):
        if not number % 64:
            progress("Checking random keys", number / len(history))
        keys = [identity_of(x) for x in map(strong, operation.args) if is_key_like(x)]
        is_echo = bool(keys) and echoes.issuperset(keys)
        for use in sorted(uses.of(number, entry, operation), key=_order):
            first, latest[use.key] = latest.get(use.key), use
            if first is None or is_echo or use.key in uses.cloned:
                continue
            # Folding a number in gives one of the keys that a split gives, which is JAX's doing.
            parent = latest.get(uses.folded_from.get(use.key, ()))
            if not (parent and parent.is_split and first.lines[:1] != use.lines[:1]):
                yield first, use
            is_echo = use.is_split and first.is_split
        if is_echo:
            echoes.update(identity_of(x) for x in operation.results if is_key_like(x))


def _order(use: Use) -> list[int]:
    """That of execution, in which a loop's step comes before the positions in its body."""
    steps = iter(use.steps)
    order = []
    for turn in use.route:
        order += [turn.position, next(steps, 0) if turn.eqn.primitive.name in LOOPS else 0]
    return order
