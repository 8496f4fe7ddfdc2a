"""A gradient's step that a loop outside jit adds to the same old array again and again."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ...model import Finding
from ...model.primitives import COPIES
from ...pysource.sites import Site, Sites
from ...recorder.entries import RecordedOperation
from ...replay.plans import LoggedOperation, OutOfReachError
from ...replay.steps import Steps
from ..locations import EqnFrames
from ..programs import EAGER_ADDITIONS
from ..sentences import clipped, joined
from .fates import Caller
from .reports import FEWEST_CALLS, KIND
from .states import Gradients, Version, Versions
from .uses import receiver_of


def lost_steps(steps: Steps, sites: Sites, gradients: Gradients) -> Iterator[Finding]:
    loose = (x for entry in steps.kept if entry.trace is None for x in entry.operations)
    if not any(x.params.get("name") in EAGER_ADDITIONS for x in loose):
        return iter(())
    repeats = defaultdict[tuple[tuple[Site, ...], frozenset[int]], list[LoggedOperation]](list)
    for operation, logged, old in _first_steps(steps, sites, gradients):
        repeats[EqnFrames.of([operation.source.traceback], sites).user, old].append(logged)
    repeated = {key: x for key, x in repeats.items() if len(x) >= FEWEST_CALLS}
    differentiated = _differentiated(steps, gradients) if repeated else set()
    lost: dict[Site, None] = {}
    for (stack, old), (first, *_, last) in repeated.items():
        if first.arguments == last.arguments or not (found := receiver_of(stack)):
            continue
        site, statement = found
        # An optimiser returns its moments beside the updates. A residual only looks like a step.
        has_moments = site is stack[0] and len(statement.targets) > 1
        if site in lost or not (has_moments or old <= differentiated):
            continue
        if statement.loop and not statement.has_varying_arguments:
            continue  # It times a step.
        with suppress(OutOfReachError):
            is_training = has_moments and any(steps.log.fed_by(last.index, first.index))
            if statement.loses_a_state(is_training) and not Caller([site]).only_waits:
                lost[site] = None
    return map(_finding_at, lost)


def _differentiated(steps: Steps, gradients: Gradients) -> set[int]:
    """The values that were given to a function which takes a gradient."""
    found: set[int] = set()
    for entry in steps.kept:
        if entry.trace and entry.index is not None:
            with suppress(OutOfReachError):
                logged = steps.log.operation(entry.index)
                if entry.trace.kind == "grad" or gradients.of(logged.kernel):
                    found.update(logged.arguments)
    return found


def _first_steps(
    steps: Steps, sites: Sites, gradients: Gradients
) -> Iterator[tuple[RecordedOperation, LoggedOperation, frozenset[int]]]:
    """The loose operations that add a gradient to values which had none, with their numbers."""
    known: dict[int, Version] = {}
    versions = Versions(sites)
    for entry in steps.kept:
        for operation in entry.operations:
            is_backward = not entry.is_call and operation.is_backward
            if operation.index is None or not (known or is_backward or entry.is_call):
                continue
            try:
                logged = steps.log.operation(operation.index)
            except OutOfReachError:
                continue
            if is_backward or entry.is_call:
                made = range(len(logged.results)) if is_backward else gradients.of(logged.kernel)
                known |= {logged.results[n]: Version(has_gradient=True) for n in made}
                continue
            operands = [known.get(x) or Version(frozenset([x])) for x in logged.arguments]
            fresh = {n for x in operands if not x.has_gradient for n in x.whole | x.decayed}
            results = _applied(operation, operands, versions)
            for value, result in zip(logged.results, results, strict=False):
                if entry.trace is None and result.has_gradient and (old := result.of & fresh):
                    yield operation, logged, old
                # A new parameter starts afresh, or all that it predicts would count as a gradient.
                if not (result.whole and result.is_changed):
                    known[value] = result


def _applied(
    operation: RecordedOperation, operands: Sequence[Version], versions: Versions
) -> Sequence[Version]:
    if operation.primitive.name == "jit":
        return versions.run(operation.params["jaxpr"], operands)
    if operation.primitive.name in COPIES:
        return operands
    return [Version(has_gradient=any(x.has_gradient for x in operands))] * len(operation.results)


def _finding_at(site: Site) -> Finding:
    message = joined(
        f"`{clipped(' '.join(site.text.split()), 80)}` makes new values, and changes nothing in "
        "place.",
        "They are thrown away, so each pass adds its gradient to the same old ones.",
    )
    remedy = "Assign each result to the variable that the next pass reads."
    title = "An update from a gradient is thrown away"
    return Finding(KIND, "warning", site.location, title, message, remedy, cause="not-passed-on")
