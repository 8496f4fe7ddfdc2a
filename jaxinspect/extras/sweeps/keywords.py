"""Hands keyword arguments to the functions whose signatures ask for them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have none.
        return []


def named_by(function: Callable[..., Any], given: int = 0) -> dict[str, inspect.Parameter]:
    """The parameters that a keyword can fill, after `given` positional arguments."""
    return {
        x.name: x
        for position, x in enumerate(_parameters(function))
        if x.kind is x.KEYWORD_ONLY or (x.kind is x.POSITIONAL_OR_KEYWORD and position >= given)
    }


class Keywords:
    """Each goes to every taker that names it. One that none names goes to those with `**kwargs`.

    `takers` are functions, each with how many positional arguments it will be given.
    """

    def __init__(
        self, given: Mapping[str, Any], takers: list[tuple[Callable[..., Any], int]]
    ) -> None:
        self._given = given
        self.named = {name for taker in takers for name in named_by(*taker)}
        self._unnamed = {name: x for name, x in given.items() if name not in self.named}
        is_open = any(_takes_any(function) for function, _ in takers)
        self.unused = [] if is_open else list(self._unnamed)

    def of(self, function: Callable[..., Any], given: int = 0) -> dict[str, Any]:
        named = {x: self._given[x] for x in named_by(function, given) if x in self._given}
        return named | (self._unnamed if _takes_any(function) else {})


def _takes_any(function: Callable[..., Any]) -> bool:
    return any(x.kind is x.VAR_KEYWORD for x in _parameters(function))
