"""One pass over a side, which keeps a small sketch of every value and none of the arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..execute.frames import UnavailableError, is_call
from ..model import Node, Value
from ..model.primitives import LOOPS, links_of_node
from ..model.progress import Progress, silent
from .errors import Sketch, eps_of, sketch_of
from .products import PRODUCTS, is_rounded
from .sides import SideFrame

Place = tuple[int, ...]
"""The id and the step of each call, branch and loop around a frame."""
Sketcher = Callable[[Any], tuple[Sketch, ...]]
_REPORT_EVERY = 200


@dataclass(eq=False, slots=True)
class Observation:
    """One array that a run computed, or was given."""

    number: int
    """Observations are numbered in the order in which they were computed."""
    place: Place
    value: Value
    node: Node | None
    """None for an input or a constant. A loop or a branch has those of its rows and results."""
    operands: tuple["Observation | None", ...]
    """Those of the node's inputs, with None for a literal. For a loop, those inside it too."""
    sketches: tuple[Sketch, ...]
    eps: float
    """The spacing of the coarsest dtype that it was computed through."""
    is_constant: bool
    """Whether it depends on no argument."""

    @property
    def key(self) -> tuple[Place, Value]:
        return self.place, self.value

    @property
    def spacing(self) -> float:
        """`eps`, or that of its own dtype for an array that was given."""
        return max(self.eps, eps_of(self.value.dtype) if self.value.type.is_inexact else 0.0)

    @property
    def sources(self) -> list["Observation"]:
        return [x for x in self.operands if x]


def plain_sketch(array: Any) -> tuple[Sketch, ...]:
    return (sketch_of(array),)


class Sweep:
    """Evaluates some values of a frame, and observes all that they depend on."""

    def __init__(
        self,
        frame: SideFrame,
        wanted: Sequence[Value],
        sketcher: Sketcher = plain_sketch,
        progress: Progress = silent,
    ) -> None:
        """The frame should have a cache of no size, or it would hide what it has already."""
        self.observations: list[Observation] = []
        self.by_key: dict[tuple[Place, Value], Observation] = {}
        self.compiled_loops: dict[Node, None] = {}
        """Those that were too long to be followed step by step."""
        self._sketcher, self._progress = sketcher, progress
        self._inner: dict[tuple[Place, Node], list[SideFrame]] = {}
        self._frames: dict[Place, dict[Value, Observation | None]] = {frame.place: {}}
        self._top = frame
        frame.watcher = self
        try:
            with frame.side.computing():
                self.arrays = frame.values(wanted)
                """Those of the wanted values. One that needs a callback is an error."""
                self.results = [self._read(frame, x) for x in wanted]
        finally:
            frame.watcher = None
            self._inner.clear()
            self._frames.clear()

    def entered(self, frame: SideFrame) -> None:
        outer, node = frame.parent, frame.node
        assert isinstance(outer, SideFrame)
        assert node
        link = links_of_node(node)[node.bodies.index(frame.body)]
        given = link.inputs([self._read(outer, x) for x in node.inputs], None)
        known = self._frames[frame.place] = dict(zip(frame.body.inputs, given, strict=True))
        earlier = self._inner.setdefault((outer.place, node), [])
        if node.op in LOOPS:
            if earlier:
                known.update({y: self._read(earlier[-1], x) for x, y in frame.body.carries})
                self._release(earlier[-1])
            for value in frame.body.inputs[link.carry.stop :] if link.carry else _rows(frame, node):
                [row] = frame.values([value])
                known[value] = self._add(frame, value, node, (known[value],), row)
        earlier.append(frame)

    def _release(self, frame: SideFrame) -> None:
        """Keep only the observations of a finished frame's results, and none of its arrays."""
        self._frames[frame.place] = {x: self._read(frame, x) for x in frame.body.outputs}
        frame.release()

    def applied(self, frame: SideFrame, node: Node, results: Mapping[Value, Any]) -> None:
        known = self._frames[frame.place]
        inner = self._inner.pop((frame.place, node), [])
        operands = tuple(self._read(frame, x) for x in node.inputs)
        is_compiled = node.op in LOOPS and not frame.is_stepped(node)
        if is_compiled and not isinstance(next(iter(results.values())), UnavailableError):
            self.compiled_loops[node], inner = None, []
        for value, array in results.items():
            position = node.outputs.index(value)
            is_carried = inner and position < len(inner[-1].body.carries)
            makers = inner[-1:] if is_carried else inner
            inside = tuple(self._read(x, x.body.outputs[position]) for x in makers)
            if inside and is_call(node):
                known[value] = inside[0]
            elif inside:
                chooser = operands[:1] if node.op == "cond" else ()
                known[value] = self._add(frame, value, node, (*chooser, *inside), array)
            else:
                known[value] = self._add(frame, value, node, operands, array)
        for done in inner:
            del self._frames[done.place]

    def _read(self, frame: SideFrame, value: Value) -> Observation | None:
        known = self._frames[frame.place]
        if value not in known and value.literal is None and frame.producer(value) is None:
            known[value] = self._add(frame, value, None, (), frame.values([value])[0])
        return known.get(value)

    def _add(
        self,
        frame: SideFrame,
        value: Value,
        node: Node | None,
        operands: tuple[Observation | None, ...],
        array: Any,
    ) -> Observation | None:
        if isinstance(array, UnavailableError):
            return None
        sources = [x for x in operands if x]
        own = eps_of(value.dtype) if node and value.type.is_inexact else 0.0
        spacing = frame.side.product_spacing
        if spacing and node and node.op in PRODUCTS and is_rounded(frame.equation(node)):
            own = spacing
        eps = max([own, *(x.eps for x in sources)])
        is_constant = all(x.is_constant for x in sources) and (
            node is not None or value not in self._top.body.inputs
        )
        number, sketches = len(self.observations), self._sketcher(array)
        made = Observation(number, frame.place, value, node, operands, sketches, eps, is_constant)
        self.observations.append(made)
        self.by_key[made.key] = made
        if node and number % _REPORT_EVERY == 0:
            run = frame.side.run
            self._progress(f"Evaluating {run.name}", node.id / len(run.graph.nodes))
        return made


def _rows(frame: SideFrame, node: Node) -> list[Value]:
    """The scanned inputs of a loop that carries nothing."""
    pairs = zip(frame.body.inputs, node.inputs, strict=False)
    return [x for x, y in pairs if node.op == "scan" and x.shape != y.shape]


def ancestors(
    starts: Iterable[Observation], passes: Callable[[Observation, Observation], bool]
) -> list[Observation]:
    """These, and what they come of by way of operands that pass, in the order of the run.

    `passes` takes an operand and the observation that read it.
    """
    found = set(pending := list(starts))
    while pending:
        reader = pending.pop()
        for source in reader.sources:
            if source not in found and passes(source, reader):
                found.add(source)
                pending.append(source)
    return sorted(found, key=lambda x: x.number)
