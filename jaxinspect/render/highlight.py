"""Source lines as runs of (CSS class, text), so that the browser never parses them as markup."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String, is_token_subtype

_LONGEST_LINE = 400
_CLASSES = (
    (Comment, "comment"),
    (String, "string"),
    (Number, "number"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (Name.Function, "definition"),
    (Name.Class, "definition"),
    (Name.Decorator, "definition"),
    (Name.Builtin, "builtin"),
)

Runs = list[list[str]]


@cache
def _style_of(token: Any) -> str:
    return next((name for kind, name in _CLASSES if is_token_subtype(token, kind)), "")


def highlight(lines: Sequence[str]) -> list[Runs]:
    source = "".join(line.rstrip("\r\n")[:_LONGEST_LINE] + "\n" for line in lines)
    rows: list[Runs] = [[]]
    for token, text in PythonLexer(stripnl=False).get_tokens(source):
        style = _style_of(token)
        for index, piece in enumerate(text.split("\n")):
            if index:
                rows.append([])
            if rows[-1] and rows[-1][-1][0] == style:
                rows[-1][-1][1] += piece
            elif piece:
                rows[-1].append([style, piece])
    return rows[: len(lines)]
