"""Finds the user's function under the wrappers of JAX and of libraries."""

import functools
import inspect
import sys
import weakref
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType
from typing import Any

from .._jax import frames, linear_util, shims
from .frames import Owner, is_jax, locals_of, outward, owner_of
from .peeking import MAX_WRAPPERS, peek


@dataclass
class Invocation:
    """A function with the arguments that it was given. It must not outlive the call."""

    function: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    static_numbers: tuple[int, ...] = ()
    static_names: tuple[str, ...] = ()


def layers_of(function: Any) -> list[Any]:
    """`function`, what it wraps, and so on, down to the user's function if there is one."""
    layers = [function]
    while len(layers) < MAX_WRAPPERS and (inner := _unwrap_once(layers[-1])) is not None:
        layers.append(inner)
    return layers


def _unwrap_once(function: Any) -> Any | None:
    if type(function) is FunctionType and not function.__dict__:  # The commonest, so it is first.
        return _closed_over_by_jax(function)
    if isinstance(function, linear_util.WrappedFun):
        return function.f
    if isinstance(function, functools.partial):
        return function.func
    if isinstance(function, weakref.ref):
        return function()
    if inspect.ismethod(function):
        is_flattened = isinstance(function.__self__, linear_util.WrappedFun)
        return function.__self__ if is_flattened else function.__func__
    if (wrapped := peek(function, "__wrapped__")) is not None:
        return wrapped
    if inspect.isfunction(function):
        return _closed_over_by_jax(function)
    call = inspect.getattr_static(type(function), "__call__", None)
    return call if inspect.isfunction(call) else None


def _closed_over_by_jax(function: FunctionType) -> Any | None:
    is_jax_own = owner_of(function.__code__.co_filename) is Owner.JAX
    return _callable_among(closure_of(function)) if is_jax_own else None


def _callable_among(variables: dict[str, Any]) -> Any | None:
    candidates = (variables.get(name) for name in frames.WRAPPED_VARIABLES)
    return next(
        (x for x in candidates if callable(x) or isinstance(x, linear_util.WrappedFun)), None
    )


def closure_of(function: Any) -> dict[str, Any]:
    """The variables that a function closes over."""
    variables = {}
    if inspect.isfunction(function):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                variables[name] = cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
    return variables


def code_of(function: Any) -> CodeType | None:
    code = peek(layers_of(function)[-1], "__code__")
    return code if isinstance(code, CodeType) else None


def owner_of_function(function: Any) -> Owner:
    code = code_of(function)
    return Owner.LIBRARY if code is None else owner_of(code.co_filename)


def name_of(function: Any) -> str:
    """What the user calls it: a function's name, or the class of a callable object."""
    layers = layers_of(function)
    name = peek(layers[-1], "__name__")
    if name != "__call__" and isinstance(name, str):
        return name
    holders = [layer.__self__ if inspect.ismethod(layer) else layer for layer in layers]
    instances = [x for x in holders if not inspect.isfunction(x)]
    if instances:
        return type(instances[-1]).__name__
    return (
        layers[-1].__qualname__.rpartition("<locals>.")[2].removesuffix(".__call__") or "function"
    )


def is_called_by_user(frame: FrameType) -> bool:
    """Whether the user's code called the JAX entry point that runs in `frame`."""
    for caller in outward(frame.f_back):
        if not is_jax(caller):
            return owner_of(caller.f_code.co_filename) is Owner.USER
        if caller.f_code.co_name not in frames.THIN_WRAPPERS:
            return False
    return False


def is_jitted_by_jax(function: Any) -> bool:
    """Whether this is the Python body of a `jnp` function, rather than something a user jitted."""
    module = sys.modules.get(peek(function, "__module__", ""))
    exported = getattr(module, peek(function, "__name__", ""), None)
    if exported is function or len(layers_of(function)) > 1:
        return peek(exported, shims.JIT_FUNCTION) is function
    return True


def library_invocation(frame: FrameType) -> tuple[Invocation, bool] | None:
    """The call of a library's own transformation, such as `eqx.filter_jit`, that led to `frame`.

    Libraries flatten the user's arguments before JAX sees them. Their wrapper's frame still has
    them as they were. The flag says whether the user's code made that call.
    """
    first = next((x for x in outward(frame) if not is_jax(x)), None)
    if first is None or owner_of(first.f_code.co_filename) is not Owner.LIBRARY:
        return None
    for caller in outward(first):
        if caller.f_code.co_filename != first.f_code.co_filename:
            break
        variables = locals_of(caller) if caller.f_code.co_flags & inspect.CO_VARARGS else {}
        function = peek(variables.get("self"), "__wrapped__")
        function = _callable_among(variables) if function is None else function
        args = variables.get("args")
        if isinstance(args, list) and "x" in variables:  # Equinox has split off the first.
            args = (variables["x"], *args)
        if function is not None and isinstance(args, tuple):
            return Invocation(function, args, dict(variables.get("kwargs") or {})), _reaches_user(
                caller
            )
    return None


def _reaches_user(frame: FrameType) -> bool:
    """Whether only the same library's wrappers lie between `frame` and the user's code."""
    for caller in outward(frame.f_back):
        if owner_of(caller.f_code.co_filename) is not Owner.LIBRARY:
            return owner_of(caller.f_code.co_filename) is Owner.USER
        if caller.f_code.co_name != "__call__":
            return False
    return False
