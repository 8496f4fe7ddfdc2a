"""Each piece of advice gives the peak that the same edit gives when it is made by hand."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec

import jaxinspect as ji
from jaxinspect.compiled.memory.edits import edits_for
from jaxinspect.compiled.memory.report import peak_of
from jaxinspect.compiled.programs import xla_totals
from jaxinspect.transforms.checkpointing import with_checkpoints


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, "float32")


def peak_by_hand(function, *args, **options):
    quick = {"xla_backend_optimization_level": 0}
    return xla_totals(jax.jit(function, **options).lower(*args).compile(quick))


def advised(advice, words):
    [found] = [x for x in advice if words in x.action and ";" not in x.action]
    return found


def same(function):
    return function


def mlp(w, x):
    return jax.nn.gelu(x @ w) @ w.T


def stacked_loss(weights, x, edit_mlp=same, edit_block=same):
    def block(x, w):
        return jnp.sin(x + edit_mlp(mlp)(w, x)), None

    x, _ = jax.lax.scan(edit_block(block), x, weights)
    return (x**2).mean()


def layered_loss(weights, x, layer=mlp):
    for w in weights:
        x = x + layer(w, x)
    return (x**2).mean()


def burn(rate, winds, chunk=None):
    def hour(fire, wind):
        return jnp.sin(fire * rate + wind), fire.mean()

    body = jax.checkpoint(partial(jax.lax.scan, hour)) if chunk else hour
    fire, means = jax.lax.scan(body, jnp.ones((128, 128)), winds.reshape(chunk or -1))
    return fire.mean() + (means**2).sum()


STACKED = shape(12, 64, 512), shape(1024, 64)


def test_a_loop_body_and_a_function_inside_it():
    memory = ji.inspect(jax.jit(stacked_loss), *STACKED).adjoint().memory()
    advice = memory.advise()
    for words, edit in {"body of the loop": "edit_block", "`mlp`": "edit_mlp"}.items():
        by_hand = peak_by_hand(jax.grad(partial(stacked_loss, **{edit: jax.checkpoint})), *STACKED)
        assert advised(advice, words).peak_bytes == pytest.approx(by_hand, rel=0.1)
        assert 0.05 < advised(advice, words).flops / memory.flops < 0.5
    assert "jax.lax.scan" in advised(advice, "body of the loop").location.text
    assert "edit_mlp(mlp)(w, x)" in advised(advice, "`mlp`").location.text
    assert [x.peak_bytes for x in advice] == sorted(x.peak_bytes for x in advice)
    assert not [x for x in advice if "donate" in x.action]  # The caller still needs the weights.


def test_a_long_loop_is_split_into_chunks():
    memory = ji.inspect(jax.grad(burn), shape(), shape(400)).memory()
    [best, *_] = memory.advise()
    by_hand = peak_by_hand(jax.grad(partial(burn, chunk=(20, 20))), shape(), shape(400))
    assert "20 scans of 20 steps" in best.action
    assert best.peak_bytes == pytest.approx(by_hand, rel=0.1)
    assert best.peak_bytes < memory.peak_bytes / 5


def test_a_checkpoint_of_each_layer_is_offered_only_where_this_xla_gains_by_it():
    args = [shape(64, 512)] * 6, shape(1024, 64)
    memory = ji.inspect(layered_loss, *args).adjoint().memory()
    by_hand = peak_by_hand(jax.grad(partial(layered_loss, layer=jax.checkpoint(mlp))), *args)
    peaks = [x.peak_bytes for x in memory.advise()]
    helps = by_hand < 0.98 * memory.peak_bytes
    assert peaks == ([pytest.approx(by_hand, rel=0.1)] if helps else [])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(64)(nn.gelu(nn.Dense(512)(x))), None


def flax_trainer(block):
    model = nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=6)()
    optimizer = optax.adam(1e-3)

    def train_step(state, x):
        params, moments = state
        gradient = jax.grad(lambda p: (model.apply(p, x, None)[0] ** 2).mean())(params)
        updates, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, updates), moments

    params = jax.eval_shape(model.init, jax.random.key(0), shape(256, 64), None)
    state = params, jax.eval_shape(optimizer.init, params)
    return train_step, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state)


def test_changes_to_a_recorded_flax_step_are_combined_to_meet_a_budget():
    (train_step, state), x = flax_trainer(Block), np.ones((256, 64), np.float32)
    by_hand = peak_by_hand(flax_trainer(nn.remat(Block))[0], state, x, donate_argnums=0)
    with ji.record() as recording:
        jax.jit(train_step)(state, x)
    memory = recording.program("train_step").memory()
    advice = memory.advise(1.1 * by_hand)
    needs_donation = peak_by_hand(flax_trainer(nn.remat(Block))[0], state, x) > 1.1 * by_hand
    assert needs_donation or jax.__version_info__ < (0, 7, 2)
    assert ("donate `state`" in advice[0].action) == needs_donation
    assert "checkpoint" in advice[0].action
    assert advice[0].peak_bytes == pytest.approx(by_hand, rel=0.1)
    assert "fits" in str(advice)
    assert memory.advise(memory.peak_bytes) == []


def test_a_donation_names_the_function_and_costs_nothing():
    def decay(params, rate):
        return jax.tree.map(lambda x: x * rate, params)

    args = {"a": shape(512, 512), "b": shape(256, 512)}, shape()
    [advice] = ji.inspect(decay, *args).memory().advise()
    assert (advice.location.text, advice.flops) == ("def decay(params, rate):", 0)
    assert advice.peak_bytes == pytest.approx(
        peak_by_hand(decay, *args, donate_argnums=0), rel=0.01
    )
    assert ji.inspect(jax.jit(decay, donate_argnums=0), *args).memory().advise() == []


def test_the_programs_that_are_measured_compute_the_same_gradient(mesh):
    def microbatches(weights, x):
        def add(total, x):
            return total + jax.grad(stacked_loss)(weights, x), None

        return jax.lax.pmean(jax.lax.scan(add, 0 * x[0, 0, 0] * weights, x)[0], "i")

    specs = {"in_specs": (PartitionSpec(), PartitionSpec("i")), "out_specs": PartitionSpec()}
    function = jax.shard_map(microbatches, mesh=mesh, **specs)
    random = np.random.default_rng(0)
    args = [0.3 * random.standard_normal(x, np.float32) for x in ((9, 4, 16), (4, 32, 4))]
    program = ji.inspect(function, *args)._compiled
    edits = [x for x in edits_for(program, peak_of(program)) if x.plans]
    assert {"body of the loop", "3 scans of 3", "`mlp`"} == {
        words
        for x in edits
        for words in ("body of the loop", "3 scans of 3", "`mlp`")
        if words in x.action
    }
    expected = jax.jit(function)(*args)
    for edit in edits:
        changed = partial(with_checkpoints, program.jaxpr, program.graph, edit.plans)
        np.testing.assert_allclose(jax.jit(changed)(*args)[0], expected, rtol=1e-4, atol=1e-5)


def mapped_layers(mesh, check_vma, edited=""):
    """A gradient through a scan of `shard_map`s, each of which has a loop and a call of its own."""

    def edit(function):
        return jax.checkpoint(function) if function.__name__ == edited else function

    def rounds(x, w):
        return jax.lax.psum(edit(mlp)(w, x), "i") / 8, None

    def layer(w, x):
        return jnp.tanh(jax.lax.scan(edit(rounds), x, w)[0])

    specs = {"in_specs": (PartitionSpec(None, None, "i"), PartitionSpec())}
    mapped = jax.shard_map(
        layer, mesh=mesh, out_specs=PartitionSpec(), check_vma=check_vma, **specs
    )
    mapped = jax.checkpoint(mapped) if edited == "layer" else mapped

    def loss(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.sin(x + mapped(w, x)), None), x, weights)[0].mean()

    return jax.grad(loss)


@pytest.mark.parametrize("check_vma", [True, False])
def test_checkpoints_around_a_shard_map_and_inside_one(mesh, check_vma):
    random = np.random.default_rng(0)
    args = [0.1 * random.standard_normal(x, np.float32) for x in ((3, 9, 32, 256), (512, 32))]
    function = mapped_layers(mesh, check_vma)
    program = ji.inspect(function, *args)
    advice = program.memory().advise()
    for name in ("layer", "mlp"):
        by_hand = peak_by_hand(mapped_layers(mesh, check_vma, name), *args)
        assert advised(advice, f"`{name}`").peak_bytes == pytest.approx(by_hand, rel=0.1)
    assert advised(advice, "3 scans of 3")
    compiled, expected = program._compiled, jax.jit(function)(*args)
    for edit in edits_for(compiled, peak_of(compiled)):
        changed = partial(with_checkpoints, compiled.jaxpr, compiled.graph, edit.plans)
        np.testing.assert_allclose(jax.jit(changed)(*args)[0], expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("budget", [0, -1, "8GB", True, float("nan")])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match=r"test_memory_advice.py:\d+: budget_bytes is"):
        ji.inspect(jnp.sin, shape(3)).memory().advise(budget)
