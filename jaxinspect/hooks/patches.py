"""Every hook, under the name of what a recording lacks without it."""

from . import callbacks, dispatch, executables, fastpath, scope_hooks, tags, tape
from .hub import Installer

HOOKS: dict[str, Installer] = {
    "traces": scope_hooks.install,
    "graphs": scope_hooks.install_jaxprs,
    "graphs outside jit": tape.install,
    "backward passes": scope_hooks.install_backward,
    "exact pairs in gradients": tags.install,
    "custom derivative rules": scope_hooks.install_rules,
    "the trace cache": dispatch.install_trace_cache,
    "the compile cache": dispatch.install_compile_cache,
    "fast-path hits": fastpath.install,
    "donated arguments": executables.install_donations,
    "calls of compiled executables": executables.install_compiled_calls,
    "transfers to devices": executables.install_transfers,
    "callback bindings": callbacks.install_bindings,
    "callback calls": callbacks.install_calls,
}
