"""Lets JAX run the derivative rule of a repeated equation only a few times.

JAX caches the derivative of a jit, which makes that of a `jnp` function cheap. In a jaxpr those
jits have been inlined, so it would linearize each primitive again for every layer. Here what a
rule binds is traced once, and then bound again in the same order, which gives the same derivative.
Putting equal equations back in a jit does not: JAX 0.12 transposes an inlined jit as a whole.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from .._jax import config
from ..jaxpr.bodies import bodies_of
from ..jaxpr.jaxprs import Literal, aval_of, consts_of, open_jaxpr
from ..model.primitives import ELEMENTWISE
from . import events

_WORTH_TRACING = 8
"""To trace a rule costs about as much as this many uses of the trace save."""
_PLAIN = ELEMENTWISE | {
    *("broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze", "transpose"),
    *("concatenate", "conv_general_dilated", "dot_general", "reduce_max", "reduce_sum", "split"),
}
"""Primitives whose rules depend only on types and parameters, and do nothing but bind others."""


class _Memo:
    def __init__(self) -> None:
        self.counts = Counter[Hashable]()
        self.rules: dict[Hashable, _Rule | None] = {}


_memo = ContextVar[_Memo | None]("jaxinspect_repeated_rules", default=None)


@contextmanager
def rules_reused() -> Iterator[None]:
    """Reuse rules on this thread, if `Feature.REPEATED_RULES` is installed."""
    token = _memo.set(_Memo())
    try:
        yield
    finally:
        _memo.reset(token)


def wrap_linearize_rule(original: Callable[..., Any]) -> Callable[..., Any]:
    def linearize(primitive: Any, /, *args: Any, **params: Any) -> Any:
        rule, memo = partial(original, primitive, **params), _memo.get()
        if memo is None or primitive.name not in _PLAIN:
            return rule(*args)
        try:  # Parameters can be equal and yet print differently, as 1 and np.int64(1) do.
            operation = primitive, repr(params), *params.values()
            key = operation, config.trace_context(), *_types_of(args)
            memo.counts[key] = count = memo.counts[key] + 1
        except TypeError:  # An operand is an array, or a parameter cannot be hashed.
            return rule(*args)
        if count == _WORTH_TRACING:
            memo.rules[key] = _Rule(forward) if _is_exact(forward := _Traced(rule, args)) else None
        return (memo.rules.get(key) or rule)(*args)

    return linearize


def _types_of(args: tuple[Any, ...]) -> Iterator[object]:
    """What a rule can tell of its arguments. For one, 0.0 is not -0.0."""
    for leaf in jax.tree.leaves(args):
        if _is_tracer(leaf):
            yield leaf.aval
        elif type(leaf) is not bool and _is_scalar(leaf):
            yield type(leaf), aval_of(leaf), np.asarray(leaf).tobytes()
        else:
            yield leaf


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_array(value: Any) -> bool:
    return isinstance(value, int | float | complex) or hasattr(value, "shape")


def _is_scalar(value: Any) -> bool:
    """Whether JAX writes it into an equation. Any other array is a constant, known by its `id`."""
    return _is_array(value) and not np.ndim(value) and not isinstance(value, jax.Array)


class _Traced:
    """What a function binds. Leaves of its arguments and results that do not vary are kept."""

    def __init__(
        self, function: Callable[..., Any], args: Any, varies: Callable[[Any], bool] = _is_tracer
    ) -> None:
        leaves = jax.tree.leaves(args)
        self._varying = [index for index, leaf in enumerate(leaves) if varies(leaf)]

        def flat_function(*inputs: Any) -> list[Any]:
            given = dict(zip(self._varying, inputs, strict=True))
            filled = [given.get(index, leaf) for index, leaf in enumerate(leaves)]
            result = function(*jax.tree.unflatten(jax.tree.structure(args), filled))
            results, self._tree = jax.tree.flatten(result)
            self.results = [None if _is_tracer(x) else x for x in results]
            return [*filter(_is_tracer, results)]

        with events.unrecorded():
            self.jaxpr = jax.make_jaxpr(flat_function)(*[leaves[x] for x in self._varying])

    def __call__(self, args: Any) -> Any:
        leaves, closed = jax.tree.leaves(args), self.jaxpr
        jaxpr, inputs = cast(Any, open_jaxpr(closed)), [leaves[x] for x in self._varying]
        # Each equation gets the traceback of the one that is being differentiated now.
        made = iter(
            jax.core.eval_jaxpr(jaxpr, consts_of(closed), *inputs, propagate_source_info=False)
        )
        results = [next(made) if x is None else x for x in self.results]
        return jax.tree.unflatten(self._tree, results)


def _is_exact(rule: _Traced) -> bool:
    """False if the rule makes a constant, a jaxpr or a scope, which no two equations may share."""
    jaxpr = open_jaxpr(rule.jaxpr)
    return not (
        consts_of(rule.jaxpr)
        or any(isinstance(x, Literal) for x in jaxpr.outvars)
        or any(bodies_of(x) or x.source_info.name_stack.stack for x in jaxpr.eqns)
        or any(_is_array(x) and not _is_scalar(x) for x in rule.results)
    )


class _Rule:
    """Stands in for a rule, whose last result is a function that applies the linear map."""

    def __init__(self, forward: _Traced) -> None:
        self._forward = forward
        self._linear: _Traced | None = None

    def __call__(self, *args: Any) -> Any:
        *results, linear_map = self._forward(args)
        return *results, partial(self._apply, linear_map)

    def _apply(self, linear_map: Callable[..., Any], *args: Any) -> Any:
        self._linear = self._linear or _Traced(linear_map, args, _is_array)
        return self._linear(args)
