"""Saving a log and loading it."""

import io
import os
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ..model import Log
from ..model.text import printable
from . import container
from .limits import UnreadableError
from .tables import document_of, log_of

FilePath = str | os.PathLike[str]


def to_bytes(log: Log) -> bytes:
    return container.pack(document_of(log))


def from_bytes(data: bytes) -> Log:
    return _read(io.BytesIO(data), "The recording")


def read(path: FilePath) -> Log:
    with Path(path).open("rb") as file:
        if file.seekable():
            return _read(file, os.fspath(path))
        with tempfile.TemporaryFile() as copy:  # A pipe, as from `<(ssh host cat run.jir)`.
            shutil.copyfileobj(file, copy)
            return _read(copy, os.fspath(path))


def _read(file: BinaryIO, name: str) -> Log:
    try:
        return log_of(container.unpack(file))
    except UnreadableError as error:
        message = printable(f"{name} {error}")
    raise ValueError(message)


def write(path: FilePath, data: bytes) -> None:
    """Replace a file atomically.

    A reader finds the old file or the whole new one, however this process ends.
    """
    if is_special(path):
        Path(path).write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = _draft_beside(target)
    try:
        with draft.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def check_writable(path: FilePath) -> None:
    """Raise the `OSError` that `write` would, and leave nothing behind."""
    if os.path.exists(path) and not Path(path).is_fifo():
        Path(path).open("ab").close()
    if not is_special(path):
        draft = _draft_beside(Path(os.path.realpath(path)))
        draft.touch()
        draft.unlink()


def is_special(path: FilePath) -> bool:
    """Whether a path is a device or a pipe, which must be written to and not replaced."""
    return Path(path).exists() and not Path(path).is_file()


def _draft_beside(target: Path) -> Path:
    return target.with_name(f".jaxinspect-{uuid.uuid4().hex[:12]}.tmp")
