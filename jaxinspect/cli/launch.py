"""Runs a script or a module in this process, as `python` itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from .terminal import RefusalError

# What the interpreter calls. `run_module` would take `__main__` away again when it returns.
_run_as_main: Callable[..., object] = runpy._run_module_as_main  # type: ignore[attr-defined]


def prepare(target: Sequence[str]) -> Callable[[], object]:
    """Set up `__main__`, `sys.argv` and `sys.path` for `SCRIPT ARGS` or `-m MODULE ARGS`."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):  # Later, it would hide the script's own, which are made lazily.
        main.__annotations__ = {}
    name, *arguments = target
    path = os.path.join(os.getcwd(), name)
    start: Callable[[], object]
    if name == "-m":
        first, start = os.getcwd(), partial(_run_as_main, arguments.pop(0))
    elif pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        first, start = path, partial(_run_as_main, "__main__", False)
    else:
        try:
            source = Path(path).read_bytes()
        except OSError as error:
            raise RefusalError(f"cannot read {name}: {error.strerror}.") from None
        first, start = os.path.dirname(os.path.realpath(path)), partial(_run, main, path, source)
    if not sys.flags.safe_path:
        sys.path[0] = first
    elif first == path:
        sys.path.insert(0, first)
    sys.argv = [name, *arguments]
    sys.orig_argv = [sys.executable, *target]
    sys.modules["__main__"] = main
    return start


def _run(main: ModuleType, path: str, source: bytes) -> None:
    """Compile and run a script's bytes.

    Given bytes, the compiler itself heeds a BOM, a coding line and any line ending.
    """
    is_compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __loader__=loader)
    if sys.version_info < (3, 15):
        vars(main).update(__cached__=None)
    code = loader.get_code("__main__") if is_compiled else None
    exec(code or compile(source, path, "exec", dont_inherit=True), vars(main))


def execute(start: Callable[[], object]) -> BaseException | None:
    """Run it, print how it ended, and wait for its threads. Returns what it raised."""
    error = None
    try:
        start()
    except BaseException as raised:
        error = raised
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
    elif error:
        _print_traceback(error)
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except KeyboardInterrupt as interrupt:
        _print_traceback(interrupt)
    return error


def _print_traceback(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
    try:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    except BaseException:  # The recording is still to be written.
        sys.__excepthook__(type(error), error, frames)


def status_of(error: BaseException | None) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return int(error is not None)


def end_as_interrupted() -> NoReturn:
    """End the process as an uncaught Ctrl+C would.

    Python then runs the exit handlers, and dies of SIGINT. No traceback of ours is printed.
    """
    sys.excepthook = lambda *_: None
    raise KeyboardInterrupt
