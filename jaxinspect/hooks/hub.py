"""Installs the hooks while anyone listens, and carries their events to the listeners."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

Installer = Callable[[ExitStack], None]
_ABSENT = object()


class Listener(Protocol):
    dispatched: Callable[..., None]
    """Hears the one event that is too frequent to go through `hear`."""

    def hear(self, event: str, *details: Any) -> None:
        """Take an event. No fault in doing so reaches the user's program."""

    def failed(self, error: Exception) -> None:
        """Told of a fault in a hook or in one of its own methods."""


class _Thread(threading.local):
    listeners: tuple[Listener, ...] = ()
    muted = False


_thread = _Thread()
_everyone: tuple[Listener, ...] = ()
_lock = threading.RLock()
_undo = ExitStack()
_missing: list[str] = []
_late: set[Installer] = set()


def listeners() -> tuple[Listener, ...]:
    """A thread that records reports to its own listeners. Any other reports to all."""
    return () if _thread.muted else _thread.listeners or _everyone


def emit(event: str, *details: Any) -> None:
    for listener in listeners():
        listener.hear(event, *details)


def guarded(work: Callable[..., Any], *args: Any) -> Any:
    """Do a hook's own work. If that fails, tell the listeners and return None."""
    try:
        return work(*args)
    except Exception as error:
        report(error)
        return None


def report(error: Exception) -> None:
    for listener in listeners():
        listener.failed(error)


@contextmanager
def muted() -> Iterator[None]:
    """Call into JAX for our own ends, unheard by any listener."""
    was_muted, _thread.muted = _thread.muted, True
    try:
        yield
    finally:
        _thread.muted = was_muted


def quietly(work: Callable[..., Any], *args: Any) -> Any:
    with muted():
        return work(*args)


def listen(listener: Listener, hooks: Mapping[str, Installer], undo: ExitStack) -> list[str]:
    """Add a listener until `undo` closes. Returns the names of the hooks that this JAX lacks."""
    global _everyone
    with _lock:
        # The thread's dict, not the thread-local: another thread may be the one that stops it.
        undo.callback(_leave, listener, vars(_thread))
        is_first = not _everyone
        _everyone += (listener,)
        _thread.listeners += (listener,)
        if is_first:
            _missing[:] = [name for name, hook in hooks.items() if not _try_install(hook)]
        return list(_missing)


class _Deaf:
    def __init__(self) -> None:
        self.dispatched: Callable[..., None] = self.hear

    def hear(self, *_event: Any) -> None:
        pass

    def failed(self, error: Exception) -> None:
        pass


def stand_by() -> Callable[[], None]:
    """Keep this thread out of other threads' recordings, until the result is called."""
    deaf, thread = _Deaf(), vars(_thread)
    with _lock:
        _thread.listeners += (deaf,)

    def undo() -> None:
        with _lock:
            thread["listeners"] = tuple(x for x in thread["listeners"] if x is not deaf)

    return undo


def install_late(install: Installer) -> None:
    """Add a hook that costs too much to have in place before it is needed."""
    with _lock:
        if _everyone and install not in _late and _try_install(install):
            _late.add(install)
            _undo.callback(_late.remove, install)


def _try_install(install: Installer) -> bool:
    with ExitStack() as patches:
        try:
            install(patches)
        except (AttributeError, ImportError):
            return False
        _undo.push(patches.pop_all())
    return True


def _leave(listener: Listener, thread: dict[str, Any]) -> None:
    global _everyone
    with _lock:
        _everyone = tuple(other for other in _everyone if other is not listener)
        thread["listeners"] = tuple(x for x in thread.get("listeners", ()) if x is not listener)
        if not _everyone:
            _undo.close()


def patch(undo: ExitStack, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace `owner.name` with `wrap(owner.name)` until `undo` closes."""
    original = getattr(owner, name)
    is_inherited = hasattr(owner, "__dict__") and name not in vars(owner)
    is_slot = hasattr(getattr(type(owner), name, None), "__set__")
    replacement = wrap(original)

    def restore() -> None:
        # If someone patched over us, ours stays in their chain, where it finds no listeners.
        if getattr(owner, name, _ABSENT) is not replacement:
            return
        if is_inherited and not is_slot:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    undo.callback(restore)
    setattr(owner, name, replacement)
