"""Follows a call through the user's helpers, to the Python values that it reads and changes."""

import ast
from collections.abc import Container, Iterable
from dataclasses import dataclass
from types import CodeType, MethodType, ModuleType
from typing import Any

import numpy as np
from jax.tree_util import all_leaves

from ...pysource.functions import Invocation, layers_of
from .callees import cache_of, call_of, given_through, is_users
from .places import ARRAYS, Place, children
from .uses import Use
from .variables import SCALARS, Given, Variables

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
    is_sure: bool = True
    """False behind an `if` whose outcome is not known."""


class Reach:
    """It holds the user's objects, and so must not be kept for long."""

    def __init__(self, call: Invocation, avoided: Container[CodeType] = ()) -> None:
        self.reads: dict[tuple[str, str], Touch] = {}
        """What can shape the result, by the name of the reading function and the path."""
        self.writes: list[Touch] = []
        self.reseeds = False
        """Whether it calls a `seed`, so that its random numbers are meant to be constants."""
        self._avoided = avoided
        self._is_sure = True
        self._visited: set[tuple[Any, ...]] = set()
        args = [_argument(x, i in call.static_numbers) for i, x in enumerate(call.args)]
        named = {k: _argument(x, k in call.static_names) for k, x in call.kwargs.items()}
        function = next(filter(callable, layers_of(call.function)), None)
        self._follow(Place("", function), Given(args, named, bool(args or named)), matters=True)

    def _follow(self, callee: Place, given: Given, matters: bool) -> bool:
        """Visit the user's function behind `callee`. False if there is none."""
        layers = layers_of(callee.value) if callable(callee.value) else []
        # Our own `pure_callback` runs its function anew on each call.
        if not layers or any(type(x).__module__.startswith("jaxinspect.") for x in layers):
            return False
        function, given = layers[-1], given_through(layers, callee, given)
        if isinstance(function, type):  # Its instance is made, and then called, within the trace.
            function, given = layers_of(call_of(function))[-1], Given()
        elif not is_users(function) and isinstance(callee.value, MethodType):
            # As with Linen's `apply`, which leads to the user's `__call__`.
            function = layers_of(call_of(type(callee.value.__self__)))[-1]
            if is_users(function):
                self._visit(function, Given(given.args[:1]), matters)
            return False
        if not is_users(function) or function.__code__ in self._avoided:
            return False
        if cache := cache_of(callee, layers):
            node = ast.Name(function.__name__, lineno=function.__code__.co_firstlineno)
            self.writes.append(Touch(cache, function.__code__, node))
            matters = False  # Its own cache would give the old result without JAX too.
        self._visit(function, given, matters)
        return True

    def _visit(self, function: Any, given: Given, matters: bool) -> None:
        scope = Variables(function, given)
        is_sure = self._is_sure
        key = (
            function,
            matters,
            is_sure,
            *(_likeness(x) for places in scope.bound.values() for x in places),
        )
        if key in self._visited or len(self._visited) >= _MOST_VISITS:
            return
        self._visited.add(key)
        passed: set[ast.AST] = set()
        for use in scope.uses.uses:
            if use.node in passed or not all(map(scope.allows, use.guards)):
                continue
            self._is_sure = is_sure and all(map(scope.decides, use.guards))
            counts, call = matters and use.matters, use.call
            self.reseeds |= getattr(use.node, "attr", "") == "seed" and call is not None
            for place in scope.places_of(use.node):
                if call and self._follow(place, scope.given_by(call), counts):
                    passed.update(call.args, (x.value for x in call.keywords if x.arg))
                    self._note(Touch(place, scope.code, use.node, use), counts)
                else:
                    self._take_whole(Touch(place, scope.code, use.node, use), counts)
        self._is_sure = is_sure
        self.writes += [Touch(place, scope.code, node) for node, place in scope.changed()]

    def _take_whole(self, touch: Touch, matters: bool, depth: int = 0) -> None:
        """A value that goes to code which is not the user's, where any part of it may be used."""
        place = touch.place
        self._note(touch, matters)
        if self._follow(place, Given(), matters) or depth > _DEEPEST:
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
            known = self.reads.get(name)
            touch.is_sure = self._is_sure or bool(known and known.is_sure)
            if not known or isinstance(place.value, ARRAYS) or touch.is_sure > known.is_sure:
                self.reads[name] = touch


def _argument(value: Any, is_static: bool) -> list[Place]:
    """A library such as Equinox makes static whatever is neither an array nor a pytree."""
    is_opaque = not isinstance(value, (*ARRAYS, *SCALARS, np.generic)) and all_leaves([value])
    return [Place("", value, (), not (is_static or is_opaque))]


def _likeness(place: Place) -> Any:
    """The same for two arguments with which a function reads the same."""
    if type(place.value) in (bool, str):
        return place.value, place.is_traced or place.path
    return type(place.value) if place.is_traced else id(place.value)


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
