"""The panel's JavaScript and CSS, each as the one text that a widget or a page needs."""

import re
from functools import cache
from importlib import resources

from ..render import svg

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_NAMED_EXPORT = re.compile(r"^export (?!default)", re.MULTILINE)


def _read(name: str) -> str:
    return resources.files(__package__).joinpath("static", name).read_text(encoding="utf-8")


@cache
def script(entry: str) -> str:
    """A module with its imports written in before it. Top-level names must differ among modules."""
    modules: dict[str, str] = {}

    def include(name: str) -> None:
        source = _read(name)
        for imported in _IMPORT.findall(source):
            if imported not in modules:
                include(imported)
        modules[name] = _NAMED_EXPORT.sub("", _IMPORT.sub("", source))

    include(entry)
    return "\n".join(modules.values())


@cache
def style() -> str:
    return "\n".join([_read("theme.css"), _read("panel.css"), svg.stylesheet()])
