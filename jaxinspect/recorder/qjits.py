"""Records the programs that Catalyst compiles, as entries of the compile cache."""

from ..hooks.events import handles
from ..hooks.executables import QjitUse, qjit_used
from ..model import CacheEntry, Key
from .callbacks import Callbacks
from .identity import IdentityMap
from .keys import Keys
from .ledger import Ledger
from .traces import Traces


class Qjits:
    def __init__(self, ledger: Ledger, keys: Keys, traces: Traces, callbacks: Callbacks) -> None:
        self._ledger, self._keys, self._traces, self._callbacks = ledger, keys, traces, callbacks
        self._entries = IdentityMap[CacheEntry]()

    @handles(qjit_used)
    def on_qjit_used(self, use: QjitUse) -> None:
        if entry := self._entries.get(use.program):
            entry.hits += 1
            return
        traced = self._traces.take_just_staged(use.origin.function)
        is_warm = use.compile_seconds is None
        if is_warm and use.jaxpr is not None:
            traced = self._traces.add_warm(use.origin, use.jaxpr)
            self._callbacks.find_in(use.jaxpr, traced.trace)
        trace, lookup = (traced.trace, traced.lookup) if traced else (None, None)
        key = lookup.key if lookup else Key()
        entry = self._ledger.add_entry("compile", use.origin.name, key, trace, is_users=True)
        entry.warm, entry.hits = is_warm, int(is_warm)
        if use.compile_seconds is not None:
            entry.seconds = use.compile_seconds - (trace.seconds if trace else 0.0)
            entry.start -= entry.seconds
        if lookup:
            self._keys.file(lookup, entry)
        self._entries[use.program] = entry

    def clear(self) -> None:
        self._entries.clear()
