"""Watching runs no method of the user's objects, except their `repr` and `hash`."""

from collections import Counter
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji
from jaxinspect.pysource.peeking import parameters_of

calls = Counter()


@jax.tree_util.register_pytree_node_class
class Tattler:
    def __init__(self, scale=2.0):
        self.scale = scale

    def __call__(self, x):
        return x * self.scale * self.gain

    def method(self, x):
        return x * self.gain

    @property
    def gain(self):
        calls["gain"] += 1
        return 1.0

    def __getattr__(self, name):
        if name != "__fun_debug_info__":  # JAX 0.7 asks for it whenever its cache is read.
            calls[name] += 1
        raise AttributeError(name)

    def __len__(self):
        calls["len"] += 1
        return 0

    def tree_flatten(self):
        return (self.scale,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def transformed(function, x):
    jitted = jax.jit(function)
    jitted(x), jitted(x), jitted(x[:2])
    jax.vmap(function)(x[None]), jax.jacrev(function)(x), jax.checkpoint(function)(x)
    jax.lax.cond(True, function, function, x), jax.eval_shape(function, x)


def as_arguments(thing, x):
    jitted = jax.jit(lambda thing, x: thing(x))
    jitted(thing, x), jitted(thing, x)
    jax.jit(lambda thing, x: thing(x), static_argnums=0)(thing, x)
    jax.grad(lambda thing: thing(x).sum())(thing), jax.vmap(Tattler)(x)


def as_callbacks(thing, x):
    jax.jit(lambda x: jax.pure_callback(thing, x, x))(x).block_until_ready()
    jax.debug.callback(thing.method, x)
    jax.effects_barrier()


def with_faults(thing, x):
    jax.jit(lambda x: jnp.log(-thing(x)))(x)
    with suppress(jax.errors.TracerBoolConversionError):
        jax.jit(lambda x: thing(x) if x[0] else x)(x)


USES = {
    "itself": transformed,
    "its method": lambda thing, x: transformed(thing.method, x),
    "in a partial": lambda thing, x: transformed(partial(thing), x),
    "closed over": lambda thing, x: transformed(lambda x: jax.vmap(thing)(x), x),
    "as arguments": as_arguments,
    "as callbacks": as_callbacks,
    "with faults": with_faults,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_object_is_asked_nothing_more_than_without_a_recording(use, x):
    calls.clear()
    use(Tattler(), x)
    plain = calls.copy()
    calls.clear()
    with ji.record() as recording:
        use(Tattler(), x)
    recording.diagnose()
    assert plain and calls == plain


def test_parameters_are_found_behind_objects_partials_and_wrappers():
    class Layer:
        def __call__(self, x, rate): ...

    def names(function):
        return [parameter.name for parameter in parameters_of(function)]

    assert names(Layer()) == names(jax.jit(Layer())) == names(Layer().__call__) == ["x", "rate"]
    assert names(partial(jax.jit(Layer()), 1)) == ["rate"]
    assert parameters_of(3) is None
