"""A Ray actor that runs one task at a time. It imports JAX only once it has its environment."""

import os
import pickle
import sys
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Job:
    """What all the tasks of a sweep share."""

    environment: dict[str, str]
    import_path: list[str]
    settings: bytes
    payload: bytes
    """The pickled `Payload` of the `SharedWork`."""
    needs_gpu: bool


class NoGpuError(RuntimeError):
    """Ray gave a worker a GPU, and its JAX cannot use it."""


class RayWorker:
    def prepare(self, job: Job) -> None:
        os.environ.update(job.environment)
        sys.path[:0] = [x for x in job.import_path if x not in sys.path]
        from ...runtime import settings
        from .attempt import Attempt, warm_up

        # Before any array is opened, which would fix its precision and the devices.
        settings.apply_to_process(pickle.loads(job.settings))
        if job.needs_gpu:
            _require_gpu()
        self._new_attempt = partial(Attempt, pickle.loads(job.payload).open())
        warm_up()
        self._losses: list[float] = []
        self._reset_options = partial(settings.apply_to_process, settings.current())

    def run(self, payload: Any) -> None:
        self._reset_options()  # The last task may have changed them.
        self._attempt = self._new_attempt(self._losses)
        with warnings.catch_warnings(record=True) as caught:
            self._attempt.run(payload.open())
        self._warnings = [(str(x.message), x.category, x.filename, x.lineno) for x in caught]

    def losses(self, known: int) -> list[float]:
        """Return the losses after the first `known`. Called while `run` is in progress."""
        return self._losses[known:]

    def collect(self) -> tuple[Any, ...]:
        from .payloads import pack

        attempt, losses, self._losses = self._attempt, self._losses, []
        del self._attempt
        sys.stdout.flush()
        return pack(attempt.result()), losses, self._warnings


def _require_gpu() -> None:
    import jax

    if jax.default_backend() == "cpu":
        raise NoGpuError
