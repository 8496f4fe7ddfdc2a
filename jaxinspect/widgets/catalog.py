"""The form of the panel's data: packed JSON, which refers to types and locations by index."""

import base64
import gzip
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any, TypeVar

from ..model import Location, Tensor
from ..model.text import printable
from ..render import units
from ..render.highlight import highlight

Json = dict[str, Any]
T = TypeVar("T")
R = TypeVar("R")
_CONTEXT = 2
_MOST_PATHS = 64


def pack(data: Json) -> str:
    """Encode data as gzipped JSON in Base64, which is safe anywhere in a page."""
    text = json.dumps(data, separators=(",", ":"), check_circular=False, allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=1, mtime=0)).decode()


class Catalog:
    def __init__(self) -> None:
        self._types: dict[Tensor, int] = {}
        self._places: dict[Location, int] = {}
        self._by_id: dict[int, int] = {}  # Hashing these dataclasses is slow, and they are shared.

    def type(self, tensor: Tensor) -> int:
        return self._index(tensor, self._types)

    def types(self, tensors: Sequence[Tensor]) -> list[int]:
        return _map_distinct(self.type, tensors)

    def types_by_path(self, tensors: Mapping[str, Tensor]) -> Json:
        shown = islice(tensors.items(), _MOST_PATHS)
        return {"count": len(tensors), "shown": [[path, self.type(x)] for path, x in shown]}

    def place(self, location: Location | None) -> int | None:
        return None if location is None else self._index(location, self._places)

    def places(self, locations: Sequence[Location | None]) -> list[int | None]:
        return _map_distinct(self.place, locations)

    def _index(self, item: Any, table: dict[Any, int]) -> int:
        index = self._by_id.get(id(item))
        if index is None:
            index = self._by_id[id(item)] = table.setdefault(item, len(table))
        return index

    def tables(self) -> Json:
        files = {
            name: index for index, name in enumerate(dict.fromkeys(x.file for x in self._places))
        }
        places = [
            {"label": str(x), "function": x.function, "file": files[x.file], "line": x.line}
            for x in self._places
        ]
        by_file = defaultdict(list)
        for location in self._places:
            by_file[location.file].append(location)
        sources = [_excerpts(by_file[name]) for name in files]
        return {"types": list(map(_describe, self._types)), "places": places, "sources": sources}


def _map_distinct(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, with one call for each object, however often it occurs."""
    ids = [*map(id, items)]
    results = {key: function(item) for key, item in dict(zip(ids, items, strict=True)).items()}
    return [results[key] for key in ids]


def _describe(tensor: Tensor) -> Json:
    return {
        "text": str(tensor) + (", weak" if tensor.weak else ""),
        "shardedText": printable(tensor.sharded_text),
        "shape": tensor.shape,
        "bytes": units.size(tensor.nbytes),
        "sharding": tensor.sharding and tensor.sharding.text,
        "parts": tensor.sharding.parts if tensor.sharding else (),
    }


def _excerpts(locations: list[Location]) -> dict[int, Any]:
    """The highlighted lines around the locations in one file, by line number."""
    # Each rank of a job has kept its own lines of the file, and the rest are blank.
    copies = {id(x.lines): x.lines for x in locations}.values()
    near = {n for x in locations for n in range(x.line - _CONTEXT, x.line + _CONTEXT + 1)}
    excerpts: dict[int, Any] = {}
    for start in sorted(n for n in near if n - 1 not in near):
        end = start
        while end in near:
            end += 1
        start = max(start, 1)
        versions = zip_longest(*(x[start - 1 : end - 1] for x in copies), fillvalue="")
        lines = [next(filter(str.strip, x), x[0]) for x in versions]
        excerpts.update(enumerate(highlight(lines), start))
    return excerpts
