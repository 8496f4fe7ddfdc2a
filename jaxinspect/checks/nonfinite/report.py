"""Decides whether the root cause of a bad element is a fault, and words the finding."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...execute.frames import UnavailableError
from ...execute.runs import Run
from ...jaxpr import jaxprs
from ...jaxpr.bodies import bodies_of
from ...jaxpr.result_sources import CHOICES
from ...model import Finding, Node
from ...model.findings import Severity
from ...model.primitives import CUSTOM_CALLS, LOOPS
from ...pysource.frames import Owner, owner_of
from ...render import units
from ..expansions import RecordedNodes, on_shard
from ..locations import locate, loop_steps_of
from ..sentences import joined
from . import causes, elements
from .elements import ElementIndex
from .given import written_logs
from .results import ResultName
from .search import (
    BatchSizes,
    ElementRef,
    RootCause,
    holders,
    is_like,
    overflow_before,
    trace_back,
)
from .strands import results_of
from .whereabouts import (
    batch_element_of,
    differentiated_op,
    equations_down_to,
    in_shard,
    line_in_rule,
    operation_of,
    owner_of_code,
    steps_of,
)

_SYMBOLS = {"div": "/", "mul": "*", "sub": "-", "add": "+", "add_any": "+", "pow": "**"}


@dataclass(frozen=True)
class Provenance:
    """The chain of elements from a root cause to the result that it spoils."""

    source: RootCause
    result: ResultName
    is_backward: bool
    """True if the forward pass of a gradient was finite, and only its backward pass not."""
    batch_sizes: BatchSizes
    calls: int
    """How often the function that holds the root cause ran."""
    result_step: int | None = None
    """The step that has the result, if its function ran more than once."""
    _nodes: dict[Run, RecordedNodes] = field(default_factory=dict)

    @property
    def refs(self) -> list[ElementRef]:
        return [*self.source.ref.onward()]

    def node_of(self, ref: ElementRef) -> Node | None:
        """Return an element's node in the recorded graph, even inside an expansion."""
        return (ref.outermost.node, *self._recorded(ref))[-1]

    def loop_steps(self) -> dict[int, int]:
        """Return the step of each loop around the root cause, by its id in the recorded graph."""
        ref = self.source.ref
        outer = loop_steps_of(ref.outermost.frame)
        loops = [x.id for x in self._recorded(ref)[:-1] if x.op in LOOPS][len(outer) :]
        return outer | dict(zip(loops, loop_steps_of(ref.frame).values(), strict=False))

    def date(self, finding: Finding) -> None:
        """Give a finding the call and the loop steps of the root cause."""
        run = self.source.ref.outermost.run
        if finding.trace and run.trace is finding.trace:
            finding.step, finding.loop_steps = run.number, self.loop_steps()
        if run.is_rewritten:
            finding.node, finding.path, finding.loop_steps = None, (), {}

    def _recorded(self, ref: ElementRef) -> tuple[Node, ...]:
        if not (ref.holder and ref.node):
            return ()
        if (run := ref.outermost.run) not in self._nodes:
            self._nodes[run] = RecordedNodes(run)
        return self._nodes[run].of(equations_down_to(ref))

    def reached(self) -> set[int]:
        """Return the positions of all the results that the root cause can spoil in the last run."""
        refs = [x.outermost for x in self.refs]
        run = refs[-1].run
        return results_of(run, [x.value for x in refs if x.run is run])


def judge(provenance: Provenance, bad_calls: int) -> Finding | None:
    """Return the finding for a provenance, or None if the value is intended."""
    source, refs = provenance.source, provenance.refs
    if source.kind == "returned":
        return _from_callback(provenance)
    is_mixed = any(x.node and x.node.op in elements.MIXES for x in refs[1:])
    if source.kind == "made":
        is_in_array = refs[-1].value.shape and not (is_mixed or np.isnan(refs[-1].number))
        if is_in_array and (_is_padding(source.ref) or _is_impossible_event(source.ref)):
            return None
        return _computed(provenance, source.ref)
    if not np.isnan(source.ref.number) and (first_nan := _first_nan(refs)):
        return _computed(provenance, first_nan)
    if source.kind == "written" and np.isnan(source.ref.number) and _is_jaxs_own(source.ref):
        return _invalid_input(provenance, next(x for x in refs if x.node))
    if source.kind == "written" and is_mixed and _is_outside_support(refs):
        return _outside_support(
            provenance, is_candidate=bad_calls < provenance.calls and refs[-1].number < 0
        )
    entry = next((x for x in reversed(refs) if _is_argument(x)), None)
    if mask := _mask_of(refs):
        return _masked_too_late(replace(provenance, is_backward=True), entry, mask)
    if entry and (is_mixed or not _is_starting_value(source, refs)):
        return _passed_in(provenance, entry, "warning" if is_mixed else "note")
    return _constant(provenance) if is_mixed else None


def _is_starting_value(source: RootCause, refs: list[ElementRef]) -> bool:
    """True for a value that a state was given on purpose, unlike one among data."""
    is_written, result = source.kind == "written", refs[-1]
    if source.ref.value.shape and not is_written:
        return False
    is_only_moved = all(x.node.op in CHOICES or x.node.bodies for x in refs if x.node)
    return is_only_moved or bool(np.isinf(result.number) and (is_written or not result.value.shape))


def _is_padding(ref: ElementRef) -> bool:
    return owner_of_code(ref) is Owner.LIBRARY


def _is_impossible_event(ref: ElementRef) -> bool:
    """True for the log of a constant probability of 0, or a `logsumexp` of only those."""
    if not (ref.node and ref.node.op == "log" and np.isfinite(ref.array).any()):
        return False
    return operation_of(ref).endswith("logsumexp") or ref.value in written_logs(ref.run)


def _first_nan(refs: list[ElementRef]) -> ElementRef | None:
    return next((x for x in refs if x.node and np.isnan(x.number)), None)


def _is_argument(ref: ElementRef) -> bool:
    is_input = ref.frame.parent is None and ref.run.input_for(ref.value) is not None
    return is_input and ref.run.trace is not None


def _is_jaxs_own(ref: ElementRef) -> bool:
    """True for a NaN constant in one of JAX's functions, as `jnp.var` has for too few elements."""
    outer, node, _ = next(holders(ref.frame), (None, None, None))
    if not (outer and node):
        return False
    _, file = jaxprs.function_of(bodies_of(outer.equation(node))[0][1])
    return file is not None and owner_of(file) is Owner.JAX


def _is_outside_support(refs: list[ElementRef]) -> bool:
    reader = next(x for x in refs if x.node)
    return operation_of(reader).endswith(("logpdf", "logpmf"))


def _finding(provenance: Provenance, ref: ElementRef, sentences: list[str], remedy: str) -> Finding:
    refs, run, node = provenance.refs, ref.outermost.run, provenance.node_of(ref)
    noun = noun_of(refs[-1].number)
    when = [*steps_of(ref), *batch_element_of(ref, provenance.batch_sizes)]
    if provenance.calls > 1:
        when.insert(0, f"step {run.number} of `{run.name}`")
    if when:
        sentences.insert(1, f"First at {', '.join(when)}.")
    step = provenance.result_step
    is_elsewhere = step is not None and run is not refs[-1].outermost.run
    later = f" at step {step}" if is_elsewhere else ""
    sentences.append(f"The {noun} reaches {provenance.result}{later}.")
    path = [y.id for x in refs if x.outermost.run is run and (y := provenance.node_of(x))]
    finding = Finding(
        "nonfinite",
        "error" if np.isnan(refs[-1].number) else "warning",
        (ref.node and ref.node.location) or (node.location if node else run.location),
        f"{noun[0].upper()}{noun[1:]} in {provenance.result}",
        joined(*sentences),
        remedy,
        "backward" if provenance.is_backward else "forward",
        run.trace,
        node.id if node else None,
        tuple(dict.fromkeys(path)),
        cause=cause_of(refs[-1].number),
        subject=provenance.result.subject,
    )
    if made_by := node or ref.node:
        locate(finding, made_by)
    if line := line_in_rule(ref):
        finding.location = line
    return finding


def _computed(provenance: Provenance, ref: ElementRef) -> Finding:
    """Report a bad value that an operation computed."""
    node, source = ref.node, provenance.source.ref
    assert node
    numbers = _operands_at(ref, node)
    evaluation = f"{_formula(provenance, ref)} gave {_number_text(ref.number)}{_extent_of(ref)}"
    differentiated = provenance.is_backward and differentiated_op(ref)
    op, in_rule = differentiated or node.op, line_in_rule(ref)
    is_misplaced = in_rule not in (None, node.location)
    called = "" if is_misplaced else operation_of(ref)
    if op in CUSTOM_CALLS and called:  # A rule that differentiates the user's function itself.
        op = called.rpartition(".")[2]
    name = f"`{op}` in `{called}`" if called and called.rpartition(".")[2] != op else f"`{op}`"
    related = {"the call": node.location} if is_misplaced else {}
    is_written_rule = in_rule and provenance.is_backward and not differentiated
    if ref is not source:
        origin, remedy = _origin_text(source), causes.FROM_INFINITY
        first = (
            f"{name} made a NaN out of the {_number_text(source.number)} {origin}: {evaluation}."
        )
    elif provenance.is_backward and not is_written_rule and _is_part_of_derivative(ref, node, op):
        cause = causes.in_derivative(op, node.op, numbers, ref.number)
        first = (
            f"In the backward pass, the derivative of {name} {_reason(cause, ref)}: {evaluation}."
        )
        remedy = cause.remedy
    else:
        cause = causes.of_operation(op, numbers)
        where = "In a custom derivative rule, " if is_written_rule else ""
        first, remedy = f"{where}{name} {_reason(cause, ref)}: {evaluation}.", cause.remedy
    sentences = [first]
    if ref is source and any(x <= 0 for x in np.real(numbers)) and (wrap := overflow_before(ref)):
        assert wrap.ref.node
        dtype, at = wrap.ref.value.dtype, wrap.ref.node.location
        sentences.append(
            f"That is due to an integer overflow: at {at}, {wrap.exact:,} does not fit in {dtype}, "
            f"and wrapped around to {int(wrap.ref.number):,}."
        )
        remedy, related["wrapped"] = causes.WRAPPED, at
    elif provenance.is_backward and (mask := _mask_of(provenance.refs)):
        sentences.append(_describe_mask(mask))
        remedy = causes.DISCARDED if mask.library_lines else causes.UNSELECTED
        related["the where"] = mask.location
    elif (
        not provenance.is_backward
        and (first_nan := _first_nan(provenance.refs))
        and first_nan is not ref
        and first_nan.node
    ):
        formula = _formula(provenance, first_nan)
        sentences.append(f"At {first_nan.node.location}, {formula} then turned it into NaN.")
        related["became NaN"] = first_nan.node.location
    finding = _finding(provenance, ref, sentences, remedy)
    finding.details = _operand_details(ref, node)
    finding.related = {label: at for label, at in related.items() if at}
    return finding


def _is_part_of_derivative(ref: ElementRef, node: Node, op: str) -> bool:
    """False for a forward operation that the backward pass merely recomputes."""
    is_own_nan = op == node.op and op not in ("mul", "div") and np.isnan(ref.number)
    return not is_own_nan and (node.phase == "backward" or node.role == "residual" or op != node.op)


def _describe_mask(mask: Node) -> str:
    how = f"That is the unselected side of the `where` at {mask.location}"
    if mask.library_lines:
        how = f"The library that is called at {mask.location} drops it (a rejected step, perhaps)"
    return (
        f"{how}, which hides it from the forward pass only: backward, its zero cotangent times "
        "this value is NaN."
    )


def _masked_too_late(provenance: Provenance, entry: ElementRef | None, mask: Node) -> Finding:
    """Report data with NaNs whose result is masked, but whose gradient is not."""
    source = entry or provenance.source.ref
    ref = next(x for x in source.onward() if x.node)
    name = f"the argument `{source.value.name}`" if source.value.name else "data"
    sentences = [
        f"This line computes with {name}, which already held {_number_text(source.number)}"
        f"{_extent_of(source)}.",
        _describe_mask(mask),
    ]
    remedy = (
        "Replace the bad values before they are used, `safe = jnp.where(jnp.isfinite(x), x, 0.0)`, "
        "and keep the mask on the result too."
    )
    finding = _finding(provenance, ref, sentences, remedy)
    finding.related = {"the where": mask.location} if mask.location else {}
    return finding


def _reason(cause: causes.NonfiniteCause, ref: ElementRef) -> str:
    if not cause.is_overflow:
        return cause.reason
    dtype = ref.array.dtype
    return f"{cause.reason} ({dtype} ends at {_number_text(jnp.finfo(dtype).max)})"


def _origin_text(source: ElementRef) -> str:
    if source.value.name and source.value.literal is None:
        return f"that came in with the argument `{source.value.name}`"
    user = next(x.node for x in source.onward() if x.node)
    return f"written at {user.location}, as a mask or a starting value"


def _operands_at(ref: ElementRef, node: Node) -> list[Any]:
    """Return the operands of this one element. Empty for an operation that mixes elements."""
    operands = [ref.frame.value(value) for value in node.inputs]
    found = elements.regions(
        ref.frame.equation(node),
        operands,
        node.outputs.index(ref.value),
        ref.index,
        ref.frame.context,
    )
    numbers = [np.asarray(operands[number])[region] for number, region in found]
    return [] if any(np.ndim(x) for x in numbers) else numbers


def _formula(provenance: Provenance, ref: ElementRef) -> str:
    node, recorded = ref.node, provenance.node_of(ref)
    assert node
    operands = recorded.inputs if recorded and recorded.op == node.op else node.inputs
    words = [*map(_number_text, _operands_at(ref, node))] or [str(x.type) for x in operands[:3]]
    if node.op in _SYMBOLS and len(words) == 2:
        return f"{words[0]} {_SYMBOLS[node.op]} {words[1]}"
    if node.op == "integer_pow":
        words.append(node.params)
    return f"{node.op}({', '.join(words)})"


def _operand_details(ref: ElementRef, node: Node) -> dict[str, str]:
    details = {}
    for number, value in enumerate(node.inputs[:4]):
        array = ref.frame.value(value)
        if value.type.is_inexact and array.size and array.dtype.kind != "c":
            values = np.asarray(array, np.float64)
            low, high = _number_text(np.nanmin(values)), _number_text(np.nanmax(values))
            span = low if low == high else f"from {low} to {high}"
            kind = value.type.dtype if ref.holder else value.type  # Its shape has shard axes.
            details[f"operand {number}"] = " ".join(filter(None, (value.name, f"{kind},", span)))
    own = in_shard(ref)
    where = f", first bad{place}" if (place := _place_text(own.index, own.shard)) else ""
    return details | {"result": f"{replace(ref.value.type, shape=own.shape)}{where}"}


def _mask_of(refs: list[ElementRef], may_branch: bool = True) -> Node | None:
    """Find the `where` whose zero cotangent was multiplied by the bad value."""
    for ref in refs:
        node = ref.node
        if not (node and node.phase == "backward" and node.op in ("mul", "div")):
            continue
        for value, number in zip(node.inputs, _operands_at(ref, node), strict=False):
            if value.shape != ref.value.shape:
                continue
            start = ElementRef(ref.run, ref.frame, value, ref.index, holder=ref.holder)
            if number == 0:
                zero = trace_back(start, lambda *_: None, (lambda array: array == 0,))
                nodes = [x.node for x in zero.ref.onward() if x.node]
                masks = (x for x in nodes if x.op == "select_n" and x.phase == "backward")
                if mask := next(masks, None):
                    return mask
            elif may_branch and np.isnan(number) and all(x.value is not value for x in refs):
                # The zero may have become NaN already, on its way to this other operand.
                with suppress(UnavailableError):
                    other = trace_back(start, lambda *_: None)
                    if mask := _mask_of([*other.ref.onward()], may_branch=False):
                        return mask
    return None


def _invalid_input(provenance: Provenance, ref: ElementRef) -> Finding:
    """Report a NaN that one of JAX's functions returns for invalid inputs."""
    name = operation_of(ref) or "a JAX function"
    sentences = [f"`{name}` gave NaN{_extent_of(ref)}, as it does for inputs outside its domain."]
    remedy = "Check its inputs: too few elements for its ddof, or an invalid parameter, gives NaN."
    return _finding(provenance, ref, sentences, remedy)


def _outside_support(provenance: Provenance, is_candidate: bool) -> Finding:
    """Report a log-density of -inf. Among candidates with finite scores, it is only a note."""
    ref = next(x for x in provenance.refs if x.node)
    sentences = [
        f"`{operation_of(ref)}` gave -inf{_extent_of(ref)}: the value lies outside the "
        "support of the distribution, where its probability is zero."
    ]
    remedy = "Keep the data and the parameters within the support, or mask those points."
    finding = _finding(provenance, ref, sentences, remedy)
    return replace(finding, severity="note") if is_candidate else finding


def _passed_in(provenance: Provenance, ref: ElementRef, severity: Severity) -> Finding:
    """Report a bad value that was already in an argument."""
    name = f"the argument `{ref.value.name}`" if ref.value.name else "an array that it reads"
    sentences = [
        f"The {noun_of(ref.number)} was not made in `{ref.run.name}`: it came in with {name}, "
        f"an input that already held it{_extent_of(ref)}."
    ]
    remedy = (
        "Clean the data before the call (jnp.nan_to_num, or drop those rows), or mask it with "
        "jnp.where before it enters a sum."
    )
    return replace(_finding(provenance, ref, sentences, remedy), severity=severity)


def _constant(provenance: Provenance) -> Finding:
    """Report a bad constant that a sum or a product spread."""
    source = provenance.source.ref
    ref = next(x for x in source.onward() if x.node)
    sentences = [
        f"No operation made this {noun_of(source.number)}: it is a constant or data that this line "
        f"reads{_extent_of(source)}, and a sum or product later spread it."
    ]
    remedy = "Mask it with jnp.where before the sum, or use a finite value in its place."
    return replace(_finding(provenance, ref, sentences, remedy), severity="warning")


def _from_callback(provenance: Provenance) -> Finding:
    """Report a bad value that a callback returned."""
    ref = provenance.source.ref
    returned = f"{_number_text(ref.number)}{_extent_of(ref)}"
    sentences = [f"For finite arguments, {provenance.source.cause} returned {returned}."]
    return _finding(provenance, ref, sentences, "Debug that function on those arguments.")


def cause_of(number: Any) -> str:
    return "nan" if np.isnan(number) else "infinity"


def noun_of(number: Any) -> str:
    return "NaN" if np.isnan(number) else "infinity"


def _number_text(number: Any) -> str:
    value = np.asarray(number).item()
    return "NaN" if value != value else f"{value + 0.0:.4g}"


def _place_text(index: ElementIndex, shard: Mapping[str, int]) -> str:
    return (f" at [{', '.join(map(str, index))}]" if index else "") + on_shard(shard)


def extent(array: Any, index: ElementIndex, place: str | None = None) -> str:
    """Say where the first bad element is, and how many are like it. Empty for a scalar."""
    if not index:
        return ""
    count = int(np.count_nonzero(is_like(array[index])(array)))
    return f"{place or _place_text(index, {})} ({count:,} of {units.count(array.size, 'element')})"


def _extent_of(ref: ElementRef) -> str:
    own = in_shard(ref)
    return extent(ref.array, ref.index, _place_text(own.index, own.shard))
