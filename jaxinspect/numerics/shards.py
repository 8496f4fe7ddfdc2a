"""A result of a `shard_map` that is declared the same on all devices, and is not."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..execute.runs import Run
from ..model import Node, Value
from ..model.partings import Parting
from ..model.primitives import MAPS
from ..runtime.arrays import is_key
from ..runtime.devices import label_of
from . import errors, reports
from .origins import Reading
from .sides import Side, SideFrame


class _Replicas:
    """Watches a run, and compares the copies of each block that a `shard_map` gives."""

    def __init__(self) -> None:
        self.found: Parting | None = None

    def entered(self, frame: SideFrame) -> None:
        pass

    def applied(self, frame: SideFrame, node: Node, results: Mapping[Value, Any]) -> None:
        for value, array in results.items() if node.op in MAPS else ():
            if self.found is None and isinstance(array, jax.Array) and not is_key(array):
                self.found = _disagreement(frame, node, value, array)


def _disagreement(frame: SideFrame, node: Node, value: Value, array: Any) -> Parting | None:
    firsts: dict[str, Any] = {}
    for shard in array.addressable_shards:
        first = firsts.setdefault(str(shard.index), shard)
        a, b = errors.on_host(np.asarray(first.data)), errors.on_host(np.asarray(shard.data))
        error = errors.error_of(a, b)
        if error > errors.tolerance_for(errors.eps_of(array.dtype)):
            index, graph = errors.worst_index(a, b), frame.side.run.graph
            inner = node.bodies[0].outputs[node.outputs.index(value)]
            maker = node if inner.producer is None else graph.nodes[inner.producer]
            ours, theirs = reports.texts_of(Reading(value, a[index].item(), b[index].item()))
            message = (
                f"The `out_specs` of its `shard_map` say that the devices share "
                f"this result, but {reports.operation(maker)} gives {ours}{reports.element(index)} "
                f"on {label_of(first.device)} and {theirs} on {label_of(shard.device)}. Each has "
                "only its own shard's part. A `psum` or a `pmean` is probably missing."
            )
            return reports.parting_at(graph, maker, frame.place, "not-replicated", message, error)
    return None


def first_disagreement(run: Run) -> Parting | None:
    """One device alone would have seen all of the data, so this is where it differs."""
    if not any(node.op in MAPS for node in run.graph.nodes):
        return None
    frame = Side(run).frame(0)
    frame.watcher = replicas = _Replicas()
    frame.values(run.graph.outputs)
    return replicas.found
