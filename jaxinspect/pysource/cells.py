"""Which cell of a notebook a file stands for. It needs no JAX."""

import linecache
import re
from types import CodeType

from ..model.shell import running_shell

foreign_cells: dict[str, int | None] = {}
"""In a worker, the cell numbers of the notebook that its tasks came from."""
_FILE = re.compile(r"""[^\s"'()]*ipykernel_\d+[/\\]\d+\.py|<ipython-input-[\w-]+>""")


def cell_number(filename: str) -> int | None:
    if filename in foreign_cells:
        return foreign_cells[filename]
    shell = running_shell()
    if shell and not hasattr(shell.compile, "format_code_name"):  # IPython 7, as on Colab.
        if named := re.match(r"<ipython-input-(\d+)-", filename):
            return int(named[1])
        source = "".join(linecache.getlines(filename)).strip()
        cells = shell.history_manager.input_hist_parsed
        same = (n for n in reversed(range(len(cells))) if cells[n].strip() == source)
        return next(same, None) if source else None
    label = shell and shell.compile.format_code_name(filename)
    number = label and re.search(r"\d+", label[1])
    return int(number[0]) if number else None


def function_name(code: CodeType) -> str:
    """IPython 7 names the code of each statement in a cell after its line."""
    return "<module>" if code.co_name.startswith("<cell line: ") else code.co_name


def with_cell_names(text: str) -> str:
    """`In[27]` in place of the temporary file that the kernel made up for that cell."""

    def name(found: re.Match[str]) -> str:
        number = cell_number(found[0])
        return found[0] if number is None else f"In[{number}]"

    return _FILE.sub(name, text)
