"""The moves of the debugger, each from one place to the next."""

from ..model import Node
from .places import END, Place, Replay, Trail


class Stepper:
    def __init__(self, replay: Replay, is_equation: bool) -> None:
        self._replay, self._outline = replay, replay.outline
        self._is_equation = is_equation

    def start(self, trail: Trail = ()) -> Place:
        """The first place in the body that `trail` leads to."""
        nodes = self._replay.frame(trail).body.nodes
        return self._arrive(trail, nodes[0], 0) if nodes else self._leave(trail)

    def settle(self, place: Place) -> Place:
        """On through the workings of libraries, to a line of the user's."""
        while place.node and not (self._is_equation or self._outline.is_on_a_line(place.node)):
            place = self.into(place.trail, place.node, 0)
        return place

    def over(self, trail: Trail, node: Node, depth: int) -> Place:
        return self._past(trail, self._in_view(node, depth)[-1], depth)

    def into(self, trail: Trail, first: Node, depth: int) -> Place:
        for node in self._in_view(first, depth):
            if not self._is_equation and len(self._outline.levels[node]) > depth + 1:
                return self._arrive(trail, node, depth + 1)
            if self._opens(trail, node):
                return self.start((*trail, (node, 0)))
        return self.over(trail, first, depth)

    def out(self, trail: Trail, node: Node, depth: int) -> Place:
        """Out of a Python function, else out of the body: for a loop, past all of its steps."""
        if self._is_equation or not depth:
            return self._leave(trail)
        levels, call = self._outline.levels, self._outline.levels[node][depth].call
        while (later := self._outline.after(node)) and any(x.call is call for x in levels[later]):
            node = later
        return self._past(trail, node, depth - 1)

    def _in_view(self, node: Node, depth: int) -> list[Node]:
        return [node] if self._is_equation else self._outline.statement(node, depth)

    def _opens(self, trail: Trail, node: Node) -> bool:
        is_worth_it = node.bodies if self._is_equation else node in self._outline.with_lines
        return bool(is_worth_it and self._replay.frame(trail).steps(node))

    def _arrive(self, trail: Trail, node: Node, depth: int) -> Place:
        if self._is_equation:
            return Place(trail, node, len(self._outline.levels[node]) - 1, is_equation=True)
        return Place(trail, node, depth)

    def _past(self, trail: Trail, last: Node, depth: int) -> Place:
        if node := self._outline.after(last):
            pairs = zip(self._outline.levels[last], self._outline.levels[node], strict=False)
            shared = sum(old.call is new.call for old, new in pairs)
            return self._arrive(trail, node, min(depth, max(shared - 1, 0)))
        if trail:
            holder, step = trail[-1]
            if step + 1 < self._replay.frame(trail[:-1]).steps(holder):
                return self.start((*trail[:-1], (holder, step + 1)))
        return self._leave(trail)

    def _leave(self, trail: Trail) -> Place:
        if not trail:
            return END
        holder = trail[-1][0]
        return self._past(trail[:-1], holder, len(self._outline.levels[holder]) - 1)
