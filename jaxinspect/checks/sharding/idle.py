"""Nothing in a program is split along a mesh axis, so its devices all do the same work."""

import math
from collections.abc import Iterator

from ...compiled.layouts import PRODUCTS
from ...model import Finding
from ...model.primitives import MAPS
from .placement import Placement, along


def idle_axes(placement: Placement) -> Iterator[Finding]:
    """Only for a step that takes a gradient. Other work may be too small to be worth a split."""
    layouts, nodes = placement.layouts, placement.graph.nodes
    is_training = any(x.op in PRODUCTS and x.phase == "backward" for x in nodes)
    mesh, *others = layouts.geometry.meshes
    if not is_training or any(x != mesh for x in others) or any(x.op in MAPS for x in nodes):
        return
    values = (*placement.graph.inputs, *(x for node in nodes for x in node.outputs))
    used = {axis for layout in map(layouts.of, values) if layout for axis in layout.axes}
    if not (idle := [x for x, size in mesh.items() if size > 1 and x not in used]):
        return
    name, count = placement.program.name, math.prod(mesh[x] for x in idle)
    sentences = (
        f"Nothing in `{name}` is split along {along(idle)}.",
        f"So {count} devices compute the same numbers, no sooner than one would.",
    )
    spec = tuple(mesh) if len(mesh) > 1 else idle[0]
    remedy = (
        f"Split the batch: `jax.device_put(batch, NamedSharding(mesh, P({spec!r})))`. "
        "Or split the parameters along that axis."
    )
    title = "Devices repeat each other's work"
    yield placement.finding("idle-axis", None, title, sentences, remedy)
