"""Finds functions, expressions and loops in the user's source."""

import ast
import linecache
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType

from ...pysource.sites import Site, Span

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Loop = ast.For | ast.While | Comprehension


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has warned of this source once.
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def tree_of(filename: str) -> ast.Module:
    """Empty when the source is not at hand."""
    return _parsed("".join(linecache.getlines(filename)))


def _around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The nodes that span a line, each before those inside it."""
    for child in ast.iter_child_nodes(node):
        if _first_line(child, line) <= line <= getattr(child, "end_lineno", line):
            yield child
            yield from _around(child, line)


def _first_line(node: ast.AST, default: int = 0) -> int:
    return getattr((getattr(node, "decorator_list", None) or [node])[0], "lineno", default)


def span_of(node: ast.expr | ast.stmt) -> Span:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _holds(node: ast.AST, span: Sequence[int | None]) -> bool:
    first, last, start, end = span
    if not isinstance(node, ast.expr | ast.stmt) or first is None or last is None:
        return False
    if start is None or end is None:
        return node.lineno <= first <= (node.end_lineno or 0)
    node_end = node.end_lineno or 0, node.end_col_offset or 0
    return (node.lineno, node.col_offset) <= (first, start) and (last, end) <= node_end


def function_of(code: CodeType) -> Function | None:
    line = code.co_firstlineno
    found = [
        node
        for node in _around(tree_of(code.co_filename), line)
        if isinstance(node, Function)
        and _first_line(node) == line
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:  # Lambdas on one line.
        spans = [x for x in code.co_positions() if x[3]]
        found = [node for node in found if all(_holds(node, span) for span in spans)]
    return found[-1] if found else None


def scope_at(filename: str, line: int) -> ast.AST:
    """The innermost `def` around a line, else the whole file."""
    tree = tree_of(filename)
    return [tree, *(x for x in _around(tree, line) if isinstance(x, ast.FunctionDef))][-1]


def _enclosing(site: Site) -> list[ast.AST]:
    nodes = _around(tree_of(site.location.file), site.location.line)
    return [node for node in nodes if _holds(node, site.span)]


def expression_at(site: Site) -> ast.AST | None:
    """What was being evaluated. For a statement with a body, that is only its heading."""
    match nodes := _enclosing(site):
        case []:
            return None
        case [*_, ast.If(test=head) | ast.While(test=head) | ast.IfExp(test=head)]:
            return head
        case [*_, ast.Assert(test=head) | ast.For(iter=head)]:
            return head
    # Before Python 3.12, the parts of an f-string have no positions of their own.
    return next((x for x in nodes if isinstance(x, ast.JoinedStr)), nodes[-1])


def text_at(site: Site) -> str:
    node = expression_at(site)
    return ast.unparse(node) if node else site.location.text


def loops_around(site: Site) -> list[Loop]:
    """The loops of the site's own function that repeat it, outermost first."""
    loops: list[Loop] = []
    for node in _enclosing(site):
        if isinstance(node, Function):
            loops.clear()
        elif isinstance(node, Loop) and span_of(node) != site.span:
            loops += [] if _holds(iterable_of(node) or ast.Load(), site.span) else [node]
    return loops


def iterable_of(loop: Loop) -> ast.expr | None:
    if isinstance(loop, ast.While):
        return None
    return loop.iter if isinstance(loop, ast.For) else loop.generators[0].iter


def receiver_of(node: ast.AST) -> ast.expr | None:
    """What `node` looks something up in, as in `a.b`, `a[b]`, `a.get(b)` and `len(a)`."""
    match node:
        case ast.Attribute(value=holder) | ast.Subscript(value=holder):
            return holder
        case ast.Call(func=ast.Attribute(value=holder, attr="get"), args=[_, *_]):
            return holder
        case ast.Call(func=ast.Name(id="getattr" | "len"), args=[holder, *_]):
            return holder
    return None


def root_of(node: ast.AST) -> str | None:
    """The variable that a chain of lookups starts from. None for any other expression."""
    while (holder := receiver_of(node)) is not None:
        node = holder
    return node.id if isinstance(node, ast.Name) else None
