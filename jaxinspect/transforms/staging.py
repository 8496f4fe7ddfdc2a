"""Traces a function on example arguments, and checks later arguments against them."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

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
from .results import as_it_runs, drops_work, updates_in, with_first_results
from .seeds import Seed

Settings = Literal["none", "of layers", "all"]
"""Which Python numbers and strings among the leaves are static. For `eqx.filter_jit`, all are."""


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
    settings: Settings = field(default="none", kw_only=True)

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

    def trees_of_arrays(self) -> tuple[Any, ...]:
        """The positional arguments, with 0 for each traced leaf and None for the others."""
        args: tuple[Any, ...] = self.tree.unflatten([0 if x.type else None for x in self.leaves])[0]
        return args

    def users_arguments(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments as the user passed them, before a library's wrapper repacked them."""
        return self.rebuild(arrays)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The traced leaves of arguments that fit. Otherwise, an error says what does not."""
        given, arrays = signature_of(self.call, args, kwargs, self.settings)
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
class Returned:
    """The structure of a result, which may hold a model with its functions and settings."""

    tree: Any
    static: tuple[Any, ...]
    """Its leaves, with None for each array."""

    def tree_of_arrays(self) -> Any:
        return jax.tree.structure(
            self.tree.unflatten([0 if x is None else None for x in self.static])
        )

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        return self.tree.unflatten([next(given) if x is None else x for x in self.static])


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
    returned: Returned | None = None
    """What `out_tree` leaves out, where the user's function was traced here."""
    in_full: "Staged | None" = None
    """What to compile, if a call computes more than it returns. Its nodes have the same ids."""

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
        results = jaxprs.evaluate(self.jaxpr, arrays + seeds)
        return self.returned.rebuild(results) if self.returned else self.out_tree.unflatten(results)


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
    settings = _settings_of(function)
    signature, arrays = signature_of(call, args, kwargs, settings)
    paths: list[str] = []
    returned = None

    def flat_function(*tracers: Any) -> list[Any]:
        nonlocal returned
        traced_args, traced_kwargs = signature.rebuild(tracers)
        returned, results = _returned(function(*traced_args, **traced_kwargs), settings)
        results += updates_in(replace(call, args=traced_args, kwargs=traced_kwargs), tracers)
        paths[:] = (path for path, _ in results)
        return [array for _, array in results]

    with ExitStack() as undo:
        with suppress(UnsupportedJaxError):  # Without tags, the pairs of a gradient are inferred.
            patches.install(Feature.GRADIENTS, undo)
        traced = jax.make_jaxpr(flat_function)(*arrays)
    note_constants(jaxprs.open_jaxpr(traced).constvars, traced.consts)
    assert returned
    tree = returned.tree_of_arrays()
    jaxpr = with_first_results(traced, paths[: tree.num_leaves])
    options = options_of_function(jaxpr, arrays)
    staged = Staged(name_of(function), jaxpr, signature, tree, options=options, returned=returned)
    if len(paths) == tree.num_leaves and not drops_work(jaxpr):
        return staged
    whole = as_it_runs(with_first_results(traced, paths))
    options = options_of_function(whole, arrays)
    return replace(staged, in_full=replace(staged, jaxpr=whole, options=options))


def _returned(result: Any, settings: Settings) -> tuple[Returned, list[tuple[str, Any]]]:
    """A result's static part, and its arrays with their paths."""
    arguments = Arguments(Invocation(None))
    leaves = [
        (path, x, _is_static(arguments, path, x, settings))
        for path, x in arguments.add("result", result)
    ]
    static = tuple(x if is_static else None for _, x, is_static in leaves)
    arrays = [(path, x) for path, x, is_static in leaves if not is_static]
    return Returned(jax.tree.structure(result), static), arrays


def _settings_of(function: Any) -> Settings:
    while isinstance(function, partial):
        function = function.func
    if fastpath.is_decorated(function):
        return "none"
    kind = type(function)
    is_filtered = _is_from_equinox(kind) and kind.__name__ == "_JitWrapper"
    return "all" if is_filtered else "of layers"


def _is_static(arguments: Arguments, path: str, value: Any, settings: Settings) -> bool:
    """Functions and settings are leaves of many models, as an Equinox layer's activation is."""
    if type(value) not in (bool, int, float, complex, str):
        is_array = tensor_of_value(value) is not None
        return not is_array and (isinstance(value, _Static) or callable(value) or settings == "all")
    layer = arguments.layer_types.get(path.rpartition(".")[0])
    if settings != "of layers" or layer is None or path in arguments.structure:
        return settings == "all"
    # A number in a layer of the user's may be a parameter. In `eqx.nn.Dropout` it is a setting.
    return isinstance(value, bool | str) or _is_from_equinox(layer)


def _is_from_equinox(kind: type) -> bool:
    return kind.__module__.startswith("equinox.")


def signature_of(
    call: Invocation, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings = "none"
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
            is_static = _is_static(arguments, path, value, settings)
            tensor = None if is_static else tensor_of_value(value)
            if tensor is None and not is_static:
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
    return Signature(call, tree, tuple(leaves), arguments.classes, settings=settings), arrays
