"""Recognises two equal draws that are used with opposite signs, as in `x + e` and `x - e`.

That is antithetic sampling, or a perturbation that is drawn again to be taken back.

The operations around the draws are evaluated symbolically, so that equal expressions get equal
numbers. Each draw is followed through scalings and reshapes to whatever takes it.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ...jaxpr import jaxprs
from ...jaxpr.bodies import Application, links_in
from ...jaxpr.interpreter import WithAux, interpret
from ...model.primitives import CALLS, LOOPS
from ...recorder.entries import SMALL_BYTES, is_deleted, strong
from ...runtime.arrays import identity_of
from .dataflow import OperationLog
from .uses import KeyUse, is_key_like, is_random

Pairing = Literal["mirrored", "negated", "undone", "continued"]
"""With opposite signs, the two go into one expression or each into its own; the second takes back
a perturbation that has been evaluated; or it is only added to the same running sum."""
_MOST_DRAWS = 4
"""Of one direction in a step with no gradient: forward, backward, back again, and the update."""
_LATER_OPERATIONS = 64
_ODD = {
    "neg", "mul", "div", "dot_general", "broadcast_in_dim", "reshape", "squeeze", "transpose",
    "convert_element_type", "copy", "pvary", "stop_gradient", "cumsum", "reduce_sum",
}  # fmt: skip
"""Negating one operand negates the result."""
_Place = tuple[int, ...]
"""The number of an operation, then the position of an equation at each depth."""


class _Term(NamedTuple):
    expression: int
    sign: int = 1
    side: int | None = None
    """For a multiple of a draw, or a key that leads to one, which of the two uses it comes from."""
    is_key: bool = False


class _Sink(NamedTuple):
    """A multiple of a draw, and what takes it."""

    noise: int
    sign: int
    context: Hashable
    is_sum: bool = False


class Pairings:
    """Judges the repeats of a recording. Give it them in order."""

    def __init__(self, history: OperationLog) -> None:
        self._history = history
        self._known: dict[Hashable, Pairing] = {}
        self._draws: dict[KeyUse, int] = {}
        """For a deliberate repeat, how many of its key's draws are spent."""

    def of(self, first: KeyUse, second: KeyUse) -> Literal["deliberate", "negated"] | None:
        lines, spent = (*first.lines, *second.lines), self._draws.get(first, 1)
        if spent >= _MOST_DRAWS:
            return None
        pairing = self._known.get(lines) or _pairing_of(first, second, self._history)
        if pairing is None or pairing == "negated":
            return pairing
        if (pairing == "continued" and spent == 1) or (pairing == "mirrored" and spent > 1):
            return None
        if first.lines != second.lines:  # Two paths have the same start only at their first step.
            self._known[lines] = pairing
        self._draws[second] = spent + 1 if pairing == "undone" else _MOST_DRAWS
        return "deliberate"


def _pairing_of(first: KeyUse, second: KeyUse, history: OperationLog) -> Pairing | None:
    is_alike = (first.action, first.shape) == (second.action, second.shape)
    if not is_alike or _place_of(first) == _place_of(second):
        return None
    if first.number == second.number and first.steps != second.steps:
        return None
    evaluator = _Evaluator(first, second)
    ours, theirs = evaluator.sinks_in(history)
    if any(x._replace(sign=-x.sign) in theirs for x in ours):
        return "mirrored"
    if evaluator.sequel:
        return evaluator.sequel
    # Adding noise to one array and subtracting it from another is as likely an accident.
    own, other = ({(x.noise, x.sign) for x in side if not x.is_sum} for side in (ours, theirs))
    return "negated" if any((noise, -sign) in other for noise, sign in own) else None


def _place_of(use: KeyUse) -> _Place:
    return use.number, *(x.position for x in use.eqn_path[1:])


class _Evaluator:
    def __init__(self, first: KeyUse, second: KeyUse) -> None:
        self._uses = first, second
        self._sides = {_place_of(x): side for side, x in enumerate(self._uses)}
        self._numbers: dict[Hashable, int] = {}
        self._sinks: tuple[set[_Sink], set[_Sink]] = set(), set()
        self._untaken: set[_Term] = set()
        self._perturbed: dict[int, int] = {}
        """For each sum of an array and the first draw, the draw's sign."""
        self._evaluated: set[int] = set()
        """Those of them that something else has read."""
        self.sequel: Pairing | None = None
        """What the second draw does to one of them, if anything."""
        self._uniform: set[int] = set()
        """The draws between 0 and 1, whose mirror image is `1 - u`."""

    def sinks_in(self, history: OperationLog) -> tuple[set[_Sink], set[_Sink]]:
        start, last = (x.number for x in self._uses)
        known: dict[int, _Term] = {}
        for number, (_, operation) in enumerate(history[start : last + _LATER_OPERATIONS], start):
            args = [*map(strong, operation.args)]
            if number not in (start, last) and known.keys().isdisjoint(map(identity_of, args)):
                continue
            operands = [known.get(identity_of(x)) or self._given(x) for x in args]
            results = [*map(strong, operation.results)]
            terms = self._apply(operation, operands, results, (number,))
            pairs = zip(results, terms, strict=False)
            for array, term in pairs:
                is_followed = term.side is not None or term.expression in self._perturbed
                if is_followed and array is not None:
                    known[identity_of(array)] = term
        for term in self._untaken:
            self._sinks[term.side or 0].add(_Sink(term.expression, term.sign, None))
        return self._sinks

    def _number(self, *expression: Hashable) -> int:
        return self._numbers.setdefault(expression, len(self._numbers))

    def _given(self, array: Any) -> _Term:
        """Small arrays are known by their values, since a program may compute one twice."""
        if array is None:
            return _Term(self._number(object()))
        if is_key_like(array):  # Only the two uses matter, and their keys are equal.
            return _Term(self._number("key"), is_key=True)
        is_small = getattr(array, "nbytes", 0) <= SMALL_BYTES and not is_deleted(array)
        if not (is_small and getattr(array, "is_fully_addressable", True)):
            return _Term(self._number("array", identity_of(array)))
        try:
            values = np.asarray(array).astype(complex)
        except (TypeError, ValueError):  # A shape, a reference or a token.
            return _Term(self._number("array", identity_of(array)))
        sign = -1 if values.real[values.real != 0][:1].sum() < 0 else 1
        return _Term(self._number(values.shape, (sign * values + 0).tobytes()), sign)

    def _body(self, closed: Any, inputs: Sequence[_Term], place: _Place) -> list[_Term]:
        def terms(values: Sequence[Any]) -> list[_Term]:
            return [x if isinstance(x, _Term) else self._given(x) for x in values]

        def rule(position: int, eqn: jaxprs.Equation, operands: list[Any]) -> WithAux:
            types = [x.aval for x in eqn.outvars]
            return self._apply(eqn, terms(operands), types, (*place, position)), {}

        every = range(len(jaxprs.open_jaxpr(closed).eqns))  # So that what is unknown reads as None.
        return terms(interpret(closed, inputs, rule, only=every)[0])

    def _apply(
        self, eqn: Application, operands: list[_Term], results: Sequence[Any], place: _Place
    ) -> list[_Term]:
        name = eqn.primitive.name
        key_side = next((x.side for x in operands if x.is_key and x.side is not None), None)
        if (side := self._sides.get(place, key_side)) is not None and is_random(eqn):
            terms = self._opaque(eqn, operands, results)
            if self._uses[side].action == "uniform":
                self._uniform.update(x.expression for x in terms)
            return [self._made(x._replace(side=side)) for x in terms]
        if name in CALLS | LOOPS | {"shard_map"} and not is_random(eqn):
            # A loop is judged by its first step, at which two paths have the same start.
            link = links_in(name, eqn.params, len(operands))[-1]
            return self._body(link.body, link.inputs(operands, self._given(None)), place)
        noises = [x for x in operands if x.side is not None and not x.is_key]
        self._untaken.difference_update(noises)
        if not (noises and name in ("add", "sub")):
            self._evaluated.update(self._perturbed.keys() & {x.expression for x in operands})
        if name in _ODD and len(noises) < 2 and key_side is None:
            return [self._scaled(eqn, operands, noises)]
        if name in ("add", "sub") and len(noises) == 1:
            (noise,), base = noises, next(x for x in operands if x not in noises)
            if (
                name == "sub"
                and operands == [self._given(1), noise]
                and noise.expression in self._uniform
            ):
                return [self._made(noise._replace(sign=-noise.sign))]
            sign = -1 if name == "sub" and noise == operands[1] else 1
            base_sign = -base.sign if name == "sub" and sign > 0 else base.sign
            sink = _Sink(noise.expression, sign * noise.sign, (base.expression, base_sign), True)
            self._sinks[noise.side or 0].add(sink)
            if noise.side == 0:
                self._perturbed[self._opaque(eqn, operands, results)[0].expression] = sink.sign
            elif base.expression in self._perturbed and base_sign > 0:
                is_back = self._perturbed[base.expression] != sink.sign
                is_undone = is_back and base.expression in self._evaluated
                self.sequel = "undone" if is_undone else self.sequel or "continued"
        elif name not in ("add", "sub"):
            context = name, *(x for x in operands if x not in noises)
            for noise in noises:
                self._sinks[noise.side or 0].add(_Sink(noise.expression, noise.sign, context))
        terms = self._opaque(eqn, operands, results)
        return [x._replace(side=key_side) if x.is_key else x for x in terms]

    def _scaled(self, eqn: Application, operands: list[_Term], noises: list[_Term]) -> _Term:
        name, side = eqn.primitive.name, noises[0].side if noises else None
        sign = int(np.prod([x.sign for x in operands])) * (-1 if name == "neg" else 1)
        factors = [x.expression for x in operands]
        if name == "mul":  # So that `sign * e` is `e`, whether or not the sign is written.
            factors = sorted(x for x in factors if x != self._given(1).expression) or factors[:1]
        if len(factors) == 1 and name in ("neg", "mul", "convert_element_type", "copy", "pvary"):
            return self._made(_Term(factors[0], sign, side, operands[0].is_key))
        expression = self._number(name, _settings_of(eqn), *factors)
        return self._made(_Term(expression, sign, side, operands[0].is_key))

    def _opaque(
        self, eqn: Application, operands: list[_Term], results: Sequence[Any]
    ) -> list[_Term]:
        call = eqn.primitive.name, _settings_of(eqn), *(x[:2] for x in operands)
        return [_Term(self._number(call, n), is_key=is_key_like(x)) for n, x in enumerate(results)]

    def _made(self, term: _Term) -> _Term:
        if term.side is not None and not term.is_key:
            self._untaken.add(term)
        return term


def _settings_of(eqn: Application) -> Hashable:
    """The parameters that say which elements an equation takes, or which function it calls."""
    return tuple(x for x in eqn.params.values() if _is_plain(x))


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | str)
