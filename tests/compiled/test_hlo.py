"""A program compiles from shapes alone, and its HLO is read as typed data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxinspect as ji
from jaxinspect.compiled.executables import Executable
from jaxinspect.compiled.hlo import ArrayShape, arrays_in, parse_shape
from jaxinspect.compiled.replica_groups import parse_groups
from jaxinspect.compiled.work import work_of


def compiled(function, *types):
    program = ji.inspect(function, *types)
    return Executable(work_of(program._run((), {}))), program.graph


def test_a_program_of_64_gib_compiles_and_names_its_nodes():
    huge = jax.ShapeDtypeStruct((2**17, 2**17), "bfloat16")  # Far more crashes JAX 0.12's XLA.
    executable, graph = compiled(lambda x: (jnp.tanh(x), x[0] > 0), huge)
    hlo = executable.hlo
    assert hlo.entry.root.shape == (ArrayShape("bf16", huge.shape), ArrayShape("pred", (2**17,)))
    [argument] = [x for x in hlo.entry.instructions if x.opcode == "parameter"]
    assert argument.shape.nbytes == 2**35
    assert argument.shape.nbytes == executable.compiled.memory_analysis().argument_size_in_bytes
    [tanh] = [x for x in hlo.instructions.values() if x.opcode == "tanh"]
    assert [graph.nodes[x].op for x in tanh.nodes] == ["tanh"]


def test_the_schedule_puts_each_instruction_after_its_operands_and_a_loop_has_its_length():
    def layers(x, weights):
        return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0]

    types = (jax.ShapeDtypeStruct(x, "float32") for x in [(256, 256), (7, 256, 256)])
    hlo = compiled(layers, *types)[0].hlo
    assert hlo.is_scheduled
    for computation in hlo.computations.values():
        places = {x.name: place for place, x in enumerate(computation.instructions)}
        assert all(places[y] < places[x.name] for x in computation.instructions for y in x.operands)
    [loop] = [x for x in hlo.instructions.values() if x.opcode == "while"]
    assert loop.trip_count == 7
    assert ArrayShape("f32", (7, 256, 256)) in arrays_in(loop.shape)


def test_a_sharded_program_has_the_shapes_of_one_device_and_the_groups_of_its_collectives(mesh):
    split = jax.ShapeDtypeStruct((8, 4), "float32", sharding=NamedSharding(mesh, P("i")))
    instructions = compiled(lambda x: x.sum(0), split)[0].hlo.entry.instructions
    assert instructions[0].shape == ArrayShape("f32", (4, 4))
    groups = {x.opcode: x.replica_groups for x in instructions if x.replica_groups is not None}
    assert groups == {"all-reduce": ((0, 1),)}


def test_shapes_nest_and_ignore_layouts_and_comments():
    shape = parse_shape(
        "((f8e4m3fn[2,<=3]{1,0:T(8,128)S(1)}, ()), /*index=2*/s4[5], token[], c64[])"
    )
    assert shape[0] == (ArrayShape("f8e4m3fn", (2, 3)), ())
    assert [x.nbytes for x in arrays_in(shape)] == [6, 3, 0, 8]


DEVICES = np.arange(8)


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", DEVICES[:0]),
        ("{{0,2},{1,3}}", np.array([[0, 2], [1, 3]])),
        ("[2,4]<=[8]", DEVICES.reshape(2, 4)),
        ("[4,2]<=[2,2,2]T(2,0,1)", DEVICES.reshape(2, 2, 2).transpose(2, 0, 1).reshape(4, 2)),
        ("mesh['a'=2,'b'=1,'c'=4] {'a'}", DEVICES.reshape(2, 4).T),
        ("mesh['a'=2,'b'=4] {'b','a'}", DEVICES.reshape(2, 4).T.reshape(1, 8)),
        ("mesh['a'=8] {'a':(2)2}", DEVICES.reshape(2, 2, 2).transpose(0, 2, 1).reshape(4, 2)),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", DEVICES.reshape(2, 4).T),
        ("mesh['a'=2,'b'=2], device_ids=(3,2,1,0) {'a'}", np.array([[3, 1], [2, 0]])),
    ],
)
def test_each_spelling_of_replica_groups(text, groups):
    found = parse_groups(f"{text}, dimensions={{0}}, to_apply=%add")
    assert found == tuple(map(tuple, groups.tolist()))
