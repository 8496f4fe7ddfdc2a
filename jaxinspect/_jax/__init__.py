"""The only code that imports `jax._src`. It smooths over JAX 0.7.1 to 0.12.

Differences are found by looking for names, not by comparing version numbers, so that a release
that keeps a name keeps working.
"""

# ruff: noqa: F401

import os
import sys
from pathlib import Path
from typing import Any

from jax._src import (
    api,
    api_util,
    callback,
    compiler,
    config,
    core,
    debugging,
    dispatch,
    dtypes,
    effects,
    linear_util,
    pjit,
    profiler,
    shard_map,
    sharding_impls,
    source_info_util,
    traceback_util,
    tree_util,
)
from jax._src import mesh as mesh_lib
from jax._src.array import ArrayImpl
from jax._src.interpreters import ad, batching, mlir, pxla
from jax._src.interpreters import partial_eval as pe
from jax._src.lib import _profiler, jax_jit, xla_client
from jax._src.state.types import AbstractRef

from .lookup import UnsupportedJaxError
from .names import Feature

prng: Any = sys.modules.get("jax._src.prng") or sys.modules["jax._src.random.prng"]


def pallas_interpreter() -> Any:
    from jax._src.pallas import hlo_interpreter

    return hlo_interpreter


# Hooks put our frames on the stack. JAX must never take them for the user's, and equations outlive
# a recording, so this is for good.
_PACKAGE = os.path.join(Path(__file__).parent.parent, "")
source_info_util.register_exclusion(_PACKAGE)
traceback_util.register_exclusion(_PACKAGE)
