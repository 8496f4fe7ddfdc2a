"""A program in float64, complex128 and int64. JAX's own options stay as they are."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..execute.runs import Run
from ..jaxpr import jaxprs
from ..jaxpr.bodies import bodies_of, links_of, params_with_bodies
from ..jaxpr.interpreter import REBUILDABLE
from ..jaxpr.jaxprs import ClosedJaxpr, Equation, Jaxpr, Literal
from ..runtime.arrays import is_inexact, is_key
from ..runtime.devices import default_device
from ..transforms.single_device import OneDevice
from . import host_rules
from .sides import STEPPED_OPERATIONS, OnOneDevice, Side, as_jax, is_sampler

_ON_BITS = frozenset({
    "and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic",
    "population_count", "clz", "bitcast_convert_type", "nextafter",
})  # fmt: skip
"""What these give depends on the width of their operands."""
_KERNELS = frozenset({"pallas_call", "ffi_call", "custom_call", "xla_pmap"})
_UNCHANGED = frozenset({"reduce_precision", "device_put", "stop_gradient", "copy", "stage"})
_DTYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type", "index_dtype", "out_dtype")
LEAST_HASH_FACTOR = 31
_MOST_ON_HOST = 2**22, 2**16
"""How many elements NumPy takes on, where XLA has a CPU and where it has an accelerator."""


@cache
def wide_dtype(dtype: Any) -> Any:
    """uint32 stays: it holds hashes and random bits, whose arithmetic wraps on purpose."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) or dtype == jax.dtypes.float0:
        return dtype
    if is_inexact(dtype):
        return np.dtype(np.complex128 if np.dtype(dtype).kind == "c" else np.float64)
    is_kept = np.dtype(dtype).name in ("bool", "uint32", "uint64")
    return np.dtype(dtype if is_kept else np.int64)


def _cast(array: Any, dtype: Any) -> Any:
    if getattr(array, "dtype", dtype) == dtype:
        return array
    if isinstance(array, jax.core.Tracer):
        return jax.lax.convert_element_type(array, dtype)
    return np.asarray(array).astype(dtype)


def widened(array: Any) -> Any:
    return _cast(array, wide_dtype(array.dtype)) if hasattr(array, "dtype") else array


def is_hash_step(eqn: Equation) -> bool:
    """Whether it multiplies integers by a large odd constant, as hashes and generators do."""
    if eqn.primitive.name != "mul" or is_inexact(eqn.outvars[0].aval.dtype):
        return False
    factors = (abs(int(x.val)) for x in eqn.invars if type(x) is Literal and not np.ndim(x.val))
    return any(x >= LEAST_HASH_FACTOR and x % 2 for x in factors)


def _keeps_its_width(eqn: Equation) -> bool:
    dtypes = [getattr(x.aval, "dtype", None) for x in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name in _ON_BITS:
        return any(x != np.bool_ for x in dtypes)
    if eqn.primitive.name == "convert_element_type":
        return dtypes[0] in (np.uint32, np.uint64) and not is_inexact(dtypes[1])
    is_random = eqn.primitive.name.startswith(("random_", "rng_", "threefry"))
    return is_random or is_hash_step(eqn) or is_sampler(eqn)


class _Widening(OneDevice):
    """Evaluates a jaxpr, under a trace or not, with every value in its wide dtype."""

    def __init__(self) -> None:
        super().__init__()
        self.narrow: dict[str, Equation] = {}
        """The primitives that have no wide form, each with its first use."""
        self._bodies: dict[int, tuple[Jaxpr, Jaxpr]] = {}

    def evaluate(self, closed: Jaxpr, *inputs: Any) -> list[Any]:
        return [*map(widened, super().evaluate(closed, *inputs))]

    def apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name, operands = eqn.primitive.name, [*map(widened, operands)]
        if name in _UNCHANGED:
            return operands
        if _keeps_its_width(eqn):
            return self._as_it_is(eqn, operands)
        if name == "custom_linear_solve":
            solve = next(x for x in links_of(eqn) if x.body is eqn.params["jaxprs"].solve)
            return self.evaluate(solve.body, *solve.inputs(operands, None))
        if name in REBUILDABLE or name == "shard_map":
            return super().apply(eqn, operands)
        if name not in _KERNELS:
            # A primitive can refuse a dtype with any exception.
            with suppress(Exception):
                results = super().apply(eqn.replace(params=self._params(eqn)), operands)
                pairs = zip(results, eqn.outvars, strict=True)
                if all(
                    x.dtype == wide_dtype(y.aval.dtype) for x, y in pairs if is_inexact(x.dtype)
                ):
                    return [*map(widened, results)]
        if any(is_inexact(getattr(x.aval, "dtype", bool)) for x in eqn.outvars):
            self.narrow.setdefault(name, eqn)
        return self._as_it_is(eqn, operands)

    def _as_it_is(self, eqn: Equation, operands: Sequence[Any]) -> list[Any]:
        pairs = zip(operands, eqn.invars, strict=True)
        narrowed = [as_jax(_cast(x, getattr(y.aval, "dtype", None))) for x, y in pairs]
        if is_sampler(eqn):
            results = _compiled_sampler(bodies_of(eqn)[0][1])(*narrowed)
        else:
            results = OneDevice().apply(eqn, narrowed)
        return [*map(widened, results)]

    def _params(self, eqn: Equation) -> dict[str, Any]:
        params = params_with_bodies(eqn, [self._body(x) for _, x in bodies_of(eqn)])
        for name in _DTYPE_PARAMS:
            if params.get(name) is not None:
                params[name] = wide_dtype(params[name])
        if "precision" in params:
            params["precision"] = None
        if isinstance(params.get("fill_value"), np.generic):
            params["fill_value"] = params["fill_value"].item()
        return params

    def _body(self, jaxpr: Jaxpr) -> Jaxpr:
        """A reducer or a scatter's update, for wide operands."""
        if id(jaxpr) not in self._bodies:
            types = [_wide_type(x.aval) for x in jaxprs.open_jaxpr(jaxpr).invars]
            closed = jax.make_jaxpr(self.named(jaxpr))(*types)
            is_closed = isinstance(jaxpr, ClosedJaxpr)
            self._bodies[id(jaxpr)] = jaxpr, closed if is_closed else jaxprs.open_jaxpr(closed)
        return self._bodies[id(jaxpr)][1]


def in_float64(jaxpr: Jaxpr) -> Callable[..., list[Any]]:
    """As a function, to be called while `jax_enable_x64` is on."""
    return partial(_Widening().evaluate, jaxpr)


@lru_cache(maxsize=256)
def _compiled_sampler(jaxpr: Jaxpr) -> Any:
    """Traced again: its types may name a mesh, and JAX 0.7.1 would widen its literals."""
    return jax.jit(OneDevice().named(jaxpr))


def _wide_type(aval: Any) -> Any:
    return jax.core.ShapedArray(aval.shape, wide_dtype(aval.dtype))


class Float64(OnOneDevice):
    """Arguments are widened only as they are read, so no copy of them all is ever held."""

    def __init__(
        self, run: Run, most_stepped: int = STEPPED_OPERATIONS, *, keeps_digits: bool = False
    ) -> None:
        """With `keeps_digits`, a 64-bit NumPy argument is not narrowed first, as JAX does."""
        device = default_device()
        has_float64 = device.platform in ("cpu", "gpu")
        super().__init__(run, device if has_float64 else jax.devices("cpu")[0], most_stepped)
        self.context, self._keeps_digits = replace(self.context, x64=True), keeps_digits
        self.evaluator = self._widening = _Widening()
        self._most_on_host = _MOST_ON_HOST[self.device.platform != "cpu"]

    @property
    def narrow(self) -> dict[str, Equation]:
        """The primitives that ran in their own dtype, for want of a wide form."""
        return self._widening.narrow

    def argument(self, array: Any, aval: Any) -> Any:
        if isinstance(array, jax.Array):
            return array
        if self._keeps_digits and wide_dtype(np.asarray(array).dtype) == wide_dtype(aval.dtype):
            return np.asarray(array)
        return Side.argument(self, array, aval)

    def operand(self, array: Any) -> Any:
        is_spread = isinstance(array, jax.Array) and array.devices() != {self.device}
        if is_spread and not is_key(array):
            return widened(np.asarray(array))
        return widened(super().operand(array))

    def apply(self, eqn: Equation, operands: Sequence[Any]) -> list[Any]:
        operands = [*map(self.operand, operands)]
        if eqn.primitive.name in host_rules.RULES and not _keeps_its_width(eqn):
            aval = eqn.outvars[0].aval
            if all(x.size <= self._most_on_host and not is_key(x) for x in (aval, *operands)):
                result = host_rules.compute(eqn, operands, wide_dtype(aval.dtype))
                if result is not None:
                    return [result]
        if is_sampler(eqn):
            return [*self.evaluator.apply(eqn, operands)]
        return super().apply(eqn, operands)

    def type_of(self, aval: Any) -> Any:
        return _wide_type(aval)


def narrowed(array: Any, dtype: Any) -> Any:
    """A float64 result as the program's dtype would hold it. Other kinds stay as they are."""
    if not is_inexact(dtype):
        return array
    exact = np.asarray(array)
    return np.where(np.abs(exact) < float(jnp.finfo(dtype).tiny), 0, exact)
