"""An input that gets no gradient, whatever its value."""

import inspect
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ...graph.arguments import Arguments, named_arguments
from ...hooks.active_traces import ActiveTrace
from ...hooks.differentiation import Gradient, differentiating
from ...hooks.events import handles
from ...jaxpr.jaxprs import aval_of
from ...model import Finding, Location, Trace
from ...pysource.frames import Owner, owner_of
from ...pysource.functions import Invocation, closure_of, code_of, layers_of, owner_of_function
from ...pysource.peeking import children_of
from ...pysource.sites import Sites
from ...render.units import shorten
from ...runtime.tracers import primal_of
from ..check import Check, Evidence
from ..locations import EqnFrames, module_at, node_at
from ..sentences import quoted
from .flows import Blocker, GradientObserver, InputUsage

_WATCHED = 3
"""How many gradients with one function, line and signature are checked."""
_KIND = "zero-gradient"
_THROUGH = (
    "To train through it, use a straight-through estimator, "
    "`x + jax.lax.stop_gradient(f(x) - x)`, or a smooth approximation"
)
_SIGNS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "lt_to": "<"}


class InputLeaf(NamedTuple):
    """One differentiated input, by its pytree path."""

    path: str
    shape: tuple[int, ...]
    layer: str | None = None
    """The path of the library layer that holds it."""
    is_state: bool = False
    """True if it is in a collection other than `params`, as Flax's batch statistics are."""


@dataclass
class _GradientRecord:
    trace: Trace
    definition: Location | None
    leaves: list[InputLeaf]
    usage: InputUsage


class ZeroGradients(Check):
    kind = "zero-gradient"

    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence)
        self._seen: Counter[Hashable] = Counter()
        self._cases: list[_GradientRecord] = []
        self._skipped: list[Finding] = []

    @handles(differentiating)
    def on_differentiating(self, gradient: Gradient) -> None:
        trace = self.traces.of(gradient.active)
        if not (trace and self.traces.is_users(gradient.active)) or _is_in_rule(gradient.active):
            return
        key = _key_of(trace)
        self._seen[key] += 1
        if self._seen[key] <= _WATCHED and (trace.kind == "grad" or gradient.is_asked_by_user()):
            gradient.observers.append(GradientObserver(gradient, partial(self._keep, trace)))
            if self._seen[key] == 1 and (paths := _skipped_floats(gradient)):
                self._skipped.append(_skipped_finding(trace, paths))

    def _keep(self, trace: Trace, gradient: Gradient, usage: InputUsage) -> None:
        is_healthy = not (usage.blocked or usage.unread or usage.discarded)
        if not is_healthy and (call := gradient.call()):
            definition = _definition_of(call[0].function, self.sites)
            self._cases.append(
                _GradientRecord(trace, definition, _leaves_of(gradient, *call), usage)
            )

    def findings(self) -> Iterator[Finding]:
        yield from self._skipped
        for case in self._cases:
            trace, usage = case.trace, case.usage
            for blocker, indices in self._by_line(usage.blocked):
                if blocker.op == "stop_gradient" and trace.kind != "grad":
                    continue
                if leaves := [case.leaves[x] for x in indices if not case.leaves[x].is_state]:
                    finding = _blocked_finding(trace, blocker, leaves, self.sites)
                    finding.node = node_at(trace, finding.location, blocker.op)
                    finding.module = module_at(trace, finding.location)
                    yield finding
            # One block of a Jacobian is often empty, and one loss may train only a part of a model.
            if case.definition and (trace.kind == "grad" or not usage.live):
                for indices, is_read in ((usage.unread, False), (usage.discarded, True)):
                    leaves = self._unexplained(case, indices)
                    if named := [x for x in leaves if not x.path.startswith("_")]:
                        yield _unused_finding(trace, case.definition, named, is_read)
                    elif leaves:  # The underscore suggests intent, but a name proves nothing.
                        finding = _unused_finding(trace, case.definition, leaves, is_read)
                        yield replace(finding, severity="note")

    def _by_line(self, blocked: Mapping[Blocker, list[int]]) -> Iterator[tuple[Blocker, list[int]]]:
        """One line may block a parameter in each of a model's blocks."""
        groups: dict[Hashable, tuple[Blocker, list[int]]] = {}
        for blocker, indices in blocked.items():
            at = EqnFrames.of(blocker.tracebacks, self.sites).location
            groups.setdefault((at, blocker.op, blocker.dtype), (blocker, []))[1].extend(indices)
        return ((blocker, sorted(indices)) for blocker, indices in groups.values())

    def _unexplained(self, case: _GradientRecord, indices: Sequence[int]) -> list[InputLeaf]:
        """Drop the unused inputs that are state, or that another gradient trains."""
        working = {case.leaves[x].layer for x in case.usage.live} - {None}
        others = [x for x in self._cases if x is not case and case.usage.live]
        trained = {_within_argument(x.leaves[i]) for x in others for i in x.usage.live}
        trained.update(map(_within_argument, self._healthy_leaves() if case.usage.live else ()))
        return [
            leaf
            for leaf in (case.leaves[x] for x in indices)
            if not (leaf.is_state or leaf.layer in working)
            and _within_argument(leaf) not in trained
        ]

    def _healthy_leaves(self) -> Iterator[InputLeaf]:
        """Yield the first argument's leaves for each healthy gradient, as it kept no record."""
        faulty = Counter(_key_of(x.trace) for x in self._cases)
        for key, trace in {_key_of(x): x for x in self.log.traces if x.kind == "grad"}.items():
            if min(self._seen[key], _WATCHED) > faulty[key]:
                names = [_argument_of(path) for path in trace.arguments]
                for name, (path, tensor) in zip(names, trace.arguments.items(), strict=True):
                    if name == names[0] != path:
                        yield InputLeaf(path, tuple(map(int, tensor.shape)))


def _leaves_of(
    gradient: Gradient, call: Invocation, positions: Sequence[int] | None
) -> list[InputLeaf]:
    """Name each input of a gradient. A library may have filtered or reordered the arguments."""
    arguments = list(named_arguments(call))
    chosen = [arguments[x] for x in positions] if positions else arguments
    free = [x for name, value, _ in chosen for x in _leaves_in(name, value)]
    leaves = []
    for number, value in enumerate(gradient.inputs):
        primal = primal_of(value, gradient.traces)
        primal = value if primal is None else primal
        index = next((i for i, (x, _) in enumerate(free) if x is primal), None)
        if index is None:  # JAX has converted it.
            index = next((i for i, (x, _) in enumerate(free) if _is_like(x, primal)), None)
        shape = getattr(value, "shape", ())
        leaves.append(InputLeaf(f"input {number}", shape) if index is None else free.pop(index)[1])
    return leaves


def _skipped_floats(gradient: Gradient) -> list[str]:
    """Return the paths of the Python floats that a library's filtered gradient leaves out."""
    found = gradient.call()
    if gradient.is_asked_by_user() or not (found and found[0].args):
        return []
    name, model, _ = next(named_arguments(found[0]))
    leaves = _leaves_in(name, model)
    floats = [leaf.path for value, leaf in leaves if type(value) is float and leaf.layer is None]
    taken = {x.path for x in _leaves_of(gradient, *found)} if floats else set()
    return [path for path in floats if path not in taken]


def _leaves_in(name: str, value: Any) -> list[tuple[Any, InputLeaf]]:
    paths = (path for path, _ in Arguments(Invocation(None)).add(name, value))
    pairs = zip(_walk(value, InputLeaf(name, ())), paths, strict=True)
    return [(x, leaf._replace(path=path)) for (x, leaf), path in pairs]


def _is_like(given: Any, primal: Any) -> bool:
    ours, theirs = aval_of(given), aval_of(primal)
    return bool(ours and theirs and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype))


def _walk(value: Any, leaf: InputLeaf) -> Iterator[tuple[Any, InputLeaf]]:
    container = children_of(value)
    if container is None:
        yield value, leaf._replace(shape=getattr(value, "shape", ()))
        return
    if callable(value):
        is_library = owner_of_function(type(value).__call__) is not Owner.USER
        leaf = leaf._replace(layer=leaf.path if is_library else None)
    has_collections = isinstance(dict(container[0]).get("['params']"), Mapping)
    for step, child in container[0]:
        is_state = leaf.is_state or (has_collections and step != "['params']")
        yield from _walk(child, leaf._replace(path=leaf.path + step, is_state=is_state))


def _definition_of(function: Any, sites: Sites) -> Location | None:
    """Return the line of a function's `def`. A lambda that forwards its argument is skipped."""
    code = code_of(function)
    if code is None or owner_of(code.co_filename) is not Owner.USER:
        return None
    at = sites.at(code, 0).location
    first = code.co_firstlineno
    rest = at.lines[first - 1 :]
    if code.co_name != "<lambda>":  # Its code starts at the first decorator.
        first += next((i for i, x in enumerate(rest) if re.match(r"\s*def\s", x)), 0)
    elif rest and (call := re.search(r"lambda (\w+)[^:]*: (\w+)\([^()]*\b\1\b", rest[0])):
        inner = layers_of(function)[-1]
        callee = (inner.__globals__ | closure_of(inner)).get(call[2])
        is_named = inspect.isfunction(target := layers_of(callee)[-1]) and target is not inner
        if is_named and (found := _definition_of(callee, sites)):
            return found
    return Location(at.file, first, code.co_name, at.cell, at.lines)


def _key_of(trace: Trace) -> Hashable:
    return trace.name, trace.location, *trace.arguments.values()


def _argument_of(path: str) -> str:
    return re.split(r"[\[.]", path, maxsplit=1)[0]


def _within_argument(leaf: InputLeaf) -> Hashable:
    """Return a key that is equal for one parameter under two different argument names."""
    return leaf.path.removeprefix(_argument_of(leaf.path)) or leaf.path, leaf.shape


def _is_in_rule(active: ActiveTrace | None) -> bool:
    return active is not None and (active.kind.startswith("custom_") or _is_in_rule(active.parent))


def _blocked_finding(
    trace: Trace, blocker: Blocker, leaves: Sequence[InputLeaf], sites: Sites
) -> Finding:
    stack = EqnFrames.of(blocker.tracebacks, sites)
    what, why, remedy = _explain(blocker)
    callee = stack.user[0].callee if stack.user else ""
    is_cast = blocker.op == "convert_element_type" and blocker.dtype != "bool"
    is_named = callee.rpartition(".")[2] == ("astype" if is_cast else blocker.op)
    if callee.replace(".", "").isidentifier() and not is_named:
        what += f" in `{shorten(callee.lstrip('.'), 40)}`"
    elif callee == "//":
        what += " in the floor division `//`"
    paths = _listed(leaves)
    message = (
        f"The gradient of {paths} is always zero in `{shorten(trace.name, 40)}`. Every path to "
        f"the result goes through {what}, which {why}, so its derivative is zero."
    )
    remedy += "."
    if blocker.op != "stop_gradient":
        remedy += " If it is meant to stay fixed, say so with `jax.lax.stop_gradient`."
    return _finding("blocked", trace, stack.location or trace.location, leaves, message, remedy)


def _unused_finding(
    trace: Trace, at: Location, leaves: Sequence[InputLeaf], is_read: bool
) -> Finding:
    how = "whatever is computed from it is never used there" if is_read else "it is never read"
    message = (
        f"The gradient of {_listed(leaves)} is always zero, because the result of "
        f"`{shorten(at.function, 40)}` does not depend on it. It is unused: {how}."
    )
    remedy = (
        "Look for a result that is dropped or overwritten before the return."
        if is_read
        else "Look for a forgotten term, or an outer variable read in place of the argument."
    )
    remedy += " If it is not meant to be trained, leave it out of the differentiated argument."
    return _finding("unused", trace, at, leaves, message, remedy)


def _finding(
    cause: str,
    trace: Trace,
    at: Location | None,
    leaves: Sequence[InputLeaf],
    message: str,
    remedy: str,
) -> Finding:
    title = f"No gradient reaches {_listed(leaves, 1)}"
    finding = Finding(_KIND, "warning", at, title, message, remedy, "forward", trace)
    finding.cause, finding.subject = cause, leaves[0].path
    finding.details = {"inputs": ", ".join(x.path for x in leaves)}
    return finding


def _skipped_finding(trace: Trace, paths: Sequence[str]) -> Finding:
    names = [shorten(path, 60) for path in paths]
    message = (
        f"{quoted(names, 4)} {'is a Python float' if len(names) == 1 else 'are Python floats'}. "
        "This gradient is taken only with respect to arrays, so it has None there, and training "
        "leaves the value as it is."
    )
    remedy = (
        "To train it, make it an array: `jnp.asarray(value)`. If it is a fixed setting, make it a "
        "static field."
    )
    title = f"No gradient is taken for {quoted(names, 1)}"
    details = {"inputs": ", ".join(paths)}
    return Finding(
        _KIND,
        "note",
        trace.location,
        title,
        message,
        remedy,
        "forward",
        trace,
        details=details,
        cause="python-float",
        subject=paths[0],
    )


def _explain(blocker: Blocker) -> tuple[str, str, str]:
    op = blocker.op
    if op in _SIGNS or blocker.dtype == "bool":
        sign = f" `{_SIGNS[op]}` ({op})" if op in _SIGNS else f" `{op}`"
        remedy = "Use a smooth step, such as `jax.nn.sigmoid((x - threshold) / temperature)`"
        return f"the comparison{sign}", "is a step with a boolean result", remedy
    if op == "stop_gradient":
        remedy = "Stop only the part that is a fixed target, as in `x + stop_gradient(f(x) - x)`"
        return "`stop_gradient`", "blocks the gradient of every input here", remedy
    if op == "convert_element_type":
        what = f"a cast to the integer type {blocker.dtype} (`astype`)"
        return what, "is piecewise constant", f"{_THROUGH}, such as interpolation for an index"
    if op in ("argmax", "argmin", "sort", "top_k"):
        remedy = "Train on the scores themselves, with a softmax or a cross-entropy loss"
        return f"`{op}`", "gives only an integer index", remedy
    return f"`{op}`", "is piecewise constant", _THROUGH


def _listed(leaves: Sequence[InputLeaf], most: int = 4) -> str:
    return quoted([shorten(x.path, 60) for x in leaves], most)
