"""Brings a file of an older format up to the newest. docs/format.md says how to add one."""

import re
from collections.abc import Callable
from copy import copy
from typing import Any

from .limits import damaged
from .tables import Document

_NUMERIC_PARAMS = re.compile(r"(?: ?\w+=(?:[\d(), -]|True|False|b?float\d+|u?int\d+|bool)++)*+")


def _add_columns(document: Document, table: str, **defaults: Any) -> None:
    columns = document.tables[table]
    rows = range(len(next(iter(columns.values()), ())))
    columns |= {name: [copy(value) for _ in rows] for name, value in defaults.items()}


def _to_format_2(document: Document) -> Document:
    _add_columns(document, "log", has_source=True, unchecked={}, processes=[])
    _add_columns(document, "findings", is_lower_bound=False, step=None, loop_steps={})
    _add_columns(document, "graphs", has_digests=False)
    _add_columns(document, "nodes", digest="", module="", library_lines=[])
    _add_columns(document, "findings", module="", library_lines=[])
    _add_columns(document, "findings", cause="", subject="", ranks=[])
    _add_columns(document, "cache_entries", miss_causes=[])
    _add_columns(document, "samples", failure=None)
    document.tables["miss_causes"] = {x: [] for x in ("kind", "path", "before", "after")}
    document.tables["failures"] = {x: [] for x in ("exception", "text", "location")}
    of_processes = ["rank", "size", "state", "began", "saved", "calls", "idle_s", "location"]
    of_processes += "inside", "shared_calls", "launched", "earlier_recordings"
    of_processes += "error", "coordinator", "has_heartbeat", "nonce"
    document.tables["processes"] = {x: [] for x in of_processes}
    of_shared_calls = "name", "location", "arguments", "ranks", "count"
    document.tables["shared_calls"] = {x: [] for x in of_shared_calls}
    _add_columns(document, "calls", path="")
    _add_columns(document, "values", digest="")
    nodes = document.tables["nodes"]
    numeric = {x for x in set(nodes["params"]) if _NUMERIC_PARAMS.fullmatch(x)}
    nodes["safe_params"] = [
        params if params in numeric and op not in ("debug_print", "ffi_call") else ""
        for op, params in zip(nodes["op"], nodes["params"], strict=True)
    ]
    return document


STEPS: list[Callable[[Document], Document]] = [_to_format_2]
"""From format 1 to 2, from 2 to 3, and so on. A step spells out the names and values that it needs,
since the schema and the model will move on."""

NEWEST = 1 + len(STEPS)


def upgraded(document: Document, version: int) -> Document:
    try:
        for step in STEPS[version - 1 :]:
            document = step(document)
    except (AttributeError, LookupError, TypeError, ValueError):  # It is checked only afterwards.
        raise damaged(f"its tables are not those of format {version}") from None
    return document
