"""Compiles each likely change to a program, and keeps those that lower its peak."""

import numbers
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...model import Node
from ...model.memory import Advice, Memory
from ...model.progress import Progress
from ...pysource.sites import at_user
from ...render.memory import advice_text
from ...render.progress import shown_progress
from ...render.rows import Rows
from ...transforms.checkpointing import with_checkpoints
from ..arithmetic import flops_of
from ..modules import module_of
from ..programs import CompiledProgram, evaluator_of
from .assignment import protos_of
from .edits import Edit, edits_for
from .layout import layout_of
from .report import peak_bytes_of, peak_of, report_of

_LEAST_GAIN = 0.02


def memory_of(program: CompiledProgram) -> Memory:
    """The report of a program, made once."""
    return adviser_of(program).memory


def adviser_of(program: CompiledProgram) -> "Adviser":
    if Adviser not in program.reports:
        memory = program.reports[Memory] = report_of(program)
        memory._adviser = program.reports[Adviser] = Adviser(program, memory)
        if program.log:
            program.log.section(Memory).append(memory)
    adviser: Adviser = program.reports[Adviser]
    return adviser


class Adviser:
    def __init__(self, program: CompiledProgram, memory: Memory) -> None:
        self._program, self.memory = program, memory
        self._edits: list[Edit] | None = None
        self._tried: dict[tuple[int, ...], Advice] = {}

    def __call__(self, budget: float | None) -> list[Advice]:
        with shown_progress() as progress:
            return self.advise(budget, progress)

    def advise(self, budget: float | None, progress: Progress) -> list[Advice]:
        is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
        if budget is not None and not (is_number and budget > 0):
            raise ValueError(
                f"{at_user()}budget_bytes is {budget!r:.80}. Pass a number of bytes above 0, such "
                "as 80 * 2**30, or None."
            )
        peak = self.memory.peak_bytes
        found = [] if budget is not None and peak <= budget else self._helpful(budget, progress)
        self.memory.advice = found
        return Rows(found, partial(advice_text, self.memory, budget, len(self._tried)))

    def for_loop(self, loop: Node, progress: Progress) -> list[Advice]:
        """The changes to one loop, whether they help or not."""
        progress(f"Compiling {self._program.name} with checkpoints", None)
        edits = enumerate(self._likely_edits())
        return [self._try((n,)) for n, x in edits if x.is_of_loop and loop.id in x.covers]

    def _helpful(self, budget: float | None, progress: Progress) -> list[Advice]:
        edits, singles = self._likely_edits(), []
        for number, edit in enumerate(edits):
            progress(f"Compiling a change: {edit.action}", number / len(edits))
            singles.append(self._try((number,)))
        found = [x for x in singles if _is_lower(x.peak_bytes, self.memory.peak_bytes)]
        if budget is not None and all(x.peak_bytes > budget for x in found):
            found += self._combined(singles, budget, progress)

        def rank(advice: Advice) -> tuple[float, ...]:
            fits = budget is not None and advice.peak_bytes <= budget
            return (0, advice.flops, advice.peak_bytes) if fits else (1, advice.peak_bytes)

        return sorted(found, key=rank)

    def _likely_edits(self) -> list[Edit]:
        program = self._program
        if not program.has_nodes:
            reason = "JAX no longer has its jaxpr" if program.jaxpr is None else _OWN_OPTIONS
            raise ValueError(
                f"{at_user()}`{program.name}` cannot be compiled with changes, since {reason}. "
                "Pass the function and its arguments: jaxinspect.inspect(function, *args)."
            )
        if self._edits is None:
            self._edits = edits_for(program, peak_of(program))
        return self._edits

    def _combined(
        self, singles: Sequence[Advice], budget: float, progress: Progress
    ) -> list[Advice]:
        """Add changes to the best one, for as long as each helps and the budget is not met."""
        edits = self._likely_edits()
        order = sorted(range(len(edits)), key=lambda n: singles[n].peak_bytes)
        chosen = tuple(order[:1])
        for number in order[1:]:
            best = self._try(chosen)
            if best.peak_bytes > budget and not any(
                _clash(edits[number], edits[n]) for n in chosen
            ):
                progress(f"Compiling with one more change: {edits[number].action}", None)
                if _is_lower(self._try((*chosen, number)).peak_bytes, best.peak_bytes):
                    chosen += (number,)
        found = [self._try(chosen)] if len(chosen) > 1 else []
        return [x for x in found if _is_lower(x.peak_bytes, self.memory.peak_bytes)]

    def _try(self, chosen: tuple[int, ...]) -> Advice:
        if chosen not in self._tried:
            program, edits = self._program, [self._likely_edits()[n] for n in chosen]
            assert program.jaxpr is not None
            function = evaluator_of(program.jaxpr)
            if plans := [plan for edit in edits for plan in edit.plans]:
                function = partial(with_checkpoints, program.jaxpr, program.graph, plans)
            donated = program.options.donated.union(*(x.donated for x in edits))
            compiled, dump = program.compile(function, replace(program.options, donated=donated))
            module = module_of(compiled)
            first, *others = edits
            self._tried[chosen] = Advice(
                first.location,
                first.action + "".join(f"; and at {x.location}, {x.action}" for x in others),
                peak_bytes_of(compiled, layout_of(protos_of(compiled, dump), module)),
                max(flops_of(compiled, module) - self.memory.flops, 0.0),
                first.node,
            )
        return self._tried[chosen]


_OWN_OPTIONS = "it was compiled with options that the executable does not tell"


def _is_lower(peak: int, before: int) -> bool:
    return peak <= (1 - _LEAST_GAIN) * before


def _clash(one: Edit, other: Edit) -> bool:
    return bool(one.covers & other.covers or one.donated & other.donated)
