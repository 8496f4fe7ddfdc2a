"""Follows the value of a line through its function's source, for uses that no jaxpr shows."""

import ast
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..model import Location
from .syntax import MUTATORS, Comprehension, chain_of, root_of, scope_at

_METADATA = ("shape", "dtype", "ndim", "size")
_EQUALITIES = ("allclose", "isclose", "array_equal", "tree_equal")
_IDENTITIES = ("block_until_ready", "device_get", "asarray", "array", "float")
"""Functions that only wait for a value, when their result is dropped."""
_MAPS = ("map", "tree_map")


@dataclass
class ValueUsage:
    """How Python code uses a value, or anything computed from it."""

    checks: set[ast.AST] = field(default_factory=set)
    """The assertions and the equality tests that it reaches."""
    is_branched_on: bool = False
    is_kept: bool = False
    """True if it is accumulated, stored in a container, or passed on for a side effect."""
    is_used: bool = False
    """False if it is only waited for, dropped or overwritten."""


def usage_of(lines: Iterable[Location]) -> ValueUsage:
    """Follow a value through `lines`, innermost first. Without source it counts as used."""
    usage = ValueUsage()
    for at in lines:
        usage.is_used = not at.text
        _UsageFinder(scope_at(at.file, at.line), usage).start(at.line)
    return usage


class _UsageFinder:
    def __init__(self, scope: ast.AST, usage: ValueUsage) -> None:
        self._nodes, self._usage = [*ast.walk(scope)], usage
        self._parents = {x: node for node in self._nodes for x in ast.iter_child_nodes(node)}
        self._is_module = isinstance(scope, ast.Module)
        self._followed: set[ast.AST] = set()

    def start(self, line: int) -> None:
        """Follow the innermost calls and operators of a line, from which the rest is built."""
        work = {x for x in self._nodes if isinstance(x, ast.Call | ast.BinOp) and x.lineno == line}
        work -= {y for x in self._nodes for y in _counting_in(x, work)}
        for node in work:
            if sum(x in work for x in ast.walk(node)) == 1:
                self._follow(node)

    def _follow(self, node: ast.AST) -> None:
        if node in self._followed:
            return
        self._followed.add(node)
        parent, usage = self._parents[node], self._usage
        match parent:
            case ast.Attribute(attr=name) if name in _METADATA:
                return
            case ast.Lambda() if _callee_of(self._parents[parent]) not in _MAPS:
                usage.is_used = True
                return
            case ast.Return() | ast.Yield():
                usage.is_used = True
            case ast.Call(func=ast.Attribute(value=holder, attr=name)) if (
                name in MUTATORS and self._is_dropped(parent)
            ):
                usage.is_kept = True
                self._follow_variable(holder)
            case ast.Assert() | ast.Compare(ops=[ast.Eq() | ast.NotEq()]):
                usage.checks.add(parent)
            case ast.If() | ast.While() | ast.IfExp() if node is parent.test:
                usage.is_branched_on = True
            case ast.For(target=target) | ast.comprehension(target=target) | ast.NamedExpr(target):
                self._assign(target)
            case ast.AnnAssign(target=target) | ast.AugAssign(target=target):
                usage.is_kept |= isinstance(parent, ast.AugAssign)
                self._assign(target)
            case ast.Assign(targets=targets):
                for target in targets:
                    self._assign(target)
        callee = _callee_of(parent)
        if callee in _EQUALITIES or callee.startswith("assert"):
            usage.checks.add(parent)
        is_argument = isinstance(parent, ast.Call) and node is not parent.func
        is_handed_on = is_argument and self._is_dropped(parent) and callee not in _IDENTITIES
        usage.is_kept |= is_handed_on or callee in _MAPS or isinstance(parent, Comprehension)
        usage.is_used |= usage.is_kept or usage.is_branched_on or bool(usage.checks)
        if isinstance(parent, ast.expr | ast.keyword):
            self._follow(parent)

    def _is_dropped(self, call: ast.AST) -> bool:
        """True if a call's result is unused, as for a set's `add` but not for `jnp.add`."""
        return isinstance(self._parents[call], ast.Expr)

    def _assign(self, target: ast.expr) -> None:
        self._usage.is_kept |= isinstance(target, ast.Subscript)
        self._usage.is_used |= isinstance(target, ast.Attribute)
        for part in getattr(target, "elts", [target]):
            self._follow_variable(part)

    def _follow_variable(self, written: ast.expr) -> None:
        """Follow a variable to its reads: further down, or in a loop's next iteration."""
        name, first = root_of(written), written.lineno
        outer: ast.AST = written
        while outer in self._parents:
            outer = self._parents[outer]
            first = outer.lineno if isinstance(outer, ast.For | ast.While) else first
        last = self._overwritten_at(written, name)
        # A later cell may read a global, unless this one overwrites it.
        self._usage.is_used |= self._is_module and last == math.inf and name != "_"
        for node in self._nodes:
            match node:
                case ast.Name(ctx=ast.Load()) if node.id == name and first <= node.lineno <= last:
                    self._follow(node)

    def _overwritten_at(self, written: ast.expr, name: str | None) -> float:
        """Return the last line of the block's next statement that assigns to the variable."""
        statement = self._parents[written]
        block = getattr(self._parents.get(statement), "body", [])
        if not (isinstance(written, ast.Name) and isinstance(block, list) and statement in block):
            return math.inf
        for later in block[block.index(statement) + 1 :]:
            for node in later.body if isinstance(later, ast.For) else [later]:
                match node:
                    case ast.Assign(targets=[ast.Name(id=other)]) if other == name:
                        return node.end_lineno or node.lineno
        return math.inf


def _counting_in(node: ast.AST, work: set[ast.Call | ast.BinOp]) -> list[ast.AST]:
    """The arithmetic in the head of a one-line statement, as in `if step % 10 == 0: f(x)`."""
    if not isinstance(node, ast.If | ast.For) or work.isdisjoint(ast.walk(node.body[0])):
        return []
    head = node.test if isinstance(node, ast.If) else node.iter
    return [x for x in ast.walk(head) if isinstance(x, ast.BinOp) or _callee_of(x) == "range"]


def _callee_of(node: ast.AST) -> str:
    return chain_of(node.func)[-1] if isinstance(node, ast.Call) else ""
