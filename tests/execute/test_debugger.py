import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HOSTILE_NAMES, assert_close, named
from workloads import models

import jaxinspect as ji
from jaxinspect.execute import debugger
from jaxinspect.execute.frames import Frame, UnavailableError
from jaxinspect.execute.places import NotReachedError
from jaxinspect.execute.runs import NotReplayableError
from jaxinspect.model.progress import Cancelled


def squash(h):
    a = jnp.tanh(h)
    return jnp.where(a > 0, a, 0.1 * a)


@jax.jit
def square(x):
    shifted = x + 1
    return shifted * shifted


def grow(carry, factor):
    scaled = carry * factor
    return scaled + 1, scaled


def double(v):
    return v * 2


def lower(v):
    return v - 1


def model(x):
    y = squash(x) + square(x)
    z, _ = jax.lax.scan(grow, y, jnp.arange(1.0, 4.0))
    w = jax.lax.cond(x[0] > 0, double, lower, z)
    return w.sum()


@pytest.fixture
def run(x):
    return ji.inspect(model, x).debug(x)


@pytest.fixture
def visits(monkeypatch):
    """Each step of a loop that is entered from Python."""
    steps, enter = [], Frame.enter
    monkeypatch.setattr(
        Frame, "enter", lambda frame, node, step=0: steps.append(step) or enter(frame, node, step)
    )
    return steps


def word(stop):
    return "end" if stop.finished else " ".join(stop.location.text.split()[:2])


def walk(run, move, **options):
    stops = [run.where]
    while not stops[-1].finished:
        stops.append(move(**options))
    return stops


def node_on(run, text, op):
    return next(x for x in run.graph.nodes if x.op == op and text in x.location.text)


def test_step_goes_over_calls_line_by_line(run):
    assert [*map(word, walk(run, run.step))] == ["y =", "z, _", "w =", "return w.sum()", "end"]
    assert run.step().finished and run.step_into().finished and run.resume().finished


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(("sign", "branch"), [(1, "return v * 2"), (-1, "return v - 1")])
def test_step_into_visits_functions_jits_each_step_and_the_branch_taken(wrap, sign, branch, x):
    run = ji.inspect(wrap(model), x).debug(sign * x)
    stops = walk(run, run.step_into)

    calls = ["y =", "a =", "return jnp.where(a", "y =", "shifted =", "return shifted", "y ="]
    assert [*map(word, stops[:14])] == [*calls, "z, _", *["scaled =", "return scaled"] * 3]
    assert [stop.steps for stop in stops[7:15]] == [(), (0,), (0,), (1,), (1,), (2,), (2,), ()]
    assert stops[15].location.text == branch
    assert [at.function for at in stops[2].stack] == ["model", "squash"]


def test_step_out_leaves_a_function_a_whole_loop_and_the_program(run):
    run.step_into()
    assert word(run.step_out()) == "y ="
    run.step()
    assert run.step_into().steps == (0,)
    assert word(run.step_out()) == "w ="
    assert run.step_out().finished


def test_equations_are_stepped_over_and_into(run):
    assert [x.node for x in walk(run, run.step, by="equation")[:-1]] == run.graph.body.nodes
    run.restart()
    visited = {stop.node for stop in walk(run, run.step_into, by="equation")}
    assert set(run.graph.nodes) - visited == {node_on(run, "v - 1", "sub")}


def test_back_undoes_any_move_within_a_bound(x, monkeypatch):
    monkeypatch.setattr(debugger, "HISTORY", 5)
    run = ji.inspect(model, x).debug()
    texts = [*map(str, walk(run, run.step_into))]
    assert [str(run.back()) for _ in range(6)] == [*texts[-2:-7:-1], texts[-6]]
    run.break_at(0)
    assert run.resume().finished


def test_the_backward_pass_runs_through_the_lines_in_reverse(x):
    run = ji.inspect(model, x).adjoint().debug(x)
    backward = [word(stop) for stop in walk(run, run.step) if stop.phase == "backward"]
    assert backward == ["return w.sum()", "w =", "z, _", "y ="]
    assert_close(run.value(run.graph.outputs[0].producer), jax.grad(model)(x))


def test_a_value_is_that_of_the_step_in_view_or_of_a_given_one(run, x):
    scaled, y = node_on(run, "carry * factor", "mul").id, squash(x) + square(x)
    expected = jax.lax.scan(grow, y, jnp.arange(1.0, 4.0))[1]
    assert_close(run.value(scaled), expected[0])
    run.step(), run.step_into()
    assert run.go_to_step(1).steps == (1,)
    assert_close(run.value(scaled), expected[1])
    assert_close(run.value(scaled, step=0), expected[0])
    run.resume()
    assert_close(run.value(scaled), expected[2])
    assert_close(run.value(node_on(run, "scan", "scan"))[1], expected)
    assert run.summary(scaled).max == pytest.approx(expected[2].max())


def test_it_prints_its_line_and_the_values_by_name(run):
    run.step_into()
    heading, line, reads, gives = str(run).splitlines()
    assert heading.endswith(", in squash") and line == "    a = jnp.tanh(h)"
    assert " ".join(reads.split()) == "reads x f32[4] [0.5, 1, 1.5, 2]"
    assert " ".join(gives.split()) == "gives a node 0 f32[4] [0.4621, 0.7616, 0.9051, 0.964]"
    assert repr(run) == f"<Debugger: {heading}>"
    assert f"{model(jnp.linspace(0.5, 2, 4)):.4g}" in str(run.resume())


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_no_name_reaches_the_terminal_as_a_control_code(name, x):
    run = ji.inspect(named(name, lambda x: jnp.sin(x["\x1b[2J"])), {"\x1b[2J": x}).debug()
    assert "\x1b" not in str(run) + repr(run) + str(run.resume())


def test_a_line_breakpoint_stops_at_each_step_and_in_both_passes(x):
    run = ji.inspect(model, x).adjoint().debug()
    run.break_at(line=node_on(run, "carry * factor", "mul").location.line)
    stops = walk(run, run.resume)[1:-1]
    assert [(x.phase, *x.steps) for x in stops] == [
        (phase, step) for phase in ("forward", "backward") for step in range(3)
    ]


def test_breakpoints_by_node_and_by_label_even_on_the_first_line(run):
    first, inner, node = run.where.location, run.graph.nodes[0].location, run.graph.nodes[-1]
    points = [run.break_at(str(first)), run.break_at(inner), run.break_at(node.id)]
    stops = walk(run, run.resume)[1:-1]
    assert [x.reason for x in stops] == [str(first), str(inner), f"node {node.id}"]

    run.restart(), run.clear(points[0])
    assert run.resume().location == inner
    run.clear()
    assert run.resume().finished and run.breakpoints == []


def test_the_first_nan_may_be_in_the_first_operation_or_the_backward_pass():
    run = ji.inspect(lambda x: jnp.log(x) + 1, -1.0).debug()
    run.break_at("nan")
    assert [stop.node.op for stop in walk(run, run.resume)[1:-1]] == ["log", "add"]

    run = ji.inspect(lambda x: jnp.sqrt((x * x).sum()), jnp.zeros(2)).adjoint().debug()
    run.break_at(when="nan")
    stop = run.resume()
    assert stop.phase == "backward" and np.isnan(run.value(stop.node)).all()


def test_a_nan_that_a_jnp_function_keeps_to_itself_is_no_stop(x):
    run = ji.inspect(lambda x: jnp.std(x) + jnp.take(x, jnp.arange(2)).sum(), x).debug()
    run.break_at("nonfinite")
    assert run.resume().finished


def test_a_masked_nan_is_no_stop_unless_it_is_asked_for():
    def blend(x):
        return jnp.where(x > 0, jnp.log(x) * 2, jnp.sqrt(x))

    run = ji.inspect(blend, jnp.array([-1.0, 2.0])).debug()
    point = run.break_at("nan")
    assert (str(point), run.resume().node.op) == ("a NaN", "sqrt")
    run.clear(), run.restart(), run.break_at(jnp.isnan)
    assert run.resume().node.op == "log"


def test_a_long_loop_is_searched_past_the_nan_that_each_step_masks(visits):
    def step(number, total):
        return total + jnp.where(number == 7000, jnp.log(-total), 1.0)

    run = ji.inspect(lambda x: jax.lax.fori_loop(0, 10_000, step, x), 1.0).debug()
    run.break_at("nan")
    stop = run.resume()
    assert (stop.node.op, stop.steps) == ("log", (7000,))
    assert len(visits) < 10


def countdown(carry):
    root = jnp.sqrt(abs(carry - 7000) - 0.5)  # A NaN for one step, which reaches no result.
    return carry + jnp.maximum(root > -1, 1.0)


LOOPS = {
    "scan": lambda x: jax.lax.scan(lambda c, _: (countdown(c), c), x, jnp.ones(10_000))[0],
    "while": lambda x: jax.lax.while_loop(lambda c: c < 10_000, countdown, x),
    "jit": lambda x: jax.lax.fori_loop(0, 10_000, lambda _, c: jax.jit(countdown)(c), x),
    "cond": lambda x: jax.lax.fori_loop(
        0, 10_000, lambda _, c: jax.lax.cond(c > 5, countdown, lambda c: c + 1, c), x
    ),
    "vmap": lambda x: jax.vmap(LOOPS["while"])(jnp.stack([x, x + 9000])),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_nan_late_in_a_long_loop_is_reached_without_stepping(loop, visits):
    run = ji.inspect(LOOPS[loop], 0.0).debug()
    run.break_at("nan")
    stop = run.resume()
    assert (stop.node.op, stop.steps) == ("sqrt", (7000,))
    assert len(visits) < 10


@pytest.mark.parametrize("inner", ["scan", "while"])
def test_nested_and_reversed_loops_are_searched_too(inner, visits):
    def hundred(carry, limit):
        if inner == "scan":
            return jax.lax.fori_loop(0, 100, lambda _, c: countdown(c), carry), None
        return jax.lax.while_loop(lambda c: c < limit, countdown, carry), None

    limits = jnp.arange(10_050.0, 100, -100)
    run = ji.inspect(lambda x: jax.lax.scan(hundred, x, limits, reverse=True)[0], 50.0).debug()
    run.break_at("nan")
    assert run.resume().steps == (69, 50)
    assert len(visits) < 10


def test_a_predicate_and_a_rare_branch_are_compiled_into_the_search(visits):
    def count(step, total):
        larger = total + 2
        return jax.lax.cond(step == 9000, lower, lambda v: v, larger)

    run = ji.inspect(lambda x: jax.lax.fori_loop(0, 10_000, count, x), 0.0).debug()
    line = node_on(run, "total + 2", "add").location.line
    run.break_at(line=line, when=lambda x: x == 8000)
    run.break_at(node_on(run, "v - 1", "sub"))
    assert [stop.steps for stop in walk(run, run.resume)[1:-1]] == [(3999,), (9000,)]
    assert len(visits) < 20


def test_a_predicate_may_use_numpy_and_its_errors_are_its_own():
    run = ji.inspect(lambda x: jax.lax.fori_loop(0, 40, lambda _, c: c * 2.0, x), 1.0).debug()
    run.break_at(lambda x: np.asarray(x).max() > 1e6)
    assert run.resume().steps == (19,)

    run.clear(), run.break_at(lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.resume()
    assert run.where.steps == (19,)


def test_a_cancelled_resume_stays_where_it_was(run):
    def give_up(_doing, _fraction):
        raise Cancelled

    run.break_at("inf")
    before = str(run)
    with pytest.raises(Cancelled):
        run._resume(give_up)
    assert str(run) == before


def test_no_side_effect_is_repeated_and_what_needs_one_says_so(x):
    calls = []

    def noisy(x):
        def step(_, carry):
            jax.debug.callback(calls.append, carry)
            return carry + 1

        y = jax.lax.fori_loop(0, 20, step, x)
        z = jax.pure_callback(lambda y: calls.append(y) or y, y, y)
        return z * 2

    run = ji.inspect(noisy, x).debug()
    assert "unknown: it depends on the callback" in [*map(str, walk(run, run.step_into))][-2]
    run.restart(), run.break_at("nan")
    assert run.resume().finished
    with pytest.raises(UnavailableError, match="runs no callback"):
        run.value(run.graph.nodes[-1])
    jax.effects_barrier()
    assert calls == []


@pytest.mark.parametrize("library", ["linen", "equinox"])
def test_a_librarys_gradient_can_be_walked_to_its_end(library):
    loss, *args = getattr(models, library)()
    run = ji.inspect(loss, *args).adjoint().debug()
    stops = walk(run, run.step_into)
    assert {stop.phase for stop in stops} == {"forward", "backward", None}
    assert all(stop.location.file == models.__file__ for stop in stops[:-1])


def test_the_workings_of_a_solver_are_passed_to_reach_the_users_function():
    run = ji.inspect(models.ode_loss, 1.0, jnp.ones(2)).debug()
    stops = [run.where, *(run.step_into() for _ in range(4))]
    assert all(at.file == models.__file__ for stop in stops for at in stop.stack)
    assert any("-rate * jnp.tanh(y)" in stop.location.text and stop.steps for stop in stops)


def test_a_program_without_equations_has_finished(x):
    run = ji.inspect(lambda x: x, x).debug()
    assert run.where.finished and "[0.5, 1, 1.5, 2]" in str(run)


def test_a_value_that_was_never_computed_says_why(run):
    with pytest.raises(NotReachedError, match=r"branch that the cond at .* did not take"):
        run.value(node_on(run, "v - 1", "sub"))
    empty = ji.inspect(lambda x: jax.lax.while_loop(lambda c: c < 0, double, x), 1.0).debug()
    with pytest.raises(NotReachedError, match="ran no step"):
        empty.value(node_on(empty, "v * 2", "mul"))
    with pytest.raises(NotReplayableError, match="is a shape"):
        ji.inspect(model, jax.ShapeDtypeStruct((4,), "float32")).debug()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda run: run.value(999), "model has no node 999"),
        (lambda run: run.value("tanh"), "model has no node 'tanh'"),
        (lambda run: run.value(0, step=1), "node 0 is in 0 loops"),
        (
            lambda run: run.value(node_on(run, "factor", "mul"), 3),
            "no step 3. Pass one from 0 to 2",
        ),
        (lambda run: run.step(by="op"), "by is 'op'"),
        (lambda run: run.go_to_step(1), "is in no loop"),
        (lambda run: run.break_at(line=1), "Line 1 has no operation in model. Choose among test_"),
        (lambda run: run.break_at("huge"), "'huge' is no condition"),
        (lambda run: run.break_at(), "needs a node or a line"),
        (lambda run: run.break_at(0, line=1), "needs a node or a line"),
    ],
)
def test_bad_input_is_named_with_the_users_line(act, message, run):
    with pytest.raises((ValueError, TypeError), match=rf"test_debugger.py:\d+.*{message}"):
        act(run)
    assert word(run.where) == "y =" and run.breakpoints == []
