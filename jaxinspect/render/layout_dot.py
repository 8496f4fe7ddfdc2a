"""Layout by Graphviz. One process takes all the graphs, and sees sizes, never the user's text."""

import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from tempfile import TemporaryFile
from typing import Any

from .geometry import EDGE_LABEL_HEIGHT, Layout, Point, Problem, Rect, Route

_PER_INCH = 72
_NO_CONSOLE = getattr(subprocess, "CREATE_NO_WINDOW", 0)
_HEADER = (
    "digraph{graph[nodesep=0.17,ranksep=0.2,labeljust=l,newrank=true,nslimit=8,mclimit=0.6];"
    'node[shape=box,fixedsize=true,label=""];edge[arrowsize=0.6];'
)


def lay_out(
    problems: Sequence[Problem], meanwhile: Callable[[], object] | None = None
) -> list[Layout]:
    # Files, since `dot` would wait at a full pipe.
    with TemporaryFile() as source, TemporaryFile() as output:
        source.write("\n".join(map(_source, problems)).encode())
        source.seek(0)
        with subprocess.Popen(
            ["dot", "-Tjson0"],
            stdin=source,
            stdout=output,
            stderr=subprocess.DEVNULL,
            creationflags=_NO_CONSOLE,
        ) as dot:
            if meanwhile:
                meanwhile()
        if dot.returncode:
            raise subprocess.CalledProcessError(dot.returncode, dot.args)
        output.seek(0)
        documents = _documents(output.read().decode())
    return [_read(*pair) for pair in zip(documents, problems, strict=True)]


def _blank(width: int) -> str:
    """A label of a given size, whatever fonts are installed."""
    size = f'width="{width + 8}" height="{EDGE_LABEL_HEIGHT}"'
    return f'<<table border="0" cellpadding="0" cellspacing="0" {size}><tr><td></td></tr></table>>'


def _source(problem: Problem) -> str:
    edges = [
        f"n{tail}->n{head}[id={index}{f',label={_blank(width)}' if width else ''}];"
        for index, (tail, head, width) in enumerate(problem.edges)
    ]
    return "".join([_HEADER, *_members(problem, None), *edges, "}"])


def _members(problem: Problem, frame: int | None) -> Iterator[str]:
    for index, (width, height) in enumerate(problem.sizes):
        if problem.item_frames[index] == frame:
            yield f"n{index}[width={width / _PER_INCH:.3f},height={height / _PER_INCH:.3f}];"
    for index, (parent, width) in enumerate(problem.frames):
        if parent == frame:
            yield f"subgraph cluster{index}{{margin=10;label={_blank(width)};"
            yield from _members(problem, index)
            yield "}"


def _documents(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(), 0
    while (position := text.find("{", position)) >= 0:
        document, position = decoder.raw_decode(text, position)
        yield document


def _read(document: Any, problem: Problem) -> Layout:
    *_, width, height = map(float, document["bb"].split(","))
    objects = {entry["name"]: entry for entry in document.get("objects", ())}

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return float(x), height - float(y)

    def item(index: int, size: tuple[int, int]) -> Rect:
        x, y = point(objects[f"n{index}"]["pos"])
        return Rect(x - size[0] / 2, y - size[1] / 2, *size)

    def frame(index: int) -> Rect:
        left, bottom, right, top = map(float, objects[f"cluster{index}"]["bb"].split(","))
        return Rect(left, height - top, right - left, top - bottom)

    def route(edge: Any) -> Route:
        tip, *points = map(point, edge["pos"].split())
        return Route(tuple(points), tip, point(edge["lp"]) if "lp" in edge else None)

    edges = sorted(document.get("edges", ()), key=lambda edge: int(edge["id"]))
    items = tuple(item(index, size) for index, size in enumerate(problem.sizes))
    return Layout(
        width,
        height,
        items,
        tuple(map(frame, range(len(problem.frames)))),
        tuple(map(route, edges)),
    )
