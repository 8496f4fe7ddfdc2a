"""A log as tables of plain data, and back."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from ..model import Log, Trace
from ..model.log import NEWER_SECTIONS
from .arrays import arrays_in, row_of
from .columns import Column, MisfitError, require
from .excerpts import excerpt_of
from .limits import UnreadableError, damaged
from .schema import ATTRIBUTES, TABLES, Table
from .sections import SECTION_TABLES, first_tables, section_of
from .soundness import check_graph, check_rows

Tables = dict[str, dict[str, Column]]
_LEAVES = ("sources", "arrays")
"""The tables whose rows stand for objects that are not the model's own."""


@dataclass(frozen=True)
class Document:
    tables: Tables
    data: bytes = b""
    """The contents of the arrays, one after another."""


def document_of(log: Log) -> Document:
    """Turn a log into tables.

    It raises a `ValueError` rather than give what `log_of` would refuse.
    """
    held = {x: first for x, first in first_tables().items() if log.sections.get(_class_of(first))}
    return _Writer(_schema_with(held)).write(log, held.values())


def _class_of(table: str) -> type:
    return SECTION_TABLES[table].holds


def _schema_with(sections: Container[str]) -> dict[str, Table]:
    return TABLES | {name: x for name, x in SECTION_TABLES.items() if section_of(name) in sections}


class _Writer:
    """Fills the tables.

    An object gets a row when something first refers to it, so what is shared stays shared.
    """

    def __init__(self, schema: dict[str, Table]) -> None:
        self._schema = schema
        self._tables: Tables = {name: {x: [] for x in schema[name].columns} for name in schema}
        self._objects: dict[str, list[Any]] = {name: [] for name in schema}
        self._rows: dict[str, dict[int, int]] = {name: {} for name in schema}

    def write(self, log: Log, section_tables: Iterable[str]) -> Document:
        self._link("log", [log])
        for table in section_tables:
            self._link(table, log.section(_class_of(table)))
        done = {name: 0 for name in self._schema if name not in _LEAVES}
        while behind := [name for name in done if done[name] < len(self._objects[name])]:
            for name in behind:
                new = self._objects[name][done[name] :]
                done[name] += len(new)
                self._append(name, list(map(_with_graph, new)) if name == "traces" else new)

        wanted = defaultdict(set)
        for location in self._objects["locations"]:
            wanted[id(location.lines)].add(location.line)
        excerpts = [excerpt_of(x, wanted[id(x)]) for x in self._objects["sources"]]
        self._append("sources", excerpts)
        try:
            check_rows(self._objects | {"sources": excerpts})
        except UnreadableError as error:
            raise ValueError(f"This recording cannot be saved: its file {error}") from None
        arrays = self._objects["arrays"]
        self._append("arrays", list(map(row_of, arrays)))
        return Document(self._tables, b"".join(array.tobytes() for array in arrays))

    def _append(self, table: str, objects: Sequence[Any]) -> None:
        for name, kind in self._schema[table].columns.items():
            column = list(map(attrgetter(ATTRIBUTES.get(name, name)), objects))
            self._tables[table][name] += kind.write(column, self._link)

    def _link(self, table: str, column: Column) -> Column:
        rows, objects, keys = self._rows[table], self._objects[table], list(map(id, column))
        for key, item in zip(keys, column, strict=True):
            if key not in rows:
                rows[key] = len(objects)
                objects.append(item)
        return list(map(rows.__getitem__, keys))


def _with_graph(trace: Trace) -> Trace:
    """A copy of the trace with its graph built.

    A graph that could not be read again is left out, rather than spoil the whole file.
    """
    try:
        if graph := trace.graph:
            check_graph(graph)
    except Exception as error:
        reason = "it " + str(error) if isinstance(error, UnreadableError) else repr(error)
        return replace(trace, _graph=None, note=f"Its graph was not saved: {reason}")
    return replace(trace, _graph=graph)


def log_of(document: Document) -> Log:
    """Turn tables into a log.

    Only the classes of the schema are made, and none of their code runs.
    """
    if not isinstance(document.tables, dict):
        raise damaged("its tables should be an object")
    sections = set(map(section_of, document.tables)) - {""}
    unknown = sections - first_tables().keys()
    tables = {name: x for name, x in document.tables.items() if section_of(name) not in unknown}
    schema = _schema_with(sections)
    _check_names(tables, schema, "its tables")
    rows = {name: _blank_rows(name, schema[name], tables[name]) for name in schema}

    def link(table: str, column: Column) -> Column:
        require(column, f"rows of {table}", int)
        if column and not 0 <= min(column) <= max(column) < len(rows[table]):
            raise MisfitError(f"rows of {table}")
        return list(map(rows[table].__getitem__, column))

    def fill(table: str) -> None:
        for name, kind in schema[table].columns.items():
            try:
                column = kind.read(tables[table][name], link)
            except MisfitError as wanted:
                raise damaged(f"{table}.{name} should hold {wanted}") from None
            attribute, assign = ATTRIBUTES.get(name, name), object.__setattr__  # Some are frozen.
            for row, value in zip(rows[table], column, strict=True):
                assign(row, attribute, value)

    fill("arrays")
    rows["arrays"] = list(arrays_in(document.data, rows["arrays"]))
    for table in schema:
        if table != "arrays":
            fill(table)
    check_rows(rows)
    for graph in rows["graphs"]:
        check_graph(graph)
    log: Log = rows["log"][0]
    log.sections = {_class_of(x): rows[x] for x in first_tables().values() if x in rows}
    for roofline in rows.get("roofline.reports", ()):
        roofline.profile._roofline = roofline
    if unknown:
        log.dropped[NEWER_SECTIONS] = len(unknown)
    return log


def _blank_rows(name: str, table: Table, columns: dict[str, Column]) -> list[Any]:
    _check_names(columns, table.columns, f"the columns of {name}")
    lengths = {len(x) if type(x) is list else -1 for x in columns.values()}
    if len(lengths) > 1 or -1 in lengths:
        raise damaged(f"the columns of {name} should be lists of one length")
    return [object.__new__(table.holds) for _ in range(lengths.pop())]


def _check_names(found: object, wanted: Iterable[str], noun: str) -> None:
    if not isinstance(found, dict):
        raise damaged(f"{noun} should be an object")
    if missing := set(wanted) - set(found):
        raise damaged(f"{noun} lack {min(missing)!r}")
    if extra := set(found) - set(wanted):
        raise damaged(f"{noun} have the unknown name {min(extra)[:40]!r}")
