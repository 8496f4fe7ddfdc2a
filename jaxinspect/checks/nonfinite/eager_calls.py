"""Where one call of the user's ends, among operations outside any transformation."""

from itertools import takewhile

from ..._jax import frames
from ...execute.runs import Run
from ...hooks.fastpath import HOOK_CODE
from ...jaxpr.jaxprs import Equation, open_jaxpr
from ...model import Value
from ...pysource.frames import Owner, frames_of, owner_of
from ...pysource.sites import Site, Sites


def ends_a_call(run: Run, value: Value) -> bool:
    """False for an intermediate that a library computes and drops within one call of the user's."""
    nodes, node = run.graph.body.nodes, run.graph.nodes[value.producer or 0]
    after = next((n for n, x in enumerate(nodes) if x.id > node.id), None)
    if after is None or nodes[after].location != node.location or node.phase == "backward":
        return True
    sites = Sites()
    stacks = (_callers(x, sites) for x in open_jaxpr(run.jaxpr).eqns[after::-1])
    following = next(stacks)
    same_call = [*takewhile(lambda x: _users(x) == _users(following), stacks)]
    return not same_call or following in same_call  # A loop may make the same call again.


def _callers(eqn: Equation, sites: Sites) -> list[Site]:
    """Without the frames of jit's dispatch, which change as a loop warms up."""
    stack, start = frames_of(eqn.source_info.traceback), 0
    inside_jax = takewhile(lambda x: owner_of(x[0].co_filename) is Owner.JAX, stack)
    for number, (code, _) in enumerate(inside_jax):
        if code is HOOK_CODE:
            start = number + 1
        elif code.co_name == frames.CACHE_MISS:
            start = number + 2  # The frame that filters its traceback goes too.
    return [sites.at(*x) for x in stack[start:]]


def _users(stack: list[Site]) -> list[Site]:
    return [x for x in stack if x.owner is Owner.USER]
