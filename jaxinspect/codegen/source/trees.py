"""Pytrees at the edges of `main`: reaching into its arguments, and building its result."""

from collections.abc import Sequence
from typing import Any

import jax

from .import_paths import home_of
from .ir import Function, Slots, Statement, Symbol, tuple_of
from .namespace import Namespace
from .text import identifier


class StandIn:
    """Stands in a pytree for an array."""

    def __init__(self, index: int) -> None:
        self.index = index


def stand_ins(count: int) -> list[Any]:
    return [StandIn(index) for index in range(count)]


def take_apart(root: Symbol, tree: Any, function: Function) -> dict[int, Symbol]:
    """A symbol for each leaf of `tree`, by its number. `root` is the variable that holds it."""
    found = {}
    for position, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
        steps = _steps(tree, path, leaf)
        if steps is None:
            symbol = Symbol(f"{root.hint}_leaf")
            code = f"jax.tree.leaves(_0)[{position}]"
            function.statements.append(Statement(code, [root], [symbol]))
        else:
            symbol = root
            for step, key in steps:
                hint = key if isinstance(key, str) else f"{symbol.hint}_{key}"
                symbol = symbol.parts.setdefault(key, Symbol(hint, parent=symbol, step=step))
        found[leaf.index] = symbol
    return found


def _steps(tree: Any, path: Sequence[Any], leaf: Any) -> list[tuple[str, Any]] | None:
    """The code and the key of each step to a leaf, if following them does lead there."""
    steps = []
    try:
        for entry in path:
            if isinstance(entry, jax.tree_util.GetAttrKey):
                key: Any = entry.name
                if type(key) is not str or identifier(key) != key.lstrip("_") or "__" in key:
                    return None
                tree, code = _attribute(tree, key)
            else:
                key = entry.idx if isinstance(entry, jax.tree_util.SequenceKey) else entry.key
                if type(key) not in (str, int):
                    return None
                tree, code = tree[key], f"[{key!r}]"
            steps.append((code, key))
    except Exception:  # A custom container's keys promise nothing about its indexing.
        return None
    return steps if tree is leaf else None


def _attribute(node: Any, name: str) -> tuple[Any, str]:
    """Its value and its code. An NNX variable's key is a property that a getter has replaced."""
    getter = getattr(type(node), f"get_{name}", None)
    if callable(getter) and isinstance(getattr(type(node), name, None), property):
        return getter(node), f".get_{name}()"
    return getattr(node, name), f".{name}"


class Packer:
    """Builds a pytree, each container in the innermost call that makes all of its contents."""

    def __init__(self, main: Function, namespace: Namespace, like: dict[Any, Symbol]) -> None:
        """`like` has the arguments, by structure. A result of the same one needs nothing kept."""
        self._main, self._namespace, self._like = main, namespace, like
        self._structures: dict[Any, str] = {}
        self._homes: dict[Symbol, tuple[Function, ...]] = {}

    def pack(self, structure: Any, leaves: Sequence[Symbol]) -> Symbol:
        self._note_homes((self._main,))
        return self._pack(structure.unflatten(stand_ins(len(leaves))), leaves, "", None)

    def code(self, structure: Any, leaves: Sequence[str]) -> str:
        """One expression for a whole pytree."""

        def write(tree: Any) -> str:
            if isinstance(tree, StandIn):
                return leaves[tree.index]
            return self._container(tree, [write(child) for _, child in _children(tree)])

        return write(structure.unflatten(stand_ins(len(leaves))))

    def _note_homes(self, path: tuple[Function, ...]) -> None:
        for statement in path[-1].statements:
            self._homes.update(dict.fromkeys(statement.targets, path))
        for callee in path[-1].calls():
            self._note_homes((*path, callee))

    def _pack(self, tree: Any, leaves: Sequence[Symbol], key: str, model: Symbol | None) -> Symbol:
        """`model` is the argument, or the part of one, that has the structure of `tree`."""
        if isinstance(tree, StandIn):
            leaves[tree.index].key = leaves[tree.index].key or key
            return leaves[tree.index]
        slots, children = Slots(), _children(tree)
        model = model or self._like.get(jax.tree.structure(tree))
        key = key or (model.hint if model else "")
        models = model.parts if model else {}
        is_custom = not _is_plain(tree)
        lacking = [y for x, y in children if x not in models and y is not None]
        if model and lacking and (is_custom or not all(map(_is_plain, lacking))):
            parts = [slots(leaves[leaf.index]) for leaf in jax.tree.leaves(tree)]
            code = f"jax.tree.structure({slots(model)}).unflatten([{', '.join(parts)}])"
        else:
            parts = []
            for x, child in children:
                name = x if isinstance(x, str) else f"{key}_{x}"
                parts.append(
                    "None"
                    if child is None
                    else slots(self._pack(child, leaves, name, models.get(x)))
                )
            if model and is_custom:
                code = f"{self._namespace.helper('like')}({slots(model)}, [{', '.join(parts)}])"
            else:
                code = self._container(tree, parts)
        contents = [x for x in slots.operands if x is not model]
        homes = [self._homes.get(x, (self._main,)) for x in contents] or [(self._main,)]
        home = tuple(level[0] for level in zip(*homes, strict=False) if len(set(level)) == 1)
        symbol = Symbol("result", key=key)
        symbol.prefix = "b" * all(x.prefix == "b" for x in contents)
        self._homes[symbol] = home
        home[-1].statements.append(Statement(code, slots.operands, [symbol], kind="pack"))
        return symbol

    def _container(self, tree: Any, parts: list[str]) -> str:
        if tree is None:
            return "None"
        if isinstance(tree, tuple) and home_of(type(tree)):
            return f"{self._namespace.imported(type(tree))}({', '.join(parts)})"
        if not _is_plain(tree):
            structure, name = _one_level(tree)[1], type(tree).__name__
            if structure not in self._structures:
                remark = f"The structure of a {name}"
                self._structures[structure] = self._namespace.keep(
                    f"{name}_tree", structure, remark
                )
            return f"{self._structures[structure]}.unflatten([{', '.join(parts)}])"
        if isinstance(tree, dict):
            items = [f"{key!r}: {part}" for key, part in zip(sorted(tree), parts, strict=True)]
            return f"{{{', '.join(items)}}}"
        return tuple_of(parts) if isinstance(tree, tuple) else f"[{', '.join(parts)}]"


def _is_plain(tree: Any) -> bool:
    is_dict = type(tree) is dict and all(type(key) in (str, int) for key in tree)
    return is_dict or tree is None or type(tree) in (list, tuple)


def _one_level(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)


def _children(tree: Any) -> list[tuple[Any, Any]]:
    """A container's children, each with its name, its key or its position."""
    children = []
    for index, (path, child) in enumerate(_one_level(tree)[0]):
        key = getattr(path[0], "name", getattr(path[0], "key", None))
        children.append((key if isinstance(key, str | int) else index, child))
    return children
