"""Each text form prints in an encoding that lacks our signs, as a pipe on Windows has."""

import io
from contextlib import redirect_stdout

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji


def loss(θ):
    return jnp.sqrt(jnp.sin(θ) ** 2).sum()


@pytest.fixture(scope="module")
def printed():
    x = jnp.arange(9.0)
    with ji.record() as recording:
        jax.jit(jax.grad(loss))(x)
        jax.pure_callback(abs, x, x)
    adjoint = ji.inspect(loss, x).adjoint()
    run = adjoint.debug()
    return [
        *(recording.traces, recording.callbacks, recording.diagnose()),
        *(adjoint, adjoint.residuals, run, run.resume(), run.summary(0)),
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_every_text_form_prints(printed, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    with redirect_stdout(stream):
        for item in printed:
            print(item, flush=True)
    text = stream.buffer.getvalue().decode(encoding)
    assert "-> f32[9]" in text and "\\u03b8" in text


def test_the_signs_stay_where_they_can_be_printed(printed):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
        assert "→ f32[9]" in "\n".join(map(str, printed))
