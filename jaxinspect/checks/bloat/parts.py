"""Explains a large program by the boxes and repeats that make it up."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from ...model import CacheEntry, Finding, Graph
from ...render import units
from ...render.backward import backward_of
from ...render.box import Box
from ...render.grouping import group
from ..sentences import joined

_MOST_PARTS = 3
_LEAST_REPEATS = 4
_ALL_BUT_A_LITTLE, _MOST, _MUCH, _LITTLE = 0.85, 0.6, 0.3, 0.02
"""Shares of the equations."""


def large_program(entry: CacheEntry, graph: Graph) -> Finding:
    root, backward, total = group(graph), backward_of(graph), len(graph.nodes)

    def size_of(box: Box) -> int:
        return box.size + backward.of(box).equations

    parts = sorted(_parts(root, size_of, total), key=size_of, reverse=True)[:_MOST_PARTS]
    shown = [x for x in parts if size_of(x) >= _LITTLE * total] or parts[:1]
    shares = ", ".join(f"`{x.label}` {units.percent(size_of(x), total)}" for x in shown)
    repeats = (x for x in _equal_repeats(root) if size_of(x) >= _MUCH * total)
    repeat = max(repeats, key=size_of, default=None)
    counting = ", with derivatives" if any(x.phase == "backward" for x in graph.nodes) else ""
    message = joined(
        f"`{entry.name}` has {units.count(total, 'equation')}, and took "
        f"{units.duration(entry.seconds)} to compile.",
        f"By part{counting}: {shares}.",
        f"The {len(repeat.children)} parts of `{repeat.label}` are equal, and each is compiled on "
        "its own."
        if repeat
        else "",
    )
    at = (repeat or shown[0]).location or entry.location
    title = f"`{entry.name}` is a large program to compile"
    finding = Finding("bloat", "note", at, title, message, _remedy(repeat), trace=entry.trace)
    finding.cause, finding.subject = "equal-layers" if repeat else "large-program", entry.name
    return finding


def _parts(box: Box, size_of: Callable[[Box], int], total: int) -> Iterator[Box]:
    """Its children, with the one opened that is most of the program."""
    for child in box.children:
        if child.kind == "pass":  # It is counted with the forward boxes.
            continue
        if child.children and child.kind != "repeat" and size_of(child) >= _MOST * total:
            yield from _parts(child, size_of, total)
        else:
            yield _core_of(child, size_of)


def _core_of(box: Box, size_of: Callable[[Box], int]) -> Box:
    """The repeat that a box does little more than hold, or else the box."""
    repeats = (x for x in _equal_repeats(box) if size_of(x) >= _ALL_BUT_A_LITTLE * size_of(box))
    return next(repeats, box)


def _equal_repeats(box: Box) -> Iterator[Box]:
    is_equal = len({x.signature for x in box.children}) == 1
    if box.kind == "repeat" and is_equal and len(box.children) >= _LEAST_REPEATS:
        yield box
    elif box.kind != "pass":
        for child in box.children:
            yield from _equal_repeats(child)


def _remedy(repeat: Box | None) -> str:
    if repeat is None:
        return "Set `jax_compilation_cache_dir`, so that later runs load it from disk."
    if all(not {*a.outputs}.isdisjoint(b.inputs) for a, b in pairwise(repeat.children)):
        return (
            "Stack their parameters along a new first axis, and loop over them with `lax.scan`, or "
            "with `nnx.scan` or `nn.scan` in Flax. One layer is then compiled."
        )
    return "They do not feed each other, so stack their inputs and use `jax.vmap`."
