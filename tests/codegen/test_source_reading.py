"""How the module that `source()` writes reads, and that the user's text in it is never code."""

import ast
import linecache
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import main_of
from helpers import HOSTILE_NAMES, assert_close, named
from workloads import gpt

import jaxinspect as ji


def definitions(program):
    """Each function's lines, without their indentation."""
    text = program.source()
    functions = [x for x in ast.parse(text).body if isinstance(x, ast.FunctionDef)]
    return {
        x.name: [line.strip() for line in ast.get_source_segment(text, x).splitlines() if line]
        for x in functions
    }


def wave(x, gain):
    phase = x * x
    height = jnp.sin(phase)
    return height * gain + phase


def test_a_function_comes_back_as_it_was_written():
    assert definitions(ji.inspect(wave, 2.0, 3.0))["wave"] == [
        "def wave(x, gain):",
        "phase = x * x",
        "height = jnp.sin(phase)",
        "return height * gain + phase",
    ]


def test_an_adjoint_names_adjoints_and_lines_and_accumulates():
    assert definitions(ji.inspect(wave, 2.0, 3.0).adjoint())["bwave"] == [
        "def bwave(saved, by):",
        "gain, cos, x = saved",
        "# Grad of: return height * gain + phase",
        "bheight = by * gain",
        "# Grad of: height = jnp.sin(phase)",
        "bphase = by + bheight * cos",
        "# Grad of: phase = x * x",
        "bx = x * bphase",
        "bx = bx + bphase * x",
        "return bx",
    ]


def test_a_tangent_is_named_after_its_value():
    lines = definitions(ji.inspect(wave, 2.0, 3.0).tangent())["dwave"]
    assert lines[0] == "def dwave(x, gain, dx):"
    assert "dheight = dphase * jnp.cos(phase)" in lines


def test_a_loop_stays_a_loop_and_says_what_it_saves():
    def recur(w, xs):
        def cell(h, x):
            h = jnp.tanh(h * w + x)
            return h, None

        return jax.lax.scan(cell, 0.0, xs)[0]

    found = definitions(ji.inspect(recur, 0.5, jnp.ones(50)).adjoint())
    assert "for i in range(50):" in found["recur"]
    assert "saved_h.append(h_i)" in found["recur"]
    assert any(re.match(r"# Saves for the backward pass.*f32\[50\]", x) for x in found["recur"])
    assert "for i in reversed(range(50)):" in found["brecur"]
    assert "# Grad of: h = jnp.tanh(h * w + x)" in found["bcell"]


def test_equal_calls_share_one_def_and_unequal_ones_do_not():
    def scale(x, factor):
        return x * factor

    program = ji.inspect(lambda x: scale(x, 2) + scale(x, 3) * scale(x + 1, 2), 1.0)
    assert [name for name in definitions(program) if "scale" in name] == ["scale", "scale_2"]
    assert main_of(program)(1.0) == 14


def test_a_layer_more_adds_calls_and_no_functions():
    shallow, deep = (
        ji.inspect(gpt.loss, jax.eval_shape(lambda n=n: gpt.init(n)), gpt.batch()).adjoint()
        for n in (2, 6)
    )
    found = definitions(deep)
    assert found.keys() == definitions(shallow).keys() >= {"block", "bblock", "battention"}
    assert "x, block_saved_6 = block(params['blocks'][5], x)" in found["model"]
    assert len(deep.source().splitlines()) - len(shallow.source().splitlines()) <= 4 * 3


def test_each_node_leads_to_its_line():
    @jax.jit
    def layer(x):
        return jnp.tanh(jax.lax.cond(x > 0, jnp.exp, jnp.sin, x))

    program = ji.inspect(lambda x: layer(layer(x)), 1.0).adjoint()
    source = program._source
    lines = source.text.splitlines()
    assert source.lines.keys() == {node.id for node in program.graph.nodes}
    spellings = {"tanh": "jnp.tanh(", "exp": "jnp.exp(", "cond": "switch(", "jit": "layer("}
    for op, spelling in spellings.items():
        found = {lines[source.lines[x.id] - 1] for x in program.graph.nodes if x.op == op}
        assert found and all(spelling in line for line in found)


ODD_NAMES = [
    *HOSTILE_NAMES,
    *["main", "jnp", "class", "range", "_0", "_f0", "9", "ﬁ", "{0}", "arrays", "state", "print"],
    "f():\n    raise SystemExit\ndef g",
    '"""\nraise SystemExit\n"""',
    "']; raise SystemExit #",
]


@pytest.mark.parametrize("name", ODD_NAMES)
def test_odd_names_stay_names(name):
    inner = jax.jit(named(name, lambda p: jax.lax.scan(lambda c, _: (c * c, c), p[name], None, 2)))
    outer = named(name, lambda p, **rest: {name: jnp.sin(inner(p)[0]) * rest[name]})
    program = ji.inspect(outer, {name: 1.1}, **{name: 2.0})
    for each in program, program.adjoint():
        assert_close(main_of(each)({name: 1.1}, **{name: 2.0}), each({name: 1.1}, **{name: 2.0}))
        assert not any(
            isinstance(x, ast.Raise) for x in ast.walk(ast.parse(each.source())) if not _is_ours(x)
        )
        assert all(line.isprintable() for line in each.source().split("\n"))


def _is_ours(node):
    return isinstance(node, ast.Raise) and "TypeError" in ast.unparse(node)


def test_variables_named_like_the_modules_own_hide_nothing():
    def shadowing(jnp, i):
        lax = range = jax.numpy.sin(jnp) * i
        state, switch = jax.lax.scan(lambda c, _: (c * lax, c), range, length=2)
        return jax.lax.cond(state > 0, jax.lax.rsqrt, jax.numpy.cos, switch.sum())

    assert_close(main_of(ji.inspect(shadowing, 1.0, 2.0))(1.0, 2.0), shadowing(1.0, 2.0))


@pytest.mark.parametrize("ending", ["\rraise SystemExit", "\x00", "\u2028x", "\x0c1/0", "\\"])
def test_a_source_line_stays_a_comment(ending, monkeypatch):
    namespace, lines = {}, ["def square(x):\n", "    return x * x\n"]
    exec(compile("".join(lines), "<odd cell>", "exec"), namespace)
    lines[1] = f"    return x * x  # {ending}\n"
    monkeypatch.setitem(linecache.cache, "<odd cell>", (0, None, lines, "<odd cell>"))
    adjoint = ji.inspect(namespace["square"], 2.0).adjoint()
    assert re.search(r"# Grad of: return x \* x  #.*(?<!\\)\n +bx = ", adjoint.source())
    assert main_of(adjoint)(2.0) == 4


def test_writing_a_rule_out_leaves_later_gradients_their_lines():
    program = ji.inspect(lambda x: jax.nn.relu(x) * x, 1.0)
    assert "relu.defjvp(relu_jvp)" in program.source()
    assert all(node.location for node in program.adjoint().graph.nodes)


def test_numbers_are_written_exactly():
    values = np.array([0.1, 1e-38, 1 / 3, -np.inf, np.nan, 3.4e38], np.float32)
    program = ji.inspect(lambda x: x * values, 1.0)
    assert "[0.1, 1e-38, 0.33333334, -jnp.inf, jnp.nan, 3.4e+38]" in program.source()
