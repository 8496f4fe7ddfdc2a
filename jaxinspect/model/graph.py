"""A jaxpr as plain data, with the user's call stack kept beside each equation."""

from dataclasses import dataclass, field
from typing import Literal

from .location import Location
from .tensor import Tensor
from .text import printable

Phase = Literal["forward", "backward", "tangent"]


@dataclass(eq=False, slots=True)
class Value:
    """An array that flows along an edge."""

    id: int
    type: Tensor
    name: str = ""
    """The pytree path of an input, such as `params['w']`."""
    literal: str | None = None
    """The text of a scalar that is written into the equation."""
    producer: int | None = None
    """The id of the node that computes it."""
    has_gradient: bool = False
    """In a forward pass, whether the backward pass sends a cotangent through it."""
    digest: str = ""
    """A hash of a captured array's contents, or all the digits of a literal that is rounded."""

    @property
    def shape(self) -> tuple[int | str, ...]:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    def __str__(self) -> str:
        return printable(self.literal or self.name or f"v{self.id}")

    def __repr__(self) -> str:
        return f"<Value {self}: {self.type}>"


@dataclass(eq=False, slots=True)
class Call:
    """One invocation of a Python function. An `operation` is a call into JAX, like `jnp.mean`."""

    name: str
    kind: Literal["function", "module", "operation"]
    location: Location | None
    """The user's line that called it, where the same jaxpr has one."""
    parent: "Call | None"
    is_library: bool = False
    path: str = ""
    """If it is the call of a layer, that instance: `model.blocks[4].attention`."""

    def __repr__(self) -> str:
        return f"<Call {self.name} at {self.location}>"


@dataclass(eq=False, slots=True)
class Node:
    """One equation of a graph: the primitive `op`, from `inputs` to `outputs`, at your line.

    In a gradient, a node whose `phase` is "backward" has its forward node's id in `primal`.
    """

    id: int
    op: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    params: str
    location: Location | None
    call: Call
    scopes: tuple[str, ...] = ()
    """The names of the enclosing `jax.named_scope` blocks, outermost first."""
    phase: Phase = "forward"
    primal: int | None = None
    """The id of the forward node that this one differentiates."""
    title: str = ""
    """The name of the function that it calls or calls back."""
    bodies: tuple["Body", ...] = ()
    """The jaxprs inside it: a jit's body, a loop's test and body, the branches of a cond."""
    role: Literal["", "residual", "recomputed", "accumulation"] = ""
    """Forward work only for the backward pass, forward work done again there, or a sum there."""
    accumulates: Value | None = None
    """For an accumulation, the forward value whose uses it sums over."""
    module: str = ""
    """The innermost layer that it belongs to, such as `model.blocks[4].attention`."""
    library_lines: tuple[Location, ...] = ()
    """The lines of installed packages between `location` and JAX, the innermost first."""
    safe_params: str = ""
    """`params` with only numbers, dtypes and the names of functions, for a copy without source."""
    digest: str = ""
    """A hash of what `params` leaves out: long or inexact parameters, and a callback's code."""

    def __str__(self) -> str:
        outputs = " ".join([f"{x}:{x.type.sharded_text}" for x in self.outputs]) or "_"
        params = f"[{self.params}]" if self.params else ""
        return printable(" ".join([outputs, "=", self.op + params, *map(str, self.inputs)]))

    def __repr__(self) -> str:
        types = ", ".join(str(value.type) for value in self.outputs)
        return f"<Node {self.id}: {self.op} -> {types or '()'} at {self.location}>"


@dataclass(eq=False, slots=True)
class Body:
    """One jaxpr: equations in order, between inputs and outputs."""

    name: str
    inputs: tuple[Value, ...]
    constants: tuple[Value, ...]
    nodes: list[Node] = field(default_factory=list)
    outputs: tuple[Value, ...] = ()
    output_names: tuple[str, ...] = ()
    carries: tuple[tuple[Value, Value], ...] = ()
    """For a loop, each output that is carried, with the input that it becomes."""

    def __repr__(self) -> str:
        return f"<Body {self.name}: {len(self.nodes)} equations>"


@dataclass(frozen=True, slots=True)
class Residual:
    """An array that the forward pass keeps alive for the backward pass."""

    value: Value
    node: int | None
    """The id of the node that computes it. None for an argument or a constant."""
    location: Location | None

    @property
    def name(self) -> str:
        return self.value.name

    @property
    def shape(self) -> tuple[int | str, ...]:
        return self.value.shape

    @property
    def dtype(self) -> str:
        return self.value.dtype

    @property
    def nbytes(self) -> int:
        return self.value.nbytes

    @property
    def is_global(self) -> bool:
        """Whether `shape` and `nbytes` are of the whole array, or else of one device's shard."""
        return self.value.type.is_global

    def __repr__(self) -> str:
        return printable(f"<Residual {self.value.type} of {self.name or self.location}>")


@dataclass(eq=False)
class Graph:
    """A traced function's equations, nested ones too. It prints as a listing with your lines.

        [node.location for node in program.graph.nodes if node.op == "dot_general"]

    `nodes[i].id == i`, and a jit, a loop or a branch comes before the nodes inside it.
    """

    name: str
    body: Body
    nodes: list[Node]
    dropped: int = 0
    """Equations left out, because the graph reached its limit."""
    partial: bool = False
    """Whether an error ended the trace before the function returned."""
    residuals: list[Residual] = field(default_factory=list)
    inferred: int = 0
    """Backward nodes whose `primal` was inferred from lines and types, for want of a tag."""
    has_digests: bool = False
    """Whether its nodes and values have their `digest`. Those of a file in format 1 do not."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.body.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.body.outputs

    @property
    def _names_a_mesh(self) -> bool:
        """Whether an argument or an equation places arrays on several devices."""
        placed = (x.type.sharding for x in self.inputs if x.type.sharding)
        return any(x.parts or "mesh(" in x.text or "," in x.text for x in placed) or any(
            x.op in ("shard_map", "xla_pmap") or "Mesh(" in x.params for x in self.nodes
        )

    def __str__(self) -> str:
        return "\n".join(map(printable, [f"{self.name}:", *_listing(self.body, "  ")]))

    def __repr__(self) -> str:
        return f"<Graph {printable(self.name)}: {len(self.nodes):,} equations>"


def _listing(body: Body, indent: str) -> list[str]:
    lines = [f"{indent}in {value}:{value.type.sharded_text}" for value in body.inputs]
    lines += [f"{indent}const {value}:{value.type}" for value in body.constants]
    for node in body.nodes:
        lines.append(f"{indent}{node}" + (f"  # {node.location}" if node.location else ""))
        for inner in node.bodies:
            lines += [f"{indent}  {inner.name}:", *_listing(inner, indent + "    ")]
    return [*lines, " ".join([f"{indent}out", *map(str, body.outputs)])]
