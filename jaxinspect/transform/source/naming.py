"""Chooses what each variable should be called in each function. Printing settles clashes."""

import itertools

from ..tensors import tensor_of
from .ir import Function, Statement, Symbol
from .syntax import RETURNED, Syntax, parameters_of


class Namer:
    def __init__(self) -> None:
        self._syntax = Syntax()
        self._given: dict[Symbol, str] = {}
        """The user's name for each value, in the latest function that has one for it."""

    def name(self, function: Function) -> None:
        runs = [list(run) for _, run in itertools.groupby(function.statements, _expression)]
        plain = [run for run in runs if run[0].site and not run[0].is_backward]
        for run in plain:
            self._name_operands(function, run)
        self._name_parameters(function)
        last_read = {
            x: n for n, run in enumerate(runs) for s in run if _is_plain(s) for x in s.operands
        }
        last_read |= dict.fromkeys(function.results, len(runs))
        for index, run in enumerate(runs):
            if run[0].site and not run[0].is_backward:
                self._name_assigned(
                    function, run, {x for x in _made(run) if last_read.get(x, 0) > index}
                )
            for statement in run:
                self._name_statement(function, statement)

    def _name_operands(self, function: Function, run: list[Statement]) -> None:
        """Names parameters after the variables that stand in their places in an expression."""
        site = run[0].site
        if site is None or site.code is not function.code or run[0].kind != "expression":
            return
        makers = {x: statement for statement in run for x in statement.targets}
        plain = [x for x in run if not any(y.prefix for y in x.targets)]

        def sources(statement: Statement, seen: set[Symbol]) -> list[Symbol]:
            found = []
            for operand in statement.operands:
                if operand not in seen:
                    seen.add(operand)
                    found += sources(makers[operand], seen) if operand in makers else [operand]
            return found

        if not plain or len(run) > 50:
            return
        names = self._syntax.operands(site)
        symbols = max((sources(x, set()) for x in plain), key=len)
        if len(names) == len(symbols) or (len(symbols) == 1 and len(set(names)) == 1):
            for name, symbol in zip(names, symbols, strict=False):
                if name and symbol in function.parameters:
                    function.names.setdefault(symbol, name)

    def _name_parameters(self, function: Function) -> None:
        names, declared = function.names, parameters_of(function.code)
        unnamed = [x for x in function.parameters if x not in names and not x.prefix]
        if not function.is_backward:
            free = [x for x in declared if x not in names.values()]
            containers = [x for x in unnamed if x.aval is None and not x.is_saved]
            free = free if containers else [x for x in free if x != "self"]
            # An argument that is passed on under its own name is the likeliest reading.
            for symbol in unnamed:
                if symbol.aval is not None and (name := self._given.get(symbol, "")) in free:
                    names[symbol] = free.pop(free.index(name))
            rest = containers + [x for x in unnamed if x not in names and x.aval is not None]
            if len(rest) == len(free):
                names.update(zip(rest, free, strict=True))
        for symbol in function.parameters:
            if symbol in names:
                self._given[symbol] = names[symbol]
            elif symbol.is_saved and function.forward:
                names[symbol] = "saved"
            elif symbol.prefix and function.is_backward:
                names[symbol] = self._derivative(function, symbol, f"{symbol.prefix}{RETURNED}")
            else:
                names[symbol] = self._default(function, symbol)

    def _name_assigned(self, function: Function, run: list[Statement], read: set[Symbol]) -> None:
        names = self._syntax.targets(run[0].site) if run[0].site else []
        made = [x for x in _made(run) if not (x.prefix or x.is_saved)]
        symbols = [x for x in made if x in read] or made[-1:]
        if len(symbols) > len(names):  # A forward pass may return what it saves, too.
            symbols = symbols[: len(names)] if len(run) == 1 or len(names) == 1 else []
        for name, symbol in zip(names, symbols, strict=False):
            if name and len(names) == len(symbols):
                function.names[symbol] = name
                symbol.is_assigned |= name != RETURNED
                if name != RETURNED or symbol not in self._given:
                    self._given[symbol] = name

    def _name_statement(self, function: Function, statement: Statement) -> None:
        names = function.names
        for operand, parameter in statement.passed:
            parameter.hint = parameter.hint or names.get(operand, operand.hint).removeprefix(
                "saved_"
            )
            parameter.hint = parameter.hint.removeprefix(parameter.prefix)
        for callee in statement.functions:
            self.name(callee)
            if callee.rule:
                self.name(callee.rule[1])
        if statement.kind == "block":
            body = statement.functions[0]
            for target, result in zip(statement.targets, body.results, strict=False):
                target.hint = body.names.get(result, result.hint).removeprefix(target.prefix)
                target.derivative_of += result.derivative_of
        for target in statement.targets:
            if statement.kind == "pack" and target in function.results and target.is_saved:
                names[target] = "saved"
            elif target in statement.stacked and target.is_saved:
                names[target] = f"saved_{target.hint.removeprefix('saved_')}"
            elif target not in names:
                names[target] = self._default(function, target, statement)
        for stack, item in statement.stacked.items():
            names[item] = f"{names[stack].removeprefix('saved_')}_i"
        if saved := [x for x in statement.stacked if x.is_saved]:
            types = ", ".join(str(tensor_of(x.aval)) for x in saved)
            statement.remark = f"Saves for the backward pass, a row for each step: {types}"

    def _default(self, function: Function, symbol: Symbol, maker: Statement | None = None) -> str:
        original = symbol.copy_of or symbol
        if symbol.copy_of and function.forward and original in function.forward.names:
            return function.forward.names[original]
        if maker and maker.kind == "pack" and function.forward and symbol in function.results:
            containers = [x for x in function.forward.parameters if x.aval is None]
            if containers:
                return f"b{function.forward.names.get(containers[0], symbol.key)}"
        if symbol.prefix:
            return self._derivative(function, symbol, symbol.prefix + (symbol.key or _stem(symbol)))
        if maker and maker.kind == "call" and not symbol.is_saved:
            inner = maker.functions[0].names.get(symbol, RETURNED)
            callee = maker.functions[0].name.rpartition(".")[2]
            return f"{callee}_out" if inner == RETURNED else inner
        return self._given.get(original) or symbol.key.lstrip("_0123456789") or symbol.hint or "x"

    def _derivative(self, function: Function, symbol: Symbol, otherwise: str) -> str:
        scope = function.forward or function
        for value in symbol.derivative_of:
            if value in scope.names and (value in self._given or value in scope.results):
                return symbol.prefix + scope.names[value]
        for value in symbol.derivative_of:
            if value.parent or (value in self._given and not function.forward):
                return symbol.prefix + self._given.get(value, value.hint)
        for value in symbol.derivative_of:
            if value in scope.names and not symbol.key and symbol not in function.parameters:
                return symbol.prefix + scope.names[value]
        return otherwise


def _stem(symbol: Symbol) -> str:
    return "sum" if symbol.hint == "add_any" else symbol.hint or "x"


def _expression(statement: Statement) -> object:
    """What the statements of one expression of the user's have in common."""
    if statement.kind in ("call", "block") or statement.site is None:
        return statement
    return statement.site, statement.is_backward


def _is_plain(statement: Statement) -> bool:
    """Whether it is a part of the user's own computation, as opposed to its derivative's."""
    is_saving = statement.kind == "pack" and statement.targets[0].is_saved
    is_tangent = statement.node is not None and statement.node.phase == "tangent"
    return not (statement.is_backward or is_saving or is_tangent)


def _made(run: list[Statement]) -> list[Symbol]:
    items = {x for statement in run for x in statement.stacked.values()}
    return [x for statement in run for x in statement.targets if x not in items]
