"""A tracer outlives its trace."""

import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from types import CodeType
from typing import Any

from ..hooks.active_traces import ActiveTrace, trace_closed, trace_opened
from ..hooks.events import handles, recording_ended
from ..hooks.origins import Origin
from ..jaxpr import jaxprs
from ..model import Finding, Location, Trace
from ..pysource.frames import (
    Owner,
    frames_of,
    installed_module,
    is_jax,
    locals_of,
    outward,
    owner_of,
)
from ..pysource.functions import Invocation, code_of
from ..pysource.objects import NamedValue, values_within
from ..pysource.reach import ReachableValues, ValueAccess
from ..recorder.samples import spelled
from ..runtime import tracers
from .check import Evidence
from .exceptions import ErrorCheck, Failure, LazyFinding
from .sentences import joined

_MOST_SEARCHES = 3
"""How many traces of one function, from one line, are searched for leaks."""
_REMEDY = (
    "Return the value from the function (with `has_aux=True` under grad, as the carry or an "
    "output under scan), and store it outside. Build a cached constant before the trace, with "
    "NumPy, or under `jax.ensure_compile_time_eval()`."
)
_AS_A_RESIDUAL = (
    "A `custom_vjp` rule cannot close over a traced value. Pass it to the function as an argument, "
    "return it among the residuals, and give it a cotangent."
)
_MOST_PLACES = 200
_LINEN = {
    "scan": "nn.scan", "while": "nn.while_loop", "cond": "nn.cond", "switch": "nn.switch",
    "jit": "nn.jit", "vmap": "nn.vmap", "checkpoint": "nn.remat",
}  # fmt: skip
_OWN_TRANSFORMATIONS = {
    "numpyro": {name: f"numpyro.contrib.control_flow.{name}" for name in ("scan", "cond")},
    "flax": _LINEN,
    "haiku": {"scan": "hk.scan", "while": "hk.while_loop", "cond": "hk.cond", "vmap": "hk.vmap"},
}


@dataclass
class _EscapedTracer:
    """A tracer that was stored outside its trace."""

    finding: Finding
    tracer: int
    """The tracer's `id`."""
    holder: str
    is_held: Callable[[], bool]
    """Tests whether the holder still has a tracer. A program may put a concrete value back."""


class Leaks(ErrorCheck):
    kind = "leak"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._calls = weakref.WeakKeyDictionary[ActiveTrace, Invocation]()
        self._writes_nothing = weakref.WeakKeyDictionary[ActiveTrace, CodeType | None]()
        """For a scope, the function just searched inside it and found to write nothing."""
        self._searches: Counter[Hashable] = Counter()
        self._escapes: list[_EscapedTracer] = []
        self._holders: dict[str, dict[int, str]] = {}
        """Where library objects hold tracers, by the name of the traced function."""

    def findings(self) -> Iterator[Finding]:
        if fatal := self.fatal():
            yield fatal
        for escape in self._escapes:
            if escape.is_held() and not (fatal and fatal.location == escape.finding.location):
                yield escape.finding

    @handles(trace_opened)
    def on_trace_opened(self, active: ActiveTrace, origin: Origin) -> None:
        if origin.is_users and (trace := self.traces.of(active)):
            self._searches[key := (trace.name, trace.kind, trace.location)] += 1
            if self._searches[key] <= _MOST_SEARCHES and active.exit_token is not None:
                self._calls[active] = origin.call or Invocation(origin.function)

    @handles(trace_closed)
    def on_trace_closed(self, active: ActiveTrace, error: BaseException | None) -> None:
        call, trace = self._calls.pop(active, None), self.traces.of(active)
        if call and trace and (error is None or jaxprs.is_checking_leaks()):
            for write in self._writes(call, active):
                held = [
                    x
                    for x in values_within(write.place, closures=True)
                    if _is_made_in(active, x.value)
                ]
                if held:
                    self._escapes += self._escaped(held, write, active, trace)
            if active.owns_jaxpr and (holders := _holders_around(active)):
                self._holders[trace.name] = holders
        super().on_trace_closed(active, error)

    def _writes(self, call: Invocation, active: ActiveTrace) -> Iterable[ValueAccess]:
        """Return what a call assigns to. `jit(grad(f))` is two scopes, but searches `f` once."""
        code = code_of(call.function)
        is_searched = code is not None and self._writes_nothing.get(active) is code
        writes = [] if is_searched else ReachableValues(call).writes
        if active.parent:
            is_first = active.parent not in self._writes_nothing
            self._writes_nothing[active.parent] = code if is_first and not writes else None
        return {x.place.path: x for x in writes}.values()

    @handles(recording_ended)
    def on_recording_ended(self, error: BaseException | None) -> None:
        super().on_recording_ended(error)
        self._escapes = [replace(x, is_held=lambda: True) for x in self._escapes if x.is_held()]

    def _escaped(
        self, held: list[NamedValue], write: ValueAccess, active: ActiveTrace, trace: Trace
    ) -> Iterator[_EscapedTracer]:
        at = self.sites.at(write.code, 0).location
        stored = replace(at, line=write.node.lineno)
        is_held = (lambda: False) if jaxprs.is_checking_leaks() else _holder_test(write.place)
        for index, place in enumerate(held[:16]):
            made = self._creation_line(place.value, active) or stored
            owner = f"`{trace.name}`, traced by {trace.kind}"
            finding = self._finding(place.value, made, owner, place.path, stored)
            finding.trace = trace
            if active.parent and _is_argument(write):
                # The enclosing trace most likely made that container, and drops it.
                finding.severity = "note"
            yield _EscapedTracer(
                finding, id(place.value), place.path, is_held if index == 0 else lambda: False
            )

    def _creation_line(self, tracer: Any, active: ActiveTrace | None) -> Location | None:
        traceback = tracers.traceback_of(tracer)
        if active and active.tape and (variable := active.variable_of(tracer)):
            made = (x.source_info.traceback for x in active.tape.eqns if variable in x.outvars)
            traceback = next(made, traceback)
        return self.sites.locate(frames_of(traceback))

    def _finding(
        self, tracer: Any, made: Location, owner: str, holder: str | None, stored: Location | None
    ) -> Finding:
        kept = f"is kept in `{holder}`" if holder else "was stored outside it"
        message = (
            f"A tracer ({spelled(tracer)}) made inside {owner}{',' if ',' in owner else ''} {kept}"
            f"{f' at {stored}' if stored else ''}, and so leaked: it escaped by a side effect, "
            "and has no value once the trace ends."
        )
        subject = holder.partition("[")[0] if holder else ""
        title = f"A tracer leaked into `{subject}`" if holder else "A tracer leaked"
        related = {"stored": stored} if stored and stored != made else {}
        return Finding(
            self.kind,
            "warning",
            made,
            title,
            joined(message),
            _REMEDY,
            related=related,
            cause="escaped",
            subject=subject,
        )

    def explain(self, failure: Failure, active: ActiveTrace | None) -> LazyFinding:
        assert failure.site
        used = failure.site.location
        tracer = next(iter(failure.escaped or failure.rejected_tracers), None)
        known = [x for x in self._escapes if tracer is None or x.tracer == id(tracer)]
        if not known and self._creation_line(tracer, None) is None:  # From a trace not searched.
            known = [x for x in self._escapes if x.is_held()]
        holder: str | None = None
        if known:
            finding, holder = known[-1].finding, known[-1].holder
        elif tracer is not None:
            kind, name = tracers.traced_function_of(tracer) or ("", "")
            owner = (
                f"`{name}`, traced by {kind}"
                if name not in ("", "<unknown>")
                else "a transformed function"
            )
            made = self._creation_line(tracer, None) or used
            library = _library_that_made(tracer)
            holder = failure.name_of(tracer)
            # If the user's own expression spells the tracer, then the user has stored it.
            if library and not any(x.value is tracer for x in failure.variables):
                held = self._holders.get(name, {})
                holder = holder or held.get(id(tracer)) or next(iter(held.values()), None)
                finding = self._finding(tracer, made, owner, holder, None)
                package = library.partition(".")[0]
                finding.message += f" `{package}` made it and kept it, when this line called it."
                finding.remedy = _remedy_for(library, kind)
            else:
                finding = self._finding(tracer, made, owner, holder, None)
                if failure.is_in_backward_rule:
                    finding.remedy = _AS_A_RESIDUAL
                elif holder and "." in holder:
                    finding.remedy += " If a pytree holds it, make it a leaf, and not static."
        else:
            finding = Finding(
                self.kind,
                "error",
                used,
                "A tracer leaked",
                f"{failure.text}.",
                _REMEDY,
                cause="escaped",
            )
        alias = None if tracer is None else failure.name_of(tracer)
        how = f" as `{alias}`" if alias and alias != holder else ""
        message = joined(finding.message, f"JAX raised when it was used{how} at {used}.")
        finding = replace(
            finding, severity="error", message=message, related=finding.related | {"used": used}
        )
        return lambda: finding


def _is_made_in(active: ActiveTrace, value: Any) -> bool:
    """A gradient has a trace of its own inside a `shard_map`, which wraps the shards' tracers."""
    layers = tracers.unwrapped(value) if active.kind == "shard_map" else [value]
    return any(map(active.owns, layers))


def _is_argument(write: ValueAccess) -> bool:
    """Whether a function writes into one of its own arguments."""
    code, name = write.code, re.split(r"[.\[]", write.place.path)[0]
    return name != "self" and name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _holder_test(place: NamedValue) -> Callable[[], bool]:
    """Return a test for whether a variable still holds a tracer, by repeating its lookup."""
    look = place.links[-1][0] if place.links and tracers.is_tracer(place.value) else None
    holder = None if look else place.value

    def is_held() -> bool:
        try:
            value = look() if look else holder
        except (AttributeError, LookupError, ValueError):
            return False
        return any(
            tracers.is_tracer(x.value) for x in values_within(NamedValue("", value), closures=True)
        )

    return is_held


def _library_that_made(tracer: Any) -> str:
    """Return the library module that the user's line called to make a tracer, or ""."""
    files = (code.co_filename for code, _ in frames_of(tracers.traceback_of(tracer)))
    beneath = takewhile(lambda file: owner_of(file) is not Owner.USER, files)
    modules = [installed_module(file) for file in beneath if owner_of(file) is Owner.LIBRARY]
    return next(filter(None, reversed(modules)), "")


def _holders_around(active: ActiveTrace) -> dict[int, str]:
    """Find the scope's tracers in the objects whose methods are on the stack, by `id`.

    NumPyro's handlers keep a key in this way, and Linen its parameters. By the time that JAX
    complains of such a tracer, those methods may have returned.
    """
    frames = [x for x in outward(sys._getframe()) if not is_jax(x)]
    owners = [owner_of(x.f_code.co_filename) for x in frames]
    if owners[:1] != [Owner.USER]:  # A library's own transformation takes care of its state.
        return {}
    frames = frames[: len(owners) - owners[::-1].index(Owner.USER)]
    if Owner.LIBRARY not in owners[: len(frames)]:
        return {}
    objects = {id(x["self"]): x["self"] for x in map(locals_of, frames) if "self" in x}
    holders: dict[int, str] = {}
    for holder in objects.values():
        for place in values_within(NamedValue(type(holder).__name__, holder), _MOST_PLACES):
            if active.owns(place.value):
                holders.setdefault(id(place.value), place.path)
    return holders


def _remedy_for(module: str, transformation: str) -> str:
    """Suggest the library's own version of a transformation, such as `nn.scan`."""
    package = module.partition(".")[0]
    known = {} if module.startswith("flax.nnx") else _OWN_TRANSFORMATIONS.get(package, {})
    own = next((name for kind, name in known.items() if transformation.startswith(kind)), None)
    return (
        f"JAX's own {transformation or 'transformation'} cannot carry the state that `{package}` "
        f"keeps between calls. Use {f'`{own}`' if own else 'its version, if it has one,'} in its "
        "place. Or make that call before the function, and pass in what it gives."
    )
