"""The names that the user's source gives to the operands and the result of an expression."""

import ast
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType

from ...pysource.frames import Owner
from ...pysource.sites import Site, Span
from .ir import RETURNED


class _File:
    def __init__(self, lines: Sequence[str]) -> None:
        self.expressions: dict[Span, ast.AST] = {}
        self.targets: dict[Span, list[str]] = {}
        self.functions: dict[tuple[str, int], ast.FunctionDef] = {}
        """By name and first line, as a code object has them."""
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse("".join(lines))
        except (SyntaxError, ValueError):  # Such as a cell with a magic in it.
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.expr | ast.AugAssign):
                self.expressions[_span(node)] = node
            match node:
                case ast.FunctionDef():
                    first = min([node.lineno, *(x.lineno for x in node.decorator_list)])
                    self.functions[node.name, first] = node
                case (
                    ast.Assign(targets=[target, *_], value=value)
                    | ast.AnnAssign(target=target, value=ast.expr() as value)
                    | ast.NamedExpr(target=target, value=value)
                ):
                    self._assign(target, value)
                case ast.AugAssign(target=target):
                    self.targets[_span(node)] = _names(target)
                case ast.Return(value=ast.expr() as value) | ast.Lambda(body=value):
                    self.targets[_span(value)] = [RETURNED]

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
                for pair in zip(targets, values, strict=True):
                    self._assign(*pair)
            case _:
                self.targets[_span(value)] = _names(target)


class Syntax:
    """Looks up expressions in the user's source. It parses each file once."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def targets(self, site: Site) -> list[str]:
        """The variables that the expression is assigned to. A name is empty if it is unclear."""
        return self._file(site).targets.get(site.span, [])

    def returned(
        self, code: CodeType | None, sites: Sequence[Site | None]
    ) -> list[ast.expr] | None:
        """What a function may have returned, if it ran the expressions at `sites`.

        None if it is not the user's, or its source is not at hand.
        """
        own = [x for x in sites if x and x.code is code and x.owner is Owner.USER]
        if not (code and own):
            return None
        function = self._file(own[0]).functions.get((code.co_name, code.co_firstlineno))
        if function is None:
            return None
        values = list(_returned(function))
        return [x for x in values if any(is_within(site, x) for site in own)] or values

    def operands(self, site: Site) -> list[str]:
        """One name for each operand that may be an array. It is empty unless that is a variable."""
        match self._file(site).expressions.get(site.span):
            case (
                ast.BinOp(left=left, right=right)
                | ast.AugAssign(target=left, value=right)
                | ast.Compare(left=left, comparators=[right])
            ):
                parts = [left, right]
            case ast.UnaryOp(operand=part) | ast.Attribute(value=part):
                parts = [part]
            case ast.Subscript(value=part, slice=index):
                parts = [part, index]
            case ast.Call(func=ast.Attribute(value=ast.Name() as holder), args=args) if (
                holder.id in _locals(site.code) and holder.id != "self"
            ):
                parts = [holder, *args]
            case ast.Call(args=args):
                parts = args
            case _:
                parts = []
        variables = [x for x in parts if any(isinstance(y, ast.Name) for y in ast.walk(x))]
        return [x.id if isinstance(x, ast.Name) else "" for x in variables]

    def _file(self, site: Site) -> _File:
        if site.location.file not in self._files:
            self._files[site.location.file] = _File(site.location.lines)
        return self._files[site.location.file]


def _returned(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) and child.value:
            value = child.value
            yield from (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,)
        elif not isinstance(child, ast.expr | ast.FunctionDef | ast.ClassDef):
            yield from _returned(child)


def is_within(site: Site, expression: ast.expr) -> bool:
    line, last_line, column, last_column = (x or 0 for x in site.span)
    start, end = (expression.lineno, expression.col_offset), expression.end_lineno or 0
    return start <= (line, column) and (last_line, last_column) <= (
        end,
        expression.end_col_offset or 0,
    )


def parameters_of(code: CodeType | None) -> list[str]:
    return list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) if code else []


def _locals(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames + code.co_freevars + code.co_cellvars


def _span(node: ast.expr | ast.stmt) -> Span:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _names(target: ast.expr) -> list[str]:
    match target:
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            return [name for part in parts for name in _names(part)]
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return [name.strip("_")]
    return [""]
