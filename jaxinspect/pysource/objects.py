"""Looks up attributes and items of Python objects without running any of their code."""

import ast
import functools
import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from .functions import closure_of
from .syntax import receiver_of

ARRAYS = (jax.Array, np.ndarray)
MEMOISED: type = type(functools.cache(len))
_ABSENT = object()
_MOST_CHILDREN = 1000
_PRIVATE_VALUES = ("_raw_value", "raw_value")
"""The attributes in which an NNX variable keeps its array. Paths leave them out."""
_KEYS = (str, int, float, type(None))

RepeatableLookup = tuple[Callable[[], Any], Any]
"""A callable that repeats one lookup quickly, and the value that the lookup gave."""


@dataclass(slots=True)
class NamedValue:
    """A value, with the expression that leads to it."""

    path: str
    value: Any
    links: tuple[RepeatableLookup, ...] = ()
    is_traced: bool = False
    """True if it is part of an argument that JAX reads again on each call."""

    def step(self, text: str, value: Any, *links: RepeatableLookup) -> "NamedValue":
        return NamedValue(self.path + text, value, self.links + links, self.is_traced)


def variable_in(names: Mapping[str, Any], name: str) -> NamedValue | None:
    """Look up a variable in a namespace."""
    if name not in names:
        return None
    return NamedValue(name, names[name], ((partial(names.get, name), names[name]),))


def _own_attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def attribute(place: NamedValue, name: str) -> NamedValue | None:
    """Look up an attribute. A method or a property is returned as a bound method."""
    value, text = place.value, "" if name in _PRIVATE_VALUES else f".{name}"
    if str(name).isdigit():  # An `nnx.List` keeps its items as attributes, some named by an int.
        text = f"[{name}]"
    if isinstance(value, ARRAYS):
        is_type = name in ("shape", "ndim", "size", "dtype")
        return place.step(text, getattr(value, name)) if is_type else None
    own = _own_attributes(value)
    link = partial(own.get, name), own.get(name)
    if name in own:
        return place.step(text, own[name], link)
    if isinstance(value, tuple) and name in (fields := getattr(type(value), "_fields", ())):
        return place.step(text, value[fields.index(name)])
    cls = value if isinstance(value, type) else type(value)
    shared = next((vars(base) for base in cls.__mro__ if name in vars(base)), None)
    if shared is None:
        return item(place, name)  # As in a dict whose entries pass for attributes.
    found = shared[name]
    if isinstance(found, MemberDescriptorType):
        try:
            held = found.__get__(value)
        except (AttributeError, TypeError):
            return None
        return place.step(text, held, (partial(found.__get__, value), held))
    return place.step(text, _bound(found, value, cls), link, (partial(shared.get, name), found))


def _bound(found: Any, value: Any, cls: type) -> Any:
    if isinstance(found, staticmethod):
        return found.__func__
    if isinstance(found, classmethod):
        return MethodType(found.__func__, cls)
    if isinstance(found, property | functools.cached_property):
        found = found.fget if isinstance(found, property) else found.func
    is_method = callable(found) and hasattr(type(found), "__get__") and value is not cls
    return MethodType(found, value) if is_method else found


def item(place: NamedValue, key: Any) -> NamedValue | None:
    value = place.value
    if isinstance(value, dict) and isinstance(key, _KEYS):
        look = partial(dict.get, value, key, _ABSENT)
    elif isinstance(value, list | tuple) and isinstance(key, int):
        look = partial((list if isinstance(value, list) else tuple).__getitem__, value, key)
    else:
        return None
    try:
        found = look()
    except IndexError:
        return None
    return None if found is _ABSENT else place.step(f"[{key!r}]", found, (look, found))


def children(place: NamedValue) -> Iterator[NamedValue]:
    """Yield the items of a container, or the attributes of an object."""
    value = place.value
    found: Iterable[NamedValue | None] = ()
    if isinstance(value, dict):
        pairs = [*islice(dict.items(value), _MOST_CHILDREN)]
        found = (item(place, key) or place.step("[…]", held) for key, held in pairs)
    elif isinstance(value, tuple) and hasattr(type(value), "_fields"):
        found = (attribute(place, name) for name in type(value)._fields)  # type: ignore[attr-defined]
    elif isinstance(value, list | tuple):
        found = (item(place, index) for index in range(min(len(value), _MOST_CHILDREN)))
    elif type(value) is deque:
        found = (place.step(f"[{index}]", x) for index, x in enumerate([*value][:_MOST_CHILDREN]))
    elif isinstance(value, MEMOISED):
        kept = [x for x in gc.get_referents(value) if not callable(x)]
        kept = [y for x in kept for y in (x.values() if type(x) is dict else [x])]
        found = (place.step("", x) for x in kept if not callable(x))
    elif not isinstance(value, (*ARRAYS, *_KEYS, ModuleType, type, FunctionType)):
        if type(value).__module__.partition(".")[0] in ("jax", "jaxlib", "jaxinspect"):
            return
        slots = [x for base in type(value).__mro__ for x in vars(base).get("__slots__", ())]
        names = [*_own_attributes(value), *(x for x in slots if not x.startswith("__"))]
        names.sort(key=lambda x: str(x).startswith("_"))  # Of two ways, the public one is named.
        found = (attribute(place, name) for name in names)
    yield from filter(None, found)


def values_within(
    place: NamedValue, limit: int = 2000, closures: bool = False
) -> Iterator[NamedValue]:
    """Yield a value and everything that it holds, breadth first."""
    queue, seen = deque([place]), set[int]()
    while queue and len(seen) < limit:
        place = queue.popleft()
        if isinstance(place.value, ARRAYS):  # One array may be in two places.
            yield place
        elif id(place.value) not in seen:
            seen.add(id(place.value))
            yield place
            if len(queue) < limit:
                queue += children(place)
                if closures and isinstance(place.value, FunctionType):
                    held = closure_of(place.value).items()
                    queue += [place.step(f".{name}", x) for name, x in held]


VariableLookup = Callable[[str], list[NamedValue]]


def resolve(node: ast.AST, variables: VariableLookup) -> list[NamedValue]:
    """Return the values that a chain of lookups may have. An unknown index gives every item."""
    if isinstance(node, ast.Name):
        return variables(node.id)
    if isinstance(node, ast.Constant):
        return [NamedValue("", node.value, is_traced=True)]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        numbers = [x.value for x in resolve(node.operand, variables) if type(x.value) is int]
        return [NamedValue("", -number, is_traced=True) for number in numbers]
    receiver = receiver_of(node)
    holders = resolve(receiver, variables) if receiver else []
    return [found for holder in holders for found in _step(holder, node, variables) if found]


def _has_length(container: Any, length: int) -> bool:
    return len(container) == length


def _step(holder: NamedValue, node: ast.AST, variables: VariableLookup) -> list[NamedValue | None]:
    value = holder.value
    whole = [holder] if isinstance(value, (*ARRAYS, str)) else []
    match node:
        case ast.Attribute(attr=name):
            found = attribute(holder, name)
            is_method = isinstance(value, dict | list) and callable(found and found.value)
            return [holder] if is_method or (whole and not found) else [found]
        case ast.Call(func=ast.Name(id="len")):
            if type(value) in (list, tuple, dict):
                # Links are compared by identity, and a length over 256 is a new object each time.
                link: RepeatableLookup = partial(_has_length, value, len(value)), True
                links = (*holder.links, link)
                return [NamedValue(f"len({holder.path})", len(value), links, holder.is_traced)]
            return [attribute(holder, "shape")]
        case ast.Call(func=ast.Name(), args=[_, name, *_]):
            names = [x.value for x in resolve(name, variables) if isinstance(x.value, str)]
            return [attribute(holder, x) for x in names]
        case ast.Subscript(slice=index) | ast.Call(args=[index, *_]):
            if not isinstance(value, dict | list | tuple):
                return [holder]
            keys = [x.value for x in resolve(index, variables) if isinstance(x.value, _KEYS)]
            return [item(holder, key) for key in keys] if keys else [*children(holder)]
    return []
