"""Follows one element of a result back to where it was made.

A backward search by element never visits a value that is masked on the way to the result.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from types import CodeType
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from ...execute.frames import Frame, UnavailableError
from ...execute.loops import Loop
from ...execute.runs import Run
from ...jaxpr.side_effects import REFERENCE
from ...model import Node, Value
from ...model.primitives import LOOPS
from ...transforms.single_device import expanded
from . import elements
from .elements import ElementIndex, ElementTest

_MOST_STEPS = 50_000
_PATIENCE = 300
"""After finding a bad input or constant, search this many more steps for a computed one."""
_MOST_ELEMENTS = 64
_EXACT: dict[str, Callable[[list[int], Any], int]] = {
    "add": lambda numbers, _: sum(numbers),
    "sub": lambda numbers, _: numbers[0] - numbers[1],
    "mul": lambda numbers, _: math.prod(numbers),
    "square": lambda numbers, _: numbers[0] ** 2,
    "integer_pow": lambda numbers, params: int(numbers[0] ** params["y"]),
    "reduce_sum": lambda numbers, _: sum(numbers),
    "convert_element_type": lambda numbers, _: numbers[0],
}
BatchSizes = Mapping[CodeType | None, int]
"""The size of the mapped axis of each function under `vmap`, by its code."""


@dataclass(frozen=True)
class ElementRef:
    """One element of one value in a replay. `after` is the element that it flows into."""

    run: Run
    frame: Frame
    value: Value
    index: ElementIndex
    after: "ElementRef | None" = None
    holder: "ElementRef | None" = None
    """Inside the expansion of a `shard_map` or a kernel, the result of that equation."""

    @property
    def outermost(self) -> "ElementRef":
        """The element of the recorded run that encloses this one, or else this one."""
        return self.holder.outermost if self.holder else self

    @property
    def node(self) -> Node | None:
        return self.frame.producer(self.value)

    @property
    def array(self) -> Any:
        return np.asarray(self.frame.value(self.value))

    @property
    def number(self) -> Any:
        return self.array[self.index]

    def onward(self) -> Iterator["ElementRef"]:
        """Yield this element, then each that it flows into, up to the result."""
        ref: ElementRef | None = self
        while ref:
            yield ref
            ref = ref.after

    def before(self, frame: Frame, value: Value, index: ElementIndex) -> "ElementRef":
        return ElementRef(self.run, frame, value, index, self, self.holder)

    def __repr__(self) -> str:
        return f"<ElementRef {self.value}{list(self.index)}>"


@dataclass(frozen=True)
class RootCause:
    """Where the backward search ends."""

    ref: ElementRef
    kind: Literal["made", "written", "argument", "returned"]
    """Made by an operation, a constant, an input from no kept run, or a callback's result."""
    cause: str = ""


EarlierLookup = Callable[[ElementRef, Any], ElementRef | None]
"""Finds the element of an earlier run that produced an input of this one."""


def is_nonfinite(array: Any) -> Any:
    return ~np.isfinite(array)


def is_like(number: Any) -> ElementTest:
    return np.isnan if np.isnan(number) else lambda array: array == number


def trace_back(
    start: ElementRef, earlier: EarlierLookup, tests: tuple[ElementTest, ...] = (np.isnan, np.isinf)
) -> RootCause:
    """Find the root cause of an element, preferring a computed one to an input or a constant.

    Raises `UnavailableError` where a replay cannot follow.
    """
    pending, seen = [start], set()
    given: RootCause | None = None
    chosen: RootCause | None = None
    steps = _MOST_STEPS
    while pending and steps:
        ref, steps = pending.pop(), steps - 1
        if (key := (ref.run, ref.frame.place, ref.value, ref.index)) in seen:
            continue
        seen.add(key)
        found = _step_back(ref, earlier, tests)
        if isinstance(found, list):
            pending += reversed(found)
        elif found.kind in ("made", "returned"):
            return found
        elif found.kind == "written" and (nan := _chosen_by(found.ref)):
            pending.append(nan)
            chosen = chosen or found
        elif given is None:
            given, steps = found, min(steps, _PATIENCE)
    if (given := given or chosen) is None:
        raise UnavailableError(f"a chain of over {_MOST_STEPS:,} operations")
    return given


def _chosen_by(written: ElementRef) -> ElementRef | None:
    """The NaN that failed a check such as `where(x > 0, f(x), nan)`, and so chose this one."""
    if written.value.shape or not np.isnan(written.number):
        return None
    # In a later run it is part of the state, which a guard keeps whatever it holds.
    fresh = takewhile(lambda x: x.outermost.run is written.outermost.run, written.onward())
    ref = next((x for x in fresh if x.node and x.node.op == "select_n"), None)
    if not (ref and ref.node):
        return None
    which = ref.node.inputs[0]
    start = ref.before(ref.frame, which, ref.index if which.shape else ())
    nan = next((x for x in _upstream(start, _may_decide) if x.value.type.is_inexact), None)
    return nan and replace(nan, after=ref)


def _may_decide(ref: ElementRef, operand: Any) -> Any:
    """Which elements of an operand may have given a condition its value."""
    if operand.dtype != bool:
        return np.isnan(operand)
    return (operand == ref.number) != bool(ref.node and ref.node.op == "not")


def _step_back(
    ref: ElementRef, earlier: EarlierLookup, tests: tuple[ElementTest, ...]
) -> list[ElementRef] | RootCause:
    """Return the operand elements that pass one of `tests`, or the root cause if none does."""
    frame, node = ref.frame, ref.node
    if node is None:
        if frame.parent is None:
            return _out_of_run(ref, earlier)
        return (
            _out_of_frame(ref, frame.parent) if ref.value in frame.body.inputs else _constant(ref)
        )
    output = node.outputs.index(ref.value)
    if node.op in LOOPS:
        return _into_loop(ref, node, output)
    if frame.steps(node):
        inner = frame.enter(node)
        return [ref.before(inner, inner.body.outputs[output], ref.index)]
    if frame.obstacle(node) == REFERENCE:  # Outside jit it is at hand, but with later contents.
        raise UnavailableError(REFERENCE)
    operands = [frame.value(value) for value in node.inputs]
    if node.bodies and (opened := frame.stand_in(node, partial(_expansion, ref, node, operands))):
        run, inner = opened
        inside = ElementRef(run, inner, run.graph.outputs[output], ref.index, ref, ref)
        if any(test(inside.number) for test in tests):
            return [inside]
    regions = [
        *elements.regions(frame.equation(node), operands, output, ref.index, ref.frame.context)
    ]
    for test in tests:
        hits = [(n, elements.find(operands[n], region, test)) for n, region in regions]
        if found := [ref.before(frame, node.inputs[n], at) for n, at in hits if at is not None]:
            return found
    cause = frame.obstacle(node)
    return RootCause(ref, "returned", cause) if cause else RootCause(ref, "made")


def _expansion(ref: ElementRef, node: Node, operands: list[Any]) -> tuple[Run, Frame] | None:
    if (jaxpr := expanded(ref.frame.equation(node), node.phase == "backward")) is None:
        return None
    run = Run(ref.run.name, jaxpr, jax.device_get(operands), context=ref.run.context)
    return run, run.frame()


def _constant(ref: ElementRef) -> RootCause:
    return RootCause(ref, "written")


def _out_of_run(ref: ElementRef, earlier: EarlierLookup) -> list[ElementRef] | RootCause:
    array = ref.run.input_for(ref.value)
    if array is None:
        return _constant(ref)
    if (holder := ref.holder) and holder.node:
        operand = holder.node.inputs[ref.frame.body.inputs.index(ref.value)]
        return [replace(holder, value=operand, index=ref.index, after=ref)]
    if made := earlier(ref, array):
        return [replace(made, index=ref.index, after=ref)]
    return RootCause(ref, "argument")


def _out_of_frame(ref: ElementRef, parent: Frame) -> list[ElementRef]:
    frame, node = ref.frame, ref.frame.node
    assert node
    position = frame.body.inputs.index(ref.value)
    if node.op not in LOOPS:
        return [ref.before(parent, node.inputs[position + (node.op == "cond")], ref.index)]
    loop = parent.loop(node)
    operand = loop.operand_of(position)
    if operand in loop.carried:
        return _through_carry(ref, parent, node, operand - loop.carried.start, frame.step)
    row = (loop.row_of(frame.step),) if operand >= loop.carried.stop else ()
    return [ref.before(parent, node.inputs[operand], (*row, *ref.index))]


def _into_loop(ref: ElementRef, node: Node, output: int) -> list[ElementRef]:
    loop = ref.frame.loop(node)
    if output < len(loop.carried):
        return _through_carry(ref, ref.frame, node, output, loop.length)
    inner = ref.frame.enter(node, loop.row_of(ref.index[0]))
    return [ref.before(inner, inner.body.outputs[output], ref.index[1:])]


def _through_carry(
    ref: ElementRef, frame: Frame, node: Node, carried: int, stop: int
) -> list[ElementRef]:
    """Jump to the loop step that gave this carry element the value that it has at step `stop`."""
    loop: Loop = frame.loop(node)
    test = is_like(ref.number)

    def holds(carry: Any) -> bool:
        return bool(test(np.asarray(carry[carried])[ref.index]))

    if stop and holds(loop.carry_at(0)):
        # A buffer may start out filled with NaN, and a step may still write one of its own.
        first = np.array(loop.carry_at(0)[carried])
        first[ref.index] = 1
        loop = loop.starting_with(carried, first)
    if not (stop and holds(loop.carry_at(stop))):
        return [ref.before(frame, node.inputs[loop.carried[carried]], ref.index)]
    inner = frame.enter(node, loop.first_step(holds, 0, stop))
    return [ref.before(inner, inner.body.outputs[carried], ref.index)]


class IntegerOverflow(NamedTuple):
    """An integer that wrapped around, and the value that it should have had."""

    ref: ElementRef
    exact: int


def overflow_before(start: ElementRef) -> IntegerOverflow | None:
    """Find a signed integer behind this element that should be positive, but wrapped around."""
    if not any(x.dtype.startswith("int") for node in start.run.graph.nodes for x in node.outputs):
        return None
    with suppress(UnavailableError):
        for ref in _upstream(start, _is_not_positive):
            if (exact := _exact(ref)) is not None and exact > 0 >= ref.number:
                return IntegerOverflow(ref, exact)
    return None


def _is_not_positive(_: ElementRef, operand: Any) -> Any:
    return (operand <= 0) & (operand.dtype.kind in "ifV")


def _upstream(start: ElementRef, test: Callable[[ElementRef, Any], Any]) -> Iterator[ElementRef]:
    """Yield an element, and then the nearest of those behind it that pass a test, of any dtype."""
    pending = deque([start])
    with suppress(UnavailableError):
        for _ in range(_MOST_ELEMENTS):
            if not pending:
                return
            yield (ref := pending.popleft())
            pending += _operands(ref, partial(test, ref))


def _operands(ref: ElementRef, test: ElementTest) -> Iterator[ElementRef]:
    node = ref.node
    if node is None or node.bodies:
        found = _step_back(ref, lambda *_: None, ())
        yield from (x for x in found if test(x.number)) if isinstance(found, list) else ()
        return
    for number, region in _regions(ref):
        array = ref.frame.value(node.inputs[number])
        if (index := elements.find(array, region, test)) is not None:
            yield ref.before(ref.frame, node.inputs[number], index)


def _regions(ref: ElementRef) -> list[tuple[int, elements.Region]]:
    """Like `elements.regions`, which follows only floats, but for integers and conditions too."""
    node = ref.node
    assert node
    operands = [ref.frame.value(value) for value in node.inputs]
    is_logic = all(x.dtype == "bool" for x in node.inputs) and node.op != "select_n"
    if is_logic or node.op in (*_EXACT, "max", "min", "div"):
        operands = [np.broadcast_to(np.float32(0), np.shape(x)) for x in operands]
    output = node.outputs.index(ref.value)
    return [
        *elements.regions(ref.frame.equation(node), operands, output, ref.index, ref.frame.context)
    ]


def _exact(ref: ElementRef) -> int | None:
    """Recompute an integer element with Python's unbounded integers."""
    node = ref.node
    if not (node and node.op in _EXACT):
        return None
    if not all(x.dtype.startswith(("int", "uint")) for x in (*node.inputs, ref.value)):
        return None
    parts = (np.asarray(ref.frame.value(node.inputs[n]))[region] for n, region in _regions(ref))
    numbers = [number for part in parts for number in np.ravel(part).tolist()]
    return _EXACT[node.op](numbers, ref.frame.equation(node).params)


def holders(frame: Frame) -> Iterator[tuple[Frame, Node, Frame]]:
    """Yield each enclosing node, innermost first, as (outer frame, node, inner frame)."""
    while frame.parent and frame.node:
        yield frame.parent, frame.node, frame
        frame = frame.parent
