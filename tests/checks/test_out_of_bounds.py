from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import assert_silent, found, recorded
from flax import nnx
from jax import lax

import jaxinspect as ji

KIND = "out-of-bounds"
X = jnp.arange(5.0)
IDS = jnp.array([1, 7, 2])
WAYS = {"eager": lambda f: f, "jit": jax.jit}

FAULTS = {
    "array": (lambda x, i: x[i], "7", "size 5", "clamped it to 4", "position [1]"),
    "scalar": (lambda x, i: x[i[1]], "7", "clamped"),
    "static": (lambda x, _: x[5], "Index 5", "clamped"),
    "too negative": (lambda x, _: x[-8], "-8", "clamped it to 0"),
    "negative array": (lambda x, i: x[-i], "-7"),
    "column": (lambda x, _: jnp.stack([x, x])[:, 6], "6", "axis 1"),
    "take": (lambda x, i: jnp.take(x, i), "7", "take", "NaN"),
    "method": (lambda x, i: x.take(i), "7", "fill"),
    "along": (lambda x, i: jnp.take_along_axis(x[None], i[None], 1), "7", "take_along_axis"),
    "set": (lambda x, i: x.at[i].set(0), "7", "dropped"),
    "static set": (lambda x, _: x.at[5].add(1), "5", "dropped"),
    "maxima": (lambda x, i: jax.ops.segment_max(0 * x[:3], i, 4), "7", "segment_max", "dropped"),
    "segments": (lambda x, i: jax.ops.segment_sum(x[:3], i, 4), "7", "segment_sum", "dropped"),
    "bincount": (lambda _, i: jnp.bincount(i, length=7), "7", "dropped"),
    "one_hot": (lambda _, i: jax.nn.one_hot(i, 7), "7 classes", "zeros"),
    "slice": (lambda x, i: lax.dynamic_slice(x, (i[2],), (4,)), "length 4", "clamped it to 1"),
    "update": (lambda x, i: lax.dynamic_update_slice(x, x[:4], (i[2],)), "index 2", "written"),
    "vmap": (lambda x, i: jax.vmap(lambda j: x[j])(i), "7", "batch element 1"),
    "grad": (lambda x, i: jax.grad(lambda x: (x[i] ** 2).sum())(x), "7"),
    "wrong mask": (lambda x, i: jnp.where(i <= 7, x[i], 0), "7"),
    "argmin": (lambda x, i: x[i].argmin(), "7"),
    "mapped branch": (
        lambda x, i: jax.vmap(lambda j: lax.cond(j < 9, lambda: x[j + 3], lambda: 0.0))(
            jnp.append(9, i)
        ),
        "Index 10",
        "batch element 2",
    ),
    "mapped write": (
        lambda x, i: jax.vmap(lambda j: lax.cond(j > 1, lambda: x.at[j].set(0), lambda: x))(i),
        "7",
        "batch element 1",
    ),
    "branch": (lambda x, i: lax.cond(i[0] > 0, lambda: x[i], lambda: x[:3]), "7"),
}


def cases(table, eager):
    """All under jit, and these outside it too."""
    pairs = [(x, "jit") for x in table] + [(x, "eager") for x in eager]
    return pytest.mark.parametrize(("name", "way"), pairs)


@cases(FAULTS, ["array", "too negative", "take", "set", "one_hot", "vmap", "grad", "branch"])
def test_each_way_to_index(name, way):
    function, *words = FAULTS[name]
    [finding] = [
        x for x in recorded(lambda: WAYS[way](function)(X, IDS)).diagnose() if x.kind == KIND
    ]
    assert finding.location.line == function.__code__.co_firstlineno
    assert finding.severity == "error"
    assert all(word in finding.message for word in words), finding.message


def test_a_loose_operation_needs_no_replay():
    def main():
        return X[11]  # <- here

    found(main, KIND, "11", replay=False)


def test_the_node_and_the_arrays_path_are_given():
    @jax.jit
    def embed(params, ids):
        return params["table"][ids]  # <- here

    finding = found(lambda: embed({"table": X}, IDS), KIND, "params['table']")
    assert finding.trace.graph.nodes[finding.node].op == "gather"


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_the_last_step_of_a_long_scan(way):
    def differences(x):
        def step(total, t):
            return total + x[t + 1] - x[t], None  # <- here

        return lax.scan(step, 0.0, jnp.arange(len(x)))[0]

    found(lambda: way(differences)(jnp.ones(10_000)), KIND, "10000", "step 9999")


def test_a_buffer_that_a_while_loop_outgrows():
    @jax.jit
    def fill(count):
        def write(step, buffer):
            return buffer.at[step].set(1.0)  # <- here

        return lax.fori_loop(0, count, write, jnp.zeros(700))

    found(lambda: fill(900), KIND, "step 700", "dropped")


def test_a_later_call_with_a_donated_state():
    @partial(jax.jit, donate_argnums=0)
    def step(table, position):
        return table.at[position].add(1.0)  # <- here

    def main():
        table = jnp.zeros(6)
        for position in range(9):
            table = step(table, position)

    assert found(main, KIND, "call 6 of `step`").count == 3


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox", "optax"])
def test_a_librarys_lookup_of_the_users_ids(library):
    table = jnp.ones((5, 2))
    look_up = {
        "linen": partial(nn.Embed(5, 2).apply, {"params": {"embedding": table}}),
        "nnx": nnx.Embed(5, 2, rngs=nnx.Rngs(0)),
        "equinox": jax.vmap(eqx.nn.Embedding(weight=table)),
        "optax": partial(optax.softmax_cross_entropy_with_integer_labels, jnp.ones((3, 5))),
    }[library]

    @jax.jit
    def model(ids):
        return look_up(ids)  # <- here

    found(lambda: model(IDS), KIND, "7", "5")


def shifted(x, _):
    def step(_, t):
        return None, jnp.where(t + 1 < len(x), x[t + 1], 0.0)

    return lax.scan(step, None, jnp.arange(len(x)))[1]


total = partial(jax.ops.segment_sum, num_segments=4, mode="drop")
HEALTHY = {
    "a mode in a partial": lambda x, i: total(x[:3], i),
    "a mode by position": lambda x, i: jnp.take_along_axis(x, i, 0, "clip"),
    "negative": lambda x, i: (x[-1], x[-i[0]], x[2:99], x.at[-5].set(0)),
    "explicit": lambda x, i: (
        x.at[i].get(mode="fill", fill_value=0),
        x.at[i].set(0, mode="drop"),
        jnp.take(x, i, mode="clip"),
        jnp.take(x, i, fill_value=0),
        jax.ops.segment_sum(x[:3], i, 4, mode="drop"),
    ),
    "where": lambda x, i: jnp.where(i < 5, jnp.exp(x[i]) + 1, 0),
    "filled and masked": lambda x, i: jnp.where(i < 5, jnp.take(x, i), 0),
    "weighted": lambda x, i: (x[i] * (i < 5)).sum(),
    "masked sum": lambda x, i: jnp.sum(x[i], where=i < 5),
    "masked gradient": lambda x, i: jax.grad(lambda x: jnp.where(i < 5, x[i], 0).sum())(x),
    "masked in a scan": shifted,
    "masked after a scan": lambda x, i: jnp.where(i < 5, lax.map(lambda j: x[j], i), 0),
    "ignored label": lambda x, i: ((jax.nn.one_hot(i, 5) @ x) * (i != 7)).sum(),
    "padding": lambda x, i: (jax.nn.one_hot(-i, 9), jax.ops.segment_sum(x[:3], -i, 4)),
    "sentinel": lambda x, i: x.at[jnp.where(i < 5, i, 5)].set(0),
    "adds zero": lambda x, i: x.at[i].add(i < 5),
    "neutral padding": lambda x, i: (
        x.at[i].subtract(i < 5),
        jax.ops.segment_prod(jnp.where(i < 5, x[:3], 1), i, 5),
        jax.ops.segment_max(jnp.where(i < 5, x[:3], -jnp.inf), i, 5),
        jax.ops.segment_max(i < 5, i, 5),
        jax.ops.segment_min(jnp.where(i < 5, i, jnp.iinfo(i.dtype).max), i, 5),
    ),
    "guarded write": lambda x, i: jnp.where(i[1] < 5, x.at[i[1]].set(0), x),
    "branch not taken": lambda x, i: lax.cond(i[1] < 5, lambda: x[i[1]], lambda: 0.0),
    "mapped branch": lambda x, i: jax.vmap(
        lambda j: lax.cond(j < 5, lambda: x.at[j].set(0), lambda: x)
    )(i),
    "mapped branch of a jit": lambda x, i: jax.vmap(
        jax.jit(lambda j: lax.cond(j < 5, lambda: x[j], lambda: 0.0))
    )(i),
    "mapped branch with a loop": lambda x, i: jax.vmap(
        lambda j: lax.cond(
            j < 5, lambda: lax.fori_loop(0, 3, lambda _, s: s + x[j], 0.0), lambda: 0.0
        )
    )(i),
    "mapped and guarded write": lambda x, i: jax.vmap(
        lambda j: jnp.where(j < 5, x.at[j].set(0), x)
    )(i),
    "mapped while": lambda x, i: jax.vmap(
        lambda n: lax.fori_loop(n, 5, lambda j, s: s + x[j], 0.0)
    )(i),
    "jax's own": lambda x, i: (
        jnp.unique(i, size=2),
        jnp.interp(9.0, x, x),
        jnp.histogram(x, x[:3]),
    ),
}


@cases(HEALTHY, ["explicit", "where", "weighted", "sentinel", "adds zero", "mapped branch"])
def test_healthy_indexing(name, way):
    assert_silent(lambda: WAYS[way](HEALTHY[name])(X, IDS))


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_global_id_in_one_shard_of_a_table(way, axis_type):
    mesh = jax.make_mesh((2,), ("i",), axis_types=(getattr(jax.sharding.AxisType, axis_type),))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P())
    def embed(shard, ids):
        return lax.psum(jnp.take(shard, ids, fill_value=0) + shard[ids], "i")  # <- here

    table = jax.device_put(jnp.arange(8.0), jax.NamedSharding(mesh, jax.P("i")))
    finding = found(lambda: way(lambda *x: embed(*x) * 2)(table, IDS), KIND, "7", "size 4")
    assert finding.trace.graph.nodes[finding.node].location == finding.location


def test_a_table_whose_shards_mask_the_ids_of_others(mesh):
    @jax.shard_map(mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P())
    def embed(shard, ids):
        local = ids - 4 * lax.axis_index("i")
        return lax.psum(jnp.where((local >= 0) & (local < 4), shard[local], 0), "i")

    assert_silent(lambda: jax.jit(jax.grad(lambda x: embed(x, IDS).sum()))(jnp.arange(8.0)))


def test_an_index_from_a_callback_gets_a_note_and_no_second_call():
    calls = []

    @jax.jit
    def choose(x):
        index = jax.pure_callback(lambda: calls.append(1) or np.int32(2), IDS[0])
        return x[index - 9]

    [note] = [x for x in assert_silent(lambda: choose(X)).diagnose() if x.kind == KIND]
    assert "callback" in note.message
    assert calls == [1]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_subscript_that_a_librarys_wrapper_passes_on(way):
    def look_up(table):
        return table[IDS]  # <- here

    found(lambda: way(look_up)(nnx.Param(X)), KIND, "7", "size 5")


@pytest.mark.parametrize("first_bad", [3, 9000])
def test_a_late_bad_index_does_not_claim_to_be_the_first(first_bad):
    look_up, table = jax.jit(lambda table, index: table[index]), jnp.ones(5)
    inside, outside = jnp.array(1), jnp.array(7)
    with ji.record() as recording:
        for step in range(10_000):
            look_up(table, inside if step < first_bad else outside)

    [finding] = recording.diagnose()
    assert finding.step >= first_bad
    assert ("may have begun sooner" in finding.message) == (finding.step > first_bad)
    assert (finding.step == first_bad) == (first_bad == 3)


@pytest.mark.parametrize("is_mesh_still_set", [False, True])
def test_indices_are_read_beneath_out_sharding(is_mesh_still_set):
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("i",), axis_types=explicit)

    @jax.jit
    def look_up(table, rows):
        noise = jax.random.normal(jax.random.key(0), (4,), out_sharding=jax.P("i"))
        return noise + table.at[rows].get(out_sharding=jax.P("i"))

    def kinds(last):
        with jax.set_mesh(mesh):
            with ji.record() as recording:
                look_up(jnp.arange(4.0), jnp.array([0, 1, 2, last]))
            if is_mesh_still_set:
                recording.diagnose()
        return [x.kind for x in recording.diagnose()]

    assert kinds(3) == []
    assert kinds(9) == ["out-of-bounds"]


@pytest.mark.parametrize("way", ["eager", "jit"])
def test_tokens_past_an_experts_capacity_get_a_note(way):
    def dispatch(x, experts):
        chosen = jax.nn.one_hot(experts, 2, dtype=int)
        places = (chosen.cumsum(0) * chosen).sum(-1) - 1
        return jnp.einsum("te,tc,t->ec", chosen, jax.nn.one_hot(places, 2), x)

    found = recorded(lambda: WAYS[way](dispatch)(X, jnp.array([0, 1, 0, 0, 1]))).diagnose()
    assert [(x.kind, x.severity) for x in found] == [(KIND, "note")]
