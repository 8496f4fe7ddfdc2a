"""A while loop that ends at its cap, with its own test unmet."""

from collections.abc import Callable, Iterator, Sequence
from enum import Flag, auto
from functools import partial, reduce
from operator import or_
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..execute.taps import Tap, Taps
from ..jaxpr import jaxprs, side_effects
from ..jaxpr.bodies import LoopLayout, bodies_of
from ..jaxpr.dataflow import ForwardAnalysis, backward_slice
from ..jaxpr.interpreter import WithAux, interpret
from ..jaxpr.jaxprs import Equation, Jaxpr, Literal, open_jaxpr
from ..jaxpr.paths import EqnPath
from ..model import Finding
from ..model.primitives import PLAIN_CALLS, Link
from ..model.progress import Progress
from ..pysource.frames import Owner, owner_of
from ..recorder.entries import RunEntry
from ..runtime.arrays import is_inexact
from .check import Check, Outcome
from .locations import EqnFrames, node_at
from .sentences import joined
from .shard_taps import ShardTaps, apply_on_shard, shard_maps_along

_Apply = Callable[[Equation, list[Any]], list[Any]]


class _Role(Flag):
    """What a value is to the loop. The last two are tests, named by when they hold."""

    CARRIED = auto()
    COMPUTED = auto()
    """From what is carried, so it changes with the steps."""
    UNMET = auto()
    """An error is above its tolerance, or a time is short of its end."""
    MET = auto()


class _Tests(ForwardAnalysis[_Role]):
    """Tells a test of convergence or progress from others, such as one for escape or a token."""

    bottom = _Role(0)

    def join(self, facts: Sequence[_Role]) -> _Role:
        joined = self.bottom
        for fact in facts:
            joined |= fact
        return joined

    def enter(self, op: str, links: Sequence[Link[Any]], operands: Sequence[_Role]) -> list[_Role]:
        if op != "while":
            return super().enter(op, links, operands)
        # An inner loop's own test would mix into each flag that it returns, and hide its sense.
        return [x | _Role.COMPUTED for x in super().enter(op, links[-1:], operands)]

    def transfer(self, eqn: Equation, operands: Sequence[_Role]) -> Sequence[_Role]:
        op, role = eqn.primitive.name, self.join(operands)
        tests = role & (_Role.UNMET | _Role.MET)
        if op in ("gt", "ge", "lt", "le") and is_inexact(eqn.invars[0].aval.dtype):
            tests = _comparison(eqn, operands)
        elif op == "not" and tests:
            tests ^= (_Role.UNMET | _Role.MET) if len(tests) == 1 else self.bottom
        elif op == "convert_element_type" and is_inexact(eqn.outvars[0].aval.dtype):
            return [role & ~tests]
        return [
            _Role.COMPUTED | (tests if var.aval.dtype == bool else self.bottom)
            for var in eqn.outvars
        ]


def _comparison(eqn: Equation, operands: Sequence[_Role]) -> _Role:
    if all(operands) or not any(operands):
        return _Role(0)
    moving = int(bool(operands[1]))
    bound = eqn.invars[1 - moving]
    if type(bound) is Literal and not np.all(bound.val > 0):  # A sign, and no tolerance.
        return _Role(0)
    is_above = (eqn.primitive.name in ("gt", "ge")) != moving
    if operands[moving] is _Role.CARRIED:  # An error or a time, whichever the loop waits for.
        return _Role.UNMET | _Role.MET
    return _Role.UNMET if is_above else _Role.MET


def _counters(loop: Any) -> list[int]:
    """The positions in the carry of the integers that change by themselves."""
    body = open_jaxpr(loop.params["body_jaxpr"])
    carry = body.invars[len(body.invars) - len(body.outvars) :]
    return [
        position
        for position, (old, new) in enumerate(zip(carry, body.outvars, strict=True))
        if jnp.issubdtype(old.aval.dtype, jnp.integer) and new is not old
        if {*backward_slice(body.eqns, [new], looks_inside=True).inputs} & {*carry} == {old}
    ]


def _may_give_up(loop: Any) -> bool:
    """Whether this is a while loop that tests both a counter and its progress."""
    if loop.primitive.name != "while":
        return False
    test, body = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    if owner_of(jaxprs.function_of(test)[1] or __file__) is Owner.JAX:
        return False
    analysis, count = _Tests(), len(open_jaxpr(body).outvars)
    counters = _counters(loop)  # A test of these alone, such as `2.0**-depth > tol`, only counts.
    carry = [analysis.bottom if n in counters else _Role.CARRIED for n in range(count)]
    flags = analysis.run(body, [analysis.bottom] * loop.params["body_nconsts"] + carry)
    carry = [x | (flag & (_Role.UNMET | _Role.MET)) for x, flag in zip(carry, flags, strict=True)]
    [role] = analysis.run(test, [analysis.bottom] * loop.params["cond_nconsts"] + carry)
    if _Role.UNMET not in role:
        return False
    inner = open_jaxpr(test)
    tested = backward_slice(inner.eqns, inner.outvars, looks_inside=True).inputs
    return any(inner.invars[n - count] in tested for n in counters)


class _Source(Flag):
    """The parts of the carry that a value of the loop's test comes from."""

    COUNTER = auto()
    STATE = auto()


def _without_counting(
    test: Jaxpr, inputs: Sequence[Any], sources: Sequence[_Source], apply: _Apply
) -> tuple[list[Any], list[_Source]]:
    """Evaluate a test without its clauses about the counters alone.

    Not all are caps: `(step == 0) | (error > tolerance)` holds at step 0 whatever the error.
    """
    known: dict[Any, _Source] = dict(zip(open_jaxpr(test).invars, sources, strict=True))

    def source_of(atom: Any) -> _Source:
        return _Source(0) if type(atom) is Literal else known.get(atom, _Source(0))

    def rule(_position: int, eqn: Equation, operands: list[Any]) -> WithAux:
        given = [*map(source_of, eqn.invars)]
        made = [reduce(or_, given, _Source(0))] * len(eqn.outvars)
        is_junction = eqn.primitive.name in ("and", "or") and eqn.outvars[0].aval.dtype == bool
        if eqn.primitive.name in PLAIN_CALLS:
            results, made = _without_counting(bodies_of(eqn)[0][1], operands, given, apply)
        elif is_junction and _Source.COUNTER in given and _Source.STATE in made[0]:
            other = operands[1 - given.index(_Source.COUNTER)]
            results = [jnp.broadcast_to(other, eqn.outvars[0].aval.shape)]
        else:
            results = apply(eqn, operands)
        known.update(zip(eqn.outvars, made, strict=True))
        return results, {}

    return interpret(test, inputs, rule)[0], [*map(source_of, open_jaxpr(test).outvars)]


def _gave_up(loop: Equation, apply: _Apply, _numpy: Any, *operands: Any) -> Any:
    """Run the loop, and give how far a counter got if only that ended it, and else 0."""
    layout, counters = LoopLayout.of(loop), _counters(loop)
    assert layout.test
    test_consts, _, first, _ = layout.split(operands)
    last = apply(loop, [*operands])
    rewound = [first[n] if n in counters else x for n, x in enumerate(last)]
    sources = [_Source(0)] * len(test_consts)
    sources += [_Source.COUNTER if n in counters else _Source.STATE for n in range(len(last))]
    test = side_effects.strip_effects(layout.test)
    [goes_on], _ = _without_counting(test, [*test_consts, *rewound], sources, apply)
    steps = jnp.stack([jnp.abs(last[n] - first[n]).max().astype(int) for n in counters]).max()
    return jnp.where(jnp.any(goes_on), steps, 0).reshape(1, 1)  # `ShardTaps` reads tables.


class LoopCaps(Check):
    kind = "divergence"

    def diagnose(self, progress: Progress) -> Iterator[Outcome]:
        if any(x.errors for x in self.log.callbacks):  # A solver that threw is reported as that.
            return
        verdicts: dict[tuple[int, int], bool] = {}

        def is_wanted(eqn: Any) -> bool:
            if eqn.primitive.name != "while":
                return False
            key = id(eqn.params["cond_jaxpr"]), id(eqn.params["body_jaxpr"])
            if key not in verdicts:
                verdicts[key] = _may_give_up(eqn)
            return verdicts[key]

        taps = ShardTaps(is_wanted, may_compile=True)
        yield from self.with_coverage("loops", taps, self._search(taps, progress))
        yield from self.unread_note("loops", taps)

    def _search(self, taps: Taps, progress: Progress) -> list[Finding]:
        found = []
        chosen: dict[int, list[Tap]] = {}
        entries = self.runs.steps.kept
        for number, entry in enumerate(entries):
            progress("Checking how loops ended", number / len(entries))
            for operation in entry.operations:
                if id(operation.params) not in chosen:
                    chosen[id(operation.params)] = [*map(_tap, taps.eqn_paths(operation))]
                for tap, tables, ran in taps.read(
                    operation, chosen[id(operation.params)], entry.context
                ):
                    steps = np.reshape(tables, np.shape(ran))
                    if (capped := steps[(steps > 0) & ran]).size:
                        found.append(self._finding(entry, tap.eqn_path, capped))
        return found

    def _finding(self, entry: RunEntry, path: EqnPath, steps: np.ndarray) -> Finding:
        frames = EqnFrames.along(path, self.sites)
        at = frames.location or entry.location
        if frames.library or not frames.user:
            title = "A solver ran out of steps"
            message = joined(
                f"The solver gave up after {int(steps[0]):,} steps, its limit, and its result is "
                "not a solution.",
                "Either the limit is too low, or its steps are too small, as they are where a "
                "problem is stiff or has no solution.",
            )
            remedy = (
                "Raise `max_steps`, loosen the tolerances, or use a solver that suits the problem: "
                "an implicit one if it is stiff."
            )
        else:
            title = "A loop ended at its cap"
            message = (
                f"This while loop ended after {int(steps[0]):,} steps only because its counter "
                "reached the cap. Its own test was still unmet, so the result has not converged."
            )
            remedy = (
                "Raise the cap, start nearer the solution, or loosen the tolerance: float32 "
                "cannot meet one far below 1e-7 of the value."
            )
        finding = Finding(self.kind, "warning", at, title, message, remedy, trace=entry.trace)
        finding.cause, finding.count = "loop-cap", steps.size
        finding.node = node_at(entry.trace, at, "while")
        finding.step = entry.number if entry.trace else None
        return finding


def _tap(path: EqnPath) -> Tap:
    loop = path[-1].eqn
    apply: _Apply = apply_on_shard if shard_maps_along(path) else side_effects.apply_without_effects
    return Tap(path, range(len(loop.invars)), partial(_gave_up, loop, apply))
