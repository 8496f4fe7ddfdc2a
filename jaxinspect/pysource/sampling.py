"""Samples one thread's stack from another. It uses no tracer, profiler or signal."""

import _thread
import atexit
import dis
import math
import os
import random
import sys
import time
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, call, methodcaller
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .collector import without_collection

Position = tuple[CodeType, int]
"""A frame's code, and the offset of its current instruction."""

_HURRIED_GAP_S, _SHORTEST_GAP_S, _LONG_GAP_S, _LONGEST_GAP_S = 0.0003, 0.003, 0.015, 0.1
_ENOUGH_SAMPLES = 500
_GAP_PER_ROOT_S = 0.014
_LEAST_VARIETY = 0.25
_PROMPT_SWITCH_S = 47e-6
_STOP_TIMEOUT_S = 2.0
_POSITION = attrgetter("f_code", "f_lasti")
_jitter = random.Random(0)
_samplers: dict[int, "Sampler"] = {}
"""Those that are running, by their own thread."""


class Sample(NamedTuple):
    stack: list[Position]
    """Innermost first."""
    elapsed: float
    """The seconds since the sample before."""
    on_cpu: float | None
    """For how many of them the thread was running. None where the system does not say."""
    held_up: float
    """For how many of them this sample waited for the GIL."""
    age: float
    """How long ago the moment was that it stands for."""


class Sampler:
    """Samples the thread that made it at random times. `on_sample` returns True to hurry the next.

    The times are drawn ahead, so native code that holds a sample up gains no weight by that.
    Its own thread is unknown to `threading`, so a program neither joins it nor traces it.
    """

    def __init__(
        self, on_sample: Callable[[Sample], bool], on_error: Callable[[Exception], None]
    ) -> None:
        self._cpu_clock = _cpu_clock()
        self._on_sample, self._on_error = on_sample, on_error
        self._target, self._process = _thread.get_ident(), os.getpid()
        self._go_on, self._running = _thread.allocate_lock(), _thread.allocate_lock()
        self._others: dict[int, Position] = {}
        self._contention = 0.0
        """In what share of the latest samples another thread was running Python."""

    def start(self) -> None:
        self._go_on.acquire()
        self._running.acquire()
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        """No sample is taken after this returns."""
        if self._go_on.locked() and os.getpid() == self._process:
            self._go_on.release()
            if self._running.acquire(timeout=_STOP_TIMEOUT_S):
                self._running.release()

    def _run(self) -> None:
        _samplers[_thread.get_ident()] = self
        try:
            self._keep_sampling()
        except Exception as error:
            self._on_error(error)
        finally:
            _switch.restore()
            del _samplers[_thread.get_ident()]
            self._running.release()

    def _keep_sampling(self) -> None:
        began = last = time.perf_counter()
        due, last_cpu = began + _SHORTEST_GAP_S, self._cpu_clock()
        before, variety = None, 1.0
        while True:
            if self._contention < 0.5:
                _switch.shorten()
            woken: list[float] = []
            timeout = max(due - time.perf_counter(), _HURRIED_GAP_S)
            sleep: Callable[[], float] = partial(self._go_on.acquire, timeout=timeout)
            wake = partial(woken.extend, map(call, [sleep, time.perf_counter]))
            stack, tops = _read_stacks(self._target, after=wake)
            _switch.restore()
            (is_stopped, now), cpu = woken, self._cpu_clock()
            if is_stopped:
                return
            if len(tops) > 1 + len(_samplers) or self._contention:
                self._note_others(tops)
            before, variety = stack[:1], 0.85 * variety + 0.15 * (stack[:1] != before)
            gap, held_up = _gap(now - began, variety), now - due
            moment, due = _moments_around(now, due, gap)
            on_cpu = None if cpu is None or last_cpu is None else cpu - last_cpu
            if self._on_sample(Sample(stack, now - last, on_cpu, held_up, now - moment)):
                due = now + _HURRIED_GAP_S
            last, last_cpu = now, cpu

    def _note_others(self, tops: dict[int, Position]) -> None:
        others = {x: at for x, at in tops.items() if x != self._target and x not in _samplers}
        is_running = any(
            self._others.get(thread, at) != at or "BACKWARD" in _opname(*at)
            for thread, at in others.items()
        )
        self._others, self._contention = others, 0.75 * self._contention + 0.25 * is_running


def _gap(elapsed: float, variety: float) -> float:
    """The mean time to the next sample. `variety` is how often one differs from the one before.

    A young recording needs frequent samples. One that keeps doing the same thing needs few.
    """
    gap = _GAP_PER_ROOT_S * math.sqrt(elapsed) / min(max(2 * variety, _LEAST_VARIETY), 1)
    longest = min(max(_LONG_GAP_S, elapsed / _ENOUGH_SAMPLES), _LONGEST_GAP_S)
    return min(max(gap, _SHORTEST_GAP_S), longest)


def _moments_around(now: float, due: float, gap: float) -> tuple[float, float]:
    """The last moment that was drawn before `now`, and the first after.

    A sample that was held up stands for all that came due meanwhile. Taken late, one of those
    would give the time of native code to whatever follows it.
    """
    moment = due + max((now - due) // gap - 2, 0) * gap
    while (due := moment + gap * (0.5 + _jitter.random())) <= now:
        moment = due
    return moment, due


def _cpu_clock() -> Callable[[], float | None]:
    """A function for any thread, which gives the time that this one has run for."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return lambda: None
    clock = time.pthread_getcpuclockid(_thread.get_ident())

    def read() -> float | None:
        try:
            return time.clock_gettime(clock)
        except OSError:  # The thread has ended.
            return None

    return read


class _SwitchInterval:
    """A thread waits for the GIL for up to 5 ms by default, unless its holder lets go of it sooner.

    Samples would then all fall where JAX lets go, and never on the Python before. So the wait is
    shortened, but only while no other thread of the program's would notice.
    """

    def __init__(self) -> None:
        self._programs = sys.getswitchinterval()
        self._ours: float | None = None

    def shorten(self) -> None:
        if (current := sys.getswitchinterval()) > 2 * _PROMPT_SWITCH_S:
            self._programs = current
            sys.setswitchinterval(_PROMPT_SWITCH_S)
            self._ours = sys.getswitchinterval()

    def restore(self) -> None:
        if sys.getswitchinterval() == self._ours:
            sys.setswitchinterval(self._programs + 5e-7)  # It is cut to whole microseconds.


_switch = _SwitchInterval()


def _read_stacks(
    thread: int, after: Callable[[], object]
) -> tuple[list[Position], dict[int, Position]]:
    """The stack of one thread, innermost first, and the innermost position of every thread.

    No other thread may run while a frame is held here: it would keep the locals of a finished
    call alive, and JAX's leak checker would report them. So the frames pass only through
    iterators written in C. A collection would run Python code, and can deadlock inside
    `_current_frames` before Python 3.12, so none may start during these microseconds.

    They are read as soon as `after` returns. With any bytecode in between, the thread would often
    get the GIL back, and be seen only at its next call of JAX.
    """
    tops: dict[int, object] = {}
    innermost = map(tops.get, [thread])
    frames = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))  # type: ignore[arg-type]
    values = chain.from_iterable(map(methodcaller("values"), [tops]))
    fill = map(tops.update, map(call, [sys._current_frames]))
    stack, threads, positions = map(_POSITION, frames), map(list, [tops]), map(_POSITION, values)
    steps = chain(fill, map(list, [stack, positions]), threads, map(dict.clear, [tops]))
    read: list[Any] = without_collection(partial(list, steps), after)
    _, found, innermosts, idents, _ = read
    return found, dict(zip(idents, innermosts, strict=True))


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread, read with no collection under way: see `_read_stacks`."""
    return without_collection(sys._current_frames)


def awaiting() -> Callable[[], list[Position]]:
    """A function that gives the stack of the current asyncio task, whenever that is suspended."""
    asyncio = sys.modules.get("asyncio")
    try:
        task = weakref.ref(asyncio.current_task()) if asyncio else None
    except (RuntimeError, TypeError):  # No event loop is running, or no task.
        task = None

    def stack() -> list[Position]:
        held = task and task()
        coroutine, found = held and held.get_coro(), []
        while getattr(coroutine, "cr_suspended", False) and (frame := coroutine.cr_frame):  # type: ignore[union-attr]
            found.append(_POSITION(frame))
            coroutine = coroutine.cr_await  # type: ignore[union-attr]
        return found[::-1]

    return stack


def has_begun(code: CodeType, offset: int) -> bool:
    """False for a frame that has only just been entered."""
    return offset >= 0 and _opname(code, offset) != "RESUME"


def _opname(code: CodeType, offset: int) -> str:
    return dis.opname[code.co_code[max(offset, 0)]]


@lru_cache(maxsize=4096)
def called_name(code: CodeType, offset: int) -> str:
    """The last name in what an instruction calls, such as `asarray`. Empty if it calls nothing."""
    if "CALL" not in _opname(code, offset):
        return ""
    earlier = [*takewhile(lambda x: x.offset <= offset, _instructions(code))]
    start = _start_of(earlier[-1])
    loads = (x for x in reversed(earlier) if "LOAD" in x.opname and _start_of(x) == start)
    return next((x.argval for x in loads if isinstance(x.argval, str)), "")


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [*dis.get_instructions(code)]


def _start_of(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions[0], instruction.positions[2])


@atexit.register
def _stop_all() -> None:
    for sampler in [*_samplers.values()]:
        sampler.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_switch.restore)
