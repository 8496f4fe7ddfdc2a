"""Counts what a check of the kept runs has missed, from the log of all that ran."""

from collections.abc import Callable

from ..capture.kernels import Kernel
from ..execute.runs import Runs
from ..hooks.executables import MUTATION
from ..recorder.entries import RecordedOperation


def count_unkept(runs: Runs, is_wanted: Callable[[RecordedOperation], object]) -> int:
    """Of the calls and the operations outside jit. `is_wanted` must not look at their arrays."""
    kept = {x.index: x for entry in runs.steps.kept for x in entry.operations}
    kept.pop(None, None)
    kernels, counts = runs.call_buffer.kernels.all, runs.call_buffer.log.runs_by_kernel()
    # A mutation is logged beside its call. Of a function that is gone, nothing was checked.
    samples = {n: _sample(kernels[n]) for n in counts if kernels[n].primitive is not MUTATION}
    wanted = sum(counts[n] for n, x in samples.items() if x is None or is_wanted(x))
    return max(wanted - sum(bool(is_wanted(x)) for x in kept.values()), 0)


def _sample(kernel: Kernel) -> RecordedOperation | None:
    if (params := kernel.held_params()) is None:
        return None
    return RecordedOperation(kernel.primitive, (), params, (), kernel.source)
