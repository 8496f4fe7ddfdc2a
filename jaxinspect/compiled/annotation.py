"""A copy of a jaxpr that can run over and over, and whose compiled form names its equations.

XLA keeps an equation's name stack in the metadata of whatever it makes of that equation, and
optimises without reading it. So the copy compiles to the same program as the original.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Any

from jax.interpreters import mlir
from jax.ref import AbstractRef

from .._jax import callback, core, effects, source_info_util
from .._jax.jaxprs import TOKENLESS, is_callback_effect
from ..hooks import events
from ..jaxpr.jaxprs import Equation, Jaxpr, open_jaxpr
from ..jaxpr.rewriter import Rewriter
from ..jaxpr.side_effects import CallbackRewriter

_EFFECTFUL_CALLBACKS = ("debug_callback", "debug_print", "io_callback")
_HARMLESS_EFFECTS = (core.NamedAxisEffect, core.InternalMutableArrayEffect)


@dataclass
class Annotated:
    """The copy, and by node id, what became of the equations that have effects."""

    jaxpr: Jaxpr
    left_out: list[int]
    """The prints and other callbacks that are there only for their effects."""
    pure_callbacks: list[int]
    effectful: list[int]
    """The equations whose effects cannot be left out. With any, the copy must not run."""


def annotate_node_ids(jaxpr: Jaxpr, ids: Iterator[int]) -> Annotated:
    """Give each equation its node's id as its name stack. `ids` are in the order of the nodes."""
    annotator = _Annotator(jaxpr, ids)
    copy = annotator(jaxpr)
    return Annotated(copy, annotator.left_out, annotator.pure_callbacks, annotator.effectful)


class _Annotator(CallbackRewriter):
    def __init__(self, outermost: Jaxpr, ids: Iterator[int]) -> None:
        super().__init__()
        self._ids = ids
        inner = open_jaxpr(outermost)
        self._seen_outside = {id(eqn) for eqn in inner.eqns if _is_seen_outside(eqn, inner)}
        self.left_out: list[int] = []
        self.pure_callbacks: list[int] = []
        self.effectful: list[int] = []

    def __call__(self, jaxpr: Jaxpr) -> Jaxpr:
        """A body that is used twice is copied twice, since each use has nodes of its own."""
        return self.rewrite(jaxpr)

    def equation(self, eqn: Equation) -> list[Equation]:
        number, name = next(self._ids), eqn.primitive.name
        if name in _EFFECTFUL_CALLBACKS and not eqn.outvars:
            self.left_out.append(number)
            return []
        copy = self.descend(eqn)
        if name == "io_callback" or id(eqn) in self._seen_outside:
            self.effectful.append(number)
        if name == "pure_callback":
            self.pure_callbacks.append(number)
            copy = copy.replace(primitive=_unheard_callback_p)
        elif name == "accelerate":
            site = replace(copy.params["site"], is_unheard=True)
            copy = copy.replace(params=copy.params | {"site": site})
        return [_named(copy, number)]


def with_node_ids(jaxpr: Jaxpr, ids: Iterator[int]) -> Jaxpr:
    """As `annotate_node_ids`, for a copy that will never run, and so keeps its effects."""
    return _Namer(ids)(jaxpr)


class _Namer(Rewriter):
    def __init__(self, ids: Iterator[int]) -> None:
        super().__init__()
        self._ids = ids

    def __call__(self, jaxpr: Jaxpr) -> Jaxpr:
        return self.rewrite(jaxpr)

    def equation(self, eqn: Equation) -> list[Equation]:
        number = next(self._ids)
        return [_named(self.descend(eqn), number)]


def _named(eqn: Equation, number: int) -> Equation:
    name_stack = source_info_util.new_name_stack(f"node_{number}")
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=name_stack))


def _is_seen_outside(eqn: Equation, jaxpr: Jaxpr) -> bool:
    """An effect on a reference is seen only if the jaxpr did not make that reference itself."""
    for effect in filterfalse(is_callback_effect, eqn.effects):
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
        return tuple(events.call_unrecorded(run, *values))

    place = callback._callback_op_sharding(ctx.module_context.axis_context, sharding, ctx.avals_out)
    options: dict[str, Any] = {"has_side_effect": False, "sharding": place, **TOKENLESS}
    return mlir.emit_python_callback(
        ctx, call, None, list(args), ctx.avals_in, ctx.avals_out, **options
    )[0]


_unheard_callback_p = core.Primitive("pure_callback")
_unheard_callback_p.multiple_results = True
_unheard_callback_p.def_abstract_eval(lambda *_, result_avals, **__: result_avals)
mlir.register_lowering(_unheard_callback_p, _lower_unheard, cacheable=False)
