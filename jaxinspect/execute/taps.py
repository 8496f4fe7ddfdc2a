"""Reads chosen operands of every operation that a recording kept, wherever they are nested.

A loose operation's are at hand. Those inside a jaxpr come from one compiled program, cut down to
what they depend on, which serves every call of that jaxpr.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..hooks import tags
from ..hooks.replaying import replaying
from ..jaxpr import building, jaxprs, side_effects
from ..jaxpr.bodies import bodies_of
from ..jaxpr.dataflow import backward_slice
from ..jaxpr.interpreter import WithAux, interpret, rebuild_control_flow, zeros_like_results
from ..jaxpr.jaxprs import Equation, Jaxpr, Var
from ..jaxpr.paths import EqnPath, eqn_paths_to
from ..model.primitives import LOOPS
from ..recorder.entries import RecordedOperation, SharedOperation, is_deleted, nbytes, strong
from ..runtime.settings import RunContext
from . import allowance

_OUTER_ROWS, _INNER_ROWS, _MORE_ROWS = 256, 8, 16
"""How many steps of a while loop are read at first, and the factor by which that grows."""
_MOST_BYTES = 32 * 2**20
"""The limit on the readings of one call."""
_MOST_PROGRAMS = 48
_SECONDS = 2.0
"""After running for so long, one program leaves the remaining calls unread."""


class Tap(NamedTuple):
    """A request to read some operands of one equation, each time that it runs."""

    eqn_path: EqnPath
    operands: Sequence[int]
    """The positions of the operands that it reads."""
    read: Callable[..., Any]
    """Takes `numpy` or `jax.numpy`, then those operands. Gives one array."""


_NumberedTaps = Sequence[tuple[int, Tap]]
"""A tap's auxiliary output, under its number, is its array and whether it ran."""


class _TapInterpreter:
    """Evaluates a jaxpr under a trace, with the readings of taps as auxiliary outputs."""

    def __init__(self, unknown: Any, rows: Mapping[int, int]) -> None:
        """`rows` has, by the `id` of each while loop, how many of its steps to keep.

        Callbacks' results are made from the scalar `unknown`, so that dead code elimination shows
        which readings depend on a callback.
        """
        self._unknown, self._rows = unknown, rows

    def body(
        self, closed: Jaxpr, inputs: Sequence[Any], taps: _NumberedTaps, has_results: bool = True
    ) -> WithAux:
        """Evaluate only what the taps need, and with `has_results`, what the outputs need."""
        jaxpr = jaxprs.open_jaxpr(closed)
        by_position = defaultdict(list)
        wanted = [*jaxpr.outvars] if has_results else []
        for number, tap in taps:
            first = tap.eqn_path[0]
            by_position[first.position].append((number, tap))
            invars = jaxpr.eqns[first.position].invars
            wanted += invars if len(tap.eqn_path) > 1 else [invars[x] for x in tap.operands]
        needed = set(backward_slice(jaxpr.eqns, wanted).positions)

        def rule(position: int, eqn: Equation, operands: list[Any]) -> WithAux:
            # `out_sharding=` makes explicit mesh axes automatic for the equations beneath it.
            with eqn.ctx.manager:
                return evaluate(position, eqn, operands)

        def evaluate(position: int, eqn: Equation, operands: list[Any]) -> WithAux:
            here = by_position.get(position, [])
            if here and len(here[0][1].eqn_path) > 1:
                return self._enter(eqn, operands, here, position in needed)
            aux = {
                number: (tap.read(jnp, *[operands[x] for x in tap.operands]), jnp.array(True))
                for number, tap in here
            }
            return self._apply(eqn, operands) if position in needed else [], aux

        results, aux = interpret(closed, inputs, rule, only=needed.union(by_position))
        return results if has_results else [], aux

    def _apply(self, eqn: Equation, operands: list[Any]) -> list[Any]:
        if not side_effects.obstacle_of(eqn):
            return side_effects.apply_without_effects(eqn, operands)
        return [jax.lax.select(self._unknown, x, x) for x in zeros_like_results(eqn)]

    def _enter(
        self, eqn: Equation, operands: list[Any], taps: _NumberedTaps, has_results: bool
    ) -> WithAux:
        has_results |= eqn.primitive.name in LOOPS

        def evaluate_body(index: int, body: Jaxpr, inputs: Sequence[Any]) -> WithAux:
            inside = [
                (n, x._replace(eqn_path=x.eqn_path[1:]))
                for n, x in taps
                if x.eqn_path[0].body == index
            ]
            return self.body(body, inputs, inside, has_results)

        return rebuild_control_flow(eqn, evaluate_body, operands, self._rows.get(id(eqn)))


class Unread(Enum):
    """Why an operand could not be read. The value completes "... were not checked, because"."""

    MANY_PROGRAMS = f"they are in programs after the first {_MOST_PROGRAMS}"
    SLOW_CALLS = "they are in later calls that take too long to repeat"
    LONG_LOOPS = "they are in loops of too many steps"
    CALLBACK = "they depend on a callback or a mutable array"


class Reading(NamedTuple):
    """What one tap read during one operation."""

    tap: Tap
    values: Any
    ran: Any
    """Both have a leading axis for each loop on the path, by step."""


class Taps:
    """Finds the wanted equations in recorded operations, and reads their operands."""

    def __init__(self, is_wanted: Callable[[Any], bool], may_compile: bool) -> None:
        """`is_wanted` takes an equation or an operation."""
        self._is_wanted, self.may_compile = is_wanted, may_compile
        self._inner: dict[int, Any] = {}
        self._has_any: dict[int, bool] = {}
        self._programs: dict[Hashable, _Program] = {}
        self.unread: Unread | None = None
        """Why some operand could not be read, if so."""
        self.incomplete: set[int] = set()
        """By `id`, the operations for some of which arguments or time were lacking."""

    def eqn_paths(self, operation: RecordedOperation) -> list[EqnPath]:
        """The paths to the wanted forward equations. Each starts at the operation itself."""
        if not (self._is_wanted(operation) or self._holds_any(operation)):
            return []
        if operation.primitive.name == "jit":
            jaxpr = operation.params["jaxpr"]
            inputs, outputs = jaxpr.in_avals, jaxpr.out_avals
        else:
            inputs, outputs = (
                [*map(jaxprs.aval_of, x)] for x in (operation.args, operation.results)
            )
        eqn = building.equation_of(
            operation.primitive, inputs, operation.params, outputs, operation.source
        )
        whole = _as_jaxpr(eqn)
        return [x for x in eqn_paths_to(whole, self._is_wanted, self._inner) if _is_readable(x)]

    def _holds_any(self, operation: RecordedOperation) -> bool:
        bodies = [body for _, body in bodies_of(operation)] if self.may_compile else []
        for body in bodies:
            if id(body) not in self._has_any:
                self._has_any[id(body)] = any(eqn_paths_to(body, self._is_wanted, self._inner))
        return any(self._has_any[id(body)] for body in bodies)

    def read(
        self, operation: RecordedOperation, taps: Sequence[Tap], context: RunContext
    ) -> list[Reading]:
        args = [*map(strong, operation.args)]
        if not taps:
            return []
        if isinstance(operation, SharedOperation):
            self.incomplete.add(id(operation))
            return []
        if len(taps[0].eqn_path) == 1:
            [tap] = taps
            operands = [args[x] for x in tap.operands]
            if not all(map(_is_at_hand, operands)):
                self.incomplete.add(id(operation))
                return []
            return [Reading(tap, np.asarray(tap.read(np, *operands)), np.True_)]
        with allowance.working_on([operation]):
            return self._read_inside(operation, args, taps, context)

    def _read_inside(
        self,
        operation: RecordedOperation,
        args: Sequence[Any],
        taps: Sequence[Tap],
        context: RunContext,
    ) -> list[Reading]:
        if allowance.is_spent():
            self.incomplete.add(id(operation))
            return []
        eqn = taps[0].eqn_path[0].eqn
        places = tuple(tuple(path_step[1:] for path_step in tap.eqn_path) for tap in taps)
        bodies = tuple(id(body) for _, body in bodies_of(eqn))
        key = bodies, places, eqn.params.get("length"), eqn.params.get("reverse"), context
        if key not in self._programs and len(self._programs) >= _MOST_PROGRAMS:
            self.unread = self.unread or Unread.MANY_PROGRAMS
            return []
        with replaying(context):
            if key not in self._programs:
                self._programs[key] = _Program(eqn, taps)
            found = self._programs[key].run(args)
        self.unread = self.unread or self._programs[key].unread
        if self._programs[key].is_incomplete:
            self.incomplete.add(id(operation))
        return [Reading(taps[number], *arrays) for number, arrays in found.items()]


class _Reader(NamedTuple):
    run: Callable[[Sequence[Any]], dict[int, Any]]
    nbytes: int
    lacks_arguments: bool


class _Program:
    """The compiled readers of one equation's taps. It grows until every loop step fits."""

    def __init__(self, eqn: Equation, taps: Sequence[Tap]) -> None:
        self._eqn, self._taps = eqn, [*enumerate(taps)]
        self._readers: dict[Hashable, _Reader] = {}
        self._rows: dict[int, int] = {}
        for tap in taps:
            for depth, loop in enumerate(
                x for x in _loops_of(tap.eqn_path) if x.primitive.name == "while"
            ):
                self._rows.setdefault(id(loop), _INNER_ROWS if depth else _OUTER_ROWS)
        self._seconds = 0.0
        self.unread: Unread | None = None
        self.is_incomplete = False
        """Whether the latest run lacked arguments or time for some of its readings."""

    def run(self, args: Sequence[Any]) -> dict[int, Any]:
        missing = tuple(not _is_at_hand(x) for x in args)
        found: dict[int, Any] = {}
        if self._seconds >= _SECONDS:
            self.unread = self.unread or Unread.SLOW_CALLS
            return found
        rows = self._rows
        while True:
            key = *rows.values(), missing
            if is_new := key not in self._readers:
                self._readers[key] = self._build(rows, missing)
            reader = self._readers[key]
            if reader.nbytes > _MOST_BYTES and (found or max(rows.values(), default=1) == 1):
                self.unread = self.unread or Unread.LONG_LOOPS
                return found
            if reader.nbytes > _MOST_BYTES:
                rows = {loop: -(-count // 4) for loop, count in rows.items()}
                continue
            began = time.perf_counter()
            found, self._rows, self.is_incomplete = reader.run(args), rows, reader.lacks_arguments
            self._seconds += 0 if is_new else time.perf_counter() - began
            full = {
                x
                for n, (_, ran) in found.items()
                for x in _full_loops(self._taps[n][1].eqn_path, ran)
            }
            if not full:
                return found
            if allowance.is_spent():
                self.is_incomplete = True
                return found
            rows = {
                loop: count * _MORE_ROWS if loop in full else count for loop, count in rows.items()
            }

    def _build(self, rows: dict[int, int], missing: Sequence[bool]) -> _Reader:
        whole = _as_jaxpr(self._eqn)

        def read_all(unknown: Any, *inputs: Any) -> Any:
            return _TapInterpreter(unknown, rows).body(whole, inputs, self._taps)[1]

        closed = jax.make_jaxpr(read_all)(
            False, *[jaxprs.struct_of(x.aval) for x in self._eqn.invars]
        )

        def cut(numbers: Sequence[int]) -> tuple[Any, list[Any], list[bool]]:
            return building.pruned(closed, [n in numbers for n, _ in self._taps for _ in range(2)])

        def lacks(used: Sequence[bool]) -> bool:
            return any(x and y for x, y in zip(used[1:], missing, strict=True))

        numbers = [number for number, _ in self._taps]
        jaxpr, consts, used = cut(numbers)
        lacks_arguments = lacks(used)
        if lacks_arguments or used[0]:
            self.unread = Unread.CALLBACK if used[0] else self.unread
            needs = {number: cut([number])[2] for number in numbers}
            numbers = [number for number, x in needs.items() if not (x[0] or lacks(x))]
            jaxpr, consts, used = cut(numbers)
        compiled = jax.jit(lambda *arrays: jaxprs.evaluate(jaxpr, arrays))

        def run(args: Sequence[Any]) -> dict[int, Any]:
            chosen = [x for x, is_used in zip(args, used[1:], strict=True) if is_used]
            flat = [*map(np.asarray, compiled(*consts, *chosen))] if numbers else []
            return dict(zip(numbers, zip(flat[::2], flat[1::2], strict=True), strict=True))

        return _Reader(run, sum(map(nbytes, jaxprs.open_jaxpr(jaxpr).outvars)), lacks_arguments)


def read_once(tap: Tap, operands: Sequence[Any], rows: int) -> tuple[Any, Any]:
    """A tap's values and whether it ran, over `rows` steps of the loop that it starts at."""
    loop = tap.eqn_path[0].eqn
    types = [[x.aval for x in atoms] for atoms in (loop.invars, loop.outvars)]
    eqn = building.equation_of(loop.primitive, types[0], loop.params, types[1], loop.source_info)

    def read(*inputs: Any) -> Any:
        _, aux = _TapInterpreter(False, {id(eqn): rows}).body(_as_jaxpr(eqn), inputs, [(0, tap)])
        return aux[0]

    values, ran = jax.jit(read)(*operands)
    return np.asarray(values), np.asarray(ran)


def _as_jaxpr(eqn: Equation) -> Jaxpr:
    """A jaxpr with no results, of one equation whose operands are all variables."""
    return building.closed_over("operation", cast(Sequence[Var], eqn.invars), [eqn], [])


def _is_at_hand(array: Any) -> bool:
    return array is not None and not is_deleted(array) and type(array) is not jax.ShapeDtypeStruct


def _loops_of(eqn_path: EqnPath) -> list[Equation]:
    return [path_step.eqn for path_step in eqn_path[:-1] if path_step.eqn.primitive.name in LOOPS]


def _full_loops(eqn_path: EqnPath, ran: Any) -> list[int]:
    """The `id` of each while loop that may have outrun its rows."""
    loops = enumerate(_loops_of(eqn_path))
    return [id(x) for axis, x in loops if x.primitive.name == "while" and ran.take(-1, axis).any()]


def _is_readable(eqn_path: EqnPath) -> bool:
    """False in a backward pass, and in a batched while loop, which computes finished elements."""
    if any(tags.marks_of(x.eqn.source_info.name_stack).is_backward for x in eqn_path):
        return False
    whiles = (x for x in _loops_of(eqn_path) if x.primitive.name == "while")
    return not any(x.params["cond_jaxpr"].out_avals[0].shape for x in whiles)
