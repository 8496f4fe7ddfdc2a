"""Typed events, which carry what the hooks see to the recordings that are running.

An event is declared beside the hook that emits it, as a function with no body:

    @event
    def compiled(request: Compilation, /) -> None:
        '''jit has asked for an executable.'''

The hook calls `compiled.emit(request)`, and a method handles it with `@handles(compiled)`. mypy
checks both against the declaration. An error in a handler never reaches the user's program.
"""

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from time import perf_counter
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from .._jax import Feature, UnsupportedJaxError
from .shortcuts import NO_SHORTCUTS, Shortcuts

P = ParamSpec("P")
T = TypeVar("T")


class Event(Generic[P]):
    def __init__(self, declaration: Callable[P, None]) -> None:
        self.name = declaration.__name__
        self.__doc__ = declaration.__doc__

    def emit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Dispatch the event to each listener of this thread."""
        spent, began = thread_state.overhead, perf_counter()
        before = spent[0]  # Within another handler, this time is counted once.
        for listener in listeners():
            listener.dispatch(self, *args, **kwargs)
        spent[0] = before + perf_counter() - began

    def __repr__(self) -> str:
        return f"<event {self.name}>"


def event(declaration: Callable[P, None]) -> Event[P]:
    """Declare an event whose details are the parameters of the decorated function."""
    return Event(declaration)


def handles(
    handled: Event[P],
) -> Callable[[Callable[Concatenate[T, P], None]], Callable[Concatenate[T, P], None]]:
    """Mark a method as a handler, for `Listener.subscribe`. An override inherits the mark."""

    def mark(method: Callable[Concatenate[T, P], None]) -> Callable[Concatenate[T, P], None]:
        vars(method)["handles"] = handled
        return method

    return mark


@cache
def handlers_of(kind: type) -> dict[str, Event[...]]:
    """The event that each marked method of a class handles, by the method's name."""
    members = (item for base in reversed(kind.__mro__) for item in vars(base).items())
    return {name: x.handles for name, x in members if callable(x) and hasattr(x, "handles")}


@event
def recording_started(undo: ExitStack, /) -> None:
    """The hooks are in place. `undo` closes when the recording ends."""


@event
def recording_ended(error: BaseException | None, /) -> None:
    """The recorded block has ended, with this exception if it raised one."""


class Listener:
    """The handlers of one recording. With none subscribed, it ignores everything."""

    def __init__(self) -> None:
        self.on_fast_path: Callable[[Any, Any, Any, Any], None] = lambda *_: None
        """Takes `(jitted, args, kwargs, result)` of each call that JAX serves from C++.

        Those are too frequent for `dispatch`, so `fastpath` calls this directly.
        """
        self.shortcuts = Shortcuts()
        """What takes tiny calls in place of `on_fast_path`.

        They serve only the thread that began this recording and no other, outside any trace.
        """
        self.first_error: str | None = None
        """The traceback of the first error in a hook or a handler."""
        self.unsupported: dict[Feature, list[str]] = {}
        """What this JAX rules out, each with the private names that it lacks."""
        self._handlers: dict[Event[...], list[Callable[..., None]]] = {}

    def subscribe(self, subscriber: object) -> None:
        """Add its methods that are marked with `handles`. Earlier subscribers are called first."""
        kind: type = type(subscriber)
        for name, handled in handlers_of(kind).items():
            self._handlers.setdefault(handled, []).append(getattr(subscriber, name))

    def dispatch(self, event: Event[P], /, *args: P.args, **kwargs: P.kwargs) -> None:
        for handler in self._handlers.get(event, ()):
            try:
                handler(*args, **kwargs)
            except Exception as error:
                self.report(error)

    def emitter(self, event: Event[P]) -> Callable[P, None]:
        """A function that dispatches the event to this listener alone."""
        return lambda *args, **kwargs: self.dispatch(event, *args, **kwargs)

    def report(self, error: Exception) -> None:
        if isinstance(error, UnsupportedJaxError):
            self.unsupported.setdefault(error.feature, error.names)
        elif self.first_error is None:
            self.first_error = "".join(traceback.format_exception(error)).rstrip()


class _ThreadState(threading.local):
    listeners: tuple[Listener, ...] = ()
    is_unrecorded = False

    def __init__(self) -> None:
        self.shortcuts = NO_SHORTCUTS
        """Dropped whenever they may not serve. The next fast-path call that they may, sets them."""
        self.overhead = [0.0]
        """The seconds that the hooks have spent on recording."""


thread_state = _ThreadState()
_all_listeners: tuple[Listener, ...] = ()
_lock = threading.RLock()


def listeners() -> tuple[Listener, ...]:
    """The listeners that this thread started or, if it started none, those of all threads."""
    return () if thread_state.is_unrecorded else thread_state.listeners or _all_listeners


def overhead_clock() -> Callable[[], float]:
    """A function for any thread, which gives the time that this one has spent on recording."""
    spent = thread_state.overhead
    return lambda: spent[0]


def add_listener(listener: Listener, undo: ExitStack) -> None:
    """Send events to `listener` until `undo` closes, which any thread may do."""
    global _all_listeners
    with _lock:
        undo.callback(_remove_listener, listener, vars(thread_state))
        _all_listeners += (listener,)
        thread_state.listeners += (listener,)
        thread_state.shortcuts = NO_SHORTCUTS


def _remove_listener(listener: Listener, thread: dict[str, Any]) -> None:
    global _all_listeners
    with _lock:
        _all_listeners = tuple(x for x in _all_listeners if x is not listener)
        thread["listeners"] = tuple(x for x in thread.get("listeners", ()) if x is not listener)
        thread["shortcuts"] = NO_SHORTCUTS


def isolate_thread() -> Callable[[], None]:
    """Keep this thread out of other threads' recordings, until the result is called."""
    null_listener, thread = Listener(), vars(thread_state)
    with _lock:
        thread_state.listeners += (null_listener,)
        thread_state.shortcuts = NO_SHORTCUTS
    return lambda: _remove_listener(null_listener, thread)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Emit no events from this thread, so that jaxinspect's own use of JAX is not recorded."""
    before, thread_state.is_unrecorded = thread_state.is_unrecorded, True
    thread_state.shortcuts = NO_SHORTCUTS
    try:
        yield
    finally:
        thread_state.is_unrecorded = before


def call_unrecorded(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    with unrecorded():
        return function(*args, **kwargs)


def guarded(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | None:
    """Call a hook's own code. If it raises, report an internal error and return None."""
    spent, began = thread_state.overhead, perf_counter()
    before = spent[0]
    try:
        return function(*args, **kwargs)
    except Exception as error:
        report(error)
        return None
    finally:
        spent[0] = before + perf_counter() - began


def report(error: Exception) -> None:
    """Have each recording warn of an internal error when it ends."""
    for listener in listeners():
        listener.report(error)
