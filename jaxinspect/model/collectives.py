"""Where a compiled program keeps its arrays, and what it sends between devices."""

from dataclasses import dataclass, field

from .events import Trace
from .graph import Phase
from .location import Location
from .tensor import Tensor
from .text import printable


@dataclass(frozen=True, slots=True)
class Layout:
    """How an array is cut into blocks, and which device has which."""

    text: str
    """Such as `P('data', None)`."""
    axes: tuple[str, ...]
    """The mesh axes that split it. Along the others it is replicated."""
    parts: tuple[int, ...]
    """Into how many pieces each dimension is cut."""
    blocks: tuple[int, ...]
    """For each device in the mesh's order, the flat index of its block. -1 if it has none."""

    @property
    def is_replicated(self) -> bool:
        return len(self.blocks) > 1 and set(self.blocks) == {0}

    def __str__(self) -> str:
        return printable(self.text)

    def __repr__(self) -> str:
        return f"<Layout {self}>"


@dataclass(frozen=True, slots=True)
class PlacedArray:
    """An array, and how it lies on the mesh."""

    name: str
    """The pytree path of an argument or a result. Empty for any other array."""
    type: Tensor
    layout: Layout | None
    """None where only one device's part is known, as inside `shard_map`. `type` is then that."""
    nbytes: int
    """On one device."""

    def __str__(self) -> str:
        return f"{self.type} {self.layout or 'on each device'}"

    def __repr__(self) -> str:
        return printable(f"<PlacedArray {f'{self.name}: ' if self.name else ''}{self}>")


@dataclass(frozen=True, slots=True)
class Transfer:
    """One array that a collective moves or sums."""

    name: str
    """The argument that it is or is a part of, or the result, if any."""
    nbytes: int
    node: int | None
    location: Location | None
    phase: Phase
    before: tuple[PlacedArray, ...]
    """The array as it was. For a sum, the operands of the operation that leaves partial sums."""
    after: tuple[PlacedArray, ...]
    source: int | None = None
    """The node that makes the array that moves, where that is known."""

    def __repr__(self) -> str:
        return printable(f"<Transfer of {self.nbytes:,} bytes at {self.location or self.name}>")


@dataclass(frozen=True, slots=True)
class Collective:
    """One collective instruction of the compiled program.

    XLA merges some, such as the sums of all gradients. `transfers` has each array, and `location`,
    `node`, `phase`, `name`, `before` and `after` are those of the largest.
    """

    kind: str
    """As XLA calls it: `all-reduce`, `all-gather`, `reduce-scatter`, `all-to-all` and so on."""
    axes: tuple[str, ...]
    """The mesh axes along which devices exchange data."""
    nbytes: int
    """Its result on one device, each time that it runs."""
    count: int
    """How often it runs in one call."""
    is_count_exact: bool
    """False inside a `while_loop`, which counts as one step, and in a branch, counted as taken."""
    is_written: bool
    """Whether the program asks for it, as with `psum`. Otherwise XLA inserted it."""
    instruction: str
    """Its name in the HLO."""
    transfers: tuple[Transfer, ...]
    """The largest first."""

    @property
    def total_bytes(self) -> int:
        return self.nbytes * self.count

    @property
    def location(self) -> Location | None:
        return self.transfers[0].location

    @property
    def node(self) -> int | None:
        return self.transfers[0].node

    @property
    def phase(self) -> Phase:
        return self.transfers[0].phase

    @property
    def name(self) -> str:
        return self.transfers[0].name

    @property
    def before(self) -> tuple[PlacedArray, ...]:
        return self.transfers[0].before

    @property
    def after(self) -> tuple[PlacedArray, ...]:
        return self.transfers[0].after

    def __repr__(self) -> str:
        times = f" ×{self.count:,}" if self.count != 1 else ""
        what = f"{self.kind} over {', '.join(self.axes) or '?'} of {self.nbytes:,} bytes{times}"
        return printable(f"<Collective {what} at {self.location or self.name}>")


@dataclass(eq=False, repr=False)
class ShardingReport:
    name: str
    backend: str
    """What it was compiled for. Another back end may choose other collectives."""
    mesh: dict[str, int]
    """The size of each axis. Empty for a program on one device."""
    devices: tuple[str, ...]
    """In the mesh's order."""
    arguments: list[PlacedArray]
    results: list[PlacedArray]
    collectives: list[Collective]
    """Those that move most in one call first."""
    notes: list[str] = field(default_factory=list)
    trace: Trace | None = None

    @property
    def total_bytes(self) -> int:
        """The results of all collectives on one device, over one call."""
        return sum(x.total_bytes for x in self.collectives)

    def __repr__(self) -> str:
        return printable(f"<ShardingReport of {self.name}: {len(self.collectives):,} collectives>")
