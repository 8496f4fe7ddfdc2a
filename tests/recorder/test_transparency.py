"""Watching changes nothing."""

import gc
import os
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical, entries, ops, tree
from workloads import gpt

import jaxinspect as ji
from jaxinspect._jax import shims
from jaxinspect.hooks import active_traces
from jaxinspect.recorder.traces import Traces


def fresh(function):
    return lambda *args: function(*args)


def test_results_are_bit_identical():
    params, tokens = gpt.init(1), gpt.batch()
    plain = jax.jit(jax.value_and_grad(fresh(gpt.loss)))(params, tokens)
    with ji.record():
        recorded = jax.jit(jax.value_and_grad(fresh(gpt.loss)))(params, tokens)

    assert_identical(recorded, plain)


def test_the_lowered_program_is_the_same_down_to_its_operation_names():
    def lowered():
        text = (
            jax.jit(jax.grad(fresh(gpt.loss)))
            .lower(gpt.init(1), gpt.batch())
            .as_text(debug_info=True)
        )
        names = {line.split('"')[1] for line in text.splitlines() if 'loc("jit(' in line}
        return [
            line.partition(" loc(")[0] for line in text.splitlines() if not line.startswith("#loc")
        ], names

    plain = lowered()
    with ji.record():
        assert lowered() == plain


def test_nothing_traces_or_compiles_twice_before_during_or_after(x):
    runs, compiles = [], []
    step = jax.jit(lambda x: (runs.append(1), x * 2)[1])
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append(event)
    )
    try:
        with ji.record() as first:
            step(x)
        step(x)
        with ji.record() as second:
            step(x)
        first.to_html(), second.to_html()
        step(x)
    finally:
        jax.monitoring.clear_event_listeners()

    assert len(runs) == 1
    assert sum(event.endswith("backend_compile_duration") for event in compiles) == 1


def test_a_function_whose_jaxpr_was_evicted_is_not_traced_to_be_shown(x):
    from jax._src import pjit
    from jax._src.interpreters import partial_eval

    runs = []
    step = jax.jit(lambda x: (runs.append(1), x * 2)[1])
    step(x)
    pjit._infer_params_cached.cache_clear()
    (getattr(pjit, "_create_pjit_jaxpr", None) or partial_eval.trace_to_jaxpr).cache_clear()
    with ji.record() as recording:
        step(x)

    assert len(runs) == 1
    assert [(e.cache, e.hits, e.warm) for e in recording.cache_entries] == [("compile", 1, True)]


def jax_attributes():
    modules = [module for name, module in sys.modules.items() if name.startswith("jax._src")]
    owners = modules + [
        x for module in modules for x in vars(module).values() if isinstance(x, type)
    ]
    owners += [x for module in modules for name, x in vars(module).items() if name.endswith("_p")]
    found = {
        (id(o), name): x
        for o in owners
        for name, x in getattr(o, "__dict__", {}).items()
        if callable(x)
    }
    return (
        found,
        [shims.post_hook_slot(is_global=x).get() for x in (True, False)],
        jax.debug_nans._update_global_hook,
    )


def test_jax_is_restored_on_exit_and_on_error(x):
    jax.jit(lambda x: x)(x)
    before = jax_attributes()
    with pytest.raises(ZeroDivisionError), ji.record():
        assert jax_attributes() != before
        jax.jit(lambda x: 1 / 0)(x)

    assert jax_attributes() == before


def test_an_error_is_the_same_with_none_of_our_frames(x):
    def failure():
        with pytest.raises(TypeError) as caught:
            jax.jit(jax.grad(lambda x: x @ jnp.ones(3)))(x)
        return str(caught.value), [frame.name for frame in traceback.extract_tb(caught.tb)]

    with jax._src.config.traceback_filtering("remove_frames"):
        plain = failure()
        with ji.record():
            assert failure() == plain


@pytest.mark.parametrize("is_set_first", [True, False])
def test_jaxs_own_nan_check_still_works_on_the_fast_path(is_set_first, x):
    log = jax.jit(lambda x: jnp.log(x))
    negative, contexts = -x, [jax.debug_nans(True), ji.record()]
    first, second = contexts if is_set_first else contexts[::-1]
    with first, second:
        log(x), log(x)
        with pytest.raises(FloatingPointError):
            log(negative)


def test_a_transfer_guard_sees_no_copy_of_ours():
    @partial(jax.jit, donate_argnums=0)
    def step(count, x):
        return count + 1, jnp.log(x - count)

    with ji.record() as recording, jax.transfer_guard("disallow"):
        count, x = jax.device_put((np.float32(0), np.float32(5.5)))
        for _ in range(9):
            count, _ = step(jnp.negative(jnp.negative(count)), x)
    assert [(x.kind, x.step) for x in recording.diagnose()] == [("nonfinite", 6)]


def test_the_leak_checker_sees_no_leak_of_ours(x):
    def loss(x):
        scaled = jax.custom_jvp(lambda y: y * 2)
        scaled.defjvp(lambda primals, tangents: (primals[0] * 2, tangents[0] * 2))
        total = jax.lax.scan(lambda total, item: (total + scaled(item), item), x[0], x)[0]
        return total + jax.vmap(lambda item: item * total)(x).sum() + jax.jit(lambda: x.sum())()

    with jax.checking_leaks(), ji.record() as recording:
        jax.jit(jax.grad(loss))(x)
        jax.grad(loss)(x)

    assert "scan" in ops(recording.traces[0].graph)


@pytest.mark.parametrize("max_bytes", [0, 2**20])
def test_tracers_are_not_kept_alive_nor_arrays_without_a_budget(x, max_bytes):
    references = []

    def loss(x):
        references.append(weakref.ref(x))
        return jnp.sum(x * x)

    with ji.record(max_bytes=max_bytes) as recording:
        for run in (jax.jit(loss), jax.grad(loss), jax.jit(jax.grad(loss)), jax.vmap(loss)):
            for _ in range(3):
                argument = x + 1
                references += [weakref.ref(argument), weakref.ref(run(argument))]
        del argument
        gc.collect()
        alive = [reference() for reference in references if reference() is not None]
        assert not any(isinstance(value, jax.core.Tracer) for value in alive)
        assert bool(alive) == bool(max_bytes)
    assert recording.traces


def test_arrays_that_functions_close_over_are_kept_only_up_to_a_budget():
    references = []
    with ji.record(max_bytes=0) as recording:
        for seed in range(12):
            table = jnp.full(2**22, seed, "float32")  # 16 MiB
            references.append(weakref.ref(table))
            jax.eval_shape(lambda table=table: jax.jit(lambda: table.sum())())
        del table
        jax.clear_caches()
        gc.collect()
        assert sum(reference() is not None for reference in references) <= 4
    assert all("reduce_sum" in ops(trace.graph) for trace in recording.traces)


def test_nested_recordings_each_see_their_own_span(x):
    step = jax.jit(lambda x: x + 1)
    with ji.record() as outer:
        step(x)
        with ji.record() as inner:
            step(x)
            step(x)
        step(x)

    assert [(e.warm, e.hits) for e in entries(outer, "compile")] == [(False, 3)]
    assert [(e.warm, e.hits) for e in entries(inner, "compile")] == [(True, 2)]


def test_a_recording_can_begin_inside_a_trace(x):
    recordings = []

    @jax.jit
    def outer(x):
        with ji.record() as recording:
            recordings.append(recording)
            return jax.vmap(lambda item: jnp.cos(item))(x)

    outer(x)
    assert tree(recordings[0]) == ["vmap <lambda>"]
    assert ops(recordings[0].traces[0].graph) == ["cos"]


def work(size, barrier):
    def inner(x):
        barrier.wait(timeout=30)  # Every thread is now in the middle of a trace.
        return x.sum()

    step = jax.jit(jax.grad(inner))
    for _ in range(50):
        step(jnp.ones(size))


def test_threads_report_to_the_recording_with_their_own_trees():
    barrier = threading.Barrier(4)
    with ji.record() as recording, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5), [barrier] * 4))

    gradients = [trace for trace in recording.traces if trace.kind == "grad"]
    assert len(gradients) == 4
    assert all(
        x.thread == x.parent.thread and x.arguments["x"].shape == x.parent.arguments["x"].shape
        for x in gradients
    )
    assert [entry.hits for entry in entries(recording, "compile")] == [49] * 4


def test_threads_with_their_own_recordings_do_not_see_each_other():
    barrier = threading.Barrier(2)

    def recorded(size):
        with ji.record() as recording:
            work(size, barrier)
        return {trace.arguments["x"].shape for trace in recording.traces}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(recorded, [5, 6])) == [{(5,)}, {(6,)}]


def test_an_interrupt_passes_through_and_leaves_jax_usable(x):
    def interrupted(x):
        jnp.sin(x)
        raise KeyboardInterrupt

    before = jax_attributes()
    with pytest.raises(KeyboardInterrupt), ji.record() as recording:
        jax.jit(jax.grad(interrupted))(x)

    assert [trace.error for trace in recording.traces] == ["KeyboardInterrupt"] * 2
    assert jax_attributes() == before
    assert active_traces.current() is None
    with ji.record() as again:
        jax.jit(lambda x: x)(x)
    assert again.traces[0].parent is None


def test_a_missing_hook_is_one_warning_and_the_rest_still_works(monkeypatch, x):
    from jax._src import api, callback

    monkeypatch.delattr(callback, "io_callback_impl")
    monkeypatch.setattr(api, "_post_hook_state", object(), raising=False)
    original = callback.pure_callback_impl
    with pytest.warns(RuntimeWarning) as caught, ji.record() as recording:
        assert callback.pure_callback_impl is original
        jax.jit(lambda x: x + 1)(x)

    (warning,) = caught
    assert "fast-path hits, callback calls" in str(warning.message)
    assert "callback.io_callback_impl" in str(warning.message)
    assert ops(recording.traces[0].graph) == ["add"]


def test_a_fault_of_ours_is_one_warning_and_the_program_runs_on(monkeypatch, x):
    monkeypatch.setattr(Traces, "_begin", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught, ji.record():
        results = [jax.jit(lambda x: x + 1)(x) for _ in range(3)]

    assert len(caught) == 1
    assert_identical(results, [x + 1] * 3)


def test_a_warning_made_an_error_does_not_replace_the_programs_own(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(ZeroDivisionError), ji.record(max_traces=0):
            jax.jit(lambda x: 1 / 0)(x)


def test_recording_needs_only_jax_and_importing_does_not_even_need_that():
    script = """
import sys
for name in ("IPython", "anywidget", "graphviz", "graphlay", "pygments", "traitlets"):
    sys.modules[name] = None
import jaxinspect
assert "jax" not in sys.modules
import jax
with jaxinspect.record() as recording:
    jax.jit(lambda x: x + 1)(1.0)
print(recording)
"""
    run = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", script],
        capture_output=True,
        text=True,
        env=os.environ,
    )
    assert run.returncode == 0, run.stderr
    assert "1 trace · 1 compile" in run.stdout.splitlines()[0]


def test_many_threads_tracing_new_functions_do_not_deadlock():
    script = """
import sys, jax, jaxinspect
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
def trace(rows):
    for columns in range(40):
        jax.eval_shape(lambda x: x.sum() + 1, jax.ShapeDtypeStruct((rows, columns), "float32"))
with jaxinspect.record() as recording, ThreadPoolExecutor(4) as pool:
    list(pool.map(trace, range(4)))
print(len(recording.traces))
"""
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
    assert subprocess.check_output(command, text=True, timeout=120) == "160\n"


def test_loading_the_recorder_makes_no_warm_function_compile_again():
    """Some of JAX's modules add to the key of its caches when they are imported."""
    script = (
        "import jax, jaxinspect as ji\n"
        "traces = []\n"
        "f = jax.jit(lambda x: traces.append(1) or jax.numpy.log(x))\n"
        "f(-1.0)\n"
        "with ji.record() as recording: f(-1.0)\n"
        "recording.diagnose(), recording.to_html(), f(-1.0)\n"
        "assert traces == [1]"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)


def test_the_arguments_of_a_call_that_compiles_die_without_the_garbage_collector():
    state = jax.numpy.ones(3)
    first = weakref.ref(state)
    gc.disable()
    try:
        with ji.record(max_bytes=0):
            state = jax.jit(lambda x: x + 1)(state)
            assert first() is None
    finally:
        gc.enable()


def test_a_collection_that_lets_the_sampler_run_does_not_deadlock():
    """Before Python 3.12 a collection can start inside `sys._current_frames`, under its lock."""
    script = """
import gc, threading, time, jax, jaxinspect
def idle():
    threading.Event().wait()
def yield_to_the_sampler(phase, _):
    time.sleep(0.005)
with jaxinspect.record():
    for _ in range(8):
        threading.Thread(target=idle, daemon=True).start()
    gc.callbacks.append(yield_to_the_sampler)
    gc.set_threshold(1)
    jaxinspect.hooks.jit_caches.all_keys()
    gc.callbacks.clear()
    gc.set_threshold(700)
print("ended")
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "ended\n"
    )
