"""Replicas that drift apart, and programs whose devices differ on purpose."""

from functools import partial
from inspect import signature

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import assert_right, marked_line, recorded
from flax import nnx
from jax import lax, random
from jax.sharding import PartitionSpec as P

MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
BATCHES = np.random.default_rng(0).normal(size=(8, 2, 3, 4)).astype("float32")
ADAM = optax.adam(0.01)
mean = partial(lax.pmean, axis_name="d")
unchecked = partial(jax.shard_map, mesh=MESH, out_specs=P(), check_vma=False)
needs_pmap_as_jit = pytest.mark.skipif(
    jax.__version_info__ < (0, 8), reason="Its calls count as unchecked there"
)


def same(x):
    return x


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return {"up": rng.normal(size=(4, 5)).astype("f"), "down": rng.normal(size=5).astype("f")}


def stacked(*trees):
    return jax.tree.map(lambda *rows: np.stack(rows), *trees)


def loss(params, x):
    return ((jnp.tanh(x @ params["up"]) @ params["down"] - x.sum(-1)) ** 2).mean()


def step(params, moments, x, combine=same, report=mean, optimizer=ADAM):
    value, gradient = jax.value_and_grad(loss)(params, x)  # <- here
    updates, moments = optimizer.update(combine(gradient), moments)
    return optax.apply_updates(params, updates), moments, report(value)


def with_pmap(other_seed=0, between=lambda _, params: params, **options):
    mapped = jax.pmap(partial(step, **options), "d", donate_argnums=(0, 1))
    params = stacked(weights(), weights(other_seed))
    moments = stacked(*[options.get("optimizer", ADAM).init(weights())] * 2)
    for number, x in enumerate(BATCHES):
        params, moments, _ = mapped(between(number, params), moments, x)


def with_shard_map(**options):
    mapped = jax.jit(unchecked(partial(step, **options), in_specs=(P(), P(), P("d"))))
    params, moments = weights(), ADAM.init(weights())
    for x in BATCHES:
        params, moments, _ = mapped(params, moments, x)


def drifts(main):
    recording = recorded(main)
    found = [x for x in recording.diagnose() if x.kind in ("sharding", "internal-error")]
    assert "the replicas in" not in recording.unchecked
    return found


ways = pytest.mark.parametrize(
    "train", [pytest.param(with_pmap, marks=needs_pmap_as_jit), with_shard_map]
)


@ways
def test_a_gradient_that_is_not_averaged(train):
    [finding] = drifts(train)
    assert_right([finding], "sharding", marked_line(step), ["its own part of the batch"])
    assert (finding.cause, finding.step, finding.count) == ("unaveraged", 0, 1)
    assert "pmean(grads, 'd')" in finding.remedy
    assert not drifts(lambda: train(combine=mean))


@ways
def test_only_the_part_that_is_left_out_is_named(train):
    [finding] = drifts(lambda: train(combine=lambda g: g | {"up": mean(g["up"])}))
    assert "['down']" in finding.message and "['up']" not in finding.message


@needs_pmap_as_jit
def test_a_rate_that_starts_at_zero():
    warming = optax.sgd(optax.linear_schedule(0.0, 0.1, 5))
    assert [x.step for x in drifts(lambda: with_pmap(optimizer=warming))] == [1]


@needs_pmap_as_jit
def test_devices_that_combine_nothing_may_be_separate_trials():
    assert [x.severity for x in drifts(lambda: with_pmap(report=same))] == ["note"]


def test_of_two_gradients_the_one_at_fault_is_named():
    def both(first, second, x):
        one = mean(jax.grad(loss)(first, x))
        other = jax.grad(loss)(second, x)  # <- here
        return optax.apply_updates((first, second), (one, other))

    mapped = jax.jit(unchecked(both, in_specs=(P(), P(), P("d"))))
    found = drifts(lambda: mapped(weights(), weights(1), BATCHES[0]))
    assert_right(found, "sharding", marked_line(both))


@pytest.mark.skipif("check_vma" not in signature(nnx.shard_map).parameters, reason="An early Flax")
def test_an_nnx_model_is_named_by_its_parameters():
    def update(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).mean())(model))  # <- here

    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
    mapped = nnx.jit(nnx.shard_map(update, in_specs=(P(), P(), P("d")), **unchecked.keywords))
    found = drifts(lambda: mapped(model, optimizer, BATCHES[0]))
    assert_right(found, "sharding", marked_line(update), ["kernel"])


def test_a_sum_of_one_shard_that_passes_for_the_whole():
    def total(combine):
        return jax.jit(unchecked(lambda x: combine(x.sum()), in_specs=P("d")))(BATCHES)  # <- here

    finding = assert_right(
        drifts(lambda: total(same)), "sharding", marked_line(total), ["`result`"]
    )
    assert finding.cause == "unequal-copies"
    assert not drifts(lambda: total(partial(lax.psum, axis_name="d")))


def test_a_loss_that_is_only_logged_is_a_note():
    found = drifts(lambda: with_shard_map(combine=mean, report=same))
    assert [(x.severity, x.cause) for x in found] == [("note", "unequal-copies")]


def round_a_ring(tree):
    return jax.tree.map(lambda x: x + lax.ppermute(x, "d", [(0, 1), (1, 0)]), tree)


@ways
def test_a_sum_that_is_written_by_hand(train):
    assert not drifts(lambda: train(combine=round_a_ring))


def an_ensemble():
    with_pmap(other_seed=1)


def local_sgd():
    def average(number, params):
        middle = jax.tree.map(lambda x: np.asarray(x).mean(0), params)
        return stacked(middle, middle) if number == 6 else params

    with_pmap(between=average)


def local_sgd_within_the_step():
    @partial(jax.pmap, axis_name="d", in_axes=(0, 0, None))
    def local(params, x, number):
        params = optax.apply_updates(
            params, jax.tree.map(lambda g: -0.01 * g, jax.grad(loss)(params, x))
        )
        return lax.cond(number % 4 == 3, mean, same, params)

    params = stacked(weights(), weights())
    for number, x in enumerate(BATCHES):
        params = local(params, x, number)


def chains_from_one_start():
    @partial(jax.pmap, axis_name="d")
    def langevin(q, key):
        key, own = random.split(key)
        return (
            q - 0.01 * jax.grad(lambda q: (q**4).sum())(q) + 0.1 * random.normal(own, (3,)),
            key,
            mean(q),
        )

    q, keys = stacked(*[np.arange(3.0, dtype="f")] * 2), random.split(random.PRNGKey(0))
    for _ in range(5):
        q, keys, _mean = langevin(q, keys)


def the_first_devices_result():
    jax.pmap(jnp.sum, out_axes=None)(BATCHES[0])


@needs_pmap_as_jit
@pytest.mark.parametrize(
    "main",
    [
        an_ensemble,
        local_sgd,
        local_sgd_within_the_step,
        chains_from_one_start,
        the_first_devices_result,
    ],
)
def test_devices_that_differ_on_purpose(main):
    assert not drifts(main)
