"""What the user's source does with the result of a call."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

from ...pysource.sites import Site
from ...pysource.syntax import FunctionNode, down_to_statement, expression_at

_HOLDERS = ast.BinOp, ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.DictComp


class Use(Enum):
    DROPPED = "dropped"
    """The call is a statement by itself."""
    IGNORED = "ignored"
    """It is assigned to `_`."""
    UNREAD = "unread"
    """It is assigned to a variable that no other statement reads."""
    OVERWRITTEN = "overwritten"
    """It is assigned to a variable that is read only after the loop."""
    READ = "read"


@dataclass(frozen=True)
class Statement:
    """An expression by itself, or one that is assigned."""

    statement: ast.Expr | ast.Assign
    value: ast.expr
    scope: ast.AST
    """The function around it, or else the file or cell."""
    loop: ast.For | ast.While | None
    """The innermost one in that scope."""

    @classmethod
    def of(cls, nodes: Sequence[ast.AST]) -> "Statement | None":
        """`nodes` lead from a module down to the statement. None for any other statement."""
        *around, statement = nodes
        if not isinstance(statement, ast.Expr | ast.Assign):
            return None
        start = max(n for n, x in enumerate(around) if isinstance(x, FunctionNode | ast.Module))
        loops = [x for x in around[start:] if isinstance(x, ast.For | ast.While)]
        return cls(statement, statement.value, around[start], loops[-1] if loops else None)

    @property
    def targets(self) -> Sequence[ast.expr | None]:
        """What the result is unpacked into. Just one if it is not, and None if it is dropped."""
        match self.statement:
            case ast.Assign(targets=[ast.Tuple(elts=parts) | ast.List(elts=parts)]):
                return parts
            case ast.Assign(targets=[whole]):
                return [whole]
        return [None]

    def use_of(self, target: ast.expr | None) -> Use:
        """What becomes of one of `targets`."""
        if isinstance(self.statement, ast.Expr):  # A notebook shows the last value of a cell.
            is_shown = isinstance(self.scope, ast.Module) and self.scope.body[-1] is self.statement
            return Use.READ if is_shown else Use.DROPPED
        if not isinstance(target, ast.Name):
            return Use.READ
        if target.id == "_":
            return Use.IGNORED
        if escapes(target.id, self.scope) or (self.loop and self.is_read_in(target.id, self.loop)):
            return Use.READ
        # Another cell may read a global variable.
        if isinstance(self.scope, ast.Module) or self.is_read_later(target.id):
            return Use.OVERWRITTEN if self.loop else Use.READ
        is_read_again = any(
            self.is_read_in(target.id, loop) for loop in self._loops() if loop is not self.loop
        )
        return Use.OVERWRITTEN if is_read_again else Use.UNREAD

    def is_read_in(self, name: str, part: ast.AST) -> bool:
        own = set(ast.walk(self.statement))
        return any(x not in own for x in reads_of(name, part))

    def is_read_later(self, name: str) -> bool:
        return any(starts_after(x, self.statement) for x in reads_of(name, self.scope))

    @property
    def reads_itself(self) -> bool:
        """Whether it assigns to a variable that it reads, as `x = f(x)` does."""
        names = [x.id for x in self.targets if isinstance(x, ast.Name)]
        return any(reads_of(name, self.value) for name in names)

    @property
    def has_varying_arguments(self) -> bool:
        """Whether an argument uses a variable that the loop assigns, or calls something."""
        inside = ast.walk(self.loop) if self.loop else ()
        assigned = {x.id for x in inside if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
        has_call = any(
            isinstance(x, ast.Call) and x is not self.value for x in ast.walk(self.value)
        )
        return has_call or any(reads_of(name, self.value) for name in assigned)

    def loses_a_state(self, is_training: bool) -> bool:
        """One step from a common start needs only some of its results. Training needs all."""
        are_lost = [self.use_of(x) is not Use.READ for x in self.targets]
        return any(are_lost) if is_training else all(are_lost)

    def _loops(self) -> list[ast.AST]:
        loops = (x for x in ast.walk(self.scope) if isinstance(x, ast.For | ast.While))
        return [x for x in loops if self.statement in ast.walk(x)]


def receiver_of(sites: Sequence[Site]) -> tuple[Site, Statement] | None:
    """The statement that gets what the first of `sites` computes, past functions that return it.

    `sites` are the user's, and run outward. None if the result first goes into some call.
    """
    for depth, site in enumerate(sites):
        nodes, node = down_to_statement(site), expression_at(site)
        parents = (
            {y: x for x in ast.walk(nodes[-1]) for y in ast.iter_child_nodes(x)} if nodes else {}
        )
        while isinstance(holder := parents.get(node), _HOLDERS):  # type: ignore[arg-type]
            node = holder
        # Before Python 3.12 a comprehension has a frame of its own, which returns it.
        if site.code.co_name.endswith("comp>"):
            continue
        if isinstance(holder, ast.Lambda | ast.Return):
            # `tree.map` passes on what the innermost returns. Further out, `timeit` may not.
            if not depth or any(
                x.callee.endswith(site.code.co_name) for x in sites[depth + 1 :][:1]
            ):
                continue
            return None
        statement = Statement.of(nodes) if nodes else None
        return (site, statement) if statement and statement.value is node else None
    return None


@lru_cache(maxsize=256)
def escapes(name: str, scope: ast.AST) -> bool:
    """Whether another function can read the variable."""
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            return True
        if isinstance(node, FunctionNode) and node is not scope:
            parameters = {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)}
            is_own = name in parameters or _names(name, node, ast.Store)
            if not is_own and reads_of(name, node):
                return True
    return False


def starts_after(node: ast.expr, other: ast.expr | ast.stmt) -> bool:
    return (node.lineno, node.col_offset) >= (other.end_lineno or 0, other.end_col_offset or 0)


def _names(name: str, part: ast.AST, context: type) -> list[ast.Name]:
    found = (x for x in ast.walk(part) if isinstance(x, ast.Name))
    return [x for x in found if x.id == name and type(x.ctx) is context]


@lru_cache(maxsize=256)
def reads_of(name: str, part: ast.AST) -> list[ast.Name]:
    augmented = (x.target for x in ast.walk(part) if isinstance(x, ast.AugAssign))
    return _names(name, part, ast.Load) + [
        x for x in augmented if isinstance(x, ast.Name) and x.id == name
    ]
