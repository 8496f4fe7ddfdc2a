"""Opens composite calls into the equations inside them.

It edits the jaxpr and does not trace again, so each equation keeps its traceback and name stack.
"""

import dataclasses
import difflib
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..graph.arguments import describe_static
from ..jaxpr import building, jaxprs
from ..jaxpr.bodies import bodies_of, params_with_bodies
from ..jaxpr.jaxprs import Atom, Equation, Jaxpr, Literal, Var
from ..model import Body, Call, Graph, Location, Node
from ..model.primitives import CUSTOM_CALLS, PLAIN_CALLS, TRANSPARENT
from ..model.text import printable
from ..pysource.frames import Owner
from ..pysource.sites import at_user
from ..pysource.stacks import Stacks
from .custom_rules import WithoutRules, differentiable_operands
from .staging import Staged

_COMPOSITES = PLAIN_CALLS | CUSTOM_CALLS
_LONG = 5


@dataclass(frozen=True)
class Selection:
    only: frozenset[str] | None
    exclude: frozenset[str]
    span: range
    """The positions of the top-level equations that may change."""
    unknown: frozenset[str]
    """The names in `exclude` that nothing in the program has."""


def select(graph: Graph, only: Any, exclude: Any, start: Any, stop: Any) -> Selection:
    known = {name for node in graph.nodes for name in names_of(node)}
    wanted = None if only is None else _names("only", only)
    for name in sorted((wanted or frozenset()) - known):
        raise ValueError(
            f"{at_user()}`only` names {name!r}, but {printable(graph.name)} calls nothing of that "
            f"name. {_suggestion(name, graph)}"
        )
    excluded = _names("exclude", () if exclude is None else exclude)
    return Selection(wanted, excluded, _span(graph, start, stop), excluded - known)


def calls_around(node: Node) -> Iterator[Call]:
    """The Python calls that made a node, innermost first, as far as its own jaxpr goes."""
    call: Call | None = node.call
    while call:
        yield call
        call = call.parent


def spellings_of(name: str) -> set[str]:
    """The names that select a call: `nn.gelu` is also `gelu`, and `_where` is `where`."""
    return {name, name.rpartition(".")[2].lstrip("_")} - {""}


def names_of(node: Node) -> set[str]:
    names = [node.title if node.bodies else "", *[call.name for call in calls_around(node)]]
    return {spelling for name in names for spelling in spellings_of(name)}


def _names(parameter: str, given: Any) -> frozenset[str]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    names = set()
    for item in given if is_many else [given]:
        name = getattr(item, "__name__", None) if callable(item) else item
        if not isinstance(name, str):
            raise TypeError(
                f"{at_user()}`{parameter}` has {describe_static(item)[:80]}, which names no call. "
                f'Pass names or functions, as in {parameter}=["softmax", layer_norm].'
            )
        names.add(name.replace("<lambda>", "lambda") if callable(item) else name)
    return frozenset(names)


def _suggestion(name: str, graph: Graph) -> str:
    sizes = Counter(call for node in graph.nodes for call in calls_around(node))
    names = [x.name for x, size in sizes.items() if size > 1] + [x.title for x in graph.nodes]
    spellings = {spelling for x in names for spelling in spellings_of(x)}
    words = sorted(x for x in spellings if x.isidentifier() and not x.startswith("_"))
    if close := difflib.get_close_matches(name, words, 1):
        return f"Did you mean {close[0]!r}?"
    if not words:
        return "Leave `only` out."
    return f"Choose among {', '.join(words[:30])}{', …' if len(words) > 30 else ''}."


def _span(graph: Graph, start: Any, stop: Any) -> range:
    count = len(graph.body.nodes)

    def position(parameter: str, given: Any, default: int) -> int:
        if given is None:
            return default
        remedy = f"Pass a whole number from 0 to {count}, or leave it out."
        if isinstance(given, bool) or not hasattr(given, "__index__"):
            raise TypeError(f"{at_user()}`{parameter}` is {describe_static(given)[:80]}. {remedy}")
        index = operator.index(given)
        if abs(index) > count:
            raise ValueError(
                f"{at_user()}`{parameter}` is {index}, but the top level of "
                f"{printable(graph.name)} ends at {count}. {remedy}"
            )
        return index + count if index < 0 else index

    span = range(position("start", start, 0), position("stop", stop, count))
    if span.start > span.stop:
        raise ValueError(f"{at_user()}`start` is {start}, after `stop`, {stop}. Swap them.")
    return span


@dataclass(frozen=True)
class Opened:
    """One call that was opened."""

    name: str
    kind: str
    """`jit`, `custom_jvp`, `custom_vjp`, or `inline` for a Python call that left no equation."""
    location: Location | None
    equations: int
    node: int
    """The id of its node, or of its first node, in the graph from before."""

    def __str__(self) -> str:
        place = f" at {self.location}" if self.location else ""
        count = f"{self.equations:,} equation{'s' * (self.equations != 1)}"
        return printable(f"{self.name} ({self.kind}){place}: {count}")


@dataclass(frozen=True)
class Decomposed:
    staged: Staged
    opened: list[Opened]
    notes: list[str]


def decompose(
    staged: Staged,
    graph: Graph,
    only: Any = None,
    exclude: Any = (),
    start: int | None = None,
    stop: int | None = None,
) -> Decomposed:
    """Opens the calls named in `only`, and all that is in them, but nothing within `exclude`."""
    selection = select(graph, only, exclude, start, stop)
    opener = _Opener(selection, opens_rules=True)
    jaxpr = opener.rewrite(staged.jaxpr, graph.body, selection.only is None, is_top=True)
    after = dataclasses.replace(staged, jaxpr=jaxpr, saved=None, in_full=None)
    if opener.has_opened_rules and not isinstance(staged, WithoutRules):
        keeper = _Opener(selection, opens_rules=False)
        kept = keeper.rewrite(staged.jaxpr, graph.body, selection.only is None, is_top=True)
        after = WithoutRules(**vars(after), with_rules=dataclasses.replace(after, jaxpr=kept))
    notes = [
        *opener.notes,
        *[f"`exclude` names {x!r}, which is never called." for x in sorted(selection.unknown)],
    ]
    opened = sorted(opener.opened, key=lambda call: call.node)
    return Decomposed(after, opened, notes)


@dataclass
class _Output:
    """A jaxpr that is being built."""

    is_top: bool
    constants: dict[Var, Any]
    eqns: list[Equation] = field(default_factory=list)

    def capture(self, var: Var, value: Any) -> Atom:
        if not self.is_top:
            return Literal(value, var.aval)  # The body of a loop or a remat can have no constants.
        copy = Var(var.aval)
        self.constants[copy] = value
        return copy


class _Opener:
    """Inlines the selected calls, and renames their variables, since a body may be used twice."""

    def __init__(self, selection: Selection, opens_rules: bool) -> None:
        self.opened: list[Opened] = []
        self.notes: dict[str, None] = {}
        self.has_opened_rules = False
        self._selection, self._opens_rules = selection, opens_rules
        self._stacks = Stacks()

    def rewrite(self, jaxpr: Jaxpr, body: Body, is_chosen: bool, is_top: bool = False) -> Jaxpr:
        before = len(self.opened)
        output = _Output(is_top, jaxprs.constants_of(jaxpr))
        renamed: dict[Var, Atom] = {
            var: var for var in (*output.constants, *jaxprs.open_jaxpr(jaxpr).invars)
        }
        results = self._copy(jaxpr, body, renamed, output, is_chosen, None)
        if all(call.kind == "inline" for call in self.opened[before:]):
            return jaxpr
        return building.rebuild(jaxpr, output.eqns, results, output.constants)

    def _copy(
        self,
        jaxpr: Jaxpr,
        body: Body,
        renamed: dict[Var, Atom],
        output: _Output,
        is_chosen: bool,
        caller: Any,
    ) -> list[Atom]:
        """Appends a jaxpr's equations. `caller` is the source info of the call that it replaces."""

        def read(atom: Atom) -> Atom:
            return atom if type(atom) is Literal else renamed[atom]

        selection, inner = self._selection, jaxprs.open_jaxpr(jaxpr)
        touched = []
        for index, (eqn, node) in enumerate(zip(inner.eqns, body.nodes, strict=True)):
            names, source = names_of(node), self._source(eqn.source_info, caller)
            is_outside = output.is_top and caller is None and index not in selection.span
            is_protected = is_outside or bool(names & selection.exclude)
            is_wanted = is_chosen or bool(names & (selection.only or set()))
            touched += [] if is_protected else [node]
            if is_wanted and not is_protected and self._opens(eqn, node):
                ((_, callee),) = bodies_of(eqn)
                bound = {v: output.capture(v, x) for v, x in jaxprs.constants_of(callee).items()}
                bound |= zip(jaxprs.open_jaxpr(callee).invars, map(read, eqn.invars), strict=True)
                results = self._copy(callee, node.bodies[0], bound, output, True, source)
                renamed.update(zip(eqn.outvars, results, strict=True))
                continue
            is_entered = not is_protected and node.op in TRANSPARENT
            params = self._params(eqn, node, is_wanted) if is_entered else eqn.params
            renamed.update({var: Var(var.aval) for var in eqn.outvars})
            output.eqns.append(
                building.copy_equation(eqn, renamed, params=params, source_info=source)
            )
        self._report_inline(touched, is_chosen, "" if output.is_top and not caller else body.name)
        return list(map(read, inner.outvars))

    def _params(self, eqn: Equation, node: Node, is_chosen: bool) -> dict[str, Any]:
        """The parameters of an equation that stays, with calls opened inside its bodies."""
        pairs = zip(bodies_of(eqn), node.bodies, strict=True)
        return params_with_bodies(eqn, [self.rewrite(x, body, is_chosen) for (_, x), body in pairs])

    def _source(self, own: Any, caller: Any) -> Any:
        if caller is None:
            return own
        # The inside of a library's function has no line of the user's, so it takes the call's.
        has_line = any(x.owner is Owner.USER for x in self._stacks.of(own.traceback).sites)
        return own.replace(
            traceback=own.traceback if has_line else caller.traceback,
            name_stack=caller.name_stack + own.name_stack,
        )

    def _opens(self, eqn: Equation, node: Node) -> bool:
        """Whether an equation is a call that can be opened. If it is, it is reported as opened."""
        if node.op not in _COMPOSITES:
            return False
        name = node.title or node.call.name
        subject = printable(f"{name}{f' at {node.location}' if node.location else ''}")
        if jaxprs.places_arrays(eqn):
            self.notes[f"{subject} stays closed, because it sets the shardings of arrays."] = None
            return False
        kind = node.op.removesuffix("_call") if node.op in CUSTOM_CALLS else "jit"
        if kind != "jit" and differentiable_operands(eqn):
            if not self._opens_rules:
                return False
            self.has_opened_rules = True
            self.notes[f"{subject} is shown without its {kind} rule. Derivatives still use it."] = (
                None
            )
        self.opened.append(Opened(name, kind, node.location, len(node.bodies[0].nodes), node.id))
        return True

    def _report_inline(self, nodes: list[Node], is_chosen: bool, holder: str) -> None:
        """Report the Python calls that left no equation, if they were named or are long."""
        members: dict[Call, list[Node]] = defaultdict(list)
        for node in nodes:
            for call in calls_around(node):
                if call.parent or call.name != holder:  # That one is the jaxpr's own function.
                    members[call].append(node)
        for call, inside in members.items():
            is_operation = call.kind == "operation"
            if is_operation and any(node.bodies for node in inside):
                continue  # The node that has the body is reported, or is control flow.
            is_long = is_operation and len(inside) >= _LONG and call.name != "index"
            is_named = spellings_of(call.name) & (self._selection.only or set())
            if is_named or (is_chosen and is_long and call.name.isidentifier()):
                location = call.location or inside[0].location
                self.opened.append(Opened(call.name, "inline", location, len(inside), inside[0].id))
