"""A log without source text and local paths, for sharing.

It works on the tables, where every text is in reach, whichever field of the model holds it.
"""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import PureWindowsPath
from typing import Any

from ..model import Log
from ..model.collector import collector_paused
from .tables import Document, document_of, log_of

_LEFT_OUT = "…"
# Python's tracebacks indent a frame's source, and the marks under it, further than the frame.
_FRAME = re.compile(r'^([ |]*)(File "[^\n]*", line \d+[^\n]*)(?:\n\1 [^\n]*)+', re.MULTILINE)
_QUOTED_PATH = re.compile(r"""(?<=(['"]))(?:file://|~|[A-Za-z]:)?[/\\][^'"\n]*[/\\](?=[^\n]*\1)""")
_FOLDERS = r"""(?:[^\s/\\'"`<>|:,;()]+[/\\]+)"""
_BARE_PATH = re.compile(rf"(?:file://|(?<![\w/\\.~:)\]])(?:~|[A-Za-z]:)?)(?:/|\\\\?){_FOLDERS}+")
_QUOTED_CODE = re.compile(r"`([^`\n]+)`")
_NAME = re.compile(r"[\w.]*(\[[^\]]*\][\w.]*)*")
_SHORTEST_LINE = 8


def redacted(log: Log) -> Log:
    with collector_paused():
        document = document_of(log)
        tables = document.tables
        sources, locations = tables["sources"], tables["locations"]
        lines = {line.strip() for kept in sources["lines"] for line in kept.values()}
        clean = cache(_Cleaner(locations["file"], lines).clean)
        locations["file"] = [PureWindowsPath(file).name for file in locations["file"]]
        sources["lines"] = [{} for _ in sources["lines"]]
        sources["length"] = [0 for _ in sources["length"]]

        def visit(data: Any) -> Any:
            if type(data) is list:
                return list(map(visit, data))
            if type(data) is dict:
                return {clean(key): visit(value) for key, value in data.items()}
            return clean(data) if type(data) is str else data

        return log_of(Document(visit(tables), document.data))


class _Cleaner:
    def __init__(self, files: Iterable[str], lines: set[str]) -> None:
        # Folders that are known by name can have spaces in them, which the patterns cannot guess.
        folders = {os.path.dirname(file) for file in files} | {os.path.expanduser("~")}
        known = sorted((x for x in folders if os.path.isabs(x) and len(x) > 3), key=len)[::-1]
        names = "|".join(map(re.escape, known)) or "(?!)"
        self._folders = re.compile(rf"(?<!\w)(?:{names})(?:[/\\]+{_FOLDERS}*|(?![\w-]))")
        self._source = "\n".join(lines)
        code = (x for x in lines if len(x) >= _SHORTEST_LINE and not _NAME.fullmatch(x.rstrip(",")))
        self._lines = sorted(code, key=len, reverse=True)

    def clean(self, text: str) -> str:
        if "/" in text or "\\" in text or "File" in text:
            text = _QUOTED_PATH.sub("", _FRAME.sub(r"\1\2", text))
            text = self._folders.sub(lambda x: "" if x[0][-1] in "/\\" else _LEFT_OUT, text)
            text = _BARE_PATH.sub("", text)
        if not _NAME.fullmatch(text):
            for line in self._lines:
                text = text.replace(line, _LEFT_OUT)
            text = _QUOTED_CODE.sub(self._without_code, text)
        return text

    def _without_code(self, quoted: re.Match[str]) -> str:
        is_source = not _NAME.fullmatch(quoted[1]) and quoted[1] in self._source
        return f"`{_LEFT_OUT}`" if is_source else quoted[0]
