"""Compares a program with named arrays, such as the intermediates of the code that it ports."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..model.partings import ComparedResult, ComparedRun, Parting
from ..model.progress import Progress
from ..model.tensor import squeezed
from ..pysource.sites import at_user
from . import errors, reports
from .errors import on_host, tolerance_for
from .matching import IN_ORDER, NEAR, SORTED, both_sketches
from .origins import Reading
from .outcomes import BothValues, Candidate, Outcome, Steps, node_of, observed, value_at
from .sides import Side, SideFrame
from .sweeps import Observation, Sweep, ancestors

_MOST_CANDIDATES, _MOST_LINES, _MOST_AXES = 6, 12, 5
_SKETCH_MARGIN = 3


class _Reference(NamedTuple):
    name: str
    array: np.ndarray
    eps: float


class _Found(NamedTuple):
    at: Observation
    error: float
    array: np.ndarray
    """The reference, laid out as the value is."""


def _references(given: Mapping[Any, Any]) -> list[_Reference]:
    found = []
    for key, value in given.items():
        if isinstance(value, Mapping):
            found += [x._replace(name=f"{key}.{x.name}") for x in _references(value)]
            continue
        # A PyTorch tensor that is part of a graph refuses to become a NumPy array.
        plain = value.detach().cpu() if hasattr(value, "detach") else value
        try:
            array = np.asarray(plain)
        except (TypeError, ValueError):
            array = np.asarray(None)
        if not any(jax.dtypes.issubdtype(array.dtype, x) for x in (np.number, np.bool_)):
            raise TypeError(
                f"{at_user()}The reference {key!r:.80} is of type {type(value).__name__}, and not "
                "an array of numbers. Pass {name: array}, with NumPy or JAX arrays."
            )
        found.append(_Reference(str(key), array, errors.eps_of(array.dtype)))
    return found


def _layouts(reference: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The reference in this shape: as it is, then with its axes in each other order that fits."""
    found, bare = [reference.reshape(shape)], reference.squeeze()
    wanted = squeezed(shape)
    if bare.ndim <= _MOST_AXES:
        orders = itertools.islice(itertools.permutations(range(bare.ndim)), 1, None)
        turned = (bare.transpose(x) for x in orders)
        found += [x.reshape(shape) for x in turned if x.shape == wanted]
    return found


class _Matcher:
    def __init__(self, candidate: Candidate, progress: Progress) -> None:
        self.side = Side(candidate.run)
        self.sweep = Sweep(self.side.frame(0), candidate.run.graph.outputs, both_sketches, progress)
        self._frame: SideFrame = self.side.frame()

    def array(self, at: Observation) -> np.ndarray:
        return on_host(self._frame.at(at.place).value(at.value))

    def tolerance(self, at: Observation, reference: _Reference) -> float:
        return tolerance_for(max(at.eps, reference.eps, errors.eps_of(at.value.dtype)))

    def ranked(
        self, reference: _Reference, among: Sequence[Observation], kind: int
    ) -> list[tuple[float, Observation]]:
        sketch = errors.sketch_of(reference.array, is_sorted=kind == SORTED)
        sized = (x for x in among if x.sketches[0].size == sketch.size)
        return sorted(((x.sketches[kind].distance(sketch), x) for x in sized), key=lambda x: x[0])

    def compared(self, at: Observation, reference: _Reference) -> _Found:
        ours = self.array(at)
        # An array of the right shape that matches only when transposed is the fault being sought.
        is_same_shape = ours.shape == reference.array.shape
        layouts = [reference.array] if is_same_shape else _layouts(reference.array, ours.shape)
        return min(
            (_Found(at, errors.error_of(ours, x), x) for x in layouts), key=lambda x: x.error
        )

    def match(self, reference: _Reference) -> _Found | None:
        for kind in (IN_ORDER, SORTED):
            ranked = self.ranked(reference, self.sweep.observations, kind)
            near = [x for d, x in ranked if d <= _SKETCH_MARGIN * self.tolerance(x, reference)]
            for at in near[:_MOST_CANDIDATES]:
                if (found := self.compared(at, reference)).error <= self.tolerance(at, reference):
                    return found
        return None

    def counterpart(self, reference: _Reference, among: Sequence[Observation]) -> _Found | None:
        """The nearest value, or else the first of its shape."""
        ranked = [self.ranked(reference, among, kind) for kind in (IN_ORDER, SORTED)]
        candidates = [x for kind in ranked for _, x in kind[:_MOST_CANDIDATES]]
        found = [self.compared(x, reference) for x in dict.fromkeys(candidates)]
        if (best := min(found, key=lambda x: x.error, default=None)) is None or best.error < NEAR:
            return best
        shaped = [x for x in among if x.value.shape == reference.array.shape]
        if ranked[SORTED][0][0] <= self.tolerance(ranked[SORTED][0][1], reference):
            same = [x for d, x in ranked[SORTED] if d <= self.tolerance(x, reference)]
            return self.compared(next((x for x in shaped if x in same), same[-1]), reference)
        return self.compared(shaped[0], reference) if shaped else best


def against_references(
    candidate: Candidate, given: Mapping[Any, Any], progress: Progress
) -> Outcome:
    if not (references := _references(given)):
        raise ValueError(f"{at_user()}There are no reference arrays. Pass {{name: array}}.")
    matcher, graph = _Matcher(candidate, progress), candidate.run.graph
    sweep = matcher.sweep
    candidate.note_gaps(sweep.arrays, sweep)
    matches = [matcher.match(x) for x in references]
    # What a matched value comes of is right too, unless it is masked.
    verified = set(ancestors([x.at for x in matches if x], lambda *_: True))
    open_ = [x for x in sweep.observations if x.node and x not in verified and not x.is_constant]
    data = ComparedRun(candidate.run.name, "the reference arrays", 0.0)
    shown: dict[Observation, np.ndarray] = {}
    for number, (reference, match) in enumerate(zip(references, matches, strict=True)):
        found = match or matcher.counterpart(reference, open_)
        later = matches[number + 1 :]
        is_far = found is None or found.error >= NEAR
        is_absent = (
            match is None
            and is_far
            and bool(later)
            and (all(later) or (found is None and any(later)))
        )
        row = ComparedResult(reference.name, math.nan, match is None and not is_absent)
        data.results.append(row)
        if is_absent:
            candidate.notes.append(f"No value here is `{reference.name}`, but later ones match.")
        elif found:
            row.error, row.node, shown[found.at] = found.error, node_of(found.at), found.array
            data.tolerance = max(data.tolerance, matcher.tolerance(found.at, reference))
            data.errors |= {} if row.node is None else {row.node: found.error}
        if match and data.first is None:
            data.last_matched = reference.name
        elif row.differs and data.first is None:
            data.first = _parting(matcher, reference, found, verified, data.last_matched)
    sweep.arrays, side = [], matcher.side

    def values_of(number: int, steps: Steps) -> BothValues:
        at = next((x for x in shown if node_of(x) == number), None)
        at = at or observed(graph, sweep, number, steps)
        return BothValues(value_at(side, *at.key), shown.get(at))

    return candidate.outcome(data, values_of)


def _parting(
    matcher: _Matcher,
    reference: _Reference,
    found: _Found | None,
    verified: set[Observation],
    last: str | None,
) -> Parting:
    message = f"`{last}` is the last reference that is matched. " if last else ""
    graph = matcher.side.run.graph
    if found is None:
        ends = [x for x in matcher.sweep.results if x]
        message += f"No later value has the size of `{reference.name}`, {reference.array.shape}."
    else:
        ends, ours = [found.at], matcher.array(found.at)
        index = errors.worst_index(ours, found.array)
        texts = reports.texts_of(
            Reading(found.at.value, ours[index].item(), on_host(found.array)[index].item())
        )
        assert found.at.node
        message += (
            f"`{reference.name}` is the first that is not. The likeliest value for it is that of "
            f"{reports.operation(found.at.node)}, which has {texts[0]}{reports.element(index)} "
            f"where the reference has {texts[1]}."
        )
    between = [x for x in ancestors(ends, lambda x, _: x not in verified) if x.node]
    at = found.at if found else next((x for x in between if not x.is_constant), None)
    error = found.error if found else math.nan
    parting = reports.parting_at(
        graph, at.node if at else None, at.place if at else (), "unmatched", message, error
    )
    lines = [*dict.fromkeys(x.node.location for x in between if x.node and x.node.location)]
    parting.lines = lines[:_MOST_LINES]
    if lines:
        more = f"the first {_MOST_LINES} of {len(lines)}" if len(lines) > _MOST_LINES else "these"
        parting.message += f" Look at {more} lines, which lead to it:"
    return parting
