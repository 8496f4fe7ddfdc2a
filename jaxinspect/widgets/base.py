"""What the panel and the sweep's table share as widgets."""

import uuid
from typing import Any, ClassVar

import anywidget
import traitlets

from . import assets
from .catalog import Json


class LiveWidget(anywidget.AnyWidget):
    """A widget that takes the place of a still output.

    Its script and styles come compressed in `bundle`, and the browser unpacks them once.

    As `_esm` and `_css`, each new widget would restyle all the others.
    """

    _esm = assets.script("loader.js")
    _bulk: ClassVar[tuple[str, ...]] = ("bundle",)
    """What a reloaded page gets only when it asks."""

    bundle = traitlets.Unicode().tag(sync=True)
    marker = traitlets.Unicode().tag(sync=True)
    """The class of the still output that this replaces."""
    own_id = traitlets.Unicode().tag(sync=True)
    """`model_id`, which anywidget keeps from the script."""
    displayed_id = traitlets.Unicode().tag(sync=True)
    """That of the widget which the cell's output names: this one, or a box around it."""
    bulk_request = traitlets.Float().tag(sync=True)
    """A page that lacks the bulk changes this."""

    def __init__(self, entry: str, marker: str, **state: object) -> None:
        own_id = uuid.uuid4().hex
        ids = {"model_id": own_id, "own_id": own_id, "displayed_id": own_id}
        super().__init__(bundle=assets.bundle(entry), marker=marker, **ids, **state)

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> Json:
        """The widget's state, without its large traits when all of it is asked for.

        A reloaded page fetches all widgets in one message, so that must be small.
        """
        state: Json = super().get_state(key, drop_defaults)
        if key is not None or self.comm is None:
            return state
        return {name: value for name, value in state.items() if name not in self._bulk}

    @traitlets.observe("bulk_request")
    def _send_bulk(self, _change: object) -> None:
        self.send_state(self._bulk)

    def close(self) -> None:
        if self.comm is not None:
            self.layout.close()  # A widget too, which ipywidgets would keep.
        super().close()
