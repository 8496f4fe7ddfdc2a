"""A jit computes all of its results, even those that the function around it does not return.

`nnx.jit` is such a function: it writes the new parameters into its arguments, and returns only the
loss. Compiled as it was traced, the step would lose its backward pass as dead code.
"""

from collections.abc import Callable
from dataclasses import replace

from ..jaxpr.jaxprs import Equation, Jaxpr, OpenJaxpr, Var, open_jaxpr, replace_jaxpr
from ..jaxpr.jit_options import JitOptions, options_of_jit, sole_jit
from ..model import Graph


def with_all_results(
    jaxpr: Jaxpr, graph: Callable[[], Graph], options: JitOptions
) -> tuple[Jaxpr, Callable[[], Graph], JitOptions]:
    """If a function only calls a jit, have it return what that does. Nodes keep their ids."""
    outer, call = open_jaxpr(jaxpr), sole_jit(jaxpr)
    if call is None or not _drops_work(outer, call):
        return jaxpr, graph, options

    def whole_graph() -> Graph:
        traced = graph()
        body = replace(traced.body, outputs=traced.body.nodes[0].outputs, output_names=())
        return replace(traced, body=body)

    results = [Var(x.aval) for x in call.outvars]
    info = outer.debug_info._replace(result_paths=("",) * len(results))
    eqns = [call.replace(outvars=results)]
    whole = replace_jaxpr(jaxpr, eqns=eqns, outvars=results, debug_info=info)
    own = options_of_jit(call.params, ())
    options = replace(options, out_shardings=own.out_shardings, out_layouts=own.out_layouts)
    return whole, whole_graph, options


def _drops_work(outer: OpenJaxpr, call: Equation) -> bool:
    """A constant is no work. Equinox has each jit return one, which only it reads."""
    inner = open_jaxpr(call.params["jaxpr"])
    returned = {x for x in outer.outvars if isinstance(x, Var)}
    pairs = zip(call.outvars, inner.outvars, strict=True)
    dropped = (y for x, y in pairs if x not in returned)
    return any(isinstance(x, Var) and x not in inner.constvars for x in dropped)
