"""The names that the user's source gives to the operands and the result of an expression."""

import ast
import warnings
from collections.abc import Sequence
from types import CodeType

from ..sites import Site, Span
from .ir import RETURNED


class _File:
    def __init__(self, lines: Sequence[str]) -> None:
        self.expressions: dict[Span, ast.AST] = {}
        self.targets: dict[Span, list[str]] = {}
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse("".join(lines))
        except (SyntaxError, ValueError):  # Such as a cell with a magic in it.
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.expr | ast.AugAssign):
                self.expressions[_span(node)] = node
            match node:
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
    """Parses each file once."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def targets(self, site: Site) -> list[str]:
        """The variables that the expression is assigned to. A name is empty if it is unclear."""
        return self._file(site).targets.get(site.span, [])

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
