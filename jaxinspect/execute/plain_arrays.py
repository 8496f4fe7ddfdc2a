"""A run with plain arrays in place of its mutable ones."""

from dataclasses import replace

from ..graph.build import build_graph
from ..jaxpr import jaxprs, side_effects
from ..runtime.arrays import is_ref
from .runs import Run


class MutableArrayError(ValueError):
    """Names what plain arrays cannot stand for."""


def on_plain_arrays(run: Run) -> Run:
    """The new contents of its mutable arguments follow its results. Any other run is as it was."""
    if any(map(is_ref, jaxprs.consts_of(run.jaxpr))):
        raise MutableArrayError("what a mutable array that it captures held at the time")
    names = [x.name for x in run.graph.inputs]
    mutable = [name for name, x in zip(names, run.inputs, strict=True) if is_ref(x)]
    if (jaxpr := side_effects.on_contents(run.jaxpr) if mutable else run.jaxpr) is None:
        raise MutableArrayError("what it does to its mutable arrays")
    if (jaxpr := side_effects.without_references(jaxpr) or jaxpr) is run.jaxpr:
        return run
    equations = jaxprs.equations_of(jaxpr, names)
    equations.output_names = [*run.graph.body.output_names, *mutable]
    inputs = [x[...] if is_ref(x) else x for x in run.inputs]
    graph = build_graph(run.name, equations)
    return replace(
        run, jaxpr=jaxpr, inputs=inputs, outputs=(), known_graph=graph, is_rewritten=True
    )
