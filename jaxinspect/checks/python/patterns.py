"""Recognises the pieces of syntax that pass a value on."""

import ast
from collections.abc import Iterator

from .syntax import receiver_of

MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put"}
"""The methods that put their argument into a container."""


def name_of(node: ast.AST) -> tuple[str, ...]:
    """A chain as far as it is spelled out, so that two overlap if one starts with the other."""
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
    yield call.func, call
    match call:
        case ast.Call(func=ast.Call(args=[function, *_]) as inner) if not _is_partial(inner):
            yield function, call
        case ast.Call(args=[function, *args]) if _is_partial(call):
            yield function, ast.Call(function, args, call.keywords)


def _is_partial(call: ast.Call) -> bool:
    return name_of(call.func)[-1].lower() == "partial"


def bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.FunctionDef(name=name):
            return name
        case ast.alias():
            return node.asname or node.name
    return None


def pairs_of(target: ast.expr, value: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """What an assignment gives to each of its targets."""
    match target, value:
        case ast.Tuple(elts=targets), ast.Tuple(elts=values) if len(targets) == len(values):
            return [x for pair in zip(targets, values, strict=True) for x in pairs_of(*pair)]
    return [(target, value)]


def item_of(source: ast.expr) -> ast.expr:
    """An expression for any one item that a loop over `source` gets."""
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
