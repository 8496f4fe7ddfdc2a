"""An input that gets no gradient, whatever its value."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from ...hooks import differentiation
from ...hooks.differentiation import Gradient
from ...hooks.scopes import Scope
from ...model import Finding, Location, Trace
from ..check import Check, Evidence
from ..places import module_at, node_at
from .inputs import Leaf, definition_of, leaves_of, skipped_floats
from .watch import Verdict, Watch
from .wording import blocked_finding, skipped_finding, unused_finding

_WATCHED = 3
"""Of the gradients with one function, line and types."""


@dataclass
class _Case:
    trace: Trace
    definition: Location | None
    leaves: list[Leaf]
    verdict: Verdict


class ZeroGradients(Check):
    kind = "zero-gradient"
    hooks: ClassVar = {"inputs without a gradient": differentiation.install}

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._seen: Counter[Hashable] = Counter()
        self._cases: list[_Case] = []
        self._skipped: list[Finding] = []

    def on_differentiating(self, gradient: Gradient) -> None:
        trace = self.traces.of(gradient.scope)
        if not (trace and self.traces.is_users(gradient.scope)) or _is_in_rule(gradient.scope):
            return
        key = _key_of(trace)
        self._seen[key] += 1
        if self._seen[key] <= _WATCHED and (trace.kind == "grad" or gradient.is_asked_by_user()):
            gradient.observers.append(Watch(gradient, partial(self._keep, trace)))
            if self._seen[key] == 1 and (paths := skipped_floats(gradient)):
                self._skipped.append(skipped_finding(trace, paths))

    def _keep(self, trace: Trace, gradient: Gradient, verdict: Verdict) -> None:
        is_healthy = not (verdict.blocked or verdict.unread or verdict.discarded)
        if not is_healthy and (call := gradient.call()):
            definition = definition_of(call[0].function, self.sites)
            self._cases.append(_Case(trace, definition, leaves_of(gradient, *call), verdict))

    def findings(self) -> Iterator[Finding]:
        yield from self._skipped
        for case in self._cases:
            trace, verdict = case.trace, case.verdict
            for blocker, indices in verdict.blocked.items():
                if blocker.op == "stop_gradient" and trace.kind != "grad":
                    continue
                if leaves := [case.leaves[x] for x in indices if not case.leaves[x].is_state]:
                    finding = blocked_finding(trace, blocker, leaves, self.sites)
                    finding.node = node_at(trace, finding.location, blocker.op)
                    finding.module = module_at(trace, finding.location)
                    yield finding
            # One block of a Jacobian is often empty, and one loss may train only a part of a model.
            if case.definition and (trace.kind == "grad" or not verdict.live):
                for indices, is_read in ((verdict.unread, False), (verdict.discarded, True)):
                    if leaves := self._unexplained(case, indices):
                        yield unused_finding(trace, case.definition, leaves, is_read)

    def _unexplained(self, case: _Case, indices: Sequence[int]) -> list[Leaf]:
        working = {case.leaves[x].layer for x in case.verdict.live} - {None}
        others = [x for x in self._cases if x is not case and case.verdict.live]
        trained = {_within_argument(x.leaves[i]) for x in others for i in x.verdict.live}
        trained.update(map(_within_argument, self._healthy_leaves() if case.verdict.live else ()))
        return [
            leaf
            for leaf in (case.leaves[x] for x in indices)
            if not (leaf.is_state or leaf.path.startswith("_") or leaf.layer in working)
            and _within_argument(leaf) not in trained
        ]

    def _healthy_leaves(self) -> Iterator[Leaf]:
        """Those of each first argument, since no case was kept that would say which was meant."""
        faulty = Counter(_key_of(x.trace) for x in self._cases)
        for key, trace in {_key_of(x): x for x in self.log.traces if x.kind == "grad"}.items():
            if min(self._seen[key], _WATCHED) > faulty[key]:
                names = [_argument_of(path) for path in trace.arguments]
                for name, (path, tensor) in zip(names, trace.arguments.items(), strict=True):
                    if name == names[0] != path:
                        yield Leaf(path, tuple(map(int, tensor.shape)))


def _key_of(trace: Trace) -> Hashable:
    return trace.name, trace.location, *trace.arguments.values()


def _argument_of(path: str) -> str:
    return re.split(r"[\[.]", path, maxsplit=1)[0]


def _within_argument(leaf: Leaf) -> Hashable:
    """The same for one parameter in two functions that name their arguments differently."""
    return leaf.path.removeprefix(_argument_of(leaf.path)) or leaf.path, leaf.shape


def _is_in_rule(scope: Scope | None) -> bool:
    return scope is not None and (scope.kind.startswith("custom_") or _is_in_rule(scope.parent))
