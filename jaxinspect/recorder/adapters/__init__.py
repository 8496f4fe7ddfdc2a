"""Hooks on other libraries. Each goes in only once the user has imported its library."""

import sys
from contextlib import ExitStack
from importlib import import_module

from ...hooks import hub
from ...import_watcher import ImportWatcher

_LIBRARIES = ("catalyst", "quchip")


def install(undo: ExitStack) -> None:
    late = undo.enter_context(ExitStack())
    for library in _LIBRARIES:
        if sys.modules.get(library) is not None:
            hub.guarded(_adapt, library, late)
    # The recorded code may itself import one, as a notebook's first cell does.
    watcher = ImportWatcher(_LIBRARIES.__contains__, lambda name: hub.guarded(_adapt, name, late))
    watcher.start()
    undo.callback(watcher.stop)


def _adapt(library: str, undo: ExitStack) -> None:
    adapter = import_module(f".{library}", __name__)
    if adapter.recognises(sys.modules[library]):
        adapter.install(undo)
