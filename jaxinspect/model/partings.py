"""What a comparison of two runs found."""

from dataclasses import dataclass, field

from .events import Trace
from .graph import Phase
from .location import Location
from .text import for_stdout, printable


@dataclass(eq=False, slots=True)
class Operand:
    """One element of an array, on both sides."""

    name: str
    ours: str
    theirs: str

    def __repr__(self) -> str:
        return printable(f"<Operand {self.name}: {self.ours} against {self.theirs}>")


@dataclass(eq=False, slots=True)
class Parting:
    """The first operation at which two runs differ by more than rounding explains."""

    cause: str
    """A fixed word, such as `cancellation`."""
    message: str
    error: float
    """The relative error of its result. NaN if the other side has no such value."""
    node: int | None = None
    """The id of its node in the program's graph. None for an argument, or on the other side."""
    location: Location | None = None
    path: str = ""
    """The module that ran the line, such as `model.blocks[4].attention`."""
    phase: Phase = "forward"
    loop_steps: dict[int, int] = field(default_factory=dict)
    """By node id, the step of each loop around it, the outermost first."""
    inherited: float = 0.0
    """The relative error that its operands already had."""
    operands: list[Operand] = field(default_factory=list)
    other_location: Location | None = None
    """The line of the other function."""
    lines: list[Location] = field(default_factory=list)
    """Against reference arrays: the lines after the last match that lead to the first mismatch."""

    @property
    def step(self) -> int | None:
        """That of the outermost loop around it."""
        return next(iter(self.loop_steps.values()), None)

    @property
    def where(self) -> str:
        """Its line, function, module, loop steps and pass, in words."""
        at = self.location
        place = [f"{at}, in {at.function}" if at else "", self.path and f"of {self.path}"]
        place += [f"loop step {step:,}" for step in self.loop_steps.values()]
        place += ["backward pass"] if self.phase == "backward" else []
        return ", ".join(filter(None, place))

    @for_stdout
    def __str__(self) -> str:
        at = self.location
        lines = [f"They part at {self.where}"] if self.where else []
        lines += [f"    {at.text}"] if at and at.text else []
        lines += [self.message]
        width = max((len(x.name) for x in self.operands), default=0)
        lines += [f"    {x.name:<{width}}  {x.ours}  against  {x.theirs}" for x in self.operands]
        lines += [f"    {x}  {x.text}" for x in self.lines]
        if other := self.other_location:
            lines += [f"The other side is at {other}, in {other.function}"]
            lines += [f"    {other.text}"] if other.text else []
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return printable(f"<Parting at {self.location}: {self.cause}, error {self.error:.2g}>")


@dataclass(eq=False, slots=True)
class ComparedResult:
    """One result of the program, or one reference array."""

    name: str
    error: float
    """Relative. NaN if the other side has nothing of its shape."""
    differs: bool
    node: int | None = None
    """The id of the node that gives it."""

    def __repr__(self) -> str:
        return printable(f"<ComparedResult {self.name}: error {self.error:.2g}>")


@dataclass(eq=False, slots=True)
class ComparedRun:
    """The part of a `Comparison` that is saved."""

    name: str
    against: str
    tolerance: float
    """The relative error that rounding explains."""
    results: list[ComparedResult] = field(default_factory=list)
    first: Parting | None = None
    errors: dict[int, float] = field(default_factory=dict)
    """By node id, an estimate of its largest relative error."""
    last_matched: str | None = None
    notes: list[str] = field(default_factory=list)
    trace: Trace | None = None
    step: int | None = None
    """Which call of the function of `trace` it was."""
