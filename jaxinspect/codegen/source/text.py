"""Names, comments and line breaks. The user's text gets into the module only through these."""

import keyword
import re
import unicodedata
from collections.abc import Container

from ...model.text import printable

_MAX_NAME, _MAX_COMMENT = 40, 160

_NOUNS = {
    "add": "total", "add_any": "total", "reduce_sum": "total", "sub": "difference", "div": "ratio",
    "mul": "product", "dot_general": "product", "integer_pow": "power", "pow": "power",
    "neg": "negated", "select_n": "chosen", "broadcast_in_dim": "spread", "reshape": "reshaped",
    "transpose": "transposed", "convert_element_type": "cast", "slice": "part", "squeeze": "part",
    "dynamic_slice": "part", "gather": "picked", "concatenate": "joined", "pad": "padded",
    "reduce_max": "largest", "max": "larger", "reduce_min": "smallest", "min": "smaller",
    "one_minus_square": "slope", "iota": "indices", "conv_general_dilated": "convolved",
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"), "mask"),
}  # fmt: skip
WIDTH = 100


def noun_for(primitive: str) -> str:
    """What to call a result that the user gave no name."""
    return _NOUNS.get(primitive, primitive)


def identifier(text: str, fallback: str = "value") -> str:
    """A valid name that resembles `text`. It never starts with `_`, as placeholders do."""
    # Python compares names in this normal form, so two spellings could otherwise be one variable.
    letters = [x if f"a{x}".isidentifier() else "_" for x in unicodedata.normalize("NFKC", text)]
    name = re.sub("_{2,}", "_", "".join(letters))[:_MAX_NAME].strip("_") or fallback
    name = name if name.isidentifier() else f"{fallback}_{name}"
    name = unicodedata.normalize("NFKC", name)
    return f"{name}_" if keyword.iskeyword(name) else name


def unused(name: str, taken: Container[str]) -> str:
    """`name`, with a number if it is taken. A doubling search keeps this cheap for thousands."""
    stem, low, high = name.rstrip("_"), 1, 2
    if name not in taken:
        return name
    while f"{stem}_{high}" in taken:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if f"{stem}_{middle}" in taken else (low, middle)
    return f"{stem}_{high}"


def comment(text: str) -> str:
    text = printable(text)
    text = text if len(text) <= _MAX_COMMENT else f"{text[: _MAX_COMMENT - 1]}…"
    # IPython joins a line that ends in a backslash to the next.
    return "# " + re.sub(r"[\s\\]+$", "", text)


def wrap(line: str, width: int = WIDTH - 4) -> list[str]:
    """Breaks a long line after commas that are within brackets, the outermost that will do."""
    if len(line) <= width:
        return [line]
    line = re.sub(r"^( *)((?:\w+, ){3,}\w+) = ", r"\1(\2) = ", line)
    breaks, depth = [], 0
    for token in re.finditer(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[()\[\]{}]|, """, line):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == ", " and depth:
            breaks.append((token.end(), depth))
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    lines, start, margin = [], 0, ""
    while len(margin) + len(line) - start > width and (
        later := [x for x in breaks if x[0] > start]
    ):
        fitting = [x for x in later if len(margin) + x[0] - start <= width] or later[:1]
        end = min(fitting, key=lambda x: (x[1], -x[0]))[0]
        lines.append(margin + line[start:end].rstrip())
        start, margin = end, indent
    return [*lines, margin + line[start:]]
