"""The text that goes around a generated module, to make a script of it."""

from collections.abc import Mapping

import jax

from .source.words import comment

SCRIPT, ARRAYS = "repeat.py", "arrays.npz"

_HEADER = f"""\
# Run it with `python {SCRIPT}`. It needs JAX, NumPy, and {ARRAYS} beside it.
# JAX_DEBUG_NANS=1 stops at the first NaN. JAX_DISABLE_JIT=1 lets a print in here see numbers.
"""
_RUNNER = f'''

def load():
    """The inputs of `main`, by path."""
    inputs = {{}}
    with np.load(Path(__file__).with_name({ARRAYS!r})) as file:
        for path in file.files:
            array = file[path]
            if path in KEY_IMPLS:
                array = jax.random.wrap_key_data(array, impl=KEY_IMPLS[path])
            elif path in DTYPES:
                array = array.view(jnp.dtype(DTYPES[path]))
            inputs[path] = jnp.asarray(array)
    return inputs


def report(results):
    """Print each result in one line, and last those that are not finite."""
    bad = []
    for path, array in results.items():
        line = f'{{path}}: {{array.dtype}}{{list(array.shape)}}'
        if array.size <= 8 and jnp.issubdtype(array.dtype, jnp.number):
            line += f' = {{np.asarray(array).tolist()}}'
        if jnp.issubdtype(array.dtype, jnp.inexact) and not jnp.isfinite(array).all():
            counts = {{'NaN': int(jnp.isnan(array).sum()), 'inf': int(jnp.isinf(array).sum())}}
            found = ', '.join(f'{{count:,}} {{word}}' for word, count in counts.items() if count)
            bad.append(f'{{line}}, with {{found}}')
        else:
            print(line)
    summary = f'Not finite: {{len(bad)}} of {{len(results)}} results.'
    print(*bad, summary if bad else 'All results are finite.', sep='\\n')


if __name__ == '__main__':
    report(jax.jit(main)(load()))
'''


def script_text(
    name: str, module: str, dtypes: Mapping[str, str], key_impls: Mapping[str, str], x64: bool
) -> str:
    """`dtypes` are those that NumPy cannot save, whose arrays are stored as unsigned integers."""
    options = {
        "jax_enable_x64": x64,
        "jax_threefry_partitionable": bool(jax.config.values["jax_threefry_partitionable"]),
    }
    imports = ["import jax", "import jax.numpy as jnp", "import numpy as np"]
    own = [line for line in module.split("\n")[1:] if line not in imports]
    return "\n".join(
        [
            comment(f"One call of {name}, written by jaxinspect with JAX {jax.__version__}."),
            _HEADER,
            "from pathlib import Path\n",
            *imports,
            "",
            *(f"jax.config.update({option!r}, {value})" for option, value in options.items()),
            *own,
            _table("DTYPES", dtypes),
            _table("KEY_IMPLS", key_impls),
            _RUNNER,
        ]
    )


def _table(name: str, entries: Mapping[str, str]) -> str:
    rows = "".join(f"\n    {path!a}: {value!a}," for path, value in entries.items())
    return f"{name} = {{{rows}\n}}" if rows else f"{name} = {{}}"
