"""Groups statements under the Python calls that made them."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ...model import Body, Call, Location, Node
from ...pysource.frames import Owner
from ...pysource.sites import Site
from ...transforms.decompose import calls_around
from .ir import Constant, Function, Operand, Statement, Symbol

_FEW = 5
"""A call into JAX or a library that has no more statements than this gets no function."""


@dataclass(frozen=True)
class CallFrame:
    """One call around a statement."""

    key: Any
    name: str
    site: Site | None
    """The expression that made the call."""
    location: Location | None
    code: CodeType | None = None
    function: Function | None = None
    """The function that stands for it, where that is made already."""


def frames_of(node: Node, sites: Sequence[Site]) -> list[CallFrame]:
    """A node's calls, outermost first, each lined up with its place in the traceback."""
    frames, start = [], 0
    last = next((x for x in reversed(sites) if x.owner is Owner.USER), sites[-1] if sites else None)
    for call in reversed(list(calls_around(node))):
        found = next((n for n in range(start, len(sites)) if _runs(call, sites[n].code)), None)
        if found is None:
            is_operation = call.kind == "operation" and bool(sites)
            site = sites[-1] if is_operation else sites[start - 1] if start else last
            frames.append(CallFrame(call, call.name, site, call.location or node.location))
        else:
            site = sites[(start or found) - 1] if found else None
            location = call.location if site else None
            location = site.location if site and site.owner is Owner.USER else location
            frames.append(CallFrame(call, call.name, site, location, sites[found].code))
            start = found + 1
    return frames


def _runs(call: Call, code: CodeType) -> bool:
    name = code.co_qualname.replace("<lambda>", "lambda").removesuffix(".__call__")
    return call.kind != "operation" and f".{name}".endswith(f".{call.name}")


def own_call(body: Body, traced_name: str) -> str | None:
    """The name of the outermost call in a body, if that is just the function that was traced."""
    roots = {list(calls_around(node))[-1] for node in body.nodes if node.call.parent}
    for root in roots:
        if root.name.rpartition(".")[2] == traced_name.strip("<>"):
            return root.name
    return roots.pop().name if len(roots) == 1 else None


class Nest:
    """Builds the tree of calls under one function, from its statements in order."""

    def __init__(self, root: Function) -> None:
        self.root = root
        self._open: list[tuple[Any, Function]] = []

    def add(self, statement: Statement, frames: Sequence[CallFrame] = ()) -> None:
        depth = 0
        while depth < min(len(frames), len(self._open)):
            if self._open[depth][0] is not frames[depth].key:
                break
            depth += 1
        del self._open[depth:]
        for frame in frames[depth:]:
            function = frame.function or _function_for(frame)
            call = Statement("", [], [], None, frame.site, frame.location, [function], "call")
            self._innermost.statements.append(call)
            self._open.append((frame.key, function))
        self._innermost.statements.append(statement)

    def symbol_for(self, operand: Operand) -> Symbol:
        if isinstance(operand, Constant):
            self.add(Statement(operand.typed, [], [symbol := Symbol("constant")]))
            return symbol
        return operand

    @property
    def _innermost(self) -> Function:
        return self._open[-1][1] if self._open else self.root


def _function_for(frame: CallFrame) -> Function:
    call: Call = frame.key
    is_optional = call.kind == "operation" or (call.is_library and call.kind != "module")
    return Function(frame.name, code=frame.code, is_optional=is_optional)


def prune(function: Function) -> None:
    """Inline the calls that are too small for a `def`, and mark the adjoints."""
    statements: list[Statement] = []
    for statement in function.statements:
        callee = statement.functions[0] if statement.kind == "call" else None
        if callee:
            prune(callee)
            _absorb_constants(statements, callee)
        if not (callee and _is_slight(callee)):
            if statement.kind == "accumulation" and statements:
                # Its own line is that of the value that it sums for, which would split a group.
                statement.location = statements[-1].location
            elif callee and not callee.is_users:
                location, *others = {x.location: None for x in callee.walk()}
                callee.is_headed, statement.location = bool(others), statement.location or location
            statements.append(statement)
            continue
        for inner in callee.statements:
            # What JAX's own functions do belongs to the expression that called them.
            if callee.code is None or inner.site is None:
                inner.site = statement.site
            inner.location = inner.location or statement.location
        statements += callee.statements
    function.statements = statements
    phases = [x.is_backward for x in statements if not _is_recomputed(x)]
    function.is_backward = bool(phases) and all(phases)


def _absorb_constants(earlier: list[Statement], callee: Function) -> None:
    """Merge the zeros that a backward pass makes first, which look like a call of their own."""
    if earlier and earlier[-1].kind == "call" and earlier[-1].is_backward and callee.is_backward:
        (previous,) = earlier[-1].functions
        if previous.name == callee.name and not previous.needs():
            callee.statements[:0] = earlier.pop().functions[0].statements


def _is_recomputed(statement: Statement) -> bool:
    if statement.kind == "call":
        return all(x.is_recomputed for x in statement.functions[0].walk())
    return statement.is_recomputed


def _is_slight(function: Function) -> bool:
    if function.doc or not function.statements:
        return not function.statements
    if not function.name.replace(".", "_").isidentifier() or function.name in ("lambda", "index"):
        return not function.nodes or len(function.statements) <= _FEW
    return function.is_optional and not function.is_users and len(function.statements) <= _FEW
