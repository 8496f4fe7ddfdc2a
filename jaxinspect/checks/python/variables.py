"""Gives values to the names in a function's source."""

import ast
import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from ...pysource.functions import closure_of
from .patterns import name_of
from .places import Place, entry, resolve
from .syntax import receiver_of
from .uses import Guard, uses_of

SCALARS = (bool, int, float, str, type(None))
_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_MOST_MEANINGS = 256
"""Of one variable. Through a recursion, they could double with each call."""
_DEEPEST = 4


@dataclass(slots=True)
class Given:
    """The arguments of a call. Each is the values that it may have, or none if it is unknown."""

    args: list[list[Place]] = field(default_factory=list)
    named: dict[str, list[Place]] = field(default_factory=dict)
    is_complete: bool = False
    """Whether there are no others, so that the remaining parameters have their defaults."""


class Variables:
    """The variables of one call of one function, as far as they can be known."""

    def __init__(self, function: Any, given: Given) -> None:
        self.code = code = function.__code__
        self.uses = uses_of(code, code.co_filename)
        self._function = function
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._resolving: set[str] = set()
        self._places: dict[ast.AST, list[Place]] = {}
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        bound = {k: [Place("", x)] for k, x in defaults.items() if given.is_complete}
        bound |= dict(zip(names, given.args, strict=False)) | given.named
        self.bound = {
            name: [Place(x.path or name, x.value, x.links, x.is_traced) for x in places]
            for name, places in bound.items()
        }

    def changed(self) -> Iterator[tuple[ast.expr, Place]]:
        """What the function has assigned to or filled, other than its own variables."""
        for node in self.uses.writes:
            is_keyed = isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant)
            if not (isinstance(node, ast.Name) and node.id in self.uses.own):
                target = receiver_of(node) if is_keyed else node
                yield from ((node, x) for x in resolve(target or node, self.lookup))
        for node in self.uses.fills:
            found = resolve(node, self.lookup)
            yield from ((node, x) for x in found if isinstance(x.value, list | dict | set | deque))

    def places_of(self, node: ast.AST) -> list[Place]:
        """An argument is asked for twice: with its call, and as a use of its own."""
        if node not in self._places:
            self._places[node] = resolve(node, self.lookup)
        return self._places[node]

    def lookup(self, name: str) -> list[Place]:
        if name in self.uses.own:
            return (self.bound.get(name, []) + self._aliased(name))[:_MOST_MEANINGS]
        if name in self._cells:
            look = partial(getattr, self._cells[name], "cell_contents")
            values = closure_of(self._function)
            return [Place(name, values[name], ((look, values[name]),))] if name in values else []
        place = entry(self._function.__globals__, name)
        return [place] if place else []

    def _aliased(self, name: str) -> list[Place]:
        if name in self._resolving or len(self._resolving) > _DEEPEST:
            return []
        self._resolving.add(name)
        chains = [
            x for x, guards in self.uses.aliases.get(name, ()) if all(map(self.allows, guards))
        ]
        found = [place for chain in chains for place in resolve(chain, self.lookup)]
        self._resolving.remove(name)
        return found

    def given_by(self, call: ast.Call) -> Given:
        plain = [*takewhile(lambda node: not isinstance(node, ast.Starred), call.args)]
        named = {x.arg: self.places_of(x.value) for x in call.keywords if x.arg}
        is_written = hasattr(call, "lineno")  # Unlike the call that a `partial` stands for.
        is_complete = is_written and len(plain) + len(named) == len(call.args) + len(call.keywords)
        return Given([*map(self.places_of, plain)], named, is_complete)

    def allows(self, guard: Guard) -> bool:
        outcome = self._outcome(guard[0])
        return outcome is None or outcome == guard[1]

    def decides(self, guard: Guard) -> bool:
        return self._outcome(guard[0]) is not None

    def _outcome(self, test: ast.expr) -> bool | None:
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return None if (outcome := self._outcome(inner)) is None else not outcome
            case ast.BoolOp(op=op, values=values):
                decisive, outcomes = isinstance(op, ast.Or), [*map(self._outcome, values)]
                if decisive in outcomes:
                    return decisive
                return None if None in outcomes else not decisive
            case ast.Compare(left, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                known = self._certain(left, object)
                return (known[0] is None) == isinstance(op, ast.Is) if known else None
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [right]):
                sides = self._certain(left, SCALARS) + self._certain(right, SCALARS)
                return (sides[0] == sides[1]) == isinstance(op, ast.Eq) if sides[1:] else None
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() as op], [right]):
                sides = self._certain(left, int | float) + self._certain(right, int | float)
                return bool(_ORDERINGS[type(op)](*sides)) if sides[1:] else None
        return next(map(bool, self._certain(test, SCALARS)), None)

    def _certain(self, node: ast.expr, types: Any) -> list[Any]:
        """Its value, if it has just one, of these types, which the function does not change."""
        places = resolve(node, self.lookup)
        is_changed = any(name_of(node) == name_of(x) for x in self.uses.writes)
        is_known = len(places) == 1 and isinstance(places[0].value, types) and not is_changed
        return [places[0].value] if is_known else []
