"""Writes one call as a script and its arrays."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np

from ..execute.plain_arrays import MutableArrayError, on_plain_arrays
from ..execute.runs import NotReplayableError, Run
from ..hooks.replaying import replaying
from ..jaxpr import jaxprs
from ..jaxpr.bodies import constants_in
from ..jaxpr.jaxprs import Equation
from ..pysource.sites import at_user
from ..runtime.arrays import is_key
from ..runtime.devices import no_mesh
from ..runtime.settings import RunContext
from ..transforms.programs import graph_of
from ..transforms.staging import stage
from .callbacks import CallbackTable, callback_tables
from .source import python_source
from .source.text import comment
from .standalone import NotPortableError, Standalone

Typed = tuple[Any, Any]
"""An array, or a Python number, with its abstract value."""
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


def export(run: Run, folder: str | os.PathLike[str]) -> Path:
    """Write the script and its arrays, both or neither. Returns the path of the script."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"{at_user()}folder is {folder!r:.80}. Pass the path of a folder.")
    if reason := run.obstacle:
        raise NotReplayableError(run.name, reason)
    folder = Path(folder).expanduser()
    if taken := [x for x in (folder / SCRIPT, folder / ARRAYS) if os.path.lexists(x)]:
        raise FileExistsError(f"{at_user()}{taken[0]} exists. Export to another folder.")
    with replaying(run.context), no_mesh():
        try:
            inputs, text = _script(on_plain_arrays(run))
        except (NotPortableError, MutableArrayError) as error:
            raise ValueError(
                f"{at_user()}`{run.name}` cannot be exported, because a script with only JAX "
                f"cannot repeat {error}. Export a function that takes those values as arguments."
            ) from None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as files:
            _write_arrays(files.enter_context(_private_file(folder / ARRAYS)), inputs)
            script = files.enter_context(_private_file(folder / SCRIPT))
            script.write(text.encode())
            script.flush()
    return folder / SCRIPT


def _script(run: Run) -> tuple[dict[str, Typed], str]:
    """The inputs of the script's `main` by path, and the script."""
    graph, tables, constants = run.graph, callback_tables(run), constants_in(run.jaxpr)
    given = [*zip(run.inputs, run.jaxpr.in_avals, strict=True), *constants.values()]
    names = [x.name or f"input_{i}" for i, x in enumerate(graph.inputs)]
    paths = _unique([*names, *(f"constant_{i}" for i in range(len(constants)))])
    inputs = dict(zip(paths, given, strict=True))
    for table in tables.values():
        inputs |= {path: (x, jaxprs.aval_of(x)) for path, x in table.arrays().items()}
    result_paths = graph.body.output_names or [f"result[{i}]" for i in range(len(graph.outputs))]

    def call(inputs: dict[str, Any]) -> dict[str, Any]:
        arrays = [inputs[path] for path in paths]
        captured = dict(zip(constants, arrays[len(names) :], strict=True))
        results = _Exported(captured, tables, inputs).evaluate(run.jaxpr, *arrays[: len(names)])
        pairs = zip(_unique(result_paths), results, result_paths, strict=True)
        return {path: result for path, result, is_named in pairs if is_named}

    call.__name__ = run.name
    types = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, (_, x) in inputs.items()}
    staged = stage(call, (types,), {})
    module = python_source(staged, graph_of(staged), compiles_loops=True).text
    if kept := re.search(r"^\w+ = kept\(.*?# (.*)", module, re.MULTILINE):
        raise NotPortableError(kept[1])
    key_impls = {path: _key_impl(path, x) for path, (x, aval) in inputs.items() if is_key(aval)}
    dtypes = {path: x.dtype.name for path, x in types.items() if _is_beyond_numpy(x.dtype)}
    return inputs, script_text(run.name, module, dtypes, key_impls, run.context)


class _Exported(Standalone):
    def __init__(
        self,
        constants: Mapping[int, Any],
        tables: Mapping[int, CallbackTable],
        inputs: dict[str, Any],
    ) -> None:
        super().__init__(constants)
        self._tables, self._inputs = tables, inputs

    def results_of_callback(self, eqn: Equation, operands: Sequence[Any]) -> Sequence[Any]:
        if table := self._tables.get(id(eqn)):
            return table.look_up(self._inputs, operands, len(eqn.outvars))
        return [jnp.zeros(x.aval.shape, x.aval.dtype) for x in eqn.outvars]  # It was not reached.

    def failed_check(self) -> None:
        place = re.sub(r"[{}]", "", self.place())
        text = f"{{}} runtime check failed{place}. The program raised an error here."
        jax.debug.print(text, jnp.int32(1))


def _unique(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for index, name in enumerate(names):
        found[f"{name} ({index})" if name in found else name] = None
    return list(found)


def _key_impl(path: str, key: Any) -> str:
    impl = jax.random.key_impl(key)
    if not isinstance(impl, str):
        raise NotPortableError(f"the custom kind of random key in `{path}`")
    return impl


def _is_beyond_numpy(dtype: Any) -> bool:
    """Whether NumPy cannot save a dtype, such as bfloat16."""
    return isinstance(dtype, np.dtype) and dtype.type.__module__ != "numpy"


@contextmanager
def _private_file(path: Path) -> Iterator[IO[bytes]]:
    """A new file that only the user can read. It is removed if an error follows."""
    file = open(path, "xb", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    try:
        with file:
            yield file
    except BaseException:
        path.unlink()
        raise


def _write_arrays(file: IO[bytes], inputs: Mapping[str, Typed]) -> None:
    """As `np.savez` would, but with only one array on the host at a time."""
    with zipfile.ZipFile(file, "w") as archive:
        for path, (value, aval) in inputs.items():
            array = (
                np.asarray(jax.random.key_data(value))
                if is_key(aval)
                else np.asarray(value, aval.dtype)
            )
            if _is_beyond_numpy(array.dtype):
                array = array.view(f"u{array.itemsize}")
            with archive.open(f"{path}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
    file.flush()


def script_text(
    name: str,
    module: str,
    dtypes: Mapping[str, str],
    key_impls: Mapping[str, str],
    context: RunContext,
) -> str:
    """Wrap a generated module in a script that loads its inputs and runs it.

    `dtypes` are those that NumPy cannot save, whose arrays are stored as unsigned integers.
    """
    options = {
        "jax_enable_x64": context.x64,
        "jax_threefry_partitionable": context.is_threefry_partitionable,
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
