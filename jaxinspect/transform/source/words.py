"""The only ways in which the user's text gets into the module: as a name, or in a comment."""

import keyword
import re
import unicodedata
from collections.abc import Container

from ...model.text import printable

_MAX_NAME, _MAX_COMMENT = 40, 160


def identifier(text: str, fallback: str = "value") -> str:
    """A valid name that resembles `text`. It never starts with `_`, as placeholders do."""
    # Python compares names in this normal form, so two spellings could otherwise be one variable.
    letters = [x if f"a{x}".isidentifier() else "_" for x in unicodedata.normalize("NFKC", text)]
    name = re.sub("_{2,}", "_", "".join(letters))[:_MAX_NAME].strip("_") or fallback
    name = name if name.isidentifier() else f"{fallback}_{name}"
    name = unicodedata.normalize("NFKC", name)
    return f"{name}_" if keyword.iskeyword(name) else name


def unused(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name.rstrip('_')}_{number}"
    return candidate


def comment(text: str) -> str:
    text = printable(text)
    text = text if len(text) <= _MAX_COMMENT else f"{text[: _MAX_COMMENT - 1]}…"
    # IPython joins a line that ends in a backslash to the next.
    return "# " + re.sub(r"[\s\\]+$", "", text)
