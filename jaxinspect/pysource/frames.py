"""Python frames: whether their code is the user's, a library's or JAX's, and their locals."""

import inspect
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache
from importlib.metadata import PathDistribution
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import jax
import jaxlib

from .._jax import frames


class Owner(Enum):
    """Whose code a file holds."""

    USER = "user"
    LIBRARY = "library"
    JAX = "jax"
    """JAX and jaxinspect: frames that are never shown."""


def _folders(*paths: str | Path) -> tuple[str, ...]:
    return tuple(
        os.path.join(form, "") for path in paths for form in (path, os.path.realpath(path))
    )


_JAX = _folders(jax.__path__[0], jaxlib.__path__[0], Path(__file__).parent.parent)
_COMMAND = os.path.join(sysconfig.get_path("scripts"), "jaxinspect")
_INSTALLED = _folders(sysconfig.get_path("stdlib"), site.getusersitepackages())
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_GENERATED = ("<frozen ", "<@beartype", "<attrs generated", "<decorator-gen")
_user_packages: list[str] = []
_lock = threading.Lock()


@cache
def owner_of(filename: str) -> Owner:
    if filename.startswith(_JAX) or filename == _COMMAND:
        return Owner.JAX
    if module := installed_module(filename):
        is_users = any(f"{module}.".startswith(f"{name}.") for name in user_packages())
        return Owner.USER if is_users else Owner.LIBRARY
    return Owner.LIBRARY if filename.startswith(_INSTALLED + _GENERATED) else Owner.USER


def installed_module(filename: str) -> str:
    """The dotted name of a file that was installed. Empty for any other file."""
    path = Path(filename)
    for folder in path.parents:
        parts = path.relative_to(folder).parts
        is_searched = str(folder) in sys.path
        if folder.name in _PACKAGE_FOLDERS or (is_searched and parts[0] in _installed_in(folder)):
            return ".".join(parts).removesuffix(".py")
    return ""


@cache
def _installed_in(folder: Path) -> set[str]:
    """The packages that `pip install --target` has put there, perhaps beside the user's code."""
    found = map(PathDistribution, folder.glob("*.dist-info"))
    return {file.parts[0] for x in found for file in x.files or ()}


def user_packages() -> tuple[str, ...]:
    """The installed packages that count as the user's own at present."""
    return tuple(_user_packages)


@contextmanager
def counted_as_users(packages: Sequence[str]) -> Iterator[None]:
    """Count installed packages as the user's code, on all threads. Uses may overlap."""
    if not packages:
        yield
        return
    with _lock:
        _user_packages.extend(packages)
        owner_of.cache_clear()
    try:
        yield
    finally:
        with _lock:
            for name in packages:
                _user_packages.remove(name)
            owner_of.cache_clear()


def is_jax(frame: FrameType) -> bool:
    return owner_of(frame.f_code.co_filename) is Owner.JAX


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame`, its caller, and so on."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_positions() -> list[tuple[CodeType, int]]:
    """The code and instruction offset of each of the user's frames, innermost first."""
    positions = ((x.f_code, x.f_lasti) for x in outward(sys._getframe(1)))
    return [x for x in positions if owner_of(x[0].co_filename) is Owner.USER]


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's local variables that leaves no reference behind in the frame."""
    view = frame.f_locals
    copy = dict(view)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        # The snapshot would keep deleted tracers alive, which JAX's leak checker would report.
        view.clear()
    return copy


def frames_of(traceback: Any) -> list[tuple[CodeType, int]]:
    """The code and instruction offset of each frame in an equation's traceback, innermost first."""
    return [] if traceback is None else list(zip(*traceback.raw_frames(), strict=True))


def raised_at(error: BaseException) -> list[tuple[CodeType, int]]:
    """The frames of its traceback, innermost first."""
    frames, link = [], error.__traceback__
    while link is not None:
        frames.append((link.tb_frame.f_code, link.tb_lasti))
        link = link.tb_next
    return frames[::-1]


def starts_staging(code: CodeType) -> bool:
    """Whether this is a function of JAX's that opens a new jaxpr."""
    return code.co_name in frames.STARTS_STAGING
