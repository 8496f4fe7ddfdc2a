"""What a call's callbacks returned, as tables that the script looks its results up in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..execute.runs import Run
from ..jaxpr.bodies import walk
from ..jaxpr.host_callbacks import callback_of
from ..jaxpr.jaxprs import Equation
from .standalone import NotPortableError, Standalone


@dataclass
class CallbackTable:
    """The distinct calls of one callback."""

    name: str
    calls: dict[bytes, tuple[list[Any], list[Any]]] = field(default_factory=dict)
    """The arguments and the results, by the arguments' bytes."""

    def arrays(self) -> dict[str, Any]:
        """Each argument and result, stacked over the calls. One call needs no arguments."""
        arguments, results = (
            [*zip(*x, strict=True)] for x in zip(*self.calls.values(), strict=True)
        )
        parts = {"arguments": arguments if len(self.calls) > 1 else [], "results": results}
        return {
            f"{self.name}.{part}[{index}]": np.stack(column)
            for part, columns in parts.items()
            for index, column in enumerate(columns)
        }

    def look_up(self, inputs: dict[str, Any], operands: Sequence[Any], count: int) -> list[Any]:
        """The results of the nearest call: on other hardware, the operands differ by rounding."""
        row: Any = 0
        if len(self.calls) > 1:
            known = (inputs[f"{self.name}.arguments[{i}]"] for i in range(len(operands)))
            row = jnp.argmin(sum(map(_distances, known, operands)))
        return [inputs[f"{self.name}.results[{i}]"][row] for i in range(count)]


def _distances(known: Any, operand: Any) -> Any:
    if jnp.issubdtype(known.dtype, jnp.inexact):
        is_same = (known == operand) | (jnp.isnan(known) & jnp.isnan(operand))
        gaps = jnp.abs(known - operand) / (jnp.abs(known) + jnp.abs(operand))
        gaps = jnp.where(is_same, 0, jnp.nan_to_num(gaps, nan=1))
    else:
        gaps = known != operand
    return gaps.astype(jnp.float32).reshape(len(known), -1).sum(1)


class _CallbackCollector(Standalone):
    """Replays a call, and collects the arguments and results of its callbacks."""

    def __init__(self, run: Run) -> None:
        super().__init__({})
        self._run = run
        self.tables: dict[int, CallbackTable] = {}
        self.failure: Exception | None = None

    def results_of_callback(self, eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
        types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.outvars]
        answer = partial(self._answer, eqn, self.place(), types)
        return list(jax.pure_callback(answer, types, *operands, vmap_method="sequential"))

    def _answer(self, eqn: Equation, place: str, types: Sequence[Any], *operands: Any) -> list[Any]:
        arguments = [np.array(x) for x in operands]
        table = self.tables.setdefault(id(eqn), CallbackTable(f"callback_{len(self.tables)}"))
        key = b"".join(x.tobytes() for x in arguments)
        try:
            if key not in table.calls and self.failure is None:
                pairs = zip(self._results(eqn, place, operands), types, strict=True)
                results = [np.array(x, y.dtype).reshape(y.shape) for x, y in pairs]
                table.calls[key] = arguments, results
        except Exception as error:  # XLA would bury it in an error of its own.
            self.failure = error
        return [np.zeros(x.shape, x.dtype) for x in types] if self.failure else table.calls[key][1]

    def _results(self, eqn: Equation, place: str, operands: Sequence[Any]) -> Sequence[Any]:
        answers, host = self._run.answers, callback_of(eqn.primitive.name, eqn.params)
        assert host
        if answers and (results := answers(eqn, operands)) is not None:
            return results
        if self._run.log is None and eqn.primitive.name == "pure_callback":  # The call never ran.
            return list(eqn.params["callback"](*operands))
        raise NotPortableError(
            f"the callback `{host.name}`{place}, whose results were not recorded"
        )


def callback_tables(run: Run) -> dict[int, CallbackTable]:
    """A table for each callback that has results, by its equation's `id`. It replays the call."""
    equations = (path[-1] for path in walk(run.jaxpr))
    if not any(x.outvars and callback_of(x.primitive.name, x.params) for x in equations):
        return {}
    gatherer = _CallbackCollector(run)
    inputs = [jax.device_put(x, jax.local_devices()[0]) for x in run.inputs]
    jax.block_until_ready(jax.jit(partial(gatherer.evaluate, run.jaxpr))(*inputs))
    if gatherer.failure:
        raise gatherer.failure
    return gatherer.tables
