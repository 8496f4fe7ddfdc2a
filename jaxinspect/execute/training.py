"""The parts of a training step in its graph: parameters, layers, gradients and the loss."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..jaxpr.dataflow import mark_dependents
from ..model import Body, Graph, Node, Value
from ..model.cotangents import Cotangents
from ..model.paths import is_within
from ..model.primitives import CALLS, COPIES, LOOPS, MAPS, RESHAPES, passed_into
from ..model.tensor import squeezed

_RESCALING = ("mul", "div", "convert_element_type")
_TOTALLING = ("add", "sub", *_RESCALING)
_OVER_SHARDS = ("psum", "psum_invariant")
_ENTERED = CALLS | {"scan"}
Nested = tuple[tuple[Node, ...], Value]
"""A value, after the calls and loops around it."""


@dataclass(frozen=True)
class Parameter:
    """An input of the step that a gradient is taken with respect to."""

    position: int
    value: Value
    holders: tuple[Node, ...]
    """The calls and loops that it is passed into before the gradient is taken."""
    inner: Value
    """The value that it becomes inside the holders."""
    layer: str


class TrainingGraph:
    """Finds the parameters, layers, gradients and losses in `body`, which is one training step."""

    def __init__(
        self, graph: Graph, body: Body, fed_back: Container[int], replaced: Container[int] = ()
    ) -> None:
        """`fed_back` has the positions of the inputs that come of the step before.

        `replaced` has those of all that are other arrays than at the step before.
        """
        self.graph, self.body = graph, body
        self.state = [n for n in range(len(body.inputs)) if n in fed_back]
        self._state = {body.inputs[n] for n in self.state}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.inputs:
                self._readers[value].append(node)
        # A Python loop that updates leaf by leaf gives each leaf a module too.
        used = {node.module for node in graph.nodes if node.phase == "backward"}
        modules = sorted(used - {""}, key=len, reverse=True)
        self.parameters: list[Parameter] = []
        for position, value in enumerate(body.inputs):
            if value.type.is_inexact and (found := next(self._differentiated(value, ()), None)):
                name = value.name or f"argument {position}"
                layer = next((x for x in modules if is_within(name, x)), name)
                self.parameters.append(Parameter(position, value, *found, layer))
        # A cotangent also passes by the data that is added to a layer's output.
        self.trained = [x.position for x in self.parameters if x.position in fed_back]
        self.guessed_updates: dict[int, list[int]] = {}
        """For the parameters that may be trained by way of NumPy, the results that may be them."""
        if not self.trained:
            self.guessed_updates = self._handed_out(replaced)
            self.trained = [*self.guessed_updates]
        if self.trained:
            self.parameters = [x for x in self.parameters if x.position in self.trained]
        if len(self.parameters) > 2 and len({x.layer for x in self.parameters}) == 1:
            # A model that is passed as its flat leaves has no paths to tell its layers by.
            self.parameters = [replace(x, layer=x.value.name) for x in self.parameters]

    def _handed_out(self, positions: Container[int]) -> dict[int, list[int]]:
        """The parameters whose gradient or next value is returned, with the latter's positions."""
        if not (parameters := [x for x in self.parameters if x.position in positions]):
            return {}
        behind = [{*self._behind(x)} for x in self.body.outputs]
        found = {}
        for parameter in parameters:
            updates = [n for n, x in enumerate(behind) if parameter.value in x]
            gradient = self.gradient_of(parameter, None)
            if updates or (gradient and any(gradient[1] in x for x in behind)):
                found[parameter.position] = updates
        return found

    def _differentiated(self, value: Value, holders: tuple[Node, ...]) -> Iterator[Nested]:
        readers = [x for x in self._readers[value] if x.phase == "forward"]
        for node in (x for x in readers if x.bodies and _holds_backward(x)):
            passed = passed_into(node, node.bodies[-1])
            for inner in (inner for outer, inner in passed if outer is value):
                yield from self._differentiated(inner, (*holders, node))
        if value.has_gradient:
            yield holders, value
        for node in readers:  # It may be cast, squeezed or constrained on its way.
            is_unary = len(node.inputs) == len(node.outputs) == 1
            if is_unary and squeezed(node.outputs[0].shape) == squeezed(value.shape):
                yield from self._differentiated(node.outputs[0], holders)

    @cached_property
    def layers(self) -> dict[str, list[Parameter]]:
        """The parameters of each layer, in the order in which the forward pass uses them."""
        found: dict[str, list[Parameter]] = defaultdict(list)
        for parameter in sorted(self.parameters, key=lambda x: self._first_use(x.inner)):
            found[parameter.layer].append(parameter)
        return dict(found)

    def _first_use(self, value: Value) -> int:
        return min((node.id for node in self._readers[value]), default=0)

    def _body_of(self, parameter: Parameter) -> Body:
        return parameter.holders[-1].bodies[-1] if parameter.holders else self.body

    def activation_of(self, layer: str) -> Nested | None:
        """A layer's output, or else the first result that mixes its parameter with data.

        The nodes around it are those inside the parameter's holders.
        """
        first = self.layers[layer][0]
        mixed = self._first_mix(first.inner, ())
        holders = mixed[0] if mixed else ()
        for depth, body in enumerate([self._body_of(first), *(x.bodies[-1] for x in holders)]):
            own = [x for x in body.nodes if x.module and is_within(x.module, layer)]
            if made := [value for node in own for value in _differentiable(node)]:
                return holders[:depth], made[-1]
        return mixed

    def _first_mix(self, value: Value, holders: tuple[Node, ...]) -> Nested | None:
        for reader in filter(_differentiable, self._readers[value]):
            passed = passed_into(reader, reader.bodies[0]) if reader.op in _ENTERED else ()
            for inner in (inner for outer, inner in passed if outer is value):
                if found := self._first_mix(inner, (*holders, reader)):
                    return found
            result = _differentiable(reader)[0]
            if sum(x.literal is None for x in reader.inputs) > 1:
                return holders, result
            return self._first_mix(result, holders)
        return None

    @cached_property
    def _cotangents(self) -> Cotangents:
        return Cotangents(self.graph)

    def gradient_of(
        self, parameter: Parameter, update: int | None
    ) -> tuple[Sequence[Node], Value] | None:
        """A parameter's gradient, after the nodes that enclose it.

        `update` is the position of the result that replaces the parameter.
        """
        inner = self._cotangents.of(parameter.inner)
        if inner and not any(inner in x.outputs for x in self._body_of(parameter).nodes):
            inner = None
        inner = inner and self._summed(inner)
        if inner and not parameter.holders:
            return (), inner
        # Inside a loop it would be that of one microbatch, so the whole is looked for first.
        whole = self._returned_gradients.get(parameter)
        if whole is None and update is not None:
            whole = self._gradient_behind(self.body.outputs[update])
        return ((), whole) if whole else (parameter.holders, inner) if inner else None

    def _summed(self, gradient: Value) -> Value:
        """The sum or mean that it goes into with the gradients of other microbatches or shards."""
        maker = None if gradient.producer is None else self.graph.nodes[gradient.producer]
        is_total = maker and maker.op in LOOPS | {"reduce_sum"} and maker.phase == "forward"
        value, is_fresh = gradient, bool(is_total)
        while node := next(filter(self._is_linear, self._readers[value]), None):
            value = node.outputs[node.inputs.index(value) if node.op in _OVER_SHARDS else 0]
            is_sum = node.op in _OVER_SHARDS or not any(map(self._is_constant, node.inputs))
            is_sum &= node.op != "convert_element_type"
            # A product may be the learning rate's, so it counts only on the way to a sum.
            if is_sum or (is_fresh and node.op == "div"):
                gradient = value
            is_fresh = is_sum
        return gradient

    def _is_linear(self, node: Node) -> bool:
        """True if it sums gradients, or scales one by a constant."""
        if node.op in _OVER_SHARDS:
            return True
        terms = [x for x in node.inputs if not self._is_constant(x)]
        if node.op in _RESCALING:
            return len(terms) == 1 and (node.op != "div" or terms[0] is node.inputs[0])
        return node.op == "add" and self._gradients.issuperset(terms)

    @cached_property
    def _gradients(self) -> set[Value]:
        """The results of backward passes, and their sums and multiples."""
        found: set[Value] = set()
        for node in self.graph.nodes:
            terms = [x for x in node.inputs if not self._is_constant(x)]
            is_linear = node.op in _TOTALLING and terms and found.issuperset(terms)
            found.update(node.outputs if is_linear or node.phase == "backward" else ())
        return found

    def _is_constant(self, value: Value) -> bool:
        node = None if value.producer is None else self.graph.nodes[value.producer]
        if node and node.op in ("broadcast_in_dim", "convert_element_type"):
            return all(map(self._is_constant, node.inputs))
        return value.literal is not None

    def _gradient_behind(self, updated: Value) -> Value | None:
        """The backward result that reaches `updated` through arrays of its own shape.

        None if several are equally near, and are not summed.
        """
        level, seen = {updated}, {updated}
        while level:
            made = (x for x in level if x.producer is not None)
            found = [x for x in made if self._gives_gradient(self.graph.nodes[x.producer or 0])]
            if sums := {*map(self._summed, found)}:
                return sums.pop() if len(sums) == 1 and updated not in sums else None
            level = {x for y in level for x in self._sources(y) if x.shape == updated.shape} - seen
            seen |= level
        return None

    def _gives_gradient(self, node: Node) -> bool:
        """True also if it sums the gradients of single examples, which may have been clipped."""
        terms = self._behind(node.inputs[0]) if node.op == "reduce_sum" else ()
        makers = (self.graph.nodes[x.producer] for x in terms if x.producer is not None)
        return _holds_backward(node) or any(x.phase == "backward" for x in makers)

    def has_noise(self, update: int) -> bool:
        """True if random numbers go into the result at this position other than by a gradient."""
        made = (x.producer for x in self._behind(self.body.outputs[update]))
        return any(x is not None and self.graph.nodes[x].op == "random_bits" for x in made)

    def _behind(self, result: Value) -> Iterator[Value]:
        """The arrays of its own shape that it is made from, as far back as a backward pass."""
        pending, seen = [result], {result}
        while pending:
            yield (value := pending.pop())
            node = None if value.producer is None else self.graph.nodes[value.producer]
            if not (node and node.phase == "backward"):
                sources = {x for x in self._sources(value) if x.shape == result.shape} - seen
                pending += sources
                seen |= sources

    def _sources(self, value: Value) -> Sequence[Value]:
        """What it is computed from. A result of a call, branch or loop is followed inside."""
        if value.producer is None:
            return [self._operands[value]] if value in self._operands else []
        node = self.graph.nodes[value.producer]
        position = node.outputs.index(value)
        inside = [x.outputs[position] for x in node.bodies if len(x.outputs) == len(node.outputs)]
        return [x for x in inside if x.shape == value.shape] or node.inputs

    @cached_property
    def _operands(self) -> dict[Value, Value]:
        """For each input of a nested jaxpr, the operand that it is given."""
        bodies = ((node, body) for node in self.graph.nodes for body in node.bodies)
        return {inner: outer for pair in bodies for outer, inner in passed_into(*pair)}

    @cached_property
    def _returned_gradients(self) -> dict[Parameter, Value]:
        """The gradients that the step returns, if they match the parameters in order and shape."""
        made = [x for x in self.body.outputs if x.producer is not None]
        returned = [x for x in made if self.graph.nodes[x.producer or 0].phase == "backward"]
        if [x.shape for x in returned] != [x.value.shape for x in self.parameters]:
            return {}
        return dict(zip(self.parameters, returned, strict=True))

    @cached_property
    def losses(self) -> list[Nested]:
        """The scalars that the backward passes start from, each with the nodes around it.

        Under `vmap`, a loss has an element for each member of an ensemble, or for each example.
        """
        inner = self._losses_in({x.holders: self._body_of(x) for x in self.parameters})
        # In meta-learning, the gradient that counts is taken around the loop of inner steps.
        return inner or (self._losses_in({(): self.body}) if self.parameters else [])

    def _losses_in(self, bodies: Mapping[tuple[Node, ...], Body]) -> list[Nested]:
        ends = [
            (holders, value)
            for holders, body in bodies.items()
            for node in body.nodes
            for value in _differentiable(node)
            if not any(map(_differentiable, self._readers[value]))
        ]
        return [x for x in ends if not x[1].shape] or [x for x in ends if self._is_mapped(x[1])]

    def is_in_loss(self, position: int) -> bool:
        """True for an input that is an array of floats on which a loss depends."""
        value = self.body.inputs[position]
        return bool(value.shape and value.type.is_inexact) and value in self._behind_losses

    @cached_property
    def _behind_losses(self) -> set[Value]:
        pending = [value for _, value in self.losses]
        seen = set(pending)
        while pending:
            value = pending.pop()
            made = self.graph.nodes[value.producer].inputs if value.producer is not None else None
            sources = {*(self._sources(value) if made is None else made)} - seen
            pending += sources
            seen |= sources
        return seen

    def _is_mapped(self, loss: Value) -> bool:
        """Whether each element has parameters of its own, or else a gradient of its own."""
        if len(loss.shape) != 1:
            return False
        if all(x.inner.shape[:1] == loss.shape for x in self.parameters):
            return True
        wanted = {(*loss.shape, *x.value.shape) for x in self.parameters}
        return wanted <= {x.shape for x in self._gradients}

    @cached_property
    def returned_losses(self) -> list[int]:
        """The positions of the results that are a loss, perhaps scaled, and not one term of it."""
        marked = set()
        for _, value in self.losses:
            marked.add(value)
            while value.producer is not None:
                node = self.graph.nodes[value.producer]
                scaled = [x for x in node.inputs if x.has_gradient]
                if (
                    node.op not in _RESCALING
                    or len(scaled) != 1
                    or (scaled[0] is not node.inputs[0] and node.op == "div")
                ):
                    break
                marked.add(value := scaled[0])
        exact = set(marked)
        backward = {
            x for node in self.graph.nodes if node.phase == "backward" for x in node.outputs
        }
        mark_dependents(self.graph.body, marked, nested_sources=True)
        mark_dependents(self.graph.body, backward, nested_sources=True)
        found = [
            (value not in exact, position)
            for position, value in enumerate(self.body.outputs)
            if value in marked and self._is_scalar(value) and value.type.is_inexact
            if value in exact or not (value in backward or self._is_running_total(value))
        ]
        return [position for is_derived, position in sorted(found) if is_derived == min(found)[0]]

    def _is_scalar(self, value: Value) -> bool:
        """True also for one number from each device."""
        node = None if value.producer is None else self.graph.nodes[value.producer]
        if node and node.op in MAPS and value.shape:
            return node.bodies[0].outputs[node.outputs.index(value)].shape == (1,)
        return not value.shape

    def _is_running_total(self, value: Value) -> bool:
        """True for a sum or an average over steps, as a metric keeps, which lags the loss."""
        if value in self._state:
            return True
        if value.has_gradient:
            return False
        if value.producer is None:
            return value in self._operands and self._is_running_total(self._operands[value])
        node = self.graph.nodes[value.producer]
        if node.op in CALLS | MAPS:
            return self._is_running_total(node.bodies[0].outputs[node.outputs.index(value)])
        terms = [x for x in node.inputs if x.type.is_inexact and not squeezed(x.shape)]
        is_passed = node.op in _TOTALLING or node.op in COPIES | RESHAPES
        return is_passed and any(map(self._is_running_total, terms))


def training_loop(graph: Graph) -> list[Node]:
    """The innermost loop that trains its carry, after the calls and loops around it.

    Empty if there is none, or if a gradient is also taken outside it, as in meta-learning.
    """
    path: list[Node] = []
    found, body = list[Node](), graph.body
    while len(holders := [*filter(_holds_backward, body.nodes)]) == 1:
        [node] = holders
        # A while loop inside a training loop is a part of its step, such as a line search.
        is_entered = not found if node.op == "while" else len(node.bodies) == 1
        if node.phase == "backward" or not is_entered or node.op not in CALLS | LOOPS:
            break
        path, body = [*path, node], node.bodies[-1]
        if trains_its_carry(graph, node):
            found = path
    return found


def trains_its_carry(graph: Graph, node: Node) -> bool:
    if node.op not in LOOPS or node.phase == "backward" or not _holds_backward(node):
        return False
    return bool(TrainingGraph(graph, node.bodies[-1], carried_by(node)).trained)


def carried_by(loop: Node) -> dict[int, int]:
    """For each input of a loop's body that is carried, the position of its result."""
    body = loop.bodies[-1]
    return {body.inputs.index(start): n for n, (_, start) in enumerate(body.carries)}


def _differentiable(node: Node) -> list[Value]:
    is_forward = node.phase == "forward" and not node.role
    return [x for x in node.outputs if x.has_gradient] if is_forward else []


def _holds_backward(node: Node) -> bool:
    inner = (x for body in node.bodies for x in body.nodes)
    return node.phase == "backward" or any(map(_holds_backward, inner))
