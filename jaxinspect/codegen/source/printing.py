"""Writes one `def` for all equal calls of a function, and notes the line of each node."""

import re
from dataclasses import dataclass, field
from typing import Any

from .ir import Function, Symbol
from .layout import heading_of, lay_out
from .namespace import Namespace
from .syntax import parameters_of
from .text import wrap


@dataclass(eq=False)
class Definition:
    name: str
    lines: list[str]
    places: dict[int, int]
    """For each statement's position, the position of its line."""
    nodes: dict[int, int] = field(default_factory=dict)
    """For each node of every call, the position of its line."""


class Printer:
    def __init__(self, namespace: Namespace) -> None:
        self.definitions: list[Definition] = []
        self._namespace = namespace
        self._known: dict[Any, Definition] = {}

    def define(self, function: Function, signature: str | None = None) -> Definition:
        """Write a function's `def`, unless an equal one exists. Only `main` has a `signature`."""
        callees = []
        for statement in function.statements:
            if statement.kind == "call":
                _order_parameters(statement.functions[0])
                slots = ", ".join(f"_{index}" for index in range(len(statement.operands)))
                statement.template = f"_f0({slots})"
            callees.append([self.define(callee).name for callee in statement.functions])
        rule = self.define(function.rule[1]).name if function.rule else ""
        key = (
            _structure(function, callees),
            rule,
            signature,
            function.fixed_name or _name_of(function),
        )
        if key not in self._known:
            self._known[key] = self._write(function, callees, rule, signature)
            self.definitions.append(self._known[key])
        definition = self._known[key]
        for index, statement in enumerate(function.statements):
            nodes = statement.functions[0].nodes if statement.kind == "call" else []
            for number in [statement.node.id] if statement.node else nodes:
                definition.nodes[number] = definition.places[index]
        return definition

    def _write(
        self, function: Function, callees: list[list[str]], rule: str, signature: str | None
    ) -> Definition:
        name = "main" if signature is not None else function.fixed_name
        name = name or self._namespace.claim(_name_of(function))
        templates = " ".join(x.template for x in function.statements)
        # Attributes and keywords hide nothing. Words in strings are avoided needlessly.
        avoided = set(re.findall(r"(?<![\w.'])([^\W\d]\w*)\b(?![='])", templates))
        layout = lay_out(function, callees, avoided.union(*callees) - _own(function, signature))
        parameters = ", ".join(layout.parameters) if signature is None else signature
        head = [f"@jax.{function.rule[0]}"] if function.rule else []
        head += wrap(f"def {name}({parameters}):")
        head += [f'    """{function.doc}"""'] if function.doc else []
        lines = head + [f"    {line}" if line else "" for line in layout.lines]
        if function.rule and function.rule[0] == "custom_jvp":
            lines += ["", "", f"{name}.defjvp({rule})"]
        elif function.rule:
            forward = name if function.is_called_by_rule else f"{name}.fun"
            lines += ["", "", f"{name}.defvjp(lambda *args: ({forward}(*args), args), {rule})"]
        places = {index: len(head) + place for index, place in layout.places.items()}
        return Definition(name, lines, places)


def _name_of(function: Function) -> str:
    """A function's name. It is the user's only if it takes and returns the same things."""
    stem = function.name.strip("_<>").removeprefix("nn.")
    if function.is_backward:
        return f"b{stem}"
    if not function.is_users:
        return stem
    if any(x.prefix == "d" for x in function.results):
        return f"d{stem}"
    returns, names = function.returns, {function.names[x] for x in function.parameters}
    is_same_result = returns is not None and function.results[: len(returns)] == returns
    declared = parameters_of(function.code)
    # With another number of parameters, a call that is meant for the user's function fails.
    is_mistakable = len(function.parameters) == len(declared) and (
        function.has_guessed_parameters or not names <= {*declared, "params"}
    )
    return stem if is_same_result and not is_mistakable else f"{stem}_traced"


def _own(function: Function, signature: str | None) -> set[str]:
    """The parameters of `main`, whose names are settled and are no global's."""
    return set() if signature is None else {function.names[x] for x in function.parameters}


def _order_parameters(function: Function) -> None:
    """Put the parameters, and so the call's operands, in the order that the user declared."""
    declared = ["saved", *parameters_of(function.code)]
    order = {name: index for index, name in enumerate(declared)}
    function.parameters.sort(key=lambda x: order.get(function.names[x], len(order)))


def _structure(function: Function, callees: list[list[str]]) -> Any:
    """A key that two calls share if one `def` can serve both."""
    numbers = {symbol: index for index, symbol in enumerate(function.parameters)}

    def place(symbol: Symbol) -> tuple[int, str]:
        steps = ""
        while symbol not in numbers and symbol.parent:
            symbol, steps = symbol.parent, symbol.step + steps
        return numbers[symbol], steps

    rows, count = [], len(function.parameters)
    for statement, names in zip(function.statements, callees, strict=True):
        operands = tuple(map(place, statement.operands))
        notes = heading_of(statement, function), statement.remark
        rows.append((statement.template, operands, len(statement.targets), tuple(names), notes))
        numbers.update({x: count + offset for offset, x in enumerate(statement.targets)})
        count += len(statement.targets)
    results = tuple(map(place, function.results))
    return function.name, function.doc, len(function.parameters), tuple(rows), results
