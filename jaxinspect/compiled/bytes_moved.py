"""The bytes that one HLO instruction reads and writes."""

from collections import Counter

from .arithmetic import is_library_product
from .hlo import Instruction, Module, arrays_in

_UPDATE_OF = {"dynamic-update-slice": 1, "scatter": 2}
"""These write in place. Each has the position of the operand that it writes."""
_READS_ALL = {"reduce", "reduce-window", "select-and-scatter", "dot", "convolution", "sort"}
_READS_ALL |= {"fusion", "custom-call"}


def bytes_moved(module: Module, instruction: Instruction) -> int:
    """Each operand once, and of one that is only sliced or updated, only that part."""
    members = module.inside(instruction) if instruction.opcode == "fusion" else []
    if members:
        sources = [x for x in members if x.opcode == "parameter"]
    else:
        sources = [*map(module.instructions.__getitem__, {*_operands(module, instruction)})]
        members = [instruction]
    root = members[-1]
    results = [module.instructions[x] for x in root.operands] if root.opcode == "tuple" else [root]
    written = [_written(module, x) for x in results]
    wanted = Counter({x.name: x.size for x in results})
    for member in reversed(members):
        if member.opcode == "tuple":
            continue
        count = min(wanted[member.name], member.size)
        for position, name in enumerate(_operands(module, member)):
            whole = module.instructions[name].size
            if member.opcode in _UPDATE_OF:
                wanted[name] += whole if position else 0
            else:
                wanted[name] += whole if member.opcode in _READS_ALL else count
    read = (_nbytes(x) * min(wanted[x.name], x.size) // max(x.size, 1) for x in sources)
    return sum(read) + sum(written)


def _operands(module: Module, instruction: Instruction) -> list[str]:
    return [x for x in instruction.operands if x in module.instructions]


def _written(module: Module, result: Instruction) -> int:
    source = result
    while source.opcode == "bitcast" and (operands := _operands(module, source)):
        source = module.instructions[operands[0]]
    if source.opcode in _UPDATE_OF:
        return _nbytes(module.instructions[source.operands[_UPDATE_OF[source.opcode]]])
    if is_library_product(result):  # Its last result is a workspace.
        return next(arrays_in(result.shape)).nbytes
    return _nbytes(result)


def _nbytes(instruction: Instruction) -> int:
    return sum(x.nbytes for x in arrays_in(instruction.shape))
