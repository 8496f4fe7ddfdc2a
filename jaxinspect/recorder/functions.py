"""Finds the function behind a call: jitted, compiled ahead of time, or a loop outside jit."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from .._jax import shims
from ..capture.call_log import CallLog
from ..capture.footprints import footprint, nbytes
from ..capture.kernels import Kernel, Kernels
from ..capture.scalars import Scalars
from ..hooks import executables, tape
from ..hooks.events import handles
from ..hooks.jit_caches import Compilation, compiled
from ..hooks.origins import Origin
from ..jaxpr import building, jaxprs
from ..model import Trace
from ..runtime.arrays import is_inexact
from .caches import Caches
from .entries import SMALL_BYTES, RecordedFunction, Series
from .identity import IdentityMap
from .traces import Traces
from .uncalled import Uncalled

LEAST_WEIGHT = 32 * 2**10
"""What a call counts for at least, which bounds their number too."""


class RecordedFunctions:
    def __init__(
        self,
        log: CallLog,
        kernels: Kernels,
        uncalled: Uncalled,
        traces: Traces,
        caches: Caches,
        look_up: Callable[..., None],
    ) -> None:
        """`look_up` reports a use of JAX's trace cache, as if JAX had made it."""
        self._log, self._kernels, self._traces, self._caches = log, kernels, traces, caches
        self._look_up, self._uncalled = look_up, uncalled
        self.series: dict[Hashable, Series] = defaultdict(Series)
        self._known: dict[Hashable, RecordedFunction] = {}
        self._compiled = IdentityMap[RecordedFunction | None]()
        self._donations = IdentityMap[Sequence[bool]]()
        self._loops = set[Trace]()

    @handles(compiled)
    def on_compiled(self, request: Compilation) -> None:
        if request.is_ahead_of_time:
            trace = self._caches.trace_of(request.params["jaxpr"])
            self._uncalled.add(request.executable, trace, request.params)

    def of_jit(self, params: dict[str, Any], trace: Trace | None = None) -> RecordedFunction | None:
        """The function that a `jit` equation calls. None if it is not the user's."""
        jaxpr = params["jaxpr"]
        if trace := trace or self._caches.trace_of(jaxpr):
            kernel = self._kernels.get(
                tape.JIT, params, (len(jaxpr.in_avals), len(jaxpr.out_avals))
            )
            key = kernel or trace
            return self._known.get(key) or self.add(key, trace, kernel, jaxpr)
        return None

    def of_compiled(
        self, compiled: Any, args: Any, kwargs: Any, flat: Any, results: Any
    ) -> RecordedFunction | None:
        """The function behind a `Compiled`. `flat` are the leaves of the arguments."""
        known = self._compiled.values
        if id(shims.executable_of(compiled)) not in known:
            self._compiled[shims.executable_of(compiled)] = self._new_compiled(
                compiled, args, kwargs, flat, results
            )
        return known[id(shims.executable_of(compiled))]

    def _new_compiled(
        self, compiled: Any, args: Any, kwargs: Any, flat: Any, results: Any
    ) -> RecordedFunction | None:
        source = executables.source_of(compiled)
        trace, params = self._uncalled.pop(shims.executable_of(compiled))
        if source and len(source.params["jaxpr"].in_avals) == len(flat):
            function = self._of_source(source, args, kwargs)
        elif params and len(params["jaxpr"].in_avals) == len(flat):
            function = self._with_own_kernel(trace, params)
        else:
            name, info = executables.name_of(compiled), shims.debug_info_of(compiled)
            function = self.of_executable(name, flat, results, info)
        kernel = function.kernel if function else None
        if kernel and kernel.is_held and not executables.has_effects(compiled):
            kernel.compiled, kernel.obstacle = compiled, None
        return function

    def _of_source(
        self, source: executables.JitSource, args: Any, kwargs: Any
    ) -> RecordedFunction | None:
        jaxpr = source.params["jaxpr"]
        if not self._caches.trace_of(jaxpr):  # It was traced before the recording.
            self._look_up(
                source.function, source.jit_info, *source.with_statics(args, kwargs), jaxpr
            )
        return self._with_own_kernel(self._caches.trace_of(jaxpr), source.params)

    def of_executable(
        self, name: str, args: Any, results: Any, info: Any = None
    ) -> RecordedFunction | None:
        """A function for an executable whose jaxpr is gone. Its graph is one equation."""
        jaxpr = executables.opaque_jaxpr(name, args, results, info)
        trace = self._traces.add_warm(Origin("jit", name, True, None), jaxpr).trace
        return self._with_own_kernel(trace, {"jaxpr": jaxpr, "name": name})

    def _with_own_kernel(
        self, trace: Trace | None, params: dict[str, Any]
    ) -> RecordedFunction | None:
        if trace is None:
            return None
        jaxpr = params["jaxpr"]
        kernel = self._kernels.add(tape.JIT, params, (len(jaxpr.in_avals), len(jaxpr.out_avals)))
        return self.add(kernel or trace, trace, kernel, jaxpr)

    def of_loop(
        self, kernel: Kernel, args: Sequence[Any], results: Sequence[Any]
    ) -> RecordedFunction | None:
        """A loop of the user's function outside jit, as a program of that one equation."""
        params = kernel.held_params() if kernel.is_held else None
        if params is None:
            return None
        types = tuple(map(jaxprs.aval_of, args))
        if known := self._known.get((kernel, types)):
            return known
        body = params.get("body_jaxpr") or params["jaxpr"]
        jaxpr = building.of_equation(kernel.primitive, types, params, results, kernel.source, body)
        trace = self._traces.add_loop(kernel.primitive.name, body, jaxpr, self._loops)
        if trace is None:
            return None
        self._loops.add(trace)
        function = self.add((kernel, types), trace, kernel, jaxpr)
        function.wrapped = {"jaxpr": jaxpr, "name": trace.name}
        return function

    def of_transformation(
        self, series: Series, trace: Trace, paths: Any, returned: Any
    ) -> RecordedFunction:
        types = tuple(map(jaxprs.aval_of, returned))
        key = series, tuple(paths), types, *trace.arguments.values()
        if key not in self._known:
            self._known[key] = RecordedFunction(series, trace, None, Scalars(types, self._log.put))
            self._known[key].paths = tuple(paths)
            series.functions.append(self._known[key])
        return self._known[key]

    def add(
        self, key: Hashable, trace: Trace, kernel: Kernel | None, jaxpr: Any
    ) -> RecordedFunction:
        series = self.series[self._traces.function_key(trace, jaxpr)]
        weight = max(sum(map(footprint, (*jaxpr.in_avals, *jaxpr.out_avals))), LEAST_WEIGHT)
        scalars = Scalars(jaxpr.out_avals, self._log.put, _scalars_of_devices(jaxpr))
        scalars.expect_donations(self._log.donated_types)
        sizes = [*map(nbytes, jaxpr.in_avals)], [*map(nbytes, jaxpr.out_avals)]
        function = RecordedFunction(series, trace, kernel, scalars, weight, sizes, sum(sizes[1]))
        function.small_integers = {
            n
            for n, aval in enumerate(jaxpr.in_avals)
            if sizes[0][n] <= SMALL_BYTES and not is_inexact(getattr(aval, "dtype", float))
        }
        self._known[key] = function
        series.functions.append(function)
        return function

    def calls_so_far(self, trace: Trace, jaxpr: Any) -> int:
        series = self.series.get(self._traces.function_key(trace, jaxpr))
        return series.count if series else 0

    def expect_donations(self) -> None:
        for function in [*self._known.values()]:
            if function.kernel:
                function.scalars.expect_donations(self._log.donated_types)
                function.is_plain, function.large = False, {}

    def donations_of(self, compiled: Any) -> Sequence[bool]:
        return self._donations.setdefault(
            shims.executable_of(compiled), lambda: executables.donations_of(compiled)
        )

    def clear(self) -> None:
        self._compiled.clear()
        self._donations.clear()
        self._uncalled.clear()
        self._known.clear()


def _scalars_of_devices(jaxpr: Any) -> set[int]:
    """The positions of the results that hold one float from each device, as under `pmap`."""
    inner, found = jaxprs.open_jaxpr(jaxpr), set()
    for eqn in (x for x in inner.eqns if x.primitive.name == "shard_map"):
        shards = jaxprs.open_jaxpr(eqn.params["jaxpr"]).outvars
        pairs = zip(eqn.outvars, shards, strict=True)
        found |= {id(x) for x, y in pairs if y.aval.shape == (1,) and is_inexact(y.aval.dtype)}
    if not found or jax.process_count() > 1:  # No process has all of them.
        return set()
    return {n for n, x in enumerate(inner.outvars) if id(x) in found}
