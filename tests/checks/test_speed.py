"""Notes on speed. Those that read the timeline are given a made-up one."""

import jax
import jax.numpy as jnp
import pytest
from diagnosing import assert_right, marked_line
from timelines import CALL, LOAD, LOOP, NOISE, READ, SAVE, TURN, give_timeline, host_time

import jaxinspect as ji
from jaxinspect.checks.speed import costs
from jaxinspect.cli.main import main
from jaxinspect.model.timeline import HostTime
from jaxinspect.recording import log_in

pytestmark = pytest.mark.usefixtures("timed_notes")
WAIT = ("waiting", READ, 0.004, "busy")


def findings_with(turns, operations=0, change=lambda host: None):
    x = jnp.ones(2)
    with ji.record() as recording:
        for _ in range(operations):
            jnp.sin(x)
    change(log_in(give_timeline(recording, turns)).sections[HostTime][0])
    return recording.findings


def test_a_wait_at_each_step_costs_the_lesser_of_the_wait_and_the_work_between():
    (finding,) = findings_with([TURN] * 100)

    assert (finding.kind, finding.severity, finding.location) == ("host-sync", "note", READ)
    assert "up to 400 ms, or 40% of" in finding.message
    assert finding.related == {"host work": LOAD}


@pytest.mark.parametrize(
    "turns",
    [
        pytest.param([[("dispatch", CALL, 0.0002, "idle"), WAIT]] * 100, id="device-bound"),
        pytest.param([[("python", LOAD, 0.1, "idle"), WAIT]] * 100, id="loader-bound"),
        pytest.param([[("python", LOAD, 0.005, "busy"), WAIT]] * 100, id="overlapped"),
        pytest.param([TURN[:2]] * 100 + [[WAIT] * 100], id="one wait at the end"),
        pytest.param([[("compiling", CALL, 0.005, "idle"), WAIT]] * 100, id="compiling"),
        pytest.param([TURN] * 12, id="brief"),
        pytest.param([TURN] * 100 + [[("python", SAVE, 9.0, "idle")]], id="a small share"),
    ],
)
def test_a_wait_that_costs_little_gets_no_note(turns):
    assert findings_with(turns) == []


def test_a_full_queue_is_no_sync():
    def queue(host):
        for activity in host.activities:
            activity.is_queued = True

    assert findings_with([TURN] * 100, change=queue) == []


def test_waiting_for_a_loader_that_has_its_own_thread_is_nothing_to_overlap():
    def prefetch(host):
        for activity in host.activities:
            activity.is_queued = activity.location == LOAD

    assert findings_with([[TURN[0], WAIT]] * 100, change=prefetch) == []


def test_a_wait_on_the_line_of_the_call_may_be_its_librarys():
    (inside,) = findings_with([[*TURN[:2], ("waiting", CALL, 0.004, "busy")]] * 100)
    (after,) = findings_with([TURN] * 100)
    assert "its library waits" in inside.remedy and "library" not in after.remedy


def test_many_eager_operations_are_charged_to_their_loop():
    eager = [[("eager", NOISE, 0.005, "idle"), ("python", LOAD, 0.005, "idle")]] * 100
    (finding,) = findings_with(eager, operations=1200)

    assert (finding.kind, finding.severity, finding.location) == ("eager-loop", "note", LOOP)
    assert "500 ms, or 50% of" in finding.message
    assert findings_with(eager, operations=50) == []
    assert findings_with([*eager, [("python", SAVE, 9.0, "idle")]], operations=1200) == []
    assert findings_with([[("eager", NOISE, 0.05, "idle")]] * 100, operations=1200) == []


def test_the_loop_of_a_real_program_is_the_innermost_that_holds_the_time(monkeypatch):
    monkeypatch.setattr(costs, "is_worth_a_note", lambda *_: True)
    monkeypatch.setattr("jaxinspect.checks.speed.eager_loop._LONGEST_OPERATION_S", 60)

    def kick(x):
        return jnp.sin(x) * 0.5

    def walk(x):
        for _ in range(1500):  # <- here
            x = kick(x)

    x = kick(jnp.ones(2))
    for _ in range(1):
        with ji.record() as recording:
            while not recording.findings and recording.timeline.seconds < 60:
                walk(x)

    assert_right(recording.findings, "eager-loop", marked_line(walk), ["one by one"], is_note=True)


def test_no_guard_fails_on_a_note_about_speed(monkeypatch, tmp_path):
    monkeypatch.setattr(costs, "host_time_in", lambda _: host_time([TURN] * 100))
    with ji.expect(fail_on="note") as recording:
        jnp.ones(2)

    assert [x.kind for x in recording.findings] == ["host-sync"]
    recording.save(tmp_path / "run.jir")
    assert main(["show", "--fail-on", "note", str(tmp_path / "run.jir")]) == 0


def repair(panel):
    return jax.lax.fori_loop(0, 40, lambda _, p: jnp.tanh(p @ p.T / 48), panel)


def inspect(panel, cracked):
    return jax.lax.cond(cracked, repair, lambda p: p, panel)  # <- here


def in_scan(panels, cracked):
    return jax.lax.scan(lambda p, _: (jax.vmap(inspect)(p, cracked), None), panels, length=2)[0]


PANELS, CRACKED = jnp.ones((16, 48, 48)), jnp.arange(16) == 7


def notes_on(function, cracked=CRACKED, panels=PANELS):
    with ji.record() as recording:
        function(panels, cracked)
    return give_timeline(recording, [[WAIT]]).findings


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(jax.vmap(inspect), id="outside jit"),
        pytest.param(jax.jit(jax.vmap(jax.jit(inspect))), id="a jit inside"),
        pytest.param(jax.jit(in_scan), id="in a scan"),
        pytest.param(jax.jit(jax.grad(lambda *x: jax.vmap(inspect)(*x).sum())), id="grad"),
    ],
)
def test_a_batched_cond_is_found(function):
    for _ in ("cold", "warm"):
        words = ["both branches", "16 elements"]
        assert_right(notes_on(function), "both-branches", marked_line(inspect), words, is_note=True)


def test_a_librarys_own_form_of_cond_is_the_users_call():
    nnx = pytest.importorskip("flax.nnx")

    def inspect(panel, cracked):
        return nnx.cond(cracked, repair, lambda p: p, panel)  # <- here

    findings = notes_on(jax.jit(jax.vmap(inspect)))
    assert_right(findings, "both-branches", marked_line(inspect), ["16 elements"], is_note=True)


def test_a_cond_that_the_user_cannot_change_gets_no_note():
    optax = pytest.importorskip("optax")
    inner = optax.stateless(lambda updates, _: repair(updates))

    def update(panel, cracked):
        optimizer = optax.conditionally_transform(inner, lambda _: cracked)
        return optimizer.update(panel, optimizer.init(panel))[0]

    assert notes_on(jax.jit(jax.vmap(update))) == []


def test_the_arithmetic_of_a_switch_is_counted():
    def choose(panel, which):
        return jax.lax.switch(which, [repair, jnp.negative, repair], panel) @ panel

    (finding,) = notes_on(jax.jit(jax.vmap(choose)), jnp.arange(16) % 3)
    assert "all 3 branches" in finding.message
    assert (
        f"{2 * 40 * 16 * 2 * 48**3:.1g}"
        == f"{float(finding.message.split('about ')[1].split()[0]):.1g}"
    )


def cheap(panel, cracked):
    return repair(jax.lax.cond(cracked, jnp.sin, lambda p: p, panel))


@pytest.mark.parametrize(
    ("function", "cracked"),
    [
        pytest.param(jax.vmap(inspect, (0, None)), True, id="one predicate"),
        pytest.param(lambda *x: jax.lax.map(lambda y: inspect(*y), x), CRACKED, id="lax.map"),
        pytest.param(jax.vmap(cheap), CRACKED, id="cheap branches"),
        pytest.param(jax.vmap(lambda p, c: jnp.where(c == 1, repair(p), p)), CRACKED, id="where"),
    ],
)
def test_a_cond_that_wastes_little_gets_no_note(function, cracked):
    assert notes_on(jax.jit(function), cracked) == []


def test_a_batched_cond_gets_no_note_in_a_run_that_its_loader_bounds():
    with ji.record() as recording:
        jax.jit(jax.vmap(inspect))(PANELS, CRACKED)
    assert give_timeline(recording, [[("python", LOAD, 5.0, "idle"), WAIT]]).findings == []
