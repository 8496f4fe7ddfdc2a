"""The arguments on which work is timed, and the reasons for which it cannot be."""

import os
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..execute.runs import Run
from ..model import Node
from ..pysource.sites import at_user
from ..recorder.entries import is_deleted
from ..render import units
from ..render.box import last_inside
from ..runtime.devices import plain_avals, to_plain
from .parts import Part
from .work import Work

_MOST_NAMES = 3


class NotTimeableError(RuntimeError):
    """Work cannot be timed. The message says why, and what to time instead."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{at_user()}`{name}` cannot be timed: {reason}")


@dataclass(frozen=True)
class TimingInputs:
    arrays: list[np.ndarray[Any, Any]]
    """Copies on the host, with random keys as their integers."""
    notes: list[str]
    """How what is timed differs from what ran."""

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)


def timing_inputs(work: Work) -> TimingInputs:
    """The arrays that reached the work, with random ones in place of any that are unknown."""
    name, run, part = work.name, work.run, work.part
    if work.effectful:
        raise NotTimeableError(
            name,
            f"its results depend on the side effects of {_listed(work.effectful)}, which "
            "timing would repeat. Time a box of its graph, or a function, that leaves those out.",
        )
    notes = [*part.notes]
    if work.left_out:
        notes.append(
            f"Timed without {_listed(work.left_out)}, so as not to repeat side effects, and "
            "without any work that serves only those."
        )
    if work.pure_callbacks:
        notes.append(f"Each run calls Python again for {_listed(work.pure_callbacks)}.")
    avals = part.jaxpr.in_avals
    _refuse_too_much(name, plain_avals(avals))
    kept = [_on_host(array, aval) for array, aval in zip(part.inputs, avals, strict=True)]
    if lost := sum(array is None for array in kept):
        _refuse_endless_loops(name, run, part)
        reason = run.obstacle or "they are not known without running a callback or another branch"
        notes.append(
            f"Timed on random inputs of the right types for {units.count(lost, 'argument')} "
            f"of {len(kept)}: {reason}."
        )
    random = np.random.default_rng(0)
    arguments = [
        _random_input(aval, random) if array is None else array
        for array, aval in zip(kept, plain_avals(avals), strict=True)
    ]
    return TimingInputs(arguments, notes)


def _named(node: Node) -> str:
    op = "a print or debug callback" if node.op.startswith("debug_") else node.op
    return f"{op} at {node.location}" if node.location else op


def _listed(nodes: list[Node]) -> str:
    names = [*dict.fromkeys(map(_named, nodes))]
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _refuse_too_much(name: str, avals: list[Any]) -> None:
    """Raise if the arguments would not fit in the host's memory.

    Shapes can describe far more than the machine has, and the system would end the process.
    """
    if not hasattr(os, "sysconf"):
        return
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    nbytes = sum(aval.size * aval.dtype.itemsize for aval in avals)
    if 2 * nbytes > memory:
        raise NotTimeableError(
            name,
            f"its arguments take {units.size(nbytes)}, timing copies them, and the host has "
            f"{units.size(memory)} of memory. Time a smaller batch or a single box.",
        )


def _refuse_endless_loops(name: str, run: Run, part: Part) -> None:
    nodes = run.graph.nodes
    inside = (x for node in part.nodes for x in nodes[node.id : last_inside(node) + 1])
    if loops := [node for node in inside if node.op == "while"]:
        raise NotTimeableError(
            name,
            f"its arguments were not recorded, and on random inputs {_listed(loops)} might never "
            "end. Pass real ones, as in `program.time(*args)` or `program.profile(*args)`.",
        )


def _on_host(array: Any, aval: Any) -> np.ndarray[Any, Any] | None:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"{at_user()}Timing needs real arrays. Call it outside jit, grad and vmap.")
    if array is None or isinstance(array, jax.ShapeDtypeStruct) or is_deleted(array):
        return None
    return np.array(to_plain([array], [aval])[0], plain_avals([aval])[0].dtype)


def _random_input(aval: Any, random: np.random.Generator) -> np.ndarray[Any, Any]:
    """A harmless array of this type.

    Zero is a valid index. Small positive numbers keep sums finite and roots real.
    """
    if jax.numpy.issubdtype(aval.dtype, np.inexact):
        return np.asarray(0.01 + 0.1 * random.random(aval.shape, np.float32)).astype(aval.dtype)
    return np.zeros(aval.shape, aval.dtype)
