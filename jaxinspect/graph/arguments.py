"""Names a call's arguments by pytree path, and sorts them into traced and static."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..model import Tensor
from ..pysource.functions import Invocation
from ..pysource.peeking import children_of, parameters_of, peek
from .tensors import tensor_of_value

_MAX_REPR = 2000
_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Arguments:
    """A call's arguments, taken apart. It holds them, so it must not outlive the call.

    `traced` are the leaves that JAX received, where a library's wrapper chose them.
    """

    def __init__(self, call: Invocation, traced: Sequence[Any] | None = None) -> None:
        self.leaves: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        self.static: dict[str, Any] = {}
        self.structure: dict[str, str] = {}
        self.metadata: dict[str, Any] = {}
        """What each custom container hands JAX as static. Its attributes say it more readably."""
        self.classes: dict[str, frozenset[str]] = {}
        """For each container that can be called, such as a layer, its class and its bases."""
        self.layer_paths: dict[int, str] = {}
        """The path of each of those, by its `id`."""
        self.layer_types: dict[str, type] = {}
        self.jax_paths: dict[str, str] = {}
        """JAX's own path for each leaf, where that is another."""
        self._traced = None if traced is None else set(map(id, traced))
        for path, value, is_static in named_arguments(call):
            if is_static:
                self.static[path] = value
            else:
                self.add(path, value)

    def add(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Take in one more argument. Returns all its leaves with their paths, in JAX's order."""
        self._visited: list[tuple[str, Any]] = []
        self._visit(name, name, value, by_attribute=False)
        visited, self._visited = self._visited, []
        return visited

    def paths_of(self, leaves: Sequence[Any]) -> list[str]:
        """The path of each leaf, found by identity. Empty for one that is not among ours."""
        paths = defaultdict(list)
        for path, leaf in reversed(self.leaves.items()):
            paths[id(leaf)].append(path)
        return [paths[id(leaf)].pop() if paths[id(leaf)] else "" for leaf in leaves]

    def _visit(self, path: str, jax_path: str, value: Any, by_attribute: bool) -> None:
        container = children_of(value)
        if container is None:
            self._visited.append((path, value))
            is_traced = (
                self._traced is None or id(value) in self._traced or isinstance(value, _ARRAYS)
            )
            if is_traced and (tensor := tensor_of_value(value)):
                self.leaves[path], self.tensors[path] = value, tensor
                if jax_path != path:
                    self.jax_paths[path] = jax_path
            else:
                self.static[path] = value
            return
        children, static = container
        self.structure[path] = "None" if value is None else type(value).__name__
        if callable(value):
            self.classes[path] = frozenset(kind.__name__ for kind in type(value).__mro__)
            self.layer_paths[id(value)], self.layer_types[path] = path, type(value)
        if static is not None and not isinstance(value, dict | tuple | list):
            self.metadata[path] = static
            steps = {step for step, _ in children}
            held = {id(child) for _, child in children if not isinstance(child, int | None)}
            for name, attribute in _attributes(value).items():
                if not (name.startswith("_") or f".{name}" in steps or id(attribute) in held):
                    self.static[f"{path}.{name}"] = attribute
        by_attribute = _has_keys_as_attributes(value) or (by_attribute and type(value) is dict)
        for step, child in children:
            own = _users_step(value, step, len(children), by_attribute)
            self._visit(path + own, jax_path + step, child, by_attribute or not own)


def _has_keys_as_attributes(value: Any) -> bool:
    """As in an `nnx.State`, where `state.blocks[0].kernel` reads as it does in the model."""
    return isinstance(value, Mapping) and hasattr(type(value), "__getattr__")


def _users_step(container: Any, step: str, count: int, by_attribute: bool) -> str:
    """One step of a path as the user would write it. Empty for one that they would leave out."""
    is_array_box = count == 1 and hasattr(type(container), "__jax_array__")  # An `nnx.Param`.
    if is_array_box or (count == 1 and re.fullmatch(r"\.__\w+__", step)):
        return ""
    key = re.fullmatch(r"\['([^\W\d]\w*)'\]", step) if by_attribute else None
    return f".{key[1]}" if key else step


def _attributes(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: peek(value, field.name) for field in dataclasses.fields(value)}
    return dict(peek(value, "__dict__", {}))


def named_arguments(call: Invocation) -> Iterator[tuple[str, Any, bool]]:
    """Each argument's name, value and whether it is static, in the order that JAX flattens them."""
    names, rest = _parameter_names(call.function)
    static = {
        number % len(call.args)
        for number in call.static_numbers
        if -len(call.args) <= number < len(call.args)
    }
    for index, value in enumerate(call.args):
        name = names[index] if index < len(names) else f"{rest}[{index - len(names)}]"
        yield name, value, index in static
    for name in sorted(call.kwargs):
        yield name, call.kwargs[name], name in call.static_names


def _parameter_names(function: Any) -> tuple[list[str], str]:
    parameters = parameters_of(function) or []
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    rest = next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "args")
    return names, rest if names else "args"  # A bare `*name` is a wrapper's word, not the user's.


def describe_static(value: Any) -> str:
    try:
        text = repr(value)
    except Exception:  # The user's `__repr__` may need state that is not there yet.
        text = object.__repr__(value)
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", text).split()) if "\n" in text else text
    return text if len(text) <= _MAX_REPR else text[: _MAX_REPR - 1] + "…"
