"""Reads the alignment of two graphs as a list of changes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..model import Graph, Value
from ..render import units
from ..render.box import Box
from ..render.scene import describe
from .alignment import Alignment, has_other_inputs, has_other_result
from .backward import backward_edit
from .changes import Change, Kind, folded, names_text, ops_text
from .outlines import ADJUSTMENTS, BoxedGraph, is_opaque, stem_of
from .ports import PortChange, arguments_of, compare_ports, results_of
from .settings import Retyping
from .wiring import RESULTS, REWIRED, Wiring

_MOST_DETAILS = 3


@dataclass(frozen=True)
class BoxPair:
    """Two boxes that correspond."""

    before: Box
    after: Box
    path: tuple[str, ...]


class Comparison:
    """The differences between two graphs.

    `changes` are causes. What merely follows from them is in `effects` and `retyped`.
    """

    def __init__(self, before: Graph, after: Graph) -> None:
        self._alignment = alignment = Alignment(before, after)
        old, new = alignment.before, alignment.after
        self.before, self.after, self.top = old, new, BoxPair(old.root, new.root, ())
        is_same_count = len(before.inputs) == len(after.inputs)
        self._arguments = Retyping(before.inputs, after.inputs) if is_same_count else Retyping()
        is_same = old.flow.computes_as(new.flow)
        self.marks: dict[Box | Value, Kind] = {}
        self.levels: dict[BoxPair, list[Box]] = {}
        """Where each change was first met, and its boxes there."""
        self.retyped = 0
        self._rewired = {} if is_same else Wiring(old, new, alignment.pairs).found
        self._edited: set[int] = set()
        self._found: list[tuple[str, Change]] = []
        self._updates: list[tuple[str, Change]] = []
        self._seen: set[object] = set()
        if not is_same:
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

    def _first_difference(self) -> Change:
        """The change to report when the graphs differ, though no box can be blamed."""
        if node := self.after.flow.first_not_in(self.before.flow):
            name = "backward pass" if node.phase == "backward" else node.call.name
            return Change("changed", name, "it computes something else", location=node.location)
        return Change("changed", "result", "it is another value")

    def _rewirings(self, span: slice) -> list[str]:
        nodes = self.after.nodes[span] if self._rewired else []
        return [self._rewired[x.id] for x in nodes if x.id in self._rewired]

    def _marked(self, ports: Iterable[PortChange]) -> list[tuple[str, Change]]:
        found = []
        for port in ports:
            self.marks |= dict.fromkeys(port.values, port.change.kind)
            found.append((stem_of(port.change.name), port.change))
        return found

    def _compare_members(self, level: BoxPair) -> None:
        for match in self._alignment.matches_inside(level.before, level.after):
            old, new = match.before, match.after
            if match.kind == "unrelated":
                self._note_run(level, "removed", self.before, old)
                self._note_run(level, "added", self.after, new)
            elif match.kind == "regrouped":
                if detail := _joined(self._rewirings(self.after.span(*new))):
                    self._note(level, "changed", [old[0], new[0]], names_text(new), detail)
            elif match.kind == "similar" or self._rewirings(self.after.span(*new)):
                self._compare_boxes(level, old[0], new[0], match.name)

    def _note_run(self, level: BoxPair, kind: Kind, outline: BoxedGraph, run: list[Box]) -> None:
        if run:
            size = units.count(sum(map(outline.size, run)), "op")
            result = f" → {describe(run[-1].outputs)}" if run[-1].outputs else ""
            self._note(level, kind, run, names_text(run), size + result)

    def _compare_boxes(self, level: BoxPair, old: Box, new: Box, name: str) -> None:
        a, b = self.before.span(old), self.after.span(new)
        if not (is_opaque(old) or is_opaque(new)):
            if old.node and new.node:
                edits = self._edits(old, new, [(a.start, b.start)], Retyping())
                if detail := _joined(edits + self._rewirings(slice(b.start, b.start + 1))):
                    self._note(level, "changed", [old, new], new.label, detail)
            self._compare_members(BoxPair(old, new, (*level.path, name)))
        elif detail := self._difference(old, new):
            self._note(level, "changed", [old, new], new.label, detail)
        else:
            self.retyped += 1
            self.marks |= {old: "changed", new: "changed"}

    def _difference(self, old: Box, new: Box) -> str:
        """Describe how two operations differ. Empty if they only work on other types."""
        before, after = self.before, self.after
        a, b = before.span(old), after.span(new)
        details, retyping = [], Retyping(old.inputs, new.inputs)
        is_retyped = has_other_inputs(old, new)
        if has_other_result(old, new) and not is_retyped:
            # An array such as `zeros_like(x)` does not read the argument that it is shaped after.
            is_retyped = self._arguments.explains_shape(old.outputs[0], new.outputs[0])
            if not is_retyped:
                details.append(f"{old.outputs[0].type} → {new.outputs[0].type}")
            retyping.add(old.outputs, new.outputs)
        places = self._alignment.places_in_operation(old, new)
        if places is None:
            return _joined([*details, ops_text(before.ops[a], after.ops[b])])
        details += self._edits(old, new, places, retyping)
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
            retyping.add(was.inputs, now.inputs)
            if before.settings[i] != after.settings[j]:
                is_users = is_single or (was is old.node and now is new.node)
                edits += retyping.edits(before.settings[i], after.settings[j], is_users)
        return edits

    def _note(self, level: BoxPair, kind: Kind, boxes: list[Box], name: str, detail: str) -> None:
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

    def _is_more_updating(self, level: BoxPair, kind: Kind, boxes: list[Box]) -> bool:
        """Whether an optimiser only does more, or less, of what it did before."""
        before, after = self.before, self.after
        if not (before if kind == "removed" else after).is_update(boxes[-1]):
            return False
        if kind == "changed":
            old, new = before.ops[before.span(boxes[0])], after.ops[after.span(boxes[1])]
            return len(old) != len(new) and set(old) == set(new)
        return set(before.ops[before.span(level.before)]) == set(after.ops[after.span(level.after)])


def _joined(details: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(details))
    return "; ".join(distinct[:_MOST_DETAILS] + (["…"] if len(distinct) > _MOST_DETAILS else []))
