"""What XLA tells of a compilation only by writing files."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .._jax import config

T = TypeVar("T")
_PARTITIONER = "spmd-partitioning"


class Dump(NamedTuple):
    """A part is empty unless it was asked for and the back end wrote it."""

    unpartitioned: str = ""
    """The module just before it is partitioned, with the sharding of every array."""
    assigned: bytes = b""
    """An `HloProto`: the optimised module, and its buffer assignment."""


def compile_with_dump(
    compile: Callable[[dict[str, Any]], T], *, shardings: bool = False, buffers: bool = False
) -> tuple[T, Dump]:
    """`compile` is given the compiler options to add."""
    if not (shardings or buffers):
        return compile({}), Dump()
    # An executable from the persistent cache would come without its dump.
    uncached = config.persistent_cache_min_compile_time_secs(math.inf)
    with tempfile.TemporaryDirectory(prefix="jaxinspect-") as folder, uncached:
        options: dict[str, Any] = {"xla_dump_to": folder}
        if shardings:
            options |= {"xla_dump_hlo_pass_re": f"{_PARTITIONER}$", "xla_dump_hlo_as_text": True}
        if buffers:
            options |= {"xla_dump_hlo_as_proto": True}
        compiled = compile(options)
        text = _first(folder, f"*.before_*{_PARTITIONER}.txt").decode("utf-8", "replace")
        return compiled, Dump(text, _first(folder, "*after_optimizations.hlo.pb"))


def _first(folder: str, pattern: str) -> bytes:
    """Modules are numbered. Those that a GPU's compiler tries out come after the program."""
    path = min(Path(folder).glob(pattern), default=None)
    return path.read_bytes() if path else b""
