"""Keys inside `shard_map` and `pmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from diagnosing import assert_silent, found, recorded
from jax import P, lax, random
from jax.sharding import AxisType, Mesh, NamedSharding

KIND, UNCHECKED = "key-reuse", "the random keys in"
MESH = Mesh(jax.devices()[:2], ("data",))
ROWS = P("data")
X = np.arange(24, dtype=np.float32).reshape(8, 3)
is_checked = pytest.mark.parametrize("check_vma", [True, False])
as_shard_map = pytest.mark.skipif(
    jax.__version_info__ < (0, 8), reason="Before JAX 0.8, a pmap is not recorded."
)


def sharded(function, data=ROWS, result=ROWS, mesh=MESH, **options):
    return jax.shard_map(function, mesh=mesh, in_specs=(P(), data), out_specs=result, **options)


def run(function, *specs, **options):
    return lambda: jax.jit(sharded(function, *specs, **options))(random.key(0), X)


def own(key):
    return random.fold_in(key, lax.axis_index("data"))


def noisy(key, x):
    return x + random.normal(key, x.shape)


def severities(main):
    recording = recorded(main)
    findings = [x.severity for x in recording.diagnose() if x.kind == KIND]
    assert UNCHECKED not in recording.unchecked
    return findings


@is_checked
def test_two_draws_from_a_shards_own_key(check_vma):
    def body(key, x):
        key = own(key)
        x = x + random.normal(key, x.shape)
        return x * random.uniform(key, x.shape)  # <- here

    finding = found(run(body, check_vma=check_vma), KIND, "normal", "uniform")
    assert finding.trace.graph.nodes[finding.node].location == finding.location


def test_one_draw_inside_and_one_outside():
    def step(key, x):
        x = sharded(lambda key, x: x @ random.normal(key, (3, 3)))(key, x)
        return x + random.uniform(key, x.shape)  # <- here

    found(lambda: jax.jit(step)(random.key(0), X), KIND, "normal", "uniform")


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_the_same_key_at_each_step_of_a_loop_inside(loop):
    def body(key, x):
        def step(_, x):
            return x + random.normal(own(key), x.shape)  # <- here

        return lax.fori_loop(0, 3 if loop == "scan" else jnp.int32(3) + 0, step, x)

    found(run(body), KIND, "steps 0 and 1")


def test_the_same_key_at_each_step_of_a_loop_outside():
    def body(key, x):
        return x + random.normal(own(key), x.shape)  # <- here

    def walk(key, x, steps):
        return lax.fori_loop(0, steps, lambda _, x: sharded(body)(key, x), x)

    found(lambda: jax.jit(walk)(random.key(0), X, 3), KIND, "steps 0 and 1")


@is_checked
@pytest.mark.parametrize("seed", [random.key, random.PRNGKey])
def test_one_dropout_mask_for_every_shard(check_vma, seed):
    def loss(w, key, x):
        keep = random.bernoulli(random.split(key)[0], 0.5, x.shape)  # <- here
        return lax.pmean(jnp.where(keep, x * w, 0).sum(), "data")

    def total(w, key):
        return sharded(partial(loss, w), result=P(), check_vma=check_vma)(key, X)

    finding = found(lambda: jax.jit(jax.grad(total))(1.0, seed(0)), KIND, "'data'", "own data")
    assert "axis_index('data')" in finding.remedy


def test_a_mesh_with_explicit_axes():
    mesh = Mesh(jax.devices()[:2], ("data",), axis_types=(AxisType.Explicit,))

    @jax.jit
    @partial(jax.shard_map, in_specs=P("data"), out_specs=P("data"))
    def body(keys, x):
        x = x + random.normal(keys[0], x.shape)
        return x * random.uniform(keys[0], x.shape)  # <- here

    def main():
        with jax.set_mesh(mesh):
            body(*jax.device_put((random.split(random.key(0)), X), NamedSharding(mesh, P("data"))))

    found(main, KIND, "normal", "uniform")


def test_an_array_made_of_one_block():
    def body(key, x):
        return 0.1 * random.normal(key, x.shape)  # <- here

    found(run(body), KIND, "repeated")


@as_shard_map
def test_copies_of_a_key_under_pmap():
    def body(key, x):
        return x + random.normal(key, x.shape)  # <- here

    keys = jnp.stack([random.key(0)] * 2)
    found(lambda: jax.pmap(body)(keys, X.reshape(2, 4, 3)), KIND, "same key", "own data")


@as_shard_map
def test_replicas_that_start_and_stay_alike_get_at_most_a_note():
    def step(key, w, x):
        gradient = lax.pmean(jax.grad(lambda w: (x @ w).sum())(w), "data")
        return w - 0.1 * noisy(key, gradient)

    keys, batch = jnp.stack([random.key(0)] * 2), X.reshape(2, 4, 3)
    assert severities(lambda: jax.pmap(lambda key: random.normal(key, (3,)))(keys)) == ["note"]
    assert severities(lambda: jax.pmap(step, "data")(keys, batch[:, 0], batch)) == []


def own_rows(key, x):
    whole = random.normal(key, X.shape)
    return x + lax.dynamic_slice_in_dim(whole, 4 * lax.axis_index("data"), 4)


def one_branch_each(key, x):
    return lax.cond(x[0, 0] > 0, lambda: noisy(own(key), x), lambda: x * noisy(own(key), x))


def printing(key, x):
    jax.debug.callback(lambda _: None, x)
    return noisy(own(key), x)


HEALTHY = {
    "a key for each shard": run(lambda key, x: noisy(own(random.split(key)[0]), x)),
    "replicated data": run(noisy, P(), P()),
    "replicated weights": run(lambda key, x: x @ random.normal(key, (3, 3))),
    "noise on a sum": run(lambda key, x: noisy(key, lax.psum(x, "data")), P("data"), P()),
    "one decision": run(lambda key, x: jnp.where(random.bernoulli(key), x, -x)),
    "noise that all rows share": run(lambda key, x: x * random.normal(key, (3,))),
    "own rows of one draw": run(own_rows),
    "unused": run(lambda key, x: (noisy(key, x), x)[1]),
    "a clone": run(lambda key, x: noisy(random.clone(key), x)),
    "a branch for each shard": run(one_branch_each),
    "a callback": run(printing),
}


@pytest.mark.parametrize("main", HEALTHY.values(), ids=HEALTHY)
def test_healthy_shards(main):
    assert severities(main) == []


@pytest.mark.parametrize(("shape", "expected"), [((2, 1), ["warning"]), ((1, 2), [])])
def test_only_an_axis_that_divides_the_data_needs_its_own_keys(shape, expected):
    mesh = Mesh(np.reshape(jax.devices()[:2], shape), ("data", "model"))
    assert severities(run(noisy, mesh=mesh)) == expected


@pytest.mark.parametrize("way", [lambda f: f, jax.grad], ids=["plain", "grad"])
def test_a_shard_map_outside_jit_is_counted_if_it_draws(way):
    def main():
        way(lambda x: sharded(lambda key, x: x + 1)(random.key(0), x).sum())(X)
        for seed in range(2):
            way(lambda x, seed=seed: sharded(noisy)(random.key(seed), x).sum())(X)

    assert assert_silent(main).unchecked[UNCHECKED] == 2


def long_walk(key, x):
    def step(number, x):
        return noisy(random.fold_in(own(key), number), x)

    return lax.fori_loop(0, jnp.int32(200) + 0, step, x)


def seeded_by_a_callback(key, x):
    number = jax.pure_callback(lambda: np.int32(1), jax.ShapeDtypeStruct((), np.int32))
    return noisy(random.fold_in(own(key), number), x)


@pytest.mark.parametrize("body", [long_walk, seeded_by_a_callback])
def test_keys_that_cannot_be_read_on_the_shards_are_counted(body):
    assert assert_silent(run(body, check_vma=False)).unchecked[UNCHECKED] == 1
