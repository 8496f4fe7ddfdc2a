"""Imports run one way, as docs/architecture.md lists them."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "jaxinspect"
BASE = {"model", "_jax", "pysource", "jaxpr", "runtime", "hooks"}
WITH_RECORDER = BASE | {"graph", "transforms", "capture", "recorder"}
MAY_IMPORT = {
    "model": set(),
    "_jax": set(),
    "pysource": {"model", "_jax"},
    "jaxpr": BASE | {"extras.calls.primitive"},
    "runtime": BASE,
    "hooks": BASE,
    "graph": BASE,
    "transforms": BASE | {"graph"},
    "render": {"model"},
    "storage": {"model", "__version__"},
    "capture": BASE,
    "recorder": WITH_RECORDER | {"import_watcher"},
    "replay": WITH_RECORDER,
    "execute": WITH_RECORDER | {"replay", "render", "widgets.panel"},
    "checks": WITH_RECORDER | {"replay", "execute", "render.units"},
    "codegen": WITH_RECORDER | {"execute"},
    "compiled": WITH_RECORDER | {"execute", "render"},
}
"""The others are fronts, which may import anything."""


def imports_of(path):
    """Each imported name, in full."""
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            for alias in node.names:
                yield ".".join(filter(None, (*base, node.module, alias.name)))


def offences(paths, is_forbidden):
    return [f"{x.name}: {name}" for x in paths for name in imports_of(x) if is_forbidden(name)]


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = tuple(f"jaxinspect.{name}." for name in (layer, *MAY_IMPORT[layer]))
    paths = [*(PACKAGE / layer).rglob("*.py")]
    assert paths
    assert not offences(
        paths, lambda name: name.startswith("jaxinspect.") and not f"{name}.".startswith(allowed)
    )


def test_only_the_gate_touches_the_inside_of_jax():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_jax"]
    assert not offences(paths, lambda name: name.startswith("jax._src"))


@pytest.mark.parametrize("layer", ["model", "render", "storage"])
def test_plain_data_needs_no_jax(layer):
    paths = (PACKAGE / layer).rglob("*.py")
    assert not offences(paths, lambda name: name.partition(".")[0] == "jax")
