"""`snapshot`: a copy that later changes to the original cannot reach."""

import copy
from types import ModuleType
from typing import Any, TypeVar

import jax
import numpy as np

from ...pysource.sites import at_user
from ...runtime.contents import reachable

T = TypeVar("T")
_JITTED = type(jax.jit(abs))
_SHARED = (jax.core.Tracer, jax.Array, jax.Device, jax.sharding.Sharding, _JITTED, ModuleType)


def snapshot(value: T) -> T:
    """A deep copy of `value`, whose NumPy arrays are read-only.

        settings = jaxinspect.snapshot({"grid": grid, "weights": weights})

    What was one object is still one object, so aliases and cycles survive. JAX arrays and tracers
    cannot change, and are left as they are.
    """
    copies: dict[int, Any] = {
        id(item): item for item in reachable(value) if isinstance(item, _SHARED)
    }
    try:
        result = copy.deepcopy(value, copies)
    except (TypeError, copy.Error) as error:
        raise TypeError(
            f"{at_user()}snapshot cannot copy this {type(value).__name__}: {error}. Leave that "
            "part out, or give its class a __deepcopy__ method."
        ) from error
    for original, copied in copies.items():
        if isinstance(copied, np.ndarray) and id(copied) != original:
            copied.flags.writeable = False
    return result
