"""Under `vmap`, a `cond` whose predicate is batched runs every branch for every element.

JAX writes such a `cond` out in place: for each branch an `eq` on the index and the branch's own
equations, and then a `select_n` on the index. The equations of its making keep the traceback of the
call of `cond`, so this is read from any jaxpr, even one from before the recording.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ..._jax import frames
from ...jaxpr.arithmetic import Arithmetic, repeats_of
from ...jaxpr.bodies import bodies_of, walk
from ...jaxpr.jaxprs import Equation, Jaxpr, open_jaxpr
from ...model import Finding, Location, Trace
from ...pysource.frames import Owner, frames_of, owner_of, starts_staging
from ...recorder.entries import RunEntry
from ...render import units
from ..check import Check
from . import costs

_LEAST_ARITHMETIC = 1e8
_LEAST_SHARE = 0.25
_CONDS = {name for name, kind in frames.KINDS_BY_CALLER.items() if kind == "cond"}
_Branch = tuple[Location, int]


@dataclass
class _OpenCond:
    at: Location
    branch: int = -1
    predicates: set[int] = field(default_factory=set)
    """The `id` of each variable that says which elements take a branch."""


@dataclass
class _BatchedCond:
    trace: Trace | None
    elements: int
    branches: int = 0
    arithmetic: dict[int, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def avoidable(self) -> float:
        """What an element that takes the cheapest branch has no use for."""
        each = [self.arithmetic[n] for n in range(self.branches)]
        return sum(each) - min(each)


class BothBranches(Check):
    kind = "both-branches"

    def findings(self) -> Iterator[Finding]:
        self._caller_of = cache(self._cond_caller)
        self._conds: dict[Location, _BatchedCond] = {}
        self._branch_of: dict[Any, _Branch] = {}
        """By traceback, which a derivative's equations share with the original."""
        entries = [x for x in self.runs.steps.kept if x.operations]
        kept = Counter(x.series for x in entries)
        alike = defaultdict(list)
        for entry in entries:
            program = id(entry.operations[0].params.get("jaxpr")) if entry.is_call else None
            alike[entry.series, program, len(entry.operations)].append(entry)
        if not any(self._has_cond(x[0]) for x in alike.values()) or self._is_host_bound():
            return
        arithmetic, total = Arithmetic(), 0.0
        for first, *others in alike.values():
            if not (first.is_call or self._has_cond(first)):
                continue
            call = first.operations[0].params.get("jaxpr") if first.is_call else None
            jaxpr = call or self.runs.run_of(first).jaxpr
            calls = first.series.count * (1 + len(others)) / kept[first.series]
            for body in {id(x): x for x in [jaxpr, *_bodies_under(jaxpr)]}.values():
                self._find_branches(body, first.trace)
            self._charge(jaxpr, calls, arithmetic)
            total += calls * arithmetic.of_jaxpr(jaxpr)
        for at, cond in self._conds.items():
            if cond.avoidable >= max(_LEAST_ARITHMETIC, _LEAST_SHARE * total):
                yield self._finding(at, cond, total)

    def _is_host_bound(self) -> bool:
        host = costs.host_time_in(self.log)
        python = host.by_kind("program")["python"] if host else 0
        return host is not None and python > (1 - costs.LEAST_SHARE) * costs.program_seconds(host)

    def _cond_caller(self, traceback: Any) -> Location | None:
        """The user's line, if the traceback ends in their own call of `cond` or `switch`.

        That may be a library's form of it, such as `nnx.cond`.
        """
        entry_point, is_in_library = None, False
        for code, offset in frames_of(traceback):
            owner = owner_of(code.co_filename)
            if owner is Owner.USER:
                site = self.sites.at(code, offset)
                if is_in_library and entry_point not in _CONDS:  # It may have a decorator.
                    entry_point = site.callee.rpartition(".")[2]
                return site.location if entry_point in _CONDS else None
            if owner is not Owner.JAX:
                if not is_in_library and entry_point not in _CONDS:
                    break
                entry_point, is_in_library = code.co_name, True
            elif starts_staging(code):
                break
            elif not is_in_library and code.co_name not in frames.THIN_WRAPPERS:
                entry_point = code.co_name
        return None

    def _has_cond(self, entry: RunEntry) -> bool:
        outer = (x.source.traceback for x in entry.operations if x.primitive.name == "eq")
        bodies = {id(body): body for x in entry.operations for _, body in bodies_of(x)}
        eqns = (path[-1] for body in bodies.values() for path in walk(body))
        inner = (x.source_info.traceback for x in eqns if x.primitive.name == "eq")
        return any(map(self._caller_of, outer)) or any(map(self._caller_of, inner))

    def _find_branches(self, jaxpr: Jaxpr, trace: Trace | None) -> None:
        opened: list[_OpenCond] = []
        for eqn in open_jaxpr(jaxpr).eqns:
            name, traceback = eqn.primitive.name, eqn.source_info.traceback
            at = self._caller_of(traceback) if opened or name == "eq" else None
            if at and name == "eq":
                opened += [] if opened and opened[-1].at == at else [_OpenCond(at)]
                opened[-1].branch += 1
                opened[-1].predicates.add(id(eqn.outvars[0]))
                cond = self._conds.setdefault(at, _BatchedCond(trace, eqn.outvars[0].aval.size))
                cond.branches = max(cond.branches, opened[-1].branch + 1)
            elif opened and at == opened[-1].at:
                is_from_predicate = bool(eqn.invars) and id(eqn.invars[0]) in opened[-1].predicates
                if name == "select_n" and not is_from_predicate:
                    opened.pop()
                elif name != "select_n" and is_from_predicate:
                    opened[-1].predicates.add(id(eqn.outvars[0]))
            elif opened and traceback is not None:
                self._branch_of[traceback] = opened[-1].at, opened[-1].branch

    def _charge(self, jaxpr: Jaxpr, times: float, arithmetic: Arithmetic) -> None:
        for eqn in open_jaxpr(jaxpr).eqns:
            if branch := self._branch_of.get(eqn.source_info.traceback):
                self._conds[branch[0]].arithmetic[branch[1]] += times * arithmetic.of_eqn(eqn)
            else:
                for _, body in bodies_of(eqn):
                    self._charge(body, times * repeats_of(eqn), arithmetic)

    def _finding(self, at: Location, cond: _BatchedCond, total: float) -> Finding:
        which = "both branches" if cond.branches == 2 else f"all {cond.branches} branches"
        message = (
            f"Under vmap this predicate differs among the {cond.elements:,} elements, so JAX runs "
            f"{which} for every element, and then selects. Beyond the cheapest branch that is "
            f"about {cond.avoidable:.2g} FLOPs, or {units.percent(cond.avoidable, total)} of the "
            "recording's arithmetic as estimated from shapes, however few elements need it."
        )
        remedy = (
            "Use `jax.lax.map` in place of `vmap`, which keeps a real branch for each element. Or "
            "gather the elements that need the costly branch, with `jnp.nonzero(mask, size=n)`, "
            "and run it on those. If the predicate is the same for all, give it `in_axes=None`."
        )
        title = "Under vmap, a cond runs every branch"
        return Finding(
            self.kind, "note", at, title, message, remedy, trace=cond.trace, cause="batched-cond"
        )


def _bodies_under(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    eqns: Iterator[Equation] = (path[-1] for path in walk(jaxpr))
    return (body for eqn in eqns for _, body in bodies_of(eqn))
