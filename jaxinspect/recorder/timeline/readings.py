"""Reads from a stack what kind of work its thread is doing, and for which of the user's lines."""

import os
from array import array
from collections.abc import Callable
from enum import IntEnum, auto
from itertools import dropwhile
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import numpy as np

from ..._jax import frames
from ...hooks import events, fastpath
from ...pysource.frames import Owner, owner_of
from ...pysource.sampling import Position, called_name, has_begun
from ...pysource.sites import is_standard
from ...runtime import arrays

_MOST_LINES = 12
_MOST_STACKS = 256
_PACKAGE = os.path.join(Path(__file__).parents[2], "")
_FRONTS = ("cli", "expectations", "extras", "magic", "pytest_", "__main__")
_PASSING = tuple(_PACKAGE + x for x in ("hooks", "pysource", *_FRONTS))
"""Our files whose frames only lead on to the program's own work."""
_TIMED = {events.Event.emit.__code__, events.guarded.__code__, fastpath.HOOK_CODE}
_WAITS = {arrays.wait_for.__code__}
_DEBUGGERS = ("bdb.py", "pdb.py", "pydevd.py")
_PAUSES = {"interaction", "do_wait_suspend", "_do_wait_suspend"}
_CONVERSIONS = {
    *("array", "asarray", "asanyarray", "ascontiguousarray", "stack", "concatenate"),
    *("where", "dot", "copyto", "bincount", "reduce", "accumulate", "float32", "float64"),
    *(name for name, x in vars(np).items() if isinstance(x, np.ufunc)),
}
"""On the CPU, NumPy waits for an array inside these, with no frame of JAX's."""
_MEETINGS = ("sync_global_devices", "process_allgather", "broadcast_one_to_all")
"""Of `jax.experimental.multihost_utils`."""
_HANDOVERS = {
    ("threading.py", "Condition.wait"),
    ("connection.py", "wait"),
    ("connection.py", "Connection._recv"),
}
"""Where Python's queues, futures and pools wait for another thread or process."""


class Work(IntEnum):
    """Where the frames of a stack disagree, the later of these decides."""

    PYTHON = auto()
    RECEIVING = auto()
    """It waits for what another thread or process prepares."""
    CONVERTING = auto()
    EAGER = auto()
    DISPATCH = auto()
    SENDING = auto()
    READING = auto()
    BLOCKING = auto()
    MEETING = auto()
    """It waits for the other ranks."""
    CHECKPOINTING = auto()
    """The recorder waits for results, as the program would have done later."""
    TRACING = auto()
    COMPILING = auto()
    INSPECTING = auto()
    """jaxinspect's own work, outside the hooks that time themselves."""
    RECORDING = auto()
    PAUSED = auto()


_JAX_WORK = {
    **dict.fromkeys(frames.STARTS_STAGING, Work.TRACING),
    **dict.fromkeys(frames.COMPILERS, Work.COMPILING),
    **dict.fromkeys(frames.BLOCKERS, Work.BLOCKING),
    **dict.fromkeys(_MEETINGS, Work.MEETING),
    **dict.fromkeys(frames.READERS, Work.READING),
    **dict.fromkeys(frames.SENDERS, Work.SENDING),
    frames.COMPILED_CALL: Work.DISPATCH,
}
Key = tuple[int, int]
"""A `Position` with the `id` of its code, which is much quicker to hash."""


class Reading(NamedTuple):
    work: Work
    lines: tuple[Key, ...] = ()
    """The user's frames, innermost first. Only eager operations need more than one."""
    call: Key | None = None
    """The instruction that is running, if it may be a call of native code."""
    is_overhead: bool = False
    """Whether the thread is recording that work, and not doing it."""


class _Role(NamedTuple):
    code: CodeType
    owner: Owner | None
    """None for Python's own library, which only passes calls on."""
    work: Work


class StackReader:
    def __init__(self) -> None:
        self._roles: dict[int, _Role] = {}
        self._readings: dict[bytes, Reading] = {}
        """By the keys of a stack, packed: as tuples they would take ten times the memory."""

    def key_of(self, code: CodeType, offset: int) -> Key:
        self._role_of(code)
        return id(code), offset

    def position_of(self, key: Key) -> Position:
        return self._roles[key[0]].code, key[1]

    def _role_of(self, code: CodeType) -> _Role:
        if id(code) not in self._roles:
            self._roles[id(code)] = _new_role(code)
        return self._roles[id(code)]

    def read(self, stack: list[Position], awaited: Callable[[], list[Position]]) -> Reading:
        """`stack` runs outward. `awaited` gives that of the recorded task, if it is suspended."""
        if stack and not has_begun(*stack[0]):  # The time went to whatever came before this call.
            stack = stack[1:]
        if stack and is_standard(stack[0][0].co_filename) and (suspended := awaited()):
            stack = suspended
        key = array("q", [n for code, offset in stack for n in (id(code), offset)]).tobytes()
        if (reading := self._readings.get(key)) is None:
            if len(self._readings) >= _MOST_STACKS:
                self._readings.clear()
            reading = self._readings[key] = self._read(stack)
        return reading

    def _read(self, stack: list[Position]) -> Reading:
        known = self._roles.get
        roles = [known(id(code)) or self._role_of(code) for code, _ in stack]
        if hooks := [n for n, role in enumerate(roles) if role.work is Work.RECORDING]:
            rest = self._read([*dropwhile(_is_hook, stack[hooks[-1] + 1 :])])
            if stack[0][0] in _WAITS:
                return Reading(Work.CHECKPOINTING, rest.lines[:1])
            return Reading(rest.work, (), rest.call, is_overhead=True)
        work, depth = _innermost_work(roles)
        if work >= Work.INSPECTING:
            return Reading(work)
        # Everything beneath a trace is charged to the line that started it.
        for n, role in enumerate(roles):
            if role.work is Work.PAUSED:
                return Reading(Work.PAUSED)
            if role.work is Work.TRACING or role.work is Work.COMPILING:
                work, depth = max(work, role.work), n
        call = None
        if work is Work.PYTHON and stack and roles[0].owner in (Owner.USER, Owner.LIBRARY):
            name, call = called_name(*stack[0]), (id(stack[0][0]), stack[0][1])
            if name in frames.BLOCKERS or name in _CONVERSIONS:
                work = Work.BLOCKING if name in frames.BLOCKERS else Work.CONVERTING
        if work is Work.PYTHON and any(_is_handover(x) for x in roles[:depth]):
            work = Work.RECEIVING
        users = [n for n in range(depth, len(roles)) if roles[n].owner is Owner.USER]
        wanted = _MOST_LINES if call or work is Work.EAGER else 1
        return Reading(work, tuple([(id(stack[n][0]), stack[n][1]) for n in users[:wanted]]), call)


def _is_handover(role: _Role) -> bool:
    code = role.code
    return (
        role.owner is None and (os.path.basename(code.co_filename), code.co_qualname) in _HANDOVERS
    )


def _is_hook(position: Position) -> bool:
    return position[0].co_filename.startswith(_PACKAGE)


def _innermost_work(roles: list[_Role]) -> tuple[Work, int]:
    """What the frames beneath the user's innermost one are doing, and how many those are."""
    work, entry, has_left_jax, depth = Work.PYTHON, None, False, 0
    for code, owner, own_work in roles:
        if owner is Owner.USER:
            break
        depth += 1
        if owner is Owner.LIBRARY:
            has_left_jax = entry is not None
        elif own_work >= Work.INSPECTING:
            work = max(work, own_work)
        elif own_work > Work.PYTHON and not has_left_jax:
            work, entry = max(work, own_work), code
    # A jitted function that Python serves is entered at `cache_miss`, and `jnp` further out.
    if work < Work.READING and entry and entry.co_name == frames.CACHE_MISS:
        work = Work.DISPATCH
    elif work is Work.EAGER and entry and entry.co_name in frames.HOST_QUERIES:
        work = Work.PYTHON
    elif work is Work.EAGER and _makes_array(roles[:depth], is_by_library=has_left_jax):
        work = Work.SENDING
    return work, depth


def _makes_array(roles: list[_Role], is_by_library: bool) -> bool:
    """Libraries pass every operand through `jnp.asarray`, which binds nothing for a JAX array."""
    names = {x.code.co_name for x in roles if x.owner is Owner.JAX}
    return frames.MAKE_ARRAY in names and (frames.BIND in names or not is_by_library)


def _new_role(code: CodeType) -> _Role:
    file = code.co_filename
    owner = owner_of(file)
    if owner is Owner.LIBRARY and os.path.basename(file) in _DEBUGGERS:
        is_paused = code.co_name in _PAUSES
        return _Role(code, None, Work.PAUSED if is_paused else Work.PYTHON)
    if file == "<string>" and code.co_name != "<module>":  # Written by `dataclass` or the like.
        return _Role(code, None, Work.PYTHON)
    if owner is not Owner.JAX:
        return _Role(code, None if is_standard(file) else owner, Work.PYTHON)
    if file.startswith(_PACKAGE):
        work = Work.PYTHON if file.startswith(_PASSING) else Work.INSPECTING
        return _Role(code, owner, Work.RECORDING if code in _TIMED else work)
    if os.path.basename(file) in frames.HOST_FILES:
        return _Role(code, owner, Work.PYTHON)
    return _Role(code, owner, _JAX_WORK.get(code.co_qualname, Work.EAGER))
