"""Follows one leaf of a call's result through the user's source, and out through its callers."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..._jax import frames
from ...pysource.sites import Site
from ...pysource.syntax import (
    MUTATORS,
    FunctionNode,
    down_to_statement,
    expression_at,
    loops_around,
    root_of,
    tree_of,
)
from .leaves import Leaf
from .uses import Use, escapes, reads_of, starts_after

_BY_REACH = Use.IGNORED, Use.DROPPED, Use.UNREAD, Use.OVERWRITTEN, Use.READ


@dataclass(frozen=True)
class Fate:
    use: Use
    caller: "Caller"
    """That which lets go of the leaf."""
    is_chained: bool = False
    """Whether a loop first passes it on from call to call."""
    parameter: str = ""
    """The parameter of a function that is assigned its last version, and is not returned."""

    @property
    def is_repeated(self) -> bool:
        """Whether a loop repeats the call that leads to it."""
        sites = self.caller.sites[1:] if self.parameter else self.caller.sites
        return any(map(loops_around, sites))


class Caller:
    """The function that makes the call at the first of `sites`, which run outward."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self._call = expression_at(sites[0])
        nodes = down_to_statement(sites[0])
        scopes = [x for x in nodes if isinstance(x, FunctionNode | ast.Module)]
        self._scope: ast.AST = scopes[-1] if scopes else ast.Module([], [])
        self._parents = {y: x for x in ast.walk(self._scope) for y in ast.iter_child_nodes(x)}

    def fate_of(self, leaf: Leaf) -> Fate:
        if not (isinstance(self._call, ast.Call) and self._call in self._parents):
            return Fate(Use.READ, self)
        return self._follow(self._call, leaf, frozenset())

    @cached_property
    def outer(self) -> "Caller | None":
        """None if something else comes between the two, and may keep the result."""
        site, *outer = self.sites
        return Caller(outer) if outer and outer[0].callee.endswith(site.code.co_name) else None

    @cached_property
    def awaits_a_change(self) -> bool:
        """Whether the code goes on as if the calls had changed something, which timing would not.

        It then reads the call's first argument again, or collects a result in each pass.
        """
        if not isinstance(self._call, ast.Call):
            return False
        given = [x.id for x in self._call.args[:1] if isinstance(x, ast.Name)]
        if any(starts_after(x, self._call) for y in given for x in reads_of(y, self._scope)):
            return True
        inside = {x for loop in self._loops_around(self._call)[:1] for x in ast.walk(loop)}
        return any(x in inside and self._is_stored(x) for x in self._reads_of_results)

    @cached_property
    def only_waits(self) -> bool:
        """Whether all that it does with the results is to wait for them, as in timing."""
        return bool(self._reads_of_results) and all(
            any(map(_is_a_wait, self._around(x))) for x in self._reads_of_results
        )

    @property
    def only_makes_replacements(self) -> bool:
        """Whether the results only go into bare calls such as `state.replace(params=new)`."""
        holders = [self._parents[x] for x in self._reads_of_results]
        return bool(holders) and all(
            isinstance(x, ast.keyword) and isinstance(self._parents[self._parents[x]], ast.Expr)
            for x in holders
        )

    @cached_property
    def _looked_up(self) -> set[object]:
        """The attributes and the keys that the file or cell may read."""
        nodes = [*ast.walk(tree_of(self.sites[0].location.file))]
        stored = {x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)}
        stored |= {x.slice for x in stored if isinstance(x, ast.Subscript)}
        reads = (x for x in nodes if x not in stored)
        return {
            x.attr if isinstance(x, ast.Attribute) else x.value
            for x in reads
            if isinstance(x, ast.Attribute | ast.Constant)
        }

    @cached_property
    def _reads_of_results(self) -> list[ast.Name]:
        statements = (x for x in self._around(self._call) if isinstance(x, ast.stmt))
        targets = getattr(next(statements, None), "targets", ())
        names = [y.id for x in targets for y in ast.walk(x) if isinstance(y, ast.Name)]
        return [x for name in names for x in reads_of(name, self._scope)]

    def _follow(self, node: ast.AST, leaf: Leaf, names: frozenset[str]) -> Fate:
        """`names` are the variables that have held it on the way."""
        match parent := self._parents[node]:
            case ast.Expr():  # A notebook shows the last value of a cell.
                is_shown = isinstance(self._scope, ast.Module) and self._scope.body[-1] is parent
                return Fate(Use.READ if is_shown else Use.DROPPED, self)
            case ast.Attribute(attr=step) | ast.Subscript(slice=ast.Constant(step)):
                if leaf.path[:1] == (str(step),):
                    return self._follow(parent, leaf.unpacked(), names)
                # To log `state.step` is not to say that only the loss is wanted.
                if picked := leaf.value.parts.get(str(step)):
                    return Fate(Use.UNREAD if picked.is_state else Use.IGNORED, self)
            case ast.Tuple(parts) if _is_plain(parts):
                return self._follow(parent, leaf.packed(parts.index(node), len(parts)), names)  # type: ignore[arg-type]
            case ast.Return() if self.outer:
                return self.outer.fate_of(leaf)
            case ast.Assign([target]):
                return self._assigned(parent, target, leaf, names)
        return Fate(Use.READ, self)

    def _assigned(
        self, statement: ast.Assign, target: ast.expr, leaf: Leaf, names: frozenset[str]
    ) -> Fate:
        match target:
            case ast.Tuple(parts) | ast.List(parts) if _is_plain(parts):
                for n, part in enumerate(parts):
                    if leaf.path[:1] == (str(n),):
                        return self._assigned(statement, part, leaf.unpacked(), names)
            case ast.Name("_"):
                return Fate(Use.IGNORED, self)
            case ast.Name(name) if name not in names and not escapes(name, self._scope):
                return self._of_variable(statement, name, leaf, names | {name})
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
                # It goes where the old one came from, but under a name that nothing reads.
                is_beside = self._call and reads_of(root_of(target) or "", self._call)
                if is_beside and name not in self._looked_up:
                    return Fate(Use.OVERWRITTEN, self)
        return Fate(Use.READ, self)

    def _of_variable(
        self, statement: ast.Assign, name: str, leaf: Leaf, names: frozenset[str]
    ) -> Fate:
        assert self._call
        loops, reads = self._loops_around(statement), reads_of(name, self._scope)
        inside = reads_of(name, loops[0]) if loops else []
        around = reads_of(name, loops[-1]) if loops else []
        later = [
            x for x in reads if x not in inside and (x in around or starts_after(x, statement))
        ]
        fates = [self._follow(x, leaf, names) for x in later]
        if isinstance(self._scope, ast.Module):  # Another cell may read a global variable.
            fates.append(Fate(Use.READ, self))
        if loops and reads_of(name, self._call):
            # The passes of the loop use their own versions. Only the last may be lost.
            fates += [Fate(Use.READ, self) for x in inside if self._is_stored(x)]
            return self._of_chain(name, fates)
        if loops and any(map(self._goes_on, fates)):
            fates = [Fate(Use.OVERWRITTEN, self)]
        fates += [self._follow(x, leaf, names) for x in inside]
        return max(fates, key=_reach, default=Fate(Use.UNREAD, self))

    def _of_chain(self, name: str, fates: list[Fate]) -> Fate:
        if fates := [*filter(self._goes_on, fates)]:
            return replace(max(fates, key=_reach), is_chained=True)
        # Any other variable was set to its start on purpose, as in a sweep.
        arguments = ast.walk(self._scope.args) if isinstance(self._scope, FunctionNode) else ()
        is_parameter = any(isinstance(x, ast.arg) and x.arg == name for x in arguments)
        return Fate(Use.UNREAD if is_parameter else Use.READ, self, True, name)

    def _goes_on(self, fate: Fate) -> bool:
        """Whether this function reads the leaf or returns it."""
        return fate.use in (Use.READ, Use.OVERWRITTEN) or fate.caller is not self

    def _is_stored(self, node: ast.AST) -> bool:
        """Whether its statement puts something into a container or an attribute, or yields it."""
        for outer in self._around(node):
            match outer:
                case ast.Call(ast.Attribute(attr=method)) if method in MUTATORS:
                    return True
                case ast.Assign([ast.Attribute() | ast.Subscript(), *_]) | ast.Yield():
                    return True
        return False

    def _loops_around(self, node: ast.AST) -> list[ast.AST]:
        """Innermost first."""
        return [x for x in self._around(node) if isinstance(x, ast.For | ast.While)]

    def _around(self, node: ast.AST | None) -> Iterator[ast.AST]:
        while node and node in self._parents:
            yield (node := self._parents[node])


def _reach(fate: Fate) -> tuple[int, bool]:
    return _BY_REACH.index(fate.use), fate.is_chained


def _is_a_wait(node: ast.AST) -> bool:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", getattr(function, "id", "")) in frames.BLOCKERS


def _is_plain(parts: Sequence[ast.expr]) -> bool:
    return not any(isinstance(x, ast.Starred) for x in parts)
