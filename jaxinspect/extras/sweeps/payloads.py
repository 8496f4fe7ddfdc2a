"""Serialises what is sent to a Ray worker and back, as bytes that are unpickled on demand."""

import io
import linecache
import pickle
from dataclasses import dataclass, replace
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

from ray import cloudpickle

from ...pysource import cells
from ...pysource.frames import Owner, owner_of
from .results import Result, headline


@dataclass(frozen=True)
class Payload:
    """A pickle, with the source of its functions: a worker cannot read a notebook's cells."""

    data: bytes
    sources: dict[str, tuple[list[str], int | None]]

    def open(self) -> Any:
        for file, (lines, cell) in self.sources.items():
            linecache.cache[file] = sum(map(len, lines)), None, lines, file
            cells.foreign_cells[file] = cell
        return pickle.loads(self.data)


def wrap(value: Any) -> Payload:
    files = set()

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, CodeType) and owner_of(part.co_filename) is Owner.USER:
                files.add(part.co_filename)
            reduced = super().reducer_override(part)
            is_function = isinstance(part, FunctionType) and isinstance(reduced, tuple)
            if is_function and owner_of(part.__globals__.get("__file__") or "") is Owner.JAX:
                return _in_its_module(part.__globals__["__name__"], *reduced)
            return reduced

    Pickler(data := io.BytesIO()).dump(value)
    return Payload(
        data.getvalue(), {x: (linecache.getlines(x), cells.cell_number(x)) for x in files}
    )


def _in_its_module(name: str, _make: Any, parts: Any, state: Any, *rest: Any) -> tuple[Any, ...]:
    """Pickle a closure of JAX's by its module. With copied globals it would miss our hooks."""
    (code, _, *others), (attributes, slots) = parts, state
    return _function_of, (code, name, *others), (attributes, slots | {"__globals__": {}}), *rest


def _function_of(code: CodeType, module: str, *others: Any) -> FunctionType:
    return FunctionType(code, vars(import_module(module)), *others)


def pack(result: Result) -> tuple[Result, bytes]:
    """Pickle the value and the error apart, so that the recording arrives even if they cannot."""
    try:
        outcome = cloudpickle.dumps((result.value, result.error and _portable(result.error)))
    except Exception as error:
        outcome = pickle.dumps((None, _unsendable(error)))
    return replace(result, value=None, error=None), outcome


def unpack(result: Result, outcome: bytes) -> Result:
    try:
        result.value, result.error = pickle.loads(outcome)
    except Exception as error:
        result.error = _unsendable(error)
    return result


def _unsendable(error: Exception) -> Exception:
    return TypeError(
        f"The task's result could not be sent back from its worker ({headline(error)}). "
        "Return arrays and plain data."
    )


def _portable(error: BaseException) -> Any:
    """Return an error that survives pickling. Many do not, including JAX's."""
    for candidate in (error, _Rebuilt(error)):
        try:
            if str(pickle.loads(cloudpickle.dumps(candidate))) == str(error):
                return candidate
        except Exception:
            continue
    return RuntimeError(headline(error))


@dataclass(frozen=True)
class _Rebuilt:
    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self.error), str(self.error))


def _rebuild(kind: type[BaseException], text: str) -> BaseException:
    return kind.__new__(kind, text)
