"""Jobs of two and four CPU processes. `test_jobs.py` runs this file."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import jax
import pytest

import jaxinspect as ji

START = """\
import os, sys, time, jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
address, size, rank = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(
    address, size, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = Mesh(np.array(jax.devices()), ("data",))

def spread(own, spec=P("data")):
    return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), np.float32(own))
"""
TRAINER = """
import optax
from flax import nnx

class Model(nnx.Module):
    def __init__(self, rngs):
        self.inner, self.outer = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        length = jnp.sqrt(((x * self.inner.kernel[:, 0]) ** 2).sum(-1, keepdims=True))  # <- here
        return self.outer(jnp.tanh(self.inner(x)) * length)[:, 0]

structure, params = nnx.split(Model(nnx.Rngs(0)))
adam = optax.adam(1e-3)
state = jax.jit(lambda x: (x, adam.init(x)), out_shardings=NamedSharding(mesh, P()))(
    jax.tree.map(np.asarray, params)
)

def train_step(state, x):
    params, moments = state
    error = lambda params: ((nnx.merge(structure, params)(x) - 1) ** 2).mean()
    loss, slope = jax.value_and_grad(error)(params)
    updates, moments = adam.update(slope, moments)
    return (optax.apply_updates(params, updates), moments), loss

step = jax.jit(train_step, donate_argnums=0)
for n in range(300):
    x = np.random.default_rng([n, rank]).normal(size=(2, 4))
    state, loss = step(state, spread(x * (not (n == BAD_STEP and rank == size - 1))))
print("loss", float(loss).hex())
"""


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(script, size=2, options=("-m", "jaxinspect", "run", "-o", "run.jir"), first=""):
        (tmp_path / "job.py").write_text(first + START + script)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        ranks = [
            subprocess.Popen(
                [sys.executable, *options, "job.py", address, str(size), str(rank)],
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank in range(size)
        ]
        started.extend(ranks)
        return ranks

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def outputs_of(ranks):
    outputs = [x.communicate(timeout=300)[0] for x in ranks]
    assert [x.returncode for x in ranks] == [0] * len(ranks), "\n".join(outputs)
    assert not any("internal error" in x.lower() for x in outputs), "\n".join(outputs)
    return outputs


def until(path, find):
    deadline, recording = time.monotonic() + 120, None
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            if found := find(recording := ji.load(path)):
                return found
        time.sleep(0.5)
    pytest.fail(f"It never came:\n{recording}")


def line_of(process):
    return process.location.text if process.location else ""


def test_four_ranks_trace_a_late_nan_of_one_rank_to_its_line(launch, tmp_path):
    outputs = outputs_of(launch("BAD_STEP = 280" + TRAINER, size=4))
    assert "Wrote run.jir" in outputs[0] and "Wrote run.rank3.jir" in outputs[3]
    recording = ji.load(tmp_path / "run.jir")
    [finding] = [x for x in recording.findings if x.is_at_least("warning")]
    assert finding.location.text.endswith("# <- here"), recording
    assert (finding.step, finding.phase, finding.ranks) == (280, "backward", (0, 1, 2, 3))
    assert finding.trace.graph.nodes[finding.node].location == finding.location
    assert [x.name for x in recording.traces].count("train_step") == 1
    assert "4 ranks" in repr(recording)
    assert [x.rank for x in ji.load(tmp_path / "run.rank2.jir").processes] == [2]


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="Its calls count as unchecked there")
def test_a_pmap_over_two_ranks(launch, tmp_path):
    script = """
def step(layer, x):
    error = lambda layer: jnp.log(layer["w"] * x).sum()  # <- here
    loss, slope = jax.value_and_grad(error)(layer)
    return {"w": layer["w"] + 0.1 * jax.lax.pmean(slope["w"], "d")}, loss

mapped, count = jax.pmap(step, "d"), jax.local_device_count()
layer = {"w": np.ones((count, 3), "float32")}
for n in range(6):
    layer, loss = mapped(layer, np.full((count, 3), -1 if (n, rank) == (5, 1) else 2, "float32"))
loss.block_until_ready()
"""
    outputs_of(launch(script))
    recording = ji.load(tmp_path / "run.jir")
    [finding] = [x for x in recording.findings if x.is_at_least("warning")]
    assert finding.location.text.endswith("# <- here"), recording
    assert (finding.step, [*finding.trace.arguments]) == (5, ["layer['w']", "x"])


def test_a_nan_is_named_as_the_user_knows_the_result(launch, tmp_path):
    script = """
from flax import nnx
model = nnx.Dict(steps=nnx.Variable(spread(0, P())))

@nnx.jit
def step(model, x):
    model.steps[...] += 1
    return jnp.log(x).sum()
step(model, spread(np.full(4, 1.0 - 2 * rank))).block_until_ready()
"""
    outputs_of(launch(script))
    finding = ji.load(tmp_path / "run.jir").findings[0]
    assert finding.title == "NaN in the result of `step`" and "`log`" in finding.message


def test_a_healthy_job_gives_the_same_bits_and_no_alarm(launch, tmp_path):
    script = "BAD_STEP = None" + TRAINER
    plain, recorded = outputs_of(launch(script, options=())), outputs_of(launch(script))
    losses = {line for x in plain + recorded for line in x.splitlines() if line.startswith("loss")}
    assert len(losses) == 1
    recording = ji.load(tmp_path / "run.jir")
    assert not [x for x in recording.findings if x.is_at_least("warning")], recording
    assert len(recording.history("train_step").results["result[1]"]) == 300


def test_each_rank_sees_its_own_shards_while_the_other_is_idle(launch, tmp_path):
    script = """
import jaxinspect as ji
with ji.record() as recording:
    out = jax.jit(lambda x: jnp.log(x) * 2)(spread(np.full((600, 600), 1.0 - 2 * rank)))
    out.block_until_ready()
for turn in range(size):  # A collective here would wait for ever.
    while turn and not os.path.exists(f"done{turn - 1}"):
        time.sleep(0.05)
    if turn == rank:
        print("found", [(x.kind, x.severity) for x in recording.diagnose()])
        recording.save("run.jir", arrays=True)
        open(f"done{rank}", "w").close()
while not os.path.exists(f"done{size - 1}"):
    time.sleep(0.05)
print("line", recording.diagnose(all_ranks=True)[0].message)
"""
    healthy, faulty = outputs_of(launch(script, options=()))
    assert "found []" in healthy and "found [('nonfinite', 'error')]" in faulty
    assert "`log`" in healthy and "`log`" in faulty
    [finding] = ji.load(tmp_path / "run.jir").findings
    assert finding.ranks == (1,) and ", on rank 1" in str(finding)


def test_ranks_agree_on_a_replay_though_only_one_has_made_a_checkpoint(launch):
    script = """
import jaxinspect as ji
step = jax.jit(lambda x: jnp.log(x).sum())
with ji.record() as recording:
    for n in range(6):
        if (n, rank) == (2, 1):
            recording._live.runs.call_buffer.log.due = 0.0
        step(spread(np.full(4, -1 if n == 5 else 1))).block_until_ready()
print(recording.diagnose(all_ranks=True))
"""
    assert all("`log` got a negative input" in x for x in outputs_of(launch(script, options=())))


def test_a_rank_that_saves_before_the_other_begins_is_of_the_same_job(launch, tmp_path):
    script = """
while rank and not os.path.exists("run.jir"):
    time.sleep(0.05)
import jaxinspect as ji
with ji.record() as recording:
    jax.jit(lambda x: jnp.log(x) * 2)(np.float32(-1)).block_until_ready()
recording.save("run.jir")
"""
    outputs_of(launch(script, options=()))
    assert [x.ranks for x in ji.load(tmp_path / "run.jir").findings] == [(0, 1)]


@pytest.mark.parametrize("is_warm", [False, True])
def test_the_call_that_one_rank_never_reached(is_warm, launch, tmp_path):
    script = f"""
@jax.jit
def total(x):
    return x.sum()
x = spread(np.ones(4))
for _ in range({3 * is_warm}):
    total(x).block_until_ready()
if rank == 0:
    total(x).block_until_ready()  # <- here
time.sleep(600)  # <- idle
"""
    ranks = launch(script)
    # On a slow machine, a rank that is still compiling is behind too.
    until(tmp_path / "run.rank1.jir", lambda x: "# <- idle" in line_of(x.processes[0]))
    [finding] = until(
        tmp_path / "run.jir", lambda x: [y for y in x.findings if y.cause == "unreached-call"]
    )
    assert finding.ranks == (1,) and finding.location.text.endswith("# <- here")
    assert "`total`" in finding.title
    assert ji.load(tmp_path / "run.jir").processes[1].location.text.endswith("# <- idle")
    ranks[1].kill()
    if is_warm:  # The call now raises. Before its first, gloo would take half a minute to give up.
        until(tmp_path / "run.jir", lambda x: x.processes[0].has_ended)
    assert [x.kind for x in ji.load(tmp_path / "run.jir").findings if x.is_at_least("warning")] == [
        "ranks"
    ]


def test_a_job_ends_though_a_call_of_one_rank_never_does(launch, tmp_path):
    script = """
narrow = jax.jit(lambda x: jnp.cumsum(x.astype("bfloat16")).sum() + jnp.log(x - 2).sum())
narrow(np.ones(4096, "float32")).block_until_ready()
total, x = jax.jit(lambda x: (x @ x.T).sum()), spread(np.ones((256, 256)))
total(x).block_until_ready()  # <- first
if rank == 0:
    total(x)
else:
    {}["missing"]  # <- raises
"""
    ranks = launch(script)
    outputs = [x.communicate(timeout=300)[0] for x in ranks]
    assert [x.returncode for x in ranks] == [0, 1], outputs
    recording = ji.load(tmp_path / "run.jir")
    by_cause = {x.cause: x for x in recording.findings}
    assert by_cause["unreached-call"].location.text.endswith("# <- first")
    assert "the first on this line" in by_cause["unreached-call"].message
    assert by_cause["unreached-call"].related["rank 1"].text.endswith("# <- raises")
    assert by_cause["device-blocked"].ranks == (0,)
    assert "an exception on rank 1" in repr(recording)


def test_another_shape_and_a_recompile_on_one_rank(launch, tmp_path):
    script = """
double, prepare = jax.jit(lambda x: x * 2), jax.jit(lambda x: x + 1)
double(spread(np.ones(4 + 2 * rank)))  # <- shape
for n in range(3):
    prepare(np.ones(3 + (n == 2) * rank))  # <- again
"""
    outputs_of(launch(script, options=("-m", "jaxinspect", "run", "--no-source", "-o", "run.jir")))
    by_cause = {x.cause: x for x in ji.load(tmp_path / "run.jir").findings}
    assert "f32[12] on rank 1, and f32[8] on rank 0" in by_cause["other-shape"].message
    assert by_cause["recompile"].ranks == (1,)


def test_a_straggler_is_named_with_its_line(launch, tmp_path):
    script = """
total, x = jax.jit(jnp.sum), spread(np.ones(4))
began = time.monotonic()
total(x).block_until_ready()
pause = max(time.monotonic() - began, 1.0)  # A large share of the run, on any machine.
for _ in range(6):
    time.sleep(rank * pause)  # <- here
    total(x).block_until_ready()
"""
    outputs_of(launch(script))
    [finding] = [x for x in ji.load(tmp_path / "run.jir").findings if x.kind == "ranks"]
    assert (finding.cause, finding.ranks) == ("straggler", (1,))
    assert finding.location.text.endswith("# <- here")


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("dead", [0, 1])
def test_a_rank_that_dies_before_it_joins_is_kept_and_named(dead, is_late, launch, tmp_path):
    first = f"""\
import glob, sys, time
is_dead = sys.argv[3] == "{dead}"
while is_dead == {is_late} and not glob.glob("*.jir"):
    time.sleep(0.05)
if is_dead:
    import no_such_module  # <- here
"""
    ranks = launch("", first=first)
    assert ranks[dead].wait(timeout=120) == 1
    until(tmp_path / "run.jir", lambda x: x.processes[0].size == 2)
    recording = ji.load(tmp_path / "run.jir")
    [finding] = [x for x in recording.findings if x.is_at_least("warning")]
    assert finding.cause == "unjoined" and finding.location.text.endswith("# <- here")
    assert "ModuleNotFoundError at job.py:6: No module named 'no_such_module'" in finding.message
    assert [x.rank for x in recording.processes] == [1 - dead]
    assert len([*tmp_path.glob("*.jir")]) == 2


def test_a_rank_of_a_job_that_overlaps_is_left_out(launch, tmp_path):
    script = """
import jaxinspect as ji
with ji.record() as recording:
    open(f"{os.getpid()}.began", "w").close()
    while sum(x.endswith(".began") for x in os.listdir()) < 4:
        time.sleep(0.05)
recording.save(f"{address[10:]}.jir")
"""
    outputs_of(launch(script, options=()) + launch(script, options=()))
    ours, theirs = tmp_path.glob("*.rank1.jir")
    path = ours.with_name(ours.name.replace(".rank1", ""))
    assert len(ji.load(path).processes) == 2
    theirs.replace(ours)
    assert "another coordinator" in ji.load(path).findings[0].message


def test_ranks_that_have_left_the_job_say_why_they_cannot_replay(launch, tmp_path):
    script = """
jax.jit(lambda x: jnp.log(x).sum())(spread(np.full(4, 1.0 - 2 * rank))).block_until_ready()
jax.distributed.shutdown()
"""
    outputs_of(launch(script))
    error, note = ji.load(tmp_path / "run.jir").findings
    assert (error.kind, error.severity, error.ranks) == ("nonfinite", "error", (0, 1))
    assert "has been shut down" in note.message
    command = [sys.executable, "-m", "jaxinspect", "show", "--json", "run.jir"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ)
    assert json.loads(shown.stdout)["findings"][0]["ranks"] == [0, 1]
