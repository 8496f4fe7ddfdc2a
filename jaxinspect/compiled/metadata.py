"""Lines and phases from the metadata of HLO that carries no node ids."""

import ast
import linecache
import re
from contextlib import suppress
from typing import Any

from ..model import Location
from ..model.graph import Phase
from ..pysource.cells import cell_number
from ..pysource.frames import Owner, owner_of
from ..pysource.functions import layers_of
from ..pysource.peeking import peek
from .hlo import Instruction, Module

_QUOTED = r'"((?:[^"\\]|\\.)*)"'
_TABLE = re.compile(r"^(FileNames|FunctionNames|FileLocations|StackFrames)\n((?:\d+ .*\n)*)", re.M)
_FRAME_ID = re.compile(r"\bstack_frame_id=(\d+)")
_SOURCE = re.compile(rf"\bsource_file={_QUOTED} source_line=(\d+)")
_BACKWARD = re.compile(r'op_name="(?:[^"\\]|\\.)*?(?<![^/("])transpose\(')


def phase_in(instruction: Instruction) -> Phase:
    return "backward" if _BACKWARD.search(instruction.text) else "forward"


class SourceLines:
    """Later releases of XLA print tables of whole stacks, and earlier ones a file and a line."""

    def __init__(self, module: Module) -> None:
        self._tables = {
            name: {int(row.partition(" ")[0]): row.partition(" ")[2] for row in rows.splitlines()}
            for name, rows in _TABLE.findall(module.text)
        }
        self._frames: dict[int, Location | None] = {}

    def of(self, instruction: Instruction) -> Location | None:
        """The user's innermost line or, failing that, a library's."""
        if found := _SOURCE.search(instruction.text):
            return location_at(_unescaped(found[1]), int(found[2]), "")
        found = _FRAME_ID.search(instruction.text)
        if found and int(found[1]) not in self._frames:
            stack = self._stack(int(found[1]))
            users = [x for x in stack if owner_of(x.file) is Owner.USER]
            self._frames[int(found[1])] = next(iter(users or stack), None)
        return self._frames[int(found[1])] if found else None

    def _stack(self, number: int) -> list[Location]:
        stack = []
        with suppress(KeyError):
            while number:
                frame = _numbers(self._tables["StackFrames"][number])
                place = _numbers(self._tables["FileLocations"][frame["file_location_id"]])
                file = self._tables["FileNames"][place["file_name_id"]]
                function = self._tables["FunctionNames"][place["function_name_id"]]
                name = _unescaped(function[1:-1]).rpartition(".")[2]
                stack.append(location_at(_unescaped(file[1:-1]), place["line"], name))
                # The text gives a parent's id plus one, so the outermost frame has 1.
                number = min(frame["parent_frame_id"] - 1, number - 1)
        return stack


def _numbers(row: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", row)}


def _unescaped(text: str) -> str:
    """XLA writes a string as C does, with octal escapes for the bytes of UTF-8."""
    with suppress(SyntaxError, ValueError):
        return str(ast.literal_eval(f'b"{text}"').decode())
    return text


def definition_of(function: Any) -> Location | None:
    """The first line of the innermost function behind some wrappers."""
    code = peek(layers_of(function)[-1], "__code__") if function else None
    return code and location_at(code.co_filename, code.co_firstlineno, code.co_name)


def location_at(file: str, line: int, function: str) -> Location:
    return Location(file, line, function, cell_number(file), linecache.getlines(file))
