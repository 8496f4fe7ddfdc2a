"""Finds the donated buffers that no result can reuse."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from ...model import Finding, Location, Tensor
from ...recorder.samples import spelled
from ...render.units import size
from ..sentences import joined, listed

_REMEDY = (
    "Donate only arguments that the function returns an updated copy of, or return the result in "
    "the argument's shape and dtype."
)
# XLA prefers a result of the same type, and makes do with one of the same size.
_FITS: tuple[Callable[[Tensor], Hashable], ...] = (lambda x: (x.shape, x.dtype), lambda x: x.nbytes)


def waste_of(
    name: str,
    given: Sequence[tuple[str, Tensor]],
    results: Sequence[Tensor],
    at: Location | None,
    is_chosen: bool,
) -> Finding | None:
    """A library may donate all that it gets. Then only a donation that is all waste is a fault."""
    spare, unserved = [x for x in given if x[1].nbytes], [*results]
    for fit in _FITS:
        offers, needs = Counter(fit(x) for _, x in spare), Counter(map(fit, unserved))
        spare = [x for x in spare if not _take(needs, fit(x[1]))]
        unserved = [x for x in unserved if not _take(offers, fit(x))]
    if not spare:
        return None
    arrays = listed([f"`{path}` ({spelled(tensor)})" for path, tensor in spare])
    returned = listed([*dict.fromkeys(map(spelled, unserved or results))], 4) or "nothing"
    message = joined(
        f"`{name}` is donated {arrays}, but no output of that shape and dtype is left to reuse "
        "the buffer.",
        f"It returns {returned}.",
        f"The donation of {size(sum(x.nbytes for _, x in spare))} is wasted.",
    )
    is_fault = is_chosen or len(spare) == len(given)
    title = "A donation is wasted"
    return Finding("donation", "warning" if is_fault else "note", at, title, message, _REMEDY)


def _take(stock: Counter[Hashable], key: Hashable) -> bool:
    stock[key] -= 1
    return stock[key] >= 0
