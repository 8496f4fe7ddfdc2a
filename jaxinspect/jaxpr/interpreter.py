"""Evaluates a jaxpr under a trace, with a rule that may replace any equation.

A rule may also give auxiliary outputs, which `rebuild_control_flow` carries out of calls, branches
and loops, as `checkify` does with its errors.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.jaxprs import bind_arguments
from ..model.primitives import CALLS, CONTROL_FLOW
from ..pysource.frames import Owner
from ..pysource.functions import owner_of_function
from .bodies import LoopLayout, bodies_of
from .jaxprs import Atom, Equation, Jaxpr, Literal, Var, consts_of, open_jaxpr

Aux = dict[int, Any]
"""Arrays that a body gives beside its results. Each loop around it adds a leading axis, by step."""
WithAux = tuple[list[Any], Aux]
Rule = Callable[[int, Equation, list[Any]], WithAux]
"""Takes an equation's position in its jaxpr, the equation, and its operands."""
BodyFunction = Callable[..., WithAux]

REBUILDABLE = CALLS | CONTROL_FLOW
"""The primitives that `rebuild_control_flow` takes."""


def interpret(
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    rule: Rule,
    *,
    only: Iterable[int] | None = None,
    constants: Mapping[int, Any] = {},
) -> WithAux:
    """Apply `rule` to each equation in turn, and return the results and all auxiliary outputs.

    Args:
        only: The positions of the equations to evaluate. What the others give is read as None.
        constants: By `id`, what to use in place of a captured array or a literal.
    """
    inner = open_jaxpr(jaxpr)
    env: dict[Var, Any] = dict(zip(inner.invars, inputs, strict=True))
    for var, value in zip(inner.constvars, consts_of(jaxpr), strict=False):
        env[var] = constants.get(id(value), value)

    def read(atom: Atom) -> Any:
        if not isinstance(atom, Literal):
            return env.get(atom) if only is not None else env[atom]
        if id(atom.val) in constants:
            return constants[id(atom.val)]
        return np.asarray(atom.val, atom.aval.dtype)

    aux: Aux = {}
    for position in range(len(inner.eqns)) if only is None else sorted(only):
        eqn = inner.eqns[position]
        results, eqn_aux = rule(position, eqn, [*map(read, eqn.invars)])
        env.update(zip(eqn.outvars, results, strict=False))
        aux |= eqn_aux
    return [*map(read, inner.outvars)], aux


def bind(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Apply a primitive with the parameters of an equation."""
    functions, bound = bind_arguments(primitive, params)
    results = primitive.bind(*functions, *as_operands(primitive, operands), **bound)
    return list(results) if primitive.multiple_results else [results]


def as_operands(primitive: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """JAX's own primitives take NumPy arrays too. A library's may count on JAX's."""
    if owner_of_function(primitive.impl) is Owner.JAX:
        return operands
    return [jnp.asarray(x) if isinstance(x, np.ndarray | np.generic) else x for x in operands]


def zeros_of(type_: Any, rows: int | None = None) -> Any:
    """Zeros of a type, or so many rows of them. Under explicit sharding, the type includes that."""
    spec = getattr(type_.sharding, "spec", ())
    shape, spec = (type_.shape, spec) if rows is None else ((rows, *type_.shape), (None, *spec))
    return jnp.zeros(shape, type_.dtype, out_sharding=jax.P(*spec) if any(spec) else None)


def zeros_like_results(eqn: Equation) -> list[Any]:
    return [zeros_of(var.aval) for var in eqn.outvars]


def rebuild_control_flow(
    eqn: Equation,
    evaluate_body: Callable[[int, Jaxpr, Sequence[Any]], WithAux],
    operands: Sequence[Any],
    while_rows: int | None = None,
) -> WithAux:
    """Stage the same branch or loop around other bodies. A call is inlined.

    Args:
        evaluate_body: Takes the index of one of the equation's bodies, that body, and its inputs.
        while_rows: The number of steps whose auxiliary outputs a while loop keeps. With None they
            must be boolean, and the loop gives whether any step set each.
    """

    def call(index: int, body: Jaxpr, *inputs: Any) -> WithAux:
        return evaluate_body(index, body, inputs)

    bodies = [partial(call, index, body) for index, (_, body) in enumerate(bodies_of(eqn))]
    match eqn.primitive.name:
        case "cond":
            return _cond(bodies, operands)
        case "scan":
            return _scan(eqn, bodies[0], operands)
        case "while":
            return _while(eqn, bodies[0], bodies[1], operands, while_rows)
    return bodies[0](*operands)


def where_running(is_running: Any, results: Sequence[Any], carry: Sequence[Any]) -> list[Any]:
    """Under vmap, a batch element that has left a while loop keeps its carry."""
    if not np.ndim(is_running):
        return list(results)
    return [
        jnp.where(jnp.expand_dims(is_running, range(is_running.ndim, new.ndim)), new, old)
        for new, old in zip(results, carry, strict=True)
    ]


def _cond(branches: Sequence[BodyFunction], operands: Sequence[Any]) -> WithAux:
    """The auxiliary outputs of a branch that is not taken are zeros."""
    index, *inputs = operands
    types = {key: x for f in branches for key, x in jax.eval_shape(f, *inputs)[1].items()}
    zeros = jax.tree.map(zeros_of, types)

    def padded(branch: BodyFunction, *inputs: Any) -> WithAux:
        results, aux = branch(*inputs)
        return results, zeros | aux

    outputs: WithAux = jax.lax.switch(index, [partial(padded, x) for x in branches], *inputs)
    return outputs


def _scan(eqn: Equation, body: BodyFunction, operands: Sequence[Any]) -> WithAux:
    _, consts, init, xs = LoopLayout.of(eqn).split(operands)

    def step(carry: Any, x: Any) -> Any:
        results, aux = body(*consts, *carry, *x)
        return results[: len(init)], (results[len(init) :], aux)

    length, reverse = eqn.params["length"], eqn.params["reverse"]
    carry, (ys, aux) = jax.lax.scan(step, init, xs, length, reverse)
    return [*carry, *ys], jax.tree.map(lambda x: x[::-1], aux) if reverse else aux


def _while(
    eqn: Equation, test: BodyFunction, body: BodyFunction, operands: Sequence[Any], rows: int | None
) -> WithAux:
    test_consts, consts, init, _ = LoopLayout.of(eqn).split(operands)

    def is_running(carry: Any) -> Any:
        return test(*test_consts, *carry)[0][0]

    def step(state: Any) -> Any:
        index, carry, kept = state
        results, aux = body(*consts, *carry)
        kept = jax.tree.map(
            lambda x, y: x.at[index].set(y, mode="drop") if rows else x | y, kept, aux
        )
        return index + 1, where_running(is_running(carry), results, carry), kept

    types = jax.eval_shape(body, *consts, *init)[1]
    zeros = jax.tree.map(lambda x: zeros_of(x, rows or 1), types)
    _, carry, kept = jax.lax.while_loop(lambda x: jnp.any(is_running(x[1])), step, (0, init, zeros))
    return carry, kept
