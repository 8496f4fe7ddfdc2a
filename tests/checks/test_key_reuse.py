import time
from functools import partial
from pathlib import Path

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diagnosing import alarms, assert_silent, found, recorded
from flax import nnx
from jax import lax, random

KIND = "key-reuse"
X = jnp.ones(3)
ROWS = jnp.ones((3, 3))
both_ways = pytest.mark.parametrize("way", [lambda f: f, jax.jit], ids=["eager", "jit"])


def noisy(key, x=X):
    return x + random.normal(key, (3,))


@both_ways
@pytest.mark.parametrize("seed", [random.key, random.PRNGKey])
def test_two_draws(way, seed):
    def draw(key):
        first = random.normal(key, (3,))
        return first, random.uniform(key, (3,))  # <- here

    finding = found(lambda: way(draw)(seed(0)), KIND, "key", "normal", "uniform")
    assert finding.related["first use"].line == finding.location.line - 1


def test_outside_jit_it_needs_no_replay():
    def main():
        key = random.key(0)
        random.normal(key, (3,))
        random.split(key)  # <- here

    found(main, KIND, "split", replay=False)


@both_ways
def test_the_parent_is_used_after_a_split(way):
    def draw(key):
        _, subkey = random.split(key)
        return noisy(subkey), random.bernoulli(key)  # <- here

    found(lambda: way(draw)(random.key(0)), KIND, "bernoulli", "split")


@both_ways
def test_a_split_that_does_not_advance_is_the_only_finding(way):
    def walk(key):
        x = X
        for _ in range(3):
            _, subkey = random.split(key)  # <- here
            x = noisy(subkey, x)
        return x

    found(lambda: way(walk)(random.key(0)), KIND, "split")
    assert len(alarms(recorded(lambda: way(walk)(random.key(0))).diagnose())) == 1


@pytest.mark.parametrize("loop", ["fori", "while"])
def test_a_key_that_a_loop_closes_over(loop):
    @jax.jit
    def walk(key, steps):
        def step(_, x):
            return x + random.normal(key)  # <- here

        return lax.fori_loop(0, 4 if loop == "fori" else steps, step, 0.0)

    finding = found(lambda: walk(random.key(0), 4), KIND, "steps 0 and 1")
    assert finding.trace.graph.nodes[finding.node].location == finding.location


@both_ways
@pytest.mark.parametrize("is_seeded_inside", [False, True])
def test_the_same_key_for_each_training_step(way, is_seeded_inside):
    def loss(w, key):
        keep = random.bernoulli(random.key(0) if is_seeded_inside else key, 0.8, (3,))  # <- here
        return (w**2 * keep).sum()

    def main():
        w, key, step = X, random.key(0), way(lambda w, key: w - 0.1 * jax.grad(loss)(w, key))
        for _ in range(4):
            w = step(w, key)

    found(main, KIND, "same key")


def test_a_step_that_returns_the_old_key_with_a_donated_state():
    def step(x, key):
        _, subkey = random.split(key)  # <- here
        return noisy(subkey, x), key

    def main():
        state, jitted = (X + 0, random.key(0)), jax.jit(step, donate_argnums=0)
        for _ in range(3):
            state = jitted(*state)

    found(main, KIND, "calls 0 and 1 of `step`")


@both_ways
def test_a_helper_that_is_given_one_key_twice(way):
    @way
    def initialise(key):
        return 0.1 * random.normal(key, (3,))  # <- here

    def main():
        key = random.key(0)
        encoder = initialise(key)
        decoder = initialise(key)
        return encoder, decoder

    assert "second call" in found(main, KIND, "twice").related


@both_ways
def test_samples_that_are_all_equal(way):
    @way
    def sample(key):
        return random.normal(key, (3,))  # <- here

    key = random.key(0)
    found(lambda: [sample(key) for _ in range(3)], KIND)


def test_seeding_inside_the_loop():
    def main():
        samples = []
        for _ in range(3):
            samples.append(random.normal(random.key(0), (3,)))  # <- here

    assert "Seed once" in found(main, KIND).remedy


def test_trials_that_all_end_alike():
    def trial(key):
        return random.normal(key, (3,)).sum()  # <- here

    key = random.key(0)
    found(lambda: [float(trial(key)) for _ in range(3)], KIND)


def test_one_key_for_each_leaf():
    def perturb(key, tree):
        return jax.tree.map(lambda x: x + random.normal(key, x.shape), tree)  # <- here

    found(lambda: jax.jit(perturb)(random.key(0), [X, X + 1]), KIND)


def test_copies_of_a_key_under_vmap():
    def sample(key):
        return random.normal(key)  # <- here

    found(lambda: jax.vmap(sample)(jnp.stack([random.key(0)] * 2)), KIND, "elements 0 and 1")


@both_ways
@pytest.mark.parametrize("is_nested", [False, True])
def test_one_key_for_the_whole_batch_of_a_vmap(way, is_nested):
    def drop(key, x):
        return jnp.where(random.bernoulli(key, 0.5, x.shape), x, 0)  # <- here

    mapped = jax.vmap(jax.jit(drop) if is_nested else drop, (None, 0))
    found(lambda: way(mapped)(random.key(0), jnp.ones((5, 3))), KIND, "5 batch elements", "vmap")


def test_one_key_for_the_actions_of_a_whole_batch():
    def act(key, logits):
        return random.categorical(key, logits)  # <- here

    found(lambda: jax.jit(jax.vmap(act, (None, 0)))(random.key(0), jnp.ones((5, 3))), KIND)


def test_equinox_dropout_with_one_key_for_a_batch():
    @jax.jit
    def loss(w, key, batch):
        hidden = jax.vmap(lambda x: eqx.nn.Dropout(0.5)(x * w, key=key))(batch)  # <- here
        return hidden.mean()

    found(
        lambda: jax.jit(jax.grad(loss))(X, random.key(0), jnp.ones((5, 3))),
        KIND,
        "5 batch elements",
    )


@both_ways
def test_a_walk_that_subtracts_one_draw_again_and_again(way):
    def walk(key, x=X):
        for _ in range(3):
            x = x - random.normal(key, (3,))  # <- here
        return x

    found(lambda: way(walk)(random.key(0)), KIND)


def test_a_check_nearby_of_something_else_excuses_nothing():
    def main():
        key, start = random.key(0), time.perf_counter()
        first = random.normal(key, (3,))
        second = random.normal(key, (3,))  # <- here
        assert first.shape == second.shape and time.perf_counter() >= start

    found(main, KIND, "identical")


def test_repeats_that_are_collected_and_then_checked():
    def main():
        key, sample = random.key(0), jax.jit(noisy)
        results = []
        for _ in range(3):
            results.append(sample(key))
        for result in results:
            np.testing.assert_allclose(result, results[0])

    assert_silent(main)


def test_a_preview_with_a_fixed_key_of_a_state_that_trains():
    def main():
        key, fixed = random.split(random.key(0))
        x, step, preview, pictures = X, jax.jit(partial(noisy)), jax.jit(partial(noisy)), []
        for number in range(3):
            x = step(random.fold_in(key, number), x)
            pictures.append(preview(fixed, x))

    assert_silent(main)


def test_one_key_for_each_batch_of_data():
    @jax.jit
    def augment(key, batch):
        return batch + random.normal(key, batch.shape)  # <- here

    key = random.key(0)
    found(lambda: [augment(key, batch) for batch in jnp.eye(3)], KIND)


def test_two_equinox_layers():
    def main():
        key = random.key(0)
        eqx.nn.Linear(3, 3, key=key)
        eqx.nn.Linear(3, 3, key=key)  # <- here

    found(main, KIND)


def test_linen_dropout_with_a_fixed_key():
    dropout = nn.Dropout(0.5, deterministic=False)

    @jax.jit
    def step(x, key):
        return x + dropout.apply({}, x, rngs={"dropout": key})  # <- here

    key = random.key(0)
    found(lambda: [x := X] + [x := step(x, key) for _ in range(3)], KIND, "bernoulli")


def chain(key):
    def step(key, _):
        key, subkey = random.split(key)
        return key, noisy(subkey)

    return lax.scan(step, key, length=4)


def either(key, flag):
    return lax.cond(flag, lambda: random.normal(key), lambda: random.uniform(key))


HEALTHY = {
    "split": lambda key: [noisy(x) for x in random.split(key, 2)],
    "fold_in": lambda key: noisy(random.fold_in(key, 0), noisy(random.fold_in(key, 1))),
    "split and fold_in": lambda key: (
        random.uniform(random.split(key)[1], (3,)) + noisy(random.fold_in(key, 1))
    ),
    "carried": chain,
    "mapped": lambda key: jax.vmap(noisy)(random.split(key, 2)),
    "one branch": lambda key: either(key, True),
    "mapped branches": lambda key: jax.vmap(either)(random.split(key, 2), X[:2] > 0),
    "mapped branches of a jit": lambda key: jax.vmap(jax.jit(either))(
        random.split(key, 2), X[:2] > 0
    ),
    "one key for mapped branches": lambda key: jax.vmap(partial(either, key))(X > 0),
    "one of two": lambda key: jnp.where(X > 0, noisy(key), random.uniform(key, (3,))),
    "a finite difference": lambda key: noisy(key, X + 0.1).sum() - noisy(key, X - 0.1).sum(),
    "shuffled alike": lambda key: (random.permutation(key, ROWS), random.permutation(key, X)),
    "a subset of rows with their labels": lambda key: (
        random.choice(key, ROWS, (2,), replace=False),
        random.choice(key, X, shape=(2,), replace=False),
    ),
    "a tree shuffled alike": lambda key: jax.tree.map(
        lambda x: random.permutation(key, x), [ROWS, X]
    ),
    "a mapped sweep": lambda key: jax.vmap(lambda rate: noisy(key, noisy(random.key(1)) * rate))(X),
    "a mapped population": lambda key: jax.vmap(lambda x: noisy(key, x).sum())(ROWS),
    "a mapped population that is ranked": lambda key: ROWS[
        jax.vmap(lambda x: noisy(key, x).sum())(ROWS).argmax()
    ],
    "one mask for each sequence": lambda key: jax.vmap(jax.vmap(noisy, (None, 0)))(
        random.split(key, 2), jnp.stack([ROWS, ROWS])
    ),
    "a mapped projection": lambda key: jax.vmap(lambda x: random.normal(key, (3, 3)) @ x)(ROWS),
    "a mapped clone": lambda key: jax.vmap(partial(noisy, random.clone(key)))(ROWS),
    "a jacobian": lambda key: jax.jacfwd(lambda x: x * random.normal(key, (3,)))(X),
    "recomputed": lambda key: jax.grad(jax.checkpoint(lambda x: (noisy(key, x) ** 2).sum()))(X),
    "value and gradient": lambda key: (noisy(key), jax.grad(lambda x: noisy(key, x)[0])(X)),
    "clone": lambda key: noisy(random.clone(key), random.normal(key, (3,))),
    "jitted clone": lambda key: noisy(jax.jit(random.clone)(key), random.normal(key, (3,))),
    "jitted fold_in": lambda key: sum(noisy(jax.jit(random.fold_in)(key, n)) for n in range(3)),
    "jitted key_data": lambda key: noisy(key) + jax.jit(random.key_data)(key)[0],
    "seeded twice": lambda _: noisy(random.key(1))[0] * random.uniform(random.key(1)),
}


@both_ways
@pytest.mark.parametrize("function", HEALTHY.values(), ids=HEALTHY)
def test_healthy_keys(function, way):
    assert_silent(lambda: way(function)(random.key(0)))


@both_ways
def test_a_determinism_check(way):
    def main():
        key, sample = random.key(0), way(noisy)
        jnp.array_equal(sample(key), sample(key))

    def through_numpy():
        key = random.key(0)
        first = random.normal(key, (3,))
        second = random.normal(key, (3,))
        np.testing.assert_array_equal(first, second)

    assert_silent(main)
    assert_silent(through_numpy)


@both_ways
@pytest.mark.parametrize("is_seeded_again", [False, True])
def test_a_sweep_from_one_seed(way, is_seeded_again):
    @way
    def score(key, rate):
        return (noisy(random.split(key)[0]) * rate).sum()

    def main():
        key = random.key(0)
        jnp.stack([score(random.key(0) if is_seeded_again else key, x) for x in (0.1, 0.2, 0.3)])

    assert_silent(main)


def test_a_timing_loop_and_its_warm_up():
    def main():
        key, sample, seconds = random.key(0), jax.jit(noisy), []
        sample(key).block_until_ready()
        for _ in range(3):
            start = time.perf_counter()
            sample(key).block_until_ready()
            seconds.append(time.perf_counter() - start)

    assert_silent(main)


def test_a_result_that_is_overwritten_unread_is_a_warm_up():
    def main():
        key, sample = random.key(0), jax.jit(noisy)
        result = sample(key)
        jax.block_until_ready(result)
        result = sample(key)
        return result

    assert_silent(main)


def test_waiting_and_reading_a_clock_excuse_nothing():
    @jax.jit
    def sample(key):
        return random.normal(key, (3,))  # <- here

    def main():
        key, start = random.key(0), time.time()
        first = sample(key).block_until_ready()
        middle = time.time()
        second = sample(key).block_until_ready()
        return time.time() - middle, middle - start, first, second

    found(main, KIND, "identical")


def test_any_function_that_is_handed_the_repeats_counts_as_print_does():
    @jax.jit
    def sample(key):
        return random.normal(key, (3,))  # <- here

    def main(show=repr):
        key = random.key(0)
        for _ in range(3):
            show(sample(key))

    found(main, KIND, "same key")


def test_an_evaluation_with_a_fixed_key():
    def main():
        key, fixed = random.split(random.key(0))
        x, step, evaluate = X, jax.jit(partial(noisy)), jax.jit(lambda x: noisy(fixed, x).sum())
        scores = []
        for number in range(3):
            x = step(random.fold_in(key, number), x)
            scores.append(evaluate(x))

    assert_silent(main)


def test_twin_models_and_a_librarys_own_reuse():
    def main():
        online = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        target = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
        path = diffrax.VirtualBrownianTree(0, 1, 0.2, (), random.key(1))
        return online(X) * target(X), path.evaluate(0.2, 0.7)

    assert_silent(main)


def test_a_draw_in_a_loop_whose_turns_each_end_in_a_score():
    def main():
        key = random.key(0)
        for epoch in range(3):
            order = random.permutation(key, 3)  # <- here
            float(X[order].sum() * epoch)

    found(main, KIND)


@both_ways
def test_two_draws_on_one_line_are_told_to_split(way):
    def noise(key):
        return random.normal(key, (3,)) + 1j * random.normal(key, (3,))  # <- here

    finding = found(lambda: way(noise)(random.key(0)), KIND, "earlier on this line")
    assert finding.remedy.startswith("Split first")


def test_subsets_of_two_sizes_from_one_key_overlap():
    def main():
        key = random.key(0)
        train = random.choice(key, 10, (6,), replace=False)
        test = random.choice(key, 10, (2,), replace=False)  # <- here
        return train, test

    found(main, KIND)


def test_a_sweep_that_draws_in_its_own_loop():
    def main():
        key = random.key(0)
        for scale in (0.1, 1.0, 3.0):
            float((scale * random.normal(key, (3,))).sum())

    assert_silent(main)


def test_two_draws_that_meet_in_a_difference():
    def main():
        key = random.key(0)
        prediction = random.normal(key, (3,))
        target = random.normal(key, (3,))  # <- here
        return ((prediction - target) ** 2).mean()

    found(main, KIND, "identical")


@both_ways
def test_a_library_that_uses_a_key_and_hands_it_to_the_users_model(way):
    source = """
def own(key):
    return random.split(key)

def fit(model, key):
    return model(key), way(own)(key)
"""
    library = {"random": random, "way": way}
    exec(compile(source, str(Path(eqx.__file__).with_name("sampler.py")), "exec"), library)
    assert_silent(lambda: library["fit"](noisy, random.key(0)))


def flipped(key, image):
    return jnp.where(random.bernoulli(key), image[:, ::-1], image)


def cropped(key, image):
    row = random.randint(key, (), 0, 2)
    return lax.dynamic_slice_in_dim(image, row, 2)


@both_ways
@pytest.mark.parametrize("augment", [flipped, cropped])
def test_an_image_and_its_labels_are_augmented_alike(way, augment):
    def pair(key, image, labels):
        return augment(key, image), augment(key, labels)

    assert_silent(lambda: way(pair)(random.key(0), jnp.ones((3, 3, 2)), ROWS.astype(int)))


def test_two_views_of_one_image_are_not_a_pair():
    def views(key, image):
        return cropped(key, image), cropped(key, image + 1)

    recording = recorded(lambda: jax.jit(views)(random.key(0), ROWS))
    assert [x.location.function for x in alarms(recording.diagnose())] == ["cropped"]


@both_ways
def test_a_look_ahead_gradient_of_one_noisy_loss(way):
    def loss(x, key):
        return (noisy(key, x) ** 2).sum()

    def step(x, key):
        ahead = x + 0.05 * jax.grad(loss)(x, key)
        return x - 0.1 * jax.grad(loss)(ahead, key)

    assert_silent(lambda: way(step)(X, random.key(0)))


@both_ways
@pytest.mark.parametrize("is_made_in_jit", [False, True])
@pytest.mark.parametrize(("trained", "severity"), [(0, "note"), ((0, 1), "warning")])
def test_a_copy_that_is_not_trained_gets_only_a_note(way, is_made_in_jit, trained, severity):
    def init(key):
        return 0.1 * random.normal(key, (3,))

    def start(key):
        online = init(key)
        target = init(key)
        return online, target

    def main():
        pair = (jax.jit(start) if is_made_in_jit else start)(random.key(0))
        way(jax.grad(lambda one, other: (one * other).sum(), trained))(*pair)

    assert [x.severity for x in recorded(main).diagnose() if x.kind == KIND] == [severity]


def test_the_name_of_a_variable_excuses_nothing():
    def init(key):
        return random.normal(key, (3,))  # <- here

    def main():
        key = random.key(0)
        source_embedding = init(key)
        target_embedding = init(key)
        return source_embedding @ target_embedding

    found(main, KIND, "identical")


def test_a_key_that_only_seeds_the_next_shuffle_is_a_note():
    def main():
        key = random.key(0)
        for _ in range(3):
            X[random.permutation(key, 3)].sum()
            (key,) = random.split(key, 1)  # <- here

    assert found(main, KIND, is_note=True).severity == "note"


def normal(key):
    return random.normal(key, (3,))


def shifted(key, sign):
    return X + sign * 0.1 * normal(random.split(key)[0])


def two_paths(key):
    up = down = X
    for step in random.split(key, 5):
        up = 0.9 * up + 0.1 * normal(step)
        down = 0.9 * down - 0.1 * normal(step)
    return up * down


def two_scanned_paths(key):
    def step(pair, key):
        return (pair[0] + normal(key), pair[1] - normal(key)), None

    return lax.scan(step, (X, X), random.split(key, 5))[0]


ANTITHETIC = {
    "a pair": lambda key: (X + random.normal(key, (3,)), X - random.normal(key, (3,))),
    "a mean": lambda key: jnp.exp(X + 0.1 * normal(key)) + jnp.exp(X - normal(key) * 0.1),
    "a computed scale": lambda key: (
        (jnp.exp(X) * normal(key) + 2 * X) * (2 * X - jnp.exp(X) * normal(key))
    ),
    "one function": lambda key: jnp.exp(normal(key)) + jnp.exp(-normal(key)),
    "concatenated": lambda key: jnp.concatenate([normal(key), -normal(key)]),
    "uniform": lambda key: jnp.exp(random.uniform(key)) + jnp.exp(1 - random.uniform(key)),
    "a sign": lambda key: shifted(key, 1) * shifted(key, -1),
    "a jitted sign": lambda key: jax.jit(shifted)(key, 1.0) * jax.jit(shifted)(key, -1.0),
    "two paths": two_paths,
    "two scanned paths": two_scanned_paths,
}
NOT_ANTITHETIC = {
    "one sign": lambda key: (X + normal(key)) * (X + normal(key)),
    "two arrays": lambda key: (X + normal(key)) * (2 * X - normal(key)),
    "two scales": lambda key: (X + normal(key)) * (X - 2 * normal(key)),
    "undone": lambda key: X + random.normal(key, (3,)) - random.normal(key, (3,)),
    "two distributions": lambda key: (X + normal(key)) * (X - random.uniform(key, (3,))),
    "a third draw": lambda key: (X + normal(key)) * (X - normal(key)) * (X + normal(key)),
}


def severities(main):
    return [x.severity for x in recorded(main).diagnose() if x.kind == KIND]


@both_ways
@pytest.mark.parametrize("function", ANTITHETIC.values(), ids=ANTITHETIC)
def test_antithetic_noise(function, way):
    assert severities(lambda: way(function)(random.key(0))) == []


@both_ways
@pytest.mark.parametrize("function", NOT_ANTITHETIC.values(), ids=NOT_ANTITHETIC)
def test_a_minus_sign_alone_excuses_nothing(function, way):
    assert severities(lambda: way(function)(random.key(0))) == ["warning"]


@both_ways
def test_a_negated_draw_that_goes_elsewhere_is_a_note(way):
    function = way(lambda key: jnp.exp(normal(key)) * jnp.cos(-normal(key)))
    assert severities(lambda: function(random.key(0))) == ["note"]


@both_ways
def test_an_antithetic_pair_still_needs_a_new_key_for_each_step(way):
    @way
    def step(x, key):
        up = x + random.normal(key, (3,))
        down = x - random.normal(key, (3,))
        return jnp.sin(up) + jnp.sin(down)

    key = random.key(0)
    assert severities(lambda: step(step(X, key), key)) == ["warning"]
    assert severities(lambda: step(step(X, key), random.key(1))) == []


@pytest.mark.parametrize("jitted", ["nothing", "parts", "whole"])
@pytest.mark.parametrize(("seeds", "expected"), [((0, 1), set()), ((0, 0), {"warning"})])
def test_a_perturbation_that_is_drawn_again_to_be_taken_back(jitted, seeds, expected):
    def perturb(w, key, scale):
        return w + scale * random.normal(key, w.shape)

    def loss(w):
        return (w**2).sum()

    if jitted == "parts":
        perturb, loss = jax.jit(perturb), jax.jit(loss)

    def step(w, key):
        w = perturb(w, key, 0.01)
        up = loss(w)
        w = perturb(w, key, -0.02)
        down = loss(w)
        w = perturb(w, key, 0.01)
        return perturb(w, key, -0.1 * (up - down))

    def main():
        w, call = X, jax.jit(step) if jitted == "whole" else step
        for key in map(keys.get, seeds):
            w = call(w, key)

    keys = {seed: random.key(seed) for seed in seeds}
    assert set(severities(main)) == expected


def until_heads(key):
    def step(state):
        key, subkey = random.split(state[0])
        return key, random.bernoulli(subkey)

    return lax.while_loop(lambda state: ~state[1], step, (key, False))[1]


UNREAD = {
    "a long loop": lambda key: lax.map(random.normal, random.split(key, 600)),
    "a large batch": lambda key: jax.vmap(random.normal)(random.split(key, 600)),
    "a batched while": lambda key: jax.vmap(until_heads)(random.split(key)),
    "a loop's test": lambda key: lax.while_loop(
        lambda n: random.bernoulli(random.fold_in(key, n)), lambda n: n + 1, 0
    ),
}


@pytest.mark.parametrize("function", UNREAD.values(), ids=UNREAD)
def test_keys_that_are_not_read_are_counted(function):
    recording = assert_silent(lambda: jax.jit(function)(random.key(0)))
    assert recording.unchecked["the random keys in"] == 1


def test_a_loader_that_starts_again_from_its_key_gets_only_notes():
    def batches(key):
        for _ in range(3):
            yield ROWS[random.permutation(key, len(ROWS))]
            (key,) = random.split(key, 1)

    def main(key):
        return [sum(batches(key)) * weight for weight in (1, 2)]

    findings = recorded(lambda: main(random.key(0))).diagnose()
    assert {(x.kind, x.severity) for x in findings} == {(KIND, "note")}


@pytest.mark.parametrize(("summary", "severity"), [(jnp.max, "note"), (jnp.mean, "warning")])
def test_two_samplers_may_share_a_key_if_only_their_largest_gap_is_taken(summary, severity):
    def main():
        key = jax.random.key(0)
        looped = jax.lax.map(jax.random.normal, jax.random.split(key, 8))
        mapped = jax.vmap(jax.random.normal)(jax.random.split(key, 8))
        return summary(jnp.abs(looped - mapped))

    [finding] = [x for x in recorded(main).diagnose() if x.kind == "key-reuse"]
    assert finding.severity == severity


def test_one_key_for_an_action_and_for_the_step_that_takes_it():
    act = jax.jit(lambda key, state: random.categorical(key, state))
    move = jax.jit(lambda key, state, action: state + action * random.normal(key, (3,)))  # <- here

    def main():
        state = X
        for key in random.split(random.key(0), 3):
            state = move(key, state, act(key, state))

    found(main, KIND, "categorical")
