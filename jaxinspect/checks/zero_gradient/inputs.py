"""What the user calls a gradient's inputs and its function."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...graph.arguments import Arguments, named_arguments
from ...hooks.differentiation import Gradient, primal_of
from ...jaxpr.jaxprs import aval_of
from ...model import Location
from ...pysource.frames import Owner, owner_of
from ...pysource.functions import Invocation, closure_of, code_of, layers_of, owner_of_function
from ...pysource.pytrees import children_of
from ...pysource.sites import Sites


class Leaf(NamedTuple):
    path: str
    shape: tuple[int, ...]
    layer: str | None = None
    """The path of the library's layer that holds it."""
    is_state: bool = False
    """Whether it lies beside the parameters in a collection of variables, as in Flax."""


def leaves_of(gradient: Gradient, call: Invocation, positions: Sequence[int] | None) -> list[Leaf]:
    """One for each input. A library may have filtered or reordered the user's arguments."""
    arguments = list(named_arguments(call))
    chosen = [arguments[x] for x in positions] if positions else arguments
    free = [x for name, value, _ in chosen for x in _leaves_in(name, value)]
    leaves = []
    for number, value in enumerate(gradient.inputs):
        primal = primal_of(value, gradient.trace_id)
        primal = value if primal is None else primal
        index = next((i for i, (x, _) in enumerate(free) if x is primal), None)
        if index is None:  # JAX has converted it.
            index = next((i for i, (x, _) in enumerate(free) if _is_like(x, primal)), None)
        shape = getattr(value, "shape", ())
        leaves.append(Leaf(f"input {number}", shape) if index is None else free.pop(index)[1])
    return leaves


def skipped_floats(gradient: Gradient) -> list[str]:
    """The Python floats in the user's model, which a library's filtered gradient leaves out."""
    found = gradient.call()
    if gradient.is_asked_by_user() or not (found and found[0].args):
        return []
    name, model, _ = next(named_arguments(found[0]))
    inputs = [primal_of(x, gradient.trace_id) for x in gradient.inputs]
    return [
        leaf.path
        for value, leaf in _leaves_in(name, model)
        if type(value) is float and leaf.layer is None and not any(x is value for x in inputs)
    ]


def _leaves_in(name: str, value: Any) -> list[tuple[Any, Leaf]]:
    paths = (path for path, _ in Arguments(Invocation(None)).add(name, value))
    pairs = zip(_walk(value, Leaf(name, ())), paths, strict=True)
    return [(x, leaf._replace(path=path)) for (x, leaf), path in pairs]


def _is_like(given: Any, primal: Any) -> bool:
    ours, theirs = aval_of(given), aval_of(primal)
    return bool(ours and theirs and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype))


def _walk(value: Any, leaf: Leaf) -> Iterator[tuple[Any, Leaf]]:
    container = children_of(value)
    if container is None:
        yield value, leaf._replace(shape=getattr(value, "shape", ()))
        return
    if callable(value):
        is_library = owner_of_function(type(value).__call__) is not Owner.USER
        leaf = leaf._replace(layer=leaf.path if is_library else None)
    has_collections = isinstance(value, Mapping) and isinstance(value.get("params"), Mapping)
    for step, child in container[0]:
        is_state = leaf.is_state or (has_collections and step != "['params']")
        yield from _walk(child, leaf._replace(path=leaf.path + step, is_state=is_state))


def definition_of(function: Any, sites: Sites) -> Location | None:
    """The line of the `def`. A lambda that only hands its argument on stands for its callee."""
    code = code_of(function)
    if code is None or owner_of(code.co_filename) is not Owner.USER:
        return None
    at = sites.at(code, 0).location
    first = code.co_firstlineno
    rest = at.lines[first - 1 :]
    if code.co_name != "<lambda>":  # Its code starts at the first decorator.
        first += next((i for i, x in enumerate(rest) if re.match(r"\s*def\s", x)), 0)
    elif rest and (call := re.search(r"lambda (\w+)[^:]*: (\w+)\([^()]*\b\1\b", rest[0])):
        inner = layers_of(function)[-1]
        callee = (inner.__globals__ | closure_of(inner)).get(call[2])
        is_named = inspect.isfunction(target := layers_of(callee)[-1]) and target is not inner
        if is_named and (found := definition_of(callee, sites)):
            return found
    return Location(at.file, first, code.co_name, at.cell, at.lines)
