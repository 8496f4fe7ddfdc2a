"""The lazy evaluator: any value of a run, computed when it is asked for, with no side effect."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import jax
import numpy as np

from ..capture.callback_results import RecordedResults
from ..hooks.replaying import replaying
from ..jaxpr import jaxprs, side_effects
from ..jaxpr.bodies import bodies_of
from ..jaxpr.jaxprs import Atom, Equation, Jaxpr, Literal, Var
from ..jaxpr.paths import EqnPath
from ..model import Body, Node, Value
from ..model.primitives import BRANCHES, CALLS, LOOPS
from ..runtime.arrays import wait_if_on_several_cpus
from ..runtime.devices import explicit_mesh_of
from ..runtime.settings import RunContext
from .loops import Loop
from .shortcuts import shortcut

T = TypeVar("T")
BUDGET = 512 * 2**20
"""The bytes of results that the frames of one run cache. Anything else is computed again."""
_LEAST_BYTES = 1024
_maps = WeakKeyDictionary[Jaxpr, dict[Any, Callable[..., list[Any]]]]()


class UnavailableError(LookupError):
    """A value that only a side effect could give. Inside a frame, it stands for that value."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"It depends on {cause}, and a replay runs no callback or side effect.")
        self.cause = cause


class _Memory:
    """The LRU cache of results, and the settings, that the frames of one run share."""

    def __init__(self, context: RunContext, answers: RecordedResults | None, budget: int) -> None:
        self.context, self.answers, self._room = context, answers, budget
        self._held: OrderedDict[Any, tuple[Any, int]] = OrderedDict()
        self.atoms: dict[Body, dict[Value, Atom]] = {}

    def get(self, key: Any) -> Any | None:
        if key not in self._held:
            return None
        self._held.move_to_end(key)
        return self._held[key][0]

    def put(self, key: Any, item: Any, nbytes: int) -> None:
        self._room += self._held.pop(key, (None, 0))[1] - max(nbytes, _LEAST_BYTES)
        self._held[key] = item, max(nbytes, _LEAST_BYTES)
        while self._room < 0 and len(self._held) > 1:
            self._room += self._held.popitem(last=False)[1][1]


class Frame:
    """One execution of a body: a whole run, a call, the branch taken, or one step of a loop."""

    def __init__(
        self,
        body: Body,
        jaxpr: Jaxpr,
        inputs: Sequence[Any],
        memory: _Memory,
        parent: "Frame | None" = None,
        node: Node | None = None,
        step: int = 0,
    ) -> None:
        self.body, self.parent, self.node, self.step = body, parent, node, step
        self._jaxpr, self._memory = jaxprs.open_jaxpr(jaxpr), memory
        self.place: tuple[int, ...] = (*parent.place, node.id, step) if parent and node else ()
        self._given = dict(zip(self._jaxpr.invars, inputs, strict=True))
        self._given.update(zip(self._jaxpr.constvars, jaxprs.consts_of(jaxpr), strict=False))
        self._equations = dict(zip(body.nodes, self._jaxpr.eqns, strict=True))
        self._producers = {value: node for node in body.nodes for value in node.outputs}
        if body not in memory.atoms:
            memory.atoms[body] = self._atoms()

    @classmethod
    def of(
        cls,
        body: Body,
        jaxpr: Jaxpr,
        inputs: Sequence[Any],
        seen: Mapping[Var, Any],
        context: RunContext,
        answers: RecordedResults | None = None,
        budget: int = BUDGET,
    ) -> "Frame":
        """The outermost frame. `seen` are values that the real run left behind."""
        context = replace(context, mesh=context.mesh or explicit_mesh_of(inputs))
        frame = cls(body, jaxpr, inputs, _Memory(context, answers, budget))
        frame._given.update(seen)
        return frame

    @property
    def shard_axes(self) -> dict[Any, int]:
        """Inside `shard_map`, the sizes of the mesh axes that lead the axes of each value."""
        return {}

    def equation(self, node: Node) -> Equation:
        return self._equations[node]

    def producer(self, value: Value) -> Node | None:
        """The node of this body that computes it. None for an input, a constant or a literal."""
        return self._producers.get(value)

    def obstacle(self, node: Node) -> str | None:
        """Why a replay cannot run `node` as a whole, if it cannot."""
        return side_effects.obstacle_of(self.equation(node))

    def value(self, value: Value) -> Any:
        """Compute a value, and only what it depends on. The result is a JAX or a NumPy array."""
        return available(self._get([value])[0])

    def apply(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        """The results of a node as a whole, on any operands."""
        return apply(self.equation(node), operands)

    def as_result(self, value: Value, array: Any) -> Any:
        """What a result of the node around this frame would be, if this frame gave `array`."""
        assert self.node and self.parent
        if self.node.op != "scan":
            return array
        whole = np.array(self.parent.value(value))
        row = self.parent.loop(self.node).row_of(self.step)
        whole[(slice(None),) * len(self.shard_axes) + (row,)] = array
        return whole

    def steps(self, node: Node) -> int:
        """How often the body of `node` runs, or 0 if it cannot be entered."""
        try:
            if node.op in LOOPS:
                return self.loop(node).length
            if node.op in BRANCHES:
                self.value(node.inputs[0])
                return 1
        except UnavailableError:
            return 0
        return int(is_call(node))

    def loop(self, node: Node) -> Loop:
        return self._loop(node, None)

    def enter(self, node: Node, step: int = 0) -> "Frame":
        """The frame of a call's body, of the branch taken, or of one step of a loop."""
        if not 0 <= step < self.steps(node):
            raise IndexError(f"Node {node.id} has {self.steps(node)} steps, so no step {step}.")
        return self._enter(node, step, None)

    def stand_in(self, node: Node, make: Callable[[], T]) -> T:
        """What is evaluated in place of a node, such as its `Loop`, kept within the budget."""
        found: T | None = self._memory.get((self.place, node))
        if found is None:
            found = make()
            self._memory.put((self.place, node), found, _bytes(node.inputs) + _bytes(node.outputs))
        return found

    def _loop(self, node: Node, operands: Sequence[Any] | None) -> Loop:
        def make() -> Loop:
            if cause := self.obstacle(node):
                raise UnavailableError(cause)
            given = [*map(available, operands or self._get(node.inputs))]
            return self._new_loop(self.equation(node), given)

        return self.stand_in(node, make)

    def _new_loop(self, eqn: Equation, operands: Sequence[Any]) -> Loop:
        return Loop(eqn, operands, self.context)

    def _branch(self, index: Any) -> int:
        return int(index)

    @property
    def context(self) -> RunContext:
        """What `apply` must be called under."""
        return self._memory.context

    def _enter(self, node: Node, step: int, operands: Sequence[Any] | None) -> "Frame":
        bodies, chosen = bodies_of(self.equation(node)), 0
        if node.op in LOOPS:
            chosen, inputs = -1, self.loop(node).inputs_at(step)
        else:
            inputs = list(operands or self._get(node.inputs))
            if node.op in BRANCHES:
                chosen = min(max(self._branch(available(inputs.pop(0))), 0), len(bodies) - 1)
        body, jaxpr = node.bodies[chosen], bodies[chosen][1]
        return type(self)(body, jaxpr, inputs, self._memory, self, node, step)

    def _atoms(self) -> dict[Value, Atom]:
        # Outside jit the ends of a graph are not those of its jaxpr, and the nodes correct them.
        atoms: dict[Value, Atom] = dict(zip(self.body.inputs, self._jaxpr.invars, strict=False))
        atoms.update(zip(self.body.outputs, self._jaxpr.outvars, strict=False))
        for node, eqn in self._equations.items():
            atoms.update(zip(node.inputs, eqn.invars, strict=True))
            atoms.update(zip(node.outputs, eqn.outvars, strict=True))
        return atoms

    def _recall(self, value: Value) -> Any | None:
        atom = self._memory.atoms[self.body][value]
        found = atom.val if type(atom) is Literal else self._given.get(atom)
        if found is None and value not in self._producers:
            return UnavailableError("an array that was not kept")
        if found is None:
            return self._memory.get((self.place, value))
        is_number = isinstance(found, int | float | complex)
        return np.asarray(found, atom.aval.dtype) if is_number else found

    def _get(self, wanted: Sequence[Value]) -> list[Any]:
        held: dict[Value, Any] = {}
        needed: set[Node] = set()
        uses, pending = Counter(wanted), list(wanted)
        while pending:
            value = pending.pop()
            if value in held or self._producers.get(value) in needed:
                continue
            if (found := self._recall(value)) is not None:
                held[value] = found
                continue
            needed.add(node := self._producers[value])
            uses.update(node.inputs)
            pending += node.inputs
        if needed:
            with replaying(self.context):
                self._run(sorted(needed, key=lambda node: node.id), held, uses)
        return [held[value] for value in wanted]

    def _run(self, nodes: list[Node], held: dict[Value, Any], uses: Counter[Value]) -> None:
        for node in nodes:
            wanted = [value for value in node.outputs if uses[value]]
            for value, result in self._apply(node, [held[x] for x in node.inputs], wanted).items():
                self._memory.put((self.place, value), result, value.nbytes)
                if uses[value]:
                    held[value] = result
            for value in node.inputs:
                uses[value] -= 1
                if not uses[value]:
                    del held[value]

    def _apply(self, node: Node, operands: list[Any], wanted: list[Value]) -> dict[Value, Any]:
        try:
            if is_call(node) or node.op in BRANCHES:
                inner = self._enter(node, 0, operands)
                inside = dict(zip(node.outputs, inner.body.outputs, strict=True))
                return dict(zip(wanted, inner._get([inside[x] for x in wanted]), strict=True))
            if node.op in LOOPS:
                results = self._loop(node, operands).outputs
            elif cause := self.obstacle(node):
                results = self._answer(node, operands, cause)
            else:
                results = self.apply(node, [*map(available, operands)])
        except UnavailableError as error:
            results = [UnavailableError(error.cause)] * len(node.outputs)
        return dict(zip(node.outputs, results, strict=True))

    def _answer(self, node: Node, operands: list[Any], cause: str) -> list[Any]:
        """The results that a callback gave in the recorded run."""
        answers = self._memory.answers
        results = answers and answers(self.equation(node), [*map(available, operands)])
        if not results:
            raise UnavailableError(cause)
        return results

    def __repr__(self) -> str:
        return f"<Frame of {self.body.name}, step {self.step}>"


def descend(
    frame: Frame, eqn_path: EqnPath, choose: Callable[[int, int], int]
) -> tuple[Frame, Node] | None:
    """The node that a path ends at, and its frame, or None if the run did not come that way.

    `choose` takes how many loops lie outside a loop, and its length, and gives the step to enter.
    """
    loops = 0
    for path_step in eqn_path[:-1]:
        node = frame.body.nodes[path_step.position]
        if not (steps := frame.steps(node)):
            return None
        frame = frame.enter(node, choose(loops, steps) if node.op in LOOPS else 0)
        loops += node.op in LOOPS
        if frame.body is not node.bodies[path_step.body or 0]:
            return None
    return frame, frame.body.nodes[eqn_path[-1].position]


def apply(eqn: Equation, operands: Sequence[Any]) -> list[Any]:
    result = shortcut(eqn, operands)
    if result is not None:
        return [result]
    if eqn.primitive.name == "shard_map":
        return wait_if_on_several_cpus(_compiled_map(eqn)(*operands))
    return wait_if_on_several_cpus(side_effects.apply_without_effects(eqn, operands))


def _compiled_map(eqn: Equation) -> Callable[..., list[Any]]:
    """Outside jit, JAX would compile each operation of the body anew each time that it ran."""
    params = dict(eqn.params)
    body = params.pop("jaxpr")
    programs, key = _maps.setdefault(body, {}), (*params.items(), *(x.aval for x in eqn.invars))
    if key not in programs:
        # A copy: the program is cached for as long as the body lives, so it must not hold the body.
        copy = eqn.replace(params=params | {"jaxpr": jaxprs.replace_jaxpr(body)})
        programs[key] = jax.jit(lambda *xs: side_effects.apply_without_effects(copy, xs))
    return programs[key]


def is_call(node: Node) -> bool:
    """Whether a node runs its one body once, on its own operands."""
    is_plain = len(node.bodies) == 1 and len(node.bodies[0].inputs) == len(node.inputs)
    return is_plain and node.op in CALLS


def available(value: Any) -> Any:
    if isinstance(value, UnavailableError):
        raise UnavailableError(value.cause)
    return value


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.nbytes for value in values)


def value_in(frame: Frame, holders: Sequence[Node], value: Value) -> np.ndarray | None:
    """A value inside `holders`, with loops at their last step. None if it cannot be computed.

    Inside `shard_map` it has a leading axis for each mapped axis of the mesh.
    """
    try:
        inner = frame_in(frame, holders)
        return np.asarray(inner.value(value)) if inner else None
    except UnavailableError:
        return None


def frame_in(frame: Frame, holders: Sequence[Node]) -> Frame | None:
    """The frame inside `holders`, with loops at their last step. None if it is out of reach."""
    for node in holders:
        count = frame.steps(node)
        if not count or (frame := frame.enter(node, count - 1)).body is not node.bodies[-1]:
            return None
    return frame
