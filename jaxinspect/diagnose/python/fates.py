"""Follows the value of a line through its function's source, for what no jaxpr shows."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...model import Location
from .patterns import MUTATORS, name_of
from .syntax import Comprehension, root_of, scope_at

_METADATA = ("shape", "dtype", "ndim", "size")
_EQUALITIES = ("allclose", "isclose", "array_equal", "tree_equal")
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "default_timer")
_MAPS = ("map", "tree_map")


@dataclass
class Fate:
    """What becomes of a value, or of anything that is computed from it."""

    checks: set[ast.AST] = field(default_factory=set)
    """The assertions and the tests of equality that it reaches."""
    is_branched_on: bool = False
    is_timed: bool = False
    """Whether it is handed to `block_until_ready`, or computed between two readings of a clock."""
    is_kept: bool = False
    """Whether it is printed, added up, or put into a container."""


def fate_of(lines: Iterable[Location]) -> Fate:
    """Where the source is not at hand, nothing becomes of it."""
    fate = Fate()
    for at in lines:
        _Follower(scope_at(at.file, at.line), fate).start(at.line)
    return fate


class _Follower:
    def __init__(self, scope: ast.AST, fate: Fate) -> None:
        self._nodes, self._fate = [*ast.walk(scope)], fate
        self._parents = {x: node for node in self._nodes for x in ast.iter_child_nodes(node)}
        self._followed: set[ast.AST] = set()

    def start(self, line: int) -> None:
        """From the innermost calls and operators of a line, since all else is made of those."""
        work = {x for x in self._nodes if isinstance(x, ast.Call | ast.BinOp) and x.lineno == line}
        for node in work:
            if sum(x in work for x in ast.walk(node)) == 1:
                self._follow(node)
                self._fate.is_timed |= self._is_between_clocks(node)

    def _is_between_clocks(self, node: ast.AST) -> bool:
        while not isinstance(node, ast.stmt):
            node = self._parents[node]
        block = getattr(self._parents[node], "body", [])
        if node not in block[1:-1]:
            return False
        neighbours = (block[block.index(node) + side] for side in (-1, 1))
        callees = ({_callee_of(x).removesuffix("_ns") for x in ast.walk(y)} for y in neighbours)
        return not any(x.isdisjoint(_CLOCKS) for x in callees)

    def _follow(self, node: ast.AST) -> None:
        if node in self._followed:
            return
        self._followed.add(node)
        parent, fate = self._parents[node], self._fate
        match parent:
            case ast.Attribute(attr=name) if name in _METADATA:
                return
            case ast.Lambda() if _callee_of(self._parents[parent]) not in _MAPS:
                return
            case ast.Call(func=ast.Attribute(value=holder, attr=name)) if (
                name in MUTATORS and self._is_dropped(parent)
            ):
                fate.is_kept = True
                self._follow_variable(holder)
            case ast.Assert() | ast.Compare(ops=[ast.Eq() | ast.NotEq()]):
                fate.checks.add(parent)
            case ast.If() | ast.While() | ast.IfExp() if node is parent.test:
                fate.is_branched_on = True
            case ast.For(target=target) | ast.comprehension(target=target) | ast.NamedExpr(target):
                self._assign(target)
            case ast.AnnAssign(target=target) | ast.AugAssign(target=target):
                fate.is_kept |= isinstance(parent, ast.AugAssign)
                self._assign(target)
            case ast.Assign(targets=targets):
                for target in targets:
                    self._assign(target)
        callee = _callee_of(parent)
        if callee in _EQUALITIES or callee.startswith("assert"):
            fate.checks.add(parent)
        fate.is_timed |= callee == "block_until_ready"
        fate.is_kept |= callee in ("print", *_MAPS) or isinstance(parent, Comprehension)
        if isinstance(parent, ast.expr | ast.keyword):
            self._follow(parent)

    def _is_dropped(self, call: ast.AST) -> bool:
        """Unlike a container's, the `add` or `update` of JAX or Optax is called for its result."""
        return isinstance(self._parents[call], ast.Expr)

    def _assign(self, target: ast.expr) -> None:
        self._fate.is_kept |= isinstance(target, ast.Subscript)
        for part in getattr(target, "elts", [target]):
            self._follow_variable(part)

    def _follow_variable(self, written: ast.expr) -> None:
        """To where it is read: further down, or in the next turn of a loop."""
        name, first = root_of(written), written.lineno
        outer: ast.AST = written
        while outer in self._parents:
            outer = self._parents[outer]
            first = outer.lineno if isinstance(outer, ast.For | ast.While) else first
        for node in self._nodes:
            match node:
                case ast.Name(ctx=ast.Load()) if node.id == name and node.lineno >= first:
                    self._follow(node)


def _callee_of(node: ast.AST) -> str:
    return name_of(node.func)[-1] if isinstance(node, ast.Call) else ""
