"""Works out, from a function's source, which lookups can shape its result and what it changes."""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from .syntax import Function, function_of, receiver_of, root_of

_RESULT = "<result>"
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put"}

Guard = tuple[ast.expr, bool]
"""The test of an `if`, and the outcome that leads here."""


@dataclass(slots=True)
class Use:
    """A chain of lookups, such as `self.config["rate"]`."""

    node: ast.expr
    parent: ast.AST | None
    guards: tuple[Guard, ...]
    call: ast.Call | None
    """What gives it arguments: `f(x)`, `jax.grad(f)(x)` or `partial(f, x)`."""
    matters: bool = False
    """Whether it can flow into the result, rather than only into a log or a counter."""


@dataclass
class Uses:
    uses: list[Use] = field(default_factory=list)
    writes: list[ast.expr] = field(default_factory=list)
    """What it assigns to."""
    fills: list[ast.expr] = field(default_factory=list)
    """What it calls `append` or the like on, which may be a container."""
    steps: set[tuple[str, ...]] = field(default_factory=set)
    """What it assigns a value that is made from the last one, as a counter is."""
    aliases: dict[str, ast.expr] = field(default_factory=dict)
    """The local variables that only ever stand for one chain."""
    own: set[str] = field(default_factory=set)
    """Its local variables, with those of the functions inside it."""


@lru_cache(maxsize=4096)
def uses_of(code: CodeType, _filename: str) -> Uses:
    """Code objects compare equal across files, so the file is part of the key."""
    function = function_of(code)
    return _Reader(function).found if function else Uses()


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


class _Reader:
    def __init__(self, function: Function) -> None:
        body = [ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body
        nodes = [node for part in (function.args, *body) for node in ast.walk(part)]
        shared = {
            name for x in nodes if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names
        }
        self._bindings = Counter(name for node in nodes if (name := _bound_name(node)))
        self._parameters = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self"}
        self.found = Uses(own=set(self._bindings) - shared)
        self._flows: list[tuple[list[tuple[str, ...]], list[Use]]] = []
        self._calls = dict(
            x for node in nodes if isinstance(node, ast.Call) for x in _callees(node)
        )
        self._block(body, (), [], _RESULT)
        self._mark()

    def _block(
        self, body: Sequence[ast.stmt], guards: tuple[Guard, ...], control: list[Use], result: str
    ) -> None:
        """`control` decides whether the block runs, and `result` is where its `return` goes."""
        for node in body:
            match node:
                case ast.If() | ast.While():
                    inner = control + self._read(node.test, guards)
                    self._block(node.body, (*guards, (node.test, True)), inner, result)
                    self._block(node.orelse, (*guards, (node.test, False)), inner, result)
                    if isinstance(node.body[-1], ast.Return):
                        guards = (*guards, (node.test, False))
                case ast.For():
                    inner = control + self._read(node.iter, guards)
                    self._alias(node.target, ast.Subscript(node.iter, ast.Slice()))
                    self._block(node.body + node.orelse, guards, inner, result)
                case ast.FunctionDef():
                    decorators = [
                        x for part in node.decorator_list for x in self._read(part, guards)
                    ]
                    self._block(node.body, guards, control + decorators, node.name)
                case ast.With() | ast.Try():
                    self._block(node.body, guards, control, result)
                case ast.Match():
                    inner = control + self._read(node.subject, guards)
                    self._block(
                        [x for part in node.cases for x in part.body], guards, inner, result
                    )
                case _:
                    self._statement(node, guards, control, result)

    def _statement(
        self, node: ast.stmt, guards: tuple[Guard, ...], control: list[Use], result: str
    ) -> None:
        targets: list[ast.expr] = []
        match node:
            case ast.Return() | ast.Break() | ast.Continue() | ast.Expr(ast.Yield()):
                self._flows.append(([(result,)], control + self._read(node, guards)))
                return
            case ast.Assign(targets=[target], value=value) if self._alias(target, value):
                self._flows.append(([name_of(target)], control + self._keys(value, guards)))
                return
            case ast.Assign():
                targets = [x for part in node.targets for x in getattr(part, "elts", [part])]
                self.found.writes += targets
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                targets = [target]
                self.found.writes += targets
            case ast.Expr(ast.Call(func=ast.Attribute(value=target, attr=name))) if (
                name in _MUTATORS
            ):
                targets = [target]
            case ast.Expr():
                pass
            case _:
                return
        names = [name_of(target) for target in targets]
        is_in_place = isinstance(node, ast.Expr) or any(len(x) > 1 for x in names)
        if is_in_place and any(x[0] in self._parameters for x in names):
            names.append((result,))  # A library such as NNX returns what is changed in place.
        read = self._read(node.value, guards) if node.value else []
        is_step = isinstance(node, ast.AugAssign)
        self.found.steps |= {x for x in names if is_step or any(x == name_of(y.node) for y in read)}
        self._flows.append((names, control + read))

    def _alias(self, target: ast.expr, value: ast.expr) -> bool:
        name = getattr(target, "id", "")
        is_alias = name in self.found.own and self._bindings[name] == 1 and bool(root_of(value))
        if is_alias:
            self.found.aliases[name] = value
        return is_alias

    def _read(self, node: ast.AST, guards: tuple[Guard, ...], parent: Any = None) -> list[Use]:
        if isinstance(node, ast.expr) and root_of(node):
            self.found.uses.append(use := Use(node, parent, guards, self._calls.get(node)))
            return [use, *self._keys(node, guards)]
        parts = [(part, guards) for part in ast.iter_child_nodes(node)]
        match node:
            case ast.IfExp(test=test, body=body, orelse=other):
                parts = [(test, guards), (body, (*guards, (test, True)))]
                parts.append((other, (*guards, (test, False))))
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name) as callee):
                if name.endswith("callback") and node.args:  # It runs anew on each call.
                    parts.remove((node.args[0], guards))
                if name.endswith("_like") and node.args:  # Only its type is read.
                    parts.remove((node.args[0], guards))
                if name in _MUTATORS and isinstance(callee, ast.Attribute):
                    self.found.fills.append(callee.value)
            case ast.comprehension(target=target, iter=source):
                self._alias(target, ast.Subscript(source, ast.Slice()))
        return [use for part, inner in parts for use in self._read(part, inner, node)]

    def _keys(self, node: ast.AST, guards: tuple[Guard, ...]) -> list[Use]:
        """The uses within a chain's brackets."""
        found = []
        while (holder := receiver_of(node)) is not None:
            keys = [node.slice] if isinstance(node, ast.Subscript) else getattr(node, "args", [])
            found += [use for key in keys if key is not holder for use in self._read(key, guards)]
            node = holder
        return found

    def _mark(self) -> None:
        needed: set[tuple[str, ...]] = {(_RESULT,)}
        waiting = self._flows
        while True:
            flows, waiting = waiting, []
            for targets, uses in flows:
                if any(a[: len(b)] == b[: len(a)] for a in targets for b in needed):
                    for use in uses:
                        use.matters = True
                        needed.add(name_of(use.node))
                else:
                    waiting.append((targets, uses))
            if len(waiting) == len(flows):
                return


def _callees(call: ast.Call) -> Iterator[tuple[ast.AST, ast.Call]]:
    yield call.func, call
    match call:
        case ast.Call(func=ast.Call(args=[function, *_]) as inner) if not _is_partial(inner):
            yield function, call
        case ast.Call(args=[function, *args]) if _is_partial(call):
            yield function, ast.Call(function, args, call.keywords)


def _is_partial(call: ast.Call) -> bool:
    return name_of(call.func)[-1].lower() == "partial"


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.FunctionDef(name=name):
            return name
        case ast.alias():
            return node.asname or node.name
    return None
