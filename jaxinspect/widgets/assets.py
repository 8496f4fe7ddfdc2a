"""The panel's JavaScript and CSS, each as the one text that a widget or a page needs."""

import re
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable

from ..render import svg
from .catalog import pack
from .tabs import all_tabs

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_NAMED_EXPORT = re.compile(r"^export (?!default)", re.MULTILINE)
_JSDOC = re.compile(r"^ */\*\*.*?\*/\n", re.MULTILINE | re.DOTALL)


def _folder() -> Traversable:
    return resources.files(__package__) / "static"


def _tab_views() -> str:
    """The module "tab-views.js", which maps the title of each registered tab to its view."""
    stems = {tab.title: tab.title.lower() for tab in all_tabs()}
    imports = "".join(f'import {{ {x}Tab }} from "./{x}-tab.js";\n' for x in stems.values())
    views = ", ".join(f"{title}: {stem}Tab" for title, stem in stems.items())
    return f"{imports}export const TAB_VIEWS = {{ {views} }};\n"


def _read(name: str) -> str:
    return _folder().joinpath(name).read_text(encoding="utf-8")


@cache
def script(entry: str) -> str:
    """A module with its imports written in before it. Top-level names must differ among modules."""
    modules: dict[str, str] = {}

    def include(name: str) -> None:
        source = _tab_views() if name == "tab-views.js" else _read(name)
        for imported in _IMPORT.findall(source):
            if imported not in modules:
                include(imported)
        modules[name] = _NAMED_EXPORT.sub("", _IMPORT.sub("", _JSDOC.sub("", source)))

    include(entry)
    return "\n".join(modules.values())


@cache
def style() -> str:
    names = sorted(x.name for x in _folder().iterdir() if x.name.endswith(".css"))
    names.sort(key=lambda x: x != "panel.css")  # The general rules, which the others refine.
    return "\n".join([svg.stylesheet(), svg.theme(), *map(_read, names)])


@cache
def bundle(entry: str) -> str:
    """A script and the styles, compressed."""
    return pack({"script": script(entry), "style": style()})
