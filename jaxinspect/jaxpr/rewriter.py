"""Copies a jaxpr with some of its equations or constants replaced, at any depth.

Nothing is traced, so each equation keeps its variables, its traceback and its name stack.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from .bodies import bodies_of, params_with_bodies
from .jaxprs import Equation, Jaxpr, consts_of, open_jaxpr, replace_jaxpr


class Rewriter:
    """A subclass overrides `equation`, `constant` or `keeps_effect`, and is called on a jaxpr.

    Whatever does not change stays the same object, so that it is still in JAX's caches.
    """

    def __init__(self) -> None:
        self._copies = WeakKeyDictionary[Jaxpr, Jaxpr | None]()

    def __call__(self, jaxpr: Jaxpr) -> Jaxpr:
        """The copy. It is made once, however often the jaxpr is used."""
        if jaxpr not in self._copies:
            copy = self.rewrite(jaxpr)
            self._copies[jaxpr] = None if copy is jaxpr else copy  # A value must not hold its key.
        return self._copies[jaxpr] or jaxpr

    def equation(self, eqn: Equation) -> Sequence[Equation]:
        """The equations that replace one. They must define its results."""
        return [self.descend(eqn)]

    def constant(self, value: Any) -> Any:
        """What replaces a captured array."""
        return value

    def keeps_effect(self, effect: Any) -> bool:
        """False for an effect that the replacements no longer have."""
        return True

    def rewrite(self, jaxpr: Jaxpr) -> Jaxpr:
        inner, consts = open_jaxpr(jaxpr), consts_of(jaxpr)
        eqns = [new for eqn in inner.eqns for new in self.equation(eqn)]
        # JAX can leave an effect on a branch that has no equation with it.
        effects = self._effects_kept(inner.effects)
        if not _are_identical(eqns, inner.eqns) or len(effects) < len(inner.effects):
            jaxpr = replace_jaxpr(jaxpr, eqns=eqns, effects=effects)
        replaced = [*map(self.constant, consts)]
        return jaxpr if _are_identical(replaced, consts) else jaxpr.replace(consts=replaced)

    def descend(self, eqn: Equation) -> Equation:
        """The equation with its bodies rewritten."""
        bodies = [body for _, body in bodies_of(eqn)]
        copies = [*map(self, bodies)]
        if _are_identical(copies, bodies):
            return eqn
        params = params_with_bodies(eqn, copies)
        return eqn.replace(params=params, effects=self._effects_kept(eqn.effects))

    def _effects_kept(self, effects: Any) -> frozenset[Any]:
        return frozenset(filter(self.keeps_effect, effects))


def _are_identical(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


class _MapConstants(Rewriter):
    def __init__(self, change: Callable[[Any], Any]) -> None:
        super().__init__()
        self._change = change

    def constant(self, value: Any) -> Any:
        return self._change(value)


def with_constants(jaxpr: Jaxpr, change: Callable[[Any], Any]) -> Jaxpr:
    """The jaxpr with `change` applied to each captured array, in nested jaxprs too."""
    return _MapConstants(change)(jaxpr)
