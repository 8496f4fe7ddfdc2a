"""Steps through a run, forward and back, by the user's lines or by equations."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ..model import Graph, Location, Node
from ..model.primitives import LOOPS
from ..model.progress import Progress
from ..pysource.sites import at_user
from ..render import units
from ..render.progress import shown_progress
from .breakpoint_search import Search
from .breakpoints import Breakpoint, Condition, Watchpoint, is_condition, watch_at
from .mismatches import Mismatch
from .places import FramePath, Place, Replay, StepOf, Stepper
from .runs import Run
from .series import loop_around, series_of, trip_count
from .stops import Stop
from .summaries import Summary, summarise

HISTORY = 10_000
"""How many moves `back` can undo. Each takes a few hundred bytes, and holds no array."""

By = Literal["line", "equation"]
Steps = int | Sequence[int] | None


class Bookmark(NamedTuple):
    """A debugger's place and breakpoints, without its arrays."""

    graph: Graph
    number: int
    watches: dict[Breakpoint, Watchpoint]
    place: Place | None
    """None before the first move."""
    history: deque[Place]


class Debugger:
    """A replay that stands on one line, which is next to run. It repeats no side effect.

        run = jaxinspect.inspect(loss, params, x).adjoint().debug()
        run.break_at("nan")
        print(run.resume())

    Each move returns a `Stop`. In a notebook the debugger itself displays as the panel.
    """

    def __init__(self, run: Run) -> None:
        self._replay = Replay(run)
        stepper = Stepper(self._replay, is_equation=False)
        self._origin = stepper.start()
        self._place = self._start = stepper.settle(self._origin)
        self._history: deque[Place] = deque(maxlen=HISTORY)
        self._watches: dict[Breakpoint, Watchpoint] = {}
        self._search = Search(self._replay, ())

    @property
    def graph(self) -> Graph:
        return self._replay.outline.graph

    @property
    def where(self) -> Stop:
        return Stop(self._replay, self._place)

    @property
    def breakpoints(self) -> list[Breakpoint]:
        return list(self._watches)

    def step(self, by: By = "line") -> Stop:
        """To the next line, over any call. From a loop's last line, to its next step."""
        return self._move(Stepper.over, by)

    def step_into(self, by: By = "line") -> Stop:
        """Into the function, the loop or the branch taken on this line. Without one, `step`."""
        return self._move(Stepper.into, by)

    def step_out(self, by: By = "line") -> Stop:
        """To where this function, loop or branch has returned."""
        return self._move(Stepper.out, by)

    def back(self) -> Stop:
        """Undo the last move."""
        if self._history:
            self._place = self._history.pop()
        return self.where

    def restart(self) -> Stop:
        """To the first line. The breakpoints stay."""
        self._history.clear()
        self._place = self._start
        return self.where

    def go_to_step(self, step: int) -> Stop:
        """To the start of any step of the innermost loop around it, earlier or later."""
        frame_path = self._place.frame_path
        while frame_path and frame_path[-1][0].op not in LOOPS:
            frame_path = frame_path[:-1]
        if not frame_path:
            raise ValueError(
                f"{at_user()}The debugger is in no loop. Use step_into() on one first."
            )
        loop = frame_path[-1][0]
        step = _checked_step(step, loop, self._replay.frame(frame_path[:-1]).steps(loop))
        stepper = Stepper(self._replay, self._place.is_equation)
        return self._go(stepper.settle(stepper.start((*frame_path[:-1], (loop, step)))))

    def resume(self) -> Stop:
        """To the next breakpoint, else to the end."""
        with shown_progress() as progress:
            return self._resume(progress)

    def _resume(self, progress: Progress) -> Stop:
        is_first_move = self._place is self._start
        place = self._origin if is_first_move else self._place
        return self._go(self._search.after(place, is_first_move, progress))

    def break_at(
        self,
        where: int | Node | Location | Condition | None = None,
        /,
        *,
        node: int | Node | None = None,
        line: int | str | Location | None = None,
        when: Condition | None = None,
    ) -> Breakpoint:
        """Make `resume` stop at a node, a line, or the first result that meets a condition.

            run.break_at(12)                  # node 12
            run.break_at(line=7)              # or "model.py:7", or "In[3]:7"
            run.break_at("nan")               # or "inf", or "nonfinite"
            run.break_at(line=7, when=lambda x: abs(x).max() > 1e3)

        A condition takes each array that is given there, or anywhere if no place is named.
        With no place, the three named conditions pass over what a mask hides.
        """
        if callable(where) or (isinstance(where, str) and is_condition(where)):
            when = where
        elif isinstance(where, str | Location):
            line = where
        elif where is not None:
            node = where
        if (node is None) == (line is None) and (node is not None or when is None):
            raise TypeError(
                f"{at_user()}break_at needs a node or a line, a condition, or one of each, "
                "as in break_at(12), break_at(line=7) or break_at('nan')."
            )
        found = None if node is None else self._node(node)
        watch = watch_at(self._replay.outline, found, line, when)
        self._set_watches(self._watches | {(point := Breakpoint(watch)): watch})
        return point

    def clear(self, breakpoint: Breakpoint | None = None) -> None:
        """Remove one breakpoint, or all."""
        self._set_watches({x: y for x, y in self._watches.items() if breakpoint not in (None, x)})

    def value(self, node_id: int | Node, step: Steps = None) -> Any:
        """The result of any node, passed or still ahead: an array, or a tuple of several.

        In a loop it is that of `step`, or of a tuple of steps, outermost first. By default it is
        that of the step where the debugger stands, the last once past the loop, else the first.
        Inside `shard_map` or `pmap` it has all shards, with a leading axis for each mesh axis.
        """
        node = self._node(node_id)
        step_of = self._steps(node, step)
        results = tuple(self._replay.value(value, step_of) for value in node.outputs)
        return results[0] if len(results) == 1 else results

    def summary(self, node_id: int | Node, step: Steps = None) -> Summary | tuple[Summary, ...]:
        """The range, mean, NaN count and histogram of `value`, worked out on its device."""
        results = self.value(node_id, step)
        return tuple(map(summarise, results)) if isinstance(results, tuple) else summarise(results)

    def series(self, node_id: int | Node, step: Steps = None) -> Any:
        """A node's result at every step of its innermost loop, along a new first axis.

        It is a NumPy array, masked where the node's branch was not taken, or a tuple of several.
        `step` chooses among the steps of the loops further out, as for `value`.
        """
        node = self._node(node_id)
        loop = loop_around(self._replay, node)
        if loop is None:
            raise ValueError(
                f"{at_user()}Node {node.id}, at {node.location}, is in no loop. Use value() for it."
            )
        step_of = self._steps(loop, step)
        results = tuple(series_of(self._replay, value, step_of) for value in node.outputs)
        return results[0] if len(results) == 1 else results

    def trip_count(self, node_id: int | Node, step: Steps = None) -> int:
        """How many steps a while loop or a scan ran. Under `vmap`, the most of any element."""
        loop = self._node(node_id)
        if loop.op not in LOOPS:
            loops = ", ".join(str(x.id) for x in self.graph.nodes if x.op in LOOPS) or "none"
            raise ValueError(
                f"{at_user()}Node {loop.id} is a {loop.op}. Pass the id of a loop: {loops:.200}."
            )
        return trip_count(self._replay, loop, self._steps(loop, step))

    def mismatches(self) -> list[Mismatch]:
        """The results on which the compiled run and the debugger's own steps disagree.

        Each names the first operation that compiling changes. Finding it takes a few compiles.
        """
        found = (self._replay.mismatch(x, locate=True) for x in dict.fromkeys(self.graph.outputs))
        return [*filter(None, found)]

    def _bookmark(self) -> Bookmark:
        place = None if self._place is self._start else self._place
        return Bookmark(self.graph, self._replay.run.number, self._watches, place, self._history)

    def _go_on_from(self, bookmark: Bookmark) -> None:
        """Restore a bookmark. In another call, its place is kept only if that call reaches it."""
        if bookmark.graph is not self.graph:
            return
        self._set_watches(bookmark.watches)
        place = bookmark.place
        if bookmark.number == self._replay.run.number:
            self._place, self._history = place or self._start, bookmark.history
        elif place and self._replay.reaches(place):
            self._go(place._replace(reason="", library_line=None))

    def _set_watches(self, watches: dict[Breakpoint, Watchpoint]) -> None:
        self._watches, self._search = watches, Search(self._replay, [*watches.values()])

    def _move(self, move: Callable[[Stepper, FramePath, Node, int], Place], by: By) -> Stop:
        if by not in ("line", "equation"):
            raise ValueError(f"{at_user()}by is {by!r:.80}. Pass 'line' or 'equation'.")
        frame_path, node, depth = self._place[:3]
        if node is None:
            return self.where
        stepper = Stepper(self._replay, by == "equation")
        return self._go(stepper.settle(move(stepper, frame_path, node, depth)))

    def _go(self, place: Place) -> Stop:
        if place != self._place:
            self._history.append(self._place)
            self._place = place
        return self.where

    def _node(self, wanted: Any) -> Node:
        nodes = self.graph.nodes
        number = wanted.id if isinstance(wanted, Node) else wanted
        if hasattr(number, "__index__") and 0 <= number < len(nodes):
            return nodes[operator.index(number)]
        raise ValueError(
            f"{at_user()}{self.graph.name} has no node {wanted!r:.80}. Pass the id of one of "
            f"its {units.count(len(nodes), 'node')}, from `graph.nodes`."
        )

    def _steps(self, node: Node, given: Steps) -> StepOf:
        outline, here = self._replay.outline, self._place
        loops = [x for x in outline.holders(outline.holder[node]) if x.op in LOOPS]
        steps = [] if given is None else [*given] if isinstance(given, Sequence) else [given]
        if len(steps) > len(loops):
            raise ValueError(
                f"{at_user()}step is {given!r:.80}, but node {node.id} is in "
                f"{units.count(len(loops), 'loop')}. Pass one step for each at most."
            )
        chosen = dict(zip(reversed(loops), reversed(steps), strict=False))

        def step_of(loop: Node, count: int) -> int:
            if loop in chosen:
                return _checked_step(chosen[loop], loop, count)
            is_past = here.node is None or here.node.id > loop.id
            return min(dict(here.frame_path).get(loop, count if is_past else 0), count - 1)

        return step_of

    def __str__(self) -> str:
        return str(self.where)

    def __repr__(self) -> str:
        return repr(self.where).replace("<Stop", "<Debugger", 1)


def _checked_step(step: Any, loop: Node, count: int) -> int:
    if hasattr(step, "__index__") and -count <= step < count:
        return operator.index(step) % count
    raise ValueError(
        f"{at_user()}The {loop.op} at {loop.location} has no step {step!r:.80}. "
        f"Pass one from 0 to {count - 1:,}."
    )
