"""Which calls `decompose` was asked to open, checked against the program."""

import difflib
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..graph.arguments import describe_static
from ..model import Call, Graph, Node
from ..model.text import printable
from ..pysource.sites import at_user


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
    """`nn.gelu` answers to `gelu` too, and `_where` to `where`."""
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
