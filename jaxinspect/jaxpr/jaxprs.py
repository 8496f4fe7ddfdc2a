"""Reading jaxprs, whose shape changed in JAX 0.12."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from .._jax import core, source_info_util

Jaxpr = Any
Equation = Any
Var = Any

Literal: Any = core.Literal
# On JAX 0.12, importing `jax.extend` for this would make every warm function compile again.
JaxprEqn: Any = core.JaxprEqn
ClosedJaxpr: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)
JAXPR_TYPES = (core.Jaxpr, ClosedJaxpr)


@dataclass
class Equations:
    """A jaxpr, or a run of equations that never became one."""

    eqns: Sequence[Equation]
    invars: Sequence[Var] = ()
    constvars: Sequence[Var] = ()
    outvars: Sequence[Var] | None = None
    """None for a mere run, whose results are the values that it does not consume."""
    names: Mapping[Var, str] = field(default_factory=dict)
    output_names: Sequence[str] = ()
    consts: Sequence[Any] = ()
    """The values of the jaxpr's constants, where they are known."""
    digests: Mapping[Var, str] = field(default_factory=dict)
    """For a mere run, the digest of each array that it reads from outside."""
    classes: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By path, the class names of each layer among the arguments, with those of its bases."""
    captured: Mapping[Var, str] = field(default_factory=dict)
    """The paths of the constants that are parameters of a model which the function closes over."""


def open_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def equations_of(jaxpr: Jaxpr, names: Sequence[str] | None = None) -> Equations:
    """`names` are those of the last inputs; JAX's own are the default."""
    jaxpr, consts = open_jaxpr(jaxpr), getattr(jaxpr, "consts", ())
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


def bodies_of(eqn: Equation) -> list[tuple[str, Jaxpr]]:
    """The jaxprs in an equation's parameters, each with the parameter's name."""
    return bodies_in(eqn.params)


def bodies_in(params: Mapping[str, Any]) -> list[tuple[str, Jaxpr]]:
    found = []
    for name, value in params.items():
        if isinstance(value, JAXPR_TYPES):
            found.append((name, value))
        elif isinstance(value, tuple) and value and any(isinstance(x, JAXPR_TYPES) for x in value):
            found += [(name, item) for item in value if isinstance(item, JAXPR_TYPES)]
    return found


def map_bodies(params: Mapping[str, Any], change: Callable[[Jaxpr], Any]) -> dict[str, Any]:
    """The parameters with each jaxpr of `bodies_of` changed. Any other stays the same object."""

    def changed(value: Any) -> Any:
        if isinstance(value, JAXPR_TYPES):
            return change(value)
        if not isinstance(value, tuple) or not any(isinstance(x, JAXPR_TYPES) for x in value):
            return value
        items = [change(x) if isinstance(x, JAXPR_TYPES) else x for x in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", tuple)(items)

    return {name: changed(value) for name, value in params.items()}


def with_constants(jaxpr: Jaxpr, change: Callable[[Any], Any]) -> Jaxpr:
    """The jaxpr with each captured array changed, in nested jaxprs too. Itself if none is."""
    copies: dict[int, Jaxpr] = {}

    def rewrite(body: Jaxpr) -> Jaxpr:
        if id(body) not in copies:
            copy, eqns = body, open_jaxpr(body).eqns
            params = [map_bodies(eqn.params, rewrite) for eqn in eqns]
            pairs = [*zip(eqns, params, strict=True)]
            if any(new[key] is not old for eqn, new in pairs for key, old in eqn.params.items()):
                copy = with_equations(body, [eqn.replace(params=new) for eqn, new in pairs])
            consts = getattr(body, "consts", ())
            changed = [*map(change, consts)]
            if any(new is not old for new, old in zip(changed, consts, strict=True)):
                copy = copy.replace(consts=changed)
            copies[id(body)] = copy
        return copies[id(body)]

    return rewrite(jaxpr)


def walk(jaxpr: Jaxpr, seen: set[int] | None = None) -> Iterator[tuple[Equation, ...]]:
    """Each equation, behind those that enclose it. A shared jaxpr is visited once."""
    seen = set() if seen is None else seen
    if id(jaxpr) in seen:
        return
    seen.add(id(jaxpr))
    for eqn in open_jaxpr(jaxpr).eqns:
        yield (eqn,)
        for _, body in bodies_of(eqn):
            for path in walk(body, seen):
                yield (eqn, *path)


def evaluate(closed: Jaxpr, arrays: Sequence[Any]) -> list[Any]:
    return list(core.eval_jaxpr(open_jaxpr(closed), closed.consts, *arrays))


def carry_of(eqn: Equation, key: str) -> tuple[int, int]:
    """Where a loop's carry starts among the inputs of the body `key`, and its length."""
    params = eqn.params
    if eqn.primitive.name == "while" and key == "body_jaxpr":
        return params["body_nconsts"], len(eqn.outvars)
    return scan_layout(params) if eqn.primitive.name == "scan" else (0, 0)


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def with_equations(jaxpr: Jaxpr, eqns: Sequence[Equation]) -> Jaxpr:
    inner = open_jaxpr(jaxpr)
    copy = inner.replace(eqns=eqns)
    return copy if inner is jaxpr else jaxpr.replace(jaxpr=copy)


def closed_over(
    name: str, invars: Sequence[Var], eqns: Sequence[Equation], outvars: Sequence[Var]
) -> Jaxpr:
    """A closed jaxpr with no constants."""
    info = core.DebugInfo("jaxinspect", name, ("",) * len(invars), ("",) * len(outvars))
    effects = frozenset(x for eqn in eqns for _, body in bodies_of(eqn) for x in body.effects)
    effects = effects.union(*(eqn.effects for eqn in eqns))
    return ClosedJaxpr(core.Jaxpr([], invars, outvars, eqns, effects, info), [])


def of_equation(
    primitive: Any,
    types: Sequence[Any],
    params: dict[str, Any],
    results: Sequence[Any],
    source: Any,
    like: Jaxpr,
) -> Jaxpr:
    """A closed jaxpr of one equation, which passes for the function that `like` was traced from."""
    ins, outs = [*map(core.Var, types)], [core.Var(core.shaped_abstractify(x)) for x in results]
    effects = {x for _, body in bodies_in(params) for x in body.effects}
    closed = closed_over(
        "", ins, [core.new_jaxpr_eqn(ins, outs, primitive, params, effects, source)], outs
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
    copy = open_jaxpr(closed).replace(debug_info=info)
    return copy if open_jaxpr(closed) is closed else closed.replace(jaxpr=copy)


def variables_of(values: Sequence[Any]) -> frozenset[Var]:
    """What these tracers stand for in the jaxpr that is being built."""
    atoms = (getattr(value, "val", None) for value in values if isinstance(value, core.Tracer))
    return frozenset(atom for atom in atoms if isinstance(atom, core.Var))


def struct_of(aval: Any) -> Any:
    """What to pass to `make_jaxpr` for an input of this type."""
    sharding = aval.sharding if not aval.sharding.mesh.empty else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def function_of(jaxpr: Jaxpr) -> tuple[str, str | None]:
    """The name and file of the function that a jaxpr was traced from."""
    info = open_jaxpr(jaxpr).debug_info
    return info.func_name, info.func_filename


def derivatives_around(eqn: Equation) -> int:
    """Of an equation of a backward pass, how many derivatives were being taken of that pass."""
    parts = eqn.source_info.name_stack.stack
    names = [part.name for part in parts if type(part) is source_info_util.Transform]
    return names[: names.index("transpose")].count("jvp") if "transpose" in names else 0


def origin_of(jaxpr: Jaxpr) -> str:
    """Text that is the same for a function's jaxpr and for every jaxpr that JAX derives from it."""
    return str(open_jaxpr(jaxpr).debug_info.func_src_info)


def aval_of(value: Any) -> Any | None:
    """The abstract value of an array, a tracer or a scalar. None for anything else."""
    try:
        return core.shaped_abstractify(value)
    except (TypeError, ValueError, OverflowError):
        return None


def is_checking_leaks() -> bool:
    return bool(core.config.check_tracer_leaks.value)


def is_x64() -> bool:
    return bool(core.config.enable_x64.value)
