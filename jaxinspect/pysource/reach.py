"""Follows a call through the user's helpers, to the Python values that it reads and changes."""

import ast
import operator
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import takewhile
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from jax.tree_util import all_leaves

from .frames import Owner, owner_of
from .functions import Invocation, closure_of, layers_of
from .lookups import Guard, NameRead, function_reads
from .objects import ARRAYS, MEMOISED, NamedValue, children, resolve, variable_in
from .peeking import peek
from .syntax import chain_of, receiver_of

SCALARS = (bool, int, float, str, type(None))
_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_MOST_MEANINGS = 256
"""The limit on the values of one variable, which a recursion could double at each call."""
_DEEPEST_ALIAS = 4
_MOST_VISITS = 300
_MOST_READS = 2000
_DEEPEST = 8


@dataclass(slots=True)
class CallArguments:
    """The arguments of a call, each as the list of values that it may have. Empty if unknown."""

    args: list[list[NamedValue]] = field(default_factory=list)
    named: dict[str, list[NamedValue]] = field(default_factory=dict)
    is_complete: bool = False
    """True if there are no others, so that the remaining parameters have their defaults."""


class CallVariables:
    """The variables of one call of one function, as far as they can be known."""

    def __init__(self, function: Any, given: CallArguments) -> None:
        self.code = code = function.__code__
        self.uses = function_reads(code, code.co_filename)
        self._function = function
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._resolving: set[str] = set()
        self._places: dict[ast.AST, list[NamedValue]] = {}
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        defaults |= function.__kwdefaults__ or {}
        bound = {k: [NamedValue("", x)] for k, x in defaults.items() if given.is_complete}
        bound |= dict(zip(names, given.args, strict=False)) | given.named
        self.bound = {
            name: [NamedValue(x.path or name, x.value, x.links, x.is_traced) for x in places]
            for name, places in bound.items()
        }

    def changed(self) -> Iterator[tuple[ast.expr, NamedValue]]:
        """Yield what the function assigns to or fills, other than its own local variables."""
        for node in self.uses.writes:
            is_keyed = isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant)
            if not (isinstance(node, ast.Name) and node.id in self.uses.own):
                target = receiver_of(node) if is_keyed else node
                yield from ((node, x) for x in resolve(target or node, self.lookup))
        for node in self.uses.fills:
            found = resolve(node, self.lookup)
            yield from ((node, x) for x in found if isinstance(x.value, list | dict | set | deque))

    def places_of(self, node: ast.AST) -> list[NamedValue]:
        """Resolve an expression, with a cache: each argument is asked for twice."""
        if node not in self._places:
            self._places[node] = resolve(node, self.lookup)
        return self._places[node]

    def lookup(self, name: str) -> list[NamedValue]:
        if name in self.uses.own:
            return (self.bound.get(name, []) + self._aliased(name))[:_MOST_MEANINGS]
        if name in self._cells:
            look = partial(getattr, self._cells[name], "cell_contents")
            values = closure_of(self._function)
            return (
                [NamedValue(name, values[name], ((look, values[name]),))] if name in values else []
            )
        place = variable_in(self._function.__globals__, name)
        return [place] if place else []

    def _aliased(self, name: str) -> list[NamedValue]:
        if name in self._resolving or len(self._resolving) > _DEEPEST_ALIAS:
            return []
        self._resolving.add(name)
        chains = [
            x for x, guards in self.uses.aliases.get(name, ()) if all(map(self.allows, guards))
        ]
        found = [place for chain in chains for place in resolve(chain, self.lookup)]
        self._resolving.remove(name)
        return found

    def given_by(self, call: ast.Call) -> CallArguments:
        plain = [*takewhile(lambda node: not isinstance(node, ast.Starred), call.args)]
        named = {x.arg: self.places_of(x.value) for x in call.keywords if x.arg}
        is_written = hasattr(call, "lineno")  # Unlike the call that a `partial` stands for.
        is_complete = is_written and len(plain) + len(named) == len(call.args) + len(call.keywords)
        return CallArguments([*map(self.places_of, plain)], named, is_complete)

    def allows(self, guard: Guard) -> bool:
        """False if the guard's test is known to have the other outcome."""
        outcome = self._outcome(guard[0])
        return outcome is None or outcome == guard[1]

    def decides(self, guard: Guard) -> bool:
        """True if the outcome of the guard's test is known."""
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
        """Return `[value]` if `node` has one value of these types and is never reassigned."""
        places = resolve(node, self.lookup)
        is_changed = any(chain_of(node) == chain_of(x) for x in self.uses.writes)
        is_known = len(places) == 1 and isinstance(places[0].value, types) and not is_changed
        return [places[0].value] if is_known else []


@dataclass(slots=True)
class ValueAccess:
    """A value, and the expression in the user's code that reads or writes it."""

    place: NamedValue
    code: CodeType
    node: ast.expr
    use: NameRead | None = None
    is_sure: bool = True
    """False under an `if` whose outcome is unknown."""
    is_item: bool = False
    """Whether the expression only names something that holds the value."""


class ReachableValues:
    """The Python values that a call reads and writes. It holds them, so do not keep it."""

    def __init__(self, call: Invocation, avoided: Container[CodeType] = ()) -> None:
        self.reads: dict[tuple[str, str], ValueAccess] = {}
        """The reads that can affect the result, by the reading function's name and the path."""
        self.writes: list[ValueAccess] = []
        self.reseeds = False
        """True if it calls a `seed` method, so its random numbers are meant to be constants."""
        self._avoided = avoided
        self._is_sure = True
        self._visited: set[tuple[Any, ...]] = set()
        args = [_argument(x, i in call.static_numbers) for i, x in enumerate(call.args)]
        named = {k: _argument(x, k in call.static_names) for k, x in call.kwargs.items()}
        function = next(filter(callable, layers_of(call.function)), None)
        self._follow(
            NamedValue("", function), CallArguments(args, named, bool(args or named)), matters=True
        )

    def _follow(self, callee: NamedValue, given: CallArguments, matters: bool) -> bool:
        """Visit the user's function behind `callee`. False if there is none."""
        layers = layers_of(callee.value) if callable(callee.value) else []
        # Our own `pure_callback` runs its function again on each call.
        if not layers or any(type(x).__module__.startswith("jaxinspect.") for x in layers):
            return False
        function, given = layers[-1], bound_arguments(layers, callee, given)
        if isinstance(function, type):  # Its instance is made, and then called, within the trace.
            function, given = layers_of(call_of(function))[-1], CallArguments()
        elif not is_user_function(function) and isinstance(callee.value, MethodType):
            # As with Linen's `apply`, which leads to the user's `__call__`.
            function = layers_of(call_of(type(callee.value.__self__)))[-1]
            if is_user_function(function):
                self._visit(function, CallArguments(given.args[:1]), matters)
            return False
        if not is_user_function(function) or function.__code__ in self._avoided:
            return False
        if cache := cache_of(callee, layers):
            node = ast.Name(function.__name__, lineno=function.__code__.co_firstlineno)
            self.writes.append(ValueAccess(cache, function.__code__, node))
            matters = False  # Its own cache would give the old result without JAX too.
        self._visit(function, given, matters)
        return True

    def _visit(self, function: Any, given: CallArguments, matters: bool) -> None:
        scope = CallVariables(function, given)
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
                    self._note(ValueAccess(place, scope.code, use.node, use), counts)
                else:
                    self._take_whole(ValueAccess(place, scope.code, use.node, use), counts)
        self._is_sure = is_sure
        self.writes += [ValueAccess(place, scope.code, node) for node, place in scope.changed()]

    def _take_whole(self, access: ValueAccess, matters: bool, depth: int = 0) -> None:
        """Record a value passed to code that is not the user's, which may use any part of it."""
        place = access.place
        self._note(access, matters)
        if self._follow(place, CallArguments(), matters) or depth > _DEEPEST:
            return
        parts: Iterable[NamedValue] = ()
        if isinstance(place.value, MethodType):
            holder = place.path.rpartition(".")[0], place.value.__self__
            parts = [NamedValue(*holder, place.links, place.is_traced)]
        elif matters and not place.is_traced and len(self.reads) < _MOST_READS:
            parts = _usable_parts(place)
        for part in parts:
            is_item = access.is_item or not isinstance(place.value, MethodType)
            inner = ValueAccess(part, access.code, access.node, is_item=is_item)
            self._take_whole(inner, matters, depth + 1)

    def _note(self, access: ValueAccess, matters: bool) -> None:
        place = access.place
        if matters and not place.is_traced and not isinstance(place.value, ModuleType):
            name = access.code.co_qualname, place.path
            known = self.reads.get(name)
            access.is_sure = self._is_sure or bool(known and known.is_sure)
            if not known or isinstance(place.value, ARRAYS) or access.is_sure > known.is_sure:
                self.reads[name] = access


def _argument(value: Any, is_static: bool) -> list[NamedValue]:
    """Wrap an argument. Libraries such as Equinox make any opaque, non-array leaf static."""
    is_opaque = not isinstance(value, (*ARRAYS, *SCALARS, np.generic)) and all_leaves([value])
    return [NamedValue("", value, (), not (is_static or is_opaque))]


def _likeness(place: NamedValue) -> Any:
    """Return a key that is equal for two arguments that make a function read the same values."""
    if type(place.value) in (bool, str):
        return place.value, place.is_traced or place.path
    return type(place.value) if place.is_traced else id(place.value)


def _usable_parts(place: NamedValue) -> Iterable[NamedValue]:
    """Return a container's items, or an object's arrays, and its flags too if it is a layer."""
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


def is_user_function(function: Any) -> bool:
    code = function.__code__ if isinstance(function, FunctionType) else None
    return code is not None and owner_of(code.co_filename) is Owner.USER


def bound_arguments(layers: list[Any], callee: NamedValue, given: CallArguments) -> CallArguments:
    """Add the arguments that partials and bound methods supply."""
    args, named = given.args, given.named
    for layer in layers:
        path = callee.path if layer is callee.value else ""
        if isinstance(layer, partial):
            args = [[NamedValue("", x)] for x in layer.args] + args
            named = {name: [NamedValue("", x)] for name, x in layer.keywords.items()} | named
        elif isinstance(layer, MethodType):
            holder = path.rpartition(".")[0], layer.__self__
            args = [[NamedValue(*holder, callee.links, callee.is_traced)], *args]
        elif _is_instance(layer):
            args = [[NamedValue(path, layer, callee.links, callee.is_traced)], *args]
    return CallArguments(args, named, given.is_complete)


def call_of(cls: type) -> Any:
    return next((vars(x)["__call__"] for x in cls.__mro__ if "__call__" in vars(x)), None)


def cache_of(callee: NamedValue, layers: list[Any]) -> NamedValue | None:
    """Return where a function under `lru_cache` or `cached_property` stores its results."""
    if cache := next((x for x in layers if isinstance(x, MEMOISED)), None):
        return NamedValue(layers[-1].__name__, cache)
    if callee.links and isinstance(callee.links[-1][1], cached_property):
        return NamedValue(callee.path.rpartition(".")[0], callee.value.__self__)
    return None


def _is_instance(layer: Any) -> bool:
    """True if this layer of a callable is an object whose `__call__` is the next layer."""
    return isinstance(call_of(type(layer)), FunctionType) and peek(layer, "__wrapped__") is None
