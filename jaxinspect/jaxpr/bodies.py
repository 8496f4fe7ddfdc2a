"""The jaxprs inside an equation, read and replaced as the table of primitives describes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from .._jax.jaxprs import scan_layout
from ..model.primitives import Arity, Link, entry_of, feeds_of
from .jaxprs import JAXPR_TYPES, Equation, Jaxpr, Literal, constants_of, open_jaxpr

Params = dict[str, Any]
T = TypeVar("T")

update_params_rules: dict[str, Callable[[Params], Params]] = {}
"""For a primitive whose other parameters refer to its jaxprs, a rule to bring them up to date."""


class Application(Protocol):
    """An equation, or an operation that ran."""

    @property
    def primitive(self) -> Any: ...

    @property
    def params(self) -> Mapping[str, Any]: ...


def bodies_of(eqn: Application) -> list[tuple[str, Jaxpr]]:
    """Each jaxpr in the parameters, with the parameter's name, in the order of the table."""
    return _in_order(eqn.primitive.name, bodies_in(eqn.params))


def bodies_in(params: Mapping[str, Any]) -> list[tuple[str, Jaxpr]]:
    """Each jaxpr in the parameters. They are found by type, so unknown primitives work too."""
    found = []
    for name, value in params.items():
        if isinstance(value, JAXPR_TYPES):
            found.append((name, value))
        elif isinstance(value, tuple) and value:
            found += [(name, item) for item in value if isinstance(item, JAXPR_TYPES)]
    return found


def _in_order(op: str, bodies: list[tuple[str, Jaxpr]]) -> list[tuple[str, Jaxpr]]:
    # The order of the parameters is that of the keywords wherever JAX bound the primitive.
    if len(bodies) < 2:
        return bodies
    order = {name: rank for rank, name in enumerate(entry_of(op).params)}
    return sorted(bodies, key=lambda body: order.get(body[0], len(order)))


def map_bodies(params: Mapping[str, Any], change: Callable[[Jaxpr], Any]) -> Params:
    """The parameters with `change` applied to each jaxpr. Any other stays the same object."""

    def changed(value: Any) -> Any:
        if isinstance(value, JAXPR_TYPES):
            return change(value)
        if not isinstance(value, tuple) or not any(isinstance(x, JAXPR_TYPES) for x in value):
            return value
        items = [change(x) if isinstance(x, JAXPR_TYPES) else x for x in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", tuple)(items)

    return {name: changed(value) for name, value in params.items()}


def params_with_bodies(eqn: Application, bodies: Sequence[Jaxpr]) -> Params:
    """The parameters with `bodies` in place of those of `bodies_of`."""
    remaining = iter(bodies)
    holding = {name: eqn.params[name] for name, _ in bodies_of(eqn)}
    params = {**eqn.params, **map_bodies(holding, lambda _: next(remaining))}
    rule = update_params_rules.get(eqn.primitive.name)
    return rule(params) if rule else params


def links_of(eqn: Equation) -> list[Link[Jaxpr]]:
    """How each body of `bodies_of` is connected to the equation."""
    return links_in(eqn.primitive.name, eqn.params, len(eqn.invars))


def links_in(op: str, params: Mapping[str, Any], operands: int) -> list[Link[Jaxpr]]:
    bodies = [body for _, body in _in_order(op, bodies_in(params))]
    arities = tuple(Arity(len(x.invars), len(x.outvars)) for x in map(open_jaxpr, bodies))
    carries = [range(0)] * len(bodies)
    if op == "scan":
        consts, carried = scan_layout(params)
        carries[-1] = range(consts, consts + carried)
    elif op == "while":
        carries[-1] = range(arities[-1].inputs - arities[-1].outputs, arities[-1].inputs)
    return [*map(Link, bodies, feeds_of(op, operands, arities), carries)]


class LoopLayout(NamedTuple):
    """The parts of a `scan` or a `while`."""

    test: Jaxpr | None
    body: Jaxpr
    test_consts: int
    """The number of operands that only the test takes. The body takes all the others."""
    carry: range
    """The positions of the carried operands."""

    @classmethod
    def of(cls, eqn: Equation) -> "LoopLayout":
        *tests, step = links_of(eqn)
        start = len(eqn.invars) - len(step.feeds)
        carry = range(start + step.carry.start, start + step.carry.stop)
        return cls(tests[0].body if tests else None, step.body, start, carry)

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T], list[T]]:
        """The test's constants, the body's constants, the carry, and the scanned arrays."""
        items, start, stop = list(operands), self.carry.start, self.carry.stop
        test_consts, consts = items[: self.test_consts], items[self.test_consts : start]
        return test_consts, consts, items[start:stop], items[stop:]


def walk(jaxpr: Jaxpr, *, revisit: bool = False) -> Iterator[tuple[Equation, ...]]:
    """Each equation at any depth, after those that enclose it.

    A jaxpr that is used twice is visited once. With `revisit` it is visited each time, which gives
    the order of a graph's nodes.
    """
    seen: set[int] = set()

    def visit(body: Jaxpr, above: tuple[Equation, ...]) -> Iterator[tuple[Equation, ...]]:
        if id(body) in seen and not revisit:
            return
        seen.add(id(body))
        for eqn in open_jaxpr(body).eqns:
            yield (path := (*above, eqn))
            for _, inner in bodies_of(eqn):
                yield from visit(inner, path)

    return visit(jaxpr, ())


def constants_in(closed: Jaxpr) -> dict[int, tuple[Any, Any]]:
    """Each array that a jaxpr captures, at any depth, with its type, by `id`."""
    found = {}
    bodies = [closed, *(body for path in walk(closed) for _, body in bodies_of(path[-1]))]
    for body in bodies:
        for var, value in constants_of(body).items():
            found[id(value)] = value, var.aval
        for eqn in open_jaxpr(body).eqns:
            literals = (x for x in eqn.invars if isinstance(x, Literal) and x.aval.shape)
            found.update({id(x.val): (x.val, x.aval) for x in literals})
    return found
