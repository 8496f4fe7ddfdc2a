"""Explains an out-of-memory error: which program asked for the memory, and for which arrays.

A device reports the error when a result is awaited, which may be many lines after the call. So the
program is recognised by the size of the request.
"""

import math
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...capture.footprints import jaxpr_footprint, nbytes
from ...compiled.memory.advice import memory_of
from ...compiled.memory.report import peak_of
from ...compiled.programs import CompiledProgram
from ...compiled.recorded import RecordedPrograms
from ...graph.build import build_graph
from ...hooks.jit_caches import Compilation
from ...jaxpr import jaxprs
from ...jaxpr.bodies import walk
from ...jaxpr.jit_options import JitOptions, options_of_jit
from ...model import Finding, Location, Tensor
from ...model.memory import MemoryRow, count_text
from ...model.primitives import LOOPS
from ...pysource.frames import Owner, owner_of
from ...pysource.sites import Sites
from ...recorder.identity import IdentityMap
from ...render.units import size
from ...runtime.allocation import OUTSIDE_THE_POOL, SHARE_THE_GPU, is_out_of_memory, requested_bytes
from ..locations import locate
from ..sentences import joined, listed
from .loops import CHECKPOINT_THE_LOOP, loop_at_peak

_LARGE_BYTES = 16 * 2**20
_MOST_PROGRAMS = 16
_TITLE = "Out of memory"
_SPLIT = (
    "Compute it in pieces, as with `lax.map(..., batch_size=n)`, or use a smaller batch or dtype, "
    "or shard it over more devices."
)


@dataclass(frozen=True)
class _LargeProgram:
    name: str
    jaxpr: Callable[[], Any]
    options: JitOptions
    location: Location | None
    """Of the call that compiled it."""
    requests: frozenset[int]
    """The sizes that a call asks the device for: all temporaries at once, and each result."""


class LargePrograms:
    """The latest executables that need much memory. Sizing one costs little beside its compile."""

    def __init__(self, recorded: RecordedPrograms) -> None:
        self._recorded = recorded
        self._programs = deque[_LargeProgram](maxlen=_MOST_PROGRAMS)
        self._seen = IdentityMap[bool]()

    def add(self, request: Compilation, sites: Sites) -> None:
        if self._seen.get(request.executable):
            return
        self._seen[request.executable] = True
        try:
            stats = request.executable.memory_analysis()
        except (NotImplementedError, RuntimeError):
            return
        if stats is None or stats.temp_size_in_bytes + stats.output_size_in_bytes < _LARGE_BYTES:
            return
        jaxpr = request.params["jaxpr"]
        sizes = {stats.temp_size_in_bytes, stats.output_size_in_bytes}
        sizes.add(stats.temp_size_in_bytes + stats.output_size_in_bytes)
        devices = len(request.executable.runtime_executable().local_devices())
        shards = [n for n in range(1, devices + 1) if devices % n == 0]
        sizes |= {nbytes(x) // n for x in jaxpr.out_avals for n in shards}
        # The function may be gone by the time that its error arrives.
        held = (lambda: jaxpr) if jaxpr_footprint(jaxpr) < _LARGE_BYTES else weakref.ref(jaxpr)
        options = options_of_jit(request.params, request.committed_shardings)
        program = _LargeProgram(request.name, held, options, sites.here(), frozenset(sizes))
        self._programs.append(program)

    def clear(self) -> None:
        self._programs.clear()
        self._seen.clear()

    def asking_for(
        self, requested: int | None, at: Location | None
    ) -> tuple[CompiledProgram, Location | None] | None:
        """The program that asks for so many bytes, or else one of that line, and its call."""

        def asks(program: _LargeProgram) -> bool:
            return any(math.isclose(x, requested or -1, rel_tol=0.005) for x in program.requests)

        askers = [x for x in self._programs if asks(x)]
        here = [x for x in askers or self._programs if x.location == at]
        found = here[-1] if here else askers[0] if askers else None
        if found is None or (jaxpr := found.jaxpr()) is None:
            return None
        for trace, requests in self._recorded.requests.by_trace.items():
            if any(x.jaxpr() is jaxpr for x in requests):
                return self._recorded.get(trace, jaxpr, found.options), found.location
        graph = partial(build_graph, found.name, jaxprs.equations_of(jaxpr))
        return CompiledProgram(found.name, jaxpr, graph, found.options), found.location


@dataclass(frozen=True)
class Exhaustion:
    requested: int | None
    raised_at: Location | None
    alive: Counter[Tensor]
    program: CompiledProgram | None = None
    called_at: Location | None = None

    @classmethod
    def of(
        cls, text: str, at: Location | None, programs: LargePrograms, alive: Counter[Tensor]
    ) -> "Exhaustion":
        requested = requested_bytes(text)
        return cls(requested, at, alive, *(programs.asking_for(requested, at) or ()))

    @property
    def alive_bytes(self) -> int:
        return sum(x.nbytes * count for x, count in self.alive.items())

    @property
    def refusal(self) -> str:
        asked = f" when asked for {size(self.requested)}" if self.requested else ""
        return f"The device ran out of memory{asked}."


def outside_the_pool(at: Location | None) -> Finding:
    cause = "outside-the-pool"
    return Finding("memory", "error", at, _TITLE, OUTSIDE_THE_POOL, SHARE_THE_GPU, cause=cause)


def explained(exhaustion: Exhaustion) -> Finding:
    finding = None
    if exhaustion.program:
        try:
            finding = _of_program(exhaustion, exhaustion.program)
        except RuntimeError as error:  # A GPU's compiler tries kernels out, which takes memory.
            if not is_out_of_memory(error):
                raise
    finding = finding or _of_alive_arrays(exhaustion)
    if exhaustion.raised_at and exhaustion.raised_at != finding.location:
        finding.related["error raised"] = exhaustion.raised_at
    return finding


def _of_program(exhaustion: Exhaustion, program: CompiledProgram) -> Finding | None:
    """None if arrays from elsewhere take more than the whole of this call."""
    memory = memory_of(program)
    made = [x for x in memory.by_line if x.type and x.role != "arguments"]
    if not made or exhaustion.alive_bytes - memory.by_role["arguments"] > memory.peak_bytes:
        return None
    needs = f"`{program.name}` needs {size(memory.peak_bytes)} at its peak."
    advise = f'`recording.program("{program.name}").memory()`' if program.trace else ""
    if loop := loop_at_peak(program.graph, peak_of(program)):
        message = joined(exhaustion.refusal, needs, loop.sentence())
        finding = loop.finding(program.trace, message, CHECKPOINT_THE_LOOP)
    else:
        row, is_operation = made[0], _is_one_operation(program)
        at = exhaustion.called_at if is_operation else row.location or exhaustion.called_at
        others = [f"{_arrays_text(x)} at {x.location}" for x in made[1:3] if x.location]
        others = [x for x, y in zip(others, made[1:], strict=False) if 10 * y.nbytes > row.nbytes]
        saved = ", which is saved for the backward pass" if row.role == "saved" else ""
        message = joined(
            exhaustion.refusal,
            needs,
            f"This line makes the largest part: {_arrays_text(row)}{saved}.",
            f"Next come {listed(others)}." if others and not is_operation else "",
        )
        finding = Finding("memory", "error", at, _TITLE, message, _SPLIT, trace=program.trace)
        if row.node is not None and not is_operation:
            finding.node = row.node if program.trace else None
            locate(finding, program.graph.nodes[row.node])
    if advise:
        finding.remedy += f" {advise} lists every line, and its `advise()` tries checkpoints."
    finding.severity, finding.title, finding.cause = "error", _TITLE, "out-of-memory"
    finding.details["at the peak"] = str(memory)
    return finding


def _is_one_operation(program: CompiledProgram) -> bool:
    """Whether it is a function of JAX's own, outside jit. Its lines are those of its first use."""
    assert program.jaxpr is not None
    file = jaxprs.function_of(program.jaxpr)[1]
    has_loop = any(path[-1].primitive.name in LOOPS for path in walk(program.jaxpr))
    return not (program.trace or has_loop) and owner_of(file or __file__) is Owner.JAX


def _arrays_text(row: MemoryRow) -> str:
    return f"{row.name}{count_text(row)} ({size(row.nbytes)})"


def _of_alive_arrays(exhaustion: Exhaustion) -> Finding:
    groups = sorted(exhaustion.alive.items(), key=lambda x: -x[0].nbytes * x[1])
    largest = [f"{count:,} × {x} ({size(x.nbytes * count)})" for x, count in groups[:3]]
    held = f"The program was holding {size(exhaustion.alive_bytes)} of arrays"
    is_full = exhaustion.alive_bytes > (exhaustion.requested or 0)
    message = joined(exhaustion.refusal, held + (f": {listed(largest)}." if largest else "."))
    remedy = (
        "Drop the arrays that you no longer need, or move them to the host with `jax.device_get`. "
        "A list of each step's results keeps them all on the device."
        if is_full
        else "Make the arrays of this line smaller, or shard them. To see what a function needs, "
        "call `jaxinspect.inspect(function, *args).memory()`."
    )
    cause = "arrays-held" if is_full else "out-of-memory"
    return Finding("memory", "error", exhaustion.raised_at, _TITLE, message, remedy, cause=cause)
