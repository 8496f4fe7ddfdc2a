"""Lets JAX work out the derivative of a repeated equation only once.

JAX caches the derivative of a jit, which makes that of a `jnp` function cheap. In a jaxpr those
jits have been inlined, so it would run a primitive's rule again for every layer. This puts equal
equations back into one inlined jit, which leaves no trace in the derivative.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from .._jax import shims, source_info_util
from ..hooks import events
from ..jaxpr.building import closed_over
from ..jaxpr.jaxprs import Equation, Jaxpr, Var, evaluate, open_jaxpr, replace_jaxpr, struct_of
from ..model.primitives import ELEMENTWISE

_WORTH_SHARING = 4
_SHARED = ELEMENTWISE | {
    *("broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze", "transpose"),
    *("conv_general_dilated", "dot_general", "reduce_max", "reduce_sum"),
}
"""Primitives with plain rules. In a jit, JAX would prune what a more involved rule makes."""


def with_repeats_shared(jaxpr: Jaxpr, wrt: Iterable[int]) -> Jaxpr:
    """A copy that is only for differentiating with respect to the inputs at `wrt`."""
    inner = open_jaxpr(jaxpr)
    eqns, constants = list(inner.eqns), set(inner.constvars)
    # Only a jit that is the whole function is entered: JAX caches one that is called again.
    if [x.primitive.name for x in eqns] == ["jit"]:
        eqns = [_with_body_shared(eqns[0], {inner.invars[index] for index in wrt})]
    positions = defaultdict(list)
    for position, eqn in enumerate(eqns):
        variables = _variables_of(eqn)
        # JAX folds what a rule computes from a constant, which a jit would hide.
        if variables and constants.isdisjoint(variables) and (kind := _kind_of(eqn)):
            positions[kind].append(position)
    for equal in positions.values():
        if len(equal) >= _WORTH_SHARING and (jit := _inlined_jit_of(eqns[equal[0]])):
            for position in equal:
                eqn = eqns[position]
                eqns[position] = eqn.replace(
                    primitive=jit.primitive, params=jit.params, invars=_variables_of(eqn)
                )
    return replace_jaxpr(jaxpr, eqns=eqns) if eqns != inner.eqns else jaxpr


def _variables_of(eqn: Equation) -> list[Var]:
    return [x for x in eqn.invars if isinstance(x, Var)]


def _with_body_shared(jit: Equation, varied: set[Var]) -> Equation:
    """Only a body that is sure to be differentiated is changed. Any other would keep our jits."""
    wrt = [index for index, x in enumerate(jit.invars) if type(x) is Var and x in varied]
    if not wrt:
        return jit
    return jit.replace(params=jit.params | {"jaxpr": with_repeats_shared(jit.params["jaxpr"], wrt)})


def _kind_of(eqn: Equation) -> Hashable:
    """Equal for equations with the same derivative. None for one that must stay as it is."""
    if eqn.primitive.name not in _SHARED:
        return None
    avals = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    literals = [None if isinstance(x, Var) else np.asarray(x.val).tobytes() for x in eqn.invars]
    kind = eqn.primitive, eqn.ctx, *eqn.params.items(), *avals, *literals
    try:
        hash(kind)
    except TypeError:  # JAX asks for hashable parameters, but not of every primitive.
        return None
    return kind


def _inlined_jit_of(eqn: Equation) -> Equation | None:
    """A jit that holds just this equation and its literals, if JAX makes one of the same types."""
    operands = [Var(x.aval) if isinstance(x, Var) else x for x in eqn.invars]
    # The jit's own equation has the source, which JAX gives to all that it inlines.
    alone = eqn.replace(invars=operands, source_info=source_info_util.new_source_info())
    body = closed_over(eqn.primitive.name, _variables_of(alone), [alone], alone.outvars)

    def function(*arrays: Any) -> list[Any]:
        return evaluate(body, arrays)

    with events.unrecorded(), eqn.ctx.manager:
        traced = jax.make_jaxpr(jax.jit(function))(*map(struct_of, body.in_avals))
    eqns = open_jaxpr(traced).eqns
    is_jit = [x.primitive.name for x in eqns] == ["jit"]  # Not under `jax.disable_jit`.
    if not is_jit or [x.aval for x in eqns[0].invars] != list(body.in_avals):
        return None
    inline = shims.jit_info(jax.jit(function, inline=True)).inline
    return eqns[0].replace(params=eqns[0].params | {"inline": inline})
