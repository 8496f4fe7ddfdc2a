"""A metric of 0 / 0 is a fault of its own. It hides no other, and ranks after the others."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import alarms, recorded
from flax import nnx

import jaxinspect as ji
from jaxinspect.checks.nonfinite.runs import RunSearch

STEPS, WIDTH = 70, 300
ADAM = optax.adam(1e-3)
ALWAYS, OFTEN, ONCE = range(STEPS), range(0, STEPS, 7), range(40, 41)


def batches(without_rare=(), fault=None, at=None):
    rng = np.random.default_rng(0)
    for step in range(STEPS):
        x, wrong = rng.normal(size=(8, 4)).astype("float32"), fault if step == at else None
        yield {
            "x": x,
            "y": np.full((8, 1), -1 if wrong == "forward" else 2, "float32"),
            "weight": np.full((8, 1), wrong != "backward", "float32"),
            "rare": np.full((8, 1), step not in without_rare, "float32"),
            "decay": np.float32(-1 if wrong == "average" else 2),
        }


def objective(out, batch):
    error = jnp.mean((out - jnp.log(batch["y"])) ** 2)  # forward
    return error + jnp.sqrt(jnp.sum((out * batch["weight"]) ** 2))  # backward


def recall(out, batch, axis=None):
    return jnp.sum((out > 0) * batch["rare"], axis) / jnp.sum(batch["rare"])  # metric


def loss(params, batch, axis=None):
    out = jnp.tanh(jnp.tanh(batch["x"] @ params[0]) @ params[1]) @ params[2]
    return objective(out, batch), recall(out, batch, axis)


def start(optimizer=ADAM):
    shapes = (4, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)
    params = [0.05 * jax.random.normal(jax.random.key(0), x) for x in shapes]
    return params, optimizer.init(params)


def update(state, slope, optimizer=ADAM):
    change, moments = optimizer.update(slope, state[1])
    return optax.apply_updates(state[0], change), moments


def step(state, batch, axis=None, optimizer=ADAM):
    (value, metric), slope = jax.value_and_grad(loss, has_aux=True)(state[0], batch, axis)
    metrics = {"a_recall": metric, "loss": value, "norm": optax.tree.norm(slope)}
    return update(state, slope, optimizer), metrics


def train(take_step, data, state=None):
    state = state or start()
    for batch in data:
        state, _ = take_step(state, batch)
    return state


def whole(data):
    return train(jax.jit(partial(step), donate_argnums=0), data)


def by_class(data):
    return train(jax.jit(partial(step, axis=0), donate_argnums=0), data)


def split(data):
    slope_of = jax.jit(jax.value_and_grad(loss, has_aux=True))
    apply = jax.jit(partial(update), donate_argnums=0)
    return train(lambda state, batch: (apply(state, slope_of(state[0], batch)[1]), None), data)


def accumulated(data):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    metrics = nnx.MultiMetric(a=nnx.metrics.Average("a"), loss=nnx.metrics.Average("loss"))

    @nnx.jit(donate_argnums=(0, 1, 2))
    def take_step(model, optimizer, metrics, batch):
        value, slope = nnx.value_and_grad(lambda m: objective(m(batch["x"]), batch))(model)
        metrics.update(a=recall(model(batch["x"]), batch), loss=value)
        optimizer.update(model, slope)

    for batch in data:
        take_step(model, optimizer, metrics, batch)
    return model


def causes(main):
    """How many NaNs are seen at once, and the comment and the step of each line at fault."""
    kept = []
    recording = recorded(lambda: kept.append(main()))
    seen, traced = (
        [x for x in alarms(findings) if x.kind == "nonfinite"]
        for findings in (recording.findings, recording.diagnose())
    )
    return len(seen), [(x.location.text.rpartition("# ")[2], x.step) for x in traced]


@pytest.mark.parametrize("trainer", [whole, by_class, split, accumulated])
@pytest.mark.parametrize(
    ("without_rare", "fault", "at"),
    [(ALWAYS, "backward", 0), (ONCE, "forward", 41), (OFTEN, "backward", STEPS - 1)],
    ids=["first", "next", "last"],
)
def test_a_nan_in_the_state_is_found_beside_one_in_a_metric(trainer, without_rare, fault, at):
    found = causes(lambda: trainer(batches(without_rare, fault, at)))
    assert found == (2, [(fault, at), ("metric", without_rare[0])])


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_finite_recall_does_not_pass_for_a_sign_of_finite_weights(fault):
    assert causes(lambda: whole(batches((), fault, 40))) == (1, [(fault, 40)])


def test_a_finite_loss_in_a_scan_says_nothing_of_its_last_update():
    epoch = jax.jit(partial(jax.lax.scan, step), donate_argnums=0)
    data = [*batches((), "backward", 41)]
    pairs = [jax.tree.map(lambda *x: np.stack(x), *data[n : n + 2]) for n in range(0, STEPS, 2)]
    assert causes(lambda: train(epoch, pairs)) == (1, [("backward", 20)])


def test_two_causes_in_one_step_are_both_traced():
    _, traced = causes(lambda: whole(batches(ALWAYS, "forward", 0)))
    assert traced == [("forward", 0), ("metric", 0)]


def test_an_evaluation_has_a_nan_of_its_own():
    @jax.jit
    def evaluate(params, counts):
        return params[2].sum() * counts / counts  # evaluation

    def main():
        take_step, state = jax.jit(partial(step), donate_argnums=0), start()
        for number, batch in enumerate(batches(ALWAYS)):
            state, _ = take_step(state, batch)
            evaluate(state[0], float(number != 50))

    assert causes(main) == (2, [("evaluation", 50), ("metric", 0)])


def test_the_last_step_is_replayed_for_a_nan_that_reaches_no_scalar():
    @partial(jax.jit, donate_argnums=0)
    def take_step(state, batch):
        trained, metrics = step(state[0], batch)
        return (trained, state[1] + jnp.log(batch["decay"]) * trained[0][1]), metrics  # average

    def main():
        train(take_step, batches(ALWAYS, "average", 30), (start(), jnp.zeros((WIDTH, WIDTH))))

    assert causes(main)[1] == [("average", 30), ("metric", 0)]


@pytest.mark.parametrize("without_rare", [ALWAYS, ONCE], ids=["always", "once"])
def test_a_guard_answers_for_the_steps_that_it_skips_and_not_for_a_metric(without_rare):
    guard = optax.apply_if_finite(ADAM, 100)
    take_step = jax.jit(partial(step, optimizer=guard), donate_argnums=0)
    found = causes(lambda: train(take_step, batches(without_rare, "backward", 57), start(guard)))
    assert found == (1, [("metric", without_rare[0])])


def test_outside_jit_a_loss_and_a_metric_are_counted_apart():
    def main():
        state = start()
        for batch in [*batches(ALWAYS, "forward", 6)][:10]:
            state = update(state, jax.value_and_grad(loss, has_aux=True)(state[0], batch)[1])

    found = [x for x in alarms(recorded(main).findings) if x.kind == "nonfinite"]
    assert [(x.step, x.count) for x in found] == [(6, 4), (0, 10)]
    assert "result 1" in found[1].title


def test_the_nan_that_follows_an_overflow_by_way_of_another_function_is_no_second_fault():
    slope_of = jax.jit(jax.value_and_grad(lambda w: jnp.mean((w - 1) ** 4)))
    apply = jax.jit(lambda w, slope: w - 1e5 * slope, donate_argnums=0)

    def main():
        w = jnp.zeros(30_000)
        for _ in range(STEPS):
            w = apply(w, slope_of(w)[1])

    [finding] = [x for x in recorded(main).findings if x.kind == "nonfinite"]
    assert (finding.severity, finding.cause) == ("error", "infinity")


@pytest.mark.parametrize("without_rare", [(), ALWAYS], ids=["finite", "nan"])
def test_a_step_that_returns_its_metrics_only_now_and_then_counts_each_by_its_path(without_rare):
    @partial(jax.jit, donate_argnums=0, static_argnums=2)
    def take_step(state, batch, is_logged):
        state, metrics = step(state, batch)
        return state, metrics if is_logged else {"loss": metrics["loss"]}

    def main():
        state = start()
        for number, batch in enumerate(batches(without_rare, "forward", 57)):
            state, _ = take_step(state, batch, number % 7 == 0)

    recording = recorded(main)
    expected = [(57, STEPS - 57), (0, STEPS // 7)][: 1 + bool(without_rare)]
    for findings in (recording.findings, recording.diagnose()):
        assert [(x.step, x.count) for x in findings if x.kind == "nonfinite"] == expected


def test_batches_of_two_sizes_have_one_first_nan():
    data = enumerate(batches(ALWAYS, "backward", 41))
    ragged = [x | {k: x[k][:5] for k in x if x[k].ndim and n % 8 == 1} for n, x in data]
    assert causes(lambda: whole(ragged)) == (2, [("backward", 41), ("metric", 0)])


def test_a_spoiled_state_that_is_saved_and_loaded_is_not_bad_data():
    def main():
        take_step, state = jax.jit(partial(step), donate_argnums=0), start()
        for number, batch in enumerate(batches((), "backward", 56)):
            state, _ = take_step(state, batch)
            state = jax.device_put(jax.tree.map(np.array, state)) if number == 59 else state

    assert causes(main) == (1, [("backward", 56)])


def test_of_two_models_that_take_turns_one_fails_once():
    def main():
        take_step, one, other = jax.jit(partial(step), donate_argnums=0), start(), start()
        for bad, good in zip(batches(ALWAYS, "backward", 41), batches(), strict=True):
            one, _ = take_step(one, bad)
            other, _ = take_step(other, good)
        return one

    assert causes(main) == (2, [("backward", 82), ("metric", 0)])


def test_a_step_that_python_takes_back_stays_a_note_beside_a_metric_of_nan():
    def main():
        take_step, state = jax.jit(partial(step)), start()
        for batch in batches(ALWAYS, "forward", 57):
            moved, metrics = take_step(state, batch)
            if np.isfinite(metrics["loss"]):
                state = moved

    assert causes(main) == (1, [("metric", 0)])


@pytest.mark.parametrize("without_rare", [ONCE, OFTEN], ids=["once", "often"])
def test_python_that_looks_at_a_finite_loss_rejects_no_metric(without_rare):
    def main():
        take_step, state, best = jax.jit(partial(step), donate_argnums=0), start(), np.inf
        for batch in batches(without_rare):
            state, metrics = take_step(state, batch)
            if metrics["loss"] < best:
                best = metrics["loss"]

    assert causes(main) == (1, [("metric", without_rare[0])])


@pytest.mark.parametrize(("takes_it_back", "severity"), [(False, "error"), (True, "note")])
def test_a_nan_loss_is_skipped_only_if_its_update_is(takes_it_back, severity):
    @jax.jit
    def take_step(w, scale):
        value, slope = jax.value_and_grad(lambda w: (w**2).sum() + jnp.log(scale))(w)
        return w - slope / 100, value

    w, best = jnp.ones(3), np.inf
    with ji.record() as recording:
        for number in range(30):
            moved, value = take_step(w, -1.0 if number == 20 else 1.0)
            if value < best:
                best, w = value, moved
            elif not takes_it_back:
                w = moved
    [finding] = [x for x in recording.diagnose() if x.kind == "nonfinite"]
    assert (finding.severity, finding.step) == (severity, 20)


def test_a_line_search_may_reject_a_point_for_a_nan_beside_a_finite_loss():
    def cost(w):
        return ((w - 1) ** 2).sum(), jnp.log(w).sum()

    def main():
        evaluate, w = jax.jit(jax.value_and_grad(cost, has_aux=True)), jnp.full(3, 4, "float32")
        _, slope = evaluate(w)
        for size in (1.0, 0.4):
            (_, barrier), _ = evaluate(w - size * slope)
            if np.isfinite(barrier):
                break

    found = recorded(main).diagnose()
    assert [x.severity for x in found if x.kind == "nonfinite"] == ["note"]


def test_a_finite_best_loss_does_not_pass_for_a_sign_of_a_finite_loss():
    @partial(jax.jit, donate_argnums=0)
    def take_step(state, batch):
        trained, best, total = state
        trained, metrics = step(trained, batch)
        value = metrics["loss"]
        return (trained, jnp.where(value < best, value, best), total + value), 2 * value

    state = start(), jnp.float32(1e9), jnp.float32(0)
    found = causes(lambda: train(take_step, batches((), "forward", 40), state))
    assert found == (1, [("forward", 40)])


def test_a_loss_under_a_mask_still_shows_that_a_metric_failed_alone():
    @partial(jax.jit, donate_argnums=0)
    def take_step(state, batch):
        def masked(params):
            out = jnp.tanh(batch["x"] @ params[0]) @ params[2]
            kept = jnp.where(batch["y"] > 0, out, 0)
            return objective(kept, batch), jnp.sum(out * batch["rare"]) / batch["rare"].sum()

        results, slope = jax.value_and_grad(masked, has_aux=True)(state[0])
        return update(state, slope), results

    seen, traced = causes(lambda: train(take_step, batches(ALWAYS, "backward", 0)))
    assert (seen, traced[0], len(traced)) == (2, ("backward", 0), 2)


def test_a_search_that_lacks_memory_leaves_both_nans_reported(monkeypatch):
    search = RunSearch.provenance_of

    def only_the_first_step(self, result, batch_sizes):
        if result.entry.number:
            raise jax.errors.JaxRuntimeError(
                "RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."
            )
        return search(self, result, batch_sizes)

    monkeypatch.setattr(RunSearch, "provenance_of", only_the_first_step)
    _, found = causes(lambda: whole(batches(ALWAYS, "forward", 40)))
    assert [at for _, at in found] == [40, 0]
