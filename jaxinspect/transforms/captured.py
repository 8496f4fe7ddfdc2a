"""The models that a function does not take as arguments: itself, and those that it closes over."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

from ..graph.arguments import Arguments, named_arguments
from ..jaxpr.jaxprs import Equations, Var
from ..pysource.frames import Owner, owner_of
from ..pysource.functions import Invocation, closure_of, layers_of


def captured_models(function: Any) -> Arguments:
    """Flatten the models that a function captures, each under the name of its variable."""
    arguments = Arguments(Invocation(None))
    for name, value in _reachable(function):
        if callable(value):
            with suppress(Exception):  # JAX never flattens it, so its flattening may not work.
                arguments.add(name, value)
    return arguments


def captured_paths(
    equations: Equations, consts: Sequence[Any], paths: Mapping[int, str]
) -> dict[Var, str]:
    """The path of each constant that has one in `paths`, which goes by an array's `id`."""
    pairs = zip(equations.constvars, consts, strict=False)
    return {var: paths[id(const)] for var, const in pairs if id(const) in paths}


def _reachable(function: Any) -> Iterator[tuple[str, Any]]:
    for layer in layers_of(function):
        if isinstance(layer, functools.partial):
            bound = Invocation(layer.func, layer.args, layer.keywords)
            yield from ((name, value) for name, value, _ in named_arguments(bound))
        elif inspect.ismethod(layer):
            yield "self", layer.__self__
        elif not inspect.isfunction(layer):
            yield "self", layer
        elif owner_of(layer.__code__.co_filename) is Owner.USER:
            yield from closure_of(layer).items()
            names = dict.fromkeys(_global_names(layer.__code__))
            yield from ((x, layer.__globals__[x]) for x in names if x in layer.__globals__)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
