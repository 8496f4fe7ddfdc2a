"""The HLO of an executable, with the names that its text leaves out.

The profiler and the buffer assignment use those. The fields' numbers are those of `hlo.proto`.
"""

from typing import Any

from .hlo import Module
from .protobuf import Message, first


def module_of(compiled: Any) -> Module:
    """The optimised, scheduled HLO."""
    text = compiled.as_text() or ""
    return Module(text, starts_in(module_proto_of(compiled)) if "-start(" in text else None)


def module_proto_of(compiled: Any) -> bytes:
    [own, *_] = compiled.runtime_executable().hlo_modules()
    return bytes(own.as_serialized_hlo_module_proto())


def starts_in(module_proto: bytes) -> dict[str, str]:
    """By the name of each instruction that runs asynchronously, that of the one that starts it."""
    computations = {x.number(5): x.parts(2) for x in Message(module_proto).messages(3)}
    instructions = (x for each in computations.values() for x in each)
    return {
        first(member, 1).decode(): start.text(1)
        for start in (Message(x) for x in instructions if first(x, 2) == b"async-start")
        for member in computations[start.numbers(38)[0]]
        if first(member, 2) != b"parameter"
    }
