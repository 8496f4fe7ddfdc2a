"""Traces a function on example arguments, and checks later arguments against them."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import jax

from .._jax import Feature, UnsupportedJaxError
from ..graph.arguments import Arguments, describe_static, named_arguments
from ..graph.tensors import tensor_of_value
from ..hooks import fastpath, patches
from ..hooks.origins import jit_invocation
from ..jaxpr import jaxprs
from ..jaxpr.digests import note_constants
from ..jaxpr.jit_options import JitOptions, options_of_function
from ..model import Tensor
from ..pysource.functions import Invocation, name_of
from ..pysource.sites import at_user
from .seeds import Seed


@dataclass(frozen=True)
class Leaf:
    """One leaf of a call's arguments. It has a type if it is traced, and a value if it is not."""

    path: str
    type: Tensor | None
    value: Any = None

    def matches(self, other: "Leaf") -> bool:
        if self.type and other.type:
            return str(self.type) == str(other.type)
        is_equal = self.value is other.value or self.value == other.value
        return self.type == other.type and bool(is_equal)

    def __str__(self) -> str:
        return str(self.type) if self.type else describe_static(_Static.unbox(self.value))


@dataclass(frozen=True)
class Signature:
    """The arguments that a jaxpr was traced for."""

    call: Invocation
    """The function, and which of its arguments are static. It holds no arguments."""
    tree: Any
    leaves: tuple[Leaf, ...]
    classes: dict[str, frozenset[str]] = field(default_factory=dict)
    """As in `Arguments`."""

    @property
    def arguments(self) -> dict[str, Tensor]:
        return {leaf.path: leaf.type for leaf in self.leaves if leaf.type}

    @property
    def keywords(self) -> list[str]:
        return list(self.tree.children()[1].node_data()[1])

    def positional_leaves(self) -> list[tuple[str, list[int]]]:
        """Each positional argument's name, and its arrays' indices among the traced leaves."""
        trees = self.tree.children()[0].children()
        names = named_arguments(Invocation(self.call.function, tuple(trees)))
        leaves, indices = iter(self.leaves), itertools.count()
        return [
            (
                name,
                [next(indices) for leaf in itertools.islice(leaves, tree.num_leaves) if leaf.type],
            )
            for name, tree, _ in names
        ]

    def rebuild(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, with `arrays` as the traced leaves."""
        given = iter(arrays)
        args, kwargs = self.tree.unflatten(
            [next(given) if x.type else x.value for x in self.leaves]
        )
        unbox = _Static.unbox
        return tuple(map(unbox, args)), {name: unbox(value) for name, value in kwargs.items()}

    def users_arguments(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments as the user passed them, before a library's wrapper repacked them."""
        return self.rebuild(arrays)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The traced leaves of arguments that fit. Otherwise, an error says what does not."""
        given, arrays = signature_of(self.call, args, kwargs)
        name = name_of(self.call.function)

        def refuse(problem: str) -> TypeError:
            remedy = "Pass arguments like those, or call jaxinspect.inspect again."
            return TypeError(f"{at_user()}{problem}. {remedy}")

        if given.tree != self.tree:
            odd = {x.path for x in given.leaves} ^ {x.path for x in self.leaves}
            detail = f": `{min(odd)}` is in only one of them" if odd else ""
            raise refuse(f"{name} was traced with arguments of another structure{detail}")
        for was, now in zip(self.leaves, given.leaves, strict=True):
            if not was.matches(now):
                raise refuse(f"`{now.path}` is {now}, but {name} was traced with {was}")
        return arrays


@dataclass(frozen=True)
class Staged:
    """A function as a closed jaxpr, with what it takes and returns."""

    name: str
    jaxpr: Any
    signature: Signature
    out_tree: Any
    seed: Seed | None = None
    wrt: tuple[int, ...] | None = None
    """For a derivative, the inputs that it is taken with respect to."""

    saved: frozenset[Any] | None = None
    """For an adjoint, the variables that JAX itself kept for the backward pass."""
    options: JitOptions = field(default_factory=JitOptions)
    with_updates: Any = None
    """If it updates a model in place, the jaxpr that returns the new arrays after its results."""

    @property
    def input_paths(self) -> list[str]:
        return [*self.signature.arguments, *(self.seed.paths if self.seed else ())]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        seeds = self.seed.flatten(kwargs.pop(self.seed.name, None)) if self.seed else []
        arrays = self.signature.flatten(args, kwargs)
        for path, array in zip(self.signature.arguments, arrays, strict=True):
            if isinstance(array, jax.ShapeDtypeStruct):
                raise TypeError(
                    f"{at_user()}`{path}` is only a shape. Pass an array to run {self.name}."
                )
        return self.out_tree.unflatten(jaxprs.evaluate(self.jaxpr, arrays + seeds))


@dataclass(frozen=True)
class _Static:
    """Keeps a static argument in one piece while the others are flattened."""

    value: Any

    @staticmethod
    def unbox(argument: Any) -> Any:
        return argument.value if isinstance(argument, _Static) else argument


def stage(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Staged:
    is_jitted = fastpath.is_decorated(function)
    call = (
        jit_invocation(function, fastpath.parts_of(function)[1], (), {})
        if is_jitted
        else Invocation(function)
    )
    signature, arrays = signature_of(call, args, kwargs)

    has_updates = False

    def flat_function(*tracers: Any) -> Any:
        nonlocal has_updates
        traced_args, traced_kwargs = signature.rebuild(tracers)
        result = function(*traced_args, **traced_kwargs)
        updates = _updates_in((traced_args, traced_kwargs), tracers)
        return (result, updates) if (has_updates := bool(updates)) else result

    with ExitStack() as undo:
        with suppress(UnsupportedJaxError):  # Without tags, the pairs of a gradient are inferred.
            patches.install(Feature.GRADIENTS, undo)
        jaxpr, shapes = jax.make_jaxpr(flat_function, return_shape=True)(*arrays)
    note_constants(jaxprs.open_jaxpr(jaxpr).constvars, jaxpr.consts)
    whole, shapes = None, shapes[0] if has_updates else shapes
    if has_updates:
        whole, jaxpr = _split_results(jaxpr, len(jax.tree.leaves(shapes)))
    options, tree = options_of_function(jaxpr, arrays), jax.tree.structure(shapes)
    return Staged(name_of(function), jaxpr, signature, tree, options=options, with_updates=whole)


def _updates_in(arguments: Any, given: Sequence[Any]) -> list[Any]:
    """The new arrays in objects such as NNX modules. A changed dict or list is only scratch."""
    nodes = jax.tree.leaves(arguments, lambda x: type(x) not in (tuple, list, dict))
    leaves = jax.tree.leaves([x for x in nodes if not isinstance(x, jax.core.Tracer)])
    old = set(map(id, given))
    return [x for x in leaves if isinstance(x, jax.core.Tracer) and id(x) not in old]


def _split_results(jaxpr: Any, count: int) -> tuple[Any, Any]:
    """A jaxpr of `(result, updates)`, and one of the result alone. Both name it as returned."""
    inner: Any = jaxprs.open_jaxpr(jaxpr)
    paths = [x.replace("result[0]", "result", 1) for x in inner.debug_info.result_paths[:count]]
    paths += [f"updated[{n}]" for n in range(len(inner.outvars) - count)]

    def first(count: int) -> Any:
        info = inner.debug_info._replace(result_paths=tuple(paths[:count]))
        return jaxprs.replace_jaxpr(jaxpr, outvars=inner.outvars[:count], debug_info=info)

    return first(len(paths)), first(count)


def signature_of(
    call: Invocation, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Signature, list[Any]]:
    named = list(
        named_arguments(
            Invocation(call.function, args, kwargs, call.static_numbers, call.static_names)
        )
    )
    boxed = [_Static(value) if is_static else value for _, value, is_static in named]
    arguments = Arguments(Invocation(None))
    leaves, arrays = [], []
    for (name, _, _), argument in zip(named, boxed, strict=True):
        for path, value in arguments.add(name, argument):
            tensor = None if isinstance(value, _Static) else tensor_of_value(value)
            # Functions are leaves of many models, such as an Equinox layer's activation.
            if tensor is None and not (isinstance(value, _Static) or callable(value)):
                raise TypeError(
                    f"{at_user()}`{path}` is {describe_static(value)[:80]}, of type "
                    f"{type(value).__name__}, which JAX cannot trace. Pass an array or a number, "
                    f"or bind it first: functools.partial({name_of(call.function)}, {name}=...)."
                )
            leaves.append(Leaf(path, tensor, None if tensor else value))
            arrays += [value] if tensor else []
    tree = jax.tree.structure(
        (tuple(boxed[: len(args)]), dict(zip(sorted(kwargs), boxed[len(args) :], strict=True)))
    )
    return Signature(call, tree, tuple(leaves), arguments.classes), arrays
