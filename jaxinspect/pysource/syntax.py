"""Finds functions, expressions and loops in the user's source."""

import ast
import linecache
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType

from .sites import Site, Span

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
LoopNode = ast.For | ast.While | Comprehension
MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put"}
"""The methods that put their argument into a container."""


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python has warned of this source once.
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def tree_of(filename: str) -> ast.Module:
    """Parse a file. The module is empty if its source is unavailable."""
    return _parsed("".join(linecache.getlines(filename)))


def _around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """Yield the nodes that span a line, each before those inside it."""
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


def function_of(code: CodeType) -> FunctionNode | None:
    line = code.co_firstlineno
    found = [
        node
        for node in _around(tree_of(code.co_filename), line)
        if isinstance(node, FunctionNode)
        and _first_line(node) == line
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:  # Lambdas on one line.
        spans = [x for x in code.co_positions() if x[3]]
        found = [node for node in found if all(_holds(node, span) for span in spans)]
    return found[-1] if found else None


def scope_at(filename: str, line: int) -> ast.AST:
    """Return the innermost `def` around a line, or else the whole file."""
    tree = tree_of(filename)
    return [tree, *(x for x in _around(tree, line) if isinstance(x, ast.FunctionDef))][-1]


def down_to_statement(site: Site) -> list[ast.AST]:
    """Return the module, and what lies around the site down to its statement. It may be empty."""
    nodes: list[ast.AST] = [tree_of(site.location.file), *_enclosing(site)]
    statements = [x for x in nodes if isinstance(x, ast.stmt)]
    return nodes[: nodes.index(statements[-1]) + 1] if statements else []


def _enclosing(site: Site) -> list[ast.AST]:
    nodes = _around(tree_of(site.location.file), site.location.line)
    return [node for node in nodes if _holds(node, site.span)]


def expression_at(site: Site) -> ast.AST | None:
    """Return what was being evaluated. For a compound statement, that is only its header."""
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


def loops_around(site: Site) -> list[LoopNode]:
    """Return the loops in the site's own function that repeat it, outermost first."""
    loops: list[LoopNode] = []
    for node in _enclosing(site):
        if isinstance(node, FunctionNode):
            loops.clear()
        elif isinstance(node, LoopNode) and span_of(node) != site.span:
            loops += [] if _holds(iterable_of(node) or ast.Load(), site.span) else [node]
    return loops


def iterable_of(loop: LoopNode) -> ast.expr | None:
    if isinstance(loop, ast.While):
        return None
    return loop.iter if isinstance(loop, ast.For) else loop.generators[0].iter


def receiver_of(node: ast.AST) -> ast.expr | None:
    """Return `a` for `a.b`, `a[b]`, `a.get(b)`, `getattr(a, b)` and `len(a)`."""
    match node:
        case ast.Attribute(value=holder) | ast.Subscript(value=holder):
            return holder
        case ast.Call(func=ast.Attribute(value=holder, attr="get"), args=[_, *_]):
            return holder
        case ast.Call(func=ast.Name(id="getattr" | "len"), args=[holder, *_]):
            return holder
    return None


def root_of(node: ast.AST) -> str | None:
    """Return the variable that a chain of lookups starts from. None for any other expression."""
    while (holder := receiver_of(node)) is not None:
        node = holder
    return node.id if isinstance(node, ast.Name) else None


def chain_of(node: ast.AST) -> tuple[str, ...]:
    """Return the constant prefix of a chain of lookups: `("a", "b")` for `a.b[i].c`."""
    steps: list[str] = []
    while (holder := receiver_of(node)) is not None:
        match node:
            case ast.Attribute(attr=step) | ast.Subscript(slice=ast.Constant(value=step)):
                steps.append(str(step))
            case _:
                steps.clear()
        node = holder
    return (getattr(node, "id", ""), *reversed(steps))


def callees_of(call: ast.Call) -> Iterator[tuple[ast.AST, ast.Call]]:
    """Yield each function that a call gives arguments to, through `grad(f)(x)` and `partial`."""
    yield call.func, call
    match call:
        case ast.Call(func=ast.Call(args=[function, *_]) as inner) if not _is_partial(inner):
            yield function, call
        case ast.Call(args=[function, *args]) if _is_partial(call):
            yield function, ast.Call(function, args, call.keywords)


def _is_partial(call: ast.Call) -> bool:
    return chain_of(call.func)[-1].lower() == "partial"


def bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.FunctionDef(name=name):
            return name
        case ast.alias():
            return node.asname or node.name
    return None


def pairs_of(target: ast.expr, value: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """Pair each target of an assignment with its value, unpacking tuples."""
    match target, value:
        case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
            return [x for pair in zip(targets, values, strict=True) for x in pairs_of(*pair)]
    return [(target, value)]


def item_of(source: ast.expr) -> ast.expr:
    """Return an expression that stands for any item of a loop over `source`."""
    unknown = ast.Slice()
    match source:
        case ast.Call(func=ast.Name(id="zip"), args=parts):
            return ast.Tuple([*map(item_of, parts)])
        case ast.Call(func=ast.Name(id="enumerate"), args=[part, *_]):
            return ast.Tuple([unknown, item_of(part)])
        case ast.Call(func=ast.Attribute(value=part, attr="items")):
            return ast.Tuple([unknown, item_of(part)])
        case ast.Call(ast.Name(id="reversed"), [part]) | ast.Call(ast.Attribute(part, "values")):
            return item_of(part)
    return ast.Subscript(source, unknown)
