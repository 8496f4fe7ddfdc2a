"""An instruction that XLA rewrote reaches the node that it came from. Nothing here is timed."""

import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxinspect as ji
from jaxinspect.compiled.annotation import annotate_node_ids
from jaxinspect.compiled.hlo import Module
from jaxinspect.compiled.rewritten import restore_nodes
from jaxinspect.jaxpr import jaxprs

X = jax.ShapeDtypeStruct((128, 256), "float32")


def instructions_of(function):
    """Each instruction of the compiled function that does any work, with its node or None."""
    program = ji.inspect(function, X)
    copy = annotate_node_ids(program._staged.jaxpr, itertools.count()).jaxpr
    module = Module(jax.jit(lambda x: jaxprs.evaluate(copy, [x])).lower(X).compile().as_text())
    restore_nodes(module, program.graph)
    return [
        (x, program.graph.nodes[x.nodes[0]] if x.nodes else None) for x in module.dataflow.order
    ], program.graph


def convolved(x):
    images, kernel = x.reshape(4, 8, 32, 32), x[:8, :72].reshape(8, 8, 3, 3)
    hidden = jnp.tanh(lax.conv(images, kernel, (1, 1), "SAME"))
    return (lax.conv(hidden, kernel + 1, (1, 1), "SAME") ** 2).sum()


def running(x):
    down = jnp.cumsum(x + 1, axis=0)
    across = lax.cummax(down, axis=1)
    return jnp.cumsum(across, axis=1).sum()


def pooled(x):
    x = lax.reduce_window(x * 2, -jnp.inf, lax.max, (3, 3), (1, 1), "SAME")
    return (lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "SAME") ** 2).sum()


def recurrent(x):
    def step(h, row):
        first = x @ (h[0] + row)
        second = (x * x) @ (h[1] - row)
        return jnp.tanh(first + second), None

    return lax.scan(step, x[:, 0], x)[0]


@pytest.mark.parametrize(
    ("function", "opcodes", "ops"),
    [
        (jax.grad(convolved), {"convolution"}, {"conv_general_dilated"}),
        (running, {"reduce-window", "reduce"}, {"cumsum", "cummax", "reduce_sum"}),
        (jax.grad(pooled), {"reduce-window"}, {"reduce_window_max", "select_and_scatter_add"}),
        (recurrent, {"dot"}, {"dot_general"}),
    ],
)
def test_each_costly_node_gets_its_own_instructions_and_no_others(function, opcodes, ops):
    instructions, graph = instructions_of(function)
    found = {node for x, node in instructions if x.opcode in opcodes}
    assert found == {node for node in graph.nodes if node.op in ops}


def test_the_stages_of_neighbouring_running_sums_stay_apart():
    instructions, _ = instructions_of(running)
    windows = [(x, node) for x, node in instructions if x.opcode == "reduce-window"]
    # Only the first running sum goes down the columns, so only its stages have 256 rows.
    assert {node.location.text for x, node in windows if x.dimensions[0] == 256} == {
        "down = jnp.cumsum(x + 1, axis=0)"
    }
    stages = Counter(node for _, node in windows if node.op.startswith("cum"))
    assert len(stages) == 3 and len(set(stages.values())) == 1


def test_the_copies_in_a_loop_belong_to_what_made_the_loop():
    def noisy(x):
        key = jax.random.key(x[0, 0].astype(int))
        return jax.random.bits(key, x.shape)

    instructions, _ = instructions_of(noisy)
    copies = [node for x, node in instructions if x.opcode == "copy" and x.dimensions]
    assert copies and all("random.bits" in node.location.text for node in copies)
