"""Where the compiled program parts from its operations done one at a time.

Asking a compiled program for a value changes what XLA fuses. So the results are always those of
the whole program, and whatever is seen by looking inside is checked against them.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax

from ..execute.frames import is_call
from ..execute.mismatches import first_changed, fused_results
from ..execute.runs import Run
from ..jaxpr import side_effects
from ..jaxpr.bodies import bodies_of
from ..jaxpr.interpreter import WithAux, interpret
from ..jaxpr.jaxprs import Equation, Jaxpr, evaluate
from ..model import Body, Node, Value
from ..model.partings import Parting
from ..model.primitives import LOOPS
from ..model.progress import Progress
from . import errors, reports
from .origins import Reading
from .sides import Side, SideFrame, is_sampler
from .sweeps import Place, Sweep

_MOST_OBSERVED = 48
_MOST_STEPS = 2_000
_Changed = tuple[SideFrame, Node, Value, Any, Any]
"""A node in its frame, and its result both compiled and stepped."""


class Search:
    def __init__(self, run: Run, side: Side, progress: Progress) -> None:
        self._run, self._side, self._progress = run, side, progress

    def parting(self, position: int, compiled: Any, stepped: Any) -> Parting:
        """For the result in this position, which the two ways gave so."""
        self._progress("Compiling parts of the program", None)
        graph, root = self._run.graph, self._side.frame()
        error = errors.error_of(compiled, stepped)
        with self._side.computing():
            found = self._first_changed(root, graph.outputs[position], error)
        if found is None:
            frame, node = _maker(root, graph.outputs[position])
            gives = _gives(graph.outputs[position], compiled, stepped)
            message = (
                f"The result is {gives}. The difference vanishes under observation: no part of "
                "the program shows it when compiled alone, so it comes of how the whole is fused. "
                "This is the last operation before the result."
            )
            return reports.parting_at(graph, node, frame.place, "vanishes", message, error)
        frame, node, value, ours, theirs = found
        message = (
            f"Fused with the operations before it, {reports.operation(node)} gives "
            f"{_gives(value, ours, theirs)}. XLA may reorder, simplify or round less in fused code."
        )
        cause = "fusion"
        if self._vanishes(frame, node, position, stepped, error):
            cause = "vanishes"
            message += " The difference vanishes under observation: it is gone when the operands "
            message += "are returned too."
        own = errors.error_of(ours, theirs)
        parting = reports.parting_at(graph, node, frame.place, cause, message, own)
        index = errors.worst_index(ours, theirs)
        readings = []
        for operand in node.inputs:
            array = errors.on_host(frame.value(operand))
            if array.shape in ((), errors.on_host(ours).shape):
                seen = errors.on_host(self.compiled_value(frame.place, operand))
                place = index if array.shape else ()
                readings.append(Reading(operand, seen[place].item(), array[place].item()))
        parting.operands = reports.operands_of(graph, readings)
        return parting

    def _first_changed(self, frame: SideFrame, value: Value, error: float) -> _Changed | None:
        """The first node whose result changes when it is compiled, with that result both ways."""

        def differs(compiled: Any, stepped: Any) -> bool:
            eps = errors.eps_of(stepped.dtype) if errors.on_host(stepped).size else 0.0
            limit = errors.tolerance_for(eps) if eps else 0.0
            return errors.error_of(compiled, stepped) > min(limit, error / 2)

        node = first_changed(frame, value, differs)
        if node is None:
            return None
        while node not in frame.body.nodes:
            frame = frame.at((*frame.place, _holder(frame.body, node).id, 0))
        if node.op in LOOPS and (inside := self._in_loop(frame, node, differs, error)):
            return inside
        stepped = frame.values(node.outputs)
        triples = zip(node.outputs, fused_results(frame, node), stepped, strict=True)
        changed = next((x for x in triples if differs(*x[1:])), None)
        return changed and (frame, node, *changed)

    def _in_loop(
        self, frame: SideFrame, node: Node, differs: Callable[[Any, Any], bool], error: float
    ) -> _Changed | None:
        """Search the first step that changes when its body is compiled."""
        if frame.obstacle(node):
            return None
        body, loop = (
            side_effects.strip_effects(bodies_of(frame.equation(node))[-1][1]),
            frame.loop(node),
        )
        compiled = jax.jit(lambda *arrays: evaluate(body, arrays))
        for step in range(min(loop.length, _MOST_STEPS)):
            inputs = loop.inputs_at(step)
            inner = frame.child(node, -1, step, inputs)
            outputs = inner.body.outputs
            for value, a, b in zip(outputs, compiled(*inputs), inner.values(outputs), strict=True):
                if differs(a, b):
                    return self._first_changed(inner, value, error)
        return None

    def _vanishes(
        self, frame: SideFrame, node: Node, position: int, stepped: Any, error: float
    ) -> bool:
        if not _is_straight(self._run, frame.place) or self._has_callbacks:
            return False
        operands = {x for x in node.inputs if x.producer is not None}
        if not operands:
            return False
        results, _ = self._observed(operands)
        return errors.error_of(results[position], stepped) < error / 100

    @property
    def _has_callbacks(self) -> bool:
        frame = self._side.frame(0)
        return any(map(frame.obstacle, frame.body.nodes))

    def _observed(self, values: Container[Value]) -> WithAux:
        """The results of the compiled program, and by id, these values outside its loops."""

        def evaluate_body(body: Body, jaxpr: Jaxpr, inputs: Sequence[Any]) -> WithAux:
            def rule(position: int, eqn: Equation, operands: list[Any]) -> WithAux:
                node = body.nodes[position]
                if is_call(node) and not is_sampler(eqn):
                    results, aux = evaluate_body(node.bodies[0], bodies_of(eqn)[0][1], operands)
                else:
                    results, aux = side_effects.apply_without_effects(eqn, operands), {}
                pairs = zip(node.outputs, results, strict=True)
                return results, aux | {x.id: y for x, y in pairs if x in values}

            return interpret(jaxpr, inputs, rule)

        run = self._run
        inputs = map(self._side.argument, run.inputs, run.jaxpr.in_avals)
        with self._side.computing():
            found: WithAux = jax.jit(lambda *xs: evaluate_body(run.graph.body, run.jaxpr, xs))(
                *inputs
            )
        return found

    def errors(self, sweep: Sweep) -> dict[int, float]:
        """By node id, the errors of a sample of values, which one more compilation returns."""
        seen = [x for x in sweep.observations if x.node and _is_straight(self._run, x.place)]
        seen = [x for x in seen if x.value.type.is_inexact and not x.is_constant]
        chosen = seen[:: len(seen) // _MOST_OBSERVED + 1]
        if not chosen or self._has_callbacks:
            return {}
        arrays = self._observed({x.value for x in chosen})[1]
        return reports.errors_by_node(
            chosen, lambda x: errors.sketch_of(arrays[x.value.id]).distance(x.sketches[0])
        )

    def compiled_value(self, place: Place, value: Value) -> Any:
        """A value, compiled with all that it comes of in its own frame."""
        frame = self._side.frame().at(place)
        node = frame.producer(value)
        if node is None or frame.obstacle(node):
            return frame.value(value)
        with self._side.computing():
            return fused_results(frame, node)[node.outputs.index(value)]


def _is_straight(run: Run, place: Place) -> bool:
    """Whether only calls lie around it."""
    return all(is_call(run.graph.nodes[x]) for x in place[::2])


def _holder(body: Body, inner: Node) -> Node:
    """The node of a body that holds a nested one. Its id is the nearest below."""
    return [x for x in body.nodes if x.id < inner.id][-1]


def _maker(frame: SideFrame, value: Value) -> tuple[SideFrame, Node | None]:
    node = frame.producer(value)
    if node is None or not is_call(node):
        return frame, node
    inner = frame.at((*frame.place, node.id, 0))
    found = _maker(inner, inner.body.outputs[node.outputs.index(value)])
    return found if found[1] else (frame, node)


def _gives(value: Value, compiled: Any, stepped: Any) -> str:
    a, b = errors.on_host(compiled), errors.on_host(stepped)
    index = errors.worst_index(a, b)
    ours, theirs = reports.texts_of(Reading(value, a[index].item(), b[index].item()))
    return f"{ours}{reports.element(index)}, where one operation at a time gives {theirs}"
