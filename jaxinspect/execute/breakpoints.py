"""What the debugger stops at."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from ..model import Location, Node
from ..model.text import printable
from ..pysource.sites import at_user
from .outline import Outline
from .summaries import is_numeric, namespace_for

Condition = str | Callable[[Any], Any]
_TESTS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "nan": ("a NaN", lambda x: namespace_for(x).isnan(x)),
    "inf": ("an infinity", lambda x: namespace_for(x).isinf(x)),
    "nonfinite": ("a NaN or an infinity", lambda x: ~namespace_for(x).isfinite(x)),
}
_serials = itertools.count()
_LINE = re.compile(r"(?:(.*):)?(\d+)")


@dataclass(eq=False)
class Watchpoint:
    """A line, a node, a condition, or a condition at one of those."""

    text: str
    depths: dict[Node, int]
    """The nodes that it watches, each with the stack depth to stop at."""
    around: set[Node]
    """The calls, branches and loops that enclose the watched nodes."""
    test: Callable[[Any], Any] | None
    is_line: bool
    skips_masked: bool
    """Whether it ignores a NaN or an infinity that a mask keeps from the results."""
    library_line: Location | None
    """The line that it is set on, if that is in an installed package."""

    def holds(self, results: Sequence[Any]) -> Any:
        """Whether the condition is true of any result. Under a trace, the answer is a tracer."""
        if self.test is None:
            return True
        found: Any = False
        for answer in map(self.test, filter(is_numeric, results)):
            found = found | (answer.any() if hasattr(answer, "any") else bool(answer))
        return found


class Breakpoint:
    """What `break_at` returns, and `clear` takes."""

    def __init__(self, watch: Watchpoint) -> None:
        self.text = watch.text
        """Where or at what it stops, in words."""
        self._depths, self._test = watch.depths, watch.test  # The panel marks those nodes.
        self._serial = next(_serials)

    def __str__(self) -> str:
        return printable(self.text)

    def __repr__(self) -> str:
        return f"<Breakpoint at {self}>"


def watch_at(
    outline: Outline, node: Node | None, line: int | str | Location | None, when: Condition | None
) -> Watchpoint:
    """Resolve the arguments of `Debugger.break_at` to the nodes to watch."""
    what, test = _condition(when)
    is_line, found = False, None
    if node:
        where, depths = f"node {node.id}", {node: len(outline.levels[node]) - 1}
    elif line is not None:
        found = _library_line(outline, line)
        is_line = found is None and test is None
        where, depths = (
            _on_library_line(outline, found, at_result=test is not None)
            if found
            else _on_line(outline, line, at_result=test is not None)
        )
    else:
        where, depths = "", _everywhere(outline)
        if isinstance(when, str):
            depths = {x: n for x, n in depths.items() if any(y.type.is_inexact for y in x.outputs)}
    around = {holder for x in depths for holder in outline.holders(outline.holder[x])}
    text = f"{what} at {where}" if what and where else what or where
    skips_masked = isinstance(when, str) and not where
    return Watchpoint(text, depths, around, test, is_line, skips_masked, found)


def is_condition(text: str) -> bool:
    return not _LINE.fullmatch(text)


def _condition(when: Condition | None) -> tuple[str, Callable[[Any], Any] | None]:
    if when is None:
        return "", None
    if callable(when):
        name = getattr(when, "__name__", "<lambda>")
        return "your condition" if name == "<lambda>" else f"the condition {name}", when
    if isinstance(when, str) and when.lower() in _TESTS:
        return _TESTS[when.lower()]
    raise ValueError(
        f"{at_user()}{when!r:.80} is no condition. Pass 'nan', 'inf', 'nonfinite', "
        "or a function that takes an array and says whether to stop."
    )


def _everywhere(outline: Outline) -> dict[Node, int]:
    """Every node, except those inside JAX's own functions, which may use a NaN internally."""
    depths: dict[Node, int] = {}
    for node in outline.graph.nodes:
        holder = outline.holder[node]
        if holder is None or holder in outline.with_python:
            depths[node] = len(outline.levels[node]) - 1
    return depths


def _on_line(
    outline: Outline, wanted: int | str | Location, at_result: bool
) -> tuple[str, dict[Node, int]]:
    starts: dict[Location, dict[Node, int]] = {}
    for node, levels in outline.levels.items():
        if outline.is_on_a_line(node):
            for depth, (_, line) in enumerate(levels):
                if line and outline.begins_line(node, depth):
                    starts.setdefault(line, {})[node] = depth
    lines = [line for line in starts if _is_line(line, wanted)]
    if len({line.file for line in lines}) != 1:
        known = ", ".join(dict.fromkeys(map(str, lines or sorted(starts, key=lambda x: x.line))))
        problem = "is in several files" if lines else f"has no operation in {outline.graph.name}"
        raise ValueError(f"{at_user()}Line {wanted} {problem}. Choose among {known:.400}.")
    depths = {node: depth for line in lines for node, depth in starts[line].items()}
    if at_result:
        results = (x for pair in depths.items() for x in outline.gives(outline.statement(*pair)))
        makers = [outline.graph.nodes[x.producer] for x in results if x.producer is not None]
        depths = {node: len(outline.levels[node]) - 1 for node in makers}
    return str(lines[0]), depths


def _library_line(outline: Outline, wanted: int | str | Location) -> Location | None:
    """The line of an installed package that `wanted` names, unless a file of the user's matches."""
    if not isinstance(wanted, Location) and ":" not in str(wanted):
        return None
    nodes = outline.graph.nodes
    own = {x.line for levels in outline.levels.values() for x in levels if x.call and x.line}
    lines = {x for lines in {node.library_lines for node in nodes} for x in lines}
    lines = {x for x in lines if _is_line(x, wanted)}
    if any(_is_line(x, wanted) for x in own) or not lines:
        return None
    if len(files := sorted({x.file for x in lines})) > 1:
        raise ValueError(
            f"{at_user()}Line {wanted} is in several files. Choose among {', '.join(files)}."
        )
    return min(lines, key=lambda x: x.function)


def _on_library_line(
    outline: Outline, line: Location, at_result: bool
) -> tuple[str, dict[Node, int]]:
    """The first equation of each run of the line, or those that make its results."""

    def is_on_it(node: Node | None) -> bool:
        return node is not None and any(_is_line(x, line) for x in node.library_lines)

    runs: list[list[Node]] = []
    for node in outline.graph.nodes:
        if not is_on_it(node) or is_on_it(outline.holder[node]):
            continue
        last = runs[-1][-1] if runs else None
        if last and outline.after(last) is node and not _is_next_call(last, node, line):
            runs[-1].append(node)
        else:
            runs.append([node])
    nodes = [run[0] for run in runs]
    if at_result:
        results = (x for run in runs for x in outline.gives(run))
        nodes = [outline.graph.nodes[x.producer] for x in results if x.producer is not None]
    return str(line), {node: len(outline.levels[node]) - 1 for node in nodes}


def _is_next_call(last: Node, node: Node, line: Location) -> bool:
    """Whether a function of one line has been called again, with nothing in between."""
    is_innermost = last.library_lines[0] == node.library_lines[0] == line
    return is_innermost and last.call.parent is not node.call.parent


def _is_line(line: Location, wanted: int | str | Location) -> bool:
    if isinstance(wanted, Location):
        return (line.file, line.line) == (wanted.file, wanted.line)
    parts = _LINE.fullmatch(str(wanted))
    if parts is None or int(parts[2]) != line.line:
        return False
    if parts[1] is None or str(line) == wanted:
        return True
    ending = PurePath(parts[1]).parts
    return bool(ending) and PurePath(line.file).parts[-len(ending) :] == ending
