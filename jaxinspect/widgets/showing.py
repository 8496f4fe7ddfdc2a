"""Shows a subject in whichever notebook is running. Only doing so imports IPython and widgets."""

from importlib.util import find_spec
from typing import Any

from ..render.subject import Subject


class ShownAsPanel:
    """An object that Jupyter and marimo display as the panel."""

    def _subject(self) -> Subject:
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        show(self._subject())

    def _display_(self) -> Any:
        """What marimo shows."""
        import marimo

        from .page import framed_page

        subject = self._subject()
        if _is_blank(subject):
            return marimo.plain_text(subject.text_twin)
        if not _has_widgets():
            return marimo.Html(framed_page(subject))
        from .panel import ShadowPanel

        return ShadowPanel(subject, marker="ji-no-still")


def show(subject: Subject) -> None:
    """Display a still output, which outlives the kernel, then the live panel that hides it."""
    from IPython import get_ipython
    from IPython.display import display

    from . import cells
    from .page import framed_page
    from .still import new_marker, still_html

    if _is_blank(subject) or not hasattr(get_ipython(), "kernel"):
        display({"text/plain": subject.text_twin}, raw=True)
        return
    if not _has_widgets():
        display({"text/plain": subject.text_twin, "text/html": framed_page(subject)}, raw=True)
        return
    from .panel import Panel

    marker = new_marker()
    html = still_html(subject, marker)
    display({"text/plain": subject.text_twin, "text/html": html}, raw=True)
    panel = Panel(subject, marker)
    cells.close_with_output(panel.close)
    display(panel)


def _is_blank(subject: Subject) -> bool:
    return subject.log.is_empty and not subject.log.findings


def _has_widgets() -> bool:
    return all(map(find_spec, ("anywidget", "ipywidgets")))
