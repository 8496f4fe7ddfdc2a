"""Chooses a layout engine: Graphviz when its `dot` runs, else one that pip alone provides."""

from collections.abc import Sequence

import graphviz

from . import layout_dot, layout_layered
from .geometry import Layout, Problem


def lay_out(problems: Sequence[Problem]) -> list[Layout]:
    if not problems:
        return []
    try:
        return layout_dot.lay_out(problems)
    except (
        graphviz.ExecutableNotFound,
        graphviz.CalledProcessError,
        OSError,
        ValueError,
        KeyError,
    ):
        return [layout_layered.lay_out(problem) for problem in problems]
