"""What the user would call each frame of a stack, and the operation at its end."""

from collections.abc import Sequence
from types import CodeType
from typing import Literal

from ..model import Call
from ..pysource.frames import Owner, owner_of
from ..pysource.sites import Site
from ..pysource.stacks import Passage, Stack, is_public

_UNNAMED = ("<module>", "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def call_at(stack: Stack, depth: int) -> Call | None:
    """The call for one frame. None if it is not worth a box of its own.

    It has no parent, unless it is a lambda that `tree.map` calls for each leaf.
    """
    site, caller = stack.sites[depth], stack.sites[depth - 1] if depth else None
    passage = stack.passages[depth - 1] if depth else Passage.JAX
    kind: Literal["function", "module"] = "function"
    if module := module_of(site.code):
        kind, name = "module", module
    elif site.owner is Owner.USER:
        if site.code.co_name in _UNNAMED:
            return None
        name = function_name(site.code)
    elif caller and caller.owner is Owner.USER and caller.callee and passage is Passage.DIRECT:
        name = caller.callee.removeprefix("self").removeprefix(".")
    else:
        name = _library_name(stack.sites[depth:])
        if not name:
            return None
    callers = [x for x in stack.sites[:depth] or [site] if x.owner is Owner.USER]
    location = callers[-1].location if callers else None
    is_mapped = name == "lambda" and passage.is_per_leaf
    walk = Call(passage.value, "function", location, None, True) if is_mapped else None
    return Call(name, kind, location, walk, site.owner is not Owner.USER)


def _library_name(sites: Sequence[Site]) -> str:
    """A closure goes by the function that made it, and a decorator's by the one that it wraps."""
    *holders, name = sites[0].code.co_qualname.split(".")
    if "<locals>" not in holders:
        is_of_class = holders and is_public(holders[-1].lower())
        return (f"{holders[-1]}.{name}" if is_of_class else name) if is_public(name) else ""
    if not is_public(holders[0]):
        return ""
    wraps = "wrap" in name and len(sites) > 1 and sites[1].owner is Owner.LIBRARY
    return (wraps and _library_name(sites[1:])) or holders[0]


def module_of(code: CodeType) -> str:
    """The class of the model or layer that this is the `__call__` of, if it is one's."""
    holder, _, name = code.co_qualname.rpartition(".")
    holder = holder.rpartition(".")[2]
    if name != "__call__" or holder == "<locals>":
        return ""
    if owner_of(code.co_filename) is Owner.USER:
        return holder
    # A metaclass only constructs, and a class in lower case is a decorator.
    is_layer = code.co_varnames[:1] != ("cls",) and not holder.islower()
    name = holder.removeprefix("_")  # Linen's `Conv` has its `__call__` from `_Conv`.
    return name if is_layer and is_public(name.lower()) else ""


def function_name(code: CodeType) -> str:
    """A method's name comes with its class."""
    *holders, name = code.co_qualname.split(".")
    is_method = bool(holders) and holders[-1] != "<locals>"
    return f"{holders[-1]}.{name}" if is_method else name.replace("<lambda>", "lambda")


def operation_name(stack: Stack, fallback: str) -> str:
    if not stack.sites:
        return fallback
    is_called_directly = stack.entry_point.removeprefix("tree_").startswith(("map", "reduce"))
    if stack.passages[-1].is_per_leaf and is_called_directly:
        return stack.passages[-1].value
    callee = stack.sites[-1].callee
    if "." in callee and not callee.startswith("self."):
        return callee.rpartition(".")[2]
    if (callee and not callee.replace(".", "").isidentifier()) or callee in ("index", "negate"):
        return callee
    # A plain variable says less than the function that it holds.
    return stack.entry_point or fallback
