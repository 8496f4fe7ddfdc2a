"""`%jaxinspect` after an exception in a cell that was not recorded."""

import pytest
from test_magic import run, shell  # noqa: F401

FAULTS = {
    "trace-error": (
        "@jax.jit\ndef f(x):\n    return x if x.sum() > 0 else -x  # <- here\nf(jnp.ones(3))",
        "is traced",
        "which argument",
    ),
    "trace-error of shapes": (
        "w, x = jnp.ones((3, 4)), jnp.ones(5)\njax.jit(lambda w, x: w @ x)(w, x)  # <- here",
        "`x` is float32[5]",
        "graph up to the error",
    ),
    "leak": (
        "kept = []\n@jax.jit\ndef f(x):\n    kept.append(x * 2)  # <- here\nf(1.0)\nkept[0] + 1",
        "made inside `f`",
        "stored it",
    ),
    "donation": (
        "w = jnp.ones(3)\njax.jit(lambda w: w + 1, donate_argnums=0)(w)\nw * 2  # <- here",
        "`w` is used here",
        "the call that donated",
    ),
    "callback": (
        "def host(x):\n    raise OSError('no disk')\n"
        "f = jax.jit(lambda x: jax.pure_callback(host, x, x))\n"
        "f(jnp.ones(2)).block_until_ready()  # <- here",
        "failed: OSError: no disk. It raised at `raise OSError('no disk')`.",
        "the callback's arguments",
    ),
    "callback with the suffix that a GPU adds": (
        "def host(x):\n    raise OSError(TEXT)\nTEXT = \"no disk [executable_name='jit_f']\"\n"
        "f = jax.jit(lambda x: jax.pure_callback(host, x, x))\n"
        "f(jnp.ones(2)).block_until_ready()  # <- here",
        "failed: OSError: no disk. It raised at",
        "the callback's arguments",
    ),
    "runtime-check": (
        "import equinox as eqx\nf = eqx.filter_jit(lambda x: eqx.error_if(x, x < 0, 'negative'))\n"
        "f(jnp.array(-1.0))  # <- here",
        "A runtime check failed: negative.",
        "the line of the check",
    ),
    "unrecorded behind another": (
        "try:\n    with jax.debug_nans(True):\n        jnp.log(-jnp.ones(2))\n"
        "except FloatingPointError as error:\n"
        "    raise RuntimeError('gave up') from error  # <- here",
        "gave up",
        "the line and the values",
    ),
    "unrecorded": (
        "with jax.debug_nans(True):\n    jnp.log(-jnp.ones(2))  # <- here",
        "FloatingPointError",
        "the line and the values",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_explains_the_exception_and_not_the_older_recording(name, shell, capsys):  # noqa: F811
    cell, cause, added = FAULTS[name]
    if "equinox" in cell:
        pytest.importorskip("equinox")
    run(shell, "%jaxinspect double(1.0);")
    assert run(shell, cell).error_in_exec
    capsys.readouterr()
    run(shell, "%jaxinspect -o last")
    finding, note = shell.user_ns["last"].findings
    assert (finding.kind, finding.severity) == (name.split()[0], "error")
    assert finding.location.text.endswith("# <- here")
    assert cause in finding.message and added in note.message
    assert "not recorded · 1 error" in capsys.readouterr().out


def test_it_works_when_loaded_only_after_the_error(shell):  # noqa: F811
    run(shell, "%unload_ext jaxinspect")
    run(shell, FAULTS["trace-error"][0])
    run(shell, "%load_ext jaxinspect")
    run(shell, "%jaxinspect -o last")
    assert shell.user_ns["last"].findings[0].kind == "trace-error"


def test_the_exception_of_a_recorded_cell_keeps_its_recording(shell):  # noqa: F811
    run(shell, "%%jaxinspect -o first\n" + FAULTS["trace-error"][0])
    run(shell, "%jaxinspect -o last")
    assert shell.user_ns["last"] is shell.user_ns["first"]


def test_a_recording_after_the_exception_is_the_one_shown(shell):  # noqa: F811
    run(shell, FAULTS["trace-error"][0])
    run(shell, "%jaxinspect -o first double(1.0);")
    run(shell, "%jaxinspect -o last")
    assert shell.user_ns["last"] is shell.user_ns["first"]


def test_an_exception_that_never_met_jax_is_named_above_the_older_recording(shell, capsys):  # noqa: F811
    run(shell, "%jaxinspect double(1.0);")
    run(shell, "{}['missing']")
    capsys.readouterr()
    run(shell, "%jaxinspect")
    shown = capsys.readouterr().out
    assert "KeyError, did not pass through JAX" in shown and "which is older" in shown
