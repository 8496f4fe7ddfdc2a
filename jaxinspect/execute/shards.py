"""Frames that step inside `shard_map` and `pmap`, with the values of all shards side by side.

Inside, each value has one leading axis for each mapped mesh axis, and stays on its own device. An
equation runs in a `shard_map` of its own, so that collectives work as they did in the program.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .._jax.jaxprs import manual_axes, varying_axes
from ..hooks.replaying import replaying
from ..jaxpr import jaxprs, side_effects
from ..jaxpr.bodies import bodies_of
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..model import Node, Value
from ..model.primitives import BRANCHES, LOOPS, MAPS
from ..runtime.devices import local_devices
from ..runtime.settings import RunContext
from .frames import Frame, UnavailableError, available, is_call
from .loops import Carry, Loop

Function = Callable[..., Sequence[Any]]
_programs = WeakKeyDictionary[Jaxpr, dict[Mesh, dict[Hashable, Function]]]()
"""By the mapped body, so that all steps of a training share them. None may hold that body."""


class Shards:
    """The devices of one `shard_map` or `pmap`, and how to run a function on each."""

    def __init__(self, eqn: Equation, operands: Sequence[Any]) -> None:
        self._eqn, params = eqn, eqn.params
        self._is_pmap = "mesh" not in params
        if self._is_pmap:
            sizes, types = {params["axis_name"]: params["axis_size"]}, [AxisType.Auto]
        else:
            sizes, types = dict(params["mesh"].shape), params["mesh"].axis_types
        mapped = sizes if self._is_pmap else manual_axes(eqn)
        self.axes: dict[Any, int] = {name: size for name, size in sizes.items() if name in mapped}
        types = [AxisType.Auto if x in mapped else y for x, y in zip(sizes, types, strict=True)]
        devices = _devices_for(tuple(sizes.values()), params.get("mesh"), operands)
        self._mesh = Mesh(devices, tuple(sizes), tuple(types))
        self._checks_variance = params.get("check_vma", False)
        [(_, body)] = bodies_of(eqn)
        self._programs = _programs.setdefault(body, {}).setdefault(self._mesh, {})
        self._own_part = partial(_without_leading, len(self.axes))

    def split(self, position: int, array: Any) -> Any:
        """Each shard's part of the operand at this position."""
        if self._is_pmap:
            axis = self._eqn.params["in_axes"][position]
            return self.repeated(array) if axis is None else jnp.moveaxis(array, axis, 0)
        spec = self._eqn.params["in_specs"][position]
        array = jax.device_put(array, NamedSharding(self._mesh, spec))
        with jax.set_mesh(self._mesh):
            return self._mapped(("split", spec), lambda x: [x], [spec], False)(array)[0]

    def joined(self, position: int, stacked: Any) -> Any:
        """The result at this position, from each shard's part of it."""
        if self._is_pmap:
            axis = self._eqn.params["out_axes"][position]
            return stacked[0] if axis is None else np.moveaxis(stacked, 0, axis)
        specs = PartitionSpec(*self.axes), self._eqn.params["out_specs"][position]
        with jax.set_mesh(self._mesh):
            join = jax.shard_map(
                self._own_part, in_specs=specs[0], out_specs=specs[1], check_vma=False
            )
            return np.asarray(jax.jit(join)(np.asarray(stacked)))

    def repeated(self, array: Any) -> Any:
        """The same array on every shard."""
        xp = jnp if isinstance(array, jax.Array) else np
        return xp.broadcast_to(array, (*self.axes.values(), *array.shape))

    def run(
        self, key: Hashable, function: Function, types: Sequence[Any], operands: Sequence[Any]
    ) -> list[Any]:
        """Apply a function on each shard. It is compiled once for each `key`."""
        specs = [*map(self._spec_of, types)]
        given = [*map(self._placed, operands, specs)]
        own_part = self._own_part
        program = self._mapped(
            key, lambda *xs: function(*map(own_part, xs)), specs, self._checks_variance
        )
        with jax.set_mesh(self._mesh):
            return [*program(*given)]

    def agreed(self, stacked: Any, what: str) -> Any:
        """The value that all shards have. It raises `UnavailableError` if they differ."""
        values = np.asarray(stacked).reshape(math.prod(self.axes.values()), -1)
        if (values != values[0]).any():
            raise UnavailableError(f"{what}, which differs among shards")
        return values[0]

    def _mapped(self, key: Hashable, function: Function, specs: Any, checks: bool) -> Function:
        leading = range(len(self.axes))

        def stacked(*arrays: Any) -> list[Any]:
            return [jnp.expand_dims(x, leading) for x in function(*arrays)]

        if key not in self._programs:
            options: Any = {"axis_names": frozenset(self.axes), "check_vma": checks}
            options |= {"in_specs": tuple(specs), "out_specs": PartitionSpec(*self.axes)}
            self._programs[key] = jax.jit(jax.shard_map(stacked, mesh=self._mesh, **options))
        return self._programs[key]

    def _spec_of(self, aval: Any) -> PartitionSpec:
        """The type of a value says along which axes it varies, and an equation insists on that."""
        varying = varying_axes(aval) if self._checks_variance else self.axes
        leading = (name if name in varying else None for name in self.axes)
        return PartitionSpec(*leading, *aval.sharding.spec)

    def _placed(self, stacked: Any, spec: PartitionSpec) -> Any:
        """The same buffers, as an array of length 1 along each axis on which it does not vary."""
        rank = len(self.axes)
        spread = NamedSharding(self._mesh, PartitionSpec(*self.axes, *spec[rank:]))
        stacked = jax.device_put(stacked, spread)
        leading = (size if name in spec[:rank] else 1 for name, size in self.axes.items())
        return jax.make_array_from_single_device_arrays(
            (*leading, *stacked.shape[rank:]),
            NamedSharding(self._mesh, spec),
            [shard.data for shard in stacked.addressable_shards],
        )


def _without_leading(count: int, array: Any) -> Any:
    return array.reshape(array.shape[count:])


def _devices_for(shape: tuple[int, ...], mesh: Any, operands: Sequence[Any]) -> Any:
    """An equation may know only the axes. Any devices would do, but those at hand save a copy."""
    meshes = mesh, *(getattr(getattr(x, "sharding", None), "mesh", None) for x in operands)
    own = (x.devices for x in meshes if isinstance(x, Mesh) and x.devices.shape == shape)
    devices = next(own, np.array(jax.local_devices()[: math.prod(shape)]))
    if devices.size < math.prod(shape) or not {*devices.flat} <= {*local_devices()}:
        raise UnavailableError("devices that this process does not have")
    return devices.reshape(shape)


class DebuggerFrame(Frame):
    """A frame whose `shard_map` and `pmap` equations can be entered."""

    def steps(self, node: Node) -> int:
        if node.op not in MAPS:
            return super().steps(node)
        try:
            self._shards_of(node)
        except UnavailableError:
            return 0
        return 1

    def _shards_of(self, node: Node) -> Shards:
        shards: Shards | None = self._memory.get(("shards", node))
        if shards is None:
            shards = Shards(self.equation(node), self._get(node.inputs))
            self._memory.put(("shards", node), shards, 0)
        return shards

    def _enter(self, node: Node, step: int, operands: Sequence[Any] | None) -> Frame:
        if node.op not in MAPS:
            return super()._enter(node, step, operands)
        shards, given = self._shards_of(node), operands or self._get(node.inputs)
        with replaying(self.context):
            inputs = [
                x if isinstance(x, UnavailableError) else shards.split(position, x)
                for position, x in enumerate(given)
            ]
        [(_, jaxpr)] = bodies_of(self.equation(node))
        return ShardFrame(node.bodies[0], jaxpr, inputs, self._memory, self, node, step)


class ShardFrame(Frame):
    """One execution of a body by all shards at once.

    A loop or a branch can be entered only if all shards take the same way through it.
    """

    @cached_property
    def _shards(self) -> Shards:
        if isinstance(self.parent, ShardFrame):
            return self.parent._shards
        assert self.node
        return cast(DebuggerFrame, self.parent)._shards_of(self.node)

    @property
    def shard_axes(self) -> dict[Any, int]:
        return self._shards.axes

    def steps(self, node: Node) -> int:
        if node.op in BRANCHES:
            try:
                self._branch(self.value(node.inputs[0]))
            except UnavailableError:
                return 0
        return super().steps(node)

    def apply(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        eqn = self.equation(node)
        types = [atom.aval for atom in eqn.invars]
        key = eqn.primitive, eqn.ctx, *eqn.params.items(), *types  # Equal layers share programs.
        return self._shards.run(
            key, lambda *xs: side_effects.apply_without_effects(eqn, xs), types, operands
        )

    def as_result(self, value: Value, array: Any) -> Any:
        assert self.node and self.parent
        if self.node.op in MAPS:
            return self._shards.joined(self.node.outputs.index(value), array)
        return super().as_result(value, array)

    def _branch(self, index: Any) -> int:
        return int(self._shards.agreed(index, "the branch taken")[0])

    def _new_loop(self, eqn: Equation, operands: Sequence[Any]) -> Loop:
        return _ShardLoop(eqn, operands, self.context, self._shards)

    def _recall(self, value: Value) -> Any | None:
        found: Any = super()._recall(value)
        is_constant = hasattr(found, "shape") and len(found.shape) == len(value.shape)
        return self._shards.repeated(np.asarray(found)) if is_constant else found

    def _apply(self, node: Node, operands: list[Any], wanted: list[Value]) -> dict[Value, Any]:
        is_control = node.op in LOOPS or node.op in BRANCHES
        if is_call(node) or not is_control or self.obstacle(node):
            return super()._apply(node, operands, wanted)
        try:  # As a whole, since each shard may go its own way.
            results = self.apply(node, [*map(available, operands)])
        except UnavailableError as error:
            results = [UnavailableError(error.cause)] * len(node.outputs)
        return dict(zip(node.outputs, results, strict=True))

    def _answer(self, node: Node, operands: list[Any], cause: str) -> list[Any]:
        raise UnavailableError(cause)


class _ShardLoop(Loop):
    """A loop that all shards go through together, one step at a time."""

    def __init__(
        self, eqn: Equation, operands: Sequence[Any], context: RunContext, shards: Shards
    ) -> None:
        super().__init__(eqn, operands, context)
        self._shards = shards

    def inputs_at(self, step: int) -> list[Any]:
        return self._inputs(self.carry_at(step), step)

    def _inputs(self, carry: Carry, step: int) -> list[Any]:
        rows = []
        if self._sliced:
            index = self._shards.repeated(np.asarray(self.row_of(step), np.int32))
            types = [atom.aval for atom in self._eqn.invars[self.carried.stop :]]
            with replaying(self._context):
                rows = self._shards.run(
                    ("rows", self.body, *types),
                    lambda row, *xs: [x[row] for x in xs],
                    [jaxprs.aval_of(np.int32(0)), *types],
                    [index, *self._sliced],
                )
        return [*self._fixed[self._tested :], *carry, *rows]

    def _call(self, jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        function = partial(_evaluated, side_effects.strip_effects(jaxpr))
        types = [var.aval for var in jaxprs.open_jaxpr(jaxpr).invars]
        with replaying(self._context):
            # CPU devices can deadlock on many collectives that are all waiting to run.
            return [*jax.block_until_ready(self._shards.run(jaxpr, function, types, inputs))]

    def _advance(self, carry: Carry, start: int, stop: int) -> tuple[Any, Carry, Sequence[Any]]:
        for step in range(start, stop):
            if not self.is_scan:
                test = self._eqn.params["cond_jaxpr"]
                [goes_on] = self._call(test, [*self._fixed[: self._tested], *carry])
                lanes = self._shards.agreed(goes_on, "the number of steps")
                if not lanes.any():
                    return step, carry, []
                if not lanes.all():
                    raise UnavailableError("the number of steps, which differs within the batch")
            carry = self._call(self.body, self._inputs(carry, step))[: len(carry)]
        return stop, carry, []


def _evaluated(jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    return jaxprs.evaluate(jaxpr, inputs)
