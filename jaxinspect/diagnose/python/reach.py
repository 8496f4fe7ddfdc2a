"""Follows a call through the user's helpers, to the Python values that it reads and changes."""

import ast
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ...compat.frames import Owner, owner_of
from ...compat.functions import Invocation, closure_of, layers_of
from .places import MEMOISED, Place, children, entry, resolve
from .syntax import receiver_of
from .uses import Guard, Use, name_of, uses_of

_MOST_VISITS = 300
_MOST_READS = 2000
_DEEPEST = 8
_SCALARS = (bool, int, float, str, type(None))


@dataclass(slots=True)
class Touch:
    """A value, and the expression in the user's code that touches it."""

    place: Place
    code: CodeType
    node: ast.expr
    use: Use | None = None


class Reach:
    """It holds the user's objects, and so must not be kept for long."""

    def __init__(self, call: Invocation) -> None:
        self.reads: dict[tuple[str, str], Touch] = {}
        """What can shape the result, by the name of the reading function and the path."""
        self.writes: list[Touch] = []
        self.reseeds = False
        """Whether it calls a `seed`, so that its random numbers are meant to be constants."""
        self._visited: set[Hashable] = set()
        args = [Place("", x, (), i not in call.static_numbers) for i, x in enumerate(call.args)]
        named = {k: Place("", x, (), k not in call.static_names) for k, x in call.kwargs.items()}
        self._follow(Place("", call.function), [[x] for x in args], named, matters=True)

    def _follow(
        self, callee: Place, args: list[list[Place]], named: dict[str, Place], matters: bool
    ) -> bool:
        """Visit the user's function behind `callee`. False if there is none."""
        if not callable(callee.value):
            return False
        layers = layers_of(callee.value)
        for layer in layers:
            if isinstance(layer, partial):
                args = [[Place("", x)] for x in layer.args] + args
                named = {name: Place("", x) for name, x in layer.keywords.items()} | named
            elif type(layer).__module__.startswith("jaxinspect."):
                return False  # Such as `pure_callback`, which runs anew on each call.
            elif isinstance(layer, MethodType) or _is_instance(layer):
                path = callee.path if layer is callee.value else ""
                path = path.rpartition(".")[0] if isinstance(layer, MethodType) else path
                holder = getattr(layer, "__self__") if isinstance(layer, MethodType) else layer  # noqa: B009
                args = [[Place(path, holder, callee.links, callee.is_traced)], *args]
        function = layers[-1]
        if isinstance(function, type):  # Its instance is made, and then called, within the trace.
            function, args, named = layers_of(_call_of(function))[-1], [], {}
        elif not is_users(function) and isinstance(callee.value, MethodType):
            # As with Linen's `apply`, which leads to the user's `__call__`.
            function = layers_of(_call_of(type(callee.value.__self__)))[-1]
            if is_users(function):
                self._visit(function, args[:1], {}, matters)
            return False
        if not is_users(function):
            return False
        if any(isinstance(layer, MEMOISED) for layer in layers):
            cache = next(x for x in layers if isinstance(x, MEMOISED))
            node = ast.Name(function.__name__, lineno=function.__code__.co_firstlineno)
            self.writes.append(Touch(Place(node.id, cache), function.__code__, node))
            matters = False  # Its own cache would give the old result without JAX too.
        self._visit(function, args, named, matters)
        return True

    def _visit(
        self, function: Any, args: list[list[Place]], named: dict[str, Place], matters: bool
    ) -> None:
        scope = _Scope(function, args, named)
        given = (x for places in scope.bound.values() for x in places)
        key = function, matters, *(type(x.value) if x.is_traced else id(x.value) for x in given)
        if key in self._visited or len(self._visited) >= _MOST_VISITS:
            return
        self._visited.add(key)
        passed: set[ast.AST] = set()
        for use in scope.uses.uses:
            if use.node in passed or not all(map(scope.allows, use.guards)):
                continue
            counts, call = matters and use.matters, use.call
            self.reseeds |= getattr(use.node, "attr", "") == "seed" and call is not None
            for place in resolve(use.node, scope.lookup):
                if call and self._follow(place, *scope.arguments(call), counts):
                    passed.update(call.args, (x.value for x in call.keywords if x.arg))
                    self._note(Touch(place, scope.code, use.node, use), counts)
                else:
                    self._take_whole(Touch(place, scope.code, use.node, use), counts)
        for node in scope.uses.writes:
            holder = receiver_of(node) if isinstance(node, ast.Subscript) else node
            if holder and (not isinstance(holder, ast.Name) or scope.is_outer(holder.id)):
                self.writes += [Touch(x, scope.code, node) for x in resolve(holder, scope.lookup)]

    def _take_whole(self, touch: Touch, matters: bool, depth: int = 0) -> None:
        """A value that goes to code which is not the user's, where any part of it may be used."""
        place = touch.place
        self._note(touch, matters)
        if self._follow(place, [], {}, matters) or depth > _DEEPEST:
            return
        parts: Iterable[Place] = ()
        if isinstance(place.value, MethodType):
            holder = place.path.rpartition(".")[0], place.value.__self__
            parts = [Place(*holder, place.links, place.is_traced)]
        elif matters and not place.is_traced and len(self.reads) < _MOST_READS:
            parts = _usable_parts(place)
        for part in parts:
            self._take_whole(Touch(part, touch.code, touch.node), matters, depth + 1)

    def _note(self, touch: Touch, matters: bool) -> None:
        place = touch.place
        if matters and not place.is_traced and not isinstance(place.value, ModuleType):
            self.reads.setdefault((touch.code.co_qualname, place.path), touch)


def is_users(function: Any) -> bool:
    code = function.__code__ if isinstance(function, FunctionType) else None
    return code is not None and owner_of(code.co_filename) is Owner.USER


def _call_of(cls: type) -> Any:
    return next((vars(x)["__call__"] for x in cls.__mro__ if "__call__" in vars(x)), None)


def _is_instance(layer: Any) -> bool:
    """Whether this layer of a callable is an object whose `__call__` is the next layer."""
    return isinstance(_call_of(type(layer)), FunctionType) and not hasattr(layer, "__wrapped__")


def _usable_parts(place: Place) -> Iterable[Place]:
    """All of a container. Of an object, its arrays, and its switches if it is a layer."""
    if isinstance(place.value, dict | list | tuple):
        is_private = "._" in place.path
        return (x for x in children(place) if not (is_private and isinstance(x.value, _SCALARS)))
    if not (callable(place.value) or hasattr(type(place.value), "__jax_array__")):
        return ()
    return (
        x
        for x in children(place)
        if not isinstance(x.value, _SCALARS)
        or (isinstance(x.value, bool | float) and "._" not in x.path[len(place.path) :])
    )


class _Scope:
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

    def is_outer(self, name: str) -> bool:
        return name not in self.uses.own or name in self.bound or name in self.uses.aliases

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
        is_known = len(places) == 1 and isinstance(places[0].value, _SCALARS) and not is_changed
        return [places[0].value] if is_known else []
