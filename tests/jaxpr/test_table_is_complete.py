"""Every primitive of the installed JAX that holds a jaxpr has a row in the table.

The primitives are found in JAX's source, which also covers modules that need other hardware or
packages to be imported. One counts if JAX binds it with a jaxpr, if one of its rules takes a jaxpr,
or if its class turns a jaxpr back into a function, as those of calls do.
"""

import ast
import re
from collections import defaultdict
from pathlib import Path

import jax
import pytest

from jaxinspect.model.primitives import HIGHER_ORDER

JAXPR_PARAMETER = re.compile(r"(\w+_)?jaxprs?|branches|call")
REGISTRATION = re.compile(r"def_\w*(abstract_eval|impl)|register_lowering")


def last_name(node):
    """`scan_p` for `lax.scan_p`."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def definitions_in(tree):
    """The variable, class and name of each `scan_p = core.Primitive("scan")`."""
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Call):
            call, target = node.value, getattr(node, "target", None) or node.targets[0]
            arguments = [*call.args, *(x.value for x in call.keywords if x.arg == "name")]
            names = [x.value for x in arguments if isinstance(getattr(x, "value", None), str)]
            if names and "primitive" in last_name(call.func).lower():
                yield last_name(target), last_name(call.func), names[0]


def jaxpr_parameters_of(function):
    return {
        x.arg
        for x in (*function.args.args, *function.args.kwonlyargs)
        if JAXPR_PARAMETER.fullmatch(x.arg)
        or re.fullmatch(r"(\w+\.)?(Closed)?Jaxpr", ast.unparse(x.annotation or x))
    }


def uses_in(tree):
    """A primitive's variable, with the parameters that one `bind` or one rule has a jaxpr in."""
    functions = {x.name: x for x in tree.body if isinstance(x, ast.FunctionDef)}
    for function in functions.values():
        for decorator in function.decorator_list:
            if isinstance(decorator, ast.Attribute) and REGISTRATION.fullmatch(decorator.attr):
                yield last_name(decorator.value), jaxpr_parameters_of(function)
    for call in ast.walk(tree):
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
            continue
        owner = last_name(call.func.value)
        if call.func.attr == "bind":
            yield owner, {x.arg for x in call.keywords if JAXPR_PARAMETER.fullmatch(x.arg or "")}
        elif REGISTRATION.fullmatch(call.func.attr) and call.args:
            *primitive, rule = map(last_name, call.args[:2])
            if rule in functions:
                yield primitive[0] if primitive else owner, jaxpr_parameters_of(functions[rule])


def call_classes_in(trees):
    """The classes of primitives that define `get_bind_params`, with the jaxprs that it reads."""
    found = {}
    for node in (x for tree in trees for x in tree.body if isinstance(x, ast.ClassDef)):
        for method in node.body:
            if getattr(method, "name", "") == "get_bind_params":
                texts = (str(x.value) for x in ast.walk(method) if isinstance(x, ast.Constant))
                found[node.name] = set(filter(JAXPR_PARAMETER.fullmatch, texts))
    return found


def higher_order_primitives(sources):
    """By the name of each primitive, the parameters that hold its jaxprs."""
    trees = [ast.parse(text) for text in sources if "jaxpr" in text.lower() and "_p" in text]
    classes, found = call_classes_in(trees), defaultdict(set)
    anywhere = {variable: name for tree in trees for variable, _, name in definitions_in(tree)}
    for tree in trees:
        names = dict(anywhere)
        for variable, kind, name in definitions_in(tree):
            names[variable] = name
            found[name] |= classes.get(kind, set())
        for variable, parameters in uses_in(tree):
            if variable in names:
                found[names[variable]] |= parameters
    return {name: parameters for name, parameters in found.items() if parameters}


def missing_from(table, primitives):
    known = {name: set(entry.params) for name, entry in table.items()}
    lacking = {name: params - known.get(name, set()) for name, params in primitives.items()}
    return {name: params for name, params in lacking.items() if params}


@pytest.fixture(scope="module")
def installed():
    paths = sorted(Path(jax.__file__).parent.rglob("*.py"))
    return higher_order_primitives(path.read_text(encoding="utf-8") for path in paths)


def test_the_table_has_every_primitive_and_parameter(installed):
    assert missing_from(HIGHER_ORDER, installed) == {}


@pytest.mark.parametrize(
    "name",
    [
        *("jit", "custom_jvp_call", "custom_vjp_call", "remat2", "scan", "while"),
        *("cond", "shard_map", "custom_linear_solve", "custom_vmap_call", "scatter-add", "reduce"),
        *("pallas_call", "run_state"),
    ],
)
def test_a_row_that_is_taken_out_is_missed(installed, name):
    table = {op: entry for op, entry in HIGHER_ORDER.items() if op != name}
    assert list(missing_from(table, installed)) == [name]


@pytest.mark.parametrize(
    "use",
    [
        "def twice(x): return twice_p.bind(x, step_jaxpr=trace(x))",
        "@twice_p.def_abstract_eval\ndef _rule(*avals, step_jaxpr): ...",
        "def _rule(ctx, *xs, step_jaxpr): ...\nmlir.register_lowering(twice_p, _rule)",
    ],
)
def test_a_primitive_that_a_later_release_adds_is_missed(use):
    found = higher_order_primitives([f'twice_p = core.Primitive("twice")\n{use}'])
    assert missing_from(HIGHER_ORDER, found) == {"twice": {"step_jaxpr"}}
