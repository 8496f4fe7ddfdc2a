"""One random key that is consumed twice."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cache, partial
from itertools import permutations

from ...execute.taps import Taps
from ...hooks.active_traces import ActiveTrace, trace_opened
from ...hooks.events import handles
from ...hooks.origins import Origin
from ...hooks.replaying import replaying
from ...model import Finding, Location, Trace
from ...model.primitives import LOOPS
from ...model.progress import Progress, silent
from ...recorder.entries import strong
from ...render.units import shorten
from ...runtime.arrays import identity_of
from ..check import Check, Evidence, Outcome, Unchecked
from ..locations import module_at, node_at
from ..sentences import joined
from ..shard_taps import ShardTaps
from .antithetic import Pairings
from .dataflow import (
    OperationLog,
    are_paired,
    batch_size_sharing,
    interaction_of,
    is_one_trained,
    is_unmapped,
)
from .intent import is_accident
from .shards import Sharing, sharing_of
from .uses import (
    KeyData,
    KeyUse,
    KeyUseReader,
    consumes_keys,
    diverging_lines,
    is_key_like,
    is_random,
)

_MOST_JUDGED = 3
"""After this many deliberate repeats at one pair of lines, the rest are assumed deliberate."""


class KeyReuse(Check):
    kind = "key-reuse"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._eager_maps: dict[Hashable, Trace] = {}
        """The first call of each `shard_map` outside jit, whose operations are not recorded."""
        self._eager_calls: Counter[Hashable] = Counter()

    @handles(trace_opened)
    def on_trace_opened(self, active: ActiveTrace, origin: Origin) -> None:
        if active.kind == "shard_map" and active.is_eager and (trace := self.traces.of(active)):
            self._eager_maps.setdefault((trace.name, trace.location), trace)
            self._eager_calls[trace.name, trace.location] += 1

    def _covered(self, taps: Taps, found: list[Finding]) -> Iterator[Outcome]:
        """As `with_coverage`, with the calls of each `shard_map` outside jit that draws."""
        maps = [*self._eager_maps.items()]
        random = (key for key, x in maps if x.graph is None or consumes_keys(x.graph))
        calls = sum(self._eager_calls[key] for key in random)
        for x in self.with_coverage("random keys", taps, found):
            yield Unchecked(x.what, x.calls + calls) if isinstance(x, Unchecked) else x

    def findings(self) -> Iterator[Outcome]:
        """Without a replay, only the uses outside jit can be read."""
        uses = KeyUseReader(Taps(is_random, may_compile=False), self.sites)
        return self._covered(uses.taps, self._search(uses, silent))

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        uses = KeyUseReader(ShardTaps(is_random, may_compile=True), self.sites)
        repeated = self._search(uses, progress)
        yield from self._covered(uses.taps, repeated)
        reported = {x.location for x in repeated}
        with replaying():
            shared = [*self._shared_by_batch(uses, reported), *_shared_by_shards(uses, reported)]
        yield from shared
        yield from self.unread_note("random keys", uses.taps)

    def _shared_by_batch(
        self, uses: KeyUseReader, reported: set[Location | None]
    ) -> Iterator[Finding]:
        for use in uses.firsts.values():
            is_open = is_unmapped(use) and use.lines and use.lines[0] not in reported
            if (
                is_open
                and use.key not in uses.cloned
                and (batch_size := batch_size_sharing(use, self.runs.run_of(use.entry)))
            ):
                reported.add(use.lines[0])
                yield _finding_of_batch(use, batch_size)

    def _search(self, uses: KeyUseReader, progress: Progress) -> list[Finding]:
        taps = uses.taps
        entries = (
            self.runs.with_small_inputs(taps, progress)
            if taps.may_compile
            else self.runs.steps.kept
        )
        history = [(x, y) for x in entries for y in x.operations]
        found: dict[Hashable, Finding] = {}
        deliberate: Counter[Hashable] = Counter()
        pairings = Pairings(history)
        with replaying():
            for first, second in _repeats(uses, history, progress):
                place = *first.lines[:1], *second.lines[:1]
                lines = *first.lines, *second.lines
                if place in found:
                    found[place].count += 1
                elif deliberate[lines] >= _MOST_JUDGED:
                    continue
                elif not self._is_accident(first, second, history):
                    deliberate[lines] += 1
                elif (pairing := pairings.of(first, second)) == "negated":
                    found[place] = _finding_of_negated(first, second)
                elif pairing is None:
                    found[place] = self._finding_of_accident(first, second, history)
        return [*found.values()]

    def _finding_of_accident(self, first: KeyUse, second: KeyUse, history: OperationLog) -> Finding:
        is_copy = first.stack.user[:1] == second.stack.user[:1] and first.lines != second.lines
        if is_copy and is_one_trained(first, second, history, self.runs):
            return _finding_of_same_start(first, second)
        if first.lines != second.lines and interaction_of(first, second, history).is_largest_gap:
            return _finding_of_compared(first, second)
        return _finding_of(first, second)

    def _is_accident(self, first: KeyUse, second: KeyUse, history: OperationLog) -> bool:
        if not is_accident(first, second, cache(partial(interaction_of, first, second, history))):
            return False
        is_one_run = first.entry is second.entry
        return not (is_one_run and are_paired(first, second, self.runs.run_of(first.entry)))


def _shared_by_shards(uses: KeyUseReader, reported: set[Location | None]) -> Iterator[Finding]:
    for use in uses.firsts.values():
        is_open = use.shared_along and use.lines and use.lines[0] not in reported
        if is_open and use.key not in uses.cloned and (sharing := sharing_of(use)):
            if sharing.is_harmful:
                reported.add(use.lines[0])
            yield _finding_of_shards(use, sharing)


def _repeats(
    uses: KeyUseReader, history: OperationLog, progress: Progress
) -> Iterator[tuple[KeyUse, KeyUse]]:
    """Pair each use with the previous one of its key, except for keys from a repeated split."""
    latest: dict[KeyData, KeyUse] = {}
    repeated_keys: set[int] = set()
    for number, (entry, operation) in enumerate(history):
        if not number % 64:
            progress("Checking random keys", number / len(history))
        keys = [identity_of(x) for x in map(strong, operation.args) if is_key_like(x)]
        is_consequence = bool(keys) and repeated_keys.issuperset(keys)
        for use in sorted(uses.of(number, entry, operation), key=_order):
            first, latest[use.key] = latest.get(use.key), use
            if first is None or is_consequence or use.key in uses.cloned:
                continue
            # Folding a number in gives one of the keys that a split gives, which is JAX's doing.
            parent = latest.get(uses.folded_from.get(use.key, ()))
            if not (parent and parent.is_split and first.lines[:1] != use.lines[:1]):
                yield first, use
            is_consequence = use.is_split and first.is_split
        if is_consequence:
            repeated_keys.update(identity_of(x) for x in operation.results if is_key_like(x))


def _order(use: KeyUse) -> list[int]:
    """A sort key for execution order: a loop's step comes before the position in its body."""
    steps = iter(use.steps)
    order = []
    for path_step in use.eqn_path:
        order += [
            path_step.position,
            next(steps, 0) if path_step.eqn.primitive.name in LOOPS else 0,
        ]
    return order


def _finding_of(first: KeyUse, second: KeyUse) -> Finding:
    at = second.lines[0]
    calls = diverging_lines(first, second)
    effect = (
        "Both splits give the same keys, so all that is drawn from them repeats."
        if first.is_split and second.is_split
        else "The two draws are identical."
        if (first.action, first.shape) == (second.action, second.shape)
        else "The numbers that come from the two are correlated, not independent."
    )
    within = "" if at.function.startswith("<") else f" in `{shorten(at.function, 40)}`"
    message = joined(
        f"A random key is reused: `{second.action}`{within} consumes "
        f"the same key that `{first.action}` has already used {_earlier(first, second, calls)}.",
        effect,
    )
    finding = _finding(
        second, "used-twice", "A random key is used twice", message, _remedy(first, second)
    )
    finding.related = {"first use": first.lines[0]}
    if any(x.action == "permutation" and y.is_split for x, y in permutations((first, second))):
        # An order of rows shows nothing of the keys that are split from its own.
        finding.severity, finding.cause = "note", "shuffled-then-split"
    if calls[1] != at:
        finding.related |= {"first call": calls[0], "second call": calls[1]}
    return finding


def _as_note(finding: Finding, title: str, cause: str, intent: str, remedy: str) -> Finding:
    """For a reuse that may be meant. `remedy` is how to say so."""
    finding.severity, finding.title, finding.cause = "note", title, cause
    finding.message = joined(finding.message, intent)
    finding.remedy = f"If so, {remedy}. Else: {finding.remedy}"
    return finding


def _finding_of_same_start(first: KeyUse, second: KeyUse) -> Finding:
    return _as_note(
        _finding_of(first, second),
        "Two arrays start from one random key",
        "same-initialisation",
        "Only one of them is trained, so the other may be meant to start as its copy, as a target "
        "network or a moving average does.",
        "copy the first",
    )


def _finding_of_compared(first: KeyUse, second: KeyUse) -> Finding:
    return _as_note(
        _finding_of(first, second),
        "Two results that are compared share a random key",
        "compared",
        "The program takes the largest difference of the results, so they may be meant to agree.",
        "pass `jax.random.clone(key)`",
    )


def _finding_of_negated(first: KeyUse, second: KeyUse) -> Finding:
    return _as_note(
        _finding_of(first, second),
        "One random draw is used with both signs",
        "negated",
        "One is negated, so they may be an antithetic pair.",
        "draw once and negate the result",
    )


def _finding_of_shards(use: KeyUse, sharing: Sharing) -> Finding:
    # JAX names the axis of a `pmap` that has none, with a private name.
    is_named = isinstance(sharing.axis, str) and not sharing.axis.startswith("_")
    axis = repr(sharing.axis) if is_named else "axis_name"
    message = joined(
        f"A random key is reused across devices: `{use.action}` gets the same key on the shards"
        f"{f' along {axis}' if is_named else ''}, so each draws the same numbers.",
        sharing.effect,
    )
    remedy = (
        f"Give each shard its own key: `jax.random.fold_in(key, jax.lax.axis_index({axis}))`. If "
        "the shards are meant to share their numbers, pass `jax.random.clone(key)`."
    )
    finding = _finding(use, "shared-by-shards", "One random key serves all shards", message, remedy)
    finding.severity = "warning" if sharing.is_harmful else "note"
    return finding


def _finding_of_batch(use: KeyUse, batch_size: int) -> Finding:
    message = (
        f"A random key is reused across a vmap: the key of `{use.action}` is not mapped, so all "
        f"{batch_size:,} batch elements get the same key, and the same numbers are applied to each."
    )
    remedy = (
        f"Map over `jax.random.split(key, {batch_size})`. If the batch is meant to share its "
        "numbers, draw them outside the vmap, or pass `jax.random.clone(key)`."
    )
    return _finding(
        use, "shared-by-batch", "One random key serves the whole batch of a vmap", message, remedy
    )


def _finding(use: KeyUse, cause: str, title: str, message: str, remedy: str) -> Finding:
    at, trace = use.lines[0], use.entry.trace
    node = node_at(trace, at, use.eqn_path[-1].eqn.primitive.name)
    finding = Finding("key-reuse", "warning", at, title, message, remedy, "forward", trace, node)
    finding.cause, finding.module = cause, module_at(trace, at)
    finding.details = {"key": str(list(use.key))}
    return finding


def _earlier(first: KeyUse, second: KeyUse, calls: tuple[Location, Location]) -> str:
    trace = second.entry.trace
    if first.lines[0] != second.lines[0]:
        return f"at {first.lines[0]}"
    if calls[0] != calls[1]:
        return f"here, as it is called twice with that key, at {calls[0]} and at {calls[1]}"
    if trace and first.entry is not second.entry:
        numbers = f"calls {first.entry.number} and {second.entry.number}"
        return f"here at an earlier step: {numbers} of `{shorten(trace.name, 40)}` get the same key"
    if first.eqn_path is second.eqn_path and first.number == second.number:
        steps = [(x, y) for x, y in zip(first.steps, second.steps, strict=True) if x != y]
        if not steps:
            elements = f"batch elements {first.batch_index} and {second.batch_index}"
            return f"elsewhere in this vmap: {elements} get the same key"
        return (
            f"in an earlier iteration: steps {steps[0][0]} and {steps[0][1]} of the loop share it"
        )
    if first.stack.user[:1] != second.stack.user[:1]:
        return "earlier on this line"
    if first.stack.user != second.stack.user:
        return "here, as one line calls it twice with that key"
    return "on this same line, which runs twice or in a loop without a split"


def _remedy(first: KeyUse, second: KeyUse) -> str:
    if first.seeds.isdisjoint(second.seeds):
        return "Seed once, and pass down keys from `jax.random.split` or `jax.random.fold_in`."
    if first.lines == second.lines and first.stack.user == second.stack.user:
        return (
            "Give each step a new key: `key, subkey = jax.random.split(key)` and carry the new "
            "`key` on, or `jax.random.fold_in(key, step)`."
        )
    return "Split first, `first, second = jax.random.split(key)`, and use each key only once."
