"""Forward and backward dataflow analysis, of a jaxpr or of the graph that was built from one.

An analysis says what its facts are, how to join them, and what one equation does to them. Calls,
branches and the fixed points of loops are handled here, from the table of primitives.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ..model import Body, Value
from ..model.primitives import BRANCHES, CUSTOM_CALLS, LOOPS, TRANSPARENT, Link, links_of_node
from .bodies import links_of
from .jaxprs import Atom, Equation, Jaxpr, Literal, open_jaxpr

Fact = TypeVar("Fact")


class IR(NamedTuple):
    """How to read one representation of a program."""

    parts: Callable[[Any], tuple[Sequence[Any], Sequence[Any], Sequence[Any]]]
    """A body's inputs, equations and outputs."""
    signature: Callable[[Any], tuple[str, Sequence[Any], Sequence[Any]]]
    """An equation's primitive, operands and results."""
    links: Callable[[Any], Sequence[Link[Any]]]


def _variables(atoms: Sequence[Atom]) -> list[Any]:
    """None stands for a literal, which cannot be hashed."""
    return [None if type(atom) is Literal else atom for atom in atoms]


def _jaxpr_parts(jaxpr: Jaxpr) -> tuple[Sequence[Any], Sequence[Equation], Sequence[Any]]:
    inner = open_jaxpr(jaxpr)
    return inner.invars, inner.eqns, _variables(inner.outvars)


JAXPR = IR(
    _jaxpr_parts, lambda eqn: (eqn.primitive.name, _variables(eqn.invars), eqn.outvars), links_of
)
GRAPH = IR(
    lambda body: (body.inputs, body.nodes, body.outputs),
    lambda node: (node.op, node.inputs, node.outputs),
    links_of_node,
)


class Analysis(ABC, Generic[Fact]):
    """Facts must form a lattice of finite height, or a loop would not reach its fixed point."""

    bottom: Fact
    """The fact of a variable that nothing has reached. It is compared by identity."""
    ir: IR = JAXPR
    entered: frozenset[str] = TRANSPARENT
    """The primitives whose bodies are followed. Any other goes to `transfer`."""
    visits_unreached = False
    """Whether to apply an equation that only `bottom` flows into."""

    @abstractmethod
    def join(self, facts: Sequence[Fact]) -> Fact: ...

    def is_same(self, before: Fact, after: Fact) -> bool:
        return before == after

    def _links_to_enter(self, op: str, eqn: Any) -> Sequence[Link[Any]]:
        return self.ir.links(eqn) if op in self.entered else ()

    def _read(self, env: dict[Any, Fact], variables: Sequence[Any]) -> list[Fact]:
        return [env.get(var, self.bottom) for var in variables]

    def _write(self, env: dict[Any, Fact], variables: Sequence[Any], facts: Sequence[Fact]) -> None:
        for var, fact in zip(variables, facts, strict=False):  # A graph may have been cut short.
            if var is not None and fact is not self.bottom:
                env[var] = self.join([env[var], fact]) if var in env else fact

    def _are_bottom(self, facts: Sequence[Fact]) -> bool:
        return all(fact is self.bottom for fact in facts)


class ForwardAnalysis(Analysis[Fact]):
    """Carries facts from operands to results."""

    def environment(self) -> dict[Any, Fact]:
        """The facts that are known as a body is entered."""
        return {}

    def run(self, body: Any, inputs: Sequence[Fact]) -> list[Fact]:
        """The facts of a body's outputs."""
        invars, eqns, outvars = self.ir.parts(body)
        env = self.environment()
        self._write(env, invars, inputs)
        self.propagate(eqns, env)
        return self._read(env, outvars)

    def propagate(self, eqns: Sequence[Any], env: dict[Any, Fact]) -> None:
        """Add the facts of these equations' results to `env`."""
        for eqn in eqns:
            _, invars, outvars = self.ir.signature(eqn)
            operands = self._read(env, invars)
            if self.visits_unreached or not self._are_bottom(operands):
                self._write(env, outvars, self.apply(eqn, operands))

    def apply(self, eqn: Any, operands: Sequence[Fact]) -> Sequence[Fact]:
        op = self.ir.signature(eqn)[0]
        links = self._links_to_enter(op, eqn)
        return self.enter(op, links, operands) if links else self.transfer(eqn, operands)

    def transfer(self, eqn: Any, operands: Sequence[Fact]) -> Sequence[Fact]:
        """By default, every operand reaches every body, and all of that reaches every result."""
        fact = self.join(operands)
        outputs = [x for y in self.ir.links(eqn) for x in self.run(y.body, [fact] * len(y.feeds))]
        return [self.join([fact, *outputs])] * len(self.ir.signature(eqn)[2])

    def enter(self, op: str, links: Sequence[Link[Any]], operands: Sequence[Fact]) -> list[Fact]:
        """The facts of the results of a call, a branch or a loop."""
        if op in LOOPS:
            return self._loop(links[:-1], links[-1], list(operands))
        outputs = [self._run_linked(link, operands) for link in links]
        control = operands[:1] if op in BRANCHES else ()
        return [self.join([*control, *facts]) for facts in zip(*outputs, strict=False)]

    def _run_linked(self, link: Link[Any], operands: Sequence[Fact]) -> list[Fact]:
        return self.run(link.body, link.inputs(operands, self.bottom))

    def _loop(
        self, tests: Sequence[Link[Any]], step: Link[Any], operands: list[Fact]
    ) -> list[Fact]:
        """This leaves `operands` at their fixed point."""
        carried, has_grown = step.carried_operands, True
        while has_grown:
            outputs, has_grown = self._run_linked(step, operands), False
            for position, output in zip(carried, outputs, strict=False):
                joined = self.join([operands[position], output])
                has_grown |= not self.is_same(operands[position], joined)
                operands[position] = joined
        # The number of steps bears on every result.
        control = [fact for test in tests for fact in self._run_linked(test, operands)]
        results = [*(operands[position] for position in carried), *outputs[len(carried) :]]
        return [self.join([fact, *control]) for fact in results]


class BackwardAnalysis(Analysis[Fact]):
    """Carries facts from results to operands."""

    def run(self, body: Any, outputs: Sequence[Fact]) -> list[Fact]:
        """The facts of a body's inputs."""
        invars, eqns, outvars = self.ir.parts(body)
        env: dict[Any, Fact] = {}
        self._write(env, outvars, outputs)
        self.propagate(eqns, env)
        return self._read(env, invars)

    def propagate(self, eqns: Sequence[Any], env: dict[Any, Fact]) -> None:
        """Add the facts of these equations' operands to `env`."""
        for eqn in reversed(eqns):
            _, invars, outvars = self.ir.signature(eqn)
            results = self._read(env, outvars)
            if self.visits_unreached or not self._are_bottom(results):
                self._write(env, invars, self.apply(eqn, results))

    def apply(self, eqn: Any, results: Sequence[Fact]) -> Sequence[Fact]:
        op, invars, _ = self.ir.signature(eqn)
        links = self._links_to_enter(op, eqn)
        return self.enter(op, links, results, len(invars)) if links else self.transfer(eqn, results)

    def transfer(self, eqn: Any, results: Sequence[Fact]) -> Sequence[Fact]:
        """By default, every result reaches every operand."""
        return [self.join(results)] * len(self.ir.signature(eqn)[1])

    def enter(
        self, op: str, links: Sequence[Link[Any]], results: Sequence[Fact], count: int
    ) -> list[Fact]:
        """The facts of the `count` operands of a call, a branch or a loop."""
        env: dict[Any, Fact] = {}

        def run_linked(link: Link[Any], outputs: Sequence[Fact]) -> None:
            self._write(env, link.feeds, self.run(link.body, outputs))

        if op in LOOPS:
            *tests, step = links
            for test in tests:
                run_linked(test, [self.join(results)])
            carried, has_grown = step.carried_operands, True
            self._write(env, carried, results)
            while has_grown:
                carry = self._read(env, carried)
                run_linked(step, [*carry, *results[len(carried) :]])
                has_grown = not all(map(self.is_same, carry, self._read(env, carried)))
        else:
            for link in links:
                run_linked(link, results)
            if op in BRANCHES:
                self._write(env, [0], [self.join(results)])
        return self._read(env, range(count))


class Reachability(Analysis[bool]):
    """The lattice of an analysis that only asks whether a variable is reached."""

    bottom = False

    def join(self, facts: Sequence[bool]) -> bool:
        return any(facts)


class _Dependence(Reachability, ForwardAnalysis[bool]):
    ir = GRAPH
    entered = TRANSPARENT - CUSTOM_CALLS  # A custom derivative may read what the body does not.

    def __init__(
        self, marked: Iterable[Value], visits_unreached: bool, only: Callable[[Value], bool] | None
    ) -> None:
        self.marked, self.visits_unreached = dict.fromkeys(marked, True), visits_unreached
        self._only = only

    def _write(self, env: dict[Any, bool], variables: Sequence[Any], facts: Sequence[bool]) -> None:
        for value, fact in zip(variables, facts, strict=False):
            if fact and (self._only is None or self._only(value)):
                env[value] = True

    def environment(self) -> dict[Any, bool]:
        return self.marked  # Unlike a variable of a jaxpr, a value belongs to one use of one body.


def mark_dependents(
    body: Body,
    marked: set[Value],
    *,
    nested_sources: bool = False,
    only: Callable[[Value], bool] | None = None,
) -> None:
    """Add to `marked` each value of `body`, at any depth, that depends on a marked one.

    Args:
        nested_sources: Whether marked values may lie inside calls, branches or loops. Otherwise
            only a node with a marked operand is entered.
        only: Dependence passes only through the values for which this is true.
    """
    analysis = _Dependence(marked, nested_sources, only)
    analysis.run(body, ())
    marked.update(analysis.marked)


class _Dependencies(Reachability, BackwardAnalysis[bool]):
    ir = GRAPH

    def __init__(self, only: Callable[[Value], bool]) -> None:
        self.found: set[Value] = set()
        self._only = only

    def _write(self, env: dict[Any, bool], variables: Sequence[Any], facts: Sequence[bool]) -> None:
        # While a call is entered, numbers stand for its operands.
        passing = [None if isinstance(x, Value) and not self._only(x) else x for x in variables]
        super()._write(env, passing, facts)
        self.found.update(x for x in passing if isinstance(x, Value) and x in env)


def dependencies_of(
    body: Body, values: Iterable[Value], only: Callable[[Value], bool]
) -> set[Value]:
    """These values of `body`'s top level, and all at any depth that they are computed from.

    Dependence passes only through the values for which `only` is true.
    """
    analysis, env = _Dependencies(only), dict.fromkeys(filter(only, values), True)
    analysis.propagate(body.nodes, env)
    return analysis.found | env.keys()


class _Liveness(Reachability, BackwardAnalysis[bool]):
    def __init__(self, ir: IR, entered: frozenset[str]) -> None:
        self.ir, self.entered = ir, entered

    def apply(self, eqn: Any, results: Sequence[bool]) -> Sequence[bool]:
        if getattr(eqn, "effects", None):  # A value can get through by way of a mutable reference.
            return self.transfer(eqn, results)
        return super().apply(eqn, results)


class Slice(NamedTuple):
    positions: list[int]
    """Those of the equations that are needed, in order."""
    inputs: list[Any]
    """The variables that are needed, and that none of the equations defines."""


def backward_slice(
    eqns: Sequence[Any], wanted: Iterable[Any], *, ir: IR = JAXPR, looks_inside: bool = False
) -> Slice:
    """What some variables depend on, among a sequence of equations.

    An equation needs all of its operands, as it would to be run. With `looks_inside`, a call, a
    branch or a loop needs only those that reach the results that are wanted of it.
    """
    live = {var: True for var in wanted if type(var) is not Literal}
    _Liveness(ir, TRANSPARENT if looks_inside else frozenset()).propagate(eqns, live)
    results = [ir.signature(eqn)[2] for eqn in eqns]
    positions = [index for index, x in enumerate(results) if not live.keys().isdisjoint(x)]
    defined = {var for index in positions for var in results[index]}
    return Slice(positions, [var for var in live if var not in defined])
