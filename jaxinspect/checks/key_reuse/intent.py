"""Tells accidental key reuse from randomness that a program repeats on purpose."""

import ast
from collections.abc import Callable
from itertools import dropwhile, pairwise

import numpy as np

from ..._jax import frames as jax_frames
from ...jaxpr import jaxprs
from ...jaxpr.bodies import bodies_of
from ...model import Location
from ...model.primitives import LOOPS
from ...pysource.frames import Owner, frames_of
from ...pysource.syntax import expression_at, iterable_of, loops_around, text_at
from ...pysource.usage import ValueUsage, usage_of
from ..locations import EqnFrames
from .dataflow import Interaction
from .uses import KeyUse, diverging_lines, is_key_like


def is_accident(first: KeyUse, second: KeyUse, interact: Callable[[], Interaction]) -> bool:
    """True if the second use of a key is a mistake. `interact` is costly, so it is lazy."""
    if not (first.lines and second.lines) or _are_in_one_library_call(first, second):
        return False
    if _diverge_in_library(first, second) or _are_shuffled_alike(first, second):
        return False
    if interact().how == "selected" or (
        first.batch_index != second.batch_index and _may_be_in_branch(second)
    ):
        return False
    if first.stack.user[:1] == second.stack.user[:1]:
        if _are_gradients_of_one_loss(first, second):
            return False
        return _is_repeat_an_accident(first, second, interact())
    is_alike = (first.action, first.shape) == (second.action, second.shape)
    if first.seeds.isdisjoint(second.seeds):
        # Seeding twice with 0 is everywhere. It does harm when equal numbers are combined.
        is_direct = not (first.stack.library or second.stack.library or first.is_split)
        return is_alike and is_direct and interact().how == "combined"
    if is_alike and interact().how != "combined":
        ours, theirs = (_usage_of(*pair).checks for pair in ((first, second), (second, first)))
        return interact().how != "compared" and ours.isdisjoint(theirs)
    return not _is_dropped(first, second, interact())


def _is_dropped(first: KeyUse, second: KeyUse, interaction: Interaction) -> bool:
    """True if the first call's result is never used, as in a warm-up or a benchmark."""
    is_unread = first.entry.is_call and first.number != second.number and not interaction.is_read
    return is_unread and not _usage_of(first, second).is_used


def _is_repeat_an_accident(first: KeyUse, second: KeyUse, interaction: Interaction) -> bool:
    """Judge one line that ran twice, in a loop or in a function that was called twice."""
    is_reseeded, is_loop = first.seeds.isdisjoint(second.seeds), first.lines == second.lines
    if first.is_differentiated != second.is_differentiated or (is_reseeded and not is_loop):
        return False
    if interaction.how == "subtracted":  # A finite difference, unless each step subtracts its draw.
        is_across_calls = first.entry.is_call and first.entry is not second.entry
        return first.stack.user == second.stack.user and not (
            is_across_calls or interaction.are_scalars
        )
    if interaction.how in ("combined", "compared"):
        return interaction.how == "combined"
    usage = _usage_of(second, first)
    if usage.checks or _is_dropped(first, second, interaction):
        return False
    is_kept = interaction.how == "collected" or usage.is_kept
    if is_reseeded:
        return is_kept and interaction.is_copy and not interaction.is_experiment
    if is_loop and ((is_kept and interaction.is_copy) or _is_in_counting_loop(second)):
        return True
    if interaction.is_experiment or _has_other_settings(first, second):
        return False
    return is_kept if is_loop else first.entry.is_call == second.entry.is_call


def _usage_of(use: KeyUse, other: KeyUse) -> ValueUsage:
    """Follow a draw's result in the source, out to the line that passed the key again."""
    if use.entry.is_call and use.entry is not other.entry:
        return usage_of(use.lines[-1:])
    if use.lines != other.lines:
        return usage_of(use.lines[: use.lines.index(diverging_lines(use, other)[0]) + 1])
    looping = next((n for n, site in enumerate(use.stack.user) if site.loops), 1)
    return usage_of(use.lines[: looping + 1])


def _are_gradients_of_one_loss(first: KeyUse, second: KeyUse) -> bool:
    """True if two lines each differentiate one noisy loss, as a look-ahead optimiser does."""
    ours, theirs = diverging_lines(first, second)
    return ours != theirs and (_line_of_grad(first), _line_of_grad(second)) == (ours, theirs)


def _line_of_grad(use: KeyUse) -> Location | None:
    frames = (
        x
        for path_step in use.eqn_path[::-1]
        for x in frames_of(path_step.eqn.source_info.traceback)
    )
    return use.sites.locate(
        [*dropwhile(lambda x: x[0].co_name != jax_frames.VALUE_AND_GRAD, frames)]
    )


def _are_shuffled_alike(first: KeyUse, second: KeyUse) -> bool:
    """True if one key permutes several arrays in the same way, such as inputs and labels."""
    if first.action != second.action or first.shape[:1] != second.shape[:1]:
        return False
    if first.steps != second.steps or not (first.stack.user and second.stack.user):
        return False
    if first.action != "permutation":
        sizes = {_size_of_subset(x) for x in (first, second)}
        if len(sizes) > 1 or None in sizes:
            return False
    for ours, theirs in zip(first.stack.user, second.stack.user, strict=False):
        if ours is not theirs:
            return text_at(ours) != text_at(theirs)
    if first.lines != second.lines:
        return True
    loops = loops_around(second.stack.user[0])
    callers = {x.co_name for x, _ in frames_of(second.eqn_path[-1].eqn.source_info.traceback)}
    is_listed = bool(loops) and isinstance(iterable_of(loops[-1]), ast.Tuple | ast.List)
    return first.entry is second.entry and (is_listed or jax_frames.TREE_MAP in callers)


def _size_of_subset(use: KeyUse) -> str | None:
    """For `choice(key, rows, size, replace=False)`, which cuts a permutation short, its size."""
    call = expression_at(use.stack.user[0])
    if use.action != "choice" or not isinstance(call, ast.Call):
        return None
    given = dict(zip(("shape", "replace"), call.args[2:], strict=False))
    given |= {x.arg: x.value for x in call.keywords if x.arg}
    texts = {name: ast.unparse(x) for name, x in given.items()}
    return texts.get("shape") if texts.get("replace") == "False" else None


def _may_be_in_branch(use: KeyUse) -> bool:
    """True if a select precedes the use, as when `vmap` turns a `cond` into one."""
    selects = [x for x in use.entry.operations if x.primitive.name == "select_n"]
    selected = [x.results[0] for x in selects]
    for holder, path_step in pairwise(use.eqn_path):
        eqns = jaxprs.open_jaxpr(bodies_of(holder.eqn)[holder.body or 0][1]).eqns
        selected += [
            x.outvars[0].aval for x in eqns[: path_step.position] if x.primitive.name == "select_n"
        ]
    return any(map(is_key_like, selected))


def _are_in_one_library_call(first: KeyUse, second: KeyUse) -> bool:
    """True if both uses lie within one call of a library or of `jax.random`."""
    ours, theirs = first.stack, second.stack
    if ours.user != theirs.user or first.lines != second.lines:
        return False
    if ours.library != theirs.library or first.action != second.action:
        return True
    if first.eqn_path is second.eqn_path and first.number == second.number:
        loops = [i for i, x in enumerate(first.eqn_path[:-1]) if x.eqn.primitive.name in LOOPS]
        pairs = zip(loops, first.steps, second.steps, strict=True)
        depth = next((i for i, x, y in pairs if x != y), None)
        if depth is None:  # One `vmap`, over whose batch a loop may have broadcast a key.
            return bool(loops or ours.library)
        return bool(EqnFrames.along(first.eqn_path[: depth + 1], first.sites).library)
    is_one_call = first.entry is second.entry and not any(site.loops for site in ours.user)
    return bool(ours.library) and is_one_call


def _diverge_in_library(first: KeyUse, second: KeyUse) -> bool:
    """True if the two call stacks diverge inside library code."""
    for own, other in ((first, second), (second, first)):
        if own.stack.library and not own.stack.user and own.lines[0] in other.lines[1:]:
            return True  # The library's use is in a function that it has jitted.
    is_beneath_user = False
    for ours, theirs in zip(first.stack.whole[::-1], second.stack.whole[::-1], strict=False):
        if ours is not theirs:
            return is_beneath_user and Owner.LIBRARY in (ours.owner, theirs.owner)
        is_beneath_user |= ours.owner is Owner.USER
    return False


def _is_in_counting_loop(use: KeyUse) -> bool:
    """True if the draw is directly in a `while` or a `range` loop, which sweeps no setting."""
    loops = loops_around(use.stack.user[0]) if use.stack.user and not use.entry.is_call else []
    if not loops:
        return False
    match iterable_of(loops[-1]):
        case None | ast.Call(func=ast.Name(id="range")):
            return True
    return False


def _has_other_settings(first: KeyUse, second: KeyUse) -> bool:
    """True if two calls differ in a scalar or a static argument, as in a sweep."""
    if not (first.entry.is_call and second.entry.is_call):
        return False
    if first.entry.trace is not second.entry.trace:
        return first.shape == second.shape
    pairs = zip(first.operation.args, second.operation.args, strict=False)
    scalars = [
        (x, y) for x, y in pairs if np.ndim(x) == 0 and not is_key_like(x) and not callable(x)
    ]
    return any(np.asarray(x) != np.asarray(y) for x, y in scalars)
