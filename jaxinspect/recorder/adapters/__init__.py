"""Hooks on other libraries. Each goes in only once the user has imported its library."""

import sys
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import Any

from ...compat import hub

_LIBRARIES = ("catalyst", "quchip")


def install(undo: ExitStack) -> None:
    late = undo.enter_context(ExitStack())
    for library in _LIBRARIES:
        if sys.modules.get(library) is not None:
            hub.guarded(_adapt, library, late)
    watcher = _ImportWatcher(late)
    sys.meta_path.insert(0, watcher)
    undo.callback(watcher.stop)


def _adapt(library: str, undo: ExitStack) -> None:
    adapter = import_module(f".{library}", __name__)
    if adapter.recognises(sys.modules[library]):
        adapter.install(undo)


class _ImportWatcher:
    """Adapts a library that the recorded code itself imports, as a notebook's first cell does."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo: ExitStack | None = undo

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _LIBRARIES:
            return None
        others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        # Only a loader that serves this one module can be touched.
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            self._follow(spec.loader, name)
        return spec

    def _follow(self, loader: Any, name: str) -> None:
        def exec_module(module: Any) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if self._undo is not None:
                hub.guarded(_adapt, name, self._undo)

        loader.exec_module = exec_module

    def stop(self) -> None:
        self._undo = None
        with suppress(ValueError):
            sys.meta_path.remove(self)
