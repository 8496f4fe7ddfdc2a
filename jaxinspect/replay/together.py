"""A replay that needs the devices of other processes, made by all ranks at once."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..hooks.replaying import replaying
from ..model.progress import Progress
from ..runtime import arrays
from ..runtime.ranks import AloneError, Meeting, is_shared
from .plans import LoggedOperation, OutOfReachError, Plan
from .steps import Steps

MOST_CALLS = 4096
"""That one replay may repeat. It runs while a job holds its devices."""


class JointReplay:
    """Every rank must ask for the same values, in the same order. It raises `AloneError`."""

    def __init__(self, steps: Steps, meeting: Meeting, progress: Progress) -> None:
        self._steps, self._meeting, self._progress = steps, meeting, progress

    def values(self, operation: LoggedOperation, wanted: Sequence[int]) -> list[Any]:
        """The arrays of some of an operation's arguments or results."""
        plan = self._agreed_plan(operation.index, wanted)
        replayer = self._steps.replayer(self._progress)
        [found] = replayer.values([(operation.index, wanted)], "Replaying on all ranks", plan)
        return found

    def _agreed_plan(self, index: int, wanted: Sequence[int]) -> Plan:
        """Go back to earlier checkpoints, until all ranks would make the same shared calls."""
        latest = None
        while True:
            try:
                plan = self._steps.log.plan_together([(index, wanted)], latest)
                offer = {"start": plan.first_shared, "calls": self._digest(plan, index)}
            except OutOfReachError as error:
                plan, offer = Plan(), {"problem": str(error)}
            offers = self._meeting.exchange("plan", offer)
            for rank, other in enumerate(offers):
                if "problem" in other:
                    raise AloneError(f"rank {rank} cannot replay that step, as {other['problem']}")
            # Their checkpoints may differ all the same, since the first comes by each rank's clock.
            if all(x["calls"] == offer["calls"] for x in offers):
                return plan
            earliest = min(x["start"] for x in offers)
            if earliest == latest:
                raise AloneError("the ranks did not make the same calls in the same order")
            latest = earliest

    def _digest(self, plan: Plan, index: int) -> str:
        """Of the shared calls, each with its distance from the operation at `index`.

        A replay that could stop halfway would leave the other ranks waiting.
        """
        names = {}
        for operation in plan.operations:
            kernel, params = operation.kernel, operation.kernel.held_params()
            if params is None or kernel.callbacks:
                reason = "takes a callback's result" if params else "is gone"
                raise OutOfReachError(f"a function that it ran {reason}")
            if kernel.is_shared:
                name = params.get("name", kernel.primitive.name)
                names[operation.index] = f"{name} {kernel.argument_count}"
        if len(names) > MOST_CALLS:
            raise OutOfReachError(f"its checkpoint is over {MOST_CALLS:,} calls back")
        between = map(self._steps.log.operation, range(min(names, default=index), index + 1))
        lines = (names.get(x.index, "") for x in between if x.kernel.is_shared)
        return hashlib.sha256("\n".join(lines).encode(errors="replace")).hexdigest()


def gathered(array: Any) -> Any:
    """The whole of an array, on this process. For a shared one, this is a collective."""
    from jax.experimental.multihost_utils import process_allgather

    if not arrays.is_device_array(array):
        return array
    data = arrays.data_of(array)
    with replaying():
        is_split = is_shared(data) and not data.is_fully_replicated
        whole: Any = np.asarray(process_allgather(data, tiled=True) if is_split else data)
    return (
        whole if data is array else jax.random.wrap_key_data(whole, impl=jax.random.key_impl(array))
    )
