"""Reads the Python side of a callback from the parameters of its equation."""

import functools
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from .._jax import debugging
from ..pysource.functions import closure_of, name_of
from ..pysource.peeking import peek

JAX_CALLBACKS = {
    "pure_callback": "pure_callback",
    "io_callback": "io_callback",
    "debug_callback": "debug.callback",
    "debug_print": "debug.print",
}


@dataclass(frozen=True)
class ArgumentLayout:
    """The structure and the pytree paths of a callback's arguments and results."""

    structure: Any = None
    paths: tuple[str, ...] = ()
    """Those of the arrays. Operands before these are tracers that the function closes over."""
    containers: dict[str, str] = field(default_factory=dict)
    static: dict[str, str] = field(default_factory=dict)
    result_paths: tuple[str, ...] = ()


@dataclass(eq=False)
class DeclaredCallback:
    """The description that jaxinspect's own `pure_callback` and `accelerate` give of a call."""

    function: Any
    name: str
    layout: ArgumentLayout
    rules: dict[str, str] = field(default_factory=dict)
    """The names of the `fwd` and `bwd` rules."""


@dataclass
class CallbackInfo:
    """The Python side of a callback."""

    kind: str
    name: str
    function: Any
    """The user's function. None for `debug.print`."""
    token: Any
    """An object made anew for each binding, which the compiled program carries to each call."""
    layout: ArgumentLayout = field(default_factory=ArgumentLayout)
    rules: dict[str, str] = field(default_factory=dict)
    device: Any = None
    """The device that `accelerate` runs it on."""


class DroppedCallback:
    """Stands in for a callback that closes over too much to keep alive. No replay calls either."""

    def __init__(self, info: CallbackInfo) -> None:
        self.token_id = id(info.token)
        self.info = replace(info, function=self, token=self)
        self.__name__ = info.name

    def __call__(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"The callback `{self.__name__}` is gone, since it closed over too much to keep alive. "
            "Keep a reference to the jitted function that calls it."
        )


def identity_of(function: Any) -> Hashable:
    """A key that is equal for each lookup of one object's method, while `function` is alive."""
    return tuple(id(peek(function, part, function)) for part in ("__self__", "__func__"))


def token_of(primitive: str, params: dict[str, Any]) -> Any:
    if primitive == "debug_print":
        return params["in_tree"]
    flat = params["callback"]
    return closure_of(flat).get("in_tree", flat) if primitive == "debug_callback" else flat


def token_id(primitive: str, params: dict[str, Any]) -> int:
    """What the recorded results of a callback go by, even once it has been dropped."""
    token = token_of(primitive, params)
    return token.token_id if type(token) is DroppedCallback else id(token)


def callback_of(primitive: str, params: dict[str, Any]) -> CallbackInfo | None:
    """The callback that an equation makes, if it makes one."""
    if primitive == "accelerate":
        site, device = params["site"], params["subcall"].device
        return CallbackInfo(primitive, site.name, site.function, site, site.layout, device=device)
    if primitive == "python_callback":
        return _of_catalyst(params)
    if primitive not in JAX_CALLBACKS:
        return None
    kind, token = JAX_CALLBACKS[primitive], token_of(primitive, params)
    if type(token) is DroppedCallback:
        return token.info
    if primitive == "debug_print":
        paths = _paths(params["in_tree"], dict(params["static_args"]))
        return CallbackInfo(kind, params["fmt"], None, token, ArgumentLayout(paths=paths))
    flat = params["callback"]
    function = getattr(flat, "callback_func", closure_of(flat).get("callback", flat))
    if isinstance(function, DeclaredCallback):
        return CallbackInfo(
            kind, function.name, function.function, token, function.layout, function.rules
        )
    closure = closure_of(flat)
    tree = getattr(flat, "in_tree", None)
    paths = _paths(tree or closure.get("in_tree"), closure.get("static_args", ()))
    if (
        isinstance(function, functools.partial)
        and function.func is debugging._format_print_callback
    ):
        return CallbackInfo(
            "debug.print", function.args[0], None, token, ArgumentLayout(paths=paths)
        )
    return CallbackInfo(kind, name_of(function), function, token, ArgumentLayout(tree, paths))


def _paths(tree: Any, static: Container[int]) -> tuple[str, ...]:
    """The paths of the arrays in `(args, kwargs)`. `static` has the positions of other leaves."""
    if tree is None:
        return ()
    args, kwargs = tree.children()
    named = [("args", args), *zip(kwargs.node_data()[1], kwargs.children(), strict=True)]
    paths = (path for name, part in named for path in _leaf_paths(name, part))
    return tuple(path for index, path in enumerate(paths) if index not in static)


def _leaf_paths(path: str, tree: Any) -> Iterator[str]:
    """The paths of a treedef's leaves. Rebuilding a container would run the user's code."""
    if tree.node_data() is None:
        yield path
        return
    kind, keys = tree.node_data()
    for index, child in enumerate(tree.children()):
        step = f"[{keys[index]!r}]" if kind is dict else f"[{index}]"
        is_named = issubclass(kind, tuple) and hasattr(kind, "_fields")
        yield from _leaf_paths(path + (f".{kind._fields[index]}" if is_named else step), child)


def _of_catalyst(params: dict[str, Any]) -> CallbackInfo:
    flat, gradient = params["callback"], params.get("custom_grad")
    device = getattr(flat, "device", None)
    rules = {"fwd": name_of(gradient._fwd), "bwd": name_of(gradient._bwd)} if gradient else {}
    kind = "catalyst.accelerate" if device else "catalyst.pure_callback"
    return CallbackInfo(
        kind, name_of(flat.func), flat.func, flat, ArgumentLayout(flat.shape), rules, device
    )
