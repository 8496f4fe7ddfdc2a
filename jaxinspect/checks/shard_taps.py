"""Taps that also reach inside `shard_map`, on all shards at once.

To `Taps`, the `shard_map` is the tapped equation. Reading it evaluates its body up to the real tap,
under a `vmap` in place of each mesh axis, so it needs none of the mesh's devices.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._jax.jaxprs import manual_axes
from ..execute.taps import Reading, Tap, Taps
from ..hooks import tags
from ..jaxpr import jaxprs, side_effects
from ..jaxpr.bodies import Application, map_bodies
from ..jaxpr.dataflow import backward_slice
from ..jaxpr.interpreter import WithAux, interpret, rebuild_control_flow
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..jaxpr.paths import EqnPath, eqn_paths_to
from ..model.primitives import LOOPS
from ..recorder.entries import RecordedOperation
from ..runtime.settings import RunContext
from ..transforms.single_device import OneDevice

_WHILE_ROWS = 128
"""How many steps are read of a while loop inside a `shard_map`."""


class ShardTaps(Taps):
    """For taps that give a table of integers.

    A reading gets a trailing axis for each of `axes_along` its path.
    """

    def __init__(self, is_wanted: Callable[[Any], bool], may_compile: bool) -> None:
        super().__init__(self._is_or_holds_one, may_compile)
        self._is_target = is_wanted
        self._paths: dict[int, list[EqnPath]] = {}
        self._unreadable: set[int] = set()
        """By `id`, the parameters of the operations whose shards could not be evaluated."""

    def _is_or_holds_one(self, eqn: Any) -> bool:
        if eqn.primitive.name != "shard_map":
            return self._is_target(eqn)
        return self.may_compile and any(self._paths_in(eqn))

    def _paths_in(self, eqn: Application) -> Iterator[EqnPath]:
        return eqn_paths_to(eqn.params["jaxpr"], self._is_or_holds_one, self._paths)

    def eqn_paths(self, operation: RecordedOperation) -> list[EqnPath]:
        return [y for x in super().eqn_paths(operation) for y in self._continued(x)]

    def _continued(self, eqn_path: EqnPath) -> Iterator[EqnPath]:
        *outer, last = eqn_path
        if last.eqn.primitive.name != "shard_map":
            yield eqn_path
            return
        for inner in self._paths_in(last.eqn):
            is_forward = not any(is_backward(x.eqn) for x in inner)
            if is_forward and not any(is_batched_while(x.eqn) for x in inner[:-1]):
                yield from self._continued((*outer, last._replace(body=0), *inner))

    def read(
        self, operation: RecordedOperation, taps: Sequence[Tap], context: RunContext
    ) -> list[Reading]:
        outside = [x for x in taps if not shard_maps_along(x.eqn_path)]
        if len(outside) == len(taps):
            return super().read(operation, taps, context)
        if id(operation.params) not in self._unreadable:
            outer = [*map(_from_outside, taps)]
            originals = dict(zip(map(id, outer), taps, strict=True))
            try:
                readings = super().read(operation, outer, context)
            except Exception:  # JAX has no one error for a primitive that needs a real mesh.
                self._unreadable.add(id(operation.params))
            else:
                return [self._unpacked(x, originals[id(x.tap)], operation) for x in readings]
        self.incomplete.add(id(operation))
        return super().read(operation, outside, context)

    def _unpacked(self, reading: Reading, tap: Tap, operation: RecordedOperation) -> Reading:
        if tap is reading.tap:
            return reading
        loops = [x.eqn.primitive.name for x in tap.eqn_path[:-1] if x.eqn.primitive.name in LOOPS]
        rows = (slice(None),) * (len(loops) + 1)
        ran = reading.values[*rows, -1].any(len(loops))
        inner = range(reading.ran.ndim, len(loops))
        if any(loops[axis] == "while" and ran.take(-1, axis).any() for axis in inner):
            self.incomplete.add(id(operation))
        return Reading(tap, reading.values[*rows, :-1], ran)


def shard_maps_along(eqn_path: EqnPath) -> list[Equation]:
    return [x.eqn for x in eqn_path if x.eqn.primitive.name == "shard_map"]


def mapped_axes(eqn: Equation) -> list[Any]:
    return [x for x in eqn.params["mesh"].axis_names if x in manual_axes(eqn)]


def axes_along(eqn_path: EqnPath) -> list[Any]:
    """The mapped axes of each `shard_map` on a path, those of the outermost last."""
    return [x for eqn in shard_maps_along(eqn_path)[::-1] for x in mapped_axes(eqn)]


def is_backward(eqn: Equation) -> bool:
    return tags.marks_of(eqn.source_info.name_stack).is_backward


def is_batched_while(eqn: Application) -> bool:
    """Such a loop goes on computing the elements that have finished."""
    return eqn.primitive.name == "while" and bool(eqn.params["cond_jaxpr"].out_avals[0].shape)


def _from_outside(tap: Tap) -> Tap:
    """The same reading, as a tap on the outermost `shard_map` of its path."""
    names = [x.eqn.primitive.name for x in tap.eqn_path]
    if "shard_map" not in names:
        return tap
    depth = names.index("shard_map") + 1
    eqn, inside = tap.eqn_path[depth - 1].eqn, tap._replace(eqn_path=tap.eqn_path[depth:])
    return Tap(
        tap.eqn_path[:depth],
        range(len(eqn.invars)),
        lambda _, *operands: _ShardReader(eqn, inside).read(operands),
    )


class _ShardReader(OneDevice):
    def __init__(self, eqn: Equation, tap: Tap) -> None:
        super().__init__()
        self._eqn, self._tap, self._axes = eqn, tap, mapped_axes(eqn)

    def evaluate(self, closed: Jaxpr, *inputs: Any) -> list[Any]:
        table = _evaluate(self._tap, False, closed, inputs)[1][0]
        return [jnp.expand_dims(table, range(len(self._axes)))]

    def read(self, operands: Sequence[Any]) -> Any:
        params = self._eqn.params | {"out_specs": [jax.sharding.PartitionSpec(*self._axes)]}
        [stacked] = self.over_shards(self._eqn.replace(params=params))(*map(_replicated, operands))
        return jnp.moveaxis(stacked, range(len(self._axes)), range(-len(self._axes), 0))


def _replicated(array: Any) -> Any:
    """An array whose type has a sharding cannot be reshaped freely."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))


def _evaluate(tap: Tap | None, has_results: bool, closed: Jaxpr, inputs: Sequence[Any]) -> WithAux:
    """Evaluate what the tap needs, and with `has_results`, what the outputs need."""
    jaxpr = jaxprs.open_jaxpr(closed)
    tapped = [tap.eqn_path[0].position] if tap else []
    wanted = [
        *(jaxpr.outvars if has_results else ()),
        *(y for x in tapped for y in jaxpr.eqns[x].invars),
    ]
    needed = set(backward_slice(jaxpr.eqns, wanted).positions)

    def rule(position: int, eqn: Equation, operands: list[Any]) -> WithAux:
        aux = {0: _table(tap, eqn, operands)} if tap and position in tapped else {}
        return apply_on_shard(eqn, operands) if position in needed else [], aux

    results, aux = interpret(closed, inputs, rule, only=needed.union(tapped))
    return results if has_results else [], aux


def _table(tap: Tap, eqn: Equation, operands: list[Any]) -> Any:
    """The tap's reading with a last column of ones, which stays zero wherever it did not run."""
    first, rest = tap.eqn_path[0], tap._replace(eqn_path=tap.eqn_path[1:])
    if not rest.eqn_path:
        table = tap.read(jnp, *[operands[x] for x in tap.operands])
        return jnp.pad(table, ((0, 0), (0, 1)), constant_values=1)
    if eqn.primitive.name == "shard_map":
        return _ShardReader(eqn, rest).read(operands)

    def evaluate_body(index: int, body: Jaxpr, inputs: Sequence[Any]) -> WithAux:
        return _evaluate(
            rest if index == first.body else None, eqn.primitive.name in LOOPS, body, inputs
        )

    return rebuild_control_flow(eqn, evaluate_body, operands, _WHILE_ROWS)[1][0]


def apply_on_shard(eqn: Equation, operands: list[Any]) -> list[Any]:
    """Apply an equation under the `vmap` that stands for its mesh."""
    if obstacle := side_effects.obstacle_of(eqn):
        raise ValueError(f"The reading depends on {obstacle}.")
    stripped = eqn.replace(params=map_bodies(eqn.params, side_effects.strip_effects))
    return [*OneDevice().apply(stripped, operands)]
