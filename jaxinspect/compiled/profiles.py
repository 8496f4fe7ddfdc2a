"""Runs the real, fused executable under JAX's profiler, and puts the time on the graph."""

from collections.abc import Sequence
from typing import Any

from ..execute.runs import Run
from ..hooks.replaying import replaying
from ..model.progress import Progress, silent
from ..model.roofline import Roofline
from ..model.timings import Profile, precise
from ..runtime.allocation import is_out_of_memory
from ..runtime.devices import find_device
from . import shares
from .arithmetic import xla_flops
from .attribution import Measured, measure
from .costs import count_events
from .events import ProfilerEvent, events_of
from .hlo import Module
from .profiler import ProfilerBusyError, profiled
from .roofline import roofline_of
from .runner import BUDGET_S, TimedRunner, on_device
from .shares import spans_of
from .timing_inputs import NotTimeableError, TimingInputs, timing_inputs
from .work import Work, work_of

_MOST_RUNS = 15
_EVENTS_WANTED = 30_000
_MOST_EVENTS = 2_000_000
_MOST_SPANS = 50_000


def profile(
    run: Run,
    device: Any = None,
    *,
    nodes: Sequence[int] = (),
    name: str = "",
    progress: Progress = silent,
) -> Profile:
    """Profile a run on a device, by default where it ran. `nodes` choose a part of the run."""
    device = None if device is None else find_device(device, f"profile({run.name})")
    with replaying(run.context):
        progress("Gathering the arguments", None)
        work = work_of(run, nodes, name)
        inputs = timing_inputs(work)
        with on_device(work, inputs, device):
            found = _profile_on(device, work, inputs, progress)
    if run.log:
        run.log.profiles.append(found)
        run.log.section(Roofline).extend(filter(None, [found.roofline]))
    return found


def _profile_on(device: Any, work: Work, inputs: TimingInputs, progress: Progress) -> Profile:
    runner = TimedRunner(work, inputs, device, progress, is_profiled=True)
    executable = runner.executable
    module, platform = executable.hlo, executable.devices[0].platform
    if platform not in ("cpu", "gpu"):
        reason = f"profiles are read for CPUs and GPUs, not for {executable.label}. Use `time()`."
        raise NotTimeableError(work.name, reason)
    count = count_events(module) * len(executable.devices)
    if count > _MOST_EVENTS:
        raise NotTimeableError(
            work.name,
            f"one run has about {count:,} operations, too many for the profiler. Shorten its "
            "loops, or profile a loop's body from the Run tab. `time()` has no such limit.",
        )
    arrays = runner.transfer_in()
    run_s = runner.time_runs(arrays, progress)[1].median
    runs = int(max(min(_MOST_RUNS, 2 * BUDGET_S / run_s, _EVENTS_WANTED / max(count, 1)), 1))

    def repeat() -> None:
        for number in range(runs):
            progress(f"Profiling on {executable.label}", number / runs)
            runner.run(arrays)

    try:
        data = profiled(repeat)
    except ProfilerBusyError:
        raise NotTimeableError(
            work.name,
            "JAX's profiler is already running, and a process has only one. Leave the "
            "`jax.profiler.trace` block or call `jax.profiler.stop_trace()`, then profile again.",
        ) from None
    progress("Reading the profile", None)
    found = Profile(work.name, executable.label, executable.compile_s, run_s, {}, 0.0)
    found.hlo, found.notes, found.trace = module.text, [*inputs.notes], work.run.trace
    _add_costs(found, executable.compiled, module)
    boxes = shares.Boxes(work.run.graph)
    measured = add_events(found, events_of(data, module, platform), runs, module, work.run, boxes)
    if platform == "gpu":
        found.notes.append("CUDA graphs are off, so a run can take longer than `time()` gives.")
    arrays.clear()
    progress("Measuring the device's limits", None)
    try:
        graph, devices = work.run.graph, executable.devices
        found._roofline = roofline_of(found, measured, module, graph, boxes.around, devices)
    except (RuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        found.notes.append("The device has no room for the arrays that would measure its limits.")
    return found


def _add_costs(found: Profile, compiled: Any, module: Module) -> None:
    """Add XLA's own counts of FLOPs and bytes. They take a loop's body once."""
    nbytes = (compiled.cost_analysis() or {}).get("bytes accessed", -1)
    found.flops, found.bytes_accessed = xla_flops(compiled, module), nbytes if nbytes >= 0 else None
    memory = compiled.memory_analysis()
    if memory:
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        found.peak_bytes = held + memory.temp_size_in_bytes - memory.alias_size_in_bytes


def add_events(
    found: Profile,
    events: list[ProfilerEvent],
    runs: int,
    module: Module,
    run: Run,
    boxes: shares.Boxes,
) -> list[Measured]:
    graph, is_on_cpu = run.graph, found.device.startswith("cpu")
    measured = measure(events, runs, module, graph, is_nested=is_on_cpu)
    found.operations = [x.operation for x in measured]
    found.unattributed_s = sum(x.seconds for x in found.operations if not x.nodes)
    found.by_node = shares.by_node(measured)
    found.shared_by_node = shares.by_node([x for x in measured if len(x.operation.nodes) > 1])
    found.by_line = shares.by_line(measured, graph)
    found.by_box = shares.by_box(measured, graph, boxes)
    found.by_phase = shares.by_phase(measured, graph)
    spans = spans_of(measured, graph)
    found.spans = spans[:_MOST_SPANS]
    if len(spans) > _MOST_SPANS:
        found.notes.append(f"Its trace has the first {_MOST_SPANS:,} of {len(spans):,} events.")
    if not events and count_events(module) and not is_on_cpu:
        found.notes.append(
            "The profiler saw no kernel. It needs NVIDIA's CUPTI library, permission to use the "
            "GPU's performance counters, some memory outside JAX's pool, and no other profiler "
            "attached, such as Nsight. Once it has failed, it stays off until Python restarts."
        )
    elif found.operations_s > 2 * found.run_s > 1e-3:
        found.notes.append(
            f"The operations add up to {precise(found.operations_s)}, more than a run: they "
            "overlap, or are so short that the profiler's own cost shows."
        )
    return measured
