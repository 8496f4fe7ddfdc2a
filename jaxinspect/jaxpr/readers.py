"""Finds a value again by what reads it, after JAX has renamed, split or pruned the equations."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ..model.primitives import TRANSPARENT
from .bodies import links_of
from .jaxprs import Atom, Equation, Literal, Var, open_jaxpr

_MOST_OPERANDS = 20_000


class Reader(NamedTuple):
    """An operand of an equation that has no body, and the way to it.

    A position in a call would not do, since hoisting a part of a body reorders the operands.
    """

    path: tuple[tuple[Any, str], ...]
    """The traceback and operation of the equations around it, outermost first, and its own."""
    operands: tuple[Hashable, ...]
    """The type or the literal value of each operand of its equation."""
    position: int

    def position_in(self, eqn: Equation, depth: int = 0) -> int | None:
        """Which operand of `eqn` it reads, if its path starts there."""
        traceback, op = self.path[depth]
        if eqn.source_info.traceback is not traceback or eqn.primitive.name != op:
            return None
        if depth == len(self.path) - 1:
            return self.position if _operands_of(eqn) == self.operands else None
        for eqns, positions in _bodies(eqn):
            for inner in eqns:
                n = self.position_in(inner, depth + 1)
                if n is not None and (found := positions.get(id(inner.invars[n]))) is not None:
                    return found
        return None

    @property
    def look(self) -> Hashable:
        """Without the calls in between, which JAX may inline."""
        (outermost, _), (own, op) = self.path[0], self.path[-1]
        return id(outermost), id(own), op, self.operands, self.position


def readers_in(eqns: Iterable[Equation]) -> dict[Var, list[Reader]]:
    """The readers of each variable that look like no reader of anything else.

    A traceback alone is not enough: JAX gives the same one to all of a rule that it traces again.
    """
    reads = [*islice(_reads(eqns), _MOST_OPERANDS)]
    read_by = defaultdict[Hashable, set[int]](set)
    for reader, atom in reads:
        read_by[reader.look].add(id(atom))
    found = defaultdict[Var, list[Reader]](list)
    for reader, atom in reads if len(reads) < _MOST_OPERANDS else ():
        if type(atom) is Var and len(read_by[reader.look]) == 1:
            found[atom].append(reader)
    return found


def _reads(eqns: Iterable[Equation]) -> Iterator[tuple[Reader, Atom | None]]:
    """Each reader, and what it reads. None stands for a value that is made inside a body."""
    for eqn in eqns:
        step = eqn.source_info.traceback, eqn.primitive.name
        if not (bodies := _bodies(eqn)):
            operands = _operands_of(eqn)
            yield from ((Reader((step,), operands, n), x) for n, x in enumerate(eqn.invars))
        for inner, positions in bodies:
            for reader, atom in _reads(inner):
                n = positions.get(id(atom))
                outer = reader._replace(path=(step, *reader.path))
                yield outer, None if n is None else eqn.invars[n]


def _bodies(eqn: Equation) -> list[tuple[Sequence[Equation], dict[int, int | None]]]:
    """The equations of each body, and by the `id` of each input, the position of its operand."""
    links = links_of(eqn) if eqn.primitive.name in TRANSPARENT else ()
    bodies = ((open_jaxpr(x.body), x.feeds) for x in links)
    return [(x.eqns, dict(zip(map(id, x.invars), feeds, strict=True))) for x, feeds in bodies]


def _operands_of(eqn: Equation) -> tuple[Hashable, ...]:
    return tuple(
        str(x.val)
        if type(x) is Literal
        else (getattr(x.aval, "shape", ()), getattr(x.aval, "dtype", 0))
        for x in eqn.invars
    )
