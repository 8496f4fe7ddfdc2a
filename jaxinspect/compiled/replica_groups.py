"""The devices that take part in a collective together, from each way that XLA spells them."""

import itertools
import math
import re
from collections.abc import Sequence

Groups = tuple[tuple[int, ...], ...]
"""Devices by their place in the program's device assignment. No group means one of all devices."""

_LISTED = re.compile(r"\{[\d,{}]*\}")
_IOTA = re.compile(r"\[\d+,(\d+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)")
_MESH = re.compile(r"mesh\[(.*?)\](?:, device_ids=\((\S+)\))? \{(.*?)\}")
_MESH_AXIS = re.compile(r"'(.*?)'=(\d+)")
_AXIS_REFERENCE = re.compile(r"'(.*?)'(?::\((\d+)\)(\d+))?")


def parse_groups(text: str) -> Groups:
    """Parse the groups with which `text` starts."""
    if found := _LISTED.match(text):
        return tuple(map(_numbers, re.findall(r"\{([\d,]+)\}", found[0])))
    if found := _IOTA.match(text):
        size, devices = int(found[1]), _device_order(found[2])
        return tuple(devices[start : start + size] for start in range(0, len(devices), size))
    if found := _MESH.match(text):
        return _along_mesh_axes(*found.groups())
    raise ValueError(f"XLA wrote replica groups in an unknown form: {text[:80]}")


def _along_mesh_axes(mesh: str, order: str | None, chosen: str) -> Groups:
    sizes = {name: int(size) for name, size in _MESH_AXIS.findall(mesh)}
    strides = dict(zip(sizes, _strides([*sizes.values()]), strict=True))
    axes = []
    # `'x':(2)4` is the middle part of the axis x, reshaped to (2, 4, -1).
    for name, before, part in _AXIS_REFERENCE.findall(chosen):
        size = int(part or sizes[name])
        axes.append((size, strides[name] * sizes[name] // (int(before or 1) * size)))
    places = range(math.prod(sizes.values()))
    devices = _device_order(order) if order else places
    firsts = [x for x in places if not any(x // stride % size for size, stride in axes)]
    offsets = _offsets(axes)
    return tuple(tuple(devices[first + x] for x in offsets) for first in firsts)


def _device_order(text: str) -> tuple[int, ...]:
    """`3,2,1,0` as it stands, or `[2,4]T(1,0)`: a range, reshaped, transposed and flattened."""
    if not text.startswith("["):
        return _numbers(text)
    shape, _, permutation = text.partition("T")
    sizes = _numbers(shape)
    axes = list(zip(sizes, _strides(sizes), strict=True))
    return _offsets([axes[x] for x in _numbers(permutation)] or axes)


def _strides(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _offsets(axes: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """The flat index of each element of an array with these sizes and strides, in C order."""
    steps = (range(0, size * stride, stride) for size, stride in axes)
    return tuple(map(sum, itertools.product(*steps)))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
