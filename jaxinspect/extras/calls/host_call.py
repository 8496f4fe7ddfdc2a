"""What a compiled program calls to reach a `pure_callback` function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ...jaxpr.host_callbacks import Declared, identity_of
from ...jaxpr.jaxprs import is_x64
from ...pysource.sites import at_user
from .operands import Call, layout_of, unbox
from .result_types import MismatchError, conform


class HostCall(Declared):
    """One function with one signature. Equal ones share an entry in JAX's caches."""

    def __init__(
        self, function: Callable[..., Any], name: str, call: Call, types: Any, rules: dict[str, str]
    ) -> None:
        super().__init__(function, name, layout_of(function, call, types), rules)
        self._types = types
        # XLA's threads see neither the user's frames nor the configuration of the user's thread.
        self._at, self._is_x64 = at_user(), is_x64()
        leaves, results = jax.tree.flatten(types)
        self._key = identity_of(function), self.layout.structure, results, (*leaves,), self._is_x64

    def __call__(self, *leaves: Any) -> list[Any]:
        # NumPy arrays, so that plain arithmetic does not go back into JAX from XLA's own thread.
        call = self.layout.structure.unflatten(map(np.asarray, leaves))
        args, kwargs = unbox(call) if self.layout.static else call
        result = self.function(*args, **kwargs)
        try:
            return conform(self._types, result, self._is_x64)
        except MismatchError as error:
            raise TypeError(
                f"{self._at}pure_callback({self.name}) returned the wrong `result{error.path}`: "
                f"{error}. Change what {self.name} returns, or its result type."
            ) from None

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostCall) and self._key == other._key
