"""For a function traced before any recording, reads the frozen values out of its jaxpr."""

import ast
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from ...jaxpr import jaxprs
from ...pysource.frames import Owner, frames_of, owner_of
from ...pysource.sites import Sites
from ..python.reach import Reach, Touch
from ..python.syntax import root_of, span_of
from ..python.uses import uses_of
from .digests import Digest, digest_of
from .snapshots import Name, reads_of

_MOST_EQUATIONS = 5000


def frozen_in(jaxpr: Any, reach: Reach, sites: Sites) -> dict[Name, Digest]:
    """The old value of each number or JAX array that is a direct operand of an operator.

    It is the only constant that the operator's equations have, so there is no doubt about it.
    """
    operands = {
        name: (touch, parent)
        for name, touch in reads_of(reach).items()
        if touch.use and isinstance(parent := touch.use.parent, ast.BinOp | ast.Compare)
        if type(touch.place.value) in (int, float) or _is_array(touch.place.value)
        if not _is_reassigned(touch)
    }
    constants = _constants_by_span(jaxpr, sites) if operands else {}
    frozen = {}
    for name, (touch, node) in operands.items():
        found, now = constants.get((touch.code, span_of(node)), []), touch.place.value
        other = [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.Constant)]
        is_alone = sum(parent is node for _, parent in operands.values()) == 1 and not other
        if is_alone and len({id(x) if np.ndim(x) else str(x) for x in found}) == 1:
            old = found[0]
            if _is_array(now) and _is_array(old):
                frozen[name] = digest_of(old)
            elif not (_is_array(now) or _is_array(old) or np.ndim(old)) and _differs(old, now):
                frozen[name] = digest_of(float(f"{float(old):.6g}"))
    return {name: digest for name, digest in frozen.items() if digest}


def _is_reassigned(touch: Touch) -> bool:
    uses, root = uses_of(touch.code, touch.code.co_filename), root_of(touch.node)
    return root in uses.aliases or any(getattr(x, "id", None) == root for x in uses.writes)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _differs(old: Any, now: float) -> bool:
    literal = np.asarray(old)
    with np.errstate(all="ignore"):
        same = literal == now or literal == np.asarray(now).astype(literal.dtype)
    return literal.dtype.kind != "c" and not same and now == now


def _constants_by_span(jaxpr: Any, sites: Sites) -> dict[Any, list[Any]]:
    held = dict(zip(jaxprs.open_jaxpr(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=False))
    found: dict[Any, list[Any]] = defaultdict(list)
    for _, eqns in zip(range(_MOST_EQUATIONS), jaxprs.walk(jaxpr), strict=False):
        eqn = eqns[-1]
        values = [x.val if isinstance(x, jaxprs.Literal) else held.get(x) for x in eqn.invars]
        frames = frames_of(eqn.source_info.traceback) if any(x is not None for x in values) else ()
        frame = next((x for x in frames if owner_of(x[0].co_filename) is not Owner.JAX), None)
        if frame and not any(x.primitive.name == "jit" for x in eqns[:-1]):
            found[frame[0], sites.at(*frame).span] += [x for x in values if x is not None]
    return found
