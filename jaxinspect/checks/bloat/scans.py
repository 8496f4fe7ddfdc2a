"""A `scan` or `fori_loop` whose `unroll` is so large that XLA compiles hundreds of copies."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ...jaxpr.jaxprs import Jaxpr, open_jaxpr
from ...model import Finding, Location
from ...pysource.sites import Sites
from ..locations import EqnFrames
from .loops import COSTLY, MANY_ITERATIONS
from .weights import Weights


def unrolled_scans(bodies: Iterable[Jaxpr], weights: Weights, sites: Sites) -> Iterator[Finding]:
    """Notes, since that was asked for. A gradient's two scans share their line."""
    costs, copies = Counter[Location](), dict[Location, int]()
    for eqn in (x for body in bodies for x in open_jaxpr(body).eqns if x.primitive.name == "scan"):
        length = eqn.params["length"]
        if (
            type(length) is int
            and (count := min(eqn.params["unroll"] or length, length)) >= MANY_ITERATIONS
        ):
            frames = EqnFrames.of([eqn.source_info.traceback], sites)
            if at := frames.location:
                costs[at] += count * weights.of_body(eqn.params["jaxpr"])
                copies[at] = count
    for at in (x for x, cost in costs.items() if cost >= COSTLY):
        message = (
            f"With this `unroll`, XLA compiles {copies[at]:,} copies of the loop's body, which "
            f"cost about as much as {costs[at]:,} equations."
        )
        remedy = "Pass a small `unroll`, such as 8, and time whether a larger one runs any faster."
        yield Finding(
            "bloat", "note", at, "A long loop is unrolled", message, remedy, cause="unrolled-scan"
        )
