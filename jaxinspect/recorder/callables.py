"""Records the callback cache: one entry for each function and signature."""

import threading
from collections.abc import Hashable

from ..graph.tensors import tensor_of
from ..hooks.callbacks import Binding
from ..model import CacheEntry, Key, Trace
from ..pysource.functions import code_of
from ..pysource.peeking import peek
from ..runtime.devices import label_of
from .keys import Keys
from .ledger import Ledger
from .misses import Lookup
from .samples import paths_for

_COMPILED_BY_JAX = ("pure_callback", "io_callback")
_SHARED_BY_CATALYST = (
    "Catalyst shares it among calls of different pytree structure, and runs all with the last "
    "one's. Wrap the function once for each structure"
)


class Callables:
    def __init__(self, ledger: Ledger, keys: Keys) -> None:
        self._ledger, self._keys = ledger, keys
        self._entries: dict[Hashable, CacheEntry] = {}
        self._latest = threading.local()

    def look_up(self, binding: Binding, trace: Trace | None, is_users: bool) -> None:
        host, function = binding.host, binding.host.function
        if host.kind.startswith("debug."):
            return
        parts = (peek(function, x, function) for x in ("__self__", "__func__"))
        identity = tuple(map(self._keys.serial, parts))
        types = tuple(map(tensor_of, binding.arguments)), tuple(map(tensor_of, binding.results))
        signature: Hashable = host.kind, host.device, identity, host.layout.structure, types
        is_catalyst = host.kind.startswith("catalyst.")
        if is_catalyst:  # Its callable is the entry in its own cache.
            signature = self._keys.serial(host.token)
        if entry := self._entries.get(signature):
            entry.hits += 1
            if is_catalyst and entry.key.structure != _key_of(binding).structure:
                entry.note = _SHARED_BY_CATALYST
        else:
            entry = self._ledger.add_entry("callback", host.name, _key_of(binding), trace, is_users)
            if len(self._entries) < self._ledger.limits.traces:
                self._entries[signature] = entry
            family = host.kind, host.name, code_of(function)
            self._keys.file(Lookup(entry.key, family, identity), entry)
        self._latest.entry = entry

    def compiled(self, name: str, seconds: float) -> None:
        """Outside jit, JAX compiles a small program for each entry."""
        if name in _COMPILED_BY_JAX and (entry := getattr(self._latest, "entry", None)):
            entry.seconds += seconds

    def clear(self) -> None:
        self._entries.clear()


def _key_of(binding: Binding) -> Key:
    host, layout = binding.host, binding.host.layout
    paths = paths_for(len(binding.arguments), layout.paths, "args")
    paths += paths_for(len(binding.results), layout.result_paths, "result")
    types = dict(zip(paths, map(tensor_of, (*binding.arguments, *binding.results)), strict=True))
    # JAX hands over the arguments of its own callbacks already flat, and so without paths.
    containers = layout.containers if layout.result_paths else {"arguments": str(layout.structure)}
    return Key(
        types, layout.static, containers, {"device": label_of(host.device)} if host.device else {}
    )
