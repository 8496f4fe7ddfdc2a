"""Programs with one change planted at a random line, for tests and benchmarks of `compare`."""

import ast
import linecache
import random
from pathlib import Path

GPT = (Path(__file__).parent / "workloads/gpt.py").read_text(encoding="utf-8")
HEADER = """\
import jax, jax.numpy as jnp
def program(v0, w):
    def step(carry, row):
        mixed = jnp.tanh(carry * 0.9 + row)
        return mixed, mixed * 0.5
    v0 = v0 + jax.lax.scan(step, v0[0], v0)[1]
"""
# Each line of a generated program, with the same thing written in another way.
LINES = [
    ("jnp.tanh({a} @ w)", "jnp.tanh((w.T @ {a}.T).T)"),
    ("({a} + {b}) * 0.7", "0.7 * {b} + {a} * 0.7"),
    ("jnp.sin({a}) - {b} / 3.0", "-({b} * (1 / 3)) + jnp.sin({a})"),
    ("jax.nn.softmax({a} * 2.0)", "jnp.exp(2 * {a}) / jnp.exp(2 * {a}).sum(-1, keepdims=True)"),
    ("{a} - {a}.mean(-1, keepdims=True) * 0.8", "{a} - 0.1 * {a}.sum(-1, keepdims=True)"),
    ("{a} / (1.0 + {b} ** 2)", "{a} * (1 / ({b} * {b} + 1))"),
    ("jnp.cumsum({a}, 1) * 0.3", "{a} @ jnp.triu(jnp.full((8, 8), 0.3))"),
    ("jnp.roll({a}, 1, 0) + {b}", "{b} + jnp.concatenate([{a}[-1:], {a}[:-1]])"),
    ("jax.lax.scan(step, {a}[0] * 0.4, {b})[1]", "jax.lax.scan(step, 0.4 * {a}[0], {b})[1]"),
]
SWAPS = {
    "tanh": "sin",
    "sin": "tanh",
    "gelu": "silu",
    "rsqrt": "sqrt",
    "mean": "sum",
    "tril": "triu",
}
OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add}


def generated(seed, length=10):
    """The text of a program from f32[6,8] and f32[8,8] to a scalar, and of an equal one."""
    rng, texts = random.Random(seed), [HEADER, HEADER]
    for number in range(1, length + 1):
        forms, b = rng.choice(LINES), f"v{rng.randrange(number)}"
        texts = [
            f"{x}    v{number} = {y.format(a=f'v{number - 1}', b=b)}\n"
            for x, y in zip(texts, forms, strict=True)
        ]
    return [f"{x}    return (v{length} ** 2 * jnp.arange(8)).sum()\n" for x in texts]


def changes(statement):
    """Ways to change a statement's value, each as an expression in it and what replaces that."""
    if not isinstance(statement.value, ast.Tuple):
        yield statement.value, f"({ast.unparse(statement.value)}) * 1.02"
    for node in ast.walk(statement.value):
        if isinstance(node, ast.Constant) and isinstance(node.value, float) and node.value < 1e6:
            yield node, repr(node.value * 3)
        elif isinstance(node, ast.Attribute) and node.attr in SWAPS:
            yield node, f"({ast.unparse(node.value)}).{SWAPS[node.attr]}"
        elif isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
            other = ast.BinOp(node.left, OPERATORS[type(node.op)](), node.right)
            if not any(isinstance(x, ast.Constant) for x in (node.left, node.right)):
                yield node, f"({ast.unparse(other)})"


def planted(text, functions, seed):
    """The text with one line of these functions changed, and the number of that line."""
    rng = random.Random(seed)
    chosen = [x for x in ast.parse(text).body if getattr(x, "name", "") in functions]
    statements = [
        x
        for function in chosen
        for x in ast.walk(function)
        if isinstance(x, ast.Assign | ast.Return) and any(changes(x))
        if not isinstance(getattr(x, "targets", [None])[0], ast.Tuple)
    ]
    node, replacement = rng.choice([*changes(rng.choice(statements))])
    lines = text.splitlines(keepends=True)
    line = lines[node.lineno - 1]
    lines[node.lineno - 1] = line[: node.col_offset] + replacement + line[node.end_col_offset :]
    return "".join(lines), node.lineno


def loaded(text, name):
    """One function of a module's text, whose lines a traceback can show."""
    file, namespace = f"planted_{abs(hash(text))}.py", {}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), namespace)
    return namespace[name]
