"""Two graphs align as pairs of nodes, which needs no diff."""

import jax
import jax.numpy as jnp

import jaxinspect as ji
from jaxinspect.compare.alignment import Alignment


def pairs_of(before, after, *args):
    return Alignment(*(ji.inspect(f, *args).graph for f in (before, after))).pairs


def encode(x):
    return jnp.sin(x) * 2


def decode(x):
    return jnp.tanh(x).sum()


def test_an_inserted_operation_has_no_partner_and_shifts_nothing(x):
    pairs = pairs_of(lambda x: decode(encode(x)), lambda x: decode(jnp.exp(encode(x))), x)
    assert [(a.op, a.id, b.id) for a, b in pairs] == [
        ("sin", 0, 0),
        ("mul", 1, 1),
        ("tanh", 2, 3),
        ("reduce_sum", 3, 4),
    ]


def test_nodes_are_paired_inside_an_edited_loop(x):
    def loop(step):
        return lambda x: jax.lax.scan(lambda c, _: (step(c), None), x, length=3)[0]

    pairs = pairs_of(loop(lambda c: jnp.sin(c) + 1), loop(lambda c: jnp.sin(c**2) + 1), x)
    assert [(a.op, b.op) for a, b in pairs] == [("scan", "scan"), ("sin", "sin"), ("add", "add")]


def test_a_gradient_of_another_shape_is_paired_throughout(x):
    before = ji.inspect(decode, x).adjoint().graph
    after = ji.inspect(decode, jnp.tile(x, 2)).adjoint().graph
    pairs = Alignment(before, after).pairs
    assert [a for a, _ in pairs] == before.nodes and [b for _, b in pairs] == after.nodes
    assert any(b.phase == "backward" for _, b in pairs)
