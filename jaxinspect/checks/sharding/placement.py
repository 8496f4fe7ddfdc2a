"""What the rules on shardings know about one compiled program."""

from collections.abc import Iterable
from functools import cached_property

from ...compiled.layouts import layouts_of
from ...compiled.programs import CompiledProgram
from ...jaxpr.dataflow import mark_dependents
from ...model import Finding, Location, Node, Value
from ...model.findings import Severity
from ...render import units
from ..locations import locate
from ..sentences import joined

KIND = "sharding"
LARGE_BYTES = 2**20
"""Nothing is said about a smaller array."""


class Placement:
    def __init__(self, program: CompiledProgram, call: Location | None) -> None:
        self.program, self.graph, self.call = program, program.graph, call
        self.layouts = layouts_of(program)
        self.flow = self.layouts.flow

    def is_split(self, value: Value, axes: Iterable[str] | None = None) -> bool:
        """Whether it is known to be split along one of these mesh axes, or along any."""
        layout = self.layouts.of(value)
        own = layout.axes if layout else ()
        return not set(own).isdisjoint(own if axes is None else axes)

    def is_argument(self, value: Value) -> bool:
        """Whether it is an argument, a row of one in a scan, or a mere view of either."""
        return bool(self.layouts.name_of(value))

    def dependents(self, values: Iterable[Value]) -> set[Value]:
        marked = set(values)
        mark_dependents(self.graph.body, marked, nested_sources=True)
        return marked

    @cached_property
    def split_arguments(self) -> list[Value]:
        """With those that the program does not read, which XLA is never told of."""
        given = self.program.options.in_shardings
        return [
            x
            for n, x in enumerate(self.graph.inputs)
            if self.is_split(x) or (n in given and not given[n].is_fully_replicated)
        ]

    def finding(
        self,
        cause: str,
        node: Node | None,
        title: str,
        sentences: Iterable[str],
        remedy: str,
        severity: Severity = "warning",
    ) -> Finding:
        at = (node and node.location) or self.call
        finding = Finding(KIND, severity, at, title, joined(*sentences), remedy, cause=cause)
        if node:
            finding.node, finding.phase = node.id, node.phase
            locate(finding, node)
        return finding


def described(value: Value, name: str = "") -> str:
    facts = f"{value.type}, {units.size(value.nbytes)}"
    return f"`{units.shorten(name, 80)}` ({facts})" if name else f"an array ({facts})"


def along(axes: Iterable[str]) -> str:
    names = [*map(repr, axes)]
    return f"the mesh {'axis' if len(names) == 1 else 'axes'} {', '.join(names)}"
