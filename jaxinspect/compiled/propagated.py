"""The sharding that XLA chose for each intermediate array.

The partitioner erases these, so they are read from a dump of the module just before it runs.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from .hlo import Instruction, Shape, arrays_in, nodes_of_line, parse_instruction
from .replica_groups import parse_groups

Tiling = tuple[tuple[int, ...], tuple[int, ...]]
"""The `parts` and `blocks` of a `Layout`."""
Tiled = tuple[tuple[int, ...], Tiling | None]
"""An array's global shape, and its tiling if that is known."""

_DEFINED = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = ")
_OPERAND = re.compile(r"%([\w.-]+)(?:#(\d+))?")
_TILES = re.compile(r"devices=\[([\d,]+)\](<=\[[\d,]+\](?:T\([\d,]+\))?|[\d,]+)")
_NAMED = re.compile(r"(mesh\[.*?\](?:, device_ids=\(\S+\))?), \[(.*?)\](?:,|$)")
_ONE_DEVICE = re.compile(r"maximal device=(\d+)|maximal_mesh\[device_id=(\d+)")
_NOT_TILED = re.compile(r"\b(manual|unreduced|unknown)\b")
_QUOTED_OR_BRACE = re.compile(r"'[^']*'|[{}]")


class Unpartitioned:
    """The dumped module. A report asks about few of its lines, so each is parsed on demand."""

    def __init__(self, text: str, devices: int) -> None:
        self._lines, self._devices = text.split("\n"), devices
        self._by_name: dict[str, int] = {}
        self._by_node: dict[int, list[int]] = defaultdict(list)
        for number, line in enumerate(self._lines):
            if found := _DEFINED.match(line):
                self._by_name[found[1]] = number
                for node in nodes_of_line(line)[:1]:
                    self._by_node[node].append(number)

    def made_from(self, node: int) -> list[Instruction]:
        found = (parse_instruction(self._lines[x], x) for x in self._by_node.get(node, ()))
        return [x for x in found if x]

    def results(self, instruction: Instruction) -> list[Tiled]:
        shapes = (x.dimensions for x in arrays_in(instruction.shape))
        return [*zip(shapes, tilings_of(instruction, self._devices), strict=True)]

    def operands(self, instruction: Instruction) -> list[Tiled]:
        """Without those that cannot be read."""
        found = []
        for name, element in _OPERAND.findall(instruction.text.partition(")")[0]):
            line = self._by_name.get(name, 0)
            if operand := parse_instruction(self._lines[line], line):
                found += self.results(operand)[int(element or 0) :][:1]
        return found


def tilings_of(instruction: Instruction, devices: int) -> list[Tiling | None]:
    """One for each array that it gives. None for one that is manual, or that cannot be read."""
    _, is_given, rest = instruction.text.partition(", metadata={")[0].partition(", sharding=")
    return _tilings(instruction.shape, rest if is_given else "{replicated}", devices)


@lru_cache(maxsize=1024)
def _tilings(shape: Shape, attributes: str, devices: int) -> list[Tiling | None]:
    ranks, text = [len(x.dimensions) for x in arrays_in(shape)], next(_braced(attributes), "")
    texts = [*_braced(text)] if text.startswith("{") else [text] * len(ranks)
    if len(texts) != len(ranks):
        return [None] * len(ranks)
    return [parse_tiling(x, rank, devices) for x, rank in zip(texts, ranks, strict=True)]


def _braced(text: str) -> Iterator[str]:
    """What is inside each outermost pair of braces."""
    depth = start = 0
    for found in _QUOTED_OR_BRACE.finditer(text):
        if found[0] == "{":
            start, depth = start if depth else found.end(), depth + 1
        elif found[0] == "}":
            depth -= 1
            if not depth:
                yield text[start : found.start()]


def parse_tiling(text: str, rank: int, devices: int) -> Tiling | None:
    """Parse an HLO sharding, without its braces."""
    words = re.sub(r"'[^']*'", "", text)
    if _NOT_TILED.search(words):
        return None
    if found := _ONE_DEVICE.search(words):
        holder = int(found[1] or found[2])
        return (1,) * rank, tuple(0 if x == holder else -1 for x in range(devices))
    if found := _TILES.match(text):
        sizes = tuple(map(int, found[1].split(",")))
        is_iota = found[2].startswith("<=")
        [order] = parse_groups(f"[1,{devices}]{found[2]}" if is_iota else f"{{{{{found[2]}}}}}")
        parts, copies = sizes[:rank], math.prod(sizes[rank:])
        blocks = {device: place // copies for place, device in enumerate(order)}
    elif (found := _NAMED.match(text)) and "'" in found[2]:
        splits = [*_braced(found[2])]
        parts = tuple(len(parse_groups(f"{found[1]} {{{x}}}")[0]) for x in splits)
        groups = parse_groups(f"{found[1]} {{{','.join(splits)}}}")
        blocks = {device: place for group in groups for place, device in enumerate(group)}
    else:
        return ((1,) * rank, (0,) * devices) if found or words.endswith("replicated") else None
    is_sound = len(parts) == rank and blocks.keys() == set(range(devices))
    return (parts, tuple(blocks[x] for x in range(devices))) if is_sound else None
