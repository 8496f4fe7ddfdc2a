"""Feeds tasks to a pool of Ray actors.

Actors, not Ray tasks: one can be killed at a timeout, and asked for its losses while it runs, and
the JAX options that it is given reach no other work on the cluster.
"""

import time
import warnings
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import ray
from ray.exceptions import RayError, RayTaskError

from .board import Board, Slot
from .parcels import unpack, wrap
from .results import headline
from .worker import Job, Worker

_POLL_S = 0.05
_LOSSES_S = 0.5


@dataclass(eq=False)
class _Seat:
    actor: Any
    call: Any
    doing: Literal["prepare", "run", "collect"] = "prepare"
    slot: Slot | None = None
    losses: Any = None
    """The call for new losses, if one is under way."""
    asked: float = 0.0


class Pool:
    def __init__(self, board: Board, job: Job, gpus: float, timeout: float | None) -> None:
        self._board, self._job, self._timeout = board, ray.put(job), timeout
        self._actors: Any = ray.remote(num_cpus=1, num_gpus=gpus, max_concurrency=2)(Worker)  # type: ignore[call-overload]
        self._waiting = deque(board.slots)
        self._seats: list[_Seat] = []
        self._warned: dict[Any, Any] = {}

    def run(self, at_once: int) -> None:
        try:
            while not self._board.over.is_set():
                wanted = len(self._waiting) + sum(x.slot is not None for x in self._seats)
                for _ in range(min(at_once, wanted) - len(self._seats)):
                    actor = self._actors.remote()
                    self._seats.append(_Seat(actor, actor.prepare.remote(self._job)))
                ready, _ = ray.wait([x.call for x in self._seats], timeout=_POLL_S)
                for seat in list(self._seats):
                    if seat.call in ready:
                        self._advance(seat)
                    elif seat.slot and seat.doing == "run":
                        self._watch(seat, seat.slot)
        finally:
            for seat in list(self._seats):
                self._dismiss(seat)

    def _advance(self, seat: _Seat) -> None:
        try:
            answer = ray.get(seat.call)
        except RayError as error:
            return self._lose(seat, error)
        if seat.doing == "run":
            seat.doing, seat.call = "collect", seat.actor.collect.remote()
            return
        if seat.slot:
            self._finish(seat.slot, *answer)
        self._feed(seat)

    def _feed(self, seat: _Seat) -> None:
        while self._waiting:
            slot = self._waiting.popleft()
            try:
                parcel = wrap(slot.task.arguments)
            except Exception as error:
                message = f"The task's arguments cannot be sent to its worker ({headline(error)})."
                self._board.fail(slot, TypeError(f"{message} Make that object inside the task."))
                continue
            self._board.begin(slot)
            seat.slot, seat.losses, seat.asked = slot, None, time.monotonic()
            seat.doing, seat.call = "run", seat.actor.run.remote(parcel)
            return
        self._dismiss(seat)

    def _finish(self, slot: Slot, packed: Any, losses: list[float], warned: list[Any]) -> None:
        result = unpack(*packed)
        slot.losses.extend(losses[len(slot.losses) :])
        for text, category, file, line in warned:
            try:
                warnings.warn_explicit(text, category, file, line, registry=self._warned)
            except Warning as error:  # The user has made warnings errors.
                result.value, result.error = None, result.error or error.with_traceback(None)
        self._board.finish(slot, result)

    def _watch(self, seat: _Seat, slot: Slot) -> None:
        if self._timeout and slot.seconds > self._timeout and not _is_ready(seat.call):
            self._board.time_out(slot, self._timeout)
            self._dismiss(seat)
        elif seat.losses is None and time.monotonic() > seat.asked + _LOSSES_S:
            seat.losses, seat.asked = seat.actor.losses.remote(len(slot.losses)), time.monotonic()
        elif seat.losses is not None and _is_ready(seat.losses):
            call, seat.losses = seat.losses, None
            try:
                slot.losses.extend(ray.get(call))
            except RayError as error:
                self._lose(seat, error)

    def _lose(self, seat: _Seat, error: RayError) -> None:
        self._dismiss(seat)
        if isinstance(error, RayTaskError):
            cause = RuntimeError(
                f"A Ray worker could not load the task ({headline(error.cause)}). Workers need "
                "jaxinspect, JAX and every module that the task imports."
            )
            if seat.slot is None:  # The same would befall every worker.
                raise cause from error
        else:
            cause = RuntimeError(
                "The task lost its worker, which was killed, crashed or ran out of memory. If it "
                f"was memory, lower num_cpus. Ray says: {error}"
            )
        # One that dies while starting costs a task too, so that a sweep always comes to an end.
        if slot := seat.slot or (self._waiting.popleft() if self._waiting else None):
            self._board.fail(slot, cause)

    def _dismiss(self, seat: _Seat) -> None:
        self._seats.remove(seat)
        ray.kill(seat.actor)


def _is_ready(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])
