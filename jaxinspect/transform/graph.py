"""Builds the plain `Graph` of a jaxpr."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from ..compat import jaxprs
from ..compat.frames import Owner, owner_of
from ..compat.jaxprs import Equation, Equations, Literal, Var
from ..model import Body, Graph, Location, Node, Tensor, Value
from ..model.graph import Phase
from .calls import CallTracker, Stack, Stacks
from .params import describe_params
from .tensors import tensor_of
from .titles import body_name, title_of

MAX_EQUATIONS = 1_000_000


@dataclass(frozen=True)
class _Context:
    """What the equations of a body inherit from the equation that holds it."""

    phase: Phase = "forward"
    location: Location | None = None
    stack: Stack | None = None


def build_graph(
    name: str,
    equations: Equations,
    *,
    arguments: dict[str, Tensor] | None = None,
    outer: Sequence[CodeType] = (),
    partial: bool = False,
    limit: int = MAX_EQUATIONS,
) -> Graph:
    """`arguments` say where the inputs lived, and `outer` is the code that led to the equations."""
    builder = _Builder(Stacks(outer), arguments or {}, limit)
    body = builder.body(name, equations, _Context())
    return Graph(name, body, builder.nodes, builder.dropped, partial)


class _Builder:
    def __init__(self, stacks: Stacks, arguments: dict[str, Tensor], limit: int) -> None:
        self.nodes: list[Node] = []
        self.dropped = 0
        self._arguments = arguments
        self._limit = limit
        self._stacks = stacks
        self._ids = itertools.count()
        self._params: dict[int, str] = {}

    def body(self, name: str, equations: Equations, context: _Context) -> Body:
        values = {var: self._input(var, equations.names.get(var, "")) for var in equations.invars}
        inputs, constants = tuple(values.values()), []

        def read(atom: Var) -> Value:
            if type(atom) is Literal:
                return Value(next(self._ids), tensor_of(atom.aval), literal=_literal_text(atom))
            if atom not in values:
                values[atom] = self._value(atom)
                constants.append(values[atom])
            return values[atom]

        nodes: list[Node] = []
        tracker = CallTracker()
        filed = self._stacks.of_body([eqn.source_info for eqn in equations.eqns], context.stack)
        for eqn, place in zip(equations.eqns, _places(filed, context.phase), strict=True):
            if len(self.nodes) >= self._limit:
                self.dropped += len(equations.eqns) - len(nodes)
                break
            nodes.append(self._node(eqn, tuple(map(read, eqn.invars)), tracker, place, context))
            values.update(zip(eqn.outvars, nodes[-1].outputs, strict=True))

        if equations.outvars is None or len(nodes) < len(equations.eqns):
            return Body(name, inputs, tuple(constants), nodes, _unconsumed(nodes))
        outputs = tuple(map(read, equations.outvars))
        return Body(name, inputs, tuple(constants), nodes, outputs, tuple(equations.output_names))

    def _input(self, var: Var, name: str) -> Value:
        tensor, given = tensor_of(var.aval), self._arguments.get(name)
        is_given = given is not None and (given.shape, given.dtype) == (tensor.shape, tensor.dtype)
        return Value(next(self._ids), given if given and is_given else tensor, name)

    def _value(self, var: Var, producer: int | None = None) -> Value:
        return Value(next(self._ids), tensor_of(var.aval), "", None, producer)

    def _node(
        self,
        eqn: Equation,
        inputs: tuple[Value, ...],
        tracker: CallTracker,
        place: "_Place",
        context: _Context,
    ) -> Node:
        number, op, source = len(self.nodes), eqn.primitive.name, eqn.source_info
        stack = self._stacks.of(source.traceback)
        scopes, phase = jaxprs.named_scopes(place.source.name_stack), place.phase
        bodies = jaxprs.bodies_of(eqn)
        title = title_of(eqn, bodies)
        is_reversed = phase == "backward" and "rematted_computation" not in scopes
        call = tracker.advance(place.stack, place.source.traceback, title or op, is_reversed)
        location = _nearer_to_user(stack.location, context.location)
        outputs = tuple([self._value(var, number) for var in eqn.outvars])
        params = self._describe(eqn.params)
        node = Node(number, op, inputs, outputs, params, location, call, scopes, phase, None, title)
        self.nodes.append(node)
        if bodies:
            inner = _Context(phase, location, stack)
            node.bodies = tuple(
                self.body(body_name(node, key, index), _named(node, eqn, key, jaxpr), inner)
                for index, (key, jaxpr) in enumerate(bodies)
            )
        return node

    def _describe(self, params: dict[str, Any]) -> str:
        # The equations of an inlined `jnp` function share one dict among all its calls.
        if id(params) not in self._params:
            self._params[id(params)] = describe_params(params)
        return self._params[id(params)]


class _Place(NamedTuple):
    """Where in the program an equation is filed."""

    stack: Stack
    source: Any
    phase: Phase


def _places(filed: list[tuple[Stack, Any]], inherited: Phase) -> list[_Place]:
    places: list[_Place] = []
    for stack, source in reversed(filed):
        if "transpose" in jaxprs.transforms_of(source.name_stack):
            places.append(_Place(stack, source, "backward"))
        elif stack.is_linear and places and places[-1].phase == "backward":
            # A backward pass first computes its constants, which are not marked as transposed.
            places.append(places[-1])
        else:
            places.append(_Place(stack, source, inherited))
    return places[::-1]


def _literal_text(atom: Var) -> str:
    value = atom.val
    if getattr(value, "shape", ()) != ():
        return f"{tensor_of(atom.aval)}(…)"
    try:
        number = value.item() if hasattr(value, "item") else value
    except (TypeError, ValueError):
        return str(tensor_of(atom.aval))
    return repr(float(f"{number:.7g}")) if isinstance(number, float) else str(number)


def _unconsumed(nodes: list[Node]) -> tuple[Value, ...]:
    consumed = {value for node in nodes for value in node.inputs}
    return tuple(value for node in nodes for value in node.outputs if value not in consumed)


def _nearer_to_user(own: Location | None, inherited: Location | None) -> Location | None:
    return own if own and (inherited is None or owner_of(own.file) is Owner.USER) else inherited


def _named(node: Node, eqn: Equation, key: str, jaxpr: Any) -> Equations:
    """A body's equations. An input that is passed straight down keeps its pytree path."""
    equations = jaxprs.equations_of(jaxpr)
    operands = node.inputs
    if node.op == "while" and key == "cond_jaxpr":
        tested = eqn.params["cond_nconsts"]
        operands = operands[:tested] + operands[tested + eqn.params["body_nconsts"] :]
    passed = zip(reversed(equations.invars), reversed(operands), strict=False)
    equations.names = {**equations.names, **{var: x.name for var, x in passed if x.name}}
    return equations
