"""A node's result at every step of its loop, from one compiled run of the loop."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ..hooks.replaying import replaying
from ..jaxpr import side_effects
from ..jaxpr.bodies import bodies_of
from ..jaxpr.interpreter import REBUILDABLE
from ..jaxpr.jaxprs import open_jaxpr
from ..jaxpr.paths import EqnPathStep
from ..model import Node, Value
from ..model.primitives import LOOPS
from ..render import units
from ..runtime.arrays import numbers_of
from .frames import BUDGET, Frame
from .places import NotReachedError, Replay, StepOf
from .taps import Tap, read_once


def loop_around(replay: Replay, node: Node) -> Node | None:
    """The innermost loop that holds a node."""
    return next((x for x in reversed(replay.outline.holders(node)[:-1]) if x.op in LOOPS), None)


def trip_count(replay: Replay, loop: Node, step_of: StepOf) -> int:
    """How many steps a loop ran. `step_of` chooses the step of each loop further out."""
    return _frame_around(replay, loop, step_of).loop(loop).length


def _frame_around(replay: Replay, loop: Node, step_of: StepOf) -> Frame:
    return replay.frame(replay.frame_path_to(loop.outputs[0], step_of))


def series_of(
    replay: Replay, value: Value, step_of: StepOf, reduce: Callable[[Any], Any] | None = None
) -> np.ndarray:
    """The value over the steps of `loop_around`, masked where its branch was not taken.

    `step_of` chooses the step of each loop further out. With `reduce`, only what that makes of
    each step's array is kept.
    """
    assert value.producer is not None
    nodes = replay.outline.holders(replay.outline.graph.nodes[value.producer])
    loop = loop_around(replay, nodes[-1])
    assert loop
    frame = _frame_around(replay, loop, step_of)
    length = frame.loop(loop).length
    if reduce is None and length * value.nbytes > BUDGET:
        raise NotReachedError(
            f"Its {length:,} steps would take {units.size(length * value.nbytes)}, and the limit "
            f"is {units.size(BUDGET)}. Ask for single steps with `value`."
        )
    path = _eqn_path(replay, frame.equation(loop), nodes[nodes.index(loop) :])
    eqn, position = path[-1].eqn, nodes[-1].outputs.index(value)

    def read(_numpy: Any, *operands: Any) -> Any:
        result = numbers_of(side_effects.apply_without_effects(eqn, operands)[position])
        return reduce(result) if reduce else result

    operands = [*map(frame.value, loop.inputs)]
    with replaying(frame.context):
        values, ran = read_once(Tap(path, range(len(eqn.invars)), read), operands, max(length, 1))
    values, ran = values[:length], ran[:length]
    skipped = np.broadcast_to(np.expand_dims(~ran, [*range(1, values.ndim)]), values.shape)
    return values if ran.all() else np.ma.masked_array(values, skipped)


def _eqn_path(replay: Replay, eqn: Any, nodes: Sequence[Node]) -> tuple[EqnPathStep, ...]:
    """The path along `nodes`, of which the first is `eqn` and each holds the next."""
    path, position = [], 0
    for holder, inner in pairwise(nodes):
        index = holder.bodies.index(replay.outline.body[inner])
        if holder.op not in REBUILDABLE or (holder.op == "while" and index == 0):
            raise NotReachedError(
                f"It is in a part of the {holder.op} that is replayed as a whole."
            )
        path.append(EqnPathStep(eqn, position, index))
        position = replay.outline.index[inner]
        eqn = open_jaxpr(bodies_of(eqn)[index][1]).eqns[position]
    return (*path, EqnPathStep(eqn, position))
