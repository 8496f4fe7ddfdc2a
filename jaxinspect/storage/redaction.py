"""A log for sharing, built only from what is known to be safe.

`KEPT` says what becomes of every column. A column that it lacks stops the copy, and fails a test.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import PureWindowsPath
from typing import Any

from ..model import Log
from ..model.tensor import IN_TYPE
from .columns import Column
from .names import Names
from .retelling import retell
from .schema import TABLES
from .tables import Document, Tables, document_of, log_of

Rule = Callable[[Names, Any], Any]
"""Gives the cell of the copy for a cell of the original."""

_WORDS = re.compile(r"[a-z_. -]*")
_DEVICE = re.compile(r"(\w+(:\d+)?)?")
_VERSION = re.compile(r"\d[\w.+]*")
_DTYPE = re.compile(r"\w+(<\w+>)?")
_DIMENSION = re.compile(r"[\w ,()*+^-]+")
_HASH_OR_NUMBER = re.compile(r"[0-9a-f]{16}|[\d.e+j()-]*|[-(]?(inf|nan)[\w.+()-]*|True|False")
_WRAPPED_LITERAL = re.compile(r"TypedInt\(-?\d+, dtype=\w+\)|\w+(<\w+>)?\[[\d,]*\](\(…\))?")
_AXIS = r"(?:'\w+'|None|UNCONSTRAINED|[(), ])"
_MESH = r"mesh\((\w+=\d+(, )?)*\)"
_SHARDING = re.compile(
    rf"P\({_AXIS}*\) over {_MESH}( of devices [\d, …]+)?|(\w+:\d+(, )?)+|one shard"
    rf"|{IN_TYPE}(({_MESH}|explicit|manual|host memory)(, )?)+"
)
_ERROR_TYPE = re.compile(r"[A-Za-z_]\w*(?=: |\n|$)")


def _matching(*patterns: re.Pattern[str]) -> Rule:
    def rule(names: Names, text: str | None) -> str | None:
        is_safe = text is None or any(x.fullmatch(text) for x in patterns)
        return text if is_safe else names.stand_in(text or "")

    return rule


def _keyed(keys: Rule, values: Rule = lambda _, cell: cell) -> Rule:
    return lambda names, cell: {keys(names, k): values(names, x) for k, x in cell.items()}


def _each(rule: Rule) -> Rule:
    return lambda names, cell: [rule(names, item) for item in cell]


def _left_out(blank: Callable[[], Any]) -> Rule:
    return lambda _names, _cell: blank()


def _error_type(_: Names, error: str | None) -> str | None:
    """The name of the exception class with which an error's text begins."""
    found = _ERROR_TYPE.match(error or "")
    return error and (found[0] if found else "An error")


def _dimension(names: Names, size: int | str) -> int | str:
    return size if isinstance(size, int) or _DIMENSION.fullmatch(size) else names.stand_in(size)


def _port(_: Names, address: str) -> str:
    return found[0] if (found := re.search(r":\d+$", address)) else ""


def _file_name(_: Names, file: str) -> str:
    return PureWindowsPath(file).name


_NAME: Rule = Names.name
_PATH: Rule = Names.path
_VALUE: Rule = Names.value
_OURS = _matching(_WORDS)  # A word that jaxinspect chooses from a list of its own.
_NO_TEXT, _NO_ITEMS, _NO_KEYS = _left_out(str), _left_out(list), _left_out(dict)
_NONE = _left_out(lambda: None)
_RETOLD: Rule = lambda _, text: text and "…"  # noqa: E731
"""Prose quotes source and values, so `retell` writes it anew from the other columns."""


def _columns(unchanged: str, /, **rules: Rule) -> dict[str, Rule | None]:
    return dict.fromkeys(unchanged.split()) | rules


# fmt: off
KEPT = {
    "log": _columns(
        "traces cache_entries callbacks internal_traces internal_cache_entries seconds findings "
        "is_diagnosed timings profiles contents processes",
        dropped=_keyed(_OURS), versions=_keyed(_OURS, _matching(_VERSION)),
        has_source=_left_out(bool), unchecked=_keyed(_OURS),
    ),
    "processes": _columns(
        "rank size state began saved launched earlier_recordings "
        "calls idle_s location shared_calls has_heartbeat nonce",
        inside=_NAME, error=_NO_TEXT, coordinator=_port,
    ),
    "shared_calls": _columns("location arguments ranks count", name=_NAME),
    "findings": _columns(
        "severity location phase trace node path count library_lines is_lower_bound step "
        "loop_steps ranks",
        module=_PATH, kind=_OURS, title=_RETOLD, message=_RETOLD, remedy=_RETOLD, details=_NO_KEYS,
        cause=_OURS, subject=_NO_TEXT,
        related=lambda _, lines: {f"related line {n}": x for n, x in enumerate(lines.values(), 1)},
    ),
    "traces": _columns(
        "id parent location start seconds warm error_location size graph",
        name=_NAME, kind=_NAME, arguments=_keyed(_PATH), thread=Names.thread, error=_error_type,
        note=_RETOLD,
    ),
    "cache_entries": _columns(
        "id key trace location previous hits start seconds warm reuse misses",
        cache=_NAME, name=_NAME, miss_reason=_RETOLD, value=_NO_TEXT, note=_NO_TEXT,
        miss_causes=_NO_ITEMS,
    ),
    "miss_causes": _columns("", kind=_OURS, path=_NO_TEXT, before=_NONE, after=_NONE),
    "keys": _columns(
        "", arguments=_keyed(_PATH), static=_keyed(_PATH, _VALUE), structure=_keyed(_PATH, _NAME),
        config=_keyed(_NAME, _VALUE),
    ),
    "callbacks": _columns(
        "id location trace arguments results bindings calls seconds samples errors inlined "
        "compile_seconds bytes_in bytes_out",
        name=_NAME, kind=_OURS, argument_paths=_each(_PATH), result_paths=_each(_PATH),
        rules=_keyed(_OURS, _NAME), device=_matching(_DEVICE), passes=_keyed(_OURS),
    ),
    "samples": _columns(
        "call seconds bytes_in bytes_out",
        arguments=_NO_KEYS, results=_NO_KEYS, error=_error_type, role=_OURS, failure=_NONE,
    ),
    "failures": _columns("", exception=_NONE, text=_NO_TEXT, location=_NONE),
    "timings": _columns(
        "trace_s compile_s first_run_s transfer_in run transfer_out bytes_in bytes_out speed_up "
        "difference trace",
        name=_NAME, device=_matching(_DEVICE), baseline=_matching(_DEVICE), notes=_NO_ITEMS,
    ),
    "spreads": _columns("median low high count"),
    "profiles": _columns(
        "compile_s run_s by_node unattributed_s shared_by_node by_line by_box operations flops "
        "bytes_accessed peak_bytes spans trace",
        name=_NAME, device=_matching(_DEVICE), by_phase=_keyed(_OURS), hlo=_NO_TEXT,
        notes=_NO_ITEMS,
    ),
    "operations": _columns("seconds calls nodes", name=Names.stand_in, kind=_OURS, line=_NONE),
    "shares": _columns("seconds backward_s shared_s node location", name=Names.label),
    "spans": _columns("start seconds", name=Names.stand_in, track=Names.stand_in, label=_NO_TEXT),
    "graphs": _columns("body nodes dropped partial residuals inferred has_digests", name=_NAME),
    "bodies": _columns(
        "inputs constants nodes outputs carries", name=_NAME, output_names=_each(_PATH),
    ),
    "nodes": _columns(
        "id outputs inputs location call phase primal bodies role accumulates safe_params "
        "library_lines",
        module=_PATH, op=_NAME, params=_RETOLD, scopes=_each(_NAME), title=_NAME,
        digest=_matching(_HASH_OR_NUMBER),
    ),
    "residuals": _columns("value node location"),
    "values": _columns(
        "id type producer has_gradient",
        name=_PATH, literal=_matching(_HASH_OR_NUMBER, _WRAPPED_LITERAL),
        digest=_matching(_HASH_OR_NUMBER),
    ),
    "calls": _columns("kind location parent is_library", name=_NAME, path=_PATH),
    "tensors": _columns("nbytes weak sharding", shape=_each(_dimension), dtype=_matching(_DTYPE)),
    "shardings": _columns("parts", text=_matching(_SHARDING)),
    "locations": _columns("line cell lines", file=_file_name, function=_NAME),
    "contents": _columns("number trace", name=_NAME, inputs=_keyed(_PATH), outputs=_keyed(_PATH)),
    "sources": _columns("", length=_left_out(int), lines=_NO_KEYS),
    "arrays": _columns("dtype shape"),
}
# fmt: on


def redacted(log: Log) -> Log:
    """A copy of only the columns that are known to be safe. It has no optional section."""
    document = document_of(replace(log, sections={}))
    names = Names(_values_among_names(document.tables))
    tables = {
        name: {x: _kept(KEPT[name][x], names, document.tables[name][x]) for x in table.columns}
        for name, table in TABLES.items()
    }
    copy = log_of(Document(tables, document.data))
    retell(copy)
    return copy


def _kept(rule: Rule | None, names: Names, column: Column) -> Column:
    if rule is None:
        return column
    for_text = cache(lambda text: rule(names, text))
    return [for_text(cell) if type(cell) is str else rule(names, cell) for cell in column]


def _values_among_names(tables: Tables) -> set[str]:
    """The names that hold the user's values.

    A `debug.print` goes by its format, and the entry of a `ScopedCache` by its key.
    """

    def rows(table: str, *columns: str) -> "zip[tuple[Any, ...]]":
        return zip(*(tables[table][name] for name in columns), strict=True)

    callbacks = list(rows("callbacks", "name", "kind"))
    functions = {name for name, kind in callbacks if kind == "debug.callback"}
    titles = {x for x, op in rows("nodes", "title", "op") if op.startswith("debug_")}
    formats = {name for name, kind in callbacks if kind == "debug.print"} | (titles - functions)
    return formats | {name for name, reuse in rows("cache_entries", "name", "reuse") if reuse}
