from functools import partial, wraps

import jax
import jax.numpy as jnp
import numpy as np
from diagnosing import assert_right, marked_line, recorded
from faults import faulty, healthy
from flax import nnx
from jax import lax
from workloads import gpt

from jaxinspect.checks.bloat.loops import unrolled_in
from jaxinspect.checks.bloat.weights import Weights

bloat = partial(faulty, "bloat")
X = np.ones(3, np.float32)
STEPS = 120


def cheap_loop(*mentions):
    """The loop is long, but quick to compile, so it gets only a note."""

    def decorate(main):
        @wraps(main)
        def test():
            [note] = recorded(main).findings
            assert_right([note], "bloat", marked_line(main), mentions, is_note=True)
            assert note.severity == "note"

        return test

    return decorate


@bloat("`table`", "MiB", "float32[4096,1024]")
def test_a_jax_array_read_in_a_helper():
    table = jnp.zeros((4096, 1024))

    def embed(tokens):
        return table[tokens]  # <- here

    jax.jit(lambda tokens: embed(tokens + 1).sum())(np.arange(3))


@bloat("data['x']")
def test_an_array_read_in_the_body_of_a_scan():
    data = {"x": np.zeros((4096, 1024), np.float32)}

    def body(w, _):
        return w + (w @ data["x"]).sum(), None  # <- here

    jax.jit(lambda w: lax.scan(body, w, length=2)[0])(np.ones(4096, np.float32))


@bloat("model.kernel", "MiB")
def test_a_model_that_is_closed_over():
    model = nnx.Linear(2048, 2048, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    jax.jit(lambda x: model(x))(np.ones(2048, np.float32))  # <- here


@bloat("150", "unroll")
def test_a_loop_under_a_gradient():
    def loss(x):
        for _ in range(150):  # <- here
            x = jnp.where(x > 0, x * x * 0.5, x)
        return x.sum()

    jax.jit(jax.grad(loss))(X)


@cheap_loop("120 iterations")
def test_time_steps_around_a_short_loop_of_layers():
    def model(layers, x):
        for layer in layers:
            x = x * layer
        return x

    @jax.jit
    def rollout(layers, x):
        for _ in range(STEPS):  # <- here
            x = model(layers, x)
        return x

    rollout([X, X, X], X)


@cheap_loop("130")
def test_a_long_loop_within_a_short_one():
    @jax.jit
    def run(x):
        for _ in range(2):
            x = -x
            step = 0
            while step < 130:  # <- here
                x, step = x + 1, step + 1
        return x

    run(X)


@cheap_loop("110")
def test_a_comprehension_over_rows():
    jax.jit(lambda rows: sum([row.sum() for row in rows]))(np.ones((110, 2)))  # <- here


@cheap_loop("25", "625")
def test_a_grid_of_short_loops():
    @jax.jit
    def total(x):
        for _ in range(25):  # <- here
            for _ in range(25):
                x = x + 1
        return x

    total(X)


@bloat("12 iterations", "plain ones")
def test_a_few_steps_of_a_heavy_model_with_many_parameters():
    @jax.jit
    def layer(weight, x):
        for _ in range(14):
            x = -x * weight
        return x

    @jax.jit
    def rollout(layers, x):
        for _ in range(12):  # <- here
            x = -x
            for weight in layers:
                x = layer(weight, x)
        return x

    rollout([X.copy() for _ in range(13)], X)


def deep(x):
    for _ in range(50):
        x = -jnp.negative(x)
    return x


def test_equal_layers_are_offered_scan_which_shrinks_the_program():
    def block(weight, x):
        return deep(x) * weight

    def looped(layers, x):
        for weight in [w.astype("float16") for w in layers]:
            x = block(weight, x)  # <- here
        return jnp.tanh(x).sum()

    def scanned(layers, x):
        return lax.scan(lambda x, weight: (block(weight, x), None), x, jnp.stack(layers))[0].sum()

    layers = [X.copy() for _ in range(26)]
    [note] = recorded(lambda: jax.jit(jax.grad(looped, 1))(layers, X)).findings
    assert_right([note], "bloat", marked_line(looped), ["`block ×26` 9", "equal"], is_note=True)
    assert (note.severity, note.cause) == ("note", "equal-layers") and "lax.scan" in note.remedy
    assert not recorded(lambda: jax.jit(jax.grad(scanned, 1))(layers, X)).findings


def test_a_loop_that_makes_parameters_is_offered_vmap_and_gets_no_warning():
    def init(x):
        return [deep(x + number).astype("float16") for number in range(52)]

    [note] = recorded(lambda: jax.jit(init)(X)).findings
    assert (note.severity, note.cause) == ("note", "equal-layers") and "vmap" in note.remedy


@healthy
def test_a_short_unroll_a_small_table_and_a_large_argument():
    table = np.ones((256, 256), np.float32)

    @jax.jit
    def run(x, large):
        for _ in range(50):
            x = x * x * x * table[0, :3]
        return x + large.sum() + (x[0] * table).sum()

    run(X, jnp.zeros((4096, 1024)))


@healthy
def test_loops_over_layers_and_parameters():
    @jax.jit
    def run(layers, x):
        for weight in layers[:48]:
            for _ in range(4):
                x = x * weight
        return [weight - x for weight in layers]

    run([X.copy() for _ in range(120)], X)


@healthy
def test_a_scan_outside_jit_takes_what_it_closes_over_as_arguments():
    data = jnp.zeros((4096, 1024))
    lax.scan(lambda total, i: (total + data[i].sum(), None), 0.0, np.arange(2))


def test_a_deep_gpt_has_no_loop_to_report():
    params = jax.eval_shape(lambda: gpt.init(1))
    params["blocks"] *= 48
    assert not [*unrolled_in(jax.make_jaxpr(gpt.loss)(params, gpt.batch()), Weights())]


def test_a_scan_that_is_unrolled_whole_gets_a_note():
    def total(x, unroll):
        def step(h, _):
            for _ in range(8):
                h = h * 0.5 + 1
            return h, None

        return lax.scan(step, x, length=120, unroll=unroll)[0]  # <- here

    def findings(unroll):
        return recorded(lambda: jax.jit(total, static_argnums=1)(1.0, unroll)).findings

    assert_right(findings(True), "bloat", marked_line(total), ["120 copies"], is_note=True)
    assert not findings(8)
