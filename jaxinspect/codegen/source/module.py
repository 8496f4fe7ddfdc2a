"""Runs the passes, and puts the module's text together."""

import re
from dataclasses import dataclass

from ...model import Graph
from ...pysource.sites import at_user
from ...transforms.staging import Staged
from .control import MAX_PYTHON_STEPS
from .derivatives import link_derivatives
from .entry import MainFunction
from .helpers import HELPERS
from .interfaces import connect, pair_adjoints
from .ir import Function
from .lowering import Lowering
from .namespace import Namespace
from .naming import Namer
from .nesting import prune
from .printing import Definition, Printer
from .returns import find_returns
from .shortcuts import drop_unread
from .syntax import Syntax
from .text import comment, wrap

_IMPORTS = {
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "np": "import numpy as np",
    "lax": "from jax import lax",
}


@dataclass(frozen=True)
class GeneratedModule:
    text: str
    lines: dict[int, int]
    """For each node's id, the line of the statement that computes it, counted from 1."""

    def __repr__(self) -> str:
        return f"<Source: {len(self.text.splitlines()):,} lines>"


def python_source(staged: Staged, graph: Graph, compiles_loops: bool = False) -> GeneratedModule:
    """Generate the module. With `compiles_loops`, every scan is a `lax.scan`."""
    _check(staged, graph)
    return _write(staged, graph, compiles_loops)


def _write(staged: Staged, graph: Graph, compiles_loops: bool) -> GeneratedModule:
    namespace = Namespace()
    entry = MainFunction(staged, namespace)
    lowering = Lowering(namespace, 0 if compiles_loops else MAX_PYTHON_STEPS)
    entry.lower(graph, lowering)
    main = entry.function
    scopes = _scopes(main)
    for scope in scopes:
        drop_unread(scope)
        prune(scope)
    main.is_backward = False
    link_derivatives(main, lowering.operands, graph.nodes, {})
    entry.pack_result()
    syntax = Syntax()
    for scope in scopes:
        find_returns(scope, syntax, staged.name if scope is main else None)
        pair_adjoints(scope)
        connect(scope, {x for result in scope.results for x in result.lineage()})
    Namer(syntax, main.names).name(main)
    printer = Printer(namespace)
    printer.define(main, entry.signature)
    return _assemble(graph, namespace, printer.definitions)


def _check(staged: Staged, graph: Graph) -> None:
    if graph.dropped:
        raise ValueError(
            f"{at_user()}{staged.name} has {graph.dropped:,} equations more than a graph can hold. "
            "Inspect a part of it, or put its repeated layers in a jax.lax.scan."
        )
    for path, tensor in staged.signature.arguments.items():
        if not all(isinstance(size, int) for size in tensor.shape):
            raise ValueError(
                f"{at_user()}`{path}` is {tensor}, and source() cannot write a symbolic shape. "
                f"Inspect {staged.name} with whole numbers for its sizes."
            )


def _scopes(function: Function) -> list[Function]:
    """`function`, and each under it that is a whole jaxpr: bodies, branches and rules."""
    inner = [body for statement in function.walk() for body in statement.functions]
    inner += [function.rule[1]] if function.rule else []
    return [function, *[scope for body in inner for scope in _scopes(body)]]


def _assemble(graph: Graph, namespace: Namespace, definitions: list[Definition]) -> GeneratedModule:
    helpers = [HELPERS[name].strip().split("\n") for name in sorted(namespace.helpers)]
    constants = [y for x in namespace.definitions for y in ([x] if "  # " in x else wrap(x))]
    blocks = [constants, *helpers] if constants else helpers
    code = "\n".join(line for block in blocks + [x.lines for x in definitions] for line in block)
    imports = [line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\.", code)]
    lines = [comment(f"{graph.name} as Python, written by jaxinspect. Call main()."), ""]
    lines += [*imports, *sorted(namespace.imports)]
    for block in blocks:
        lines += ["", "", *block]
    places = {}
    for definition in definitions:
        lines += ["", ""]
        places.update({node: len(lines) + 1 + at for node, at in definition.nodes.items()})
        lines += definition.lines
    return GeneratedModule("\n".join(lines) + "\n", _with_every_node(graph, places, len(lines)))


def _with_every_node(graph: Graph, places: dict[int, int], last: int) -> dict[int, int]:
    """Give a node with no statement the line of its holder, or else of the next node."""
    for node in graph.nodes:
        if node.id in places:
            inner = [x for body in node.bodies for x in body.nodes]
            if not any(x.id in places for x in inner) and not any(x.bodies for x in inner):
                places.update({x.id: places[node.id] for x in inner})
    for node in reversed(graph.nodes):
        last = places.setdefault(node.id, last)
    return dict(sorted(places.items()))
