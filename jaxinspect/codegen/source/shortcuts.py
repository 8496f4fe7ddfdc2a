"""Pairs of equations that a person would write as one expression, such as `x[0]`."""

from contextlib import suppress
from dataclasses import dataclass

from .arithmetic import product
from .ir import Function, Statement, Symbol
from .literals import NoText
from .operation import EqnContext, is_unset, require
from .shaping import indexed, slices

_FILLERS = ("broadcast_in_dim", "empty", "empty2")


@dataclass(frozen=True)
class Written:
    op: EqnContext
    statement: Statement


def shortcut(first: Written, second: EqnContext) -> str | None:
    """One expression for `second` applied to the result of `first`, if there is one."""
    rule = _PAIRS.get((first.op.eqn.primitive.name, second.eqn.primitive.name))
    if rule and ".bind(" not in first.statement.template:
        with suppress(NoText):
            return rule(first.op, second)
    return None


def _index(first: EqnContext, second: EqnContext) -> str:
    indices, starts = slices(first, **first.eqn.params), first.eqn.params["start_indices"]
    for axis in second.eqn.params["dimensions"]:
        indices[axis] = str(int(starts[axis]))
    return indexed(first.args[0], indices)


def _unbroadcast(first: EqnContext, second: EqnContext) -> str:
    """Simplify `x[None].sum(0)`, which the transpose of a broadcast leaves."""
    require(first.shape() == second.result.shape and is_unset(first.eqn.params["dimensions"]))
    require(all(second.shape()[axis] == 1 for axis in second.eqn.params["axes"]))
    return first.args[0]


def _transposed_product(first: EqnContext, second: EqnContext) -> str:
    return product(first, second.eqn.params["permutation"])


_PAIRS = {
    ("slice", "squeeze"): _index,
    ("reshape", "reduce_sum"): _unbroadcast,
    ("dot_general", "transpose"): _transposed_product,
}


def drop_unread(function: Function) -> None:
    """Removes what nothing reads, if it is the first of a pair or a filler of JAX's own."""
    read, dropped = set(function.results), set()
    statements = list(function.walk())
    fillers: set[Symbol] = set()
    for x in statements:
        if x.node and x.node.op in _FILLERS and fillers.issuperset(x.operands):
            fillers.update(x.targets)
    for x in reversed(statements):
        if (x.is_bypassed or fillers.intersection(x.targets)) and read.isdisjoint(x.targets):
            dropped.add(x)
        else:
            read.update(x.operands)

    def clean(inner: Function) -> None:
        inner.statements = [x for x in inner.statements if x not in dropped]
        for callee in inner.calls():
            clean(callee)

    clean(function)
