"""Gathers the values that enter or leave a scene into a few ports, named by pytree path."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ..model import Value
from ..model.text import common_start

_MOST_PORTS = 12
_COMPACT_PATH = 13
_STEP = re.compile(r"[\[.]")

Row = tuple[Value, str, tuple[int | None, ...]]
"""A value at the edge of a scene, its name, and the items that read or make it."""


def ports_of(rows: list[Row]) -> Iterable[tuple[str, list[Row]]]:
    """One port, with its path, for the values of an argument that go to the same boxes."""
    if len(rows) == 1:
        return [(rows[0][1], rows)]
    groups = _grouped(rows, by_neighbours=True)
    if len(groups) > _MOST_PORTS:
        groups = _grouped(rows, by_neighbours=False)
    if len(groups) > 2 * _MOST_PORTS:
        groups = [rows]
    ports: dict[object, tuple[str, list[Row]]] = {}
    for group in groups:  # Two ports with one name would only puzzle.
        path = _common_path([name for _, name, _ in group])
        ports.setdefault(path or len(ports), (path, []))[1].extend(group)
    return ports.values()


def _grouped(rows: list[Row], by_neighbours: bool) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[1].partition("[")[0].partition(".")[0], by_neighbours and row[2]].append(row)
    return list(groups.values())


def _common_path(paths: list[str]) -> str:
    if len(set(paths)) == 1:
        return paths[0]
    prefix = common_start(paths)
    if all(path[len(prefix) :].startswith(("[", ".")) for path in paths):
        return prefix
    return re.sub(r"[\[.][^\[.]*$", "", prefix) if _STEP.search(prefix) else ""


def last_steps(path: str) -> str:
    """The end of a long pytree path, from the start of a step."""
    if len(path) <= _COMPACT_PATH:
        return path
    step = _STEP.search(path, len(path) - _COMPACT_PATH + 1)
    start = step.start() if step else max(path.rfind("["), path.rfind("."), 0)
    return "…" + path[start:] if start else path
