"""Loops, branches and the other primitives that hold jaxprs. Each jaxpr becomes a function."""

from collections.abc import Callable
from contextlib import suppress

import jax

from ..._jax.jaxprs import manual_axes
from ...jaxpr.bodies import LoopLayout, bodies_of
from ...jaxpr.jaxprs import Jaxpr
from ...model import Body
from .ir import Function, Operand, Statement, Symbol, tuple_of
from .literals import NoText
from .operation import EqnContext, require

MAX_PYTHON_STEPS = 256

Lower = Callable[[str, str], list[Function]]


def write(
    lower_body: Callable[[Jaxpr, Body, str], Function], op: EqnContext, statement: Statement
) -> bool:
    """Fills in the statement, if its equation is one of those that have a form here."""
    node = statement.node
    if node is None or node.op not in _WRITERS:
        return False

    def lower(key: str, name: str) -> list[Function]:
        bodies = zip(bodies_of(op.eqn), node.bodies, strict=True)
        found = [lower_body(x, body, name) for (held, x), body in bodies if held == key]
        statement.functions += found
        return found

    with suppress(NoText):
        statement.template = _WRITERS[node.op](op, statement, lower)
        statement.kind = "block"
        return True
    statement.functions = []
    return False


def assigning(statement: Statement, code: str) -> str:
    targets = ", ".join(f"_t{index}" for index in range(len(statement.targets)))
    return f"{targets} = {code}" if targets else code


def passing(statement: Statement, operands: list[Operand], body: Function) -> None:
    pairs = zip(operands, body.parameters, strict=True)
    statement.passed += [(x, parameter) for x, parameter in pairs if isinstance(x, Symbol)]


def _scan(op: EqnContext, statement: Statement, lower: Lower) -> str:
    length, reverse = op.eqn.params["length"], bool(op.eqn.params["reverse"])
    require(isinstance(length, int))
    _, constants, start, rows = LoopLayout.of(op.eqn).split(op.args)
    carried = len(start)
    (step,) = lower("jaxpr", "step")
    passing(statement, op.operands, step)
    count = len(statement.targets)
    statement.stacked = {target: Symbol() for target in statement.targets[carried:]}
    if not 0 < length <= op.max_python_steps:
        groups = ", ".join(map(tuple_of, (constants, start, rows)))
        code = f"{op.namespace.helper('compiled_loop')}(_f0, {groups}, {length}, {reverse})"
        return assigning(statement, code + "[0]" * (count == 1))
    statement.targets += statement.stacked.values()
    names = [f"_t{index}" for index in range(len(statement.targets))]
    carry, stacks, items = names[:carried], names[carried:count], names[count:]
    call = f"_f0({', '.join([*constants, *carry, *[f'{row}[i]' for row in rows]])})"
    adding = "insert(0, " if reverse else "append("
    return "\n".join(
        [
            *[f"{name} = {value}" for name, value in zip(carry, start, strict=True)],
            *[f"{', '.join(stacks)} = {', '.join(['[]'] * len(stacks))}"] * bool(stacks),
            f"for i in reversed(range({length})):" if reverse else f"for i in range({length}):",
            f"    {', '.join(carry + items)} = {call}" if names else f"    {call}",
            *[f"    {stack}.{adding}{item})" for stack, item in zip(stacks, items, strict=True)],
            *[f"{stack} = jnp.stack({stack})" for stack in stacks],
        ]
    )


def _while(op: EqnContext, statement: Statement, lower: Lower) -> str:
    layout = LoopLayout.of(op.eqn)
    (step,), (test,) = lower("body_jaxpr", "step"), lower("cond_jaxpr", "test")
    test_consts, consts, carry, _ = layout.split(op.operands)
    passing(statement, consts + carry, step)
    passing(statement, test_consts + carry, test)
    test_args, step_args, start, _ = layout.split(op.args)
    state = ["state"] if len(start) == 1 else ["*state"] * bool(start)
    testing = f"_f1({', '.join(test_args + state)})"
    stepping = f"lambda state: _f0({', '.join(step_args + state)})"
    if test.results[0].aval is not None and test.results[0].aval.shape:
        stepping = f"{op.namespace.helper('masked')}(lambda state: {testing}, {stepping})"
        testing += ".any()"
    initial = start[0] if len(start) == 1 else tuple_of(start) if start else "None"
    loop = op.namespace.helper("while_loop")
    return assigning(statement, f"{loop}(lambda state: {testing}, {stepping}, {initial})")


def _cond(op: EqnContext, statement: Statement, lower: Lower) -> str:
    branches = lower("branches", "branch")
    for branch in branches:
        passing(statement, op.operands[1:], branch)
    listing = f"[{', '.join(f'_f{index}' for index in range(len(branches)))}]"
    arguments = ", ".join([op.args[0], listing, *op.args[1:]])
    return assigning(statement, f"{op.namespace.helper('switch')}({arguments})")


def _shard_map(op: EqnContext, statement: Statement, lower: Lower) -> str:
    params, mesh = op.eqn.params, op.eqn.params["mesh"]
    out_specs = tuple(params["out_specs"])
    require(out_specs)
    options = (
        f"in_specs={op.text(tuple(params['in_specs']))}, "
        f"out_specs={op.text(out_specs[0] if len(out_specs) == 1 else out_specs)}, "
        f"axis_names={op.text(manual_axes(op.eqn))}, check_vma={params['check_vma']}"
    )
    require(isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh))
    name = op.namespace.keep("MESH", mesh, f"A mesh of shape {dict(mesh.shape)}")
    passing(statement, op.operands, lower("jaxpr", "per_shard")[0])
    mapped = f"jax.jit(jax.shard_map(_f0, mesh={name}, {options}))"
    return assigning(statement, f"{mapped}({', '.join(op.args)})")


def _linear_solve(op: EqnContext, statement: Statement, lower: Lower) -> str:
    lengths, parts = op.eqn.params["const_lengths"], op.eqn.params["jaxprs"]
    require(all(part is not None for part in parts))
    matvec, _, solve, transposed = lower("jaxprs", "solve")
    matvec.name = "matvec" if matvec.name == "solve" else matvec.name
    require(len(solve.results) == len(op.args) - sum(lengths))
    statement.functions = [matvec, solve, transposed]
    ends = [sum(lengths[:index]) for index in range(5)]
    right = op.args[ends[4] :]
    state = "state" if len(right) == 1 else "*state"
    product, forward, backward = (
        f"_f{number}({', '.join([*op.args[ends[part] : ends[part + 1]], state])})"
        for number, part in enumerate((0, 2, 3))
    )
    given = right[0] if len(right) == 1 else tuple_of(right)
    solvers = f"lambda _, state: {forward}, lambda _, state: {backward}"
    code = f"lax.custom_linear_solve(lambda state: {product}, {given}, {solvers})"
    return assigning(statement, code)


_WRITERS = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    "custom_linear_solve": _linear_solve,
}
