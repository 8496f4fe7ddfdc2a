"""Turns a recorded function back into a staged one."""

from collections.abc import Sequence
from typing import Any

import jax

from ..compat import jaxprs
from ..model import Log, Trace
from ..recorder.templates import Template
from ..transform.sites import at_user
from ..transform.staging import Signature, Staged, signature_of, stage
from .runs import NotReplayableError, Run, Runs


class _Recorded(Signature):
    """A library's jit takes the user's arguments apart, so only their arrays can be matched."""

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            return super().flatten(args, kwargs)
        except TypeError:
            arrays = [x for x in jax.tree.leaves((args, kwargs)) if hasattr(x, "shape")]
            wanted = [(x.shape, x.dtype) for x in self.arguments.values()]
            if [(x.shape, str(x.dtype)) for x in arrays] != wanted:
                raise
            return arrays


def recall(log: Log, runs: Runs | None, wanted: Trace | str) -> tuple[Staged, Run | None, Trace]:
    """The function, its kept run if there is one, and its trace."""
    named = [x for x in log.traces if x is wanted or x.name == wanted]
    if not named:
        names = ", ".join(dict.fromkeys(repr(trace.name) for trace in log.traces))
        remedy = f"Choose among {names}." if names else "Record a call of jit, grad or the like."
        raise ValueError(f"{at_user()}This recording has no function {wanted!r}. {remedy}")
    if runs is None:
        raise NotReplayableError(named[0].name, "this recording was loaded from a file")
    known = [x for x in named if x in runs.templates]
    featured = [x for x in known if x in runs.featured]
    for trace in sorted(featured or known, key=lambda trace: (trace.depth, -trace.id)):
        try:
            run = runs.of(trace)
        except NotReplayableError:
            run = None
        if staged := _staged(trace, runs.templates[trace]):
            return staged, run, trace
    trace = named[-1]
    if trace.error:
        raise NotReplayableError(trace.name, "it raised an error while it was traced")
    whole = f"it is only a part of `{trace.parent.name}`" if trace.parent else None
    raise NotReplayableError(trace.name, whole or f"a {trace.kind} keeps no program of its own")


def _staged(trace: Trace, template: Template) -> Staged | None:
    subject, (args, kwargs) = template.subject(), template.arguments()
    if subject is None:
        return None
    if template.out_tree is None:  # JAX made no jaxpr of the function alone.
        return stage(subject, args, kwargs)
    signature, arrays = signature_of(template.call, args, kwargs)
    if len(arrays) != len(jaxprs.open_jaxpr(subject).invars):  # It closes over tracers.
        return None
    recorded = _Recorded(signature.call, signature.tree, signature.leaves)
    return Staged(trace.name, subject, recorded, template.out_tree)


def examples_of(staged: Staged, run: Run | None) -> Sequence[Any]:
    """The arrays that a recalled function was called with, where they were kept."""
    shapes = [jaxprs.struct_of(aval) for aval in staged.jaxpr.in_avals]
    if run is None or run.names is None:
        return run.inputs if run else shapes
    pairs = zip(staged.input_paths, shapes, strict=True)
    return [run.arguments.get(path, shape) for path, shape in pairs]
