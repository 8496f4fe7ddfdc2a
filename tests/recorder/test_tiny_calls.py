"""Tiny calls are logged in bulk, and a recording tells of them what it tells of any other."""

import gc
import random
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_identical

import jaxinspect as ji
from jaxinspect.recorder.call_buffer import CallBuffer
from jaxinspect.recorder.entries import RecordedFunction
from jaxinspect.runtime import arrays

CALLS = 4000


@pytest.fixture
def skimmed(monkeypatch):
    """How many calls of each batch skipped the window."""
    counts, add_finite = [], RecordedFunction.add_finite

    def counted(function, steps, *rest):
        counts.append(len(steps))
        add_finite(function, steps, *rest)

    monkeypatch.setattr(RecordedFunction, "add_finite", counted)
    # A sample can cut a batch short. So can a collection, after which closures are read again.
    monkeypatch.setattr("jaxinspect.pysource.sampling.Sampler.start", lambda _: None)
    gc.disable()
    yield counts
    gc.enable()


@pytest.fixture(params=["cpu", "mock accelerator"])
def anywhere(request, monkeypatch):
    if request.param != "cpu":
        monkeypatch.setattr(arrays, "is_on_cpu", lambda _: False)
        if jax.__version_info__[:2] == (0, 11):  # There, to send a CPU's array bars its donation.
            monkeypatch.setattr(arrays, "send_to_host", lambda _: None)


def hits_of(recording, name):
    return [x.hits for x in recording.cache_entries if (x.name, x.cache) == (name, "compile")]


def assert_calls_come_back(recording, name, seen, steps):
    for step in steps:
        args, _ = recording.program(name, step=step).arguments
        assert_identical([*map(np.asarray, jax.tree.leaves(args))], seen[step])


def copies(*args):
    return [np.array(x) for x in jax.tree.leaves(args)]


@pytest.mark.parametrize("irregularity", [0, 0.002, 0.3])
def test_a_loop_of_calls_and_operations_is_replayed_and_counted(irregularity, skimmed, anywhere):
    @jax.jit
    def move(state, push):
        return {"x": jnp.sin(state["x"]) + push}, state["x"].sum()

    @jax.jit
    def mix(a, b):
        return (a + b) / 2

    rng, seen, totals = random.Random(0), {"move": [], "mix": []}, []
    short, long, other = {"x": jnp.arange(3.0)}, {"x": jnp.arange(5.0)}, jnp.ones(3)
    with ji.record() as recording:
        for _ in range(CALLS // 4):
            for state in (short, long) if rng.random() >= irregularity else (short,):
                push = jax.block_until_ready(jnp.cos(state["x"]) * 0.5)
                seen["move"].append(copies(state, push))
                moved, total = move(state, push)
                state.update(moved)
                totals.append(np.array(total))
            # The same line takes now a result of this turn, and now an older one.
            first = short["x"] if rng.random() >= irregularity else other
            seen["mix"].append(copies(first, other))
            other = mix(first, other).block_until_ready()

    assert sum(skimmed) > CALLS // 4
    assert sum(hits_of(recording, "move")) == len(totals) - 2
    assert hits_of(recording, "mix") == [CALLS // 4 - 1]
    np.testing.assert_array_equal(recording.history("move").results["result[1]"], totals)
    for name, calls in seen.items():
        assert_calls_come_back(recording, name, calls, rng.sample(range(len(calls)), 4))
    assert not recording.findings


def test_a_line_that_turns_from_a_given_array_to_its_own_results(skimmed):
    add, x, seen = jax.jit(lambda x: x + 1), jnp.zeros(2), []
    with ji.record() as recording:
        y = x
        for number in range(CALLS):
            seen.append(copies(y if number > 2500 else x))
            y = add(y if number > 2500 else x).block_until_ready()

    assert sum(skimmed) > CALLS // 2
    assert_calls_come_back(recording, "<lambda>", seen, (2000, 2500, 2502, 3200, 3999))


@pytest.mark.parametrize("failing", [1800, 2345, 3990])
@pytest.mark.parametrize("size", [(), (3,), (1000,)])
def test_a_nan_after_many_healthy_batches_is_found(failing, size, skimmed):
    @jax.jit
    def step(left):
        return left - 1 + 0 * jnp.sqrt(left)  # <- here

    left = jnp.full(size, failing - 1.0, jnp.float32)
    with ji.record() as recording:
        for _ in range(CALLS):
            left = jax.block_until_ready(step(left))

    [finding] = recording.diagnose()
    assert skimmed and finding.step == failing and finding.location.text.endswith("# <- here")


def test_one_bad_call_among_healthy_ones_is_found(skimmed, anywhere):
    root, good, bad = jax.jit(lambda x: jnp.sqrt(x)), jnp.ones(2), -jnp.ones(2)
    with ji.record() as recording:
        for number in range(CALLS):
            root(bad if number == 2222 else good).block_until_ready()

    [finding] = recording.findings
    assert skimmed and finding.step == 2222


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_ready", [True, False])
def test_scalars_that_are_donated_before_their_batch_is_read(dtype, is_ready, skimmed, anywhere):
    @jax.jit
    def root(x, zero):
        return jnp.sqrt(x) + zero

    add = jax.jit(lambda xs: [jnp.nan_to_num(x) for x in xs], donate_argnums=0)
    slow = jax.jit(lambda m: (0 * (m @ m @ m).sum()).astype(dtype))
    given = np.arange(CALLS) % 7.0
    given[2999] = -1
    inputs, latest, matrix = [*jnp.asarray(given, dtype)], [], jnp.ones((500, 500))
    zero = slow(matrix).block_until_ready()
    with ji.record() as recording:
        for n, x in enumerate(inputs):
            zero = zero if is_ready or n % 1000 != 998 else slow(matrix)
            latest = [*latest[-2:], root(x, zero)]
            if n % 1000 == 999:
                jax.block_until_ready(add(latest))
                assert all(x.is_deleted() for x in latest)

    assert sum(skimmed) > CALLS // 4
    expected = np.asarray(jnp.sqrt(jnp.asarray(given, dtype)), "float32")
    np.testing.assert_array_equal(recording.history("root").results["result"], expected)
    [finding] = [x for x in recording.diagnose() if x.kind == "nonfinite"]
    assert (finding.step, finding.location.text) == (2999, "return jnp.sqrt(x) + zero")


def test_an_accelerator_sends_scalars_in_stacks_and_is_never_waited_for(skimmed, monkeypatch):
    waited, host_view = [], arrays.host_view
    monkeypatch.setattr(arrays, "is_on_cpu", lambda _: False)
    monkeypatch.setattr(
        arrays, "host_view", lambda x: waited.append(not x.is_ready()) or host_view(x)
    )

    @jax.jit
    def count(x):
        return x + 1, x % 3 == 0, jnp.stack([x, -x]) / 2

    x = jnp.int32(0)
    with ji.record() as recording:
        for _ in range(5 * CALLS):
            x, *_ = count(x)

    assert not any(waited) and len(waited) < sum(skimmed)
    results, numbers = recording.history("count").results, np.arange(5 * CALLS)
    np.testing.assert_array_equal(results["result[0]"], numbers + 1)
    np.testing.assert_array_equal(results["result[1]"], numbers % 3 == 0)
    assert not recording.findings and not recording.unchecked
    assert max(max(x.counts) for x in recording.alive_arrays.groups) < 100


def test_a_scalar_is_read_though_nothing_was_donated_before_its_line_grew_quick():
    add = jax.jit(lambda x: x + 1)
    take = jax.jit(lambda x: -x, donate_argnums=0)
    zero = jnp.float32(0)
    take(add(zero))
    with ji.record() as recording:
        for number in range(1, 301):
            one = add(zero)
            if number % 100 == 0:
                take(one)

    assert not recording.unchecked
    curve = recording.history(recording.traces[0]).results["result"]
    assert not np.ma.is_masked(curve) and curve.tolist() == [1] * 300


@pytest.mark.parametrize("is_warm", [False, True])
def test_two_lambdas_on_one_line_have_their_own_steps(is_warm, tmp_path):
    up, down = jax.jit(lambda x: x.sum() + 1), jax.jit(lambda x: -x.sum())
    inputs = [jnp.ones(1), jnp.ones(2)]
    for x in inputs if is_warm else ():
        up(x), down(x)
    with ji.record() as recording:
        for x in inputs:
            up(x), down(x)

    recording.save(tmp_path / "run.jir")
    for each in (recording, ji.load(tmp_path / "run.jir")):
        curves = [each.history(x).results["result"].tolist() for x in each.traces]
        assert curves == [[2, 3], [-1, -2]] * 2


def test_a_file_does_not_give_the_steps_of_a_namesake_for_a_function_that_ran_once(x, tmp_path):
    up, down = jax.jit(lambda x: x.sum() + 1), jax.jit(lambda x: -x.sum())
    with ji.record() as recording:
        up(x), up(x), down(x)

    recording.save(tmp_path / "run.jir")
    loaded = ji.load(tmp_path / "run.jir")
    with pytest.raises(ValueError, match=r"no calls of .* ran more than once"):
        loaded.history(loaded.traces[1])


def test_functions_and_lines_that_share_an_offset_are_told_apart():
    @jax.jit
    def root(x):
        return jnp.sqrt(x)

    @jax.jit
    def double(x):
        return x * 2

    def here(function, x):
        return function(x)  # <- here

    def there(function, x):
        return function(x)  # <- there

    good = jnp.ones(2)
    with ji.record() as recording:
        for number in range(500):
            here(root, good), here(double, good)
            there(root, -good if number == 400 else good)
            here(root, good)

    assert (hits_of(recording, "root"), hits_of(recording, "double")) == ([1499], [499])
    [finding] = recording.findings
    assert finding.step == 1201 and finding.location.text.endswith("# <- there")


def test_a_function_that_is_dropped_takes_what_it_closes_over_with_it():
    def use():
        scale = np.ones(2, np.float32)
        settings = {"scale": scale}
        function, x = jax.jit(lambda x: x * len(settings["scale"])), jnp.ones(2)
        for _ in range(100):
            function(x)
        return weakref.ref(function), weakref.ref(scale)

    with ji.record():
        references = use()
        gc.collect()
        assert [x() for x in references] == [None, None]


def test_a_bad_operation_whose_result_is_dropped_is_found():
    good, bad = jnp.ones(2), -jnp.ones(2)
    with ji.record() as recording:
        for number in range(2 * CALLS):
            jnp.sqrt(bad if number == 7000 else good)  # <- here

    assert recording.diagnose()[0].location.text.endswith("# <- here")


def test_a_numpy_buffer_on_a_line_that_had_passed_jax_arrays(skimmed):
    double, x, buffer = jax.jit(lambda x: x * 2), jnp.ones(2), np.zeros(2, "float32")
    with ji.record() as recording:
        for number in range(CALLS):
            buffer[:] = number
            double(x if number < 3000 else buffer).block_until_ready()

    assert skimmed
    assert_calls_come_back(recording, "<lambda>", {3500: [np.full(2, 3500, "float32")]}, [3500])


def test_a_recording_that_is_read_on_the_way_is_up_to_date():
    double, x = jax.jit(lambda x: x * 2), jnp.ones(2)
    with ji.record() as recording:
        for turn in range(1, 4):
            for _ in range(100):
                double(x)
            assert hits_of(recording, "<lambda>") == [100 * turn - 1]


def test_a_line_is_seen_by_an_inner_recording_and_by_a_gradient():
    double, x = jax.jit(lambda x: x * 2), jnp.ones(2)

    def repeat(count):
        return [double(x) for _ in range(count)][-1]

    with ji.record() as outer:
        repeat(100)
        with ji.record() as inner:
            repeat(50)
        repeat(100)
        jax.grad(lambda w: (repeat(1) * w).sum())(x)

    assert hits_of(inner, "<lambda>") == [50]
    [gradient] = [trace for trace in outer.traces if trace.kind == "grad"]
    assert "jit" in [node.op for node in gradient.graph.nodes]


def test_a_line_under_another_setting_hits_its_own_entry():
    square, x = jax.jit(lambda x: x @ x), jnp.ones((2, 2))

    def repeat(count):
        for _ in range(count):
            square(x)

    with ji.record() as recording:
        for count in (100, 200):
            repeat(count)
            with jax.default_matmul_precision("highest"):
                repeat(count // 2)

    assert sum(hits_of(recording, "<lambda>")) == 448
    assert hits_of(recording, "<lambda>")[0] == 299


def test_a_value_that_changes_late_in_a_loop_is_stale():
    settings, x = {"rate": 0.5}, jnp.ones(2)
    scale = jax.jit(lambda x: x * settings["rate"])
    with ji.record() as recording:
        for number in range(1000):
            settings["rate"] = 0.25 if number == 999 else settings["rate"]
            scale(x)

    assert [x.kind for x in recording.findings] == ["stale-value"]


def test_no_call_is_lost_while_another_thread_reads():
    add, y, done = jax.jit(lambda x: x + 1), jnp.zeros((), jnp.float32), threading.Event()

    def read():
        while not done.wait(0.002):
            hits_of(recording, "<lambda>")

    with ji.record() as recording:
        (reader := threading.Thread(target=read)).start()
        for _ in range(3 * CALLS):
            y = add(y)
        done.set()
        reader.join()

    [curve] = recording.history("<lambda>").results.values()
    np.testing.assert_array_equal(curve, np.arange(1, 3 * CALLS + 1))


def test_calls_stay_in_order_when_a_reading_thread_is_held_up(monkeypatch):
    add, y, add_batch = jax.jit(lambda x: x + 1), jnp.zeros(()), CallBuffer._add_batch
    is_adding, has_called = threading.Event(), threading.Event()

    def held_up(*args):
        if threading.current_thread() is reader:
            is_adding.set()
            has_called.wait(0.5)
        add_batch(*args)

    monkeypatch.setattr(CallBuffer, "_add_batch", held_up)
    monkeypatch.setattr("jaxinspect.pysource.sampling.Sampler.start", lambda _: None)
    reader = threading.Thread(target=lambda: recording.cache_entries)
    with ji.record() as recording:
        for _ in range(60):
            y = add(y)
        reader.start()
        assert is_adding.wait(60)
        y = add(y)
        has_called.set()
        reader.join()

    kept = recording._live.runs.call_buffer.window.everything()
    assert [x.number for x in kept if x.function] == [*range(61)]


def test_pending_calls_stay_within_a_small_budget():
    double, x = jax.jit(lambda x: x * 2), jnp.ones(3001)
    with ji.record(max_bytes=2**21):
        most = 0
        for _ in range(300):
            double(x).block_until_ready()
            most = max(most, sum(y.nbytes for y in jax.live_arrays() if y.shape == x.shape))

    assert most < 2**20


@pytest.mark.usefixtures("frequent_checkpoints")
def test_many_leaves_of_which_a_few_change():
    total, seen = jax.jit(lambda leaves, scale: sum(leaves) * scale), []
    leaves = [jnp.full(2, n, jnp.float32) for n in range(100)]
    with ji.record() as recording:
        for number in range(60):
            scale = np.full(2, number, "float32")
            seen.append(copies(leaves, scale))
            leaves[number % 7] = total(leaves, scale) / 1e4
            leaves = leaves[::-1] if number == 40 else leaves

    assert_calls_come_back(recording, "<lambda>", seen, (1, 2, 3, 25, 41, 42, 59))
