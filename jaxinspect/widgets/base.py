"""What the panel and the sweep's table share as widgets."""

from functools import cache

import anywidget
import traitlets

from . import assets
from .report_data import pack


class LiveWidget(anywidget.AnyWidget):
    """Its script and styles come compressed in `bundle`, and the browser unpacks them once.

    As `_esm` and `_css` each new widget would restyle all the others. And a reloaded page waits
    only two seconds for the state of all its widgets, which must therefore be small.
    """

    _esm = assets.script("loader.js")

    bundle = traitlets.Unicode().tag(sync=True)
    marker = traitlets.Unicode().tag(sync=True)
    """The class of the still output that this replaces."""

    def __init__(self, entry: str, marker: str, **state: object) -> None:
        super().__init__(bundle=_bundle(entry), marker=marker, **state)

    def close(self) -> None:
        if self.comm is not None:
            self.layout.close()  # A widget too, which ipywidgets would keep.
        super().close()


@cache
def _bundle(entry: str) -> str:
    return pack({"script": assets.script(entry), "style": assets.style()})
