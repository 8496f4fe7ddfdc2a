"""Writes out custom derivative rules, so that `jax.grad(main)` is the program's gradient."""

from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Any, Protocol

import jax

from ...graph.build import build_graph
from ...graph.exact import ADDRESS
from ...jaxpr import building, jaxprs
from ...jaxpr.bodies import bodies_of, walk
from ...jaxpr.digests import digest_of
from ...jaxpr.jaxprs import Equation, Jaxpr
from ...model import Body
from ...pysource.stacks import Stacks
from ...transforms.custom_rules import (
    differentiable_operands,
    example_of,
    is_inexact,
    pullback,
    varying,
)
from .control import assigning, passing
from .ir import Function, Statement, Symbol, tuple_of
from .namespace import Namespace
from .operation import EqnContext

_DEEPEST = 3
"""The limit on rules that call functions with other rules. Some such chains never end."""
_NO_RULE = "Has a custom rule in the program, but not here, so it refuses a derivative."


class Lowerer(Protocol):
    """What a rule needs of the lowering that reached its call."""

    namespace: Namespace
    stacks: Stacks
    within: tuple[str, ...]

    def function(self, jaxpr: Jaxpr, body: Body, name: str) -> Function: ...

    def for_rule(self, name: str, outer: Sequence[CodeType]) -> "Lowerer": ...


def write(lowering: Lowerer, op: EqnContext, statement: Statement) -> bool:
    """Fills in the statement of a custom call, unless it has nothing to differentiate."""
    eqn, node = op.eqn, statement.node
    if node is None or not differentiable_operands(eqn) or not eqn.outvars:
        return False
    ((_, jaxpr),) = bodies_of(eqn)
    arguments = list(op.args)
    traced = _trace_rule(eqn)
    key = traced and (node.title, *(_exactly(x) for x in (jaxpr, traced)))
    if (name := lowering.namespace.rule_names.get(key, "")) in lowering.within:
        for target in statement.targets:
            target.hint = f"{name}_out"
        statement.template = f"{name}({', '.join(arguments)})"
        return True
    function = lowering.function(jaxpr, node.bodies[0], node.title or "function")
    if traced is None or len(lowering.within) >= _DEEPEST:
        function.doc = _NO_RULE
        for index in differentiable_operands(eqn):
            arguments[index] = f"{op.namespace.helper('no_derivative')}({arguments[index]})"
    else:
        stem = function.name.strip("_<>")
        function.fixed_name = op.namespace.rule_names[key] = name or op.namespace.claim(stem)
        _add_rule(lowering, function, eqn, traced)
    passing(statement, op.operands, function)
    statement.functions, statement.kind = [function], "block"
    statement.template = assigning(statement, f"_f0({', '.join(arguments)})")
    return True


def _add_rule(lowering: Lowerer, function: Function, eqn: Equation, traced: Any) -> None:
    is_forward = eqn.primitive.name == "custom_jvp_call"
    outer = [site.code for site in lowering.stacks.of(eqn.source_info.traceback).sites]
    body = build_graph("rule", jaxprs.equations_of(traced), outer=outer).body
    rule = lowering.for_rule(function.fixed_name, outer).function(traced, body, "rule")
    for inner in _statements(rule):
        inner.node = None  # These nodes are in no graph of the user's.
    (_fit_jvp if is_forward else _fit_vjp)(rule, eqn)
    rule.name = f"{function.fixed_name}_{'jvp' if is_forward else 'bwd'}"
    rule.code = None
    function.rule = eqn.primitive.name.removesuffix("_call"), rule
    function.is_called_by_rule = any(x.op == "custom_vjp_call" for x in body.nodes)


def _exactly(jaxpr: Any) -> Hashable:
    """A key for a jaxpr: its text, and the contents of its constants."""
    bodies = [jaxpr, *(x for path in walk(jaxpr) for _, x in bodies_of(path[-1]))]
    consts = [x for body in bodies for x in jaxprs.consts_of(body)]
    return ADDRESS.sub("", str(jaxpr)), *(digest_of(x) or id(x) for x in consts)


def _trace_rule(eqn: Equation) -> Any | None:
    try:
        return _trace_jvp(eqn) if eqn.primitive.name == "custom_jvp_call" else _trace_vjp(eqn)
    except Exception:  # Some rules exist only to raise.
        return None


def _trace_jvp(eqn: Equation) -> Any:
    positions, function = differentiable_operands(eqn), building.as_function(eqn)

    def push(operands: list[Any], tangents: list[Any]) -> Any:
        chosen = [operands[index] for index in positions]
        return jax.jvp(varying(function, operands, positions), chosen, tangents)

    examples = [example_of(atom.aval) for atom in eqn.invars]
    return jax.make_jaxpr(push)(examples, [examples[index] for index in positions])


def _trace_vjp(eqn: Equation) -> Any:
    operands = [example_of(atom.aval) for atom in eqn.invars]
    cotangents = [example_of(var.aval) for var in eqn.outvars if is_inexact(var.aval)]
    return jax.make_jaxpr(pullback(building.as_function(eqn), eqn))(operands, cotangents)


def _statements(function: Function) -> list[Statement]:
    function.nodes = []
    nested = [x for each in function.statements for f in each.functions for x in _statements(f)]
    return function.statements + nested


def _unpack(rule: Function, name: str, parts: list[Symbol], is_tuple: bool = True) -> Symbol:
    whole = Symbol(name)
    template = "_0[0]" if is_tuple and len(parts) == 1 else "_0"
    rule.statements.insert(0, Statement(template, [whole], parts, kind="unpack"))
    return whole


def _pack(rule: Function, name: str, template: str, parts: list[Symbol]) -> Symbol:
    rule.statements.append(Statement(template, parts, [whole := Symbol(name)], kind="pack"))
    return whole


def _fit_jvp(rule: Function, eqn: Equation) -> None:
    """Gives a flat rule the signature that `defjvp` asks for."""
    count, results = len(eqn.invars), len(eqn.outvars)
    primals = rule.parameters[:count]
    given = dict(zip(differentiable_operands(eqn), rule.parameters[count:], strict=True))
    tangents = [given.get(index, Symbol()) for index in range(count)]
    for primal, tangent in zip(primals, tangents, strict=True):
        primal.hint, tangent.hint, tangent.prefix, tangent.derivative_of = "x", "x", "d", [primal]
    rule.parameters = [_unpack(rule, "tangents", tangents), _unpack(rule, "primals", primals)][::-1]
    if results > 1:
        template = tuple_of([f"_{index}" for index in range(results)])
        rule.results = [
            _pack(rule, "results", template, rule.results[:results]),
            _pack(rule, "derivatives", template, rule.results[results:]),
        ]


def _fit_vjp(rule: Function, eqn: Equation) -> None:
    """Likewise for `defvjp`. The forward half saves the operands, and this does the rest."""
    count, positions = len(eqn.invars), differentiable_operands(eqn)
    given = iter(rule.parameters[count:])
    cotangents = [next(given) if is_inexact(var.aval) else Symbol() for var in eqn.outvars]
    for cotangent in cotangents:
        cotangent.hint = "by"
    whole = cotangents[0] if len(cotangents) == 1 else _unpack(rule, "cotangents", cotangents)
    rule.parameters = [_unpack(rule, "operands", rule.parameters[:count]), whole]
    parts = [f"_{positions.index(n)}" if n in positions else "None" for n in range(count)]
    rule.results = [_pack(rule, "gradients", tuple_of(parts), rule.results)]
