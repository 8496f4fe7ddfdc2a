"""Which values of a jaxpr are new versions of its inputs."""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...capture.kernels import Kernel
from ...hooks import tags
from ...jaxpr.jaxprs import Equation, Jaxpr, Literal, open_jaxpr
from ...model.primitives import COPIES, RESHAPES, Link
from ...model.tensor import squeezed
from ...pysource.sites import Sites
from ...replay.plans import LogReader, OutOfReachError
from ..programs import LocatingAnalysis, has_backward

_SAME = COPIES | {"select_n", "max", "min", "clamp"}


@dataclass(frozen=True)
class Version:
    """How a value derives from the inputs, each given by its position."""

    whole: frozenset[int] = frozenset()
    """The inputs that it equals, but for what was added to them."""
    decayed: frozenset[int] = frozenset()
    """Likewise, but for a scalar factor too, as in a moving average."""
    is_changed: bool = False
    has_gradient: bool = False
    """Whether it depends on a backward pass."""

    @property
    def of(self) -> frozenset[int]:
        """The inputs that it is a new version of."""
        return (self.whole or self.decayed) if self.is_changed else frozenset()


class Versions(LocatingAnalysis[Version]):
    bottom = Version()

    def join(self, facts: Sequence[Version]) -> Version:
        return Version(
            frozenset(n for x in facts for n in x.whole),
            frozenset(n for x in facts for n in x.decayed),
            any(x.is_changed for x in facts),
            any(x.has_gradient for x in facts),
        )

    def apply(self, eqn: Equation, operands: Sequence[Version]) -> Sequence[Version]:
        if tags.marks_of(eqn.source_info.name_stack).is_backward:
            return [Version(has_gradient=True)] * len(eqn.outvars)
        if eqn.primitive.name == "device_put":  # It may place several arrays at once.
            return operands
        return super().apply(eqn, operands)

    def transfer(self, eqn: Equation, operands: Sequence[Version]) -> Sequence[Version]:
        has_gradient = any(x.has_gradient for x in operands)
        version = replace(self._carried(eqn, operands), has_gradient=has_gradient)
        return [version] * len(eqn.outvars)

    def _carried(self, eqn: Equation, operands: Sequence[Version]) -> Version:
        op, shapes = eqn.primitive.name, [np.shape(x.aval) for x in eqn.invars]
        if op in ("add", "sub", "dynamic_update_slice") or op.startswith("scatter"):
            terms = zip(operands[: 2 if op == "add" else 1], shapes, strict=False)
            alike = [x for x, shape in terms if shape == np.shape(eqn.outvars[0].aval)]
            return replace(self.join(alike), is_changed=True)
        if op == "mul":
            for scaled, factor in ((0, 1), (1, 0)):
                if type(eqn.invars[factor]) is Literal or (shapes[scaled] and not shapes[factor]):
                    given = operands[scaled]
                    return replace(given, whole=frozenset(), decayed=given.whole or given.decayed)
        if op in RESHAPES and squeezed(shapes[0]) == squeezed(np.shape(eqn.outvars[0].aval)):
            return operands[0]
        if op in _SAME:
            return self.join(operands[1:] if op == "select_n" else operands)
        return self.bottom


class Updates(Versions):
    """What one function does to its inputs."""

    def __init__(self, jaxpr: Jaxpr, sites: Sites, gradients: Container[int] = ()) -> None:
        """`gradients` has the inputs that come from a backward pass of another function."""
        super().__init__(sites)
        self.steps: dict[int, tuple[Equation, ...]] = {}
        """For each input, the path of the first equation that adds a gradient's step to it."""
        self.evolving: set[int] = set()
        """The inputs whose steps a loop carries on."""
        inputs = [
            Version(has_gradient=True) if n in gradients else Version(frozenset([n]))
            for n in range(len(open_jaxpr(jaxpr).invars))
        ]
        self.results = self.run(jaxpr, inputs)

    def transfer(self, eqn: Equation, operands: Sequence[Version]) -> Sequence[Version]:
        results = super().transfer(eqn, operands)
        is_sum = eqn.primitive.name in ("add", "sub")
        if is_sum and results[0].has_gradient and not self._is_in_a_loss():
            for position in results[0].of:
                self.steps.setdefault(position, tuple(self.path))
        return results

    def _loop(
        self, tests: Sequence[Link[Any]], step: Link[Any], operands: list[Version]
    ) -> list[Version]:
        results = super()._loop(tests, step, operands)
        carried = (operands[n] for n in step.carried_operands)
        self.evolving.update(n for x in carried if x.has_gradient for n in x.of)
        return results

    def _is_in_a_loss(self) -> bool:
        """There, `y - prediction` looks like a step once the prediction has been trained."""
        return any(tags.marks_of(x.source_info.name_stack).is_differentiated for x in self.path)


class Gradients:
    """Knows the jitted functions that only take a gradient, and leave the step to other code."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._known: dict[Kernel, list[int]] = {}

    def of(self, kernel: Kernel) -> list[int]:
        """The positions of the results that depend on its backward pass."""
        if kernel not in self._known:
            jaxpr = kernel.jitted_jaxpr()
            updates = Updates(jaxpr, self._sites) if jaxpr and has_backward(jaxpr) else None
            results = updates.results if updates and not updates.steps else ()
            self._known[kernel] = [n for n, x in enumerate(results) if x.has_gradient]
        return self._known[kernel]

    def given_to(self, log: LogReader, index: int) -> set[int]:
        """The arguments of a call that come from such a function."""
        found = set[int]()
        with suppress(OutOfReachError):
            call = log.operation(index)
            for position, value in enumerate(call.arguments):
                maker = log.maker_of(value)
                is_other = maker and maker.kernel is not call.kernel
                if maker and is_other and maker.results.index(value) in self.of(maker.kernel):
                    found.add(position)
        return found
