"""Looking inside tracers: their values, variables and tracebacks."""

import weakref
from collections.abc import Container, Iterator
from typing import Any

import jax
from jax.interpreters.ad import JVPTracer

from .._jax import ad, shims
from ..jaxpr.jaxprs import Var

finished: weakref.WeakSet[Any] = weakref.WeakSet()
"""The traces that ended well. JAX marks only some kinds of them as invalid."""


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def unwrapped(value: Any) -> Iterator[Any]:
    """`value`, the value that it differentiates or batches, and so on."""
    yield value
    while isinstance(value, jax.core.Tracer):
        value = getattr(value, "primal" if hasattr(type(value), "primal") else "val", None)
        yield value


def primal_of(value: Any, trace_ids: Container[int]) -> Any | None:
    """The primal of a tracer of a differentiating trace with such an `id`. Else None."""
    is_differentiated = isinstance(value, (ad.LinearizeTracer, JVPTracer))
    return value.primal if is_differentiated and id(shims.trace_of(value)) in trace_ids else None


def variable_of(value: Any) -> Var | None:
    """What a tracer stands for in the jaxpr that is being built, if one is."""
    return next((x for x in unwrapped(value) if isinstance(x, Var)), None)


def has_escaped(value: Any) -> bool:
    """Whether this is a tracer of a trace that a recording saw end."""
    return isinstance(value, jax.core.Tracer) and shims.trace_of(value) in finished


def traceback_of(tracer: Any) -> Any:
    """The traceback of the operation that made it, where JAX has kept one."""
    infos = map(shims.source_info_of, unwrapped(tracer))
    return next((info.traceback for info in infos if info), None)


def traced_function_of(tracer: Any) -> tuple[str, str] | None:
    """The transformation and the function that a tracer of a jaxpr belongs to."""
    info = shims.debug_info_of_tracer(tracer)
    return info and (info.traced_for, info.func_name)
