"""Follows a call through the user's helpers, to the Python values that it reads and changes."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ...compat.frames import Owner, owner_of
from ...compat.functions import Invocation, layers_of
from .places import ARRAYS, MEMOISED, Place, children, resolve
from .uses import Use
from .variables import SCALARS, Variables

_MOST_VISITS = 300
_MOST_READS = 2000
_DEEPEST = 8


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
        self._visited: set[tuple[Any, ...]] = set()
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
        if cache := _cache_of(callee, layers):
            node = ast.Name(function.__name__, lineno=function.__code__.co_firstlineno)
            self.writes.append(Touch(cache, function.__code__, node))
            matters = False  # Its own cache would give the old result without JAX too.
        self._visit(function, args, named, matters)
        return True

    def _visit(
        self, function: Any, args: list[list[Place]], named: dict[str, Place], matters: bool
    ) -> None:
        scope = Variables(function, args, named)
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
        self.writes += [Touch(place, scope.code, node) for node, place in scope.changed()]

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
            name = touch.code.co_qualname, place.path
            if name not in self.reads or isinstance(place.value, ARRAYS):
                self.reads[name] = touch


def is_users(function: Any) -> bool:
    code = function.__code__ if isinstance(function, FunctionType) else None
    return code is not None and owner_of(code.co_filename) is Owner.USER


def _call_of(cls: type) -> Any:
    return next((vars(x)["__call__"] for x in cls.__mro__ if "__call__" in vars(x)), None)


def _cache_of(callee: Place, layers: list[Any]) -> Place | None:
    """Where a function under `lru_cache` or `cached_property` keeps its results."""
    if cache := next((x for x in layers if isinstance(x, MEMOISED)), None):
        return Place(layers[-1].__name__, cache)
    if callee.links and isinstance(callee.links[-1][1], cached_property):
        return Place(callee.path.rpartition(".")[0], callee.value.__self__)
    return None


def _is_instance(layer: Any) -> bool:
    """Whether this layer of a callable is an object whose `__call__` is the next layer."""
    return isinstance(_call_of(type(layer)), FunctionType) and not hasattr(layer, "__wrapped__")


def _usable_parts(place: Place) -> Iterable[Place]:
    """All of a container. Of an object, its arrays, and its switches if it is a layer."""
    if isinstance(place.value, dict | list | tuple):
        is_private = "._" in place.path
        return (x for x in children(place) if not (is_private and isinstance(x.value, SCALARS)))
    if not (callable(place.value) or hasattr(type(place.value), "__jax_array__")):
        return ()
    return (
        x
        for x in children(place)
        if not isinstance(x.value, SCALARS)
        or (isinstance(x.value, bool | float) and "._" not in x.path[len(place.path) :])
    )
