"""Random programs for property tests. Each maps f32[4] to f32[4], and has a gradient.

Their values stay bounded and smooth, so that results can be compared to a fixed tolerance.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

MIXING = np.linspace(-0.6, 0.5, 16, dtype=np.float32).reshape(4, 4)

STEPS = {
    "sin": lambda x: jnp.sin(x),
    "tanh": lambda x: jnp.tanh(x),
    "affine": lambda x: 0.5 - 0.75 * x,
    "squash": lambda x: x / (1 + x**2),
    "mix": lambda x: x @ MIXING,
    "softmax": lambda x: jax.nn.softmax(x),
    "gelu": lambda x: jax.nn.gelu(x),
    "softplus": lambda x: jax.nn.softplus(x),
    "centre": lambda x: x - x.mean(),
    "running": lambda x: jnp.cumsum(x) / 4,
    "rotate": lambda x: jnp.concatenate([x[1:], x[:1]]),
    "pick": lambda x: x[jnp.array([3, 0, 0, 2])],
    "mask": lambda x: jnp.where(jnp.arange(4) < 2, x, jnp.cos(x)),
}


def scanned(f):
    def run(x):
        def step(carry, weight):
            carry = jnp.tanh(f(carry) + weight * x)
            return carry, carry * weight

        last, history = jax.lax.scan(step, x, jnp.array([0.5, -0.25, 0.75]))
        return last + history.mean(0)

    return run


def batched(f):
    return lambda x: jax.vmap(f)(jnp.stack([x, 0.5 * x])).mean(0)


def with_jvp_rule(f):
    function = jax.custom_jvp(lambda x: f(x))
    function.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return function


def with_vjp_rule(f):
    function = jax.custom_vjp(lambda x: f(x))
    function.defvjp(lambda x: (f(x), x), lambda x, cotangent: jax.vjp(f, x)[1](cotangent))
    return function


def fanned_out(f, g):
    def run(x):
        shared = f(x)
        return 0.5 * shared + jnp.tanh(shared) * jnp.tanh(g(x))

    return run


def branched(f, g):
    # The threshold is one that no step is likely to hit, where rounding would pick the branch.
    return lambda x: jax.lax.cond(x.sum() > 1.2345, f, g, x)


COMBINATORS = {
    "jit": lambda f: jax.jit(lambda x: f(x)),
    "scan": scanned,
    "remat": lambda f: jax.checkpoint(lambda x: f(x)),
    "vmap": batched,
    "custom_jvp": with_jvp_rule,
    "custom_vjp": with_vjp_rule,
    "then": lambda f, g: lambda x: g(f(x)),
    "fan_out": fanned_out,
    "cond": branched,
}


@dataclass(frozen=True)
class Recipe:
    """How a program is put together. It prints as that, such as `scan(cond(sin, mix))`."""

    name: str
    parts: tuple["Recipe", ...] = ()

    def build(self):
        if not self.parts:
            return STEPS[self.name]
        return COMBINATORS[self.name](*[part.build() for part in self.parts])

    def __repr__(self):
        return self.name + (f"({', '.join(map(repr, self.parts))})" if self.parts else "")


def recipes(names, depth):
    steps = st.sampled_from(sorted(STEPS)).map(Recipe)
    if depth == 0:
        return steps

    def combined(name):
        # The rule of a `custom_jvp` pushes tangents through its part, which a `custom_vjp` refuses.
        allowed = [x for x in names if (name, x) != ("custom_jvp", "custom_vjp")]
        part = recipes(allowed, depth - 1)
        count = COMBINATORS[name].__code__.co_argcount
        return st.tuples(*[part] * count).map(lambda parts: Recipe(name, parts))

    compound = st.sampled_from(names).flatmap(combined)
    return compound if depth > 1 else compound | steps


def program_of(recipe):
    function = recipe.build()

    def generated(x):
        return function(x)

    generated.recipe = recipe
    # Hypothesis shows a failing function by its qualified name.
    generated.__qualname__ = repr(recipe)
    return generated


programs = recipes(list(COMBINATORS), 3).map(program_of)

# JAX cannot push a tangent through a `custom_vjp`.
forward_programs = recipes([x for x in COMBINATORS if x != "custom_vjp"], 3).map(program_of)


def compiled(function):
    """`jax.jit`, quicker to compile, for a function that runs once."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def main_of(program):
    """The `main` of the module that is generated for a Program."""
    namespace = {}
    exec(compile(program.source(), "<source>", "exec"), namespace)
    return namespace["main"]
