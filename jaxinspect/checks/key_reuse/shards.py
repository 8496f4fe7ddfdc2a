"""Judges a draw that is equal on several shards of a `shard_map` or a `pmap`.

That is right for whatever the shards hold in common, such as initial weights. It is wrong as the
noise or the mask of data that differs among them.
"""

import math
from collections.abc import Sequence
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from ...jaxpr import jaxprs
from ...jaxpr.dataflow import ForwardAnalysis
from ...jaxpr.jaxprs import Equation
from ...jaxpr.mesh_axes import is_along, mentions, unifies
from ..shard_taps import mapped_axes, shard_maps_along
from .uses import KeyUse, is_key_like

_APPLYING = {"add", "sub", "mul", "div", "select_n", "lt", "le", "gt", "ge"}


class Sharing(NamedTuple):
    axis: Any
    is_harmful: bool
    effect: str


class _Fact(Flag):
    NONE = 0
    DRAWN = auto()
    """Made from the draw, and still equal on all shards."""
    DATA = auto()
    """Made from an array that is divided among the shards."""
    POSITION = auto()
    """It differs in another way, as the shard's index does."""
    UNIFIED = auto()
    """Made from an array that a collective has made equal on all shards."""
    NOISED = auto()
    """Made from data to which the draw was applied element by element."""


def sharing_of(use: KeyUse) -> Sharing | None:
    """What it does that shards have one key, or None if they need to agree."""
    if use.is_split or use.action == "permutation" or not use.shape:
        return None
    found = [
        sharing
        for eqn in shard_maps_along(use.eqn_path)
        for axis in mapped_axes(eqn)
        if axis in use.shared_along and (sharing := _sharing_along(use, eqn, axis))
    ]
    return max(found, key=lambda x: x.is_harmful, default=None)


def _sharing_along(use: KeyUse, eqn: Equation, axis: Any) -> Sharing | None:
    body, eqns = jaxprs.open_jaxpr(eqn.params["jaxpr"]), [x.eqn for x in use.eqn_path]
    flow = _Flow(eqns[[*map(id, eqns)].index(id(eqn)) + 1 :], axis)
    inputs = [
        _fact_of_input(var.aval) if mentions(spec, axis) else _Fact.NONE
        for var, spec in zip(body.invars, eqn.params["in_specs"], strict=True)
    ]
    results = [*zip(flow.run(body, inputs), body.outvars, eqn.params["out_specs"], strict=True)]
    if noised := [(var, spec) for fact, var, spec in results if _Fact.NOISED in fact]:
        are_scores = all(_size(var.aval) == 1 and mentions(spec, axis) for var, spec in noised)
        # What has the shape of a sum over the shards is a parameter, a gradient or a partial sum.
        are_replicas = flow.noised_shapes <= flow.summed_shapes
        is_harmful = not (are_replicas or (are_scores and not use.is_differentiated))
        return Sharing(axis, is_harmful, "They are applied to each shard's own data.")
    blocks = [
        var.aval for fact, var, spec in results if _Fact.DRAWN in fact and mentions(spec, axis)
    ]
    # Under a gradient the results include residuals, which are stacked whether or not they differ.
    if not blocks or use.is_differentiated:
        return None
    if all(x.shape[0] == 1 for x in blocks):
        return Sharing(axis, False, "The result is a stack of equal copies, as replicas need.")
    return Sharing(axis, True, "The result is one block, repeated.")


def _fact_of_input(aval: Any) -> _Fact:
    """Keys are compared by value. One number for each shard is a setting, not data."""
    if is_key_like(aval):
        return _Fact.NONE
    return _Fact.DATA if _size(aval) > 1 else _Fact.POSITION


def _size(aval: Any) -> int:
    return math.prod(aval.shape)


class _Flow(ForwardAnalysis[_Fact]):
    """Follows one draw through the body of a `shard_map`, with regard to one mesh axis."""

    bottom = _Fact.NONE
    visits_unreached = True

    def __init__(self, path: Sequence[Equation], axis: Any) -> None:
        self._path, self._axis = [*map(id, path)], axis
        self._drawn = path[-1].outvars[0].aval
        self._stack: list[int] = []
        self.noised_shapes: set[tuple[int, ...]] = set()
        self.summed_shapes: set[tuple[int, ...]] = set()

    def join(self, facts: Sequence[_Fact]) -> _Fact:
        return reduce(or_, facts, _Fact.NONE)

    def apply(self, eqn: Any, operands: Sequence[_Fact]) -> Sequence[_Fact]:
        self._stack.append(id(eqn))
        is_draw = self._stack == self._path
        if is_draw:  # Its parameters may be data, as the rates of `poisson` are.
            avals = [self._drawn, *(x.aval for x in eqn.invars)]
            results = [self._combined([_Fact.DRAWN, *operands], avals, True)] * len(eqn.outvars)
        else:
            results = [*super().apply(eqn, operands)]
        self._stack.pop()
        return results

    def transfer(self, eqn: Any, operands: Sequence[_Fact]) -> Sequence[_Fact]:
        name = eqn.primitive.name
        if unifies(eqn, self._axis):
            if name.startswith("psum"):
                self.summed_shapes.update(x.aval.shape for x in eqn.outvars)
            kept = self.join(operands) & _Fact.NOISED
            return [kept | _Fact.UNIFIED if _size(x.aval) > 1 else kept for x in eqn.outvars]
        fact = self._combined(operands, [x.aval for x in eqn.invars], name in _APPLYING)
        if is_along(eqn, self._axis) and name in ("axis_index", "all_to_all", "reduce_scatter"):
            fact = fact & ~_Fact.DRAWN | _Fact.POSITION
        return [fact] * len(eqn.outvars)

    def _combined(self, facts: Sequence[_Fact], avals: Sequence[Any], is_applied: bool) -> _Fact:
        fact, pairs = self.join(facts), [*zip(facts, avals, strict=True)]
        if _Fact.DRAWN not in fact or not fact & (_Fact.DATA | _Fact.POSITION | _Fact.UNIFIED):
            return fact
        draws, data = ([y for x, y in pairs if kind in x] for kind in (_Fact.DRAWN, _Fact.DATA))
        noised = {y.shape for x in draws for y in data if is_applied and self._covers(x, y)}
        self.noised_shapes |= noised
        return fact & ~_Fact.DRAWN | (_Fact.NOISED if noised else _Fact.NONE)

    def _covers(self, noise: Any, data: Any) -> bool:
        """True if each row of the data has numbers of its own. Else its rows share them anyway."""
        is_by_row = self._drawn.shape[:1] == noise.shape[:1] == data.shape[:1]
        return bool(is_by_row or _size(self._drawn) == _size(data))
