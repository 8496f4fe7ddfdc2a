"""A 16-bit model in which one float32 operand turns all that follows into float32."""

from collections.abc import Iterator

from ...execute.runs import Run
from ...jaxpr.dataflow import mark_dependents
from ...model import Finding, Graph, Location, Node, Value
from ...numerics.products import PRODUCTS
from ...render import units
from .trials import finding_at

_HALVES = ("bfloat16", "float16")
_MIXING = frozenset({"add", "sub", "mul", "div", "max", "min", "pow", "select_n", "concatenate"})
_MOST_CANDIDATES = 16


def _widening(graph: Graph, value: Value) -> Node | None:
    """The conversion from 16 bits that gives a value, if one does."""
    node = None if value.producer is None else graph.nodes[value.producer]
    is_widening = node and node.op == "convert_element_type" and node.inputs[0].dtype in _HALVES
    return node if is_widening and value.dtype == "float32" else None


def _promotions(graph: Graph) -> Iterator[tuple[Node, str]]:
    """Each operation for which JAX itself widened an operand, with that operand's dtype."""
    in_where = {x for node in graph.nodes if node.title == "_where" for x in node.bodies[0].nodes}
    for node in graph.nodes:
        if node.op in _MIXING and node.phase == "forward":
            casts = [_widening(graph, x) for x in node.inputs if x.dtype == "float32"]
            own = [x for x in casts if x and (x.call is node.call or x in in_where)]
            if own and not all(casts):
                yield node, own[0].inputs[0].dtype


def notes(run: Run) -> Iterator[Finding]:
    graph = run.graph
    products = [
        node
        for node in graph.nodes
        if node.op in PRODUCTS and node.phase == "forward"
        if any(x.dtype in _HALVES or _widening(graph, x) for x in node.inputs)
    ]
    tried: set[Location | None] = set()
    for node, dtype in _promotions(graph) if products else ():
        if node.location in tried or len(tried) >= _MOST_CANDIDATES:
            continue
        tried.add(node.location)
        wide = set(node.outputs)
        mark_dependents(graph.body, wide, nested_sources=True, only=lambda x: x.dtype == "float32")
        if slowed := [x for x in products if not wide.isdisjoint(x.inputs)]:
            finding = finding_at(
                run,
                node,
                "promotion",
                f"A {dtype} model is promoted to float32",
                f"`{node.op}` meets {dtype} with float32, so JAX promotes its result to float32. "
                f"That reaches {units.count(len(slowed), 'product')} with 16-bit operands, the "
                f"first at {slowed[0].location}, which then run in float32 "
                "and need twice the memory.",
                f"Make the other operand {dtype} too, or a Python number: a NumPy scalar, and an "
                "array made without a dtype, count as float32. Or convert the result back.",
            )
            finding.severity = "note"
            yield finding
            return
