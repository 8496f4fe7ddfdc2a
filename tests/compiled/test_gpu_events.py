"""Profiles written out here in the layout of XLA's CUPTI collector, and two from real AMD GPUs."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji
from jaxinspect.compiled.arithmetic import is_counted, product_dtype, steps_of
from jaxinspect.compiled.bytes_moved import bytes_moved
from jaxinspect.compiled.events import events_of
from jaxinspect.compiled.hlo import Module
from jaxinspect.compiled.profiler import reading_events
from jaxinspect.compiled.profiles import add_events
from jaxinspect.compiled.shares import Boxes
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
PROFILES = [path for x in Path(__file__).parents if (path := x / "shared/profiles").exists()]
needs_profiles = pytest.mark.skipif(not PROFILES, reason="The real GPU profiles are not at hand")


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
    add_events(profile, events_of(data, module, "gpu"), runs, module, run, Boxes(run.graph))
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


def operations_of(hlo, *kernels, starts=None):
    text = plane("/device:GPU:0", {"Stream #13(Compute)": kernels})
    data = jax.profiler.ProfileData.from_text_proto(text)
    return [x.operation for x in events_of(data, Module(hlo, starts), "gpu")]


WRAPPED = """HloModule jit_f, is_scheduled=true

ENTRY %main (x: f32[8]) -> f32[4] {
  %x = f32[8]{0} parameter(0)
  %reduce-scatter-start = ((f32[8]), f32[4]) reduce-scatter-start(%x), metadata={op_name="a"}
  %reduce-scatter-start.1 = ((f32[8]), f32[4]) reduce-scatter-start(%x), metadata={op_name="b"}
  %all-reduce-start = f32[8]{0} all-reduce-start(%x)
  %reduce-scatter-done = f32[4]{0} reduce-scatter-done(%reduce-scatter-start)
  ROOT %reduce-scatter-done.1 = f32[4]{0} reduce-scatter-done(%reduce-scatter-start.1)
}
"""


def test_a_wrapped_collective_goes_to_the_instruction_that_starts_it():
    starts = {
        "reduce-scatter.12": "reduce-scatter-start.1",
        "reduce-scatter.7": "reduce-scatter-start",
    }
    kernels = [("nccl", 5, of(x)) for x in (*starts, "all-reduce-start", "reduce-scatter.9")]
    found = operations_of(WRAPPED, *kernels, starts=starts)
    assert found == [*starts.values(), "all-reduce-start", "nccl"]


TWINS = """HloModule jit_f, is_scheduled=true

%fused (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %neg = f32[8]{0} negate(%p)
}

%body (y: f32[8]) -> f32[8] {
  %y = f32[8]{0} parameter(0)
  ROOT %inner = f32[8]{0} fusion(%y), kind=kLoop, calls=%fused
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  %outer.1 = f32[8]{0} fusion(%x), kind=kLoop, calls=%fused
  ROOT %loop = f32[8]{0} while(%outer.1), body=%body
}
"""


def test_a_kernel_that_a_loop_shares_with_its_caller_is_not_guessed():
    kernels = [("outer_1", 5, of("command_buffer"))] * 4
    assert operations_of(TWINS, *kernels) == ["outer_1"] * 4


def test_only_a_profile_is_compiled_without_cuda_graphs(monkeypatch, x):
    given, original = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda x, y: given.append(y) or original(x, y)
    )
    program = ji.inspect(jnp.sin, x)
    program.time(), program.profile()
    assert given == [None, {"xla_gpu_enable_command_buffer": ""}]


def real(name, label=None):
    """A real profile's module and events. With `label`, as if it had run in a CUDA graph."""
    module = Module((PROFILES[0] / f"{name}.hlo").read_text())
    data = jax.profiler.ProfileData.from_file(str(PROFILES[0] / f"{name}.xplane.pb"))

    def copy(x):
        stats = dict(x.stats)
        stats |= {"hlo_op": label, "name": ""} if label and "hlo_op" in stats else {}
        return SimpleNamespace(
            name=x.name, start_ns=x.start_ns, duration_ns=x.duration_ns, stats=stats
        )

    def lines(plane):
        return [SimpleNamespace(name=x.name, events=[*map(copy, x.events)]) for x in plane.lines]

    with reading_events():
        planes = [SimpleNamespace(name=x.name, lines=lines(x)) for x in data.planes]
    return module, events_of(SimpleNamespace(planes=planes), module, "gpu")


@needs_profiles
def test_each_kernel_of_a_real_profile_has_its_instruction():
    module, events = real("fused_attention")
    counts = Counter(x.operation for x in events)
    working = [x for x in module.entry.instructions if x.opcode in ("fusion", "custom-call")]
    assert counts.keys() == {x.name for x in working}
    assert {counts[x.name] for x in working if x.opcode == "fusion"} == {5}


@needs_profiles
def test_kernels_whose_label_a_real_profiler_dropped_are_found_and_copies_stay_apart():
    _, events = real("convolution_8_gpus")
    assert Counter(x.operation for x in events) == {
        "loop_transpose_fusion": 40,
        "input_transpose_fusion.1": 40,
        "cudnn-conv.1": 80,
        "input_transpose_fusion": 40,
        "__amd_rocclr_copyBuffer.kd": 35,
    }


@needs_profiles
@pytest.mark.parametrize(("name", "least"), [("convolution_8_gpus", 1), ("fused_attention", 0.55)])
def test_in_a_cuda_graph_no_real_kernel_goes_to_the_wrong_instruction(name, least):
    (module, truth), (_, guessed) = real(name), real(name, "command_buffer_3")
    pairs = [x for x in zip(truth, guessed, strict=True) if x[0].operation in module.instructions]
    placed = [(x, y) for x, y in pairs if y.operation in module.instructions]
    assert all(x == y for x, y in placed)
    share = sum(x.duration_ns for x, _ in placed) / sum(x.duration_ns for x, _ in pairs)
    assert share >= least


@needs_profiles
def test_the_work_of_real_library_calls_is_read_from_their_hlo():
    module, _ = real("fused_attention")
    gemm = module.instructions["custom-call.1"]
    assert (steps_of(module, gemm), product_dtype(module, gemm)) == (
        2 * 4096 * 6144 * 2048,
        "bfloat16",
    )
    assert bytes_moved(module, gemm) == 2 * (4096 * 6144 + 2048 * 6144 + 4096 * 2048)
    assert not is_counted(module.instructions["te_fused_attn_forward_ffi.10"])
    module, _ = real("convolution_8_gpus")
    outputs = 5120 * 34 * 31 * 53
    assert steps_of(module, module.instructions["cudnn-conv.1"]) == 2 * outputs * 16 * 2 * 2
    assert bytes_moved(module, module.instructions["input_transpose_fusion"]) == 4 * outputs
