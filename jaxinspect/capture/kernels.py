"""What an operation runs, without its arrays: an executable, or a primitive with its parameters."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..hooks import fastpath
from ..jaxpr import host_callbacks, jaxprs, side_effects
from ..jaxpr.bodies import bodies_in, bodies_of, map_bodies
from ..jaxpr.jaxprs import Equation, Jaxpr
from ..jaxpr.rewriter import with_constants
from ..model.primitives import CALLS
from ..runtime import arrays
from ..runtime.settings import JaxContext
from .footprints import EQUATION_BYTES, Holdings, jaxpr_footprint, without_heavy_callbacks
from .snapshots import Snapshot
from .store import Blob, Store

_KERNEL_BYTES = 1024
_LEAVING = {*host_callbacks.JAX_CALLBACKS, "accelerate", "compiled_executable"}
"""The primitives that leave the jaxpr, even if they declare no effect."""
Params = dict[str, Any]


@dataclass(eq=False, slots=True)
class Kernel:
    """A primitive with its parameters: all that the log needs to run an operation again."""

    number: int
    primitive: Any
    argument_count: int
    result_count: int
    context: JaxContext
    source: Any
    """For an operation outside jit, where it was written."""
    held_params: Callable[[], Params | None] = lambda: None
    """None once the user has dropped a function that was too large to keep alive."""
    is_held: bool = False
    """Whether it keeps its jaxprs alive as they are."""
    donated: Sequence[int] = ()
    obstacle: str | None = None
    """Why it cannot be run again, if it cannot."""
    callbacks: dict[int, int | None] = field(default_factory=dict)
    """By token, how often one run calls each callback that returns arrays. None where it varies."""
    has_callbacks: bool = False
    is_shared: bool = False
    """Whether it has run on the devices of several processes."""
    compiled: Any = None
    """What `lower().compile()` returned."""
    constants: dict[int, tuple[weakref.ref[Any], Snapshot]] = field(default_factory=dict)
    """By `id`, the NumPy arrays that it captures, and what they held when it first ran."""

    @property
    def is_plain(self) -> bool:
        """Whether its runs need nothing but a line in the log."""
        return self.is_held and not (self.has_callbacks or self.obstacle or self.is_shared)

    def jitted_jaxpr(self) -> Jaxpr | None:
        """None if it is no `jit`, or its jaxpr is gone."""
        return (self.held_params() or {}).get("jaxpr") if self.primitive.name == "jit" else None

    @property
    def signature(self) -> object:
        """What stays equal when one operation gets a new kernel, as when it is traced again."""
        params = self.held_params()
        if params is None:
            return self
        return self.primitive, map_bodies(params, _types_of)


class Kernels:
    """Interns kernels, one for all equal operations. Past the budget, constants are stored."""

    def __init__(self, budget: int, save: Callable[[Any], Snapshot | None], store: Store) -> None:
        """Equations borrow from `store`, since without them no step of a model has a replay."""
        self.all: dict[int, Kernel] = {}
        self._numbers = itertools.count()
        self._room, self._save, self._store = budget, save, store
        self._for_functions = budget // 8
        """Operations outside jit leave so much, since a function with no kernel goes unchecked."""
        self._loans: list[Blob] = []
        self.recall_loan: Callable[[], bool] = lambda: False
        """Has a lesser borrower give its memory back, if there is one."""
        self._by_key: dict[Hashable, tuple[Kernel, list[weakref.ref[Any]]]] = {}
        self._plain: set[Any] = set()
        """The primitives that hold no jaxpr."""
        self._context: tuple[Any, JaxContext] | None = None
        self._contexts: dict[Any, JaxContext] = {}

    def get(
        self, primitive: Any, params: Params, counts: tuple[int, int], source: Any = None
    ) -> Kernel | None:
        """The kernel with `counts` arguments and results. None for one that is not logged."""
        if primitive.name in (*host_callbacks.JAX_CALLBACKS, "accelerate"):
            return None
        identities = (params if primitive in self._plain else map_bodies(params, id)).values()
        key = primitive, counts, self.context(), source and source.traceback, *identities
        try:
            kernel, bodies = self._by_key.get(key, (None, []))
        except TypeError:  # A parameter that cannot be hashed.
            return self.add(primitive, params, counts, source)
        if kernel and all(body() is not None for body in bodies):  # Else the `id` is a new one's.
            return kernel
        if kernel := self.add(primitive, params, counts, source):
            self._by_key[key] = kernel, [weakref.ref(x) for _, x in bodies_in(params)]
            self._plain.update(() if self._by_key[key][1] else [primitive])
        return kernel

    def add(
        self, primitive: Any, params: Params, counts: tuple[int, int], source: Any = None
    ) -> Kernel | None:
        if self._room < _KERNEL_BYTES + (0 if source is None else self._for_functions):
            return None
        self._room -= _KERNEL_BYTES
        kernel = Kernel(next(self._numbers), primitive, *counts, self.context(), source)
        kernel.donated = [n for n, x in enumerate(params.get("donated_invars", ())) if x]
        weight = equations = 0
        for _, body in bodies_in(params):
            held = Holdings.of(body)
            weight, equations = weight + held.footprint(), equations + len(held.eqns)
            if any(x.effects or x.primitive.name in _LEAVING for x in held.eqns):
                _note_effects(kernel, body, _repeats(primitive.name, params, 1), _takes_refs(body))
            for array in held.constants:
                self._note_constant(kernel, array)
        if self._reserve(weight, equations):
            kernel.held_params, kernel.is_held = lambda: params, True
        else:
            bare = self.bare(params)
            weight = sum(jaxpr_footprint(body) for _, body in bodies_in(bare))
            fits = self._reserve(weight, equations)
            kernel.held_params = WeakParams(params, bare if fits else None)
        self.all[kernel.number] = kernel
        return kernel

    def _reserve(self, weight: int, equations: int) -> bool:
        most = self._room // 2  # The other half stays for the operations that are yet to come.
        loan = equations * EQUATION_BYTES
        if weight - loan <= most < weight and self._borrow(loan):
            weight -= loan
        if fits := weight <= most:
            self._room -= weight
        return fits

    def _borrow(self, nbytes: int) -> bool:
        while not (loan := self._store.lend(nbytes)):
            if not self.recall_loan():
                return False
        self._loans.append(loan)
        return True

    def _note_constant(self, kernel: Kernel, array: Any) -> None:
        if isinstance(array, np.ndarray) and (snapshot := self._save(array)):
            self._room -= snapshot.nbytes if snapshot.is_inline else 0
            kernel.constants[id(array)] = weakref.ref(array), snapshot

    def bare(self, params: Params) -> Params:
        """A copy whose constants are in the store, and whose callbacks keep little alive."""
        return map_bodies(
            params, lambda x: without_heavy_callbacks(with_constants(x, self._stored))
        )

    def _stored(self, array: Any) -> Any:
        plain = getattr(array, "val", array)  # JAX 0.8 wraps a NumPy array.
        is_array = isinstance(plain, np.ndarray) or arrays.is_device_array(plain)
        return (is_array and self._save(plain)) or array

    def context(self) -> JaxContext:
        key = fastpath.context()
        if self._context is None or self._context[0] != key:
            if key not in self._contexts:
                self._contexts[key] = JaxContext()
            self._context = key, self._contexts[key]
        return self._context[1]

    def clear(self) -> None:
        self._by_key.clear()
        self._contexts.clear()


def _types_of(jaxpr: Jaxpr) -> list[Any]:
    opened = jaxprs.open_jaxpr(jaxpr)
    return [x.aval for x in (*opened.invars, *opened.outvars)]


def with_original_constants(jaxpr: Jaxpr, kernel: Kernel) -> Jaxpr:
    """The jaxpr, with the former contents of captured NumPy arrays that have been changed since."""

    def former(array: Any) -> Any:
        ref, copy = kernel.constants.get(id(array), (None, None))
        is_changed = ref and copy and ref() is array and not copy.matches(array, is_thorough=False)
        return copy.load() if copy and is_changed else array

    return with_constants(jaxpr, former) if kernel.constants else jaxpr


class _WeakJaxpr(weakref.ref[Any]):
    """A weakly held jaxpr, as opposed to a parameter that was a weak reference already."""


class WeakParams:
    """Gives the user's own jaxprs while they live, and then ones with the saved constants."""

    def __init__(self, params: Params, bare: Params | None) -> None:
        self._weak, self._bare = map_bodies(params, _WeakJaxpr), bare

    def __call__(self) -> Params | None:
        try:
            return {name: _strong(value) for name, value in self._weak.items()}
        except ReferenceError:
            if self._bare is None:
                return None
        params = map_bodies(self._bare, lambda x: with_constants(x, _loaded))
        self._weak = map_bodies(params, _WeakJaxpr)
        return params


def _strong(value: Any) -> Any:
    if isinstance(value, tuple) and any(type(x) is _WeakJaxpr for x in value):
        return getattr(value, "_make", tuple)(map(_strong, value))
    if type(value) is _WeakJaxpr and (value := value()) is None:
        raise ReferenceError
    return value


def _loaded(constant: Any) -> Any:
    return constant.load() if isinstance(constant, Snapshot) else constant


def _takes_refs(closed: Jaxpr) -> bool:
    jaxpr = jaxprs.open_jaxpr(closed)
    return any(arrays.is_ref_type(x.aval) for x in (*jaxpr.invars, *jaxpr.constvars))


def _note_effects(kernel: Kernel, jaxpr: Jaxpr, repeats: int | None, takes_refs: bool) -> None:
    for eqn in jaxprs.open_jaxpr(jaxpr).eqns:
        name = eqn.primitive.name
        if name in host_callbacks.JAX_CALLBACKS:
            _note_callback(kernel, eqn, repeats)
        elif (bodies := bodies_of(eqn)) and name not in ("pallas_call", "accelerate"):
            for _, body in bodies:
                _note_effects(kernel, body, _repeats(name, eqn.params, repeats), takes_refs)
        elif eqn.effects or name in _LEAVING:
            cause = side_effects.obstacle_of(eqn)
            if takes_refs or cause != side_effects.REFERENCE:  # Its own are made anew by each run.
                kernel.obstacle = kernel.obstacle or cause


def _note_callback(kernel: Kernel, eqn: Equation, repeats: int | None) -> None:
    kernel.has_callbacks = True
    if eqn.outvars:
        token = host_callbacks.token_id(eqn.primitive.name, eqn.params)
        before = kernel.callbacks.get(token, 0)
        kernel.callbacks[token] = None if before is None or repeats is None else before + repeats


def _repeats(primitive: str, params: dict[str, Any], outer: int | None) -> int | None:
    """How often an equation's body runs if the equation runs `outer` times. None if that varies."""
    if outer is not None and primitive == "scan":
        return outer * int(params["length"])
    return outer if primitive in CALLS else None
