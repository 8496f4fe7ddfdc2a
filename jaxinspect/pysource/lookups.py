"""Finds in a function's source what it writes, what it reads, and which reads affect its result."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from .syntax import (
    MUTATORS,
    FunctionNode,
    bound_name,
    callees_of,
    chain_of,
    function_of,
    item_of,
    pairs_of,
    receiver_of,
    root_of,
)

_RESULT = "<result>"
_OF_TYPES = ("finfo", "iinfo", "result_type", "typeof", "shape", "ndim")
"""Like `zeros_like`, these read only the type of their first argument."""

Guard = tuple[ast.expr, bool]
"""The test of an `if`, and the outcome that leads here."""


@dataclass(slots=True)
class NameRead:
    """A chain of lookups, such as `self.config["rate"]`."""

    node: ast.expr
    parent: ast.AST | None
    guards: tuple[Guard, ...]
    call: ast.Call | None
    """The call that gives it arguments: `f(x)`, `jax.grad(f)(x)` or `partial(f, x)`."""
    matters: bool = False
    """True if it can flow into the result, rather than only into a log or a counter."""


@dataclass
class FunctionReads:
    """What one function's source reads and writes."""

    uses: list[NameRead] = field(default_factory=list)
    writes: list[ast.expr] = field(default_factory=list)
    """The targets of its assignments."""
    fills: list[ast.expr] = field(default_factory=list)
    """The receivers of its calls to `append` and the like, which may be containers."""
    steps: set[tuple[str, ...]] = field(default_factory=set)
    """The targets that it updates from their own previous value, as a counter is."""
    aliases: dict[str, list[tuple[ast.expr, tuple[Guard, ...]]]] = field(default_factory=dict)
    """The chains that each local variable may stand for."""
    own: set[str] = field(default_factory=set)
    """Its local variables, with those of the functions inside it."""


@lru_cache(maxsize=4096)
def function_reads(code: CodeType, _filename: str) -> FunctionReads:
    """Analyse a function. Code objects compare equal across files, so the file is in the key."""
    function = function_of(code)
    return _ReadCollector(function).found if function else FunctionReads()


class _ReadCollector:
    def __init__(self, function: FunctionNode) -> None:
        body = [ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body
        nodes = [node for part in (function.args, *body) for node in ast.walk(part)]
        shared = {
            name for x in nodes if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names
        }
        self._parameters = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self"}
        self.found = FunctionReads(own={name for x in nodes if (name := bound_name(x))} - shared)
        self._flows: list[tuple[list[tuple[str, ...]], list[NameRead]]] = []
        self._calls = dict(
            x for node in nodes if isinstance(node, ast.Call) for x in callees_of(node)
        )
        self._block(body, (), [], _RESULT)
        self._mark()

    def _block(
        self,
        body: Sequence[ast.stmt],
        guards: tuple[Guard, ...],
        control: list[NameRead],
        result: str,
    ) -> None:
        """Visit statements. `control` decides whether they run; a `return` flows to `result`."""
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
                    self._alias_items(node.target, node.iter, guards)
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
        self, node: ast.stmt, guards: tuple[Guard, ...], control: list[NameRead], result: str
    ) -> None:
        targets: list[ast.expr] = []
        match node:
            case ast.Return() | ast.Break() | ast.Continue() | ast.Expr(ast.Yield()):
                self._flows.append(([(result,)], control + self._read(node, guards)))
                return
            case ast.Assign([target], value) if len(pairs := pairs_of(target, value)) > 1:
                for one, given in pairs:
                    self._statement(ast.Assign([one], given), guards, control, result)
                return
            case ast.Assign([target], value) if self._alias(target, value, guards):
                # The chain is read where the alias is, but what it starts from is needed too.
                source = NameRead(value, node, guards, None)
                self._flows.append(
                    ([chain_of(target)], [*control, source, *self._keys(value, guards)])
                )
                return
            case ast.Assign():
                targets = [x for part in node.targets for x in getattr(part, "elts", [part])]
                self.found.writes += targets
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                targets = [target]
                self.found.writes += targets
            case ast.Expr(ast.Call(func=ast.Attribute(value=target, attr=name))) if (
                name in MUTATORS
            ):
                targets = [target]
            case ast.Expr():
                pass
            case _:
                return
        names = [chain_of(target) for target in targets]
        is_in_place = isinstance(node, ast.Expr) or any(len(x) > 1 for x in names)
        # A library such as NNX returns what is changed in place. `ref[...] = x` is an effect too.
        is_argument = any(x[0] in self._parameters for x in names)
        if is_in_place and (is_argument or any(x[-1] == str(...) for x in names)):
            names.append((result,))
        read = self._read(node.value, guards) if node.value else []
        is_step = isinstance(node, ast.AugAssign)
        self.found.steps |= {
            x for x in names if is_step or any(x == chain_of(y.node) for y in read)
        }
        self._flows.append((names, control + read))

    def _alias(self, target: ast.expr, value: ast.expr, guards: tuple[Guard, ...]) -> bool:
        name = getattr(target, "id", "")
        is_alias = name in self.found.own and root_of(value) not in (None, name)
        if is_alias:
            self.found.aliases.setdefault(name, []).append((value, guards))
        return is_alias

    def _alias_items(self, target: ast.expr, source: ast.expr, guards: tuple[Guard, ...]) -> None:
        for one, item in pairs_of(target, item_of(source)):
            self._alias(one, item, guards)

    def _read(self, node: ast.AST, guards: tuple[Guard, ...], parent: Any = None) -> list[NameRead]:
        if isinstance(node, ast.expr) and root_of(node):
            self.found.uses.append(use := NameRead(node, parent, guards, self._calls.get(node)))
            return [use, *self._keys(node, guards)]
        parts = [(part, guards) for part in ast.iter_child_nodes(node)]
        match node:
            case ast.IfExp(test=test, body=body, orelse=other):
                parts = [(test, guards), (body, (*guards, (test, True)))]
                parts.append((other, (*guards, (test, False))))
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name) as callee):
                if name.endswith("callback") and node.args:  # It runs again on each call.
                    parts.remove((node.args[0], guards))
                if (name.endswith("_like") or name in _OF_TYPES) and node.args:
                    parts.remove((node.args[0], guards))
                if name in MUTATORS and isinstance(callee, ast.Attribute):
                    self.found.fills.append(callee.value)
            case ast.comprehension(target=target, iter=source):
                self._alias_items(target, source, guards)
        return [use for part, inner in parts for use in self._read(part, inner, node)]

    def _keys(self, node: ast.AST, guards: tuple[Guard, ...]) -> list[NameRead]:
        """Visit the reads inside a chain's brackets."""
        found = []
        while (holder := receiver_of(node)) is not None:
            keys = [node.slice] if isinstance(node, ast.Subscript) else getattr(node, "args", [])
            found += [use for key in keys if key is not holder for use in self._read(key, guards)]
            node = holder
        return found

    def _mark(self) -> None:
        """Mark the reads that reach the result, by a backward fixed point."""
        needed: set[tuple[str, ...]] = {(_RESULT,)}
        waiting = self._flows[::-1]
        while True:
            flows, waiting = waiting, []
            for targets, uses in flows:
                if any(a[: len(b)] == b[: len(a)] for a in targets for b in needed):
                    for use in uses:
                        use.matters = True
                        needed.add(chain_of(use.node))
                else:
                    waiting.append((targets, uses))
            if len(waiting) == len(flows):
                return
