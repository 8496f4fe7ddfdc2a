"""Compares a `vmap` with its function called on each element of the batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from .._jax import frames
from ..execute.frames import UnavailableError
from ..execute.runs import Run
from ..hooks import fastpath
from ..model.progress import Progress
from ..pysource.functions import closure_of
from ..pysource.sites import at_user
from ..runtime.arrays import numbers_of
from ..transforms.programs import graph_of
from ..transforms.staging import Staged, stage
from . import errors
from .errors import Sketch
from .functions import FunctionComparer
from .matching import both_sketches
from .outcomes import Candidate, Outcome
from .sides import Side

_MOST_ELEMENTS = 512
_VMAP_CELLS = frozenset({"fun", "in_axes", "out_axes"})


class _Vmap(NamedTuple):
    function: Callable[..., Any]
    in_axes: Any
    out_axes: Any


def _vmap_in(staged: Staged) -> _Vmap:
    """The `vmap` that the program is, beneath any `jit`."""
    function = staged.signature.call.function
    while function is not None and staged.seed is None:
        cells = closure_of(function)
        if cells.keys() >= _VMAP_CELLS and function.__code__.co_name == frames.VMAP:
            return _Vmap(cells["fun"], cells["in_axes"], cells["out_axes"])
        if "fun" in cells and function.__code__.co_name == frames.FILTERS_TRACEBACK:
            function = cells["fun"]  # JAX's wrapper, which filters tracebacks.
        else:
            function = fastpath.parts_of(function)[0] if fastpath.is_decorated(function) else None
    raise ValueError(
        f'{at_user()}compare("unbatched") needs the function that `jax.vmap` gave, and '
        f"`{staged.name}` is not that, or was recorded without it. Pass it yourself, with or "
        'without jit: jaxinspect.inspect(jax.vmap(f), *args).compare("unbatched"). For a `vmap` '
        "inside a larger function, compare with a version that uses `jax.lax.map`."
    )


def _axes(axes: Any, tree: Any) -> list[int | None]:
    """The axis of each leaf, from a prefix of the tree."""
    found: list[int | None] = []

    def add(axis: int | None, part: Any) -> None:
        found.extend([axis] * len(jax.tree.leaves(part)))

    jax.tree.map(add, axes, tree, is_leaf=lambda x: x is None)
    return found


def _element(array: Any, axis: int | None, index: int) -> Any:
    if axis is None or isinstance(array, UnavailableError):
        return array
    return array[(slice(None),) * (axis % array.ndim) + (index, ...)]


def _sketches(size: int, index: int, array: Any) -> tuple[Sketch, ...]:
    """Of the whole, and of the element along each axis that could be the batch's."""
    numbers = errors.on_host(array)
    axes = [axis for axis, length in enumerate(numbers.shape) if length == size]
    parts = [numbers, *(numbers.take(index, axis) for axis in axes)]
    return tuple(x for part in parts for x in both_sketches(part))


def against_unbatched(candidate: Candidate, staged: Staged, progress: Progress) -> Outcome:
    vmap, run = _vmap_in(staged), candidate.original
    side = Side(run)
    inputs = [*map(side.argument, run.inputs, run.jaxpr.in_avals)]
    args, kwargs = staged.signature.rebuild(inputs)
    in_axes = tuple(vmap.in_axes) if isinstance(vmap.in_axes, list) else vmap.in_axes
    tree: Any
    leaves, tree = jax.tree.flatten((args, kwargs))
    axes = _axes((in_axes, 0), (args, kwargs))
    out_axes = _axes(vmap.out_axes, staged.out_tree.unflatten(range(len(candidate.names))))
    shapes = [(np.shape(x), y) for x, y in zip(leaves, axes, strict=True)]
    shapes += [(x.shape, y) for x, y in zip(run.jaxpr.out_avals, out_axes, strict=True)]
    size = next(shape[axis] for shape, axis in shapes if axis is not None)
    if not size:
        raise ValueError(f"{at_user()}The batch is empty. Pass at least one element.")

    def arguments(index: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        pair: tuple[Any, Any] = tree.unflatten([*map(partial(_element, index=index), leaves, axes)])
        return pair

    with side.computing():
        try:
            single = stage(vmap.function, *arguments(0))
        except NameError as error:  # JAX's error for a collective outside its axis.
            raise ValueError(
                f"{at_user()}`{staged.name}` has no unbatched form, since its elements talk to "
                f"each other: {error}"
            ) from None
        graph = graph_of(single)

        def run_of(index: int) -> Run:
            arrays = single.signature.flatten(*arguments(index))
            return Run(
                f"{single.name} alone", single.jaxpr, arrays, context=run.context, known_graph=graph
            )

        chosen = sorted({*np.linspace(0, size - 1, min(size, _MOST_ELEMENTS)).astype(int).tolist()})
        suspects = _suspects(candidate, run_of, chosen, out_axes, progress)
    if len(chosen) < size:
        candidate.notes.append(f"Of {size:,} elements of the batch, {len(chosen)} were compared.")
    for index in suspects:
        own = replace(candidate, notes=list(candidate.notes))
        own.run, own.real = candidate.run, candidate.real
        comparer = FunctionComparer(
            own, Candidate(run_of(index), candidate.names), "unbatched", progress
        )
        outcome = comparer.outcome(
            partial(_sketches, size, index),
            lambda position, array, index=index: _element(array, out_axes[position], index),
        )
        if outcome.data.first:
            outcome.data.first.message += f" This is element {index:,} of the batch."
            break
    return outcome


def _suspects(
    candidate: Candidate,
    run_of: Callable[[int], Run],
    chosen: Sequence[int],
    out_axes: Sequence[int | None],
    progress: Progress,
) -> list[int]:
    """For the results that differ most, the element at which each does."""
    first = Candidate(run_of(0))
    if first.has_callbacks or any(x is None for x in candidate.real):
        return [0]
    single = jax.jit(first.function())
    batched = [np.asarray(numbers_of(x)) for x in candidate.real]
    table = np.zeros((len(chosen), len(batched)))
    for row, index in enumerate(chosen):
        progress("Running each element of the batch", row / len(chosen))
        for column, alone in enumerate(single(*run_of(index).inputs)):
            table[row, column] = errors.error_of(
                _element(batched[column], out_axes[column], index), alone
            )
    columns = np.argsort(-table.max(0, initial=0), kind="stable")[:3]
    return [*dict.fromkeys(chosen[int(table[:, x].argmax())] for x in columns)] or [0]
