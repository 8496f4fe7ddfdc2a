"""Chooses a layout engine: Graphviz when its `dot` runs, else one that pip alone provides."""

from collections.abc import Callable, Sequence
from subprocess import CalledProcessError

from . import layout_dot
from .geometry import Layout, Problem

# The last two are output that cannot be read, such as an edge that `dot` gave up on routing.
_FAILURES = CalledProcessError, OSError, ValueError, KeyError


def lay_out(
    problems: Sequence[Problem], meanwhile: Callable[[], object] | None = None
) -> list[Layout]:
    """`meanwhile` is called while `dot` runs, if it does."""
    if not problems:
        return []
    try:
        return layout_dot.lay_out(problems, meanwhile)
    except _FAILURES:
        from . import layout_layered

        return [layout_layered.lay_out(problem) for problem in problems]
