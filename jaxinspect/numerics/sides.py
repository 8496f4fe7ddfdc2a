"""One side of a comparison: a way to evaluate a program, with the lazy evaluator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol, cast

import jax
import numpy as np

from ..execute import allowance, frames
from ..execute.frames import Frame, UnavailableError, available
from ..execute.loops import Carry, Loop
from ..execute.runs import Run
from ..hooks.replaying import replaying
from ..jaxpr import building, jaxprs, side_effects
from ..jaxpr.bodies import bodies_of, params_with_bodies
from ..jaxpr.interpreter import where_running
from ..jaxpr.jaxprs import Equation, Jaxpr, Var
from ..model import Body, Node, Value
from ..model.primitives import LOOPS, PLAIN_CALLS
from ..runtime.arrays import is_key, numbers_of
from ..transforms.single_device import OneDevice
from . import products

STEPPED_OPERATIONS = 40_000
"""A loop that takes more operations than this is compiled, and searched by bisection."""
_CARRY_BYTES = 4 * 2**20
_JAX = Path(jax.__file__).parent


class Watcher(Protocol):
    """Is told of each step of an evaluation."""

    def entered(self, frame: "SideFrame") -> None: ...

    def applied(self, frame: "SideFrame", node: Node, results: Mapping[Value, Any]) -> None: ...


class Side:
    """The program as it is, one operation at a time. A subclass computes in another way."""

    def __init__(self, run: Run, most_stepped: int = STEPPED_OPERATIONS) -> None:
        run.frame()  # It says why, if the run cannot be replayed.
        self.run, self.most_stepped = run, most_stepped
        self.context = run.context
        self.inputs = list(run.inputs)
        self.product_spacing = products.spacing_on(run)
        self.known: Mapping[Var, Any] = {}
        """Values of the top level that are taken as given."""

    def frame(self, budget: int = frames.BUDGET) -> "SideFrame":
        """The outermost frame, with a cache of its own of `budget` bytes."""
        run = self.run
        avals = run.jaxpr.in_avals
        inputs = [self.argument(x, aval) for x, aval in zip(self.inputs, avals, strict=True)]
        made = SideFrame.of(
            run.graph.body, run.jaxpr, inputs, self.known, self.context, run.answers, budget
        )
        frame = cast(SideFrame, made)
        frame.side = self
        return frame

    @contextmanager
    def computing(self) -> Iterator[None]:
        with replaying(self.context):
            yield

    def argument(self, array: Any, aval: Any) -> Any:
        """An argument as the program gets it. JAX narrows a 64-bit NumPy array on the way in."""
        is_on_host = isinstance(array, np.ndarray | np.generic | int | float | complex)
        return np.asarray(array).astype(aval.dtype, copy=False) if is_on_host else array

    def apply(self, eqn: Equation, operands: Sequence[Any]) -> list[Any]:
        return frames.apply(eqn, operands)

    def compiled_loop(self, eqn: Equation, operands: Sequence[Any]) -> Loop:
        return Loop(eqn, operands, self.context)


class OnOneDevice(Side):
    """The program with all its arrays on one device, and each `shard_map` as a `vmap`."""

    def __init__(self, run: Run, device: Any, most_stepped: int = STEPPED_OPERATIONS) -> None:
        super().__init__(run, most_stepped)
        self.device, self.context = device, replace(run.context, mesh=None)
        self.evaluator: OneDevice = _Unplaced()
        self._compiled: dict[int, Any] = {}
        self._loops: dict[int, Equation] = {}

    def frame(self, budget: int = frames.BUDGET) -> "SideFrame":
        frame = super().frame(budget)
        frame.leave_mesh()
        return frame

    @contextmanager
    def computing(self) -> Iterator[None]:
        with super().computing(), jax.default_device(self.device):
            yield

    def share_programs(self, other: "OnOneDevice") -> None:
        """Use what a side of the same kind has compiled, for the same jaxpr."""
        self._compiled, self._loops = other._compiled, other._loops
        self.evaluator = other.evaluator

    def argument(self, array: Any, aval: Any) -> Any:
        return self.operand(super().argument(array, aval))

    def operand(self, array: Any) -> Any:
        """A captured array can be anywhere too."""
        if not isinstance(array, jax.Array) or array.devices() == {self.device}:
            return array
        with self.computing():
            # By way of the host, since a direct copy keeps the mesh in its type.
            data = jax.device_put(np.asarray(numbers_of(array)), self.device)
            impl = jax.random.key_impl(array) if is_key(array) else None
            return data if impl is None else jax.random.wrap_key_data(data, impl=impl)

    def apply(self, eqn: Equation, operands: Sequence[Any]) -> list[Any]:
        operands = [*map(self.operand, operands)]
        if not bodies_of(eqn) or eqn.primitive.name.startswith("scatter"):
            return [*self.evaluator.apply(eqn, [*map(as_jax, operands)])]
        if id(eqn) not in self._compiled:
            invars = [Var(x.aval) for x in eqn.invars]
            alone = building.closed_over("", invars, [eqn.replace(invars=invars)], eqn.outvars)
            stripped = side_effects.strip_effects(alone)
            self._compiled[id(eqn)] = jax.jit(lambda *xs: self.evaluator.evaluate(stripped, *xs))
        return [*self._compiled[id(eqn)](*operands)]

    def compiled_loop(self, eqn: Equation, operands: Sequence[Any]) -> Loop:
        if id(eqn) not in self._loops:
            bodies = [self.restaged(side_effects.strip_effects(x)) for _, x in bodies_of(eqn)]
            invars, outvars = (
                [Var(self.type_of(x.aval)) for x in atoms] for atoms in (eqn.invars, eqn.outvars)
            )
            params = params_with_bodies(eqn, bodies)
            self._loops[id(eqn)] = eqn.replace(params=params, invars=invars, outvars=outvars)
        return Loop(self._loops[id(eqn)], [*map(self.operand, operands)], self.context)

    def type_of(self, aval: Any) -> Any:
        return jax.core.ShapedArray(aval.shape, aval.dtype)

    def restaged(self, jaxpr: Jaxpr) -> Jaxpr:
        types = [self.type_of(x.aval) for x in jaxprs.open_jaxpr(jaxpr).invars]
        return jax.make_jaxpr(self.evaluator.named(jaxpr))(*types)


def as_jax(array: Any) -> Any:
    """A library's own primitive may use what only JAX's arrays have, such as `.at`."""
    is_numpy = isinstance(array, np.ndarray) and array.dtype != jax.dtypes.float0
    return jax.device_put(array) if is_numpy else array


class _Unplaced(OneDevice):
    def apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        return operands if eqn.primitive.name == "device_put" else super().apply(eqn, operands)


@lru_cache(maxsize=1024)
def _is_of_jax_random(file: str | None) -> bool:
    path = Path(file or "")
    return path.is_relative_to(_JAX) and "random" in (path.stem, path.parent.name)


def is_sampler(eqn: Equation) -> bool:
    """Whether it calls a function of `jax.random`, which both sides run as it is."""
    is_call = eqn.primitive.name in PLAIN_CALLS
    return is_call and _is_of_jax_random(jaxprs.function_of(bodies_of(eqn)[0][1])[1])


class SideFrame(Frame):
    """A frame whose operations are done by its `side`, and shown to its `watcher`."""

    side: Side
    watcher: Watcher | None = None
    _compiled: frozenset[Node] = frozenset()

    def is_stepped(self, loop: Node) -> bool:
        """Whether a loop that this frame has run was followed step by step."""
        return loop not in self._compiled

    def leave_mesh(self) -> None:
        """Compute under no mesh, though arguments that are moved only when read are on one."""
        self._memory.context = replace(self.context, mesh=None)

    def release(self) -> None:
        """Let go of the inputs of a frame that is done."""
        self._given = {}

    def values(self, wanted: Sequence[Value]) -> list[Any]:
        """With an `UnavailableError` in place of each that needs a callback."""
        with self.side.computing():
            return self._get(wanted)

    def value(self, value: Value) -> Any:
        with self.side.computing():
            return super().value(value)

    def at(self, place: Sequence[int]) -> "SideFrame":
        """The frame inside this one that has this `place`."""
        frame, rest = self, place[len(self.place) :]
        with self.side.computing():
            for number, step in zip(rest[::2], rest[1::2], strict=True):
                frame = frame._enter(self.side.run.graph.nodes[number], step, None)
        return frame

    def child(
        self, node: Node, index: int, step: int, inputs: Sequence[Any], is_watched: bool = True
    ) -> "SideFrame":
        """The frame of one of a node's bodies, on these inputs."""
        body = bodies_of(self.equation(node))[index][1]
        inner = SideFrame(node.bodies[index], body, inputs, self._memory, self, node, step)
        inner.side = self.side
        if self.watcher and is_watched:
            inner.watcher = self.watcher
            self.watcher.entered(inner)
        return inner

    def _enter(self, node: Node, step: int, operands: Sequence[Any] | None) -> "SideFrame":
        if node.op in LOOPS:
            return self.child(node, -1, step, self.loop(node).inputs_at(step))
        inputs, index = list(operands or self._get(node.inputs)), 0
        if len(inputs) > len(node.bodies[0].inputs):
            index = int(np.clip(available(inputs.pop(0)), 0, len(node.bodies) - 1))
        return self.child(node, index, step, inputs)

    def _loop(self, node: Node, operands: Sequence[Any] | None) -> Loop:
        loop: Loop | None = self._memory.get((self.place, node))
        if loop is None:
            given = list(operands or self._get(node.inputs))
            loop = SteppedLoop(self, node, given)
            if not loop.fits(self.side.most_stepped // self._repeats()):
                if cause := self.obstacle(node):
                    raise UnavailableError(cause)
                self._compiled |= {node}
                loop = self.side.compiled_loop(self.equation(node), [*map(available, given)])
            size = sum(x.nbytes for x in (*node.inputs, *node.outputs))
            self._memory.put((self.place, node), loop, size)
        return loop

    def _repeats(self) -> int:
        """About how often the while loops around this frame run it. A scan's cost is known."""
        outer = cast(SideFrame | None, self.parent)
        is_repeated = self.node is not None and self.node.op == "while"
        return (self.step + 1 if is_repeated else 1) * outer._repeats() if outer else 1

    def _apply(self, node: Node, operands: list[Any], wanted: list[Value]) -> dict[Value, Any]:
        allowance.check()
        eqn = self.equation(node)
        if self.is_entered(node) or self.obstacle(node):
            results = super()._apply(node, self._for_callback(node, operands), wanted)
        elif missing := next((x for x in operands if isinstance(x, UnavailableError)), None):
            results = dict.fromkeys(node.outputs, missing)
        else:
            results = dict(zip(node.outputs, self.side.apply(eqn, operands), strict=True))
        if self.watcher:
            self.watcher.applied(self, node, results)
        return results

    def is_entered(self, node: Node) -> bool:
        """Whether it is a call, a branch or a loop, and not one operation."""
        is_control = frames.is_call(node) or node.op in LOOPS or node.op == "cond"
        return is_control and not is_sampler(self.equation(node))

    def _for_callback(self, node: Node, operands: list[Any]) -> list[Any]:
        """A recorded call is found by operands of the program's own dtypes."""
        if self.is_entered(node):
            return operands
        pairs = zip(operands, self.equation(node).invars, strict=True)
        return [x.astype(y.aval.dtype) if type(x) is np.ndarray else x for x, y in pairs]


def _cost(frame: SideFrame, node: Node) -> int:
    """How many operations one step of a loop takes. An inner while loop counts ten steps."""

    def of_body(body: Body, jaxpr: Jaxpr) -> int:
        total = len(body.nodes)
        for inner, eqn in zip(body.nodes, jaxprs.open_jaxpr(jaxpr).eqns, strict=True):
            if inner.bodies and not is_sampler(eqn):
                pairs = zip(inner.bodies, bodies_of(eqn), strict=True)
                steps = eqn.params.get("length", 10) if inner.op in LOOPS else 1
                total += steps * sum(of_body(x, y) for x, (_, y) in pairs)
        return total

    return of_body(node.bodies[-1], bodies_of(frame.equation(node))[-1][1]) + len(node.inputs)


class SteppedLoop(Loop):
    """A loop whose steps are frames too, so that nothing in it is fused or hidden."""

    def __init__(self, frame: SideFrame, node: Node, operands: Sequence[Any]) -> None:
        super().__init__(frame.equation(node), operands, frame.context)
        self._frame, self._node = frame, node
        self._most_steps = 0
        self._carries: dict[int, Carry] = {}
        self._carry_bytes = sum(x.nbytes for x, _ in node.bodies[-1].carries)

    @property
    def _keeps_carries(self) -> bool:
        """A search goes backward through the steps, and would run the loop again for each."""
        return not self._frame.watcher and len(self._carries) * self._carry_bytes < _CARRY_BYTES

    def carry_at(self, step: int) -> Carry:
        return self._carries[step] if step in self._carries else super().carry_at(step)

    def fits(self, operations: int) -> bool:
        """Whether it ends within so many operations. To tell, a while loop is run."""
        self._most_steps = operations // max(_cost(self._frame, self._node), 1)
        if self.is_scan:
            return 0 < self.length <= self._most_steps
        return self.length <= self._most_steps

    @cached_property
    def _whole(self) -> tuple[Any, Carry, Sequence[Any]]:
        return self._advance(self._first, 0, self.length if self.is_scan else self._most_steps + 1)

    def _advance(self, carry: Carry, start: int, stop: int) -> tuple[Any, Carry, Sequence[Any]]:
        frame, node, consts = self._frame, self._node, self._fixed[self._tested :]
        rows: list[list[Any]] = []
        for step in range(start, stop):
            is_running = np.True_ if self.is_scan else self._test(step, carry)
            if not is_running.any():
                return step, carry, []
            if self._keeps_carries:
                self._carries[step] = carry
            sliced = [_row(x, self.row_of(step)) for x in self._sliced]
            inner = frame.child(node, -1, step, [*consts, *carry, *sliced])
            results = inner.values(inner.body.outputs)
            rows.append(results[len(carry) :])
            results = results[: len(carry)]
            if np.ndim(is_running):
                results = [*map(available, results)]
            carry = where_running(is_running, results, carry)
        rows = rows[::-1] if self._eqn.params.get("reverse") else rows
        return stop, carry, [*map(_stacked, zip(*rows, strict=True))]

    def _test(self, step: int, carry: Carry) -> Any:
        inputs = [*self._fixed[: self._tested], *carry]
        test = self._frame.child(self._node, 0, step, inputs, is_watched=False)
        return np.asarray(test.value(test.body.outputs[0]))


def _is_plain(array: Any) -> bool:
    """Whether NumPy can stand in for it. The type of an explicitly sharded array says where."""
    if not isinstance(array, jax.Array):
        return True
    return isinstance(array.dtype, np.dtype) and len(array.devices()) == 1


def _row(array: Any, index: int) -> Any:
    if isinstance(array, UnavailableError):
        return array
    return np.asarray(array)[index, ...] if _is_plain(array) else array[index]


def _stacked(rows: Sequence[Any]) -> Any:
    if missing := next((x for x in rows if isinstance(x, UnavailableError)), None):
        return missing
    return np.stack(rows) if all(map(_is_plain, rows)) else jax.numpy.stack(rows)
