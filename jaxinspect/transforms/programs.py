"""The graph and the residuals of a staged function."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..graph.build import build_graph
from ..graph.residuals import computed_residual
from ..graph.tensors import tensor_of
from ..hooks import tags
from ..jaxpr import jaxprs
from ..jaxpr.bodies import walk
from ..jaxpr.dataflow import mark_dependents
from ..jaxpr.jaxprs import Jaxpr, Var
from ..model import Call, Graph, Residual, Value
from .captured import captured_models, captured_paths
from .decompose import Opened, calls_around
from .derivatives import full_adjoint_of
from .results import name_results_of_jits
from .staging import Staged


def graph_of(staged: Staged) -> Graph:
    equations = jaxprs.equations_of(staged.jaxpr, staged.input_paths)
    models = captured_models(staged.signature.call.function)
    paths = {id(leaf): path for path, leaf in models.leaves.items()}
    equations.classes = models.classes | staged.signature.classes
    equations.captured = captured_paths(equations, staged.jaxpr.consts, paths)
    seeds = len(staged.seed.avals) if staged.seed else 0
    graph = build_graph(
        staged.name, equations, arguments=staged.signature.arguments, wrt=staged.wrt, seeds=seeds
    )
    if staged.returned:
        name_results_of_jits(graph, (staged.in_full or staged).jaxpr)
    if staged.saved is not None:
        _keep_only_saved(graph, jaxprs.open_jaxpr(staged.jaxpr), staged.saved)
    if staged.seed and staged.seed.name == "tangent":
        _mark_tangents(graph, set(graph.inputs[-seeds:]))
    return graph


def _mark_tangents(graph: Graph, seeds: set[Value]) -> None:
    """Give the tangent phase to each node whose every result depends on the seeds."""
    mark_dependents(graph.body, seeds)
    for node in graph.nodes:
        if node.outputs and seeds.issuperset(node.outputs):
            node.phase = "tangent"


def _keep_only_saved(graph: Graph, jaxpr: Jaxpr, variables: frozenset[Var]) -> None:
    """Replace the residuals that were inferred from the graph with those that JAX saved."""
    made = {
        var: x
        for eqn, node in zip(jaxpr.eqns, graph.body.nodes, strict=False)
        for var, x in zip(eqn.outvars, node.outputs, strict=True)
    }
    saved = dict.fromkeys(value for var, value in made.items() if var in variables)
    # JAX 0.7 replaces a variable that nothing reads, so such a zero is known only by its type.
    lost = Counter(
        tensor_of(x.aval) for x in variables.difference(made, jaxpr.invars, jaxpr.constvars)
    )
    for value in (residual.value for residual in graph.residuals):
        if value.producer is not None and value not in saved and lost[value.type] > 0:
            lost[value.type] -= 1
            saved[value] = None
    given = [residual for residual in graph.residuals if residual.value.producer is None]
    graph.residuals = given + [computed_residual(value, graph.nodes) for value in saved]


def unfold(graph: Graph, opened: Sequence[Opened]) -> Graph:
    """Remove the boxes of the opened Python calls, which have no equation to inline."""
    inline = {(call.name, call.location) for call in opened if call.kind == "inline"}
    for node in graph.nodes if inline else ():
        found = [x for x in calls_around(node) if (x.name, x.location or node.location) in inline]
        if found and not node.bodies:
            outermost = found[-1]
            node.call = Call(node.op, "operation", node.location, outermost.parent)
    return graph


def residuals_of_gradient(staged: Staged, graph: Graph) -> list[Residual]:
    """What the gradient in all floating-point inputs saves, by the nodes of `graph` itself."""
    adjoint = full_adjoint_of(staged, graph)
    numbers = {
        tuple(map(id, path)): number for number, path in enumerate(walk(staged.jaxpr, revisit=True))
    }
    by_equation = {path[-1]: number for path, number in numbers.items()}
    derived = list(walk(adjoint.jaxpr, revisit=True))

    def original(node: int | None) -> int | None:
        if node is None:
            return None
        marks = [
            tag.equation
            for eqn in derived[node]
            for tag in tags.marks_of(eqn.source_info.name_stack).tags
        ]
        known = tuple(x for x in marks if x in by_equation)
        found = (numbers.get(known[:end]) for end in range(len(known), 0, -1))
        # What was moved out of a loop has lost the loop's tag.
        return next(
            (x for x in found if x is not None), by_equation.get(known[-1]) if known else None
        )

    return [replace(x, node=original(x.node)) for x in graph_of(adjoint).residuals]
