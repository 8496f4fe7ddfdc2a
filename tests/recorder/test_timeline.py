"""The timeline of real programs. A plant repeats until it is sampled, however slow the machine."""

import asyncio
import bdb
import cProfile
import gc
import pstats
import queue
import sys
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.linen.dtypes import promote_dtype

import jaxinspect as ji
from jaxinspect.model import Trace
from jaxinspect.pysource import sampling
from jaxinspect.recorder.step_clock import StepClock
from jaxinspect.recorder.timeline import readings
from jaxinspect.recorder.timeline.stretches import MOST_STRETCHES, Stretches
from jaxinspect.recording import log_in

tiny = jax.jit(lambda x: x + 1)


@pytest.fixture
def until_seen():
    """Repeats some work until a sample has charged its line with this kind, or fails."""

    def run(recording, kind, text, work):
        deadline = time.monotonic() + 60
        while not any(
            x.kind == kind and text in x.location.text for x in recording.timeline.by_line
        ):
            assert time.monotonic() < deadline, str(recording.timeline)
            for _ in range(3):
                work()

    return run


def assert_adds_up(recording):
    timeline = recording.timeline
    assert sum(timeline.by_kind.values()) == pytest.approx(log_in(recording).seconds, abs=1e-6)
    rest = timeline.overhead_s + timeline.paused_s + timeline.unattributed_s
    assert sum(x.seconds for x in timeline.by_line) + rest == pytest.approx(timeline.seconds)
    assert min(timeline.by_kind.values()) >= 0


def kinds_at(recording, text):
    return {x.kind for x in recording.timeline.by_line if text in x.location.text}


@pytest.fixture(scope="module")
def heavy():
    x = jnp.ones((384, 384))
    step = jax.jit(lambda x: jnp.tanh(jnp.tanh(x @ x) @ x).sum())
    step(x)
    return lambda: step(x)


def test_each_kind_of_work_is_charged_to_its_line(until_seen, heavy):
    x, host = jnp.ones(3), np.ones((1500, 1500))

    def slow_to_trace(x):
        time.sleep(0.01)
        return x

    def dispatch():
        for _ in range(300):
            tiny(x)

    def eager():
        for _ in range(100):
            jnp.sin(x)

    def load():
        time.sleep(0.005)

    def fresh():
        return jax.jit(lambda x: slow_to_trace(x) * time.perf_counter())(x)

    with ji.record() as recording:
        until_seen(recording, "python", "time.sleep(0.005)", load)
        until_seen(recording, "tracing", "jax.jit(lambda", fresh)
        until_seen(recording, "compiling", "jax.jit(lambda", fresh)
        until_seen(recording, "dispatch", "tiny(x)", dispatch)
        until_seen(recording, "eager", "jnp.sin(x)", eager)
        until_seen(recording, "transfer", "device_put", lambda: jax.device_put(host))
        until_seen(recording, "waiting", "float(", lambda: float(heavy()))
        until_seen(recording, "waiting", ".item()", lambda: heavy().item())
        until_seen(recording, "waiting", "until_ready", lambda: heavy().block_until_ready())

    assert_adds_up(recording)
    assert kinds_at(recording, "time.sleep(0.005)") == {"python"}
    assert kinds_at(recording, "time.sleep(0.01)") == set(), "A trace is charged to its caller."
    assert "eager" not in kinds_at(recording, "tiny(x)")
    assert recording.timeline.overhead_s > 0
    assert recording.timeline.device_busy_s > 0


def test_the_cost_of_recording_is_on_no_line(monkeypatch):
    x = tiny(jnp.ones(3))
    monkeypatch.setattr(
        "jaxinspect.recorder.call_buffer.CallBuffer.add_call", lambda *_: time.sleep(0.05)
    )
    with ji.record() as recording:
        for _ in range(10):
            tiny(x)

    assert recording.timeline.overhead_s > 0.25
    assert kinds_at(recording, "time.sleep") == set()
    assert_adds_up(recording)


def test_hooks_that_no_sample_falls_in_are_taken_out_of_calls_and_not_out_of_python(monkeypatch):
    """Made-up samples, 10 ms apart, alternate between a loader and an operation."""
    now, spent = [0.0], [0.0]
    monkeypatch.setattr(sampling.Sampler, "start", lambda _: None)
    monkeypatch.setattr("jaxinspect.hooks.events.overhead_clock", lambda: lambda: spent[0])
    monkeypatch.setattr("jaxinspect.recorder.log_writer.LogWriter.now", lambda _: now[0])
    loader = [(kinds_at.__code__, 4)]
    operation = [(jnp.reshape.__code__, 20), (assert_adds_up.__code__, 4)]
    with ji.record() as recording:
        for stack in [loader, operation] * 50:
            now[0] += 0.01
            spent[0] += 0.004
            recording._live._recorder.timeline._take_sample(sampling.Sample(stack, 0.01, 0, 0, 0))

    rows = {x.kind: x.seconds for x in recording.timeline.by_line}
    assert rows == pytest.approx({"python": 0.5, "eager": 0.1})
    assert recording.timeline.overhead_s == pytest.approx(0.4)


@pytest.mark.parametrize("native_s", [0.004, 0.012, 0.1])
def test_native_code_that_holds_samples_up_gets_its_true_share(native_s):
    """Each turn keeps the GIL for nine tenths of its time."""
    turn, last, due, seen = native_s / 0.9, 0.0, 0.003, 0.0
    while last < 3000 * max(turn, 0.01):
        is_native = due % turn < native_s
        now = due - due % turn + native_s if is_native else due
        moment, due = sampling._moments_around(now, due, 0.01)
        assert moment <= now < due
        seen, last = seen + is_native * (moment - last), moment
    assert seen / last == pytest.approx(0.9, abs=0.02)


def test_a_stack_is_read_before_its_thread_can_run_again(monkeypatch):
    """The first Python that the sampler runs lets the program go on, as a lost GIL would."""
    may_go_on, has_gone_on, stacks = threading.Event(), threading.Event(), queue.Queue()
    restore = sampling._switch.restore

    def lose_the_gil():
        may_go_on.set()
        has_gone_on.wait()
        restore()

    def loader():
        sampler.start()
        may_go_on.wait()

    monkeypatch.setattr(sampling._switch, "restore", lose_the_gil)
    sampler = sampling.Sampler(lambda x: stacks.put(x.stack), stacks.put)
    loader()
    has_gone_on.set()
    first = stacks.get()
    sampler.stop()
    assert loader.__code__ in [code for code, _ in first]


def test_asking_jax_for_an_arrays_type_is_no_eager_operation():
    def work_in(function):
        stack = [(function.__code__, 20), (assert_adds_up.__code__, 4)]
        return readings.StackReader().read(stack, list).work

    assert work_in(jax.typeof) is readings.Work.PYTHON
    assert work_in(jnp.reshape) is readings.Work.EAGER


def test_a_library_that_only_coerces_an_array_sends_nothing():
    def work_in(*functions):
        stack = [(x.__code__, 20) for x in (*functions, assert_adds_up)]
        return readings.StackReader().read(stack, list).work

    bind, library = jax.lax.sin_p.bind, promote_dtype
    assert work_in(jnp.array, library) is readings.Work.EAGER
    assert work_in(bind, jnp.array, library) is readings.Work.SENDING
    assert work_in(jnp.array) is readings.Work.SENDING


def test_the_slowest_step_is_found_with_its_line():
    x = tiny(jnp.ones(3))
    with ji.record() as recording:
        for number in range(200):
            time.sleep(1.5 * (number == 150))
            x = tiny(x)

    slowest = recording.timeline.slowest_step
    assert (slowest.number, slowest.name) == (150, "<lambda>") and slowest.seconds >= 1.5
    assert "time.sleep" in slowest.by_line[0].location.text
    assert sum(slowest.by_kind.values()) == pytest.approx(slowest.seconds)


def test_other_threads_and_generators_leave_the_sums_right(until_seen):
    x, done = jnp.ones(3), threading.Event()

    def compute():
        while not done.is_set():
            tiny(x)

    def batches():
        while True:
            time.sleep(0.004)
            yield x

    with ji.record() as recording:
        worker, loader = threading.Thread(target=compute), batches()
        worker.start()
        try:
            until_seen(recording, "python", "time.sleep(0.004)", lambda: next(loader))
        finally:
            done.set()
            worker.join()

    assert_adds_up(recording)
    assert kinds_at(recording, "tiny(x)") == set()


def test_a_wait_for_another_thread_is_told_from_work():
    def is_queued(text):
        activities = recording.timeline._host.activities
        return {x.is_queued for x in activities if x.location and text in x.location.text}

    waits, works = "pool.submit", "sleep(0.02)"
    with ThreadPoolExecutor(1) as pool, ji.record() as recording:
        while not (True in is_queued(waits) and is_queued(works)):
            pool.submit(time.sleep, 0.01).result()
            time.sleep(0.02)
            assert recording.timeline.seconds < 60

    assert is_queued(works) == {False}
    assert kinds_at(recording, waits) == {"python"}


def test_the_time_of_an_await_goes_to_its_line():
    async def main():
        with ji.record() as recording:
            while not kinds_at(recording, "await asyncio"):
                await asyncio.sleep(0.02)
                assert recording.timeline.seconds < 60
        return recording

    assert_adds_up(asyncio.run(main()))


def test_a_debuggers_pause_is_on_no_line_and_the_debugger_goes_on_working():
    import pdb

    class Pausing(pdb.Pdb):
        def cmdloop(self):
            while not recording.timeline.paused_s and recording.timeline.seconds < 60:
                waiting.wait(0.02)
            self.set_continue()

    waiting, before = threading.Event(), sys.gettrace()
    try:
        with ji.record() as recording:
            debugger = Pausing(nosigint=True, readrc=False)
            bdb.Bdb.set_trace(debugger, sys._getframe())
            tiny(1.0)
    finally:
        sys.settrace(before)

    assert recording.timeline.paused_s > 0
    assert_adds_up(recording)


def test_an_interrupt_ends_the_sampler_and_leaves_python_as_it_was():
    before = sys.getswitchinterval(), gc.isenabled(), threading.enumerate()
    with pytest.raises(KeyboardInterrupt), ji.record() as recording:
        tiny(1.0)
        assert threading.enumerate() == before[2]
        time.sleep(0.05)
        raise KeyboardInterrupt

    assert not sampling._samplers
    assert (sys.getswitchinterval(), gc.isenabled()) == before[:2]
    assert_adds_up(recording)


def test_the_programs_own_settings_stand(until_seen):
    before = sys.getswitchinterval()
    try:
        with ji.record(), ji.record() as recording:
            gc.disable()
            sys.setswitchinterval(0.02)
            until_seen(recording, "python", "time.sleep", lambda: time.sleep(0.01))
            assert not gc.isenabled()
        assert sys.getswitchinterval() == pytest.approx(0.02)
    finally:
        gc.enable()
        sys.setswitchinterval(before)


def test_a_profiler_and_a_tracer_keep_working(until_seen):
    def load():
        time.sleep(0.005)

    seen, before = [], sys.gettrace()
    sys.settrace(tracer := lambda frame, *_: seen.append(frame.f_code.co_name))
    try:
        with cProfile.Profile() as profiler, ji.record() as recording:
            until_seen(recording, "python", "time.sleep", load)
            assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)

    assert pstats.Stats(profiler).get_stats_profile().func_profiles["load"].ncalls == str(
        seen.count("load")
    )


def test_a_save_while_recording_holds_the_timeline_so_far(tmp_path, until_seen):
    with ji.record() as recording:
        tiny(1.0)
        until_seen(recording, "python", "time.sleep", lambda: time.sleep(0.01))
        saver = threading.Thread(target=recording.save, args=[tmp_path / "run.jir"])
        saver.start()
        saver.join()

    assert "python" in kinds_at(ji.load(tmp_path / "run.jir"), "time.sleep")
    recording.save(tmp_path / "run.jir")
    assert str(ji.load(tmp_path / "run.jir").timeline) == str(recording.timeline)
    recording.save(tmp_path / "run.jir", source=False)
    assert ji.load(tmp_path / "run.jir").timeline is None


def test_a_million_steps_take_bounded_room_and_keep_the_slowest():
    seconds = np.random.default_rng(0).uniform(0.001, 0.003, 1_000_000)
    seconds[654_321] = 2.0
    clock, times = StepClock(), np.cumsum(seconds)
    for chunk in np.array_split(times, 333):
        clock.ticks.extend(array("d", chunk))
        clock.digest()

    steps = clock.steps(Trace(0, "step", "jit", None, None), origin=0.0)
    assert steps.count == 1_000_000 and len(steps.numbers) <= 1025 and not clock.ticks
    assert steps.numbers[steps.slowest()] == 654_321
    np.testing.assert_allclose(steps.seconds, seconds[steps.numbers], atol=1e-6)
    np.testing.assert_allclose(steps.starts, times[np.array(steps.numbers) - 1], atol=1e-5)


def test_thinned_stretches_keep_their_shares_and_the_slowest_steps_detail():
    draw, stretches, now = np.random.default_rng(0), Stretches(), 0.0
    spared = 0.0, 0.0
    for number in range(60_000):
        label = "rare" if number == 100 else "ab"[int(draw.random() < 0.25)]
        spared = (now, now + 0.01) if number == 100 else spared
        stretches.add(now := now + 0.01, label, 0.001)
        if stretches.is_full:
            stretches.thin(spared)

    ends, labels, overheads = map(np.array, zip(*stretches.copy(), strict=True))
    seconds = np.diff(ends, prepend=0)
    assert len(ends) <= MOST_STRETCHES and ends[-1] == pytest.approx(now)
    assert seconds[labels == "b"].sum() / now == pytest.approx(0.25, abs=0.04)
    assert seconds[labels == "rare"].sum() == pytest.approx(0.01)
    assert overheads.sum() == pytest.approx(60)
