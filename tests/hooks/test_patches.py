import ast
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import jax
import pytest

import jaxinspect as ji
from jaxinspect._jax import Feature, lookup
from jaxinspect._jax.names import NAMES
from jaxinspect.hooks import patches

PACKAGE = Path(ji.__file__).parent
TARGETS = [path for table in patches.PATCHES.values() for path in table]


def current():
    return {path: lookup.resolve(path) for path in TARGETS if lookup.exists(path)}


def wrappers_on(function):
    """How many of our functions are stacked on JAX's own."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    inner = next((cell.cell_contents for name, cell in cells if name == "original"), None)
    code = getattr(inner, "__code__", None)
    return 1 + (wrappers_on(inner) if code and code.co_filename.startswith(str(PACKAGE)) else 0)


def differentiate_a_custom_rule():
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda primals, tangents: (2 * primals[0], 2 * tangents[0]))
    jax.grad(double)(1.0)


def test_no_attribute_is_listed_twice():
    owners = ((lookup.resolve(x.rpartition(".")[0]), x.rpartition(".")[2]) for x in current())
    assert max(Counter((id(owner), name) for owner, name in owners).values()) == 1
    assert len(TARGETS) == len({*TARGETS})


@pytest.mark.parametrize("feature", patches.PATCHES)
def test_the_gate_lists_each_patched_name_under_its_feature(feature):
    assert patches.PATCHES[feature].keys() <= {getattr(x, "path", x) for x in NAMES[feature]}


def test_each_attribute_has_one_wrapper_however_many_want_it():
    before = current()
    with ExitStack() as undo, ji.record(), ji.record():
        patches.install(Feature.GRADIENTS, undo)
        patches.install(Feature.REPEATED_RULES, undo)
        differentiate_a_custom_rule()
        assert [path for path, x in current().items() if x == before[path]] == []
        assert {wrappers_on(x) for x in current().values()} == {1}
    assert current() == before


def test_a_feature_stays_until_its_last_user_leaves():
    before = current()
    with ExitStack() as undo:
        with ji.record():
            patches.install(Feature.GRADIENTS, undo)
        changed = {path for path, x in current().items() if x != before[path]}
        assert changed == patches.PATCHES[Feature.GRADIENTS].keys()
    assert current() == before


def test_the_patches_for_transcripts_wait_for_a_custom_rule():
    path = "pe.DynamicJaxprTrace.process_primitive"
    original = lookup.resolve(path)
    with ji.record():
        assert lookup.resolve(path) is original
        differentiate_a_custom_rule()
        assert lookup.resolve(path) is not original
    assert not patches.install_on_demand(Feature.RULE_TRANSCRIPTS)


def test_nothing_else_patches_jax():
    callers = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("patch", "patches.patch")
    }
    # Sweeps set one of Ray's switches while they start a cluster.
    assert {x for x in callers if not x.startswith("extras/sweeps/")} == {"hooks/patches.py"}
