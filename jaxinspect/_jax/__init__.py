"""The only code that imports `jax._src`. It covers JAX 0.7.1 to 0.12.

    from .._jax import core, pe

gives JAX's own modules, of which the rest of jaxinspect may use the names that `names` lists.
`frames` has the functions that are recognised on the stack, `shims` and `jaxprs` have the
differences between releases, and `lookup` checks the lists against the installed JAX.

Where every supported release has a public name, use that instead. The exception is `jax.extend`:
on JAX 0.12, importing it changes jit's cache keys, so that warm functions compile again.
"""

# ruff: noqa: F401

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .lookup import UnsupportedJaxError, load
from .names import MODULES, Feature

if TYPE_CHECKING:
    from jax._src import (
        api,
        api_util,
        callback,
        config,
        core,
        debugging,
        dispatch,
        distributed,
        effects,
        linear_util,
        pjit,
        profiler,
        sharding_impls,
        source_info_util,
        tree_util,
        xla_bridge,
    )
    from jax._src import array as array_lib
    from jax._src import mesh as mesh_lib
    from jax._src.interpreters import ad, batching, pxla
    from jax._src.interpreters import partial_eval as pe


def __getattr__(alias: str) -> Any:
    if alias not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {alias!r}")
    module = globals()[alias] = load(alias)
    return module


# Hooks put our frames on the stack. JAX must never take them for the user's, and equations outlive
# a recording, so this is for good.
_PACKAGE = os.path.join(Path(__file__).parent.parent, "")
load("source_info_util").register_exclusion(_PACKAGE)
load("traceback_util").register_exclusion(_PACKAGE)
