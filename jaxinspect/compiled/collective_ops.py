"""The collective instructions of an HLO module, and how often each runs."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .hlo import ArrayShape, Instruction, Module, arrays_in

_KINDS = re.compile(
    r"(all-reduce|all-gather|all-to-all|ragged-all-to-all|reduce-scatter|collective-[a-z]+|send)"
    r"(?:-start)?"
)
_NAMES_DEVICES = re.compile(r"\b(replica_groups|source_target_pairs)=")


@dataclass
class CollectiveOp:
    instruction: Instruction
    kind: str
    results: list[ArrayShape]
    count: int = 0
    is_count_exact: bool = True


def collective_ops(
    module: Module, length_of: Callable[[Instruction], int | None] = lambda _: None
) -> list[CollectiveOp]:
    """In the order that they first run. `length_of` is asked about a loop that XLA cannot count."""
    found: dict[str, CollectiveOp] = {}

    def visit(instructions: list[Instruction], count: int, is_exact: bool) -> None:
        for instruction in instructions:
            if kind := kind_of(instruction):
                new = CollectiveOp(instruction, kind, [*_results(instruction, kind)])
                op = found.setdefault(instruction.name, new)
                op.count, op.is_count_exact = op.count + count, op.is_count_exact and is_exact
                continue
            steps: int | None = 1
            if instruction.opcode == "while":
                steps = instruction.trip_count
                steps = length_of(instruction) if steps is None else steps
            is_certain = is_exact and steps is not None and instruction.opcode != "conditional"
            # The rest of an asynchronous call names the same computation as its start.
            if instruction.opcode not in ("async-update", "async-done"):
                for name in instruction.callees:
                    if callee := module.computations.get(name):
                        visit(
                            callee.instructions, count * (1 if steps is None else steps), is_certain
                        )

    visit(module.entry.instructions, 1, True)
    return [*found.values()]


def kind_of(instruction: Instruction) -> str | None:
    """None unless it starts a collective. One of a kind that is new to us goes by its opcode."""
    opcode = instruction.opcode
    if opcode.endswith(("-done", "-update")):
        return None
    if found := _KINDS.fullmatch(opcode):
        return None if "is_host_transfer=true" in instruction.text else found[1]
    if "_groups=" in instruction.text or "_pairs=" in instruction.text:
        attributes = re.sub(r'"(?:[^"\\]|\\.)*"', "", instruction.text)
        return opcode.removesuffix("-start") if _NAMES_DEVICES.search(attributes) else None
    return None


def _results(instruction: Instruction, kind: str) -> Iterator[ArrayShape]:
    """An asynchronous start gives its operands, its results and some scratch space."""
    shape = instruction.shape
    if isinstance(shape, tuple) and kind == "send":
        return arrays_in(shape[0])
    return arrays_in(shape[1] if isinstance(shape, tuple) and instruction.holds_operands else shape)


def unread_collectives(module: Module) -> list[str]:
    """The lines that name groups of devices, and that could not be parsed as instructions."""
    parsed = {x.line for x in module.instructions.values()}
    lines = enumerate(module.text.split("\n"))
    return [x for n, x in lines if n not in parsed and x[:1] == " " and _NAMES_DEVICES.search(x)]
