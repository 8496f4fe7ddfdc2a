"""Matches the boxes of two graphs by what they do, level by level."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..model import Graph, Value
from ..render import units
from ..render.box import Box
from ..render.scene import describe
from .alignment import align, gaps
from .changes import Change, Kind, folded
from .outlines import Outline, is_opaque, settings_of, stem_of
from .ports import PortChange, arguments_of, compare_ports, results_of
from .wiring import Span, rewired, swapped
from .wording import names_text, ops_text, settings_text

_ADJUSTMENTS = ("convert_element_type", "broadcast_in_dim")
_REWIRED = "it reads other values"


@dataclass(frozen=True)
class Level:
    """Two boxes that correspond."""

    before: Box
    after: Box
    path: tuple[str, ...]


class Comparison:
    """`changes` are causes. What merely follows from them is in `effects` and `retyped`."""

    def __init__(self, before: Graph, after: Graph) -> None:
        self.before, self.after = old, new = Outline(before), Outline(after)
        self.top = Level(old.root, new.root, ())
        is_like = old.ops == new.ops and len(before.inputs) == len(after.inputs)
        self._match(rewired(old, new) if is_like else set())
        if not is_like and (places := swapped(old, new, self._spans)):
            self._match(places)  # Again, to tell of them in order among the rest.

        causes = self._marked(compare_ports(arguments_of(before), arguments_of(after)))
        effects = self._marked(compare_ports(results_of(before), results_of(after)))
        weights = [x for x in causes if x[1].kind != "changed"]
        if weights and any(change.kind != "changed" for _, change in self._found):
            # A layer brings weights, and an optimiser has more of the same to do for them.
            effects = weights + self._updates + effects
            causes = [x for x in causes if x[1].kind == "changed"] + self._found
        else:
            causes += self._found + self._updates
        if self._rewired and not effects and (len(new.nodes) in self._rewired or not causes):
            causes.append(("", Change("changed", "result", "it is another value")))
        if not causes:
            causes, effects = effects or self._backward_change(), []
        self.changes = [replace(change, function=after.name) for change in folded(causes)]
        self.effects = folded(effects)

    def _match(self, places: set[int]) -> None:
        """`places` are those of the later graph's nodes that read other values."""
        self.marks: dict[Box | Value, Kind] = {}
        self.levels: dict[Level, list[Box]] = {}
        """Where each change was first met, and its boxes there."""
        self.retyped = 0
        self._rewired = places
        self._spans: list[Span] = []
        self._found: list[tuple[str, Change]] = []
        self._updates: list[tuple[str, Change]] = []
        self._seen: set[object] = set()
        self._compare_members(self.top)

    def _is_rewired(self, span: slice) -> bool:
        return bool(self._rewired) and not self._rewired.isdisjoint(range(span.start, span.stop))

    def _marked(self, ports: Iterable[PortChange]) -> list[tuple[str, Change]]:
        found = []
        for port in ports:
            self.marks |= dict.fromkeys(port.values, port.change.kind)
            found.append((stem_of(port.change.name), port.change))
        return found

    def _compare_members(self, level: Level) -> None:
        old, new = self.before.members(level.before), self.after.members(level.after)
        keys = [self.before.keys(x) for x, _ in old], [self.after.keys(x) for x, _ in new]
        pairs = align(*keys)
        between = gaps(pairs, (len(old), len(new)))
        for (gone, come), pair in zip(between, [*pairs, None], strict=True):
            self._compare_runs(level, old[gone], new[come])
            if pair:
                (one, _), (other, name) = old[pair[0]], new[pair[1]]
                is_equal = keys[0][pair[0]][-1] == keys[1][pair[1]][-1]
                if is_equal and not self._is_rewired(self.after.span(other)):
                    self._spans.append((self.before.span(one), self.after.span(other)))
                else:
                    self._compare_boxes(level, one, other, name)

    def _compare_runs(
        self, level: Level, gone: Sequence[tuple[Box, str]], come: Sequence[tuple[Box, str]]
    ) -> None:
        old, new = [box for box, _ in gone], [box for box, _ in come]
        if old and new and self.before.contents(old) == self.after.contents(new):
            # The same operations, moved into or out of a function.
            self._spans.append((self.before.span(*old), span := self.after.span(*new)))
            if self._is_rewired(span):
                self._note(level, "changed", [old[0], new[0]], names_text(new), _REWIRED)
            return
        self._note_run(level, "removed", self.before, old)
        self._note_run(level, "added", self.after, new)

    def _note_run(self, level: Level, kind: Kind, outline: Outline, run: list[Box]) -> None:
        if run:
            size = units.count(sum(map(outline.size, run)), "op")
            result = f" → {describe(run[-1].outputs)}" if run[-1].outputs else ""
            self._note(level, kind, run, names_text(run), size + result)

    def _compare_boxes(self, level: Level, old: Box, new: Box, name: str) -> None:
        a, b = self.before.span(old), self.after.span(new)
        if not (is_opaque(old) or is_opaque(new)):
            if old.node and new.node:
                self._spans.append((a := _first(a), b := _first(b)))
                if detail := self._own_difference(a, b):
                    self._note(level, "changed", [old, new], new.label, detail)
            self._compare_members(Level(old, new, (*level.path, name)))
            return
        if self.before.ops[a] == self.after.ops[b]:
            self._spans.append((a, b))
        if _types(old.inputs) == _types(new.inputs) or not self._has_same_ops(old, new):
            if detail := self._difference(old, new):
                self._note(level, "changed", [old, new], new.label, detail)
        elif self._is_rewired(b):
            self._note(level, "changed", [old, new], new.label, _REWIRED)
        else:
            self.retyped += 1
            self.marks |= {old: "changed", new: "changed"}

    def _has_same_ops(self, old: Box, new: Box) -> bool:
        """An operation on other types may convert or broadcast more, or less."""
        ops = [
            [op for op in x.ops[x.span(box)] if op not in _ADJUSTMENTS]
            for x, box in ((self.before, old), (self.after, new))
        ]
        return ops[0] == ops[1]

    def _difference(self, old: Box, new: Box) -> str:
        before, after = self.before, self.after
        a, b = before.span(old), after.span(new)
        is_source = old.outputs and new.outputs and _types(old.inputs) == _types(new.inputs)
        if is_source and _types(old.outputs[:1]) != _types(new.outputs[:1]):
            return f"{old.outputs[0].type} → {new.outputs[0].type}"
        if before.ops[a] != after.ops[b]:
            return ops_text(before.ops[a], after.ops[b])
        is_retyped = before.types[a] != after.types[b]
        return self._own_difference(a, b) or "other types inside" * is_retyped

    def _own_difference(self, a: slice, b: slice) -> str:
        """Of nodes with the same operations: their settings, or what they read."""
        for one, other in zip(self.before.settings[a], self.after.settings[b], strict=True):
            if one != other:
                return settings_text(one, other)
        return _REWIRED if self._is_rewired(b) else ""

    def _note(self, level: Level, kind: Kind, boxes: list[Box], name: str, detail: str) -> None:
        location = boxes[-1 if kind == "changed" else 0].location
        found = self._updates if self._is_more_updating(level, kind, boxes) else self._found
        found.append((stem_of(name), Change(kind, name, detail, "", level.path, location)))
        self.marks |= dict.fromkeys(boxes, kind)
        if (key := (kind, stem_of(name), detail, location)) not in self._seen:
            self._seen.add(key)
            self.levels.setdefault(level, []).extend(boxes)

    def _is_more_updating(self, level: Level, kind: Kind, boxes: list[Box]) -> bool:
        """Whether an optimiser only does more, or less, of what it did before."""
        before, after = self.before, self.after
        if not (before if kind == "removed" else after).is_update(boxes[-1]):
            return False
        if kind == "changed":
            old, new = before.ops[before.span(boxes[0])], after.ops[after.span(boxes[1])]
            return len(old) != len(new) and set(old) == set(new)
        return set(before.ops[before.span(level.before)]) == set(after.ops[after.span(level.after)])

    def _backward_change(self) -> list[tuple[str, Change]]:
        """With equal forward passes, a derivative rule or a checkpoint policy may still differ."""
        old, new = self.before.graph.nodes, self.after.graph.nodes
        ops = [[node.op for node in nodes] for nodes in (old, new)]
        settings = zip(map(settings_of, old), map(settings_of, new), strict=False)
        detail = (
            ops_text(*ops)
            if ops[0] != ops[1]
            else next((settings_text(a, b) for a, b in settings if a != b), "")
        )
        has_backward = any(node.phase == "backward" for node in (*old, *new))
        return [("", Change("changed", "backward pass", detail))] * bool(detail and has_backward)


def _first(span: slice) -> slice:
    return slice(span.start, span.start + 1)


def _types(values: Sequence[Value]) -> list[object]:
    return [(value.shape, value.dtype) for value in values]
