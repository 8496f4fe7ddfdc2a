"""The code for one equation: a neat spelling, else its primitive's `bind`, else the equation."""

import inspect
from contextlib import suppress
from functools import cache

from ...jaxpr import building
from ...jaxpr.bodies import bodies_of
from ...jaxpr.host_callbacks import callback_of
from ...jaxpr.jaxprs import Equation
from . import arithmetic, shaping  # noqa: F401  They fill the table of rules.
from .import_paths import home_of
from .literals import NoText
from .operation import RULES, EqnContext, Rule, is_unset, require


def spell(op: EqnContext, title: str) -> tuple[str, bool]:
    """An expression, and whether it gives a sequence of results."""
    for attempt in (_neat, _printed, _bound):
        with suppress(NoText):
            return attempt(op), op.eqn.primitive.multiple_results
    primitive = op.eqn.primitive.name
    remark = f"JAX's {primitive}" + (f" of {title}" if title else "")
    hint = f"{title}_{primitive}" if title.isidentifier() else f"{primitive}_op"
    eqn = _first_like(op)
    name = op.namespace.keep(hint, building.as_function(eqn), remark, eqn)
    is_many = op.eqn.primitive.multiple_results
    return f"{name}({', '.join(op.args)}){'' if is_many else '[0]'}", is_many


def _first_like(op: EqnContext) -> Equation:
    """The first equation equal to this one, so that functions around them can be equal too."""
    eqn = op.eqn
    key = eqn.primitive, tuple(eqn.params.items()), tuple(x.aval for x in eqn.invars)
    try:
        first: Equation = op.namespace.equations.setdefault(key, eqn)
        return first
    except (TypeError, ValueError):  # A parameter need not be hashable or comparable.
        return eqn


@cache
def _parameters(rule: Rule) -> list[str]:
    return list(inspect.signature(rule).parameters)[1:]


def _neat(op: EqnContext) -> str:
    primitive, params = op.eqn.primitive, op.eqn.params
    rule = RULES.get(primitive.name)
    if rule is None or home_of(primitive) is None:  # A library's may share its name.
        raise NoText
    known = _parameters(rule)
    require(all(name in known or is_unset(value) for name, value in params.items()))
    require(all(name in params for name in known))
    return rule(op, *[params[name] for name in known])


def _printed(op: EqnContext) -> str:
    host = callback_of(op.eqn.primitive.name, op.eqn.params)
    if host is None or host.kind != "debug.print":
        raise NoText
    require(getattr(host.token, "num_leaves", None) == len(op.args))
    require(op.eqn.params.get("has_placeholders", True) and not op.eqn.params.get("logging_record"))
    args, kwargs = host.token.unflatten(op.args)
    require(all(isinstance(x, str) for x in (*args, *kwargs.values())))
    named = ", ".join(f"{str(name)!r}: {x}" for name, x in kwargs.items())
    parts = [repr(str(host.name)), *args, *[f"**{{{named}}}"] * bool(kwargs)]
    return f"jax.debug.print({', '.join(parts)}{op.keywords(ordered=op.eqn.params.get('ordered'))})"


def _bound(op: EqnContext) -> str:
    require(not bodies_of(op.eqn) and home_of(op.eqn.primitive))
    params = [f"{name}={op.text(value)}" for name, value in op.eqn.params.items()]
    return f"{op.namespace.imported(op.eqn.primitive)}.bind({', '.join([*op.args, *params])})"
