"""The forms that XLA gives a program for an H100 and not for a CPU, cut down by hand."""

from functools import partial
from types import SimpleNamespace

import jax
import pytest
from jax._src import lib

import jaxinspect as ji
from jaxinspect.compiled.arithmetic import flops_of
from jaxinspect.compiled.bytes_moved import bytes_moved
from jaxinspect.compiled.collective_ops import collective_ops
from jaxinspect.compiled.collectives import sharding_report
from jaxinspect.compiled.hlo import Module, nodes_of_line
from jaxinspect.compiled.memory.assignment import _place_in_text
from jaxinspect.compiled.memory.lifetimes import Lifetimes, is_workspace
from jaxinspect.compiled.modules import starts_in

STACKING = """HloModule step, is_scheduled=true

%write (rows: f32[9,4], row: f32[1,4], at: s32[]) -> f32[9,4] {
  %rows = f32[9,4]{1,0} parameter(0)
  %row = f32[1,4]{1,0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %written = f32[9,4]{1,0} dynamic-update-slice(%rows, %row, %at, %at)
}

ENTRY %main (a: f32[9,4], b: f32[1,4], n: s32[]) -> f32[9,4] {
  %a = f32[9,4]{1,0} parameter(0)
  %b = f32[1,4]{1,0} parameter(1)
  %n = s32[] parameter(2)
  %begun = ((f32[9,4]{1,0}, f32[1,4]{1,0}, s32[]), f32[9,4]{1,0}, u32[]) \
fusion-start(%a, %b, %n), kind=kLoop, calls=%write
  ROOT %ended = f32[9,4]{1,0} fusion-done(%begun)
}
"""


def test_a_fusion_on_another_stream_has_its_work_and_its_hidden_name():
    parse = getattr(lib, "hlo", lib._jax).hlo_module_from_text
    proto = parse(STACKING).as_serialized_hlo_module_proto()
    module = Module(STACKING, starts_in(proto))
    [(hidden, start)] = module.starts.items()
    assert start == "begun" and hidden not in module.instructions
    assert bytes_moved(module, module.instructions["begun"]) == 16 + 4 + 16
    assert _place_in_text(module, hidden, ()) == ("begun", ())
    assert _place_in_text(module, "begun", ()) != ("begun", ())  # Its table of pointers.


def entry(*lines):
    """The lines up to `LOOP`, if it is among them, are a computation named `body`."""
    cut = lines.index("LOOP") if "LOOP" in lines else -1
    parts = {"%body": lines[: max(cut, 0)], "ENTRY %main": lines[cut + 1 :]}
    texts = ("\n  ".join([f"{name} () -> () {{", *x]) + "\n}" for name, x in parts.items() if x)
    return Module("\n".join(["HloModule step, is_scheduled=true", *texts]))


def test_an_asynchronous_sum_does_not_count_its_operand():
    module = entry(
        "%x = f32[4]{0} parameter(0)",
        "%sum = ((f32[4]{0}), f32[4]{0}) all-reduce-start(%x), replica_groups={}",
    )
    [op] = collective_ops(module)
    assert [x.nbytes for x in op.results] == [16]


def test_the_products_of_cublas_count_though_xla_leaves_them_out():
    module = entry(
        "%x = bf16[8,8]{1,0} parameter(0)",
        "%y = (bf16[8,8]{1,0}, s8[64]{0}) custom-call(%x, %x), "
        'custom_call_target="__cublas$lt$matmul", '
        'backend_config={"lhs_contracting_dimensions":["1"]}',
    )
    assert flops_of(SimpleNamespace(cost_analysis=lambda: {"flops": 0}), module) == 2 * 8**3


def test_a_librarys_scratch_space_is_told_from_a_result_of_bytes():
    module = entry(
        "%x = bf16[8,8] parameter(0)",
        "%product = (bf16[8,8], s8[64]) custom-call(%x, %x)",
        "%packed = (bf16[8,8], s8[64]) custom-call(%x)",
        "%bytes = s8[64] get-tuple-element(%packed), index=1",
        "ROOT %negated = s8[64] negate(%bytes)",
    )
    assert [x.place for x in Lifetimes(module, None).buffers if is_workspace(x)] == [
        ("product", (1,))
    ]


def test_the_name_of_a_combined_collective_has_each_node():
    assert nodes_of_line('op_name="jit(f)/node_0/shard_map/(node_7/psum:node_8/psum)"') == [7, 8]
    assert nodes_of_line('op_name="jit(f)/node_0/jit(a:node_8)/node_3/add"') == [3]


def transfers_of(function, args, *lines):
    """With these lines as its HLO. `{mul[0]}` stands for the metadata of its first `mul`."""
    program = ji.inspect(function, *args)._compiled
    assert program.compiled
    names = {}
    for node in program.graph.nodes:
        names.setdefault(node.op, []).append(f'metadata={{op_name="jit(f)/node_{node.id}/op"}}')
    lines = (x.format(**names).replace("GROUP", "replica_groups={{0,1}}") for x in lines)
    program.hlo = entry(*lines)
    return [y for x in sharding_report(program).collectives for y in x.transfers]


@pytest.fixture
def rows(mesh):
    split = jax.NamedSharding(mesh, jax.P("i"))
    return lambda *shape: jax.ShapeDtypeStruct(shape, "float32", sharding=split)


def test_sums_that_are_packed_into_one_buffer_each_keep_their_line(rows):
    def both(x):
        squares = x.T @ x
        return squares, x.sum(0)

    found = transfers_of(
        both,
        [rows(8, 4)],
        "%x = f32[4,4] parameter(0)",
        "%dot = f32[4,4] dot(%x, %x), {dot_general[0]}",
        "%sum = f32[4] reduce(%x), {reduce_sum[0]}",
        "%flat = f32[16] bitcast(%dot)",
        "%packed = f32[20] concatenate(%flat, %sum)",
        "ROOT %all = f32[20] all-reduce(%packed), GROUP",
    )
    assert [(x.nbytes, x.location.text[:7]) for x in found] == [(64, "squares"), (16, "return ")]


def test_rows_that_a_scan_gathers_together_have_their_own_names_and_readers(rows, mesh):
    def layer(x, weights):
        gate = x @ weights["gate"]
        return gate * (x @ weights["up"]), None

    split = jax.NamedSharding(mesh, jax.P(None, "i"))
    weights = dict.fromkeys(["gate", "up"], jax.ShapeDtypeStruct((3, 4, 4), "f", sharding=split))
    found = transfers_of(
        lambda x, weights: jax.lax.scan(layer, x, weights)[0],
        [rows(64, 4), weights],
        "%carry = (f32[3,2,4], f32[3,2,4]) parameter(0)",
        "%gates = f32[3,2,4] get-tuple-element(%carry), index=0",
        "%ups = f32[3,2,4] get-tuple-element(%carry), index=1",
        "%gate = f32[2,4] dynamic-slice(%gates), {scan[0]}",
        "%up = f32[2,4] dynamic-slice(%ups), {scan[0]}",
        "%go = ((f32[2,4], f32[2,4]), (f32[4,4], f32[4,4])) all-gather-start(%gate, %up), GROUP, "
        "{scan[0]}",
        "%all = (f32[4,4], f32[4,4]) all-gather-done(%go)",
        "%first = f32[4,4] get-tuple-element(%all), index=0",
        "%second = f32[4,4] get-tuple-element(%all), index=1",
        "%both = f32[4,8] concatenate(%first, %second)",
        "ROOT %merged = f32[32,8] dot(%both), {dot_general[1]}",
        "LOOP",
        "%x = f32[32,4] parameter(0)",
        "%a = f32[3,2,4] parameter(1)",
        "%b = f32[3,2,4] parameter(2)",
        "%start = (f32[3,2,4], f32[3,2,4]) tuple(%a, %b)",
        "ROOT %loop = (f32[3,2,4], f32[3,2,4]) while(%start), body=%body, {scan[0]}",
    )
    assert [(x.name, x.location.text[:6]) for x in found] == [
        ("weights['gate']", "gate ="),
        ("weights['up']", "return"),
    ]


def test_a_written_gather_that_xla_moves_past_a_square_keeps_its_line(rows, mesh):
    @partial(jax.shard_map, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    def squares(x):
        whole = jax.lax.all_gather(x, "i", tiled=True)
        return whole * whole

    [found] = transfers_of(
        squares,
        [rows(8)],
        "%x = f32[4] parameter(0)",
        "%square = f32[4] multiply(%x, %x)",
        "ROOT %all = f32[8] all-gather(%square), GROUP, {mul[0]}",
    )
    assert "all_gather" in found.location.text


@pytest.mark.parametrize(("target", "terms"), [("Softmax", 8 + 4), ("SoftmaxBackward", 24 + 8)])
@pytest.mark.parametrize(
    ("mask", "window", "scores"),
    [("NO_MASK", 0, 6 * 6), ("CAUSAL", 0, 21), ("CAUSAL", 2, 11), ("PADDING", 0, 0)],
)
def test_attention_counts_the_scores_that_its_mask_leaves(target, terms, mask, window, scores):
    module = entry(
        "%q = bf16[2,6,3,8]{3,2,1,0} parameter(0)",
        "%v = bf16[2,6,3,4]{3,2,1,0} parameter(1)",
        "ROOT %mixed = (bf16[2,3,6,4]{3,1,2,0}, u8[256]{0}) custom-call(%q, %q, %v), "
        f'custom_call_target="__cudnn$fmha{target}", '
        'backend_config={"cudnn_fmha_backend_config":{"bmm1_dot_dimension_numbers":'
        '{"lhs_contracting_dimensions":["3"]},"intermediate_tensor_shape":'
        '{"dimensions":["2","3","6","6"],"element_type":"BF16"},'
        f'"mask_type":"{mask}","sliding_window_length":{window}}}}}',
    )
    assert flops_of(SimpleNamespace(cost_analysis=dict), module) == 2 * 2 * 3 * scores * terms
