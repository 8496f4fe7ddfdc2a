"""What lies between a callable and the user's function: partials, methods and caches."""

from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import Any

from ...pysource.frames import Owner, owner_of
from ...pysource.peeking import peek
from .places import MEMOISED, Place
from .variables import Given


def is_users(function: Any) -> bool:
    code = function.__code__ if isinstance(function, FunctionType) else None
    return code is not None and owner_of(code.co_filename) is Owner.USER


def given_through(layers: list[Any], callee: Place, given: Given) -> Given:
    """The arguments with those that partials and bound methods add."""
    args, named = given.args, given.named
    for layer in layers:
        path = callee.path if layer is callee.value else ""
        if isinstance(layer, partial):
            args = [[Place("", x)] for x in layer.args] + args
            named = {name: [Place("", x)] for name, x in layer.keywords.items()} | named
        elif isinstance(layer, MethodType):
            holder = path.rpartition(".")[0], layer.__self__
            args = [[Place(*holder, callee.links, callee.is_traced)], *args]
        elif _is_instance(layer):
            args = [[Place(path, layer, callee.links, callee.is_traced)], *args]
    return Given(args, named, given.is_complete)


def call_of(cls: type) -> Any:
    return next((vars(x)["__call__"] for x in cls.__mro__ if "__call__" in vars(x)), None)


def cache_of(callee: Place, layers: list[Any]) -> Place | None:
    """Where a function under `lru_cache` or `cached_property` keeps its results."""
    if cache := next((x for x in layers if isinstance(x, MEMOISED)), None):
        return Place(layers[-1].__name__, cache)
    if callee.links and isinstance(callee.links[-1][1], cached_property):
        return Place(callee.path.rpartition(".")[0], callee.value.__self__)
    return None


def _is_instance(layer: Any) -> bool:
    """Whether this layer of a callable is an object whose `__call__` is the next layer."""
    return isinstance(call_of(type(layer)), FunctionType) and peek(layer, "__wrapped__") is None
