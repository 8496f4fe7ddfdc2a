"""Collectives in HLO of every spelling, and their report in files, diffs and limits.

`tests/eight_devices/collectives.py` checks the rows themselves on a mesh of two axes.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinspect as ji
from jaxinspect.cli.plain import recording_data
from jaxinspect.compiled.collective_ops import collective_ops
from jaxinspect.compiled.collectives import sharding_report
from jaxinspect.compiled.hlo import Module
from jaxinspect.compiled.propagated import parse_tiling, tilings_of
from jaxinspect.render.collectives import report_text

PROFILES = Path(__file__).parents[3] / "shared/profiles"

ASYNCHRONOUS = """HloModule step, is_scheduled=true

%scatter (p: f32[8,4]) -> f32[4,4] {
  %p = f32[8,4]{1,0} parameter(0)
  ROOT %reduce-scatter.1 = f32[4,4]{1,0} reduce-scatter(%p), replica_groups={{0,1}}, dimensions={0}
}

ENTRY %main (x: f32[4,4]) -> f32[4,4] {
  %x = f32[4,4]{1,0} parameter(0)
  %g = (f32[4,4]{1,0}, f32[8,4]{1,0}) all-gather-start(%x), replica_groups=[1,2]<=[2]
  %g.done = f32[8,4]{1,0} all-gather-done(%g)
  %r = (f32[4,4]{1,0}, bf16[2]{0}) all-reduce-start(%x, %x), replica_groups={}
  %s = ((f32[8,4]{1,0}), f32[4,4]{1,0}) async-start(%g.done), calls=%scatter
  %s.done = f32[4,4]{1,0} async-done(%s), calls=%scatter
  %c = (f32[4,4], f32[4,4], u32[], u32[]) collective-permute-start(%x), source_target_pairs={{0,1}}
  %n = f32[2]{0} all-shuffle(%x), replica_groups=ring(2)
  %host = (f32[4,4], u32[], token[]) send(%x), is_host_transfer=true
  %k = f32[4,4]{1,0} copy(%x), metadata={op_name="all-gather(replica_groups=)"}
  ROOT %c.done = f32[4,4]{1,0} collective-permute-done(%c)
}
"""


def rows_of(mesh, shape=(8, 4)):
    return jax.device_put(np.ones(shape, "float32"), NamedSharding(mesh, P("i")))


def total(x):
    return x.sum(0)


def test_an_asynchronous_collective_counts_once_by_its_result():
    found = [
        (x.kind, x.count, sum(y.nbytes for y in x.results))
        for x in collective_ops(Module(ASYNCHRONOUS))
    ]
    assert found == [
        ("all-gather", 1, 128),
        ("all-reduce", 1, 68),
        ("reduce-scatter", 1, 64),
        ("collective-permute", 1, 64),
        ("all-shuffle", 1, 8),
    ]


def test_what_cannot_be_read_is_counted(mesh):
    program = ji.inspect(total, rows_of(mesh))._compiled
    odd = "  %odd = f32[100]{0} AllMix<2>(%x), replica_groups={{0,1}}\n  ROOT %c.done"
    assert program.compiled
    program.hlo = Module(ASYNCHRONOUS.replace("  ROOT %c.done", odd))
    report = sharding_report(program)
    found = {x.kind: (x.nbytes, x.axes) for x in report.collectives}
    assert (found["unread"], found["all-shuffle"]) == ((400, ()), (8, ()))
    assert found["all-gather"] == (128, ("i",))
    assert "1 instruction could not be read" in report_text(report)


@pytest.mark.parametrize(
    ("text", "parts", "blocks"),
    [
        ("replicated", (1, 1), (0, 0, 0, 0)),
        ("mesh[], replicated", (1, 1), (0, 0, 0, 0)),
        ("mesh['a'=4], [{}, {}]", (1, 1), (0, 0, 0, 0)),
        ("maximal device=2", (1, 1), (-1, -1, 0, -1)),
        ("devices=[2,2]<=[2,2]T(1,0)", (2, 2), (0, 2, 1, 3)),
        ("devices=[4,1]3,2,1,0", (4, 1), (3, 2, 1, 0)),
        ("devices=[1,2,2]<=[4] last_tile_dim_replicate", (1, 2), (0, 0, 1, 1)),
        ("mesh['a'=2,'manual'=2], [{'manual'}, {'a'}]", (2, 2), (0, 2, 1, 3)),
        ("mesh['a'=4], [{}, {'a':(1)2}]", (1, 2), (0, 0, 1, 1)),
        ("mesh['a'=2,'b'=2], device_ids=(3,2,1,0), [{'a', 'b'}, {}]", (4, 1), (3, 2, 1, 0)),
    ],
)
def test_each_spelling_of_a_sharding(text, parts, blocks):
    assert parse_tiling(text, 2, 4) == (parts, blocks)


@pytest.mark.parametrize("text", ["manual", "mesh['a'=4], manual", "ring[4]", "devices=[2,1]<=[2]"])
def test_a_sharding_that_is_manual_or_unknown_has_no_tiling(text):
    assert parse_tiling(text, 2, 4) is None


@pytest.mark.skipif(not PROFILES.exists(), reason="The real GPU profiles are not here")
def test_the_shardings_in_the_hlo_of_eight_gpus():
    module = Module((PROFILES / "convolution_8_gpus.hlo").read_text())
    given = [tilings_of(x, 8) for x in module.entry.instructions if x.opcode == "parameter"]
    assert sorted(given) == [[((1,) * 5, (0,) * 8)], [((8, 1, 1, 1, 1), tuple(range(8)))]]
    assert collective_ops(module) == []


def by_rows(mesh):
    return jax.ShapeDtypeStruct((64, 32), "float32", sharding=jax.NamedSharding(mesh, jax.P("i")))


def test_an_all_to_all_has_the_layouts_that_it_changes_between_or_none(mesh):
    def by_columns(x):
        return jax.lax.with_sharding_constraint(
            jnp.sin(x), jax.NamedSharding(mesh, jax.P(None, "i"))
        )

    [row] = ji.inspect(by_columns, by_rows(mesh)).collectives()
    assert row.kind == "all-to-all"
    assert [str(x.layout) for x in row.before + row.after] == ["P('i', None)", "P(None, 'i')"]
    rows = ji.inspect(lambda x: jnp.sort(x, 0), by_rows(mesh)).collectives()
    assert rows
    assert not any(x.before == x.after and x.before[0].layout for x in rows)


def test_the_test_of_a_while_loop_reads_the_carry_and_not_the_argument(mesh):
    def halve(y):
        return jax.lax.with_sharding_constraint(y / 2, by_rows(mesh).sharding)

    def settle(x):
        return jax.lax.while_loop(lambda y: y.max() > 1, halve, x)

    whole = jax.ShapeDtypeStruct((64, 32), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
    [row] = ji.inspect(settle, whole).collectives()
    assert row.kind == "all-reduce"
    assert not any(x.layout and x.layout.is_replicated for x in row.before if x.type.shape)


def test_one_device_has_no_collectives(x):
    rows = ji.inspect(total, x).collectives()
    assert (rows, rows.mesh) == ([], {})
    assert str(rows) == "total runs on one cpu device, so it has no collectives."


def test_both_reports_share_one_compilation(mesh, monkeypatch):
    program, original, compiles = ji.inspect(total, rows_of(mesh)), jax.stages.Lowered.compile, []
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda x: compiles.append(x) or original(x))
    assert program.memory().peak_bytes and program.collectives()
    assert len(compiles) == 1


def test_layouts_are_known_again_with_a_persistent_cache(tmp_path):
    script = """
import jax, jaxinspect as ji
mesh = jax.sharding.Mesh(jax.devices(), ("i",))
x = jax.ShapeDtypeStruct((8, 4), "float32", sharding=jax.NamedSharding(mesh, jax.P("i")))
for _ in range(2):
    print(ji.inspect(lambda x: (x * x).sum(0), x).collectives()[0].before[0])
"""
    options = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_NUM_CPU_DEVICES": "2"}
    options["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | options)
    assert printed.decode().splitlines() == ["f32[8,4] P('i', None)"] * 2


def test_a_report_is_saved_and_is_in_the_json_but_not_in_a_copy_without_source(mesh, tmp_path):
    with ji.record() as recording:
        jax.jit(total)(rows_of(mesh))
    rows = recording.program("total").collectives()
    recording.save(tmp_path / "run.jir")
    loaded = ji.load(tmp_path / "run.jir")
    [saved] = loaded.collective_reports
    assert (saved, saved.arguments, str(saved)) == (rows, rows.arguments, str(rows))
    [data] = json.loads(json.dumps(recording_data(loaded)))["collectives"]
    [row] = data["rows"]
    assert (data["mesh"], row["kind"], row["axes"], row["nbytes"]) == (
        {"i": 2},
        "all-reduce",
        ["i"],
        16,
    )
    assert row["transfers"][0]["before"][0]["layout"] == "P('i', None)"
    recording.save(tmp_path / "bare.jir", source=False)
    assert ji.load(tmp_path / "bare.jir").collective_reports == []


def test_the_command_line_compiles_on_request(tmp_path):
    (tmp_path / "train.py").write_text(
        "import jax, numpy as np\n"
        "mesh = jax.sharding.Mesh(jax.devices(), ('i',))\n"
        "total = jax.jit(lambda x: x.sum(0), in_shardings=jax.NamedSharding(mesh, jax.P('i')))\n"
        "total(np.ones((8, 4), 'float32'))\n"
    )
    command = [sys.executable, "-m", "jaxinspect", "run", "--collectives", tmp_path / "train.py"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "1 collective, 16 B on each device" in done.stdout + done.stderr


def test_a_diff_shows_the_bytes_that_an_edit_adds(mesh):
    before, after = (ji.inspect(total, rows_of(mesh, x)) for x in [(8, 4), (8, 64)])
    assert not [x for x in ji.diff(before, after).figures if "collective" in x.name]
    before.collectives()
    figures = {x.name: (x.before, x.after) for x in ji.diff(before, after).figures}
    assert figures["collective bytes"] == figures["bytes of all-reduce over i"] == (16, 256)


def test_expect_limits_the_bytes_of_one_call(mesh):
    step, x = jax.jit(total), rows_of(mesh)
    with ji.expect(max_collective_bytes=16):
        step(x), step(x)
    words = r"(?s)at most 15 bytes of collectives in a call, but total has 16.*x\.sum\(0\)"
    with pytest.raises(AssertionError, match=words), ji.expect(max_collective_bytes=15):
        step(x)


def test_text_shows_shardings_and_residuals_say_whether_they_are_global(mesh):
    def loss(x):
        return jnp.sin(x).sum()

    shape = jax.ShapeDtypeStruct((8, 4), "float32", sharding=NamedSharding(mesh, P("i")))
    program = ji.inspect(jax.grad(loss), shape)
    assert "Split over mesh(i=2): x: f32[8@i,4]" in str(program)
    assert "in x:f32[8@i,4]" in str(program.graph)
    assert [(x.is_global, x.nbytes) for x in program.residuals] == [(True, 128)]
    assert "Sizes are global" in str(program.residuals)
    mapped = partial(jax.shard_map, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    residuals = ji.inspect(mapped(jax.grad(loss)), shape).residuals
    assert [(x.is_global, x.nbytes) for x in residuals] == [(False, 64)]
    assert "of one shard" in str(residuals)
    assert "Sizes are" not in str(ji.inspect(jax.grad(loss), np.ones(3)).residuals)
