"""`python tests/storage/sample_maker.py` writes the sample of the newest format.

It replaces no file, since a released sample stands for the files that users have.
"""

import linecache
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import jaxinspect as ji
from jaxinspect.model import Finding, Location, Sample, Trace
from jaxinspect.model.causes import CallbackFailure
from jaxinspect.model.findings import ranked
from jaxinspect.model.history import Curves, Layer
from jaxinspect.model.processes import STATES, Process, SharedCall
from jaxinspect.model.timeline import KINDS, Activity, HostTime, StepTimes
from jaxinspect.model.timings import Operation, Profile, Share, Span, Spread, Timing
from jaxinspect.recording import describe_with, log_in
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
    more(jnp.ones(3))
    clip(jnp.ones(3))


@ji.pure_callback
def lookup(x) -> float:
    return np.cos(x)


lookup.fwd(lambda x: (lookup(x), x))
lookup.bwd(lambda x, cotangent: -cotangent * jnp.sin(x))
remote = ji.accelerate(lambda x: jnp.sin(x) * x, "cpu:1")
inlined = ji.accelerate(lambda x: x + 1, "cpu:0")
scaled = jax.jit(lambda x, factor: x * factor, static_argnums=1)


class Model:
    def __call__(self, x):
        waves = tables.get(("waves", x), lambda: jnp.cos(x))
        total = ji.Deferred(lambda: waves.sum())
        return total() + total() + lookup(x[0]) + remote(jax.checkpoint(jnp.sin)(x)).sum()


def more(x):
    jax.jit(jax.grad(Model()))(x).block_until_ready()
    jax.jit(inlined)(x)
    scaled(x, 2)
    jax.eval_shape(layer, x, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), x.dtype))
    jax.jit(lambda x: jnp.log(x - 2) + 1)(x), jax.jit(lambda rate: rate * 2)(0.1)
"""


def record_sample():
    linecache.cache[FILE] = len(SOURCE), None, SOURCE.splitlines(keepends=True), FILE
    module = {"__name__": "model"}
    exec(compile(SOURCE, FILE, "exec"), module)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("i",))
    module["scaled"](jax.numpy.ones(3), 2)  # So that it is warm.
    with suppress(jax.errors.TracerBoolConversionError), ji.record() as recording:
        module["main"](jax.NamedSharding(mesh, jax.sharding.PartitionSpec("i")))
    recording.diagnose()
    log_in(recording).sections.pop(HostTime)  # What it holds depends on the clock.
    make_up_the_rest(log_in(recording))
    describe_with(recording, lambda: log_in(recording).processes)
    return recording


def make_up_the_rest(log):
    """Figures that the tests can know, and a value for each field that the program left unset."""
    step, spread = log.traces[0], Spread(0.002, 0.001, 0.003, 7)
    timing = Timing("step", "cpu:1", 0.1, 0.2, 0.3, spread, spread, spread, 84, 76, "cpu:0")
    timing.speed_up, timing.difference, timing.notes, timing.trace = 1.5, np.inf, ["A note."], step
    share = Share("layer", 0.001, 0.0005, 0.0002, 3, step.graph.nodes[3].location)
    profile = Profile("step", "cpu:0", 0.2, 0.002, {3: 0.001}, 0.001, {3: 0.0005}, [share], [share])
    profile.by_phase, profile.notes, profile.trace = {"forward": 0.001}, ["A note."], step
    profile.flops, profile.bytes_accessed, profile.peak_bytes = 100.0, 200.0, 300
    profile.operations = [Operation("fusion.1", "fusion", 0.001, 1.0, (3,), 1)]
    profile.spans = [Span("fusion.1", "cpu", 0.0001, 0.001, "layer")]
    profile.hlo = "HloModule step\n  fusion.1"
    log.timings.append(timing)
    log.profiles.append(profile)

    table = np.ones(3, "float32")
    graph = ji.inspect(lambda x: x[::2].sum() * table + 1 / 3, table).tangent().graph
    graph.dropped, graph.inferred, graph.nodes[0].call.is_library = 4, 5, True
    cell = Location("cell.py", 1, "<module>", 7, ["made_up(x)  # é 层\n"])
    log.traces.append(Trace(10_000, "made_up", "jvp", None, cell, _graph=graph))
    finding = Finding("bloat", "warning", cell, "Made up", "Why.", "How.", "tangent", count=2)
    finding.related, finding.cause, finding.subject = {"first use": cell}, "large-constant", "x"
    finding.module = graph.nodes[0].module = graph.nodes[0].call.path = "model.blocks[4]"
    finding.library_lines = graph.nodes[0].library_lines = (cell,)
    finding.is_lower_bound, finding.step, finding.loop_steps = True, 1, {0: 2}
    types = tuple(step.arguments.values())
    shared = SharedCall("step", cell, types, (0, 1), 3)
    launch = 0.5, 1, "No data", "a:1", True, 0xC0FFEE
    log.processes = [
        Process(n, 4, x, 1.5, 9.5, 7, 6.0, cell, "step", [shared], *launch)
        for n, x in enumerate(STATES)
    ]
    finding.ranks = (1,)
    log.unchecked = {"the array results of": 3}
    losses = {"result": np.array([0.5, np.nan, 0], "float32")}
    layer = Layer(1, "params['w']", 0.25, np.inf, 0.125, 3)
    log.section(Curves).append(Curves(step, 3, losses, {"result": np.array([2])}, [layer], [step]))
    doing = [Activity(kind, cell, 0.25, loops=(cell,), is_queued=True) for kind in KINDS]
    doing += [Activity("python", None, 0.25, payer) for payer in ("jaxinspect", "debugger")]
    steps, ends = StepTimes(step, 3, [1, 2], [0.5, 1.0], [0.5, 1.0]), [n / 4 for n in range(1, 10)]
    device = ["busy", "idle", "unknown"] * 3
    log.section(HostTime).append(HostTime(4, doing, steps, ends, doing, [0.125] * 9, device))
    log.findings = ranked([*log.findings, finding])
    samples = next(x.samples for x in log.callbacks if x.samples)
    samples.append(replace(samples[0], failure=CallbackFailure("ValueError", "Too large.", cell)))
    log.dropped["traces"] = 6
    log.cache_entries[-1].note = "A note."
    log.callbacks[-1].errors = 1
    log.callbacks[-1].samples.append(Sample(1, 0.1, {"x": "1.0"}, {}, "ValueError: made up"))


if __name__ == "__main__":
    import hashlib
    import re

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
    recording = record_sample()
    document = document_of(replace(log_in(recording), contents=recording.arrays))
    data = container.pack(replace(document, tables=elsewhere(document.tables)))
    with (Path(__file__).parent / "samples" / f"format-{NEWEST}.jir").open("xb") as file:
        file.write(data)
    print(hashlib.sha256(data).hexdigest())
