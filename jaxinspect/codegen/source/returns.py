"""Works out which values a function of the user's returned, and in what order.

A jaxpr does not say. So the values that are read after a call are matched with its `return`
statement. A function for which that fails must not be printed under the user's name.
"""

import ast
from collections import defaultdict
from collections.abc import Sequence

from .ir import Function, Statement, Symbol
from .syntax import Syntax, is_within

_CONTAINERS = ast.Dict | ast.DictComp | ast.List | ast.ListComp | ast.Tuple


def find_returns(scope: Function, syntax: Syntax, traced: str | None = None) -> None:
    """Sets `returns` on `scope` and the calls under it. `traced` names the program's function."""
    finder = _Finder(scope, syntax)
    for callee in scope.calls():
        finder.visit(callee)
        is_whole = callee.name.rpartition(".")[2] == traced and len(list(scope.calls())) == 1
        if is_whole and scope.results[0] in finder.made_in(callee):
            callee.returns = list(scope.results)
    scope.returns = finder.returns_of(scope)


def _is_primal(statement: Statement) -> bool:
    """Whether the user's function itself does this, as opposed to its derivative."""
    if statement.is_backward or statement.is_residual or statement.is_recomputed:
        return False
    return not (statement.targets and all(x.prefix or x.is_saved for x in statement.targets))


class _Finder:
    def __init__(self, scope: Function, syntax: Syntax) -> None:
        self._syntax, self._results = syntax, set(scope.results)
        self._readers: dict[Symbol, list[Statement]] = defaultdict(list)
        self._with_gradient: set[Symbol] = set()
        self._residuals: set[Symbol] = set()
        """What only a derivative reads. Not all of the work for those is marked as such."""
        derived = {x for each in scope.walk() if not _is_primal(each) for x in each.operands}
        for statement in reversed(list(filter(_is_primal, scope.walk()))):
            unread = [x for x in statement.targets if not (self._readers[x] or x in self._results)]
            self._residuals.update(x for x in unread if x in derived and not x.is_primal)
            if statement.targets and self._residuals.issuperset(statement.targets):
                derived.update(statement.operands)
                continue
            for operand in statement.operands:
                self._readers[operand].append(statement)
            outputs = statement.node.outputs if statement.node else ()
            pairs = zip(statement.targets, outputs, strict=False)
            self._with_gradient.update(x for x, value in pairs if value.has_gradient)

    def visit(self, function: Function) -> None:
        for callee in function.calls():
            self.visit(callee)
        function.returns = self.returns_of(function)

    def made_in(self, function: Function) -> dict[Symbol, Statement]:
        """Each value of the user's own computation, with the statement or call that makes it."""
        return {
            symbol: statement
            for statement in function.statements
            for inner in (
                statement.functions[0].walk() if statement.kind == "call" else [statement]
            )
            if _is_primal(inner)
            for symbol in inner.targets
            if not (symbol.prefix or symbol.is_saved or symbol in inner.stacked.values())
            if symbol not in self._residuals
        }

    def returns_of(self, function: Function) -> list[Symbol] | None:
        if function.is_backward:
            return None
        made, inside = self.made_in(function), set(function.walk())
        leaving = [x for x in made if x in self._results or not inside.issuperset(self._readers[x])]
        unread = [x for x in reversed(made) if not self._readers[x] and x not in self._results]
        seeded = [x for x in reversed(made) if self._is_seeded(x)]
        if any(made[x].kind == "pack" for x in leaving):
            return None
        statements = self._syntax.returned(function.code, [x.site for x in function.statements])
        if statements is None:  # A library's function, or one whose source is not at hand.
            is_clear = len(leaving or seeded) == 1 and not (
                function.is_users and {*unread} - {*seeded}
            )
            return leaving or seeded if is_clear else None
        for value in statements:
            parts = value.elts if isinstance(value, ast.Tuple) and len(value.elts) > 1 else [value]
            found = [self._value_of(x, made, [*leaving, *seeded, *unread]) for x in parts]
            if None not in found and set(found) >= set(leaving) and len(set(found)) == len(found):
                return [x for x in found if x]
        return None

    def _is_seeded(self, symbol: Symbol) -> bool:
        """Whether a gradient starts at this value, as at a loss that nothing else reads."""
        later = (x for reader in self._readers[symbol] for x in reader.targets)
        return symbol in self._with_gradient and self._with_gradient.isdisjoint(later)

    def _value_of(
        self, expression: ast.expr, made: dict[Symbol, Statement], likeliest: Sequence[Symbol]
    ) -> Symbol | None:
        if isinstance(expression, _CONTAINERS):
            return None
        for symbol in (*likeliest, *reversed(made)):
            maker = made[symbol]
            if maker.site is None:
                continue
            if isinstance(expression, ast.Name):
                names = self._syntax.targets(maker.site)
                if expression.id.strip("_") not in names:
                    continue
                place = names.index(expression.id.strip("_")), len(names)
            elif is_within(maker.site, expression):
                if isinstance(expression, ast.Subscript) and symbol in likeliest:
                    return symbol
                place = 0, 1
            else:
                continue
            results = self._results_of(maker, made)
            return results[place[0]] if len(results) == place[1] else None
        return None

    def _results_of(self, maker: Statement, made: dict[Symbol, Statement]) -> list[Symbol]:
        if maker.kind == "call":
            return maker.functions[0].returns or []
        return [x for x in maker.targets if x in made]
