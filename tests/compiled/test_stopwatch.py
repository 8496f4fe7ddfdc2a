import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import enable_x64

import jaxinspect as ji
from jaxinspect.compiled.stopwatch import _difference, time_run
from jaxinspect.compiled.timing_inputs import NotTimeableError, timing_inputs
from jaxinspect.compiled.work import work_of
from jaxinspect.model.progress import Cancelled


def run_of(function, *args):
    return ji.inspect(function, *args)._run((), {})


def results_of(work):
    return jax.core.eval_jaxpr(work.jaxpr.jaxpr, work.jaxpr.consts, *timing_inputs(work).arrays)


def nodes_in(run, op):
    return [node.id for node in run.graph.nodes if node.op == op]


def test_devices_stand_side_by_side(x):
    first, second = timings = ji.inspect(lambda x: jnp.sin(x).sum(), x).time(
        devices=["cpu:1", jax.devices()[0]]
    )
    assert (first.device, second.device, second.baseline) == ("cpu:1", "cpu:0", "cpu:1")
    assert (first.speed_up, second.difference) == (None, 0)
    assert second.speed_up == first.total_s / second.total_s
    assert (first.bytes_in, first.bytes_out) == (16, 4)
    assert 0 < first.run.low <= first.run_s <= first.run.high < first.compile_s
    assert "transfer out" in str(timings) and "speed-up" in str(timings)


def test_a_run_is_waited_for_and_pure_callbacks_are_named(x):
    def wait(x):
        time.sleep(0.02)
        return x

    [timing] = ji.inspect(lambda x: jax.pure_callback(wait, x, x), x).time()
    assert timing.run.low >= 0.02 > timing.transfer_out.low
    assert "calls Python again for pure_callback at test_stopwatch.py" in timing.notes[0]


def test_it_runs_where_its_arguments_live(x, mesh):
    program = ji.inspect(jnp.cumsum, x)
    assert program.time(jax.device_put(x, jax.devices()[1]))[0].device == "cpu:1"
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))
    assert program.time(sharded)[0].device == "cpu:0+cpu:1"


def test_a_program_for_a_mesh_says_why_one_device_will_not_do(x, mesh):
    total = jax.shard_map(
        lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P()
    )
    program = ji.inspect(total, jax.device_put(x, jax.NamedSharding(mesh, jax.P("i"))))
    assert program.time()[0].device == program.profile().device == "cpu:0+cpu:1"
    with pytest.raises(NotTimeableError, match=r"for cpu:1 alone\. Choose no device"):
        program.time(devices="cpu:1")


def test_a_device_that_fails_does_not_lose_the_others(x):
    there = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[1:2], "i"), jax.P())
    program = ji.inspect(jax.jit(jnp.sin, in_shardings=there), x)
    [timing] = program.time(devices=["cpu:0", "cpu:1"])
    assert timing.device == "cpu:1" and "cannot lower it for cpu:0" in timing.notes[0]


def test_keys_scalars_and_odd_results_travel():
    def draw(key, scale, count):
        gradient = jax.grad(lambda n: 1.0 * n, allow_int=True)(count)
        return jax.random.split(key), jnp.bfloat16(scale), gradient, jnp.zeros(0), scale > 0

    timings = ji.inspect(draw, jax.random.key(0), 2.0, 3).time(devices=["cpu:0", "cpu:1"])
    assert timings[1].difference == 0


def test_64_bit_runs_stay_so(x):
    with enable_x64(True):
        run = run_of(jnp.sin, np.ones(4))
    assert time_run(run)[0].bytes_out == 32


def test_differences_take_nans_and_infinities_as_values():
    a = np.array([np.nan, np.inf, 1.0])
    assert _difference(a, a.copy()) == 0
    assert _difference(a, np.array([np.nan, np.inf, 1.5])) == 0.5
    assert _difference(a, np.array([0, np.inf, 1.0])) == math.inf
    assert _difference(np.uint8(1), np.uint8(3)) == 2


@pytest.mark.parametrize("ordered", [False, True])
def test_side_effects_are_not_repeated(x, capfd, ordered):
    seen = []

    def step(carry, _):
        jax.debug.print("step {}", carry, ordered=ordered)
        jax.experimental.io_callback(seen.append, None, carry, ordered=ordered)
        return carry * 2, None

    program = ji.inspect(lambda x: jax.lax.scan(step, x, length=3)[0], x)
    [timing] = program.time()
    jax.effects_barrier()
    assert seen == [] and capfd.readouterr().out == ""
    assert "Timed without a print" in timing.notes[0] and "io_callback at" in timing.notes[0]


def test_a_subcall_whose_result_is_a_side_effect_is_refused(x):
    seen = []

    @ji.accelerate(dev="cpu:1")
    def fetch(x):
        return jax.experimental.io_callback(lambda x: seen.append(x) or x, x, x)

    with pytest.raises(NotTimeableError, match=r"side effects of io_callback at test_stopwatch"):
        ji.inspect(fetch, x).time()
    assert seen == []


def test_a_reference_is_refused_unless_the_function_made_it(x):
    new_ref = getattr(jax, "new_ref", None) or jax.array_ref
    counter = new_ref(x)

    def count(ref):
        ref[...] += 1
        return ref[...]

    with pytest.raises(NotTimeableError, match="side effects"):
        ji.inspect(lambda: count(counter)).time()
    np.testing.assert_array_equal(counter[...], x)
    assert ji.inspect(lambda x: count(new_ref(x)), x).time()[0].notes == []


def test_an_open_recording_hears_nothing(x):
    def f(x):
        away = ji.accelerate(jnp.sin, dev="cpu:1")(x)
        return jax.pure_callback(np.cos, away, away)

    program = ji.inspect(f, x)
    with ji.record() as rec:
        program.time()
        program.profile()
    assert rec._log.is_empty


def test_nothing_is_donated_and_only_arguments_that_are_gone_are_made_up(x):
    step = jax.jit(lambda state, x: state * x, donate_argnums=0)
    state = x + 1
    inspected = ji.inspect(step, state, x)
    assert inspected.time()[0].notes == []
    with ji.record() as rec:
        step(state, x)
    assert state.is_deleted()
    timings = rec.program(rec.traces[0].name).time()
    assert timings[0].notes == []
    assert "random inputs of the right types for 1 argument of 2: `state` was" in str(
        inspected.time()
    )
    assert rec._log.timings == timings


def test_a_loop_that_might_never_end_is_not_run_on_made_up_values():
    def shrink(x):
        return jax.lax.while_loop(lambda x: x != 0, lambda x: x - 1, x)

    program = ji.inspect(shrink, jax.ShapeDtypeStruct((), "float32"))
    with pytest.raises(NotTimeableError, match=r"might never end\. Pass real ones"):
        program.time()
    assert program.time(jnp.float32(3))[0].notes == []


def test_a_part_gets_the_values_that_reached_it(x):
    def f(x):
        y, _ = jax.lax.scan(lambda c, _: (jnp.tanh(c * 3), None), x + 1, length=4)
        return jax.lax.cond(y[0] > 0, jnp.sin, jnp.cos, y)

    run = run_of(f, x)
    in_loop = work_of(run, nodes_in(run, "tanh"))
    np.testing.assert_allclose(results_of(in_loop)[0], jnp.tanh((x + 1) * 3), rtol=1e-6)
    assert "one step of the loop" in timing_inputs(in_loop).notes[0]
    taken = work_of(run, nodes_in(run, "sin"))
    np.testing.assert_allclose(results_of(taken)[0], f(x), rtol=1e-6)
    assert "random inputs" in timing_inputs(work_of(run, nodes_in(run, "cos"))).notes[0]


def test_a_subcall_on_its_own_runs_on_the_device_that_is_picked(x):
    run = run_of(lambda x: ji.accelerate(jnp.sin, dev="cpu:1")(x * 2), x)
    work = work_of(run, nodes_in(run, "accelerate"))
    assert "accelerate" not in str(work.jaxpr)
    np.testing.assert_allclose(results_of(work)[0], jnp.sin(x * 2))


def test_progress_is_told_and_can_cancel(x):
    told = []

    def progress(doing, fraction):
        told.append(doing)
        if doing.startswith("Running") and fraction > 0:
            raise Cancelled

    with pytest.raises(Cancelled):
        time_run(run_of(jnp.sin, x), "cpu:1", progress=progress)
    assert "Compiling sin for cpu:1" in told and told[-1] == "Running on cpu:1"


def test_tracers_are_refused(x):
    program = ji.inspect(jnp.sin, x)
    with pytest.raises(TypeError, match="Call it outside jit"):
        jax.jit(program.time)(x)


def test_shapes_larger_than_the_host_are_not_made_up():
    program = ji.inspect(jnp.sin, jax.ShapeDtypeStruct((2**24, 2**24), "float32"))
    with pytest.raises(NotTimeableError, match="its arguments take 1024 TiB"):
        program.time()


def test_a_lack_of_memory_is_explained():
    program = ji.inspect(lambda x: jnp.full((2**24, 2**24), x), 1.0)
    with pytest.raises(NotTimeableError, match="cpu:0 ran out of memory when asked for 1024 TiB"):
        program.time()


@pytest.mark.parametrize(
    ("devices", "words"),
    [([], "got no devices"), ("cpu:7", "cpu:0, cpu:1"), (3, "found no device 3")],
)
def test_a_wrong_device_names_the_line_and_the_remedy(x, devices, words):
    with pytest.raises(ValueError, match=rf"At test_stopwatch.py:\d+: time\(sin\) .*{words}"):
        ji.inspect(jnp.sin, x).time(devices=devices)
