"""Out-of-memory errors are explained, and a loop is noted only where a change would help.

Each request that must fail is larger than the address space, so no system can grant it lazily.
"""

from contextlib import suppress

import jax
import jax.numpy as jnp
import pytest
from diagnosing import found, recorded
from faults import FROM_XLA

import jaxinspect as ji
from jaxinspect.compiled.programs import CompiledProgram, xla_totals
from jaxinspect.runtime.allocation import is_out_of_memory, requested_bytes


def of_memory(main, raises=None):
    return [x for x in recorded(main, raises).diagnose() if x.kind == "memory"]


def hour(fire, wind):
    return jnp.sin(fire * wind) + 0.1, None


def burnt(winds, body=hour):
    return jax.lax.scan(body, jnp.ones((256, 256)), winds)[0].mean()


def in_chunks(fire, winds):
    return jax.lax.scan(hour, fire, winds)


WINDS = jnp.linspace(0.5, 1.0, 289)


def test_the_note_on_a_loop_gives_the_peak_of_its_remedy():
    [note] = of_memory(lambda: jax.jit(jax.grad(burnt))(WINDS))
    edited = jax.grad(lambda winds: burnt(winds.reshape(17, 17), jax.checkpoint(in_chunks)))
    by_hand = xla_totals(jax.jit(edited).lower(WINDS).compile())
    offered = note.remedy.partition("17 scans of 17 steps")[2].partition("it needs ")[2]
    assert float(offered.split()[0]) == pytest.approx(by_hand / 2**20, rel=0.1)
    assert note.trace.graph.nodes[note.node].op == "scan"
    assert not of_memory(lambda: jax.jit(edited)(WINDS))


def trajectory(winds):
    return jax.lax.scan(lambda x, wind: (hour(x, wind)[0],) * 2, jnp.ones((256, 256)), winds)[1]


HEALTHY = {
    "its body is checkpointed": jax.grad(lambda winds: burnt(winds, jax.checkpoint(hour))),
    "it is short": jax.grad(lambda winds: burnt(winds[:20])),
    "it has no gradient": burnt,
    "its large result is wanted": trajectory,
    "it is differentiated forward": lambda winds: jax.jvp(burnt, (winds,), (winds,)),
    "its steps are linear": jax.grad(lambda winds: burnt(winds, lambda x, w: (x + w, None))),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_loop_is_left_alone_without_a_compile_if(name, monkeypatch):
    monkeypatch.setattr(CompiledProgram, "_lower", None)
    recording = recorded(lambda: jax.jit(HEALTHY[name])(WINDS))
    assert not [x for x in recording.diagnose() if x.kind in ("memory", "internal-error")]


def test_a_loop_that_is_a_small_part_of_the_peak_is_left_alone():
    def main():
        def step(winds, table):
            return jax.grad(burnt)(winds), table * 2

        jax.jit(step).lower(WINDS, jax.ShapeDtypeStruct((2**28,), "float32")).compile()

    assert not of_memory(main)


def test_the_program_that_ran_out_is_told_from_later_ones():
    @jax.jit
    def table(x):
        return jnp.outer(x, x)  # <- here

    def main():
        large = table(jnp.ones(2**23))
        jax.jit(lambda x: jnp.outer(x, x + 1))(jnp.ones(2**11 + 8)).block_until_ready()
        large.block_until_ready()

    finding = found(
        main, "memory", "f32[8388608,8388608]", "256 TiB", replay=False, raises=FROM_XLA
    )
    assert finding.trace.name == "table"


def test_the_remedy_of_an_error_leads_to_the_report():
    table = jax.jit(lambda x: jnp.outer(x, x))
    recording = recorded(lambda: table(jnp.ones(2**23)).block_until_ready(), FROM_XLA)
    call = recording.findings[0].remedy.split("`")[3]
    assert eval(call, {"recording": recording}).by_role["results"] == 2**48


def test_an_error_that_the_program_catches_is_no_alarm():
    def main():
        with pytest.raises(FROM_XLA):
            jax.block_until_ready(jax.jit(lambda x: jnp.outer(x, x))(jnp.ones(2**23)))

    assert not [x for x in recorded(main).diagnose() if x.severity != "note"]


def test_results_that_were_never_allocated_are_passed_on_without_harm():
    step = jax.jit(lambda x: (jnp.outer(x, x), x.sum(), x + 1))  # <- here

    def main():
        x = jnp.ones(2**23)
        for _ in range(3):
            table, total, x = step(x)
            corner = jax.jit(lambda table: table[0, 0])(table)
        return float(corner + total)

    found(main, "memory", "256 TiB", raises=FROM_XLA)


def test_arrays_that_pile_up_are_named_when_a_small_request_fails():
    def main():
        history = [jnp.full((512, 512), n) for n in map(float, range(40))]
        text = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.00MiB."
        raise jax.errors.JaxRuntimeError(text if history else "")  # <- here

    finding = found(main, "memory", "40 × f32[512,512]", raises=jax.errors.JaxRuntimeError)
    assert "device_get" in finding.remedy


def test_a_gpu_that_other_processes_fill_is_not_blamed_on_the_programs_arrays():
    def main():
        held = jnp.ones((512, 512))
        text = "RESOURCE_EXHAUSTED: [0] Failed to get module function f: CUDA_ERROR_OUT_OF_MEMORY"
        raise jax.errors.JaxRuntimeError(text if held.size else "")  # <- here

    finding = found(main, "memory", "outside the pool", raises=jax.errors.JaxRuntimeError)
    assert "nvidia-smi" in finding.remedy


def test_the_users_own_error_about_memory_is_not_explained():
    def main():
        raise ValueError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes")

    assert not of_memory(main, ValueError)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory allocating 4000 bytes.", 4000),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 14.50GiB.", 29 * 2**29),
        ("RESOURCE_EXHAUSTED: Attempting to allocate 2.00G. That was not possible.", 2**31),
        ("INTERNAL: Error preparing computation: Out of memory allocating 8 bytes.", 8),
        ("RESOURCE_EXHAUSTED: Failed to load in-memory CUBIN", None),
    ],
)
def test_each_back_ends_wording_is_read(text, nbytes):
    assert is_out_of_memory(jax.errors.JaxRuntimeError(text))
    assert requested_bytes(text) == nbytes


def test_a_program_is_diagnosed_like_a_recording():
    [note] = [x for x in ji.inspect(jax.grad(burnt), WINDS).diagnose() if x.kind == "memory"]
    assert "jax.lax.scan" in note.location.text


def test_no_check_is_given_a_result_for_which_there_was_no_memory():
    step = jax.jit(lambda x: (jnp.outer(x, x), x + 1))
    with ji.record() as recording:
        x = jnp.ones(2**23)
        for _ in range(3):
            with suppress(*FROM_XLA):
                step(x)
    given = [
        x for entry in recording._live.runs.steps.kept if entry.is_call for x in entry.results()
    ]
    jax.block_until_ready(given)
