"""Builds the key of a trace, and remembers earlier keys to compare it with."""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from ..graph.arguments import Arguments, describe_static, named_arguments
from ..graph.tensors import as_traced
from ..hooks import jit_caches
from ..hooks.origins import Origin
from ..model import CacheEntry, Key, Tensor
from ..pysource.functions import Invocation, layers_of
from ..pysource.peeking import peek
from .identity import IdentityMap
from .misses import Lookup, explain

_COMPARED = 32


class Keys:
    def __init__(self) -> None:
        self._in_jax = jit_caches.EarlierKeys()
        self._serials = IdentityMap[int]()
        self._count = itertools.count()
        self._earlier: dict[Hashable, deque[Lookup]] = defaultdict(lambda: deque(maxlen=_COMPARED))

    def lookup(
        self, origin: Origin, arguments: Arguments | None, types: dict[str, Tensor]
    ) -> Lookup:
        """`types` are the traced arguments as the cache sees them: without their devices."""
        static = arguments.static if arguments else {}
        key = Key(
            types,
            {path: describe_static(value) for path, value in static.items()},
            arguments.structure if arguments else {},
            _describe_options(jit_caches.options_in_force()),
        )
        layers = layers_of(origin.function)
        if origin.call and origin.call.function is not origin.function:
            # `pmap` makes a function of its own for each static value and each pytree structure.
            is_pmap = origin.jit_call and not origin.is_wrapped
            layers = [*([] if is_pmap else layers), *layers_of(origin.call.function)]
        # Outside jit, the object that JAX is handed is a wrapper of its own making.
        identities = (layers[0], layers[-1]) if origin.jit_call else (layers[-1],)
        family = tuple(_code_identity(layer) for layer in layers)
        if not origin.is_users:  # A library makes one for each model, which the user cannot help.
            family += (self.serial(layers[0]),)
        hashed = static | (arguments.metadata if arguments else {})
        hashes = {path: _hash(value) for path, value in hashed.items()}
        lookup = Lookup(key, family, tuple(map(self.serial, identities)), hashes)
        if origin.call and origin.jit_call and len(origin.jit_call.args) == len(origin.call.args):
            names = (name for name, *_ in named_arguments(origin.call))
            lookup.by_keyword = {name: name in origin.jit_call.kwargs for name in names}
        return lookup

    def serial(self, function: Any) -> int:
        return self._serials.setdefault(function, self._count.__next__)

    def file(self, lookup: Lookup, entry: CacheEntry, origin: Origin | None = None) -> None:
        """Remember the key of a new entry, and give the entry its reason for missing."""
        lookup.entry = entry
        earlier = self._earlier[entry.cache, lookup.family]
        if not entry.warm:
            candidates = list(earlier)
            if (
                origin
                and origin.kind == "jit"  # A miss of `make_jaxpr` or `eval_shape` compiles nothing.
                and origin.jit_call
                and origin.call is origin.jit_call  # A library shares one jit among many functions.
                and not any(x.function == lookup.function for x in candidates)
            ):
                candidates += _before_recording(lookup, origin.jit_call, self._in_jax)
            if found := explain(lookup, candidates):
                found.write_to(entry)
        earlier.append(lookup)

    def clear(self) -> None:
        self._serials.clear()


def _code_identity(layer: Any) -> Hashable:
    code = peek(layer, "__code__")
    return type(layer).__name__ if code is None else (code.co_filename, code.co_firstlineno, code)


def _hash(value: Any) -> int | None:
    try:
        return hash(value)
    except TypeError:
        return None


def _describe_options(options: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in options.items()}


def _before_recording(
    now: Lookup, call: Invocation, keys: jit_caches.EarlierKeys
) -> Iterator[Lookup]:
    """The keys that JAX's own cache holds for this function, with the paths of `now`."""
    signature, _ = jit_caches.parse_arguments(
        call.args, call.kwargs, call.static_numbers, call.static_names
    )
    static_paths = [path for path, _, is_static in named_arguments(call) if is_static]
    for cached in keys.of(call.function)[-_COMPARED:]:
        key = replace(now.key, config=_describe_options(cached.options))
        is_alike = cached.treedefs == list(signature.dynamic_arg_treedefs)
        if is_alike and len(cached.static_values) == len(static_paths):
            types = dict(zip(now.key.arguments, map(as_traced, cached.avals), strict=False))
            static = dict(
                zip(static_paths, map(describe_static, cached.static_values), strict=True)
            )
            key = replace(key, arguments=types, static=key.static | static)
        else:
            other = _other_structure(cached, signature, call)
            same = {path: x for path, x in key.arguments.items() if path not in other}
            key = replace(key, arguments=same, structure=key.structure | other)
        if key != now.key:  # JAX makes room for the present key before it traces.
            yield Lookup(key, now.family, now.function)


def _other_structure(
    cached: jit_caches.CachedKey, signature: Any, call: Invocation
) -> dict[str, str]:
    """The arguments whose treedef differed. JAX's key has no paths to say more."""
    paths = [path for path, _, is_static in named_arguments(call) if not is_static]
    pairs = itertools.zip_longest(paths, cached.treedefs, signature.dynamic_arg_treedefs)
    return {
        path or "(another argument)": describe_static(old)[:80]
        for path, old, new in pairs
        if old is None or new is None or old != new
    }
