"""The processes of a `jax.distributed` job, and the arrays that lie on several of them."""

import itertools
import json
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax

from .._jax import distributed, xla_bridge
from .._jax.shims import data_of
from .arrays import is_device_array

PATIENCE_S = 30
_meetings = itertools.count()


class AloneError(RuntimeError):
    """The ranks cannot act together. The message says why."""


def rank_and_size() -> tuple[int, int]:
    """It never starts a back end, which would wait for the other ranks."""
    state = distributed.global_state
    if state.num_processes > 1 or not xla_bridge.backends_are_initialized():
        return state.process_id, state.num_processes
    return jax.process_index(), jax.process_count()


def is_rank_known() -> bool:
    """A process can join a job until it first uses a device."""
    return distributed.global_state.num_processes > 1 or xla_bridge.backends_are_initialized()


def coordinator() -> str:
    """Where this process joined its job, without a host that other ranks may call otherwise."""
    host, colon, port = (distributed.global_state.coordinator_address or "").rpartition(":")
    is_own = host in ("localhost", "0.0.0.0", "[::]", "[::1]") or host.startswith("127.")
    return ("" if is_own else host) + colon + port


def is_shared(array: Any) -> bool:
    """Whether some of its devices belong to another process."""
    return is_device_array(array) and not data_of(array).sharding.is_fully_addressable


def ranks_of(arrays: Iterable[Any]) -> tuple[int, ...]:
    """The ranks of the first shared array. Empty if there is none."""
    devices = next((data_of(x).sharding.device_set for x in arrays if is_shared(x)), ())
    return tuple(sorted({device.process_index for device in devices}))


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Wait for what may never come, because another rank has not done its part."""
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class Meeting:
    """Lets all ranks agree before they start a collective. Each must make the same exchanges."""

    def __init__(self) -> None:
        self._name, self._rounds = f"jaxinspect/{next(_meetings)}", itertools.count()

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Each rank's value, as JSON has it. It fails on all ranks, unless all have this topic."""
        client, key = distributed.global_state.client, f"{self._name}/{next(self._rounds)}/{topic}"
        if client is None:
            raise AloneError("`jax.distributed` has been shut down")
        rank, size = rank_and_size()
        try:
            client.key_value_set(f"{key}/{rank}", json.dumps(value))
            client.wait_at_barrier(key, PATIENCE_S * 1000)
            found = dict(client.key_value_dir_get(key))
        except RuntimeError:
            reason = f"not all ranks came to the diagnosis within {PATIENCE_S} s of each other"
            raise AloneError(reason) from None
        return [json.loads(found[f"{key}/{n}"]) for n in range(size)]
