"""Finds the listed names in the installed JAX, and says which are missing."""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import CodeType
from typing import Any, NoReturn

import jax

from .frames import RECOGNISED, JaxFunction
from .names import MODULES, NAMES, Feature, InReleases


class UnsupportedJaxError(RuntimeError):
    """The installed JAX lacks private names that a feature needs."""

    def __init__(self, feature: Feature, names: list[str]) -> None:
        super().__init__(feature, names)
        self.feature, self.names = feature, names

    def __str__(self) -> str:
        return (
            f"JAX {jax.__version__} lacks {', '.join(self.names)}, which jaxinspect needs for "
            f"{self.feature.value}. Upgrade jaxinspect, or use a JAX that it supports."
        )


@cache
def _root(alias: str) -> Any | None:
    """What the first part of a listed name stands for. None if this JAX has no such module."""
    if alias == "jitted":
        return jax.jit(lambda: None)
    for location in MODULES[alias].split(" or "):
        module, _, attribute = f"jax._src.{location}".partition(":")
        try:
            return (
                attrgetter(attribute)(import_module(module)) if attribute else import_module(module)
            )
        except (ImportError, AttributeError):
            continue
    return None


def resolve(path: str) -> Any:
    """The object at a path such as `ad.JVPTrace`."""
    alias, _, rest = path.partition(".")
    return attrgetter(rest)(_root(alias)) if rest else _root(alias)


def exists(path: str) -> bool:
    """Whether the path leads to an attribute, or to a field that a class gives its instances."""
    owner_path, _, name = path.rpartition(".")
    try:
        owner = resolve(owner_path)
    except AttributeError:
        return False
    if hasattr(owner, name):
        return True
    return isinstance(owner, type) and any(name in _fields(base) for base in owner.__mro__)


def _fields(kind: type) -> tuple[str, ...]:
    initialiser = getattr(vars(kind).get("__init__"), "__code__", None)
    return (*getattr(kind, "__annotations__", ()), *(initialiser.co_names if initialiser else ()))


def _is_expected(since: str | None, until: str | None) -> bool:
    def numbers(release: str) -> tuple[int, ...]:
        return tuple(map(int, release.split(".")))

    installed = jax.__version_info__[:3]
    return not ((since and installed < numbers(since)) or (until and installed > numbers(until)))


@cache
def expected_names(feature: Feature) -> list[str]:
    """The feature's names that the installed release of JAX should have."""
    listed = (x if isinstance(x, InReleases) else InReleases(x) for x in NAMES[feature])
    return [x.path for x in listed if _is_expected(x.since, x.until)]


def require(feature: Feature) -> None:
    """Raise `UnsupportedJaxError` unless this JAX has all the names of the feature."""
    if missing := [path for path in expected_names(feature) if not exists(path)]:
        raise UnsupportedJaxError(feature, missing)


def missing_functions() -> list[str]:
    """The recognised functions, and their variables, that are not in this JAX's source."""
    expected = (x for x in RECOGNISED if _is_expected(x.since, x.until))
    return [*dict.fromkeys(name for function in expected for name in _missing_from(function))]


def _missing_from(function: JaxFunction) -> list[str]:
    name = f"{function.module}.{function.name}"
    found = [x for x in _code_in(function.module) if function.name in (x.co_name, x.co_qualname)]
    if not found:
        return [name]
    locals_ = ({*x.co_varnames, *x.co_cellvars, *x.co_freevars} for x in found)
    lacking = min(([x for x in function.variables if x not in have] for have in locals_), key=len)
    return [f"the variable `{x}` of {name}" for x in lacking]


@cache
def _code_in(module: str) -> list[CodeType]:
    """All the code objects of a module under `jax._src`, with those of nested functions."""

    def nested(code: CodeType) -> Iterator[CodeType]:
        yield code
        for constant in code.co_consts:
            yield from nested(constant) if isinstance(constant, CodeType) else ()

    try:
        loaded: Any = import_module(f"jax._src.{module}")
    except ImportError:
        return []
    return [*nested(loaded.__loader__.get_code(loaded.__name__))]


def load(alias: str) -> Any:
    """JAX's own module or, if that lacks a listed name, a view of it with a placeholder there.

    So jaxinspect still imports, and only the code that uses the missing name fails.
    """
    placeholders = {}
    for feature in Feature:
        for path in expected_names(feature):
            root, name, *_ = path.split(".")
            if root == alias and not hasattr(_root(alias), name):
                placeholders[name] = _Placeholder(name, (), {"_needed": (feature, path)})
    return _Incomplete(_root(alias), placeholders) if placeholders else _root(alias)


class _Incomplete:
    def __init__(self, module: Any, placeholders: dict[str, Any]) -> None:
        vars(self).update(placeholders, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Placeholder(type):
    """A missing name. It can be named, subclassed or put in an annotation, but not used."""

    _needed: tuple[Feature, str]

    def _fail(cls, *args: Any, **kwargs: Any) -> NoReturn:
        feature, path = cls._needed
        raise UnsupportedJaxError(feature, [path])

    __call__ = __instancecheck__ = __bool__ = __getitem__ = __setitem__ = _fail

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls
