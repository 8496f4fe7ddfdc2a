"""Gives values to the names in a function's source."""

import ast
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...compat.functions import closure_of
from .places import Place, entry, resolve
from .syntax import receiver_of
from .uses import Guard, name_of, uses_of

SCALARS = (bool, int, float, str, type(None))


class Variables:
    """The variables of one call of one function, as far as they can be known."""

    def __init__(self, function: Any, args: list[list[Place]], named: dict[str, Place]) -> None:
        self.code = code = function.__code__
        self.uses = uses_of(code, code.co_filename)
        self._function = function
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._resolving: set[str] = set()
        names = code.co_varnames[: code.co_argcount]
        given = dict(zip(names, args, strict=False)) | {k: [x] for k, x in named.items()}
        defaults = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
        # A default may have been overridden by a caller that is not known, so it decides no branch.
        self.bound = {k: [Place(k, x)] for k, x in defaults if isinstance(x, list | dict)} | {
            name: [Place(x.path or name, x.value, x.links, x.is_traced) for x in places]
            for name, places in given.items()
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

    def lookup(self, name: str) -> list[Place]:
        if name in self.bound:
            return self.bound[name]
        if name in self.uses.aliases and name not in self._resolving:
            self._resolving.add(name)
            found = resolve(self.uses.aliases[name], self.lookup)
            self._resolving.remove(name)
            return found
        if name in self.uses.own:
            return []
        if name in self._cells:
            look = partial(getattr, self._cells[name], "cell_contents")
            values = closure_of(self._function)
            return [Place(name, values[name], ((look, values[name]),))] if name in values else []
        place = entry(self._function.__globals__, name)
        return [place] if place else []

    def arguments(self, call: ast.Call) -> tuple[list[list[Place]], dict[str, Place]]:
        args = []
        for node in call.args:
            if isinstance(node, ast.Starred):
                break
            args.append(resolve(node, self.lookup))
        named = {x.arg: resolve(x.value, self.lookup) for x in call.keywords if x.arg}
        return args, {name: places[0] for name, places in named.items() if places}

    def allows(self, guard: Guard) -> bool:
        outcome = self._outcome(guard[0])
        return outcome is None or outcome == guard[1]

    def _outcome(self, test: ast.expr) -> bool | None:
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return None if (outcome := self._outcome(inner)) is None else not outcome
            case ast.BoolOp(op=op, values=values):
                decisive, outcomes = isinstance(op, ast.Or), [*map(self._outcome, values)]
                return (
                    decisive if decisive in outcomes else None if None in outcomes else not decisive
                )
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [right]):
                sides = self._scalar(left) + self._scalar(right)
                return (sides[0] == sides[1]) == isinstance(op, ast.Eq) if sides[1:] else None
        return next(map(bool, self._scalar(test)), None)

    def _scalar(self, node: ast.expr) -> list[Any]:
        """Its value, if that is certain: the function itself does not change it."""
        places = resolve(node, self.lookup)
        is_changed = any(name_of(node) == name_of(x) for x in self.uses.writes)
        is_known = len(places) == 1 and isinstance(places[0].value, SCALARS) and not is_changed
        return [places[0].value] if is_known else []
