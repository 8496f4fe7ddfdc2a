"""The types of a jaxpr, and simple questions about one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.api_util import shaped_abstractify

from .._jax import core, pe, sharding_impls, source_info_util
from .._jax.jaxprs import JAXPR_TYPES as JAXPR_TYPES
from .._jax.jaxprs import Atom as Atom
from .._jax.jaxprs import ClosedJaxpr as ClosedJaxpr
from .._jax.jaxprs import Equation as Equation
from .._jax.jaxprs import Jaxpr as Jaxpr
from .._jax.jaxprs import JaxprT as JaxprT
from .._jax.jaxprs import Literal as Literal
from .._jax.jaxprs import OpenJaxpr as OpenJaxpr
from .._jax.jaxprs import Var as Var
from .._jax.jaxprs import consts_of as consts_of
from .._jax.jaxprs import new_equation as new_equation
from .._jax.jaxprs import open_jaxpr as open_jaxpr
from .._jax.jaxprs import replace_jaxpr as replace_jaxpr


@dataclass
class Equations:
    """A jaxpr, or a sequence of equations that never became one."""

    eqns: Sequence[Equation]
    invars: Sequence[Var] = ()
    constvars: Sequence[Var] = ()
    outvars: Sequence[Atom] | None = None
    """None for a bare sequence, whose results are the values that it does not consume."""
    names: Mapping[Var, str] = field(default_factory=dict)
    output_names: Sequence[str] = ()
    consts: Sequence[Any] = ()
    """The values of the jaxpr's constants, where they are known."""
    digests: Mapping[Var, str] = field(default_factory=dict)
    """For a bare sequence, the digest of each array that it reads from outside."""
    classes: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By path, the class names of each layer among the arguments, with those of its bases."""
    captured: Mapping[Var, str] = field(default_factory=dict)
    """The paths of the constants that are parameters of a model which the function closes over."""


def equations_of(jaxpr: Jaxpr, names: Sequence[str] | None = None) -> Equations:
    """The equations of a jaxpr. `names` are those of its last inputs, by default JAX's own."""
    jaxpr, consts = open_jaxpr(jaxpr), consts_of(jaxpr)
    info = jaxpr.debug_info
    if names is None:
        names = info.arg_names or ()
    paths = info.result_paths
    return Equations(
        jaxpr.eqns,
        jaxpr.invars,
        jaxpr.constvars,
        jaxpr.outvars,
        dict(zip(reversed(jaxpr.invars), reversed(names), strict=False)),
        paths if isinstance(paths, tuple) and len(paths) == len(jaxpr.outvars) else (),
        consts,
    )


def evaluate(closed: Jaxpr, arrays: Sequence[Any]) -> list[Any]:
    jaxpr: Any = open_jaxpr(closed)
    return list(jax.core.eval_jaxpr(jaxpr, consts_of(closed), *arrays))


def inline(closed: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """As `evaluate` under jit, in half the time. The new equations have no tracebacks of their own.

    It copies their types, so operands of other types than the jaxpr's go through `evaluate`.
    """
    jaxpr: Any = open_jaxpr(closed)
    pairs = zip(operands, jaxpr.invars, strict=True)
    if not all(isinstance(x, jax.core.Tracer) and x.aval == var.aval for x, var in pairs):
        return evaluate(closed, operands)
    trace: Any = core.trace_ctx.trace
    source = source_info_util.current()
    return [*pe.inline_jaxpr_into_trace(trace, source, jaxpr, consts_of(closed), *operands)]


def variables_of(values: Sequence[Any]) -> frozenset[Var]:
    """What these tracers stand for in the jaxpr that is being built."""
    atoms = (getattr(value, "val", None) for value in values if isinstance(value, jax.core.Tracer))
    return frozenset(atom for atom in atoms if isinstance(atom, Var))


def struct_of(aval: Any) -> Any:
    """What to pass to `make_jaxpr` for an input of this type."""
    sharding = aval.sharding if not aval.sharding.mesh.empty else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def function_of(jaxpr: Jaxpr) -> tuple[str, str | None]:
    """The name and file of the function that a jaxpr was traced from."""
    info = open_jaxpr(jaxpr).debug_info
    return info.func_name, info.func_filename


def derivatives_around(eqn: Equation) -> int:
    """For an equation of a backward pass, how many derivatives were being taken of that pass."""
    parts = eqn.source_info.name_stack.stack
    names = [part.name for part in parts if type(part) is source_info_util.Transform]
    return names[: names.index("transpose")].count("jvp") if "transpose" in names else 0


def origin_of(jaxpr: Jaxpr) -> str:
    """Text that is the same for a function's jaxpr and for every jaxpr that JAX derives from it."""
    return str(open_jaxpr(jaxpr).debug_info.func_src_info)


def aval_of(value: Any) -> Any | None:
    """The abstract value of an array, a tracer or a scalar. None for anything else."""
    try:
        return shaped_abstractify(value)
    except (TypeError, ValueError, OverflowError):
        return None


def is_checking_leaks() -> bool:
    return bool(jax.check_tracer_leaks.value)


def is_x64() -> bool:
    return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


def constants_of(jaxpr: Jaxpr) -> dict[Var, Any]:
    return dict(zip(open_jaxpr(jaxpr).constvars, consts_of(jaxpr), strict=False))


def places_arrays(eqn: Equation) -> bool:
    """Whether a jit has shardings of its own, which its body alone would not apply."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return not all(isinstance(x, sharding_impls.UnspecifiedValue) for x in shardings)
