"""Every program in `cases/` gets the diagnosis that it is labelled with."""

import runpy
from pathlib import Path

import jax
import pytest
from diagnosing import MARKER, assert_right, assert_silent, recorded
from faults import FROM_XLA

CASES = sorted((Path(__file__).parent.parent / "cases").glob("*.py"))
RAISES = {
    "callback_without_derivative": ValueError,
    "callback_wrong_shape": FROM_XLA,
    "divergence_stiff_explicit_solver": RuntimeError,
    "donation_used_again": FROM_XLA,
    "leak_into_list": jax.errors.UnexpectedTracerError,
    "leak_into_memo": jax.errors.UnexpectedTracerError,
    "memory_outer_product_outside_jit": FROM_XLA,
    "memory_pairwise_distances": FROM_XLA,
    "memory_simulation_does_not_fit": FROM_XLA,
    "trace_error_carry_dtype": TypeError,
    "trace_error_layer_width": TypeError,
    "trace_error_python_branch": jax.errors.TracerBoolConversionError,
}


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_is_diagnosed_as_labelled(path):
    if path.stem == "healthy_stiff_implicit_solver" and jax.__version_info__ < (0, 7, 2):
        pytest.skip("Lineax raises on this JAX, recorded or not.")
    case = runpy.run_path(str(path))
    expect = case["EXPECT"]
    if expect["kind"] is None:
        assert_silent(case["main"])
        return
    line = next(n for n, text in enumerate(path.read_text().splitlines(), 1) if MARKER in text)
    findings = recorded(case["main"], RAISES.get(path.stem)).diagnose()
    phase, is_note = expect.get("phase"), expect.get("severity") == "note"
    finding = assert_right(findings, expect["kind"], line, expect["mentions"], phase, is_note)
    assert finding.location.file == str(path)
