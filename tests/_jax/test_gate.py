"""The lists in `_jax` match both the installed JAX and the code that uses them."""

import ast
import re
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import jax
import pytest

import jaxinspect as ji
from jaxinspect._jax import Feature, UnsupportedJaxError, frames, lookup
from jaxinspect._jax.names import MODULES, NAMES

PACKAGE = Path(ji.__file__).parent
LISTED = {getattr(x, "path", x) for names in NAMES.values() for x in names}
NOT_JAXS = {
    *("_asdict", "_field_defaults", "_fields", "_make", "_replace"),  # NamedTuple
    *("_current_frames", "_getframe", "_run_module_as_main", "_shutdown"),  # Python
    *("_bwd", "_check_types", "_fwd", "_private"),  # Catalyst and Ray
}


@cache
def nodes():
    """The syntax nodes of each module, by its path in the package."""
    return {
        x.relative_to(PACKAGE).as_posix(): [*ast.walk(ast.parse(x.read_text(encoding="utf-8")))]
        for x in PACKAGE.rglob("*.py")
    }


def outside_the_gate(kind):
    for path, found in nodes().items():
        if not path.startswith("_jax/"):
            yield from ((path, node) for node in found if isinstance(node, kind))


@pytest.mark.parametrize("feature", Feature)
def test_this_jax_has_the_names_of_each_feature(feature):
    lookup.require(feature)


def test_this_jax_has_the_recognised_functions():
    assert lookup.missing_functions() == []


def test_every_private_name_that_is_used_is_listed():
    listed, used = {".".join(x.split(".")[:2]) for x in LISTED}, set()
    for path, found in nodes().items():
        gate = None if path.startswith("_jax/") else "_jax"
        imports = (x for x in found if isinstance(x, ast.ImportFrom) and x.module == gate)
        modules = {alias.name for x in imports for alias in x.names} & MODULES.keys()
        for node in found:
            match node:
                case ast.Attribute(value=ast.Name(id=module), attr=name) if module in modules:
                    used.add(f"{module}.{name}")
    assert len(used) > 40
    assert used - listed == set()


def test_every_listed_name_is_used():
    sources = (x for x in PACKAGE.rglob("*.py") if x != PACKAGE / "_jax" / "names.py")
    words = {word for x in sources for word in re.findall(r"\w+", x.read_text(encoding="utf-8"))}
    assert [x for x in LISTED if x.rpartition(".")[2] not in words] == []
    assert MODULES.keys() - {x.partition(".")[0] for x in LISTED} == set()


def test_every_private_field_that_is_read_is_ours_or_listed():
    known = NOT_JAXS | {part for x in LISTED for part in x.split(".")}
    everything = [node for found in nodes().values() for node in found]
    for node in everything:
        match node:
            case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                known.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                known.add(name)
    read = {x.attr for x in everything if isinstance(x, ast.Attribute)}
    assert {x for x in read - known if re.match("_[a-z]", x)} == set()


def test_only_the_gate_knows_a_function_of_jaxs_by_name():
    compared = [
        (path, x.value)
        for path, node in outside_the_gate(ast.Compare)
        if getattr(node.left, "attr", None) in ("co_name", "co_qualname")
        for x in ast.walk(node)
        if isinstance(x, ast.Constant) and isinstance(x.value, str)
    ]
    assert [x for x in compared if not x[1].startswith(("<", "__"))] == []


def test_a_name_that_is_taken_away_is_named(monkeypatch):
    monkeypatch.delattr(lookup.resolve("pe.JaxprStackFrame"), "to_jaxpr")
    with pytest.raises(UnsupportedJaxError, match=r"lacks pe\.JaxprStackFrame\.to_jaxpr.* graphs"):
        lookup.require(Feature.GRAPHS)


def rename_in_jax(monkeypatch, module, old, new):
    """Make JAX's source read as if a release had renamed a function or a variable."""
    loaded = sys.modules[f"jax._src.{module}"]
    source = re.sub(rf"\b{old}\b", new, Path(loaded.__file__).read_text(encoding="utf-8"))
    monkeypatch.setattr(loaded.__loader__, "get_code", lambda _: compile(source, module, "exec"))
    monkeypatch.setattr(lookup, "_code_in", cache(lookup._code_in.__wrapped__))


def test_a_renamed_function_is_named(monkeypatch):
    rename_in_jax(monkeypatch, "api", frames.VMAP, "mapped")
    assert lookup.missing_functions() == ["api.vmap_f"]


def test_a_renamed_variable_is_named(monkeypatch):
    rename_in_jax(monkeypatch, "pjit", "ji", "options")
    assert lookup.missing_functions() == ["the variable `ji` of pjit._infer_params"]


def test_doctor_names_what_is_missing_or_renamed(monkeypatch, capsys):
    from jaxinspect.cli.main import main

    rename_in_jax(monkeypatch, "api", frames.VMAP, "mapped")
    monkeypatch.delattr(lookup.resolve("xla_profiler"), "ProfilerSession")
    assert main(["doctor"]) == 1
    broken = [x for x in capsys.readouterr().out.splitlines() if x.startswith("  broken")]
    assert [" ".join(x.split()[1:]) for x in broken] == [
        "timing and profiling JAX lacks xla_profiler.ProfilerSession",
        "functions recognised by name JAX lacks api.vmap_f",
    ]


def test_a_placeholder_can_be_named_but_not_used(monkeypatch):
    monkeypatch.delattr(lookup.resolve("batching"), "BatchTracer")
    batching = lookup.load("batching")
    assert batching.BatchTrace is lookup.resolve("batching.BatchTrace")
    missing = batching.BatchTracer
    for use in (missing, missing.method, lambda: isinstance(1, missing), lambda: bool(missing.x)):
        with pytest.raises(UnsupportedJaxError, match=r"BatchTracer.* wrong derivative rules"):
            use()


def test_a_missing_module_costs_one_feature_and_one_warning():
    script = """
import sys, jax
sys.modules["jax._src.shard_map"] = None
import jaxinspect
with jaxinspect.record() as recording:
    jax.jit(lambda x: x + 1)(1.0)
print([node.op for node in recording.traces[0].graph.nodes])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "['add']\n", run.stderr
    assert run.stderr.count("Warning") == 1
    assert "could not record operations outside jit" in run.stderr
    assert "lacks shard_map.ShardMapTrace.process_primitive" in run.stderr


def test_without_an_essential_name_nothing_is_patched(monkeypatch, x):
    original = lookup.resolve("pjit._infer_params")
    monkeypatch.delattr(lookup.resolve("tree_util"), "flatten_one_level_with_keys")
    with warnings.catch_warnings(record=True, action="always") as caught, ji.record() as recording:
        assert lookup.resolve("pjit._infer_params") is original
        assert jax.jit(lambda x: x + 1)(x).shape == x.shape

    assert not recording.traces
    assert ["flatten_one_level_with_keys" in str(x.message) for x in caught] == [True]
