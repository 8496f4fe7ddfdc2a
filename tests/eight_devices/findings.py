"""The `sharding` finding, on faulty programs and on healthy ones that look like them.

The programs are model-labelled. Where a test follows the advice, the finding must go.
"""

import runpy
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from diagnosing import MARKER, assert_right, marked_line
from jax.lax import with_sharding_constraint as constrain
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from workloads import llama

import jaxinspect as ji
from jaxinspect.checks import diagnosis
from jaxinspect.checks.sharding import Shardings

LINE = Mesh(np.array(jax.devices()), ("d",))
GRID = Mesh(np.array(jax.devices()).reshape(2, 4), ("d", "m"))


@pytest.fixture(autouse=True)
def only_this_check(monkeypatch):
    monkeypatch.setattr(diagnosis, "CHECKS", (Shardings,))


def on(*spec, mesh=LINE):
    return NamedSharding(mesh, P(*spec))


def array(shape, *spec, mesh=LINE, dtype="float32"):
    return jax.device_put(np.ones(shape, dtype), on(*spec, mesh=mesh))


def diagnosed(function, *args, **options):
    with ji.record() as recording:
        jax.block_until_ready(jax.jit(function, **options)(*args))
    findings = recording.diagnose()
    assert not recording.unchecked
    return findings


def assert_found(findings, holder, cause, *mentions, is_note=False):
    finding = assert_right(findings, "sharding", marked_line(holder), mentions, is_note=is_note)
    assert (finding.cause, finding.severity == "note", len(findings)) == (cause, is_note, 1)


def assert_healthy(function, *args, **options):
    assert str(diagnosed(function, *args, **options)) == "No findings."


def test_an_indivisible_constraint_on_a_result(monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # It has its eight devices.
    path = Path(__file__).parent.parent / "cases/eight_devices/sharding_indivisible_constraint.py"
    case = runpy.run_path(str(path))
    with ji.record() as recording:
        case["main"]()
    line = next(n for n, x in enumerate(path.read_text().splitlines(), 1) if MARKER in x)
    findings = recording.diagnose()
    finding = assert_right(findings, "sharding", line, case["EXPECT"]["mentions"])
    assert len(findings) == 1 and "4104" in finding.remedy
    assert_healthy(lambda: constrain(jnp.ones((4104, 256)), on("d")))


def test_an_indivisible_constraint_is_harmless_inside_a_program():
    assert_healthy(lambda x: jnp.tanh(constrain(x * 2, on("d"))).sum(), np.ones((4099, 256), "f"))


def test_a_constraint_whose_result_is_thrown_away():
    def table(key):
        x = jax.random.normal(key, (2048, 256))
        constrain(x, on("d"))  # <- here
        return x * 2

    assert_found(diagnosed(table, jax.random.key(0)), table, "discarded-constraint", "never used")


ROWS = (2048, 256)


def test_an_operation_along_the_split_dimension():
    def running(x):
        scaled = jnp.exp(x)
        return jnp.cumsum(scaled, 0)  # <- here

    assert_found(diagnosed(running, array(ROWS, "d")), running, "forced-gather", "cumsum", "2 MiB")
    assert_healthy(running, array(ROWS, None, "d"))


def test_a_sort_of_everything():
    def median(x):
        return jnp.sort(x.ravel())[x.size // 2]  # <- here

    assert_found(diagnosed(median, array(ROWS, "d")), median, "forced-gather", "gather")


def test_an_fft_is_gathered_until_it_is_mapped():
    def spectrum(x):
        return jnp.abs(jnp.fft.fft(x, axis=1))  # <- here

    findings = diagnosed(spectrum, array(ROWS, None, "d"))
    assert_found(findings, spectrum, "forced-gather", "fft")
    assert_healthy(
        jax.shard_map(spectrum, mesh=LINE, in_specs=P("d"), out_specs=P("d")), array(ROWS, "d")
    )


def test_a_reshape_that_merges_a_split_inner_dimension():
    def flat(x):
        merged = jnp.tanh(x).reshape(-1, 64)  # <- here
        return (merged**2).sum(1)

    findings = diagnosed(flat, array((63, 128, 64), None, "d"))
    assert_found(findings, flat, "forced-gather", "reshape")
    assert_healthy(flat, array((64, 128, 64), "d"))


def test_a_scan_over_the_split_dimension():
    def layers(weights, x):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0]  # <- here

    x = array((512, 256), "d")
    findings = diagnosed(layers, array((8, 256, 256), "d"), x)
    assert_found(findings, layers, "forced-gather", "`weights`", "scan")
    assert_healthy(layers, array((8, 256, 256), None, "d"), x)


def test_a_shuffle_of_split_rows():
    def shuffled(x, order):
        return (x[order] ** 2).sum(1)  # <- here

    findings = diagnosed(shuffled, array(ROWS, "d"), jnp.arange(2048)[::-1])
    assert_found(findings, shuffled, "forced-gather", "`x`")


def mlp(spec):
    def loss(params, x):
        hidden = jax.nn.relu(x @ params["up"])
        hidden = constrain(hidden, on(*spec))  # <- here
        return ((hidden @ params["down"]) ** 2).mean()

    return loss


@pytest.mark.parametrize("weights", [(), ("d",)], ids=["data parallel", "fsdp"])
def test_a_constraint_that_forgets_the_batch_axis(weights):
    args = {"up": array((64, 256), *weights), "down": array((256, 64), *weights)}
    x = array((2048, 64), "d")
    findings = diagnosed(jax.grad(mlp([None, None])), args, x)
    assert_found(findings, mlp, "asked-gather", "'d'", "2 MiB")
    assert_healthy(jax.grad(mlp([P.UNCONSTRAINED, None])), args, x)


def test_in_specs_that_ask_for_the_whole_array():
    def norms(spec, x):
        each = jax.shard_map(lambda x: (x * x).sum(1), mesh=LINE, in_specs=spec, out_specs=spec)
        return each(jnp.tanh(x))  # <- here

    findings = diagnosed(partial(norms, P()), array(ROWS, "d"))
    assert_found(findings, norms, "asked-gather", "in_specs")
    assert_healthy(partial(norms, P("d")), array(ROWS, "d"))


def test_a_result_that_is_gathered_on_request_is_a_note():
    def predict(x):
        return jnp.tanh(x)  # <- here

    findings = diagnosed(predict, array(ROWS, "d"), out_shardings=on())
    assert_found(findings, predict, "asked-gather", "out_shardings", is_note=True)
    assert_healthy(lambda x: x, array(ROWS, "d"), out_shardings=on())


def test_moments_that_are_made_from_no_split_array():
    def moments(params):
        return jax.tree.map(lambda x: jnp.zeros(x.shape), params)  # <- here

    params = {"w": array(ROWS, "d")}
    assert_found(diagnosed(moments, params), moments, "whole-result", "`params['w']`")
    assert_healthy(moments, params, out_shardings=on("d"))


def test_an_initialiser_that_leaves_out_one_table():
    def init(key):
        table = jnp.full((4096, 256), jax.random.normal(key))  # <- here
        layers = [constrain(jnp.ones((256, 256)) * n, on("d")) for n in range(3)]
        return {"table": table, "layers": layers}

    assert_found(diagnosed(init, jax.random.key(0)), init, "whole-result", "replicated")


def network(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return (x**2).mean()


def adam_step(state, x):
    params, moments = state
    updates, moments = optax.adam(1e-3).update(jax.grad(network)(params, x), moments)
    return optax.apply_updates(params, updates), moments


def training_state(weights, moments):
    params = [array((512, 512), *x) for x in weights]
    state = optax.adam(1e-3).init(params)
    return params, jax.tree.map(lambda x: array(x.shape, *moments[: x.ndim], dtype=x.dtype), state)


def test_one_parameter_that_the_rules_missed():
    params = [array((512, 512), "d") for _ in range(2)]
    with ji.record() as recording:
        params.append(jax.device_put(np.ones((512, 512), "f"), on()))  # <- here
        jax.jit(jax.grad(network))(params, array((1024, 512), "d"))
    here = test_one_parameter_that_the_rules_missed
    assert_found(recording.diagnose(), here, "whole-argument", "`params[2]`", "128 KiB")


def test_moments_that_are_replicated_beside_split_parameters():
    state, x = training_state([["d"]] * 2, []), array((1024, 512), "d")
    [finding] = diagnosed(adam_step, state, x)
    assert (finding.cause, finding.severity, finding.count) == ("whole-argument", "warning", 4)


@pytest.mark.parametrize(
    ("weights", "moments"),
    [([], []), (["d"], ["d"]), ([], ["d"])],
    ids=["data parallel", "fsdp", "split optimiser state"],
)
@pytest.mark.parametrize("batch", [64, 2048])
def test_healthy_training(weights, moments, batch):
    state = training_state([weights] * 2, moments)
    layouts = jax.tree.map(lambda x: x.sharding, state)
    assert_healthy(adam_step, state, array((batch, 512), "d"), out_shardings=layouts)


def test_fsdp_that_gathers_its_weights_by_hand():
    def loss(params, x):
        return network([constrain(w, on()).astype("bfloat16").astype("float32") for w in params], x)

    assert_healthy(jax.grad(loss), [array((512, 512), "d")] * 2, array((64, 512), "d"))


def test_tensor_and_sequence_parallelism():
    grid = partial(on, mesh=GRID)

    def loss(params, x):
        x = constrain(x @ params["in"], grid("d", "m"))
        normed = constrain(x / jnp.sqrt((x**2).mean(-1, keepdims=True)), grid("d"))
        hidden = constrain(jax.nn.gelu(normed @ params["up"]), grid("d", None, "m"))
        return ((x + constrain(hidden @ params["down"], grid("d", "m"))) ** 2).mean()

    params = {
        "in": array((16, 512), mesh=GRID),
        "up": array((512, 512), None, "m", mesh=GRID),
        "down": array((512, 512), "m", mesh=GRID),
    }
    assert_healthy(jax.grad(loss), params, array((4, 256, 16), "d", mesh=GRID))


def test_a_contrastive_loss_needs_every_embedding():
    def loss(w, a, b):
        return jax.nn.logsumexp((a @ w) @ constrain(b @ w, on()).T, 1).mean()

    assert_healthy(jax.grad(loss), array((16, 256)), *[array((1024, 16), "d")] * 2)


def test_collectives_that_the_user_wrote():
    @partial(jax.shard_map, mesh=LINE, in_specs=P("d"), out_specs=P("d"))
    def ranks(x):
        return jnp.cumsum(jax.lax.all_gather(x, "d", tiled=True), 0)[:1]

    assert_healthy(ranks, array(ROWS, "d"))


class LanguageModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(2048, 256)(tokens)
        x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
        x = x + nn.Dense(256)(nn.gelu(nn.Dense(1024)(nn.LayerNorm()(x))))
        return nn.Dense(2048)(x)


def by_largest_dimension(x):
    spec = [None] * x.ndim
    if x.ndim > 1:
        spec[int(np.argmax(x.shape))] = "m"
    return spec


@pytest.mark.parametrize(
    ("spec_of", "batch"),
    [(by_largest_dimension, "d"), (lambda x: [("d", "m")] * (x.shape[0] % 8 == 0), ("d", "m"))],
    ids=["tensor parallel", "fsdp"],
)
def test_a_flax_transformer(spec_of, batch):
    model, tokens = LanguageModel(), array((16, 128), batch, mesh=GRID, dtype="int32")
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)
    params = jax.tree.map(lambda x: array(x.shape, *spec_of(x), mesh=GRID), shapes)

    def loss(params, tokens):
        logits = model.apply(params, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    assert_healthy(jax.grad(loss), params, tokens)


def test_a_scanned_llama_under_fsdp():
    config = llama.Config(2, 512, 4, 512, 512, 8, is_scanned=True)
    step, shapes = llama.training(config, jax.devices())
    args = jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, x.dtype), x.sharding), shapes)
    with ji.record() as recording:
        step(*args)
    assert str(recording.diagnose()) == "No findings."


def test_a_program_that_is_not_compiled_is_counted(monkeypatch):
    monkeypatch.setattr("jaxinspect.checks.sharding._MOST_COMPILES", 0)
    with ji.record() as recording:
        jax.jit(lambda x: x + 1)(array(ROWS, "d"))
    assert str(recording.diagnose()) == "No findings. Not checked: the shardings of 1 call."


@pytest.mark.parametrize(
    ("mesh", "spec", "whole", "idle"),
    [(LINE, None, "d", "'d'. So 8"), (GRID, "d", ("d", "m"), "'m'. So 4")],
)
def test_a_training_step_that_leaves_a_mesh_axis_idle(mesh, spec, whole, idle):
    gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).mean())
    weights = array((512, 512), mesh=mesh)
    [finding] = diagnosed(gradient, weights, array((1024, 512), spec, mesh=mesh))
    assert (finding.severity, finding.cause) == ("warning", "idle-axis")
    assert idle in finding.message and f"P({whole!r})" in finding.remedy
    assert_healthy(gradient, weights, array((1024, 512), whole, mesh=mesh))
    assert_healthy(lambda w, x: x @ w, weights, array((1, 512), mesh=mesh))
