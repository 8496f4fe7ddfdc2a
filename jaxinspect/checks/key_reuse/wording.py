"""What is said of a key that is used twice."""

from ...model import Finding, Location
from ...render.units import shorten
from ..places import module_at, node_at
from ..sentences import joined
from .uses import Use, parting


def finding_of(first: Use, second: Use) -> Finding:
    at = second.lines[0]
    calls = parting(first, second)
    effect = (
        "Both splits give the same keys, so all that is drawn from them repeats."
        if first.is_split and second.is_split
        else "The two draws are identical."
        if (first.action, first.shape) == (second.action, second.shape)
        else "The numbers that come from the two are correlated, not independent."
    )
    within = "" if at.function.startswith("<") else f" in `{shorten(at.function, 40)}`"
    message = joined(
        f"A random key is reused: `{second.action}`{within} consumes "
        f"the same key that `{first.action}` has already used {_earlier(first, second, calls)}.",
        effect,
    )
    finding = _finding(second, "A random key is used twice", message, _remedy(first, second))
    finding.related = {"first use": first.lines[0]}
    if calls[1] != at:
        finding.related |= {"first call": calls[0], "second call": calls[1]}
    return finding


def finding_of_follower(first: Use, second: Use) -> Finding:
    finding = finding_of(first, second)
    finding.severity, finding.title = "note", "Two arrays start from one random key"
    finding.message = joined(
        finding.message,
        "Only one of them is trained, so the other may be meant to start as its copy, as a target "
        "network or a moving average does.",
    )
    finding.remedy = f"If so, copy the first. Else: {finding.remedy}"
    return finding


def finding_of_lanes(use: Use, lanes: int) -> Finding:
    message = (
        f"A random key is reused across a vmap: the key of `{use.action}` is not mapped, so all "
        f"{lanes:,} lanes get the same key, and identical numbers are applied to each lane's data."
    )
    remedy = (
        f"Map over `jax.random.split(key, {lanes})`. If the lanes are meant to share their "
        "numbers, draw them outside the vmap, or pass `jax.random.clone(key)`."
    )
    return _finding(use, "One random key serves every lane of a vmap", message, remedy)


def _finding(use: Use, title: str, message: str, remedy: str) -> Finding:
    at, trace = use.lines[0], use.entry.trace
    node = node_at(trace, at, use.route[-1].eqn.primitive.name)
    finding = Finding("key-reuse", "warning", at, title, message, remedy, "forward", trace, node)
    finding.module = module_at(trace, at)
    finding.details = {"key": str(list(use.key))}
    return finding


def _earlier(first: Use, second: Use, calls: tuple[Location, Location]) -> str:
    trace = second.entry.trace
    if first.lines[0] != second.lines[0]:
        return f"at {first.lines[0]}"
    if calls[0] != calls[1]:
        return f"here, as it is called twice with that key, at {calls[0]} and at {calls[1]}"
    if trace and first.entry is not second.entry:
        numbers = f"calls {first.entry.number} and {second.entry.number}"
        return f"here at an earlier step: {numbers} of `{shorten(trace.name, 40)}` get the same key"
    if first.route is second.route and first.number == second.number:
        steps = [(x, y) for x, y in zip(first.steps, second.steps, strict=True) if x != y]
        if not steps:
            return f"in another vmap lane: lanes {first.lane} and {second.lane} get the same key"
        return (
            f"in an earlier iteration: steps {steps[0][0]} and {steps[0][1]} of the loop share it"
        )
    return "on this same line, which runs twice or in a loop without a split"


def _remedy(first: Use, second: Use) -> str:
    if first.seeds.isdisjoint(second.seeds):
        return "Seed once, and pass down keys from `jax.random.split` or `jax.random.fold_in`."
    if first.lines == second.lines:
        return (
            "Give each step a new key: `key, subkey = jax.random.split(key)` and carry the new "
            "`key` on, or `jax.random.fold_in(key, step)`."
        )
    return "Split first, `first, second = jax.random.split(key)`, and use each key only once."
