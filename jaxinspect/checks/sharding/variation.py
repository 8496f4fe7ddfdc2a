"""Which results of a `shard_map` or a `pmap` may differ between its shards, by dataflow alone."""

from collections.abc import Container, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from ...jaxpr.bodies import walk
from ...jaxpr.jaxprs import Equation, Jaxpr, open_jaxpr
from ...jaxpr.mesh_axes import is_along, mentions, unifies
from ...model import Location
from ...pysource.sites import Sites
from ..programs import LocatingAnalysis
from ..shard_taps import is_backward, mapped_axes


class Variation(NamedTuple):
    """Results that JAX does not check, and that nothing makes equal along an axis."""

    axis: Any
    location: Location | None
    """The line that takes the gradient, or else that of the `shard_map`."""
    is_stacked: bool
    """True if each shard's is a row of the result, as in `pmap`. Else it passes for replicated."""
    has_gradient: bool
    communicates: bool
    """Whether anything else is combined along that axis."""


def variations_in(
    jaxpr: Jaxpr, sites: Sites, gradient_lines: Container[Location | None]
) -> Iterator[Variation]:
    for path in walk(jaxpr):
        eqn = path[-1]
        if eqn.primitive.name == "shard_map" and not eqn.params["check_vma"]:
            for axis in (x for x in mapped_axes(eqn) if eqn.params["mesh"].shape[x] > 1):
                yield from _Flow(sites, axis, gradient_lines).variations(path)


class _Fact(NamedTuple):
    varies: bool = False
    gradients: frozenset[Location | None] = frozenset()
    """The lines of the gradients in it that are of one shard's data alone."""
    is_exchanged: bool = False
    """Whether other shards' gradients are in it too. Local SGD and gossip mix the two."""


class _Flow(LocatingAnalysis[_Fact]):
    bottom = _Fact()

    def __init__(self, sites: Sites, axis: Any, gradient_lines: Container[Location | None]) -> None:
        super().__init__(sites)
        self._axis, self._gradient_lines, self._communicates = axis, gradient_lines, False

    def variations(self, path: Sequence[Equation]) -> Iterator[Variation]:
        """`path` leads to the `shard_map`."""
        params, axis, frames = path[-1].params, self._axis, self.frames_of(path)
        body = open_jaxpr(params["jaxpr"])
        facts = self.run(body, [_Fact(mentions(x, axis)) for x in params["in_specs"]])
        copies, rows = list[_Fact](), list[_Fact]()
        for fact, spec, var in zip(facts, params["out_specs"], body.outvars, strict=True):
            if not mentions(spec, axis):
                copies.append(fact)
            elif var.aval.shape[:1] == (1,) and not fact.is_exchanged:
                rows.append(fact)
        # In `pmap`, `out_axes=None` is a way to ask for the first device's result.
        is_pmap = any(PurePath(x.co_filename).stem == "pmap" for x in frames.jax)
        for fact, is_stacked in ((self.join(copies), False), (self.join(rows), True)):
            if fact.gradients or (fact.varies and not (is_stacked or is_pmap)):
                at = min(
                    filter(None, fact.gradients), key=lambda x: x.line, default=frames.location
                )
                yield Variation(axis, at, is_stacked, bool(fact.gradients), self._communicates)

    def join(self, facts: Sequence[_Fact]) -> _Fact:
        return _Fact(
            any(x.varies for x in facts),
            frozenset(line for x in facts for line in x.gradients),
            any(x.is_exchanged for x in facts),
        )

    def transfer(self, eqn: Equation, operands: Sequence[_Fact]) -> Sequence[_Fact]:
        fact = self.join(operands)
        if is_along(eqn, self._axis) and eqn.primitive.name != "pvary":
            self._communicates |= bool(eqn.invars)
            is_exchanged = fact.is_exchanged or bool(fact.gradients)
            fact = _Fact(not unifies(eqn, self._axis), is_exchanged=is_exchanged)
        elif fact.varies and not fact.gradients and any(map(is_backward, self.path)):
            lines = (x.location for x in self.frames_of(self.path).user)
            line = next((x for x in lines if x in self._gradient_lines), None)
            fact = _Fact(varies=True, gradients=frozenset([line]))
        return [fact] * len(eqn.outvars)
