"""What a training step must offer to be evaluated at any step number."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..model import Location, Node, Trace
from .frames import Frame
from .training import TrainingGraph


class TrainingStep(NamedTuple):
    number: int
    inputs: Sequence[Any]


class Place(NamedTuple):
    """Where a training step ran."""

    call: int
    loop_steps: dict[int, int]


class Trainer(Protocol):
    """A training step that can be evaluated at any step number."""

    training: TrainingGraph
    trace: Trace | None
    is_rewritten: bool
    """Whether its nodes are not those of the trace's graph."""

    def place(self, number: int) -> Place: ...

    def steps(self, numbers: Sequence[int]) -> Iterator[TrainingStep]:
        """The inputs of these steps, in order. A step's arrays may be deleted by the next."""

    def parameters_after(self, step: TrainingStep, frame: Frame) -> Mapping[int, Any]:
        """The next step's parameters, by position. Call it last: it may delete the inputs."""

    def fits(self, number: int) -> bool:
        """Whether a step's inputs have the shapes that `frame` needs."""

    def continues(self, number: int) -> bool:
        """False if the step after this one begins with parameters that do not come of it."""

    def frame(self, step: TrainingStep) -> Frame: ...

    def updates(self) -> Mapping[int, int]:
        """For each input that the step itself replaces, the position of the result that does."""

    def update_site(self, position: int) -> tuple[Location | None, Node | None]:
        """Where a parameter gets its next value. The node is None outside the step's own graph."""
