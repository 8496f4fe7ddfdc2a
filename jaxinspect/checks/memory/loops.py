"""Finds a loop whose steps each save arrays for the backward pass, until they fill the device."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...compiled.memory.advice import adviser_of
from ...compiled.memory.report import Peak, peak_of
from ...compiled.programs import CompiledProgram
from ...jaxpr.bodies import walk
from ...model import Finding, Graph, Location, Node, Tensor, Trace
from ...model.primitives import REMATS
from ...model.progress import Progress
from ...recorder.entries import nbytes
from ...render.box import last_inside
from ...render.units import count, size
from ...transforms.regions import Regions
from ..locations import locate
from ..sentences import joined

_MANY_BYTES = 64 * 2**20
_WORTHWHILE = 0.7
"""A change must bring the peak down to this share of what it is."""
CHECKPOINT_THE_LOOP = (
    "Wrap the loop's body in `jax.checkpoint`, so that a step saves only its carry. If that is "
    "still too much, split the loop into a scan of scans, and checkpoint the inner one."
)


class Stack(NamedTuple):
    """An array with a row for each step of a loop."""

    nbytes: int
    type: Tensor
    location: Location | None


class SavingLoop(NamedTuple):
    node: Node
    stacks: list[Stack]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.stacks)

    def sentence(self) -> str:
        largest = max(self.stacks, key=lambda x: x.nbytes)
        results = self.node.outputs[len(self.node.bodies[0].carries) :]
        steps = int(results[0].shape[0])
        is_inside = largest.location and largest.location != self.node.location
        return (
            f"This scan saves {size(self.nbytes / steps)} for the backward pass at each of its "
            f"{count(steps, 'step')}: {size(self.nbytes)} in {count(len(self.stacks), 'array')}. "
            f"The largest is {largest.type}" + (f", from {largest.location}." if is_inside else ".")
        )

    def finding(self, trace: Trace | None, message: str, remedy: str) -> Finding:
        title, at = "A loop saves most of the peak memory", self.node.location
        finding = Finding("memory", "note", at, title, message, remedy, cause="loop-residuals")
        finding.trace, finding.node = trace, self.node.id if trace else None
        if (made := max(self.stacks, key=lambda x: x.nbytes).location) and made != at:
            finding.related["largest array"] = made
        locate(finding, self.node)
        return finding


def _largest_loop(graph: Graph, saved: Iterable[tuple[int | None, Stack]]) -> SavingLoop | None:
    """The outermost forward loop that saves the most, of arrays given with their nodes."""
    regions, by_loop = Regions(graph), defaultdict(list)
    for node, stack in ((graph.nodes[n], x) for n, x in saved if n is not None):
        loops = (x for x in (*regions.holders_of(node), node) if x.op == "scan")
        if loop := next((x for x in loops if regions.is_reversed(x)), None):
            by_loop[loop].append(stack)
    found = (SavingLoop(*x) for x in by_loop.items())
    stacking = (x for x in found if len(x.node.outputs) > len(x.node.bodies[0].carries))
    return max(stacking, key=lambda x: x.nbytes, default=None)


def loop_at_peak(graph: Graph, peak: Peak) -> SavingLoop | None:
    """The loop that has saved over half of the peak, if one has."""
    saved = [x for x in peak.arrays if x.role == "saved"]
    stacks = ((x.origin.node, Stack(x.nbytes, x.type, x.origin.location)) for x in saved)
    loop = _largest_loop(graph, stacks)
    return loop if loop and 2 * loop.nbytes > peak.nbytes else None


def _loop_of_residuals(graph: Graph) -> SavingLoop | None:
    made = (x for x in graph.residuals if x.node is not None)
    stacks = [(x.node, Stack(x.nbytes, x.value.type, x.location)) for x in made]
    is_much = sum(x.nbytes for _, x in stacks) >= _MANY_BYTES
    return _largest_loop(graph, stacks) if is_much else None


def may_save_much(graph: Graph) -> bool:
    """By the sizes before compiling, which cost nothing to read."""
    loop = _loop_of_residuals(graph)
    return bool(loop and loop.nbytes >= _MANY_BYTES and not _is_checkpointed(graph, loop.node))


def _is_checkpointed(graph: Graph, loop: Node) -> bool:
    """Whether its backward pass is mostly inside a checkpoint. The user has then made a choice."""
    twins = [x for x in graph.nodes if x.op == "scan" and x.primal == loop.id]
    inside = [x for twin in twins for x in graph.nodes[twin.id : last_inside(twin) + 1]]
    covered = {n for x in inside if x.op in REMATS for n in range(x.id, last_inside(x) + 1)}
    return len(covered) > 0.75 * len(inside)


def loop_note(trace: Trace, program: CompiledProgram, progress: Progress) -> Finding | None:
    """A note only if compiling shows both that the loop fills the peak and that a change helps."""
    assert program.jaxpr is not None
    scans = (path[-1] for path in walk(program.jaxpr) if path[-1].primitive.name == "scan")
    if not any(sum(map(nbytes, x.outvars)) >= _MANY_BYTES for x in scans):
        return None
    if not may_save_much(program.graph):
        return None
    progress(f"Compiling {program.name} for its memory", None)
    peak = peak_of(program)
    loop = loop_at_peak(program.graph, peak)
    if loop is None or loop.nbytes < _MANY_BYTES:
        return None
    advice = adviser_of(program).for_loop(loop.node, progress)
    if not (helpful := [x for x in advice if x.peak_bytes <= _WORTHWHILE * peak.nbytes]):
        return None
    share = f"That is {loop.nbytes / peak.nbytes:.0%} of the {size(peak.nbytes)} that "
    share += f"`{program.name}` needs at its peak on {program.devices[0].platform}."
    options = [f"{x.action}: compiled so, it needs {size(x.peak_bytes)}." for x in helpful]
    remedy = " Or ".join(options)
    return loop.finding(trace, joined(loop.sentence(), share), remedy[0].upper() + remedy[1:])


def eager_loop_notes(traces: Sequence[Trace]) -> Iterator[Finding]:
    """Outside jit, every residual is a real array until the backward pass has run."""
    for trace in traces:
        is_eager = trace.parent is None and trace.kind != "jit"
        graph = trace.graph if is_eager else None
        if graph and may_save_much(graph) and (loop := _loop_of_residuals(graph)):
            total = sum(x.nbytes for x in graph.residuals)
            share = (
                f"That is {loop.nbytes / total:.0%} of what `{trace.name}` keeps for its gradient."
            )
            if 2 * loop.nbytes > total:
                yield loop.finding(trace, joined(loop.sentence(), share), CHECKPOINT_THE_LOOP)
