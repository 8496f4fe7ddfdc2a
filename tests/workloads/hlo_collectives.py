"""The collectives in an executable's text, read without jaxinspect, to check it against."""

import math
import re
from collections import Counter

_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
_BITS = {"pred": 8}


def collectives_in(text):
    """How many instructions there are of each kind and size."""
    found = re.findall(rf" = (.*?) ({_KINDS})(?:-done)?\(", text)
    return Counter((kind, _bytes(shape)) for shape, kind in found)


def _bytes(shape):
    total = 0
    for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", shape):
        bits = _BITS.get(dtype) or int(re.search(r"\d+", dtype)[0])
        total += math.prod(int(x) for x in sizes.split(",") if x) * bits // 8
    return total
