"""Gives a callback the user's derivative rules, or an error that asks for them."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp

from ...jaxpr.jaxprs import is_x64
from ...pysource.functions import name_of
from ...pysource.sites import at_user
from .operands import Call, box, unbox
from .result_types import MismatchError, conform, describe

Function = Callable[..., Any]


def without_gradient(work: Function, name: str, operand: Any, problem: str) -> Any:
    """`work(operand)`, which raises `problem` if JAX differentiates it."""
    at = at_user()  # Under jit, the rule runs after the user's line has returned.

    def refuse(*_: Any) -> Any:
        raise TypeError(at + problem)

    guarded = jax.custom_jvp(_named(name, lambda operand: work(operand)))
    guarded.defjvp(refuse)
    return guarded(operand)


def with_rules(
    bind: Function, function: Function, result_type: Any, call: Call, fwd: Function, bwd: Function
) -> Any:
    """`bind(call)`, differentiated by the rules. They speak of the positional arguments."""
    name, at = name_of(function), at_user()
    call, defaulted = _by_position(function, call)
    args, kwargs = box(call)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(kwargs)):
        problem = (
            f"pure_callback({name}) has no gradient for the keyword {', '.join(kwargs)}. "
            "Pass that by position, or pass it through jax.lax.stop_gradient."
        )
        kwargs = without_gradient(lambda same: same, "keywords", kwargs, problem)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jax.typeof(x).dtype), args)

    def refuse(rule: Function, problem: str, remedy: str) -> TypeError:
        which = "fwd" if rule is fwd else "bwd"
        return TypeError(f"{at}{name_of(rule)}, the .{which} rule of {name}, {problem}. {remedy}")

    @functools.wraps(fwd, assigned=("__name__",), updated=())
    def forward(*operands: Any) -> Any:
        args, kwargs = unbox(operands[:-1]), unbox(operands[-1])
        pair = fwd(*args, **kwargs)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise refuse(fwd, f"returned {describe(pair)}", "Return (result, residuals).")
        try:
            return _conformed(result_type, pair[0]), box(pair[1])
        except MismatchError as error:
            problem = f"returned the wrong `result{error.path}`: {error}"
            raise refuse(fwd, problem, f"Return what {name} does, then the residuals.") from None

    @functools.wraps(bwd, assigned=("__name__",), updated=())
    def backward(residuals: Any, cotangent: Any) -> Any:
        found = bwd(unbox(residuals), cotangent)
        remedy = f"Return a tuple with a cotangent, or None, for each argument of {name}."
        if len(types) == 1 and not isinstance(found, tuple):
            found = (found,)
        if not isinstance(found, tuple | list) or not 0 <= len(found) - len(types) <= defaulted:
            problem = f"returned {describe(found)}, not a tuple of length {len(types)}"
            raise refuse(bwd, problem, remedy)
        cotangents = []
        for index, (expected, part) in enumerate(zip(types, found, strict=False)):
            try:
                cotangents.append(_cotangent(expected, part))
            except MismatchError as error:
                problem = f"returned the wrong `result[{index}]{error.path}`: {error}"
                raise refuse(bwd, problem, remedy) from None
        return (*cotangents, None)

    # JAX would read the signature of a rule through `__wrapped__`, and ours take other arguments.
    forward.__signature__ = inspect.signature(lambda *args: None)  # type: ignore[attr-defined]
    differentiable = jax.custom_vjp(_named(name, lambda *parts: bind((parts[:-1], parts[-1]))))
    differentiable.defvjp(forward, backward)
    return differentiable(*args, kwargs)


def _named(name: str, function: Function) -> Function:
    function.__name__ = name
    return function


def _by_position(function: Function, call: Call) -> tuple[Call, int]:
    """The call with `f(x=1)` written as `f(1)`, and how many arguments it left out."""
    with suppress(ValueError):  # Many functions written in C have no signature.
        bound = inspect.signature(function).bind(*call[0], **call[1])
        args, kwargs = bound.args, bound.kwargs
        bound.apply_defaults()
        return (args, kwargs), len(bound.args) - len(args)
    return call, 0


def _conformed(types: Any, value: Any) -> Any:
    leaves = conform(types, value, is_x64())
    return jax.tree.unflatten(jax.tree.structure(types), map(jnp.asarray, leaves))


def _cotangent(expected: Any, found: Any) -> Any:
    """What has no derivative, such as an integer or a string, takes None whatever was given."""
    is_inexact = [jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(expected)]
    if found is None or not any(is_inexact):
        return None
    is_whole = len(jax.tree.leaves(found, lambda x: x is None)) == len(jax.tree.leaves(found))
    return _conformed(expected, found) if all(is_inexact) and is_whole else found
