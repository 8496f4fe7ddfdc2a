"""Compiles work from its shapes and shardings. Nothing here runs it, or reads an array."""

import time
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import jax

from .._jax.shims import single_device_sharding
from ..runtime.devices import label_of, on_plain_arrays, plain_avals, struct_on
from .hlo import Module
from .modules import module_of
from .profiler import timing_options
from .work import Work

_NO_CUDA_GRAPHS: dict[str, Any] = {"xla_gpu_enable_command_buffer": ""}
"""The profiler labels a graph's kernels with the whole graph. Other back ends ignore this."""


class LoweringError(RuntimeError):
    """JAX cannot lower the work for the one device that was chosen. The text is JAX's."""


class Executable:
    """Work as XLA compiles it for a device. By default that is where its arguments are."""

    def __init__(self, work: Work, device: Any = None, is_profiled: bool = False) -> None:
        there = device and single_device_sharding(device)
        avals = plain_avals(work.jaxpr.in_avals)
        types = [struct_on(x, there or y) for x, y in zip(avals, work.shardings, strict=True)]
        function = on_plain_arrays(work.jaxpr, "jaxinspect_timed")
        with options_for(work, device):
            start = time.perf_counter()
            try:
                lowered = jax.jit(function, out_shardings=there, keep_unused=True).lower(*types)
            except (ValueError, TypeError, NotImplementedError) as error:
                if device is None:
                    raise
                raise LoweringError(str(error).strip().splitlines()[0][:300]) from error
            self.trace_s = time.perf_counter() - start
            self.compiled = lowered.compile(_NO_CUDA_GRAPHS if is_profiled else None)
        self.compile_s = time.perf_counter() - start - self.trace_s
        loaded: Any = self.compiled.runtime_executable()
        self.devices = loaded.local_devices()
        self.label = "+".join(map(label_of, self.devices))

    @cached_property
    def hlo(self) -> Module:
        return module_of(self.compiled)


def options_for(work: Work, device: Any) -> AbstractContextManager[None]:
    """The context in which work is compiled and run."""
    meshes = (x.mesh for x in work.shardings if isinstance(x, jax.sharding.NamedSharding))
    return timing_options(work.run.context.x64, None if device else next(meshes, None))
