"""Tells what kind of other side a user has named, and compares a run with it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..execute.plain_arrays import MutableArrayError, on_plain_arrays
from ..execute.runs import Run
from ..graph.arguments import describe_static
from ..hooks import fastpath
from ..model.progress import Progress
from ..pysource.sites import at_user
from ..runtime.devices import default_device, find_device, label_of
from ..transforms.staging import Staged
from . import products
from .functions import FunctionComparer
from .outcomes import Candidate, Outcome
from .references import against_references
from .same_graph import against_device, against_eager, against_float64
from .unbatched import against_unbatched

_CHOICES = (
    'Pass "float64", "eager", "one-device", "unbatched", a device, a function, a Program, or a '
    "dict of reference arrays."
)
_PLATFORMS = ("cpu", "gpu", "cuda", "rocm", "tpu")


def candidate_of(run: Run, staged: Staged) -> Candidate:
    """It raises `NotReplayableError` if the run lacks its arguments."""
    run.frame()
    shown = run.graph
    try:
        run = on_plain_arrays(run)
    except MutableArrayError as error:
        raise ValueError(
            f"{at_user()}`{run.name}` cannot be compared, because a replay cannot repeat {error}. "
            "Compare a function that takes those values as arguments."
        ) from None
    values = (x for node in run.graph.nodes for x in (*node.inputs, *node.outputs))
    if any(x.dtype in ("float64", "int64", "complex128") for x in values):
        run.context = replace(run.context, x64=True)
    leaves = staged.out_tree.unflatten(range(staged.out_tree.num_leaves))
    paths = jax.tree_util.tree_leaves_with_path(leaves)
    names = [f"result{jax.tree_util.keystr(path)}" for path, _ in paths]
    names += run.graph.body.output_names[len(names) :]  # Its mutable arguments.
    if len(own := run.graph.body.output_names) == len(names) and run.trace:
        names = [x or y for x, y in zip(own, names, strict=True)]  # As those of `nnx.jit` have.
    candidate = Candidate(run, names if len({*names}) == len(run.graph.outputs) else ())
    candidate.shown = shown
    return candidate


def with_static_like(function: Callable[..., Any], staged: Staged) -> Callable[..., Any]:
    """The function, with the arguments static that are static in `staged`."""
    call = staged.signature.call
    if fastpath.is_decorated(function) or not (call.static_numbers or call.static_names):
        return function
    return jax.jit(
        function,
        static_argnums=tuple(call.static_numbers),
        static_argnames=tuple(call.static_names),
    )


@np.errstate(all="ignore")
def compare(candidate: Candidate, staged: Staged, against: Any, progress: Progress) -> Outcome:
    """`against` is what `Program.compare` takes, with a `Candidate` for a function or a Program."""
    if products.spacing_on(candidate.original) and products.any_rounded(candidate.original):
        candidate.notes.append(products.NOTE)
    if isinstance(against, Candidate):
        name = against.run.name
        label = f"the other `{name}`" if name == candidate.run.name else f"`{name}`"
        return FunctionComparer(candidate, against, label, progress).outcome()
    if isinstance(against, Mapping):
        return against_references(candidate, against, progress)
    if isinstance(against, str):
        if against == "float64":
            return against_float64(candidate, progress)
        if against == "eager":
            return against_eager(candidate, progress)
        if against == "unbatched":
            return against_unbatched(candidate, staged, progress)
        if against == "one-device":
            if not _is_sharded(candidate.original):
                candidate.notes.append("The program is on one device already.")
            return against_device(candidate, default_device(), against, progress)
        if against.partition(":")[0].lower() not in _PLATFORMS:
            raise ValueError(f"{at_user()}against is {against!r:.80}. {_CHOICES}")
    elif not isinstance(against, jax.Device):
        raise TypeError(
            f"{at_user()}against is {describe_static(against)[:80]}, of type "
            f"{type(against).__name__}. {_CHOICES}"
        )
    device = find_device(against, "compare")
    return against_device(candidate, device, label_of(device), progress)


def _is_sharded(run: Run) -> bool:
    arrays = (x for x in (*run.inputs, *run.outputs) if isinstance(x, jax.Array))
    placing = ("shard_map", "sharding_constraint", "reshard", "device_put")
    return any(len(x.devices()) > 1 for x in arrays) or any(
        node.op in placing for node in run.graph.nodes
    )
