"""Programs on real libraries, each as a notebook cell: healthy, and with one fault planted.

The quick ones run with every test. `scripts/real-programs` runs all, on eight CPU devices.
"""

import os
from pathlib import Path
from typing import NamedTuple

import pytest
from diagnosing import alarms, assert_right
from helpers import assert_identical
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from jaxinspect.render.backward import backward_of
from jaxinspect.render.grouping import group
from jaxinspect.render.mirror import view_of
from jaxinspect.render.tables import main_trace

CELLS = Path(__file__).parent / "cells"
QUICK = {"equinox_rnn", "pallas_softmax", "shard_map_training"}
PAGES = os.environ.get("JAXINSPECT_REAL_PAGES")
"""A folder for each program's page. Naming one also runs the slow programs."""


class Fault(NamedTuple):
    old: str
    new: str
    kind: str
    line: str = ""
    """A part of the line at fault, if that is not the changed one."""


FAULTS = {
    "nnx_transformer": Fault("jnp.arange(8)]", "jnp.arange(8) + 1]", "out-of-bounds"),
    "linen_convnet": Fault("Dense(3)(x)", "Dense(3)(jnp.round(x))", "zero-gradient"),
    "equinox_rnn": Fault("2, key=head_key", "2, key=cell_key", "key-reuse"),
    "diffrax_neural_ode": Fault("(error**2).sum(-1)", "jnp.sqrt((error**2).sum(-1))", "nonfinite"),
    "numpyro_nuts": Fault("offsets[groups]", "offsets[groups + 1]", "out-of-bounds"),
    "blackjax_sampler": Fault("kernel.step(step_key,", "kernel.step(key,", "key-reuse"),
    "optimistix_fit": Fault("times + 0", "times + 1", "stale-value", "result.append"),
    "pallas_softmax": Fault("exp(x - x.max(axis=-1, keepdims=True))", "exp(x)", "nonfinite"),
    "shard_map_training": Fault("(error**2).mean()", "jnp.log(error).mean()", "nonfinite"),
}
FIRST_VIEWS = {
    "nnx_transformer": "train_step: loss, ∂ loss, optimizer.update",
    "linen_convnet": "train_step: loss, ∂ loss, optimizer.update, optax.apply_updates",
    "equinox_rnn": "train_step: loss, ∂ loss, optimizer.update, eqx.apply_updates",
    "diffrax_neural_ode": "train_step: loss, ∂ loss, tree.map, eqx.apply_updates",
    "numpyro_nuts": "regression: regression, Normal.log_prob, …, add, negate, mirrored",
    "blackjax_sampler": "sample: banana, ∂ banana, split, advance",
    "optimistix_fit": "fitted_rate: least_squares, mirrored",
    "pallas_softmax": "attend: T, @, softmax_kernel, @",
    "shard_map_training": "train_step: loss, ∂ loss, tree.map",
}
assert set(FAULTS) == {path.stem for path in CELLS.glob("*.py")}


@pytest.fixture(params=FAULTS)
def name(request):
    if not (PAGES or request.param in QUICK):
        pytest.skip("slow: scripts/real-programs runs it")
    return request.param


@pytest.fixture
def run():
    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    shell.run_line_magic("load_ext", "jaxinspect")

    def run_cell(cell, may_raise=False):
        outcome = shell.run_cell(cell, store_history=True)
        assert may_raise or outcome.success, outcome
        return shell.user_ns

    yield run_cell
    shell.run_line_magic("unload_ext", "jaxinspect")
    InteractiveShell.clear_instance()


def first_view(recording):
    graph = main_trace(recording._log).graph
    scene = view_of(group(graph), backward_of(graph))
    words = [item.label for item in scene.items if item.box] + ["mirrored"] * bool(scene.twins)
    return f"{graph.name}: {', '.join(words)}"


def test_it_gives_the_same_results_a_familiar_view_and_no_alarm(name, run):
    cell = (CELLS / f"{name}.py").read_text()
    plain = run(cell)["result"]
    watched = run(f"%%jaxinspect -o recording\n{cell}")
    recording = watched["recording"]
    assert_identical(watched["result"], plain)
    if PAGES:
        Path(PAGES, f"{name}.html").write_text(recording.to_html(), encoding="utf-8")
    assert first_view(recording) == FIRST_VIEWS[name]
    assert not alarms(recording.findings), str(recording.findings)
    assert not alarms(recording.diagnose()), str(recording.findings)


def test_a_planted_fault_is_found(name, run):
    fault, cell = FAULTS[name], (CELLS / f"{name}.py").read_text()
    assert cell.count(fault.old) == 1
    cell = f"%%jaxinspect -o recording\n{cell.replace(fault.old, fault.new)}"
    lines = enumerate(cell.splitlines(), 1)
    line = next(number for number, text in lines if (fault.line or fault.new) in text)
    assert_right(run(cell, may_raise=True)["recording"].diagnose(), fault.kind, line)
