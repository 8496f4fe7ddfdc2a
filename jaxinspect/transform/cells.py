"""Names a notebook's cells in text that Python or JAX wrote."""

import re

from .sites import cell_number

_FILE = re.compile(r"""[^\s"'()]*ipykernel_\d+[/\\]\d+\.py|<ipython-input-[\w-]+>""")


def with_cell_names(text: str) -> str:
    """`In[27]` in place of the temporary file that the kernel made up for that cell."""

    def name(found: re.Match[str]) -> str:
        number = cell_number(found[0])
        return found[0] if number is None else f"In[{number}]"

    return _FILE.sub(name, text)
