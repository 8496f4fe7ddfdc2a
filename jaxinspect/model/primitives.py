"""The table of higher-order primitives: those that hold jaxprs in their parameters.

It is plain data, so it serves a jaxpr and a loaded graph alike. A primitive that it lacks, such as
one that a library defines, is opaque. The table covers every supported release of JAX, so no one
release has all of these.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

from .graph import Body, Node, Value


class Kind(Enum):
    PLAIN_CALL = auto()
    """Runs its body once, on its own operands. Inlining it changes no transformation."""
    CUSTOM_CALL = auto()
    """A call whose derivative is a custom rule, and not that of its body."""
    REMAT = auto()
    """A call that the backward pass computes again."""
    ANNOTATED_CALL = auto()
    """A call that is compiled, placed or batched in a way of its own."""
    LOOP = auto()
    """Its last body is the step. One before that is the test."""
    BRANCH = auto()
    """Its first operand selects one of its bodies."""
    MAP = auto()
    """Runs its body on each shard of its operands."""
    OPAQUE = auto()
    """Its results are not the outputs of a body: a kernel, a reducer, a solver."""


class Arity(NamedTuple):
    inputs: int
    outputs: int


Feeds = Sequence[int | None]
"""For each input of a body, the position of the operand that it is given, if any."""
FeedRule = Callable[[int, Sequence[Arity]], Sequence[Feeds]]
"""Takes the number of operands and the arity of each body."""


def _trailing(operands: int, bodies: Sequence[Arity]) -> list[Feeds]:
    return [range(operands - body.inputs, operands) for body in bodies]


def _leading(operands: int, bodies: Sequence[Arity]) -> list[Feeds]:
    return [range(body.inputs) for body in bodies]


def _unrelated(operands: int, bodies: Sequence[Arity]) -> list[Feeds]:
    return [[None] * body.inputs for body in bodies]


def _operand_and_updates(operands: int, bodies: Sequence[Arity]) -> list[Feeds]:
    return [(0, 2) for _ in bodies]


def _own_consts_then_shared(operands: int, bodies: Sequence[Arity], shared: int) -> list[Feeds]:
    """The operands are the constants of each body in turn, then those that all bodies take."""
    feeds: list[Feeds] = []
    start = 0
    for body in bodies:
        stop = start + body.inputs - shared
        feeds.append([*range(start, stop), *range(operands - shared, operands)])
        start = stop
    return feeds


def _while(operands: int, bodies: Sequence[Arity]) -> list[Feeds]:
    return _own_consts_then_shared(operands, bodies, shared=bodies[-1].outputs)


def _linear_solve(operands: int, bodies: Sequence[Arity]) -> list[Feeds]:
    return _own_consts_then_shared(operands, bodies, shared=bodies[0].outputs)


class HigherOrder(NamedTuple):
    kind: Kind
    params: tuple[str, ...] = ("jaxpr",)
    """The parameters that hold its jaxprs, in the order of its bodies, in any release."""
    feeds: FeedRule = _trailing


_SCATTER = HigherOrder(Kind.OPAQUE, ("update_jaxpr",), _operand_and_updates)
_UNKNOWN = HigherOrder(Kind.OPAQUE, ())

HIGHER_ORDER: dict[str, HigherOrder] = {
    "jit": HigherOrder(Kind.PLAIN_CALL),
    "call": HigherOrder(Kind.PLAIN_CALL, ("call_jaxpr",)),
    "closed_call": HigherOrder(Kind.PLAIN_CALL, ("call_jaxpr",)),
    "eval_jaxpr": HigherOrder(Kind.PLAIN_CALL, ("jaxpr", "call_jaxpr")),
    "custom_jvp_call": HigherOrder(Kind.CUSTOM_CALL, ("call_jaxpr",)),
    "custom_vjp_call": HigherOrder(Kind.CUSTOM_CALL, ("call_jaxpr",)),
    "remat2": HigherOrder(Kind.REMAT),
    "composite": HigherOrder(Kind.ANNOTATED_CALL, ("jaxpr", "call_jaxpr")),
    "compute_on": HigherOrder(Kind.ANNOTATED_CALL),
    "custom_partitioning": HigherOrder(Kind.ANNOTATED_CALL, ("call",)),
    "custom_vmap_call": HigherOrder(Kind.ANNOTATED_CALL, ("call",)),
    "cudnn_fusion": HigherOrder(Kind.ANNOTATED_CALL),
    "fused_call": HigherOrder(Kind.ANNOTATED_CALL),
    "program_order": HigherOrder(Kind.ANNOTATED_CALL, ("call_jaxpr",)),
    "scheduling_group": HigherOrder(Kind.ANNOTATED_CALL, ("call_jaxpr",)),
    "xla_metadata_call": HigherOrder(Kind.ANNOTATED_CALL),
    # Our own. A saved graph may name it where the module that defines it was never imported.
    "accelerate": HigherOrder(Kind.ANNOTATED_CALL),
    "scan": HigherOrder(Kind.LOOP),
    "while": HigherOrder(Kind.LOOP, ("cond_jaxpr", "body_jaxpr"), _while),
    "cond": HigherOrder(Kind.BRANCH, ("branches",)),
    "shard_map": HigherOrder(Kind.MAP),
    "xla_pmap": HigherOrder(Kind.MAP, ("call_jaxpr",)),
    "custom_linear_solve": HigherOrder(Kind.OPAQUE, ("jaxprs",), _linear_solve),
    "remat_opt": HigherOrder(Kind.OPAQUE, ("fwd_jaxpr",)),
    "custom_dce_call": HigherOrder(Kind.OPAQUE, ("fun_jaxpr",)),
    "dce_sential": HigherOrder(Kind.OPAQUE, ("fun_jaxpr",), _unrelated),  # Spelt so in JAX.
    "custom_transpose_call": HigherOrder(Kind.OPAQUE, ("call_jaxpr", "call")),
    # Their bodies take references in place of arrays.
    "run_state": HigherOrder(Kind.OPAQUE),
    "for": HigherOrder(Kind.OPAQUE),
    # Their jaxprs combine single elements.
    "reduce": HigherOrder(Kind.OPAQUE),
    "reduce_window": HigherOrder(Kind.OPAQUE),
    "select_and_scatter": HigherOrder(Kind.OPAQUE, ("select_jaxpr", "scatter_jaxpr"), _unrelated),
    "scatter": _SCATTER,
    "scatter-add": _SCATTER,
    "scatter-sub": _SCATTER,
    "scatter-mul": _SCATTER,
    "scatter-min": _SCATTER,
    "scatter-max": _SCATTER,
    # Kernels, and what occurs only inside them.
    "pallas_call": HigherOrder(Kind.OPAQUE, feeds=_leading),
    "core_map": HigherOrder(Kind.OPAQUE, feeds=_unrelated),
    "mpmd_map": HigherOrder(Kind.OPAQUE, ("jaxprs",), _unrelated),
    "run_scoped": HigherOrder(Kind.OPAQUE, feeds=_unrelated),
    "jaxpr_call": HigherOrder(Kind.OPAQUE, feeds=_unrelated),
    "parallel_loop": HigherOrder(Kind.OPAQUE, feeds=_unrelated),
    "emit_pipeline": HigherOrder(Kind.OPAQUE, ("body_jaxpr",), _unrelated),
    "pipeline_body": HigherOrder(Kind.OPAQUE, feeds=_unrelated),
    "fusible": HigherOrder(Kind.OPAQUE),
    "custom_fusion": HigherOrder(Kind.OPAQUE, ("jaxpr", "pallas_jaxpr"), _unrelated),
    "thunky.async_start": HigherOrder(Kind.OPAQUE, ("body_jaxpr",), _unrelated),
    "thunky.call_thunky_nested": HigherOrder(Kind.OPAQUE, feeds=_unrelated),
    "thunky.collective_group": HigherOrder(Kind.OPAQUE, ("body_jaxpr",), _unrelated),
    "thunky.cond": HigherOrder(Kind.OPAQUE, ("branches", "branch_jaxprs"), _unrelated),
    "thunky.while": HigherOrder(Kind.OPAQUE, ("cond_jaxpr", "body_jaxpr"), _unrelated),
}


def entry_of(op: str) -> HigherOrder:
    """The row of a primitive. One with no row is taken to put its bodies' inputs last."""
    return HIGHER_ORDER.get(op, _UNKNOWN)


def of_kinds(*kinds: Kind) -> frozenset[str]:
    return frozenset(op for op, entry in HIGHER_ORDER.items() if entry.kind in kinds)


PLAIN_CALLS = of_kinds(Kind.PLAIN_CALL)
CUSTOM_CALLS = of_kinds(Kind.CUSTOM_CALL)
REMATS = of_kinds(Kind.REMAT)
CALLS = PLAIN_CALLS | CUSTOM_CALLS | REMATS | of_kinds(Kind.ANNOTATED_CALL)
LOOPS = of_kinds(Kind.LOOP)
BRANCHES = of_kinds(Kind.BRANCH)
CONTROL_FLOW = LOOPS | BRANCHES
MAPS = of_kinds(Kind.MAP)
TRANSPARENT = CALLS | CONTROL_FLOW | MAPS
"""All whose results are the outputs of their bodies."""
PLACEMENTS = frozenset({"device_put", "mesh_cast", "pvary", "reshard", "sharding_constraint"})
"""They change where an array is, or what its type says of that."""
COPIES = PLACEMENTS | {"convert_element_type", "copy", "stage", "stop_gradient"}
"""They give their operand again, perhaps in another dtype."""
RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
"""Among other things, they add and drop axes of size 1, as `pmap` does around its body."""
ELEMENTWISE = frozenset({
    "abs", "acos", "add", "add_any", "and", "asin", "atan", "atan2", "ceil", "clamp", "cos", "cosh",
    "digamma", "div", "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt",
    "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "max", "min",
    "mul", "ne", "neg", "not", "or", "pow", "rem", "round", "rsqrt", "select_n", "sign", "sin",
    "sinh", "sqrt", "square", "sub", "tan", "tanh", "xor",
})  # fmt: skip
"""The common primitives that compute each element from those in the same place."""

B = TypeVar("B")
T = TypeVar("T")


class Link(NamedTuple, Generic[B]):
    """How one body, a jaxpr or a `Body`, is connected to the equation that holds it."""

    body: B
    feeds: Feeds
    carry: range
    """The inputs that a loop carries. The body's first outputs become these in the next step."""

    def inputs(self, operands: Sequence[T], default: T) -> list[T]:
        """What the body is given, with `default` for an input that no operand feeds."""
        return [default if position is None else operands[position] for position in self.feeds]

    @property
    def carried_operands(self) -> list[int]:
        """The positions of the operands that start the carry."""
        return [x for x in self.feeds[self.carry.start : self.carry.stop] if x is not None]


@lru_cache(maxsize=1024)
def feeds_of(op: str, operands: int, bodies: tuple[Arity, ...]) -> Sequence[Feeds]:
    """Apply a primitive's rule. It stays within bounds even for a graph that was cut short."""
    if not bodies:
        return []
    checked: list[Feeds] = []
    for feeds, body in zip(entry_of(op).feeds(operands, bodies), bodies, strict=True):
        padded = [*feeds, *[None] * body.inputs][: body.inputs]
        checked.append([x if x is not None and 0 <= x < operands else None for x in padded])
    return checked


def links_of_node(node: Node) -> list[Link[Body]]:
    arities = tuple(Arity(len(body.inputs), len(body.outputs)) for body in node.bodies)
    feeds = feeds_of(node.op, len(node.inputs), arities)
    return [Link(body, x, _carry_of(body)) for body, x in zip(node.bodies, feeds, strict=True)]


def _carry_of(body: Body) -> range:
    first = body.carries[0][1] if body.carries else None
    start = next((index for index, value in enumerate(body.inputs) if value is first), None)
    return range(0) if start is None else range(start, start + len(body.carries))


def passed_into(node: Node, body: Body) -> list[tuple[Value, Value]]:
    """Each operand of `node` that `body` is given, with the input that it becomes."""
    feeds = links_of_node(node)[node.bodies.index(body)].feeds
    pairs = zip(feeds, body.inputs, strict=True)
    return [(node.inputs[position], inner) for position, inner in pairs if position is not None]
