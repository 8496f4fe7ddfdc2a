"""Judges the source of a bad element, and says it as a finding."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...execute.frames import UnavailableError
from ...jaxpr import jaxprs
from ...jaxpr.rewriting import CUSTOM_CALLS
from ...model import Finding, Node
from ...model.findings import Severity
from ...pysource.frames import Owner, owner_of
from ..places import locate
from ..sentences import joined
from . import causes, elements, places
from .hunt import Source, Spot, hunt
from .integers import wrap_before
from .results import written_logs
from .wording import count_of, index_text, noun_of, number_text

_SYMBOLS = {"div": "/", "mul": "*", "sub": "-", "add": "+", "add_any": "+", "pow": "**"}


@dataclass(frozen=True)
class Trail:
    """From a source to the result that it spoils."""

    source: Source
    result: str
    """The user's name for that result."""
    is_backward: bool
    """Whether the forward pass of a gradient was finite, and only its backward pass was not."""
    lanes: places.Lanes
    calls: int
    """How often the function ran in which the source lies."""

    @property
    def spots(self) -> list[Spot]:
        return [*self.source.spot.onward()]


def judge(trail: Trail, bad_calls: int) -> Finding | None:
    """None for a value that someone meant."""
    source, spots = trail.source, trail.spots
    if source.kind == "returned":
        return _returned(trail)
    is_mixed = any(x.node and x.node.op in elements.MIXES for x in spots[1:])
    if source.kind == "made":
        is_in_array = spots[-1].value.shape and not (is_mixed or np.isnan(spots[-1].number))
        if is_in_array and (_is_padding(source.spot) or _is_impossible_event(source.spot)):
            return None
        return _made(trail, source.spot)
    if not np.isnan(source.spot.number) and (maker := _maker_of_nan(spots)):
        return _made(trail, maker)
    if source.kind == "written" and np.isnan(source.spot.number) and _is_jaxs_own(source.spot):
        return _refused(trail, next(x for x in spots if x.node))
    if source.kind == "written" and is_mixed and _is_outside_support(spots):
        return _unsupported(trail, is_candidate=bad_calls < trail.calls and spots[-1].number < 0)
    entry = next((x for x in reversed(spots) if _is_argument(x)), None)
    if mask := _mask_of(spots):
        return _masked_too_late(replace(trail, is_backward=True), entry, mask)
    if entry:
        return _passed_in(trail, entry, "warning" if is_mixed else "note")
    return _written(trail) if is_mixed else None


def _is_padding(spot: Spot) -> bool:
    return places.owner_of_code(spot) is Owner.LIBRARY


def _is_impossible_event(spot: Spot) -> bool:
    """The log of a probability that was written as 0, or a `logsumexp` of nothing but those."""
    if not (spot.node and spot.node.op == "log" and np.isfinite(spot.array).any()):
        return False
    return places.operation_of(spot).endswith("logsumexp") or spot.value in written_logs(spot.run)


def _maker_of_nan(spots: list[Spot]) -> Spot | None:
    return next((x for x in spots if x.node and np.isnan(x.number)), None)


def _is_argument(spot: Spot) -> bool:
    is_input = spot.frame.parent is None and spot.run.input_for(spot.value) is not None
    return is_input and spot.run.trace is not None


def _is_jaxs_own(spot: Spot) -> bool:
    """Such as the NaN that `jnp.var` gives for too few elements."""
    outer, node, _ = next(places.holders(spot.frame), (None, None, None))
    if not (outer and node):
        return False
    _, file = jaxprs.function_of(jaxprs.bodies_of(outer.equation(node))[0][1])
    return file is not None and owner_of(file) is Owner.JAX


def _is_outside_support(spots: list[Spot]) -> bool:
    reader = next(x for x in spots if x.node)
    return places.operation_of(reader).endswith(("logpdf", "logpmf"))


def _finding(trail: Trail, spot: Spot, sentences: list[str], remedy: str) -> Finding:
    spots, run, node = trail.spots, spot.outermost.run, spot.outermost.node
    noun = noun_of(spots[-1].number)
    when = [*places.steps_of(spot), *places.lanes_of(spot, trail.lanes)]
    if trail.calls > 1:
        when.insert(0, f"step {run.number}, that is call {run.number} of `{run.name}`")
    if when:
        sentences.insert(1, f"It began at {', '.join(when)}, counting from 0.")
    sentences.append(f"The {noun} reaches {trail.result}.")
    path = [x.node.id for x in spots if x.node and x.run is run]
    finding = Finding(
        "nonfinite",
        "error" if noun == "NaN" else "warning",
        (spot.node and spot.node.location) or (node.location if node else run.location),
        f"{noun[0].upper()}{noun[1:]} in {trail.result}",
        joined(*sentences),
        remedy,
        "backward" if trail.is_backward else "forward",
        run.trace,
        node.id if node else None,
        tuple(dict.fromkeys(path)),
    )
    if made_by := node or spot.node:
        locate(finding, made_by)
    return finding


def _made(trail: Trail, spot: Spot) -> Finding:
    node, source = spot.node, trail.source.spot
    assert node
    numbers = _operands_at(spot, node)
    sum_ = f"{_formula(node, numbers)} gave {number_text(spot.number)}{count_of(spot)}"
    op = (trail.is_backward and places.differentiated_op(spot)) or node.op
    called = places.operation_of(spot)
    if op in CUSTOM_CALLS and called:  # A rule that differentiates the user's function itself.
        op = called.rpartition(".")[2]
    name = f"`{op}`" + f" in `{called}`" * bool(called and called.rpartition(".")[2] != op)
    related = {}
    if spot is not source:
        origin, remedy = _origin_text(source), causes.FROM_INFINITY
        first = f"{name} made a NaN out of the {number_text(source.number)} {origin}: {sum_}."
    elif trail.is_backward and _is_part_of_derivative(spot, node, op):
        reason, remedy = causes.in_derivative(op, node.op, numbers, spot.number)
        reason += _range_text(spot) if reason == "overflowed" else ""
        first = f"In the backward pass, the derivative of {name} {reason}: {sum_}."
    else:
        reason, remedy = causes.of_operation(op, numbers)
        first = f"{name} {reason}{_range_text(spot) * ('overflow' in reason)}: {sum_}."
    sentences = [first]
    if spot is source and any(x <= 0 for x in np.real(numbers)) and (wrap := wrap_before(spot)):
        assert wrap.spot.node
        dtype, at = wrap.spot.value.dtype, wrap.spot.node.location
        sentences.append(
            f"That is due to an integer overflow: at {at}, {wrap.exact:,} does not fit in {dtype}, "
            f"and wrapped around to {int(wrap.spot.number):,}."
        )
        remedy, related["wrapped"] = causes.WRAPPED, at
    elif trail.is_backward and (mask := _mask_of(trail.spots)):
        sentences.append(_hiding(mask))
        remedy = causes.DISCARDED if mask.library_lines else causes.UNSELECTED
        related["the where"] = mask.location
    elif (
        not trail.is_backward
        and (maker := _maker_of_nan(trail.spots))
        and maker is not spot
        and maker.node
    ):
        formula = _formula(maker.node, _operands_at(maker, maker.node))
        sentences.append(f"At {maker.node.location}, {formula} then made a NaN of it.")
        related["became NaN"] = maker.node.location
    finding = _finding(trail, spot, sentences, remedy)
    finding.details = _operand_details(spot, node)
    finding.related = {label: at for label, at in related.items() if at}
    return finding


def _is_part_of_derivative(spot: Spot, node: Node, op: str) -> bool:
    """A backward pass also runs forward operations again, whose NaN is then their own."""
    is_own_nan = op == node.op and op not in ("mul", "div") and np.isnan(spot.number)
    return not is_own_nan and (node.phase == "backward" or node.role == "residual" or op != node.op)


def _hiding(mask: Node) -> str:
    how = f"That is the unselected side of the `where` at {mask.location}"
    if mask.library_lines:
        how = f"The library that is called at {mask.location} drops it (a rejected step, perhaps)"
    return (
        f"{how}, which hides it from the forward pass only: backward, its zero cotangent times "
        "this value is NaN."
    )


def _masked_too_late(trail: Trail, entry: Spot | None, mask: Node) -> Finding:
    """Data with gaps, of which only the result is masked."""
    source = entry or trail.source.spot
    spot = next(x for x in source.onward() if x.node)
    name = f"the argument `{source.value.name}`" if source.value.name else "data"
    sentences = [
        f"This line computes with {name}, which already held {number_text(source.number)}"
        f"{count_of(source)}.",
        _hiding(mask),
    ]
    remedy = (
        "Replace the bad values before they are used, `safe = jnp.where(jnp.isfinite(x), x, 0.0)`, "
        "and keep the mask on the result too."
    )
    finding = _finding(trail, spot, sentences, remedy)
    finding.related = {"the where": mask.location} if mask.location else {}
    return finding


def _range_text(spot: Spot) -> str:
    dtype = spot.array.dtype
    return f" ({dtype} ends at {number_text(jnp.finfo(dtype).max)})"


def _origin_text(source: Spot) -> str:
    if source.value.name and source.value.literal is None:
        return f"that came in with the argument `{source.value.name}`"
    user = next(x.node for x in source.onward() if x.node)
    return f"written at {user.location}, as a mask or a starting value"


def _operands_at(spot: Spot, node: Node) -> list[Any]:
    """The operands of this one element. Empty for an operation that mixes elements."""
    operands = [spot.frame.value(value) for value in node.inputs]
    found = elements.regions(
        spot.frame.equation(node), operands, node.outputs.index(spot.value), spot.index
    )
    numbers = [np.asarray(operands[number])[region] for number, region in found]
    return [] if any(np.ndim(x) for x in numbers) else numbers


def _formula(node: Node, numbers: list[Any]) -> str:
    words = [*map(number_text, numbers)] or [str(value.type) for value in node.inputs[:3]]
    if node.op in _SYMBOLS and len(words) == 2:
        return f"{words[0]} {_SYMBOLS[node.op]} {words[1]}"
    return f"{node.op}({', '.join(words + [node.params] * (node.op == 'integer_pow'))})"


def _operand_details(spot: Spot, node: Node) -> dict[str, str]:
    details = {}
    for number, value in enumerate(node.inputs[:4]):
        array = spot.frame.value(value)
        if value.type.is_inexact and array.size and array.dtype.kind != "c":
            values = np.asarray(array, np.float64)
            low, high = number_text(np.nanmin(values)), number_text(np.nanmax(values))
            span = low if low == high else f"from {low} to {high}"
            details[f"operand {number}"] = " ".join(
                filter(None, (value.name, f"{value.type},", span))
            )
    where = f", first bad at {index_text(spot.index)}" if spot.index else ""
    return details | {"result": f"{spot.value.type}{where}"}


def _mask_of(spots: list[Spot], may_branch: bool = True) -> Node | None:
    """The `where` whose zero cotangent met the bad value."""
    for spot in spots:
        node = spot.node
        if not (node and node.phase == "backward" and node.op in ("mul", "div")):
            continue
        for value, number in zip(node.inputs, _operands_at(spot, node), strict=False):
            if value.shape != spot.value.shape:
                continue
            start = Spot(spot.run, spot.frame, value, spot.index)
            if number == 0:
                zero = hunt(start, lambda *_: None, (lambda array: array == 0,))
                nodes = [x.node for x in zero.spot.onward() if x.node]
                masks = (x for x in nodes if x.op == "select_n" and x.phase == "backward")
                if mask := next(masks, None):
                    return mask
            elif may_branch and np.isnan(number) and all(x.value is not value for x in spots):
                # The zero may have become NaN already, on its way to this other operand.
                with suppress(UnavailableError):
                    other = hunt(start, lambda *_: None)
                    if mask := _mask_of([*other.spot.onward()], may_branch=False):
                        return mask
    return None


def _refused(trail: Trail, spot: Spot) -> Finding:
    name = places.operation_of(spot) or "a function of JAX's"
    sentences = [f"`{name}` gave NaN{count_of(spot)}, as it does for inputs outside its domain."]
    remedy = "Check its inputs: too few elements for its ddof, or an invalid parameter, gives NaN."
    return _finding(trail, spot, sentences, remedy)


def _unsupported(trail: Trail, is_candidate: bool) -> Finding:
    """Among candidates, some of which score a finite number, -inf only rules one out."""
    spot = next(x for x in trail.spots if x.node)
    sentences = [
        f"`{places.operation_of(spot)}` gave -inf{count_of(spot)}: the value lies outside the "
        "support of the distribution, where its probability is zero."
    ]
    remedy = "Keep the data and the parameters within the support, or mask those points."
    finding = _finding(trail, spot, sentences, remedy)
    return replace(finding, severity="note") if is_candidate else finding


def _passed_in(trail: Trail, spot: Spot, severity: Severity) -> Finding:
    name = f"the argument `{spot.value.name}`" if spot.value.name else "an array that it reads"
    sentences = [
        f"The {noun_of(spot.number)} was not made in `{spot.run.name}`: it came in with {name}, "
        f"an input that already held it{count_of(spot)}."
    ]
    remedy = (
        "Clean the data before the call (jnp.nan_to_num, or drop those rows), or mask it with "
        "jnp.where before it enters a sum."
    )
    return replace(_finding(trail, spot, sentences, remedy), severity=severity)


def _written(trail: Trail) -> Finding:
    source = trail.source.spot
    spot = next(x for x in source.onward() if x.node)
    sentences = [
        f"No operation made this {noun_of(source.number)}: it is a constant or data that this line "
        f"reads{count_of(source)}, and a sum or product later spread it."
    ]
    remedy = "Mask it with jnp.where before the sum, or use a finite value in its place."
    return replace(_finding(trail, spot, sentences, remedy), severity="warning")


def _returned(trail: Trail) -> Finding:
    spot = trail.source.spot
    returned = f"{number_text(spot.number)}{count_of(spot)}"
    sentences = [f"For finite arguments, {trail.source.cause} returned {returned}."]
    return _finding(trail, spot, sentences, "Call that function on those arguments, and see why.")
