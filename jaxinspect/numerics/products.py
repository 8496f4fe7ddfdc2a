"""An accelerator rounds the operands of a float32 product to fewer bits, unless told not to."""

import jax

from ..execute.runs import Run
from ..jaxpr.bodies import walk
from ..jaxpr.jaxprs import Equation
from ..runtime.devices import default_device
from .errors import EPS32, eps_of

PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
NOTE = (
    "An accelerator rounds the operands of float32 products to 16-bit precision, which counts as "
    'rounding here. To see smaller errors, trace under jax.default_matmul_precision("highest").'
)
SPACINGS = {"gpu": 2.0**-10, "tpu": 2.0**-7}
"""By platform: that of TensorFloat-32, and that of bfloat16."""


def spacing_on(run: Run) -> float:
    """That of the products' operands, on the devices that it runs on. 0 on a CPU."""
    devices = {x for array in run.inputs if isinstance(array, jax.Array) for x in array.devices()}
    return max(SPACINGS.get(x.platform, 0.0) for x in devices or [default_device()])


def is_rounded(eqn: Equation) -> bool:
    if eqn.primitive.name not in PRODUCTS or eps_of(eqn.invars[0].aval.dtype) != EPS32:
        return False
    highest = jax.lax.Precision.HIGHEST
    exact = highest, (highest, highest), jax.lax.DotAlgorithmPreset.F32_F32_F32
    return eqn.params.get("precision") not in exact


def any_rounded(run: Run) -> bool:
    return any(is_rounded(path[-1]) for path in walk(run.jaxpr))
