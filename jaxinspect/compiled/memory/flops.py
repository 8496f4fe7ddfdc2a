"""The arithmetic of one call on one device. XLA's own count takes the body of a loop once."""

import math
import re
from typing import Any

from ..hlo import Instruction, Module

_CONTRACTED = re.compile(r"lhs_contracting_dims=\{([\d,]*)\}")
_KERNEL_LABELS = re.compile(r"dim_labels=\w+_(\w+)->")
_ARITHMETIC = """abs add and clamp compare convert divide maximum minimum multiply negate not or
    remainder select shift-left shift-right-arithmetic shift-right-logical sign subtract xor"""
_ONE_EACH = frozenset(_ARITHMETIC.split())


def flops_of(compiled: Any, module: Module) -> float:
    """XLA's count, and that of each further step of the loops whose length it knows."""
    counted = (compiled.cost_analysis() or {}).get("flops", -1)
    if not any(x.opcode == "while" for x in module.instructions.values()) and counted >= 0:
        return float(counted)
    once, every = _flops_in(module, module.entry.instructions)
    return float(max(counted, once) + every - once)


def _flops_in(module: Module, instructions: list[Instruction]) -> tuple[int, int]:
    """With the body of each loop counted once, and at every step."""
    once = every = 0
    for x in instructions:
        inside = module.inside(x)
        first, total = _flops_in(module, inside) if inside else (_own_flops(module, x),) * 2
        steps = x.trip_count if x.opcode == "while" else None
        once, every = once + first, every + total * (1 if steps is None else steps)
    return once, every


def _own_flops(module: Module, instruction: Instruction) -> int:
    opcode, text = instruction.opcode, instruction.text
    if opcode in _ONE_EACH:
        return instruction.size
    operands = [
        module.instructions[x] for x in instruction.operands[:2] if x in module.instructions
    ]
    if opcode == "dot" and operands and (axes := _CONTRACTED.search(text)):
        sizes = (operands[0].dimensions[int(x)] for x in axes[1].split(",") if x)
        return 2 * instruction.size * math.prod(sizes)
    if opcode == "convolution" and len(operands) > 1 and (labels := _KERNEL_LABELS.search(text)):
        pairs = zip(labels[1], operands[1].dimensions, strict=False)
        return 2 * instruction.size * math.prod(n for label, n in pairs if label != "o")
    return operands[0].size if opcode in ("reduce", "reduce-window") and operands else 0
