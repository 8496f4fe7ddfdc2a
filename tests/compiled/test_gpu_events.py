"""Profiles written out here in the layout of XLA's CUPTI collector. They are not from a card."""

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji
from jaxinspect.compiled.events import events_of
from jaxinspect.compiled.hlo import Module
from jaxinspect.compiled.profiles import add_events
from jaxinspect.model.timings import Profile

HLO = """HloModule jit_f, is_scheduled=true

%fused (p: f32[8,8]) -> f32[8,8] {
  %p = f32[8,8]{1,0} parameter(0)
  %neg.1 = f32[8,8]{1,0} negate(%p), metadata={op_name="jit(f)/node_1/neg"}
  ROOT %abs.1 = f32[8,8]{1,0} abs(%neg.1), metadata={op_name="jit(f)/node_2/abs"}
}

ENTRY %main (x: f32[8,8]) -> f32[8,8] {
  %x = f32[8,8]{1,0} parameter(0), metadata={op_name="x"}
  %custom-call.1 = (f32[8,8]{1,0}, s8[512]{0}) custom-call(%x, %x), \
custom_call_target="__cublas$gemm", metadata={op_name="jit(f)/node_0/dot_general"}
  %product = f32[8,8]{1,0} get-tuple-element(%custom-call.1), index=0
  ROOT %loop_abs_fusion.2 = f32[8,8]{1,0} fusion(%product), kind=kLoop, calls=%fused, \
metadata={op_name="jit(f)/node_2/abs"}
}
"""
GEMM = "sm90_xmma_gemm_f32f32_tf32f32"


def plane(name, lines):
    """Each event is a name, microseconds and stats. Strings are interned, as XLA's are."""
    names, stats, text = {}, {}, []

    def intern(table, key):
        return table.setdefault(key, len(table) + 1)

    for number, (line, events) in enumerate(lines.items()):
        text.append(f'lines {{ id: {number} name: "{line}"')
        for index, (event, length, facts) in enumerate(events):
            text.append(f"events {{ metadata_id: {intern(names, event)}")
            text.append(f"offset_ps: {index * 10**8} duration_ps: {length * 10**6}")
            for key, value in facts.items():
                text.append(f"stats {{ metadata_id: {intern(stats, key)}")
                text.append(f"ref_value: {intern(stats, value)} }}")
            text.append("}")
        text.append("}")
    for kind, table in (("event", names), ("stat", stats)):
        for key, number in table.items():
            text.append(
                f'{kind}_metadata {{ key: {number} value {{ id: {number} name: "{key}" }}}}'
            )
    return f'planes {{ name: "{name}" {" ".join(text)} }}'


def of(operation, module="jit_f"):
    return {"hlo_op": operation, "hlo_module": module}


def profile_of(*planes, runs=1):
    run = ji.inspect(lambda x: jax.lax.abs(jax.lax.neg(x @ x)), jnp.ones((8, 8)))._run((), {})
    data, module = jax.profiler.ProfileData.from_text_proto("\n".join(planes)), Module(HLO)
    profile = Profile("f", "gpu:0", 1.0, 1e-4, {}, 0.0)
    add_events(profile, events_of(data, module, "gpu"), runs, module, run)
    return profile


def microseconds(profile):
    return {node: round(seconds * 1e6) for node, seconds in profile.by_node.items()}


def test_kernels_on_streams_count_once_and_transfers_stay_apart():
    def one_run(gemm):
        return [
            ("Memset 0", 1, of("custom-call.1")),
            (GEMM, gemm, of("custom-call.1")),
            ("loop_abs_fusion_2", 8, of("loop_abs_fusion.2")),
            ("loop_abs_fusion_2", 50, of("loop_abs_fusion.2", "jit_other")),
        ]

    streams = {
        "Stream #13(Memset,Compute)": one_run(19) + one_run(90) + one_run(19),
        "Stream #14(MemcpyH2D)": [("MemcpyH2D", 3, {"memcpy_details": "size:256"})] * 3,
        "XLA Ops": [("custom-call.1", 20, of("custom-call.1"))],
    }
    profile = profile_of(
        plane("/host:CPU", {"python": [("cuLaunchKernel", 5, of("loop_abs_fusion.2"))]}),
        plane("/device:GPU:0", streams),
        plane("/device:GPU:1", {"Stream #7(MemcpyD2H)": [("MemcpyD2H", 70, {})]}),
        runs=3,
    )
    assert microseconds(profile) == {0: 20, 1: 4, 2: 4}
    assert set(profile.shared_by_node) == {1, 2}
    assert profile.unattributed_s == pytest.approx(3e-6)
    assert [x.kind for x in profile.operations] == ["custom-call", "fusion", "transfer"]
    assert {x.track for x in profile.spans} == {f"GPU 0, {name}" for name in list(streams)[:2]}


@pytest.mark.parametrize("facts", [of("command_buffer"), {"cuda_graph_id": "2"}])
def test_in_a_cuda_graph_kernels_are_known_by_name_or_left_unattributed(facts):
    kernels = [(GEMM, 20, facts), ("loop_abs_fusion_2", 8, facts)]
    profile = profile_of(plane("/device:GPU:0", {"Stream #13(Compute)": kernels}))
    assert microseconds(profile) == {1: 4, 2: 4}
    assert (profile.operations[0].name, profile.operations[0].nodes) == (GEMM, ())


def test_a_profile_with_no_kernels_says_what_the_profiler_needs():
    assert "CUPTI" in str(profile_of(plane("/host:CPU", {})))
