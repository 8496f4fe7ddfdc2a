"""Works out which value each adjoint or tangent belongs to, which is what names it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from ...model import Node, Value
from .ir import Function, Operand, Statement, Symbol


def link_derivatives(
    function: Function,
    operands: dict[Value, Operand],
    nodes: list[Node],
    bodies: dict[int, list[Function]],
) -> None:
    """`bodies` gathers the functions of each loop and branch, by the id of its node."""

    def symbols(values: Iterable[Value | None]) -> list[Symbol]:
        found = [operands.get(x) for x in values if x]
        return [x for x in found if isinstance(x, Symbol)]

    statements = list(function.walk())
    for statement in statements:
        if statement.node and not statement.is_recomputed:
            prefix = {"backward": "b", "tangent": "d"}.get(statement.node.phase, "")
            for target in statement.targets:
                target.prefix = prefix
        for operand, parameter in statement.passed:
            parameter.prefix = parameter.prefix or operand.prefix
        if statement.node and statement.functions:
            bodies[statement.node.id] = statement.functions
            primal = statement.node.primal if statement.is_backward else None
            forwards = [] if primal is None else bodies.get(primal, [])
            for body, forward in zip(statement.functions, forwards, strict=False):
                body.forward, body.name = forward, forward.name
        for body in statement.functions:
            link_derivatives(body, operands, nodes, bodies)
    plain = [x for x in statements if x.node and x.kind != "accumulation"]
    for primal, group in itertools.groupby(plain, lambda x: x.node and x.node.primal):
        if primal is not None:
            for result in symbols(nodes[primal].outputs):
                result.is_primal = True
            _link_group(list(group), symbols(nodes[primal].inputs), symbols(nodes[primal].outputs))
    sums = [x for x in statements if x.kind == "accumulation"]
    for statement in reversed(sums):
        statement.targets[0].derivative_of[:0] = symbols(
            [statement.node.accumulates if statement.node else None]
        )
        for term in statement.operands:
            term.derivative_of += statement.targets[0].derivative_of[:4]
    for statement in sums:
        # The last term is the freshest. An earlier one may have been passed on by an addition.
        terms = statement.operands[::-1]
        statement.targets[0].derivative_of += [x for y in terms for x in y.derivative_of[:2]]
        for term in terms:
            term.derivative_of += statement.targets[0].derivative_of[:2]
    _mark_saved(function, statements)


def _link_group(group: list[Statement], sources: list[Symbol], results: list[Symbol]) -> None:
    """The statements that differentiate one forward node."""
    read: dict[Symbol, set[Symbol]] = {}
    for statement in group:
        for operand in statement.operands:
            if operand.prefix == "b" and operand not in read and len(results) == 1:
                operand.derivative_of.insert(0, results[0])
        behind = {y for x in statement.operands for y in read.get(x, {x})}
        read.update(dict.fromkeys(statement.targets, behind))
    consumed = {x for statement in group for x in statement.operands}
    for target, behind in read.items():
        if target not in consumed and target.prefix == "b":
            # The adjoint of one factor of a product is the one that reads the other factor.
            alike = _shaped_like(target, sources)
            unread = [x for x in alike if x not in behind] or alike
            target.derivative_of += unread if len(set(unread)) == 1 else []


def _shaped_like(symbol: Symbol, others: list[Symbol]) -> list[Symbol]:
    def type_of(x: Symbol) -> object:
        return getattr(x.aval, "shape", None), getattr(x.aval, "dtype", None)

    return [x for x in others if type_of(x) == type_of(symbol)]


def _mark_saved(function: Function, statements: list[Statement]) -> None:
    """Marks what a loop stacks only for a backward pass."""
    readers: dict[Symbol, list[Statement]] = defaultdict(list)
    for statement in statements:
        for operand in statement.operands:
            readers[operand].append(statement)
    for statement in statements:
        for stack in statement.stacked:
            is_for_later = readers[stack] and all(x.is_backward for x in readers[stack])
            if is_for_later and not statement.is_backward and stack not in function.results:
                _save(statement, stack)


def _save(loop: Statement, stack: Symbol) -> None:
    stack.is_saved = True
    (body,) = loop.functions
    item = body.results[loop.targets.index(stack)]
    for inner in body.walk():
        if item in inner.stacked:
            _save(inner, item)
