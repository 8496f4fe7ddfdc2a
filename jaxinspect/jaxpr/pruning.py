"""Making an equation of an operation that ran, and cutting a jaxpr down to some of its results."""

from collections.abc import Sequence
from typing import Any

from .._jax import core, pe, source_info_util
from .jaxprs import ClosedJaxpr, Equation, Jaxpr, open_jaxpr


def equation_of(
    primitive: Any, inputs: Sequence[Any], params: Any, outputs: Sequence[Any], source: Any
) -> Equation:
    """`inputs` and `outputs` are abstract values."""
    invars, outvars = [*map(core.Var, inputs)], [*map(core.Var, outputs)]
    source = source or source_info_util.new_source_info()
    return core.new_jaxpr_eqn(invars, outvars, primitive, params, set(), source)


def pruned(closed: Jaxpr, wanted: Sequence[bool]) -> tuple[Jaxpr, list[Any], list[bool]]:
    """A jaxpr of the wanted results, the constants that it takes first, and the inputs used."""
    consts = list(closed.consts)
    jaxpr, used = pe.dce_jaxpr(pe.convert_constvars_jaxpr(open_jaxpr(closed)), list(wanted))
    kept = [x for x, is_used in zip(consts, used, strict=False) if is_used]
    return ClosedJaxpr(jaxpr, []), kept, list(used[len(consts) :])
