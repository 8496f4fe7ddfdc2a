"""Lets equal equations share their derivative.

JAX works out a bare primitive's derivative anew each time, but caches that of a jit, which is why
`jnp` functions are jits. An inlined jit leaves no trace in the result.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import jax

from .._jax import api
from .jaxprs import Equation, Jaxpr, Literal, bodies_of, open_jaxpr, struct_of, with_equations

_FEWEST_REPEATS = 8
_INLINE = api.Inline.JAX_EARLY if hasattr(api, "Inline") else True


def with_shared_derivatives(closed: Jaxpr) -> Jaxpr:
    """A copy in which each plain top-level equation that recurs calls an inlined jit."""
    jaxpr = open_jaxpr(closed)
    keys = [_key_of(eqn) for eqn in jaxpr.eqns]
    counts = Counter(keys)
    calls: dict[Hashable, Equation] = {}
    eqns = []
    for eqn, key in zip(jaxpr.eqns, keys, strict=True):
        if key is not None and counts[key] >= _FEWEST_REPEATS:
            if key not in calls:
                calls[key] = _as_call(eqn)
            call = calls[key]
            variables = [atom for atom in eqn.invars if type(atom) is not Literal]
            eqn = eqn.replace(primitive=call.primitive, params=call.params, invars=variables)
        eqns.append(eqn)
    return with_equations(closed, eqns)


def _key_of(eqn: Equation) -> Hashable | None:
    atoms = [(x.aval, repr(x.val)) if type(x) is Literal else x.aval for x in eqn.invars]
    is_plain = not (
        eqn.effects
        or bodies_of(eqn)
        or any(type(x) is Literal and x.aval.shape for x in eqn.invars)
    )
    key = eqn.primitive, tuple(eqn.params.items()), tuple(atoms)
    try:
        hash(key)
    except TypeError:
        return None
    return key if is_plain and any(type(x) is not Literal for x in eqn.invars) else None


def _as_call(eqn: Equation) -> Equation:
    def operation(*arrays: Any) -> Any:
        given = iter(arrays)
        operands = [x.val if type(x) is Literal else next(given) for x in eqn.invars]
        return eqn.primitive.bind(*operands, **eqn.params)

    types = [struct_of(x.aval) for x in eqn.invars if type(x) is not Literal]
    with eqn.ctx.manager:
        (call,) = open_jaxpr(jax.make_jaxpr(jax.jit(operation))(*types)).eqns
    return call.replace(params=call.params | {"inline": _INLINE})
