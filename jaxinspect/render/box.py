"""The unit of the picture: a run of equations that the user knows by one name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..model import Body, Location, Node, Value
from ..model.graph import Phase

Kind = Literal[
    "function", "module", "library", "scope", "operation", "equation", "body", "repeat", "part",
    "pass"
]  # fmt: skip


@dataclass(eq=False, slots=True)
class Box:
    """A function, scope or operation in the picture.

    It covers the nodes `first` to `last`, nested ones included.
    """

    label: str
    kind: Kind
    first: int
    last: int
    location: Location | None
    phase: Phase = "forward"
    children: Sequence["Box"] = ()
    caption: str = ""
    stem: str = ""
    """The name that its repeats share, where the label is one instance's: `Dense` for `Dense_0`."""
    path: str = ""
    """For a layer, its instance: `model.blocks[4].attention`."""
    node: Node | None = None
    """The equation, when it is just one."""
    body: Body | None = None
    """The jaxpr that its children make up, when that is not its own."""
    inputs: Sequence[Value] = ()
    outputs: Sequence[Value] = ()
    constants: tuple[Value, ...] = ()
    scopes: tuple[str, ...] = ()
    """The named scopes that all of it is in."""
    calls_out: bool = False
    """Whether it is, or has among its own equations, a callback or a subcall."""
    holds_users_code: bool = False
    """Whether it is, or has inside it, a call of a function or a module that the user wrote."""
    structure: int = 0
    """Equal for boxes that do the same operations."""
    signature: int = 0
    """Equal for boxes that do the same operations on the same types."""
    primals: tuple[int, ...] = ()
    twin: "Box | None" = None
    """For a backward pass: some of its forward nodes, and the box that it mirrors."""

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    def __repr__(self) -> str:
        return f"<Box {self.label}: {self.size:,} equations>"


def last_inside(node: Node) -> int:
    """The id of the last node within it, or its own."""
    while inner := [body.nodes[-1] for body in node.bodies if body.nodes]:
        node = inner[-1]
    return node.id


def enclose(label: str, kind: Kind, children: Sequence[Box], last_use: dict[Value, int]) -> Box:
    """A box around neighbours. `last_use` is the id of the last node that reads each value."""
    head, tail = children[0], children[-1]
    box = Box(label, kind, head.first, tail.last, head.location, head.phase, children)
    first, last, scopes = box.first, box.last, head.scopes
    inputs: dict[Value, None] = {}
    outputs = []
    for child in children:
        for value in child.inputs:
            if value.producer is None or value.producer < first:
                inputs[value] = None
        for value in child.outputs:
            if last_use[value] > last:
                outputs.append(value)
        box.calls_out |= child.calls_out
        box.holds_users_code |= child.holds_users_code
        if child.phase == "forward":
            box.phase = "forward"
        while scopes and child.scopes[: len(scopes)] != scopes:
            scopes = scopes[:-1]
    box.inputs, box.outputs, box.scopes = list(inputs), outputs, scopes
    # A first layer saves less than the others, as its input needs no gradient, yet is their equal.
    own = [x for x in children if not (x.node and x.node.role == "residual")] or children
    if kind == "operation" and len(own) == 1:
        box.structure, box.signature = own[0].structure, own[0].signature
    else:
        box.structure = hash((label, *[child.structure for child in own]))
        box.signature = hash((label, *[child.signature for child in own]))
    return box
