"""Says why one line makes JAX or a library compile the same function again.

Their static arguments are not recorded, so the programs themselves are compared.
"""

import re
from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import islice

from ..jaxpr.bodies import bodies_of, walk
from ..jaxpr.jaxprs import Jaxpr, function_of, open_jaxpr
from ..model import CacheEntry
from ..model.causes import MissCause, MissKind
from ..pysource.frames import Owner, owner_of
from .misses import Lookup, Miss, explain

_COMPARED = 8
_MOST_EQUATIONS = 200


class LibraryCompiles:
    def __init__(self) -> None:
        self._earlier: dict[Hashable, deque[tuple[Lookup, int]]]
        self._earlier = defaultdict(lambda: deque(maxlen=_COMPARED))

    def explain(self, entry: CacheEntry, jaxpr: Jaxpr) -> None:
        now, form = Lookup(entry.key, None, None, entry=entry), _form_of(jaxpr)
        earlier = self._earlier[entry.location, entry.name]
        alike = [(x, its_form) for x, its_form in earlier if x.key == entry.key]
        miss = explain(now, [x for x, _ in earlier])
        if alike:
            same = next((x for x, its_form in reversed(alike) if its_form == form), None)
            again = MissKind.TRANSFORMED if _is_made_once(jaxpr) else MissKind.NEW_FUNCTION
            kind = again if same else MissKind.BUILT_IN
            miss = Miss([MissCause(kind)], same or alike[-1][0])
        if miss:
            miss.write_to(entry)
        earlier.append((now, form))


def _is_made_once(jaxpr: Jaxpr) -> bool:
    """Whether it is JAX's own and takes no function. Only a transformation repeats such a one."""
    eqns = (eqn for *_, eqn in islice(walk(jaxpr), _MOST_EQUATIONS))
    takes_function = any(bodies_of(x) and x.primitive.name != "jit" for x in eqns)
    return not takes_function and owner_of(function_of(jaxpr)[1] or __file__) is Owner.JAX


def _form_of(jaxpr: Jaxpr) -> int:
    """Equal for programs that only a new function object sets apart.

    The numbers that a loop's body closes over are left out, since each new body may have others.
    """
    jaxpr = open_jaxpr(jaxpr)
    is_control_flow = len(jaxpr.eqns) == 1 and bool(bodies_of(jaxpr.eqns[0]))
    parts: list[Hashable] = []
    for *_, eqn in islice(walk(jaxpr), _MOST_EQUATIONS):
        parts += [eqn.primitive.name, *(str(x.aval) for x in eqn.outvars)]
        if not (is_control_flow or bodies_of(eqn)):
            numbers = (x.val for x in eqn.invars if hasattr(x, "val") and not x.aval.shape)
            parts += [re.sub(r"0x\w+", "", str(eqn.params)), *map(str, numbers)]
    return hash(tuple(parts))
