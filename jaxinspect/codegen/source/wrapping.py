"""Breaks long lines of code."""

import re

WIDTH = 100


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
