"""`program.memory()` agrees with XLA's own totals, and puts the peak on the user's lines."""

import gc
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxinspect as ji
from jaxinspect.compiled import hlo
from jaxinspect.compiled.memory import layout
from jaxinspect.compiled.memory.lifetimes import Lifetimes
from jaxinspect.compiled.programs import xla_totals

MIB = 2**20
PROFILES = [path for x in Path(__file__).parents if (path := x / "shared/profiles").exists()]


def shape(*sizes, sharding=None):
    return jax.ShapeDtypeStruct(sizes, "float32", sharding=sharding)


def layer(w, x):
    hidden = jnp.tanh(x @ w)
    return hidden @ w.T


def loss(params, x):
    for w in params["layers"]:
        x = layer(w, x)
    return (x**2).mean()


def step(params, x):
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x))


def rollout(rate, winds):
    def hour(fire, wind):
        return jnp.sin(fire * rate + wind), None

    return jax.lax.scan(hour, jnp.ones((512, 512)), winds)[0].mean()


def stacked(weights, x):
    block = jax.checkpoint(lambda x, w: (jnp.sin(x + jax.nn.gelu(x @ w) @ w.T), None))
    return (jax.lax.scan(block, x, weights)[0] ** 2).mean()


def branching(x):
    y = jax.lax.cond(x[0, 0] > 0, lambda: jnp.sort(x @ x.T, 0) @ x, lambda: x * 2)
    return jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: jnp.tanh(y @ y.T) @ y, y)


MLP = {"layers": [shape(256, 2048)] * 4}, shape(4096, 256)
PROGRAMS = {
    "step": (jax.jit(step), *MLP),
    "donated": (jax.jit(step, donate_argnums=0), *MLP),
    "scan": (jax.jit(jax.grad(rollout)), shape(), shape(300)),
    "remat": (jax.jit(jax.grad(stacked)), shape(12, 64, 512), shape(1024, 64)),
    "branches": (jax.jit(branching), shape(2048, 64)),
}


@pytest.fixture(scope="module")
def reports():
    return {name: ji.inspect(*given).memory() for name, given in PROGRAMS.items()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_peak_is_xlas_and_its_parts_sum_to_it(reports, name):
    function, *args = PROGRAMS[name]
    memory = reports[name]
    assert memory.peak_bytes == pytest.approx(xla_totals(function.lower(*args).compile()), rel=1e-3)
    assert (
        sum(memory.by_role.values()) == sum(x.nbytes for x in memory.by_line) == memory.peak_bytes
    )
    assert 0 <= memory.unattributed_bytes < 0.01 * memory.peak_bytes
    assert (memory.backend, memory.is_estimate, memory.unread) == ("cpu", False, 0)
    stacked = np.sum([*memory.schedule.values()], 0)
    assert (
        0.8 * memory.peak_bytes < stacked[memory.peak_point] == stacked.max() <= memory.peak_bytes
    )


def test_saved_activations_and_arguments_have_their_lines_and_paths(reports):
    memory = reports["step"]
    saved = next(x for x in memory.by_line if x.role == "saved")
    assert saved.location.text == "hidden = jnp.tanh(x @ w)"
    assert (saved.name, saved.nbytes) == ("f32[4096,2048]", saved.count * 32 * MIB)
    assert saved.count >= 3
    given = {x.name: x.nbytes for x in memory.by_line if x.role == "arguments"}
    assert given == {f"params['layers'][{n}]": 2 * MIB for n in range(4)} | {"x": 4 * MIB}
    assert str(memory).startswith("step needs")
    assert "hidden = jnp.tanh(x @ w)" in str(memory)


def test_a_donated_argument_holds_its_result(reports):
    assert reports["donated"].by_role["results"] == 0
    assert reports["donated"].by_role["arguments"] == 12 * MIB


def test_what_a_loop_stacks_goes_by_the_line_in_its_body(reports):
    stacks = [x for x in reports["scan"].by_line if x.nbytes >= 300 * MIB]
    cosines, *carries = sorted(stacks, key=lambda x: x.location.line)
    assert {(x.role, x.name) for x in stacks} == {("saved", "f32[300,512,512]")}
    assert sum(x.nbytes for x in stacks) // MIB == 600
    assert cosines.location.text == "return jnp.sin(fire * rate + wind), None"
    if jax.__version_info__[:2] != (0, 11):  # There, the carries have the body's line too.
        assert ["jax.lax.scan" in x.location.text for x in carries] == [True]


def test_what_nested_loops_stack_goes_by_the_line_in_the_innermost_body():
    def inner(x, w):
        wide = jnp.tanh(x @ w)
        return wide @ w.T, None

    def nested(weights, x):
        return jax.lax.scan(lambda x, w: jax.lax.scan(inner, x, w), x, weights)[0].sum()

    shapes = (jax.ShapeDtypeStruct(x, "float32") for x in [(3, 5, 8, 256), (512, 8)])
    largest = ji.inspect(jax.grad(nested), *shapes).memory().by_line[0]
    assert (largest.role, largest.location.text) == ("saved", "wide = jnp.tanh(x @ w)")
    assert largest.type.shape == (3, 5, 512, 256)


def test_the_flops_of_a_loop_count_at_every_step():
    def power(x):
        return jax.lax.scan(lambda y, _: (y @ x, None), x, length=50)[0]

    assert ji.inspect(power, shape(128, 128)).memory().flops == pytest.approx(
        100 * 128**3, rel=0.01
    )


def test_sizes_are_those_on_one_device(mesh, reports):
    split = NamedSharding(mesh, PartitionSpec("i"))
    memory = ji.inspect(step, MLP[0], shape(4096, 256, sharding=split)).memory()
    assert memory.devices == 2
    assert next(x for x in memory.by_line if x.role == "saved").name == "f32[2048,2048]"
    assert memory.peak_bytes < 0.65 * reports["step"].peak_bytes


def test_an_argument_that_is_returned_is_named_as_a_result():
    memory = ji.inspect(lambda x, y: {"new": x * 2, "old": y}, jnp.ones(8), jnp.ones(256)).memory()
    results = {x.name: x.nbytes for x in memory.by_line if x.role == "results"}
    assert results["result['old']"] == 1024


def test_a_captured_array_is_a_constant():
    table = np.random.default_rng(0).random((512, 512), np.float32)
    assert ji.inspect(lambda x: x @ table, shape(8, 512)).memory().by_role["constants"] == MIB


def test_far_more_than_the_machine_has_is_measured():
    memory = ji.inspect(lambda x: jnp.sort(x[:, None] - x, 0).sum(), shape(2**20)).memory()
    assert memory.peak_bytes >= 2**42
    assert memory.by_line[0].type.shape == (2**20, 2**20)


def test_an_executable_whose_function_is_gone_still_has_lines(reports):
    compiled = jax.jit(lambda params, x: step(params, x)).lower(*MLP).compile()
    gc.collect()
    memory = ji.inspect(compiled).memory()
    saved = next(x for x in memory.by_line if x.role == "saved")
    assert memory.peak_bytes == reports["step"].peak_bytes
    assert (saved.location.text, saved.node) == ("hidden = jnp.tanh(x @ w)", None)
    with pytest.raises(ValueError, match="no longer has its jaxpr"):
        memory.advise()


@pytest.mark.parametrize("name", ["donated", "scan"])
def test_a_back_end_with_no_assignment_gives_a_marked_estimate(reports, name, monkeypatch):
    monkeypatch.setattr("jax.stages.Compiled.memory_analysis", lambda _: None)
    memory = ji.inspect(*PROGRAMS[name]).memory()
    assert memory.is_estimate
    assert "an estimated" in str(memory).splitlines()[0]
    assert memory.peak_bytes == pytest.approx(reports[name].peak_bytes, rel=0.2)


@pytest.mark.parametrize("is_lowered", [False, True])
def test_an_executable_that_hides_its_assignment_has_it_dumped(reports, is_lowered, monkeypatch):
    monkeypatch.setattr("jaxinspect.compiled.programs._hides_buffers", lambda _: True)
    monkeypatch.setattr("jax.stages.Compiled.memory_analysis", lambda _: None)
    given = [jax.jit(lambda *args: step(*args)).lower(*MLP)] if is_lowered else PROGRAMS["step"]
    gc.collect()
    memory = ji.inspect(*given).memory()
    assert (memory.is_estimate, memory.by_role) == (False, reports["step"].by_role)


def test_hlo_that_cannot_be_read_is_counted_and_its_bytes_stay(reports, monkeypatch):
    blind = re.compile(r"(?!.* dot\()" + hlo._INSTRUCTION.pattern)
    monkeypatch.setattr(hlo, "_INSTRUCTION", blind)
    memory = ji.inspect(*PROGRAMS["step"]).memory()
    assert memory.unread >= 10
    assert memory.peak_bytes == reports["step"].peak_bytes
    assert "could not be read" in str(memory)


@pytest.mark.skipif(not PROFILES, reason="The real GPU profiles are not at hand")
@pytest.mark.parametrize("name", ["convolution_8_gpus", "fused_attention"])
def test_the_hlo_of_a_real_gpu_is_laid_out(name):
    module = hlo.Module((PROFILES[0] / f"{name}.hlo").read_text())
    placed = layout.estimated_layout(module).placed
    parameters = [x for x in module.entry.instructions if x.opcode == "parameter"]
    given = sum(y.nbytes for x in parameters for y in hlo.arrays_in(x.shape))
    assert module.unread == 0
    assert sum(x.nbytes for x in placed if x.space is layout.Space.ARGUMENT) == given
    assert not [x for x in Lifetimes(module, None).buffers if x.place[0].count("-done")]
