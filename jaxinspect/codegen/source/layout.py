"""The text of one function's body: expressions put together, and variables named."""

import ast
import heapq
import re
from collections import Counter
from dataclasses import dataclass, field

from .ir import RETURNED, Function, Statement, Symbol
from .namespace import UNSHADOWED
from .text import comment, identifier, unused, wrap

_PLACEHOLDER = re.compile(r"_([ft]?)(\d+)")
_MAX_PARTS, _MAX_LENGTH = 10, 80


@dataclass
class BodyText:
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


def lay_out(function: Function, callees: list[list[str]], avoided: set[str]) -> BodyText:
    """Write a function's body. `callees` has the names of each statement's functions."""
    statements = function.statements
    hosts = inlined_into(function)
    rooted = [root_of(hosts, index) for index in range(len(statements))]
    last_read = dict.fromkeys(function.results, len(statements))
    for index, statement in enumerate(statements):
        for symbol in (x for operand in statement.operands for x in operand.lineage()):
            last_read[symbol] = max(last_read.get(symbol, 0), rooted[index])
    scope = _Variables(function, avoided | UNSHADOWED, last_read)
    layout = BodyText([scope.bind(symbol) for symbol in function.parameters])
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
    """Whether the last statement can be the `return`. An adjoint's result keeps its name."""
    if not function.statements or not function.results:
        return False
    last = function.statements[-1]
    is_plain = last.kind in ("expression", "call") and not heading_of(last, function)
    return last.targets == function.results and (is_plain or last.kind == "pack")


class _Variables:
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
        """Substitute into a template's syntax tree, so that brackets come out right."""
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


def inlined_into(function: Function) -> dict[int, int]:
    """The statements to inline into others, each with the position of that other."""
    statements = function.statements
    reads = Counter(function.results)
    for statement in statements:
        repeats = Counter(re.findall(r"\b_(\d+)\b", statement.template))
        for number, operand in enumerate(statement.operands):
            reads.update(dict.fromkeys(operand.lineage(), max(repeats[str(number)], 1)))
    makers = {x.targets[0]: index for index, x in enumerate(statements) if len(x.targets) == 1}
    hosts, parts, lengths = {}, [1] * len(statements), [len(x.template) for x in statements]
    for index, host in enumerate(statements):
        for operand in host.operands[host.kind == "accumulation" :]:
            at = makers.get(operand)
            if at is None or reads[operand] != 1 or not _may_join(statements[at], host):
                continue
            if host.kind == "block" or (
                parts[index] + parts[at] <= _MAX_PARTS
                and lengths[index] + lengths[at] <= _MAX_LENGTH
            ):
                hosts[at] = index
                parts[index] += parts[at]
                lengths[index] += lengths[at]
    return hosts


def _may_join(part: Statement, host: Statement) -> bool:
    (symbol,) = part.targets
    if part.has_effects or part.kind not in ("expression", "call") or symbol.is_assigned:
        return False
    if host.kind == "pack":
        return part.node is None and part.kind != "call" and not host.targets[0].is_saved
    if is_loop(host) or "lambda" in host.template:
        # Only a loop's starting values are worked out once.
        slot = host.operands.index(symbol)
        if not re.search(rf"^_t\d+ = _{slot}$", host.template, re.MULTILINE):
            return False
    is_same_line = (
        part.location == host.location or not part.operands
    ) and part.is_backward == host.is_backward
    return is_same_line and symbol.prefix in ("", *[x.prefix for x in host.targets[:1]])


def is_loop(statement: Statement) -> bool:
    return statement.kind == "block" and "for i in " in statement.template


def root_of(hosts: dict[int, int], index: int) -> int:
    while index in hosts:
        index = hosts[index]
    return index
