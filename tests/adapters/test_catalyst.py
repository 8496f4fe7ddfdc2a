import math

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import data_in, entries, labels, ops

import jaxinspect as ji

catalyst = pytest.importorskip("catalyst", reason="Catalyst is not here. Run scripts/adapters.")


@pytest.fixture(scope="module")
def recording():
    from workloads import catalyst_hybrid

    with ji.record() as recording:
        catalyst_hybrid.main()
    return recording


def test_the_workload_gives_the_same_under_the_magic(run_as_cell):
    plain, _ = run_as_cell("catalyst_hybrid")
    watched, text = run_as_cell("catalyst_hybrid", "%%jaxinspect -o rec\n")
    assert watched == plain
    assert plain["value"] == pytest.approx(math.cos(math.tanh(0.25)))
    assert "qjit hybrid_cost" in text and "catalyst.accelerate" in text


def test_a_capture_has_its_graph_with_the_quantum_operations(recording):
    hybrid, gradient = [trace for trace in recording.traces if trace.kind == "qjit"]
    assert (hybrid.name, list(hybrid.arguments)) == ("hybrid_cost", ["x"])
    assert labels(hybrid.graph) == ["energy", "squash_without_rule", "circuit"]
    assert {"RX", "PauliZ", "expval"} <= set(labels(hybrid.graph, "circuit"))
    assert ops(gradient.graph).count("python_callback") == 2
    assert data_in(recording.to_html())["title"] == "hybrid_cost"


def test_callbacks_have_their_device_rules_and_samples(recording):
    energy, squash = recording.callbacks[:2]
    assert (energy.kind, energy.device, energy.calls) == ("catalyst.accelerate", "cpu:0", 1)
    assert (squash.kind, squash.device, squash.calls) == ("catalyst.pure_callback", None, 1)
    assert energy.location.function == "hybrid_cost"
    assert energy.samples[0].arguments == {"args[0]": "[0.3, 0.4]"}
    assert squash.samples[0].results == {"result[0]": "0.2449"}
    assert recording.callbacks[-1].rules == {"fwd": "squash_forward", "bwd": "squash_backward"}


@pytest.mark.parametrize("state", ["cold", "warm"])
def test_compiles_hits_and_the_reason_for_a_recompile(state):
    total = catalyst.pure_callback(lambda x: np.sum(x), float)
    program = catalyst.qjit(lambda x: total(x))
    if state == "warm":
        program(jnp.ones(2))
    with ji.record() as recording:
        assert [program(jnp.ones(size)) for size in (2, 2, 3)] == [2, 2, 3]

    first, second = entries(recording, "compile")
    assert (first.warm, first.hits) == ((True, 2) if state == "warm" else (False, 1))
    assert second.miss_reason == "`x` was f64[2], now f64[3]"
    assert ops(first.trace.graph) == ["python_callback"]
    assert [callback.calls for callback in recording.callbacks] == [2, 1]


def test_its_callable_cache_is_shown_with_its_confusion_of_structures():
    @catalyst.pure_callback
    def weigh(items) -> float:
        return np.float64(7 if isinstance(items, list) else 10)

    with ji.record() as recording:
        assert catalyst.qjit(lambda x: (weigh([x]), weigh((x,))))(1.0) == (10, 10)

    (entry,) = entries(recording, "callback")
    assert entry.hits == 1 and "different pytree structure" in entry.note


@pytest.mark.parametrize("scalar", [np.float64, np.array, jnp.float64])
def test_a_scalar_result_is_not_overwritten_by_the_recording(scalar):
    double = catalyst.pure_callback(lambda x: scalar(2 * float(x)), float)
    program = catalyst.qjit(lambda x: double(x))
    with ji.record() as recording:
        assert [program(x) for x in (1.0, 2.0, 3.0)] == [2, 4, 6]

    assert [x.results["result[0]"] for x in recording.callbacks[0].samples] == ["2", "4", "6"]


def test_a_result_of_the_wrong_type_is_one_failed_call():
    wrong = catalyst.pure_callback(lambda x: np.ones(2), float)
    with pytest.raises(TypeError, match="expected type"), ji.record() as recording:
        catalyst.qjit(lambda x: wrong(x))(1.0)

    assert [(x.calls, x.errors) for x in recording.callbacks] == [(1, 1)]


def test_an_error_in_a_capture_is_the_users_and_the_hooks_come_out():
    def broken(x):
        raise KeyError("lost")

    before = dict(vars(catalyst.QJIT))
    with pytest.raises(KeyError, match="lost"), ji.record() as recording:
        catalyst.qjit(broken)(1.0)

    assert recording.traces[0].error_location.function == "broken"
    assert dict(vars(catalyst.QJIT)) == before
