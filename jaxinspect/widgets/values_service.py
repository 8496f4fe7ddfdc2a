"""The real values that the panel shows: one array in detail, or the magnitude of each."""

import math
from typing import TYPE_CHECKING, Any

from ..model.progress import Progress
from ..render.subject import Subject
from .catalog import Json
from .sessions import replayed

if TYPE_CHECKING:
    from ..execute.debugger import Debugger
    from ..execute.places import StepOf

_MOST_CHOICES = 32


def data(_subject: Subject) -> Json:
    return {}


def _value(debugger: "Debugger", params: Json, _progress: Progress) -> Json:
    """One of what `nodes` give and read, or of `values`, at the leading `index` of its axes."""
    from ..execute.frames import UnavailableError
    from ..execute.places import NotReachedError

    replay, outline = debugger._replay, debugger._replay.outline
    nodes = [outline.graph.nodes[number] for number in params.get("nodes", ())]
    given = [x for x in outline.owner if x.id in params["values"]] if "values" in params else []
    choices = [("", x) for x in given or outline.gives(nodes)[:_MOST_CHOICES]]
    choices += [("reads ", x) for x in outline.reads(nodes)[:_MOST_CHOICES]]
    if not choices:
        return {"unavailable": "It neither reads nor gives an array."}
    value = choices[params.get("choice", 0)][1]
    answer: Json = {
        "choices": [f"{role}{outline.name_of(x)}  {x.type}" for role, x in choices],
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
        return answer | _array_data(replay.value(value, step_of), params.get("index", []))
    except (NotReachedError, UnavailableError) as error:  # Another step or choice may have one.
        return answer | {"why": str(error)}


def _array_data(array: Any, wanted: list[int]) -> Json:
    from ..execute import summaries

    summary, leading = summaries.summarise(array), summaries.leading_shape(array)
    index = [
        _within(x, size) for x, size in zip(wanted + [0] * len(leading), leading, strict=False)
    ]
    cells, cell_size = summaries.plane_of(array, index)
    figures = {"min": summary.min, "max": summary.max, "mean": summary.mean}
    return {
        "dtype": summary.dtype,
        "rank": len(summary.shape),
        "size": sum(summary.histogram) + summary.nan_count + summary.inf_count,
        "figures": {name: _number(x) for name, x in figures.items() if x is not None},
        "counts": {"NaN": summary.nan_count, "inf": summary.inf_count, "zero": summary.zero_count},
        "histogram": summary.histogram,
        "elements": summary._brief if summary.elements else None,
        "leading": leading,
        "index": index,
        "cells": [[_number(x) for x in row] for row in cells.tolist()],
        "cellSize": cell_size,
    }


def _magnitudes(debugger: "Debugger", params: Json, progress: Progress) -> Json:
    from ..execute.magnitudes import magnitudes

    frame, total = debugger._replay.frame(()), len(debugger.graph.nodes)
    found = list(magnitudes(frame, _step_chooser(params), progress, total))
    # What is only saved or recomputed stands for a box only when the box has nothing else.
    ranked = sorted(found, key=lambda x: x[0].role not in ("residual", "recomputed"))
    return {
        "nodes": {node.id: largest for node, largest, _ in found},
        "marks": {node.id: mark for node, _, mark in found if mark},
        "order": {node.id: rank for rank, (node, _, _) in enumerate(ranked)},
    }


def _step_chooser(params: Json) -> "StepOf":
    return lambda loop, count: _within(params.get("steps", {}).get(str(loop.id), 0), count)


def _within(index: int, size: int) -> int:
    return max(min(int(index), size - 1), 0)


def _number(number: float) -> float | str:
    """JSON has no word for what is not finite. These are JavaScript's."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


REQUESTS = {"value": replayed(_value), "magnitudes": replayed(_magnitudes)}
