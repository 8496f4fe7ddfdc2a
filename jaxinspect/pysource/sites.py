"""Places in Python code: their source text, and what the bytecode around them says."""

import ast
import dis
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from types import CodeType, FrameType

from ..model import Location
from .cells import cell_number, function_name
from .frames import Owner, outward, owner_of

_OPERATORS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Pow: "**", ast.MatMult: "@", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^",
    ast.LShift: "<<", ast.RShift: ">>", ast.USub: "negate", ast.Invert: "~", ast.Eq: "==",
    ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip

_MOST_RECENT = 1024

Span = tuple[int | None, int | None, int | None, int | None]


@dataclass(frozen=True, eq=False)
class Site:
    """One expression in one function. Only a graph needs more than its location."""

    code: CodeType
    offset: int
    span: Span
    owner: Owner
    location: Location

    @cached_property
    def callee(self) -> str:
        """What the source says is called there, such as `jnp.mean` or `+`. Empty if unclear."""
        return _callee(self.text)

    @property
    def text(self) -> str:
        """The expression's source, or an empty string if there is none."""
        return _segment(self.location.lines, self.span)

    @cached_property
    def function_text(self) -> str:
        """The source of a call without its arguments, such as `jax.vmap(self.norm)`."""
        call = _parse(self.text)
        return ast.unparse(call.func) if isinstance(call, ast.Call) else ""

    @cached_property
    def loops(self) -> frozenset[int]:
        return loops_around(self.code, self.offset)


class Sites:
    """Resolves frames, reading each source file once."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[Sequence[str], int | None]] = {}
        self._sites: dict[tuple[CodeType, str, int], Site] = {}
        self._recent: dict[tuple[int, int], tuple[Site, CodeType]] = {}
        """By `id`, since hashing a script's code goes through every function in it."""

    def at(self, code: CodeType, offset: int) -> Site:
        if recent := self._recent.get((id(code), offset)):
            return recent[0]
        # Code objects compare equal across files, so the file is part of the key.
        site = self._sites.get((code, code.co_filename, offset))
        if site is None:
            site = self._sites[code, code.co_filename, offset] = self._resolve(code, offset)
        if len(self._recent) >= _MOST_RECENT:
            self._recent.clear()
        self._recent[id(code), offset] = site, code
        return site

    def locate(self, frames: Iterable[tuple[CodeType, int]]) -> Location | None:
        """The user's innermost frame or, failing that, a library's. `frames` run outward."""
        fallback = None
        for code, offset in frames:
            owner = owner_of(code.co_filename)
            if owner is Owner.USER:
                return self.at(code, offset).location
            if owner is Owner.LIBRARY and fallback is None:
                fallback = code, offset
        return self.at(*fallback).location if fallback else None

    def here(self, frame: FrameType | None = None) -> Location | None:
        return self.locate((x.f_code, x.f_lasti) for x in outward(frame or sys._getframe()))

    def _resolve(self, code: CodeType, offset: int) -> Site:
        spans = _spans(code)
        index = min(max(offset, 0) // 2, len(spans) - 1)
        # The interpreter reports one call at several offsets, as it specialises the bytecode.
        first = index
        while first > 0 and spans[first - 1] == spans[index]:
            first -= 1
        if first * 2 != offset:
            return self.at(code, first * 2)
        lines, cell = self._file(code.co_filename)
        line = spans[index][0] or code.co_firstlineno
        location = Location(code.co_filename, line, function_name(code), cell, lines)
        return Site(code, offset, spans[index], owner_of(code.co_filename), location)

    def _file(self, filename: str) -> tuple[Sequence[str], int | None]:
        if filename not in self._files:
            linecache.checkcache(filename)
            lines, cell = linecache.getlines(filename), cell_number(filename)
            # The cell magic's line ran as a statement, with what the user typed in a comment.
            if lines and (typed := re.match(r"get_ipython.*?  # (%%jaxinspect.*)", lines[0])):
                lines = [typed[1] + "\n", *lines[1:]]
            self._files[filename] = lines, cell
        return self._files[filename]


@lru_cache(maxsize=2048)
def _spans(code: CodeType) -> list[Span]:
    return list(code.co_positions())


def loops_around(code: CodeType, offset: int) -> frozenset[int]:
    """The bytecode loops around an instruction, each by the offset of its jump back."""
    return frozenset(end for start, end in _backward_jumps(code) if start <= offset <= end)


@lru_cache(maxsize=2048)
def _backward_jumps(code: CodeType) -> list[tuple[int, int]]:
    return [(x.argval, x.offset) for x in dis.get_instructions(code) if "BACKWARD" in x.opname]


@cache
def is_standard(filename: str) -> bool:
    """Whether a file is part of Python's own library, which only passes calls on."""
    folder = sysconfig.get_path("stdlib")
    return filename.startswith((folder, "<frozen ")) and "-packages" not in filename


def _segment(lines: Sequence[str], span: Span) -> str:
    first, last, start, end = span
    if first is None or last is None or start is None or not 0 < first <= last <= len(lines):
        return ""
    rows = [line.encode() for line in lines[first - 1 : last]]  # Columns count bytes.
    rows[-1] = rows[-1][:end]
    return b"".join(rows)[start:].decode(errors="replace")


def _parse(source: str) -> ast.AST | None:
    for text in (f"({source})", source):
        try:
            statement = ast.parse(text).body[0]
        except (SyntaxError, ValueError, IndexError):
            continue
        return statement.value if isinstance(statement, ast.Expr) else statement
    return None


def _callee(source: str) -> str:
    match _parse(source):
        case ast.BinOp(op=op) | ast.UnaryOp(op=op) | ast.AugAssign(op=op) | ast.Compare(ops=[op]):
            return _OPERATORS.get(type(op), "")
        case ast.Subscript():
            return "index"
        case ast.Attribute(attr=name):
            return f".{name}"
        case ast.Call(func=ast.Attribute(value=ast.Name(id=holder), attr=name)):
            return f"{holder}.{name}"
        case ast.Call(func=ast.Attribute(attr=name)):
            return f".{name}"
        case ast.Call(func=ast.Name(id=name)):
            return name
    return ""


def library_lines(sites: Iterable[Site]) -> tuple[Location, ...]:
    """The lines of installed packages beneath the user's. Both run from the innermost outward."""
    beneath = takewhile(lambda site: site.owner is not Owner.USER, sites)
    return tuple(x.location for x in beneath if not is_standard(x.code.co_filename))


def at_user() -> str:
    """The start of an error message: the user's line."""
    location = Sites().here()
    return f"At {location}: " if location else ""
