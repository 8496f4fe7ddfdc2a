"""Turns jaxprs into functions of statements, with a nested function for each Python call."""

from collections.abc import Sequence
from types import CodeType
from typing import Any

from ...jaxpr import jaxprs
from ...jaxpr.bodies import bodies_of
from ...jaxpr.jaxprs import Atom, Equation, Jaxpr, Literal, Var
from ...model import Body, Node, Value
from ...model.primitives import CUSTOM_CALLS, PLAIN_CALLS, REMATS
from ...pysource.stacks import Stacks
from . import control, rules
from .ir import Constant, Function, Operand, Statement, Symbol
from .literals import constant
from .namespace import Namespace
from .nesting import CallFrame, Nest, frames_of, own_call
from .operation import EqnContext
from .shortcuts import Written, shortcut
from .spelling import spell
from .text import noun_for

_INLINED = PLAIN_CALLS | REMATS
_DOCS = dict.fromkeys(REMATS, "Under jax.checkpoint in the program.")


class Lowering:
    """Turns equations into statements, each under the Python calls that made it."""

    def __init__(
        self, namespace: Namespace, max_python_steps: int, within: tuple[str, ...] = ()
    ) -> None:
        self.namespace, self._max_python_steps = namespace, max_python_steps
        self.within = within
        """The functions whose rules this is inside, outermost first."""
        self.stacks = Stacks()
        self.operands: dict[Value, Operand] = {}
        """What stands for each value of the graph."""
        self._written: dict[Operand, Written] = {}
        self._constants: dict[tuple[Any, ...], tuple[Constant, Any]] = {}

    def function(self, jaxpr: Jaxpr, body: Body, name: str) -> Function:
        """Lower a jaxpr that is called with exactly its own inputs, such as the body of a loop."""
        parameters = [Symbol(aval=var.aval) for var in jaxprs.open_jaxpr(jaxpr).invars]
        function = Function(name, parameters=parameters)
        nest = Nest(function)
        results = self.run(jaxpr, body, parameters, nest, (), function)
        function.results = [nest.symbol_for(result) for result in results]
        return function

    def run(
        self,
        jaxpr: Jaxpr,
        body: Body,
        operands: Sequence[Operand],
        nest: Nest,
        outer: tuple[CallFrame, ...] = (),
        holder: Function | None = None,
    ) -> list[Operand]:
        """Adds a jaxpr's statements. `holder` is the function that stands for the jaxpr itself."""
        inner = jaxprs.open_jaxpr(jaxpr)
        values: dict[Var, Operand] = dict(zip(inner.invars, operands, strict=True))
        for var, value in jaxprs.constants_of(jaxpr).items():
            values[var] = self._constant(value, var.aval)

        def read(atom: Atom) -> Operand:
            return self._constant(atom.val, atom.aval) if type(atom) is Literal else values[atom]

        own = own_call(body, jaxprs.function_of(jaxpr)[0]) if holder else None
        for eqn, node in zip(inner.eqns, body.nodes, strict=True):
            frames = frames_of(node, self.stacks.of(eqn.source_info.traceback).sites)
            if holder and len(frames) > 1 and frames[0].name == own:
                holder.code = holder.code or frames[0].code
                holder.name = holder.name if own == "lambda" or self.within else frames[0].name
                frames = frames[1:]
            inputs = list(map(read, eqn.invars))
            outputs = self._equation(eqn, node, inputs, nest, (*outer, *frames))
            self.operands.update(zip(node.inputs + node.outputs, inputs + outputs, strict=True))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, inner.outvars))

    def _equation(
        self,
        eqn: Equation,
        node: Node,
        inputs: list[Operand],
        nest: Nest,
        frames: tuple[CallFrame, ...],
    ) -> list[Operand]:
        op = EqnContext(eqn, inputs, self.namespace, self._max_python_steps)
        targets = [Symbol(noun_for(node.op), var.aval) for var in eqn.outvars]
        statement = Statement("", op.slots.operands, targets, node, frames[-1].site, node.location)
        statement.has_effects = bool(eqn.effects)
        is_custom = node.op in CUSTOM_CALLS
        if is_custom and rules.write(self, op, statement):
            pass
        elif is_custom or (node.op in _INLINED and not jaxprs.places_arrays(eqn)):
            return self._inline(eqn, node, inputs, nest, frames[:-1], frames[-1])
        elif not control.write(self.function, op, statement):
            self._spell(op, statement, node)
            if statement.template == "_0":
                return list(statement.operands)
        nest.add(statement, frames)
        return list(statement.targets[: len(eqn.outvars)])

    def _spell(self, op: EqnContext, statement: Statement, node: Node) -> None:
        first = self._written.get(op.operands[0]) if op.operands else None
        is_near = first and first.statement.node and first.statement.node.call is node.call
        if first and is_near and (code := shortcut(first, op)):
            first.statement.is_bypassed = True
            statement.template, statement.operands = code, list(first.statement.operands)
            return
        code, is_many = spell(op, node.title)
        statement.template = f"{code}[0]" if is_many and len(node.outputs) == 1 else code
        statement.kind = "accumulation" if node.op == "add_any" else "expression"
        self._written.update(dict.fromkeys(statement.targets, Written(op, statement)))

    def _inline(
        self,
        eqn: Equation,
        node: Node,
        inputs: list[Operand],
        nest: Nest,
        outer: tuple[CallFrame, ...],
        operation: CallFrame,
    ) -> list[Operand]:
        """Lower a jit like any Python call, so that it takes pytrees and saves values like one."""
        ((_, jaxpr),) = bodies_of(eqn)
        function = Function(node.title or operation.name, doc=_DOCS.get(node.op, ""))
        function.nodes, function.is_optional = [node.id], node.op in PLAIN_CALLS
        frame = CallFrame(function, function.name, operation.site, node.location, function=function)
        frames = (*outer, operation, frame)
        return self.run(jaxpr, node.bodies[0], inputs, nest, frames, function)

    def for_rule(self, name: str, outer: Sequence[CodeType]) -> "Lowering":
        """A new lowering, for the derivative rule of the function that the module calls `name`."""
        lowering = Lowering(self.namespace, self._max_python_steps, (*self.within, name))
        lowering.stacks = Stacks(outer)
        return lowering

    def _constant(self, value: Any, aval: Any) -> Constant:
        key = id(value), aval
        if key not in self._constants:
            self._constants[key] = constant(value, aval, self.namespace), value
        return self._constants[key][0]
