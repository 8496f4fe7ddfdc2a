"""Stages what `lower()` and `compile()` return."""

from typing import Any, TypeGuard

import jax

from .._jax import shims
from ..graph.tensors import tensor_of_value
from ..hooks import executables, fastpath
from ..hooks.origins import jit_invocation
from ..jaxpr.jit_options import options_of_jit
from ..pysource.functions import Invocation, name_of
from ..pysource.peeking import peek
from .staging import Leaf, Signature, Staged, signature_of

_STAGES = (jax.stages.Lowered, jax.stages.Compiled)


def stage_in(given: Any) -> Any | None:
    """A `Lowered` or a `Compiled`, also from inside the wrappers of Flax and Equinox."""
    if isinstance(given, jax.stages.Traced):
        return given.lower()
    held = (given, peek(given, "compiled"), peek(given, "lowered"))
    is_wrapper = type(given).__name__ in ("Lowered", "Compiled")
    return next((x for x in held[: 3 if is_wrapper else 1] if isinstance(x, _STAGES)), None)


def has_compiler_options(function: Any) -> TypeGuard[jax.stages.Wrapped]:
    return fastpath.is_decorated(function) and bool(shims.jit_info(function).compiler_options_kvs)


def stage_ahead_of_time(stage: Any) -> tuple[Staged, list[Any]]:
    """The staged function, and the shapes of its arguments.

    Neither stage keeps its jaxpr. JAX's cache has it only while the Python function lives, and
    after that the program is one opaque equation.
    """
    placements, infos = shims.input_shardings_of(stage), jax.tree.leaves(stage.args_info)
    source = executables.source_of(stage)
    if source and len(avals := source.params["jaxpr"].in_avals) == len(infos):
        shapes = [*map(_shape_on, avals, placements)]
        call = jit_invocation(source.function, source.jit_info, (), {})
        signature, _ = signature_of(call, *source.with_statics(*stage.in_tree.unflatten(shapes)))
        name, params = name_of(source.function), source.params
    else:
        shapes = [*map(_shape_on, infos, placements)]
        name, info = executables.name_of(stage), shims.debug_info_of(stage)
        names = info and info.arg_names
        paths = names if names and len(set(names)) == len(shapes) else None
        paths = paths or [f"args[{n}]" for n in range(len(shapes))]
        leaves = tuple(map(Leaf, paths, map(tensor_of_value, shapes)))
        signature = Signature(Invocation(None), stage.in_tree, leaves)
        results = [_shape_on(x, None) for x in jax.tree.leaves(stage.out_info)]
        jaxpr = executables.opaque_jaxpr(name, shapes, results, info)
        params = {"jaxpr": jaxpr, "donated_invars": [x.donated for x in infos]}
    options = options_of_jit(params, placements)
    return Staged(name, params["jaxpr"], signature, stage.out_tree, options=options), shapes


def _shape_on(like: Any, sharding: Any) -> Any:
    is_weak = getattr(like, "weak_type", False)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding, weak_type=is_weak)
