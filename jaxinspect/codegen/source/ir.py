"""The module before it is text: functions of statements, on variables that have no names yet."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ...model import Location, Node
from ...pysource.frames import Owner, owner_of
from ...pysource.sites import Site

RETURNED = "<result>"
"""A placeholder in a name, for the word that its function uses for its result."""


@dataclass(eq=False)
class Symbol:
    """A variable. It is assigned once."""

    hint: str = ""
    """What to call it where the user's code gives no better name."""
    aval: Any = None
    parent: "Symbol | None" = None
    """The container that it is in, for a part of an argument."""
    step: str = ""
    """The code that takes it out of `parent`, such as `['w']`."""
    parts: dict[str | int, "Symbol"] = field(default_factory=dict, repr=False)
    """The symbols that have it as `parent`, by key."""
    key: str = ""
    """Its key in the program's result, if it is a part of that."""
    copy_of: "Symbol | None" = None
    derivative_of: list["Symbol"] = field(default_factory=list)
    """The values that it is, or adds to, the adjoint or the tangent of. Likeliest first."""
    prefix: str = ""
    """`b` for an adjoint and `d` for a tangent."""
    is_primal: bool = False
    """Whether a backward node differentiates the node that makes it."""
    is_assigned: bool = False
    """Whether the user's code has a variable for it."""
    is_saved: bool = False
    """Whether only a backward pass reads it."""

    def lineage(self) -> Iterator["Symbol"]:
        """The symbol, then each container that it is a part of."""
        symbol: Symbol | None = self
        while symbol:
            yield symbol
            symbol = symbol.parent


@dataclass(frozen=True)
class Constant:
    """A literal operand, as a Python number and as an array of its dtype."""

    bare: str
    typed: str


Operand = Symbol | Constant


@dataclass(eq=False)
class Statement:
    """`targets = template`. In it, `_0` is an operand, `_f0` a function and `_t0` a target."""

    template: str
    operands: list[Symbol]
    targets: list[Symbol]
    node: Node | None = None
    site: Site | None = None
    location: Location | None = None
    functions: list["Function"] = field(default_factory=list)
    kind: str = "expression"
    """Or `block` (which assigns its own targets), `call`, `accumulation`, `pack`, or `unpack`."""
    has_effects: bool = False
    is_bypassed: bool = False
    """Whether a later statement does this one's work too."""
    remark: str = ""
    stacked: dict[Symbol, Symbol] = field(default_factory=dict)
    """For a loop: each result that it stacks, and one step's part of that."""
    passed: list[tuple[Symbol, Symbol]] = field(default_factory=list)
    """For control flow: operands, each with the parameter of a body that receives it."""

    @property
    def is_backward(self) -> bool:
        if self.kind == "call":
            return self.functions[0].is_backward
        return self.node is not None and self.node.phase == "backward" and not self.is_recomputed

    @property
    def is_residual(self) -> bool:
        return self.node is not None and self.node.role == "residual" and not self.functions

    @property
    def is_recomputed(self) -> bool:
        return self.node is not None and self.node.role == "recomputed"


@dataclass(eq=False)
class Function:
    """One call of a function. Equal ones become one `def`."""

    name: str
    statements: list[Statement] = field(default_factory=list)
    parameters: list[Symbol] = field(default_factory=list)
    results: list[Symbol] = field(default_factory=list)
    code: CodeType | None = None
    """The Python function that it was traced from."""
    doc: str = ""
    is_backward: bool = False
    is_headed: bool = True
    """Whether it needs `Grad of` comments. A library's function has its caller's."""
    is_optional: bool = False
    """Whether it may be inlined into its caller, if it has few statements."""
    forward: "Function | None" = None
    """The call that it is the adjoint of."""
    rule: "tuple[str, Function] | None" = None
    """The kind of its custom derivative rule, and the rule."""
    is_called_by_rule: bool = True
    """For a `custom_vjp`, whether its forward rule calls it, rather than doing its work anew."""
    names: dict[Symbol, str] = field(default_factory=dict)
    nodes: list[int] = field(default_factory=list)
    """The nodes, such as a jit's, that its call stands for."""
    returns: list[Symbol] | None = None
    """What the Python function returned, where that is known."""
    has_guessed_parameters: bool = False
    fixed_name: str = ""
    """Its name in the module, where its own rule must be able to call it."""

    @property
    def is_users(self) -> bool:
        return self.code is not None and owner_of(self.code.co_filename) is Owner.USER

    def calls(self) -> Iterator["Function"]:
        return (x.functions[0] for x in self.statements if x.kind == "call")

    def needs(self) -> list[Symbol]:
        """The symbols that it reads but does not assign."""
        statements = list(self.walk())
        made = {symbol for x in statements for symbol in x.targets}
        return list(
            {symbol: None for x in statements for symbol in x.operands if symbol not in made}
        )

    def walk(self) -> Iterator[Statement]:
        """Its statements, with those of each plain call in place of the call."""
        for statement in self.statements:
            if statement.kind == "call":
                yield from statement.functions[0].walk()
            else:
                yield statement


class Slots:
    """Allocates the placeholders of one template."""

    def __init__(self) -> None:
        self.operands: list[Symbol] = []

    def __call__(self, operand: Operand) -> str:
        if isinstance(operand, Constant):
            return operand.typed
        self.operands.append(operand)
        return f"_{len(self.operands) - 1}"


def tuple_of(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
