"""How true the reports on memory and collectives are, how much reaches a line, and their cost.

The model of 7 billion parameters needs eight devices, so the work is done in a process of its own.
"""

import gc
import json
import os
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from harness import Figure, ratio
from workloads import llama
from workloads.hlo_collectives import collectives_in

import jaxinspect as ji
from jaxinspect.compiled.programs import xla_totals


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        for features in (32, 64, 128):
            x = nn.relu(nn.GroupNorm(8)(nn.Conv(features, (3, 3))(x)))
            x = nn.avg_pool(x, (2, 2), (2, 2))
        return nn.Dense(10)(x.mean((1, 2)))


def split(shape: tuple[int, ...], *spec: str | None) -> Any:
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def convnet() -> tuple[Any, Any]:
    images = split((256, 64, 64, 3), "data")
    params = jax.eval_shape(ConvNet().init, jax.random.key(0), images)
    return jax.jit(jax.grad(lambda p, x: (ConvNet().apply(p, x) ** 2).mean())), (params, images)


def recurrent(edit: Any = lambda body: body) -> tuple[Any, Any]:
    cell, state = nn.GRUCell(256), jax.ShapeDtypeStruct((64, 256), jnp.float32)
    params = jax.eval_shape(cell.init, jax.random.key(0), state, state)

    def loss(params: Any, inputs: Any) -> Any:
        def advance(state: Any, x: Any) -> Any:
            return cell.apply(params, state, x)

        return (jax.lax.scan(edit(advance), jnp.zeros(state.shape), inputs)[1] ** 2).mean()

    return jax.jit(jax.grad(loss)), (params, split((1000, 64, 256), None, "data"))


def off_by(ours: int, theirs: int | None) -> float:
    assert theirs
    return round(100 * abs(ours / theirs - 1), 3)


def both_reports(step: Any, args: Any) -> Any:
    program = ji.inspect(step, *args)
    program.memory(), program.collectives()
    return program


def truth(name: str, program: Any, compiled: Any) -> Iterator[Figure]:
    memory, rows = program.memory(), program.collectives()
    error = off_by(memory.peak_bytes, xla_totals(compiled))
    yield Figure(f"Peak of {name}, off XLA's own totals by", error, 10, "%")
    lost = round(100 * memory.unattributed_bytes / memory.peak_bytes, 3)
    yield Figure(f"Bytes at the peak of {name} with no line or argument", lost, 5, "%")
    ours, theirs = Counter((x.kind, x.nbytes) for x in rows), collectives_in(compiled.as_text())
    assert theirs
    unequal = (ours - theirs).total() + (theirs - ours).total()
    yield Figure(f"Collectives of {name} unlike the HLO's, of {theirs.total()}", unequal, 0, "")
    lost = sum(not all(y.location or y.name for y in x.transfers) for x in rows)
    yield Figure(f"Collectives of {name} with no line or argument", lost, 0, "")


def compile_alone(step: Any, args: Any) -> Any:
    return step.lower(*args).compile()


def timed(work: Any, step: Any, args: Any) -> tuple[float, Any]:
    jax.clear_caches()
    gc.collect()
    start = time.perf_counter()
    result = work(step, args)
    return time.perf_counter() - start, result


def cost(name: str, make: Any) -> Figure:
    found = ratio(lambda: both_reports(*make()), lambda: compile_alone(*make()), 3)
    return Figure(f"Both reports on {name} ÷ lower().compile()", found, 1.3)


def advised(name: str, memory: Any, edited: tuple[Any, Any]) -> Figure:
    """The best single checkpoint, which is around all that the loop's body does."""
    peak = min(x.peak_bytes for x in memory.advise() if x.action.startswith("wrap"))
    quick = {"xla_backend_optimization_level": 0}
    error = off_by(peak, xla_totals(edited[0].lower(*edited[1]).compile(quick)))
    return Figure(f"Advised peak of {name}, off the edit made by hand by", error, 10, "%")


def measured() -> Iterator[Figure]:
    training = partial(llama.training, devices=jax.devices())
    both_reports(*training(replace(llama.SMALL, layers=1)))  # Imports, and XLA's start.
    for name, config in (
        ("Llama 7B", llama.SEVEN_BILLION),
        ("Llama 7B under scan", replace(llama.SEVEN_BILLION, is_scanned=True)),
    ):
        alone, compiled = timed(compile_alone, *training(config))
        ours, program = timed(both_reports, *training(config))
        yield Figure(f"Both reports on {name} ÷ lower().compile()", ours / alone, 1.3)
        yield from truth(name, program, compiled)
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    yield Figure("Peak memory of the process that did all that", most, 4, " GB")
    edited = training(replace(config, checkpointed=("block",)))
    yield advised(name, program.memory(), edited)
    for name, make in (("a convolutional net", convnet), ("a GRU", recurrent)):
        yield cost(name, make)
        program = both_reports(*make())
        yield from truth(name, program, compile_alone(*make()))
    yield advised(name, program.memory(), recurrent(jax.checkpoint))


def figures() -> Iterator[Figure]:
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, __file__]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        yield from (Figure(*json.loads(line)) for line in child.stdout or ())
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)


if __name__ == "__main__":
    for figure in measured():
        print(json.dumps(astuple(figure)), flush=True)
