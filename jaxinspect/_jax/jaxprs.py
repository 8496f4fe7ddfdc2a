"""The types of a jaxpr, and the parts of it that differ between releases of JAX."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast, final

from jax.interpreters import mlir

from . import core

JAXPR_TYPES: tuple[Any, Any] = (core.Jaxpr, getattr(core, "ClosedJaxpr", core.Jaxpr))

if TYPE_CHECKING:
    from jax._src import source_info_util
    from jax._src.core import ClosedJaxpr

    # JAX's own annotations give an `aval` no shape, and a `replace` no type. These declare the
    # parts of its classes that every supported release has.
    @final
    class Var:
        aval: Any

        def __init__(self, aval: Any) -> None: ...

    @final
    class Literal:
        val: Any
        aval: Any

        def __init__(self, val: Any, aval: Any) -> None: ...

    class Equation:
        invars: Sequence[Var | Literal]
        outvars: Sequence[Var]
        primitive: core.Primitive
        params: dict[str, Any]
        effects: AbstractSet[Any]
        source_info: source_info_util.SourceInfo
        ctx: Any

        def __init__(self, *fields: Any) -> None: ...

        def replace(self, **changes: Any) -> "Equation": ...

    class OpenJaxpr:
        constvars: Sequence[Var]
        invars: Sequence[Var]
        outvars: Sequence[Var | Literal]
        eqns: Sequence[Equation]
        effects: AbstractSet[Any]
        debug_info: core.DebugInfo
        is_high: bool

        def replace(self, **changes: Any) -> "OpenJaxpr": ...

else:
    Var, Literal, Equation = core.Var, core.Literal, core.JaxprEqn
    OpenJaxpr, ClosedJaxpr = JAXPR_TYPES

Atom: TypeAlias = Var | Literal
Jaxpr: TypeAlias = OpenJaxpr | ClosedJaxpr
JaxprT = TypeVar("JaxprT", bound=Jaxpr)
new_equation = cast(Callable[..., Equation], core.new_jaxpr_eqn)
TOKENLESS = dict.fromkeys(
    {"returns_token"} & {*inspect.signature(mlir.emit_python_callback).parameters}, False
)
"""The keywords that make `emit_python_callback` return no token."""


def open_jaxpr(jaxpr: Jaxpr) -> OpenJaxpr:
    """The jaxpr inside a closed one. From JAX 0.12 the two are one class."""
    return cast(OpenJaxpr, getattr(jaxpr, "jaxpr", jaxpr))


def consts_of(jaxpr: Jaxpr) -> Sequence[Any]:
    """The arrays that a jaxpr captures. An open one has none."""
    return getattr(jaxpr, "consts", ())


def replace_jaxpr(jaxpr: JaxprT, **changes: Any) -> JaxprT:
    """A copy with other equations, effects or debug info, which is closed if the original is."""
    inner = open_jaxpr(jaxpr)
    copy = inner.replace(**changes)
    return cast(JaxprT, copy if inner is jaxpr else jaxpr.replace(jaxpr=copy))


def new_jaxpr(*fields: Any) -> Any:
    """JAX's own constructor, which takes constvars, invars, outvars, eqns, effects and so on."""
    return core.Jaxpr(*fields)


def scan_layout(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def manual_axes(eqn: Equation) -> frozenset[Any]:
    """The mesh axes that a `shard_map` maps over."""
    return frozenset(eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes", ())))


def varying_axes(aval: Any) -> frozenset[Any]:
    """The mesh axes along which a value inside `shard_map` may differ."""
    manual = getattr(aval, "manual_axis_type", None)
    return frozenset(aval.vma if manual is None else manual.varying)


def bind_arguments(primitive: Any, params: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """What `primitive.bind` takes before the operands, and as keywords, to repeat an equation."""
    bound = primitive.get_bind_params(params)
    return bound if isinstance(bound, tuple) else ((), bound)


def is_callback_effect(effect: Any) -> bool:
    return type(effect).__module__ in ("jax._src.debugging", "jax._src.callback")
