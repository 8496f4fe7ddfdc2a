"""A donated array is used again, or a donation is wasted."""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import compress
from typing import Any

import jax

from ...graph.tensors import tensor_of
from ...hooks import calls, dispatch, fastpath, origins, scopes
from ...hooks.scopes import Scope
from ...jaxpr import jaxprs
from ...model import Finding, Location
from ...pysource.functions import Invocation
from ...recorder.caches import Callee
from ...recorder.identity import IdentityMap
from ...recorder.samples import spelled
from ...recorder.traces import paths_of
from ..check import Evidence
from ..errors.failure import Failure
from ..errors.watch import ErrorCheck, Explanation
from ..python.places import within
from ..python.syntax import text_at
from ..sentences import clipped, joined, listed, quoted
from . import gifts
from .gifts import Donor, Gift
from .waste import waste_of

_USED = "A donated array is used again"
_COPY_IT = (
    "Use the call's result from there on. To keep the old value, copy it first with `jnp.copy` "
    "(assignment makes no copy), or do not donate that argument."
)


class Donations(ErrorCheck):
    kind = "donation"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._donors = IdentityMap[dict[Any, Donor]]()
        self._wasted: list[Finding] = []
        self._doubled: list[str] = []
        """The parameters to which the latest donating call gave one array."""

    def findings(self) -> Iterator[Finding]:
        if fatal := self.fatal():
            yield fatal
        yield from self._wasted

    def on_donating(
        self, function: Any, jit_info: Any, args: Any, kwargs: Any, params: Any
    ) -> None:
        call = origins.jit_invocation(function, jit_info, args, kwargs)
        leaves = _leaves(call)
        is_traced = scopes.is_staging() or any(isinstance(x, jax.core.Tracer) for x in leaves)
        if not is_traced and origins.is_dispatching(sys._getframe()):
            donor = self._donor(call, params)
            self._doubled = _doubled(donor, leaves)
            if not any(map(gifts.is_deleted, leaves)):
                gifts.note(donor, leaves)

    def on_resolved(self, callee: Callee) -> None:
        if not (callee.params and any(callee.params["donated_invars"])):
            return
        function, info = fastpath.parts_of(callee.jitted)
        call = origins.jit_invocation(function, info, callee.args, callee.kwargs)
        donor = self._donor(call, callee.params)
        leaves_of = calls.flattener(callee.jitted, callee.args, callee.kwargs)

        def note_call(args: Any, kwargs: Any, _: Any) -> None:
            gifts.note(donor, leaves_of(args, kwargs) if leaves_of else args)

        callee.watchers.append(note_call)

    def on_ended(self, error: BaseException | None) -> None:
        super().on_ended(error)
        self._donors.clear()

    def _donor(self, call: Invocation, params: dict[str, Any]) -> Donor:
        jaxpr, flags = params["jaxpr"], params["donated_invars"]
        known = self._donors.setdefault(jaxprs.open_jaxpr(jaxpr), dict)
        if flags not in known:
            origin = origins.of_jit(call, sys._getframe())
            paths = [path or "an argument" for path in paths_of(origin)[1]]
            mask = flags[len(flags) - len(paths) :]
            known[flags] = donor = Donor(origin.name, mask, [*compress(paths, mask)])
            if origin.is_users:
                given = map(tensor_of, compress(jaxpr.in_avals, flags))
                results = [*map(tensor_of, jaxpr.out_avals)]
                pairs = [*zip(donor.paths, given, strict=False)]
                is_chosen, at = origin.call is origin.jit_call, self.sites.here()
                self._wasted += filter(None, [waste_of(donor.name, pairs, results, at, is_chosen)])
        return known[flags]

    def explain(self, failure: Failure, scope: Scope | None) -> Explanation:
        assert failure.site
        used = failure.site.location
        places = [y for x in failure.variables for y in within(x)]
        deleted = [
            x for x in (*failure.operands, *(x.value for x in places)) if gifts.is_deleted(x)
        ]
        if "deleted" not in str(failure.error):
            finding = self._donated_twice(failure, used)
        elif found := gifts.find(deleted):
            finding = self._used_again(*found, failure)
        else:
            finding = self._used_unknown(failure, deleted)
        return lambda: finding

    def _used_again(self, gift: Gift, path: str, array: Any, failure: Failure) -> Finding:
        assert failure.site
        donor, _, code, offset = gift
        site = self.sites.at(code, offset)
        used, name = failure.site.location, failure.name_of(array)
        message = joined(
            f"The call `{clipped(text_at(site), 80)}` donated `{path}` ({spelled(array)}) to "
            f"`{donor.name}`, which deleted the array to reuse its buffer.",
            f"It is used again{f' as `{name}`' if name else ''} at {used}, in "
            f"`{clipped(text_at(failure.site), 80)}`.",
        )
        return Finding(
            self.kind, "error", site.location, _USED, message, _COPY_IT, related={"use": used}
        )

    def _used_unknown(self, failure: Failure, deleted: list[Any]) -> Finding:
        assert failure.site
        name = failure.name_of(deleted[0]) if deleted else None
        message = (
            f"{f'`{name}`' if name else 'An array'} is used here after it was donated or deleted. "
            "No recorded call of a jitted function took it: it may have gone to an executable from "
            "`compile()`, to `device_put`, or to a call before the recording."
        )
        return Finding(self.kind, "error", failure.site.location, _USED, message, _COPY_IT)

    def _donated_twice(self, failure: Failure, used: Location) -> Finding:
        names: dict[int, list[str]] = {}
        for place in (y for x in failure.variables for y in within(x)):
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
        return Finding(self.kind, "error", used, "A donated array is passed twice", message, remedy)


def _doubled(donor: Donor, leaves: list[Any]) -> list[str]:
    counts = Counter(id(x) for x in leaves if isinstance(x, jax.Array))
    donated = zip(donor.paths, compress(leaves, donor.mask), strict=False)
    return [path for path, array in donated if counts[id(array)] > 1]


def _leaves(call: Invocation) -> list[Any]:
    statics = call.static_numbers, call.static_names
    return dispatch.parse_arguments(call.args, call.kwargs, *statics)[1]
