"""A copy of a jaxpr that can run over and over, and whose compiled form names its equations.

XLA keeps an equation's name stack in the metadata of whatever it makes of that equation, and
optimises without reading it. So the copy compiles to the same program as the original.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .._jax import AbstractRef, callback, core, debugging, effects, mlir, source_info_util
from ..extras.calls.primitive import TOKENLESS, Subcall
from ..hooks import hub
from .jaxprs import JAXPR_TYPES, Equation, Jaxpr, open_jaxpr

_MARK = re.compile(r"(?<![^/])node_(\d+)(?![^/])")
_EFFECTFUL_CALLBACKS = ("debug_callback", "debug_print", "io_callback")
_CALLBACK_EFFECTS = (debugging.DebugEffect, debugging.OrderedDebugEffect)
_CALLBACK_EFFECTS += (callback.IOEffect, callback.OrderedIOEffect)  # type: ignore[assignment]
_HARMLESS_EFFECTS = (core.NamedAxisEffect, core.InternalMutableArrayEffect)


@dataclass
class Marked:
    jaxpr: Jaxpr = None
    left_out: list[int] = field(default_factory=list)
    """The prints and other callbacks that are there only for their effects."""
    pure_callbacks: list[int] = field(default_factory=list)
    effectful: list[int] = field(default_factory=list)
    """The equations whose effects cannot be left out. With any, the copy must not run."""


def marked(jaxpr: Jaxpr, numbers: Iterator[int]) -> Marked:
    """`numbers` are those of its equations, in the order of a graph's nodes."""
    copy = Marked()
    copy.jaxpr = _copy(jaxpr, numbers, copy, is_outermost=True)
    return copy


def nodes_named(op_name: str) -> list[int]:
    """The equations in an instruction's metadata. Merged instructions have one name each."""
    found = (_MARK.findall(name) for name in op_name.split(";"))
    return [int(marks[-1]) for marks in found if marks]


def _copy(jaxpr: Jaxpr, numbers: Iterator[int], found: Marked, is_outermost: bool = False) -> Jaxpr:
    """A body that is used twice is copied twice, since each use has nodes of its own."""
    inner, eqns = open_jaxpr(jaxpr), []
    for eqn in inner.eqns:
        number = next(numbers)
        if eqn.primitive.name in _EFFECTFUL_CALLBACKS and not eqn.outvars:
            found.left_out.append(number)
            continue
        eqns.append(_copy_equation(eqn, number, numbers, found))
        if eqn.primitive.name == "io_callback" or (is_outermost and _is_seen_outside(eqn, inner)):
            found.effectful.append(number)
    copy = inner.replace(eqns=eqns, effects=_without_callbacks(inner.effects))
    return copy if inner is jaxpr else jaxpr.replace(jaxpr=copy)


def _copy_equation(eqn: Equation, number: int, numbers: Iterator[int], found: Marked) -> Equation:
    def copy(value: Any) -> Any:
        if isinstance(value, tuple) and any(isinstance(x, JAXPR_TYPES) for x in value):
            return getattr(value, "_make", tuple)([copy(x) for x in value])
        return _copy(value, numbers, found) if isinstance(value, JAXPR_TYPES) else value

    primitive, params = eqn.primitive, {name: copy(value) for name, value in eqn.params.items()}
    if primitive.name == "pure_callback":
        found.pure_callbacks.append(number)
        primitive = _unheard_callback_p
    elif primitive.name == "accelerate":
        subcall = params["subcall"]
        params["subcall"] = Subcall(subcall.name, subcall.device, params["jaxpr"], subcall.role)
        params["site"] = replace(params["site"], is_unheard=True)
    scope = source_info_util.new_name_stack(f"node_{number}")
    return eqn.replace(
        primitive=primitive,
        params=params,
        effects=_without_callbacks(eqn.effects),
        source_info=eqn.source_info.replace(name_stack=scope),
    )


def _without_callbacks(effects: Any) -> set[Any]:
    return {effect for effect in effects if not isinstance(effect, _CALLBACK_EFFECTS)}


def _is_seen_outside(eqn: Equation, jaxpr: Jaxpr) -> bool:
    """An effect on a reference is seen only if the jaxpr did not make that reference itself."""
    for effect in _without_callbacks(eqn.effects):
        if isinstance(effect, effects.JaxprInputEffect):
            given = [x for x in eqn.invars if isinstance(x.aval, AbstractRef)]
            if not {*jaxpr.invars, *jaxpr.constvars}.isdisjoint(given):
                return True
        elif not isinstance(effect, _HARMLESS_EFFECTS):
            return True
    return False


def _lower_unheard(ctx: Any, *args: Any, sharding: Any, **params: Any) -> Any:
    """A `pure_callback` runs on one of XLA's threads, which any open recording listens to."""

    def call(*values: Any) -> tuple[Any, ...]:
        run = functools.partial(callback.pure_callback_impl, sharding=None, **params)
        return tuple(hub.quietly(run, *values))

    place = callback._callback_op_sharding(ctx.module_context.axis_context, sharding, ctx.avals_out)
    options: dict[str, Any] = {"has_side_effect": False, "sharding": place, **TOKENLESS}
    return callback.emit_python_callback(
        ctx, call, None, list(args), ctx.avals_in, ctx.avals_out, **options
    )[0]


_unheard_callback_p = core.Primitive("pure_callback")
_unheard_callback_p.multiple_results = True
_unheard_callback_p.def_abstract_eval(lambda *_, result_avals, **__: result_avals)
mlir.register_lowering(_unheard_callback_p, _lower_unheard, cacheable=False)
