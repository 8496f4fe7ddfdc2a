"""Stands a program for one device in for a call that indexes inside a `shard_map`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import jax

from ...jaxpr import jaxprs, silencing
from ...jaxpr.expanding import off_mesh
from ...jaxpr.jaxprs import Jaxpr
from ...recorder.entries import Entry, is_deleted, strong
from .accesses import is_access


@dataclass(eq=False, kw_only=True)
class Unsharded(Entry):
    original: Entry


def without_shards(entries: Iterable[Entry]) -> Iterator[Entry]:
    """The same entries, with each such call replaced."""
    known: dict[int, dict[str, Any] | None] = {}
    for entry in entries:
        if not (entry.is_call and entry.operations):
            yield entry
            continue
        [call] = entry.operations
        with silencing.replaying(entry.x64):
            if (key := id(jaxpr := call.params["jaxpr"])) not in known:
                plain = off_mesh(silencing.silenced(jaxpr)) if _is_expandable(jaxpr) else None
                known[key] = plain and {"jaxpr": plain, "name": call.params["name"]}
            if params := known[key]:
                call = call._replace(args=[*map(_on_host, call.args)], params=params)
        parts = {x.name: getattr(entry, x.name) for x in fields(entry)}
        parts["operations"] = [call]
        yield Unsharded(**parts, original=entry) if params else entry


def _is_expandable(jaxpr: Jaxpr) -> bool:
    """A callback's results would turn into zeros, and pass for real."""
    maps = (x[-1] for x in jaxprs.walk(jaxpr) if x[-1].primitive.name == "shard_map")
    has_access = any(is_access(x[-1]) for eqn in maps for x in jaxprs.walk(eqn.params["jaxpr"]))
    return has_access and not any(map(silencing.obstacle_of, jaxprs.open_jaxpr(jaxpr).eqns))


def _on_host(array: Any) -> Any:
    array = strong(array)
    return array if is_deleted(array) else jax.device_get(array)
