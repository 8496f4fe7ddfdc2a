"""A parameter could have a gradient, but at its values that is exactly zero, as behind dead ReLUs.

The first calls show which parameters stand still. Only then is a backward pass evaluated.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...capture.store import bytes_of
from ...compiled.layouts import PRODUCTS
from ...execute import allowance
from ...execute.frames import Frame, UnavailableError, frame_in, value_in
from ...execute.layers import gradient_at
from ...execute.recorded_trainer import RecordedTrainer
from ...execute.runs import NotReplayableError
from ...execute.training import Parameter
from ...hooks.replaying import replaying
from ...model import Finding
from ...model.findings import Severity
from ...model.progress import Progress
from ...render.units import shorten
from ...replay.plans import OutOfReachError
from ...runtime.arrays import host_blocks, is_key
from ..check import Check, Outcome, Unchecked
from ..locations import locate
from ..lost_update.states import Updates
from ..programs import has_backward
from ..sentences import joined, quoted
from .vanishing import Vanishing, is_zero, vanishing_of

_EARLY = 3
"""By this step a layer that starts at zero, or a rate that does, has let the others move."""
_FLAT = (
    "Check the scale of its inputs, its axis and its bounds. A ReLU of negative numbers, a "
    "saturated `tanh` and a softmax over one element are all flat."
)
_ZERO_FACTOR = (
    "Start from random values, since two factors that are both zero never move. If it is switched "
    "off on purpose, all is well."
)


class DeadGradients(Check):
    kind = "zero-gradient"

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        missed = 0
        for series in [*self.runs.call_buffer.functions.series.values()]:
            function = (
                series.functions[-1] if series.functions and series.count > _EARLY + 1 else None
            )
            jaxpr = function and function.kernel and function.kernel.jitted_jaxpr()
            if not (function and jaxpr and has_backward(jaxpr)):
                continue
            try:
                allowance.check()
                trainer = RecordedTrainer(self.runs, function, progress)
                if len(trainer.numbers) > _EARLY + 1 and (still := self._still(trainer)):
                    yield from self._confirmed(trainer, still, progress)
            except (OutOfReachError, NotReplayableError, UnavailableError):
                missed += 1
        yield Unchecked("the first gradients in", missed)

    def _still(self, trainer: RecordedTrainer) -> list[Parameter]:
        """Those that the first steps leave as they were. Weight decay leaves their moments so."""
        training, updates = trainer.training, trainer.updates()
        versions = Updates(trainer.jaxpr, self.sites).results
        moved = [n for n, result in updates.items() if versions[result].has_gradient]
        moved += [n for n in training.trained if n not in updates]  # Other code updates them.
        if not (parameters := [x for x in training.parameters if x.position in moved]):
            return []
        # The very first call may get them in another sharding.
        steps = trainer.steps([trainer.numbers[1], trainer.numbers[_EARLY]])
        before, after = ([_checksum(x.inputs[n]) for n in moved] for x in steps)
        same = {n for n, old, new in zip(moved, before, after, strict=True) if old == new}
        moments = {training.body.inputs[n].shape for n in same - {*training.trained}}
        return [x for x in parameters if x.position in same or x.value.shape in moments]

    def _confirmed(
        self, trainer: RecordedTrainer, dead: list[Parameter], progress: Progress
    ) -> Iterator[Finding]:
        training, updates = trainer.training, trainer.updates()
        numbers = trainer.numbers[_EARLY], trainer.numbers[-1]
        for number in numbers:
            progress(f"Checking the gradients of step {number:,}", None)
            allowance.check()
            step = next(trainer.steps([number]))
            frame = trainer.frame(step)
            gradients = ((x, gradient_at(trainer, frame, x, updates)) for x in dead)
            dead = [x for x, gradient in gradients if gradient is not None and is_zero(gradient)]
            if not dead or _is_dummy(step.inputs, training.state) or _has_converged(trainer, frame):
                return
        first = next(x for layer in training.layers.values() for x in layer if x in dead)
        holders, gradient = training.gradient_of(first, updates.get(first.position)) or ((), None)
        inner = frame_in(frame, holders)
        if vanishing := inner and gradient and vanishing_of(inner, gradient):
            yield _finding(trainer, dead, vanishing, numbers)


def _checksum(array: Any) -> list[int]:
    return [zlib.crc32(bytes_of(x).data) for x in host_blocks(array)]


def _is_dummy(inputs: Sequence[Any], state: Sequence[int]) -> bool:
    """True for a batch of zeros or ones, with which a step is only timed."""
    batch = [x for n, x in enumerate(inputs) if n not in state and np.size(x) > 1 and not is_key(x)]
    with replaying():
        return bool(batch) and len(np.unique(np.asarray(max(batch, key=np.size)))) == 1


def _has_converged(trainer: RecordedTrainer, frame: Frame) -> bool:
    losses = [value_in(frame, *x) for x in trainer.training.losses]
    return bool(losses) and all(x is not None and is_zero(x) for x in losses)


def _finding(
    trainer: RecordedTrainer, dead: list[Parameter], vanishing: Vanishing, steps: tuple[int, int]
) -> Finding:
    (node, factor), training = vanishing, trainer.training
    forward = node if node.primal is None else training.graph.nodes[node.primal]
    names = [shorten(x.value.name or f"argument {x.position}", 60) for x in dead]
    operation = f"`{forward.title or forward.call.name or forward.op}`"
    factor = factor if forward.op in PRODUCTS or forward.call.name in ("*", "multiply") else None
    if factor:
        zeros = f"`{shorten(factor.name, 60)}`, which is all zeros" if factor.name else "zeros"
        why = f"It vanishes on this line, where it is multiplied by {zeros}."
    else:
        why = f"It vanishes on this line, where {operation} is flat at all of its inputs."
    when = f"at steps {steps[0]:,} and {steps[1]:,}"
    fact = f"The gradient of {quoted(names, 3)} is exactly zero {when}."
    # A part of a model may be switched off. With only biases left, it learns nothing.
    largest = max(len(x.inner.shape) for x in training.parameters)
    is_whole = all(x in dead for x in training.parameters if len(x.inner.shape) >= min(largest, 2))
    severity: Severity = "warning" if is_whole else "note"
    title, remedy = f"The gradient of {quoted(names, 1)} is zero", _ZERO_FACTOR if factor else _FLAT
    finding = Finding("zero-gradient", severity, forward.location, title, joined(fact, why), remedy)
    finding.cause, finding.subject, finding.phase = "vanished", names[0], "backward"
    finding.trace, finding.step = trainer.trace, steps[1]
    finding.node = None if trainer.is_rewritten else node.id
    locate(finding, forward)
    return finding
