"""A NaN that only an `argmax` or a sampler takes."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from diagnosing import assert_silent, found, recorded
from flax import nnx
from jax import random

KIND = "nonfinite"
LOGITS = jnp.array([[0.5, -1.0, 2.0], [1.0, 0.0, -3.0]])
both_ways = pytest.mark.parametrize("way", [lambda f: f, jax.jit], ids=["eager", "jit"])


@both_ways
def test_a_temperature_of_zero(way):
    @way
    def sample(key, logits, temperature):
        scaled = (logits - logits.max(-1, keepdims=True)) / temperature  # <- here
        return random.categorical(key, scaled)

    finding = found(lambda: sample(random.key(0), LOGITS, 0.0), KIND, "0 / 0", "chooses from")
    assert finding.severity == "error"
    assert "random.categorical" in finding.related["the choice"].text


def test_a_decoding_loop_that_goes_bad_at_a_later_token():
    class Decoder(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.head = nnx.Embed(7, 4, rngs=rngs), nnx.Linear(4, 7, rngs=rngs)

        def __call__(self, tokens, position):
            return self.head(self.embed(tokens) * jnp.sqrt(5.0 - position))  # <- here

    @nnx.jit
    def generate(model, tokens):
        def step(tokens, position):
            tokens = model(tokens, position).argmax(-1)
            return tokens, tokens

        return jax.lax.scan(step, tokens, jnp.arange(9))[1]

    finding = found(lambda: generate(Decoder(nnx.Rngs(0)), jnp.arange(2)), KIND, "sqrt")
    assert [*finding.loop_steps.values()] == [6]


def test_some_rows_may_be_padding():
    @jax.jit
    def attend(scores, mask):
        return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)).argmax(-1)  # <- here

    mask = jnp.array([[True], [False]])
    assert found(lambda: attend(LOGITS, mask), KIND, "padding", is_note=True).severity == "note"


def test_a_nan_that_a_result_shows_is_reported_once():
    act = jax.jit(lambda logits: (jnp.log(logits).argmax(-1), jnp.log(logits).sum()))
    assert len(recorded(lambda: act(LOGITS)).diagnose()) == 1


@both_ways
def test_masks_and_choices_that_skip_nans_get_no_alarm(way):
    @way
    def choose(key, logits):
        masked = jnp.where(logits > 0, logits, -jnp.inf)
        missing = jnp.log(logits)
        firsts = jnp.nanargmax(missing, -1), jnp.isnan(missing).argmax(-1)
        return random.categorical(key, masked), masked.argmin(-1), *firsts

    assert_silent(lambda: choose(random.key(0), LOGITS))


def greedy_or_sampled(key, logits, temperature):
    sampled = random.categorical(key, jax.nn.log_softmax(logits / temperature))
    return jnp.where(temperature > 0, sampled, logits.argmax(-1))


@both_ways
def test_a_sampler_that_is_greedy_at_a_temperature_of_zero(way):
    assert_silent(lambda: way(greedy_or_sampled)(random.key(0), LOGITS, 0.0))


def test_such_a_sampler_in_a_loop():
    @jax.jit
    def generate(key, temperature):
        def step(token, key):
            return (greedy_or_sampled(key, LOGITS[token % 2], temperature),) * 2

        return jax.lax.scan(step, 0, random.split(key, 5))[1]

    assert_silent(lambda: generate(random.key(0), 0.0))


def test_a_decoder_whose_cache_is_donated():
    @partial(jax.jit, donate_argnums=0)
    def decode(cache, token, position):
        value = jnp.sqrt(40.0 - position) * jnp.ones(3)  # <- here
        cache = cache.at[position].set(value.astype(cache.dtype) + token)
        return cache, cache.sum(0).argmax()

    def generate():
        cache, token = jnp.zeros((4096, 3)), jnp.array(0)
        for position in range(200):
            cache, token = decode(cache, token, position)

    assert found(generate, KIND, "sqrt").step == 41


def test_a_donated_state_that_holds_no_nan_itself():
    @partial(jax.jit, donate_argnums=0)
    def decode(state):
        return state - 1, jnp.log(state[:3]).argmax()  # <- here

    def generate():
        state = jnp.full(4096, 100.0)
        for _ in range(200):
            state, _ = decode(state)

    assert found(generate, KIND, "log", "chooses from").is_lower_bound


def test_calls_whose_scores_were_not_read_are_counted():
    act = jax.jit(lambda logits, shift: jnp.sqrt(logits + shift).argmax(-1))
    recording = assert_silent(lambda: [act(LOGITS, 9.0) for _ in range(3000)])
    assert 1500 < recording.unchecked["the scores of choices in"] < 3000
    assert "the scores of choices in" not in assert_silent(lambda: act(LOGITS, 9.0)).unchecked
