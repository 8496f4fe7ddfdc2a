"""A node's parameters and literals, and whether a difference in them follows from other types."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations

from ..model import Node, Value
from ..render.calls import call_labels
from ..render.units import shorten

Settings = tuple[tuple[str, str], ...]
"""Each is a parameter's name and text, or has one of the three names below."""
_LITERAL, _CAPTION, _DIGEST = "literal ", "caption ", "digest "

# Of a call, these only count its operands or name its functions.
_BOOKKEEPING = {
    "name", "length", "num_consts", "num_carry", "cond_nconsts", "body_nconsts", "const_lengths",
    "linear", "ft_in", "ft_out", "donated_invars", "in_shardings", "out_shardings", "in_layouts",
    "out_layouts", "inline", "keep_unused", "differentiated", "jvp_jaxpr_fun", "fwd_jaxpr_thunk",
    "bwd", "device", "pass",
}  # fmt: skip
_SIZES = {
    _CAPTION, "shape", "new_sizes", "sizes", "slice_sizes", "start_indices", "limit_indices",
    "fft_lengths", "feature_group_count", "batch_group_count", "axis_size",
}  # fmt: skip
_AXES = ("axis", "dimension", "dimension_numbers")
_DIGITS = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-22}
_WRAPPED_INTEGER = re.compile(r"(?:np\.u?int\d+|TypedInt)\((-?\d+)(?:, dtype=\w+)?\)")
_NUMBER = re.compile(r"(\d+)")
_PIECE = re.compile(r"[()]| (?=\w+=)")
_MOST_AXES = 6


def literals_of(node: Node) -> list[Value]:
    """The literals that a node reads, and those that its bodies return."""
    returned = [value for body in node.bodies for value in body.outputs]
    return [value for value in (*node.inputs, *returned) if value.literal]


def literal_text(value: Value, with_digests: bool) -> str:
    text = (with_digests and value.digest) or value.literal or ""
    return _WRAPPED_INTEGER.sub(r"\1", text) if "(" in text else text  # As format 1 has them.


def settings_of(node: Node, with_digests: bool) -> Settings:
    settings = _parsed(node.params)
    if node.bodies:
        label, caption = call_labels(node)
        settings = (_CAPTION, caption or label), *[x for x in settings if x[0] not in _BOOKKEEPING]
    if with_digests and node.digest:  # It stands for a callback's code, whatever that is called.
        settings = *[x for x in settings if x[0] != "callback"], (_DIGEST, node.digest)
    return *settings, *[(_LITERAL, literal_text(x, with_digests)) for x in literals_of(node)]


@lru_cache(maxsize=4096)
def _parsed(params: str) -> Settings:
    params = _WRAPPED_INTEGER.sub(r"\1", params)
    cuts, depth = [-1], 0
    for piece in _PIECE.finditer(params):
        depth += {"(": 1, ")": -1}.get(piece[0], 0)
        if piece[0] == " " and (depth <= 0 or params[piece.start() - 1] == "…"):
            cuts, depth = [*cuts, piece.start()], 0
    parts = [params[a + 1 : b] for a, b in zip(cuts, [*cuts[1:], len(params)], strict=True)]
    return tuple((part.partition("=")[::2]) for part in parts if part)


class Retyping:
    """How the types of some values changed, and so which other settings are no edit."""

    def __init__(self, before: Sequence[Value] = (), after: Sequence[Value] = ()) -> None:
        self._sizes: set[tuple[int, int]] = set()
        self._dtypes: set[tuple[str, str]] = set()
        self._has_other_rank = False
        self.add(before, after)

    def add(self, before: Sequence[Value], after: Sequence[Value]) -> None:
        for old, new in zip(before, after, strict=False):
            if old.dtype != new.dtype:
                self._dtypes.add((old.dtype, new.dtype))
            if old.shape != new.shape:
                self._has_other_rank |= len(old.shape) != len(new.shape)
                self._sizes.update(_products(old.shape, new.shape))

    def explains_shape(self, old: Value, new: Value) -> bool:
        if (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
            return False
        return all(
            a == b or (a, b) in self._sizes for a, b in zip(old.shape, new.shape, strict=True)
        )

    def edits(self, before: Settings, after: Settings, is_users: bool) -> Iterator[str]:
        """The differences that it does not explain. `is_users` if the user wrote the literals."""
        old, new = ({k: v for k, v in x if k != _LITERAL} for x in (before, after))
        names = [x for x in old | new if not self._explains(x, old.get(x, ""), new.get(x, ""))]
        if shown := [x for x in names if x != _DIGEST]:
            sides = [[_spelled(x, side[x]) for x in shown if x in side] for side in (old, new)]
            yield _arrow(*sides)
        elif names and old | {_DIGEST: ""} == new | {_DIGEST: ""}:
            yield "its code or its parameters differ"
        was, now = ([v for k, v in x if k == _LITERAL] for x in (before, after))
        if len(was) != len(now):
            yield _arrow(was, now)
            return
        for a, b in zip(was, now, strict=True):
            if a != b and not self._explains_literal(a, b, is_users):
                yield _arrow([a], [b])

    def _explains(self, name: str, old: str, new: str) -> bool:
        if old == new or (old, new) in self._dtypes or name == "weak_type":
            return True
        if self._has_other_rank and (name in _AXES or "(" in old + new):
            return True
        was, now = _NUMBER.split(old), _NUMBER.split(new)
        if name not in _SIZES or was[::2] != now[::2]:
            return False
        numbers = zip(map(int, was[1::2]), map(int, now[1::2]), strict=True)
        may_scale = name in ("new_sizes", "sizes")  # As with `reshape(-1, 2)`.
        return all(a == b or self._is_size(a, b, may_scale) for a, b in numbers)

    def _is_size(self, old: float, new: float, may_scale: bool = False) -> bool:
        """Whether it is a size, or an index that counts from the end, as in `x[:-1]`."""
        return any(
            (was - old == now - new and 0 <= was - old <= old)
            or (may_scale and old * now == new * was)
            for was, now in self._sizes
        )

    def _explains_literal(self, old_text: str, new_text: str, is_users: bool) -> bool:
        try:
            old, new = float(old_text), float(new_text)
        except ValueError:
            return False
        rounding = [_DIGITS.get(dtype, 0.0) for pair in self._dtypes for dtype in pair]
        if rounding and math.isclose(old, new, rel_tol=max(rounding)):
            return True
        return not is_users and self._is_size(old, new)


def _products(old: Sequence[int | str], new: Sequence[int | str]) -> Iterator[tuple[int, int]]:
    """The number of elements along each choice of axes, before and after."""
    was, now = ([x if isinstance(x, int) else 1 for x in shape] for shape in (old, new))
    yield math.prod(was), math.prod(now)
    pairs = list(zip(was[::-1], now[::-1], strict=False))[:_MOST_AXES]
    for count in range(1, len(pairs) + 1):
        for chosen in combinations(pairs, count):
            yield math.prod(a for a, _ in chosen), math.prod(b for _, b in chosen)


def _spelled(name: str, text: str) -> str:
    return text if name == _CAPTION else f"{name}={text}"


def _arrow(before: Iterable[str], after: Iterable[str]) -> str:
    return " → ".join(shorten(" ".join(side) or "nothing", 60) for side in (before, after))
