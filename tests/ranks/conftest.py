from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from timelines import give_timeline

import jaxinspect as ji
from jaxinspect.model import Location, Tensor
from jaxinspect.model.processes import Process, SharedCall
from jaxinspect.recording import log_in
from jaxinspect.storage import files
from jaxinspect.storage.ranks import path_for

AT = Location("job.py", 7, "main")


@pytest.fixture
def write(tmp_path):
    """Makes up the file of one rank."""

    def write(rank, state="ended", *, size=2, calls=10, turns=None, **fields):
        def own(x):
            return x + rank

        own.__name__ = own.__qualname__ = f"of_rank_{rank}"
        with ji.record() as recording:
            for function in (lambda x: jnp.log(x - 2), own):
                jax.jit(function)(jnp.ones(2))
        if turns:
            give_timeline(recording, turns)
        shared = SharedCall("step", AT, (Tensor((8,), "float32", 32),), (*range(size),), calls)
        process = Process(rank, size, state, 100.0, 200.0, calls, 0.0, AT, "", [shared], 90.0)
        process = replace(process, **fields)
        log = replace(log_in(recording), findings=[*recording.findings], processes=[process])
        files.write(path_for(tmp_path / "run.jir", rank), files.to_bytes(log))

    return write
