"""An integer that wrapped around, and so gave a later operation an input outside its domain."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...execute.frames import UnavailableError
from . import elements
from .hunt import Spot, step_back

_MOST_SPOTS = 64
_EXACT: dict[str, Callable[[list[int], Any], int]] = {
    "add": lambda numbers, _: sum(numbers),
    "sub": lambda numbers, _: numbers[0] - numbers[1],
    "mul": lambda numbers, _: math.prod(numbers),
    "square": lambda numbers, _: numbers[0] ** 2,
    "integer_pow": lambda numbers, params: int(numbers[0] ** params["y"]),
    "reduce_sum": lambda numbers, _: sum(numbers),
    "convert_element_type": lambda numbers, _: numbers[0],
}


class Wrap(NamedTuple):
    spot: Spot
    exact: int


def wrap_before(start: Spot) -> Wrap | None:
    """A signed integer behind this element that should be positive, and is not."""
    if not any(x.dtype.startswith("int") for node in start.run.graph.nodes for x in node.outputs):
        return None
    pending = deque([start])
    with suppress(UnavailableError):
        for _ in range(_MOST_SPOTS):
            if not pending:
                break
            spot = pending.popleft()
            if (exact := _exact(spot)) is not None and exact > 0 >= spot.number:
                return Wrap(spot, exact)
            pending += (x for x in _operands(spot) if _is_not_positive(x))
    return None


def _is_not_positive(spot: Spot) -> bool:
    return spot.value.dtype.startswith(("int", "float", "bfloat")) and bool(spot.number <= 0)


def _operands(spot: Spot) -> Iterator[Spot]:
    node = spot.node
    if node is None or node.bodies:
        found = step_back(spot, lambda *_: None, ())
        yield from found if isinstance(found, list) else ()
        return
    for number, region in _regions(spot):
        array = spot.frame.value(node.inputs[number])
        if (index := elements.find(array, region, lambda x: x <= 0)) is not None:
            yield spot.before(spot.frame, node.inputs[number], index)


def _regions(spot: Spot) -> list[tuple[int, elements.Region]]:
    """`regions` follows only floats, so the integers of elementwise operations pass for those."""
    node = spot.node
    assert node
    operands = [spot.frame.value(value) for value in node.inputs]
    if node.op in (*_EXACT, "max", "min", "div"):
        operands = [np.broadcast_to(np.float32(0), np.shape(x)) for x in operands]
    output = node.outputs.index(spot.value)
    return [*elements.regions(spot.frame.equation(node), operands, output, spot.index)]


def _exact(spot: Spot) -> int | None:
    node = spot.node
    if not (node and node.op in _EXACT):
        return None
    if not all(x.dtype.startswith(("int", "uint")) for x in (*node.inputs, spot.value)):
        return None
    parts = (np.asarray(spot.frame.value(node.inputs[n]))[region] for n, region in _regions(spot))
    numbers = [number for part in parts for number in np.ravel(part).tolist()]
    return _EXACT[node.op](numbers, spot.frame.equation(node).params)
