"""What each call takes and returns, and what a forward call saves for its adjoint."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from .ir import Function, Statement, Symbol, tuple_of


def pair_adjoints(function: Function) -> None:
    """Finds each adjoint's forward call, and has one hand the other a tuple named `saved`."""
    candidates: dict[tuple[str, object], list[Function]] = defaultdict(list)

    def offer(forward: Function) -> None:
        for mark in _offered(forward):
            candidates[forward.name, mark].append(forward)

    for earlier in function.forward.calls() if function.forward else ():
        offer(earlier)
    taken = set()
    for callee in function.calls():
        if not callee.is_backward:
            offer(callee)
            continue
        primals = {x.node.primal for x in callee.walk() if x.node and x.kind != "accumulation"}
        marks = [*callee.needs(), *primals - {None}]
        votes = Counter(
            x for m in marks for x in candidates[callee.name, m][::-1] if x not in taken
        )
        if votes:
            taken.add(forward := votes.most_common(1)[0][0])
            callee.forward = forward
    for callee in function.calls():
        pair_adjoints(callee)
        if callee.forward:
            _hand_over(callee.forward, callee)


def _offered(function: Function) -> set[object]:
    """The values that a call has at hand, and the ids of its nodes."""
    statements = list(function.walk())
    nodes = {x.node.id for x in statements if x.node}
    return {symbol for x in statements for symbol in x.operands + x.targets} | nodes


def _hand_over(forward: Function, adjoint: Function) -> None:
    at_hand = _offered(forward)
    values = [symbol for symbol in adjoint.needs() if symbol in at_hand]
    if not values:
        return
    saved = Symbol(f"{forward.name.rpartition('.')[2]}_saved", is_saved=True)
    slots = [f"_{index}" for index in range(len(values))]
    template = tuple_of(slots) if len(values) > 1 else "_0"
    forward.statements.append(Statement(template, values, [saved], kind="pack"))
    copies = {x: Symbol(x.hint, x.aval, copy_of=x, is_saved=x.is_saved) for x in values}
    for statement in adjoint.walk():
        statement.operands = [copies.get(x, x) for x in statement.operands]
    adjoint.statements.insert(0, Statement("_0", [saved], list(copies.values()), kind="unpack"))


def connect(function: Function, needed: set[Symbol]) -> None:
    """Gives the calls under `function` their parameters and results. Its caller reads `needed`."""
    live = set(needed)
    for statement in reversed(function.statements):
        if statement.kind == "call":
            (callee,) = statement.functions
            made = [symbol for x in callee.walk() for symbol in x.targets]
            results = [x for x in made if x in live]
            if callee.returns and (callee.is_users or all(x.is_saved for x in results)):
                # A gradient may not need the value, but the user's function returns it.
                results = [*callee.returns, *(x for x in results if x not in callee.returns)]
            connect(callee, set(results))
            callee.results = sorted(results, key=lambda symbol: symbol.is_saved)
            callee.parameters = _by_container(callee.needs())
            statement.operands, statement.targets = callee.parameters, callee.results
            statement.has_effects = any(x.has_effects for x in callee.walk())
        live.update(x for operand in statement.operands for x in operand.lineage())


def _by_container(symbols: Iterable[Symbol]) -> list[Symbol]:
    """Parts of one argument are passed together, as the smallest container that has them all."""
    lineages: dict[Symbol, list[list[Symbol]]] = defaultdict(list)
    for symbol in symbols:
        lineage = list(symbol.lineage())[::-1]
        lineages[lineage[0]].append(lineage)
    containers = []
    for group in lineages.values():
        shared = [level[0] for level in zip(*group, strict=False) if len(set(level)) == 1][-1]
        # A model whose arrays are all in one attribute is passed as the model.
        while (
            len(group) > 1
            and shared.parent
            and shared.step[0] == "."
            and len(shared.parent.parts) == 1
        ):
            shared = shared.parent
        containers.append(shared)
    return containers
