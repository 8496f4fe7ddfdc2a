"""Reads the indices inside `shard_map` on one device, and finds a bad one in its shard again."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import numpy as np

from ...execute.frames import Frame, UnavailableError
from ...execute.runs import NotReplayableError, Run
from ...execute.shards import DebuggerFrame
from ...hooks.replaying import replaying
from ...hooks.tags import is_batched
from ...jaxpr import jaxprs, side_effects
from ...jaxpr.bodies import walk
from ...jaxpr.interpreter import zeros_of
from ...jaxpr.jaxprs import Jaxpr
from ...jaxpr.paths import EqnPath
from ...model import Node
from ...model.primitives import LOOPS
from ...recorder.entries import RunEntry, is_deleted, strong
from ...transforms.single_device import shard_map_to_vmap
from ..expansions import RecordedNodes
from .accesses import IndexingOp, OutOfBoundsIndex, is_access


@dataclass(eq=False, kw_only=True)
class Unsharded(RunEntry):
    """A call with its `shard_map`s rewritten for one device, so that they can be replayed."""

    original: RunEntry


def without_shards(entries: Iterable[RunEntry], unread: set[int]) -> Iterator[RunEntry]:
    """Replace each call that indexes inside a `shard_map` by an `Unsharded` one.

    `unread` gets the `id` of each such call that cannot be rewritten.
    """
    known: dict[int, dict[str, Any] | None] = {}
    for entry in entries:
        if not (entry.is_call and entry.operations):
            yield entry
            continue
        [call] = entry.operations
        with replaying(entry.context):
            if (key := id(jaxpr := call.params["jaxpr"])) not in known:
                known[key] = _plain_params(call.params) if _indexes_in_shards(jaxpr) else {}
            if params := known[key]:
                call = call._replace(args=[*map(_on_host, call.args)], params=params)
            elif params is None:
                unread.add(id(call))
        parts = {x.name: getattr(entry, x.name) for x in fields(entry)}
        parts["operations"] = [call]
        yield Unsharded(**parts, original=entry) if params else entry


def _indexes_in_shards(jaxpr: Jaxpr) -> bool:
    maps = (x[-1] for x in walk(jaxpr) if x[-1].primitive.name == "shard_map")
    return any(is_access(x[-1]) for eqn in maps for x in walk(eqn.params["jaxpr"]))


def _plain_params(params: dict[str, Any]) -> dict[str, Any] | None:
    """Those of a `jit` for one device. None also if a callback's result would have to be faked."""
    if side_effects.has_obstacle(params["jaxpr"]):
        return None
    plain = shard_map_to_vmap(side_effects.strip_effects(params["jaxpr"]))
    return {"jaxpr": plain, "name": params["name"]} if plain else None


def _on_host(array: Any) -> Any:
    array = strong(array)
    return array if is_deleted(array) else jax.device_get(array)


def as_recorded(
    bad: OutOfBoundsIndex, run: Run, eqn_path: EqnPath
) -> tuple[Node | None, dict[int, int]]:
    """Find an index of an `Unsharded` call in its shard. Return its node, and the loops' steps."""
    bad.position, bad.is_mapped = (), True
    if not (found := RecordedNodes(run).of([x.eqn for x in eqn_path[1:]])):
        return None, {}
    *holders, node = found
    steps = dict(zip((x.id for x in holders if x.op in LOOPS), bad.steps, strict=False))
    with suppress(NotReplayableError, UnavailableError), replaying(run.context):
        frame = frame_of(run, DebuggerFrame)
        equations = []
        for holder in holders:
            if frame.steps(holder) <= steps.get(holder.id, 0):
                return node, steps
            equations.append(frame.equation(holder))
            frame = frame.enter(holder, steps.get(holder.id, 0))
        if node not in frame.body.nodes or not is_access(eqn := frame.equation(node)):
            return node, steps
        access = IndexingOp.of(eqn)
        indices = access.indices(np, *[frame.value(node.inputs[x]) for x in access.operands])
        is_it = (indices == bad.index) & ((indices > access.limits) | (indices < 0))
        if is_it.any():
            shard = tuple(np.argwhere(is_it)[0, : len(frame.shard_axes)].tolist())
            bad.access, bad.shard = access, dict(zip(frame.shard_axes, shard, strict=True))
            bad.is_mapped = any(map(is_batched, (*equations, eqn)))
            bad.point_at(indices[shard], is_it[shard])
    return node, steps


def frame_of(run: Run, kind: type[Frame] = Frame) -> Frame:
    """Open a run with zeros for its lost inputs, on which the indices do not depend."""
    avals = [var.aval for var in jaxprs.open_jaxpr(run.jaxpr).invars]
    inputs = [
        zeros_of(aval) if x is None or is_deleted(x) else x
        for x, aval in zip(run.inputs, avals, strict=True)
    ]
    return replace(run, inputs=inputs).frame(kind)
