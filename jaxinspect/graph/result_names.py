"""Names a jaxpr's results as the user would, where JAX's paths are into a library's wrapper."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..model import Tensor
from ..model.paths import Steps, steps_of
from ..pysource.functions import Invocation
from ..pysource.peeking import peek
from .arguments import Arguments

# Where each wrapper of `nnx.jit` and `eqx.filter_jit` puts the function's own result. The rest
# is the state of the arguments, which NNX updates in place, or the wrapper's own bookkeeping.
_POSITIONS = {
    "JitFn": "[2]",
    "SimpleJitFn": "[0]",
    "SimpleJitPartialFn": "[0]",
    "fun_wrapped": "[1]",
}
# The steps from a variable in an `nnx.State` to its array, bare and as `nnx.jit` packs it.
_VARIABLES = (".value",), (".states", "[0]", "[0]")


class ResultNames:
    """Renames the results of one call. It keeps no arrays, so it may outlive the call."""

    def __init__(
        self, arguments: Arguments, repacked: Invocation | None, structure: Callable[[], Any] | None
    ) -> None:
        """`repacked` is the call as a library's wrapper passed it to `jax.jit`.

        `structure` gives the tree of results that the jitted function returns as bare leaves.
        """
        self._structure = structure
        self._types = {path: str(tensor) for path, tensor in arguments.tensors.items()}
        self._suffixes = {
            steps_of(jax_path)[1:]: steps_of(path)[1:]
            for path, jax_path in arguments.jax_paths.items()
        }
        self._attributes = {steps_of(path)[1:] for path in arguments.jax_paths}
        self._position = repacked and _POSITIONS.get(_wrapper_name(repacked.function))
        self._by_argument: dict[Steps, list[str]] = {}
        if repacked and self._position == "[2]":  # It returns `(args, kwargs, result)`.
            for part, items in enumerate([enumerate(repacked.args), repacked.kwargs.items()]):
                for key, value in items:
                    paths = arguments.paths_of(jax.tree.leaves(value))
                    self._by_argument[f"[{part}]", f"[{key!r}]"] = [*filter(None, paths)]

    def rename(self, jax_paths: Sequence[str], types: Sequence[Tensor]) -> list[str]:
        """The user's path for each result. Updated state takes its argument's, bookkeeping none."""
        if self._structure:
            leaves = jax.tree.leaves_with_path(self._structure().unflatten(range(len(jax_paths))))
            jax_paths = [f"result{jax.tree_util.keystr(path)}" for path, _ in leaves]
        names = [""] * len(jax_paths)
        state: dict[Steps, list[int]] = defaultdict(list)
        for index, path in enumerate(jax_paths):
            steps = steps_of(path)[1:]
            if not self._position:
                names[index] = self._result(steps) if self._suffixes and path else path
            elif steps[:1] == (self._position,):
                names[index] = self._result(steps[1:])
            elif len(steps) > 1:
                state[steps[:2]].append(index)
        for place, indices in state.items():
            paths = self._by_argument.get(place, list(self._types))
            wanted = [str(types[index]) for index in indices]
            first, last = self._match(wanted, paths), self._match(wanted[::-1], paths[::-1])
            for index, one, other in zip(indices, first, reversed(last), strict=True):
                names[index] = one if one and one == other else f"updated_state[{index}]"
        return names

    def _match(self, wanted: Sequence[str], paths: Sequence[str]) -> list[str]:
        """The earliest paths, in order, that have the wanted types. All empty if one is missing."""
        rest = iter(paths)
        found = [next((x for x in rest if self._types[x] == text), "") for text in wanted]
        return found if all(found) else [""] * len(found)

    def _result(self, steps: Steps) -> str:
        """A model that is returned is spelled like the one that came in."""
        for start in range(len(steps)):
            if (suffix := self._suffixes.get(steps[start:])) is not None:
                return "".join(("result", *steps[:start], *suffix))
        for box in (x for x in _VARIABLES if steps[-len(x) :] == x):  # As in a model's gradient.
            spelled = tuple(re.sub(r"^\['(\w+)'\]$", r".\1", x) for x in steps[: -len(box)])
            for start in range(len(spelled)):
                if spelled[start:] in self._attributes:
                    return "".join(("result", *steps[:start], *spelled[start:]))
        return "".join(("result", *steps))


def _wrapper_name(function: object) -> str:
    code = peek(function, "__code__")
    return str(code.co_name) if code else type(function).__name__
