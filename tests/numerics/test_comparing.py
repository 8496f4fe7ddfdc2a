"""`Program.compare`, against each kind of other side."""

import functools
import json
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import planting
import pytest
from diagnosing import marked_line
from jax._src.core import Primitive

import jaxinspect as ji
from jaxinspect._jax.shims import new_ref
from jaxinspect.cli.main import main
from jaxinspect.model.partings import ComparedRun
from jaxinspect.numerics import products
from jaxinspect.recording import log_in

RNG = np.random.default_rng(0)
X, W = (jnp.asarray(RNG.normal(size=shape), "float32") for shape in ((6, 8), (8, 8)))


def variance(x):
    squares = (x**2).mean(-1)
    return squares - x.mean(-1) ** 2  # <- here


def parts_at(comparison, function, cause):
    assert comparison, str(comparison)
    first = comparison.first
    assert (first.location.line, first.cause) == (marked_line(function), cause), str(comparison)
    return first


def agree(comparison):
    assert not comparison and comparison.first is None, str(comparison)
    assert "agrees with" in str(comparison)


def test_float64_names_where_an_error_is_made_and_not_where_it_is_inherited():
    def later(x):
        return jnp.tanh(variance(x) / 10) * 3

    x = X + 1e4
    program = ji.inspect(jax.jit(later), x)
    comparison = program.compare("float64")
    first = parts_at(comparison, variance, "cancellation")
    assert (
        program.graph.nodes[first.node].op == "sub" and first.inherited < 1e-6 < 0.1 < first.error
    )
    assert [x.name for x in first.operands] == ["div f32[6]", "integer_pow f32[6]"]
    ours, theirs = comparison.values(first.node)
    np.testing.assert_allclose(theirs, np.asarray(x, float).var(-1), rtol=1e-6)
    gap = np.linalg.norm(ours - theirs) / max(np.linalg.norm(ours), np.linalg.norm(theirs))
    assert comparison.errors[first.node] == pytest.approx(gap) == pytest.approx(first.error)
    assert not jax.config.jax_enable_x64
    agree(ji.inspect(later, X).compare("float64"))


def test_an_error_that_no_result_depends_on_is_not_blamed():
    def masked(x):
        return jnp.where(x[:, 0] > 1e9, variance(x), 1.0)

    agree(ji.inspect(masked, X + 1e4).compare("float64"))


@pytest.mark.parametrize("length", [8, 50_000])
def test_the_step_of_a_loop_is_named_however_long_it_is(length):
    def step(total, offset):
        shifted = jnp.sin(total) + offset
        return shifted - offset, total  # <- here

    offsets = jnp.ones(length).at[length - 3].set(1e7)
    program = ji.inspect(
        lambda x, xs: jax.lax.scan(lambda c, x: step(c + 1, x), x, xs), X[0], offsets
    )
    assert parts_at(program.compare("float64"), step, "cancellation").step == length - 3


@pytest.fixture
def folding():
    """The XLA of JAX 0.12 leaves such sums as they are written."""
    if jax.jit(lambda x: (x + 1e8) - 1e8)(1.0) == 0:
        pytest.skip("This XLA folds no constants across a sum")


@pytest.mark.usefixtures("folding")
def test_a_branch_inside_a_while_loop():
    def lossy(x):
        return (x + 1e7) - 1e7  # <- here

    def run(x):
        def body(state):
            return state[0] + 1, jax.lax.cond(state[0] == 3, lossy, jnp.sin, state[1])

        return jax.lax.while_loop(lambda state: state[0] < 5, body, (0, x))

    assert parts_at(ji.inspect(run, X).compare("eager"), lossy, "fusion").step == 3


def test_a_backward_pass_with_its_module_path():
    class Squash(eqx.Module):
        gain: jax.Array

        def __call__(self, x):
            return jnp.tanh(self.gain * x)  # <- here

    def loss(model, x):
        return model[1](model[0](x)).sum()

    model = [Squash(jnp.ones(8)), Squash(jnp.full(8, 20.0))]
    comparison = ji.inspect(loss, model, 1 + abs(X)).adjoint().compare("float64")
    first = parts_at(comparison, Squash, "cancellation")
    assert first.path == "model[1]"


def test_random_numbers_are_the_same_and_every_kind_of_operation_has_a_wide_form():
    def varied(key, x):
        keys = jax.random.split(key, 3)
        noisy = x * jax.random.bernoulli(keys[0], 0.5, x.shape) + jax.random.normal(
            keys[1], x.shape
        )
        pooled = jax.lax.reduce_window(noisy, -jnp.inf, jax.lax.max, (2, 2), (1, 1), "VALID")
        rows = jax.random.randint(keys[2], (3,), 0, 6)
        solved = jnp.linalg.solve(W + 9 * jnp.eye(8), noisy[0])
        return pooled, noisy.at[rows].add(1.0)[rows], jnp.fft.fft(noisy), jnp.sort(noisy), solved

    comparison = ji.inspect(varied, jax.random.key(0), X).compare("float64")
    agree(comparison)
    assert not comparison.notes and all(0 < x.error < 1e-6 for x in comparison.results)


def test_an_operation_with_no_float64_form_is_named_and_the_rest_is_compared():
    from jax.experimental import pallas

    def copy(source, target):
        target[...] = source[...]

    def function(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return variance(pallas.pallas_call(copy, shape, interpret=True)(x))

    comparison = ji.inspect(function, X + 1e4).compare("float64")
    parts_at(comparison, variance, "cancellation")
    assert "`pallas_call` at test_comparing.py" in str(comparison)


@pytest.mark.usefixtures("folding")
def test_eager_names_the_operation_that_fusion_changes():
    def absorb(x):
        large = jnp.sin(x) + 1e8
        return large - 1e8  # <- here

    comparison = ji.inspect(jax.jit(absorb), X).compare("eager")
    fused, stepped = comparison.values(parts_at(comparison, absorb, "fusion").node)
    np.testing.assert_array_equal(fused, jax.jit(absorb)(X))
    np.testing.assert_array_equal(stepped, absorb(X))
    agree(ji.inspect(variance, X).compare("eager"))


def test_eager_says_when_the_difference_vanishes_under_observation():
    def excess(a, b):
        product = a * b
        return product - 1.0  # <- here

    a = 1 + abs(X)
    fused, observed = (
        jax.jit(excess)(a, 1 / a),
        jax.jit(lambda a, b: (a * b - 1.0, a * b))(a, 1 / a),
    )
    comparison = ji.inspect(excess, a, 1 / a).compare("eager")
    # Whether XLA uses a fused multiply-add depends on the processor and the release.
    assert bool(comparison) == (not np.array_equal(fused, excess(a, 1 / a)))
    if comparison:
        vanishes = np.array_equal(observed[0], excess(a, 1 / a))
        parts_at(comparison, excess, "vanishes" if vanishes else "fusion")


def test_an_operation_that_the_other_device_cannot_compile_is_named():
    fused, other = Primitive("fused_wrapper"), jax.devices()[1]
    fused.def_abstract_eval(lambda x: x)

    @fused.def_impl
    def on_one_device(x):
        if x.devices() == {other}:
            raise NotImplementedError("MLIR translation rule for primitive 'fused' not found")
        return x

    with pytest.raises(ValueError, match=r"`fused_wrapper` at test_comparing.py:\d+ cannot run on"):
        ji.inspect(lambda x: fused.bind(x * 2), jnp.ones(3)).compare(other)


def test_one_device_and_another_device(mesh):
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("i")))

    def local(x):
        return (x**2).sum()  # <- here

    def sharded(body):
        return jax.shard_map(
            body, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P(), check_vma=False
        )

    first = parts_at(ji.inspect(sharded(local), x).compare("one-device"), local, "not-replicated")
    assert "psum" in first.message
    agree(ji.inspect(sharded(lambda x: jax.lax.psum(local(x), "i")), x).compare("one-device"))
    agree(ji.inspect(jax.jit(lambda x: (x @ W).sum(0)), x).compare("one-device"))
    agree(ji.inspect(variance, X).compare(jax.devices()[1]))
    summed = ji.inspect(sharded(lambda x: jax.lax.psum(variance(x).sum(), "i")), x + 1e4)
    first = parts_at(summed.compare("float64"), variance, "cancellation")
    assert summed.graph.nodes[first.node].op == "sub"


@pytest.mark.parametrize("against", ["float64", "cpu:1", lambda x: (W.T @ x.T).T])
def test_an_accelerators_rounded_products_are_ordinary_rounding(against, monkeypatch):
    monkeypatch.setitem(products.SPACINGS, "cpu", products.SPACINGS["gpu"])
    text = str(ji.inspect(lambda x: x @ W, X).compare(against))
    assert "rounding explains 2%" in text and "default_matmul_precision" in text
    with jax.default_matmul_precision("highest"):
        text = str(ji.inspect(lambda x: x @ W, X).compare(against))
    assert "rounding explains 1.0e-04" in text and "default_matmul_precision" not in text


def test_explicit_sharding():
    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X + 1e4, jax.P("i"))
        program = ji.inspect(jax.jit(variance), x)
        parts_at(program.compare("float64"), variance, "cancellation")
        agree(ji.inspect(jax.jit(lambda x: jnp.sin(x).sum(0)), x).compare("one-device"))


def test_unbatched_finds_a_batching_rule_that_is_wrong():
    @jax.custom_batching.custom_vmap
    def centred(x):
        return x - x.mean()

    @centred.def_vmap
    def rule(_size, _batched, x):
        return x - x.mean(), True  # <- here

    def model(x):
        return jnp.tanh(centred(jnp.sin(x)))

    first = parts_at(
        ji.inspect(jax.jit(jax.vmap(model)), X).compare("unbatched"), rule, "different"
    )
    assert "of the batch" in first.message
    healthy = jax.vmap(lambda w, x: {"y": jax.nn.softmax(x @ w[:6])}, in_axes=(None, 1), out_axes=1)
    agree(ji.inspect(healthy, W, X).compare("unbatched"))


def test_unbatched_finds_the_nan_of_a_branch_that_vmap_runs():
    def root(x):
        return jnp.sqrt(x)  # <- here

    slope = jax.grad(
        lambda x: jax.vmap(lambda x: jax.lax.cond(x > 0, root, lambda x: x, x))(x).sum()
    )
    with pytest.raises(ValueError, match=r"test_comparing.py:\d+.*jax.vmap\(f\)"):
        ji.inspect(slope, X[0]).compare("unbatched")
    mapped = jax.grad(
        lambda x: jax.lax.map(lambda x: jax.lax.cond(x > 0, root, lambda x: x, x), x).sum()
    )
    assert bool(ji.inspect(slope, X[0]).compare(mapped)) == bool(np.isnan(slope(X[0])).any())


@pytest.mark.parametrize("seed", range(8))
def test_a_planted_change_is_found_and_another_spelling_is_none(seed):
    text, equal = planting.generated(seed, length=6)
    changed, line = planting.planted(text, ["program"], seed)
    transform = jax.grad if seed % 2 else lambda f: f
    text, equal, changed = (
        transform(planting.loaded(x, "program")) for x in (text, equal, changed)
    )
    agree(ji.inspect(text, X, W).compare(equal))
    for ours, theirs in ((changed, text), (text, changed), (changed, equal)):
        comparison = ji.inspect(ours, X, W).compare(theirs)
        assert comparison.first.location.line == line, str(comparison)


def test_a_gradient_whose_forward_pass_lacks_an_operation():
    def loss(x, gain):
        hidden = jnp.sin(x) if gain is None else jnp.sin(x) * gain  # <- here
        scores = jax.nn.log_softmax(hidden @ W)
        return jnp.take_along_axis(scores, jnp.arange(6)[:, None], 1).mean()

    plain, scaled = (jax.grad(functools.partial(loss, gain=x)) for x in (None, 1.02))
    parts_at(ji.inspect(plain, X).compare(scaled), loss, "different")
    extra = parts_at(ji.inspect(scaled, X).compare(plain), loss, "different")
    assert extra.error == pytest.approx(0.02 / 1.02, rel=0.1)


def test_a_scan_is_compared_with_a_python_loop():
    def scanned(x):
        def step(carry, pair):
            return jnp.tanh(carry + pair[0]) * jnp.where(pair[1] == 4, 1.1, 1), None  # <- here

        return jax.lax.scan(step, x[0], (x, jnp.arange(6)))[0]

    def unrolled(x, gain):
        carry = x[0]
        for number, row in enumerate(x):
            carry = jnp.tanh(row + carry)
            carry = carry * gain if number == 4 else carry
        return carry

    program = ji.inspect(scanned, X)
    agree(program.compare(lambda x: unrolled(x, 1.1)))
    assert parts_at(program.compare(lambda x: unrolled(x, 1.2)), scanned, "different").step == 4


def test_two_long_loops_are_bisected():
    def total(xs, limit):
        def step(carry, x):
            kept = jnp.minimum(x, limit)  # <- here
            return carry + kept, None

        return jax.lax.scan(step, 0.0, xs)[0]

    xs = jnp.ones(40_000).at[31_234].set(900)
    comparison = ji.inspect(lambda xs: total(xs, 500.0), xs).compare(lambda xs: total(xs, 2.0))
    assert parts_at(comparison, total, "different").step == 31_234


def test_a_reshape_in_place_of_a_transpose():
    def ours(x):
        heads = jnp.sin(x).reshape(8, 6)  # <- here
        return jnp.cumsum(heads, 1)

    comparison = ji.inspect(ours, X).compare(lambda x: jnp.cumsum(jnp.sin(x).T, 1))
    assert comparison.first.location.line == marked_line(ours), str(comparison)


def test_functions_that_are_equal_but_for_rounding():
    x = X + 1e4
    ours = parts_at(ji.inspect(variance, x).compare(lambda x: x.var(-1)), variance, "cancellation")
    theirs = parts_at(
        ji.inspect(lambda x: x.var(-1), x).compare(variance), variance, "cancellation"
    )
    assert ours.node is not None and theirs.node is None and "other side" in theirs.message

    def coarse(x):
        half = jnp.sin(x).astype("bfloat16")  # <- here
        return half.astype("float32") @ W

    parts_at(ji.inspect(coarse, X).compare(lambda x: jnp.sin(x) @ W), coarse, "rounded")


def test_another_program_runs_on_its_own_arguments_or_else_on_these():
    def layer(w, x):
        return jnp.tanh(x @ w)

    program = ji.inspect(layer, W, X)
    first = program.compare(ji.inspect(layer, W.at[2, 3].add(1), X)).first
    assert first.cause == "argument" and "`w`" in first.message and "[2, 3]" in first.message
    agree(
        program.compare(
            ji.inspect(lambda w, x: jnp.tanh(w.T @ x.T).T, *jax.eval_shape(lambda: (W, X)))
        )
    )


def test_static_arguments_are_static_in_the_other_function():
    program = ji.inspect(jax.jit(lambda x, how: getattr(x, how)(), static_argnums=1), X, "sum")
    agree(program.compare(lambda x, how: getattr(x.T, how)()))


def port(x):
    hidden = x @ W
    centred = hidden - hidden.mean(-1, keepdims=True)
    normed = centred / jnp.sqrt(centred.var(-1, keepdims=True) + 1e-2)  # <- here
    return jnp.tanh(normed)


def original(eps):
    hidden = np.asarray(X, float) @ np.asarray(W)
    normed = (hidden - hidden.mean(-1, keepdims=True)) / np.sqrt(
        hidden.var(-1, keepdims=True) + eps
    )
    return {"hidden": hidden.T, "unused": np.ones(77), "normed": normed, "out": np.tanh(normed)}


def test_references_name_the_last_match_and_the_lines_before_the_first_mismatch():
    program, references = ji.inspect(port, X), original(1e-5)
    del references["unused"]
    comparison = program.compare(references)
    first = parts_at(comparison, port, "unmatched")
    assert comparison.last_matched == "hidden" and "`normed` is the first" in first.message
    assert [x.line for x in first.lines] == [marked_line(port) - 1, marked_line(port)]
    assert [x.differs for x in comparison.results] == [False, True, True]
    agree(matched := program.compare(original(1e-2)))
    assert matched.last_matched == "out" and "`unused`" in matched.notes[0]
    assert program.compare({"out": original(1e-2)["out"][::-1]})


def test_results_of_another_structure_or_shape_are_named_and_the_rest_is_compared():
    program = ji.inspect(lambda x: {"a": jnp.sin(x), "b": x.sum(0)}, X)
    comparison = program.compare(lambda x: {"a": jnp.sin(x), "c": x})
    assert comparison.first.cause == "structure" and "result['b']" in str(comparison)
    assert [(x.name, x.error) for x in comparison.results] == [("result['a']", 0)]
    comparison = program.compare(lambda x: {"a": jnp.sin(x), "b": x.sum(1)})
    assert comparison and "`result['b']` has the shape (8,), and (6,)" in str(comparison)
    assert math.isnan(comparison.results[1].error) and not comparison.results[0].differs


def test_results_with_no_path_in_common_are_paired_by_their_values():
    program = ji.inspect(lambda x: (jnp.cos(x), x.sum(), jnp.sin(x)), X)
    comparison = program.compare(lambda x: jnp.sin(x))
    assert comparison.first.cause == "structure" and "the other `<lambda>`" in str(comparison)
    assert [(x.name, x.error) for x in comparison.results] == [("result[2]", 0)]


def test_a_function_that_cannot_be_traced_gets_a_remedy():
    with pytest.raises(TypeError, match=r"test_comparing.py:\d+.*\{name: array\}"):
        ji.inspect(variance, X).compare(lambda x: np.asarray(x).var(-1))


@pytest.mark.parametrize(
    ("against", "kind", "words"),
    [
        ("float46", ValueError, "'float46'.*\"float64\""),
        (3, TypeError, "of type int"),
        ("cpu:9", ValueError, "no device 'cpu:9'"),
        ({}, ValueError, "no reference arrays"),
        ({"h": "text"}, TypeError, "'h' is of type str"),
    ],
)
def test_a_bad_other_side_is_named_with_the_users_line(against, kind, words):
    with pytest.raises(kind, match=rf"test_comparing.py:\d+.*{words}"):
        ji.inspect(variance, X).compare(against)


def test_no_callback_runs_twice():
    calls = []

    def reading(x):
        calls.append(x)
        return np.float32(len(calls))

    @jax.jit
    def step(x):
        def body(total, row):
            jax.debug.callback(calls.append, row)
            return total + jax.pure_callback(
                reading, jax.ShapeDtypeStruct((), "float32"), row
            ), None

        return variance(x) * jax.lax.scan(body, 0.0, jnp.arange(3.0))[0]

    with ji.record() as recording:
        step(X + 1e4).block_until_ready()
    jax.effects_barrier()
    program = recording.program("step")
    parts_at(program.compare("float64"), variance, "cancellation")
    assert program.compare("eager").results
    unrecorded = ji.inspect(step, X + 1e4).compare("float64")
    parts_at(unrecorded, variance, "cancellation")
    assert "the callback reading" in unrecorded.notes[0]
    assert len(calls) == 6


def test_any_step_of_a_recording_is_compared_and_saved(tmp_path, capsys):
    @functools.partial(jax.jit, donate_argnums=0)
    def drift(x):
        return x * 3 - 2 * (x - x.mean()), variance(x)

    with ji.record() as recording:
        x = X + 1
        for _ in range(10):
            x, _ = drift(x)
    agree(recording.program("drift", step=0).compare("float64"))
    first = parts_at(
        recording.program("drift", step=8).compare("float64"), variance, "cancellation"
    )
    recording.save(path := tmp_path / "run.jir")
    _, saved = log_in(ji.load(path)).section(ComparedRun)
    assert (saved.step, str(saved.first), saved.trace.name) == (8, str(first), "drift")
    main(["show", str(path), "--json"])
    shown = json.loads(capsys.readouterr().out)["comparisons"]
    assert [x["first"] and x["first"]["location"]["line"] for x in shown] == [
        None,
        first.location.line,
    ]
    recording.save(path, source=False)
    assert not log_in(ji.load(path)).section(ComparedRun)


def test_a_step_that_writes_to_a_mutable_array():
    @jax.jit
    def step(total, x):
        total[...] += x
        return variance(total[...])

    total = new_ref(jnp.zeros_like(X))
    with ji.record() as recording:
        for shift in (0, 3e3, -3e3):
            step(total, X + shift)
    before = np.array(total[...])
    assert not recording.program("step", step=0).compare("float64")
    program = recording.program("step", step=1)
    comparison = program.compare("float64")
    assert {x.name: x.differs for x in comparison.results} == {"result": True, "total": False}
    node = program.graph.nodes[comparison.first.node]
    assert node.op == "sub" and node.location.text.endswith("# <- here")
    np.testing.assert_array_equal(total[...], before)


def test_a_mutable_array_that_is_captured_is_refused():
    total = new_ref(X)
    with pytest.raises(ValueError, match="a mutable array that it captures"):
        ji.inspect(lambda x: total[...] + x, X).compare("float64")
