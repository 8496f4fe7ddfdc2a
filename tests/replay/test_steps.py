"""Any step of a run comes back with the bits that it had."""

import functools
import gc
import warnings
import weakref
from contextlib import suppress
from operator import attrgetter

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_identical, enable_x64
from jax.experimental import io_callback
from workloads import trainer

import jaxinspect as ji
from jaxinspect.execute.runs import NotReplayableError

pytestmark = pytest.mark.usefixtures("frequent_checkpoints")
STEPS = (0, 1, 17, 38, 39)


def on_host(tree):
    def copy(x):
        is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.array(jax.random.key_data(x) if is_key else x)

    return [copy(x) for x in jax.tree.leaves(tree) if hasattr(x, "dtype")]


def assert_steps_come_back(recording, name, seen):
    assert len(recording._live.runs.call_buffer.log.intervals) > 2
    for step in STEPS:
        assert_identical(on_host(recording.program(name, step=step).arguments), seen[step])


def train(step, state, batch_of=lambda number: trainer.batch(8, number), **limits):
    seen = []
    with ji.record(**limits) as recording:
        for number in range(40):
            batch = batch_of(number)
            seen.append(on_host((state, batch)))
            state, _ = step(state, batch)
    return recording, seen


def fresh_step(**options):
    def train_step(state, batch):
        return trainer.train_step.__wrapped__(state, batch)

    return jax.jit(train_step, donate_argnums=0, **options)


def test_a_donated_state_from_before_the_recording():
    recording, seen = train(fresh_step(), trainer.start(8))
    assert_steps_come_back(recording, "train_step", seen)


def test_a_function_that_was_compiled_before_the_recording_compiles_no_more():
    step = fresh_step()
    trainer.run(step, trainer.start(8), 3)
    recording, seen = train(step, trainer.start(8))
    assert [(x.warm, x.hits) for x in recording.cache_entries] == [(True, 40), (True, 40)]
    compiles = []
    listener = lambda event, *_, **__: compiles.append(event)  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        assert_steps_come_back(recording, "train_step", seen)
    finally:
        jax._src.monitoring._event_duration_secs_listeners.remove(listener)
    assert not [x for x in compiles if "backend_compile" in x]


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_step_that_is_compiled_ahead_of_time(when):
    state, jitted = trainer.start(8), fresh_step()
    compile_ = functools.cache(lambda: jitted.lower(state, trainer.batch(8, 0)).compile())
    if when == "before":
        compile_()
    recording, seen = train(lambda *args: compile_()(*args), state)
    assert_steps_come_back(recording, "train_step", seen)


def test_an_executable_with_static_arguments_keeps_their_places():
    def scale(power, x, *, shift):
        return x**power + shift

    jitted = jax.jit(scale, static_argnums=0, static_argnames="shift")
    compiled = jitted.lower(2, jnp.ones(2), shift=1).compile()
    with ji.record() as recording:
        compiled(compiled(jnp.ones(2)))
    (power, x), kwargs = recording.program("scale", step=1).arguments
    assert (power, x.tolist(), kwargs) == (2, [2, 2], {"shift": 1})


def test_an_executable_whose_jaxpr_is_gone_still_shows_its_nan():
    compiled = jax.jit(lambda x: (x - 1, jnp.log(x))).lower(jnp.float32(1)).compile()
    jax.clear_caches()
    with ji.record() as recording:
        x = jnp.float32(2.5)
        for _ in range(5):
            x, _ = compiled(x)
    error, note = recording.diagnose()
    assert (error.kind, error.severity, error.step, error.count) == ("nonfinite", "error", 3, 2)
    assert "no longer has" in note.message and "inside the recording" in note.remedy


@pytest.mark.parametrize("is_compiled_later", [False, True])
def test_an_executable_outlives_the_function_that_it_was_compiled_from(is_compiled_later):
    def stage(state):
        def step(state, x):
            return {"w": state["w"] + jnp.sqrt(x)}, state["w"].sum()  # <- here

        lowered = jax.jit(step, donate_argnums=0).lower(state, 1.0)
        return weakref.ref(step), lowered if is_compiled_later else lowered.compile()

    state = {"w": jnp.zeros(3)}
    with ji.record() as recording:
        function, staged = stage(state)
        gc.collect()
        assert function() is None
        compiled = staged.compile() if is_compiled_later else staged
        for number in range(100):
            state, _ = compiled(state, 70.0 - number)
    [error] = recording.diagnose()
    assert error.step == 71 and error.location.text.endswith("# <- here")
    (given, x), _ = recording.program("step", step=1).arguments
    assert x == 69 and np.allclose(given["w"], 70**0.5)
    assert [x.name for x in recording.traces] == ["step"]


def test_a_warm_function_whose_jaxpr_jax_has_evicted_still_shows_its_nan():
    def shrink(x):
        return x - 1, jnp.log(x)

    step, x = jax.jit(shrink, donate_argnums=0), jnp.float32(4.5)
    for _ in range(2):
        x, _ = step(x)
    jax._src.pjit._infer_params_cached.cache_clear()
    for cache in ("_create_pjit_jaxpr", "pe.trace_to_jaxpr"):  # Its name depends on the release.
        with suppress(AttributeError):
            attrgetter(f"{cache}.cache_clear")(jax._src.pjit)()
    with ji.record() as recording:
        for _ in range(5):
            x, _ = step(x)
    assert [(x.kind, x.step, x.count) for x in recording.findings] == [("nonfinite", 3, 2)]
    assert not any(x.seconds for x in recording.cache_entries)


def test_a_warm_function_is_followed_from_its_first_step_after_jax_has_cleared_its_caches():
    step = fresh_step()
    jax.clear_caches()
    trainer.run(step, trainer.start(8), 2)
    recording, seen = train(step, trainer.start(8))
    assert_steps_come_back(recording, "train_step", seen)


def test_a_donation_that_came_too_late_to_save_costs_only_its_own_step(monkeypatch):
    monkeypatch.setattr("jaxinspect.hooks.executables.expose_first_donations", lambda: None)
    step = fresh_step()
    trainer.run(step, trainer.start(8), 2)
    recording, seen = train(step, trainer.start(8))
    with pytest.raises(NotReplayableError, match=r"before it could be saved.*are 1 to 39\.$"):
        recording.program("train_step", step=0)
    assert_identical(on_host(recording.program("train_step", step=1).arguments), seen[1])
    history = recording.history("train_step")
    assert {type(curve) for curve in history.results.values()} == {np.ndarray}
    assert all(layer.update for layer in history.layers([1, 2, 39]))

    with ji.record() as recording:
        trainer.run(step, trainer.start(8), 40)
    assert recording.history("train_step").results["result[0]['moments'][0].count"].tolist() == [
        *range(1, 41)
    ]


def test_sharded_arrays_come_back_sharded(mesh):
    rows, everywhere = (jax.NamedSharding(mesh, jax.P(*x)) for x in (["i"], []))
    state = jax.tree.map(
        lambda x: jax.device_put(x, rows if x.ndim else everywhere), trainer.start(8)
    )
    recording, seen = train(
        fresh_step(), state, lambda n: jax.device_put(trainer.batch(8, n), rows)
    )
    assert_steps_come_back(recording, "train_step", seen)
    (state, batch), _ = recording.program("train_step", step=17).arguments
    assert batch["x"].sharding == rows
    assert state["params"]["layers"][0].sharding.is_equivalent_to(rows, 2)


def test_a_buffer_that_the_loader_fills_again():
    buffer = trainer.batch(512, 0)

    def refilled(number):
        for name, array in trainer.batch(512, number).items():
            buffer[name][...] = array
        return buffer

    step = jax.jit(lambda total, batch: (total + batch["x"].sum(), total))
    recording, seen = train(
        lambda *args: jax.block_until_ready(step(*args)), jnp.zeros(()), refilled
    )
    assert_steps_come_back(recording, "<lambda>", seen)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("made", ["before", "during"])
def test_donated_batches(made):
    def train_step(state, batch):
        return trainer.train_step.__wrapped__(state, batch)

    put = functools.cache(lambda n: jax.tree.map(jnp.array, trainer.batch(8, n)))
    if made == "before":
        [*map(put, range(40))]
    recording, seen = train(jax.jit(train_step, donate_argnums=(0, 1)), trainer.start(8), put)
    assert_steps_come_back(recording, "train_step", seen)


def test_a_step_that_is_split_with_eager_operations_between():
    gradient = jax.jit(jax.value_and_grad(trainer.loss))

    @functools.partial(jax.jit, donate_argnums=0)
    def apply(state, gradients):
        updates, moments = trainer.optimizer.update(gradients, state["moments"])
        return {"params": optax.apply_updates(state["params"], updates), "moments": moments}

    state, seen = trainer.start(8), []
    with ji.record() as recording:
        for number in range(40):
            _, gradients = gradient(state["params"], trainer.batch(8, number))
            gradients = jax.tree.map(lambda x: jnp.clip(x, -0.1, 0.1) * 2, gradients)
            seen.append(on_host((state, gradients)))
            state = apply(state, gradients)
    assert_steps_come_back(recording, "apply", seen)


def test_keys_weak_types_and_narrow_and_wide_numbers():
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, scale):
        key, use = jax.random.split(state["key"])
        noise = jax.random.normal(use, (3,), "bfloat16")
        return {
            "key": key,
            "w": state["w"] + noise,
            "n": state["n"] + scale,
            "t": state["t"] / 3,
        }, 0

    with enable_x64(True):
        state = {"key": jax.random.key(0, impl="rbg"), "w": jnp.ones(3, "bfloat16")}
        state |= {"n": jnp.asarray(1.0), "t": jnp.ones(2, "float64")}
        recording, seen = train(step, state, lambda number: number / 7)
        assert_steps_come_back(recording, "step", seen)
        (state, scale), _ = recording.program("step", step=17).arguments
    assert (state["n"].weak_type, scale) == (True, 17 / 7)


def test_nnx():
    model = nnx.Sequential(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.2, rngs=nnx.Rngs(1)))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    kernels = []
    with ji.record() as recording:
        for number in range(40):
            kernels.append(np.array(model.layers[0].kernel[...]))
            step(model, optimizer, trainer.batch(8, number)["x"])
    for number in STEPS:
        arrays = on_host(recording.program("step", step=number).arguments)
        assert any(np.array_equal(x, kernels[number]) for x in arrays)
        assert_identical(arrays[-1], trainer.batch(8, number)["x"])


def test_equinox():
    @eqx.filter_jit(donate="all")
    def step(model, x):
        x = eqx.error_if(x, jnp.isinf(x).any(), "An input is infinite.")
        loss, gradients = eqx.filter_value_and_grad(lambda m: (jax.vmap(m)(x) ** 2).mean())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), loss

    model = eqx.nn.MLP(8, 2, 4, 1, key=jax.random.key(0))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        recording, seen = train(step, model, lambda n: jnp.asarray(trainer.batch(8, n)["x"]))
        for number in STEPS:
            found = on_host(recording.program("step", step=number).arguments)
            assert sorted(x.tobytes() for x in found) == sorted(x.tobytes() for x in seen[number])


@pytest.mark.parametrize("kind", ["pure", "io", "io in a scan", "io in a while loop"])
def test_callbacks_never_run_twice(kind, capsys):
    random, calls, shape = np.random.default_rng(0), [], jax.ShapeDtypeStruct((3,), "float32")

    def draw(*args):
        calls.append(1)
        return np.cos(*args) if args else random.standard_normal(3, np.float32)

    def noisy(w, *_):
        return w + io_callback(draw, shape, ordered=True), None

    @functools.partial(jax.jit, donate_argnums=0)
    def step(w, count):
        jax.debug.print("step")
        if kind == "pure":
            w = w + jax.pure_callback(draw, shape, w)
        elif kind == "io in a while loop":
            w = jax.lax.fori_loop(0, count, lambda _, w: noisy(w)[0], w)
        else:
            w = noisy(w)[0] if kind == "io" else jax.lax.scan(noisy, w, length=2)[0]
        return w, w.sum()

    recording, seen = train(step, jnp.zeros(3), lambda number: np.int32(number % 3))
    before = len(calls)
    assert_steps_come_back(recording, "step", seen)
    assert not recording.diagnose()
    jax.effects_barrier()
    assert (len(calls), capsys.readouterr().out.count("step")) == (before, 40)


def test_a_gradient_outside_jit():
    def loss(w, x):
        return (w * x).sum() ** 2

    w, seen = jnp.ones(3), []
    with ji.record(max_bytes=2**21) as recording:
        for number in range(40):
            x = np.full(3, number / 100, np.float32)
            seen.append(on_host((w, x)))
            w = w - 0.1 * jax.grad(loss)(w, x)
    assert_steps_come_back(recording, "loss", seen)


def test_a_function_that_has_gone_with_its_large_constant():
    def main():
        table = jnp.arange(2**18, dtype="float32")
        step = jax.jit(lambda w, row: (w + table[row], w), donate_argnums=0)
        return train(step, jnp.zeros(()), np.int32, max_bytes=2**22)

    recording, seen = main()
    jax.clear_caches()
    assert_steps_come_back(recording, "<lambda>", seen)


def test_steps_of_other_shapes_are_other_programs():
    total = jax.jit(lambda x: x.sum())
    with ji.record() as recording:
        for length in (2, 2, 3, 2):
            total(np.ones(length, np.float32))
    shapes = [recording.program("<lambda>", step=n).graph.inputs[0].shape for n in (1, 2, -1)]
    assert shapes == [(2,), (3,), (2,)]


def test_arguments_that_the_user_donates_are_made_again():
    step = fresh_step()
    recording, seen = train(step, trainer.start(8))
    program = recording.program("train_step", step=17)
    state, metrics = step(*program.arguments[0])
    assert_identical(on_host(state), seen[18][-len(on_host(state)) - 2 : -2])
    assert metrics["loss"] == recording.history("train_step").results["result[1]['loss']"][17]
    assert_identical(on_host(program.arguments), seen[17])


def test_a_scan_outside_jit_is_a_program():
    def accumulate(total, x):
        return total + jnp.log(x), total

    with ji.record() as recording:
        jax.lax.scan(accumulate, 0.0, jnp.array([1.0, 2.0, -1.0, 3.0]))
    [seen] = recording.findings
    assert (seen.trace.name, seen.step) == ("accumulate", 0)
    [finding] = recording.diagnose()
    assert finding.loop_steps == {0: 2}
    program = recording.program("accumulate")
    assert program.graph is finding.trace.graph
    assert [node.op for node in program.graph.nodes][:2] == ["scan", "log"]
    assert program.debug().value(1, step=1) == np.log(np.float32(2))


def test_a_replay_that_differs_says_so():
    weights = np.ones(64, np.float32)
    step = jax.jit(lambda w, x: (w + x.sum(), w), donate_argnums=0)
    start = -weights.ctypes.data % 64 // 4
    shared = jax.device_put(weights[start : start + 32])  # On the CPU it is that very buffer.

    def changed(number):
        weights[:] = number
        return shared

    recording, _ = train(lambda *args: jax.block_until_ready(step(*args)), jnp.zeros(()), changed)
    with pytest.warns(RuntimeWarning, match=r"replay of step \d+ of `<lambda>` gave `result\[0\]`"):
        for number in range(10, 30):
            recording.program("<lambda>", step=number).arguments  # noqa: B018
    assert "A replay differs from the run" in [x.title for x in recording.diagnose()]


def test_a_full_device_says_how_to_make_room_and_is_diagnosed_once_there_is(monkeypatch):
    def batch_of(number):
        return trainer.batch(8, number, empty=number == 25)

    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 256 bytes.")

    recording, _ = train(fresh_step(), trainer.start(8), batch_of)
    with monkeypatch.context() as patch:
        patch.setattr("jaxinspect.runtime.arrays.from_blocks", full)
        nan, note = recording.diagnose()
        with pytest.raises(MemoryError, match=r"test_steps.py:\d+: The device ran out.*del state"):
            recording.program("train_step", step=15).arguments  # noqa: B018
    assert (nan.step, note.cause) == (25, "no-room-to-replay") and "del state" in note.remedy
    [nan] = recording.diagnose()
    assert nan.location.text.endswith("# <- here")


@pytest.mark.parametrize(("drift", "is_noted"), [(1e-4, False), (0.1, True)])
def test_a_replay_that_drifts_as_a_gpus_does_is_told_but_is_no_finding(
    drift, is_noted, monkeypatch
):
    recording, _ = train(fresh_step(), trainer.start(8))
    drifting = iter([1e-5, 1e-5])

    def drifted(array):
        value = np.asarray(array)
        return value * np.float32(1 + next(drifting, drift)) if value.dtype.kind == "f" else value

    monkeypatch.setattr("jaxinspect.replay.steps.is_on_host", lambda _: False)
    monkeypatch.setattr("jaxinspect.replay.steps.host_view", drifted)
    with pytest.warns(RuntimeWarning, match="The replay of step") as caught:
        for number in range(10, 30):
            recording.program("train_step", step=number).arguments  # noqa: B018
    assert ("order that varies" in str(caught[-1].message)) != is_noted
    assert [x.cause for x in recording.diagnose()] == ["replay-differs"] * is_noted


@pytest.mark.parametrize(
    ("step", "error", "words"),
    [(40, IndexError, "ran 40 times. Pass a step from 0 to 39"), ("3", TypeError, "step is '3'")],
)
def test_a_step_that_does_not_exist(step, error, words):
    recording, _ = train(trainer.train_step, trainer.start(8))
    with pytest.raises(error, match=f"test_steps.py:.*{words}"):
        recording.program("train_step", step=step)


def test_a_replay_shows_progress_and_can_be_interrupted():
    recording, seen = train(trainer.train_step, trainer.start(8))
    live, shown = recording._live, []

    def impatient(doing, fraction):
        shown.append((doing, fraction))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for step in range(20, 30):
            live.run_of(recording.traces[0], step, impatient)
    assert shown == [(f"Replaying up to step {step}", 0)]
    assert_steps_come_back(recording, "train_step", seen)
