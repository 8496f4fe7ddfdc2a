"""`pure_callback`: calls host Python from a traced program."""

import functools
import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from ..._jax import shims
from ...hooks import active_traces, callbacks, events
from ...hooks.callbacks import callback_ran
from ...jaxpr.host_callbacks import DeclaredCallback, identity_of
from ...jaxpr.jaxprs import is_x64
from ...pysource.functions import name_of
from ...pysource.sites import at_user
from .operands import ArgsAndKwargs, box, layout_of, unbox
from .result_types import MismatchError, canonical, conform, declared_type, describe
from .trace_storage import is_tracing

AnyCallable = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=AnyCallable)


class HostCall(DeclaredCallback):
    """The callable handed to `jax.pure_callback`. Equal ones share an entry in JAX's caches."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        call: ArgsAndKwargs,
        types: Any,
        rules: dict[str, str],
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


class PureCallback:
    """A host function with a declared result type and optional VJP rules."""

    def __init__(self, function: AnyCallable, result_type: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, name_of(function)
        self._result_type = declared_type(function, self._name, result_type)
        self._rules: dict[str, AnyCallable] = {}

    def fwd(self, rule: RuleT) -> RuleT:
        """Set the forward rule. It takes the arguments, and returns `(result, residuals)`."""
        return self._set_rule("fwd", rule)

    def bwd(self, rule: RuleT) -> RuleT:
        """Set the backward rule: from `(residuals, cotangent)` to one cotangent per argument."""
        return self._set_rule("bwd", rule)

    def _set_rule(self, which: str, rule: RuleT) -> RuleT:
        if not callable(rule):
            raise TypeError(
                f"{at_user()}{self._name}.{which} got {rule!r:.80}. Pass a function, or use "
                f"@{self._name}.{which} as a decorator."
            )
        self._rules[which] = rule
        return rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            if active_traces.current() is None:
                return self._function(*args, **kwargs)
            return self._call_watched(args, kwargs)  # Outside jit, rules run on plain arrays.
        if len(self._rules) == 1:
            has, lacks = ("fwd", "bwd") if "fwd" in self._rules else ("bwd", "fwd")
            raise TypeError(
                f"{at_user()}pure_callback({self._name}) has a .{has} rule, "
                f"{name_of(self._rules[has])}, but no .{lacks} rule. A gradient needs both: add "
                f"@{self._name}.{lacks}."
            )
        if self._rules:
            types = canonical(self._result_type)
            return with_rules(self._bind, self._function, types, (args, kwargs), **self._rules)
        remedy = (
            f"pure_callback({self._name}) has no gradient, and one was asked for. Give it rules "
            f"with @{self._name}.fwd and @{self._name}.bwd, or pass its arguments through "
            "jax.lax.stop_gradient."
        )
        return without_gradient(self._bind, self._name, box((args, kwargs)), remedy)

    def _host_call(self, call: ArgsAndKwargs, types: Any) -> HostCall:
        rules = {which: name_of(rule) for which, rule in sorted(self._rules.items(), reverse=True)}
        return HostCall(self._function, self._name, call, types, rules)

    def _bind(self, call: ArgsAndKwargs) -> Any:
        types = canonical(self._result_type)
        flat_types, structure = jax.tree.flatten(types)
        host, leaves = self._host_call(call, types), jax.tree.leaves(call)
        results = jax.pure_callback(host, flat_types, *leaves, vmap_method="sequential")
        return jax.tree.unflatten(structure, results)

    def _call_watched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the function eagerly, and report the call to the recorder."""
        start = time.perf_counter()
        try:
            result = self._function(*args, **kwargs)
        except Exception as error:
            events.guarded(self._report, (args, kwargs), time.perf_counter() - start, error)
            raise
        events.guarded(self._report, (args, kwargs), time.perf_counter() - start, result)
        return result

    def _report(self, call: ArgsAndKwargs, seconds: float, outcome: Any) -> None:
        call, types = box(call), canonical(self._result_type)
        params, leaves = {"callback": self._host_call(call, types)}, jax.tree.leaves(call)
        callbacks.announce("pure_callback", leaves, params, jax.tree.leaves(types))
        outcome = outcome if isinstance(outcome, Exception) else jax.tree.leaves(outcome)
        callback_ran.emit("pure_callback", params, seconds, leaves, outcome)

    def __get__(self, instance: Any, _owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<pure_callback {self._name}{''.join(f', .{which}' for which in self._rules)}>"


@overload
def pure_callback(fn: AnyCallable, result_type: Any = None) -> PureCallback: ...
@overload
def pure_callback(
    fn: None = None, result_type: Any = None
) -> Callable[[AnyCallable], PureCallback]: ...
def pure_callback(fn: AnyCallable | None = None, result_type: Any = None) -> Any:
    """Call a host function, such as one written in NumPy, from inside `jit`, `vmap` or `scan`.

        @jaxinspect.pure_callback
        def bessel(x) -> float:
            return scipy.special.j0(x)

    `result_type`, or else the return annotation, is a scalar type, a `jax.ShapeDtypeStruct` or a
    pytree of them. `.fwd` and `.bwd` give it a gradient, as with `jax.custom_vjp`. The function
    must be pure: JAX may drop or repeat a call. Outside a trace this is a plain call.
    """
    if fn is None:
        return functools.partial(pure_callback, result_type=result_type)
    if not callable(fn) or fn in (float, int, bool, complex):
        raise TypeError(
            f"{at_user()}pure_callback got {fn!r:.80} as its function. Pass a function first, or "
            "name the type by keyword: @pure_callback(result_type=...)."
        )
    return PureCallback(fn, result_type)


def without_gradient(work: AnyCallable, name: str, operand: Any, problem: str) -> Any:
    """Return `work(operand)`, wrapped so that differentiating it raises `problem`."""
    at = at_user()  # Under jit, the rule runs after the user's line has returned.

    def raise_error(*_: Any) -> Any:
        raise TypeError(at + problem)

    guarded = jax.custom_jvp(_named(name, lambda operand: work(operand)))
    guarded.defjvp(raise_error)
    return guarded(operand)


def with_rules(
    bind: AnyCallable,
    function: AnyCallable,
    result_type: Any,
    call: ArgsAndKwargs,
    fwd: AnyCallable,
    bwd: AnyCallable,
) -> Any:
    """Return `bind(call)` under a `custom_vjp`. The rules cover the positional arguments."""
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

    def error_for(rule: AnyCallable, problem: str, remedy: str) -> TypeError:
        which = "fwd" if rule is fwd else "bwd"
        return TypeError(f"{at}{name_of(rule)}, the .{which} rule of {name}, {problem}. {remedy}")

    @functools.wraps(fwd, assigned=("__name__",), updated=())
    def forward(*operands: Any) -> Any:
        args, kwargs = unbox(operands[:-1]), unbox(operands[-1])
        pair = fwd(*args, **kwargs)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise error_for(fwd, f"returned {describe(pair)}", "Return (result, residuals).")
        try:
            return _conformed(result_type, pair[0]), box(pair[1])
        except MismatchError as error:
            problem = f"returned the wrong `result{error.path}`: {error}"
            raise error_for(fwd, problem, f"Return what {name} does, then the residuals.") from None

    @functools.wraps(bwd, assigned=("__name__",), updated=())
    def backward(residuals: Any, cotangent: Any) -> Any:
        found = bwd(unbox(jax.tree.map(shims.unwrapped_literal, residuals)), cotangent)
        remedy = f"Return a tuple with a cotangent, or None, for each argument of {name}."
        if len(types) == 1 and not isinstance(found, tuple):
            found = (found,)
        if not isinstance(found, tuple | list) or not 0 <= len(found) - len(types) <= defaulted:
            problem = f"returned {describe(found)}, not a tuple of length {len(types)}"
            raise error_for(bwd, problem, remedy)
        cotangents = []
        for index, (expected, part) in enumerate(zip(types, found, strict=False)):
            try:
                cotangents.append(_cotangent(expected, part))
            except MismatchError as error:
                problem = f"returned the wrong `result[{index}]{error.path}`: {error}"
                raise error_for(bwd, problem, remedy) from None
        return (*cotangents, None)

    # JAX would read the signature of a rule through `__wrapped__`, and ours take other arguments.
    forward.__signature__ = inspect.signature(lambda *args: None)  # type: ignore[attr-defined]
    differentiable = jax.custom_vjp(_named(name, lambda *parts: bind((parts[:-1], parts[-1]))))
    differentiable.defvjp(forward, backward)
    return differentiable(*args, kwargs)


def _named(name: str, function: AnyCallable) -> AnyCallable:
    function.__name__ = name
    return function


def _by_position(function: AnyCallable, call: ArgsAndKwargs) -> tuple[ArgsAndKwargs, int]:
    """Rewrite `f(x=1)` as `f(1)`. Also return how many defaults the call left out."""
    with suppress(ValueError):  # Many functions written in C have no signature.
        bound = inspect.signature(function).bind(*call[0], **call[1])
        args, kwargs = bound.args, bound.kwargs
        bound.apply_defaults()
        return (args, kwargs), len(bound.args) - len(args)
    return call, 0


def _conformed(types: Any, value: Any) -> Any:
    """Convert `value` to arrays of `types`, or raise `MismatchError`."""
    leaves = conform(types, value, is_x64())
    return jax.tree.unflatten(jax.tree.structure(types), map(jnp.asarray, leaves))


def _cotangent(expected: Any, found: Any) -> Any:
    """Check one cotangent against its argument's type. A non-float argument gets None."""
    is_inexact = [jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(expected)]
    if found is None or not any(is_inexact):
        return None
    is_whole = len(jax.tree.leaves(found, lambda x: x is None)) == len(jax.tree.leaves(found))
    return _conformed(expected, found) if all(is_inexact) and is_whole else found
