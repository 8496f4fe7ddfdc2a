"""What differs among the arguments, constants or results of two graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..model import Graph, Tensor, Value
from .changes import Change
from .outlines import stem_of
from .sequences import Keys, Pair, align, gaps

Port = tuple[str, Value]


@dataclass(frozen=True)
class PortChange:
    change: Change
    values: tuple[Value, ...]


def arguments_of(graph: Graph) -> list[Port]:
    named = [(x.name or f"argument {number}", x) for number, x in enumerate(graph.inputs)]
    return named + [("constant", value) for value in graph.body.constants]


def results_of(graph: Graph) -> list[Port]:
    names = iter(graph.body.output_names)
    return [(next(names, "") or "result", value) for value in graph.outputs]


def paired(before: Sequence[Port], after: Sequence[Port]) -> list[Pair]:
    if [path for path, _ in before] == [path for path, _ in after]:
        return [(i, i) for i in range(len(before))]
    return align(list(map(_keys, before)), list(map(_keys, after)))


def _keys(port: Port) -> Keys:
    """The keys by which arguments and results are aligned.

    A path counts only with its type: after an insertion it is another array's.
    """
    path, kind = port[0], _text(port[1].type)
    return stem_of(path), (stem_of(path), kind), (path, kind), kind


def compare_ports(before: Sequence[Port], after: Sequence[Port]) -> Iterator[PortChange]:
    pairs = paired(before, after)
    for i, j in pairs:
        (old_path, old), (path, new) = before[i], after[j]
        notes = (
            [f"{_text(old.type)} → {_text(new.type)}"] if _text(old.type) != _text(new.type) else []
        )
        is_renumbered = len(before) != len(after) and stem_of(old_path) == stem_of(path)
        if old_path != path and not is_renumbered:
            notes.append(f"was {old_path}")
        if notes:
            yield PortChange(Change("changed", path, ", ".join(notes)), (old, new))
    for gone, come in gaps(pairs, (len(before), len(after))):
        for path, value in before[gone]:
            yield PortChange(Change("removed", path, _text(value.type)), (value,))
        for path, value in after[come]:
            yield PortChange(Change("added", path, _text(value.type)), (value,))


def _text(tensor: Tensor) -> str:
    """An array's type and partitioning as text, without the device, which varies by machine."""
    sharding = f" {tensor.sharding}" if tensor.sharding and tensor.sharding.parts else ""
    return f"{tensor}{' weak' if tensor.weak else ''}{sharding}"
