"""`python tests/storage/sample_maker.py` writes the sample of the newest format.

Run it once for each format. The sample of a released format is never written again.
"""

import linecache
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

import jaxinspect as ji
from jaxinspect.model.timings import Operation, Profile, Share, Span, Spread, Timing
from jaxinspect.storage.versions import NEWEST

FILE = "/project/model.py"
SOURCE = """\
import jax
import jax.numpy as jnp
import numpy as np

import jaxinspect as ji

tables = ji.ScopedCache("tables")


def layer(w, x):
    return jnp.tanh(x @ w)


def loss(params, x):
    x = x * tables.get("scale", lambda: np.float32(2))
    with jax.named_scope("body"):
        x = jax.lax.scan(lambda x, w: (layer(w, x), None), x, params["stack"])[0]
    return jnp.sqrt((x * x).sum())


@jax.jit
def step(params, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    return jax.pure_callback(np.abs, value, value), grads


@jax.jit
def clip(x):
    return x if x.sum() > 0 else -x


def main(split):
    params = {"stack": jnp.full((2, 3, 3), 0.5)}
    for rows in (2, 2, 4):
        step(params, jnp.zeros((rows, 3), jnp.bfloat16))
    jax.jit(layer)(jnp.zeros((3, 1)), jax.device_put(jnp.ones((2, 3)), split))
    clip(jnp.ones(3))
"""


def record_sample():
    linecache.cache[FILE] = len(SOURCE), None, SOURCE.splitlines(keepends=True), FILE
    module = {"__name__": "model"}
    exec(compile(SOURCE, FILE, "exec"), module)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("i",))
    with suppress(jax.errors.TracerBoolConversionError), ji.record() as recording:
        module["main"](jax.NamedSharding(mesh, jax.sharding.PartitionSpec("i")))
    recording.diagnose()

    # Made-up figures, so that the tests can know them.
    step, spread = recording.traces[0], Spread(0.002, 0.001, 0.003, 7)
    timing = Timing("step", "cpu:1", 0.1, 0.2, 0.3, spread, spread, spread, 84, 76, "cpu:0")
    timing.speed_up, timing.difference, timing.notes, timing.trace = 1.5, np.inf, ["A note."], step
    share = Share("layer", 0.001, 0.0005, 0.0, 3, step.graph.nodes[3].location)
    profile = Profile("step", "cpu:0", 0.2, 0.002, {3: 0.001}, 0.001, {3: 0.0005}, [share], [share])
    profile.operations = [Operation("fusion.1", "fusion", 0.001, 1.0, (3,), 0)]
    profile.spans, profile.hlo, profile.trace = (
        [Span("fusion.1", "cpu", 0, 0.001)],
        "HloModule",
        step,
    )
    recording._log.timings.append(timing)
    recording._log.profiles.append(profile)
    return recording


if __name__ == "__main__":
    import re
    from dataclasses import replace

    from jaxinspect.storage import container
    from jaxinspect.storage.tables import document_of

    def elsewhere(data):
        """The paths of this checkout and its environment, as if they were in /project."""
        if isinstance(data, dict):
            return {key: elsewhere(value) for key, value in data.items()}
        if isinstance(data, str):
            return re.sub(r"(?<![\w:/.])/(?:[\w.-]+/)+", "/project/", data)
        return list(map(elsewhere, data)) if isinstance(data, list) else data

    jax.config.update("jax_num_cpu_devices", 2)
    document = document_of(record_sample()._portable(arrays=True))
    data = container.pack(replace(document, tables=elsewhere(document.tables)))
    (Path(__file__).parent / "samples" / f"format-{NEWEST}.jir").write_bytes(data)
