"""The bytes of a file: a header line, a line of tables and the arrays, all in gzip."""

import gzip
import io
import json
import re
import zlib
from typing import Any, BinaryIO

from .._version import __version__
from . import limits, versions
from .limits import UnreadableError, damaged, past_limit
from .tables import Document

_GZIP = b"\x1f\x8b"
_UNPACKED = b'{"format":"jaxinspect"'
_HEADER_BYTES = 4096
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_FOREIGN = "is not a jaxinspect recording. Make one with rec.save(path) or `jaxinspect run -o`."
_CUT_SHORT = "is cut short. Copy or record it again."


def pack(document: Document) -> bytes:
    header = {"format": "jaxinspect", "version": versions.NEWEST, "writer": __version__}
    text = b"".join(map(_line, (header | {"array_bytes": len(document.data)}, document.tables)))
    # Counting every bracket is quick, and seldom leaves a doubt.
    is_crowded = text.count(b"[") + text.count(b"{") > limits.CONTAINERS and (
        _brackets(text).count(b"[") > limits.CONTAINERS
    )
    if is_crowded or len(text) > limits.TEXT_BYTES or len(document.data) > limits.ARRAY_BYTES:
        raise ValueError(
            f"This recording is too large to save: {len(text):,} bytes of tables and "
            f"{len(document.data):,} of arrays. Record it with a lower max_equations or max_bytes."
        )
    packed = gzip.compress(text, 3, mtime=0)
    if len(text) > _room_for(len(packed)):  # It would be taken for a bomb.
        packed = gzip.compress(text, 0, mtime=0)
    # Floats hardly compress, and zeros compress too well.
    return packed + (gzip.compress(document.data, 0, mtime=0) if document.data else b"")


def _line(data: object) -> bytes:
    text = json.dumps(data, separators=(",", ":"), check_circular=False, allow_nan=False)
    return text.encode() + b"\n"


def _room_for(size: int) -> int:
    return limits.FREE_BYTES + limits.EXPANSION * size


def unpack(file: BinaryIO) -> Document:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if not (start := file.read(len(_UNPACKED))).startswith(_GZIP):
        raise UnreadableError(_why_not_gzip(start))
    file.seek(0)
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as stream:
            return _read(stream, size)
    except EOFError:
        raise UnreadableError(_CUT_SHORT) from None
    except (gzip.BadGzipFile, zlib.error):
        raise damaged("its compressed data does not unpack") from None


def _why_not_gzip(start: bytes) -> str:
    if not start:
        return "is empty. Copy or record it again."
    if start == _UNPACKED:  # As some browsers and servers do to a download.
        return "has been unpacked. Compress it again with gzip."
    return _CUT_SHORT if _GZIP.startswith(start) else _FOREIGN


def _read(stream: gzip.GzipFile, size: int) -> Document:
    version, array_bytes = _header(stream.readline(_HEADER_BYTES))
    if array_bytes > limits.ARRAY_BYTES:
        raise past_limit(f"its arrays take more than {limits.ARRAY_BYTES >> 30} GiB")
    room = _room_for(size) - array_bytes
    text = stream.readline(max(min(room, limits.TEXT_BYTES), 0) + 1)
    if len(text) > limits.TEXT_BYTES:
        raise past_limit(f"its tables take more than {limits.TEXT_BYTES >> 20} MiB")
    if len(text) > room:
        # Unpacking an honest file to its end is cheap, and tells whether it was cut short.
        stream.seek(_room_for(size))
        raise past_limit(f"it unpacks to more than {limits.EXPANSION} times its size")
    data = stream.read(array_bytes + 1)  # Reading to the end checks the checksum.
    if len(data) < array_bytes or not text.endswith(b"\n"):
        raise UnreadableError(_CUT_SHORT)
    return versions.upgraded(Document(_parse(text), data), version)


def _header(line: bytes) -> tuple[int, int]:
    try:
        header = _parse(line)
    except UnreadableError:
        header = None
    if not isinstance(header, dict) or header.get("format") != "jaxinspect":
        raise UnreadableError(_FOREIGN)
    version, array_bytes = header.get("version"), header.get("array_bytes")
    if type(version) is int and version > versions.NEWEST:
        raise UnreadableError(
            f"is in format {version}, and jaxinspect {__version__} reads formats up to "
            f"{versions.NEWEST}. Upgrade jaxinspect."
        )
    if type(version) is not int or version < 1 or type(array_bytes) is not int or array_bytes < 0:
        raise damaged("its header has no valid version or array_bytes")
    return version, array_bytes


def _brackets(text: bytes) -> bytes:
    """The brackets of JSON text that are outside strings, all made square."""
    return _STRING.sub(b"", text).translate(bytes.maketrans(b"{}", b"[]"), _NOT_BRACKETS)


def _parse(text: bytes) -> Any:
    """Parse JSON within the format's limits.

    The brackets are looked at first, as the parser has no limits of its own.
    """
    brackets = _brackets(text)
    if brackets.count(b"[") > limits.CONTAINERS:
        raise past_limit(f"it has more than {limits.CONTAINERS:,} lists and objects")
    for _ in range(limits.JSON_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets or brackets.count(b"[") > limits.JSON_DEPTH:
        raise past_limit(f"its JSON is nested more than {limits.JSON_DEPTH} deep")
    try:
        return json.loads(text.decode(), parse_constant=int)  # Which refuses NaN.
    except ValueError:
        raise damaged("its tables are not valid JSON") from None
