import asyncio
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import line_number

import jaxinspect as ji

pytest_plugins = ["pytester"]


@pytest.fixture
def step():
    def loss(x):
        return jax.lax.scan(lambda total, y: (total + jnp.tanh(y), y), 0.0, jnp.sort(x))[0]

    return jax.jit(lambda x: x - jax.grad(loss)(x))


def test_it_counts_neither_jax_s_own_functions_nor_what_is_inside_a_trace(step):
    with ji.expect(max_traces=1, max_compiles=1, max_callback_calls=0) as recording:
        for _ in range(3):
            step(jnp.cumsum(jnp.ones(11)))
    assert len(recording.traces) > 1 and recording.internal_cache_entries
    with ji.expect(max_traces=0, max_compiles=0):
        step(jnp.ones(11))


@pytest.mark.parametrize("noun", ["trace", "compile"])
def test_a_retrace_fails_with_its_reason_and_line(noun, x):
    double = jax.jit(lambda x: 2 * x)
    with pytest.raises(AssertionError) as failure, ji.expect(**{f"max_{noun}s": 1}):
        double(x)
        double(x[:2])
    text = str(failure.value)
    assert text.startswith(f"Expected at most 1 {noun}, but saw 2:")
    assert f"test_expectations.py:{line_number(-3)}: " in text
    assert "`x` was f32[4], now f32[2]" in text and "double(x[:2])" in text


def test_the_finding_that_explains_an_overrun_is_quoted(x):
    with pytest.raises(AssertionError) as failure, ji.expect(max_traces=1) as recording:
        for _ in range(12):
            jax.jit(lambda x: x + 1)(x)
    assert recording.findings[0].kind == "retrace"
    assert str(recording.findings[0]) in str(failure.value)


def test_callback_calls_are_counted_as_they_run(x):
    @jax.jit
    def model(x):
        return jax.lax.map(lambda y: jax.pure_callback(np.sin, y, y), x)

    with ji.expect(max_callback_calls=4):
        model(x)
    message = r"at most 3 callback calls, but saw 4:\n  sin at test_exp"
    with pytest.raises(AssertionError, match=message), ji.expect(max_callback_calls=3):
        model(x)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_residuals_are_limited_for_each_gradient(wrap):
    def loss(x):
        return jnp.sin(jnp.sin(jnp.sin(x))).sum()

    x = jnp.ones(1000)
    with ji.expect(max_residual_bytes=5000):
        for _ in range(2):
            wrap(jax.grad(jax.checkpoint(loss)))(x)
    message = r"(?s)4,000 bytes of residuals, but loss has 12,00\d.*jnp.sin\(jnp.sin"
    with pytest.raises(AssertionError, match=message), ji.expect(max_residual_bytes=4000):
        wrap(jax.grad(loss))(x)


@pytest.mark.parametrize("limits", [{}, {"fail_on": "error"}])
def test_a_finding_fails_with_its_text(limits, x):
    root = jax.jit(lambda x: jnp.sqrt(x))
    with ji.expect(**limits):
        root(x)
    with pytest.raises(AssertionError) as failure, ji.expect(**limits) as recording:
        root(-x)
    assert recording.findings[0].kind == "nonfinite"
    assert str(recording.findings[0]) in str(failure.value)


def test_a_milder_finding_passes(x):
    with ji.expect(fail_on="error") as recording:
        for _ in range(12):
            jax.jit(lambda x: x + 1)(x)
    assert recording.findings[0].severity == "warning"


def test_the_blocks_own_error_passes_through(step, x):
    with pytest.raises(KeyError), ji.expect(max_traces=0):
        step(x)
        raise KeyError


def test_a_decorated_function_is_checked_afresh_on_each_call(x):
    double = jax.jit(lambda x: 2 * x)

    @ji.expect(max_traces=1)
    def run(*sizes):
        return [double(x[:size]).size for size in sizes]

    @ji.expect(max_traces=0)
    async def later():
        double(x[0])

    assert (run(1), run(1, 2), run.__name__) == ([1], [1, 2], "run")
    with pytest.raises(AssertionError, match="but saw 2"):
        run(3, 4)
    with pytest.raises(AssertionError, match="but saw 1"):
        asyncio.run(later())


def test_bad_input():
    with pytest.raises(ValueError, match=r"At test_expectations.py:\d+: max_traces is -1"):
        ji.expect(max_traces=-1)
    with pytest.raises(ValueError, match=r"fail_on is 'fatal'. Choose among 'error'"):
        ji.expect(fail_on="fatal")
    with pytest.raises(TypeError, match="does not run its body"):
        ji.expect()(lambda: (yield))


SUITE = """
import jax, jax.numpy as jnp, pytest

@pytest.fixture
def double():
    double = jax.jit(lambda x: 2 * x)
    double(jnp.ones(1))
    return double

@pytest.mark.jax_expect(max_traces=1)
@pytest.mark.parametrize("sizes", [(1, 2), (2, 3)], ids=["fine", "../<bad>"])
def test_marked(double, sizes):
    for size in sizes:
        double(jnp.ones(size))

def test_fixture(double, jax_expect):
    with jax_expect(max_compiles=0):
        double(jnp.ones(2))

def test_plain(double):
    assert double(jnp.ones(1)) == 3

@pytest.mark.xfail
def test_known(double):
    assert double(jnp.ones(1)) == 3
"""


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return partial(pytester.runpytest_subprocess, "-p", "jaxinspect", "--strict-markers")


def test_the_marker_the_fixture_and_the_pages_of_failures(pytester, run_pytest):
    pytester.makepyfile(test_suite=SUITE)
    result = run_pytest("--jaxinspect-html", "pages")
    result.assert_outcomes(passed=1, failed=3, xfailed=1)
    result.stdout.fnmatch_lines(
        ["*at most 1 trace, but saw 2*", "The page of this test is *", "*at most 0 compiles*"]
    )
    pages = sorted(pytester.path.glob("pages/*"))
    assert [x.name.split("-")[1] for x in pages] == ["test_fixture", "test_marked", "test_plain"]
    assert "was f32[2], now f32[3]" in pages[1].read_text(encoding="utf-8")


def test_an_unusable_folder_is_reported_before_any_test(pytester, run_pytest):
    result = run_pytest("--jaxinspect-html", pytester.makefile(".txt", ""))
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*Name a writable folder."])


def test_pytest_may_start_after_jaxinspect_as_it_does_under_the_run_command(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile("def test_it(): pass")
    words = "-m jaxinspect run -m pytest -p jaxinspect -W error"
    pytester.run(sys.executable, *words.split()).assert_outcomes(passed=1)


def test_an_unused_plugin_imports_nothing_else(pytester, run_pytest):
    pytester.makepyfile(
        """
        import sys

        def test_it():
            loaded = {x for x in sys.modules if x.startswith(("jax", "numpy"))}
            assert loaded == {"jaxinspect", "jaxinspect._version", "jaxinspect.pytest_plugin"}
        """
    )
    run_pytest().assert_outcomes(passed=1)
