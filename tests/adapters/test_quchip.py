import jax
import jax.numpy as jnp
import pytest
from helpers import entries

import jaxinspect as ji

quchip = pytest.importorskip("quchip", reason="quchip is not here. Run scripts/adapters.")


def test_the_workload_gives_the_same_under_the_magic(run_as_cell):
    plain, _ = run_as_cell("quchip_gradient")
    watched, text = run_as_cell("quchip_gradient", "%%jaxinspect -o rec\n")
    assert watched == plain
    assert plain == pytest.approx({"shift": -2.7715761e-4, "gradient": -1.1061554e-2}, rel=1e-7)
    assert "refused: it holds a tracer" in text


def test_fingerprints_and_refusals_stand_in_their_trace_and_checks_are_folded():
    from workloads.quchip_gradient import shift

    with ji.record() as recording:
        jax.make_jaxpr(shift)(0.05)

    found = {entry.name.split()[0]: entry for entry in entries(recording, "quchip")}
    assert {entry.trace.name for entry in found.values()} == {"shift"}
    assert found["Resonator"].reuse == "anywhere" and found["Resonator"].hits > 0
    assert "'freq': 7.0" in found["Resonator"].key.static["key"]
    assert found["Capacitive"].reuse == "never" and "traced" in str(found["Capacitive"].key)
    assert sum(x.bindings for x in recording.callbacks) > 10 * len(recording.callbacks) > 0


def test_a_module_that_imported_it_by_name_is_heard_and_restored():
    from quchip.declarative import expr

    original = expr.value_fingerprint
    with ji.record() as recording:
        assert expr.value_fingerprint((1, [2])) == (tuple, (1, (list, (2,))))
        with pytest.raises(ValueError, match="Opaque object"):
            expr.value_fingerprint([object()])

    taken, refused = entries(recording, "quchip")
    assert (taken.reuse, refused.reuse) == ("anywhere", "never")
    assert "Opaque object" in refused.miss_reason
    assert expr.value_fingerprint is original


def test_deferred_values():
    from quchip.utils.values import DeferredValue

    def total():
        return jnp.ones(3).sum()

    deferred = DeferredValue(total)
    with jax.checking_leaks(), ji.record() as recording:
        assert jax.jit(lambda: deferred())() == deferred() == deferred() == 3

    refused, kept = entries(recording, "quchip.deferred")
    assert (refused.name, refused.trace.kind, refused.reuse) == ("total", "jit", "never")
    assert (kept.trace, kept.reuse, kept.hits) == (None, "anywhere", 1)
