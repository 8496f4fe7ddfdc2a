"""Finds the instruction behind a GPU kernel whose event does not name one.

In a CUDA graph every event is labelled with the whole command buffer, and a profiler may drop a
label at any time. A kernel stays unattributed wherever more than one instruction could be meant.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from .hlo import CONTROL, NO_KERNEL, Instruction, Module


class Launch(NamedTuple):
    kernel: str
    label: str
    """The profiler's `hlo_op`."""


class KernelNames:
    def __init__(self, module: Module) -> None:
        self._module = module
        fused = {y for x in module.instructions.values() if x.opcode == "fusion" for y in x.callees}
        self._places: dict[str, tuple[list[Instruction], int]] = {}
        """For each instruction that may launch a kernel, those of its computation and its index."""
        for computation in module.computations.values():
            if computation.name not in fused:
                working = [x for x in computation.instructions if x.opcode not in NO_KERNEL]
                self._places |= {x.name: (working, n) for n, x in enumerate(working)}
        self._owners = {re.sub(r"[.-]", "_", name): name for name in self._places}

    def instructions_of(self, launches: Sequence[Launch]) -> list[str | None]:
        """One for each launch on a stream, in order."""
        found = [self._labelled(x) or self._module.starts.get(x.label) for x in launches]
        if None in found:
            self._by_name(launches, found)
            self._by_neighbours(launches, found)
        return found

    def _labelled(self, launch: Launch) -> str | None:
        instruction = self._module.instructions.get(launch.label)
        is_graph = instruction and instruction.opcode == "call"
        return launch.label if instruction and not is_graph else None

    def _owner(self, launch: Launch) -> str | None:
        return self._owners.get(launch.kernel.removesuffix(".kd"))

    def _by_name(self, launches: Sequence[Launch], found: list[str | None]) -> None:
        """Equal fusions share the kernel of one of them, and take turns in the schedule's order."""
        indices, twins = defaultdict(list), defaultdict(list)
        for index, launch in enumerate(launches):
            if owner := self._owner(launch):
                indices[owner].append(index)
        for name in self._places:
            twins[self._signature(self._module.instructions[name])].append(name)
        for owner, own in indices.items():
            alike = twins[self._signature(self._module.instructions[owner])]
            sharing = [x for x in alike if x == owner or x not in indices]
            is_clear = len(sharing) in (1, len(alike))
            is_ordered = len({id(self._places[x][0]) for x in sharing}) == 1
            if is_clear and is_ordered and not len(own) % len(sharing):
                for turn, index in enumerate(own):
                    found[index] = found[index] or sharing[turn % len(sharing)]

    def _signature(self, instruction: Instruction) -> Hashable:
        if instruction.opcode != "fusion":
            return instruction.name
        return tuple((x.opcode, x.shape) for x in self._module.inside(instruction))

    def _by_neighbours(self, launches: Sequence[Launch], found: list[str | None]) -> None:
        """A library's kernels lie between known ones. A fusion launches only one kernel."""
        known = [n for n, x in enumerate(found) if x in self._places]
        for first, last in pairwise(known):
            (working, start), (other, stop) = (self._places[found[n] or ""] for n in (first, last))
            if working is not other or start >= stop:
                continue
            ends = [x for x in (working[start], working[stop]) if x.opcode != "fusion"]
            possible = [*ends, *working[start + 1 : stop][:2]]
            if len(possible) == 1 and possible[0].opcode not in CONTROL:
                for index in range(first + 1, last):
                    if not (found[index] or self._owner(launches[index])):
                        found[index] = possible[0].name
