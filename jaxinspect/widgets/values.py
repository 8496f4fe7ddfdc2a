"""The real values that the panel shows: one array in detail, or the magnitude of each."""

from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ..model import Value
from ..model.cotangents import Cotangents
from ..model.progress import Progress
from ..render import units
from ..render.numbers import distinct_texts, json_number
from .catalog import Json
from .curves import bucket_width, buckets
from .sessions import replayed

if TYPE_CHECKING:
    from ..execute.debugger import Debugger
    from ..execute.outline import Outline
    from ..execute.places import Replay, StepOf
    from ..execute.summaries import Summary

_MOST_CHOICES = 32
_MOST_LOOPS = 3
_NO_ARRAY = "It neither reads nor gives an array."
_NO_GRADIENT = (
    "No array is known to hold just this gradient. The ∂ box at the other end of its arrow shows "
    "all that it reads and gives."
)


def _value(debugger: "Debugger", params: Json, _progress: Progress) -> Json:
    """One of the selection's arrays, at the leading `index` of its axes."""
    from ..execute.frames import UnavailableError
    from ..execute.places import NotReachedError

    replay = debugger._replay
    choices = _choices(replay.outline, params)
    if not choices:
        return {"unavailable": _NO_GRADIENT if "gradientsOf" in params else _NO_ARRAY}
    value = choices[params.get("choice", 0)][1]
    answer: Json = {
        "choices": [f"{name}  {x.type}" for name, x in choices],
        "call": replay.run.number,
        "loops": [],
    }
    choose = _step_chooser(params)

    def step_of(loop: Any, count: int) -> int:
        step = choose(loop, count)
        answer["loops"].append(
            {"node": loop.id, "name": loop.call.name, "step": step, "count": count}
        )
        return step

    try:
        frame_path = replay.frame_path_to(value, step_of)
        shards = replay.frame(frame_path).shard_axes
        array = _shard_data(replay.value_at(frame_path, value), shards, params.get("index", []))
        return (
            answer | array | {"notes": replay.notes_on([value])} | _loop_data(replay, params, value)
        )
    except (NotReachedError, UnavailableError) as error:  # Another step or choice may have one.
        return answer | {"why": str(error)}


def _loop_data(replay: "Replay", params: Json, value: Value) -> Json:
    """The trip counts of the selection's outermost while loops, and whether it has a series."""
    from ..execute.frames import UnavailableError
    from ..execute.places import NotReachedError
    from ..execute.series import trip_count

    nodes, trips = replay.outline.graph.nodes, []
    loops = [nodes[x] for x in params.get("nodes", ()) if nodes[x].op == "while"]
    outermost = [x for x in loops if not {*replay.outline.holders(x)[:-1]} & {*loops}]
    for loop in outermost[:_MOST_LOOPS]:
        with suppress(NotReachedError, UnavailableError):
            steps = units.count(trip_count(replay, loop, _step_chooser(params)), "step")
            at = f" at {loop.location}" if loop.location else ""
            trips.append(f"The while loop{at} ran {steps}.")
    return {"trips": trips, "hasSeries": value.producer is not None}


def _series(debugger: "Debugger", params: Json, _progress: Progress) -> Json:
    """The chosen array over its loop. Of one with several elements, the largest magnitude."""
    import jax.numpy as jnp

    from ..execute.series import series_of

    replay = debugger._replay
    name, value = _choices(replay.outline, params)[params.get("choice", 0)]
    is_scalar = all(size == 1 for size in value.shape)
    reduce = (lambda x: x.ravel()[0]) if is_scalar else lambda x: jnp.abs(x).max(initial=0)
    found = series_of(replay, value, _step_chooser(params), reduce)
    width = bucket_width(len(found))
    curve = buckets(np.ma.getdata(found), np.ma.getmaskarray(found), width)
    path = name if is_scalar else f"max |{name}|"
    return {"count": len(found), "bucket": width, "curve": curve | {"path": path}}


def _choices(outline: "Outline", params: Json) -> list[tuple[str, Value]]:
    """By name: what `nodes` give and read, or `values` themselves, or the `gradientsOf` values."""
    if "nodes" in params:
        nodes = [outline.graph.nodes[number] for number in params["nodes"]]
        gives = outline.gives(nodes, params.get("last"))[:_MOST_CHOICES]
        given = [(outline.name_of(x), x) for x in gives]
        reads = outline.reads(nodes)[:_MOST_CHOICES]
        return given + [(f"reads {outline.name_of(x)}", x) for x in reads]
    by_id = {value.id: value for value in outline.owner}
    wanted = params["values" if "values" in params else "gradientsOf"]
    values = [by_id[x] for x in wanted if x in by_id]
    if "values" in params:
        return [(outline.name_of(x), x) for x in values]
    cotangents = Cotangents(outline.graph)
    return [(f"∂ {outline.name_of(x)}", found) for x in values if (found := cotangents.of(x))]


def _shard_data(array: Any, axes: dict[Any, int], wanted: list[int]) -> Json:
    """Inside `shard_map`, the first indices choose a shard, and the figures are of that alone."""
    from ..hooks.replaying import replaying
    from ..runtime.settings import RunContext

    shard = [*map(_within, wanted + [0] * len(axes), axes.values())]
    with replaying(RunContext(x64=array.dtype.itemsize >= 8)) if axes else nullcontext():
        own = array[tuple(shard)] if axes else array
    data = array_data(own, wanted[len(axes) :])
    names = [f"shard {x}" if isinstance(x, str) else "shard" for x in axes]
    return data | {
        "axisNames": names + [f"axis {axis}" for axis in range(len(data["leading"]))],
        "leading": [*axes.values(), *data["leading"]],
        "index": shard + data["index"],
    }


def array_data(array: Any, wanted: list[int]) -> Json:
    from ..execute import summaries

    summary, leading = summaries.summarise(array), summaries.leading_shape(array)
    index = [
        _within(x, size) for x, size in zip(wanted + [0] * len(leading), leading, strict=False)
    ]
    cells, cell_size = summaries.plane_of(array, index)
    figures = {"min": summary.min, "max": summary.max, "mean": summary.mean}
    texts = iter(_texts(cells.ravel().tolist(), digits=3))
    return {
        "dtype": summary.dtype,
        "rank": len(summary.shape),
        "size": sum(summary.histogram) + summary.nan_count + summary.inf_count,
        "figures": {name: json_number(x) for name, x in figures.items() if x is not None},
        "figureTexts": summary._figure_texts,
        "counts": {"NaN": summary.nan_count, "inf": summary.inf_count, "zero": summary.zero_count},
        "histogram": summary.histogram,
        "edgeTexts": _edge_texts(summary),
        "elements": summary._brief if summary.elements else None,
        "leading": leading,
        "index": index,
        "cells": [[json_number(x) for x in row] for row in cells.tolist()],
        "cellTexts": [[next(texts) for _ in row] for row in cells],
        "cellSize": cell_size,
    }


def _edge_texts(summary: "Summary") -> list[str]:
    """The edges of the histogram's bins."""
    low, high, bins = summary.min, summary.max, len(summary.histogram)
    if low is None or high is None:
        return []
    return _texts([low + (high / bins - low / bins) * x for x in range(bins)] + [high], digits=3)


def _texts(numbers: list[Any], digits: int) -> list[str]:
    return ["NaN" if text == "nan" else text for text in distinct_texts(numbers, digits)]


def _magnitudes(debugger: "Debugger", params: Json, progress: Progress) -> Json:
    from ..execute.magnitudes import magnitudes

    frame, outline = debugger._replay.frame(()), debugger._replay.outline
    found = list(magnitudes(frame, outline, _step_chooser(params), progress))
    # What is only saved or recomputed stands for a box only when the box has nothing else.
    ranked = sorted(found, key=lambda x: x[0].role != "recomputed" and not outline.only_saves(x[0]))
    return {
        "nodes": {node.id: largest for node, largest, _ in found},
        "marks": {node.id: mark for node, _, mark in found if mark},
        "order": {node.id: rank for rank, (node, _, _) in enumerate(ranked)},
    }


def _step_chooser(params: Json) -> "StepOf":
    return lambda loop, count: _within(params.get("steps", {}).get(str(loop.id), 0), count)


def _within(index: int, size: int) -> int:
    return max(min(int(index), size - 1), 0)


REQUESTS = {
    "value": replayed(_value),
    "series": replayed(_series),
    "magnitudes": replayed(_magnitudes),
}
