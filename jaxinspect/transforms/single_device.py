"""A `shard_map` or a Pallas kernel as an ordinary jaxpr for one device, with the user's lines."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import batching, mlir

from .._jax import api_util, core, source_info_util
from .._jax.jaxprs import manual_axes
from ..hooks import tags
from ..hooks.replaying import replaying
from ..jaxpr.bodies import bodies_of
from ..jaxpr.interpreter import REBUILDABLE, WithAux, as_operands, interpret, rebuild_control_flow
from ..jaxpr.jaxprs import ClosedJaxpr, Equation, Jaxpr, open_jaxpr
from ..model.primitives import CALLS, PLACEMENTS

_UNCHANGED = PLACEMENTS - {"device_put"}
_SUMS = ("psum", "psum2", "psum_invariant")

SHARD_AXES = core.Primitive("shard_axes")
"""Does nothing. Its `axes` say which axes of its operand stand for the mesh's, by their names.

`vmap` puts its axis wherever each primitive's rule likes, and only a rule is told where.
"""
SHARD_AXES.multiple_results = True
SHARD_AXES.def_abstract_eval(lambda _, axes: [])
SHARD_AXES.def_impl(lambda _, axes: [])
mlir.register_lowering(SHARD_AXES, lambda _context, _, axes: [])


def _note_axis(mapped: Any, operands: Any, places: Any, axes: Any) -> tuple[Any, Any]:
    if (place := places[0]) is not None:
        axes = (mapped.name, place), *((name, n + (n >= place)) for name, n in axes)
    return SHARD_AXES.bind(*operands, axes=axes), []


batching.fancy_primitive_batchers[SHARD_AXES] = _note_axis


def expanded(eqn: Equation, is_backward: bool = False) -> ClosedJaxpr | None:
    """A `shard_map` or a `pallas_call` as a plain jaxpr, in which `SHARD_AXES` marks each float.

    None for any other equation, and for one that needs a real mesh or kernel.
    """
    expand = {"shard_map": _WithShardAxes().over_shards, "pallas_call": over_grid}.get(
        eqn.primitive.name
    )
    if expand is None:
        return None

    def function(*arrays: Any) -> Any:
        with tags.backward_pass() if is_backward else nullcontext():
            return expand(eqn)(*arrays)

    return _staged(function, eqn.invars)


def shard_map_to_vmap(closed: Jaxpr) -> ClosedJaxpr | None:
    """The program with each `shard_map` replaced by `vmap`. None if one cannot be."""
    return _staged(_KeepingCalls().named(closed), open_jaxpr(closed).invars)


def _staged(function: Callable[..., Any], inputs: Sequence[Any]) -> ClosedJaxpr | None:
    types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in inputs]
    try:
        with replaying():
            return jax.make_jaxpr(function)(*types)
    except Exception:  # JAX has no one error for a primitive that is out of place.
        return None


def over_grid(eqn: Equation) -> Callable[..., Any]:
    from .._jax import hlo_interpreter  # Importing Pallas is slow.

    params = {name: value for name, value in eqn.params.items() if name != "interpret"}
    return partial(hlo_interpreter.pallas_call_hlo_interpret, **params)


class _Cut(NamedTuple):
    """How a mesh axis divides an array."""

    axis: int
    blocks: int
    """Into how many the array's axis is first divided, by mesh axes that are yet to be mapped."""


def _cut_of(spec: Any, name: str, unmapped: Mapping[str, int]) -> _Cut | None:
    for axis, part in enumerate(spec):
        names = part if isinstance(part, tuple) else (part,)
        if name in names:
            return _Cut(axis, math.prod(unmapped.get(x, 1) for x in names[: names.index(name)]))
    return None


def _mapped(
    function: Any, name: str, size: int, in_cuts: Any, out_cuts: Any, *arrays: Any
) -> list[Any]:
    def shards_of(x: Any, cut: _Cut | None) -> Any:
        if cut is None:
            return x
        before, after = x.shape[: cut.axis], x.shape[cut.axis + 1 :]
        x = jnp.moveaxis(x.reshape(*before, cut.blocks, size, -1, *after), cut.axis + 1, 0)
        return x.reshape(size, *before, -1, *after)

    def joined(x: Any, cut: _Cut | None) -> Any:
        if cut is None:
            return x[0]
        before, after = x.shape[1 : cut.axis + 1], x.shape[cut.axis + 2 :]
        x = jnp.moveaxis(x.reshape(size, *before, cut.blocks, -1, *after), 0, cut.axis + 1)
        return x.reshape(*before, -1, *after)

    def each(*shards: Any) -> tuple[Any, ...]:
        return tuple(function(*shards))

    in_axes = tuple(None if cut is None else 0 for cut in in_cuts)
    mapped = jax.vmap(each, in_axes, axis_name=name, axis_size=size)
    return [*map(joined, mapped(*map(shards_of, arrays, in_cuts)), out_cuts)]


class OneDevice:
    """Evaluates a jaxpr under a trace, without its mesh. A subclass can replace more."""

    _kept_calls = frozenset({"jit"})
    """They are not inlined, since JAX's own functions are known by their names."""

    def __init__(self, constants: Mapping[int, Any] = {}) -> None:
        """`constants` has what to use in place of a captured array, by its `id`."""
        self._constants = constants

    def evaluate(self, closed: Jaxpr, *inputs: Any) -> list[Any]:
        def rule(_position: int, eqn: Equation, operands: list[Any]) -> WithAux:
            stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=stack):
                return [*self.apply(eqn, operands)], {}

        return interpret(closed, inputs, rule, constants=self._constants)[0]

    def named(self, closed: Jaxpr) -> Callable[..., list[Any]]:
        """A function that evaluates a jaxpr, with the name, file and arguments of the original."""

        def function(*inputs: Any) -> list[Any]:
            return self.evaluate(closed, *inputs)

        info = open_jaxpr(closed).debug_info
        function.__name__ = info.func_name
        api_util.save_wrapped_fun_debug_info(function, info)
        return function

    def over_shards(self, eqn: Equation) -> Callable[..., Any]:
        """A `shard_map` as one `vmap` for each mesh axis, named so that collectives still work."""
        function: Callable[..., Any] = partial(self.evaluate, eqn.params["jaxpr"])
        inner: dict[str, int] = {}
        for name, size in reversed(eqn.params["mesh"].shape.items()):
            if name in manual_axes(eqn):
                specs = eqn.params["in_specs"], eqn.params["out_specs"]
                cuts = ([_cut_of(x, name, inner) for x in part] for part in specs)
                function = partial(_mapped, function, name, size, *cuts)
                inner[name] = size
        return function

    def apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in _UNCHANGED:
            return operands
        if name in _SUMS:
            return [jax.lax.psum(x, params["axes"]) for x in operands]
        if name == "shard_map":
            return [*self.over_shards(eqn)(*operands)]
        if name in self._kept_calls:
            return [*jax.jit(self.named(bodies_of(eqn)[0][1]))(*operands)]
        if name in REBUILDABLE:
            return rebuild_control_flow(
                eqn, lambda _, body, xs: (self.evaluate(body, *xs), {}), operands
            )[0]
        params = {key: None if key.endswith("sharding") else value for key, value in params.items()}
        results = eqn.primitive.bind(*as_operands(eqn.primitive, operands), **params)
        return results if eqn.primitive.multiple_results else [results]


class _KeepingCalls(OneDevice):
    """Layers may share one jaxpr, and then only the call around it tells them apart."""

    _kept_calls = CALLS


class _WithShardAxes(_KeepingCalls):
    def apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        results = super().apply(eqn, operands)
        for result in results:
            if jnp.issubdtype(result.dtype, jnp.inexact):
                SHARD_AXES.bind(result, axes=())
        return results
