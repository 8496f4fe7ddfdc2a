"""Puts jaxprs together from equations, and cuts one down to some of its results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from jax.api_util import shaped_abstractify
from jax.interpreters.partial_eval import dce_jaxpr

from .._jax import core, pe, source_info_util
from .._jax.jaxprs import new_jaxpr
from .bodies import bodies_in, bodies_of
from .jaxprs import (
    Atom,
    ClosedJaxpr,
    Equation,
    Jaxpr,
    Literal,
    OpenJaxpr,
    Var,
    evaluate,
    new_equation,
    open_jaxpr,
    replace_jaxpr,
)


def copy_equation(eqn: Equation, renamed: Mapping[Var, Atom], **changes: Any) -> Equation:
    """A copy of `eqn` on other variables. `renamed` maps its inputs and its outputs."""

    def read(atom: Any) -> Any:
        return atom if type(atom) is Literal else renamed[atom]

    # Later releases name the reference that an effect is on by its variable, not its position.
    effects = {
        x.replace(read(x.input)) if isinstance(getattr(x, "input", None), Var) else x
        for x in eqn.effects
    }
    invars, outvars = list(map(read, eqn.invars)), list(map(read, eqn.outvars))
    return eqn.replace(invars=invars, outvars=outvars, effects=effects, **changes)


def rebuild(
    like: Jaxpr, eqns: Sequence[Equation], outvars: Sequence[Atom], constants: Mapping[Var, Any]
) -> Jaxpr:
    """A jaxpr with the inputs of `like`, and closed if that is."""
    inner = open_jaxpr(like)
    effects = pe.make_jaxpr_effects(list(constants), inner.invars, outvars, eqns)
    jaxpr = new_jaxpr(
        list(constants), inner.invars, outvars, eqns, effects, inner.debug_info, inner.is_high
    )
    if not isinstance(like, ClosedJaxpr):
        return cast(OpenJaxpr, jaxpr)
    if isinstance(jaxpr, ClosedJaxpr):  # From JAX 0.12, an open jaxpr is of this class too.
        extra: dict[str, Any] = {"consts": list(constants.values())}
        extra |= {"constvars": [*constants], "invars": inner.invars, "debug_info": inner.debug_info}
        return cast(ClosedJaxpr, jaxpr.replace(**extra))
    return ClosedJaxpr(jaxpr, list(constants.values()))


def as_function(eqn: Equation) -> Callable[..., list[Any]]:
    """A function that applies one equation, custom rules and all, to other operands."""
    invars = [Var(atom.aval) for atom in eqn.invars]
    outvars = [Var(var.aval) for var in eqn.outvars]
    # It keeps its source info: JAX caches a rule with the lines of its first trace.
    alone = eqn.replace(invars=invars, outvars=outvars)
    jaxpr = closed_over(eqn.primitive.name, invars, [alone], outvars)
    return lambda *operands: evaluate(jaxpr, operands)


def closed_over(
    name: str, invars: Sequence[Var], eqns: Sequence[Equation], outvars: Sequence[Atom]
) -> ClosedJaxpr:
    """A closed jaxpr with no constants."""
    info = core.DebugInfo("jaxinspect", name, ("",) * len(invars), ("",) * len(outvars))
    effects = frozenset(x for eqn in eqns for _, body in bodies_of(eqn) for x in body.effects)
    effects = effects.union(*(eqn.effects for eqn in eqns))
    return ClosedJaxpr(new_jaxpr([], invars, outvars, eqns, effects, info), [])


def of_equation(
    primitive: Any,
    types: Sequence[Any],
    params: dict[str, Any],
    results: Sequence[Any],
    source: Any,
    like: Jaxpr,
) -> Jaxpr:
    """A closed jaxpr of one equation, with the name and argument names of `like`."""
    ins, outs = [*map(Var, types)], [Var(shaped_abstractify(x)) for x in results]
    effects = {x for _, body in bodies_in(params) for x in body.effects}
    closed = closed_over(
        "", ins, [new_equation(ins, outs, primitive, params, effects, source)], outs
    )
    inner = open_jaxpr(like).debug_info
    names = [*(inner.arg_names or ())][-len(ins) :]
    paths = inner.result_paths if isinstance(inner.result_paths, tuple) else ()
    info = inner._replace(
        arg_names=("",) * (len(ins) - len(names)) + tuple(names),
        result_paths=paths if len(paths) == len(outs) else ("",) * len(outs),
    )
    return with_debug_info(closed, info)


def with_debug_info(closed: Jaxpr, info: Any) -> Jaxpr:
    return replace_jaxpr(closed, debug_info=info)


def equation_of(
    primitive: Any, inputs: Sequence[Any], params: Any, outputs: Sequence[Any], source: Any
) -> Equation:
    """An equation on new variables. `inputs` and `outputs` are abstract values."""
    invars, outvars = [*map(Var, inputs)], [*map(Var, outputs)]
    source = source or source_info_util.new_source_info()
    return new_equation(invars, outvars, primitive, params, set(), source)


def pruned(
    closed: ClosedJaxpr, wanted: Sequence[bool]
) -> tuple[ClosedJaxpr, list[Any], list[bool]]:
    """Eliminate dead code. Returns the jaxpr, the constants it takes first, and the inputs used."""
    consts, inner = list(closed.consts), closed.jaxpr
    jaxpr, used = dce_jaxpr(pe.convert_constvars_jaxpr(inner), list(wanted))
    kept = [x for x, is_used in zip(consts, used, strict=False) if is_used]
    return ClosedJaxpr(jaxpr, []), kept, list(used[len(consts) :])
