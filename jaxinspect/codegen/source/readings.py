"""Lines up the statements of one of the user's expressions with the variables in its source."""

from .ir import RETURNED, Function, Statement, Symbol
from .syntax import Syntax

_MAX_RUN = 50


def operand_names(run: list[Statement], function: Function, syntax: Syntax) -> dict[Symbol, str]:
    """Parameters, named after the variables that stand in their places in the expression."""
    site = run[0].site
    plain = [x for x in run if x.kind == "expression" and not any(y.prefix for y in x.targets)]
    if not (site and site.code is function.code and 0 < len(plain) <= _MAX_RUN):
        return {}
    makers = {x: statement for statement in plain for x in statement.targets}

    def sources(statement: Statement, seen: set[Symbol]) -> list[Symbol]:
        found = []
        for operand in statement.operands:
            if operand not in seen:
                seen.add(operand)
                found += sources(makers[operand], seen) if operand in makers else [operand]
        return found

    names, symbols = syntax.operands(site), max((sources(x, set()) for x in plain), key=len)
    if len(names) != len(symbols) and not (len(symbols) == 1 == len(set(names))):
        return {}
    pairs = zip(symbols, names, strict=False)
    return {symbol: name for symbol, name in pairs if name and symbol in function.parameters}


def assigned_names(run: list[Statement], read: set[Symbol], syntax: Syntax) -> dict[Symbol, str]:
    """The expression's results, and their tangents. Later code of the user's reads `read`."""
    first = run[0]
    names = syntax.targets(first.site) if first.site and not first.is_backward else []
    if not names:
        return {}
    items = {x for statement in run for x in statement.stacked.values()}
    made = [x for s in run if not s.is_residual for x in s.targets if x not in items]
    values = [x for x in made if not (x.prefix or x.is_saved)]
    if first.kind == "call":
        returned = [x for x in values if first.functions[0].names.get(x) == RETURNED]
        values = returned if len(returned) == len(names) else values
    # Work that is done again has only what the backward pass needs, so nothing is last by right.
    results = [x for x in values if x in read] or ([] if first.is_recomputed else values[-1:])
    if len(run) > 1 and len(names) == 1 and not first.is_recomputed:
        # What is only saved can be read or made later than the result, but has no adjoint.
        results = [x for x in values if x.is_primal][-1:] or results
    if len(run) == 1 or len(names) == 1:
        results = results[: len(names)]  # A forward pass returns what it saves after the rest.
    found = dict(zip(results, names, strict=True)) if len(results) == len(names) else {}
    tangents = [x for x in made if x.prefix == "d"][-len(names) :]
    if len(tangents) == len(names):
        found |= {x: name and f"d{name}" for x, name in zip(tangents, names, strict=True)}
    return {symbol: name for symbol, name in found.items() if name}
