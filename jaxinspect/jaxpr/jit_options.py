"""What `jax.jit` needs beside a jaxpr to compile it: shardings, donations and a mesh."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from .._jax import mesh_lib
from .jaxprs import Equation, Jaxpr, Var, is_x64, open_jaxpr


@dataclass(frozen=True)
class JitOptions:
    """Inputs and outputs go by their position in the jaxpr. It holds no array."""

    in_shardings: Mapping[int, Any] = field(default_factory=dict)
    out_shardings: Mapping[int, Any] = field(default_factory=dict)
    donated: frozenset[int] = frozenset()
    mesh: Any = None
    """The one that `jax.set_mesh` had set."""
    keep_unused: bool = False
    compiler_options: tuple[tuple[str, Any], ...] = ()
    x64: bool = False
    in_layouts: Mapping[int, Any] = field(default_factory=dict)
    out_layouts: Mapping[int, Any] = field(default_factory=dict)
    """The order of an array's axes in memory, where a `Format` gives one."""

    def for_derivative(self) -> "JitOptions":
        """A derivative takes the same arguments first, gives other results, and donates nothing."""
        return replace(self, out_shardings={}, out_layouts={}, donated=frozenset())


def placement_of(array: Any) -> Any | None:
    """The sharding of an array that is committed to its devices, or of a `ShapeDtypeStruct`."""
    if isinstance(array, jax.core.Tracer):
        return None
    is_placed = isinstance(array, jax.ShapeDtypeStruct) or getattr(array, "committed", False)
    return array.sharding if is_placed else None


def options_of_jit(params: Mapping[str, Any], placements: Sequence[Any]) -> JitOptions:
    """The options of a `jit` equation whose operands have these shardings, or None."""
    return JitOptions(
        _specified(placements) | _specified(params.get("in_shardings", ())),
        _specified(params.get("out_shardings", ())),
        frozenset(n for n, x in enumerate(params.get("donated_invars", ())) if x),
        _unless_empty(params.get("ctx_mesh")),
        params.get("keep_unused", False),
        tuple(params.get("compiler_options_kvs", ())),
        is_x64(),
        _layouts(params.get("in_layouts", ())),
        _layouts(params.get("out_layouts", ())),
    )


def options_of_function(jaxpr: Jaxpr, arguments: Sequence[Any]) -> JitOptions:
    """The options for a traced function, with those of the jitted functions that it calls.

    JAX ignores the donations of a nested jit. They count here, as they do when the function runs.
    """
    inner = open_jaxpr(jaxpr)
    inputs = {var: n for n, var in enumerate(inner.invars)}
    atoms = [*(x for eqn in inner.eqns for x in eqn.invars), *inner.outvars]
    uses = Counter(x for x in atoms if isinstance(x, Var))
    in_shardings, donated = _specified([*map(placement_of, arguments)]), set()
    in_layouts: dict[int, Any] = {}
    made: dict[Any, Any] = {}
    laid_out: dict[Any, Any] = {}
    for eqn in (x for x in inner.eqns if x.primitive.name == "jit"):
        own = options_of_jit(eqn.params, ())
        for n, var in enumerate(eqn.invars):
            if isinstance(var, Var) and var in inputs and uses[var] == 1:
                donated |= {inputs[var]} if n in own.donated else set()
                in_shardings |= {inputs[var]: own.in_shardings[n]} if n in own.in_shardings else {}
                in_layouts |= {inputs[var]: own.in_layouts[n]} if n in own.in_layouts else {}
        made |= {eqn.outvars[n]: x for n, x in own.out_shardings.items()}
        laid_out |= {eqn.outvars[n]: x for n, x in own.out_layouts.items()}
    results = [x if isinstance(x, Var) else None for x in inner.outvars]
    sole = sole_jit(jaxpr)
    return replace(
        options_of_jit(sole.params if sole else {}, ()),
        in_shardings=in_shardings,
        out_shardings=_specified([*map(made.get, results)]),
        in_layouts=in_layouts,
        out_layouts=_layouts([*map(laid_out.get, results)]),
        donated=frozenset(donated),
        mesh=_unless_empty(mesh_lib.get_concrete_mesh()),
    )


def sole_jit(jaxpr: Jaxpr) -> Equation | None:
    """The one equation of a jaxpr that only passes its inputs to a jitted function."""
    inner = open_jaxpr(jaxpr)
    if len(inner.eqns) != 1 or inner.eqns[0].primitive.name != "jit":
        return None
    operands = [x for x in inner.eqns[0].invars if isinstance(x, Var)]
    return inner.eqns[0] if len(operands) == len(set(operands)) else None


def _specified(shardings: Sequence[Any]) -> dict[int, Any]:
    return {n: x for n, x in enumerate(shardings) if isinstance(x, jax.sharding.Sharding)}


def _layouts(layouts: Sequence[Any]) -> dict[int, Any]:
    return {n: x for n, x in enumerate(layouts) if x is not None}


def _unless_empty(mesh: Any) -> Any | None:
    return None if mesh is None or mesh.empty else mesh
