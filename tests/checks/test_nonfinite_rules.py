"""A NaN that a custom derivative rule makes is reported at its line in the rule."""

import jax
import jax.numpy as jnp
import pytest
from diagnosing import recorded
from jax._src import source_info_util
from jax._src.core import subjaxprs


def magnitude(x):
    square = x * x
    return jnp.sqrt(square)  # <- differentiated


def by_hand(x, g):
    sign = x / jnp.abs(x)  # <- written
    return (g * sign,)


def by_jax(x, g):
    with jax.named_scope("again"):
        return jax.vjp(magnitude, x)[1](g)


def with_vjp(backward):
    function = jax.custom_vjp(lambda x: magnitude(x))
    function.defvjp(lambda x: (function(x), x), backward)
    return function


def with_jvp():
    function = jax.custom_jvp(lambda x: magnitude(x))
    function.defjvp(lambda x, t: (function(*x), *by_hand(*x, *t)))
    return function


RULES = {
    "vjp": (lambda: with_vjp(by_hand), "# <- written", "`div` "),
    "jvp": (with_jvp, "# <- written", "`div` "),
    "jax.vjp": (lambda: with_vjp(by_jax), "# <- differentiated", "the derivative of `sqrt` is"),
}
WAYS = {
    "eager": jax.grad,
    "jit": lambda f: jax.jit(jax.grad(f)),
    "inner jit": lambda f: jax.jit(jax.grad(jax.jit(f))),
    "checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
    "scan": lambda f: jax.jit(jax.grad(lambda x: jax.lax.map(f, x).sum())),
    "vmap": lambda f: jax.jit(jax.vmap(jax.grad(f))),
}


def gradient_of(make, way):
    function = make()
    return way(lambda x: function(x * 2).sum())


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize(("make", "line", "words"), RULES.values(), ids=RULES)
def test_the_line_and_the_operation(make, line, words, way):
    jax.clear_caches()
    [finding] = recorded(lambda: gradient_of(make, way)(jnp.zeros(3))).diagnose()
    assert finding.location.text.endswith(line), str(finding)
    assert words in finding.message and finding.phase == "backward", str(finding)


@pytest.mark.parametrize("way", [*WAYS][1:])
@pytest.mark.parametrize("rule", RULES)
def test_the_names_and_lines_of_the_compiled_program_stay(rule, way):
    def described():
        jax.clear_caches()
        pending = [jax.make_jaxpr(gradient_of(RULES[rule][0], WAYS[way]))(jnp.zeros(3)).jaxpr]
        for jaxpr in pending:
            pending += subjaxprs(jaxpr)
            for source in (x.source_info for x in jaxpr.eqns):
                yield str(source.name_stack), source_info_util.summarize(source)

    seen = []
    recorded(lambda: seen.extend(described()))
    assert seen == [*described()]
