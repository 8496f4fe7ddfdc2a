"""Finds every use of a random key in a recording, with the key's value."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from ...execute.taps import Reading, Tap, Taps
from ...hooks import tags
from ...jaxpr import jaxprs
from ...jaxpr.bodies import Application, bodies_of, walk
from ...jaxpr.interpreter import REBUILDABLE, bind
from ...jaxpr.jaxprs import Equation
from ...jaxpr.paths import EqnPath
from ...model import Graph, Location
from ...pysource.frames import Owner, owner_of
from ...pysource.sites import Sites
from ...recorder.entries import RecordedOperation, RunEntry, strong
from ...runtime.arrays import identity_of, is_key
from ..locations import EqnFrames
from ..shard_taps import axes_along, is_backward, is_batched_while

KeyData = tuple[int, ...]
_Row = tuple[tuple[int, ...], int]
"""Loop steps, and a batch element."""
_CONSUMERS = {"random_bits": "bits", "random_split": "split", "random_gamma": "gamma"}
_MAKERS = ("random_seed", "random_fold_in", "random_clone")
_MOST_USES = 512
"""The limit for one equation in one call, on one shard."""


@dataclass(eq=False)
class KeyUse:
    """One consumption of one key: by one equation, at one loop step and batch element."""

    key: KeyData
    number: int
    """The index of its operation in the recording."""
    entry: RunEntry
    operation: RecordedOperation
    eqn_path: EqnPath
    steps: tuple[int, ...]
    batch_index: int
    seeds: frozenset[Hashable]
    """The seeding calls that the key may derive from."""
    sites: Sites
    shared_along: tuple[Any, ...] = ()
    """The mesh axes along which other shards consume the same key at the same point."""

    @cached_property
    def stack(self) -> EqnFrames:
        return EqnFrames.along(self.eqn_path, self.sites)

    @cached_property
    def lines(self) -> list[Location]:
        """The user's lines that led to it, innermost first."""
        lines = [site.location for site in self.stack.user]
        return (
            [*lines, self.entry.location] if self.entry.is_call and self.entry.location else lines
        )

    @property
    def action(self) -> str:
        """The function of `jax.random` that was called."""
        eqn = self.eqn_path[-1].eqn
        called = [x.co_name for x in self.stack.jax if _is_in_random(x.co_filename)]
        fallback = _CONSUMERS.get(eqn.primitive.name) or eqn.params["name"]
        return (called[-1] if called else fallback).strip("_")

    @property
    def is_split(self) -> bool:
        return bool(self.eqn_path[-1].eqn.primitive.name == "random_split")

    @property
    def is_differentiated(self) -> bool:
        stacks = (x.eqn.source_info.name_stack for x in self.eqn_path)
        return any(tags.marks_of(x).is_differentiated for x in stacks)

    @property
    def key_shape(self) -> tuple[int, ...]:
        return tuple(next(x.aval.shape for x in self.eqn_path[-1].eqn.invars if is_key(x.aval)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.eqn_path[-1].eqn.outvars[0].aval.shape)


def diverging_lines(first: KeyUse, second: KeyUse) -> tuple[Location, Location]:
    """Return the outermost lines at which two uses differ, where the key was passed twice."""
    pairs = zip(reversed(first.lines), reversed(second.lines), strict=False)
    return next(((x, y) for x, y in pairs if x != y), (first.lines[0], second.lines[0]))


def is_random(eqn: Any) -> bool:
    """True for an equation that makes or consumes a key. A jitted `jax.random` call is one."""
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in _CONSUMERS or eqn.primitive.name in _MAKERS
    jaxpr = eqn.params["jaxpr"]
    if not (any(map(is_key, jaxpr.in_avals)) and _is_in_random(jaxprs.function_of(jaxpr)[1] or "")):
        return False
    # `jit(fold_in)` consumes nothing, and is read inside.
    return _is_clone(eqn) or any(x.primitive.name in _CONSUMERS for *_, x in walk(jaxpr))


def _is_clone(eqn: Application) -> bool:
    eqns = eqn.params["jaxpr"].eqns if eqn.primitive.name == "jit" else [eqn]
    return [x.primitive.name for x in eqns] == ["random_clone"]


def consumes_keys(graph: Graph) -> bool:
    return any(node.op in _CONSUMERS for node in graph.nodes)


def is_key_like(array: Any) -> bool:
    return is_key(array) or getattr(array, "dtype", None) == np.uint32


def _is_in_random(file: str) -> bool:
    path = PurePath(file)
    return "random" in (path.stem, path.parent.name) and owner_of(file) is Owner.JAX


class KeyUseReader:
    """Reads the keys that each operation consumes. Give it the operations in order."""

    def __init__(self, taps: Taps, sites: Sites) -> None:
        self.taps, self._sites = taps, sites
        self._chosen: dict[Hashable, list[Tap]] = {}
        self._partly_hidden: set[Hashable] = set()
        self._seeds: dict[int, frozenset[Hashable]] = {}
        self.cloned: set[KeyData] = set()
        self.firsts: dict[Hashable, KeyUse] = {}
        """The first use by each equation."""
        self.folded_from: dict[KeyData, KeyData] = {}

    def of(self, number: int, entry: RunEntry, operation: RecordedOperation) -> Iterator[KeyUse]:
        keys = [x for x in map(strong, operation.args) if is_key_like(x)]
        seeds = frozenset().union(
            *(self._seeds.get(identity_of(x), {("given", identity_of(x))}) for x in keys)
        )
        seeds = seeds or frozenset([number])
        self._seeds.update({identity_of(x): seeds for x in operation.results if is_key_like(x)})
        known = id(operation.params), id(operation.source)
        if known not in self._chosen:
            self._chosen[known] = [*map(_tap, self.taps.eqn_paths(operation))]
            if self.taps.may_compile and _hides_a_use(operation, True, set()):
                self._partly_hidden.add(known)
        if known in self._partly_hidden:
            self.taps.incomplete.add(id(operation))
        taps, seeded = self._chosen[known], dict[KeyData, frozenset[Hashable]]()
        if all(x.eqn_path[-1].eqn.primitive.name == "random_seed" for x in taps):
            return
        for reading in self.taps.read(operation, taps, entry.context):
            eqn_path = reading.tap.eqn_path
            op = eqn_path[-1].eqn.primitive.name
            rows = _rows_in(reading)
            for steps, batch_index, key, shared_along in _keys_in(reading, rows):
                if op == "random_seed":
                    seeded[key] = frozenset([(number, id(eqn_path))])
                elif op == "random_fold_in":
                    self.folded_from[key[: len(key) // 2]] = key[len(key) // 2 :]
                elif _is_clone(eqn_path[-1].eqn):
                    self.cloned.add(key)
                else:
                    own = seeded.get(key) or seeded.get(self.folded_from.get(key, ())) or seeds
                    use = KeyUse(
                        key,
                        number,
                        entry,
                        operation,
                        eqn_path,
                        steps,
                        batch_index,
                        own,
                        self._sites,
                        shared_along,
                    )
                    self.firsts.setdefault(id(eqn_path), use)
                    yield use
            if op not in _MAKERS and next(rows, None):
                self.taps.incomplete.add(id(operation))


def _hides_a_use(eqn: Application, is_readable: bool, seen: set[Hashable]) -> bool:
    """True if a key is consumed where no tap reaches: in a kernel, say, or a loop's test."""
    name = eqn.primitive.name
    if is_random(eqn):
        return not (is_readable or name in _MAKERS)
    is_readable &= name in REBUILDABLE or name == "shard_map"
    is_readable &= not is_batched_while(eqn)
    for param, body in bodies_of(eqn):
        is_reached = is_readable and param != "cond_jaxpr"
        if (id(body), is_reached) in seen:
            continue
        seen.add((id(body), is_reached))
        for inner in jaxprs.open_jaxpr(body).eqns:
            if not is_backward(inner) and _hides_a_use(inner, is_reached, seen):
                return True
    return False


def _tap(eqn_path: EqnPath) -> Tap:
    eqn = eqn_path[-1].eqn
    if eqn.primitive.name in ("random_seed", "random_fold_in"):
        return Tap(eqn_path, range(len(eqn.invars)), partial(_made_key, eqn))
    position = next(i for i, x in enumerate(eqn.invars) if is_key(x.aval))
    return Tap(eqn_path, [position], lambda xp, key: _rows(xp.asarray(jax.random.key_data(key))))


def _made_key(eqn: Equation, xp: Any, *operands: Any) -> Any:
    """Return the data of each key that `eqn` makes, then of the key that it was folded from."""
    keys = [x for x in (*bind(eqn.primitive, operands, eqn.params), operands[0]) if is_key(x)]
    data = xp.broadcast_arrays(*[xp.asarray(jax.random.key_data(x)) for x in keys])
    return _rows(xp.concatenate(data, -1))


def _rows(data: Any) -> Any:
    return data.reshape(-1, data.shape[-1])


def _rows_in(reading: Reading) -> Iterator[_Row]:
    """Each step and batch element at which the equation ran, on any shard."""
    ran = np.any(reading.ran, tuple(range(-len(axes_along(reading.tap.eqn_path)), 0)))
    for steps in map(tuple, np.argwhere(ran)[: _MOST_USES + 1].tolist()):
        yield from ((steps, x) for x in range(len(reading.values[steps])))


def _keys_in(
    reading: Reading, rows: Iterator[_Row]
) -> Iterator[tuple[tuple[int, ...], int, KeyData, tuple[Any, ...]]]:
    """The keys of the first rows. One that several shards have comes once, with their axes."""
    axes = axes_along(reading.tap.eqn_path)
    for steps, batch_index in islice(rows, _MOST_USES):
        data = reading.values[steps][batch_index]
        if not axes:
            yield steps, batch_index, tuple(data.tolist()), ()
            continue
        holders: dict[KeyData, list[list[int]]] = {}
        for shard in np.argwhere(reading.ran[steps]).tolist():
            holders.setdefault(tuple(data[:, *shard].tolist()), []).append(shard)
        for key, shards in holders.items():
            along = (x for n, x in enumerate(axes) if len({y[n] for y in shards}) > 1)
            yield steps, batch_index, key, tuple(along)
