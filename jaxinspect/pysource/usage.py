"""Follows the value of a line through its function's source, for what no jaxpr shows."""

import ast
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..model import Location
from .syntax import MUTATORS, Comprehension, chain_of, root_of, scope_at

_METADATA = ("shape", "dtype", "ndim", "size")
_EQUALITIES = ("allclose", "isclose", "array_equal", "tree_equal")
_IDENTITIES = ("block_until_ready", "device_get", "asarray", "array", "float")
"""Called only to wait for a value, where their result is dropped."""
_MAPS = ("map", "tree_map")


@dataclass
class ValueUsage:
    """What becomes of a value, or of anything that is computed from it."""

    checks: set[ast.AST] = field(default_factory=set)
    """The assertions and the tests of equality that it reaches."""
    is_branched_on: bool = False
    is_kept: bool = False
    """Whether it is added up, put into a container, or handed to a function for its effect."""
    is_used: bool = False
    """Whether anything comes of it. Not so if it is only waited for, dropped or overwritten."""


def usage_of(lines: Iterable[Location]) -> ValueUsage:
    """`lines` run outward, and the last says whether it is used. Without source, it is."""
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
        """From the innermost calls and operators of a line, since all else is made of those."""
        work = {x for x in self._nodes if isinstance(x, ast.Call | ast.BinOp) and x.lineno == line}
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
        """Unlike a container's, the `add` or `update` of JAX or Optax is called for its result."""
        return isinstance(self._parents[call], ast.Expr)

    def _assign(self, target: ast.expr) -> None:
        self._usage.is_kept |= isinstance(target, ast.Subscript)
        self._usage.is_used |= isinstance(target, ast.Attribute)
        for part in getattr(target, "elts", [target]):
            self._follow_variable(part)

    def _follow_variable(self, written: ast.expr) -> None:
        """To where it is read: further down, or in the next turn of a loop."""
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
        """The last line of the next statement of the same block that assigns to the variable."""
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


def _callee_of(node: ast.AST) -> str:
    return chain_of(node.func)[-1] if isinstance(node, ast.Call) else ""
