"""The panel's JavaScript and CSS, each as the one text that a widget or a page needs."""

import re
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable

from ..render import svg

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_NAMED_EXPORT = re.compile(r"^export (?!default)", re.MULTILINE)
_JSDOC = re.compile(r"^ */\*\*.*?\*/\n", re.MULTILINE | re.DOTALL)


def _folder() -> Traversable:
    return resources.files(__package__) / "static"


def _read(name: str) -> str:
    return _folder().joinpath(name).read_text(encoding="utf-8")


@cache
def script(entry: str) -> str:
    """A module with its imports written in before it. Top-level names must differ among modules."""
    modules: dict[str, str] = {}

    def include(name: str) -> None:
        source = _read(name)
        for imported in _IMPORT.findall(source):
            if imported not in modules:
                include(imported)
        modules[name] = _NAMED_EXPORT.sub("", _IMPORT.sub("", _JSDOC.sub("", source)))

    include(entry)
    return "\n".join(modules.values())


@cache
def style() -> str:
    names = sorted(x.name for x in _folder().iterdir() if x.name.endswith(".css"))
    # The general rules come first, so that the others can refine them.
    return "\n".join([svg.stylesheet(), *map(_read, sorted(names, key=lambda x: x != "panel.css"))])
