"""Hooks on donations and mutations, on `device_put`, and on calls of ahead-of-time executables."""

import gc
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import jax
from jax.api_util import shaped_abstractify

from .._jax import core, frames, pjit, shims
from ..jaxpr.building import closed_over, with_debug_info
from ..jaxpr.jaxprs import Jaxpr, Var, consts_of, new_equation, open_jaxpr
from ..pysource.frames import is_jax, locals_of
from ..runtime.arrays import is_ref
from . import jit_caches, tape
from .calls import flatten
from .events import event
from .origins import Origin

OPAQUE = core.Primitive("compiled_executable")
"""Stands for an executable whose jaxpr JAX no longer has."""
OPAQUE.multiple_results = True
ARGUMENTS = core.Primitive("arguments")
"""Stands for the start of a transformation outside jit, which takes its arguments."""
TRANSFER = core.Primitive("transfer")
"""Stands for `jax.device_put` of a JAX array, to the `sharding` among its parameters."""
MUTATION = core.Primitive("mutation")
"""Stands for a call of its `jaxpr` on the contents of mutable arrays, and gives the new ones."""


@event
def will_donate(args: Sequence[Any], flags: Sequence[bool], /) -> None:
    """A jitted call that Python serves is about to delete the flagged arguments."""


@event
def will_mutate(args: Sequence[Any], jaxpr: Jaxpr, /) -> None:
    """A jitted call is about to use mutable arrays: its arguments, or constants of `jaxpr`.

    JAX serves all such calls from Python, and a read or a write outside jit is one too.
    """


@event
def mutated(args: Sequence[Any], jaxpr: Jaxpr, results: Sequence[Any], /) -> None:
    """That call has returned."""


@event
def will_call_compiled(compiled: Any, args: Any, kwargs: Any, /) -> None:
    """The program is about to call what `lower().compile()` returned."""


@event
def called_compiled(compiled: Any, args: Any, kwargs: Any, result: Any, /) -> None:
    """That call has returned."""


@event
def transferred(sources: Sequence[Any], results: Sequence[Any], /) -> None:
    """`jax.device_put` has returned."""


@dataclass
class QjitUse:
    """One request for a Catalyst program. It holds the arguments, so it must not outlive that."""

    origin: Origin
    program: Any
    jaxpr: Any
    """None where Catalyst has kept only that of a later capture."""
    compile_seconds: float | None
    """None for a hit."""


@event
def qjit_used(use: QjitUse, /) -> None:
    """Catalyst has compiled a program, or found it in its cache."""


class _DonationState(threading.local):
    stays_in_python = False


_thread = _DonationState()
_mutations = [0]
_searched = weakref.WeakValueDictionary[int, Any]()
_detached = weakref.WeakSet[Any]()
"""Donating jits whose C++ cache `jax.clear_caches` has made their own."""


class JitSource(NamedTuple):
    """The jitted function behind an executable."""

    function: Any
    jit_info: Any
    static_values: Sequence[Any]
    static_names: Sequence[str]
    params: dict[str, Any]

    def with_statics(self, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that the function itself would take. An executable takes no static ones."""
        count = len(self.static_values) - len(self.static_names)
        total, whole = len(args) + count, list(args)
        numbers = sorted({x % total for x in self.jit_info.static_argnums if -total <= x < total})
        for number, value in zip(numbers, self.static_values[:count], strict=False):
            whole.insert(number, value)
        named = zip(self.static_names, self.static_values[count:], strict=True)
        return tuple(whole), kwargs | dict(named)


def stay_in_python() -> None:
    """Have Python serve the next call of the running function too, so `will_donate` comes."""
    _thread.stays_in_python = True


def mutation_count() -> int:
    """How many jitted calls of any thread, recorded or not, have used mutable arrays."""
    return _mutations[0]


def leave_fast_path(jitted: Any) -> None:
    """Have Python serve its next call. JAX still has the jaxpr and the executable."""
    shims.clear_jit_cache(jitted)


def wrap_call_impl(original: Any) -> Any:
    """A jitted function that is called on plain arrays comes here without passing any trace."""

    def call(*args: Any, **params: Any) -> Any:
        jaxpr = params["jaxpr"]
        if mutates := jaxpr.effects and any(map(is_ref, (*args, *consts_of(jaxpr)))):
            will_mutate.emit(args, jaxpr)
            _mutations[0] += 1
        _thread.stays_in_python = False
        if any(params["donated_invars"]):
            will_donate.emit(args, params["donated_invars"])
        result = original(*args, **params)
        if mutates:
            mutated.emit(args, jaxpr, result[0])
        tape.note(tape.JIT, args, params, result[0])
        return result

    return call


def running_in(frame: FrameType) -> tuple[str, Sequence[Any], Sequence[Any]] | None:
    """The name, arguments and result shardings of the call that `wrap_call_impl` runs there."""
    if frame.f_code not in wrap_call_impl.__code__.co_consts:
        return None
    variables = locals_of(frame)
    return variables["params"]["name"], variables["args"], variables["params"]["out_shardings"]


def wrap_need_to_rebuild(original: Any) -> Any:
    """JAX's own way to keep a call out of the C++ cache, made for profile-guided compilation."""
    return lambda profiler: _thread.stays_in_python or original(profiler)


def expose_first_donations() -> None:
    """Take each donating function off the fast path, if JAX can serve it again without tracing.

    The C++ dispatcher reports a call only after it has deleted the donated arguments.
    """
    if not pjit._cpp_pjit_cache_explicit_attributes.size():
        return
    keys = {
        (id(f), id(x)): (f, x)
        for f, x, *_ in _trace_cache_keys()
        if x.donate_argnums or x.donate_argnames
    }
    donors = {function for function, _ in keys}
    # Jitting a function again gives the same C++ cache, unless `jax.clear_caches` has split them.
    twins = [pjit._cpp_pjit(function, info) for function, info in keys.values()]
    emptied = [shims.jit_function(x) for x in twins if not shims.jit_cache_size(x)]
    if unsearched := {id(x): x for x in emptied if id(x) not in _searched}:
        _searched.update(unsearched)
        jits = (x for x in gc.get_objects() if type(x) is type(twins[0]))
        _detached.update(x for x in jits if id(vars(x).get(shims.JIT_FUNCTION)) in donors)
    for jitted in (*twins, *(x for x in _detached if id(shims.jit_function(x)) in donors)):
        leave_fast_path(jitted)


def _trace_cache_keys() -> Iterator[tuple[Any, ...]]:
    for reference, _, rest, _ in jit_caches.all_keys():
        if (function := reference()) is not None:
            yield function, *rest


def source_of(compiled: Any) -> JitSource | None:
    """Find the function of a `Lowered` or a `Compiled` in JAX's trace cache, by its debug info."""
    if (wanted := shims.debug_info_of(compiled)) is None:
        return None
    for key in _trace_cache_keys():
        function, info, signature = key[:3]
        if info.fun_sourceinfo != wanted.func_src_info:
            continue
        found = pjit._infer_params_cached(*key).pjit_params
        if found and open_jaxpr(found.params["jaxpr"]).debug_info is wanted:
            names = signature.static_arg_names
            return JitSource(function, info, signature.static_args, names, found.params)
    return None


def name_of(compiled: Any) -> str:
    info = shims.debug_info_of(compiled)
    return str(info.func_name) if info else "a compiled executable"


def opaque_jaxpr(name: str, args: Sequence[Any], results: Sequence[Any], info: Any) -> Jaxpr:
    """One equation with an executable's types."""
    ins, outs = ([Var(shaped_abstractify(x)) for x in xs] for xs in (args, results))
    eqn = new_equation(ins, outs, OPAQUE, {}, set(), tape.current_source())
    closed = closed_over(name, ins, [eqn], outs)
    own = open_jaxpr(closed).debug_info._replace(func_src_info=name)
    return with_debug_info(closed, info or own)


def is_opaque(jaxpr: Jaxpr) -> bool:
    """Whether `opaque_jaxpr` made it."""
    return any(eqn.primitive is OPAQUE for eqn in open_jaxpr(jaxpr).eqns[:1])


def has_effects(compiled: Any) -> bool:
    call = shims.executable_of(compiled).unsafe_call
    effects = call.has_host_callbacks, call.ordered_effects, call.has_unordered_effects
    return any(effects) or call.mut is not None


def donations_of(compiled: Any) -> tuple[bool, ...]:
    return tuple(x.donated for x in jax.tree.leaves(compiled.args_info))


def call_flat(compiled: Any, arrays: Sequence[Any]) -> list[Any]:
    args, kwargs = compiled.in_tree.unflatten(arrays)
    return list(flatten(compiled(*args, **kwargs))[0])


def wrap_compiled_call(original: Any) -> Any:
    def call_compiled(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_jax(sys._getframe(1)):  # JAX's own call, or ours for a subcall.
            return original(compiled, *args, **kwargs)
        will_call_compiled.emit(compiled, args, kwargs)
        result = original(compiled, *args, **kwargs)
        called_compiled.emit(compiled, args, kwargs, result)
        return result

    return call_compiled


def wrap_device_put(original: Any) -> Any:
    def device_put(*sources: Any, **params: Any) -> Any:
        results = original(*sources, **params)
        # JAX also puts the arguments of each callback on the CPU, which no later call takes.
        is_for_callback = sys._getframe(2).f_code.co_name in frames.CALLBACK_IMPLS
        if not (tape.thread.is_inside or is_for_callback):
            transferred.emit(sources, results)
        return results

    return device_put
