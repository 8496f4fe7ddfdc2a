"""A `shard_map` or a Pallas kernel as an ordinary jaxpr for one device, with the user's lines."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax._src import source_info_util

from .jaxprs import Equation, Jaxpr, Literal, bodies_of, open_jaxpr
from .rewriting import CALLS, CUSTOM_CALLS, manual_axes, scan_counts
from .silencing import replaying

_UNCHANGED = ("pvary", "pbroadcast", "mesh_cast", "reshard", "sharding_constraint")
_SUMS = ("psum", "psum2", "psum_invariant")


def expanded(eqn: Equation) -> Jaxpr | None:
    """None for any other equation, and for one that uses what only a real mesh or kernel has."""
    expand = {"shard_map": _over_shards, "pallas_call": _over_grid}.get(eqn.primitive.name)
    if expand is None:
        return None
    types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]
    try:
        with replaying():
            return jax.make_jaxpr(expand(eqn))(*types)
    except Exception:  # JAX has no one error for a primitive that is out of place.
        return None


def _over_grid(eqn: Equation) -> Callable[..., Any]:
    from jax._src.pallas import hlo_interpreter

    params = {name: value for name, value in eqn.params.items() if name != "interpret"}
    return partial(hlo_interpreter.pallas_call_hlo_interpret, **params)


def _over_shards(eqn: Equation) -> Callable[..., Any]:
    """Each mesh axis becomes a `vmap` of the same name, which serves its collectives too."""
    function: Callable[..., Any] = partial(_evaluate, eqn.params["jaxpr"])
    for name, size in reversed(eqn.params["mesh"].shape.items()):
        if name in manual_axes(eqn):
            axes = (
                [_axis_of(x, name) for x in eqn.params[key]] for key in ("in_specs", "out_specs")
            )
            function = partial(_mapped, function, name, size, *axes)
    return function


def _axis_of(spec: Any, name: str) -> int | None:
    parts = (x if isinstance(x, tuple) else (x,) for x in spec)
    return next((axis for axis, names in enumerate(parts) if name in names), None)


def _mapped(
    function: Any, name: str, size: int, in_axes: Any, out_axes: Any, *arrays: Any
) -> list[Any]:
    def cut(x: Any, axis: int | None) -> Any:
        return x if axis is None else x.reshape(*x.shape[:axis], size, -1, *x.shape[axis + 1 :])

    def joined(x: Any, axis: int | None) -> Any:
        return x[0] if axis is None else x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])

    def each(*shards: Any) -> tuple[Any, ...]:
        return tuple(function(*shards))

    stacked = tuple(axis or 0 for axis in out_axes)
    mapped = jax.vmap(each, tuple(in_axes), stacked, axis_name=name, axis_size=size)
    return [*map(joined, mapped(*map(cut, arrays, in_axes)), out_axes)]


def _evaluate(closed: Jaxpr, *inputs: Any) -> list[Any]:
    jaxpr = open_jaxpr(closed)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False))

    def read(atom: Any) -> Any:
        return atom.val if type(atom) is Literal else known[atom]

    for eqn in jaxpr.eqns:
        stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=stack):
            known.update(zip(eqn.outvars, _off_mesh(eqn, [*map(read, eqn.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def _off_mesh(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    bodies = [partial(_evaluate, body) for _, body in bodies_of(eqn)]
    if name in _UNCHANGED:
        return operands
    if name in _SUMS:
        return [jax.lax.psum(x, params["axes"]) for x in operands]
    if name in (*CALLS, *CUSTOM_CALLS, "remat2"):
        return bodies[0](*operands)
    if name == "cond":
        return [*jax.lax.switch(operands[0], bodies, *operands[1:])]
    if name == "scan":
        fixed, carried = scan_counts(eqn)

        def step(carry: Any, rows: Any) -> Any:
            results = bodies[0](*operands[:fixed], *carry, *rows)
            return results[:carried], results[carried:]

        first, sliced = operands[fixed : fixed + carried], operands[fixed + carried :]
        carry, stacked = jax.lax.scan(step, first, sliced, params["length"], params["reverse"])
        return [*carry, *stacked]
    params = {key: None if key.endswith("sharding") else value for key, value in params.items()}
    results = eqn.primitive.bind(*operands, **params)
    return results if eqn.primitive.multiple_results else [results]
