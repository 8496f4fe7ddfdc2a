"""Any edit that can change a result is a change, at its own line."""

import linecache
import random
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import enable_x64
from jax import lax

import jaxinspect as ji

# `{a}` and `{b}` are earlier values, and `<1|2>` is a choice. Each maps f32[n] to f32[n].
LINES = [
    "{a} <+|-|*> {b}",
    "{a} / <0.1|0.5|0.10000001>",
    "{a} ** <2|3>",
    "jnp.<sin|cos|tanh>({a})",
    "jnp.where({a} > <0|1>, {b}, <0.0|-9.0>)",
    "jnp.clip({a}, <0|-1>, <1|6|8>)",
    "{a} - jnp.std({b}, ddof=<0|1>)",
    "{a} - {b}.<mean|max>()",
    "{a} % <3|4>",
    "jnp.roll({a}, <1|2>)",
    "{a} + {b}[<0|1|-1>]",
    "{a} + {b}[jnp.array([<0|2>, 1])].sum()",
    "{a} + {b}[:<2|3>].sum()",
    "{a}.at[<0|1>].<add|set>(<2.0|3.0>)",
    "{a}.astype(<'float16'|'bfloat16'>).astype('float32')",
    "{a} + (np.array([1.0, <2.0|3.0>], 'float32') * {b}[:2]).sum()",
    "{a} + jnp.full({b}.shape, <1.0|2.0>)",
    "{a} + jax.random.normal(jax.random.key(<0|1>), {b}.shape)",
    "jax.nn.leaky_relu({a}, <0.1|0.2>)",
    "lax.cumsum({a}, reverse=<False|True>)",
    "lax.scan(lambda c, y: (c * <0.5|2.0> + y, <c|y>), <0.0|9.0>, {a}, reverse=<False|True>)[1]",
    "lax.scan(lambda c, _: ((c[<0|1>] + 1, c[1] * 2), None), ({a}, {b}), length=<2|3>)[0][<0|1>]",
    "lax.fori_loop(<0|1>, <3|4>, lambda i, c: c + i * {b}, {a})",
    "lax.while_loop(lambda c: c[0] != <2|3>, lambda c: (c[0] + 1, c[1] + {b}), (<0|1>, {a}))[1]",
    "{a} * lax.cond({b}[0] > 0, lambda: <1.0|4.0>, lambda: <2.0|3.0>)",
    "lax.cond({a}[0] > 0, lambda p, q: <p|q>, lambda p, q: p - q, {a}, {b})",
    "jax.jit(lambda p, s, t: p * <s|t> + t)({a}, <2.0|3.0>, 5.0)",
    "jax.checkpoint(lambda p, q: (p + 1, q * 2))({a}, {b})[<0|1>]",
    "jax.pure_callback(lambda p: np.asarray(p) * <2|3>, {a}, {a})",
]
SLOT = re.compile(r"<([^<>|]+(?:\|[^<>|]+)+)>|\{[ab]\}")


class Generated:
    def __init__(self, pick, first):
        self.lines = [first, *pick.choices(LINES, k=3)]
        pick.shuffle(self.lines)
        self.options = {
            (row, slot.start()): slot[1].split("|")
            if slot[1]
            else [f"v{n}" for n in range(row + 2)]
            for row, line in enumerate(self.lines)
            for slot in SLOT.finditer(line)
        }
        self.chosen = {place: pick.choice(options) for place, options in self.options.items()}

    def function(self, chosen, name="model", variable="v"):
        rows = [
            f"    v{row + 2} = " + SLOT.sub(lambda x, row=row: chosen[row, x.start()], line)
            for row, line in enumerate(self.lines)
        ]
        text = "\n".join([f"def {name}(v0, v1):", *rows, "    return v2, v3, v4, v5\n"])
        text = re.sub(r"\bv([2-9])", rf"{variable}\1", text)
        file = f"/generated/{hash(text)}.py"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        scope = {"jax": jax, "jnp": jnp, "np": np, "lax": lax}
        exec(compile(text, file, "exec"), scope)
        return scope[name]


def inputs(size):
    return np.random.default_rng(0).normal(0, 2, (2, size)).astype("float32")


@pytest.mark.parametrize("seed", range(len(LINES)))
def test_a_mutation_that_changes_the_results_is_a_change_at_its_line(seed):
    pick = random.Random(seed)
    program = Generated(pick, LINES[seed])
    original = program.function(program.chosen)
    before = ji.inspect(original, *inputs(6))
    assert not ji.diff(before, ji.inspect(program.function(program.chosen, "new", "u"), *inputs(6)))

    row, reported = program.lines.index(LINES[seed]), 0
    for place in [x for x in program.options if x[0] == row]:
        other = pick.choice([x for x in program.options[place] if x != program.chosen[place]])
        chosen = program.chosen | {place: other}
        for size, *names in [(6, "model", "v"), (8, "renamed", "u")]:
            mutant = program.function(chosen, *names)
            diff = ji.diff(before, ji.inspect(mutant, *inputs(size)))
            # Where a call returns several values, the choice among them shows at its reader.
            at = {x.location.line - 2 if x.location else x.name for x in diff.changes}
            if row in at or (LINES[seed].endswith(">]") and "result" in at):
                reported += 1
            else:
                results = [jax.jit(f)(*inputs(size)) for f in (original, mutant)]
                assert np.array_equal(*results, equal_nan=True), (place, other, str(diff))
    assert reported


def recorded(function, *args):
    with ji.record() as recording:
        function(*args)
    return recording


def told(before, after, size=3, other_size=3):
    sides = ji.inspect(before, jnp.ones(size)), ji.inspect(after, jnp.ones(other_size))
    return [str(x).split("  ")[0] for x in ji.diff(*sides).changes]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean() + x.std() + x[-1] + x[:-1].sum() + x[1:].max(),
        lambda x: jax.nn.softmax(x.reshape(-1, 2)).T @ jnp.split(x, 2)[0],
        lambda x: lax.scan(lambda c, y: (c + y, c), 0.0, x)[1][x.argmax()],
        lambda x: jnp.where(
            jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, jnp.zeros_like(x)
        ),
        jax.grad(lambda x: jnp.tanh(x).mean() + x[1:].var()),
    ],
)
def test_another_shape_alone_is_one_change(function):
    assert told(function, function, 8, 12) == ["~ x: f32[8] → f32[12]"]


def test_another_dtype_alone_is_one_change():
    def function(x):
        return jnp.where(x > 0, x * 0.1, 0.3).sum()

    sides = [ji.inspect(function, jnp.ones(3, dtype)) for dtype in ("float32", "bfloat16")]
    assert str(ji.diff(*sides).changes) == "~ x: f32[3] → bf16[3]"


def test_another_shape_hides_no_edit_of_a_derivative_rule():
    def gradient(scale):
        f = jax.custom_vjp(lambda x: jnp.sin(x))
        f.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (g * scale,))
        return jax.grad(lambda x: f(x).mean())

    assert told(gradient(2.0), gradient(3.0), 8, 12)[1:] == ["~ backward pass: 2.0 → 3.0"]


def test_an_edit_of_the_forward_pass_is_not_told_again_for_the_backward_pass():
    before, after = (jax.grad(lambda x, n=n: (jnp.clip(x, 0, n) ** n).sum()) for n in (2, 3))
    assert told(before, after) == ["~ clip: 2 → 3", "~ **: y=2 → y=3"]


def test_the_last_digit_of_a_constant_counts():
    with enable_x64():
        assert told(lambda x: x + 0.1, lambda x: x + 0.1000000001) == ["~ +: 0.1 → 0.1000000001"]


def test_equal_axes_and_another_order_of_independent_steps_are_no_change():
    def rows(x):
        return x.sum(-1)

    assert not ji.diff(*(ji.inspect(f, jnp.ones((4, 3))) for f in (rows, jax.vmap(rows))))
    assert not told(
        lambda x: jnp.sin(x) - jnp.cos(x), lambda x: (c := jnp.cos(x), jnp.sin(x) - c)[1]
    )


@pytest.mark.parametrize("nest", [lambda f: f, jax.jit], ids=["outermost", "in an inner jit"])
def test_a_captured_array_is_compared_as_it_was_when_traced(nest, tmp_path):
    table, sides = np.zeros(3, "float32"), []
    for value in (1, 2, 1):
        table[1] = value
        sides.append(recorded(jax.jit(lambda x: nest(lambda y: y * table)(x)), np.ones(3, "f4")))
    sides[0].save(tmp_path / "first.jir")
    first = ji.load(tmp_path / "first.jir")
    (change,) = ji.diff(first, sides[1]).changes
    assert (change.name, change.detail) == ("*", "the captured f32[3] has other contents")
    assert not ji.diff(first, sides[2]).changes


def test_a_callback_is_compared_by_its_code_and_not_by_its_name_or_its_counters():
    calls = []

    def model(scale):
        def host(x):
            calls.append(1)
            return np.asarray(x) * scale

        host.__name__ = f"host_{len(calls)}"
        return recorded(jax.jit(lambda x: jax.pure_callback(host, x, x)), np.ones(3, "f4"))

    assert not ji.diff(model(2), model(2)).changes
    assert "its code or its parameters differ" in str(ji.diff(model(2), model(3)).changes)


def test_a_renamed_function_beside_others_still_shows_its_edit():
    def run(name, scale):
        def step(x):
            return jnp.tanh(x) * scale

        step.__name__ = name
        return recorded(lambda x: jax.jit(step)(jax.jit(lambda x: -x)(x)), np.ones(3, "f4"))

    assert [x.detail for x in ji.diff(run("step", 2), run("update", 3)).changes] == ["2.0 → 3.0"]


def test_more_calls_are_a_difference():
    step, x = jax.jit(lambda x: x + 1), np.ones(3, "f4")
    step(x)
    diff = ji.diff(recorded(step, x), recorded(lambda x: step(np.asarray(step(x))), x))
    assert diff
    assert "calls of <lambda>: 1 → 2" in map(str, diff.figures)


def test_eager_operations_are_compared_by_name_and_the_rest_is_said_to_be_unknown():
    x = jnp.ones(3)
    diff = ji.diff(recorded(jnp.sin, x), recorded(jnp.cos, x))
    assert str(diff.changes) == "- sin: outside jit\n+ cos: outside jit"
    diff = ji.diff(recorded(lambda x: x * 2, x), recorded(lambda x: x * 3, x))
    assert "No differences" not in str(diff)
    assert "compared by name only" in diff.not_compared[0]


def test_what_a_file_in_format_1_lacks_is_said():
    old = ji.load(Path(__file__).parent.parent / "storage/samples/format-1.jir")
    diff = ji.diff(old, old)
    assert str(diff).startswith("No differences\n\nNot compared")
    assert any("format 1" in sentence for sentence in diff.not_compared)


def test_an_array_that_an_eager_gradient_captures_is_compared():
    def run(weight):
        return recorded(jax.grad(lambda x: (x * np.array([1, weight], "f4")).sum()), jnp.ones(2))

    assert [x.detail for x in ji.diff(run(2), run(3)).changes] == [
        "the captured f32[2] has other contents"
    ]
    assert not ji.diff(run(2), run(2)).changes
