from dataclasses import dataclass
from functools import partial

import diffrax
import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from diagnosing import found, recorded
from faults import faulty, healthy
from flax import nnx
from jax import lax

fault = partial(faulty, "retrace")
X = np.ones(3, np.float32)


@fault("batch['tokens']", "shape", "7 times")
def test_ragged_batches():
    total = jax.jit(lambda batch: batch["tokens"].sum())
    for length in (5, 9, 6, 11, 7, 5, 13, 8):
        total({"tokens": np.ones(length)})  # <- here


@fault("`x`", "dtype", "weak")
def test_dtypes():
    double = jax.jit(lambda x: x * 2)
    for x in (1, 1.0, np.float32(1), np.int32(1), np.float16(1), np.int8(1)):
        double(x)  # <- here


@fault("`config`", "identity", "hash")
def test_a_static_object_hashed_by_identity():
    class Config:
        scale = 2.0

    scaled = jax.jit(lambda x, config: x * config.scale, static_argnums=1)
    for _ in range(5):
        scaled(X, Config())  # <- here


@fault("`activation`", "function", "new")
def test_a_static_lambda():
    apply = jax.jit(lambda x, activation: activation(x), static_argnums=1)
    for _ in range(5):
        apply(X, lambda x: x + 1)  # <- here


@fault("history", "structure")
def test_a_growing_list():
    total, history = jax.jit(lambda history: sum(history)), []
    for _ in range(6):
        history.append(X)
        total(history)  # <- here


@fault("metrics", "structure")
def test_changing_keys():
    total = jax.jit(lambda metrics: sum(metrics.values()))
    for step in range(6):
        total({f"loss{step}": X})  # <- here


@fault("new function")
def test_a_partial_in_a_loop():
    def scale(x, by):
        return x * by

    for _ in range(6):
        jax.jit(partial(scale, by=2))(X)  # <- here


@fault("new function", "`loss`")
def test_a_gradient_jitted_in_a_loop():
    def loss(x):
        return x.sum()

    for _ in range(6):
        jax.jit(jax.grad(loss))(X)  # <- here


@fault("new function", "cond")
def test_a_cond_outside_jit():
    for _ in range(6):
        lax.cond(True, lambda x: x + 1, lambda x: x, X)  # <- here


@fault("new function")
def test_a_fori_loop_outside_jit():
    for _ in range(6):
        lax.fori_loop(0, 3, lambda _, x: x + 1, X)  # <- here


@fault("new function")
def test_a_scan_under_an_eager_gradient():
    def loss(x):
        return lax.scan(lambda total, y: (total * y, None), 1.0, x)[0]  # <- here

    for _ in range(6):
        jax.grad(loss)(X)


@fault("`step`", "static")
def test_a_python_counter_in_equinox():
    decay = eqx.filter_jit(lambda x, step: x / (1 + step))
    for step in range(6):
        decay(X, step)  # <- here


@fault("state.step", "static")
def test_a_static_field():
    @partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["step"])
    @dataclass
    class State:
        x: jax.Array
        step: int

    advance, state = jax.jit(lambda state: State(state.x + 1, state.step + 1)), State(X, 0)
    for _ in range(6):
        state = advance(state)  # <- here


@fault("calls", "static")
def test_a_python_attribute_in_nnx():
    class Net(nnx.Module):
        def __init__(self):
            self.calls = 0

    model, apply = Net(), nnx.jit(lambda model, x: x + 1)
    for _ in range(6):
        model.calls += 1
        apply(model, X)  # <- here


@fault("optimiser", "new")
def test_an_optimiser_made_for_each_step():
    step = jax.jit(lambda x, optimiser: optimiser.update(x, optimiser.init(x))[0], static_argnums=1)
    for _ in range(5):
        step(X, optax.sgd(0.1))  # <- here


@healthy
def test_buckets_and_a_last_batch():
    total = jax.jit(lambda x: x.sum())
    for length in [8, 16, 24, 32, 40, 48] * 4 + [5]:
        total(np.ones(length))


def test_two_functions_of_one_name_on_one_line():
    rounded = jax.jit(lambda x: x.astype(int))
    doubled = jax.jit(lambda x: x * 2)
    assert not recorded(lambda: doubled(rounded(X))).findings


def solve(function, size):
    return lax.while_loop(lambda x: x.sum() > 1, lambda x: function(x) / 2, np.ones(size))


def test_a_solver_for_a_few_different_problems_gets_only_a_note():
    def main():
        for function in (lax.sin, lax.tanh, lax.square, lax.abs):
            solve(function, 3)
        for power in range(1, 8):
            solve(lax.neg, 2**power)

    [finding] = [x for x in recorded(main).findings if x.kind == "retrace"]
    assert (finding.severity, finding.cause) == ("note", "distinct")


@pytest.mark.parametrize("sizes", [[3] * 6, range(3, 9)], ids=["one", "ragged"])
def test_a_solver_that_compiles_one_problem_again_gets_a_warning(sizes):
    recording = recorded(lambda: [solve(lax.sin, size) for size in sizes])
    [finding] = [x for x in recording.findings if x.kind == "retrace"]
    assert (finding.severity, finding.cause) == ("warning", "function")


@healthy
def test_the_levels_of_a_pyramid():
    halve, x = jax.jit(lambda x: x[::2]), np.ones(128)
    for _ in range(7):
        x = halve(x)


@healthy
def test_train_and_eval_and_a_short_sweep():
    apply = jax.jit(lambda x, train: x * train, static_argnums=1)
    for rate in (0.1, 0.2, 0.3):
        step = jax.jit(lambda x, rate=rate: x * rate)
        for train in (True, False) * 3:
            apply(step(X), train)


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize("use", [np.multiply, np.resize], ids=["value", "size"])
def test_a_sweep_whose_static_values_each_serve_many_calls_is_a_note(use, is_interleaved):
    apply = jax.jit(lambda x, n: getattr(jax.numpy, use.__name__)(x, n), static_argnums=1)
    settings = [*range(2, 14)] * 8

    def main():
        for setting in settings if is_interleaved else sorted(settings):
            apply(X, setting)

    assert [(x.kind, x.severity) for x in recorded(main).findings] == [("retrace", "note")]


@fault("`n`", "static")
def test_a_static_value_that_lasts_only_a_few_calls():
    apply = jax.jit(lambda x, n: x * n, static_argnums=1)
    for step in range(36):
        apply(X, step // 3)  # <- here


@fault("`n`", "static")
def test_a_static_value_that_changes_at_every_call_of_a_long_warm_up():
    apply = jax.jit(lambda x, n: x * n, static_argnums=1)
    for step in range(500):
        apply(X, min(step, 12))  # <- here


@healthy
def test_one_function_over_the_leaves_of_a_tree():
    params = [np.ones(size) for size in range(3, 10)]
    shrink = jax.jit(lambda x: x / 2)
    jax.jit(lambda params: [shrink(x) for x in params])(params)
    jax.tree.map(shrink, params)


@healthy
def test_a_helper_that_is_mapped_over_the_leaves_of_a_tree():
    shrink = jax.jit(lambda x: x / 2)

    def update(leaf):
        return shrink(leaf)

    jax.tree.map(update, [np.ones(size) for size in range(3, 12)])


def test_the_words_tree_map_in_a_line_excuse_nothing():
    tree_map = jax.jit(lambda x: x / 2)

    def main():
        for size in range(3, 12):
            tree_map(np.ones(size))  # <- here

    found(main, "retrace", "shape")


@healthy
def test_eager_transformations_of_a_jitted_function():
    loss = jax.jit(lambda x: (x**2).sum())
    for _ in range(8):
        jax.grad(lambda x: loss(x))(X)
        jax.vmap(lambda x: loss(x))(X)


@healthy
def test_a_diffrax_solve():
    term = diffrax.ODETerm(lambda t, y, args: -y)
    for start in range(6):
        diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.5, X * start)


def test_a_weak_type_is_worth_a_note():
    step = jax.jit(lambda total: total + X.sum())
    (finding,) = recorded(lambda: step(step(0.0))).findings
    assert (finding.severity, "weak" in finding.message) == ("note", True)


@fault("shape", "`x`")
def test_changing_shapes_under_an_eager_gradient():
    loss = jax.jit(lambda x: x.sum())
    for length in range(3, 9):
        jax.grad(loss)(np.ones(length))  # <- here


@fault("shape")
def test_a_scan_of_changing_length():
    def body(total, x):
        return total + x, None

    for length in range(3, 10):
        lax.scan(body, 0.0, np.ones(length, np.float32))  # <- here


def test_a_scan_under_an_eager_gradient_gets_a_note_with_its_true_cause():
    def step(carry, x):
        return carry * x, None

    def main():
        weight = 1.0
        for _ in range(8):
            weight -= 0.1 * jax.grad(lambda w: lax.scan(step, w, X)[0])(weight)

    findings = recorded(main).findings
    assert all(x.severity == "note" for x in findings), str(findings)
    assert all("outside jit" in x.message for x in findings if "again" in x.title)


@pytest.mark.parametrize(
    ("options", "wrap"), [({"static_argnums": 0}, lambda f: f), ({}, jax.tree_util.Partial)]
)
def test_a_new_function_among_the_arguments_is_to_be_made_once(options, wrap):
    apply = jax.jit(lambda f, x: f(x), **options)
    [finding] = recorded(lambda: [apply(wrap(lambda x: x * 2), 1.0) for _ in range(6)]).findings
    assert "function" in finding.remedy and "once" in finding.remedy
