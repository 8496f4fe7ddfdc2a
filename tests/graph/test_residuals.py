from collections import Counter

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from generated import programs
from helpers import words_in
from hypothesis import given, reject, settings
from jax._src.ad_checkpoint import saved_residuals
from workloads import gpt, models

import jaxinspect as ji
from jaxinspect.render import units
from jaxinspect.render.backward import BackwardIndex
from jaxinspect.render.grouping import group
from jaxinspect.render.picture import find


def ours(residuals):
    return Counter((x.shape, x.dtype) for x in residuals if x.shape)


def jaxs(function, *args):
    """Scalars are left out: JAX also lists those that it writes into equations."""
    return Counter((x.shape, str(x.dtype)) for x, _ in saved_residuals(function, *args) if x.shape)


@pytest.mark.parametrize("model", models.ALL)
def test_residuals_agree_with_jaxs_own_account(model):
    loss, params, x = model()
    arrays, rest = eqx.partition(params, eqx.is_array)
    program = ji.inspect(loss, params, x)

    assert ours(program.residuals) == jaxs(lambda p, x: loss(eqx.combine(p, rest), x), arrays, x)
    in_params = jaxs(lambda p: loss(eqx.combine(p, rest), x), arrays)
    assert ours(program.adjoint().residuals) == in_params
    with ji.record() as recording:
        eqx.filter_jit(eqx.filter_grad(loss)).lower(params, x)
    assert ours(recording.traces[0].graph.residuals) == in_params


@settings(max_examples=25)
@given(programs)
def test_generated_programs_agree_with_jaxs_own_account(function):
    x = jnp.linspace(0.5, 2.0, 4)
    program = ji.inspect(function, x)
    try:
        account = saved_residuals(program, x)
    except AssertionError:  # JAX's account fails when it saves one array twice.
        reject()
    # Each trace of a custom rule copies its constants, so those are left out.
    expected = Counter(
        (x.shape, str(x.dtype)) for x, why in account if x.shape and "constant" not in why
    )
    assert ours(x for x in program.adjoint().residuals if x.name or x.node is not None) == expected


def test_a_residual_names_its_node_and_line_also_inside_a_loop(x):
    def unroll(x):
        return jax.lax.scan(lambda state, _: (jnp.exp(state), None), x, length=10)[0]

    program = ji.inspect(unroll, x)
    for owner in (program, program.adjoint()):
        (residual,) = owner.residuals
        assert (residual.shape, residual.dtype, residual.nbytes) == ((10, 4), "float32", 160)
        assert owner.graph.nodes[residual.node].op == "exp"
        assert "jnp.exp(state)" in residual.location.text
    assert "160 B      1 array  test_residuals.py" in str(program.residuals)


def test_an_argument_is_saved_by_name_and_the_cotangent_is_not(x):
    (residual,) = ji.inspect(lambda w, data: w * data, x, x).adjoint().residuals
    assert (residual.node, residual.name) == (None, "data")


def test_sums_by_box_add_up_and_a_checkpoint_moves_them():
    params, hidden = jax.eval_shape(lambda: gpt.init(2))["blocks"], jnp.ones((4, 32, 64))

    def adjoint(block):
        return ji.inspect(lambda ps, x: block(ps[1], block(ps[0], x)), params, hidden).adjoint(
            (0, 1)
        )

    plain, checkpointed = adjoint(gpt.block), adjoint(jax.checkpoint(gpt.block))
    sides, root = BackwardIndex(plain.graph), group(plain.graph)
    computed = sum(x.nbytes for x in plain.residuals if x.node is not None)
    assert sum(sides.of(box).saved for box in root.children) == computed
    in_mlp = sum(x.nbytes for x in plain.residuals if x.shape == (4, 32, 256)) // 2
    assert sides.of(find(root, "mlp")).saved == in_mlp > 0

    assert [x.shape for x in checkpointed.residuals if x.node is not None] == [hidden.shape]
    assert units.size(in_mlp) in words_in(plain.to_svg(inside="block"))
    drawn = words_in(checkpointed.to_svg(inside="block"))
    assert units.size(in_mlp) not in drawn
    assert sum(word.startswith("↻") for word in drawn) >= 4
    assert "recomputed" in str(checkpointed)


def test_a_zero_that_jax_does_not_keep_is_no_residual(x):
    branch = jax.vmap(lambda x: jax.lax.cond(x > 1, jax.nn.softplus, lambda x: 0.5 - x, x))
    program = ji.inspect(branch, x)
    assert ours(program.adjoint().residuals) == jaxs(program, x)
