"""A sharding constraint is dropped, or a large array is replicated or gathered by accident."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from ...compiled.collectives import traffic_of
from ...compiled.meshes import spans_devices
from ...compiled.programs import CompiledProgram
from ...execute import allowance
from ...hooks.events import handles
from ...hooks.executables import transferred
from ...model import Finding, Location, Trace
from ...model.progress import Progress
from ...pysource.frames import frames_of
from ...recorder.entries import nbytes
from ..check import Check, Evidence, Outcome, Unchecked
from .constraints import dropped_constraints
from .gathers import needless_gathers
from .idle import idle_axes
from .placement import KIND, LARGE_BYTES, Placement
from .replicas import whole_arguments, whole_results

_MOST_COMPILES = 12
_MOST_PLACES = 1024


class Shardings(Check):
    """Compiles each jitted function that has large arrays on several devices. It runs none."""

    kind = KIND

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._replicated_at: dict[tuple[Any, str], Location | None] = {}
        """By shape and dtype, the line that last put a large array on every device."""

    @handles(transferred)
    def on_transferred(self, _sources: Sequence[Any], results: Sequence[Any]) -> None:
        for array in results:
            if _is_large_replica(array) and len(self._replicated_at) < _MOST_PLACES:
                self._replicated_at[array.shape, str(array.dtype)] = self.sites.here()

    def _placing_lines(self) -> dict[tuple[Any, str], Location | None]:
        """Early releases of JAX report a `device_put` as an operation, and not as a transfer."""
        operations = (x for entry in self.runs.steps.kept for x in entry.operations)
        return self._replicated_at | {
            (array.shape, str(array.dtype)): self.sites.locate(frames_of(x.source.traceback))
            for x in operations
            if x.primitive.name == "device_put"
            for array in filter(_is_large_replica, x.results)
        }

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        # With several processes a compile may wait for the others, which are not diagnosing.
        room, missed = _MOST_COMPILES if jax.process_count() == 1 else 0, 0
        for trace, program in self.compiled.all():
            if program is None or program.jaxpr is None:
                missed += _has_split_arguments(trace)
            elif spans_devices(program.jaxpr, program.options) and _has_large_arrays(program):
                room -= 1
                progress(f"Compiling {trace.name} for its shardings", None)
                if (
                    room < 0
                    or allowance.is_spent()
                    or not _compiles(program)
                    or not program.has_nodes
                ):
                    missed += 1
                    continue
                yield from self._of_program(trace, program)
                is_partitioned = program.hlo.text.partition("\n")[0].count("num_partitions=")
                missed += bool(is_partitioned and not program.dump.unpartitioned)
        yield Unchecked("the shardings of", missed)

    def _of_program(self, trace: Trace, program: CompiledProgram) -> Iterator[Finding]:
        placement = Placement(program, trace.location)
        dropped = [*dropped_constraints(placement)]
        explained = {x for _, results in dropped for x in results}
        found = [
            *(finding for finding, _ in dropped),
            *needless_gathers(placement, traffic_of(program), explained),
            *whole_results(placement, explained),
            *whole_arguments(placement, self._placing_lines()),
        ]
        found = found or [*idle_axes(placement)]
        is_drawn = trace.graph is program.graph
        return (replace(x, trace=trace, node=x.node if is_drawn else None) for x in found)


def _is_large_replica(array: Any) -> bool:
    sharding = getattr(array, "sharding", None)
    is_everywhere = sharding and sharding.num_devices > 1 and sharding.is_fully_replicated
    return bool(is_everywhere and nbytes(array) >= LARGE_BYTES)


def _has_split_arguments(trace: Trace) -> bool:
    return any(x.sharding and x.sharding.parts for x in trace.arguments.values())


def _has_large_arrays(program: CompiledProgram) -> bool:
    graph = program.graph
    values = (*graph.inputs, *(x for node in graph.nodes for x in node.outputs))
    return any(x.nbytes >= LARGE_BYTES for x in values)


def _compiles(program: CompiledProgram) -> bool:
    """False for a program whose own compile failed too, which another check explains."""
    try:
        return program.compiled is not None
    except (ValueError, TypeError, NotImplementedError, jax.errors.JaxRuntimeError):
        return False
