"""Builds the plain `Graph` of a jaxpr."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from ..hooks.tags import Tag
from ..jaxpr import jaxprs
from ..jaxpr.bodies import bodies_of, links_of
from ..jaxpr.digests import digest_of, digests_of
from ..jaxpr.jaxprs import Atom, Equation, Equations, Jaxpr, Literal, Var
from ..model import Body, Call, Graph, Location, Node, Sharding, Tensor, Value
from ..model.graph import Phase
from ..model.primitives import MAPS, Link
from ..model.tensor import ONE_SHARD
from ..pysource.frames import Owner, owner_of
from ..pysource.sites import library_lines
from ..pysource.stacks import Stack, Stacks
from .calls import Attribution, CallSites, CallTracker, StackFacts, attribute_equations
from .flow import mark_flow
from .inference import call_of
from .instances import name_instances
from .pairing import PairingInfo, pair
from .params import Params, body_name, describe_params, title_of
from .residuals import find_residuals, mark_accumulations, mark_residual_work
from .tensors import tensor_of

MAX_EQUATIONS = 1_000_000


@dataclass(frozen=True)
class _Context:
    """What the equations of a body inherit from the equation that holds it."""

    phase: Phase = "forward"
    stack: Stack | None = None
    holder: Node | None = None
    tags: tuple[Tag, ...] = ()
    is_differentiated: bool = False
    is_recomputed: bool = False


class _Operation(NamedTuple):
    """What a primitive and its parameters say, wherever they are used."""

    params: Params
    title: str
    bodies: list[tuple[str, Any]]


def build_graph(
    name: str,
    equations: Equations,
    *,
    arguments: dict[str, Tensor] | None = None,
    outer: Sequence[CodeType] = (),
    partial: bool = False,
    wrt: Sequence[int] | None = None,
    seeds: int = 0,
    limit: int = MAX_EQUATIONS,
) -> Graph:
    """Build the graph of some equations.

    `arguments` have the placement of the inputs, and `outer` is the code that led to the equations.

    For a derivative, `wrt` are the differentiated inputs, and the last `seeds` inputs are its seed.
    """
    builder = _Builder(Stacks(outer), arguments or {}, limit)
    body = builder.body(name, equations, _Context())
    graph = Graph(name, body, builder.nodes, builder.dropped, partial, has_digests=True)
    if any(node.phase == "backward" for node in graph.nodes):
        _explain_gradient(graph, builder.info, wrt, seeds)
    name_instances(graph, builder.sites, equations.classes, builder.captured)
    return graph


def _explain_gradient(
    graph: Graph, info: list[PairingInfo], wrt: Sequence[int] | None, seeds: int
) -> None:
    body, nodes = graph.body, graph.nodes
    differentiated = {node.id for node in nodes if info[node.id].is_differentiated}
    mark_residual_work(body, lambda node: call_of(node, info[node.id].stack))
    graph.inferred = pair(body, nodes, info)
    mark_flow(body, nodes, differentiated, None if wrt is None else {body.inputs[i] for i in wrt})
    mark_accumulations(body, nodes)
    in_rules = {x.id for x in nodes for tag in info[x.id].path if tag.op == "custom_vjp_call"}
    seed_values = set(body.inputs[len(body.inputs) - seeds :])
    graph.residuals = find_residuals(body, nodes, differentiated, seed_values, in_rules)


class _Builder:
    def __init__(self, stacks: Stacks, arguments: dict[str, Tensor], limit: int) -> None:
        self.nodes: list[Node] = []
        self.info: list[PairingInfo] = []
        self.sites: dict[Call, CallSites] = {}
        self.captured: dict[Value, str] = {}
        self.dropped = 0
        self._arguments = arguments
        self._limit = limit
        self._stacks = stacks
        self._facts = StackFacts()
        self._ids = itertools.count()
        self._library_lines = cache(lambda stack: library_lines(reversed(stack.sites)))
        self._operations: dict[Hashable, _Operation] = {}
        self._tensors: dict[bool, dict[int, tuple[Tensor, Any]]] = {False: {}, True: {}}
        self._is_in_map = False

    def body(self, name: str, equations: Equations, context: _Context) -> Body:
        values = {var: self._input(var, equations.names.get(var, "")) for var in equations.invars}
        inputs, constants = tuple(values.values()), []
        digests = equations.digests
        if equations.consts:
            digests = digests_of(equations.constvars, equations.consts)

        def read(atom: Atom) -> Value:
            if type(atom) is Literal:
                text, digest = _spell_literal(atom)
                return Value(next(self._ids), self._tensor(atom.aval), "", text, digest=digest)
            if atom not in values:
                digest = digests.get(atom, "")
                values[atom] = Value(next(self._ids), self._tensor(atom.aval), digest=digest)
                constants.append(values[atom])
                if atom in equations.captured:
                    self.captured[values[atom]] = equations.captured[atom]
            return values[atom]

        nodes: list[Node] = []
        tracker = CallTracker(self.sites, self._facts)
        attributions = attribute_equations(
            equations.eqns, self._stacks, context.stack, context.phase
        )
        for eqn, attribution in zip(equations.eqns, attributions, strict=True):
            if len(self.nodes) >= self._limit:
                self.dropped += len(equations.eqns) - len(nodes)
                break
            operands, results, number = tuple(map(read, eqn.invars)), [], len(self.nodes)
            for var in eqn.outvars:
                value = values[var] = Value(
                    next(self._ids), self._tensor(var.aval), "", None, number
                )
                results.append(value)
            nodes.append(self._node(eqn, operands, tuple(results), tracker, attribution, context))

        if equations.outvars is None or len(nodes) < len(equations.eqns):
            return Body(name, inputs, tuple(constants), nodes, _unconsumed(nodes))
        outputs = tuple(map(read, equations.outvars))
        return Body(name, inputs, tuple(constants), nodes, outputs, tuple(equations.output_names))

    def _input(self, var: Var, name: str) -> Value:
        tensor, given = self._tensor(var.aval), self._arguments.get(name)
        is_given = given is not None and (given.shape, given.dtype) == (tensor.shape, tensor.dtype)
        return Value(next(self._ids), given if given and is_given else tensor, name)

    def _tensor(self, aval: Any) -> Tensor:
        """The type of an abstract value. Cached by identity, since those are slow to hash."""
        tensors = self._tensors[self._is_in_map]
        known = tensors.get(id(aval))
        if known is None:
            tensor, mesh = tensor_of(aval), getattr(getattr(aval, "sharding", None), "mesh", None)
            if self._is_in_map or (mesh is not None and mesh.manual_axes):
                tensor = replace(tensor, sharding=Sharding(ONE_SHARD))
            known = tensors[id(aval)] = tensor, aval
        return known[0]

    def _node(
        self,
        eqn: Equation,
        inputs: tuple[Value, ...],
        outputs: tuple[Value, ...],
        tracker: CallTracker,
        attribution: Attribution,
        context: _Context,
    ) -> Node:
        number, op, stack = len(self.nodes), eqn.primitive.name, attribution.own_stack
        phase, scopes, tags = attribution.phase, attribution.scopes, attribution.tags
        (params, safe_params, digest), title, bodies = self._operation(eqn)
        is_reversed = phase == "backward" and "rematted_computation" not in scopes
        call = tracker.advance(attribution, eqn, title or op, is_reversed)
        location, library_lines = stack.location, self._library_lines(stack)
        if context.holder and not _is_users(location):  # The user's line is further out.
            if location is None or _is_users(context.holder.location):
                location = context.holder.location
            library_lines += context.holder.library_lines
        node = Node(number, op, inputs, outputs, params, location, call, scopes, phase, None, title)
        node.safe_params, node.digest, node.library_lines = safe_params, digest, library_lines
        self.nodes.append(node)
        is_differentiated = context.is_differentiated or attribution.is_differentiated
        path = context.tags + tags
        self.info.append(PairingInfo(tags, path, stack, context.holder, is_differentiated))
        if phase == "backward" and (context.is_recomputed or not is_reversed):
            node.role = "recomputed"
        if bodies:
            inner = _Context(phase, stack, node, path, is_differentiated, bool(node.role))
            pairs = enumerate(zip(bodies, links_of(eqn), strict=True))
            node.bodies = tuple(
                self._inner_body(node, body_name(node, key, index), link, inner)
                for index, ((key, _), link) in pairs
            )
        return node

    def _inner_body(self, node: Node, name: str, link: Link[Jaxpr], context: _Context) -> Body:
        was_in_map, self._is_in_map = self._is_in_map, self._is_in_map or node.op in MAPS
        body = self.body(name, _named(node, link), context)
        self._is_in_map = was_in_map
        carried = body.inputs[link.carry.start : link.carry.stop]
        body.carries = tuple(zip(body.outputs, carried, strict=False))
        return body

    def _operation(self, eqn: Equation) -> _Operation:
        try:
            known = self._operations.get(key := (eqn.primitive, *eqn.params.items()))
        except TypeError:  # JAX asks for hashable parameters, but not of every primitive.
            return _operation_of(eqn)
        if known is None:
            known = self._operations[key] = _operation_of(eqn)
        return known


def _operation_of(eqn: Equation) -> _Operation:
    bodies = bodies_of(eqn)
    params = describe_params(eqn.primitive.name, eqn.params, bool(bodies))
    return _Operation(params, title_of(eqn, bodies), bodies)


def _spell_literal(atom: Literal) -> tuple[str, str]:
    """A literal's text, and a digest that tells it from others with that text."""
    value = atom.val
    if getattr(value, "shape", ()) != ():
        return f"{tensor_of(atom.aval)}(…)", digest_of(value)
    try:
        number = value.item() if hasattr(value, "item") else value
    except (TypeError, ValueError):
        return str(tensor_of(atom.aval)), digest_of(value)
    if isinstance(number, float):
        return _spell_float(float.__repr__(number), getattr(atom.aval, "dtype", float))
    # JAX's own subclasses of these print with their dtype.
    kind = next((x for x in (bool, int, complex) if isinstance(number, x)), str)
    return str(kind(number)), ""


@lru_cache(maxsize=4096)
def _spell_float(digits: str, dtype: Any) -> tuple[str, str]:
    text = repr(float(f"{float(digits):.7g}"))
    with np.errstate(over="ignore"):
        rounded, exact = (str(np.array(float(x)).astype(dtype)) for x in (text, digits))
    return text, "" if rounded == exact else exact


def _unconsumed(nodes: list[Node]) -> tuple[Value, ...]:
    consumed = {value for node in nodes for value in node.inputs}
    return tuple(value for node in nodes for value in node.outputs if value not in consumed)


def _is_users(location: Location | None) -> bool:
    return location is not None and owner_of(location.file) is Owner.USER


def _named(node: Node, link: Link[Jaxpr]) -> Equations:
    """A body's equations. An input that is passed straight down keeps its pytree path."""
    equations = jaxprs.equations_of(link.body)
    passed = zip(equations.invars, link.inputs([x.name for x in node.inputs], ""), strict=True)
    equations.names = {**equations.names, **{var: name for var, name in passed if name}}
    return equations
