"""The function `main`, which checks its arguments, and takes and returns what the Program does."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from ...graph.arguments import named_arguments
from ...jaxpr.jaxprs import struct_of
from ...model import Graph
from ...transforms.custom_rules import WithoutRules
from ...transforms.seeds import Seed
from ...transforms.staging import Staged
from .helpers import HELPERS
from .ir import Function, Slots, Statement, Symbol
from .literals import NoText, dtype_text, parameter_text
from .lowering import Lowering
from .namespace import RESERVED, Namespace
from .nesting import Nest
from .text import identifier, unused
from .trees import Packer, StandIn, stand_ins, take_apart


class MainFunction:
    def __init__(self, staged: Staged, namespace: Namespace) -> None:
        self.function = Function("main")
        self._staged, self._namespace = staged, namespace
        self._header: dict[str, list[str]] = {"positional": [], "keyword": [], "rest": []}
        self._taken = set(RESERVED)
        self._like: dict[Any, Symbol] = {}
        self._packer = Packer(self.function, namespace, self._like)
        self._inputs: dict[int, Symbol] = {}
        self._functions: dict[int, tuple[Symbol, int]] = {}
        """By `id`, the argument that holds a function, and its place among the leaves."""
        self._seed = staged.seed
        self._take_arguments()

    @property
    def signature(self) -> str:
        positional, keyword, rest = self._header.values()
        return ", ".join([*positional, *["*"] * bool(keyword), *keyword, *rest])

    def lower(self, graph: Graph, lowering: Lowering) -> None:
        """Adds the program's statements. Until `pack_result`, it returns their leaves."""
        inputs = [self._inputs[index] for index in range(len(self._inputs))]
        inputs += self._take_seed(self._seed, inputs) if self._seed else []
        for symbol, aval in zip(inputs, self._staged.jaxpr.in_avals, strict=True):
            symbol.aval = aval
        nest = Nest(self.function)
        results = lowering.run(self._staged.jaxpr, graph.body, inputs, nest)
        self.function.results = [nest.symbol_for(result) for result in results]

    def pack_result(self) -> None:
        self.function.results = [self._packer.pack(self._staged.out_tree, self.function.results)]
        if returned := self._staged.returned:
            self._add_static(returned.rebuild(stand_ins(len(returned.static))))

    def _add_static(self, result: Any) -> None:
        """Puts back the leaves of the result that are no arrays, such as a model's activation."""
        slots, items, taken = Slots(), [], dict[tuple[Symbol, int], Symbol]()
        for place, leaf in enumerate(jax.tree.leaves(result, lambda x: x is None)):
            if source := self._functions.get(id(leaf)):
                items.append(f"{place}: {slots(taken.setdefault(source, Symbol('function')))}")
            elif not (leaf is None or isinstance(leaf, StandIn)):
                items.append(f"{place}: {self._static_code(leaf)}")
        if not items:
            return
        statements, whole = self.function.statements, Symbol("result")
        for (given, place), symbol in taken.items():  # Before the argument loses its functions.
            statements.insert(0, Statement(f"jax.tree.leaves(_0)[{place}]", [given], [symbol]))
        helper, static = self._namespace.helper("with_static"), ", ".join(items)
        code = f"{helper}({slots(self.function.results[0])}, {{{static}}})"
        statements.append(Statement(code, slots.operands, [whole], kind="pack"))
        self.function.results = [whole]

    def _static_code(self, value: Any) -> str:
        try:
            return parameter_text(value, self._namespace)
        except NoText:
            return self._namespace.keep("STATIC", value, "A part of the result that is no array")

    def _take_arguments(self) -> None:
        signature = self._staged.signature
        count = len(signature.arguments)
        args, kwargs = signature.rebuild(stand_ins(count))
        named = list(named_arguments(replace(signature.call, args=args, kwargs=kwargs)))
        typed = signature.rebuild([struct_of(x) for x in self._staged.jaxpr.in_avals[:count]])
        typed_trees = [*typed[0], *(typed[1][name] for name in sorted(kwargs))]
        fixed = {x for x in kwargs if identifier(x) == x and x not in self._taken}
        self._taken |= fixed | ({self._seed.name} if self._seed else set())
        for index, (name, tree, is_static) in enumerate(named):
            given = Symbol(name if index >= len(args) and name in fixed else self._claim(name))
            if index < len(args) or name in fixed:
                self._declare(given, "positional" if index < len(args) else "keyword", given.hint)
                leaves = enumerate(jax.tree.leaves(tree))
                self._functions |= {id(x): (given, n) for n, x in leaves if callable(x)}
            else:
                self._header["rest"] = ["**keywords"]
                self.function.statements.append(Statement(f"keywords[{str(name)!r}]", [], [given]))
            self._take_argument(given, name, tree, typed_trees[index], is_static)
        if self._header["rest"]:
            others = sorted(str(x) for x in kwargs if x not in fixed)
            self._check_static("sorted(keywords)", [], "keywords", others)
        self._namespace.taken |= self._taken

    def _take_argument(
        self, given: Symbol, name: str, tree: Any, typed: Any, is_static: bool
    ) -> None:
        """`tree` has a stand-in for each array, and `typed` has its shape and dtype."""
        settings = {
            jax.tree_util.keystr(steps): static_text(x)
            for steps, x in ([] if is_static else jax.tree.leaves_with_path(typed))
            if not (callable(x) or isinstance(x, jax.ShapeDtypeStruct))
        }
        if is_static or "" in settings:
            self._check_static("_0", [given], name, tree)
            return
        if has_static_part(typed):
            code = "jax.tree.map(lambda x: x if callable(x) else None, _0)"
            functions = jax.tree.map(lambda x: x if callable(x) else None, typed)
            self._check_static(code, [given], f"The static part of {name}", functions)
        tree, typed = _where_array(typed, tree), _where_array(typed, typed)
        count, helper = len(jax.tree.leaves(tree)), self._namespace.helper
        is_leaf = count == 1 and jax.tree.leaves(tree)[0] is tree
        if is_leaf:
            code = f"{helper('array')}(_0, {name!r}, {type_text(typed)!r})"
        else:
            table = self._namespace.define(f"{given.hint.upper()}_TYPES", repr(types_in(typed)))
            code = f"{helper('without_settings')}(_0, {name!r}, {settings})" if settings else "_0"
            code = f"{helper('arrays')}({code}, {name!r}, {table}, {count})"
        if isinstance(self._staged, WithoutRules):
            code = f"jax.tree.map({helper('no_derivative')}, {code})"
        root = self._convert(code, [given], given.hint)
        if count:
            self._inputs |= take_apart(root, tree, self.function)
        if count and not is_leaf:
            self._like.setdefault(jax.tree.structure(tree), root)

    def _check_static(self, code: str, operands: list[Symbol], name: str, value: Any) -> None:
        call = f"{self._namespace.helper('check_static')}({code}, {name!r}, {static_text(value)!r})"
        self.function.statements.append(Statement(call, operands, [], has_effects=True))

    def _take_seed(self, seed: Seed, inputs: list[Symbol]) -> list[Symbol]:
        given = Symbol(seed.name)
        self._declare(given, "keyword", f"{seed.name}=None")
        operands, model = [given], self._like.get(seed.tree)
        types = [(x.shape, x.dtype) for x in seed.avals]
        avals = zip(inputs, self._staged.jaxpr.in_avals, strict=False)
        if model and types == [(x.shape, x.dtype) for y, x in avals if model in y.lineage()]:
            ones, operands = "jax.tree.map(jnp.ones_like, _1)", [given, model]
        else:
            leaves = [_ones(shape, dtype) for shape, dtype in types]
            ones = self._packer.code(seed.tree, leaves)
        root = self._convert(
            f"{self._namespace.helper('seed_or')}({ones}, _0)", operands, seed.name
        )
        found = take_apart(root, seed.tree.unflatten(stand_ins(len(types))), self.function)
        is_tangent = seed.name == "tangent"
        for index, symbol in found.items():
            for part in symbol.lineage():
                part.prefix = "d" if is_tangent else "b"
            if is_tangent and self._staged.wrt and len(self._staged.wrt) == len(found):
                varied = inputs[self._staged.wrt[index]].lineage()
                for part, value in zip(symbol.lineage(), varied, strict=False):
                    part.derivative_of = [value]
        return [found[index] for index in range(len(types))]

    def _claim(self, name: str) -> str:
        self._taken.add(claimed := unused(identifier(name, "argument"), self._taken))
        return claimed

    def _declare(self, symbol: Symbol, group: str, text: str) -> None:
        self.function.parameters.append(symbol)
        self.function.names[symbol] = symbol.hint
        self._header[group].append(text)

    def _convert(self, code: str, operands: list[Symbol], name: str) -> Symbol:
        root = Symbol(name)
        self.function.names[root] = name
        self.function.statements.append(Statement(code, operands, [root], kind="unpack"))
        return root


def _where_array(typed: Any, tree: Any) -> Any:
    """`tree`, with None where `typed` has a static leaf."""
    return jax.tree.map(
        lambda x, y: y if isinstance(x, jax.ShapeDtypeStruct) else None, typed, tree
    )


def _ones(shape: tuple[int, ...], dtype: Any) -> str:
    if dtype == jax.dtypes.float0 or jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return f"np.zeros({shape}, jax.dtypes.float0)"
    return f"jnp.ones({shape}, {dtype_text(dtype)})"


def type_text(leaf: Any) -> str:
    return f"{leaf.dtype}{list(leaf.shape)}"


def types_in(tree: Any) -> dict[str, str]:
    """The type of each leaf by path. Leaves that differ only in a number share a path with `#`."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for steps, leaf in jax.tree.leaves_with_path(tree):
        path = jax.tree_util.keystr(steps)
        groups[re.sub(r"\d+", "#", path)][path] = type_text(leaf)
    table: dict[str, str] = {}
    for pattern, types in groups.items():
        is_uniform = len(types) > 1 and len(set(types.values())) == 1
        table |= {pattern: next(iter(types.values()))} if is_uniform else types
    return table


def has_static_part(tree: Any) -> bool:
    """Whether it holds functions, or containers that may have settings of their own."""
    leaves, structure = jax.tree.flatten(tree)
    return any(map(callable, leaves)) or "CustomNode" in str(structure)


def static_text(value: Any) -> str:
    """What the module's own `describe` will make of it."""
    return str(_helpers()["describe"](value))


@cache
def _helpers() -> dict[str, Any]:
    scope: dict[str, Any] = {}
    exec(f"import re, zlib, jax\n{HELPERS['describe']}", scope)
    return scope
