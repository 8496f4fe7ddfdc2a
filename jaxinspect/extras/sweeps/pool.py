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

from .payloads import unpack, wrap
from .results import headline
from .state import SweepState, TaskSlot
from .worker import Job, NoGpuError, RayWorker

_POLL_S = 0.05
_LOSSES_S = 0.5
_WARN_AFTER_S, _GIVE_UP_AFTER_S = 60.0, 900.0
"""Without any worker. An autoscaler takes minutes to add a node."""


@dataclass(eq=False)
class WorkerSlot:
    """One Ray actor, with the remote call that it is executing."""

    actor: Any
    call: Any
    stage: Literal["prepare", "run", "collect"] = "prepare"
    slot: TaskSlot | None = None
    losses: Any = None
    """The pending remote call for new losses, if any."""
    asked: float = 0.0


class Pool:
    def __init__(
        self, sweep: SweepState, job: Job, gpus: float, timeout: float | None, at: str
    ) -> None:
        self._gpus, self._at = gpus, at
        self._idle_since, self._has_warned = time.monotonic(), False
        self._sweep, self._job, self._timeout = sweep, ray.put(job), timeout
        self._actors: Any = ray.remote(num_cpus=1, num_gpus=gpus, max_concurrency=2)(RayWorker)  # type: ignore[call-overload]
        self._waiting = deque(sweep.slots)
        self._workers: list[WorkerSlot] = []
        self._warned: dict[Any, Any] = {}

    def run(self, at_once: int) -> None:
        try:
            while not self._sweep.over.is_set():
                wanted = len(self._waiting) + sum(x.slot is not None for x in self._workers)
                for _ in range(min(at_once, wanted) - len(self._workers)):
                    actor = self._actors.remote()
                    self._workers.append(WorkerSlot(actor, actor.prepare.remote(self._job)))
                ready, _ = ray.wait([x.call for x in self._workers], timeout=_POLL_S)
                for worker in list(self._workers):
                    if worker.call in ready:
                        self._advance(worker)
                    elif worker.slot and worker.stage == "run":
                        self._watch(worker, worker.slot)
                self._check_scheduling(is_idle=not ready and not any(x.slot for x in self._workers))
        finally:
            for worker in list(self._workers):
                self._stop_worker(worker)

    def _check_scheduling(self, is_idle: bool) -> None:
        """Ray waits for ever with an actor that no node can hold."""
        if not is_idle:
            self._idle_since = time.monotonic()
        waited = time.monotonic() - self._idle_since
        if waited < _WARN_AFTER_S or (self._has_warned and waited < _GIVE_UP_AFTER_S):
            return
        free = ray.available_resources()
        problem = (
            f"{self._at}Ray has started no worker for {waited:.0f} s. Each needs 1 CPU and "
            f"{self._gpus:g} GPUs on one node, and {free.get('CPU', 0):g} CPUs and "
            f"{free.get('GPU', 0):g} GPUs are free in all."
        )
        if self._has_warned:
            raise RuntimeError(f"{problem} Free them, add a node, or ask for fewer GPUs.")
        self._has_warned = True
        warnings.warn(f"{problem} The sweep waits up to {_GIVE_UP_AFTER_S:.0f} s.", stacklevel=1)

    def _advance(self, worker: WorkerSlot) -> None:
        try:
            answer = ray.get(worker.call)
        except RayError as error:
            return self._on_worker_lost(worker, error)
        if worker.stage == "run":
            worker.stage, worker.call = "collect", worker.actor.collect.remote()
            return
        if worker.slot:
            self._finish(worker.slot, *answer)
        self._assign_task(worker)

    def _assign_task(self, worker: WorkerSlot) -> None:
        while self._waiting:
            slot = self._waiting.popleft()
            try:
                payload = wrap(slot.task.arguments)
            except Exception as error:
                message = f"The task's arguments cannot be sent to its worker ({headline(error)})."
                self._sweep.fail(slot, TypeError(f"{message} Make that object inside the task."))
                continue
            self._sweep.begin(slot)
            worker.slot, worker.losses, worker.asked = slot, None, time.monotonic()
            worker.stage, worker.call = "run", worker.actor.run.remote(payload)
            return
        self._stop_worker(worker)

    def _finish(self, slot: TaskSlot, packed: Any, losses: list[float], warned: list[Any]) -> None:
        result = unpack(*packed)
        slot.losses.extend(losses[len(slot.losses) :])
        for text, category, file, line in warned:
            try:
                warnings.warn_explicit(text, category, file, line, registry=self._warned)
            except Warning as error:  # The user has made warnings errors.
                result.value, result.error = None, result.error or error.with_traceback(None)
        self._sweep.finish(slot, result)

    def _watch(self, worker: WorkerSlot, slot: TaskSlot) -> None:
        if self._timeout and slot.seconds > self._timeout and not _is_ready(worker.call):
            self._sweep.time_out(slot, self._timeout)
            self._stop_worker(worker)
        elif worker.losses is None and time.monotonic() > worker.asked + _LOSSES_S:
            worker.losses, worker.asked = (
                worker.actor.losses.remote(len(slot.losses)),
                time.monotonic(),
            )
        elif worker.losses is not None and _is_ready(worker.losses):
            call, worker.losses = worker.losses, None
            try:
                slot.losses.extend(ray.get(call))
            except RayError as error:
                self._on_worker_lost(worker, error)

    def _on_worker_lost(self, worker: WorkerSlot, error: RayError) -> None:
        self._stop_worker(worker)
        if isinstance(error, RayTaskError) and isinstance(error.cause, NoGpuError):
            raise RuntimeError(
                f"{self._at}Ray gave a worker a GPU, but its JAX sees only the CPU. Install JAX "
                "with GPU support on the workers, or leave out num_gpus."
            ) from None
        if isinstance(error, RayTaskError):
            cause = RuntimeError(
                f"A Ray worker could not load the task ({headline(error.cause)}). Workers need "
                "jaxinspect, JAX and every module that the task imports."
            )
            if worker.slot is None:  # Every other worker would fail in the same way.
                raise cause from error
        else:
            cause = RuntimeError(
                "The task lost its worker, which was killed, crashed or ran out of memory. If it "
                f"was memory, lower num_cpus. Ray says: {error}"
            )
        # One that dies while starting costs a task too, so that a sweep always comes to an end.
        if slot := worker.slot or (self._waiting.popleft() if self._waiting else None):
            self._sweep.fail(slot, cause)

    def _stop_worker(self, worker: WorkerSlot) -> None:
        self._workers.remove(worker)
        ray.kill(worker.actor)


def _is_ready(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])
