"""The engine that runs tasks on Ray."""

import math
import os
import pickle
import sys

from ...pysource.sites import at_user
from ...runtime import settings

try:
    import ray
except ImportError as error:
    raise ImportError(
        f"{at_user()}engine='ray' needs Ray. Run: pip install 'jaxinspect[ray]'"
    ) from error

from .connection import connection, most_gpus
from .payloads import wrap
from .pool import Pool
from .results import headline
from .state import SweepState
from .tasks import SharedWork
from .worker import Job


class RayEngine:
    def __init__(self, work: SharedWork, num_cpus: int | None, num_gpus: int | None) -> None:
        self._timeout, self._gpus, self._at = work.timeout, int(num_gpus or 0), at_user()
        self._cpus = int(num_cpus or self._gpus) or None
        try:
            self._payload = pickle.dumps(wrap(work))
        except Exception as error:
            raise TypeError(
                f"{self._at}The function or a shared argument cannot be sent to Ray's workers "
                f"({headline(error)}). Make that object inside the task, or pass engine='local'."
            ) from error

    def run(self, sweep: SweepState) -> None:
        if sweep.over.is_set():
            return
        with connection.held(self._cpus) as is_ours:
            most = most_gpus(is_ours)
            if self._gpus > most:
                raise ValueError(
                    f"{self._at}num_gpus is {self._gpus}, but Ray has {most:g}. "
                    "Ask for fewer, or connect to a cluster that has them with ray.init()."
                )
            at_once = self._cpus or max(int(ray.cluster_resources().get("CPU", 0)), 1)
            share = gpu_share(self._gpus, at_once)
            pool = Pool(sweep, self._job(is_ours, share), share, self._timeout, self._at)
            pool.run(at_once)

    def _job(self, is_ours: bool, share: float) -> Job:
        options, environment = settings.portable(settings.current()), {}
        if share:
            # A worker may inherit the caller's choice of platform, and share a GPU with the caller.
            options |= {"jax_platforms": None, "jax_platform_name": ""}
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        else:  # Else each worker would take most of a GPU that Ray did not give it.
            options["jax_platforms"] = "cpu"
        if is_ours:  # It was started with another home.
            environment |= dict.fromkeys(("HOME", "USERPROFILE"), os.path.expanduser("~"))
        import_path = list(map(os.path.abspath, sys.path)) if is_ours else []
        return Job(environment, import_path, pickle.dumps(options), self._payload, bool(share))


def gpu_share(gpus: int, at_once: int) -> float:
    """Return the GPUs for each task: whole ones, or a fraction in Ray's ten-thousandths."""
    return gpus // at_once or (gpus and 10_000 // math.ceil(at_once / gpus) / 10_000)
