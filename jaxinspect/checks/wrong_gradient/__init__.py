"""A custom derivative rule that disagrees with its function."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from typing import ClassVar

import jax

from ...hooks import rules, tape, transcripts
from ...hooks.rules import RuleCall
from ...jaxpr import jaxprs, silencing
from ...model import Finding
from ...model.progress import Progress
from ...pysource.frames import Owner, owner_of
from ...pysource.functions import layers_of
from ..check import Check, Evidence
from ..places import Stack
from .formulas import Formula
from .judging import Case, judge

_CALLS_KEPT = 2
"""Of those with one function, line and types."""
_MOST_KEPT = 64
_MOST_ELEMENTS = 2**22
_WRAPPER_FRAMES = 5


def _install(undo: ExitStack) -> None:
    transcripts.install(undo)
    rules.install(undo)


class WrongGradients(Check):
    kind = "wrong-gradient"
    hooks: ClassVar = {"wrong derivative rules": _install}

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._seen: Counter[Hashable] = Counter()
        self._cases: list[Case] = []

    def on_rule_called(self, call: RuleCall) -> None:
        owners = {owner_of(x.func_filename or __file__) for x in (call.function, call.rule)}
        name = call.function.func_name
        is_jax_own = owners == {Owner.JAX} and not call.is_custom_gradient
        # A transcript's jaxprs can refer to tracers, which the leak checker would report.
        if is_jax_own or len(self._cases) >= _MOST_KEPT or jaxprs.is_checking_leaks():
            return
        stack = Stack.of([tape.current_source().traceback], self.sites)
        if not stack.location or not (Owner.USER in owners or _is_wrapper(stack, owners)):
            return
        shapes = tuple(getattr(x, "shape", ()) for x in call.operands)
        key = call.function.func_src_info, stack.location, shapes, *call.varied
        self._seen[key] += 1
        if self._seen[key] > _CALLS_KEPT or sum(map(math.prod, shapes)) > _MOST_ELEMENTS:
            return
        names = call.function.arg_names or ()
        if owner_of(call.function.func_filename or __file__) is not Owner.USER:
            name, names = stack.user[0].callee or name, ()
        if len(names) != len(shapes) or not all(names):
            names = [f"args[{index}]" for index in range(len(shapes))]
        case = Case(call.keep(), name, names, stack.location, self.traces.current())
        case.x64 = jaxprs.is_x64()
        if not all(isinstance(call.operands[x], jax.Array) for x in call.varied):
            case.formula = Formula.of(layers_of(call.body)[-1])
        self._cases.append(case)

    def diagnose(self, progress: Progress) -> Iterator[Finding]:
        cases = [x for x in self._cases if x.rule.derivatives and x.rule.transcript.is_whole]
        is_staged = any(x.var for case in cases for x in case.rule.sources.values())
        runs = list(self.runs) if is_staged else []
        blamed, notes = set(), []
        for number, case in enumerate(cases):
            if (case.name, case.location) not in blamed:
                progress(f"Trying the rule of {case.name}", number / len(cases))
                with silencing.replaying(case.x64):
                    finding = judge(case, runs)
                if finding and finding.severity == "note":
                    notes.append(finding)
                elif finding:
                    blamed.add((case.name, case.location))
                    yield finding
        yield from notes[:1]


def _is_wrapper(stack: Stack, owners: set[Owner]) -> bool:
    """Whether the user called a decorator such as `eqx.filter_custom_vjp` or `custom_gradient`."""
    names = [x.code.co_qualname.replace("_", "").lower() for x in stack.library]
    is_named = any("customvjp" in x or "customjvp" in x for x in names)
    return (is_named and len(names) <= _WRAPPER_FRAMES) or (owners == {Owner.JAX} and not names)
