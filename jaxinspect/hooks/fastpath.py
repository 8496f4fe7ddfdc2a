"""The hook on calls that JAX's C++ dispatcher serves without entering Python.

The dispatcher has room for one hook, which JAX's NaN check also uses. So ours calls whichever it
displaced, and goes back in when JAX sets its own.
"""

import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from time import perf_counter
from types import FrameType
from typing import Any

import jax

from .._jax import array_lib, config, frames, pjit, shims
from .._jax.shims import PostHookSlot
from ..jaxpr.jaxprs import aval_of
from ..pysource.frames import is_jax, locals_of, outward
from ..pysource.peeking import peek
from . import active_traces, events, jit_caches, tape

context = config.trace_context
"""The configuration in force. It is quick to compare, but slow to hash."""
_ARRAY = array_lib.ArrayImpl
_is_committed = shims.is_array_committed
_NUMBERS = frozenset([bool, int, float, complex])
_slots: list[PostHookSlot] = []
"""While recording, that of the process and then that of the current thread."""


def set_up(undo: ExitStack) -> None:
    undo.callback(_slots.clear)
    for is_global in (True, False):
        _slots.append(slot := shims.post_hook_slot(is_global=is_global))
        undo.callback(_unchain, slot)
    chain()


def chain() -> None:
    """Put the hook in place for this thread, which may have a slot of its own."""
    for slot in _slots:
        hook = slot.get()
        if not (slot.defers(hook) or hasattr(hook, "displaced")):
            slot.set(_make_hook(hook))


def _unchain(slot: PostHookSlot) -> None:
    if hasattr(hook := slot.get(), "displaced"):
        slot.set(hook.displaced)


def wrap_update_hook(original: Any) -> Any:
    """JAX overwrites the slot whenever `jax_debug_nans` or `jax_debug_infs` changes."""

    def update_and_chain(value: Any) -> None:
        original(value)
        chain()

    return update_and_chain


def _make_hook(displaced: Any) -> Any:
    state, frame_at = events.thread_state, sys._getframe

    def post_hook(jitted: Any, args: Any, kwargs: Any, result: Any) -> None:
        try:
            shortcuts, caller = state.shortcuts, frame_at(1)
            site = shortcuts.by_site.get(caller.f_lasti)
            if site is not None and site.jitted() is jitted and site.code is caller.f_code:
                queue = site.queue
                queue.pending.extend((site.callee, perf_counter(), args, result))
                if len(queue.pending) >= queue.limit:
                    events.guarded(queue.on_full)
                if site.watchers:
                    for watcher in site.watchers:
                        watcher(args, kwargs, result)
            else:
                shortcut = shortcuts.by_function.get(id(jitted))
                if not (shortcut and shortcut(args, kwargs, result, caller)):
                    _emit(jitted, args, kwargs, result)
        except Exception as error:
            events.report(error)
        if displaced is not None:
            displaced(jitted, args, kwargs, result)

    post_hook.displaced = displaced  # type: ignore[attr-defined]
    return post_hook


HOOK_CODE = _make_hook(None).__code__


def _emit(jitted: Any, args: Any, kwargs: Any, result: Any) -> None:
    """`Event.emit`, written out for speed."""
    state, began = events.thread_state, perf_counter()
    spent, listeners = state.overhead, events.listeners()
    before = spent[0]
    for listener in listeners:
        try:
            listener.on_fast_path(jitted, args, kwargs, result)
        except Exception as error:
            listener.report(error)
    if tape.thread.tape is not None:
        events.guarded(_add_to_tape, tape.thread.tape, jitted, args, kwargs, result)
    elif len(listeners) == 1 and listeners is state.listeners and not active_traces.thread.active:
        state.shortcuts = listeners[0].shortcuts
    spent[0] = before + perf_counter() - began


def calling_frame() -> FrameType | None:
    """For a handler of a fast-path call, the frame that made the call."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code is not HOOK_CODE:
        frame = frame.f_back
    return frame and frame.f_back


def _add_to_tape(onto: tape.Tape, jitted: Any, args: Any, kwargs: Any, result: Any) -> None:
    if is_decorated(jitted) and (found := jit_caches.cached_lookup(jitted, args, kwargs)):
        onto.add(pjit.jit_p, found[1], found[0], jax.tree.leaves(result))


def is_decorated(jitted: Any) -> bool:
    """Whether this came from `jax.jit`. The dispatcher also serves bare jaxprs and executables."""
    return peek(jitted, shims.JIT_INFO) is not None


def parts_of(jitted: Any) -> tuple[Any, Any]:
    """A jitted function's Python function, and its options."""
    return shims.jit_function(jitted), shims.jit_info(jitted)


def has_one_entry(jitted: Any) -> bool:
    return bool(shims.jit_cache_size(jitted) == 1)


def signer_of(jitted: Any) -> Callable[[Any, Any], Hashable]:
    """A function of `(args, kwargs)` that, with `context()`, tells which executable a call uses."""
    info = shims.jit_info(jitted)
    numbers, names = info.static_argnums, info.static_argnames

    def signature(args: Any, kwargs: Any) -> Hashable:
        key: list[Any] = []
        if not (kwargs or numbers):
            for arg in args:  # Most tiny calls have only arrays and numbers, in no container.
                if type(arg) is _ARRAY:
                    key += arg.aval, _is_committed(arg) and arg.sharding
                elif type(arg) in _NUMBERS:
                    key.append(type(arg))
                else:
                    break
            else:
                return tuple(key)
        structure, leaves = jit_caches.parse_arguments(args, kwargs, numbers, names)
        return structure, *map(_signature_of_leaf, leaves)

    return signature


def _signature_of_leaf(leaf: Any) -> tuple[Any, Any]:
    if type(leaf) is _ARRAY:
        return leaf.aval, _is_committed(leaf) and leaf.sharding
    return aval_of(leaf), type(leaf)


def undecorated_request(args: Any) -> Any:
    """What is running when `is_decorated` is false: a `Compilation` or an executable."""
    for frame in outward(sys._getframe(1)):
        if not is_jax(frame):
            break
        if frame.f_code.co_name == frames.JIT_IMPL:
            return jit_caches.compilation_of(args, locals_of(frame))
        if frame.f_code.co_qualname == frames.COMPILED_CALL:
            return shims.executable_of(locals_of(frame)["self"])
    return None
