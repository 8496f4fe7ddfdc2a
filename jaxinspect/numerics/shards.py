"""Opens `shard_map` for a search, and finds a result that is wrongly declared the same on all."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..execute.runs import Run
from ..jaxpr import side_effects
from ..jaxpr.bodies import walk
from ..model import Node, Value
from ..model.partings import Parting
from ..model.primitives import MAPS
from ..runtime.arrays import is_key
from ..runtime.devices import label_of
from ..transforms.single_device import shard_map_to_vmap
from . import errors, reports
from .origins import Reading
from .sides import Side, SideFrame


def opened(run: Run) -> Run:
    """The run with each `shard_map` as a `vmap`. Itself, if it has none or cannot be rewritten."""
    has_map = any(path[-1].primitive.name == "shard_map" for path in walk(run.jaxpr))
    if not has_map or side_effects.has_obstacle(run.jaxpr):
        return run
    if (jaxpr := shard_map_to_vmap(run.jaxpr)) is None:
        return run
    inputs = [jax.device_get(x) if _is_spread(x) else x for x in run.inputs]
    plain = replace(run, jaxpr=jaxpr, inputs=inputs, known_graph=None, trace=None)
    for value, named in zip(plain.graph.inputs, run.graph.inputs, strict=True):
        value.name = named.name
    plain.graph.body.output_names = run.graph.body.output_names
    return plain


def _is_spread(array: Any) -> bool:
    return isinstance(array, jax.Array) and len(array.devices()) > 1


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
