import random
import re
from functools import partial
from itertools import pairwise
from xml.etree import ElementTree

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HOSTILE_NAMES, line_number, named, words_in
from workloads import gpt

import jaxinspect as ji
from jaxinspect.compare.sequences import align
from jaxinspect.model import Finding, Location, Log
from jaxinspect.model.text import printable


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def between(before, after, *args):
    return ji.diff(ji.inspect(before, *args), ji.inspect(after, *args))


def told(diff):
    return [(change.kind, change.name) for change in diff.changes]


def gradient(layers):
    return ji.inspect(jax.grad(gpt.loss), jax.eval_shape(lambda: gpt.init(layers)), gpt.batch())


def marked(diff, kind):
    items = ElementTree.fromstring(diff.to_svg()).iterfind(".//{*}g[@data-item]")
    return [x.find("{*}text").text for x in items if kind in x.get("class").split()]


def test_shifted_lines_and_other_names_are_no_change(x):
    def before(x):
        return jnp.tanh(x @ x) + 1

    def after(x):
        product = x @ x

        return jnp.tanh(product) + 1

    diff = between(before, after, x)
    assert not diff
    assert str(diff).startswith("No differences")


def test_moving_operations_into_a_function_is_no_change(x):
    def helper(x):
        return jnp.cos(jnp.sin(x))

    assert not between(lambda x: jnp.cos(jnp.sin(x)) * 2, lambda x: helper(x) * 2, x)


def test_one_more_layer_is_one_change_with_its_backward_pass_and_weights():
    before, after = gradient(2), gradient(3)
    diff = ji.diff(before, after)
    assert told(diff) == [("added", "block")]
    assert diff.changes[0].location.text == "x = block(p, x)"
    saved = next(x for x in diff.figures if x.name == "residual bytes")
    assert [saved.before, saved.after] == [
        sum(r.nbytes for r in x.residuals) for x in (before, after)
    ]
    assert "+ block ×3" in marked(diff, "added")
    assert "1 of them added" in words_in(diff.to_svg())
    assert told(ji.diff(after, before)) == [("removed", "block")]


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_a_layer_written_inline_is_one_change_wherever_it_goes(place, transform):
    def model(layers, x):
        for layer in layers:
            x = jax.nn.relu(x @ layer["w"] + layer["b"])
        return x.sum()

    def program(widths):
        pairs = pairwise(widths)
        layers = [{"w": shaped(a, b), "b": shaped(b)} for a, b in pairs]
        return ji.inspect(transform(model), layers, shaped(2, 3))

    widths = [3, 5, 7, 9]
    diff = ji.diff(program(widths), program([*widths[: place + 1], *widths[place:]]))
    assert [change.kind for change in diff.changes] == ["added"], str(diff)


def test_an_optimiser_follows_a_new_layer_but_its_own_change_counts():
    def program(layers, optimiser):
        def step(params, state, tokens):
            updates, state = optimiser.update(jax.grad(gpt.loss)(params, tokens), state, params)
            return optax.apply_updates(params, updates), state

        params = jax.eval_shape(lambda: gpt.init(layers))
        return ji.inspect(step, params, jax.eval_shape(optimiser.init, params), gpt.batch())

    before = program(1, optax.adam(0.1))
    assert told(ji.diff(before, program(2, optax.adam(0.1)))) == [("added", "block")]
    assert "-0.1 → -0.2" in str(ji.diff(before, program(2, optax.adam(0.2))).changes)


def test_an_inserted_module_renumbers_the_rest_without_changing_them():
    class Model(nn.Module):
        widths: tuple

        @nn.compact
        def __call__(self, x):
            for width in self.widths:
                x = nn.Dense(width)(x)
            return x

    def program(*widths):
        model, x = Model(widths), shaped(2, 3)
        return ji.inspect(model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x)

    assert told(ji.diff(program(8, 4, 2), program(8, 8, 4, 2))) == [("added", "Dense_1")]


def test_an_added_line_is_named_among_its_likes(x):
    def before(x):
        a = jnp.sin(x)
        return jnp.sin(a)

    def after(x):
        a = jnp.sin(x)
        a = jnp.sin(a)
        return jnp.sin(a)

    (change,) = between(before, after, x).changes
    assert (change.kind, change.location.line) == ("added", line_number(-4))


def test_an_edit_in_a_repeated_function_is_told_once_and_drawn_where_it_is(monkeypatch):
    before = gradient(3)

    def mlp(p, x):
        return gpt.linear(p["down"], jnp.tanh(gpt.linear(p["up"], x)))

    monkeypatch.setattr(gpt, "mlp", named("mlp", mlp))
    diff = ji.diff(before, gradient(3))
    assert [(x.kind, x.count, x.path[-2:]) for x in diff.changes] == [
        ("removed", 3, ("block #0", "mlp")),
        ("added", 3, ("block #0", "mlp")),
    ]
    assert (marked(diff, "removed"), marked(diff, "added")) == (["− gelu"], ["+ tanh"])
    assert "~ block ×3" in marked(diff, "changed")


def test_a_new_type_is_told_at_its_source_and_its_effects_are_counted():
    def f(batch):
        return jnp.tanh(batch["x"]) * 2

    diff = ji.diff(*(ji.inspect(f, {"x": x}) for x in (shaped(4), shaped(8, dtype="float16"))))
    assert [str(x) for x in diff.changes] == ["~ batch['x']: f32[4] → f16[8]"]
    assert "2 operations on other types\n    ~ result: f32[4] → f16[8]" in str(diff)


def test_other_types_do_not_hide_other_operations():
    before = ji.inspect(lambda x: jnp.max(x, 0), shaped(2, 2))
    after = ji.inspect(lambda x: jnp.max(x, 0, initial=0), shaped(2, 3))
    assert "gains max" in str(ji.diff(before, after).changes)


def scanned(length):
    return lambda x, y: jax.lax.scan(lambda c, _: (c * y, None), x, length=length)[0]


def with_rule(scale):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (g * scale,))
    return jax.grad(lambda x, y: f(x).sum())


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (lambda x, y: x * 2, lambda x, y: x * 3, "2.0 → 3.0"),
        (lambda x, y: x.sum(0), lambda x, y: x.sum(1), "axes=(0,) → axes=(1,)"),
        (lambda x, y: x - y, lambda x, y: y - x, "it reads other values"),
        (lambda x, y: x.reshape(4), lambda x, y: x.reshape(1, 4), "f32[4] → f32[1,4]"),
        (lambda x, y: x, lambda x, y: (x, y), "result"),
        (lambda x, y: x, lambda x, y: y, "result"),
        (scanned(3), scanned(5), "3 steps → scan, 5 steps"),
        (with_rule(2.0), with_rule(3.0), "backward pass: 2.0 → 3.0"),
    ],
)
def test_a_small_edit_is_not_missed(before, after, words):
    diff = between(before, after, shaped(2, 2), shaped(2, 2))
    assert words in str(diff.changes)
    assert "<svg" in diff.to_svg()


def mix(a, b):
    return jnp.sin(a) * jnp.cos(b)


@pytest.mark.parametrize("also", [lambda x: x, jnp.exp], ids=["alone", "beside an insertion"])
@pytest.mark.parametrize(
    ("swap", "readers"),
    [
        (lambda a, b: a - b, 1),
        (lambda a, b: jnp.where(True, a, b), 1),
        (jax.jit(lambda a, b: a / b), 1),
        (mix, 2),
    ],
)
def test_swapped_operands_are_told(swap, readers, also):
    def model(is_swapped, also):
        return lambda x, y, z: (swap(y, x) if is_swapped else swap(x, y), also(z) + 1)

    diff = between(model(False, lambda x: x), model(True, also), *[shaped(2, 2)] * 3)
    rewired = [x.name for x in diff.changes if x.detail == "it reads other values"]
    assert (len(rewired), len(diff.changes)) == (readers, readers + (also is jnp.exp))


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (lambda x, y: x @ y, lambda x, y: y @ x, "@: it reads other values"),
        (lambda x, y: x - 1, lambda x, y: jnp.exp(1 - x), "-: it reads other values"),
        (lambda x, y: (x, x + 1, y), lambda x, y: (x + 1, x, y * 2), "result: it is another value"),
    ],
)
def test_another_change_hides_no_swap(before, after, words):
    assert words in str(between(before, after, shaped(2, 3), shaped(3, 2)).changes)


def test_a_loop_that_closes_over_values_in_another_order_has_no_swap(x):
    def model(first):
        def run(a, b):
            return jax.lax.scan(lambda c, _: (first(c, b) * a - b, None), x, length=2)[0]

        return run

    diff = between(model(lambda c, b: c), model(lambda c, b: c / b), x, x)
    assert [change.kind for change in diff.changes] == ["added"]


def test_another_release_of_jax_is_mentioned():
    before, after = (ji.Recording(Log(versions={"jax": x})) for x in ("0.7.1", "0.9.0"))
    assert "JAX was 0.7.1 and is 0.9.0" in str(ji.diff(before, after))
    assert "JAX" not in str(ji.diff(before, before))


def record_steps(lengths, extra=None):
    @jax.jit
    def step(x):
        return jax.pure_callback(np.sin, x, x).sum()

    with ji.record() as recording:
        for length in lengths:
            step(np.ones(length, "float32"))
        if extra:
            jax.jit(extra)(1.0)
    return recording


def test_recordings_differ_in_counts_and_functions_but_not_for_time_alone(tmp_path):
    before, after = record_steps([1, 2, 3]), record_steps([3], named("evaluate", lambda x: x + 1))
    before.save(tmp_path / "before.jir")
    diff = ji.diff(ji.load(tmp_path / "before.jir"), after)
    figures = {x.name: (x.before, x.after) for x in diff.figures}
    assert figures["compiles of step"] == figures["callback calls"] == (3, 1)
    assert figures["compiles"] == (3, 2)
    assert min(figures["compiling"]) > 0
    assert told(diff) == [("added", "evaluate")]
    assert not ji.diff(record_steps([3]), record_steps([3]))

    first, second, _ = before.traces
    assert str(ji.diff(first, second).changes) == "~ x: f32[1] → f32[2]"


def test_a_finding_that_moved_is_neither_new_nor_resolved():
    def recording(*found):
        findings = [
            Finding(kind, "error", Location("a.py", line, "f"), f"{kind} {line}", "Why.", "How.")
            for kind, line in found
        ]
        return ji.Recording(Log(findings=findings))

    diff = ji.diff(recording(("leak", 3), ("retrace", 5)), recording(("leak", 9), ("bloat", 5)))
    assert [x.kind for x in diff.new_findings] == ["bloat"]
    assert [x.kind for x in diff.resolved_findings] == ["retrace"]
    assert repr(diff) == "<Diff: 1 new finding · 1 resolved>"
    assert "error: bloat 5" in diff.to_html()


def unused(title, cause="unused", subject="params['w']"):
    finding = Finding("zero-gradient", "warning", Location("a.py", 1, "f"), title, "Why.", "How.")
    finding.cause, finding.subject = cause, subject
    return ji.Recording(Log(findings=[finding]))


def test_findings_are_matched_by_their_cause_and_never_by_their_wording():
    assert not ji.diff(unused("Old words"), unused("New words"))
    for other in (unused("Same", cause="blocked"), unused("Same", subject="params['b']")):
        diff = ji.diff(unused("Same"), other)
        assert (len(diff.new_findings), len(diff.resolved_findings)) == (1, 1)


def test_a_finding_of_format_1_has_no_cause_and_still_matches():
    assert not ji.diff(unused("Old words", cause="", subject=""), unused("New words"))


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_stay_text(name, x):
    inner = named(name, lambda x: jnp.cos(x))
    diff = between(lambda x: jnp.sin(x), lambda x: inner(jnp.sin(x)), x)
    assert f"+ {printable(name)}" in words_in(diff.to_svg())
    assert "\x1b" not in str(diff)
    assert not re.search("<script|<b>", diff.to_html())


def test_what_cannot_be_compared_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=rf":{line_number(1)}: .*`before` is 'a.jir'.*load\(path\)"):
        ji.diff("a.jir", "b.jir")


@pytest.mark.parametrize("length", [30, 3000])
def test_alignment_finds_scattered_insertions(length):
    pick = partial(random.Random(length).randrange, 40)
    before = [(pick(),) for _ in range(length)]
    after = [("new",), *before[:10], ("new",), *before[10:], ("new",)]
    pairs = align(before, after)
    assert pairs == [(i, i + 1 + (i >= 10)) for i in range(length)]
