"""A diagnosis that outlasts the run stops searching, and says what it left out."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from diagnosing import alarms, recorded
from jax import lax

import jaxinspect as ji
from jaxinspect.checks.nonfinite import Nonfinite
from jaxinspect.checks.precision import results
from jaxinspect.cli.main import main
from jaxinspect.execute import allowance

DAY = 86_400.0
KINDS = {"precision", "out-of-bounds", "key-reuse", "divergence", "wrong-gradient"}


@pytest.fixture
def clock(monkeypatch):
    """It stands still until a test moves it."""
    clock = SimpleNamespace(wall=0.0, cpu=0.0)
    readers = SimpleNamespace(perf_counter=lambda: clock.wall, process_time=lambda: clock.cpu)
    monkeypatch.setattr(allowance, "time", readers)
    monkeypatch.setattr(allowance, "GRACE_SECONDS", 7.0)
    monkeypatch.setattr(allowance, "RESERVE_SECONDS", 0.0)
    return clock


@pytest.fixture
def spend_after(monkeypatch, clock):
    def patch(owner, name, wall=DAY, cpu=DAY):
        original = getattr(owner, name)

        def slow(*args):
            yield from original(*args)
            clock.wall, clock.cpu = clock.wall + wall, clock.cpu + cpu

        monkeypatch.setattr(owner, name, slow)

    return patch


@jax.custom_jvp
def cube(x):
    return x**3


cube.defjvps(lambda tangent, _result, x: tangent * x**2)


def variance(x):
    return (x**2).mean() - x.mean() ** 2


def five_faults():
    @jax.jit
    def step(x, index, key):
        noise = jax.random.normal(key, (4,)) + jax.random.normal(key, (4,))
        _, steps = lax.while_loop(
            lambda c: (jnp.abs(c[0]) > 1e-6) & (c[1] < 3), lambda c: (c[0] / 2, c[1] + 1), (x[0], 0)
        )
        return variance(x), x[index], noise, steps

    step(1e4 + jnp.linspace(0.0, 1.0, 4), 9, jax.random.key(0))
    jax.grad(cube)(jnp.array(2.0))


def kinds_of(findings):
    return {x.kind for x in alarms(findings)}


def test_what_there_was_no_time_for_is_counted_and_a_second_call_finishes_it(spend_after):
    spend_after(Nonfinite, "diagnose")
    recording = recorded(five_faults)
    [note] = recording.diagnose()
    assert (note.severity, note.cause) == ("note", "out-of-time")
    assert all(kind in note.message for kind in KINDS)
    lacking = ["the indices in", "the random keys in", "the loops in", "the derivative rules of"]
    assert [recording.unchecked[x] for x in lacking] == [1, 1, 1, 1]
    assert recording.unchecked["the precision of"] >= 2

    findings = recording.diagnose()
    assert kinds_of(findings) == KINDS
    assert "out-of-time" not in [x.cause for x in findings]
    assert not recording.unchecked.keys() & {*lacking}


def test_a_guard_is_never_cut_short(spend_after):
    spend_after(Nonfinite, "diagnose")
    with (
        pytest.raises(AssertionError, match="Index 9 is out of bounds"),
        ji.expect(fail_on="warning"),
    ):
        five_faults()


def test_nor_is_that_of_the_command_line(spend_after, tmp_path):
    spend_after(Nonfinite, "diagnose")
    script = tmp_path / "index.py"
    script.write_text("import jax\njax.jit(lambda x, i: x[i])(jax.numpy.ones(3), 9)\n")
    assert main(["run", "--fail-on", "warning", str(script)]) == 1


@pytest.mark.parametrize(("wall", "cpu"), [(DAY, 6), (6, DAY)], ids=["busy machine", "many cores"])
def test_one_clock_alone_cuts_nothing(spend_after, wall, cpu):
    spend_after(Nonfinite, "diagnose", wall, cpu)
    assert kinds_of(recorded(five_faults).diagnose()) == KINDS


def test_a_longer_run_allows_a_longer_diagnosis(clock):
    short, long = allowance.Allowance(1.0), allowance.Allowance(60.0)
    for given, is_spent in ((short, True), (long, False)):
        with given.spending():
            clock.wall, clock.cpu = clock.wall + 30, clock.cpu + 30
            assert allowance.is_spent() is is_spent
    assert not allowance.is_spent()


def test_the_time_that_explains_one_fault_hides_no_other(spend_after):
    spend_after(Nonfinite, "diagnose")
    recording = recorded(lambda: (five_faults(), jax.jit(lambda x: jnp.log(x))(-1.0)))
    assert kinds_of(recording.diagnose()) == {"nonfinite", *KINDS}


def test_small_programs_are_still_checked_when_the_time_is_up(spend_after, monkeypatch):
    monkeypatch.setattr(allowance, "RESERVE_SECONDS", 1.0)
    spend_after(Nonfinite, "diagnose")

    @jax.jit
    def long(x):
        return lax.scan(lambda total, _: (total + x[0], None), x, length=2**22)[0]

    recording = recorded(lambda: (long(jnp.zeros(2)), five_faults()))
    findings = recording.diagnose()
    assert kinds_of(findings) == KINDS - {"wrong-gradient"}
    assert findings[-1].cause == "out-of-time"
    assert recording.unchecked["the precision of"] == 1


def test_small_programs_use_up_the_reserve_of_their_check(clock, monkeypatch):
    monkeypatch.setattr(allowance, "RESERVE_SECONDS", 1.0)
    given = allowance.Allowance(1.0)
    with given.spending():
        clock.wall = clock.cpu = DAY
        for is_spent in (False, False, True):
            with allowance.working_on([]):
                assert allowance.is_spent() is is_spent
                clock.cpu += 0.6
            assert allowance.is_spent()


def test_a_check_that_is_cut_short_keeps_what_it_has_found(spend_after):
    spend_after(results, "findings")
    x, step = 1e4 + jnp.linspace(0.0, 1.0, 4), jax.jit(variance)
    recording = recorded(lambda: [step(x), step(x)])
    assert [x.cause for x in recording.diagnose()] == ["cancellation", "out-of-time"]
    assert recording.unchecked["the precision of"] == 1


def test_a_call_that_the_user_has_chosen_has_no_limit(spend_after):
    spend_after(Nonfinite, "diagnose")
    findings = recorded(five_faults).program("step").diagnose()
    assert kinds_of(findings) == KINDS - {"wrong-gradient"}
