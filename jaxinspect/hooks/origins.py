"""Tells, from JAX's own frames, which transformation opens a trace, and of which function.

JAX also opens traces to rewrite jaxprs that it already has. No Python function of anyone else's
runs in those, so they have no origin.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any

import jax

from .._jax import frames, shims
from ..pysource.frames import Owner, is_jax, locals_of, outward, owner_of, starts_staging
from ..pysource.functions import (
    Invocation,
    closure_of,
    code_of,
    is_called_by_user,
    is_jitted_by_jax,
    layers_of,
    library_invocation,
    name_of,
    owner_of_function,
)
from ..pysource.peeking import peek

# An unrecognised trace for one of these is a rewrite. Any other is a kind of its own.
_ACCOUNTED_FOR = (
    "jit",
    "scan",
    "while",
    "fori",
    "cond",
    "switch",
    "checkpoint",
    "custom_",
    "shard_map",
)
_KINDS_OF_JIT = frames.KINDS_OF_JIT | {"_stage_subcall": "accelerate"}
_JIT_ENTRIES = frames.AHEAD_OF_TIME | {"_infer_params_hook", "post_hook"}
"""The last two are our own hooks."""


@dataclass
class Origin:
    """Why a function is being traced. It holds the arguments, so it must not outlive the call."""

    kind: str
    name: str
    is_users: bool
    function: Any
    """The object that JAX's caches are keyed on."""
    call: Invocation | None = None
    """The call in the user's terms, where the arguments are known."""
    jit_call: Invocation | None = None
    """The call as `jax.jit` received it. A library's wrapper or `pmap` makes it differ."""
    is_wrapped: bool = False
    """Whether a library's wrapper chose the options of the jit."""
    is_library_function: bool = False
    """Whether the function is a library's, such as a solver, even if the user called it."""
    result_structure: Callable[[], Any] | None = None
    """On JAX 0.8, `pmap` jits a function of leaves. This gives their tree, once traced."""


def of_staging(opener: FrameType, debug_info: Any) -> Origin | None:
    """The origin of a trace that builds a jaxpr of its own."""
    callers = _jax_callers(opener)
    names = [frame.f_code.co_name for frame in callers]
    if frames.INFER_PARAMS in names:
        frame = callers[names.index(frames.INFER_PARAMS)]
        found = locals_of(frame)
        call = jit_invocation(found["fun"], found["ji"], found["args"], found["kwargs"])
        return of_jit(call, frame)
    if any(name.startswith(frames.REWRITERS) for name in names):
        return None
    caller = next((name for name in names if name != frames.CACHE_WRAPPER), "")
    kind = frames.KINDS_INSIDE_BIND.get(caller)
    if kind == "shard_map":
        return _of_shard_map(opener, "fun")
    if kind is None and any(
        name.startswith((frames.BIND, frames.PROCESS_PRIMITIVE)) for name in names
    ):
        return None
    kind = kind or next(
        (frames.KINDS_BY_CALLER[x] for x in names if x in frames.KINDS_BY_CALLER), None
    )
    if kind is None and (debug_info.traced_for.startswith(_ACCOUNTED_FOR) or _is_rewriting(opener)):
        return None
    is_users = owner_of(debug_info.func_filename or __file__) is Owner.USER
    function = locals_of(opener)["fun"]
    if not is_users and kind and owner_of_function(function) is Owner.USER:  # As in `lax.map`.
        return Origin(kind, name_of(function), True, function)
    return Origin(kind or debug_info.traced_for, debug_info.func_name, is_users, function)


def _is_rewriting(opener: FrameType) -> bool:
    """Whether JAX is working on a jaxpr, however many traces of its own it has opened since.

    A copy of a jaxpr keeps the name of the user's function, which does not run again.
    """
    callers = takewhile(is_jax, outward(opener.f_back))
    return any(frame.f_code.co_name.startswith(frames.REWRITERS) for frame in callers)


def jit_invocation(function: Any, jit_info: Any, args: Any, kwargs: Any) -> Invocation:
    statics = jit_info.static_argnums, jit_info.static_argnames
    return Invocation(function, tuple(args), dict(kwargs), *statics)


def of_jit(call: Invocation, frame: FrameType) -> Origin:
    """The origin of a jitted call. `frame` is its innermost frame, JAX's or ours."""
    kind, entry, pmap = "jit", frame, None
    for caller in _jax_callers(frame):
        if _is_pmap(caller):
            pmap = locals_of(caller)
        elif caller.f_code.co_name in _KINDS_OF_JIT:
            kind, entry = _KINDS_OF_JIT[caller.f_code.co_name], caller
        elif caller.f_code.co_name in _JIT_ENTRIES:
            entry = caller
    origin = _attribute(kind, call, entry)
    origin.is_wrapped = origin.call is not call
    is_pmaps = pmap and peek(pmap.get("jitted_f"), shims.JIT_FUNCTION) is call.function
    if pmap and is_pmaps and not origin.is_wrapped:
        origin.call = _before_flattening(call, pmap)
        origin.result_structure = getattr(pmap.get("p"), "out_tree", None)
    origin.jit_call = call
    if kind == "jit" and origin.is_users and owner_of_function(call.function) is Owner.JAX:
        origin.is_users = not is_jitted_by_jax(call.function)
    return origin


def _is_pmap(frame: FrameType) -> bool:
    return frame.f_code.co_name == frames.PMAP and _file_name(frame) == frames.PMAP_FILE


def _before_flattening(call: Invocation, pmap: dict[str, Any]) -> Invocation:
    """The call of a `pmap`, from the variables of its frame. It passes only the leaves on."""
    settings, args = closure_of(pmap.get("infer_params")), dict(enumerate(pmap.get("args", ())))
    function = settings["wrapped_fun"].f if "wrapped_fun" in settings else settings.get("f")
    static = settings.get("static_broadcasted_tuple")
    if function is None or static is None:
        return call
    traced = {n: x for n, x in args.items() if n not in static}, pmap["kwargs"]
    # Among several processes, the leaves have become global arrays.
    mapped, kwargs = jax.tree.unflatten(jax.tree.structure(traced), call.args)
    return Invocation(function, (*(args | mapped).values(),), kwargs, static)


def of_running_jit(frame: FrameType) -> Origin | None:
    """The origin of the jitted call that JAX is serving from Python, if `frame` is part of one."""
    for caller in _jax_callers(frame):
        if caller.f_code.co_name == frames.CACHE_MISS and "jit_info" in (
            found := locals_of(caller)
        ):
            call = jit_invocation(found["fun"], found["jit_info"], found["args"], found["kwargs"])
            return of_jit(call, caller)
    return None


def is_dispatching(frame: FrameType) -> bool:
    """Whether the lookup that `frame` is part of leads to a run, unlike `lower` or `trace`."""
    return any(caller.f_code.co_name == frames.CACHE_MISS for caller in _jax_callers(frame))


def of_interpreter(opener: FrameType, trace: Any) -> Origin | None:
    """The origin of a trace that passes its operations on, such as that of `grad` or `vmap`."""
    if opener.f_code.co_name == frames.RUN_SHARD_MAP:
        return _of_shard_map(opener, "f")
    if opener.f_code.co_name == frames.BATCH and locals_of(opener).get("trace") is not trace:
        return None  # It first steps into its parent's trace.
    entry = None
    for frame in _jax_callers(opener):
        if frame.f_code.co_name.startswith((frames.BIND, *frames.REWRITERS)):
            break
        kind = frames.KINDS_IN_API.get(frame.f_code.co_name)
        if kind and _file_name(frame) == frames.API_FILE:
            entry = kind, frame  # The outermost counts: `grad` calls `vjp`.
    if entry is None:
        return None
    found = locals_of(entry[1])
    args = found.get("args", found.get("primals", ()))
    call = Invocation(found["fun"], tuple(args), dict(found.get("kwargs", {})))
    return _attribute(entry[0], call, entry[1])


def _of_shard_map(opener: FrameType, variable: str) -> Origin | None:
    """Under `grad`, one call of `shard_map` opens several traces. Only one runs the function."""
    for frame in _jax_callers(opener, across_interpreters=True):
        if (_file_name(frame), frame.f_code.co_name) == (frames.SHARD_MAP_FILE, frames.SHARD_MAP):
            found = locals_of(frame)
            if code_of(locals_of(opener)[variable]) is code_of(found["f"]):
                return _of_mapped_call(Invocation(found["f"], tuple(found["args"])), frame)
            break
    return None


def _of_mapped_call(call: Invocation, frame: FrameType) -> Origin:
    """From JAX 0.8, `pmap` is a `jit` of a `shard_map`."""
    origin = _attribute("shard_map", call, frame)
    pmap = next(map(locals_of, filter(_is_pmap, takewhile(is_jax, outward(frame)))), {})
    mapped = peek(pmap.get("jitted_f"), shims.JIT_FUNCTION)
    # Any deeper, it would be a `shard_map` of the user's own.
    if mapped and any(x is call.function for x in layers_of(mapped)[:3]):
        origin.kind, origin.call = "pmap", _before_flattening(call, pmap)
    return origin


def _attribute(kind: str, call: Invocation, entry: FrameType) -> Origin:
    """Decide whose trace this is, and find the call in the user's terms."""
    function, owner = call.function, owner_of_function(call.function)
    is_direct = is_called_by_user(entry)
    if owner is not Owner.JAX and not is_direct and (outer := library_invocation(entry)):
        is_same = name_of(outer[0].function) == name_of(function)
        if owner is Owner.LIBRARY or is_same:
            call, is_direct = outer
            owner = owner_of_function(call.function)
    is_users, is_library_function = is_direct or owner is Owner.USER, owner is Owner.LIBRARY
    return Origin(
        kind,
        name_of(call.function),
        is_users,
        function,
        call,
        is_library_function=is_library_function,
    )


def _jax_callers(frame: FrameType, across_interpreters: bool = False) -> list[FrameType]:
    """The frames above `frame`, up to the first that is not JAX's or that opens another trace."""
    callers = []
    for caller in outward(frame.f_back):
        code = caller.f_code
        opens = code.co_name in frames.INTERPRETERS and _file_name(caller) != frames.API_FILE
        if code.co_name == frames.LINEARIZE and frame.f_code.co_name == frames.DIRECT_LINEARIZE:
            opens = False
        if not is_jax(caller) or starts_staging(code) or (opens and not across_interpreters):
            break
        callers.append(caller)
    return callers


def _file_name(frame: FrameType) -> str:
    return frame.f_code.co_filename.replace("\\", "/").rpartition("/")[2]
