"""`pure_callback`: calls host Python from a traced program."""

import functools
import time
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, overload

import jax

from ...hooks import callbacks, hub, scopes
from ...pysource.functions import name_of
from ...pysource.sites import at_user
from .gradients import with_rules, without_gradient
from .host_call import HostCall
from .operands import Call, box
from .result_types import canonical, declared_type
from .trace_storage import is_tracing

Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)


class PureCallback:
    """A host function with a result type, and perhaps a gradient."""

    def __init__(self, function: Function, result_type: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, name_of(function)
        self._result_type = declared_type(function, self._name, result_type)
        self._rules: dict[str, Function] = {}

    def fwd(self, rule: Rule) -> Rule:
        """Set the forward rule. It takes the arguments, and returns `(result, residuals)`."""
        return self._set_rule("fwd", rule)

    def bwd(self, rule: Rule) -> Rule:
        """Set the backward rule: from `(residuals, cotangent)` to one cotangent per argument."""
        return self._set_rule("bwd", rule)

    def _set_rule(self, which: str, rule: Rule) -> Rule:
        if not callable(rule):
            raise TypeError(
                f"{at_user()}{self._name}.{which} got {rule!r:.80}. Pass a function, or use "
                f"@{self._name}.{which} as a decorator."
            )
        self._rules[which] = rule
        return rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            if scopes.current() is None:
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

    def _host_call(self, call: Call, types: Any) -> HostCall:
        rules = {which: name_of(rule) for which, rule in sorted(self._rules.items(), reverse=True)}
        return HostCall(self._function, self._name, call, types, rules)

    def _bind(self, call: Call) -> Any:
        types = canonical(self._result_type)
        flat_types, structure = jax.tree.flatten(types)
        host, leaves = self._host_call(call, types), jax.tree.leaves(call)
        results = jax.pure_callback(host, flat_types, *leaves, vmap_method="sequential")
        return jax.tree.unflatten(structure, results)

    def _call_watched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = time.perf_counter()
        try:
            result = self._function(*args, **kwargs)
        except Exception as error:
            hub.guarded(self._report, (args, kwargs), time.perf_counter() - start, error)
            raise
        hub.guarded(self._report, (args, kwargs), time.perf_counter() - start, result)
        return result

    def _report(self, call: Call, seconds: float, outcome: Any) -> None:
        call, types = box(call), canonical(self._result_type)
        params, leaves = {"callback": self._host_call(call, types)}, jax.tree.leaves(call)
        callbacks.announce("pure_callback", leaves, params, jax.tree.leaves(types))
        outcome = outcome if isinstance(outcome, Exception) else jax.tree.leaves(outcome)
        hub.emit("callback_ran", "pure_callback", params, seconds, leaves, outcome)

    def __get__(self, instance: Any, _owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<pure_callback {self._name}{''.join(f', .{which}' for which in self._rules)}>"


@overload
def pure_callback(fn: Function, result_type: Any = None) -> PureCallback: ...
@overload
def pure_callback(
    fn: None = None, result_type: Any = None
) -> Callable[[Function], PureCallback]: ...
def pure_callback(fn: Function | None = None, result_type: Any = None) -> Any:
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
