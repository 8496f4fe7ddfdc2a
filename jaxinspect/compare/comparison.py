"""Matches the boxes of two graphs by what they do, level by level."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..model import Graph, Node, Value
from ..render import units
from ..render.box import Box
from ..render.scene import describe
from .alignment import align, gaps
from .backward import backward_edit
from .changes import Change, Kind, folded
from .outlines import Outline, is_opaque, stem_of
from .ports import PortChange, arguments_of, compare_ports, results_of
from .settings import Retyping
from .wiring import ADJUSTMENTS, RESULTS, REWIRED, Wiring
from .wording import likeness, names_text, ops_text

Members = Sequence[tuple[Box, str]]

_MOST_DETAILS = 3
LEAST_LIKENESS = 0.5
"""Of two functions with other names, for one to be taken for the other."""


@dataclass(frozen=True)
class Level:
    """Two boxes that correspond."""

    before: Box
    after: Box
    path: tuple[str, ...]


class Comparison:
    """`changes` are causes. What merely follows from them is in `effects` and `retyped`."""

    def __init__(self, before: Graph, after: Graph) -> None:
        with_digests = before.has_digests and after.has_digests
        old, new = Outline(before, with_digests), Outline(after, with_digests)
        self.before, self.after, self.top = old, new, Level(old.root, new.root, ())
        is_same_count = len(before.inputs) == len(after.inputs)
        self._arguments = Retyping(before.inputs, after.inputs) if is_same_count else Retyping()
        is_same = old.flow.computes_as(new.flow)
        self._forget({})
        if not is_same:
            self._compare_members(self.top)
            if rewired := Wiring(old, new, self._corresponding()).found:
                self._forget(rewired)  # Again, to tell of them in order among the rest.
                self._compare_members(self.top)

        causes = self._marked(compare_ports(arguments_of(before), arguments_of(after)))
        effects = self._marked(compare_ports(results_of(before), results_of(after)))
        weights = [x for x in causes if x[1].kind != "changed"]
        if weights and any(change.kind != "changed" for _, change in self._found):
            # A layer brings weights, and an optimiser has more of the same to do for them.
            effects = weights + self._updates + effects
            causes = [x for x in causes if x[1].kind == "changed"] + self._found
        else:
            causes += self._found + self._updates
        if not is_same and (edit := backward_edit(old, new, self._edited, self._rewired)):
            causes.append(("", Change("changed", "backward pass", edit)))
        if (edit := self._rewired.get(RESULTS, "")) and not (weights and causes != weights):
            edit = "it is another value" if edit == REWIRED else edit
            causes.append(("", Change("changed", "result", edit)))
        if not causes:
            causes, effects = effects, []
        if not (causes or is_same):
            causes = [("", self._first_difference())]
        self.changes = [replace(change, function=after.name) for change in folded(causes)]
        self.effects = folded(effects)

    def _forget(self, rewired: Mapping[int, str]) -> None:
        """Start afresh. `rewired` is as `Wiring.found`."""
        self.marks: dict[Box | Value, Kind] = {}
        self.levels: dict[Level, list[Box]] = {}
        """Where each change was first met, and its boxes there."""
        self.retyped = 0
        self._rewired = rewired
        self._pairs: list[tuple[Node, Node]] = []
        self._edited: set[int] = set()
        self._found: list[tuple[str, Change]] = []
        self._updates: list[tuple[str, Change]] = []
        self._seen: set[object] = set()

    def _corresponding(self) -> list[tuple[Node, Node]]:
        old, new = self.before.graph.nodes, self.after.graph.nodes
        if [x.op for x in old] == [x.op for x in new]:
            return list(zip(old, new, strict=True))
        if self.before.ops == self.after.ops:
            return list(zip(self.before.nodes, self.after.nodes, strict=True))
        return self._pairs

    def _first_difference(self) -> Change:
        """For graphs that compute other things, though no box can be blamed."""
        if node := self.after.flow.first_not_in(self.before.flow):
            name = "backward pass" if node.phase == "backward" else node.call.name
            return Change("changed", name, "it computes something else", location=node.location)
        return Change("changed", "result", "it is another value")

    def _rewirings(self, span: slice) -> list[str]:
        nodes = self.after.nodes[span] if self._rewired else []
        return [self._rewired[x.id] for x in nodes if x.id in self._rewired]

    def _pair_up(self, a: slice, b: slice) -> None:
        self._pairs += zip(self.before.nodes[a], self.after.nodes[b], strict=True)

    def _marked(self, ports: Iterable[PortChange]) -> list[tuple[str, Change]]:
        found = []
        for port in ports:
            self.marks |= dict.fromkeys(port.values, port.change.kind)
            found.append((stem_of(port.change.name), port.change))
        return found

    def _compare_members(self, level: Level) -> None:
        self._compare_lists(
            level, self.before.members(level.before), self.after.members(level.after)
        )

    def _compare_lists(self, level: Level, old: Members, new: Members) -> None:
        keys = [self.before.keys(x) for x, _ in old], [self.after.keys(x) for x, _ in new]
        pairs = align(*keys)
        between = gaps(pairs, (len(old), len(new)))
        for (gone, come), pair in zip(between, [*pairs, None], strict=True):
            self._compare_runs(level, old[gone], new[come])
            if pair:
                (one, _), (other, name) = old[pair[0]], new[pair[1]]
                is_equal = keys[0][pair[0]][-1] == keys[1][pair[1]][-1]
                if is_equal and not self._rewirings(self.after.span(other)):
                    self._pair_up(self.before.span(one), self.after.span(other))
                else:
                    self._compare_boxes(level, one, other, name)

    def _compare_runs(self, level: Level, gone: Members, come: Members) -> None:
        old, new = [box for box, _ in gone], [box for box, _ in come]
        if old and new and self.before.contents(old) == self.after.contents(new):
            # The same operations, moved into or out of a function.
            self._pair_up(self.before.span(*old), span := self.after.span(*new))
            if detail := _joined(self._rewirings(span)):
                self._note(level, "changed", [old[0], new[0]], names_text(new), detail)
            return
        was = self.before.ops[self.before.span(*old)] if old else ()
        now = self.after.ops[self.after.span(*new)] if new else ()
        is_alike = likeness(was, now) >= LEAST_LIKENESS
        if is_alike and len(old) == len(new) and not any(map(is_opaque, old + new)):
            for one, (other, name) in zip(old, come, strict=True):  # Renamed, and edited too.
                self._compare_boxes(level, one, other, name)
        elif is_alike and _is_one_function(old):  # Moved out of a function, and edited too.
            self._compare_lists(level, self.before.members(old[0]), come)
        elif is_alike and _is_one_function(new):
            self._compare_lists(level, gone, self.after.members(new[0]))
        else:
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
                edits = self._edits(old, new, [(a.start, b.start)], Retyping())
                if detail := _joined(edits + self._rewirings(slice(b.start, b.start + 1))):
                    self._note(level, "changed", [old, new], new.label, detail)
            self._compare_members(Level(old, new, (*level.path, name)))
        elif detail := self._difference(old, new):
            self._note(level, "changed", [old, new], new.label, detail)
        else:
            self.retyped += 1
            self.marks |= {old: "changed", new: "changed"}

    def _difference(self, old: Box, new: Box) -> str:
        """Of two operations. Empty if they only work on other types."""
        before, after = self.before, self.after
        a, b = before.span(old), after.span(new)
        details, retyping = [], Retyping(old.inputs, new.inputs)
        is_retyped = _types(old.inputs) != _types(new.inputs)
        has_other_result = describe(old.outputs[:1]) != describe(new.outputs[:1])
        if has_other_result and old.outputs and new.outputs and not is_retyped:
            # An array such as `zeros_like(x)` does not read the argument that it is shaped after.
            is_retyped = self._arguments.explains_shape(old.outputs[0], new.outputs[0])
            if not is_retyped:
                details.append(f"{old.outputs[0].type} → {new.outputs[0].type}")
            retyping.add(old.outputs, new.outputs)
        was, now = list(range(a.start, a.stop)), list(range(b.start, b.stop))
        if before.ops[a] != after.ops[b] and (is_retyped or details):
            was = [i for i in was if before.ops[i] not in ADJUSTMENTS]
            now = [j for j in now if after.ops[j] not in ADJUSTMENTS]
        if [before.ops[i] for i in was] != [after.ops[j] for j in now]:
            return _joined([*details, ops_text(before.ops[a], after.ops[b])])
        details += self._edits(old, new, list(zip(was, now, strict=True)), retyping)
        details += self._rewirings(b)
        return _joined(details) or ("" if is_retyped else "other types inside")

    def _edits(
        self, old: Box, new: Box, places: list[tuple[int, int]], retyping: Retyping
    ) -> list[str]:
        """How the settings of the nodes at `places` differ, beyond what their types explain."""
        before, after = self.before, self.after
        edits: list[str] = []
        is_single = sum(after.ops[j] not in ADJUSTMENTS for _, j in places) <= 1
        for i, j in places:
            was, now = before.nodes[i], after.nodes[j]
            self._pairs.append((was, now))
            retyping.add(was.inputs, now.inputs)
            if before.settings[i] != after.settings[j]:
                is_users = is_single or (was is old.node and now is new.node)
                edits += retyping.edits(before.settings[i], after.settings[j], is_users)
        return edits

    def _note(self, level: Level, kind: Kind, boxes: list[Box], name: str, detail: str) -> None:
        location = boxes[-1 if kind == "changed" else 0].location
        found = self._updates if self._is_more_updating(level, kind, boxes) else self._found
        found.append((stem_of(name), Change(kind, name, detail, "", level.path, location)))
        self.marks |= dict.fromkeys(boxes, kind)
        if kind != "removed":
            self._edited.update(
                range(boxes[-1 if kind == "changed" else 0].first, boxes[-1].last + 1)
            )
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


def _is_one_function(boxes: Sequence[Box]) -> bool:
    return len(boxes) == 1 and boxes[0].kind in ("function", "scope") and not boxes[0].node


def _joined(details: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(details))
    return "; ".join(distinct[:_MOST_DETAILS] + (["…"] if len(distinct) > _MOST_DETAILS else []))


def _types(values: Sequence[Value]) -> list[object]:
    return [(value.shape, value.dtype, value.type.weak) for value in values]
