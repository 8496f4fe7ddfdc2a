"""The text of one function's body: expressions put together, variables named, lines wrapped."""

import ast
import re
from collections import Counter
from dataclasses import dataclass, field

from .ir import Function, Statement, Symbol
from .namespace import MODULES
from .words import comment, identifier, unused

WIDTH = 100
_MAX_PARTS, _MAX_LENGTH = 6, 70
_PLACEHOLDER = re.compile(r"_([ft]?)(\d+)")


@dataclass
class Layout:
    parameters: list[str]
    lines: list[str] = field(default_factory=list)
    places: dict[int, int] = field(default_factory=dict)
    """For each statement's position, the position of its line."""


def heading_of(statement: Statement) -> str:
    """The comment that a group of statements goes under."""
    location = statement.location
    if location is None or not (statement.is_backward or statement.is_recomputed):
        return ""
    opening = "Grad of" if statement.is_backward else "Recomputes"
    return f"{opening}: {location.text or location}"


def lay_out(function: Function, callees: list[list[str]], avoided: set[str]) -> Layout:
    """`callees` has the names of each statement's functions. No variable may hide a global."""
    statements = function.statements
    hosts = _hosts(function)
    rooted = [_root(hosts, index) for index in range(len(statements))]
    last_read = dict.fromkeys(function.results, len(statements))
    for index, statement in enumerate(statements):
        for symbol in (x for operand in statement.operands for x in operand.lineage()):
            last_read[symbol] = max(last_read.get(symbol, 0), rooted[index])
    scope = _Scope(function, avoided | MODULES | {"print", "breakpoint", "range", "reversed"})
    layout = Layout([scope.bind(symbol) for symbol in function.parameters])
    heading = ""
    for index, statement in enumerate(statements):
        is_block = statement.kind == "block"
        if index in hosts:
            scope.inlined[statement.targets[0]] = scope.fill(statement, callees[index])
            continue
        value = None if is_block else scope.fill(statement, callees[index])
        # A loop assigns its targets while it still reads its operands.
        scope.release(last_read, index - (is_block and "\n" in statement.template))
        is_many = len(statement.targets) > 1 and not statement.stacked
        names = [
            "_" if is_many and x not in last_read else scope.bind(x) for x in statement.targets
        ]
        if value is None:
            text = ast.unparse(scope.fill(statement, callees[index], names))
        elif index == len(statements) - 1 and _is_returned(function):
            text = f"return {ast.unparse(value)}"
        else:
            targets = ", ".join(names)
            targets = f"({targets})" if len(targets) > WIDTH // 2 else targets
            text = f"{targets} = {ast.unparse(value)}" if names else ast.unparse(value)
        if (wanted := heading_of(statement)) and wanted != heading:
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
    is_plain = last.kind in ("expression", "call") and not last.is_backward
    return last.targets == function.results and (is_plain or last.kind == "pack")


def _hosts(function: Function) -> dict[int, int]:
    """The statements that become parts of others, each with the position of that other."""
    statements = function.statements
    reads = Counter(function.results)
    for statement in statements:
        for number, operand in enumerate(statement.operands):
            repeats = len(re.findall(rf"\b_{number}\b", statement.template))
            reads.update(dict.fromkeys(operand.lineage(), max(repeats, 1)))
    makers = {x.targets[0]: index for index, x in enumerate(statements) if len(x.targets) == 1}
    hosts, parts, lengths = {}, [1] * len(statements), [len(x.template) for x in statements]
    for index, host in enumerate(statements):
        for operand in host.operands[host.kind == "accumulation" :]:
            at = makers.get(operand)
            if at is None or reads[operand] != 1 or not _may_join(statements[at], host):
                continue
            if (
                parts[index] + parts[at] <= _MAX_PARTS
                and lengths[index] + lengths[at] <= _MAX_LENGTH
            ):
                hosts[at] = index
                parts[index] += parts[at]
                lengths[index] += lengths[at]
    return hosts


def _may_join(part: Statement, host: Statement) -> bool:
    if part.has_effects or host.kind == "block":
        return False
    if host.kind == "pack":
        return (
            part.node is None
            and part.kind != "call"
            and not host.targets[0].is_saved
            and (part.kind != "unpack")
        )
    is_same_line = part.location == host.location and part.is_backward == host.is_backward
    is_same_pass = [x.prefix for x in part.targets] == [x.prefix for x in host.targets[:1]]
    is_free = part.kind in ("expression", "call") and not part.targets[0].is_assigned
    return is_free and is_same_line and (is_same_pass or not part.targets[0].prefix)


def _root(hosts: dict[int, int], index: int) -> int:
    while index in hosts:
        index = hosts[index]
    return index


class _Scope:
    """The variables of one function. A name is free again once its value is no longer read."""

    def __init__(self, function: Function, avoided: set[str]) -> None:
        self.inlined: dict[Symbol, ast.AST] = {}
        self._function = function
        self._names: dict[Symbol, str] = {}
        self._live: set[Symbol] = set()
        self._taken = set(avoided)

    def bind(self, symbol: Symbol) -> str:
        wanted = identifier(self._function.names.get(symbol, symbol.hint))
        name = self._names[symbol] = unused(wanted, self._taken)
        self._taken.add(name)
        self._live.add(symbol)
        return name

    def release(self, last_read: dict[Symbol, int], index: int) -> None:
        for symbol in [x for x in self._live if last_read.get(x, -1) <= index]:
            self._live.remove(symbol)
            self._taken.remove(self._names[symbol])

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


def wrap(line: str, width: int = WIDTH - 4) -> list[str]:
    """Breaks a long line after commas that are within brackets, the outermost that will do."""
    if len(line) <= width:
        return [line]
    breaks, depth = [], 0
    for token in re.finditer(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[()\[\]{}]|, """, line):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == ", " and depth:
            breaks.append((token.end(), depth))
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    lines, start, margin = [], 0, ""
    while len(margin) + len(line) - start > width and (
        later := [x for x in breaks if x[0] > start]
    ):
        fitting = [x for x in later if len(margin) + x[0] - start <= width] or later[:1]
        end = min(fitting, key=lambda x: (x[1], -x[0]))[0]
        lines.append(margin + line[start:end].rstrip())
        start, margin = end, indent
    return [*lines, margin + line[start:]]
