"""Imports run one way, as docs/architecture.md lists them. Those inside functions count too."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "jaxinspect"
# From the bottom up. A place imports only from the rows above its own.
LAYERS = [
    "_version model packages",
    "render storage",
    "compare",
    "_jax",
    "pysource",
    "jaxpr",
    "runtime",
    "hooks",
    "graph capture",
    "transforms",
    "recorder",
    "replay",
    "execute",
    "codegen compiled numerics",
    "checks",
    "live widgets",
    "comparison",
    "program history",
    "recording",
    "diffing expectations magic",
    "cli pytest_marker pytest_pages",
    "pytest_plugin __main__",
    "extras",
    "__init__",
]
HEIGHT = {place: height for height, row in enumerate(LAYERS) for place in row.split()}
MODULES = {".".join(x.relative_to(PACKAGE).with_suffix("").parts): x for x in PACKAGE.rglob("*.py")}


@cache
def imports_of(module):
    """Each imported name, in full."""
    package, found = ["jaxinspect", *module.split(".")[:-1]], []
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            found += [".".join(filter(None, [*base, node.module, x.name])) for x in node.names]
    return found


def our_imports_of(module):
    """The keys in `MODULES` of the modules that it imports, or imports from."""
    for name in imports_of(module):
        first, *parts = name.split(".")
        if first == "jaxinspect":
            guesses = parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]
            yield next(x for x in map(".".join, guesses) if x in MODULES)


def place_of(module):
    return module.partition(".")[0]


def test_every_place_has_a_layer():
    assert set(map(place_of, MODULES)) == set(HEIGHT)


@pytest.mark.parametrize("place", HEIGHT)
def test_a_place_imports_only_from_lower_layers(place):
    assert not [
        f"{module} imports {other}"
        for module in MODULES
        if place_of(module) == place
        for other in our_imports_of(module)
        if place_of(other) != place and HEIGHT[place_of(other)] >= HEIGHT[place]
    ]


def test_no_modules_import_each_other_in_a_cycle():
    TopologicalSorter({x: set(our_imports_of(x)) - {x} for x in MODULES}).prepare()


def test_only_the_gate_touches_the_inside_of_jax():
    outside = [x for x in MODULES if place_of(x) != "_jax"]
    assert not [(x, name) for x in outside for name in imports_of(x) if name.startswith("jax._src")]


def test_the_layers_below_the_gate_need_no_jax():
    below = [x for x in MODULES if HEIGHT[place_of(x)] < HEIGHT["_jax"]]
    assert not [(x, name) for x in below for name in imports_of(x) if place_of(name) == "jax"]
