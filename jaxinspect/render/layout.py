"""Chooses a layout engine: Graphviz when its `dot` runs, else one that pip alone provides."""

from collections.abc import Sequence

import graphviz

from . import layout_dot, layout_layered
from .geometry import Layout, Problem

# The last two are output that cannot be read, such as an edge that `dot` gave up on routing.
_FAILURES = graphviz.ExecutableNotFound, graphviz.CalledProcessError, OSError, ValueError, KeyError


def lay_out(problems: Sequence[Problem]) -> list[Layout]:
    if not problems:
        return []
    try:
        return layout_dot.lay_out(problems)
    except _FAILURES:
        return [layout_layered.lay_out(problem) for problem in problems]
