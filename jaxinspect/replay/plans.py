"""Which logged operations a replay must run for some values, and what it starts from."""

import bisect
import itertools
import operator
from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ..capture.call_log import CallLog
from ..capture.intervals import Interval, Page, Saved
from ..capture.kernels import Kernel, Params
from ..capture.snapshots import Snapshot
from ..hooks.executables import MUTATION, TRANSFER
from ..hooks.replaying import replaying
from ..jaxpr import side_effects
from ..jaxpr.jaxprs import Jaxpr, open_jaxpr

_CACHED_PAGES = 4
_MOST_BETWEEN = 50_000
"""Operations between two steps of one loop."""


class OutOfReachError(LookupError):
    """A step cannot be replayed. The message says what is missing."""


class NoRoomError(OutOfReachError):
    """What the replay needs was dropped to stay within `max_disk_bytes`."""


class GoneError(OutOfReachError):
    """A function was dropped by the program, and did not fit in `max_bytes`."""

    remedy = "Keep a reference to the jitted function, or raise max_bytes in jaxinspect.record()."

    def __init__(self) -> None:
        super().__init__("a function that it ran is gone, and was too large to keep alive")


class SharedError(OutOfReachError):
    def __init__(self) -> None:
        super().__init__("its arrays lie on several ranks, and one cannot replay it alone")


class LoggedOperation(NamedTuple):
    """An operation. Its arguments and results are the numbers of values."""

    index: int  # type: ignore[assignment]
    kernel: Kernel
    arguments: Sequence[int]
    results: range


@dataclass
class Plan:
    operations: list[LoggedOperation] = field(default_factory=list)
    """In the order that they ran."""
    starts: dict[int, Saved | Page] = field(default_factory=dict)
    """The values that none of them makes. An input is read from its page when its turn comes."""
    first_shared: int = 0
    """`Interval.first_shared` where its first call that other ranks share is."""


class LogReader:
    def __init__(self, log: CallLog, kernels: Mapping[int, Kernel]) -> None:
        self._log, self._kernels = log, kernels
        self._cache: OrderedDict[Page, tuple[list[LoggedOperation], dict[int, Saved]]] = (
            OrderedDict()
        )
        self._copies: dict[Kernel, dict[int, int]] = {}

    def read(self, page: Page) -> tuple[list[LoggedOperation], dict[int, Saved]]:
        """Its operations and its inputs."""
        if page in self._cache:
            return self._cache[page]
        with self._log.lock:
            contents, operations, value = page.read(), list[LoggedOperation](), page.first_value
            if contents is None:
                raise NoRoomError(_NO_ROOM)
            arguments = iter(contents.arguments)
            for index, number in enumerate(contents.kernels, page.first_operation):
                kernel = self._kernels[number]
                taken = [*itertools.islice(arguments, kernel.argument_count)]
                operations.append(
                    LoggedOperation(
                        index, kernel, taken, range(value, value := value + kernel.result_count)
                    )
                )
            self._cache[page] = operations, dict(contents.inputs)
        if len(self._cache) > _CACHED_PAGES:
            self._cache.popitem(last=False)
        return self._cache[page]

    def operation(self, index: int) -> LoggedOperation:
        page = self._page_of(index)
        return self.read(page)[0][index - page.first_operation]

    def _page_of(self, index: int) -> Page:
        pages = self._log.intervals[self._log.intervals.position_of(index)].pages
        if index < 0 or not pages:
            raise NoRoomError(_NO_ROOM)
        return pages[bisect.bisect(pages, index, key=operator.attrgetter("first_operation")) - 1]

    def are_equal_inputs(self, *uses: tuple[int, int]) -> bool:
        """For two values from outside, each after the index of an operation that takes it."""
        one, other = (self.read(self._page_of(index))[1].get(value) for index, value in uses)
        if isinstance(one, Snapshot) and isinstance(other, Snapshot):
            return one is other or one.holds_the_same_as(other)
        return one is not None and type(one) is type(other) and one == other

    def as_pure(self, index: int) -> LoggedOperation:
        """The operation or, if it uses mutable arrays, the one that takes their contents."""
        operation = self.operation(index)
        if operation.kernel.obstacle and index and operation.kernel.primitive is not MUTATION:
            before = self.operation(index - 1)
            if before.kernel.primitive is MUTATION and _jaxpr_of(before) is _jaxpr_of(operation):
                return before
        return operation

    def maker_of(self, value: int) -> LoggedOperation | None:
        """The operation that computed a value. None for a value that came from outside."""
        if value < 0:
            return None
        by_value = operator.attrgetter("first_value")
        intervals = self._log.intervals
        pages = intervals[bisect.bisect(intervals, value, key=by_value) - 1].pages
        if not pages:
            raise NoRoomError(_NO_ROOM)
        page = pages[bisect.bisect(pages, value, key=by_value) - 1]
        if maker := next((x for x in self.read(page)[0] if value in x.results), None):
            return maker
        raise OutOfReachError("the recording ended before it was computed")

    def plan(self, wanted: Iterable[tuple[int, Sequence[int]]]) -> Plan:
        """Plan a replay. `wanted` pairs an operation's index with the values needed there."""
        wanted = [*wanted]
        if self._log.is_shared and any(self.operation(x).kernel.is_shared for x, _ in wanted):
            raise SharedError
        plan = self.plan_together(wanted, None)
        if self._log.is_shared and any(x.kernel.is_shared for x in plan.operations):
            raise SharedError
        return plan

    def plan_together(
        self, wanted: Iterable[tuple[int, Sequence[int]]], latest: int | None
    ) -> Plan:
        """Plan a replay that may need other ranks, from no later `first_shared` than `latest`."""
        pending = sorted(wanted, key=operator.itemgetter(0))
        plan, needed = Plan(), set[int]()
        last_index = pending[-1][0]
        for interval in reversed(
            self._log.intervals[: self._log.intervals.position_of(pending[-1][0]) + 1]
        ):
            for page in reversed(interval.pages):
                while pending and pending[-1][0] >= page.first_operation:
                    needed.update(pending.pop()[1])
                if needed:
                    self._plan_page(page, plan, needed)
            is_wanted = pending and pending[-1][0] >= interval.first_operation
            if is_wanted or any(x >= interval.first_value for x in needed):
                raise NoRoomError(_NO_ROOM)
            is_too_late = latest is not None and interval.first_shared > latest
            self._start_from(interval, plan, needed, only_inputs=is_too_late)
            if not (needed or pending):
                break
        if needed:
            raise NoRoomError(_NO_ROOM) if self._log.unsaved else OutOfReachError(_NOT_SAVED)
        plan.operations.reverse()
        first = next((x.index for x in plan.operations if x.kernel.is_shared), last_index)
        plan.first_shared = self._log.intervals[self._log.intervals.position_of(first)].first_shared
        return plan

    def _plan_page(self, page: Page, plan: Plan, needed: set[int]) -> None:
        operations, inputs = self.read(page)
        bookmark = self._log.bookmark
        for operation in reversed(operations):
            made = needed.intersection(operation.results)
            needed -= made
            if made and made <= bookmark.keys():
                plan.starts |= {value: bookmark[value] for value in made}
            elif made:
                plan.operations.append(operation)
                needed.update(operation.arguments)
        for value in needed.intersection(inputs):
            plan.starts[value] = page
            needed.remove(value)

    def _start_from(
        self, interval: Interval, plan: Plan, needed: set[int], *, only_inputs: bool
    ) -> None:
        for value in needed.intersection(interval.checkpoint):
            if value < 0 or not only_inputs:
                plan.starts[value] = interval.checkpoint[value]
                needed.remove(value)

    def fed_by(
        self, later: int, earlier: int, positions: Container[int] | None = None
    ) -> list[bool]:
        """For each argument of the operation `later`, whether it depends on `earlier`.

        `positions` narrows that to some of its results.
        """
        first = self.operation(earlier)
        reached = {x for n, x in enumerate(first.results) if positions is None or n in positions}
        # The start of a transformation outside jit has no results. Its operations follow it.
        sources = set(() if first.results else first.arguments)
        for index in range(earlier + 1, min(later, earlier + _MOST_BETWEEN)):
            operation = self.operation(index)
            if any(x in reached or x in sources for x in operation.arguments):
                reached.update(operation.results)
        return [value in reached for value in self.operation(later).arguments]

    def sources_of(self, later: int, earlier: int) -> list[int]:
        """The arguments of `later`, followed back through the calls since `earlier` that copy them.

        `nnx.jit` returns the whole state of its arguments, changed or not.
        """
        sources: dict[int, int] = {}
        for index in range(earlier, min(later, earlier + _MOST_BETWEEN)):
            _, kernel, arguments, results = self.operation(index)
            if kernel not in self._copies:
                self._copies[kernel] = _copies_in(kernel)
            for result, argument in self._copies[kernel].items():
                sources[results[result]] = sources.get(arguments[argument], arguments[argument])
        return [sources.get(value, value) for value in self.operation(later).arguments]


def params_to_replay(kernel: Kernel) -> Params:
    """It raises `OutOfReachError` for a kernel that is gone, or would repeat a side effect."""
    if (params := kernel.held_params()) is None:
        raise GoneError
    if kernel.obstacle and kernel.primitive not in (MUTATION, TRANSFER):
        raise OutOfReachError(f"it uses {kernel.obstacle}")
    return params


def pure_jaxpr_of(mutation: Kernel) -> Jaxpr:
    """What a logged mutation computes. It raises `OutOfReachError`."""
    params = mutation.held_params()
    with mutation.context.restored(), replaying():
        jaxpr = params and side_effects.on_contents(params["jaxpr"])
    if not jaxpr or len(jaxpr.in_avals) != mutation.argument_count:
        raise OutOfReachError(f"it uses {side_effects.REFERENCE}")
    return jaxpr


def _jaxpr_of(operation: LoggedOperation) -> object:
    return (operation.kernel.held_params() or {}).get("jaxpr", operation)


def _copies_in(kernel: Kernel) -> dict[int, int]:
    """For each result of a jit that is one of its arguments, the position of that."""
    closed = kernel.jitted_jaxpr()
    if kernel.primitive is MUTATION:  # A mutable array that is only read keeps its contents.
        with suppress(OutOfReachError):
            closed = pure_jaxpr_of(kernel)
    if closed is None:
        return {}
    jaxpr = open_jaxpr(closed)
    inputs = {id(var): n for n, var in enumerate(jaxpr.invars)}
    return {n: inputs[id(var)] for n, var in enumerate(jaxpr.outvars) if id(var) in inputs}


_NO_ROOM = "there was no room for its inputs within max_bytes and max_disk_bytes"
_NOT_SAVED = "an array that it depends on was mutable, or was donated before it could be saved"
