"""Where a leaf lies in a call's result, as the caller unpacks that and packs it again."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from ...model.paths import Steps, steps_of


@dataclass
class Tree:
    parts: dict[str, "Tree"] = field(default_factory=dict)
    """By attribute, key or index."""
    is_state: bool = True
    """Whether all its leaves are."""


@dataclass(frozen=True)
class Leaf:
    value: Tree
    path: Steps

    def unpacked(self) -> "Leaf":
        """Its place in the part that holds it."""
        return Leaf(self.value.parts[self.path[0]], self.path[1:])

    def packed(self, position: int, length: int) -> "Leaf":
        """Its place in a tuple that holds the value."""
        parts = {str(n): Tree(is_state=False) for n in range(length)} | {str(position): self.value}
        return Leaf(Tree(parts, is_state=False), (str(position), *self.path))


def leaves_of(paths: Sequence[str], state: Container[int]) -> dict[int, Leaf]:
    """For the results at `state`. A path that is not like `result[0].params` says nothing."""
    root, found = Tree(), {}
    for position, path in enumerate(paths):
        steps = tuple(x.strip(".[]'\"") for x in steps_of(path))
        steps, tree = steps[1:] if steps[:1] == ("result",) else (), root
        for step in steps:
            tree = tree.parts.setdefault(step, Tree())
            tree.is_state &= position in state
        if position in state:
            found[position] = Leaf(root, steps)
    return found
