"""Checkpoints and replay on a donated trainer, with default settings."""

import json
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from statistics import median
from unittest import mock

import jax
import numpy as np
from harness import Figure, ratio, seconds
from workloads import trainer

import jaxinspect as ji
from jaxinspect.runtime import arrays

_MIB = 2**20
_TURNS, _TURN = 170, 50
"""How many turns, and the steps in each."""
_JUST_BEFORE_S = 0.05


def _is_found(recording: ji.Recording, step: int) -> bool:
    first = recording.diagnose()[0]
    return bool(first.location and first.location.text.endswith("# <- here") and first.step == step)


def _short_run() -> Figure:
    state = trainer.start(1024)

    def plain() -> None:
        nonlocal state
        state, _ = trainer.run(trainer.train_step, state, 300)

    def recorded() -> None:
        with ji.record():
            plain()

    return Figure("300 steps at width 1,024, recorded ÷ plain", ratio(recorded, plain, 7), 1.05)


def _long_run() -> Iterator[Figure]:
    """The machine's speed drifts over minutes, so a plain run and a recorded one take turns.

    Two processes differ by a percent or two even so, and therefore each makes both runs.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    recorded = plain = diagnosis = 0.0
    with ExitStack() as stack:
        processes = []
        for ways in (("recorded", "plain"), ("plain", "recorded")):
            command = [sys.executable, __file__, "turns", *ways]
            processes.append(process := stack.enter_context(subprocess.Popen(command, **pipes)))
            stack.callback(process.kill)
            process.stdout.readline()
        for recording, other in (processes, processes[::-1]):
            for _ in range(_TURNS):
                recorded += _one_turn(recording)
                plain += _one_turn(other)
            diagnosis += _one_turn(recording)
    steps = f"{_TURNS * _TURN:,} steps at width 1,024 ({recorded / 2:.0f} s)"
    yield Figure(f"{steps}, recorded ÷ plain", recorded / plain, 1.02)
    yield Figure("`diagnose()` ÷ that run, with a NaN near its end", diagnosis / recorded, 0.25)


def _one_turn(process: subprocess.Popen[str]) -> float:
    """It is stopped in between, or its sampler would slow the other's turn."""
    process.send_signal(signal.SIGCONT)
    print(file=process.stdin, flush=True)
    taken = float(process.stdout.readline())
    process.send_signal(signal.SIGSTOP)
    return taken


def _late_nans() -> Iterator[Figure]:
    _diagnosis_of_nan_after(0)  # The first compiles what a diagnosis needs.
    rounds = [_diagnosis_of_nan_after(20_000) / _diagnosis_of_nan_after(2_000) for _ in range(5)]
    yield Figure(
        "`diagnose()` of a NaN after step 20,000 ÷ after 2,000, width 128", median(rounds), 1.5
    )


def _diagnosis_of_nan_after(steps: int) -> float:
    """The NaN comes just before a checkpoint is due, where its replay is the longest."""
    state, step = trainer.start(128), 0
    with ji.record() as recording:
        log = recording._live.runs.call_buffer.log
        while step < steps or log.due - time.perf_counter() > _JUST_BEFORE_S:
            state, _ = trainer.train_step(state, trainer.batch(128, step))
            step += 1
        trainer.run(trainer.train_step, state, 50, 0)
    taken = seconds(recording.diagnose)
    assert _is_found(recording, step), recording.findings
    return taken


def _in_a_process(*words: str) -> dict[str, float]:
    done = subprocess.run([sys.executable, __file__, *words], capture_output=True, check=True)
    return json.loads(done.stdout)


def _large_run() -> Iterator[Figure]:
    plain, recorded = _in_a_process("large", "plain"), _in_a_process("large", "recorded")
    yield Figure("NaNs missed at width 4,800 (1.1 GB, donated)", 1 - recorded["found"], 0, "")
    yield Figure(
        "Its extra peak memory while recording",
        (recorded["peak"] - plain["peak"]) / _MIB,
        256,
        " MiB",
    )
    yield Figure(
        "Its extra arrays on the device", (recorded["live"] - plain["live"]) / _MIB, 88, " MiB"
    )


def _reads_between_checkpoints() -> Figure:
    """The CPU stands in for an accelerator, where reading an array that is not ready blocks."""
    blocking, read = [], arrays.host_view

    def counted(array: jax.Array) -> object:
        is_remote = isinstance(array, jax.Array)
        blocking.append(is_remote and (not array.is_ready() or array.nbytes > 256))
        return read(array)

    state = trainer.start(512)
    with (
        mock.patch.object(arrays, "is_on_cpu", return_value=False),
        mock.patch.object(arrays, "host_view", counted),
        mock.patch.object(arrays, "host_blocks", side_effect=arrays.host_blocks) as copies,
        ji.record() as recording,
    ):
        trainer.run(trainer.train_step, state, 500)
    in_checkpoints = len(recording._live.runs.call_buffer.log.intervals) * len(
        jax.tree.leaves(state)
    )
    count = sum(blocking) + copies.call_count - in_checkpoints
    return Figure(
        "Blocking reads outside checkpoints in 500 steps, on a mock accelerator", count, 0, ""
    )


def figures() -> Iterator[Figure]:
    yield _short_run()
    yield from _long_run()
    yield from _late_nans()
    yield from _large_run()
    yield _reads_between_checkpoints()
    extra = _in_a_process("solve")["extra"] / _MIB
    yield Figure(
        "Extra peak memory of `diagnose()` on a Diffrax solve of 50 numbers", extra, 512, " MiB"
    )


def _take_turns(ways: list[str]) -> None:
    """Each line of input starts a turn, and is answered with its seconds."""
    trainer.run(trainer.train_step, trainer.start(1024), 2)
    print(flush=True)
    for way in ways:
        input()
        state = jax.block_until_ready(trainer.start(1024))
        began = time.perf_counter()
        with ji.record() if way == "recorded" else nullcontext() as recording:
            for _ in range(_TURNS - 1):
                state, _ = trainer.run(trainer.train_step, state, _TURN)
                print((ended := time.perf_counter()) - began, flush=True)
                input()
                began = time.perf_counter()
                if recording:  # The wait is no part of the run, so it brings no checkpoint nearer.
                    recording._live.runs.call_buffer.log.due += began - ended
            trainer.run(trainer.train_step, state, _TURN, _TURN - 10)
        print(time.perf_counter() - began, flush=True)
        if recording:
            input()
            diagnosis = seconds(recording.diagnose)
            assert _is_found(recording, _TURNS * _TURN - 10), recording.findings
            print(diagnosis, flush=True)
    input()


def _run_large(is_recorded: bool) -> None:
    state, live = trainer.start(4800), [0]

    def step(*args: object) -> object:
        results = jax.block_until_ready(trainer.train_step(*args))
        live.append(sum(x.nbytes for x in jax.live_arrays()))
        return results

    with ji.record() if is_recorded else nullcontext() as recording:
        trainer.run(step, state, 30, 25)
    peak = _peak_bytes()
    print(
        json.dumps(
            {"peak": peak, "live": max(live), "found": is_recorded and _is_found(recording, 25)}
        )
    )


def _solve() -> None:
    import diffrax

    def field(_t: float, y: jax.Array, _args: None) -> jax.Array:
        return y[np.roll(np.arange(50), 1)] - y**3

    with ji.record() as recording:
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
        problem = (
            diffrax.ODETerm(field),
            diffrax.Kvaerno5(),
            0,
            5,
            0.1,
            jax.numpy.linspace(0, 1, 50),
        )
        jax.block_until_ready(diffrax.diffeqsolve(*problem, stepsize_controller=controller))
    before = _peak_bytes()
    recording.diagnose()
    print(json.dumps({"extra": _peak_bytes() - before}))


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["turns", *ways]:
            _take_turns(ways)
        case ["solve"]:
            _solve()
        case ["large", way]:
            _run_large(way == "recorded")
