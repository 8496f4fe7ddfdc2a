"""Acts once the user's code has imported a module, without importing it first."""

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any


class ImportWatcher:
    """Tells `imported` of each module that it `wants`, when no other such is still half run."""

    def __init__(self, wants: Callable[[str], bool], imported: Callable[[str], object]) -> None:
        self._wants = wants
        self._imported = imported
        self._running = 0
        self._finished: list[str] = []

    def start(self) -> None:
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not self._wants(name):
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
            self._running += 1
            try:
                loader.exec_module(module)
            finally:
                self._running -= 1
            self._finished.append(name)
            while self._finished and not self._running and self in sys.meta_path:
                self._imported(self._finished.pop(0))

        loader.exec_module = exec_module
