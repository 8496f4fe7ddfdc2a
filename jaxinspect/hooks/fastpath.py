"""The hook on calls that JAX's C++ dispatcher serves without entering Python.

Event: `dispatched(jitted, args, kwargs, result)`. The dispatcher has room for one hook, which JAX's
NaN check also uses, so ours calls whichever it displaced, and goes back in when JAX sets its own.
"""

import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax

from .._jax import ArrayImpl, api, config, jax_jit, pjit, tree_util
from ..jaxpr.jaxprs import aval_of
from ..pysource.frames import is_jax, locals_of, outward
from ..pysource.peeking import peek
from . import dispatch, hub, tape


@dataclass
class _Slot:
    """A place for the hook: the process's, or the current thread's."""

    get: Callable[[], Any]
    set: Callable[[Any], None]
    is_deferring: Callable[[Any], bool] = lambda hook: False
    """Whether this content leaves the decision to the process's slot."""

    def chain(self) -> None:
        hook = self.get()
        if not (self.is_deferring(hook) or hasattr(hook, "displaced")):
            self.set(_make_hook(hook))

    def unchain(self) -> None:
        if hasattr(hook := self.get(), "displaced"):
            self.set(hook.displaced)


context = config.trace_context
"""The configuration in force. It is quick to compare, but slow to hash."""
_flatten = tree_util.default_registry.flatten
_installed: list[_Slot] = []


def _slots() -> tuple[_Slot, _Slot]:
    if hasattr(api, "_post_hook_state"):
        state = api._post_hook_state
        return (
            _Slot(state.get_global, state.set_global),
            _Slot(
                state.get_local, state.set_local, lambda hook: not (hook is None or callable(hook))
            ),
        )

    def slot(state: Any, *rule: Any) -> _Slot:
        return _Slot(lambda: state().post_hook, lambda x: setattr(state(), "post_hook", x), *rule)

    old: Any = jax_jit
    return slot(old.global_state), slot(old.thread_local_state, lambda hook: hook is None)


def _make_hook(displaced: Any) -> Any:
    listeners, thread = hub.listeners, tape.thread

    def post_hook(jitted: Any, args: Any, kwargs: Any, result: Any) -> None:
        for listener in listeners():  # `hub.emit`, written out: this runs on every jitted call.
            try:
                listener.dispatched(jitted, args, kwargs, result)
            except Exception as error:
                listener.failed(error)
        if thread.tape is not None:
            hub.guarded(_add_to_tape, thread.tape, jitted, args, kwargs, result)
        if displaced is not None:
            displaced(jitted, args, kwargs, result)

    post_hook.displaced = displaced  # type: ignore[attr-defined]
    return post_hook


def _add_to_tape(onto: tape.Tape, jitted: Any, args: Any, kwargs: Any, result: Any) -> None:
    if is_decorated(jitted) and (found := dispatch.cached_lookup(jitted, args, kwargs)):
        onto.add(pjit.jit_p, found[1], found[0], jax.tree.leaves(result))


def install(undo: ExitStack) -> None:
    undo.callback(_installed.clear)
    for slot, update in zip(
        _slots(), ("_update_global_hook", "_update_thread_local_hook"), strict=True
    ):

        def wrap(original: Any, slot: _Slot = slot) -> Any:
            def update_and_chain(value: Any) -> None:
                original(value)
                slot.chain()

            return update_and_chain

        undo.callback(slot.unchain)
        for option in (config.debug_nans, config.debug_infs):
            hub.patch(undo, option, update, wrap)
        slot.chain()
        _installed.append(slot)


def chain() -> None:
    """Put the hook in place for this thread, which may have a slot of its own."""
    for slot in _installed:
        slot.chain()


def is_decorated(jitted: Any) -> bool:
    """Whether this came from `jax.jit`. The dispatcher also serves bare jaxprs and executables."""
    return peek(jitted, "_jit_info") is not None


def parts_of(jitted: Any) -> tuple[Any, Any]:
    """A jitted function's Python function, and its options."""
    return jitted._fun, jitted._jit_info


def has_one_entry(jitted: Any) -> bool:
    return bool(jitted._cache_size() == 1)


def signature_of(jitted: Any, args: Any, kwargs: Any) -> Hashable:
    """With `context()`, equal for two calls exactly when they use the same executable."""
    info = jitted._jit_info
    if kwargs or info.static_argnums:
        statics = info.static_argnums, info.static_argnames
        structure, leaves = dispatch.parse_arguments(args, kwargs, *statics)
    else:
        leaves, structure = _flatten(args)
    key = [structure]
    for leaf in leaves:
        if type(leaf) is ArrayImpl:
            key += leaf.aval, leaf._committed and leaf.sharding
        else:
            key.append(aval_of(leaf))
    return tuple(key)


def undecorated_request(args: Any) -> Any:
    """What is being served when `is_decorated` is false: a `Compilation` or an executable."""
    for frame in outward(sys._getframe(1)):
        if not is_jax(frame):
            break
        if frame.f_code.co_name == "_pjit_call_impl":
            return dispatch.compilation_of(args, locals_of(frame))
        if frame.f_code.co_qualname == "Compiled.__call__":
            return locals_of(frame)["self"]._executable
    return None
