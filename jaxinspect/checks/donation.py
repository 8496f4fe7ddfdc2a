"""A donated array is used again, or a donation is wasted."""

import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, repeat
from types import CodeType, FrameType
from typing import Any

import jax

from .._jax import shims
from ..graph.tensors import tensor_of
from ..hooks import active_traces, calls, executables, fastpath, jit_caches, origins
from ..hooks.active_traces import ActiveTrace
from ..hooks.events import handles, recording_ended
from ..hooks.executables import called_compiled, transferred
from ..hooks.jit_caches import donating
from ..jaxpr import jaxprs
from ..model import Finding, Location, Tensor
from ..model.paths import steps_of
from ..pysource.frames import Owner, outward, owner_of
from ..pysource.functions import Invocation
from ..pysource.objects import values_within
from ..pysource.syntax import text_at
from ..recorder.entries import LOST
from ..recorder.hits import ResolvedCall, resolved
from ..recorder.identity import IdentityMap
from ..recorder.samples import spelled
from ..recorder.traces import paths_of
from ..render.units import size
from .check import Evidence
from .exceptions import ErrorCheck, Failure, LazyFinding
from .sentences import clipped, joined, listed, quoted

_MOST_RECORDS = 512
_FIRST_RECORDS = 32
_HARMLESS_BYTES = 4096
# XLA prefers a result of the same type, and makes do with one of the same size.
_FITS: tuple[Callable[[Tensor], Hashable], ...] = (lambda x: (x.shape, x.dtype), lambda x: x.nbytes)


@dataclass(slots=True)
class DonatingFunction:
    """A function or an executable that donates arguments, at one signature."""

    name: str
    mask: Sequence[bool]
    paths: list[str]
    """The pytree paths of the donated arrays."""


@dataclass(slots=True)
class DonationRecord:
    """One donating call: the arrays that it took, and the user's code and offset that made it."""

    donor: DonatingFunction
    arrays: list[weakref.ref[Any]]
    code: CodeType
    offset: int


_records: list[DonationRecord] = []
"""Shared by all recordings, since one cell may donate an array that a later cell uses."""


class Donations(ErrorCheck):
    kind = "donation"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._donors = IdentityMap[dict[Any, DonatingFunction]]()
        self._executables = IdentityMap[DonatingFunction]()
        self._wasted: list[Finding] = []
        self._doubled: list[str] = []
        """The donated parameters whose array the latest donating call passed more than once."""

    def findings(self) -> Iterator[Finding]:
        if fatal := self.fatal():
            yield fatal
        yield from self._wasted

    @handles(donating)
    def on_donating(
        self, function: Any, jit_info: Any, args: Any, kwargs: Any, params: Any
    ) -> None:
        call = origins.jit_invocation(function, jit_info, args, kwargs)
        leaves = _leaves(call)
        is_traced = active_traces.is_staging() or any(
            isinstance(x, jax.core.Tracer) for x in leaves
        )
        if not is_traced and origins.is_dispatching(sys._getframe()):
            donor = self._donor(call, params)
            self._doubled = _doubled(donor, leaves)
            if not any(map(_is_deleted, leaves)):
                _record_donation(donor, leaves)

    @handles(resolved)
    def on_resolved(self, callee: ResolvedCall) -> None:
        if not (callee.params and any(callee.params["donated_invars"])):
            return
        function, info = fastpath.parts_of(callee.jitted)
        call = origins.jit_invocation(function, info, callee.args, callee.kwargs)
        donor = self._donor(call, callee.params)
        leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)

        def note_call(args: Any, kwargs: Any, _: Any) -> None:
            _record_donation(donor, leaves_of(args, kwargs) if leaves_of else args)

        callee.hit.watchers.append(note_call)

    @handles(called_compiled)
    def on_called_compiled(self, compiled: Any, args: Any, kwargs: Any, result: Any) -> None:
        executable = shims.executable_of(compiled)
        is_new = id(executable) not in self._executables.values
        donor = self._executables.setdefault(executable, lambda: _donor_of_compiled(compiled))
        if not donor.paths:
            return
        leaves = calls.flatten((args, kwargs))[0]
        _record_donation(donor, leaves, 1)
        if not is_new:
            return
        donated = compress(leaves, donor.mask)
        given, results = (
            [tensor_of(jaxprs.aval_of(x)) for x in xs] for xs in (donated, calls.flatten(result)[0])
        )
        pairs = [*zip(donor.paths, given, strict=True)]
        owners = (owner_of(x.f_code.co_filename) for x in outward(sys._getframe()))
        is_chosen = (
            next((x for x in owners if x in (Owner.USER, Owner.LIBRARY)), None) is Owner.USER
        )
        if finding := _unused_donation(donor.name, pairs, results, self.sites.here(), is_chosen):
            self._wasted.append(finding)

    @handles(transferred)
    def on_transferred(self, sources: Sequence[Any], results: Sequence[Any]) -> None:
        if taken := [*filter(_is_deleted, sources)]:
            donor = DonatingFunction("device_put", [True] * len(taken), ["x"] * len(taken))
            _record_donation(donor, taken, 1)

    @handles(recording_ended)
    def on_recording_ended(self, error: BaseException | None) -> None:
        super().on_recording_ended(error)
        self._donors.clear()
        self._executables.clear()

    def _donor(self, call: Invocation, params: dict[str, Any]) -> DonatingFunction:
        jaxpr, flags = params["jaxpr"], params["donated_invars"]
        known = self._donors.setdefault(jaxprs.open_jaxpr(jaxpr), dict)
        if flags not in known:
            origin = origins.of_jit(call, sys._getframe())
            paths = [path or "an argument" for path in paths_of(origin)[1]]
            mask = flags[len(flags) - len(paths) :]
            known[flags] = donor = DonatingFunction(origin.name, mask, [*compress(paths, mask)])
            if origin.is_users:
                given = map(tensor_of, compress(jaxpr.in_avals, flags))
                results = [*map(tensor_of, jaxpr.out_avals)]
                pairs = [*zip(donor.paths, given, strict=False)]
                is_chosen, at = not origin.is_wrapped, self.sites.here()
                self._wasted += filter(
                    None, [_unused_donation(donor.name, pairs, results, at, is_chosen)]
                )
        return known[flags]

    def explain(self, failure: Failure, active: ActiveTrace | None) -> LazyFinding:
        assert failure.site
        used = failure.site.location
        places = [y for x in failure.variables for y in values_within(x)]
        deleted = [x for x in (*failure.operands, *(x.value for x in places)) if _is_deleted(x)]
        if "deleted" not in str(failure.error):
            finding = self._donated_twice(failure, used)
        elif found := _find_donation(deleted):
            finding = self._used_again(*found, failure)
        else:
            finding = self._used_unknown(failure, deleted)
        return lambda: finding

    def _used_again(
        self, record: DonationRecord, path: str, array: Any, failure: Failure
    ) -> Finding:
        assert failure.site
        donor, site = record.donor, self.sites.at(record.code, record.offset)
        used, name = failure.site.location, failure.name_of(array)
        message = joined(
            f"The call `{clipped(text_at(site), 80)}` donated `{path}` ({spelled(array)}) to "
            f"`{donor.name}`, which deleted the array to reuse its buffer.",
            f"It is used again{f' as `{name}`' if name else ''} at {used}, in "
            f"`{clipped(text_at(failure.site), 80)}`.",
        )
        return replace(_use_after_donation(site.location, message), related={"use": used})

    def _used_unknown(self, failure: Failure, deleted: list[Any]) -> Finding:
        assert failure.site
        name = failure.name_of(deleted[0]) if deleted else None
        message = (
            f"{f'`{name}`' if name else 'An array'} is used here after it was donated or deleted. "
            "No recorded call donated it. It may have gone to a call outside the recording, or "
            "before JAX 0.7.2, to `device_put`."
        )
        return _use_after_donation(failure.site.location, message)

    def _donated_twice(self, failure: Failure, used: Location) -> Finding:
        names: dict[int, list[str]] = {}
        for place in (y for x in failure.variables for y in values_within(x)):
            if isinstance(place.value, jax.Array):
                names.setdefault(id(place.value), []).append(f"`{place.path}`")
        shared = next((x for x in names.values() if len({*x}) > 1), [])
        message = joined(
            "This call is passed the same array twice, and donates it, so that one buffer would "
            "be overwritten while it is in use.",
            f"It is given as {listed(shared)}." if shared else "",
            f"It is donated as {quoted(self._doubled)}." if self._doubled else "",
            "" if shared or self._doubled else f"JAX says: {failure.text}.",
        )
        remedy = "Give each argument a buffer of its own, with `jnp.copy` where it is first made."
        title = "A donated array is passed twice"
        return Finding(self.kind, "error", used, title, message, remedy, cause="passed-twice")


def _donor_of_compiled(compiled: Any) -> DonatingFunction:
    mask, info = executables.donations_of(compiled), shims.debug_info_of(compiled)
    names = (info and info.arg_names) or ()
    if len(names) != len(mask):
        leaves = jax.tree.leaves_with_path(compiled.args_info)
        names = [
            ("kwargs" if path[0].idx else "args") + jax.tree_util.keystr(path[1:])
            for path, _ in leaves
        ]
    return DonatingFunction(executables.name_of(compiled), mask, [*compress(names, mask)])


def _record_donation(donor: DonatingFunction, leaves: Sequence[Any], depth: int = 4) -> None:
    """Remember which line donated these arrays. It runs on every donating call.

    The user's frame is at least `depth` frames up.
    """
    try:
        arrays = [*map(weakref.ref, compress(leaves, donor.mask))]
    except TypeError:  # A scalar, which has no buffer to lose.
        given = compress(leaves, donor.mask)
        arrays = [weakref.ref(x if isinstance(x, jax.Array) else DonatingFunction) for x in given]
    frame: FrameType | None = sys._getframe(depth)
    while frame and owner_of(frame.f_code.co_filename) is not Owner.USER:
        frame = frame.f_back
    if frame:
        _records.append(DonationRecord(donor, arrays, frame.f_code, frame.f_lasti))
    for record in _records[-4:-3]:  # A model's dead references would bring on full collections.
        record.arrays = [LOST if x() is None else x for x in record.arrays]
    if len(_records) > _MOST_RECORDS:
        _thin_out()


def _thin_out() -> None:
    """Keep each function's first records, whose arrays may still have a name, and the latest."""
    held = [x for x in _records if _any_alive(x.arrays)]
    seen, latest = Counter[int](), _MOST_RECORDS // 8
    firsts = []
    for record in held[:-latest]:
        seen[id(record.donor)] += 1
        if seen[id(record.donor)] <= _FIRST_RECORDS:
            firsts.append(record)
    _records[:] = firsts[-_MOST_RECORDS // 2 :] + held[-latest:]


def _any_alive(references: list[weakref.ref[Any]]) -> bool:
    return any(map(operator.is_not, map(operator.call, references), repeat(None)))


def _is_deleted(value: Any) -> bool:
    is_array = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_array and bool(value.is_deleted())


def _find_donation(suspects: Sequence[Any]) -> tuple[DonationRecord, str, Any] | None:
    """Return the call that donated one of `suspects`, the argument's path, and the array.

    With no suspects, return the latest call that deleted an array which is still referenced.
    """
    taken = [
        (record, path, array)
        for record in reversed(_records)
        for path, ref in zip(record.donor.paths, record.arrays, strict=False)
        if _is_deleted(array := ref())
    ]
    matches = (x for suspect in suspects for x in taken if x[2] is suspect)
    return next(matches if suspects else iter(taken), None)


def _use_after_donation(at: Location, message: str) -> Finding:
    title = "A donated array is used again"
    remedy = (
        "Use the call's result from there on. To keep the old value, copy it first with `jnp.copy` "
        "(assignment makes no copy), or do not donate that argument."
    )
    return Finding(Donations.kind, "error", at, title, message, remedy, cause="used-again")


def _doubled(donor: DonatingFunction, leaves: list[Any]) -> list[str]:
    counts = Counter(id(x) for x in leaves if isinstance(x, jax.Array))
    donated = zip(donor.paths, compress(leaves, donor.mask), strict=False)
    return [path for path, array in donated if counts[id(array)] > 1]


def _leaves(call: Invocation) -> list[Any]:
    statics = call.static_numbers, call.static_names
    return jit_caches.parse_arguments(call.args, call.kwargs, *statics)[1]


def _unused_donation(
    name: str,
    given: Sequence[tuple[str, Tensor]],
    results: Sequence[Tensor],
    at: Location | None,
    is_chosen: bool,
) -> Finding | None:
    """Report the donated buffers that no result can reuse.

    A few bytes get only a note, as does partial waste where a library chose (`is_chosen` is False).
    """
    unmatched, free_results = [x for x in given if x[1].nbytes], [*results]
    for fit in _FITS:
        offers, needs = Counter(fit(x) for _, x in unmatched), Counter(map(fit, free_results))
        unmatched = [x for x in unmatched if not _take(needs, fit(x[1]))]
        free_results = [x for x in free_results if not _take(offers, fit(x))]
    if not unmatched:
        return None
    wasted = sum(x.nbytes for _, x in unmatched)
    arrays = listed([f"`{path}` ({spelled(tensor)})" for path, tensor in unmatched])
    # Any scalar has the shape of any other, so those say nothing.
    alike = ((path, y) for path, x in unmatched for y in free_results if x.shape == y.shape != ())
    cast, result = next(alike, ("", None))
    message = joined(
        f"The call donates {arrays} to `{name}`, but no output of that shape and dtype is left to "
        "reuse the buffer.",
        f"A result has the shape of `{cast}`, but is {spelled(result)}." if result else "",
        f"The donation of {size(wasted)} is wasted.",
    )
    is_fault = (is_chosen or len(unmatched) == len(given)) and wasted > _HARMLESS_BYTES
    title = "A donation is wasted"
    return Finding(
        "donation",
        "warning" if is_fault else "note",
        at,
        title,
        message,
        _remedy_for_waste(given, unmatched, cast, is_chosen),
        cause="wasted",
    )


def _remedy_for_waste(
    given: Sequence[tuple[str, Tensor]],
    unmatched: Sequence[tuple[str, Tensor]],
    cast: str,
    is_chosen: bool,
) -> str:
    """Name the edit. `cast` is the path of an array that a result would fit but for its dtype."""
    if cast:
        return (
            f"If that result is the updated copy, return it with `.astype({cast}.dtype)`. If not, "
            f"do not donate `{cast}`."
        )
    lost = {path for path, _ in unmatched}
    reused = {_argument_of(path) for path, x in given if x.nbytes and path not in lost}
    arguments = [*dict.fromkeys(_argument_of(path) for path, _ in unmatched)]
    if not (idle := [x for x in arguments if x not in reused]):
        return (
            f"The rest of {quoted(arguments)} is reused. Return these arrays too, or pass them in "
            "an argument that is not donated."
        )
    if not is_chosen:
        return (
            f"Do not donate {quoted(idle)}. With `eqx.filter_jit`, put what is only read in the "
            'first argument, and pass `donate="all-except-first"`. With `nnx.jit`, shorten '
            "`donate_argnums`."
        )
    return (
        f"Take {quoted(idle)} out of `donate_argnums` or `donate_argnames`. Donate only what the "
        "function returns an updated copy of."
    )


def _argument_of(path: str) -> str:
    steps = steps_of(path)
    return "".join(steps[: 2 if steps[0] in ("args", "kwargs") else 1])


def _take(counts: Counter[Hashable], key: Hashable) -> bool:
    counts[key] -= 1
    return counts[key] >= 0
