"""What a call computes beyond what it returns, and the user's path for each of those arrays.

An NNX step writes the new parameters into its arguments, and returns only the loss. Compiled for
that result alone, it would lose its backward pass as dead code.
"""

from collections.abc import Sequence
from typing import Any

import jax

from ..graph.arguments import Arguments
from ..jaxpr.jaxprs import Equation, Jaxpr, Var, equations_of, open_jaxpr, replace_jaxpr
from ..jaxpr.jit_options import sole_jit
from ..model import Graph
from ..pysource.functions import Invocation


def updates_in(call: Invocation, given: Sequence[Any]) -> list[tuple[str, Any]]:
    """The new arrays in objects such as NNX modules. A changed dict or list is only scratch."""
    nodes = jax.tree.leaves((call.args, call.kwargs), lambda x: type(x) not in (tuple, list, dict))
    leaves = jax.tree.leaves([x for x in nodes if not isinstance(x, jax.core.Tracer)])
    old = set(map(id, given))
    new = [x for x in leaves if isinstance(x, jax.core.Tracer) and id(x) not in old]
    return [*zip(Arguments(call).paths_of(new), new, strict=True)] if new else []


def with_first_results(jaxpr: Jaxpr, paths: Sequence[str]) -> Jaxpr:
    """The same jaxpr with one result for each path."""
    inner = open_jaxpr(jaxpr)
    info = inner.debug_info._replace(result_paths=tuple(paths))
    return replace_jaxpr(jaxpr, outvars=inner.outvars[: len(paths)], debug_info=info)


def as_it_runs(jaxpr: Jaxpr) -> Jaxpr:
    """If it only calls a jit, have it return all that the jit computes, in the jit's order."""
    if (call := sole_jit(jaxpr)) is None:
        return jaxpr
    named = _paths_by_variable(jaxpr)
    paths: Sequence[str] = [named.get(x, "") for x in call.outvars]
    if drops_work(jaxpr):
        paths = equations_of(call.params["jaxpr"]).output_names or paths
    results = [Var(x.aval) for x in call.outvars]
    whole = replace_jaxpr(jaxpr, eqns=[call.replace(outvars=results)], outvars=results)
    return with_first_results(whole, paths)


def drops_work(jaxpr: Jaxpr) -> bool:
    """Whether it only calls a jit, and does not return all that the jit computes."""
    call = sole_jit(jaxpr)
    return call is not None and not _paths_by_variable(jaxpr).keys() >= _computed_by(call)


def _computed_by(call: Equation) -> set[Any]:
    """A constant is no work. Equinox has each jit return one, which only it reads."""
    inner = open_jaxpr(call.params["jaxpr"])
    pairs = zip(call.outvars, inner.outvars, strict=True)
    return {x for x, y in pairs if isinstance(y, Var) and y not in inner.constvars}


def name_results_of_jits(graph: Graph, jaxpr: Jaxpr) -> None:
    """Where a jit's results are the function's, name them so, and not as its wrapper packs them."""
    named, sole = _paths_by_variable(jaxpr), sole_jit(jaxpr)
    for node, eqn in zip(graph.body.nodes, open_jaxpr(jaxpr).eqns, strict=False):
        paths = tuple(named.get(x, "") for x in eqn.outvars) if node.op == "jit" else ()
        updates = any(x and not x.startswith("result") for x in paths)
        if node.bodies and (updates or (eqn is sole and any(paths))):
            node.bodies[0].output_names = paths


def _paths_by_variable(jaxpr: Jaxpr) -> dict[Any, str]:
    pairs = zip(open_jaxpr(jaxpr).outvars, equations_of(jaxpr).output_names, strict=False)
    return {x: path for x, path in reversed([*pairs]) if isinstance(x, Var)}
