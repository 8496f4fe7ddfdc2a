"""Copying and running single equations, and putting jaxprs together from them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._jax import core, pe, sharding_impls
from .jaxprs import ClosedJaxpr, Equation, Jaxpr, Literal, Var, evaluate, open_jaxpr, scan_layout

CALLS = ("jit", "closed_call", "call", "core_call", "eval_jaxpr")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")


def constants_of(jaxpr: Jaxpr) -> dict[Var, Any]:
    return dict(zip(open_jaxpr(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=True))


def fresh(var: Var) -> Var:
    return type(var)(var.aval)


def copy_equation(eqn: Equation, renamed: Mapping[Var, Var], **changes: Any) -> Equation:
    """`eqn` on other variables. `renamed` has its inputs and its outputs."""

    def read(atom: Any) -> Any:
        return atom if type(atom) is Literal else renamed[atom]

    # Later releases name the reference that an effect is on by its variable, not its position.
    effects = {
        x.replace(read(x.input)) if isinstance(getattr(x, "input", None), core.Var) else x
        for x in eqn.effects
    }
    invars, outvars = list(map(read, eqn.invars)), list(map(read, eqn.outvars))
    return eqn.replace(invars=invars, outvars=outvars, effects=effects, **changes)


def rebuild(
    like: Jaxpr, eqns: Sequence[Equation], outvars: Sequence[Var], constants: Mapping[Var, Any]
) -> Jaxpr:
    """A jaxpr with the inputs of `like`, and closed if that is."""
    inner = open_jaxpr(like)
    effects = pe.make_jaxpr_effects(list(constants), inner.invars, outvars, eqns)
    jaxpr = core.Jaxpr(
        list(constants), inner.invars, outvars, eqns, effects, inner.debug_info, inner.is_high
    )
    if not isinstance(like, ClosedJaxpr):
        return jaxpr
    if ClosedJaxpr is core.Jaxpr:
        extra: dict[str, Any] = {"consts": list(constants.values())}
        return jaxpr.replace(
            constvars=list(constants), invars=inner.invars, debug_info=inner.debug_info, **extra
        )
    return ClosedJaxpr(jaxpr, list(constants.values()))


def as_function(eqn: Equation) -> Callable[..., list[Any]]:
    """A function that applies one equation, custom rules and all, to other operands."""
    invars = [core.Var(atom.aval) for atom in eqn.invars]
    outvars = [core.Var(var.aval) for var in eqn.outvars]
    # It keeps its source info: JAX caches a rule with the lines of its first trace.
    alone = eqn.replace(invars=invars, outvars=outvars)
    info = core.DebugInfo(
        "jaxinspect", eqn.primitive.name, ("",) * len(invars), ("",) * len(outvars)
    )
    jaxpr = ClosedJaxpr(core.Jaxpr([], invars, outvars, [alone], eqn.effects, info), [])
    return lambda *operands: evaluate(jaxpr, operands)


def scan_counts(eqn: Equation) -> tuple[int, int]:
    return scan_layout(eqn.params)


def manual_axes(eqn: Equation) -> frozenset[Any]:
    """The mesh axes that a `shard_map` maps over."""
    return frozenset(eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes", ())))


def places_arrays(eqn: Equation) -> bool:
    """Whether a jit has shardings of its own, which its body alone would not apply."""
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return not all(isinstance(x, sharding_impls.UnspecifiedValue) for x in shardings)
