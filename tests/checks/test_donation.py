from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import recorded
from faults import FROM_XLA, faulty, healthy

import jaxinspect as ji

fault = partial(faulty, "donation")


def donating():
    return jax.jit(lambda state, x: jax.tree.map(lambda y: y + x, state), donate_argnums=0)


@fault("`state`", "donated", raises=FROM_XLA)
def test_the_same_argument_on_each_turn_of_a_loop():
    step, state = donating(), jnp.ones(3)
    for _ in range(3):
        step(state, 1.0)  # <- here


@fault("state['w']", "initial['w']", raises=FROM_XLA)
def test_an_alias_from_long_ago():
    step, state = donating(), {"w": jnp.ones(3)}
    initial = state
    for _ in range(600):
        state = step(state, 1.0)  # <- here
    return np.asarray(initial["w"])


@fault("`state`", "best", raises=FROM_XLA)
def test_a_checkpoint_from_the_fast_path_in_another_call():
    step, state, norm = donating(), jnp.ones(3), jax.jit(jnp.linalg.norm)
    best = state = step(step(state, 1.0), 1.0)
    norm(best)
    state = step(state, 1.0)  # <- here
    state = step(state, 1.0)
    return norm(best)


@fault("`cache`", raises=FROM_XLA)
def test_donation_by_name():
    step = jax.jit(lambda token, cache: cache + token, donate_argnames="cache")
    cache = jnp.ones(3)
    step(1.0, cache=cache)  # <- here
    return cache[0]


@fault("twice", "`params`", "`average`", raises=FROM_XLA)
def test_one_array_as_two_arguments():
    step = jax.jit(lambda a, b: (a + 1, b + a), donate_argnums=(0, 1))
    params = average = jnp.ones(3)
    step(params, average)  # <- here


@fault("model.weight", raises=FROM_XLA)
def test_an_equinox_model():
    model = eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0))
    shrink = eqx.filter_jit(lambda model: jax.tree.map(lambda x: x / 2, model), donate="all")
    shrink(model)  # <- here
    return model(jnp.ones(2))


@fault("`batch`", "float32[800,4]", "wasted")
def test_a_batch_that_is_reduced():
    step = jax.jit(lambda w, batch: w + batch.sum(0), donate_argnums=(0, 1))
    step(jnp.ones(4), jnp.ones((800, 4)))  # <- here


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_a_few_wasted_bytes_are_a_note():
    with ji.record() as recording:
        jax.jit(lambda x: x.sum(), donate_argnums=0)(jnp.ones(128))
    assert [(x.cause, x.severity) for x in recording.findings] == [("wasted", "note")]


def remedy_of(step, *args):
    [finding] = recorded(lambda: step(*args)).findings
    assert finding.cause == "wasted" and "int32" not in finding.message
    return finding.remedy


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_the_fix_for_a_wasted_donation_names_the_edit():
    def remedy(function):
        state = {"w": jnp.ones(4, jnp.bfloat16), "mask": jnp.ones(7)}
        return remedy_of(jax.jit(function, donate_argnums=(0, 1)), state, jnp.ones((9, 4)))

    assert remedy(lambda state, batch: (state, batch.argmax())).startswith("Take `batch` out of")
    assert "`.astype(state['w'].dtype)`" in remedy(
        lambda state, batch: (state | {"w": state["w"] + batch.sum(0)}, batch + 1)
    )
    assert remedy(lambda state, batch: (state["w"] + 1, batch + 1)).startswith(
        "The rest of `state` is reused"
    )
    count = eqx.filter_jit(lambda batch: batch.argmax(), donate="all")
    assert "Do not donate `batch`" in remedy_of(count, jnp.ones((9, 4)))


@healthy
def test_a_donated_training_state():
    optimiser, params = optax.adam(0.1), {"w": jnp.ones(3)}

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state):
        updates, state = optimiser.update(params, state)
        return optax.apply_updates(params, updates), state

    state, first = optimiser.init(params), jax.tree.map(jnp.copy, params)
    for _ in range(3):
        params, state = step(params, state)
    first["w"].sum()


@healthy
def test_a_library_that_donates_everything():
    eqx.filter_jit(lambda w, x: w + x.sum(), donate="all")(jnp.ones(3), jnp.ones(5))


@healthy
def test_a_result_of_another_shape_and_the_same_size():
    given = jnp.ones((2, 3))
    address = given.unsafe_buffer_pointer()
    result = jax.jit(lambda x: x.reshape(6) + 1, donate_argnums=0)(given)
    if result.unsafe_buffer_pointer() != address:
        pytest.skip("This JAX reuses a buffer only for the same shape.")


def test_a_donation_in_an_earlier_recording():
    step, state = donating(), jnp.ones(3)
    recorded(lambda: step(state, 1.0))
    (finding,) = recorded(lambda: state + 1, FROM_XLA).findings
    assert "step(state" in finding.location.text
    assert "state + 1" in finding.related["use"].text


def test_a_donation_that_was_not_seen():
    state = jnp.ones(3)
    donating()(state, 1.0)
    (finding,) = recorded(lambda: state + 1, FROM_XLA).findings
    assert "state + 1" in finding.location.text
    assert "`state`" in finding.message and "outside the recording" in finding.message


@fault("state['w']", "best['w']", raises=FROM_XLA)
def test_a_donation_to_an_executable():
    state = {"w": jnp.ones(3)}
    step = donating().lower(state, 1.0).compile()
    for _ in range(40):
        best = state = step(state, 1.0)
    state = step(state, 1.0)  # <- here
    return best["w"] + 1


@fault("`cache`", raises=FROM_XLA)
def test_an_executable_that_is_given_what_it_has_deleted():
    step = jax.jit(lambda size, cache: cache + size, static_argnums=0, donate_argnames="cache")
    cache = jnp.ones(3)
    compiled = step.lower(1, cache=cache).compile()
    compiled(cache=cache)  # <- here
    compiled(cache=cache)


@fault("twice", "`params`", "`average`", raises=FROM_XLA)
def test_one_array_as_two_arguments_of_an_executable():
    step = jax.jit(lambda a, b: (a + 1, b + a), donate_argnums=(0, 1))
    params = average = jnp.ones(3)
    compiled = step.lower(params, average).compile()
    compiled(params, average)  # <- here


@fault("`batch`", "float32[800,4]", "wasted")
def test_a_wasted_donation_to_an_executable():
    step = jax.jit(lambda w, batch: w + batch.sum(0), donate_argnums=(0, 1))
    arguments = jnp.ones(4), jnp.ones((800, 4))
    compiled = step.lower(*arguments).compile()
    compiled(*arguments)  # <- here


@pytest.mark.skipif(jax.__version_info__ < (0, 7, 2), reason="No hook sees its device_put.")
@fault("device_put", "`state`", raises=FROM_XLA)
def test_a_donation_to_device_put():
    rows, reversed_rows = (
        jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2][::way], ("i",)), jax.P("i"))
        for way in (1, -1)
    )
    state = jax.device_put(jnp.ones(4), rows)
    jax.device_put(state, reversed_rows, donate=True)  # <- here
    return state + 1


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@healthy
def test_an_executable_of_a_library_that_donates_everything():
    step = eqx.filter_jit(lambda w, x: w + x.sum(), donate="all")
    step.lower(jnp.ones(3), jnp.ones(5000)).compile()(jnp.ones(3), jnp.ones(5000))


@fault("twice", "`online`", "`target`", raises=FROM_XLA)
def test_one_variable_as_two_arguments():
    step = jax.jit(lambda online, target: (online + 1, target + online), donate_argnums=(0, 1))
    weights = jnp.ones(3)
    step(weights, weights)  # <- here
