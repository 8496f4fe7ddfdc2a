import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, entries, labels, line_number, tree
from jax._src import dispatch
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxinspect as ji

# The id of the device that the surrounding program is compiled for: a witness that owes nothing to
# what jaxinspect reports.
device_id_p = Primitive("device_id")
device_id_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.float32))
dispatch.prim_requires_devices_during_lowering.add(device_id_p)


def lower_device_id(ctx):
    (device,) = ctx.module_context.axis_context.device_assignment
    return [mlir.ir_constant(np.float32(device.id + 100 * (device.platform != "cpu")))]


mlir.register_lowering(device_id_p, lower_device_id, cacheable=False)


def here(x):
    return x * 0 + device_id_p.bind()


def wave(x, w=2.0):
    return jnp.sin(x * w) * x


def in_scan(f):
    return lambda x: jax.lax.scan(lambda total, item: (total + f(item), f(total)), x[0], x)


def summed(f):
    return lambda x: sum(leaf.sum() for leaf in jax.tree.leaves(f(x)))


TRANSFORMS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "vmap": jax.vmap,
    "jit of vmap": lambda f: jax.jit(jax.vmap(f)),
    "scan": in_scan,
    "grad": lambda f: jax.grad(summed(f)),
    "jit of grad": lambda f: jax.jit(jax.grad(summed(f))),
    "grad of jit": lambda f: jax.grad(jax.jit(summed(f))),
    "grad of scan": lambda f: jax.grad(summed(in_scan(f))),
    "grad of checkpoint": lambda f: jax.grad(summed(jax.checkpoint(f))),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "jit of jacfwd": lambda f: jax.jit(jax.jacfwd(f)),
    "hessian": lambda f: jax.hessian(summed(f)),
    "grad of grad": lambda f: jax.jit(jax.grad(summed(jax.grad(summed(f))))),
}
devices = pytest.mark.parametrize("dev", ["cpu:0", "cpu:1"])


@devices
@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_gives_what_the_function_does(name, dev, x):
    transform = TRANSFORMS[name]
    assert_close(transform(ji.accelerate(wave, dev))(x), transform(wave)(x), 1e-4)


@pytest.mark.parametrize("name", ["plain", "jit", "jit of vmap"])
@pytest.mark.parametrize("caller", [0, 1])
@pytest.mark.parametrize("target", [0, 1])
def test_it_runs_where_it_says_and_the_result_comes_back(name, caller, target, x):
    cpus = jax.devices("cpu")
    result = TRANSFORMS[name](ji.accelerate(here, f"cpu:{target}"))(jax.device_put(x, cpus[caller]))
    assert result.tolist() == [target] * 4
    assert result.devices() == {cpus[caller]}


def test_the_backward_pass_runs_there_too(x):
    marked = jax.custom_vjp(lambda x: x)
    marked.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * device_id_p.bind(),))
    gradient = jax.grad(summed(ji.accelerate(marked, "cpu:1")))
    assert gradient(x).tolist() == jax.jit(gradient)(x).tolist() == [1] * 4


def test_subcalls_nest(x):
    inner = ji.accelerate(here, "cpu:0")
    outer = ji.accelerate(lambda x: (here(x), inner(x)), "cpu:1")
    assert [part[0] for part in jax.jit(outer)(x)] == [1, 0]


def test_on_a_gpu(x):
    if not any(device.platform == "gpu" for device in jax.devices()):
        pytest.skip("There is no GPU here.")
    on_cpu = jax.device_put(x, jax.devices("cpu")[0])
    assert jax.jit(ji.accelerate(here, "gpu"))(on_cpu).tolist() == [100] * 4
    for transform in TRANSFORMS.values():
        assert_close(transform(ji.accelerate(wave, "gpu"))(on_cpu), transform(wave)(on_cpu), 1e-4)


@devices
def test_the_gradient_of_an_accelerated_expm_is_catalysts(dev, x64):
    expm = ji.accelerate(jax.scipy.linalg.expm, dev)
    gradient = jax.jit(jax.grad(lambda x: jnp.sum(expm(jnp.sin(x)) ** 2)))
    expected = np.array([[2.80120452, 1.67518663], [1.61605839, 4.42856163]])
    assert_close(gradient(jnp.array([[0.1, 0.2], [0.3, 0.4]])), expected, 1e-8)


def test_every_way_of_naming_a_device(x):
    first, second = jax.devices()[0], jax.devices("cpu")[1]
    assert ji.accelerate(wave).device == ji.accelerate()(wave).device == first
    assert ji.accelerate(dev="cpu:1")(wave).device == ji.accelerate(wave, second).device == second
    assert ji.accelerate(wave, "cpu").device == jax.devices("cpu")[0]
    assert ji.accelerate(wave).__name__ == "wave"


@devices
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_closures_over_tracers_and_partials_are_differentiated(wrap, dev, x):
    def closure(w):
        return ji.accelerate(lambda x: wave(x, w), dev)(x).sum()

    def partial(w):
        return ji.accelerate(jax.tree_util.Partial(wave, w=w), dev)(x).sum()

    expected = jax.value_and_grad(lambda w: wave(x, w).sum())(0.7)
    with jax.checking_leaks():
        for loss in (closure, partial):
            assert_close(wrap(jax.value_and_grad(loss))(0.7), expected)


@devices
def test_pytrees_keywords_strings_keys_and_static_arguments(dev, x):
    @functools.partial(jax.jit, static_argnums=1, static_argnames="how")
    def draw(state, size, *, how, scale):
        key, other = jax.random.split(state["key"])
        noise = getattr(jax.random, how)(other, (size,))
        return {"key": key, "x": [state["x"][:size] * scale + noise, None], "n": size}

    def run(f, state):
        result = f(state, 2, how="normal", scale=3.0)
        return result | {"key": jax.random.key_data(result["key"])}

    state, far = {"key": jax.random.key(1), "x": x}, ji.accelerate(draw, dev)
    assert_close(run(far, state), run(draw, state))
    assert_close(jax.jit(functools.partial(run, far))(state), run(draw, state))
    assert ji.accelerate(lambda x, how: getattr(jnp, how)(x), dev)(x, "max") == 2


@devices
def test_a_method_integers_and_a_named_axis(dev, x):
    class Model:
        @ji.accelerate(dev=dev)
        def pick(self, x, index):
            return x[index] ** 2, index + 1

    gradient, index = jax.grad(Model().pick, has_aux=True)(x, 3)
    assert (gradient.tolist(), index) == ([0, 0, 0, 4], 4)
    total = ji.accelerate(lambda x: jax.lax.psum(x, "i"), dev)
    assert jax.vmap(total, axis_name="i")(x).tolist() == [5] * 4


@devices
def test_it_works_with_jit_disabled_and_can_be_copied(dev, x):
    far = ji.snapshot(ji.accelerate(wave, dev))
    assert_close(far(x), wave(x))
    with jax.disable_jit():
        assert_close(far(x), wave(x))


def test_the_default_device_does_not_move_it(x):
    near, far = ji.accelerate(here, "cpu:0"), ji.accelerate(here, "cpu:1")
    for default in jax.devices("cpu"):
        with jax.default_device(default):
            assert (near(x)[0], far(x)[0]) == (0, 1)


def test_result_shapes_follow_each_call(x):
    far = ji.accelerate(jnp.sin, "cpu:1")
    assert [y.shape for y in jax.jit(lambda x: (far(x), far(x[:2])))(x)] == [(4,), (2,)]


def test_a_sharded_caller(x, mesh):
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(summed(ji.accelerate(wave, "cpu:1"))))(sharded)
    assert_close(gradient, jax.grad(summed(wave))(x))


def test_at_home_it_leaves_no_callback_and_commits_nothing(x):
    def lowered(dev):
        return jax.jit(ji.accelerate(wave, dev)).lower(x).as_text()

    assert "callback" not in lowered(None)
    assert "callback" in lowered("cpu:1")
    assert not ji.accelerate(wave)(x).committed
    assert not ji.accelerate(wave, "cpu:1")(x).committed


def test_it_traces_and_compiles_once(x):
    runs = []
    gradient = jax.grad(summed(ji.accelerate(lambda x: runs.append(1) or wave(x), "cpu:1")))
    gradient(x)
    with ji.record() as recording:
        gradient(x)
    assert runs == [1]
    assert all(x.warm for x in recording.internal_cache_entries if x.cache == "compile")


MANY_AT_ONCE = """
import jax, jax.numpy as jnp, jaxinspect as ji
jax.config.update("jax_num_cpu_devices", 2)
far = ji.accelerate(lambda a: jnp.tanh(a @ a) + jnp.sin(a.T @ a), "cpu:1")
program = jax.jit(lambda a: sum(far(jnp.cos(a @ (a + i))) @ a for i in range(12)))
jax.block_until_ready([program(jnp.ones((400, 400)) / 400) for _ in range(6)])
"""


def test_many_large_subcalls_at_once_do_not_deadlock():
    subprocess.run([sys.executable, "-c", MANY_AT_ONCE], check=True, timeout=120)


@pytest.mark.parametrize("state", ["eager", "cold", "warm"])
def test_a_call_records_its_device_times_and_bytes(state, x):
    far = ji.accelerate(summed(wave), "cpu:1")

    def program(x):
        return far(x)

    run = program if state == "eager" else jax.jit(program)
    if state == "warm":
        jax.block_until_ready([run(x), run(x)])
    with ji.record() as recording:
        jax.block_until_ready([run(x) for _ in range(3)])

    (call,) = recording.callbacks
    assert (call.kind, call.device, call.calls, call.inlined) == ("accelerate", "cpu:1", 3, False)
    assert (call.bytes_in, call.bytes_out) == (3 * 16, 3 * 4)
    assert call.compile_seconds > 0 and call.seconds > 0
    assert call.location.text == "return far(x)"
    assert [(s.bytes_in, s.bytes_out) for s in call.samples] == [(16, 4)] * 3
    assert call.samples[0].arguments == {"x": "[0.5, 1, 1.5, 2]"}


def test_a_subcall_is_a_trace_and_a_box_that_opens(x):
    near, far = ji.accelerate(jnp.tanh), ji.accelerate(wave, "cpu:1")

    def loss(x):
        return far(near(x)).sum()

    with ji.record() as recording:
        jax.block_until_ready([jax.jit(loss)(x), jax.jit(jax.grad(loss))(x)])

    assert tree(recording)[:2] == ["jit loss", "  accelerate wave"]
    assert labels(recording.traces[0].graph, "wave") == ["*", "sin", "*"]
    assert "on cpu:1" in recording.to_svg(recording.traces[0])
    inlined, _, _, differentiated = recording.callbacks
    assert (inlined.inlined, inlined.device, inlined.bytes_in) == (True, "cpu:0", 0)
    assert differentiated.passes == {"forward": 1, "backward": 1}
    assert [entry.hits for entry in entries(recording, "callback")] == [1, 1]


@pytest.mark.parametrize("dev", ["cpu:7", "tpu", "my laptop", 1])
def test_an_unknown_device_lists_those_present(dev):
    with pytest.raises(ValueError, match=rf"accelerate\(wave\).*{dev!r}.*cpu:0, cpu:1") as caught:
        ji.accelerate(wave, dev)
    assert f"test_accelerate.py:{line_number(-1)}" in str(caught.value)


@pytest.mark.parametrize(
    "body",
    [lambda x: np.sin(x), lambda x: x if x[0] > 0 else -x, lambda x: x[x > 1], lambda x: "text"],
    ids=["numpy", "branch", "mask", "string"],
)
def test_a_function_that_cannot_be_jitted(body, x):
    def stubborn(x):
        return body(x)

    with pytest.raises(TypeError, match=r"(?s)stubborn is not one.*pure_callback") as caught:
        ji.accelerate(stubborn)(x)
    assert caught.value.__cause__ is not None


def test_the_functions_own_error_is_left_as_it_is(x):
    with pytest.raises(TypeError, match=r"^add got incompatible shapes"):
        ji.accelerate(lambda x: x + x[:3])(x)
    with pytest.raises(TypeError, match=r"'gpu' as its function.*dev="):
        ji.accelerate("gpu")
