"""The text of one function's body: expressions put together, and variables named."""

import ast
import heapq
import re
from dataclasses import dataclass, field

from .ir import RETURNED, Function, Statement, Symbol
from .joining import hosts_in, is_loop, root_of
from .namespace import UNSHADOWED
from .words import comment, identifier, unused
from .wrapping import wrap

_PLACEHOLDER = re.compile(r"_([ft]?)(\d+)")


@dataclass
class Layout:
    parameters: list[str]
    lines: list[str] = field(default_factory=list)
    places: dict[int, int] = field(default_factory=dict)
    """For each statement's position, the position of its line."""


def heading_of(statement: Statement, function: Function) -> str:
    """The comment that a group of statements goes under."""
    location = statement.location
    if not (location and function.is_headed and (statement.is_backward or statement.is_recomputed)):
        return ""
    opening = "Grad of" if statement.is_backward else "Recomputes"
    return f"{opening}: {location.text or location}"


def lay_out(function: Function, callees: list[list[str]], avoided: set[str]) -> Layout:
    """`callees` has the names of each statement's functions. No variable may hide a global."""
    statements = function.statements
    hosts = hosts_in(function)
    rooted = [root_of(hosts, index) for index in range(len(statements))]
    last_read = dict.fromkeys(function.results, len(statements))
    for index, statement in enumerate(statements):
        for symbol in (x for operand in statement.operands for x in operand.lineage()):
            last_read[symbol] = max(last_read.get(symbol, 0), rooted[index])
    scope = _Scope(function, avoided | UNSHADOWED, last_read)
    layout = Layout([scope.bind(symbol) for symbol in function.parameters])
    heading = ""
    for index, statement in enumerate(statements):
        is_block = statement.kind == "block"
        if index in hosts:
            scope.inlined[statement.targets[0]] = scope.fill(statement, callees[index])
            continue
        value = None if is_block else scope.fill(statement, callees[index])
        # A loop assigns its targets while it still reads its operands.
        scope.release(index - is_loop(statement))
        is_many = len(statement.targets) > 1 and not is_loop(statement)
        names = [
            "_" if is_many and x not in last_read else scope.bind(x) for x in statement.targets
        ]
        if value is None:
            text = ast.unparse(scope.fill(statement, callees[index], names))
        elif index == len(statements) - 1 and _is_returned(function):
            text = f"return {ast.unparse(value)}"
        else:
            text = f"{', '.join(names)} = " * bool(names) + ast.unparse(value)
        if (wanted := heading_of(statement, function)) and wanted != heading:
            layout.lines += [""] * bool(layout.lines) + [comment(wanted)]
        heading = wanted or heading
        layout.lines += [comment(statement.remark)] if statement.remark else []
        for line in text.split("\n"):
            if index not in layout.places or line.startswith("for i in "):
                layout.places[index] = len(layout.lines)
            layout.lines += wrap(line)
    if function.results and not _is_returned(function):
        results = ", ".join(ast.unparse(scope.read(x)) for x in function.results)
        layout.lines += wrap(f"return ({results})" if len(results) > 80 else f"return {results}")
    layout.lines = layout.lines or ["pass"]
    layout.places = {index: layout.places[root] for index, root in enumerate(rooted)}
    return layout


def _is_returned(function: Function) -> bool:
    """Whether the last statement can be the `return`. An adjoint's result is worth its name."""
    if not function.statements or not function.results:
        return False
    last = function.statements[-1]
    is_plain = last.kind in ("expression", "call") and not heading_of(last, function)
    return last.targets == function.results and (is_plain or last.kind == "pack")


class _Scope:
    """The variables of one function. A name is free again once its value is no longer read."""

    def __init__(self, function: Function, avoided: set[str], last_read: dict[Symbol, int]) -> None:
        self.inlined: dict[Symbol, ast.AST] = {}
        self._function = function
        code = function.code or (function.forward and function.forward.code)
        self._returned = "result" if code and "y" in code.co_varnames else "y"
        self._names: dict[Symbol, str] = {}
        self._last_read = last_read
        self._expiries: list[tuple[int, str]] = []
        self._taken = set(avoided)

    def bind(self, symbol: Symbol) -> str:
        wanted = self._function.names.get(symbol, symbol.hint).replace(RETURNED, self._returned)
        name = self._names[symbol] = unused(identifier(wanted), self._taken)
        self._taken.add(name)
        heapq.heappush(self._expiries, (self._last_read.get(symbol, -1), name))
        return name

    def release(self, index: int) -> None:
        while self._expiries and self._expiries[0][0] <= index:
            self._taken.remove(heapq.heappop(self._expiries)[1])

    def read(self, symbol: Symbol) -> ast.AST:
        if symbol in self.inlined:
            return self.inlined.pop(symbol)
        steps = ""
        while symbol not in self._names and symbol.parent:
            symbol, steps = symbol.parent, symbol.step + steps
        return ast.parse(self._names[symbol] + steps, mode="eval").body

    def fill(
        self, statement: Statement, callees: list[str], targets: list[str] | None = None
    ) -> ast.AST:
        """A template's syntax tree, filled in. Working on the tree gets the brackets right."""
        scope = self

        class Filler(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.AST:
                found = _PLACEHOLDER.fullmatch(node.id)
                if not found:
                    return node
                if found[1]:
                    return ast.Name((callees if found[1] == "f" else targets or [])[int(found[2])])
                return scope.read(statement.operands[int(found[2])])

        if targets is None:
            tree: ast.AST = ast.parse(statement.template, mode="eval").body
        else:
            tree = ast.parse(statement.template)
        filled: ast.AST = Filler().visit(tree)
        return filled
