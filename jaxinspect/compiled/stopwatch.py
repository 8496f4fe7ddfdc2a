"""Times each stage of a call apart, on one device or on several side by side."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from ..execute.runs import Run
from ..hooks.replaying import replaying
from ..model.progress import Progress, silent
from ..model.timings import Timing
from ..pysource.sites import at_user
from ..render.rows import Rows, timings_text
from ..runtime.devices import find_device
from .runner import TimedRunner, clocked, on_device, repeated
from .timing_inputs import NotTimeableError, TimingInputs, timing_inputs
from .work import Work, work_of

Array = np.ndarray[Any, Any]


def time_run(
    run: Run,
    devices: Any = None,
    *,
    nodes: Sequence[int] = (),
    name: str = "",
    progress: Progress = silent,
) -> Rows[Timing]:
    """One timing for each device, compared with the first. `nodes` choose a part of the run.

    A device that fails leaves a note on the others. If all fail, the first error is raised.
    """
    chosen = _devices_of(devices, f"time({run.name})")
    timings: list[Timing] = []
    errors: list[NotTimeableError] = []
    baseline: list[Array] = []
    with replaying(run.context):
        progress("Gathering the arguments", None)
        work = work_of(run, nodes, name)
        inputs = timing_inputs(work)
        for device in chosen:
            try:
                with on_device(work, inputs, device):
                    timing, results = _time_on(device, work, inputs, progress)
            except NotTimeableError as error:
                errors.append(error)
                continue
            if timings:
                timing.baseline = timings[0].device
                timing.speed_up = timings[0].total_s / timing.total_s
                timing.difference = max(map(_difference, baseline, results), default=0.0)
            else:
                baseline = results
            timings.append(timing)
            if run.log:
                run.log.timings.append(timing)
    if not timings:
        raise errors[0]
    timings[0].notes += map(str, errors)
    return Rows(timings, timings_text)


def _devices_of(devices: Any, asker: str) -> list[Any]:
    if devices is None:
        return [None]
    listed = devices if isinstance(devices, list | tuple) else [devices]
    if not listed:
        raise ValueError(f'{at_user()}{asker} got no devices. Name some, such as ["cpu", "gpu"].')
    return [*dict.fromkeys(find_device(device, asker) for device in listed)]


def _time_on(
    device: Any, work: Work, inputs: TimingInputs, progress: Progress
) -> tuple[Timing, list[Array]]:
    runner = TimedRunner(work, inputs, device, progress)
    executable = runner.executable
    label, copy_in = executable.label, partial(clocked, runner.transfer_in)
    transfer_in = repeated(copy_in, f"Copying to {label}", progress, is_brief=True)
    arrays = runner.transfer_in()
    first_run_s, run = runner.time_runs(arrays, progress)
    results: list[Array] = []

    def copy_out() -> float:
        """Time one copy of the results to the host.

        An array remembers its copy on the host, so each sample needs a run of its own.
        """
        results.clear()
        fresh = runner.run(arrays)
        return clocked(lambda: results.extend(jax.device_get(fresh)))

    transfer_out = repeated(copy_out, f"Copying from {label}", progress, is_brief=True)
    timing = Timing(
        work.name,
        label,
        executable.trace_s,
        executable.compile_s,
        first_run_s,
        transfer_in,
        run,
        transfer_out,
        bytes_in=inputs.nbytes,
        bytes_out=sum(x.nbytes for x in results),
        notes=[*inputs.notes],
        trace=work.run.trace,
    )
    return timing, results


def _difference(a: Array, b: Array) -> float:
    """The largest difference of two arrays.

    Two NaNs agree, and a NaN is infinitely far from a number.
    """
    if not a.nbytes:
        return 0.0
    differs = (a != b) & ((a == a) | (b == b))
    wide = np.complex128 if np.iscomplexobj(a) else np.float64
    gaps = np.abs(a[differs].astype(wide) - b[differs].astype(wide))
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0.0))
