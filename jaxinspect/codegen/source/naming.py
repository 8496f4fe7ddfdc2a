"""Chooses what each variable should be called in each function. Layout settles clashes."""

import itertools
from collections import Counter
from collections.abc import Mapping

from ...graph.tensors import tensor_of
from ...pysource.sites import Site
from .ir import RETURNED, Function, Statement, Symbol
from .syntax import Syntax, parameters_of

_RESHAPING = ("broadcast_in_dim", "reshape", "convert_element_type")
_MAX_RUN = 50


class Namer:
    def __init__(self, syntax: Syntax, arguments: Mapping[Symbol, str]) -> None:
        """`arguments` are the program's own, with their names."""
        self._syntax, self._arguments = syntax, dict(arguments)
        self._given: dict[Symbol, str] = {}
        """The user's name for each value, in the latest function that has one for it."""

    def name(self, function: Function, callers: frozenset[Site | None] = frozenset()) -> None:
        """Name a function's variables. `callers` are the call sites that led to it."""
        runs = [list(run) for _, run in itertools.groupby(function.statements, _expression)]
        for run in runs:
            for symbol, name in operand_names(run, function, self._syntax).items():
                function.names.setdefault(symbol, name)
        self._name_parameters(function)
        last_read = {x: index for index, run in enumerate(runs) for x in _own_reads(run)}
        last_read |= dict.fromkeys(function.results, len(runs))
        for index, run in enumerate(runs):
            for statement in run:
                self._name_callees(function, statement, callers | {statement.site})
            # The index of a cond, say, is made by the expression but is not its result.
            is_leading = any(
                x[0].kind == "block" and x[0].site is run[0].site
                for x in runs[index + 1 : index + 2]
            )
            if run[0].site not in callers and not is_leading:
                read = {x for each in run for x in each.targets if last_read.get(x, 0) > index}
                for symbol, name in assigned_names(run, read, self._syntax).items():
                    function.names[symbol] = name
                    if RETURNED not in name:
                        symbol.is_assigned, self._given[symbol] = True, name
            for statement in run:
                self._name_targets(function, statement)

    def _name_parameters(self, function: Function) -> None:
        names = function.names
        if not function.is_backward:
            unnamed = [x for x in function.parameters if x not in names and not x.prefix]
            containers = [x for x in unnamed if x.aval is None and not x.is_saved]
            free = [x for x in parameters_of(function.code) if x not in names.values()]
            if "self" in free:
                free.remove("self")
                for symbol in containers[:1]:  # A Flax module's arrays are in a dict, not in it.
                    is_object = any(x.step.startswith(".") for x in symbol.parts.values())
                    names[containers.pop(0)] = "self" if is_object else "params"
            # An argument that is passed on under its own name is the likeliest reading.
            for symbol in unnamed:
                name = self._given.get(symbol) or self._arguments.get(symbol, "")
                if symbol not in names and name in free:
                    names[symbol] = free.pop(free.index(name))
            containers = [x for x in containers if x not in names]
            rest = containers + [x for x in unnamed if x not in names and x.aval is not None]
            if len(rest) == len(free):
                names.update(zip(rest, free, strict=True))
                arrays = len(rest) - len(containers)
                function.has_guessed_parameters = max(len(containers), arrays) > 1
        self._given.update({x: names[x] for x in function.parameters if x in names})
        for symbol in sorted(function.parameters, key=lambda x: x.prefix):
            if symbol not in names:
                names[symbol] = self._parameter(function, symbol)

    def _parameter(self, function: Function, symbol: Symbol) -> str:
        if symbol.is_saved and symbol.aval is None:
            return "saved"
        if function.forward and symbol in function.forward.names:
            return function.forward.names[symbol]
        if symbol.prefix and function.is_backward:
            return self._incoming(function, symbol)
        is_anonymous = symbol.aval is not None and not (symbol.parent or symbol.prefix)
        if (
            is_anonymous
            and function.is_optional
            and not (function.is_users or function.is_backward)
        ):
            return self._given.get(symbol, "x")
        return self._fallback(function, symbol)

    def _incoming(self, function: Function, symbol: Symbol) -> str:
        """Name an adjoint's parameter: the cotangent of a result, or a running sum."""
        if (forward := function.forward) is None:
            return self._derivative(function, symbol, RETURNED)
        is_sum = all(x.kind == "accumulation" for x in function.walk() if symbol in x.operands)
        values = forward.parameters if is_sum else forward.results
        found = (forward.names.get(x, x.hint) for x in symbol.derivative_of if x in values)
        return symbol.prefix + next(found, RETURNED)

    def _name_callees(
        self, function: Function, statement: Statement, callers: frozenset[Site | None]
    ) -> None:
        for operand, parameter in statement.passed:
            name = function.names.get(operand) or self._given.get(operand, operand.hint)
            name = name.removeprefix("saved_").removeprefix(parameter.prefix)
            parameter.hint = parameter.hint or name
        for callee in statement.functions:
            self.name(callee, callers)
            if callee.rule:
                self.name(callee.rule[1], callers)
        if statement.kind == "block":
            body = statement.functions[0]
            for target, result in zip(statement.targets, body.results, strict=False):
                name = _outside(body, result)
                target.hint = name.removeprefix(target.prefix)
                target.derivative_of += result.derivative_of

    def _name_targets(self, function: Function, statement: Statement) -> None:
        names = function.names
        for target in statement.targets:
            if target.is_saved and target in statement.stacked:
                names[target] = f"saved_{target.hint.removeprefix('saved_')}"
            elif target not in names:
                names[target] = self._target(function, target, statement)
        for stack, item in statement.stacked.items():
            names[item] = f"{names[stack].removeprefix('saved_')}_i"
        if saved := [x for x in statement.stacked if x.is_saved]:
            counts = Counter(str(tensor_of(x.aval)) for x in saved)
            types = ", ".join(f"{count} of {x}" if count > 1 else x for x, count in counts.items())
            statement.remark = f"Saves for the backward pass, a row for each step: {types}"

    def _target(self, function: Function, symbol: Symbol, maker: Statement) -> str:
        forward, is_result = function.forward, symbol in function.results
        if symbol.copy_of and forward and symbol.copy_of in forward.names:
            return forward.names[symbol.copy_of]
        if maker.kind == "pack" and is_result:
            containers = [x for x in forward.parameters if x.aval is None] if forward else []
            if symbol.is_saved:
                return "saved"
            if forward and containers:
                return f"b{forward.names.get(containers[0], symbol.key)}"
        if symbol.prefix or symbol.key or symbol.is_saved or symbol.copy_of:
            return self._fallback(function, symbol)
        if is_result and sum(not (x.is_saved or x.prefix) for x in function.results) == 1:
            return RETURNED
        if maker.node and maker.node.op in _RESHAPING and maker.operands:
            operand = maker.operands[0]
            return self._given.get(operand) or (operand if operand.parent else symbol).hint
        if maker.kind == "call":
            return _outside(maker.functions[0], symbol)
        return self._fallback(function, symbol)

    def _fallback(self, function: Function, symbol: Symbol) -> str:
        stem = symbol.key.lstrip("_0123456789") or symbol.hint or "x"
        if symbol.copy_of:
            return self._given.get(symbol.copy_of) or symbol.copy_of.prefix + stem
        if symbol.prefix:
            return self._derivative(function, symbol, stem)
        return self._given.get(symbol, stem)

    def _derivative(self, function: Function, symbol: Symbol, otherwise: str) -> str:
        """Name a derivative after the best-named value that it is the adjoint or tangent of."""
        scope, values = function.forward or function, symbol.derivative_of
        near = [x for x in values if x in scope.names]
        choices = [
            *[scope.names[x] for x in near if x in self._given or x in scope.results],
            *[x.hint for x in values if x.parent],
            *[self._given[x] for x in values if x in self._given and not function.forward],
            *[scope.names[x] for x in near if not symbol.key],
        ]
        return symbol.prefix + next(iter(choices), otherwise)


def _outside(callee: Function, result: Symbol) -> str:
    """What a caller calls a result that it has no variable for."""
    stem = callee.name.rpartition(".")[2].strip("_<>")
    return callee.names.get(result, result.hint).replace(RETURNED, f"{stem}_out")


def _expression(statement: Statement) -> object:
    """A key that the statements of one expression of the user's share."""
    if statement.kind in ("call", "block") or statement.site is None:
        return statement
    return statement.site, statement.is_backward


def _own_reads(run: list[Statement]) -> list[Symbol]:
    """What the user's own computation reads, as opposed to its derivative's."""
    own = [x for x in run if not (x.is_backward or x.is_residual)]
    is_derived = [all(y.is_saved or y.prefix for y in x.targets) for x in own]
    return [y for x, skip in zip(own, is_derived, strict=True) if not skip for y in x.operands]


def operand_names(run: list[Statement], function: Function, syntax: Syntax) -> dict[Symbol, str]:
    """Name parameters after the variables in their positions in the user's expression."""
    site = run[0].site
    plain = [x for x in run if x.kind == "expression" and not any(y.prefix for y in x.targets)]
    if not (site and site.code is function.code and 0 < len(plain) <= _MAX_RUN):
        return {}
    makers = {x: statement for statement in plain for x in statement.targets}

    def sources(statement: Statement, seen: set[Symbol]) -> list[Symbol]:
        found = []
        for operand in statement.operands:
            if operand not in seen:
                seen.add(operand)
                found += sources(makers[operand], seen) if operand in makers else [operand]
        return found

    names, symbols = syntax.operands(site), max((sources(x, set()) for x in plain), key=len)
    if len(names) != len(symbols) and not (len(symbols) == 1 == len(set(names))):
        return {}
    pairs = zip(symbols, names, strict=False)
    return {symbol: name for symbol, name in pairs if name and symbol in function.parameters}


def assigned_names(run: list[Statement], read: set[Symbol], syntax: Syntax) -> dict[Symbol, str]:
    """Name an expression's results and their tangents. `read` is what later code reads."""
    first = run[0]
    names = syntax.targets(first.site) if first.site and not first.is_backward else []
    if not names:
        return {}
    items = {x for statement in run for x in statement.stacked.values()}
    made = [x for s in run if not s.is_residual for x in s.targets if x not in items]
    values = [x for x in made if not (x.prefix or x.is_saved)]
    if first.kind == "call":
        returned = [x for x in values if first.functions[0].names.get(x) == RETURNED]
        values = returned if len(returned) == len(names) else values
    # Work that is done again has only what the backward pass needs, so nothing is last by right.
    results = [x for x in values if x in read] or ([] if first.is_recomputed else values[-1:])
    if len(run) > 1 and len(names) == 1 and not first.is_recomputed:
        # What is only saved can be read or made later than the result, but has no adjoint.
        results = [x for x in values if x.is_primal][-1:] or results
    if len(run) == 1 or len(names) == 1:
        results = results[: len(names)]  # A forward pass returns what it saves after the rest.
    found = dict(zip(results, names, strict=True)) if len(results) == len(names) else {}
    tangents = [x for x in made if x.prefix == "d"][-len(names) :]
    if len(tangents) == len(names):
        found |= {x: name and f"d{name}" for x, name in zip(tangents, names, strict=True)}
    return {symbol: name for symbol, name in found.items() if name}
