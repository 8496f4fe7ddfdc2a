"""What a recording holds: traces, cache entries and callbacks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from .causes import CallbackFailure, MissCause
from .graph import Graph
from .location import Location
from .tensor import Tensor
from .text import for_stdout, printable


@dataclass(eq=False, slots=True)
class Trace:
    """One run of a Python function under a JAX transformation, such as `jit`, `grad` or `scan`.

        for trace in recording.traces:
            print(trace.kind, trace.name, trace.location, trace.arguments)

    `parent` is the trace that it began in, and `graph` is what the function computes.
    """

    id: int
    name: str
    kind: str
    parent: "Trace | None"
    location: Location | None
    """The call that caused it."""
    arguments: dict[str, Tensor] = field(default_factory=dict)
    """The array arguments, by pytree path."""
    start: float = 0.0
    """Seconds since the recording began."""
    seconds: float = 0.0
    thread: str = ""
    warm: bool = False
    """Whether it was traced before the recording began. It then took no time here."""
    error: str | None = None
    error_location: Location | None = None
    note: str = ""
    """Why there is no graph, when there is none."""
    size: int = 0
    """The equations at the top level of its graph."""
    _graph: Graph | Callable[[], Graph] | None = None

    @property
    def graph(self) -> Graph | None:
        """What the function computes. It is built when first asked for."""
        build = self._graph
        graph = build() if callable(build) else build
        if self._graph is build:  # Else the program's thread has attached more of it meanwhile.
            self._graph = graph
        return graph

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1

    def __repr__(self) -> str:
        state = ", raised" if self.error else ", warm" if self.warm else ""
        return printable(f"<Trace {self.id}: {self.kind} {self.name} at {self.location}{state}>")


@dataclass(frozen=True)
class Key:
    """What a cache looked up, each part by pytree path or option name."""

    arguments: dict[str, Tensor] = field(default_factory=dict)
    static: dict[str, str] = field(default_factory=dict)
    """Static arguments and static fields, as their `repr`."""
    structure: dict[str, str] = field(default_factory=dict)
    """The type of each pytree container."""
    config: dict[str, str] = field(default_factory=dict)
    """The JAX options that caches are keyed on."""

    @for_stdout
    def __str__(self) -> str:
        parts = [f"{path}: {tensor}" for path, tensor in self.arguments.items()]
        parts += [f"{path}={text}" for path, text in self.static.items()]
        return printable(", ".join(parts))

    def __repr__(self) -> str:
        return f"<Key of {len(self.arguments)} arrays and {len(self.static)} static values>"


@dataclass(eq=False, slots=True)
class CacheEntry:
    """One entry of the `trace`, `compile` or `callback` cache, or of a cache of values.

        [entry.miss_reason for entry in recording.cache_entries if entry.cache == "compile"]

    Each entry stands for one miss, and counts its later uses in `hits`. Where a function has had
    an entry before, `miss_reason` says why that one would not do.
    """

    id: int
    cache: str
    name: str
    key: Key
    trace: Trace | None
    """The trace that owns it."""
    location: Location | None
    """The call that made it, or the first call that used it when it is warm."""
    miss_reason: str | None = None
    """Why no earlier entry would do. None for a function's first entry and for a warm one."""
    previous: "CacheEntry | None" = None
    """The entry that `miss_reason` compares it with."""
    hits: int = 0
    start: float = 0.0
    seconds: float = 0.0
    """The time that filling it took: tracing, or lowering and compiling."""
    warm: bool = False
    """Whether it was filled before the recording began."""
    reuse: Literal["anywhere", "trace", "never"] | None = None
    """Where an entry of a cache of values may be used again. None for the other caches."""
    value: str = ""
    """What such an entry holds, in brief."""
    note: str = ""
    """What is amiss with how it is used."""
    misses: int = 1
    """More than one where the same lookup was refused again and again, and nothing was kept."""
    miss_causes: tuple[MissCause, ...] = ()
    """What `miss_reason` says of a `trace`, `compile` or `callback` cache, as values."""

    def __repr__(self) -> str:
        reason = f", missed because {self.miss_reason}" if self.miss_reason else ""
        return printable(
            f"<CacheEntry {self.id}: {self.cache} {self.name}, {self.hits} hits{reason}>"
        )


@dataclass(frozen=True, slots=True)
class Sample:
    """One call of a callback. Its arrays are kept as short text, by path."""

    call: int
    """Which call it was, from 1."""
    seconds: float
    arguments: dict[str, str]
    results: dict[str, str]
    error: str | None = None
    """The exception, with its traceback, or how the results differ from those declared."""
    role: str = ""
    """For a derivative of a subcall: `forward`, `tangent` or `backward`."""
    bytes_in: int = 0
    bytes_out: int = 0
    failure: CallbackFailure | None = None
    """What `error` says, as values."""

    def __repr__(self) -> str:
        return f"<Sample of call {self.call:,}{', raised' if self.error else ''}>"


@dataclass(eq=False, slots=True)
class Callback:
    """A host function or a subcall, bound at one line of one trace, with one signature.

    Tracing binds it once, and the compiled program then calls it any number of times: `calls` and
    `seconds` count those, and `samples` has the values of a few.
    """

    id: int
    name: str
    kind: str
    location: Location | None
    trace: Trace | None
    arguments: tuple[Tensor, ...] = ()
    results: tuple[Tensor, ...] = ()
    bindings: int = 0
    """How often that line bound it, such as once for each turn of a Python loop."""
    calls: int = 0
    seconds: float = 0.0
    """Time on the host, or on a subcall's device, over all calls."""
    argument_paths: tuple[str, ...] = ()
    result_paths: tuple[str, ...] = ()
    rules: dict[str, str] = field(default_factory=dict)
    """The names of its `fwd` and `bwd` rules."""
    samples: list[Sample] = field(default_factory=list)
    errors: int = 0
    """How many calls raised, or returned other types than were declared."""
    device: str | None = None
    """Where an accelerated subcall runs. The fields below are for those too."""
    inlined: bool = False
    """Whether it became part of a program on that device, where its calls cannot be seen."""
    compile_seconds: float = 0.0
    bytes_in: int = 0
    bytes_out: int = 0
    passes: dict[str, int] = field(default_factory=dict)
    """How many of the calls were `forward`, `tangent` and `backward` passes of a derivative."""

    def __repr__(self) -> str:
        calls = f"{self.calls:,} calls"
        return printable(
            f"<Callback {self.id}: {self.kind} {self.name} at {self.location}, {calls}>"
        )
